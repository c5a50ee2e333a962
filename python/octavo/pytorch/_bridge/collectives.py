"""Runs the collectives at which the core cuts a pass, on `torch.distributed`. See `octavo_exchange`.

A collective starts after the work that is on the current stream, and `wait` orders that stream after it. The core waits
for each before its pass ends and keeps its memory apart until then, so the allocator need know of no other stream.
"""

import contextlib
import functools
import threading
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo import _core
from octavo._spec.groups import GroupSpec
from octavo.pytorch import _torch
from octavo.pytorch._bridge import ragged

_WAIT, _ALL_GATHER, _REDUCE_SCATTER, _SUM, _MAX, _ALL_TO_ALL, _SHIFT = range(7)

# A smaller group has nothing to exchange, and its layers run as on one device.
FEWEST_RANKS = 2

_process_groups: list[Any] = []


class Group(NamedTuple):
    """A process group as the core and the modules keep it. Unlike that, it can be copied."""

    number: int
    ranks: int
    rank: int

    @staticmethod
    def of(process_group: Any, owner: object, argument: str) -> "Group | None":
        """None for no group, or for one with a single rank."""
        if process_group is None:
            return None
        if not isinstance(process_group, dist.ProcessGroup):
            name = owner if isinstance(owner, str) else type(owner).__name__
            raise TypeError(f"{name}: {argument} must be a process group that this rank is in, got {process_group!r}")
        if process_group.size() < FEWEST_RANKS:
            return None
        if process_group not in _process_groups:
            _process_groups.append(process_group)
        return Group(_process_groups.index(process_group), process_group.size(), process_group.rank())

    @property
    def process_group(self) -> Any:
        return _process_groups[self.number]

    def spec(self, exchange: str = "") -> GroupSpec:
        return GroupSpec(self.number, self.ranks, self.rank, exchange)


def all_max(values: Tensor, group: Any, async_op: bool = False) -> Any:
    """In place, of FP32 values that are not negative. Their bits order them too, and put a NaN first on every rank."""
    return dist.all_reduce(values.view(torch.int32), dist.ReduceOp.MAX, group, async_op)


class _InFlight(threading.local):
    def __init__(self) -> None:
        self.works: dict[int, Any] = {}  # by the address of their result


_in_flight = _InFlight()


@functools.lru_cache(maxsize=4096)
def _tensor_at(address: int, count: int, dtype: str, gpu: int) -> Tensor:
    """Of `count` bytes that it does not own, so keeping it holds no memory."""
    device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
    storage = _torch.storage_at(address, device, count)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=getattr(torch, dtype), device=device).set_(storage)


def reduce_amaxes(states: list[Tensor], group: Group) -> None:
    """Raises the present amaxes of these delayed-scaling states to those of all ranks, in one collective."""
    rows = [state[1] for state in states]
    table = torch.stack(rows)
    all_max(table, group.process_group)
    _torch.foreach_copy_(rows, table.unbind())


def _start(collective: int, group: Any, distance: int, source: Tensor, result: Tensor) -> Any:
    if collective == _ALL_GATHER:
        return dist.all_gather_into_tensor(result, source, group, async_op=True)
    if collective == _MAX:
        return all_max(result, group, async_op=True)
    if collective == _SUM:
        return dist.all_reduce(result, group=group, async_op=True)
    if collective == _REDUCE_SCATTER:
        return dist.reduce_scatter_tensor(result, source, group=group, async_op=True)
    if collective == _ALL_TO_ALL and distance:
        return ragged.start(group, distance, source, result)
    if collective == _ALL_TO_ALL:
        return dist.all_to_all_single(result, source, group=group, async_op=True)
    # NCCL makes this one send and one receive. Gloo has those for the CPU alone, but this for a GPU too.
    ranks, rank = group.size(), group.rank()
    received, sent = [0] * ranks, [0] * ranks
    received[(rank - distance) % ranks] = sent[(rank + distance) % ranks] = len(source)
    return dist.all_to_all_single(result, source, received, sent, group, async_op=True)


def _exchange(
    collective: int,
    number: int,
    distance: int,
    dtype: str,
    source: int,
    source_bytes: int,
    result: int,
    result_bytes: int,
    gpu: int,
    stream: int,
) -> None:
    works = _in_flight.works
    try:
        if collective == _WAIT:
            works.pop(result).wait()
            return
        if gpu >= 0 and stream != _torch.raw_cuda_stream(gpu):
            raise RuntimeError("a pass with collectives must run on PyTorch's current stream")
        dtype = dtype if collective in (_SUM, _REDUCE_SCATTER) else "uint8"
        tensors = _tensor_at(source, source_bytes, dtype, gpu), _tensor_at(result, result_bytes, dtype, gpu)
        works[result] = _start(collective, _process_groups[number], distance, *tensors)
    except BaseException as error:
        while works:
            with contextlib.suppress(RuntimeError):
                works.popitem()[1].wait()
        if isinstance(error, ValueError):  # which would say that nothing has run, and that the pass may be tried again
            raise RuntimeError(f"a collective failed: {error}") from error
        raise


_core.set_exchange(_exchange)
