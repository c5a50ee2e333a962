"""A tensor that holds codes and scales, and stands for the values that they decode to."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.ops import Dequantize
from octavo._spec.quantizers import Decoding
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._quantization import (
    flat_range,
    gradients,
    history,
    masters,
    pickling,
    replays,
    unrounded,
    views,
    writes,
)
from octavo.pytorch._quantization.views import Decodable, View

if TYPE_CHECKING:
    from octavo.pytorch._quantization.quantizers import Quantizer

_aten = torch.ops.aten

_ARGUMENTS = """
*arguments: For Octavo's own use. To make one, call a quantizer or its `make_empty`.
requires_grad: Likewise.
**keywords: Not supported. Transformer Engine's, which describe its own layout, raise `NotImplementedError`.
"""


def _decoded(
    scheme: str,
    square: bool,
    row_scaled: bool,
    names: str,
    parts: list[Tensor],
    rows: int,
    columns: int,
    dtype: torch.dtype,
) -> Tensor:
    spec = Dequantize(Decoding(scheme, square, row_scaled, rows=rows, columns=columns), native.dtype_name(dtype))
    return native.run_spec(spec, dict(zip(names.split(), parts, strict=True)))[0]


# For the tensors without data that `torch.compile` traces with.
_decoded_in_graph = torch.library.custom_op("octavo::dequantize", _decoded, mutates_args=())
_decoded_in_graph.register_fake(
    lambda scheme, square, row_scaled, names, parts, rows, columns, dtype: parts[0].new_empty(
        (rows, columns), dtype=dtype
    )
)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: "QuantizedTensor", dtype: torch.dtype) -> Tensor:
        return tensor._decode(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _NoAddress(int):
    """0, so that no kernel takes codes for values. Those of two tensors still differ, unless they share their codes."""

    codes: Tensor

    def __eq__(self, other: object) -> bool:
        return self.codes is other.codes if isinstance(other, _NoAddress) else other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return id(self.codes)


@with_arguments(_ARGUMENTS)
class QuantizedTensor(Decodable):
    """A tensor that is stored as codes and scales, and stands for the values that they decode to.

    A quantizer returns one, and the weights of `quantized_model_init` and `convert(fp8_weights=True)` are such. It
    reports the shape and dtype of the tensor that it was made from. Its type is the subclass for its format:
    `Float8Tensor`, `Float8BlockwiseQTensor`, `MXFP8Tensor` or `NVFP4Tensor`. Any other format, such as FP8 with a scale
    for each row, has this class itself.

    Copying and moving keep it quantized, and writing to it, or to a view of it, quantizes again. Any other op works on
    a dequantized copy. Every write raises the version of each part, and `.data =` replaces the parts as well. Float64
    has no quantized form, so `.data =` with that dtype, as in `Module.double()`, makes it a plain tensor.

    Args:
        {*arguments, requires_grad, **keywords}

    Attributes:
        quantizer: What made it, and what casts the values that are written to it.
        rowwise: The codes, as a matrix whose columns are the last axis, padded with zeros. Like every part, it is None
            where the quantizer does not make it.
        rowwise_scale_inv: The FP32 factor that decodes all of those codes, or one for each row.
        rowwise_block_scales: The factor that decodes each of their blocks.
        columnwise: The codes of the transposed matrix.
        columnwise_scale_inv: As `rowwise_scale_inv`, for those codes.
        columnwise_block_scales: As `rowwise_block_scales`, for those codes.

    Example:
        ```python
        weight = te.Float8BlockQuantizer()(torch.randn(256, 256))
        assert weight.dtype == torch.float32 and weight.rowwise.dtype == torch.float8_e4m3fn
        weight[0] = 0
        assert not weight.dequantize()[0].any()
        ```
    """

    quantizer: "Quantizer"
    rowwise: Tensor | None = None
    rowwise_scale_inv: Tensor | None = None
    rowwise_block_scales: Tensor | None = None
    columnwise: Tensor | None = None
    columnwise_scale_inv: Tensor | None = None
    columnwise_block_scales: Tensor | None = None
    _part_names: list[str]

    def __new__(cls, *arguments: Any, requires_grad: bool = False, **keywords: Any) -> Any:
        """Takes a shape, a dtype, a quantizer and the parts. The quantizer decides the class.

        Accelerate moves a parameter by calling its class as if that were `nn.Parameter`, with a tensor. Offloaded
        weights come back from a state dict, as values without a quantizer, and so become plain.
        """
        if len(arguments) == 1 and isinstance(arguments[0], Tensor) and not keywords:
            return nn.Parameter(views.unlinked(arguments[0]), requires_grad)
        if len(arguments) != 4 or keywords:
            raise NotImplementedError(
                f"{cls.__name__}: Octavo lays out codes and scales in its own way; call a quantizer, or its make_empty"
            )
        shape, dtype, quantizer, parts = arguments
        kind = _class_for(quantizer) if cls is QuantizedTensor else cls
        self = _torch.make_wrapper_subclass(kind, shape, dtype=dtype, device=next(iter(parts.values())).device)
        vars(self).update(parts, quantizer=quantizer, _part_names=list(parts))
        return self

    def __init__(self, *arguments: object, requires_grad: bool = False, **keywords: object) -> None:
        pass

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Decodes the values. The gradient passes straight through.

        Args:
            dtype: Float32, float16 or bfloat16. By default it is the tensor's own.

        Returns:
            A plain tensor of the same shape, which later writes to this one leave alone.

        Raises:
            ValueError: If the only copy is a column-wise one under a Hadamard transform.
        """
        _checks.require(dtype is None or dtype in FLOATS, "dequantize", "dtype", "float32, float16 or bfloat16", dtype)
        values: Tensor = _Dequantize.apply(self, dtype or self.dtype)
        return values

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> "QuantizedTensor":
        """Replaces the codes and scales, in place, by those that its quantizer gives for other values.

        Args:
            tensor: The values, in this tensor's shape and on its device. Autograd does not record the write.
            noop_flag: A tensor of one number, which is read on the host. Unless it is 0, nothing is written.

        Returns:
            The tensor itself.
        """
        updated: QuantizedTensor = self.quantizer.update_quantized(tensor, self, noop_flag=noop_flag)
        return updated

    def get_usages(self) -> dict[str, bool]:
        """Tells which copies it has.

        Returns:
            A dict with the keys `"rowwise"` and `"columnwise"`.
        """
        return {"rowwise": self.rowwise is not None, "columnwise": self.columnwise is not None}

    @_torch.disable_dynamo
    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Drops a copy, or makes a missing one from the other. As after `.data =`, earlier aliases keep the old parts.

        Args:
            rowwise_usage: Whether to have the row-wise copy. None leaves that as it is.
            columnwise_usage: Whether to have the column-wise copy. None leaves that as it is.

        Raises:
            ValueError: If no copy would be left, if a missing one would have other scales than the one at hand, or for
                a change to a weight of `quantized_model_init`.
        """
        quantizer, had = self.quantizer.copy(), self.get_usages()
        quantizer.set_usage(rowwise=rowwise_usage, columnwise=columnwise_usage)
        wanted = [name for name in had if getattr(quantizer, name)]
        if wanted == [name for name in had if had[name]]:
            return
        owner = "update_usage"
        _checks.require(bool(wanted), owner, "rowwise_usage or columnwise_usage", "True", False)
        _checks.require(quantizer != self.quantizer, owner, "a stored weight's copies", "the row-wise alone", wanted)
        derivable = all(had[name] for name in wanted) or quantizer._spec().scheme == "tensor"
        _checks.require(derivable, owner, "a tensor that gains a copy", "one with a single scale", self)
        with torch.inference_mode(self.is_inference()):
            own, source = self._map(Tensor.clone)._parts(), self._copy_name()
            parts = {name: part for name, part in own.items() if name.startswith(tuple(wanted))}
            for name in {*wanted} - {*own}:
                parts[name] = own[source].view(torch.uint8).T.contiguous().view(own[source].dtype)
                parts[f"{name}_scale_inv"] = own[f"{source}_scale_inv"].clone()
        if source not in wanted and quantizer._spec().scheme != "tensor":
            torch.autograd.graph.increment_version(self)  # it now decodes to other values than a graph has saved
        for name in self._part_names:
            del vars(self)[name]
        vars(self).update(parts, quantizer=quantizer, _part_names=list(parts))

    def _decode(self, dtype: torch.dtype) -> Tensor:
        if self.is_meta:
            return torch.empty(self.shape, dtype=dtype, device="meta")
        copy = self._copy_name()
        if not self._is_decodable():
            raise ValueError("dequantize: the tensor must have a row-wise copy, since the other is transformed")
        rows, columns = (math.prod(self.shape[:-1]), math.prod(self.shape[-1:]))[:: 1 if copy == "rowwise" else -1]
        scheme, square, row_scaled = self.quantizer._spec().decoding(columnwise=copy != "rowwise")[:3]
        inputs = {
            name.replace(copy + "_", "x.").replace(copy, "x"): part
            for name, part in self._parts().items()
            if name.startswith(copy)
        }
        decode = _decoded if type(inputs["x"]) is Tensor else _decoded_in_graph
        matrix: Tensor = decode(
            scheme, square, row_scaled, " ".join(inputs), list(inputs.values()), rows, columns, dtype
        )
        return (matrix if copy == "rowwise" else matrix.T.contiguous()).view(self.shape).detach()

    def _current(self) -> Tensor:
        return self._decode(self.dtype)

    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._part_names}

    def _copy_name(self) -> str:
        """That of the copy from which the values are decoded."""
        return "rowwise" if self.rowwise is not None else "columnwise"

    def _codes(self) -> Tensor:
        """Those of that copy. All aliases have the same object."""
        codes: Tensor = getattr(self, self._copy_name())
        return codes

    def _is_decodable(self) -> bool:
        return self.rowwise is not None or not self.quantizer._spec().hadamard

    def _is_traced(self) -> bool:
        return type(self._codes()) is not Tensor

    def _is_capturing(self) -> bool:
        return self.is_cuda and torch.cuda.is_current_stream_capturing()

    def _with(self, parts: dict[str, Tensor]) -> "QuantizedTensor":
        return type(self)(self.shape, self.dtype, self.quantizer, parts)

    def _as_vector(self) -> "QuantizedTensor":
        """An alias of a scalar, for writes, which work on rows."""
        return QuantizedTensor((1,), self.dtype, self.quantizer, self._parts())

    def _map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantizedTensor":
        parts = {name: change(part) for name, part in self._parts().items()}
        mapped = type(self)(self.shape, dtype or self.dtype, self.quantizer, parts)
        if not self._is_traced():
            mapped._inherit(self)
            masters.share(mapped, self)
        return mapped

    def _inherit(self, source: "QuantizedTensor | None") -> None:
        """Takes what the host keeps beside the codes of `source`, which it now has. None is for wholly new codes."""
        unrounded.inherit(self, source)
        history.inherit(self, source)

    def _is_like(self, other: Tensor) -> bool:
        """Whether its codes and scales mean the same here."""
        if not isinstance(other, QuantizedTensor) or other.shape != self.shape:
            return False
        return other.quantizer == self.quantizer

    def _values_of(self, source: Tensor) -> Tensor:
        values = source._decode(torch.float32) if isinstance(source, QuantizedTensor) else source
        values = values._current() if isinstance(values, View) else values.detach()
        return values.to(self.device, values.dtype if values.dtype in FLOATS else torch.float32).expand(self.shape)

    def _assign(self, source: Tensor) -> None:
        """Writes into the parts, which aliases share, without waiting for the device or minding what they held.

        Codes of the same kind are taken as they are, and values are rounded to nearest.
        """
        like = source if isinstance(source, QuantizedTensor) and self._is_like(source) else None
        parts = self.quantizer._cast(self._values_of(source)) if like is None else like._parts()
        for name, part in self._parts().items():
            part.copy_(parts[name])
        self._inherit(like)
        self._count_write()

    def _copy(self, source: Tensor, replaced: "QuantizedTensor | None" = None) -> None:
        if isinstance(source, QuantizedTensor) and self._is_like(source):
            replays.assign(self, source)
        elif self.dim() == 0:
            self._as_vector()._copy(source, None if replaced is None else replaced._as_vector())
        else:
            writes.write(self, self._values_of(source), writes.Kind.COPY, writes.exact_values(self), replaced=replaced)

    def _count_write(self) -> None:
        """Below autograd nothing counts a write, and backward passes and master weights go by the count."""
        parts = list(self._parts().values())
        torch.autograd.graph.increment_version(parts + [part.joined for part in parts if hasattr(part, "joined")])
        views.follow_write(self._codes())

    def data_ptr(self) -> int:
        """Gives no address, since the values lie nowhere in memory. The parts have theirs.

        Returns:
            0, as an integer that equals another quantized tensor's only if the two share their codes.
        """
        # Accelerate takes weights of one address for tied, and would put one of them in the place of all.
        address = _NoAddress()
        address.codes = self._codes()
        return address

    def share_memory_(self) -> "QuantizedTensor":
        """Moves the codes and scales to shared memory.

        Returns:
            The tensor itself.
        """
        # Its own storage has no memory, and PyTorch would read that.
        for part in self._parts().values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Tells whether other processes can see its parts.

        Returns:
            True if all codes and scales lie in shared memory.
        """
        return all(part.is_shared() for part in self._parts().values())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and isinstance(value, Tensor):
            self._set_data(value)
        else:
            super().__setattr__(name, value)

    @_torch.disable_dynamo
    def _set_data(self, source: Tensor) -> None:
        """As with a plain tensor, earlier aliases keep the old values, and the shape, dtype and device may change."""
        same = (source.shape, source.dtype, source.device) == (self.shape, self.dtype, self.device)
        if same and isinstance(source, QuantizedTensor) and source._codes() is self._codes():
            return  # the second half of `.data += x`
        if source.dtype == torch.float64 or _lies_in_flat_parameter(source):
            self._become_plain(source)
            return
        _checks.require(source.dtype in FLOATS, self, "the dtype of data", "a float of 16 bits or more", source.dtype)
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            if isinstance(source, QuantizedTensor) and source.quantizer == self.quantizer:
                new = source._with(source._parts())
                masters.share(new, self)
            elif (source.shape, source.device) == (self.shape, self.device):
                written = self._map(Tensor.clone)
                written._copy(source, self)
                new = written._map(lambda part: part, source.dtype)
            else:
                values = source._current() if isinstance(source, View) else source
                new = QuantizedTensor(source.shape, source.dtype, self.quantizer, self.quantizer._cast(values))
        super().__setattr__("data", new)
        self._count_write()
        torch.autograd.graph.increment_version(self)
        vars(self).update(new._parts())

    def _added_attributes(self) -> dict[str, Any]:
        """Those that others have put on it, such as `main_grad`."""
        own = {*self._part_names, "_part_names", "quantizer"}
        return {name: value for name, value in vars(self).items() if name not in own}

    def _become_plain(self, values: Tensor) -> None:
        """It stays the object that optimizers and other modules hold, with its attributes and its gradient."""
        plain, gradient = values.data, self.grad
        plain = nn.Parameter(plain) if isinstance(self, nn.Parameter) else plain
        vars(plain).update(self._added_attributes())
        torch.utils.swap_tensors(self, plain.requires_grad_(self.requires_grad))
        _torch.rearm_gradient_hooks(self)
        self.grad = gradient.to(values) if gradient is not None and gradient.shape == values.shape else None

    def __getstate__(self) -> dict[str, object]:
        return {name: pickling.packed(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({name: pickling.unpacked(value) for name, value in state.items()})
        pickling.check_restored(self)
        if type(self) in QUANTIZED:  # a pickle may name the base class for any format
            self.__class__ = _class_for(self.quantizer)

    def __repr__(self) -> str:  # type: ignore[override]
        facts = f"shape={list(self.shape)}, dtype={self.dtype}, device={self.device}, {self.quantizer}"
        return f"{type(self).__name__}({facts})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, "Quantizer"]]:
        return self._part_names, (self.dtype, self.quantizer)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[torch.dtype, "Quantizer"], shape: Sequence[int], strides: object
    ) -> "QuantizedTensor":
        return QuantizedTensor(shape, *context, parts)

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        masters.watch_optimizers()
        if isinstance(first, QuantizedTensor):
            gradients.note(first)
            same_view = op is _aten.as_strided.default and _is_whole(first, *args[1:], **kwargs)  # FSDP2 takes one
            same_view = same_view or (op is _aten.view.default and _keeps_shape(first, args[1]))
            if same_view or op in (_aten.detach.default, _aten.alias.default):
                with views.as_view_of(first):
                    return first._with(first._parts())
            if flat_range.is_asked_for(op, args):
                return flat_range.FlatRange.of(first, range(first.numel()))
            if op is _aten.clone.default:
                return first._map(Tensor.clone)
            if op is _torch.TO_COPY and kwargs.get("dtype") in (None, *FLOATS):
                return first._map(lambda part: part.to(kwargs.get("device"), copy=True), kwargs.get("dtype"))
            if op is _aten.copy_.default:
                first._copy(args[1])
                return first
            if first.dim() == 0 and op.overloadpacket.__name__.endswith("_"):
                views.dispatch(op, (first._as_vector(), *args[1:]), kwargs)
                return first
        if op is _torch.FOREACH_COPY:
            for tensor, source in zip(args[0], args[1], strict=True):
                tensor.copy_(source)
            return None
        return views.dispatch(op, args, kwargs)


@with_arguments(_ARGUMENTS)
class Float8Tensor(QuantizedTensor):
    """A `QuantizedTensor` in FP8 with one scale, as under current and delayed scaling.

    Args:
        {*arguments, requires_grad, **keywords}
    """


@with_arguments(_ARGUMENTS)
class Float8BlockwiseQTensor(QuantizedTensor):
    """A `QuantizedTensor` in FP8 with a scale for each 128 or 128 x 128 values.

    Args:
        {*arguments, requires_grad, **keywords}
    """


@with_arguments(_ARGUMENTS)
class MXFP8Tensor(QuantizedTensor):
    """A `QuantizedTensor` in FP8 with a power-of-two scale for each 32 or 32 x 32 values.

    Args:
        {*arguments, requires_grad, **keywords}
    """


@with_arguments(_ARGUMENTS)
class NVFP4Tensor(QuantizedTensor):
    """A `QuantizedTensor` in four bits, with an E4M3 scale for each 16 or 16 x 16 values.

    Args:
        {*arguments, requires_grad, **keywords}
    """


_BY_FORMAT: dict[tuple[str, str], type[QuantizedTensor]] = {
    (element, scheme): kind
    for scheme, kind in {"tensor": Float8Tensor, "block": Float8BlockwiseQTensor, "mx": MXFP8Tensor}.items()
    for element in ("e4m3", "e5m2")
} | {("e2m1", "nv"): NVFP4Tensor}
# For `type(x) in`, which is quicker than `isinstance` and leaves out a user's subclass.
QUANTIZED: frozenset[type] = frozenset({QuantizedTensor, *_BY_FORMAT.values()})
torch.serialization.add_safe_globals([*QUANTIZED])


def _class_for(quantizer: "Quantizer") -> type[QuantizedTensor]:
    spec = quantizer._spec()
    return _BY_FORMAT.get((spec.format, spec.scheme), QuantizedTensor)


def _lies_in_flat_parameter(tensor: Tensor) -> bool:
    """FSDP1 makes each weight a view of one. As under FSDP2, its shards then serve as the master weights."""
    return isinstance(_torch.base_of(tensor), getattr(sys.modules.get("torch.distributed.fsdp"), "FlatParameter", ()))


def _keeps_shape(tensor: Tensor, size: Sequence[int]) -> bool:
    if len(size) != tensor.dim() or list(size).count(-1) > 1:
        return False
    return all(new in (old, -1) for old, new in zip(tensor.shape, size, strict=True))


def _is_whole(tensor: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> bool:
    return (tuple(size), tuple(stride)) == (tensor.shape, tensor.stride()) and not storage_offset
