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


def mark(weight: "QuantizedTensor") -> None:
    vars(weight._codes())["is_in_flat_buffer"] = True


def is_asked_for(op: Any, args: Any) -> bool:
    """For an op on a quantized tensor."""
    return op is _aten.view.default and list(args[1]) == [-1] and hasattr(args[0]._codes(), "is_in_flat_buffer")


def _refusal() -> NotImplementedError:
    return NotImplementedError(
        "QuantizedTensor: a flat range of a weight whose codes are all-gathered cannot be written, since the ranks "
        "must agree on its scales. In Megatron-Core, use fp8_param_gather without use_precision_aware_optimizer, or "
        "with FP32 main parameters on the GPU and another recipe than delayed scaling"
    )


class FlatRange(Tensor):
    """It has no memory, and decodes the weight whenever it is read."""

    __torch_function__ = _torch.disabled_torch_function  # type: ignore[assignment]
    _weight: "QuantizedTensor"
    _places: range

    @staticmethod
    def of(weight: "QuantizedTensor", places: range) -> Tensor:
        with views.as_view_of(weight):
            flat: Tensor = _torch.make_wrapper_subclass(
                FlatRange, (len(places),), dtype=weight.dtype, device=weight.device
            )
        vars(flat).update(_weight=weight._with(weight._parts()), _places=places)
        return flat

    def _values(self) -> Tensor:
        return self._weight._current().view(-1)[self._places.start : self._places.stop]

    def __setattr__(self, name: str, value: Any) -> None:
        """A fused optimizer's write would not pass through here, but the gradient for it does."""
        if name in ("grad", "decoupled_grad") and value is not None:
            raise _refusal()
        super().__setattr__(name, value)

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in (_aten.detach.default, _aten.alias.default):
            return cls.of(args[0]._weight, args[0]._places)
        if op is _aten.slice.Tensor and len(args) == 4:
            return cls.of(args[0]._weight, args[0]._places[args[2] : args[3]])
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _torch.written_arguments(op)]
        if any(isinstance(each, cls) for each in _torch.pytree.tree_leaves(written)):
            raise _refusal()
        if op.is_view:  # of the usual kind, so that no write to it is lost
            whole = views.dispatch(_aten.view.default, (args[0]._weight, [-1]), {})
            return op(whole[args[0]._places.start : args[0]._places.stop], *args[1:], **kwargs)
        args, kwargs = _torch.pytree.tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)
