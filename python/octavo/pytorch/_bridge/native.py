"""Runs the core's plans on PyTorch's tensors. Nothing here knows what an op computes."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from octavo import _core, _emulation
from octavo._spec.ops import OpSpec, Quantize
from octavo._spec.text import option_text
from octavo.pytorch import _torch

FORWARD, BACKWARD = 0, 1
INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT = range(4)
FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # of unquantized values

_CPU, _CUDA = 1, 2  # DLPack's numbers, as are the keys below
_DTYPES = {
    (0, 8): torch.int8,
    (0, 32): torch.int32,
    (0, 64): torch.int64,
    (1, 8): torch.uint8,
    (2, 16): torch.float16,
    (2, 32): torch.float32,
    (4, 16): torch.bfloat16,
    (6, 8): torch.bool,
    (10, 8): torch.float8_e4m3fn,
    (12, 8): torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()} | {torch.float64: (2, 64)}
_CACHED_PLANS = 1024
_CPU_DEVICE = torch.device("cpu")
_NARROW_CODES = {dtype: code for (code, _), dtype in _DTYPES.items() if dtype.is_floating_point and dtype.itemsize == 1}


def _to_dlpack(tensor: Tensor) -> object:
    """The route before PyTorch 2.10. Version 2.8 exports no FP8, so that goes as bytes with its type code."""
    code = _NARROW_CODES.get(tensor.dtype)
    if code is None:
        return _torch.to_dlpack(tensor)
    return _torch.to_dlpack(tensor.view(torch.uint8)), code


_exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
_EXPORTER = _exchange if type(_exchange).__name__ == "PyCapsule" else _to_dlpack

Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]  # with a shape and strides
Room = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the shape, strides and dtype of a tensor to be made


class _Watch(threading.local):
    strict = False
    observer: Callable[["Plan"], None] | None = None
    exporter: Callable[..., Sequence[Tensor]] | None = None


watch = _Watch()


def require_untraced(op: str, tensors: Sequence[object]) -> None:
    """The core writes to memory behind PyTorch's back, so a tracer would record empty tensors, and tangents be lost."""
    if not _torch.is_intercepted() or watch.exporter is not None:
        return
    if transform := _torch.active_transform(tensors):
        raise NotImplementedError(
            f"{op}: Octavo cannot run under {transform}; use backward(), torch.compile or torch.export instead, and "
            "for ONNX torch.onnx.export(..., dynamo=True) inside octavo.pytorch.onnx_export(True)"
        )
    if _torch.is_building_graph():
        raise NotImplementedError(
            f"{op}: this call needs real tensors and cannot be part of a graph from make_fx, torch.export or fake "
            "tensors; make it outside, or use torch.compile without fullgraph"
        )


def require_unbatched(op: str, tensors: Collection[Tensor]) -> None:
    if any(map(_torch.is_batched, tensors)):
        raise NotImplementedError(
            f"{op}: Octavo takes no batch of gradients, as from is_grads_batched=True or vectorize=True; make a "
            "backward pass for each, with retain_graph=True"
        ) from None


class Port(NamedTuple):
    name: str
    role: int
    number: int  # which input or output
    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    alignment: int
    written: bool


def room_for(shape: Sequence[int], dtype: torch.dtype) -> Room:
    """With the strides of `torch.empty`."""
    return (
        tuple(shape),
        tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))),
        dtype,
    )


def allocate(rooms: Iterable[Room], device: torch.device) -> list[Tensor]:
    """PyTorch's dispatcher takes most of an allocation's time, so it is left out unless something watches it."""
    if not _torch.is_intercepted():
        if device == _CPU_DEVICE:
            return [*starmap(_torch.empty_on_cpu, rooms)]
        if device.type == "cuda" and device.index == _torch.current_gpu():
            return [*starmap(_torch.empty_on_current_gpu, rooms)]
    return [torch.empty(shape, dtype=dtype, device=device) for shape, _, dtype in rooms]


