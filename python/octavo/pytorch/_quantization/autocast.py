"""The context that switches quantization on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from octavo.pytorch import _torch
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._quantization import recompute, scope
from octavo.pytorch._quantization.scaling import Updates
from octavo.pytorch._quantization.scope import Scope
from octavo.recipe import Float8CurrentScaling, Recipe

local = scope.local

_DEFAULT_RECIPE = Float8CurrentScaling()  # made here, since torch.compile cannot construct one


@contextlib.contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    _graph: bool = False,
) -> Iterator[None]:
    """A context in which Octavo's layers quantize the factors of their matrix products.

    Only the forward pass goes inside. The backward pass goes outside, and uses the recipe that its forward pass saw.
    Inputs, parameters and results keep their dtypes, and layers that are not Octavo's are not affected. Contexts nest,
    and delayed scales are updated when the outermost one ends and again when the backward pass does.

    Args:
        enabled: Whether to quantize. False switches off the quantization of an enclosing context.
        calibrating: Lets the delayed scales of inputs and weights learn from these calls, even under `torch.no_grad()`
            and even if `enabled` is False. Recipes without state have nothing to calibrate.
        recipe: How to quantize: an instance of a class in `octavo.recipe`. The default is `Float8CurrentScaling()`.
        amax_reduction_group: Under delayed scaling, a process group whose ranks share their largest amaxes at every
            update. They must then train the same layers in the same order. Without it each rank keeps scales of its
            own.

    Example:
        ```python
        layer, x = te.Linear(32, 16, device="cpu"), torch.randn(4, 32)
        with te.autocast():
            y = layer(x)
        y.sum().backward()
        assert 0 < (y - layer(x)).norm() / y.norm() < 0.1
        ```
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"autocast: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    group = None if amax_reduction_group is None else Group.of(amax_reduction_group, "autocast", "amax_reduction_group")
    settings, traced = None, torch.compiler.is_compiling()
    if enabled or calibrating:
        recipe = _DEFAULT_RECIPE if recipe is None else recipe
        settings = recipe._settings() if traced else recipe._recent_settings()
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
    """The older spelling of `autocast`.

    Args:
        enabled: Whether to quantize.
        calibrating: Lets delayed scales learn from these calls, even if `enabled` is False.
        fp8_recipe: What `autocast` calls `recipe`.
        fp8_group: What `autocast` calls `amax_reduction_group`.

    Returns:
        The context that `autocast` gives.

    Example:
        ```python
        with te.fp8_autocast(fp8_recipe=te.get_default_recipe()):
            y = te.Linear(32, 16, device="cpu")(torch.randn(4, 32))
        ```
    """
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
