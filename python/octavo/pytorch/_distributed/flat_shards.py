"""Stored weights under an optimizer that cuts one flat buffer among the ranks, as Megatron-Core's does.

The codes lie in that buffer. Each rank casts its range of the master weights to the bytes that a cast of the whole
would give, and the ranks agree on all scales. The optimizer's all-gather then only has to move a byte for each value.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._bridge.collectives import all_max
from octavo.pytorch._quantization import flat_range
from octavo.pytorch._quantization.block_weights import BLOCK
from octavo.pytorch._quantization.tensor import QuantizedTensor


def _check_weight(owner: str, weight: Any) -> None:
    _checks.require(isinstance(weight, QuantizedTensor), owner, "a weight", "a QuantizedTensor", type(weight).__name__)
    spec = weight.quantizer._spec()
    if spec.scheme != "tensor" and not (spec.scheme == "block" and spec.square):
        raise NotImplementedError(f"{owner}: a weight must have one scale, or one for each 128 x 128, got {weight}")
    copies = [name for name, has in weight.get_usages().items() if has]
    _checks.require(copies == ["rowwise"], owner, "a weight's copies", "the row-wise alone", copies)
    _checks.require(not weight.quantizer._has_state(), owner, "a weight", "one of quantized_model_init", weight)
    unpadded = weight._codes().shape == weight.shape
    _checks.require(unpadded, owner, "a weight's shape", "two multiples of 16", list(weight.shape))


def _renew_initial_values(weight: QuantizedTensor) -> None:
    """The optimizer is about to take its masters from them, and would undo whatever has been written since."""
    kept = getattr(weight, "get_high_precision_init_val", lambda: None)()
    if kept is None:
        return
    values = weight._decode(torch.float32)
    if not torch.equal(weight.quantizer(kept.to(weight.device))._decode(torch.float32), values):
        kept.copy_(values)


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Moves a weight's codes into these bytes."""
    owner = "replace_raw_data"
    _check_weight(owner, tensor)
    codes = tensor._codes()
    wanted = (torch.uint8, codes.numel(), codes.device, True)
    got = (new_raw_data.dtype, new_raw_data.numel(), new_raw_data.device, new_raw_data.is_contiguous())
    _checks.require(got == wanted, owner, "the dtype, size, device and contiguity of new_raw_data", str(wanted), got)
    _renew_initial_values(tensor)
    # The same object, which aliases hold too. With its own version, a write to a neighbour spoils no backward pass.
    codes.data = new_raw_data.data.view(codes.shape).copy_(codes.view(torch.uint8)).view(codes.dtype)
    flat_range.mark(tensor)


class _Shard:
    """A rank's range of one weight, in a band of whole rows that starts and ends with a row of blocks."""

    def __init__(self, weight: QuantizedTensor, master: Tensor, start: int) -> None:
        self._weight, self._master = weight, master.detach().flatten()
        self._own = slice(start, start + master.numel())
        self._has_blocks = weight.rowwise_block_scales is not None
        self._columns, height = weight.shape[1], BLOCK if self._has_blocks else 1
        self._band = slice(start // (height * self._columns), -(-self._own.stop // (height * self._columns)))
        self._rows = (self._band.stop - self._band.start) * height
        lead = start - self._band.start * height * self._columns
        self._in_band = slice(lead, lead + master.numel())

    def _among(self, others: Tensor) -> Tensor:
        """The masters are rounded to the weight's dtype, as they would be for a weight that is not stored quantized."""
        others.view(-1)[self._in_band] = self._master
        return others

    def measure(self, amaxes: Tensor) -> None:
        if not self._has_blocks:
            amaxes.copy_(torch.linalg.vector_norm(self._master, math.inf).to(self._weight.dtype))
            return
        band = self._among(self._master.new_zeros(self._rows, self._columns, dtype=self._weight.dtype))
        blocks = torch.nn.functional.pad(band, (0, -self._columns % BLOCK)).view(self._rows // BLOCK, BLOCK, -1, BLOCK)
        amaxes[self._band, : blocks.shape[2]] = torch.linalg.vector_norm(blocks, math.inf, (1, 3))

    def cast(self, amaxes: Tensor, scales: Tensor) -> None:
        """The places of other ranks hold their block's amax, which so enters the core's own arithmetic of scales."""
        amaxes = amaxes.to(self._weight.dtype)
        if self._has_blocks:
            row = amaxes[self._band].repeat_interleave(BLOCK, 1)[:, : self._columns]
            parts = self._weight.quantizer._cast(self._among(row.repeat_interleave(BLOCK, 0)))
            scales[self._band] = parts["rowwise_block_scales"]
        else:
            parts = self._weight.quantizer._cast(self._among(amaxes.repeat(self._rows + 1, self._columns)))
            scales.copy_(parts["rowwise_scale_inv"])
        own = parts["rowwise"].view(torch.uint8).view(-1)[self._in_band]
        self._weight._codes().view(torch.uint8).view(-1)[self._own] = own


def _scales_of(weight: Any) -> Tensor:
    scales: Tensor = weight.rowwise_scale_inv if weight.rowwise_block_scales is None else weight.rowwise_block_scales
    return scales


def _joined_zeros(models: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One tensor for a collective, and a piece of it in the shape of each model."""
    sizes = [model.numel() for model in models]
    whole = models[0].new_zeros(sum(sizes))
    return whole, [piece.view(model.shape) for piece, model in zip(whole.split(sizes), models, strict=True)]


@torch.no_grad()
def cast_master_weights(
    owner: str,
    weights: Sequence[QuantizedTensor],
    masters: Sequence[Tensor | None],
    starts: Sequence[int | None],
    group: Any,
) -> None:
    """Writes each weight's codes from `starts` on, and all of its scales. None is for a weight that others have.

    All ranks of `group` call it with the same weights, which their ranges must cover.
    """
    counts = [len(weights), len(masters), len(starts)]
    _checks.require(len(set(counts)) == 1, owner, "the lists of weights, masters and offsets", "equally long", counts)
    shards = {}
    for number, (weight, master, start) in enumerate(zip(weights, masters, starts, strict=True)):
        _check_weight(owner, weight)
        if master is not None and master.numel():
            last = weight.numel() - master.numel()
            _checks.require(start is not None and 0 <= start <= last, owner, "an offset", f"from 0 to {last}", start)
            shards[number] = _Shard(weight, master, start or 0)
    if not weights:
        return
    stored = [_scales_of(weight) for weight in weights]
    (all_amaxes, amaxes), (all_scales, scales) = _joined_zeros(stored), _joined_zeros(stored)
    for number, shard in shards.items():
        shard.measure(amaxes[number])
    all_max(all_amaxes, group)
    for number, shard in shards.items():
        shard.cast(amaxes[number], scales[number])
    all_max(all_scales, group)  # so a rank casts nothing of a weight in which it has no range
    for weight, old, new in zip(weights, stored, scales, strict=True):
        old.copy_(new)
        weight._inherit(None)
    post_all_gather_processing(weights)


def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Tells the weights that their codes have been written through the buffer."""
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(f"post_all_gather_processing: a weight must be quantized, got {type(weight).__name__}")
        weight._count_write()
        flat_range.count_exchange(weight)
