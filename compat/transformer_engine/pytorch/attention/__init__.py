"""Attention."""

import octavo.pytorch as _octavo
from octavo.pytorch import InferenceParams
from transformer_engine.pytorch.attention import rope
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
    "rope",
]


class DotProductAttention(TransformerEngineBaseModule, _octavo.DotProductAttention):
    pass


class MultiheadAttention(_octavo.MultiheadAttention):
    pass
