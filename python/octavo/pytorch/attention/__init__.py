"""The attention layers, under the path that Transformer Engine gives them."""

from octavo.pytorch._layers.attention import DotProductAttention
from octavo.pytorch._layers.multihead import MultiheadAttention
from octavo.pytorch.attention import rope
from octavo.pytorch.attention.rope import RotaryPositionEmbedding

__all__ = ["DotProductAttention", "MultiheadAttention", "RotaryPositionEmbedding", "rope"]
