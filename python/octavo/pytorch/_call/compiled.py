"""A plan under `torch.compile`: one custom op for each pass, whatever the layer.

A plan is described by text and sizes, so that a cached graph is valid in another process. Without delayed scaling the
ops are pure. With it they reach the scaling states through handles and do what an eager call does, which a CUDA graph
could not replay; those variants are marked so.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from octavo.pytorch import _native
from octavo.pytorch._delayed import Delayed, add_scaling
from octavo.pytorch._handles import object_of
from octavo.pytorch._recompute import Visits
from octavo.pytorch._scaling import ScalingState
from octavo.recipe import _History, _Settings

_SEPARATOR = "|"


class _Call(NamedTuple):
    """Everything about a call that does not depend on sizes."""

    op: str
    options: str
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    ranks: tuple[int, ...]
    wanted: tuple[bool, ...]
    training: bool
    settings: _Settings | None  # only with delayed scaling
    states: tuple[str, ...]

    def layouts(self, sizes: Sequence[Any]) -> dict[str, _native.Layout]:
        layouts, rest = {}, tuple(sizes)
        for name, dtype, rank in zip(self.names, self.dtypes, self.ranks, strict=True):
            layouts[name], rest = (dtype, rest[:rank], rest[rank : 2 * rank]), rest[2 * rank :]
        return layouts

    def plan(
        self, sizes: Sequence[int], device: torch.device, states: Iterable[tuple[str, Tensor]] = ()
    ) -> _native.Plan:
        layouts = self.layouts(sizes) | {name: (head.dtype, tuple(head.shape), head.stride()) for name, head in states}
        wanted = self.wanted + (False,) * (len(layouts) - len(self.names))
        return _native.plan_for_layouts(self.op, self.options, tuple(layouts.items()), wanted, device)


@lru_cache(maxsize=1024)
def _parse(description: str) -> _Call:
    op, options, inputs, training, recipe, history, states = description.split(_SEPARATOR)
    names, dtypes, ranks, wanted = zip(*[item.split(":") for item in inputs.split()], strict=True)
    settings = None
    if history:
        length, most_recent, forward, backward = map(float, history.split())
        settings = _Settings(recipe, _History(int(length), bool(most_recent), (forward, backward)))
    return _Call(
        op,
        options,
        names,
        tuple(getattr(torch, dtype.removeprefix("torch.")) for dtype in dtypes),
        tuple(map(int, ranks)),
        tuple(flag == "True" for flag in wanted),
        training == "True",
        settings,
        tuple(states.split()),
    )


def _forward(description: str, sizes: Sequence[int], inputs: list[Tensor], handles: list[Tensor]) -> list[Tensor]:
    call, device = _parse(description), inputs[0].device
    heads: dict[str, Tensor] = {}
    if call.settings:
        visits: Visits = object_of(handles[0])
        states = dict(zip(call.states, map(object_of, handles[1:]), strict=True))
        in_backward = torch._C._current_graph_task_id() != -1
        add_scaling(heads, states, call.settings, device, call.training, visits.recomputed() if in_backward else None)
        if call.training and not in_backward:
            visits.add(call.settings, [state.generation for state in states.values()], reentrant=True)
    outputs, saved = call.plan(sizes, device, heads.items()).forward([*inputs, *heads.values()])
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
    plan, inputs = call.plan(sizes, saved.device, zip(call.states, heads, strict=True)), [*inputs, *heads]
    kept = [inputs[number] for number in plan.kept_inputs] + [outputs[number] for number in plan.kept_outputs]
    present = [tensor for tensor in kept if tensor is not None]
    if len(present) != len(kept):
        raise RuntimeError(f"{call.op}: these sizes need a tensor that was not kept; compile with dynamic=False")
    return plan.backward(present, gradients, saved)


def _traced_plan(call: _Call, sizes: Sequence[Any], device: torch.device) -> tuple[_native.Plan, bool]:
    """The plan and True; or, if sizes are symbolic, False and a plan for the sizes that were seen first."""
    if all(isinstance(size, int) for size in sizes):
        return call.plan(sizes, device), True
    seen = [size if isinstance(size, int) else size.node.hint for size in sizes]
    if None in seen:
        raise NotImplementedError(f"{call.op}: Octavo cannot compile sizes that depend on a tensor's values")
    return call.plan([int(size) for size in seen], torch.device("cpu")), False


def _fake_forward(description: str, sizes: Sequence[Any], inputs: list[Tensor], handles: list[Tensor]) -> list[Tensor]:
    call, first = _parse(description), inputs[0]
    plan, exact = _traced_plan(call, sizes, first.device)
    *ports, saved, _ = [port for port in plan.ports[_native.FORWARD] if port.role != _native.INPUT]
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
    ctx.plan, _ = _traced_plan(_parse(ctx.description), ctx.sizes, tensors[0].device)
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
        count = len(call.names)
        last = count + len(output_gradients) - 1
        given = [output_gradients[number] for number in ctx.plan.output_gradients]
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
    op: str,
    options: list[str],
    inputs: dict[str, Tensor],
    settings: _Settings | None,
    visits: Visits | None,
    states: dict[str, ScalingState],
) -> list[Tensor]:
    """What `torch.compile` traces in place of an eager call."""
    training = torch.is_grad_enabled()
    described = [f"{name}:{x.dtype}:{x.dim()}:{training and x.requires_grad}" for name, x in inputs.items()]
    sizes = [size for x in inputs.values() for size in (*x.shape, *x.stride())]
    delayed, handles = ["", "", ""], []
    if settings and settings.history and visits:
        history = settings.history
        # With dynamic shapes even these numbers are symbolic.
        numbers = [f"{guard_scalar(each)}" for each in (history.length, int(history.most_recent), *history.targets)]
        delayed = [settings.options, " ".join(numbers), " ".join(list(states))]
        handles = [visits.handle, *[state.handle for state in states.values()]]
        if not training:
            options = [*options, "record_amax=0"]
    description = _SEPARATOR.join([op, " ".join(options), " ".join(described), f"{training}", *delayed])
    results: list[Tensor] = (_STATEFUL if handles else _PURE)(description, sizes, list(inputs.values()), handles)
    return results[:-1]
