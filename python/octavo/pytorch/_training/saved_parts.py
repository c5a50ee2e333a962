"""`distribute_saved_activations`: the ranks of tensor parallelism each keep a part of a checkpoint's input."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._call.parallel import gathered


def _is_replicated(tensor: Tensor, group: Group) -> bool:
    """By the sum of each rank's part. It waits for the device, which a CUDA graph cannot."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    sums = gathered(group, tensor.detach().reshape(1, group.ranks, -1).sum(2, dtype=torch.float32))
    return bool((sums == sums[0]).all())


def split_while_saved(tensor: Tensor, group: Group) -> Any:
    """A context in which autograd keeps only this rank's part of `tensor`, if all ranks have the same."""
    shape, address = tensor.shape, tensor.data_ptr()
    fits = tensor.numel() % group.ranks == 0
    _checks.require(fits, "checkpoint", "the first argument's size", f"a multiple of {group.ranks}", list(shape))
    if not tensor.numel() or not _is_replicated(tensor, group):
        return contextlib.nullcontext()

    def pack(saved: Tensor) -> tuple[Tensor, bool]:
        if type(saved) is not Tensor or (saved.shape, saved.data_ptr(), saved.stride()) != (shape, address, strides):
            return saved.detach(), False
        return saved.detach().reshape(group.ranks, -1)[group.rank].clone(), True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return gathered(group, packed[0]).view(shape) if packed[1] else packed[0]

    strides = tensor.stride()
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
