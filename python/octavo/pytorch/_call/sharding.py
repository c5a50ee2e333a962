"""How tensor parallelism cuts a module's parameters, and where a rank's part lies in the whole."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.ops import Ring
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._torch import is_dtensor, local


class Cut(NamedTuple):
    """How tensor parallelism cuts a parameter: along `axis`, each of its consecutive sections into equal parts."""

    axis: int
    sections: tuple[int, ...]  # as large as a rank has them


class Shard(NamedTuple):
    """Where a rank's values of a parameter lie in the whole: a box for each section that it has some of."""

    whole: list[int]
    boxes: list[tuple[list[int], list[int], list[int]]]  # the corner in the rank's tensor, that in the whole, the size

    @staticmethod
    def of(parameter: Tensor, cut: Cut | None, group: Group | None) -> "Shard":
        size, corner = list(parameter.shape), [0] * parameter.dim()
        if is_dtensor(parameter):
            (chunk,) = parameter.__create_chunk_list__()
            size, corner = list(chunk.sizes), list(chunk.offsets)
        whole = list(parameter.shape)
        if cut is None or group is None:
            return Shard(whole, [([0] * len(size), corner, size)] if 0 not in size else [])

        def along(values: list[int], value: int) -> list[int]:
            return [*values[: cut.axis], value, *values[cut.axis + 1 :]]

        boxes, start, first = [], 0, corner[cut.axis]
        for section in cut.sections:
            low, high = max(start, first), min(start + section, first + size[cut.axis])
            if low < high and 0 not in size:
                place = start * group.ranks + section * group.rank + low - start
                boxes.append((along([0] * len(size), low - first), along(corner, place), along(size, high - low)))
            start += section
        return Shard(along(whole, whole[cut.axis] * group.ranks), boxes)

    def views(self, own: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """Each box of a tensor that is laid out like the parameter, and its corner in the whole."""
        for here, there, size in self.boxes:
            yield box(local(own).detach(), here, size), there


def box(tensor: Tensor, corner: list[int], size: Any) -> Tensor:
    return tensor[tuple(slice(start, start + count) for start, count in zip(corner, size, strict=True))]


class TensorSplit:
    """A module's place in tensor parallelism. Its group may come after construction."""

    ring: Ring | None = None

    def __init__(self, ranks: int, sequence_parallel: bool, group: Group | None) -> None:
        self.ranks = ranks
        self.sequence_parallel = sequence_parallel
        self.group = group
        self.cuts: dict[str, Cut] = {}
        self.draws: dict[str, Tensor] = {}  # whole initial weights, on the host, until the group tells the rank

    def share(self, owner: object, argument: str, size: int) -> int:
        _checks.require(
            size % self.ranks == 0, owner, argument, f"a multiple of the {self.ranks} ranks of tp_group", size
        )
        return size // self.ranks

    def require_group(self) -> Group:
        if self.group is None:
            raise RuntimeError(f"tp_size is {self.ranks}, but there is no group: call set_tensor_parallel_group first")
        return self.group


# Those with cut parameters, so that code which sees only tensors, such as an optimizer, can find how each is cut.
split_modules: weakref.WeakKeyDictionary[nn.Module, TensorSplit] = weakref.WeakKeyDictionary()


def cut_parameters() -> dict[Tensor, tuple[TensorSplit, Cut]]:
    """Those of all living layers that are cut among several ranks."""
    return {
        parameter: (split, split.cuts[name])
        for module, split in list(split_modules.items())
        for name, parameter in module.named_parameters(recurse=False)
        if name in split.cuts and split.ranks > 1
    }


def initialize(
    weight: Tensor, split: TensorSplit | None, name: str, tracked: bool, fill: Callable[[Tensor], object]
) -> None:
    """Every rank draws the whole weight and keeps its part, so that one seed gives one model on any number of ranks.

    A tracker's stream is meant to differ between the ranks of tensor parallelism, so with one each draws its own share.
    """
    cut = None if split is None or tracked else split.cuts.get(name)
    if not is_dtensor(weight) and not cut:
        fill(weight)
        return
    shard = Shard.of(weight, cut, split.group or Group(-1, split.ranks, 0) if split else None)
    whole = torch.empty(shard.whole, dtype=weight.dtype, device=weight.device)
    fill(whole)
    for view, corner in shard.views(weight):
        view.copy_(box(whole, corner, view.shape))
    if split and cut and split.group is None:
        split.draws[name] = whole.cpu()


def _drawn_part(weight: Tensor, split: TensorSplit, name: str, group: Group | None) -> Tensor:
    values = torch.empty(local(weight).shape, dtype=weight.dtype, device=weight.device)
    for view, corner in Shard.of(weight, split.cuts[name], group).views(values):
        view.copy_(box(split.draws[name], corner, view.shape))
    return weight.quantizer(values) if isinstance(weight, QuantizedTensor) else values


def _unwritten_draws(split: TensorSplit, weights: Mapping[str, Any]) -> list[str]:
    """Before its group comes, every rank takes the first one's part. These weights still hold that."""
    first, real = Group(-1, split.ranks, 0), [name for name in split.draws if weights.get(name) is not None]
    real = [name for name in real if not weights[name].is_meta]
    return [name for name in real if torch.equal(local(weights[name]), _drawn_part(weights[name], split, name, first))]


@torch.no_grad()
def take_own_draws(split: TensorSplit, weights: Mapping[str, Any]) -> None:
    for name in _unwritten_draws(split, weights):
        local(weights[name]).copy_(_drawn_part(weights[name], split, name, split.group))
    split.draws.clear()


@torch.no_grad()
def require_own_parts(owner: str, split: TensorSplit, weights: Mapping[str, Any]) -> None:
    """For a layer that does not communicate, and so could run without its group."""
    if names := _unwritten_draws(split, weights):
        raise RuntimeError(
            f"{owner}: tp_size is {split.ranks}, but without a group every rank has drawn the first one's part of "
            f"{names[0]}; call set_tensor_parallel_group, pass get_rng_state_tracker, or load this rank's weights"
        )
    split.draws.clear()
