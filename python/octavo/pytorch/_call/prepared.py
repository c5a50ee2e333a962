"""Repeats a module's call without describing or planning it again.

Nothing reports a change. Every call reads all attributes of the module and its parts, and its own arguments, into a
*structure*, and finds what was prepared under that. Tensors and other objects are the structure's *leaves*. A prepared
call knows its inputs by their places among those, and keeps none alive.

It collects its tensors in a *pool*, from which it takes the plan's inputs by their places. The pool has, in this order:
the plain leaves that are inputs, the parts of stored weights and each `main_grad`, which all decide the plan; then the
stored weights, the stand-ins, the seed, the delayed scales, and the kept copies of weights.

A call is prepared only if its structure, the layouts of its inputs and its modes decide all that it does. Any other is
described each time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from octavo import _core
from octavo._spec.blocks import within
from octavo._spec.ops import Quantize
from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call import kept_weights
from octavo.pytorch._call.function import Extras, Stack
from octavo.pytorch._call.main_grad import Accumulation
from octavo.pytorch._call.parallel import needs_sum
from octavo.pytorch._call.recipe import may_keep_weights, trains
from octavo.pytorch._call.request import Check, Request
from octavo.pytorch._call.run import Described, apply_function, autocast_dtype
from octavo.pytorch._call.sharding import TensorSplit
from octavo.pytorch._call.structure import Classes, hides_nothing
from octavo.pytorch._quantization import autocast, recompute
from octavo.pytorch._quantization.delayed import Delayed, read_scales
from octavo.pytorch._quantization.recompute import Caller, Checkpoint, FirstPass
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.scope import Scope
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._quantization.weights import Kept

_Value = TypeVar("_Value")

_MOST_STRUCTURES, _MOST_PLANS = 8, 32  # for each module, and for each of its structures
_PATIENCE = 16  # after so many calls that were not prepared, only one in so many is looked up

_requires_grad = operator.attrgetter("requires_grad")


class _Modes(NamedTuple):
    """What a call takes from its surroundings, or in a recomputation from its first pass."""

    scope: Scope | None = None
    checkpoints: Sequence[Checkpoint] = ()
    settings: Settings | None = None
    training: bool = False  # whether delayed scales learn
    first: FirstPass | None = None


_UNQUANTIZED = _Modes()


def _present_modes(first: FirstPass | None) -> _Modes:
    scope, checkpoints = autocast.local.scope, recompute.enclosing_checkpoints()
    if first is not None:
        return _Modes(scope, checkpoints, first.settings, first.training, first)
    return _Modes(scope, checkpoints, scope.settings if scope else None, trains(scope, checkpoints), None)


class _Sources(NamedTuple):
    """Where the calls of one structure find what they need. The numbers are places among the leaves."""

    inputs: list[int]
    stored: list[int]  # quantized weights
    accumulating: list[int]  # weights whose `main_grad` is an input
    states: list[int]
    undescribed: list[int]
    splits: list[int]  # of tensor parallelism
    caller: int | None  # if the call is quantized as `autocast` says
    is_first_microbatch: bool | None

    def collect(self, leaves: list[Any], modes: _Modes) -> tuple[list[Any], tuple[object, ...] | None]:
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
        return pool, (
            layouts,
            differentiates and tuple(map(_requires_grad, pool)),
            settings,
            training,
            _torch.is_any_autocast_enabled() and autocast_dtype(pool[0].device),
            torch.are_deterministic_algorithms_enabled(),
            self.is_first_microbatch is not None and (may_keep_weights(scope, pool[0].device), first is None),
            *facts,
        )


class _Keeping(NamedTuple):
    """A linear layer that keeps copies of its weight."""

    name: str
    spec: Quantize
    state: int  # its place among the leaves, as for the weights
    weights: list[int]
    inputs: dict[str, int]  # of the op that makes the copies, in the pool


class _Planned(NamedTuple):
    """Where its parts would hold a leaf, they have that leaf's place."""

    plan: native.Plan
    order: list[int]  # the place of each input in the pool
    differentiable: bool
    settings: Settings | None  # as they are for its layers
    draws_seed: bool
    scaled: list[int]  # the numbers of the inputs that are delayed scales
    checks: list[Check]
    stand_ins: dict[int, Tensor]
    keepings: list[_Keeping]
    accumulations: list[Accumulation]
    stacks: list[tuple[int, list[int], bool]]


