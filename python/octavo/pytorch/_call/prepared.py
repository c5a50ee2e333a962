"""Repeats a module's call without describing or planning it again.

Nothing reports a change. Every call reads all attributes of the module and its parts, and its own arguments, into a
*structure*, and finds what was prepared under that. Tensors and other objects are the structure's *leaves*. A prepared
call knows its inputs by their places among those, and keeps none alive.

A call is prepared only if its structure, the layouts of its inputs and its modes decide all that it does. Any other is
described each time.
"""

import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from octavo import _core
from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.recipe import trains
from octavo.pytorch._call.request import Check, Request
from octavo.pytorch._call.run import apply_function, autocast_dtype
from octavo.pytorch._quantization import autocast, recompute
from octavo.pytorch._quantization.delayed import Delayed, read_scales
from octavo.pytorch._quantization.recompute import Caller

_Value = TypeVar("_Value")

_MOST_STRUCTURES, _MOST_PLANS = 8, 32  # for each module, and for each of its structures
_PATIENCE = 16  # after so many calls that were not prepared, only one in so many is looked up

_OWN_PACKAGES = ("octavo.", "transformer_engine.")
# The ways in which a description could read a number, a flag or a text out of a leaf.
_READERS = ("__bool__", "__len__", "__float__", "__index__", "__iter__", "__getitem__", "__str__")
# What a layer looks up on the class of a part, to see whether it is stock.
_behaviour = operator.attrgetter("forward", "__call__", "__getattr__", "delay_wgrad_compute")
_requires_grad = operator.attrgetter("requires_grad")


def _hides_nothing(leaf: Any) -> bool:
    """Whether a description can read no more of it than the structure holds: a function, but no NumPy number."""
    if type(leaf) in _torch.PLAIN:
        return bool(leaf.numel() == 0)  # as an absent bias is
    if isinstance(leaf, tuple):
        return not hasattr(leaf, "__dict__")
    return all(getattr(type(leaf), name, None) is getattr(object, name, None) for name in _READERS)


def _users_bases(kind: type) -> list[type]:
    return [
        base for base in kind.__mro__ if not (base.__module__.startswith(_OWN_PACKAGES) or base in nn.Module.__mro__)
    ]


def _computes_attributes(kind: type) -> bool:
    """Whether a user's class among its bases could give a description anything but the module's stored attributes."""
    own = [base for base in kind.__mro__ if base.__module__.startswith(_OWN_PACKAGES)]
    private = {name for base in own for name in vars(base) if name.startswith("_") and not hasattr(nn.Module, name)}
    return any(
        name in private or name in ("__getattr__", "__getattribute__") or _is_computed(value)
        for base in _users_bases(kind)
        for name, value in vars(base).items()
    )


def _is_computed(attribute: object) -> bool:
    fixed = (types.FunctionType, staticmethod, classmethod, types.GetSetDescriptorType)
    return hasattr(type(attribute), "__get__") and not isinstance(attribute, fixed)


class _Planned(NamedTuple):
    plan: native.Plan
    differentiable: bool
    settings: Settings | None  # as they are for its layers
    seed_number: int | None  # of the input that is drawn anew, if there is one
    checks: list[Check]  # with places for their objects


class _Prepared:
    """What was learnt of one structure."""

    def __init__(self, leaves: list[Any], opened: type, inputs: list[int], states: list[int]) -> None:
        self.places = inputs, states
        self.inputs: Callable[[list[Any]], tuple[Tensor, ...]] = operator.itemgetter(*inputs)
        self.states = states
        self.plans: dict[tuple[object, ...], _Planned] = {}
        self._kinds = set(map(type, leaves))  # kept, so that no other class gets the address of one
        self._modules = [kind for kind in self._kinds if issubclass(kind, opened)]
        self._tables = [vars(base) for base in {base for kind in self._modules for base in kind.__mro__[:-1]}]
        self._users_values = [vars(base).values() for kind in self._modules for base in _users_bases(kind)]
        self._held = [*map(tuple, self._users_values)]  # so that no other value gets the id of one
        self._classes = self._read_classes()
        others = [leaf for place, leaf in enumerate(leaves) if place not in inputs and not isinstance(leaf, opened)]
        self.repeats = all(map(_hides_nothing, others)) and not any(map(_computes_attributes, self._modules))

    def _read_classes(self) -> list[object]:
        found = [*map(_behaviour, self._modules), *map(len, self._tables)]
        for values in self._users_values:
            found += map(id, values)
        return found

    def has_same_classes(self) -> bool:
        """Whether none has been patched or given another attribute, and no attribute of a user's class replaced."""
        return self._read_classes() == self._classes


def _put(table: dict[Any, _Value], key: object, value: _Value, most: int) -> None:
    if len(table) >= most and key not in table:
        table.clear()
    table[key] = value


