"""Repeats a module's call without describing or planning it again.

Nothing reports a change. Every call reads all attributes of the module and its parts, and its own arguments, into a
*structure*, and finds what was prepared under that. Tensors and other objects are the structure's *leaves*. A prepared
call knows its inputs by their places among those, and keeps none alive.

A call is prepared only if its structure, the layouts of its inputs and its modes decide all that it does. Any other is
described each time.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo import _core
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.planned import UNQUANTIZED, Planned, Sources, lacks_scales, present_modes, run_planned
from octavo.pytorch._call.preparation import Preparation
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import Described
from octavo.pytorch._call.structure import Classes, hides_nothing
from octavo.pytorch._quantization import recompute
from octavo.pytorch._quantization.recompute import Caller

_Value = TypeVar("_Value")

_MOST_STRUCTURES, _MOST_PLANS = 8, 32  # for each module, and for each of its structures
_PATIENCE = 16  # after so many calls that were not prepared, only one in so many is looked up


class _Prepared:
    """What was learnt of one structure."""

    def __init__(self, leaves: list[Any], opened: type, sources: Sources) -> None:
        self.sources, self.classes = sources, Classes(leaves, opened)
        self.plans: dict[tuple[object, ...], Planned] = {}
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
        preparation = Preparation(request, call, leaves)
        if not preparation.has_only_leaves():
            return
        sources = preparation.sources()
        modes = UNQUANTIZED if call.caller is None else present_modes(request.applied.first)
        pool, key = sources.collect(leaves, modes)
        if key is None or (planned := preparation.planned(pool, modes.settings)) is None:
            return
        prepared: _Prepared | None = self._caller.prepared.get(structure)
        if prepared is None or prepared.sources != sources:
            prepared = _Prepared(leaves, self._opened, sources)
            _put(self._caller.prepared, structure, prepared, _MOST_STRUCTURES)
        if prepared.repeats:
            _put(prepared.plans, key, planned, _MOST_PLANS)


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
    sources, modes = prepared.sources, UNQUANTIZED
    if sources.caller is not None:
        first = None
        if recompute.is_recomputing() and (first := leaves[sources.caller].recomputed()) is None:
            return None  # the described call says whether that is safe
        modes = present_modes(first)
    pool, key = sources.collect(leaves, modes)
    planned = prepared.plans.get(key or ())
    if planned is None:
        return Unprepared(caller, opened, tree, structure)
    if planned.scaled and lacks_scales([leaves[place] for place in sources.states], modes):
        return None
    if planned.with_last_scales and native.is_capturing(planned.plan.device):
        return None
    caller.misses = 0
    return run_planned(planned, sources, leaves.__getitem__, pool, modes)
