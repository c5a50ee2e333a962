"""Pickles FP8 tensors as bytes. Outside `torch.save`, PyTorch writes them without complaint and cannot read them."""

import weakref
from typing import Any

import torch
from torch import Tensor


def _restored(data: Tensor, dtype: torch.dtype, attributes: dict[str, Any]) -> Tensor:
    part = data.view(dtype).data  # which is no view, and so may be moved to other memory
    vars(part).update(attributes)
    return part


torch.serialization.add_safe_globals([_restored])


class _Bytes:
    def __init__(self, part: Tensor) -> None:
        self.part = part

    def __reduce__(self) -> tuple[Any, ...]:
        # Weights that lay in one tensor are joined again by their next call.
        attributes = {name: value for name, value in vars(self.part).items() if name != "joined"}
        return _restored, (self.part.view(torch.uint8), self.part.dtype, attributes)


# By the id of a part. A pickler keeps what it has met alive, so aliases come back with the same part.
_met = weakref.WeakValueDictionary[int, _Bytes]()


def packed(value: object) -> object:
    """What to pickle in its place."""
    if type(value) is Tensor and value.is_floating_point() and value.itemsize == 1:
        return _met.setdefault(id(value), _Bytes(value))
    return value


def unpacked(value: object) -> object:
    """`copy.copy` hands a state over without pickling it."""
    return value.part if isinstance(value, _Bytes) else value
