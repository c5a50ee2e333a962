"""Rotary position embedding."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.groups import GroupSpec
from octavo._spec.ops import Rope
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.module import resolve_device


class RotaryPositionEmbedding(nn.Module):
    """Makes the table of angles for rotary position embedding (RoPE).

    At position p, pair i of a head's channels is turned by `p * rotary_base^(-2i / width)`, where
    `width = int(dim * rotary_percent)`. Pass the table to a layer as `rotary_pos_emb`, or to `apply_rotary_pos_emb`.
    The frequencies are the buffer `inv_freq`, which stays in FP32 even after `.to(dtype)`.

    Args:
        dim: The size of a head.
        rotary_percent: The share of each head's channels that is turned, from 0 to 1. They are the first ones.
        seq_len_interpolation_factor: Stretches a pretrained model to longer sequences. Positions are divided by the
            larger of this and `max_seq_len / pretrained_max_position_embeddings`.
        pretrained_max_position_embeddings: The length on which the model was trained. A factor needs it, and without a
            factor it has no effect.
        rotary_base: The base of the frequencies.
        interleaved: Lays the angles out for pairs of neighbouring channels, instead of pairs from the two halves. It
            must agree with the layer's `rotary_pos_interleaved`.

    Example:
        ```python
        angles = te.RotaryPositionEmbedding(8)(max_seq_len=6).cpu()
        layer = te.MultiheadAttention(32, num_attention_heads=4, device="cpu")
        assert layer(torch.randn(6, 2, 32), rotary_pos_emb=angles).shape == (6, 2, 32)
        ```
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self._width = int(_checks.size(self, "dim", dim) * _checks.rate(self, "rotary_percent", rotary_percent))
        _checks.require(rotary_base > 0, self, "rotary_base", "positive", rotary_base)
        _checks.require(
            seq_len_interpolation_factor in (None, 1) or pretrained_max_position_embeddings is not None,
            self,
            "pretrained_max_position_embeddings",
            "given beside seq_len_interpolation_factor, which has no effect alone",
            None,
        )
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.register_buffer("inv_freq", self._frequencies(resolve_device(None)))

    def _frequencies(self, device: torch.device) -> Tensor:
        exponents = torch.arange(0, self._width, 2, dtype=torch.float32, device=device) / self._width
        frequencies: Tensor = 1.0 / self.rotary_base**exponents
        return frequencies

    def _unrounded(self, frequencies: Tensor) -> Tensor:
        """In FP32, with the exact value of each that is only the rounding of its own."""
        if frequencies.dtype == torch.float32:
            return frequencies
        exact = self._frequencies(frequencies.device)
        if exact.shape != frequencies.shape:
            return frequencies.float()
        return exact.where(exact.to(frequencies.dtype) == frequencies, frequencies.float())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if isinstance(stored := state_dict.get(prefix + "inv_freq"), Tensor):
            state_dict[prefix + "inv_freq"] = self._unrounded(stored)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def reset_parameters(self) -> None:
        """Computes the frequencies again, as is needed after construction on the meta device."""
        real = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.inv_freq = self._frequencies(real if self.inv_freq.is_meta else self.inv_freq.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Frequencies rounded by `.to(bfloat16)` would put late positions whole turns off.
        exact = self.inv_freq
        super()._apply(fn, recurse)
        if exact.is_meta:
            self.inv_freq = self._frequencies(self.inv_freq.device)
        elif not self.inv_freq.is_meta:
            self.inv_freq = exact.to(self.inv_freq.device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Computes the angles of consecutive positions.

        Args:
            max_seq_len: The number of positions.
            offset: The first position.

        Returns:
            FP32 angles of shape [max_seq_len, 1, 1, width]. Each comes twice, once for each channel of its pair.
        """
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained is not None:
            positions = positions / max(factor, max_seq_len / pretrained)
        angles = positions[:, None] * self._unrounded(self.inv_freq)  # FSDP casts buffers behind `_apply`'s back
        pairs = angles.repeat_interleave(2, dim=1) if self.interleaved else angles.repeat(1, 2)
        return pairs[:, None, None, :]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Turns pairs of channels in each head by the angles of their position.

    A pair (a, b) with the angle f becomes `(a cos f - b sin f, b cos f + a sin f)`. Channels past the width of `freqs`
    stay as they are. Positions count from each sequence's first token.

    Args:
        t: The heads of queries or keys: [sequence, batch, heads, size] for `"sbhd"`, [batch, sequence, heads, size] for
            `"bshd"`, or [tokens, heads, size] for `"thd"`.
        freqs: The angles, [positions, 1, 1, width], as `RotaryPositionEmbedding` gives them.
        tensor_format: The layout of `t`: `"sbhd"`, `"bshd"` or `"thd"`.
        start_positions: What to add to the positions of each sequence, as int32 or int64 [batch].
        interleaved: Pairs neighbouring channels, instead of channel i with channel `i + width / 2`.
        fused: No effect. The rotation is always one kernel.
        cu_seqlens: The running sums of the sequences' lengths, from 0, as int32 [batch + 1]. `"thd"` needs them.
        cp_size: The number of ranks of context parallelism. With several, `t` holds this rank's chunks, while `freqs`
            and `cu_seqlens` describe the whole sequences.
        cp_rank: This rank's number among those.

    Returns:
        A new tensor with the shape and dtype of `t`.

    Example:
        ```python
        q = torch.randn(6, 2, 4, 8)
        turned = te.apply_rotary_pos_emb(q, te.RotaryPositionEmbedding(8)(6).cpu())
        torch.testing.assert_close(turned.norm(dim=-1), q.norm(dim=-1))
        ```
    """
    owner = "apply_rotary_pos_emb"
    _checks.one_of(owner, "tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    _checks.require(cu_seqlens is not None or tensor_format != "thd", owner, "cu_seqlens", "given for thd", None)
    request = Request("rope", "x", t)
    request.inputs["angles"] = freqs
    # Outside thd the lengths change no angle, and ranks cut the whole line whatever part of it is padding.
    if cu_seqlens is not None and (tensor_format == "thd" or cp_size == 1):
        request.inputs["cu_seqlens"] = cu_seqlens
    elif cu_seqlens is not None and t.dim() == 4:
        shape, sums = list(cu_seqlens.shape), [t.shape[tensor_format.index("b")] + 1]
        _checks.require(shape == sums, owner, "cu_seqlens", f"of shape {sums}, since only thd packs sequences", shape)
    if start_positions is not None:
        request.inputs["start_positions"] = start_positions
    if cp_size != 1:
        _checks.require(0 <= cp_rank < cp_size, owner, "cp_rank", f"from 0 to cp_size - 1 = {cp_size - 1}", cp_rank)
    group = None if cp_size == 1 else GroupSpec(0, cp_size, cp_rank)  # it exchanges nothing
    with torch.autocast(t.device.type, enabled=False):
        return run(request, Rope(tensor_format, bool(interleaved), group))[0]
