"""Training on many ranks. Tensor, sequence and context parallelism are arguments of the layers."""

from octavo.pytorch._checkpoint import checkpoint
from octavo.pytorch._fsdp import gather_weights_quantized
from octavo.pytorch._parallel import context_positions
from octavo.pytorch._rng import CudaRNGStatesTracker
from octavo.pytorch._sharded_state import load_checkpoint, save_checkpoint

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "context_positions",
    "gather_weights_quantized",
    "load_checkpoint",
    "save_checkpoint",
]
