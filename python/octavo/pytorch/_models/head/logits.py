"""Logits that are computed when they are first read.

To autograd they are an ordinary result of the head. Accelerate's conversion to FP32, DDP's and FSDP's walks over a
model's outputs, and the three steps of a soft cap read no values, and so leave them uncomputed.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._models.head.call import HeadCall
from octavo.pytorch._quantization.tensor import QuantizedTensor

_ATEN = torch.ops.aten
_SOFTCAP = [_ATEN.div.Tensor, _ATEN.tanh.default, _ATEN.mul.Tensor]
# These go around the dispatcher, and would find no memory.
_NEED_MEMORY = (
    Tensor.__array__,
    Tensor.__cuda_array_interface__.__get__,  # type: ignore[attr-defined]
    Tensor.__dlpack__,
    Tensor.__format__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.apply_,
    Tensor.contiguous,  # as the caller of a custom kernel does
    Tensor.data.__get__,  # type: ignore[attr-defined]
    Tensor.data_ptr,
    Tensor.is_shared,
    Tensor.numpy,
    Tensor.resolve_neg,  # as a native call does
    Tensor.share_memory_,
    Tensor.storage,
    Tensor.tolist,
    Tensor.untyped_storage,
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ASK_FOR_GRADIENT = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)


class _Step(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]


@dataclass
class Watch:
    """Has the head's call once somebody wants the gradient of its logits. The native loss would go around that."""

    call: HeadCall | None = None


@dataclass
class _Values:
    """Shared by a tensor and its aliases."""

    call: HeadCall
    watch: Watch
    steps: tuple[_Step, ...] = ()
    computed: Tensor | None = None


class Logits(Tensor):
    _shared: _Values

    def __new__(cls, shared: _Values, dtype: torch.dtype) -> "Logits":
        x, values = shared.call.x, shared.computed
        shape = (*x.shape[:-1], len(shared.call.weight)) if values is None else values.shape
        device = x.device if values is None else values.device
        strides, offset = (None, None) if values is None else (values.stride(), values.storage_offset())
        logits: Logits = _torch.make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
        logits._shared = shared
        return logits

    @staticmethod
    def of(call: HeadCall) -> "Logits":
        logits: Logits = _Product.apply(call, call.x, call.weight, call.bias)
        return logits

    def origin(self) -> tuple[HeadCall, Watch, float] | None:
        """With the soft cap, or 0. None if they are more than the head's capped result, or may have been written."""
        call, watch, steps = self._shared.call, self._shared.watch, list(self._shared.steps)
        if self._shared.computed is not None:
            return None
        while steps and steps[-1] == (Tensor.to, (torch.float32,)):
            steps.pop()
        if not steps:
            return call, watch, 0.0
        if [step.op for step in steps] != _SOFTCAP or steps[0].arguments != steps[2].arguments:
            return None
        softcap = float(steps[0].arguments[0])
        return (call, watch, softcap) if 1e-6 < softcap < 1e6 else None

    def compute(self) -> Tensor:
        """The values, outside autograd."""
        shared = self._shared
        if shared.computed is None:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                values = shared.call.logits()
                for op, arguments in shared.steps:
                    values = op(values, *arguments)
            shared.computed = values
        return shared.computed

    def _alias(self, shared: _Values, dtype: torch.dtype) -> "Logits":
        """PyTorch wants it to be an inference tensor exactly if this is one."""
        with torch.inference_mode(self.is_inference()):
            return Logits(shared, dtype)

    def _stand_for(self, values: Tensor) -> None:
        """From now on, with their shape, dtype and device. Aliases keep the old values."""
        shared = _Values(self._shared.call, self._shared.watch, computed=values)
        _torch.disabled_torch_function(_SET_DATA, (), (self, self._alias(shared, values.dtype)), {})
        self._shared = shared

    def _plain(self) -> Tensor:
        """A view that autograd follows."""
        return self.expand(self.shape)

    def _deferred(self, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "Logits | None":
        """The result of an op on these logits, if it can wait."""
        shared = self._shared
        whole_view = op is _ATEN.view.default and tuple(arguments[0]) == tuple(self.shape)
        if whole_view or op in (_ATEN.detach.default, _ATEN.alias.default):
            return self._alias(shared, self.dtype)
        if shared.computed is not None:
            return None
        if op is _ATEN.clone.default and not keywords:
            return Logits(_Values(shared.call, shared.watch, shared.steps), self.dtype)
        dtype = keywords.get("dtype", self.dtype)
        if op is _torch.TO_COPY and keywords.keys() == {"dtype"} and dtype in FLOATS:
            step = _Step(Tensor.to, (dtype,))
        elif op in _SOFTCAP and not keywords and all(type(each) in (int, float) for each in arguments):
            step = _Step(op, arguments)
        else:
            return None
        return Logits(_Values(shared.call, shared.watch, (*shared.steps, step)), dtype)

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: object, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        first, keywords = arguments[0] if arguments else None, keywords or {}
        if isinstance(first, Logits) and (deferred := first._deferred(op, arguments[1:], keywords)) is not None:
            return deferred
        arguments, keywords = _torch.pytree.tree_map_only(Logits, Logits.compute, (arguments, keywords))
        if isinstance(first, Logits) and torch.Tag.inplace_view in op.tags:
            first._stand_for(op(_ATEN.alias(arguments[0]), *arguments[1:], **keywords))
            return first
        return op(*arguments, **keywords)

    @classmethod
    @_torch.disable_dynamo
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if function in _ASK_FOR_GRADIENT and not _is_hook_of_fsdp(function, arguments):
            for each in _torch.pytree.tree_leaves((arguments, keywords)):
                if isinstance(each, Logits):
                    each._shared.watch.call = each._shared.call
        elif function in _NEED_MEMORY:
            return function(arguments[0]._plain(), *arguments[1:], **keywords or {})
        elif function is Tensor.__deepcopy__:  # the memo must keep the view alive, or another would get its id
            return copy.deepcopy(arguments[0]._plain(), arguments[1])
        elif function == _SET_DATA:
            return arguments[0]._stand_for(arguments[1].data)
        return _torch.disabled_torch_function(function, types, tuple(arguments), keywords or {})


_torch.refuse_as_data(Logits)


def _is_hook_of_fsdp(function: object, arguments: Sequence[Any]) -> bool:
    """It marks the start of the backward pass, and ignores the gradient."""
    if function is not Tensor.register_hook or len(arguments) < 2:
        return False
    hook = getattr(arguments[1], "func", arguments[1])
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


class _Product(torch.autograd.Function):
    """Its backward pass has work only if the logits serve something other than the native loss."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        return Logits(_Values(call, Watch()), call.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        weight = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        _, by_x, by_weight, by_bias = ctx.needs_input_grad
        rows = dy.reshape(x.shape[:-1].numel(), dy.shape[-1])  # `flatten` takes no batch of gradients
        return (
            None,
            dy @ weight.to(dy.dtype) if by_x else None,
            rows.T @ x.flatten(0, -2).to(dy.dtype) if by_weight else None,
            rows.sum(0) if by_bias else None,
        )
