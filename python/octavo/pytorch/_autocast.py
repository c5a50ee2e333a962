"""The context that switches quantization on."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from octavo import _checks
from octavo.pytorch._scaling import Updates
from octavo.recipe import Float8CurrentScaling, Recipe, _Settings


class Scope(NamedTuple):
    settings: _Settings | None  # None if quantization is off
    updates: Updates  # shared with the enclosing scopes
    grad_enabled: bool  # when the outermost was entered
    backward_task: int  # the backward pass it was entered in, or -1


class _Local(threading.local):
    scope: Scope | None = None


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
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"autocast: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    shared = amax_reduction_group is not None and torch.distributed.get_world_size(amax_reduction_group) > 1
    _checks.not_yet("autocast", calibrating=calibrating, amax_reduction_group=shared)
    settings = (recipe or Float8CurrentScaling())._settings() if enabled else None
    outer = local.scope
    updates, grad_enabled = (outer.updates, outer.grad_enabled) if outer else (Updates(), torch.is_grad_enabled())
    local.scope = Scope(settings, updates, grad_enabled, torch._C._current_graph_task_id())
    try:
        yield
    finally:
        local.scope = outer
        if outer is None:
            updates()
