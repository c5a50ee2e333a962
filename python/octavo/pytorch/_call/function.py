"""A plan under eager autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.delayed_wgrad import FirstHalf
from octavo.pytorch._call import main_grad
from octavo.pytorch._call.main_grad import Accumulation
from octavo.pytorch._quantization.delayed import Delayed


def _accumulate(
    plan: native.Plan | FirstHalf,
    accumulations: list[Accumulation],
    main_grads: dict[int, Tensor],
    kept: list[Tensor],
    gradients: list[Tensor],
    saved: Tensor,
) -> Sequence[Tensor | None]:
    """The backward pass, with each `main_grad` replaced or added to as is due now, whichever was planned."""
    running, destinations, clearings = main_grad.backward_pass(), dict(main_grads), {}
    for weight, _, number, overwrites, _ in accumulations:
        if not overwrites:
            clearings[number] = partial(main_grad.clear_if_stale, weight, main_grads[number], running)
        elif not main_grad.claim_overwrite(weight, running):
            destinations[number] = torch.empty_like(main_grads[number])
    if isinstance(plan, FirstHalf):
        return plan.backward(kept, gradients, saved, destinations, clearings)
    for clear in clearings.values():
        clear()
    found = plan.backward(kept, gradients, saved, destinations)
    for number, destination in destinations.items():
        if destination is not main_grads[number]:
            main_grads[number].add_(destination)
    return found


class Function(torch.autograd.Function):
    """Its last output is None, or an empty anchor that stands in a gradient's history for inputs that are not kept."""

    @staticmethod
    def forward(
        ctx: Any, plan: native.Plan, delayed: Delayed | None, accumulations: Sequence[Accumulation], *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        outputs, saved = plan.forward(inputs)
        kept: list[Tensor | None] = [*map(inputs.__getitem__, plan.kept_inputs)]
        if delayed or accumulations:  # these change between the passes, so the backward pass looks them up again
            late = [*(delayed.states if delayed else ()), *[each.main_grad_number for each in accumulations]]
            kept = [None if number in late else inputs[number] for number in plan.kept_inputs]
        anchor = None
        for number in plan.unkept_inputs:
            if not inputs[number].is_leaf:  # an anchor costs host time, and a leaf needs none: the graph holds it
                anchor = saved.new_empty(0, dtype=torch.float32)
                break
        ctx.save_for_backward(*kept, *map(outputs.__getitem__, plan.kept_outputs), anchor, saved)
        if len(outputs) > 1:
            ctx.mark_non_differentiable(
                *[out for number, out in enumerate(outputs) if number not in plan.output_gradients]
            )
        ctx.call = plan, delayed, accumulations
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        plan, delayed, accumulations = ctx.call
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
            if hasattr(weight, "grad_added_to_main_grad"):  # Megatron's hooks run only if autograd gets a tensor
                weight.grad_added_to_main_grad = True
                gradients[3 + number] = weight.new_zeros(()).expand_as(weight)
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
