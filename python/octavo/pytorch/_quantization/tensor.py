"""A tensor that holds codes and scales, and stands for the values that they decode to."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from octavo import _checks
from octavo.pytorch import _native
from octavo.recipe import _options

if TYPE_CHECKING:
    from octavo.pytorch._quantizers import Quantizer

_aten = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _decoded(options: str, names: str, parts: list[Tensor], rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    options += f" x.rows={rows} x.columns={columns} dtype={str(dtype)[6:]}"
    return _native.run("dequantize", options, dict(zip(names.split(), parts, strict=True)))[0]


# For the tensors without data that `torch.compile` traces with.
_decoded_in_graph = torch.library.custom_op("octavo::dequantize", _decoded, mutates_args=())
_decoded_in_graph.register_fake(
    lambda options, names, parts, rows, columns, dtype: parts[0].new_empty((rows, columns), dtype=dtype)
)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: "QuantizedTensor", dtype: torch.dtype) -> Tensor:
        return tensor._decode(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class QuantizedTensor(Tensor):
    """What a quantizer returns. It reports the shape and dtype of the tensor that it was made from.

    `rowwise` holds the codes of that tensor as a matrix, and `columnwise` those of its transpose, padded with zeros.
    Each has a `_scale_inv` and `_block_scales` where the format does. A part that does not exist is None.

    Copying and moving keep it quantized, and writing to it quantizes again. Any other op, a view included, works on a
    dequantized copy.
    """

    quantizer: "Quantizer"
    rowwise: Tensor | None = None
    rowwise_scale_inv: Tensor | None = None
    rowwise_block_scales: Tensor | None = None
    columnwise: Tensor | None = None
    columnwise_scale_inv: Tensor | None = None
    columnwise_block_scales: Tensor | None = None
    _part_names: list[str]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, quantizer: "Quantizer", parts: dict[str, Tensor]
    ) -> "QuantizedTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=next(iter(parts.values())).device)
        vars(self).update(parts, quantizer=quantizer, _part_names=list(parts))
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values, in the tensor's own dtype unless another is given. The gradient passes straight through."""
        _checks.require(dtype is None or dtype in _FLOATS, "dequantize", "dtype", "float32, float16 or bfloat16", dtype)
        values: Tensor = _Dequantize.apply(self, dtype or self.dtype)
        return values

    def _decode(self, dtype: torch.dtype) -> Tensor:
        values = self.quantizer._translate()
        copy = "rowwise" if self.rowwise is not None else "columnwise"
        if copy == "columnwise" and values.get("hadamard"):
            raise ValueError("dequantize: the tensor must have a row-wise copy, since the other is transformed")
        keys = ("scheme", "square", "row_scaled") if copy == "rowwise" else ("scheme", "square")
        rows, columns = (math.prod(self.shape[:-1]), self.shape[-1])[:: 1 if copy == "rowwise" else -1]
        options = _options("x.", **{key: values.get(key, 0) for key in keys})
        inputs = {
            name.replace(copy + "_", "x.").replace(copy, "x"): part
            for name, part in self._parts().items()
            if name.startswith(copy)
        }
        decode = _decoded if type(inputs["x"]) is Tensor else _decoded_in_graph
        matrix: Tensor = decode(" ".join(options), " ".join(inputs), list(inputs.values()), rows, columns, dtype)
        return (matrix if copy == "rowwise" else matrix.T.contiguous()).view(self.shape).detach()

    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._part_names}

    def _map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantizedTensor":
        parts = {name: change(part) for name, part in self._parts().items()}
        return QuantizedTensor(self.shape, dtype or self.dtype, self.quantizer, parts)

    def _assign(self, source: Tensor) -> None:
        """Writes into the parts, which aliases share. Codes of the same kind are taken as they are."""
        if isinstance(source, QuantizedTensor) and (source.shape, source.quantizer) == (self.shape, self.quantizer):
            parts = source._parts()
        else:
            values = source._decode(torch.float32) if isinstance(source, QuantizedTensor) else source
            dtype = values.dtype if values.dtype in _FLOATS else torch.float32
            parts = self.quantizer._cast(values.to(self.device, dtype).expand(self.shape))
        for name, part in self._parts().items():
            part.copy_(parts[name])

    def __setitem__(self, index: Any, value: Any) -> None:
        values = self.dequantize().clone()
        values[index] = value
        self.copy_(values)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device}, {self.quantizer})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, "Quantizer"]]:
        return self._part_names, (self.dtype, self.quantizer)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple[torch.dtype, "Quantizer"], shape: Sequence[int], strides: object
    ) -> "QuantizedTensor":
        return QuantizedTensor(shape, *context, parts)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, QuantizedTensor):
            same_view = op is _aten.as_strided.default and _is_whole(first, *args[1:], **kwargs)  # FSDP2 takes one
            if same_view or op in (_aten.detach.default, _aten.alias.default):
                return first._map(lambda part: part)
            if op is _aten.clone.default:
                return first._map(Tensor.clone)
            if op is _aten._to_copy.default and kwargs.get("dtype") in (None, *_FLOATS):
                return first._map(lambda part: part.to(kwargs.get("device"), copy=True), kwargs.get("dtype"))
            if op is _aten.copy_.default:
                first._assign(args[1])
                return first
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError(f"QuantizedTensor: {op} would change its shape or storage; dequantize it first")
        return _on_values(op, args, kwargs)


def _is_whole(tensor: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> bool:
    return (tuple(size), tuple(stride)) == (tensor.shape, tensor.stride()) and not storage_offset


def _on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on dequantized copies, and quantizes again those that it wrote."""
    values: dict[int, Tensor] = {}

    def decode(tensor: QuantizedTensor) -> Tensor:
        if id(tensor) not in values:
            values[id(tensor)] = tensor._decode(tensor.dtype)
        return values[id(tensor)]

    result = op(*tree_map_only(QuantizedTensor, decode, args), **tree_map_only(QuantizedTensor, decode, kwargs))
    for place, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written = args[place] if place < len(args) else kwargs.get(argument.name)
            tree_map_only(QuantizedTensor, lambda tensor: tensor._assign(values[id(tensor)]), written)
    return result
