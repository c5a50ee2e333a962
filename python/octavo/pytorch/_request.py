"""One native call: modules add their tensors and options, and it runs under autocast and autograd."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.pytorch import _autocast, _native
from octavo.pytorch._recompute import Visits, inside_function
from octavo.pytorch._scaling import ScalingState, updates_after_backward
from octavo.recipe import _Settings

RngTracker = Callable[[], Any] | None

_DTYPE_OPTIONS = {dtype: f"dtype={str(dtype)[6:]}" for dtype in (torch.float32, torch.float16, torch.bfloat16)}


def forked(tracker: RngTracker, name: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """The context in which a layer draws random numbers."""
    if tracker is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = tracker().fork(*([name] if name else []))
    return context


class _Delayed(NamedTuple):
    """What the backward pass needs of delayed scaling: the states as they are then, not as the forward pass saw them."""

    settings: _Settings
    states: dict[int, ScalingState]  # by the number of their input
    schedules_update: bool


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _native.Plan, delayed: _Delayed | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = plan.forward(inputs)
        states = delayed.states if delayed else ()
        kept = [None if number in states else inputs[number] for number in plan.kept_inputs]
        ctx.save_for_backward(*kept, *[outputs[number] for number in plan.kept_outputs], saved)
        ctx.plan, ctx.delayed = plan, delayed
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        plan: _native.Plan = ctx.plan
        delayed: _Delayed | None = ctx.delayed
        *kept, saved = tensors = ctx.saved_tensors
        if delayed:
            assert delayed.settings.history is not None
            for place, number in enumerate(plan.kept_inputs):
                if state := delayed.states.get(number):
                    kept[place] = state.for_training(delayed.settings.history, saved.device)
                    if delayed.schedules_update:
                        updates_after_backward().add(state, delayed.settings)
        found = plan.backward(kept, [output_gradients[number] for number in plan.output_gradients], saved)
        if torch.is_grad_enabled():
            found = [_NoDerivative.apply(gradient.requires_grad_(), *tensors, *output_gradients) for gradient in found]
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for number, gradient in zip(plan.input_gradients, found, strict=True):
            gradients[2 + number] = gradient
        return tuple(gradients)


class _NoDerivative(torch.autograd.Function):
    """Ties a gradient to what it was computed from, so that a second derivative fails instead of coming out zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("Octavo's layers have no second derivative")


class Request:
    """The inputs and options of one op. Its first input sets the device."""

    def __init__(self, op: str, name: str, first: Tensor) -> None:
        if not isinstance(first, Tensor):
            raise TypeError(f"{op}: the input must be a tensor, got {type(first).__name__}")
        self.op = op
        self.device = first.device
        self.inputs = {name: first}
        self.options: list[str] = []
        self._states: dict[str, ScalingState] = {}

    def add_parts(self, name: str, parts: Sequence[Tensor]) -> None:
        """Adds a tensor that is given as consecutive row ranges."""
        if len(parts) == 1:
            self.inputs[name] = parts[0]
        else:
            self.inputs.update({f"{name}.{number}": part for number, part in enumerate(parts)})

    def add_linear(self, prefix: str, weights: Sequence[Tensor], biases: Sequence[Tensor], state: ScalingState) -> None:
        self.add_parts(prefix + "weight", weights)
        self.add_parts(prefix + "bias", biases)
        self._states[prefix + "scaling"] = state

    def add_dropout(self, option: str, rate: float, tracker: RngTracker = None) -> None:
        if rate == 0:
            return
        self.options.append(f"{option}={float(rate)}")
        if "seed" not in self.inputs:
            # Drawn on the device, so that checkpoints and CUDA graphs treat it like any other random op.
            with forked(tracker):
                self.inputs["seed"] = torch.randint(2**60, (2,), device=self.device) * 4

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, visits: Visits | None = None) -> Sequence[Tensor]:
        """The outputs. A module with linear layers passes its `visits`, and is quantized as `autocast` says."""
        if self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type):
            self.options.append(_DTYPE_OPTIONS[torch.get_autocast_dtype(self.device.type)])
        delayed = None if visits is None else self._quantize(visits)
        inputs = {name: x.resolve_neg() if isinstance(x, Tensor) else x for name, x in self.inputs.items()}
        wanted = tuple([getattr(x, "requires_grad", False) for x in inputs.values()]) if torch.is_grad_enabled() else ()
        plan = _native.plan(self.op, " ".join(self.options), inputs, wanted)
        if True not in wanted:
            return plan.forward(list(inputs.values()))[0]
        outputs: Sequence[Tensor] = _Function.apply(plan, delayed, *inputs.values())
        return outputs

    def _quantize(self, visits: Visits) -> _Delayed | None:
        """Adds the recipe and the scaling states, for a training call, a validation or a recomputation."""
        scope = _autocast.local.scope
        settings = scope.settings if scope else None
        task = torch._C._current_graph_task_id()
        visit = visits.recomputed() if task != -1 else None
        if visit and not (scope and scope.backward_task == task):
            settings = visit.settings
        reentrant = not torch.is_grad_enabled() and inside_function() and (scope is None or scope.grad_enabled)
        training = reentrant or torch.is_grad_enabled()
        if settings:
            self.options.append(settings.options)
        if not settings or not settings.history:
            if training and task == -1:
                visits.add(settings, [], reentrant)
            return None

        numbers = {}
        for place, (name, state) in enumerate(self._states.items()):
            head: Tensor | None
            if visit and visit.generations:
                head = state.for_recomputation(visit.generations[place])
                # A reentrant checkpoint runs a backward pass of its own; the update waits for the end of this one.
                updates_after_backward().add(state, settings)
            elif training and scope:
                head = state.for_training(settings.history, self.device)
                scope.updates.add(state, settings)
            else:
                head = state.for_validation(settings.history, self.device)
            if head is not None:
                numbers[len(self.inputs)] = state
                self.inputs[name] = head
        if not training:
            self.options.append("record_amax=0")
        elif task == -1:
            visits.add(settings, [state.generation for state in self._states.values()], reentrant)
        return _Delayed(settings, numbers, schedules_update=visit is None)
