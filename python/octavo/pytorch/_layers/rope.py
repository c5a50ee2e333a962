"""Rotary position embedding."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.ops import GroupSpec, Rope
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.module import resolve_device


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
        """FP32 angles for the positions from `offset` on, of shape [max_seq_len, 1, 1, width]."""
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
    """Turns pairs of channels of each head of `t` by the angles `freqs`. Channels past their width stay as they are.

    Positions count from each sequence's first token, plus its entry in `start_positions`.
    Under context parallelism `t` holds this rank's chunks, and `freqs` and `cu_seqlens` describe the whole.
    """
    owner = "apply_rotary_pos_emb"
    _checks.one_of(owner, "tensor_format", tensor_format, ("sbhd", "bshd", "thd"))
    _checks.require(cu_seqlens is not None or tensor_format != "thd", owner, "cu_seqlens", "given for thd", None)
    request = Request("rope", "x", t)
    request.inputs["angles"] = freqs
    if cu_seqlens is not None:
        request.inputs["cu_seqlens"] = cu_seqlens
    if start_positions is not None:
        request.inputs["start_positions"] = start_positions
    if cp_size != 1:
        _checks.require(0 <= cp_rank < cp_size, owner, "cp_rank", f"from 0 to cp_size - 1 = {cp_size - 1}", cp_rank)
    group = None if cp_size == 1 else GroupSpec(0, cp_size, cp_rank)  # it exchanges nothing
    with torch.autocast(t.device.type, enabled=False):
        return run(request, Rope(tensor_format, bool(interleaved), group))[0]
