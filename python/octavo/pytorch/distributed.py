"""Training on many ranks. Tensor, sequence and context parallelism are arguments of the layers."""

from octavo.pytorch._distributed.clipping import clip_grad_norm_
from octavo.pytorch._distributed.context import context_positions
from octavo.pytorch._distributed.fsdp import gather_weights_quantized
from octavo.pytorch._distributed.sharded_state import load_checkpoint, save_checkpoint
from octavo.pytorch._training.checkpoint import checkpoint
from octavo.pytorch._training.rng import CudaRNGStatesTracker

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "clip_grad_norm_",
    "context_positions",
    "gather_weights_quantized",
    "load_checkpoint",
    "save_checkpoint",
]
