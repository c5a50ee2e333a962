"""A plan under eager autograd."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.delayed_wgrad import FirstHalf
from octavo.pytorch._call import main_grad
from octavo.pytorch._call.main_grad import Accumulation
from octavo.pytorch._quantization.delayed import Delayed


class Stack(NamedTuple):
    """Separate experts' weights. They follow the input of this number, whose gradient is the stack of theirs."""

    number: int
    weights: Sequence[Tensor]
    accumulates: bool


class Extras(NamedTuple):
    """What some calls do beside their plan.

    A described call has a node of the graph for each stand-in, which a tracer can follow. A prepared one saves those.
    """

    accumulations: Sequence[Accumulation]
    before_backward: list[Callable[[], None]]
    stand_ins: Mapping[int, Tensor] = MappingProxyType({})  # what the core gets for the inputs of these numbers
    stacks: Sequence[Stack] = ()


_NO_EXTRAS = Extras((), [])
_ANCHOR = [native.room_for([0], torch.float32)]


def _accumulate(
    plan: native.Plan | FirstHalf,
    accumulations: Sequence[Accumulation],
    main_grads: dict[int, Tensor],
    kept: list[Tensor],
    gradients: list[Tensor],
    saved: Tensor,
) -> Sequence[Tensor | None]:
    """The backward pass, with each `main_grad` replaced or added to as is due now, whichever was planned."""
    running, destinations, clearings = main_grad.backward_pass(), dict(main_grads), {}
    for weight, _, number, overwrites, _ in accumulations:
        if overwrites:
            if not main_grad.claim_overwrite(weight, running):
                destinations[number] = torch.empty_like(main_grads[number])
        elif isinstance(plan, FirstHalf):
            clearings[number] = partial(main_grad.clear_if_stale, weight, main_grads[number], running)
        else:
            main_grad.clear_if_stale(weight, main_grads[number], running)
    if isinstance(plan, FirstHalf):
        return plan.backward(kept, gradients, saved, destinations, clearings)
    found = plan.backward(kept, gradients, saved, destinations)
    for number, destination in destinations.items():
        if destination is not main_grads[number]:
            main_grads[number].add_(destination)
    return found


class Function(torch.autograd.Function):
    """Its last output is None, or an empty anchor that stands in a gradient's history for inputs that are not kept."""

    @staticmethod
    def forward(
        ctx: Any, plan: native.Plan, delayed: Delayed | None, extras: Extras | None, *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        accumulations, _, stand_ins, stacks = extras = extras or _NO_EXTRAS
        if stand_ins:
            inputs = tuple(map(stand_ins.get, range(len(inputs)), inputs))
        for number, weights, _ in stacks:  # as a described call saves them, beyond the reach of `.data =`
            inputs = *inputs[: number + 1], *map(Tensor.detach, weights), *inputs[number + 1 + len(weights) :]
        outputs, saved = plan.forward(inputs)
        kept: list[Tensor | None] = [*map(inputs.__getitem__, plan.kept_inputs)]
        if delayed or accumulations:  # these change between the passes, so the backward pass looks them up again
            late = [*(delayed.states if delayed else ()), *[each.main_grad_number for each in accumulations]]
            kept = [None if number in late else inputs[number] for number in plan.kept_inputs]
        anchor = None
        for number in plan.unkept_inputs:
            # An anchor costs host time, and a leaf needs none: the graph holds it. A stand-in is no leaf in a described
            # call, and a checkpoint's two passes must save the same.
            if not inputs[number].is_leaf or number in stand_ins:
                (anchor,) = native.allocate(_ANCHOR, plan.device)
                break
        ctx.save_for_backward(*kept, *map(outputs.__getitem__, plan.kept_outputs), anchor, saved)
        if len(outputs) > 1:
            ctx.mark_non_differentiable(
                *[out for number, out in enumerate(outputs) if number not in plan.output_gradients]
            )
        ctx.call = plan, delayed, extras
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        plan, delayed, (accumulations, before_backward, _, stacks) = ctx.call
        while before_backward:  # a node lasts as long as the loss does, and must not keep what they hold
            before_backward.pop()()
        *kept, _, saved = tensors = ctx.saved_tensors
        main_grads = {each.main_grad_number: each.weight.main_grad for each in accumulations} if accumulations else {}
        late = {**delayed.backward(plan.device), **main_grads} if delayed else main_grads
        if late:
            kept[: len(plan.kept_inputs)] = map(late.get, plan.kept_inputs, kept)
        given = [*map(output_gradients.__getitem__, plan.output_gradients)]
        found = (
            _accumulate(plan, accumulations, main_grads, kept, given, saved)
            if main_grads
            else plan.backward(kept, given, saved)
        )
        gradients: list[Tensor | None] = [None] * (3 + plan.input_count)
        for place, number in enumerate(plan.input_gradients):
            if number not in main_grads:
                gradients[3 + number] = found[place]
        for weight, number, *_ in accumulations:
            gradients[3 + number] = main_grad.report_added(weight)
        for number, weights, accumulates in stacks:
            if (stack := gradients[3 + number]) is not None:
                own = slice(4 + number, 4 + number + len(weights))
                edges = ctx.next_functions[1 + number : 1 + number + len(weights)] if accumulates else ()
                if not accumulates or any(_torch.awaits_gradient(node) for node, _ in edges):
                    gradients[own] = main_grad.spread(stack, weights, ctx.needs_input_grad[own], accumulates)
                gradients[3 + number] = None
        if torch.is_grad_enabled():
            leaves = [getattr(node, "variable", None) for node, _ in ctx.next_functions]
            return without_derivative(gradients, *tensors, *leaves, *output_gradients)
        return tuple(gradients)


def without_derivative(gradients: Sequence[Tensor | None], *sources: Tensor | None) -> tuple[Tensor | None, ...]:
    """Under `create_graph`, ties gradients to `sources`. `once_differentiable` acts only if one came with a history."""
    if not torch.is_grad_enabled():
        return tuple(gradients)
    return tuple(
        None if each is None else _NoDerivative.apply(each.detach().requires_grad_(), *sources) for each in gradients
    )


class _NoDerivative(torch.autograd.Function):
    """Ties a gradient to what it was computed from, so that a second derivative fails instead of coming out zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("Octavo's layers have no second derivative")


class _NoGradient(torch.autograd.Function):
    """Ties the results of a call with a KV cache to its inputs, so that a backward pass fails and skips nothing."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("attention over a KV cache has no gradient; to train, call it without inference_params")


def without_gradient(results: Sequence[Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    tied: Sequence[Tensor] = _NoGradient.apply(list(results), *inputs)
    return tied
