"""Moving tokens to the rows of their experts and back, for models that assemble their own mixture of experts.

Every move is given by positions: int32 [tokens, slots], with the row of each of a token's copies, or -1 for none. A
position past the last row is a copy that was lost, for which the core gives NaN.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from octavo import _checks
from octavo._spec.ops import OpSpec, Permute, Unpermute
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.experts.inputs import Counts, host_counts, to_device
from octavo.pytorch._quantization import autocast


def run_exactly(request: Request, spec: OpSpec) -> Sequence[Tensor]:
    """For ops that move or choose, which `torch.autocast` must not round and which compile for one shape at a time."""
    if torch.compiler.is_compiling():
        for size in itertools.chain(*[x.shape for x in request.inputs.values()]):
            guard_scalar(size)
    if not torch.is_autocast_enabled(request.device.type):
        return run(request, spec)
    with torch.autocast(request.device.type, enabled=False):
        return run(request, spec)


def _spread(x: Tensor, positions: Tensor, rows: int) -> Tensor:
    request = Request("permute", "x", x)
    request.inputs["positions"] = positions
    return run_exactly(request, Permute(int(guard_scalar(rows))))[0]


def _spread_probs(probs: Tensor, positions: Tensor, rows: int) -> Tensor:
    return _spread(probs.reshape(-1, 1), positions.reshape(-1, 1), rows).view(rows)


def _merge(x: Tensor, positions: Tensor, probs: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    request = Request("unpermute", "x", x)
    given = {"positions": positions, "probs": probs, "residual": residual}
    request.inputs.update({name: tensor for name, tensor in given.items() if tensor is not None})
    return run_exactly(request, Unpermute())[0]


def _sort(
    owner: str, inp: Tensor, routing_map: Tensor, rows: int, map_type: str, drop_overflow: bool
) -> tuple[Tensor, int]:
    """The positions that order the copies by expert and then by token, and the number of rows."""
    fits = inp.dim() == routing_map.dim() == 2 and len(inp) == len(routing_map)
    shapes = [list(inp.shape), list(routing_map.shape)]
    _checks.require(fits, owner, "inp and routing_map", "matrices with a row for each token", shapes)
    if _checks.one_of(owner, "map_type", map_type, ("mask", "index")) == "index":
        _checks.require(not routing_map.is_floating_point(), owner, "routing_map", "of integers", routing_map.dtype)
        rows = rows if rows > 0 else routing_map.numel()
        taken = routing_map >= 0
        order = routing_map.where(taken, torch.iinfo(routing_map.dtype).max).flatten().argsort(stable=True)
        positions = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
        positions = positions.view(taken.shape)
    else:
        taken = routing_map != 0
        positions = (taken.T.flatten().cumsum(0) - 1).view(taken.T.shape).T
        if rows < 0:
            rows = int(taken.sum())
        elif taken.is_cpu and not drop_overflow and not torch.compiler.is_compiling():
            copies = int(taken.sum())
            _checks.require(rows >= copies, owner, "num_out_tokens", f"at least {copies} without drop_overflow", rows)
    kept = taken & (positions < rows) if drop_overflow else taken
    return positions.where(kept, -1).int().contiguous(), rows


def _padded(positions: Tensor, pad_offsets: Tensor) -> Tensor:
    return torch.where(positions < 0, -1, positions + pad_offsets).int()


def _move_chunks(sizes: Tensor, new_starts: Tensor, rows: int) -> Tensor:
    """The positions that give each run of rows a new start. Rows after the last run have none."""
    ends, row = sizes.cumsum(0), torch.arange(rows, device=sizes.device)
    chunk = torch.searchsorted(ends, row, right=True)
    shift = (new_starts - ends + sizes)[chunk.clamp(max=len(sizes) - 1)]
    return torch.where(chunk < len(sizes), row + shift, -1).int()[:, None]


def _reorder_chunks(sizes: Tensor, order: Tensor, rows: int) -> Tensor:
    ordered = sizes[order]
    return _move_chunks(sizes, torch.zeros_like(sizes).scatter(0, order, ordered.cumsum(0) - ordered), rows)


def _check_probs(owner: str, probs: Tensor, shape: Sequence[int]) -> None:
    _checks.require(probs.shape == shape, owner, "the shape of probs", str(list(shape)), list(probs.shape))


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
    *,
    drop_overflow: bool = False,
) -> tuple[Tensor, Tensor]:
    """The tokens' copies, ordered by expert and then by token, and the map that `moe_unpermute` takes.

    `routing_map` is a mask [tokens, experts], or with `map_type="index"` expert numbers [tokens, topk]. More copies
    than `num_out_tokens` give NaN, unless `drop_overflow` asks to drop the last ones.
    """
    positions, rows = _sort("moe_permute", inp, routing_map, num_out_tokens, map_type, drop_overflow)
    return _spread(inp, positions, rows), positions


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1, *, drop_overflow: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` with a mask. It gives the copies, the probability of each, and the map."""
    _check_probs("moe_permute_with_probs", probs, routing_map.shape)
    positions, rows = _sort("moe_permute_with_probs", inp, routing_map, num_out_tokens, "mask", drop_overflow)
    return _spread(inp, positions, rows), _spread_probs(probs, positions, rows), positions


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also pads each expert's rows with zeros, and appends `pad_offsets` and the padded counts. It reads the counts."""
    owner = "moe_permute_and_pad_with_probs"
    _check_probs(owner, probs, routing_map.shape)
    counts = host_counts(owner, "tokens_per_expert", tokens_per_expert, routing_map.shape[-1], routing_map.numel())
    positions, _ = _sort(owner, inp, routing_map, routing_map.numel(), "mask", False)
    chosen = (routing_map != 0).sum(0).tolist()
    _checks.require(counts == chosen, owner, "tokens_per_expert", f"the counts of routing_map, {chosen}", counts)
    _checks.size(owner, "align_size", align_size)
    padding = [-count % align_size for count in counts]
    pad_offsets = to_device([0, *itertools.accumulate(padding[:-1])], inp.device)
    padded, rows = _padded(positions, pad_offsets), sum(counts) + sum(padding)
    padded_counts = tokens_per_expert + -tokens_per_expert % align_size
    return _spread(inp, padded, rows), _spread_probs(probs, padded, rows), positions, pad_offsets, padded_counts


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """The sum of each token's copies, weighted by `merging_probs`, which is shaped like the routing map."""
    _checks.one_of("moe_unpermute", "map_type", map_type, ("mask", "index"))
    if probs is not None and merging_probs is not None:
        _checks.require(False, "moe_unpermute", "probs", "None beside its new name, merging_probs", "both")
    positions = row_id_map if pad_offsets is None else _padded(row_id_map, pad_offsets)
    merged = _merge(inp, positions, merging_probs if probs is None else probs)
    return merged if restore_shape is None else merged.view(*restore_shape)


