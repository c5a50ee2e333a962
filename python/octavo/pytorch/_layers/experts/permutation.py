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
from octavo._docstrings import with_arguments
from octavo._spec.ops import OpSpec, Permute, Unpermute
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.experts.inputs import Counts, host_counts, to_device
from octavo.pytorch._quantization import autocast

_ARGUMENTS = """
inp: The tokens, [tokens, hidden].
probs: Each token's probability for each expert, [tokens, experts].
routing_map: A mask [tokens, experts] that is true, or not 0, where a token goes to an expert.
num_out_tokens: The number of rows of the result. Rows without a copy are zero. A negative number stands for
    the number of copies, and counting those waits for the device.
drop_overflow: Drops the copies that do not fit into `num_out_tokens` rows. Without it, too many copies make
    all rows NaN, or raise `ValueError` for a mask on the CPU.
split_sizes: The number of rows in each chunk, as a list or a tensor. Rows after the last chunk are spare,
    and give zeros.
sorted_index: A permutation of the chunks' numbers: the chunk that comes first, then the second, and so on.
    Bad sizes or a bad permutation raise `ValueError` if they are on the host, and give NaN if they are on a
    GPU.
num_gemms: The number of experts.
align_size: The multiple to which each expert's rows are padded. The default is settled by the recipe of the
    first call: 32 for MXFP8, 128 for NVFP4, and otherwise 16.
m_splits: How many rows each expert has without padding, as a list or a tensor. They are read on the host.
"""


def run_exactly(request: Request, spec: OpSpec) -> Sequence[Tensor]:
    """For ops that move or choose, which `torch.autocast` must not round and which compile for one shape at a time."""
    if torch.compiler.is_compiling():
        for size in itertools.chain(*[x.shape for x in request.inputs.values()]):
            guard_scalar(size)
    if not torch.is_autocast_enabled(request.device.type):
        return run(request, spec)
    with torch.autocast(request.device.type, enabled=False):
        return run(request, spec)


def spread_copies(x: Tensor, positions: Tensor, rows: int) -> Tensor:
    request = Request("permute", "x", x)
    request.inputs["positions"] = positions
    return run_exactly(request, Permute(int(guard_scalar(rows))))[0]


def _spread_probs(probs: Tensor, positions: Tensor, rows: int) -> Tensor:
    return spread_copies(probs.reshape(-1, 1), positions.reshape(-1, 1), rows).view(rows)


def merge_copies(x: Tensor, positions: Tensor, probs: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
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


@with_arguments(_ARGUMENTS)
def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
    *,
    drop_overflow: bool = False,
) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts, and orders the copies by expert and then by token.

    That is the order in which `GroupedLinear` and `GroupedMLP` take their rows. `moe_unpermute` goes back. Both are
    differentiable.

    Args:
        {inp}
        routing_map: For `"mask"`, a mask [tokens, experts] that is true where a token goes to an expert. For `"index"`,
            the numbers of each token's experts, [tokens, topk], where a negative one stands for none.
        num_out_tokens: The number of rows of the result. Rows without a copy are zero. For `"mask"`, a negative number
            stands for the number of copies, and counting those waits for the device. For `"index"`, 0 or less stands
            for `tokens * topk`.
        max_token_num: No effect. It is accepted for programs written for Transformer Engine.
        map_type: What `routing_map` is: `"mask"` or `"index"`.
        {drop_overflow}

    Returns:
        The copies, [rows, hidden], and the `row_id_map` for `moe_unpermute`. That is int32 and shaped like
        `routing_map`, and has the row of each copy, or -1 for none.

    Example:
        ```python
        tokens = torch.tensor([[1.0], [2.0], [3.0]])
        rows, row_id_map = te.moe_permute(tokens, torch.tensor([[False, True], [True, True], [True, False]]))
        assert rows.flatten().tolist() == [2, 3, 1, 2]  # expert 0's tokens, then expert 1's
        ```
    """
    positions, rows = _sort("moe_permute", inp, routing_map, num_out_tokens, map_type, drop_overflow)
    return spread_copies(inp, positions, rows), positions


@with_arguments(_ARGUMENTS)
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1, *, drop_overflow: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Does what `moe_permute` does with a mask, and moves each copy's probability along with it.

    Args:
        {inp, probs, routing_map, num_out_tokens, drop_overflow}

    Returns:
        The copies [rows, hidden], their probabilities [rows], and the `row_id_map` for `moe_unpermute`.

    Example:
        ```python
        probs = torch.tensor([[0.0, 1.0], [0.25, 0.75]])
        rows, row_probs, row_id_map = te.moe_permute_with_probs(torch.randn(2, 8), probs, probs > 0)
        assert rows.shape == (3, 8) and row_probs.tolist() == [0.25, 1, 0.75]
        ```
    """
    _check_probs("moe_permute_with_probs", probs, routing_map.shape)
    positions, rows = _sort("moe_permute_with_probs", inp, routing_map, num_out_tokens, "mask", drop_overflow)
    return spread_copies(inp, positions, rows), _spread_probs(probs, positions, rows), positions


