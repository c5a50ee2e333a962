"""Lets a forward pass that is recomputed quantize as it did the first time.

A checkpoint runs its function again in the backward pass: outside `autocast`, maybe on another thread, and after the
scales have moved. So the first `autocast` or layer call inside a checkpoint attaches a `Checkpoint` to PyTorch's own
object for it. That wraps the recomputation, which then runs in the first pass's scope and reads its calls in order.
"""

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge.handles import handle_of
from octavo.pytorch._quantization import scope
from octavo.pytorch._quantization.scaling import Generation, nested_backward_passes

_ATTRIBUTE = "_octavo_checkpoint"
_REMEDY = "use octavo.pytorch.checkpoint or torch.utils.checkpoint around a function that repeats its calls"


@dataclass
class FirstPass:
    """How one call of a module quantized."""

    settings: Settings | None
    training: bool
    generations: Sequence[Generation | None]  # of each scaling state; None where it had no scales
    copies: dict[str, Any] = field(compare=False)  # by each linear layer that kept some; None if they can be cast again

    def take_copies(self, linear: str) -> Any:
        """From then on it does not keep them alive: a reentrant checkpoint lasts as long as the loss does."""
        found = self.copies.get(linear)
        if isinstance(found, weakref.ref):
            return found()
        if found is not None:
            self.copies[linear] = weakref.ref(found)
        return found


class Checkpoint:
    """The first pass of a non-reentrant checkpoint, or of any autograd.Function, since it may be a reentrant one.

    Without an owner it is that of `repeatable`.
    """

    def __init__(self, owner: Any = None) -> None:
        self.scope = scope.local.scope
        self.calls: dict[Caller, list[FirstPass]] = {}
        self.rng_states: dict[Any, dict[str, Any]] = {}  # by tracker
        self.is_function = _torch.is_function_context(owner)
        # A compiled graph or a reversible network recomputes in an order of its own.
        self.keeps_order = not self.is_function or _torch.reruns_a_function(owner)
        self.hides_grad_mode = self.is_function and _torch.hides_grad_mode(owner)
        if owner is not None:
            _torch.wrap_recomputation(owner, self.recomputing)

    @contextlib.contextmanager
    def recomputing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, _local, "recomputation", _local.recomputation)
            stack.callback(setattr, scope.local, "scope", scope.local.scope)
            _local.recomputation = _Recomputation(self, Counter(), _torch.running_checkpoints())
            scope.local.scope = self.scope
            if self.is_function:
                stack.enter_context(nested_backward_passes())
            for tracker, states in self.rng_states.items():
                stack.callback(tracker.set_states, dict(tracker.get_states()))
                tracker.set_states(dict(states))
            yield


class _Recomputation(NamedTuple):
    checkpoint: Checkpoint
    repeated: Counter["Caller"]  # the calls of each module so far
    outside: list[Any]  # checkpoints whose function started this backward pass, and which it is no part of


class _Local(threading.local):
    recomputation: _Recomputation | None = None
    repeatable: tuple[Checkpoint, ...] = ()


_local = _Local()


@contextlib.contextmanager
def repeatable() -> Iterator[Checkpoint]:
    """The calls inside can be made again with the same scales, under `recomputing()` of the result."""
    outer, checkpoint = _local.repeatable, Checkpoint()
    _local.repeatable = (*outer, checkpoint)
    try:
        yield checkpoint
    finally:
        _local.repeatable = outer


def enclosing_checkpoints() -> Sequence[Checkpoint]:
    """Those whose first pass is running. Call it before the scope changes, since a new one keeps the present scope."""
    owners = _torch.running_checkpoints()
    if not owners:
        return _local.repeatable
    outside = _local.recomputation.outside if _local.recomputation else ()
    owners = [owner for owner in owners if owner not in outside]
    for owner in owners:
        if not hasattr(owner, _ATTRIBUTE):
            setattr(owner, _ATTRIBUTE, Checkpoint(owner))
    return [*(getattr(owner, _ATTRIBUTE) for owner in owners), *_local.repeatable]


