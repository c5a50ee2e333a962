"""Newton-Schulz on matrices whose rows or columns are spread over ranks: the collectives between the core's stages."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo._spec.optimizers import Orthogonalize
from octavo.pytorch._bridge import native

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Split(NamedTuple):
    """How an axis is spread over a group. Each rank has the next `sizes[rank]` places."""

    group: "dist.ProcessGroup"
    dim: int  # counted from the end
    sizes: tuple[int, ...]

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @staticmethod
    def of(group: "dist.ProcessGroup", dim: int, length: int) -> "Split":
        """As `torch.chunk` cuts it, and DTensor with it."""
        ranks = dist.get_world_size(group)
        each = -(-length // ranks)
        return Split(group, dim, tuple(max(min(each, length - rank * each), 0) for rank in range(ranks)))


def simplify(x: "DTensor", flattened: bool = False, may_cut: bool = True) -> tuple[tuple[Any, ...], Split | None]:
    """Placements like x's that are no sums, and cut its matrices along one axis of the mesh at most; and that cut.

    A `flattened` tensor is one matrix, whose rows are its first axis.
    """
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    first = 0 if flattened else x.ndim - 2
    cuts = [axis for axis, placement in enumerate(placements) if getattr(placement, "dim", -1) >= first]
    split = None
    for axis in reversed(cuts):
        dim = placements[axis].dim
        if may_cut and split is None and type(placements[axis]) is Shard and not (flattened and dim > 0):
            split = Split.of(x.device_mesh.get_group(axis), dim - first - 2, x.shape[dim])
        else:
            placements[axis] = Replicate()
    return tuple(placements), split


def _exchange(x: Tensor, old: Split, new: Split) -> Tensor:
    """Makes one axis whole and cuts another."""
    pieces = x.split(list(new.sizes), new.dim)
    shapes = [list(pieces[new.rank].shape) for _ in old.sizes]
    for shape, size in zip(shapes, old.sizes, strict=True):
        shape[old.dim] = size
    counts = [math.prod(shape) for shape in shapes]
    received = x.new_empty(sum(counts))
    sent = torch.cat([piece.flatten() for piece in pieces])
    dist.all_to_all_single(received, sent, counts, [piece.numel() for piece in pieces], group=old.group)
    return torch.cat([part.view(shape) for part, shape in zip(received.split(counts), shapes, strict=True)], old.dim)


def _by_gram_matrices(x: Tensor, spec: Orthogonalize, split: Split) -> Tensor:
    tall = split.dim == -2
    (norms,) = native.run_spec(spec.of_shard(tall), {"x": x})
    squares = norms.double().square()
    dist.all_reduce(squares, group=split.group)
    inputs = {"norms": squares.sqrt().float()}
    for stage in itertools.count(1):
        state, *gram = native.run_spec(spec.of_shard(tall, stage), {"x": x, **inputs})
        if not gram:
            break
        dist.all_reduce(gram[0], group=split.group)
        inputs = {"state": state, "gram": gram[0]}
    return state


def orthogonalize(x: Tensor, spec: Orthogonalize, split: Split | None) -> Tensor:
    """This rank's shard of the result."""
    if split is None or len(split.sizes) == 1:
        return native.run_spec(spec, {"x": x})[0]
    batch, other = math.prod(x.shape[:-2]), -3 - split.dim
    length, has_enough = sum(split.sizes), batch >= len(split.sizes)
    if length > x.shape[other] or (length == x.shape[other] and not has_enough):
        return _by_gram_matrices(x, spec, split)
    # The matrices must move. Where each rank can have some whole, no work is repeated and nothing more travels.
    new = Split.of(split.group, -3, batch) if has_enough else Split.of(split.group, other, x.shape[other])
    moved = _exchange(x.reshape(batch, *x.shape[-2:]), split, new)
    result = orthogonalize(moved, spec, None) if has_enough else _by_gram_matrices(moved, spec, new)
    return _exchange(result, new, split).view(x.shape)
