"""Which matrices a parameter holds for Muon: one, a stack, a convolution's, or a tensor-parallel part of them."""

import gc
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch.distributed as dist
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._call.sharding import cut_parameters
from octavo.pytorch._layers.module import Module
from octavo.pytorch._torch import is_dtensor

TensorGroup: TypeAlias = "dist.ProcessGroup | Callable[[Tensor], dist.ProcessGroup] | None"

# A convolution's window is rarely wider than the first, and a matrix's side rarely shorter than the second.
_SMALL_WINDOW, _LARGE_SIDE = 7, 33
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def flattened_by_owners() -> dict[Tensor, bool]:
    """For the parameters whose modules tell. A parameter does not know its module, so all living ones are asked."""
    told: dict[Tensor, bool] = {}
    for module in [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]:
        if not hasattr(module, "training"):  # its constructor raised early
            continue
        if isinstance(module, _CONVOLUTIONS):
            told |= dict.fromkeys(module.parameters(), True)  # with those of its parametrizations
        elif isinstance(module, Module) or "Experts" in type(module).__name__:
            told |= dict.fromkeys(module.parameters(recurse=False), False)
    return told


def is_flattened_by_shape(param: Tensor) -> bool:
    """Whether a parameter is one matrix, [out, all the rest], and no stack. Only a plain case is decided."""
    *stack, rows, columns = param.shape
    if param.ndim > 3 and max(param.shape[2:]) <= _SMALL_WINDOW:
        return True
    if min(rows, columns) >= _LARGE_SIDE and columns >= max(stack):
        return False
    is_small_stack = param.ndim == 3 and rows > 1 and columns >= max(*stack, _SMALL_WINDOW + 1) and columns % 2 == 0
    if is_small_stack or param.numel() == 0:
        return False
    raise ValueError(
        f"Muon: a parameter of shape {list(param.shape)} may be a convolution's weight, a kernel with an axis of heads "
        "or a stack of matrices; give its group flatten=True for one matrix [first axis, all the others], or "
        "flatten=False for a stack"
    )


class TensorCut(NamedTuple):
    """Each of a parameter's consecutive sections along `axis` is one rank's equal part of a section of the whole."""

    group: "dist.ProcessGroup"
    axis: int
    sections: tuple[int, ...]

    def ranges(self, rank: int) -> list[tuple[int, int]]:
        """Where a rank's places along the axis lie in the whole."""
        ranks, found, start = dist.get_world_size(self.group), [], 0
        for size in self.sections:
            found.append((start + rank * size, start + (rank + 1) * size))
            start += ranks * size
        return found


def tensor_cuts(params: list[Tensor], tp_group: TensorGroup) -> dict[Tensor, TensorCut | None]:
    """By the layers that own the parameters, or else by Megatron-Core's attributes."""
    owners = cut_parameters()
    cuts: dict[Tensor, TensorCut | None] = {}
    for param in params:
        if param in owners:
            split, cut = owners[param]
            cuts[param] = TensorCut(split.require_group().process_group, *cut)
        else:
            cuts[param] = _marked_cut(param, tp_group)
    return cuts


def _marked_cut(param: Tensor, tp_group: TensorGroup) -> TensorCut | None:
    is_marked = getattr(param, "tensor_model_parallel", False) and not is_dtensor(param)
    if not is_marked or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if tp_group is None or (is_own_expert(param) and not callable(tp_group)):
        raise ValueError(
            f"Muon: a parameter of shape {list(param.shape)} is marked tensor_model_parallel, so it may be only a part "
            "of its matrix; pass tp_group, or with experts a function that gives each parameter's group"
        )
    group = tp_group(param) if callable(tp_group) else tp_group
    if dist.get_world_size(group) == 1:
        return None
    axis, stride = getattr(param, "partition_dim", -1), getattr(param, "partition_stride", 1)
    _checks.require(0 <= axis < param.ndim, "Muon", "partition_dim", "an axis of its parameter", axis)
    fits = stride > 0 and param.shape[axis] % stride == 0
    _checks.require(fits, "Muon", "partition_stride", f"a divisor of {param.shape[axis]}", stride)
    return TensorCut(group, axis, (param.shape[axis] // stride,) * stride)


def is_own_expert(param: Tensor) -> bool:
    """Megatron-Core's mark of a parameter that differs between the ranks of data parallelism."""
    return not getattr(param, "allreduce", True)


def as_matrix(shard: Tensor) -> Tensor:
    return shard.view(shard.shape[0], math.prod(shard.shape[1:]))
