"""Over which mesh axes an op's arrays are split.

The sizes of what a plan saves depend on the local shapes, so the split must be known while tracing. An explicit axis
shows in an array's type. An automatic one comes from logical axis names and the `MeshResource`.
"""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from octavo import _checks
from octavo.jax import _autocast, _jaxlib

Names = tuple[str, ...]  # the mesh axes of one array axis
Axes = Sequence[str | Sequence[str] | None] | None  # a logical name, or mesh axes, for each array axis

BATCH, SEQUENCE, SEQUENCE_TP, HEAD, HIDDEN = "nvte_batch", "nvte_seqlen", "nvte_seqlen_tp", "nvte_head", "nvte_hidden"
W_FSDP, W_TP, W_JOINED, W_NO_SHARD = "nvte_w_fsdp", "nvte_w_tp", "nvte_w_joined", "nvte_w_no_shard"
SEQUENCE_CP = "nvte_seqlen_cp"


def _names(entry: Any) -> Names:
    return (entry,) if isinstance(entry, str) else tuple(filter(None, entry or ()))


def logical_rules(resource: _autocast.MeshResource | None) -> dict[str, Names]:
    """The mesh axes of Transformer Engine's logical names."""
    resource = resource or _autocast.MeshResource()
    tensor = tuple(dict.fromkeys(_names([resource.tp_resource, resource.tpsp_resource])))
    return {
        BATCH: tuple(dict.fromkeys(_names([resource.dp_resource, resource.fsdp_resource]))),
        SEQUENCE_TP: _names(resource.tpsp_resource),
        SEQUENCE_CP: _names(resource.cp_resource),
        W_FSDP: _names(resource.fsdp_resource),
        **dict.fromkeys((HEAD, "nvte_hidden_tp", W_TP), tensor),
        **dict.fromkeys((SEQUENCE, HIDDEN, "nvte_joined", W_NO_SHARD, W_JOINED), ()),
    }


def without(names: Names, others: Sequence[str] | set[str]) -> Names:
    return tuple(name for name in names if name not in others)


class Placement:
    """The mesh of one call. Without one, or inside `shard_map`, nothing is split."""

    def __init__(self, *arrays: Array) -> None:
        meshes = [jax.sharding.get_abstract_mesh(), _jaxlib.entered_mesh()]
        meshes += [jax.typeof(array).sharding.mesh for array in arrays]
        mesh: Any = next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
        kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True)) if mesh is not None else {}
        self.sizes: dict[str, int] = dict(mesh.shape) if mesh is not None else {}  # of manual axes too
        self.free = frozenset(name for name, kind in kinds.items() if kind != AxisType.Manual)
        self.explicit = frozenset(name for name, kind in kinds.items() if kind == AxisType.Explicit)
        self.mesh: Any = mesh if self.free else None
        self._automatic = {name for name in self.free - self.explicit if mesh.shape[name] > 1}
        resource = _autocast.scope.get().resource
        if resource is None and self._automatic:
            warnings.warn(
                "Octavo was not told what the mesh's axes are for, so devices may gather whole operands and repeat "
                "each other's work. Pass a MeshResource to autocast.",
                stacklevel=2,
            )
        for field, name in vars(resource).items() if resource and kinds else ():
            _checks.require(name is None or name in kinds, resource, field, f"one of the mesh's {list(kinds)}", name)
        linen = sys.modules.get("flax.linen")
        own = {name: _names(axes) for name, axes in reversed(linen.get_logical_axis_rules())} if linen else {}
        self._rules = own | (logical_rules(resource) if resource else {})

    def require_whole_sequences(self) -> None:
        """For attention that exchanges nothing. Inside a `shard_map`, XLA cannot bring a sequence together for it."""
        for name in self._rules.get(SEQUENCE_CP, ()):
            if name not in self.free and self.sizes.get(name, 1) > 1:
                raise ValueError(
                    f"attention: inside a shard_map over {name!r}, which is the cp_resource, it would see only its own "
                    f"part of each sequence. Pass context_parallel_axis={name!r} to fused_attn or DotProductAttention, "
                    "leave that axis out of the shard_map, or name no cp_resource if each device has whole sequences."
                )

    def size(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names) if self.mesh is not None else 1

    def named(self, hint: str | Sequence[str] | None) -> Names:
        """The mesh axes that a logical name stands for."""
        names = (name for given in _names(hint) for name in self._rules.get(given, (given,)))
        return tuple(name for name in dict.fromkeys(names) if name in self.free and self.size((name,)) > 1)

    def resolve(self, hint: str | Sequence[str] | None) -> Names:
        """Those of them that are automatic."""
        return without(self.named(hint), set(self.explicit))

    def of(self, array: Array, axis: int, hint: str | Sequence[str] | None = None, size: int | None = None) -> Names:
        """The mesh axes that split one axis, as far as they divide it, or `size` if that is given."""
        if self.mesh is None:
            return ()
        spec = tuple(jax.typeof(array).sharding.spec)
        typed = _names(spec[axis % array.ndim]) if axis % array.ndim < len(spec) else ()
        names = tuple(name for name in typed if self.size((name,)) > 1) + self.resolve(hint)
        return self.dividing(names, array.shape[axis] if size is None else size)

    def dividing(self, names: Names, size: int) -> Names:
        while size % self.size(names):
            names = names[:-1]
        return names

    def like(self, array: Array, other: Array) -> Array:
        """Laid out over the explicit axes as `other` is."""
        return _jaxlib.reshard(array, jax.typeof(other).sharding) if self.explicit else array

    def replicated(self, array: Array) -> Array:
        """Whole along the explicit axes. XLA decides about the others."""
        return _jaxlib.reshard(array, NamedSharding(self.mesh, PartitionSpec())) if self.explicit else array

    def each(self, array: Array, hints: Axes, argument: str) -> list[Names]:
        """Those of every axis. A mesh axis serves the first that asks for it."""
        fits = not hints or (len(hints) == array.ndim and not isinstance(hints, str))
        _checks.require(fits, "octavo.jax", argument, f"a name for each axis of the shape {array.shape}", hints)
        found: list[Names] = []
        for axis, hint in enumerate(hints or [None] * array.ndim):
            found.append(without(self.of(array, axis, hint), sum(found, ())))
        return found

    def tokens(self, x: Array, count: int, sequence_first: bool = False, hints: Axes = None) -> list[Names]:
        """Those of the first `count` axes, which begin with the batch and the sequence."""
        if not hints:
            usual = [BATCH, (SEQUENCE_CP, SEQUENCE_TP)][: min(count, 2)]
            hints = usual[:: -1 if sequence_first else 1] + [None] * (x.ndim - len(usual))
        return self.each(x, hints, "the input's axes")[:count]

    def constrain(self, array: Array, hints: Axes) -> Array:
        found = self.each(array, hints, "output_axes")
        if not hints or not self._automatic or self.explicit:
            return array
        sharding = NamedSharding(self.mesh, PartitionSpec(*(names or None for names in found)))
        constrained: Array = jax.lax.with_sharding_constraint(array, sharding)
        return constrained
