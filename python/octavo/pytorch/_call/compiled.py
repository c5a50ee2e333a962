"""A plan under `torch.compile`: one custom op for each pass, whatever the layer.

A plan is described by text and sizes, so that a cached graph is valid in another process. Without delayed scaling the
ops are pure. With it they reach the scaling states through handles and do what an eager call does, which a CUDA graph
could not replay; those variants are marked so.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from octavo._spec.ops import CallSpec, op_of
from octavo._spec.settings import RecipeSpec, Settings, delayed_settings
from octavo._spec.text import write_options
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.handles import object_of
from octavo.pytorch._quantization import recompute
from octavo.pytorch._quantization.delayed import Delayed, add_scaling
from octavo.pytorch._quantization.recompute import Caller
from octavo.pytorch._quantization.scaling import SLOTS, ScalingState

_SEPARATOR = ";"
_VALIDATION = write_options(RecipeSpec(record_amax=False))
_ANY_MODULE = Caller()  # a pure op has no handle of its own module


class _Call(NamedTuple):
    """Everything about a call that does not depend on sizes."""

    op: str
    options: str
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    ranks: tuple[int, ...]
    wanted: tuple[bool, ...]
    training: bool
    quantizes: bool | None  # None without linear layers
    settings: Settings | None  # only with delayed scaling
    states: dict[str, int]  # the columns of each

    def layouts(self, sizes: Sequence[Any]) -> dict[str, native.Layout]:
        layouts, rest = {}, tuple(sizes)
        for name, dtype, rank in zip(self.names, self.dtypes, self.ranks, strict=True):
            layouts[name], rest = (dtype, rest[:rank], rest[rank : 2 * rank]), rest[2 * rank :]
        return layouts

    def plan(self, sizes: Sequence[int], device: torch.device, states: Iterable[str]) -> native.Plan:
        layouts = self.layouts(sizes)
        layouts |= {name: (torch.float32, (2, self.states[name]), (self.states[name], 1)) for name in states}
        wanted = self.wanted + (False,) * (len(layouts) - len(self.names))
        return native.plan_for_layouts(self.op, self.options, tuple(layouts.items()), wanted, device)


@lru_cache(maxsize=1024)
def _parse(description: str) -> _Call:
    op, options, inputs, training, quantizes, delayed, states = description.split(_SEPARATOR)
    names, dtypes, ranks, wanted = zip(*[item.split(":") for item in inputs.split()], strict=True)
    settings = None
    if delayed:
        gradient_format, *numbers = delayed.split()
        margin, fp8_dpa, length, most_recent = map(float, numbers)
        settings = delayed_settings(gradient_format, margin, bool(fp8_dpa), int(length), bool(most_recent))
    return _Call(
        op,
        options,
        names,
        tuple(getattr(torch, dtype.removeprefix("torch.")) for dtype in dtypes),
        tuple(map(int, ranks)),
        tuple(flag == "True" for flag in wanted),
        training == "True",
        quantizes == "True" if quantizes else None,
        settings,
        {name: int(columns) for name, columns in (item.split(":") for item in states.split())},
    )


def _forward(description: str, sizes: Sequence[int], inputs: list[Tensor], handles: list[Tensor]) -> list[Tensor]:
    call, device = _parse(description), inputs[0].device
    heads: dict[str, Tensor] = {}
    checkpoints = recompute.enclosing_checkpoints()  # they restore the scope, and so choose this graph again
    if native.is_capturing(device):
        recompute.look_for_checkpoints_on_replay()
    if call.quantizes:
        _ANY_MODULE.has_quantized = True
    elif call.quantizes is not None and _torch.inside_function():
        _ANY_MODULE.repeat(None, call.training)  # refuses a recomputation that may have lost its recipe
    if call.settings:
        caller: Caller = object_of(handles[0])
        states = dict(zip(call.states, map(object_of, handles[1:]), strict=True))
        first = caller.repeat(call.settings, call.training)
        training = first.training if first else call.training or any(each.hides_grad_mode for each in checkpoints)
        delayed = add_scaling(heads, states, call.settings, device, training, first)
        caller.record(checkpoints, call.settings, training, delayed.generations)
        if not training:
            call = call._replace(options=f"{call.options} {_VALIDATION}")
    outputs, saved = call.plan(sizes, device, heads).forward([*inputs, *heads.values()])
    return [*outputs, saved]


def _backward(
    description: str,
    sizes: Sequence[int],
    inputs: list[Tensor | None],
    outputs: list[Tensor | None],
    gradients: list[Tensor],
    saved: Tensor,
    handles: list[Tensor],
) -> list[Tensor]:
    call = _parse(description)
    heads: list[Tensor] = []
    if call.settings:
        delayed = Delayed(call.settings, dict(enumerate(map(object_of, handles[1:]))))
        heads = list(delayed.backward(saved.device).values())
    plan, inputs = call.plan(sizes, saved.device, call.states), [*inputs, *heads]
    kept = [inputs[number] for number in plan.kept_inputs] + [outputs[number] for number in plan.kept_outputs]
    present = [tensor for tensor in kept if tensor is not None]
    if len(present) != len(kept):
        raise RuntimeError(f"{call.op}: these sizes need a tensor that was not kept; compile with dynamic=False")
    return plan.backward(present, gradients, saved)


def _traced_plan(call: _Call, sizes: Sequence[Any], device: torch.device) -> tuple[native.Plan, bool]:
    """The plan and True; or, if sizes are symbolic, False and a plan for the sizes that were seen first."""
    if all(isinstance(size, int) for size in sizes):
        return call.plan(sizes, device, call.states), True
    seen = [_torch.size_hint(size) for size in sizes]
    if None in seen:
        raise NotImplementedError(f"{call.op}: Octavo cannot compile sizes that depend on a tensor's values")
    return call.plan([int(size or 0) for size in seen], torch.device("cpu"), call.states), False


def _fake_forward(description: str, sizes: Sequence[Any], inputs: list[Tensor], handles: list[Tensor]) -> list[Tensor]:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise RuntimeError("export Octavo's layers to ONNX inside octavo.pytorch.onnx_export(True)")
    call, first = _parse(description), inputs[0]
    plan, exact = _traced_plan(call, sizes, first.device)
    *ports, saved, _ = [port for port in plan.ports[native.FORWARD] if port.role != native.INPUT]
    if exact:
        return [first.new_empty(port.shape, dtype=port.dtype) for port in (*ports, saved)]
    # A differentiable output has the first input's token axes, and then sizes that the other axes fix.
    tokens = first.dim() - (2 if call.op in ("attention", "rope") else 1)
    for name, tensor in zip(call.names, inputs, strict=True):
        if name in (call.names[0], "v"):
            for size in tensor.shape[tokens:]:
                int(size)  # makes the graph hold for this value only
    differentiable = _traced_plan(call._replace(wanted=(True, *call.wanted[1:])), sizes, first.device)[
        0
    ].output_gradients
    outputs = []
    for port in ports:
        leading = tokens if port.number in differentiable and len(port.shape) >= tokens else 0
        outputs.append(first.new_empty([*first.shape[:leading], *port.shape[leading:]], dtype=port.dtype))
    saved_bytes = torch.library.get_ctx().new_dynamic_size() if True in call.wanted else 0
    return [*outputs, first.new_empty([saved_bytes], dtype=torch.uint8)]


def _fake_backward(description: str, sizes: Sequence[Any], *rest: Any) -> list[Tensor]:
    call, saved = _parse(description), rest[3]
    layouts = zip(call.layouts(sizes).values(), call.wanted, strict=True)
    return [saved.new_empty(shape, dtype=dtype) for (dtype, shape, _), wanted in layouts if wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.description, ctx.sizes, tensors, handles = inputs
    call = _parse(ctx.description)
    ctx.plan, _ = _traced_plan(call, ctx.sizes, tensors[0].device)
    # Unlike torch.compile, make_fx and torch.export do not trace again when an input comes to require a gradient.
    ctx.unplanned = [
        name for name, x, wanted in zip(call.names, tensors, call.wanted, strict=True) if x.requires_grad and not wanted
    ]
    if ctx.unplanned:
        return
    ctx.mark_non_differentiable(*[out for number, out in enumerate(output) if number not in ctx.plan.output_gradients])
    ctx.save_for_backward(
        *[tensor if number in ctx.plan.kept_inputs else None for number, tensor in enumerate(tensors)],
        *[tensor if number in ctx.plan.kept_outputs else None for number, tensor in enumerate(output[:-1])],
        output[-1],
        *handles,
    )


def _define(name: str, tags: tuple[torch.Tag, ...]) -> Any:
    forward = torch.library.custom_op(f"octavo::{name}", _forward, mutates_args=(), tags=tags)
    backward = torch.library.custom_op(f"octavo::{name}_backward", _backward, mutates_args=(), tags=tags)
    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)

    def differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
        call, tensors = _parse(ctx.description), list(ctx.saved_tensors)
        if ctx.unplanned:
            raise RuntimeError(
                f"{call.op}: this graph was traced without gradients for {ctx.unplanned}; "
                "trace it with inputs that require them"
            )
        count = len(call.names)
        last = count + len(output_gradients) - 1
        given = [output_gradients[number] for number in ctx.plan.output_gradients]
        native.require_unbatched(call.op, given)
        handles = tensors[last + 1 :]
        found = iter(
            backward(ctx.description, ctx.sizes, tensors[:count], tensors[count:last], given, tensors[last], handles)
        )
        return None, None, [next(found) if wanted else None for wanted in call.wanted], [None] * len(handles)

    forward.register_autograd(differentiate, setup_context=_save)
    return forward


_PURE = _define("layer", ())
_STATEFUL = _define("delayed_layer", (torch.Tag.cudagraph_unsafe,))


def run(
    call: CallSpec,
    inputs: dict[str, Tensor],
    settings: Settings | None,
    caller: Caller | None,
    states: dict[str, ScalingState],
) -> list[Tensor]:
    """What `torch.compile` traces in place of an eager call."""
    training = torch.is_grad_enabled()
    described = [f"{name}:{x.dtype}:{x.dim()}:{training and x.requires_grad}" for name, x in inputs.items()]
    sizes = [size for x in inputs.values() for size in (*x.shape, *x.stride())]
    delayed, handles = ["", ""], []
    if settings and settings.history and caller:
        history, gradient = settings.history, settings.recipe.operands[0].gradient
        numbers = (gradient.margin, int(settings.recipe.fp8_dpa), history.length, int(history.most_recent))
        # With dynamic shapes even these numbers are symbolic.
        columns = [f"{name}:{guard_scalar(SLOTS * state.groups)}" for name, state in states.items()]
        delayed = [" ".join([gradient.format, *[f"{guard_scalar(each)}" for each in numbers]]), " ".join(columns)]
        handles = [caller.handle, *[state.handle for state in states.values()]]
    flags = [f"{training}", f"{settings is not None}" if states else ""]
    description = _SEPARATOR.join([op_of(call.spec), write_options(call), " ".join(described), *flags, *delayed])
    results: list[Tensor] = (_STATEFUL if handles else _PURE)(description, sizes, list(inputs.values()), handles)
    return results[:-1]
