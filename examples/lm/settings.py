"""What can be trained: the recipes, and the model sizes with their schedules."""

from collections.abc import Callable
from dataclasses import dataclass

from octavo.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Int8RowScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)

BASELINE = "bf16"
LEAN = "lean"  # current scaling, with save_hidden_in_fp8

RECIPES: dict[str, Callable[[], Recipe | None]] = {
    BASELINE: lambda: None,
    "current": Float8CurrentScaling,
    "delayed": DelayedScaling,
    LEAN: Float8CurrentScaling,
    "row": Float8RowScaling,
    "block": Float8BlockScaling,
    "squares": lambda: Float8BlockScaling(square_wgrad_input=True),
    "mxfp8": MXFP8BlockScaling,
    "nvfp4": NVFP4BlockScaling,
    "int8": Int8RowScaling,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything, besides the text and the recipe, that decides the result of a run."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    validation_tokens: int
    seed: int = 0
    optimizer: str = "adamw"
    experts: int = 0


# The GPU models are wide and shallow: FP8 speeds up the GEMMs, whose share of a step grows with the width.
MODELS = {
    "tiny": Settings(
        layers=2,
        hidden=128,
        ffn=384,
        heads=4,
        kv_heads=2,
        context=64,
        batch=16,
        steps=500,
        learning_rate=3e-3,
        validation_tokens=2**16,
    ),
    "small": Settings(
        layers=2,
        hidden=2048,
        ffn=5632,
        heads=16,
        kv_heads=4,
        context=256,
        batch=64,
        steps=500,
        learning_rate=3e-4,
        validation_tokens=2**19,
    ),
    "100m": Settings(
        layers=4,
        hidden=1536,
        ffn=4096,
        heads=12,
        kv_heads=4,
        context=256,
        batch=32,
        steps=1000,
        learning_rate=1.5e-4,
        validation_tokens=2**19,
    ),
}
