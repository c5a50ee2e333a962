"""Recomputation and random streams."""

import contextlib

from octavo.pytorch import CudaRNGStatesTracker, checkpoint
from octavo.pytorch._shim import enclosing_checkpoints, is_recomputing
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

__all__ = ["CudaRNGStatesTracker", "activation_recompute_forward", "checkpoint", "is_fp8_activation_recompute_enabled"]


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Octavo's layers tell a recomputation by themselves, so this has nothing to mark."""
    return contextlib.nullcontext()


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a checkpoint, under an `autocast` that quantizes."""
    return FP8GlobalStateManager.is_fp8_enabled() and (is_recomputing() or bool(enclosing_checkpoints()))
