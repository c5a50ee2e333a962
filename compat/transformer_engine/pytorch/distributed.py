"""Recomputation and random streams."""

import contextlib

from octavo.pytorch import CudaRNGStatesTracker, checkpoint

__all__ = ["CudaRNGStatesTracker", "activation_recompute_forward", "checkpoint"]


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Octavo's layers tell a recomputation by themselves, so this has nothing to mark."""
    return contextlib.nullcontext()
