"""How values that are written to a quantized tensor become its codes.

New values are rounded to nearest, as a quantizer would. That would drop an update, a change of the present values by
less than a step of the format, so a lone update is rounded in a way that keeps it, and can be taken back exactly.
The errors of many roundings would add up. So further updates, averages, and the updates of a weight that has a gradient
or a master go to unrounded values, from which the codes are derived again.
"""

import functools
import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from octavo.pytorch._quantization import changes, gradients, history, masters, replays, unrounded
from octavo.pytorch._quantization.rounding import Grid, inner, kept_scales

if TYPE_CHECKING:
    from octavo.pytorch._quantization.tensor import QuantizedTensor

_TOLERANCE = 0.02  # the share of a change that a rounding may lose


class Kind(Enum):
    ARITHMETIC = auto()  # computed from the present values, as by add_
    COPY = auto()  # computed elsewhere, perhaps from the present values
    OTHER = auto()  # as by fill_, normal_ or clamp_


def exact_values(tensor: "QuantizedTensor") -> Tensor | None:
    """In FP32 and to be read only, if more of them is known than the codes."""
    values = unrounded.values_of(tensor)
    return masters.between_steps(tensor) if values is None else values


def write(
    tensor: "QuantizedTensor",
    values: Tensor,
    kind: Kind,
    exact: Tensor | None,
    precise: Tensor | None = None,
    replaced: "QuantizedTensor | None" = None,
    averages: bool = False,
) -> None:
    """`exact` are the tensor's `exact_values`.

    `precise` is the result of the same write in FP32, on those or else on the decoded values, if that could be had.
    `replaced` is the tensor of which this one is a copy, and whose place it will take.
    `averages` starts a run at once, since no state dict tells that a lone update has been made.
    """
    if tensor._is_capturing() and kind is Kind.ARITHMETIC:
        raise RuntimeError("QuantizedTensor: a CUDA graph cannot round an update; step an optimizer, or copy_ a master")
    if tensor._is_capturing() or tensor.is_meta or not tensor.numel() or not tensor._is_decodable():
        tensor._assign(values)
        return
    old = tensor._decode(torch.float32)
    if precise is None:
        change = changes.change_of(old, values, tensor.dtype)
    else:
        change = precise - (old if exact is None else exact)
    if not change.any():
        tensor._count_write()
    elif not math.isfinite(inner(change, change)):
        tensor._assign(values)
    elif kind is Kind.COPY and (master := _stepped_master(tensor, replaced, old, change)) is not None:
        tensor._assign(master.add_(change))
    else:
        dtype = values.dtype if precise is None else torch.float32
        result = history.of(tensor).taken_back(tensor, old, change, dtype)
        if result is None:
            repeats = averages or gradients.exists(tensor if replaced is None else replaced)
            result = _Write(tensor, values, kind, old, change, exact, precise, repeats).result()
        replays.assign(tensor, result)


def _stepped_master(
    tensor: "QuantizedTensor", replaced: "QuantizedTensor | None", old: Tensor, change: Tensor
) -> Tensor | None:
    """An optimizer may take its step on a copy, and the master shall get it all the same."""
    if not masters.is_stepping() or not changes.crowds_around_codes(tensor, old, change):
        return None
    return masters.master_of(tensor if replaced is None else replaced)


