"""What the core's block `clear_padding` does, for branches that run in segments.

FP8 scales and weight gradients take in every row, so Inf and NaN in padded rows become 0. Finite values stay.
"""

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import _jaxlib
from octavo.jax._placement import Placement


def _cleared(x: Array, padded: Array) -> Array:
    return jnp.where(padded & ~jnp.isfinite(x), 0, x)


@jax.custom_vjp
def _in_value(x: Array, padded: Array) -> Array:
    return _cleared(x, padded)


@jax.custom_vjp
def _in_gradient(x: Array, padded: Array) -> Array:
    return x


_in_value.defvjp(lambda x, padded: (_in_value(x, padded), None), lambda _, dy: (dy, None))
_in_gradient.defvjp(
    lambda x, padded: (_in_gradient(x, padded), padded), lambda padded, dy: (_cleared(dy, padded), None)
)


def _alike(x: Array, padded: Array) -> tuple[Array, Array]:
    """Both split as `x` is, and varying along the same manual axes."""
    names = _jaxlib.varying(x, padded)
    padded = Placement(x).like(jnp.broadcast_to(padded[..., None], x.shape), x)
    return _jaxlib.vary(x, names), _jaxlib.vary(padded, names)


def clear_input(x: Array, padded: Array | None) -> Array:
    """`padded` marks the tokens of `x`. The gradient passes straight through."""
    return x if padded is None else _in_value(*_alike(x, padded))


def clear_gradient(y: Array, padded: Array | None) -> Array:
    """`y` as it is, with a gradient that is cleared."""
    return y if padded is None else _in_gradient(*_alike(y, padded))
