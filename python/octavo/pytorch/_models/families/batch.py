"""Which tokens of a batch the layers compute, and in which sequences.

The host works that out from one copy of the batch's masks and positions, the only time that it waits for the GPU.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._models.families.padding_guard import guard_padding

_SIZES_PER_DOUBLING = 16  # of the token count: few enough for plans to be reused, at about 3% more tokens
_FEWEST_SUMS = 16


class Given(NamedTuple):
    """What says how a batch of [rows, length] tokens falls into sequences. Each tensor may be absent."""

    rows: int
    length: int
    kind: str  # of Transformers' attention function, which decides what the others mean
    mask: Tensor | None = None  # [rows, length], 0 in padding
    read: Tensor | None = None  # [rows, length], where padding's results count; by default before a real token
    positions: Tensor | None = None  # [rows or 1, length], if they may restart
    query_sums: Tensor | None = None  # flash attention's `cu_seq_lens`
    key_sums: Tensor | None = None
    window: int | None = None  # the narrowest of any layer


class Batch(NamedTuple):
    """Tokens as the layers take them: [rows, length, ...] in bshd, and [1, tokens, ...] in thd."""

    rows: int
    length: int
    tokens: int
    lengths: dict[str, Tensor]  # the core's inputs; none in bshd
    places: Tensor | None = None  # of the kept tokens among all, unless all are kept. Zeros follow them.

    @property
    def layout(self) -> str:
        return "thd" if self.lengths else "bshd"

    def pack(self, x: Tensor) -> Tensor:
        if not self.lengths:
            return x
        kept = x.flatten(0, 1) if self.places is None else x.flatten(0, 1).index_select(0, self.places)
        return (kept if len(kept) == self.tokens else nn.functional.pad(kept, (0, 0, 0, self.tokens - len(kept))))[None]

    def unpack(self, x: Tensor) -> Tensor:
        """With zeros for the tokens that were not kept."""
        if not self.lengths:
            return x
        count = self.rows * self.length
        kept = x.squeeze(0)
        if (real := count if self.places is None else len(self.places)) < self.tokens:
            kept = kept[:real]
        if self.places is not None:
            kept = kept.new_zeros(count, kept.shape[1]).index_copy(0, self.places, kept)
        return kept.view(self.rows, self.length, -1)

    def guard(self, model: nn.Module, results: Iterable[Tensor]) -> None:
        """Refuses a gradient for the zeros that `unpack` has put into these."""
        if self.places is not None and len(self.places) < self.rows * self.length:
            guard_padding(type(model).__name__, results, self.places)


class _Sequences(NamedTuple):
    """On the host."""

    query_sums: Tensor
    key_sums: Tensor | None = None  # if padding follows the keys of some sequence, and is among its queries
    places: Tensor | None = None  # those of the sequences, and then those of tokens that see no key


def whole(rows: int, length: int) -> Batch:
    return Batch(rows, length, rows * length, {})


def _rounded(tokens: int) -> int:
    step = max((1 << (tokens.bit_length() - 1)) // _SIZES_PER_DOUBLING, 1)
    return -(-tokens // step) * step


def _on_host(given: Given, device: torch.device) -> Given:
    tensors = {name: value for name, value in given._asdict().items() if isinstance(value, Tensor)}
    if not tensors:
        return given
    flat = torch.cat([each.to(device, torch.int64).flatten() for each in tensors.values()]).cpu()
    parts = flat.split([each.numel() for each in tensors.values()])
    copies = {name: part.view(each.shape) for (name, each), part in zip(tensors.items(), parts, strict=True)}
    return given._replace(**copies)  # type: ignore[arg-type]


def _sums(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.cumsum(0), (1, 0))


def _padded(given: Given, real: Tensor) -> _Sequences | None:
    """Padding that is read gets what the original gives it.

    After a sequence it sees that sequence's keys, but under flash attention none. Before one it sees none. Attention
    then gives zeros, except the eager one, which averages over the whole row and is left to do so.
    """
    columns = torch.arange(given.length, device="cpu")
    counts, first = real.sum(1), real.byte().argmax(1, keepdim=True)
    ends = first + counts[:, None]
    if not torch.equal(real, (columns >= first) & (columns < ends)):
        return None
    read = nn.functional.pad(real[:, 1:], (0, 1)) if given.read is None else given.read.bool()
    queries = real
    if given.kind != "flash":
        last = ((read | real) * columns).amax(1, keepdim=True)
        queries = (columns >= first) & (columns <= last) & (counts[:, None] > 0)
    blind, beyond = read & ~queries, queries.sum(1) - counts
    if given.kind == "eager" and (blind.any() or beyond.max() >= (given.window or math.inf)):
        return None
    places = torch.cat([each.flatten().nonzero()[:, 0] for each in (queries, blind)])
    if len(places) == 0:
        return None
    return _Sequences(_sums(counts + beyond), _sums(counts) if beyond.any() else None, places)


def _packed(given: Given) -> _Sequences | None:
    """The sequences of a batch without padding. None where the original's are not well defined."""
    total, positions, sums = given.rows * given.length, given.positions, given.query_sums
    if sums is not None and given.key_sums is not None:
        sound = torch.equal(sums, given.key_sums) and sums[0] == 0 and sums[-1] == total and (sums.diff() >= 0).all()
        return _Sequences(sums.unique_consecutive()) if sound else None
    starts = torch.zeros(given.rows, given.length, dtype=torch.bool, device="cpu")
    starts[:, 0] = True
    if positions is not None:
        jumps = positions.diff() != 1
        if given.kind != "flash":
            starts[:, 1:] = jumps
        elif jumps.any():
            starts = positions == positions.min()
            if not starts[0, 0]:
                return None
    return _Sequences(nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=total))


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def arrange(given: Given, device: torch.device, may_pack: bool) -> Batch | None:
    """None if the core cannot attend as the original would, or if that takes the layout thd and `may_pack` is false."""
    host = _on_host(given, device)
    real = None if host.mask is None else host.mask.bool()
    sequences = _packed(host) if real is None or real.all() else _padded(host, real)
    if sequences is None:
        return None
    rows, length, (sums, key_sums, places) = given.rows, given.length, sequences
    tokens = _rounded(rows * length if places is None else len(places))
    are_rows = places is None and len(sums) == rows + 1 and bool((sums.diff() == length).all())
    if are_rows and (tokens == rows * length or not may_pack):
        return whole(rows, length)
    if not may_pack:
        return None

    def for_core(sums: Tensor) -> Tensor:
        """Empty sequences round their number up."""
        entries = max(1 << (len(sums) - 1).bit_length(), _FEWEST_SUMS)
        return _upload(nn.functional.pad(sums, (0, entries - len(sums)), value=int(sums[-1])).int(), device)

    lengths = {"cu_seqlens_q": for_core(sums)}
    if key_sums is not None:
        lengths |= {"cu_seqlens_kv": for_core(key_sums), "cu_seqlens_kv_padded": lengths["cu_seqlens_q"]}
    return Batch(rows, length, tokens, lengths, None if places is None else _upload(places, device))
