"""Optimizers whose steps are multi-tensor kernels, and Transformer Engine's helpers of that kind."""

from octavo.pytorch._optimizers.adam import FusedAdam
from octavo.pytorch._optimizers.multi_tensor import (
    MultiTensorApply,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    multi_tensor_unscale_l2norm,
)
from octavo.pytorch._optimizers.muon import Muon
from octavo.pytorch._optimizers.sgd import FusedSGD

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
