"""Newton-Schulz on matrices whose rows or columns are spread over ranks: the collectives between the core's stages."""

import itertools
import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.pytorch import _native

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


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


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    if type(tensor) in _PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if type(tensor) not in _PLAIN and is_dtensor(tensor) else tensor


def shaped_like(model: Tensor, shard: Tensor) -> Tensor:
    """A DTensor with this shard if `model` is one."""
    if not is_dtensor(model):
        return shard
    strides = torch.empty(model.shape, device="meta").stride()
    return type(model).from_local(shard, model.device_mesh, model.placements, shape=model.shape, stride=strides)


def simplify(x: "DTensor") -> tuple[tuple[Any, ...], Split | None]:
    """Placements like x's that are no sums, and cut its matrices along one axis of the mesh at most; and that cut."""
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    cuts = [axis for axis, placement in enumerate(placements) if getattr(placement, "dim", -1) >= x.ndim - 2]
    split = None
    for axis in reversed(cuts):
        if split is None and type(placements[axis]) is Shard:
            dim = placements[axis].dim - x.ndim
            split = Split.of(x.device_mesh.get_group(axis), dim, x.shape[dim])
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


def _by_gram_matrices(x: Tensor, options: str, split: Split) -> Tensor:
    options += f" split={'rows' if split.dim == -2 else 'columns'}"
    (norms,) = _native.run("orthogonalize_shard", f"{options} stage=0", {"x": x})
    squares = norms.double().square()
    dist.all_reduce(squares, group=split.group)
    inputs = {"norms": squares.sqrt().float()}
    for stage in itertools.count(1):
        state, *gram = _native.run("orthogonalize_shard", f"{options} stage={stage}", {"x": x, **inputs})
        if not gram:
            break
        dist.all_reduce(gram[0], group=split.group)
        inputs = {"state": state, "gram": gram[0]}
    return state


def orthogonalize(x: Tensor, options: str, split: Split | None) -> Tensor:
    """This rank's shard of the result."""
    if split is None or len(split.sizes) == 1:
        return _native.run("orthogonalize", options, {"x": x})[0]
    batch, other = math.prod(x.shape[:-2]), -3 - split.dim
    length, has_enough = sum(split.sizes), batch >= len(split.sizes)
    if length > x.shape[other] or (length == x.shape[other] and not has_enough):
        return _by_gram_matrices(x, options, split)
    # The matrices must move. Where each rank can have some whole, no work is repeated and nothing more travels.
    new = Split.of(split.group, -3, batch) if has_enough else Split.of(split.group, other, x.shape[other])
    moved = _exchange(x.reshape(batch, *x.shape[-2:]), split, new)
    result = orthogonalize(moved, options, None) if has_enough else _by_gram_matrices(moved, options, new)
    return _exchange(result, new, split).view(x.shape)
