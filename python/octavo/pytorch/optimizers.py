"""Optimizers whose steps are multi-tensor kernels, and Transformer Engine's helpers of that kind."""

from octavo.pytorch.optimizers._adam import FusedAdam
from octavo.pytorch.optimizers._multi_tensor import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    multi_tensor_unscale_l2norm,
)
from octavo.pytorch.optimizers._muon import Muon
from octavo.pytorch.optimizers._sgd import FusedSGD

__all__ = [
    "FusedAdam",
    "FusedSGD",
    "MultiTensorApply",
    "Muon",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_unscale_l2norm",
]
