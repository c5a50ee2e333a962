"""Lets a Transformers language model that is given labels run its head and its loss as one.

The model's own `forward` runs, and sees a head that gives uncomputed logits and a loss function that knows those.
Whatever else it does with them computes them, so no family needs to be known here.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.native import is_capturing
from octavo.pytorch._models import stock
from octavo.pytorch._models.converted import ConvertedLinear, takes
from octavo.pytorch._models.families.derived import StandIn, original_of, stand_in, view_of
from octavo.pytorch._models.families.readers import stays_in_graph
from octavo.pytorch._models.head.call import HeadCall
from octavo.pytorch._models.head.logits import Logits
from octavo.pytorch._models.head.loss import Targets, native_loss
from octavo.pytorch._models.static_recipe import STATIC
from octavo.pytorch._models.tied import Tie
from octavo.pytorch._quantization import autocast

_LOSSES = "transformers.loss.loss_utils"
_IGNORED = -100


def _definer(kind: type) -> Any:
    """The class whose `forward` runs once Octavo's stand-ins have passed the call on."""
    return next(base for base in kind.__mro__ if "forward" in vars(base) and not issubclass(base, StandIn))


def _is_stock(model: Any, definer: Any) -> bool:
    """Whether its `forward`, its head and its loss function are their libraries' own, with nobody looking on."""
    if stock.is_intercepted() or _torch.is_intercepted() or native.watch.exporter is not None:
        return False
    head = _torch.own_children(model).get("lm_head")
    if stock.role_of(head) != "linear" or "lm_head" in vars(model):
        return False
    scope = autocast.local.scope
    if isinstance(head, ConvertedLinear) and head._recipe is STATIC:
        return False
    if isinstance(head, ConvertedLinear) and (head._caller.inspector is not None or (scope and scope.calibrating)):
        return False
    return (
        stock.is_defined_as(definer.forward, definer.__module__, f"{definer.__name__}.forward")
        and stock.is_defined_as(model.loss_function, _LOSSES, "ForCausalLMLoss")
        and stock.is_defined_as(sys.modules[_LOSSES].fixed_cross_entropy, _LOSSES, "fixed_cross_entropy")
        and stock.is_defined_as(nn.functional.cross_entropy, "torch.nn.functional", "cross_entropy")
    )


def _would_use_tf32(head: nn.Module, call: HeadCall) -> bool:
    """The core multiplies FP32 in full, which would be several times slower."""
    if isinstance(head, ConvertedLinear) or call.dtype != torch.float32 or not call.x.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


class _Step:
    """Stands for the head during one `forward`, and has the loss function for that."""

    def __init__(self, model: Any, targets: Targets) -> None:
        self._head, self._stock_loss, self._targets = model.lm_head, model.loss_function, targets
        self._calls: list[HeadCall] = []
        self._tie = Tie(self._head.weight)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    @_torch.disable_dynamo
    def __call__(self, x: Tensor) -> Any:
        weight, bias = self._head.weight, self._head.bias
        if stock.is_plain(x) and x.dim() > 1 and takes(x, weight, bias) and weight.shape[1:] == x.shape[-1:]:
            call = HeadCall(self._head, x, self._tie.for_head(weight), bias)
            if not _would_use_tf32(self._head, call):
                self._calls.append(call)
                return Logits.of(call)
        return self._head(x)

    @_torch.disable_dynamo
    def loss_function(self, logits: Any, labels: Any, vocab_size: int, *arguments: Any, **keywords: Any) -> Any:
        ignore_index = keywords.get("ignore_index", _IGNORED)
        targets = None if arguments else Targets.of(labels, keywords.get("shift_labels"), ignore_index, self._targets)
        loss = None if targets is None else native_loss(logits, targets, vocab_size, keywords.get("num_items_in_batch"))
        return self._stock_loss(logits, labels, vocab_size, *arguments, **keywords) if loss is None else loss

    @_torch.disable_dynamo
    def finish(self, outputs: Any) -> None:
        for call in self._calls:
            if is_capturing(call.x.device):  # a replay runs no Python, and must renew the logits too
                _torch.pytree.tree_map_only(Logits, Logits.compute, outputs)
            call.copy_operands()


@_torch.disable_dynamo
def _begin(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any] | None:
    """The original's `forward` and the view to run it on. None unless this call may take the native loss."""
    original = original_of(model, NativeLoss)
    definer, labels = _definer(original), keywords.get("labels")
    if labels is None:
        names = list(inspect.signature(definer.forward).parameters)[1:]
        labels = dict(zip(names, arguments, strict=False)).get("labels")
    if labels is None or not _is_stock(model, definer):
        return None
    targets = Targets.of(labels, keywords.get("shift_labels"), keywords.get("ignore_index", _IGNORED))
    if targets is None:
        return None
    step = _Step(model, targets)
    return original.forward, view_of(model, lm_head=step, loss_function=step.loss_function)


class NativeLoss(StandIn):
    """A compiled call leaves its graph for the head and the loss. If it may not, the compiler fuses the original's."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        may_have_labels = keywords.get("labels") is not None or len(arguments) > 1
        begun = _begin(self, arguments, keywords) if may_have_labels and not stays_in_graph(keywords) else None
        if begun is None:
            return super().forward(*arguments, **keywords)  # type: ignore[misc]
        forward, view = begun
        outputs = forward(view, *arguments, **keywords)
        view.lm_head.finish(outputs)
        return outputs


def fuse_losses(model: nn.Module) -> None:
    """For each of Transformers' models in it whose `forward` calls an `lm_head` and a `loss_function`."""
    for module in model.modules():
        definer = _definer(type(module))
        if "lm_head" in _torch.own_children(module) and definer.__module__.startswith("transformers.models."):
            code = getattr(inspect.unwrap(definer.forward), "__code__", None)
            if code is not None and {"lm_head", "loss_function"} <= set(code.co_names):
                stand_in(module, NativeLoss)
