"""How values that are written to a quantized tensor become its codes.

New values are rounded to nearest, as a quantizer would. That would drop an update, a change of the present values by
less than a step of the format, so updates are rounded in a way that keeps them, and can be taken back exactly.
In a run of updates, as of a moving average, each makes up for the last one's rounding, or the errors would add up.
"""

import math
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._quantization import masters
from octavo.pytorch._quantization.rounding import Grid, inner, kept_scales

if TYPE_CHECKING:
    from octavo.pytorch._quantization.tensor import QuantizedTensor

_SMALL = 0.1  # the largest update, relative to the values that it changes
_TOLERANCE = 0.02  # the share of a change that a rounding may lose
_UNTOUCHED = 0.1  # the share of values that makes a write partial if it leaves them alone
_REMEMBERED = 4  # updates that can be taken back


class Kind(Enum):
    ARITHMETIC = auto()  # computed from the present values, as by add_
    COPY = auto()  # computed elsewhere, perhaps from the present values
    OTHER = auto()  # as by fill_, normal_ or clamp_


class _Update(NamedTuple):
    before: dict[str, Tensor]  # the parts, on the host
    fingerprint: Tensor  # of the change


_updates = WeakTensorKeyDictionary()  # by the codes, the latest last
_debts = WeakTensorKeyDictionary()  # by the codes: what they lack of a run of updates, in FP32 on the host


def debt_of(tensor: "QuantizedTensor") -> Tensor | None:
    debt: Tensor | None = _debts.get(tensor._codes())
    return debt


def set_debt(tensor: "QuantizedTensor", debt: Tensor | None) -> None:
    if debt is None:
        _debts.pop(tensor._codes(), None)
    else:
        _debts[tensor._codes()] = debt.cpu()


def inherit_updates(tensor: "QuantizedTensor", source: "QuantizedTensor | None") -> None:
    """`tensor` now has the codes of `source`, or wholly new ones."""
    set_debt(tensor, None if source is None else debt_of(source))
    if source is not None and (updates := _updates.get(source._codes())):
        _updates[tensor._codes()] = updates
    else:
        _updates.pop(tensor._codes(), None)


def write(
    tensor: "QuantizedTensor",
    values: Tensor,
    kind: Kind,
    precise: Tensor | None = None,
    replaced: "QuantizedTensor | None" = None,
) -> None:
    """`precise` is the result of the same arithmetic in FP32, if the values are narrower.

    `replaced` is the tensor of which this one is a copy, and whose place it will take.
    """
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing and kind is Kind.ARITHMETIC:
        raise RuntimeError("QuantizedTensor: a CUDA graph cannot round an update; step an optimizer, or copy_ a master")
    if capturing or tensor.is_meta or not tensor.numel() or not tensor._is_decodable():
        tensor._assign(values)
        return
    old = tensor._decode(torch.float32)
    change = _change(old, values, tensor.dtype) if precise is None else precise - old
    if not change.any():
        tensor._count_write()
        return
    if not math.isfinite(inner(change, change)):
        tensor._assign(values)
        return
    # An optimizer may take its step on a copy. Rounding each such step at random would let the weight wander off.
    is_step = kind is Kind.COPY and masters.is_stepping() and _is_small(old, change)
    if is_step and _is_from_codes(tensor, old, change):
        master = masters.master_of(tensor if replaced is None else replaced)
        if master is not None:
            tensor._assign(master.add_(change))
            return
    updates: tuple[_Update, ...] = _updates.get(tensor._codes(), ())
    if (debt := debt_of(tensor)) is not None:
        debt = debt.to(old.device).masked_fill((values == 0) & (change != 0), 0)  # what is pruned stays 0
    if updates and _is_undone_by(updates[-1], change):
        rounded, updates = tensor._with(updates[-1].before), updates[:-1]
    else:
        rounded, is_update = _rounded(tensor, values, old, change, kind, bool(updates), debt)
        updates = (*updates, _Update(_on_host(tensor), _fingerprint(change)))[-_REMEMBERED:] if is_update else ()
    tensor._assign(rounded)
    _updates[tensor._codes()] = updates
    if len(updates) > 1 and _is_small(old, change):  # a lone update, such as a merge, shall cost no more memory
        set_debt(tensor, old - tensor._decode(torch.float32) + (change if debt is None else change + debt))