def _key(inputs: list[Tensor], settings: Settings | None, training: bool) -> tuple[object, ...] | None:
    """All that a plan depends on beside the structure.

    None for a custom recipe, which is asked on every call, and for inputs that the core cannot read as they are.
    """
    if (settings and settings.factory) or any(map(Tensor.is_neg, inputs)):
        return None
    try:
        layouts = native.signature(inputs)
    except (BufferError, RuntimeError, TypeError, ValueError):  # the described call says what is wrong
        return None
    return (
        layouts,
        torch.is_grad_enabled() and tuple(map(_requires_grad, inputs)),
        settings,
        training,
        _torch.is_any_autocast_enabled() and autocast_dtype(inputs[0].device),
        torch.are_deterministic_algorithms_enabled(),
    )


class Unprepared:
    """A call that must be described. As its request's `prepare`, it prepares the next one."""

    def __init__(self, caller: Caller, opened: type, tree: object, structure: bytes) -> None:
        self._caller, self._opened, self._tree, self._structure = caller, opened, tree, structure

    def __call__(self, request: Request, plan: native.Plan, delayed: Delayed | None) -> None:
        scope = autocast.local.scope
        settings, scaled = scope.settings if scope else None, delayed.states if delayed else {}
        if not _only_runs_its_plan(request) or (delayed and len(scaled) != len(request.linears)):
            return
        structure, leaves = _core.flatten(self._tree, self._opened) or (None, [])
        if structure != self._structure:  # another thread has changed the module while it was described
            return
        seed_number = list(request.inputs).index("seed") if request.draws_seed else None
        given = [
            x for number, x in enumerate(request.inputs.values()) if number != seed_number and number not in scaled
        ]
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        checked = [each for check in request.checks for each in check.objects]
        if not native.are_ordinary(given) or not all(id(each) in places for each in (*given, *checked)):
            return
        inputs, states = [places[id(x)] for x in given], [places[id(linear.state)] for linear in request.linears]
        prepared: _Prepared | None = self._caller.prepared.get(self._structure)
        if prepared is None or prepared.places != (inputs, states):
            prepared = _Prepared(leaves, self._opened, inputs, states)
            _put(self._caller.prepared, structure, prepared, _MOST_STRUCTURES)
        if prepared.repeats and (key := _key(given, settings, trains(scope, recompute.enclosing_checkpoints()))):
            differentiable = torch.is_grad_enabled() and any(map(_requires_grad, given))
            applied = settings if settings is None or request.linears else settings.of_attention()
            checks = [each._replace(objects=tuple(places[id(x)] for x in each.objects)) for each in request.checks]
            _put(prepared.plans, key, _Planned(plan, differentiable, applied, seed_number, checks), _MOST_PLANS)


def _only_runs_its_plan(request: Request) -> bool:
    extras = request.is_first_microbatch, request.parallelism, request.delayed_wgrads, request.without_gradient
    return (
        all(extra is None for extra in (*extras, request.after_running))
        and not request.stored_weights
        and not any(linear.accumulates for linear in request.linears)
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
        or recompute.is_recomputing()
    ):
        return None
    caller.misses += 1
    if (caller.misses > _PATIENCE and caller.misses % _PATIENCE) or (flat := _core.flatten(tree, opened)) is None:
        return None
    structure, leaves = flat
    prepared: _Prepared | None = caller.prepared.get(structure)
    if prepared is None or not prepared.has_same_classes():
        # Preparing takes longer than describing, so it waits until a structure comes again.
        is_known = structure in caller.prepared
        _put(caller.prepared, structure, None, _MOST_STRUCTURES)
        return Unprepared(caller, opened, tree, structure) if is_known else None
    if not prepared.repeats:
        return None
    inputs = list(prepared.inputs(leaves))
    scope, checkpoints = autocast.local.scope, recompute.enclosing_checkpoints()
    settings, training = scope.settings if scope else None, trains(scope, checkpoints)
    planned = prepared.plans.get(_key(inputs, settings, training) or ())
    if planned is None:
        return Unprepared(caller, opened, tree, structure)

    plan, differentiable, applied, seed_number, checks = planned
    caller.misses, delayed = 0, None
    for function, places, values in checks:
        function(*[leaves[place] for place in places], *values)
    if settings and settings.history:
        caller.repeat(settings, torch.is_grad_enabled())
    if applied and applied.history:
        states = [leaves[place] for place in prepared.states]
        if not training and any(state.tensor is None for state in states):  # then the plan has no input for it
            return None
        heads, generations = read_scales(states, applied, plan.device, training, None)
        delayed = Delayed(applied, dict(enumerate(states, len(inputs) + (seed_number is not None))), generations)
        inputs += heads  # type: ignore[arg-type]
    if seed_number is not None:
        inputs.insert(seed_number, native.draw_seed(plan.device))
    caller.record(checkpoints, applied, training, delayed.generations if delayed else ())
    if not differentiable:
        return tuple(plan.forward(inputs)[0])
    outputs: tuple[Tensor, ...] = apply_function(plan, delayed, (), *inputs)[:-1]
    return outputs
