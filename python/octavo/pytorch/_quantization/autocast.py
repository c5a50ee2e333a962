"""The context that switches quantization on."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch

from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._quantization import recompute, scope
from octavo.pytorch._quantization.scaling import Updates
from octavo.pytorch._quantization.scope import Scope
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowScaling, Recipe

local = scope.local

_DEFAULT_RECIPE = Float8CurrentScaling()  # made here, since torch.compile cannot construct one

_FIELDS_OF = {
    kind: operator.attrgetter(*[field.name for field in dataclasses.fields(kind)])
    for kind in (DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowScaling)
}
_latest: dict[type, tuple[Recipe, tuple[object, ...], Settings]] = {}


def _settings_of(recipe: Recipe) -> Settings:
    """A loop enters with the same recipe again and again, and comparing its fields is quicker than checking them."""
    kind = type(recipe)
    if kind not in _FIELDS_OF:
        return recipe._settings()
    fields, latest = _FIELDS_OF[kind](recipe), _latest.get(kind)
    if latest is None or latest[0] is not recipe or not all(map(operator.is_, latest[1], fields)):
        latest = _latest[kind] = recipe, fields, recipe._settings()
    return latest[2]


@contextlib.contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> Iterator[None]:
    """Runs Octavo's layers under `recipe`, by default current scaling.

    Only the forward pass goes inside: the backward pass uses the recipe that it saw. Contexts nest, and an inner
    `enabled=False` switches quantization off. Delayed scales are updated when the outermost one ends.
    With `calibrating` they learn from these calls even under `no_grad`, and even if quantization is off.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"autocast: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    group = None if amax_reduction_group is None else Group.of(amax_reduction_group, "autocast", "amax_reduction_group")
    settings, traced = None, torch.compiler.is_compiling()
    if enabled or calibrating:
        recipe = _DEFAULT_RECIPE if recipe is None else recipe
        settings = recipe._settings() if traced else _settings_of(recipe)
    if settings is not None and not enabled:
        settings = settings.calibrating()
    outer = local.scope
    updates, grad_enabled = (outer.updates, outer.grad_enabled) if outer else (Updates(), torch.is_grad_enabled())
    if not traced:
        recompute.enclosing_checkpoints()  # they keep the scope that they began in
    task = -1 if traced else _torch.backward_task()
    local.scope = Scope(settings, updates, grad_enabled, task, bool(calibrating), group, recipe if enabled else None)
    try:
        yield
    finally:
        local.scope = outer
        if outer is None and not traced:
            updates()


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