@dataclass
class _Write:
    """A write that changes finite values, and is no step and takes nothing back."""

    tensor: "QuantizedTensor"
    values: Tensor
    kind: Kind
    old: Tensor  # the decoded values
    change: Tensor
    exact: Tensor | None
    precise: Tensor | None
    repeats: bool  # more updates are to come, as for a weight that has a gradient

    def __post_init__(self) -> None:
        self.past = history.of(self.tensor)
        self.is_in_a_run = self.repeats or self.exact is not None or unrounded.had_lone_update(self.tensor)
        self.new = self.old + self.change
        self.pruned = (self.values == 0) & (self.old != 0)
        self.is_small = self.kind is not Kind.OTHER and changes.is_small(self.old, self.change)
        self.is_partial = changes.is_partial(self.old, self.change)
        self.is_related = changes.are_related(self.old, self.new)

    @functools.cached_property
    def plain(self) -> "QuantizedTensor":
        return self.tensor._with(self.tensor.quantizer._cast(self.values))

    def result(self) -> "QuantizedTensor":
        """With the unrounded values and the history that the tensor shall have."""
        if self.exact is not None and self.precise is not None:
            return self._in_a_run(self.precise) if self.is_related or self.kind is Kind.ARITHMETIC else self.plain
        if self.kind is Kind.OTHER or (self.kind is Kind.COPY and not self.is_related):
            return self._replacement()
        factors = changes.rescaling(self.old, self.new)
        return self._copy(factors) if self.kind is Kind.COPY else self._update(factors)

    def _copy(self, factors: Tensor | None) -> "QuantizedTensor":
        """Of values that resemble the present ones. They are an update if they were computed from those."""
        if factors is not None and self.is_in_a_run:
            return self._update(factors)
        if self._are_decoded_values():
            return self._remembered(self.plain, is_update=factors is not None)
        # Values cannot tell a large step from new values, but a gradient says that one is due.
        if factors is not None or (self.repeats and self.exact is None and not self.is_partial):
            return self._update(factors)
        if not changes.crowds_around_codes(self.tensor, self.old, self.change):
            return self._next_update(None) if self._ignores_error() else self._replacement()
        # If they hold the last rounding's error already, they come from unrounded values, and nearest would lose them.
        holds_error = self.exact is not None and self._ignores_error() is False
        return self._in_a_run(self.values.float()) if holds_error else self._update(None)

    def _update(self, factors: Tensor | None) -> "QuantizedTensor":
        """For values that were computed from the codes. `factors` are their `changes.rescaling`."""
        if self.is_in_a_run:
            return self._next_update(factors)
        return self._remembered(self._lone_update(), is_update=True)

    def _next_update(self, factors: Tensor | None) -> "QuantizedTensor":
        if self.exact is None:
            return self._in_a_run(self.new)
        error = self.exact - self.old
        return self._in_a_run(self.new + (error if factors is None else error * factors))

    def _are_decoded_values(self) -> bool:
        """Such as a state dict's, which must load to the same codes whatever was here."""
        precision = max(torch.finfo(self.values.dtype).eps, 2.0**-21)
        return bool(((self.plain._decode(torch.float32) - self.values).abs() <= precision * self.values.abs()).all())

    def _ignores_error(self) -> bool | None:
        error = self.past.error if self.exact is None else changes.sketch(self.exact - self.old)
        return None if error is None or self.is_partial else changes.ignores(changes.sketch(self.change), error)

    def _in_a_run(self, values: Tensor) -> "QuantizedTensor":
        result = unrounded.quantized(self.tensor, self._with_written_zeros(values))
        history.remember(result, self.past.after(self.change, self.tensor if self.exact is None else None))
        return result

    def _with_written_zeros(self, values: Tensor) -> Tensor:
        """What is pruned stays 0. That lowers scales, under which values that only read as 0 would come back."""
        pruned = self.pruned
        while pruned.any():
            values = values.masked_fill(pruned, 0)
            nearest = self.tensor._with(self.tensor.quantizer._cast(values))._decode(torch.float32)
            pruned = (self.values == 0) & (values != 0) & (nearest != 0)
        return values

    def _remembered(self, result: "QuantizedTensor", is_update: bool) -> "QuantizedTensor":
        decoded = result._decode(torch.float32)
        before = None if not is_update and torch.equal(decoded, self.old) else self.tensor
        past = self.past.after(self.change, before)
        history.remember(result, past._replace(error=changes.sketch(self.new - decoded)))
        if is_update:
            unrounded.note_lone_update(result)
        return result

    def _replacement(self) -> "QuantizedTensor":
        """For values that owe nothing to the codes, as far as can be told."""
        # A master follows by itself, but not where it already read as 0, which under NVFP4 hides sizeable values.
        hides = self.tensor._codes().dtype is torch.uint8 and self.pruned.any()
        kept = self.exact if hides else unrounded.values_of(self.tensor)
        if kept is not None and self.is_related and (self.is_small or self.is_partial):
            values = self.values.float()
            return self._in_a_run(values.where(self.change != 0, kept) if self.is_partial else values)
        result = self._under_kept_scales(self._fresh()).nearest() if self.is_partial else self.plain
        # A large merge looks like this too.
        return self._remembered(result, is_update=False) if self.kind is Kind.COPY and self.is_related else result

    def _lone_update(self) -> "QuantizedTensor":
        size = inner(self.change, self.change)
        if not self.is_partial:
            kept = inner(self.plain._decode(torch.float32) - self.old, self.change) / size
            if not self.is_small or abs(kept - 1) <= _TOLERANCE:
                return self.plain
        fresh = self._fresh()
        error = fresh._decode(torch.float32) - self._target()
        if not self.is_partial and inner(error, error) <= _TOLERANCE**2 * size:
            return fresh  # the scales took it all, as they do a factor
        grid = self._under_kept_scales(fresh)
        return grid.keeping(self.change) if self.is_small else grid.nearest()

    def _target(self) -> Tensor:
        return self.new if self.is_small else self.values.float().where(self.change != 0, self.old)

    def _fresh(self) -> "QuantizedTensor":
        return self.tensor._with(self.tensor.quantizer._cast(self._target()))

    def _under_kept_scales(self, fresh: "QuantizedTensor") -> Grid:
        return Grid(self.tensor, kept_scales(self.tensor, fresh), self._target())
