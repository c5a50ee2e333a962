"""Rotary position embedding, under the path that Transformer Engine gives it."""

from octavo.pytorch._layers.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]
