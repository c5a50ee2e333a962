"""Rotary position embedding."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._collectives import Group
from octavo.pytorch._module import resolve_device
from octavo.pytorch._request import Request


class RotaryPositionEmbedding(nn.Module):
    """Makes the table of angles that attention layers take as `rotary_pos_emb`."""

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
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.register_buffer("inv_freq", self._frequencies(resolve_device(None)))

    def _frequencies(self, device: torch.device) -> Tensor:
        exponents = torch.arange(0, self._width, 2, dtype=torch.float32, device=device) / self._width
        frequencies: Tensor = 1.0 / self.rotary_base**exponents
        return frequencies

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
        """FP32 angles for the positions from `offset` on, of shape [max_seq_len, 1, 1, width]."""
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and pretrained is not None:
            positions = positions / max(factor, max_seq_len / pretrained)
        angles = positions[:, None] * self.inv_freq.float()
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
    """Turns pairs of channels of each head of `t` by the angles `freqs`. Channels past their width stay as they are.

    Positions count from each sequence's first token, plus its entry in `start_positions`.
    Under context parallelism `t` holds this rank's chunks, and `freqs` and `cu_seqlens` describe the whole.
    """
    owner = "apply_rotary_pos_emb"
    _checks.one_of(owner, "tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    fits = (cu_seqlens is not None) == (tensor_format == "thd")
    _checks.require(fits, owner, "cu_seqlens", "given exactly if tensor_format is thd", tensor_format)
    request = Request("rope", "x", t)
    request.inputs["angles"] = freqs
    if cu_seqlens is not None:
        request.inputs["cu_seqlens"] = cu_seqlens
    if start_positions is not None:
        request.inputs["start_positions"] = start_positions
    request.options.append(f"layout={tensor_format} rope_interleaved={bool(interleaved):d}")
    if cp_size != 1:
        _checks.require(0 <= cp_rank < cp_size, owner, "cp_rank", f"from 0 to cp_size - 1 = {cp_size - 1}", cp_rank)
        request.options.append(Group(0, cp_size, cp_rank).options("context_parallel"))  # it exchanges nothing
    with torch.autocast(t.device.type, enabled=False):
        return request.run()[0]
