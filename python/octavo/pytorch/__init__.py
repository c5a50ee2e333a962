"""Octavo's layers for PyTorch, with Transformer Engine's arguments, parameter names and layouts."""

from octavo.pytorch import attention, distributed, export, optimizers, permutation, router
from octavo.pytorch._attention import DotProductAttention
from octavo.pytorch._autocast import autocast, fp8_autocast
from octavo.pytorch._checkpoint import checkpoint
from octavo.pytorch._convert import convert
from octavo.pytorch._cross_entropy import LinearCrossEntropy, parallel_cross_entropy
from octavo.pytorch._decoder import Decoder
from octavo.pytorch._explain import explain, strict
from octavo.pytorch._fp8_files import load_fp8, save_fp8
from octavo.pytorch._graph import make_graphed_callables
from octavo.pytorch._grouped import GroupedLinear, GroupedMLP
from octavo.pytorch._inference import InferenceParams
from octavo.pytorch._inspect import inspect
from octavo.pytorch._linear import LayerNormLinear, Linear
from octavo.pytorch._mlp import LayerNormMLP
from octavo.pytorch._module import allocate_scaling_state
from octavo.pytorch._moe import MoE
from octavo.pytorch._multihead import MultiheadAttention
from octavo.pytorch._norm import LayerNorm, RMSNorm
from octavo.pytorch._offload import get_cpu_offload_context, mark_not_offload
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._quantizers import (
    DType,
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8RowQuantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    Quantizer,
)
from octavo.pytorch._rng import CudaRNGStatesTracker
from octavo.pytorch._rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from octavo.pytorch._support import (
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
from octavo.pytorch._transformer import TransformerLayer
from octavo.pytorch._weights import fp8_model_init, quantized_model_init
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
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8RowQuantizer",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "GroupedMLP",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "LinearCrossEntropy",
    "MXFP8Quantizer",
    "MoE",
    "MultiheadAttention",
    "NVFP4Quantizer",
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
    "optimizers",
    "orthogonalize",
    "parallel_cross_entropy",
    "permutation",
    "quantized_model_init",
    "router",
    "save_fp8",
    "strict",
]
