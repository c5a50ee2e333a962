"""Muon as an Optax transformation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from jax import Array

from octavo import _checks, _newton_schulz
from octavo.jax._orthogonalize import orthogonalize

__all__ = ["MuonState", "kernel_axes", "muon", "scale_by_muon"]

_MatrixAxes = Callable[[tuple[str, ...], Array], tuple[int, int] | None]


def kernel_axes(path: tuple[str, ...], parameter: Array) -> tuple[int, int] | None:
    """The input and output axes of a parameter's matrices, or None for one that is no matrix.

    Further axes make a stack: of layers or experts in front, or in the middle of Octavo's fused kernels.
    """
    name = path[-1] if path else ""
    if parameter.ndim < 2 or name == "scale" or any(word in name for word in ("bias", "embedding", "softmax_offset")):
        return None
    fused = name == "wi_kernel" or path[-2:] in (("qkv", "kernel"), ("kv", "kernel"))
    return (-3, -1) if fused and parameter.ndim > 2 else (-2, -1)


def _is_box(node: Any) -> bool:
    return hasattr(node, "unbox") and hasattr(node, "names")


def _path(keys: tuple[Any, ...]) -> tuple[str, ...]:
    """Without the `value` of a linen box or an NNX variable."""
    names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    return tuple(names[:-1] if keys and keys[-1] == jax.tree_util.GetAttrKey("value") else names)


class MuonState(NamedTuple):
    momentum: Any


def scale_by_muon(
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: _newton_schulz.Coefficients = "simple",
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str = "original",
    *,
    matrix_axes: _MatrixAxes = kernel_axes,
    accurate: bool = False,
) -> optax.GradientTransformation:
    """Orthogonalized momentum, by the rule of `torch.optim.Muon`. Every parameter must hold matrices."""
    _checks.rate("muon", "momentum", momentum)
    _checks.one_of("muon", "adjust_lr_fn", adjust_lr_fn, ("original", "match_rms_adamw"))
    _newton_schulz.options("muon", ns_steps, ns_coefficients, eps=eps)

    def orthogonalized(keys: tuple[Any, ...], node: Any) -> Any:
        x = node.value if _is_box(node) else node
        found = matrix_axes(_path(keys), x)
        if found is None:
            raise ValueError(f"scale_by_muon: {'/'.join(_path(keys))} must hold matrices, got shape {x.shape}")
        order = [axis for axis in range(x.ndim) if axis not in [given % x.ndim for given in found]]
        order += [given % x.ndim for given in found]
        axes = [node.names[axis] for axis in order] if _is_box(node) and len(node.names) == x.ndim else None
        y = orthogonalize(x.transpose(order), ns_steps, ns_coefficients, axes=axes, accurate=accurate, eps=eps)
        inner, outer = y.shape[-2:]
        gain = math.sqrt(max(1, outer / inner)) if adjust_lr_fn == "original" else 0.2 * math.sqrt(max(inner, outer))
        y = gain * jnp.moveaxis(y, (-2, -1), found)
        return node.replace_boxed(y) if _is_box(node) else y

    def mix(old: Any, new: Any) -> Any:
        return jax.tree.map(lambda kept, given: momentum * kept + (1 - momentum) * given, old, new)

    def update(updates: Any, state: MuonState, params: Any = None) -> tuple[Any, MuonState]:
        mixed = mix(state.momentum, updates)
        directions = mix(mixed, updates) if nesterov else mixed

        def is_leaf(node: Any) -> bool:
            return _is_box(node) and not isinstance(node.value, optax.MaskedNode)

        return jax.tree.map_with_path(orthogonalized, directions, is_leaf=is_leaf), MuonState(mixed)

    def init(params: Any) -> MuonState:
        return MuonState(jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), params))

    return optax.GradientTransformation(init, update)


def muon(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    weight_decay: float = 0.1,
    *,
    matrix_axes: _MatrixAxes = kernel_axes,
    others: optax.GradientTransformation | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """Muon for the matrices, and `others` for the rest: by default Adam at the same rate.

    `options` are those of `scale_by_muon`.
    """

    def labels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda keys, x: "muon" if matrix_axes(_path(keys), x) else "others", params)

    of_matrices = optax.chain(
        scale_by_muon(matrix_axes=matrix_axes, **options),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    return optax.partition({"muon": of_matrices, "others": others or optax.adam(learning_rate)}, labels)
