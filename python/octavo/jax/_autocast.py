"""The recipe and the mesh axes that apply while a program is traced."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from octavo import _checks
from octavo._spec.settings import Settings
from octavo.jax import _jaxlib
from octavo.recipe import Float8CurrentScaling, Recipe


@dataclass(frozen=True)
class MeshResource:
    """The mesh axes that serve each kind of parallelism: data, tensor, tensor with sequence, and fully sharded data.

    Tokens are also split over `cp_resource`, except in attention. `pp_resource` and `ep_resource` are the caller's.
    """

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None

    def __post_init__(self) -> None:
        for name, axis in vars(self).items():
            _checks.require(axis is None or isinstance(axis, str), self, name, "the name of a mesh axis", axis)
        both = self.tp_resource, self.tpsp_resource
        _checks.require(None in both or both[0] == both[1], self, "tp_resource and tpsp_resource", "one axis", both)


class Scope(NamedTuple):
    settings: Settings | None = None
    resource: MeshResource | None = None


_OUTSIDE = Scope()
scope = ContextVar("octavo.jax.autocast", default=_OUTSIDE)


def settings_of(owner: str, recipe: Recipe) -> Settings:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{owner}: recipe must be one of the recipes in octavo.recipe, got {recipe!r}")
    _checks.not_yet(owner, reduce_amax=not getattr(recipe, "reduce_amax", True))
    return recipe._settings()


def _identity(settings: Settings | None) -> Hashable:
    """Equal for equal recipes, which settings with functions of their own are not."""
    if settings is None or settings.history is None or settings.history.custom is None:
        return settings
    recipe = settings.history.custom.recipe
    return settings.recipe, settings.history.length, recipe.amax_compute_algo, recipe.scaling_factor_compute_algo


@contextlib.contextmanager
def autocast(
    enabled: bool | None = None, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Quantizes the GEMMs that are traced inside, by default with current scaling.

    By default it is enabled if there is a `recipe`. It may stand inside or outside `jit`, which traces again for
    another recipe. Without `mesh_resource`, that of the enclosing `autocast` holds.
    """
    enabled = recipe is not None if enabled is None else enabled
    _checks.require(isinstance(enabled, bool), "autocast", "enabled", "True or False", enabled)
    valid = mesh_resource is None or isinstance(mesh_resource, MeshResource)
    _checks.require(valid, "autocast", "mesh_resource", "a MeshResource", mesh_resource)
    settings = settings_of("autocast", Float8CurrentScaling() if recipe is None else recipe) if enabled else None
    entered = Scope(settings, mesh_resource or scope.get().resource)
    token = scope.set(entered)
    try:
        with _jaxlib.trace_key((_identity(settings), entered.resource)):
            yield
    finally:
        scope.reset(token)


def fp8_autocast(
    enabled: bool | None = None, fp8_recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> contextlib.AbstractContextManager[None]:
    """The older name of `autocast`."""
    return autocast(enabled, fp8_recipe, mesh_resource)
