"""Octavo's layers for PyTorch, with Transformer Engine's arguments, parameter names and layouts."""

from octavo.pytorch._attention import DotProductAttention
from octavo.pytorch._autocast import autocast, fp8_autocast
from octavo.pytorch._explain import explain, strict
from octavo.pytorch._linear import LayerNormLinear, Linear
from octavo.pytorch._mlp import LayerNormMLP
from octavo.pytorch._multihead import MultiheadAttention
from octavo.pytorch._norm import LayerNorm, RMSNorm
from octavo.pytorch._rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from octavo.pytorch._transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "autocast",
    "explain",
    "fp8_autocast",
    "strict",
]
