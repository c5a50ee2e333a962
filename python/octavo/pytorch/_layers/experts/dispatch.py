"""Carries tokens to the ranks that hold their experts, and the results back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo._spec.ops import Dequantize, Quantize
from octavo._spec.quantizers import QuantizerSpec
from octavo.pytorch._bridge import native
from octavo.pytorch._layers.experts.permutation import _reorder_chunks, merge_copies, spread_copies

_WIRE = QuantizerSpec("e4m3", "block", power_of_two=True)
_BLOCK, _PADDING = 128, 16


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """As bytes, since not every back end knows every dtype."""
    result = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(result.view(torch.uint8), rows.contiguous().view(torch.uint8), received, sent, group)
    return result


def _encode(rows: Tensor) -> Tensor:
    """Each row as its E4M3 codes, and then an FP32 scale for every 128 of them."""
    codes, scales = native.run_spec(Quantize(_WIRE, columnwise=False), {"x": rows})
    by_row = scales.new_empty(len(rows), len(scales)).copy_(scales.T[: len(rows)])
    return torch.cat([codes[: len(rows)].view(torch.uint8), by_row.view(torch.uint8)], dim=1)


def _decode(data: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    rows, width = len(data), columns + -columns % _PADDING
    codes = torch.nn.functional.pad(data[:, :width], (0, 0, 0, -rows % _PADDING)).contiguous()
    scales = data.new_zeros(-(-width // _BLOCK), len(codes), dtype=torch.float32)
    scales.T[:rows] = data.new_empty(rows, 4 * len(scales)).copy_(data[:, width:]).view(torch.float32)
    inputs = {"x": codes.view(torch.float8_e4m3fn), "x.block_scales": scales}
    return native.run_spec(Dequantize(_WIRE.decoding(rows=rows, columns=columns), native.dtype_name(dtype)), inputs)[0]


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose gradient goes the other way and is never quantized."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any, fp8: bool) -> Tensor:
        ctx.way_back = received, sent, group
        if not fp8:
            return _all_to_all(rows, sent, received, group)
        return _decode(_all_to_all(_encode(rows), sent, received, group), rows.shape[1], rows.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None, None


class Dispatch:
    """The exchange of one call. `counts` comes as this rank's rows for every expert, and becomes its own experts'."""

    def __init__(self, group: Any, counts: Tensor) -> None:
        self._group = group
        outgoing = counts.view(dist.get_world_size(group), -1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        # An all-to-all takes its sizes from the host, so this waits for the device.
        self._sent, self._received = torch.stack([outgoing, incoming]).sum(2).tolist()
        self.counts = incoming.sum(0)
        # Rows arrive by rank and then by expert, and the experts want them the other way round.
        order = torch.arange(incoming.numel(), device=counts.device).view_as(incoming).T.flatten()
        self._by_expert = _reorder_chunks(incoming.flatten().long(), order, sum(self._received))

    def send(self, tokens: Tensor, positions: Tensor, fp8: bool) -> Tensor:
        rows = spread_copies(tokens, positions, positions.numel())
        arrived = _Exchange.apply(rows, self._sent, self._received, self._group, fp8)
        return spread_copies(arrived, self._by_expert, len(arrived))

    def send_back(self, rows: Tensor) -> Tensor:
        back: Tensor = _Exchange.apply(
            merge_copies(rows, self._by_expert), self._received, self._sent, self._group, False
        )
        return back
