"""One native call: modules add their tensors and options, and it runs under autocast and autograd."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.pytorch import _autocast, _compiled, _native, _weights
from octavo.pytorch._backlog import Backlog
from octavo.pytorch._delayed import Delayed, add_scaling
from octavo.pytorch._function import Accumulation, Function
from octavo.pytorch._parallel import Spread
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._recompute import Visits, inside_function
from octavo.pytorch._scaling import ScalingState
from octavo.recipe import _of_attention, _Settings

RngTracker = Callable[[], Any] | None

_DTYPE_OPTIONS = {dtype: f"dtype={str(dtype)[6:]}" for dtype in (torch.float32, torch.float16, torch.bfloat16)}


def forked(tracker: RngTracker, name: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """The context in which a layer draws random numbers."""
    if tracker is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = tracker().fork(*([name] if name else []))
    return context


class Request:
    """The inputs and options of one op. Its first input sets the device."""

    spread: Spread | None = None  # if other ranks take part

    def __init__(self, op: str, name: str, first: Tensor, is_first_microbatch: bool | None = None) -> None:
        if not isinstance(first, Tensor):
            raise TypeError(f"{op}: the input must be a tensor, got {type(first).__name__}")
        self.op = op
        self.device = first.device
        self.inputs = {name: first.dequantize() if isinstance(first, QuantizedTensor) else first}
        self.options: list[str] = []
        self.is_first_microbatch = is_first_microbatch
        self.name: str | None = None  # the module's, by which a custom recipe may choose
        self.backlog: Backlog | None = None  # the module's, if it delays its weight gradients
        self._states: dict[str, ScalingState] = {}
        self._accumulating: dict[str, Tensor] = {}
        self._plain_weights: dict[str, Sequence[Tensor]] = {}

    def add_parts(self, name: str, parts: Sequence[Tensor]) -> None:
        """Adds a tensor that is given as consecutive row ranges."""
        if len(parts) == 1:
            self.inputs[name] = parts[0]
        else:
            self.inputs.update({f"{name}.{number}": part for number, part in enumerate(parts)})

    def add_linear(
        self,
        prefix: str,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        state: ScalingState,
        accumulates: bool = False,
    ) -> None:
        if len(weights) == 1 and isinstance(weights[0], QuantizedTensor):
            self.inputs[prefix + "weight"], copies = _weights.stored_copies(weights[0])
            self._add_copies(prefix, copies)
        else:
            self.add_parts(prefix + "weight", weights)
            self._plain_weights[prefix] = weights
        self.add_parts(prefix + "bias", biases)
        self._states[prefix + "scaling"] = state
        if accumulates:
            self._accumulating[prefix] = weights[0]

    def _add_copies(self, prefix: str, copies: _weights.Copies) -> None:
        self.inputs.update({f"{prefix}weight.{name}": tensor for name, tensor in copies.inputs.items()})
        self.options += [f"{prefix}weight.{option}" for option in copies.options]

    def _reuse_weights(self, settings: _Settings, training: bool) -> None:
        """Quantizes each weight in the first microbatch only. A CUDA graph must not point at copies that go away."""
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        for prefix, weights in self._plain_weights.items():
            state, head = self._states[prefix + "scaling"], self.inputs.get(prefix + "scaling")
            cached = None if self.is_first_microbatch else state.cached_weight
            state.cached_weight = _weights.cached_copies(cached, weights, settings, prefix, head, training)
            self._add_copies(prefix, state.cached_weight.copies)

    def add_dropout(self, option: str, rate: float, tracker: RngTracker = None) -> None:
        if rate == 0:
            return
        self.options.append(f"{option}={float(rate)}")
        self._add_seed(tracker)

    def _add_seed(self, tracker: RngTracker = None) -> None:
        if "seed" not in self.inputs:
            with forked(tracker):
                self.inputs["seed"] = _native.draw_seed(self.device)

    def run(self, visits: Visits | None = None) -> Sequence[Tensor]:
        """The outputs. A module with linear layers passes its `visits`, and is quantized as `autocast` says."""
        if self.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(self.device.type):
            self.options.append(_DTYPE_OPTIONS[torch.get_autocast_dtype(self.device.type)])
        if _native.watch.exporter is not None:
            return _native.watch.exporter(self)
        if not torch.compiler.is_compiling():
            if visits is None or visits.inspector is None:
                return self._run_eagerly(visits)
            inspected: Sequence[Tensor] = visits.inspector(self, visits)
            return inspected
        scope = _autocast.local.scope
        needs_python = self._accumulating or self.backlog is not None or self.spread is not None
        if needs_python or (scope is not None and scope.needs_python):
            return _run_outside_graph(self, visits)
        settings = scope.settings if scope is not None and visits is not None else None
        settings = self._add_recipe(settings, torch.is_grad_enabled())
        return _compiled.run(self.op, self.options, self.inputs, settings, visits, self._states)

    def _add_recipe(self, settings: _Settings | None, training: bool) -> _Settings | None:
        """Gives the settings as they are for this call's layers."""
        if self.op == "attention":
            settings = _of_attention(settings)
        if settings is None:
            return None
        if settings.by_layer is not None:
            settings = settings.by_layer.settle(self.name, [name.removesuffix("scaling") for name in self._states])
        self.options.append(settings.options)
        if settings.stochastic and training:
            self._add_seed()
        elif settings.stochastic and "seed" not in self.inputs:  # only gradients use it, so leave the generator alone
            self.inputs["seed"] = torch.zeros(2, dtype=torch.int64, device=self.device)
        return settings

    def _run_eagerly(self, visits: Visits | None) -> Sequence[Tensor]:
        delayed = None if visits is None else self._quantize(visits)
        if self.spread is not None:
            self.spread.finish(self)
        inputs = {name: x.resolve_neg() if isinstance(x, Tensor) else x for name, x in self.inputs.items()}
        wanted = [getattr(x, "requires_grad", False) for x in inputs.values()] if torch.is_grad_enabled() else []
        accumulations = self._add_main_grads(inputs, wanted) if self._accumulating and wanted else []
        planner = _native.plan if self.backlog is None else self.backlog.plan
        plan = planner(self.op, " ".join(self.options), inputs, tuple(wanted))
        if True not in wanted:
            return plan.forward(list(inputs.values()))[0]
        outputs: Sequence[Tensor] = Function.apply(plan, delayed, accumulations, *inputs.values())
        return outputs

    def _add_main_grads(self, inputs: dict[str, Tensor], wanted: list[bool]) -> list[Accumulation]:
        """Asks for the gradient of each `main_grad` in place of its weight's."""
        accumulations = []
        for prefix, weight in self._accumulating.items():
            number = list(inputs).index(prefix + "weight")
            if not wanted[number]:
                continue
            main_grad = getattr(weight, "main_grad", None)
            if main_grad is None:
                raise ValueError(f"{self.op}: fuse_wgrad_accumulation needs a tensor in {prefix}weight.main_grad")
            accumulations.append(Accumulation(weight, number, len(inputs)))
            inputs[prefix + "main_grad"] = main_grad
            wanted[number] = False
            wanted.append(True)
            if self.is_first_microbatch or getattr(weight, "overwrite_main_grad", False):
                self.options.append(f"{prefix}overwrite_main_grad=1")
        return accumulations

    def _quantize(self, visits: Visits) -> Delayed | None:
        """Adds the recipe, which in a recomputation is that of the first pass, and its scales."""
        scope = _autocast.local.scope
        settings = scope.settings if scope else None
        task = torch._C._current_graph_task_id()
        visit = visits.recomputed() if task != -1 else None
        if visit and not (scope and scope.backward_task == task):
            settings = visit.settings
        reentrant = not torch.is_grad_enabled() and inside_function() and (scope is None or scope.grad_enabled)
        calibrating = bool(scope and scope.calibrating)
        training = (reentrant or calibrating or torch.is_grad_enabled()) and _native.watch.observer is None
        settings = self._add_recipe(settings, training)
        delayed = None
        if settings and settings.history:
            delayed = add_scaling(self.inputs, self._states, settings, self.device, training, visit)
            if not training:
                self.options.append("record_amax=0")
        if settings and self.is_first_microbatch is not None and not calibrating:
            self._reuse_weights(settings, training)
        if training and task == -1:
            visits.add(settings, [state.generation for state in self._states.values()] if delayed else [], reentrant)
        return delayed


_run_outside_graph: Callable[[Request, Visits | None], Sequence[Tensor]] = torch._compile._disable_dynamo(
    Request._run_eagerly
)
