"""Octavo's layers for PyTorch, with Transformer Engine's arguments, parameter names and layouts.

A layer computes in the dtype of `torch.autocast`, or else in its input's, which its parameters must then have. Inside
Octavo's own `autocast`, the factors of its matrix products are quantized as well.

The examples in the docstrings build their layers on the CPU, so that they run anywhere. They assume these imports:

```python
import torch

import octavo.pytorch as te
```
"""

import sys
from types import FunctionType

from octavo.pytorch import attention, distributed, export, ops, optimizers, permutation, router
from octavo.pytorch._layers.attention import DotProductAttention
from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._layers.cross_entropy import LinearCrossEntropy, parallel_cross_entropy
from octavo.pytorch._layers.experts.grouped import GroupedLinear, GroupedMLP
from octavo.pytorch._layers.experts.moe import MoE
from octavo.pytorch._layers.latent import LatentAttention
from octavo.pytorch._layers.linear import LayerNormLinear, Linear
from octavo.pytorch._layers.mlp import LayerNormMLP
from octavo.pytorch._layers.module import allocate_scaling_state
from octavo.pytorch._layers.multihead import MultiheadAttention
from octavo.pytorch._layers.norm import LayerNorm, RMSNorm
from octavo.pytorch._layers.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from octavo.pytorch._layers.transformer import TransformerLayer
from octavo.pytorch._models.convert import convert
from octavo.pytorch._models.files.fp8 import load_fp8, save_fp8
from octavo.pytorch._models.serving.decoder import Decoder
from octavo.pytorch._models.unconvert import unconvert
from octavo.pytorch._quantization.autocast import autocast, fp8_autocast
from octavo.pytorch._quantization.quantizers import (
    DType,
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8RowQuantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    Quantizer,
)
from octavo.pytorch._quantization.tensor import (
    Float8BlockwiseQTensor,
    Float8Tensor,
    MXFP8Tensor,
    NVFP4Tensor,
    QuantizedTensor,
)
from octavo.pytorch._quantization.weights import fp8_model_init, quantized_model_init
from octavo.pytorch._tools.explain import explain, strict
from octavo.pytorch._tools.inspect import inspect
from octavo.pytorch._tools.support import (
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from octavo.pytorch._training.checkpoint import checkpoint
from octavo.pytorch._training.graph import make_graphed_callables
from octavo.pytorch._training.offload import get_cpu_offload_context, mark_not_offload
from octavo.pytorch._training.rng import CudaRNGStatesTracker
from octavo.pytorch.export import onnx_export
from octavo.pytorch.newton_schulz import CusolverMpCtx, get_coefficients, newton_schulz, orthogonalize
from octavo.pytorch.permutation import (
    Fp8Padding,
    Fp8Unpadding,
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)

__all__ = [
    "CudaRNGStatesTracker",
    "CusolverMpCtx",
    "DType",
    "Decoder",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8RowQuantizer",
    "Float8Tensor",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "GroupedMLP",
    "InferenceParams",
    "LatentAttention",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "LinearCrossEntropy",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MoE",
    "MultiheadAttention",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "QuantizedTensor",
    "Quantizer",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "allocate_scaling_state",
    "apply_rotary_pos_emb",
    "attention",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "checkpoint",
    "convert",
    "distributed",
    "explain",
    "export",
    "fp8_autocast",
    "fp8_model_init",
    "get_coefficients",
    "get_cpu_offload_context",
    "get_default_recipe",
    "inspect",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "load_fp8",
    "make_graphed_callables",
    "mark_not_offload",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "newton_schulz",
    "onnx_export",
    "ops",
    "optimizers",
    "orthogonalize",
    "parallel_cross_entropy",
    "permutation",
    "quantized_model_init",
    "router",
    "save_fp8",
    "strict",
    "unconvert",
]


def _publish() -> None:
    """Gives each public name its documented path, which reprs and pickles then hold in place of a private one."""
    for module in attention, distributed, export, ops, optimizers, permutation, router, sys.modules[__name__]:
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, type | FunctionType) and value.__module__.startswith(f"{__name__}."):
                value.__module__ = module.__name__


_publish()
