"""Pickles a quantized tensor's parts, and checks those that come back.

FP8 tensors travel as bytes. Outside `torch.save`, PyTorch writes them without complaint and cannot read them.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._spec.ops import Quantize
from octavo._spec.quantizers import QuantizerBase, QuantizerSpec
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native

_OWNER = "a damaged QuantizedTensor"
_COPIES = ("rowwise", "columnwise")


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


def _layouts(tensor: Tensor, quantizer: QuantizerSpec, copies: list[str]) -> dict[str, tuple[list[int], torch.dtype]]:
    """The shape and dtype of each part that a cast would make."""
    spec = Quantize(quantizer._replace(stochastic=False), "rowwise" in copies, "columnwise" in copies)
    shape, strides, dtype = native.room_for(tensor.shape or (1,), tensor.dtype)
    inputs = (("x", (dtype, shape, strides)),)
    plan = native.plan_for_layouts(spec.op, option_text(spec), inputs, (False,), torch.device("cpu"))
    outputs = [port for port in plan.ports[native.FORWARD] if port.role == native.OUTPUT]
    layouts = {port.name.replace(".", "_"): (list(port.shape), port.dtype) for port in outputs}
    shared = layouts.pop("scale_inv", None)
    return layouts if shared is None else layouts | {f"{copy}_scale_inv": shared for copy in copies}


def check_restored(tensor: Tensor) -> None:
    """Parts that do not fit their format would decode to other values. It reads no value: those may come later."""
    state = vars(tensor)
    quantizer, names = state.get("quantizer"), state.get("_part_names")
    _checks.require(isinstance(quantizer, QuantizerBase), _OWNER, "its quantizer", "a Quantizer", quantizer)
    assert quantizer is not None
    _checks.require(tensor.dtype in native.FLOATS, _OWNER, "its dtype", "float32, float16 or bfloat16", tensor.dtype)
    copies = [copy for copy in _COPIES if copy in state]
    _checks.require(bool(copies), _OWNER, "its codes", "row-wise or column-wise", None)
    try:
        expected = _layouts(tensor, quantizer._spec(), copies)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{_OWNER}: its quantizer lacks a setting, or has a wrong one: {error}") from error
    is_whole = isinstance(names, list) and sorted(map(str, names)) == sorted(expected)
    _checks.require(is_whole, _OWNER, "its parts", str(list(expected)), names)
    parts = {name: part for name in expected if isinstance(part := state.get(name), Tensor)}
    for name, layout in expected.items():
        found = (list(parts[name].shape), parts[name].dtype) if name in parts else None
        _checks.require(found == layout, _OWNER, f"the shape and dtype of {name}", str(layout), found)
    for name, each in {"the tensor": tensor, **parts}.items():
        _checks.require(each.is_contiguous(), _OWNER, f"the strides of {name}", "contiguous", each.stride())
    places = [(part.untyped_storage(), part.storage_offset()) for part in parts.values() if part.numel()]
    _checks.require(len(set(places)) == len(places), _OWNER, "its parts", "apart in memory", list(parts))
