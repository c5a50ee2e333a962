"""What a prepared call keeps, and how it runs.

It collects its tensors in a *pool*, from which it takes the plan's inputs by their places. The pool has, in this order:
the plain leaves that are inputs, the parts of stored weights and each `main_grad`, which all decide the plan; then the
stored weights, the stand-ins, the seed, the delayed scales or the weights' last ones, and the kept copies of weights.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.ops import Quantize
from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call import kept_weights, last_scales
from octavo.pytorch._call.function import Extras, Stack
from octavo.pytorch._call.main_grad import Accumulation
from octavo.pytorch._call.parallel import needs_sum
from octavo.pytorch._call.recipe import may_keep_weights, trains
from octavo.pytorch._call.request import Check
from octavo.pytorch._call.run import apply_function, autocast_dtype
from octavo.pytorch._quantization import autocast, recompute
from octavo.pytorch._quantization.delayed import Delayed, read_scales
from octavo.pytorch._quantization.recompute import Caller, Checkpoint, FirstPass
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.scope import Scope
from octavo.pytorch._quantization.updated_weights import claims
from octavo.pytorch._quantization.weights import Kept

_requires_grad = operator.attrgetter("requires_grad")


class Modes(NamedTuple):
    """What a call takes from its surroundings, or in a recomputation from its first pass."""

    scope: Scope | None = None
    checkpoints: Sequence[Checkpoint] = ()
    settings: Settings | None = None
    training: bool = False  # whether delayed scales learn
    first: FirstPass | None = None


UNQUANTIZED = Modes()


def present_modes(first: FirstPass | None) -> Modes:
    scope, checkpoints = autocast.local.scope, recompute.enclosing_checkpoints()
    if first is not None:
        return Modes(scope, checkpoints, first.settings, first.training, first)
    return Modes(scope, checkpoints, scope.settings if scope else None, trains(scope, checkpoints), None)


class Sources(NamedTuple):
    """Where the calls of one structure find what they need. The numbers are places among the leaves."""

    inputs: list[int]
    stored: list[int]  # quantized weights
    accumulating: list[int]  # weights whose `main_grad` is an input
    states: list[int]
    undescribed: list[int]
    splits: list[int]  # of tensor parallelism
    caller: int | None  # if the call is quantized as `autocast` says
    is_first_microbatch: bool | None

    def collect(self, leaves: list[Any], modes: Modes) -> tuple[list[Any], tuple[object, ...] | None]:
        """The start of the pool, and all that a plan depends on beside the structure.

        That is None for a custom recipe, which is asked on every call, and for tensors that the core cannot read as
        they are.
        """
        pool, (scope, _, settings, training, first) = [*map(leaves.__getitem__, self.inputs)], modes
        differentiates = torch.is_grad_enabled()
        facts: list[object] = []
        for place in self.stored:
            weight = leaves[place]
            parts = weight._parts()
            pool += parts.values()
            facts += weight.shape, weight.dtype, weight.requires_grad, weight.quantizer._spec(), tuple(parts)
        for place in self.accumulating if differentiates else ():
            if (weight := leaves[place]).requires_grad:
                pool.append(getattr(weight, "main_grad", None))
                facts.append(bool(getattr(weight, "overwrite_main_grad", False)))
        if self.splits:
            facts += [(leaves[place].group, leaves[place].sequence_parallel) for place in self.splits]
            facts += [x is not None and needs_sum(x) for x in (*pool, *map(leaves.__getitem__, self.undescribed))]
        if not pool or (settings and settings.factory) or not native.are_ordinary(pool):
            return pool, None
        try:
            layouts = native.signature(pool)
        except (BufferError, RuntimeError, TypeError, ValueError):  # the described call says what is wrong
            return pool, None
        if self.is_first_microbatch is not None:
            facts += may_keep_weights(scope, pool[0].device), first is None
        elif claims if first is None else first.copies:
            keeping = map(claims.get, map(id, pool)) if first is None else first.copies
            facts += may_keep_weights(scope, pool[0].device), first is None, tuple(keeping)
        return pool, (
            layouts,
            differentiates and tuple(map(_requires_grad, pool)),
            settings,
            training,
            _torch.is_any_autocast_enabled() and autocast_dtype(pool[0].device),
            torch.are_deterministic_algorithms_enabled(),
            *facts,
        )


class Keeping(NamedTuple):
    """A linear layer that keeps copies of its weight."""

    name: str
    spec: Quantize
    state: int  # its place among the leaves, as for the weights
    weights: list[int]
    inputs: dict[str, int]  # of the op that makes the copies, in the pool


class Planned(NamedTuple):
    """Where its parts would hold a leaf, they have that leaf's place."""

    plan: native.Plan
    order: list[int]  # the place of each input in the pool
    differentiable: bool
    settings: Settings | None  # as they are for its layers
    draws_seed: bool
    scaled: list[int]  # the numbers of the inputs that are delayed scales
    with_last_scales: list[int]  # the states of the layers whose weights come with their last scales
    checks: list[Check]
    stand_ins: dict[int, Tensor]
    keepings: list[Keeping]
    accumulations: list[Accumulation]
    stacks: list[tuple[int, list[int], bool]]


