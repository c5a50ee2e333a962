"""Runs a request: eagerly under autograd, in a traced graph, or through an exporter or an inspector."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from octavo._spec.ops import CallSpec, LinearOptions, OpSpec
from octavo._spec.text import option_text
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._bridge.ragged import RaggedPlan
from octavo.pytorch._call import compiled, flops, main_grad
from octavo.pytorch._call.function import Extras, Function
from octavo.pytorch._call.main_grad import Accumulation
from octavo.pytorch._call.recipe import apply_recipe, apply_settings
from octavo.pytorch._call.request import Request
from octavo.pytorch._quantization import autocast
from octavo.pytorch._quantization.delayed import Delayed
from octavo.pytorch._quantization.recompute import Caller

_DTYPE_NAMES = {dtype: native.dtype_name(dtype) for dtype in FLOATS}
apply_function = _torch.apply_outside_transforms(Function)


class Described(NamedTuple):
    """What a request has come to, just before it runs."""

    plan: native.Plan
    inputs: dict[str, Tensor]
    differentiable: bool
    caller: Caller | None  # if it is quantized as `autocast` says
    delayed: Delayed | None
    accumulations: list[Accumulation]


def run(request: Request, spec: OpSpec, caller: Caller | None = None) -> Sequence[Tensor]:
    """The outputs. A module that passes its `caller` is quantized as `autocast` says."""
    if native.watch.exporter is not None:
        return native.watch.exporter(request, spec)
    if torch.compiler.is_compiling():
        return _run_in_graph(request, spec, caller)
    if not _torch.is_intercepted():
        return _run_inspected(request, spec, caller)
    if _torch.is_building_graph():
        return _run_in_graph(request, spec, caller)
    native.require_untraced(request.label, list(request.inputs.values()))
    with _torch.outside_selective_checkpoint():
        if flops.is_counting():
            return flops.counted(request, spec, partial(_run_inspected, request, spec, caller))
        return _run_inspected(request, spec, caller)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What `torch.autocast` has a call compute in."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def run_eagerly(request: Request, spec: OpSpec, caller: Caller | None) -> Sequence[Tensor]:
    if request.without_gradient is not None and torch.is_grad_enabled():
        with torch.no_grad():
            results = run_eagerly(request, spec, caller)
        return request.without_gradient(results, *request.inputs.values())
    delayed = None if caller is None else apply_recipe(request, caller)
    accumulating = [linear for linear in request.linears if linear.accumulates and not linear.has_separate_experts]
    if accumulating and request.is_first_microbatch:
        request.check(main_grad.start_first_microbatch, tuple(linear.weights[0] for linear in accumulating), ())
    if request.parallelism is not None:
        request.parallelism.finish(request.inputs, spec)
    inputs = dict(request.inputs)
    if not native.are_ordinary(inputs.values()):
        inputs = {name: x.resolve_neg() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    wanted = [getattr(x, "requires_grad", False) for x in inputs.values()] if torch.is_grad_enabled() else []
    accumulations = main_grad.add_inputs(request, inputs, wanted) if accumulating and wanted else []
    call = _call_spec(request, spec, [each.linear for each in accumulations if each.overwrites])
    if request.delayed_wgrads is None:
        plan = native.plan(call.op, option_text(call), inputs, tuple(wanted))
    else:
        plan = request.delayed_wgrads.plan(call, inputs, tuple(wanted))
    if request.row_counts is not None:
        plan = RaggedPlan(plan, request.row_counts)
    if request.prepare is not None:
        request.prepare(request, Described(plan, inputs, True in wanted, caller, delayed, accumulations))
    if True not in wanted:
        results = plan.forward(list(inputs.values()))[0]
        if request.after_running is not None:
            request.after_running()
        return results
    extras = Extras(accumulations, [*request.before_backward]) if accumulations or request.before_backward else None
    outputs: Sequence[Tensor] = apply_function(plan, delayed, extras, *inputs.values())[:-1]
    return outputs


def _call_spec(request: Request, spec: OpSpec, overwriting: Collection[str] = ()) -> CallSpec:
    """`overwriting` names the linear layers whose gradient replaces what is in their `main_grad`."""
    dtype, stored = autocast_dtype(request.device), request.stored_weights
    linears: tuple[LinearOptions, ...] = ()
    if stored or overwriting:
        linears = tuple([LinearOptions(name, stored.get(name), name in overwriting) for name, *_ in request.linears])
    call = CallSpec(spec, "" if dtype is None else _DTYPE_NAMES[dtype], request.applied.spec, linears)
    return call if request.parallelism is None else request.parallelism.with_groups(call)


def _run_inspected(request: Request, spec: OpSpec, caller: Caller | None) -> Sequence[Tensor]:
    if caller is None or caller.inspector is None:
        return run_eagerly(request, spec, caller)
    inspected: Sequence[Tensor] = caller.inspector(request, spec, caller)
    return inspected


def _run_in_graph(request: Request, spec: OpSpec, caller: Caller | None) -> Sequence[Tensor]:
    scope = autocast.local.scope
    accumulates = True in [bool(linear.accumulates) and not linear.has_separate_experts for linear in request.linears]
    needs_python = accumulates or request.delayed_wgrads is not None or request.parallelism is not None
    if needs_python or (scope is not None and scope.needs_python) or _torch.is_differentiating_or_batching():
        return _run_outside_graph(request, spec, caller)
    settings = scope.settings if scope is not None and caller is not None else None
    # A graph without gradients may be a reentrant checkpoint's first pass, which must draw what its second does.
    settings = apply_settings(request, settings, training=True)
    return compiled.run(_call_spec(request, spec), request.inputs, settings, caller, request.scaling_states())


@_torch.disable_dynamo
def _run_outside_graph(request: Request, spec: OpSpec, caller: Caller | None) -> Sequence[Tensor]:
    native.require_untraced(request.label, list(request.inputs.values()))
    return run_eagerly(request, spec, caller)
