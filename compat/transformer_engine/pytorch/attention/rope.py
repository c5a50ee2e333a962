"""Rotary position embeddings."""

from torch import Tensor

from octavo.pytorch import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: list[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits each group's channels into its queries, key and value, and turns the first two."""
    q, k, v = qkv.split(qkv_split_arg_list, -1)
    q, k = (
        apply_rotary_pos_emb(
            heads, freqs, tensor_format, start_positions, interleaved, cp_size=cp_size, cp_rank=cp_rank
        )
        for heads, freqs in ((q.reshape(*q.shape[:2], -1, k.shape[-1]), q_freqs), (k, k_freqs))
    )
    return q, k, v