def _conform(tensor: Tensor, port: Port) -> Tensor:
    """The tensor, or a copy with the strides and alignment that were planned."""
    if port.written or list(tensor.shape) != port.shape:
        return tensor
    if list(tensor.stride()) == port.strides and tensor.data_ptr() % port.alignment == 0:
        return tensor
    copy = torch.empty_strided(port.shape, port.strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in port.strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy


def _readable(gradient: Tensor) -> Tensor:
    """With its values in its own memory."""
    return _torch.awaited(gradient).resolve_neg()


class Plan:
    """One op, planned for tensors of one layout."""

    def __init__(self, op: str, handle: object, device: torch.device) -> None:
        self._op = op
        self._handle = handle
        self.device = device
        self._gpu = device.index if device.type == "cuda" else None
        if self._gpu is not None:
            _emulation.announce(handle)
        self.ports = [
            [Port._make((*port[:3], _DTYPES[port[3]], *port[4:])) for port in _core.ports(handle, pass_)]
            for pass_ in (FORWARD, BACKWARD)
        ]
        self.kept_inputs, self.kept_outputs, self.output_gradients, self.input_gradients = (
            [port.number for port in self.ports[BACKWARD] if port.role == role] for role in range(4)
        )
        self.input_count = sum(port.role == INPUT for port in self.ports[FORWARD])
        self.output_names = [port.name for port in self.ports[FORWARD] if port.role == OUTPUT]
        self.unkept_inputs = [number for number in self.input_gradients if number not in self.kept_inputs]
        *backward, _, workspace = self.ports[BACKWARD]
        made = [port for port in self.ports[FORWARD] if port.role != INPUT]
        gradients = [port for port in backward if port.role == INPUT_GRADIENT]
        self._rooms = [
            [room_for(port.shape, port.dtype) for port in ports] for ports in (made, [*gradients, workspace])
        ]

    def steps(self, pass_: int) -> list[tuple[str, str, str]]:
        return _core.steps(self._handle, pass_)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the bytes saved for the backward pass."""
        if watch.observer:
            watch.observer(self)
        elif watch.strict:
            for name, implementation, refusal in self.steps(FORWARD) + self.steps(BACKWARD):
                if refusal:
                    raise RuntimeError(f"{self._op}: strict mode forbids {name} ({implementation}), since {refusal}")
        require_untraced(self._op, inputs)
        made = allocate(self._rooms[FORWARD], self.device)
        self._launch(FORWARD, [*inputs, *made])
        return made[:-2], made[-2]

    def backward(
        self,
        kept: Sequence[Tensor],
        output_gradients: Sequence[Tensor],
        saved: Tensor,
        destinations: Mapping[int, Tensor] | None = None,
    ) -> list[Tensor]:
        """The gradients of `input_gradients`. `kept` is the tensors of `kept_inputs`, then of `kept_outputs`."""
        require_untraced(self._op, [*kept, *output_gradients])
        if destinations:
            ports = zip([*self.input_gradients, None], self._rooms[BACKWARD], strict=True)
            rooms = [room for number, room in ports if number not in destinations]
            new = iter(allocate(rooms, self.device))
            made = [destinations[number] if number in destinations else next(new) for number in self.input_gradients]
            workspace = next(new)
        else:
            *made, workspace = allocate(self._rooms[BACKWARD], self.device)
        tensors = [*kept]
        for x in output_gradients:
            tensors.append((x if type(x) is Tensor and not x.is_neg() else _readable(x)).contiguous())
        self._launch(BACKWARD, [*tensors, *made, saved, workspace])
        return made

    def _run(self, pass_: int, tensors: list[Tensor]) -> None:
        require_untraced(self._op, tensors)
        self._launch(pass_, tensors)

    def _launch(self, pass_: int, tensors: list[Tensor]) -> None:
        if self._gpu is not None:
            stream = _torch.raw_cuda_stream(self._gpu)
        else:
            stream = 0
            _core.set_threads(torch.get_num_threads())
        try:
            _core.run(self._handle, pass_, _EXPORTER, tensors, stream)
            return
        except (BufferError, ValueError):
            # Nothing has run. An odd offset or a saved-tensor hook is too rare to look for on every call.
            tensors = [_conform(*pair) for pair in zip(tensors, self.ports[pass_], strict=True)]
        except RuntimeError:
            require_unbatched(self._op, tensors)
            raise
        _core.run(self._handle, pass_, _EXPORTER, tensors, stream)


# The core caches the plans themselves; this spares building its key and reading its ports.
_plans: dict[tuple[object, ...], Plan] = {}


def _require_dense(op: str, inputs: dict[str, Tensor]) -> None:
    for name, tensor in inputs.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        require_unbatched(op, [tensor])
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_neg() or _torch.is_fake(tensor):
            raise ValueError(f"{op}: {name} must be a dense tensor that holds its values, got {tensor!r:.200}")


def are_ordinary(tensors: Collection[Tensor]) -> bool:
    """Whether all are of PyTorch's own classes, and hold their values unnegated."""
    return _torch.PLAIN.issuperset(map(type, tensors)) and not any(map(Tensor.is_neg, tensors))


def signature(tensors: list[Tensor]) -> bytes:
    """Equal for lists that agree in devices, dtypes, shapes and strides."""
    return _core.signature(_EXPORTER, tensors)


def plan(op: str, options: str, inputs: dict[str, Tensor], wants_gradient: tuple[bool, ...] | None = None) -> Plan:
    names, tensors = tuple(inputs), list(inputs.values())
    require_untraced(op, tensors)
    if not are_ordinary(tensors):
        _require_dense(op, inputs)
    try:
        layouts = signature(tensors)
    except Exception:
        _require_dense(op, inputs)  # names a meta or sparse tensor, which DLPack has refused
        raise
    wants_gradient = wants_gradient or (False,) * len(names)
    key = (op, options, names, wants_gradient, layouts)
    found = _plans.get(key)
    if found is None:
        found = Plan(op, _core.plan(op, options, names, _EXPORTER, tensors, wants_gradient), tensors[0].device)
        if len(_plans) >= _CACHED_PLANS:
            _plans.clear()
        _plans[key] = found
    return found


@lru_cache(maxsize=_CACHED_PLANS)
def plan_for_layouts(
    op: str,
    options: str,
    inputs: tuple[tuple[str, Layout], ...],
    wants_gradient: tuple[bool, ...],
    device: torch.device,
) -> Plan:
    """The plan for tensors that are not at hand."""
    place = (_CUDA, device.index) if device.type == "cuda" else (_CPU, 0)
    layouts = [(*place, *_CODES[dtype], shape, strides) for _, (dtype, shape, strides) in inputs]
    return Plan(op, _core.plan(op, options, tuple(name for name, _ in inputs), None, layouts, wants_gradient), device)


def run(op: str, options: str, inputs: dict[str, Tensor]) -> list[Tensor]:
    """The outputs of a forward pass, outside autograd."""
    return plan(op, options, inputs).forward(list(inputs.values()))[0]


def run_spec(spec: OpSpec, inputs: dict[str, Tensor]) -> list[Tensor]:
    return run(spec.op, option_text(spec), inputs)


def dtype_name(dtype: torch.dtype) -> str:
    """As the core's options spell it."""
    return str(dtype).removeprefix("torch.")


def quantize(spec: Quantize, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The copies that the op `quantize` makes and the scales of each, such as `rowwise` and `rowwise_scale_inv`."""
    planned = plan(spec.op, option_text(spec), inputs)
    names = [name.replace(".", "_") for name in planned.output_names]
    parts = dict(zip(names, planned.forward(list(inputs.values()))[0], strict=True))
    if (shared := parts.pop("scale_inv", None)) is not None:
        parts |= {f"{name}_scale_inv": shared.clone() for name in parts}
    return parts


def is_capturing(device: torch.device) -> bool:
    """Whether work for it is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def draw_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that checkpoints and CUDA graphs treat it like any other random op."""
    return torch.randint(2**60, (2,), device=device) * 4