@functools.cache
def look_for_checkpoints_on_replay() -> None:
    """A layer in a compiled CUDA graph runs no Python, so from now on the replay finds the checkpoints for it."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def look_and_replay(graph: torch.cuda.CUDAGraph) -> None:
        enclosing_checkpoints()
        replay(graph)

    torch.cuda.CUDAGraph.replay = look_and_replay  # type: ignore[method-assign, assignment]


def is_recomputing() -> bool:
    return _local.recomputation is not None or _torch.backward_task() != -1


def expects_backward(checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether gradients are on, or off only because this is the first pass of a reentrant checkpoint."""
    if torch.is_grad_enabled():
        return True
    if any(checkpoint.is_function for checkpoint in checkpoints):
        return any(checkpoint.hides_grad_mode for checkpoint in checkpoints)
    # A Function with `setup_context` has no context yet to ask.
    return _torch.inside_function() and (scope.local.scope is None or scope.local.scope.grad_enabled)


def rewind_when_recomputing(tracker: Any) -> None:
    """Before a draw from a tracker's streams, of which PyTorch's checkpoints know nothing."""
    for checkpoint in enclosing_checkpoints():
        if checkpoint.keeps_order and tracker not in checkpoint.rng_states and hasattr(tracker, "get_states"):
            checkpoint.rng_states[tracker] = dict(tracker.get_states())


def _refuse_thread_of_checkpoint() -> None:
    """A checkpoint belongs to one thread, so a second pass on another would read and move later scales."""
    if threading.current_thread() is not threading.main_thread() and _torch.is_awaited_by_a_checkpoint():
        raise RuntimeError(
            "a layer under delayed scaling is called on a thread that a checkpointed function waits for, where Octavo "
            "cannot repeat the first pass's scales; put the checkpoint inside the thread, or use another recipe"
        )


class Caller:
    """Stands for a module in the checkpoints that call it."""

    inspector: Any = None  # what runs its requests during `inspect`, on autograd's threads too

    def __init__(self) -> None:
        self.handle = handle_of(self)
        self.has_quantized = False
        self.prepared: dict[bytes, Any] = {}  # its calls, by their structure
        self.misses = 0  # the calls since it last found a prepared one

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Caller, ()  # a copy of a module has made no call

    def record(
        self,
        checkpoints: Sequence[Checkpoint],
        settings: Settings | None,
        training: bool,
        generations: Sequence[Generation | None],
        copies: Mapping[str, object] = MappingProxyType({}),
    ) -> None:
        if training and settings:
            self.has_quantized = True
        for checkpoint in checkpoints:
            first = FirstPass(settings, training, generations, dict(copies))
            checkpoint.calls.setdefault(self, []).append(first)

    def recomputed(self) -> FirstPass | None:
        """The call that this module's next one repeats."""
        running = _local.recomputation
        calls = running.checkpoint.calls.get(self) if running else None
        if not running or not calls:
            return None
        if running.checkpoint.keeps_order and running.repeated[self] < len(calls):
            return calls[running.repeated[self]]
        if calls.count(calls[0]) < len(calls):
            raise RuntimeError(
                "Octavo cannot tell which call of a layer is being recomputed, and its calls differed in their recipe "
                f"or scales; {_REMEDY}"
            )
        return calls[0]

    def repeat(self, settings: Settings | None, differentiable: bool) -> FirstPass | None:
        """Takes the call that this one repeats, if any. Without one, `settings` must be safe to use."""
        running, task = _local.recomputation, _torch.backward_task()
        if running is None and task == -1:
            if differentiable and settings and settings.history:
                _refuse_thread_of_checkpoint()
            return None
        if running and (first := self.recomputed()):
            running.repeated[self] += 1
            return first
        present = scope.local.scope
        knows_recipe = running or (present and present.backward_task == task) or not (settings or self.has_quantized)
        if differentiable and (not knows_recipe or (settings and settings.history)):
            raise RuntimeError(
                "a layer is called in a backward pass, but Octavo did not see the checkpoint that it belongs to, and "
                f"does not know the first pass's recipe and scales; {_REMEDY}"
            )
        return None