class _Prepared:
    """What was learnt of one structure."""

    def __init__(self, leaves: list[Any], opened: type, sources: _Sources) -> None:
        self.sources, self.classes = sources, Classes(leaves, opened)
        self.plans: dict[tuple[object, ...], _Planned] = {}
        known = {*sources.inputs, *sources.stored, *sources.undescribed}
        others = [leaf for place, leaf in enumerate(leaves) if place not in known and not isinstance(leaf, opened)]
        self.repeats = all(map(hides_nothing, others)) and not self.classes.run_foreign_code


def _put(table: dict[Any, _Value], key: object, value: _Value, most: int) -> None:
    if len(table) >= most and key not in table:
        table.clear()
    table[key] = value


def _only_runs_its_plan(request: Request, call: Described) -> bool:
    others = request.delayed_wgrads, request.without_gradient, request.after_running
    parts_seed = request.parallelism is not None and "seed" in call.inputs
    lacks_scales = call.delayed is not None and len(call.delayed.states) != len(request.linears)
    return all(each is None for each in others) and not parts_seed and not lacks_scales


class Unprepared:
    """A call that must be described. As its request's `prepare`, it prepares the next one."""

    def __init__(self, caller: Caller, opened: type, tree: object, structure: bytes) -> None:
        self._caller, self._opened, self._tree, self._structure = caller, opened, tree, structure

    def __call__(self, request: Request, call: Described) -> None:
        if not _only_runs_its_plan(request, call):
            return
        structure, leaves = _core.flatten(self._tree, self._opened) or (None, [])
        if structure != self._structure:  # another thread has changed the module while it was described
            return
        preparation = _Preparation(request, call, leaves)
        if not preparation.has_only_leaves():
            return
        sources = preparation.sources()
        modes = _UNQUANTIZED if call.caller is None else _present_modes(request.applied.first)
        pool, key = sources.collect(leaves, modes)
        if key is None or (planned := preparation.planned(pool, modes.settings)) is None:
            return
        prepared: _Prepared | None = self._caller.prepared.get(structure)
        if prepared is None or prepared.sources != sources:
            prepared = _Prepared(leaves, self._opened, sources)
            _put(self._caller.prepared, structure, prepared, _MOST_STRUCTURES)
        if prepared.repeats:
            _put(prepared.plans, key, planned, _MOST_PLANS)


class _Preparation:
    """Finds where each tensor of a described call came from."""

    def __init__(self, request: Request, call: Described, leaves: list[Any]) -> None:
        self._request, self._call = request, call
        self._places = {id(leaf): place for place, leaf in enumerate(leaves)}
        self._splits = [place for place, leaf in enumerate(leaves) if isinstance(leaf, TensorSplit)]
        self._inputs = dict(call.inputs)  # as autograd gets them in a prepared call
        self._stored: list[Tensor] = []
        self._stand_ins: dict[int, Tensor] = {}
        self._stacks: list[Stack] = []
        names = list(call.inputs)
        for linear in request.linears:
            name = within(linear.name, "weight")
            is_stored = len(linear.weights) == 1 and type(linear.weights[0]) is QuantizedTensor
            if not is_stored and not linear.has_separate_experts:
                continue
            number = names.index(name)
            self._inputs[name] = self._stand_ins[number] = call.inputs[name].detach()
            if linear.has_separate_experts:
                self._inputs.update(zip(names[number + 1 :], linear.weights, strict=False))
                self._stacks.append(Stack(number, linear.weights, linear.accumulates))
            else:
                self._stored.append(linear.weights[0])
                if call.differentiable:
                    self._inputs[name] = linear.weights[0]

    def _find(self, things: Sequence[object]) -> list[int]:
        return [self._places[id(each)] for each in things]

    def has_only_leaves(self) -> bool:
        """Whether the module or the arguments hold all that the description has named, beside the inputs."""
        request = self._request
        named: list[object] = [*request.undescribed, *(each for check in request.checks for each in check.objects)]
        named += [] if self._call.caller is None else [self._call.caller]
        for linear in request.linears:
            named += *linear.weights, linear.state
        return all(id(each) in self._places for each in named)

    def sources(self) -> _Sources:
        request, stored = self._request, self._find(self._stored)
        places = dict.fromkeys(self._places.get(id(x)) for x in self._inputs.values())
        return _Sources(
            [place for place in places if place is not None and place not in stored],
            stored,
            self._find(
                [each.weights[0] for each in request.linears if each.accumulates and not each.has_separate_experts]
            ),
            self._find([linear.state for linear in request.linears]),
            self._find(request.undescribed),
            self._splits,
            None if self._call.caller is None else self._places[id(self._call.caller)],
            None if request.is_first_microbatch is None else bool(request.is_first_microbatch),
        )

    def planned(self, start: list[Tensor], settings: Settings | None) -> _Planned | None:
        """None if an input is not in the pool, as one that the description has computed, or is there twice."""
        request, call, inputs = self._request, self._call, list(self._inputs.values())
        scaled = list(call.delayed.states) if call.delayed else []
        pool = [*start, *self._stored, *self._stand_ins.values()]
        pool += [self._inputs["seed"]] if request.draws_seed else []
        pool += [inputs[number] for number in scaled]
        for kept in request.kept_weights.values():
            pool += kept.checked.inputs.values()
        in_pool = {id(x): place for place, x in enumerate(pool)}
        if len(in_pool) < len(pool) or not all(id(x) in in_pool for x in inputs):
            return None
        order = {name: in_pool[id(x)] for name, x in self._inputs.items()}
        keepings = []
        for name, weights, state, *_ in request.linears:
            if (copies := request.kept_weights.get(name)) is not None:
                own = kept_weights.inputs_of(order, name)
                own = {
                    key: place for key, place in own.items() if key.removeprefix("weight.") not in copies.checked.inputs
                }
                keepings.append(_Keeping(name, copies.spec, self._places[id(state)], self._find(weights), own))
        return _Planned(
            call.plan,
            list(order.values()),
            call.differentiable,
            settings if settings is None or request.linears else settings.of_attention(),
            request.draws_seed,
            scaled,
            [each._replace(objects=tuple(self._find(each.objects))) for each in request.checks],
            self._stand_ins,
            keepings,
            [each._replace(weight=self._places[id(each.weight)]) for each in call.accumulations],
            [(number, self._find(weights), accumulates) for number, weights, accumulates in self._stacks],
        )


