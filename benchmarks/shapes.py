"""The decoder layers that are measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    batch: int
    sequence: int
    llama: bool = True  # RMSNorm, SwiGLU and no biases; otherwise LayerNorm, GELU and biases.
    steps: int = 20  # In one timed round.

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


GPU_SHAPES = {
    "small": Shape(1024, 2816, 16, 16, batch=4, sequence=512),
    "1b": Shape(2048, 8192, 32, 8, batch=4, sequence=2048),
    "8b": Shape(4096, 14336, 32, 8, batch=2, sequence=4096),
    "70b": Shape(8192, 28672, 64, 8, batch=2, sequence=4096, steps=10),
    # Each differs from 8b in one way that tuning for 8b alone would miss.
    "8b-4097": Shape(4096, 14336, 32, 8, batch=1, sequence=4097),
    "8b-gelu": Shape(4096, 14336, 32, 8, batch=2, sequence=4096, llama=False),
    "8b-11008": Shape(4096, 11008, 32, 8, batch=2, sequence=4096),
}

CPU_SHAPES = {
    "tiny": Shape(128, 256, 4, 2, batch=2, sequence=32),
    "tiny-gelu": Shape(128, 256, 4, 2, batch=1, sequence=33, llama=False),
}

SHAPES = GPU_SHAPES | CPU_SHAPES
