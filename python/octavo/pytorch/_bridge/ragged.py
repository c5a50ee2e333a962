"""The all-to-alls of expert parallelism, whose sizes change with every call. A plan has only room for their rows."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, UntypedStorage

from octavo.pytorch._bridge import native


class RowCounts(NamedTuple):
    """How many rows this rank trades with each rank, chunk by chunk, on the way to the experts."""

    sent: list[list[int]]
    received: list[list[int]]
    capacity: int  # the room for each chunk that arrives


class _Running(threading.local):
    counts: RowCounts


_running = _Running()
_counts_of_saved: weakref.WeakKeyDictionary[UntypedStorage, RowCounts] = weakref.WeakKeyDictionary()


class RaggedPlan(native.Plan):
    """A plan, together with the counts of one call."""

    def __init__(self, plan: native.Plan, counts: RowCounts) -> None:
        vars(self).update(vars(plan))
        self._counts = counts

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        _running.counts = self._counts
        outputs, saved = super().forward(inputs)
        _counts_of_saved[saved.untyped_storage()] = self._counts
        return outputs, saved

    def backward(
        self,
        kept: Sequence[Tensor],
        output_gradients: Sequence[Tensor],
        saved: Tensor,
        destinations: Mapping[int, Tensor] | None = None,
    ) -> list[Tensor]:
        # A checkpoint hands over the tensors of its second pass, which may have routed otherwise.
        _running.counts = _counts_of_saved.get(saved.untyped_storage(), self._counts)
        return super().backward(kept, output_gradients, saved, destinations)


def start(group: Any, distance: int, source: Tensor, result: Tensor) -> Any:
    """One chunk's way to the experts, or with a negative `distance` back. The tensors are bytes."""
    counts, chunk = _running.counts, abs(distance) - 1
    sent, received = counts.sent[chunk], counts.received[chunk]
    copies, room = (source, result) if distance > 0 else (result, source)
    width, first = len(room) // counts.capacity, sum(map(sum, counts.sent[:chunk]))
    copies, room = copies.view(-1, width)[first : first + sum(sent)], room.view(-1, width)[: sum(received)]
    if distance > 0:
        return dist.all_to_all_single(room, copies, received, sent, group, async_op=True)
    return dist.all_to_all_single(copies, room, sent, received, group, async_op=True)
