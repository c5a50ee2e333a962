"""Decides which of a weight's gradients replaces what is in its `main_grad`. All others are added.

A weight may be used several times, and its gradients come in any order. So no call owns the overwrite: it falls to the
first gradient after a forward pass with `is_first_microbatch`, or with `overwrite_main_grad` of each backward pass.
"""

import functools
import os
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.blocks import within
from octavo.pytorch import _torch
from octavo.pytorch._call.request import Request
from octavo.pytorch._quantization import recompute
from octavo.pytorch._quantization.scaling import outermost_backward_task

# A weight's attribute for the backward pass that last wrote its main_grad. A plain number can be saved with the weight,
# and unlike a weak reference it does not stop `Module.to` from swapping it.
_WRITER = "_octavo_main_grad_writer"
_STALE = -1


class Accumulation(NamedTuple):
    """A weight whose gradient goes into its `main_grad`. The numbers are those of the two inputs."""

    weight: Any
    weight_number: int
    main_grad_number: int
    overwrites: bool  # as it was planned
    linear: str


def add_inputs(request: Request, inputs: dict[str, Tensor], wanted: list[bool]) -> list[Accumulation]:
    """Asks for the gradient of each `main_grad` in place of its weight's."""
    accumulations = []
    for linear in request.linears:
        if not linear.accumulates or linear.has_separate_experts:
            continue
        weight, name = linear.weights[0], within(linear.name, "weight")
        number = list(inputs).index(name)
        if not wanted[number]:
            continue
        destination = getattr(weight, "main_grad", None)
        if destination is None:
            raise ValueError(f"{request.label}: fuse_wgrad_accumulation needs a tensor in {name}.main_grad")
        asked = request.is_first_microbatch or getattr(weight, "overwrite_main_grad", False)
        overwrites = bool(asked) and request.delayed_wgrads is None
        accumulations.append(Accumulation(weight, number, len(inputs), overwrites, linear.name))
        inputs[within(linear.name, "main_grad")] = destination
        wanted[number] = False
        wanted.append(True)
    return accumulations


def start_first_microbatch(*weights: Tensor) -> None:
    """In a forward pass with `is_first_microbatch=True`."""
    if not recompute.is_recomputing() and recompute.expects_backward(recompute.enclosing_checkpoints()):
        for weight in weights:
            vars(weight)[_WRITER] = _STALE


@functools.cache
def _first_pass_number() -> int:
    """A weight may have been saved by another process, whose backward passes must not be taken for these."""
    return 1 + secrets.randbits(62)


os.register_at_fork(after_in_child=_first_pass_number.cache_clear)


def backward_pass() -> int:
    """Stands for the running backward pass, with those that its reentrant checkpoints start."""
    return _first_pass_number() + outermost_backward_task()


def claim_overwrite(weight: Tensor, running: int) -> bool:
    """Whether the gradient that is about to be written, from that `backward_pass()`, must replace the contents."""
    writer, vars(weight)[_WRITER] = vars(weight).get(_WRITER), running
    return writer == _STALE or (writer != running and bool(getattr(weight, "overwrite_main_grad", False)))


def clear_if_stale(weight: Tensor, main_grad: Tensor, running: int) -> None:
    """Before a kernel that can only add."""
    if claim_overwrite(weight, running):
        main_grad.zero_()


def report_added(weight: Any) -> Tensor | None:
    """What autograd gets in place of a gradient that went into `main_grad`. Megatron's hooks run only for a tensor."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)


def spread(stack: Tensor, weights: Sequence[Any], wanted: Sequence[bool], accumulates: bool) -> Sequence[Tensor | None]:
    """The gradients of separate experts, from their stack."""
    if not accumulates:
        return stack.unbind()
    batches: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
    running = backward_pass()
    for weight, gradient, is_wanted in zip(weights, stack.unbind(), wanted, strict=True):
        if is_wanted:
            batch = batches.setdefault(claim_overwrite(weight, running), ([], []))
            batch[0].append(weight.main_grad)
            batch[1].append(gradient)
    for overwrites in sorted(batches, reverse=True):  # the copies first, since two experts may be tied
        (_torch.foreach_copy_ if overwrites else _torch.foreach_add_)(*batches[overwrites])
    return [report_added(weight) if is_wanted else None for weight, is_wanted in zip(weights, wanted, strict=True)]