def _sorted_chunks(owner: str, inp: Tensor, split_sizes: Counts, sorted_index: Counts) -> Tensor:
    sizes, order = torch.as_tensor(split_sizes).long(), torch.as_tensor(sorted_index).long()
    fits = inp.dim() == 2 and sizes.dim() == 1 and len(sizes) > 0 and sizes.shape == order.shape
    shapes = [list(each.shape) for each in (inp, sizes, order)]
    _checks.require(fits, owner, "inp, split_sizes and sorted_index", "a matrix and two vectors of one length", shapes)
    if sizes.is_cpu and not torch.compiler.is_compiling():
        host_counts(owner, "split_sizes", sizes, len(sizes), len(inp))
    if order.is_cpu and not torch.compiler.is_compiling():
        listed = order.tolist()
        _checks.require(sorted(listed) == list(range(len(order))), owner, "sorted_index", "a permutation", listed)
    sizes, order, rows = sizes.to(inp.device), order.to(inp.device), len(inp)
    # What the host could not check without waiting is checked on the device, where a fault loses every row.
    is_permutation = (order.sort().values == torch.arange(len(order), device=inp.device)).all()
    valid = is_permutation & ((sizes >= 0) & (sizes <= rows)).all() & (sizes.sum() <= rows)
    return _reorder_chunks(sizes * valid, order * valid, rows).where(valid, rows)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Counts, sorted_index: Counts) -> Tensor:
    """Cuts the rows into chunks, and joins those in the order of `sorted_index`."""
    return _spread(inp, _sorted_chunks("moe_sort_chunks_by_index", inp, split_sizes, sorted_index), len(inp))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Counts, sorted_index: Counts
) -> tuple[Tensor, Tensor]:
    """Likewise, and moves each row's probability with it."""
    _check_probs("moe_sort_chunks_by_index_with_probs", probs, inp.shape[:1])
    positions = _sorted_chunks("moe_sort_chunks_by_index_with_probs", inp, split_sizes, sorted_index)
    return _spread(inp, positions, len(inp)), _spread_probs(probs, positions, len(inp))


class _Padding(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = _checks.size(self, "num_gemms", num_gemms)
        self.align_size = None if align_size is None else _checks.size(self, "align_size", align_size)

    def _positions(self, inp: Tensor, m_splits: Counts, rows: int) -> tuple[Tensor, list[int]]:
        """Where each row goes, and the padded counts."""
        counts = host_counts(self, "m_splits", m_splits, self.num_gemms, rows)
        if self.align_size is None:  # settled once, since a recomputation runs outside `autocast`
            scope = autocast.local.scope
            operands = scope.settings.recipe.operands if scope and scope.settings else ()
            self.align_size = {"nv": 128, "mx": 32}.get(operands[0].input.scheme if operands else "", 16)
        padded = [count + -count % self.align_size for count in counts]
        sizes, starts = to_device([*counts, 0, *itertools.accumulate(padded[:-1])], inp.device).chunk(2)
        return _move_chunks(sizes, starts, sum(counts)), padded

    def _check_rows(self, inp: Tensor, rows: int) -> None:
        _checks.require(inp.shape[:-1].numel() == rows, self, "the input's rows", f"{rows}", list(inp.shape))


class Fp8Padding(_Padding):
    """Pads each expert's rows with zeros to a multiple of `align_size`. Octavo's own layers never need that.

    By default it is 16, or under the recipe of the first call 32 for MXFP8 and 128 for NVFP4.
    """

    def forward(self, inp: Tensor, m_splits: Counts) -> tuple[Tensor, list[int]]:
        positions, padded = self._positions(inp, m_splits, inp.shape[:-1].numel())
        self._check_rows(inp, len(positions))
        return _spread(inp, positions, sum(padded)), padded


class Fp8Unpadding(_Padding):
    """Removes the rows that `Fp8Padding` added. It takes the counts without padding."""

    def forward(self, inp: Tensor, m_splits: Counts) -> Tensor:
        positions, padded = self._positions(inp, m_splits, inp.shape[:-1].numel())
        self._check_rows(inp, sum(padded))
        return _merge(inp, positions)