def _on_host(tensor: "QuantizedTensor") -> dict[str, Tensor]:
    return {name: part.to("cpu", copy=True) for name, part in tensor._parts().items()}


def _change(old: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Values may have been computed from ones that were decoded to 16 bits. That rounding is no part of the change."""
    dtypes = [each for each in FLOATS if each in (torch.float32, dtype, values.dtype)]
    changes = [values.float() - old.to(each) for each in dtypes]
    return min(changes, key=lambda change: inner(change, change)).masked_fill_(values == old.to(dtype), 0)


def _rounded(
    tensor: "QuantizedTensor",
    values: Tensor,
    old: Tensor,
    change: Tensor,
    kind: Kind,
    follows_update: bool,
    debt: Tensor | None,
) -> tuple["QuantizedTensor", bool]:
    """The new codes and scales, and whether the write is an update."""
    plain = tensor._with(tensor.quantizer._cast(values))
    touched, size = change != 0, inner(change, change)
    is_small = kind is not Kind.OTHER and _is_small(old, change)
    is_partial = int((~touched & (old != 0)).sum()) > _UNTOUCHED * old.numel()
    is_update = kind is Kind.ARITHMETIC
    if not is_small and not is_partial:
        return plain, is_update
    decoded = plain._decode(torch.float32)
    target = old + change if is_small else torch.where(touched, values.float(), old)
    if kind is Kind.COPY:
        if ((decoded - values).abs() <= max(torch.finfo(values.dtype).eps, 2.0**-21) * values.abs()).all():
            return plain, False  # such as a state dict, which must load to the same codes whatever was here
        is_update = is_small and _is_from_codes(tensor, old, change)
    is_fragile = is_update and is_small
    if is_fragile and debt is not None:
        target += debt * touched
    elif not is_partial and not (is_fragile and abs(inner(decoded - old, change) / size - 1) > _TOLERANCE):
        return plain, is_update
    fresh = tensor._with(tensor.quantizer._cast(target))
    error = fresh._decode(torch.float32) - target
    if not is_partial and inner(error, error) <= _TOLERANCE**2 * size:
        return fresh, is_update  # the scales took it all, as they do a factor
    grid = Grid(tensor, kept_scales(tensor, fresh), target)
    if not is_fragile:
        return grid.nearest(), is_update
    # `keeping` adds less noise, but in a run of updates it would never move the values with the widest steps.
    return grid.stochastic(change) if follows_update else grid.keeping(change), True


def _is_small(old: Tensor, change: Tensor) -> bool:
    return inner(change, change) < _SMALL**2 * inner(old * (change != 0), old)


def _is_from_codes(tensor: "QuantizedTensor", old: Tensor, change: Tensor) -> bool:
    """Whether new values crowd around codes, as those computed from them do. Others are spread evenly over a step.

    The mean below is then 0, with a standard deviation of 0.71 / sqrt(count), and rounding to nearest has no bias.
    """
    phases = Grid(tensor, tensor._parts(), old + change).phases()[change != 0]
    return float((2 * math.pi * phases).cos().mean()) > max(4 / math.sqrt(len(phases)), _TOLERANCE / 2)


def _fingerprint(change: Tensor) -> Tensor:
    """Two random projections of each row."""
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(2, change.shape[-1], generator=generator, dtype=torch.float32, device="cpu")
    return torch.stack([(change * probe).sum(-1) for probe in probes.to(change.device)]).cpu()


def _is_undone_by(update: _Update, change: Tensor) -> bool:
    """The tolerance allows for a change that was rounded to 16 bits one of the two times."""
    was, now = update.fingerprint, _fingerprint(change)
    return was.shape == now.shape and bool((was + now).norm() < 2.0**-7 * was.norm())