def lacks_scales(states: list[ScalingState], modes: Modes) -> bool:
    """Then the call's plan has no input for them."""
    if modes.first is not None:
        return None in modes.first.generations
    return not modes.training and any(state.tensor is None for state in states)


def run_planned(
    planned: Planned, sources: Sources, leaf: Callable[[int], Any], pool: list[Any], modes: Modes
) -> tuple[Tensor, ...]:
    """Does what the described call does, while it fills the rest of the pool."""
    plan, order, differentiable, settings, draws_seed, scaled, with_last_scales = planned[:7]
    checks, stand_ins, keepings, accumulations, stacks = planned[7:]
    _, checkpoints, _, training, first = modes
    caller: Caller | None = None if sources.caller is None else leaf(sources.caller)
    for function, places, values in checks:
        function(*map(leaf, places), *values)
    if caller and (first or (modes.settings and modes.settings.history)):
        caller.repeat(modes.settings, torch.is_grad_enabled())
    if stand_ins:
        pool += *map(leaf, sources.stored), *stand_ins.values()
    if draws_seed:
        pool.append(native.draw_seed(plan.device))
    delayed = None
    if settings and scaled:
        states = [*map(leaf, sources.states)]
        heads, generations = read_scales(states, settings, plan.device, training, first)
        delayed = Delayed(settings, dict(zip(scaled, states, strict=True)), generations)
        pool += heads
    for state in with_last_scales:
        pool.append(last_scales.scale_of(leaf(state), plan.device))
    reused: dict[str, Kept | None] = {}
    before_backward: list[Callable[[], None]] = []
    for name, spec, state, weight_places, input_places in keepings:
        weights, own = [*map(leaf, weight_places)], {key: pool[place] for key, place in input_places.items()}
        if first is None:
            anew = kept_weights.makes_anew(sources.is_first_microbatch, delayed is not None)
            kept = kept_weights.take(leaf(state), weights, spec, own, anew)
        else:
            kept = kept_weights.take_again(leaf(state), weights, spec, own, first, name)
        reused[name] = kept if delayed and kept.uses else None
        before_backward += kept_weights.use(kept, weights, own, checkpoints)
        pool += kept.checked.inputs.values()
    if caller:
        caller.record(checkpoints, settings, training, delayed.generations if delayed else (), reused)
    if not differentiable:
        return tuple(plan.forward([*map(pool.__getitem__, order)])[0])
    extras = None
    if accumulations or before_backward or stand_ins:
        extras = Extras(
            [Accumulation(leaf(each.weight), *each[1:]) for each in accumulations],
            before_backward,
            stand_ins,
            [Stack(number, [*map(leaf, places)], accumulates) for number, places, accumulates in stacks],
        )
    outputs: tuple[Tensor, ...] = apply_function(plan, delayed, extras, *map(pool.__getitem__, order))[:-1]
    return outputs
