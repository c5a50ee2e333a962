"""Makes room for the rows that expert parallelism sends to this rank. The core moves them."""

import torch
from torch import Tensor

from octavo._spec import ops
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._bridge.ragged import RowCounts
from octavo.pytorch._call.request import Request
from octavo.pytorch._layers.experts.permutation import run_exactly


def _room_for(rows: int) -> int:
    """Spares at most an eighth, or 16 rows, so that a few plans serve all calls."""
    step = 1 << max(rows.bit_length() - 4, 4)
    return max(-(-rows // step), 1) * step


class Dispatch:
    """The exchange of one call, from the router's `positions`, `counts` and `incoming`."""

    def __init__(self, group: Group, chunks: int, positions: Tensor, counts: Tensor, incoming: Tensor) -> None:
        self._group, self._positions, self._incoming = group, positions, incoming
        both = torch.stack([counts.view_as(incoming), incoming]).view(2, group.ranks, chunks, -1).transpose(1, 2)
        # An all-to-all takes its sizes from the host, so this waits for the device.
        sent, received = both.sum(3).tolist()
        capacity = _room_for(max(map(sum, received)))
        self._rows = RowCounts(sent, received, capacity)
        # A chunk arrives by rank and then by expert, and its spare rows follow.
        runs, experts = both[1].flatten(1), incoming.shape[1]
        numbers = torch.arange(experts, dtype=torch.int32, device=counts.device).view(chunks, -1).repeat(1, group.ranks)
        numbers = torch.nn.functional.pad(numbers, (0, 1), value=experts)
        runs = torch.cat([runs, capacity - runs.sum(1, keepdim=True)], dim=1)
        self._arrivals = numbers.repeat_interleave(runs.flatten(), output_size=chunks * capacity).view(chunks, -1)

    def add_to(self, request: Request) -> None:
        request.inputs.update(positions=self._positions, arrivals=self._arrivals)
        request.row_counts = self._rows

    def send(self, tokens: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
        """For experts that are called by themselves: their rows, and the number of each."""
        request = Request("dispatch", "x", tokens)
        self.add_to(request)
        spec = ops.Dispatch(self._group.spec(), self._incoming.shape[1], sum(map(sum, self._rows.received)), fp8)
        return run_exactly(request, spec)[0], self._incoming.sum(0)

    def collect(self, rows: Tensor, probs: Tensor, residual: Tensor | None) -> Tensor:
        request = Request("collect", "x", rows)
        self.add_to(request)
        request.inputs.update({"probs": probs} | ({} if residual is None else {"residual": residual}))
        return run_exactly(request, ops.Collect(self._group.spec(), self._incoming.shape[1]))[0]