def repeat(caller: Caller, opened: type, *tree: object) -> tuple[Tensor, ...] | Unprepared | None:
    """The outputs of a call that is prepared. None stands for one that cannot be.

    `tree` is the module and its call's arguments. The attributes of all modules of the class `opened` are read.
    """
    if (
        torch.compiler.is_compiling()
        or native.watch.exporter is not None
        or caller.inspector is not None
        or _torch.is_intercepted()
    ):
        return None
    caller.misses += 1
    if (caller.misses > _PATIENCE and caller.misses % _PATIENCE) or (flat := _core.flatten(tree, opened)) is None:
        return None
    structure, leaves = flat
    prepared: _Prepared | None = caller.prepared.get(structure)
    if prepared is None or not prepared.classes.are_unchanged():
        # Preparing takes longer than describing, so it waits until a structure comes again.
        is_known = structure in caller.prepared
        _put(caller.prepared, structure, None, _MOST_STRUCTURES)
        return Unprepared(caller, opened, tree, structure) if is_known else None
    if not prepared.repeats:
        return None
    sources, modes = prepared.sources, _UNQUANTIZED
    if sources.caller is not None:
        first = None
        if recompute.is_recomputing() and (first := leaves[sources.caller].recomputed()) is None:
            return None  # the described call says whether that is safe
        modes = _present_modes(first)
    pool, key = sources.collect(leaves, modes)
    planned = prepared.plans.get(key or ())
    if planned is None:
        return Unprepared(caller, opened, tree, structure)
    if planned.scaled and _lacks_scales([leaves[place] for place in sources.states], modes):
        return None
    caller.misses = 0
    return _run(planned, sources, leaves.__getitem__, pool, modes)


def _lacks_scales(states: list[ScalingState], modes: _Modes) -> bool:
    """Then the call's plan has no input for them."""
    if modes.first is not None:
        return None in modes.first.generations
    return not modes.training and any(state.tensor is None for state in states)


def _run(
    planned: _Planned, sources: _Sources, leaf: Callable[[int], Any], pool: list[Any], modes: _Modes
) -> tuple[Tensor, ...]:
    """Does what the described call does, while it fills the rest of the pool."""
    plan, order, differentiable, settings, draws_seed, scaled, checks, stand_ins, keepings, accumulations, stacks = (
        planned
    )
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
    reused: dict[str, Kept] = {}
    before_backward: list[Callable[[], None]] = []
    for name, spec, state, weight_places, input_places in keepings:
        weights, own = [*map(leaf, weight_places)], {key: pool[place] for key, place in input_places.items()}
        if first is None:
            kept = kept_weights.take(leaf(state), weights, spec, own, bool(sources.is_first_microbatch))
        else:
            kept = kept_weights.take_again(leaf(state), weights, spec, own, first, name)
        if delayed and kept.uses:
            reused[name] = kept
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