@with_arguments(_ARGUMENTS)
def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Does what `moe_permute_with_probs` does, and pads each expert's rows with zeros.

    It reads the counts on the host, and so waits for the device. Octavo's own layers need no padding.

    Args:
        {inp, probs, routing_map}
        tokens_per_expert: How many tokens go to each expert, [experts]. It must be what `routing_map` counts.
        align_size: The multiple to which each expert's rows are padded.

    Returns:
        A tuple of the padded copies [rows, hidden], their probabilities [rows], the `row_id_map`, the `pad_offsets` and
        the padded counts [experts]. `moe_unpermute` takes the third and the fourth.

    Example:
        ```python
        probs = torch.tensor([[0.0, 1.0], [0.25, 0.75]])
        chosen = probs > 0
        rows, *_, counts = te.moe_permute_and_pad_with_probs(torch.randn(2, 8), probs, chosen, chosen.sum(0), 4)
        assert rows.shape == (8, 8) and counts.tolist() == [4, 4]
        ```
    """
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
    return spread_copies(inp, padded, rows), _spread_probs(probs, padded, rows), positions, pad_offsets, padded_counts


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Brings the experts' rows back to their tokens, and adds up each token's copies in FP32.

    Args:
        inp: The rows, [rows, hidden], in the order that `moe_permute` gave. A token whose map names a row past the last
            becomes NaN.
        row_id_map: The map that came with that order.
        merging_probs: The weight of each copy, shaped like the routing map. By default each has the weight 1.
        restore_shape: A shape in which to view the result.
        map_type: `"mask"` or `"index"`. It changes nothing, since both kinds of `row_id_map` are read in the same way.
        probs: The older name of `merging_probs`. Give at most one of the two.
        pad_offsets: Those from `moe_permute_and_pad_with_probs`, if the rows are padded.

    Returns:
        The sums, [tokens, hidden], or in `restore_shape`.

    Example:
        ```python
        tokens, probs = torch.randn(2, 8), torch.tensor([[0.0, 1.0], [0.25, 0.75]])
        rows, row_id_map = te.moe_permute(tokens, probs > 0)
        torch.testing.assert_close(te.moe_unpermute(rows, row_id_map, merging_probs=probs), tokens)
        ```
    """
    _checks.one_of("moe_unpermute", "map_type", map_type, ("mask", "index"))
    if probs is not None and merging_probs is not None:
        _checks.require(False, "moe_unpermute", "probs", "None beside its new name, merging_probs", "both")
    positions = row_id_map if pad_offsets is None else _padded(row_id_map, pad_offsets)
    merged = merge_copies(inp, positions, merging_probs if probs is None else probs)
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


@with_arguments(_ARGUMENTS)
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Counts, sorted_index: Counts) -> Tensor:
    """Cuts the rows into consecutive chunks, and joins those in another order.

    Args:
        inp: The rows, [rows, hidden].
        {split_sizes, sorted_index}

    Returns:
        The rows in their new order, shaped like `inp`.

    Example:
        ```python
        rows = torch.tensor([[1.0], [2.0], [3.0]])
        assert te.moe_sort_chunks_by_index(rows, [1, 2], [1, 0]).flatten().tolist() == [2, 3, 1]
        ```
    """
    return spread_copies(inp, _sorted_chunks("moe_sort_chunks_by_index", inp, split_sizes, sorted_index), len(inp))


@with_arguments(_ARGUMENTS)
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Counts, sorted_index: Counts
) -> tuple[Tensor, Tensor]:
    """Does what `moe_sort_chunks_by_index` does, and moves each row's probability along with it.

    Args:
        inp: The rows, [rows, hidden].
        probs: The probability of each row, [rows].
        {split_sizes, sorted_index}

    Returns:
        The rows and the probabilities in their new order.

    Example:
        ```python
        probs = torch.tensor([1.0, 0.5, 0.25])
        rows, probs = te.moe_sort_chunks_by_index_with_probs(torch.randn(3, 8), probs, [1, 2], [1, 0])
        assert probs.tolist() == [0.5, 0.25, 1]
        ```
    """
    _check_probs("moe_sort_chunks_by_index_with_probs", probs, inp.shape[:1])
    positions = _sorted_chunks("moe_sort_chunks_by_index_with_probs", inp, split_sizes, sorted_index)
    return spread_copies(inp, positions, len(inp)), _spread_probs(probs, positions, len(inp))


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


@with_arguments(_ARGUMENTS)
class Fp8Padding(_Padding):
    """Pads each expert's rows with zeros to a multiple of `align_size`.

    It is for models written for Transformer Engine. Octavo's own layers take any counts.

    Args:
        {num_gemms, align_size}

    Example:
        ```python
        padded, counts = te.Fp8Padding(2)(torch.randn(20, 8), [3, 17])
        assert counts == [16, 32] and padded.shape == (48, 8)
        ```
    """

    @with_arguments(_ARGUMENTS)
    def forward(self, inp: Tensor, m_splits: Counts) -> tuple[Tensor, list[int]]:
        """Adds the rows of zeros.

        Args:
            inp: The rows, sorted by expert, [rows, hidden]. There must be as many as `m_splits` adds up to.
            {m_splits}

        Returns:
            The padded rows, and a list of the padded counts.
        """
        positions, padded = self._positions(inp, m_splits, inp.shape[:-1].numel())
        self._check_rows(inp, len(positions))
        return spread_copies(inp, positions, sum(padded)), padded


@with_arguments(_ARGUMENTS)
class Fp8Unpadding(_Padding):
    """Removes the rows that `Fp8Padding` added.

    Args:
        {num_gemms, align_size}

    Example:
        ```python
        rows = torch.randn(20, 8)
        padded, _ = te.Fp8Padding(2)(rows, [3, 17])
        assert torch.equal(te.Fp8Unpadding(2)(padded, [3, 17]), rows)
        ```
    """

    @with_arguments(_ARGUMENTS)
    def forward(self, inp: Tensor, m_splits: Counts) -> Tensor:
        """Drops each expert's rows of padding.

        Args:
            inp: The padded rows, [padded rows, hidden].
            {m_splits}

        Returns:
            The rows without padding, [sum of m_splits, hidden].
        """
        positions, padded = self._positions(inp, m_splits, inp.shape[:-1].numel())
        self._check_rows(inp, sum(padded))
        return merge_copies(inp, positions)
