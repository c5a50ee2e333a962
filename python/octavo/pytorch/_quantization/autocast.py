"""The context that switches quantization on."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from octavo.pytorch._collectives import Group
from octavo.pytorch._scaling import Updates
from octavo.recipe import Float8CurrentScaling, Recipe, _Settings


@dataclass
class Scope:
    settings: _Settings | None  # None if quantization is off
    updates: Updates  # shared with the enclosing scopes
    grad_enabled: bool  # when the outermost was entered
    backward_task: int  # the backward pass it was entered in, or -1
    calibrating: bool = False
    amax_group: Group | None = None

    @property
    def needs_python(self) -> bool:
        """Whether a compiled graph could not describe it."""
        history = None if self.settings is None else self.settings.history
        return (
            self.calibrating
            or (history is not None and self.amax_group is not None)
            or (history is not None and history.custom is not None)
        )


class _Local(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which torch.compile would read in place of this thread's value.
        self.scope: Scope | None = None


local = _Local()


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
    settings = (Float8CurrentScaling() if recipe is None else recipe)._settings() if enabled or calibrating else None
    if settings is not None and not enabled:
        settings = settings._replace(options=settings.options + " calibrate=1") if settings.history else None
    outer = local.scope
    updates, grad_enabled = (outer.updates, outer.grad_enabled) if outer else (Updates(), torch.is_grad_enabled())
    traced = torch.compiler.is_compiling()
    local.scope = Scope(
        settings, updates, grad_enabled, -1 if traced else torch._C._current_graph_task_id(), bool(calibrating), group
    )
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
