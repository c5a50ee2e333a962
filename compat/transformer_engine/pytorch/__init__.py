"""Octavo's layers and utilities, under Transformer Engine's paths."""

from typing import Any

import octavo.pytorch as _octavo
from octavo.recipe import QuantizerRole
from transformer_engine.pytorch import (
    attention,
    constants,
    cpu_offload,
    cross_entropy,
    distributed,
    export,
    fp8,
    graph,
    module,
    ops,
    optimizers,
    permutation,
    quantization,
    quantized_tensor,
    router,
    tensor,
    transformer,
    utils,
)
from transformer_engine.pytorch.attention import DotProductAttention, MultiheadAttention
from transformer_engine.pytorch.cpu_offload import ManualOffloadSynchronizer
from transformer_engine.pytorch.distributed import CudaRNGStatesTracker
from transformer_engine.pytorch.graph import make_graphed_callables
from transformer_engine.pytorch.module import (
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
    UserBufferQuantizationMode,
    destroy_ub,
    initialize_ub,
)
from transformer_engine.pytorch.quantization import (
    autocast,
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
    fp8_autocast,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from transformer_engine.pytorch.tensor import (
    Float8BlockwiseQTensor,
    Float8Tensor,
    MXFP8Tensor,
    NVFP4Tensor,
    prepare_for_saving,
    restore_from_saved,
)
from transformer_engine.pytorch.transformer import TransformerLayer
from transformer_engine.pytorch.utils import (
    deinterleave_glu_tensor,
    get_cudnn_version,
    get_device_compute_capability,
    interleave_glu_tensor,
    is_bf16_available,
)

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Float8BlockwiseQTensor",
    "Float8Tensor",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Tensor",
    "ManualOffloadSynchronizer",
    "MultiheadAttention",
    "NVFP4Tensor",
    "QuantizerRole",
    "RMSNorm",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "attention",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "constants",
    "cpu_offload",
    "cross_entropy",
    "deinterleave_glu_tensor",
    "destroy_ub",
    "distributed",
    "export",
    "fp8",
    "fp8_autocast",
    "get_cudnn_version",
    "get_device_compute_capability",
    "graph",
    "initialize_ub",
    "interleave_glu_tensor",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "module",
    "ops",
    "optimizers",
    "permutation",
    "prepare_for_saving",
    "quantization",
    "quantized_tensor",
    "restore_from_saved",
    "router",
    "tensor",
    "transformer",
    "utils",
]
__all__ += [name for name in _octavo.__all__ if name not in __all__]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"transformer_engine.pytorch is Octavo's shim, which has no {name}")
    return getattr(_octavo, name)
