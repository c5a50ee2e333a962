"""Octavo's layers and utilities, under Transformer Engine's paths."""

from typing import Any

import octavo.pytorch as _octavo
from transformer_engine.pytorch import (
    attention,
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
    router,
    tensor,
)
from transformer_engine.pytorch.attention import DotProductAttention, MultiheadAttention
from transformer_engine.pytorch.module import (
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
    TransformerLayer,
)
from transformer_engine.pytorch.quantization import autocast, fp8_autocast

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "TransformerLayer",
    "attention",
    "autocast",
    "cpu_offload",
    "cross_entropy",
    "distributed",
    "export",
    "fp8",
    "fp8_autocast",
    "graph",
    "module",
    "ops",
    "optimizers",
    "permutation",
    "quantization",
    "router",
    "tensor",
]
__all__ += [name for name in _octavo.__all__ if name not in __all__]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"transformer_engine.pytorch is Octavo's shim, which has no {name}")
    return getattr(_octavo, name)
