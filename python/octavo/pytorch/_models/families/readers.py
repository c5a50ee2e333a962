"""Tells a fused stack which of its results the model around it reads, so that it drops no padding that counts."""

import inspect
import re
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._models import stock
from octavo.pytorch._models.families.derived import StandIn, original_of
from octavo.pytorch._quantization import recompute

_IGNORED = -100
_HEAD = re.compile(r"\w+For[A-Z]\w+")
_NEXT_TOKEN_HEAD = re.compile(r"\w+For(CausalLM|ConditionalGeneration)")


class Reading(NamedTuple):
    """A place counts if it or its next token has a label. Without `labels` every place does."""

    labels: Tensor | None = None
    shifted: bool = False  # each place holds its next token's label already
    ignored: int = _IGNORED

    def places(self, rows: int, length: int, device: torch.device) -> Tensor:
        if self.labels is None or self.labels.shape != (rows, length):
            return torch.ones(rows, length, dtype=torch.bool, device=device)
        counted = self.labels != self.ignored
        return counted if self.shifted else counted | nn.functional.pad(counted[:, 1:], (0, 1))


_UNLABELLED = Reading()  # told by a language model without labels, whose caller gets the results


class _Local(threading.local):
    reading: Reading | None = None  # None unless a `Reader` is running


local = _Local()


def present_reading() -> Reading | None:
    """A checkpoint may repeat the stack without the model around it, and must find the same tokens."""
    if recompute.enclosing_checkpoints() or recompute.is_recomputing():
        return Reading()
    return None if local.reading is _UNLABELLED else local.reading


def _is_called_by_a_model() -> bool:
    frame = inspect.currentframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("transformers.models."):
        frame = frame.f_back
    return frame is not None


def reading_of(stack: Any, x: Tensor) -> Reading | None:
    """None if only the user reads its results.

    A hook on the stack may read every place. So may a model that says nothing, as when only its stack was converted,
    and a head that trains on a frozen stack, which no gradient would give away.
    """
    if stack._keeps_padding or not stock.is_stock_itself(stack) or (local.reading is None and _is_called_by_a_model()):
        return Reading()
    if torch.is_grad_enabled() and not (x.requires_grad or any(each.requires_grad for each in stack.parameters())):
        return Reading()
    return present_reading()


def has_head(module: nn.Module) -> bool:
    """Whether it is one of Transformers' models for a task, or of a subclass."""
    names = [kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers")]
    return any(map(_HEAD.fullmatch, names))


def _reading(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Reading:
    original = original_of(model, Reader)
    names = [kind.__name__ for kind in original.__mro__]
    if not any(map(_NEXT_TOKEN_HEAD.fullmatch, names)) or model.config.is_encoder_decoder:
        return Reading()
    head = _torch.own_children(model).get("lm_head")
    if head is not None and not stock.is_stock_throughout(head, True):  # it may mix positions
        return Reading()
    given = keywords
    if len(arguments) > 1:
        given = dict(zip(list(inspect.signature(original.forward).parameters)[1:], arguments, strict=False)) | keywords
    labels, shifted = given.get("labels"), given.get("shift_labels")
    if labels is None and shifted is None:
        return _UNLABELLED if local.reading is None else local.reading
    targets = labels if shifted is None else shifted
    picks_places = isinstance(given.get("logits_to_keep"), Tensor)
    if picks_places or not isinstance(targets, Tensor) or not stock.has_library_loss(model, original):
        return Reading()
    return Reading(targets, shifted is not None, given.get("ignore_index", _IGNORED))


@_torch.disable_dynamo
def _tell(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Reading | None:
    """Gives what was told before."""
    before, local.reading = local.reading, _reading(model, arguments, keywords)
    return before


class Reader(StandIn):
    """A model with a head around a fused stack."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        original: Any = super(Reader, self)  # noqa: UP008 (Dynamo of 2.11 needs the arguments)
        if stays_in_graph(keywords):
            return original.forward(*arguments, **keywords)
        before = _tell(self, arguments, keywords)
        try:
            return original.forward(*arguments, **keywords)
        finally:
            local.reading = before


def stays_in_graph(keywords: dict[str, Any]) -> bool:
    """Whether a traced call runs the original's code, since it decodes or may not leave the graph to read its batch."""
    if not torch.compiler.is_compiling():
        return False
    if keywords.get("cache") is not None or keywords.get("past_key_values") is not None:
        return True
    return not (torch.compiler.is_dynamo_compiling() and _torch.may_break_graph())
