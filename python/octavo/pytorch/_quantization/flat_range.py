"""The flat views of a weight whose codes lie in a buffer that the ranks share out.

Megatron-Core keeps one of each weight for good. As a `View` it would hold the decoded weight, at twice the size of the
codes, and a step that wrote to it would give each rank other scales for the codes that they then exchange.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from octavo.pytorch import _torch
from octavo.pytorch._quantization import views

if TYPE_CHECKING:
    from octavo.pytorch._quantization.tensor import QuantizedTensor

_aten = torch.ops.aten
_SLACK = 2.0**-20  # dividing by `scale_inv` is not quite multiplying by the scale


def mark(weight: "QuantizedTensor") -> None:
    vars(weight._codes())["is_in_flat_buffer"] = True


def is_in_flat_buffer(weight: "QuantizedTensor") -> bool:
    return hasattr(weight._codes(), "is_in_flat_buffer")


def allow_steps(weight: "QuantizedTensor") -> None:
    """For an optimizer that keeps masters of the ranges, and casts those together with the other ranks."""
    vars(weight._codes())["is_stepped_in_ranges"] = True


def count_exchange(weight: "QuantizedTensor") -> None:
    """An all-gather counts as a write, but leaves a rank's own range as it is."""
    attributes = vars(weight._codes())
    attributes["exchanges"] = attributes.get("exchanges", 0) + 1


def is_asked_for(op: Any, args: Any) -> bool:
    """For an op on a quantized tensor."""
    return op is _aten.view.default and list(args[1]) == [-1] and is_in_flat_buffer(args[0])


def _refusal() -> NotImplementedError:
    return NotImplementedError(
        "QuantizedTensor: a flat range of a weight whose codes are all-gathered cannot be written, since the ranks "
        "must agree on its scales. In Megatron-Core, fp8_param_gather with use_precision_aware_optimizer needs Adam, "
        "without optimizer_cpu_offload"
    )


class FlatRange(Tensor):
    """It has no memory, and decodes the weight whenever it is read."""

    __torch_function__ = _torch.disabled_torch_function  # type: ignore[assignment]
    _weight: "QuantizedTensor"
    places: range

    @staticmethod
    def of(weight: "QuantizedTensor", places: range) -> Tensor:
        with views.as_view_of(weight):
            flat: Tensor = _torch.make_wrapper_subclass(
                FlatRange, (len(places),), dtype=weight.dtype, device=weight.device
            )
        vars(flat).update(_weight=weight._with(weight._parts()), places=places)
        return flat

    def _values(self) -> Tensor:
        return self._weight._current().view(-1)[self.places.start : self.places.stop]

    def weight_address(self) -> int:
        """Equal to the `data_ptr()` of its weight, and of no other."""
        return self._weight.data_ptr()

    def decoded(self) -> Tensor:
        """A copy in FP32."""
        return self._of(self._weight)

    def _of(self, weight: "QuantizedTensor") -> Tensor:
        return weight._decode(torch.float32).view(-1)[self.places.start : self.places.stop].clone()

    def writes(self) -> int:
        codes = self._weight._codes()
        return _torch.writes_to(codes) - int(getattr(codes, "exchanges", 0))

    def may_have_changed(self, writes: int | None) -> bool:
        """Since it had that many. A graph's replays cannot ask, so they always compare."""
        return writes != self.writes() or self._weight._is_capturing()

    def followed(self, master: Tensor) -> Tensor:
        """An FP32 master, which takes the weight's values wherever those are no rounding of its own."""
        weight, values = self._weight, self.decoded()
        dtype = weight._codes().dtype
        ones = torch.ones(weight.shape, dtype=dtype, device=weight.device)
        scaled = master.to(weight.dtype) / self._of(weight._with(weight._parts() | {"rowwise": ones}))
        largest, codes = torch.finfo(dtype).max, weight._codes().view(-1)[self.places.start : self.places.stop].float()
        slack = _SLACK * scaled.abs()
        least, most = ((scaled + side * slack).clamp(-largest, largest).to(dtype).float() for side in (-1, 1))
        return master.where((least <= codes) & (codes <= most) & (scaled.abs() - slack <= largest), values)

    def __setattr__(self, name: str, value: Any) -> None:
        """A fused optimizer's write would not pass through here, but the gradient for it does."""
        is_allowed = name == "decoupled_grad" and hasattr(self._weight._codes(), "is_stepped_in_ranges")
        if name in ("grad", "decoupled_grad") and value is not None and not is_allowed:
            raise _refusal()
        super().__setattr__(name, value)

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in (_aten.detach.default, _aten.alias.default):
            return cls.of(args[0]._weight, args[0].places)
        if op is _aten.slice.Tensor and len(args) == 4:
            return cls.of(args[0]._weight, args[0].places[args[2] : args[3]])
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _torch.written_arguments(op)]
        if any(isinstance(each, cls) for each in _torch.pytree.tree_leaves(written)):
            raise _refusal()
        if op.is_view:  # of the usual kind, so that no write to it is lost
            whole = views.dispatch(_aten.view.default, (args[0]._weight, [-1]), {})
            return op(whole[args[0].places.start : args[0].places.stop], *args[1:], **kwargs)
        args, kwargs = _torch.pytree.tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)
