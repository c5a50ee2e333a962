"""Masks as users give them. True hides, which is the opposite of Flax's and JAX's own convention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo import _checks


class Mask(NamedTuple):
    hidden: Array  # booleans that broadcast to [batch, heads, queries, keys], with four axes
    inverted: Array | None = None  # whether True plainly keeps, if only the running program can know


def _is_inverted(hidden: Any, xp: Any) -> Any:
    """Whether the mask makes sense only if True keeps. `xp` is the NumPy that it belongs to."""
    queries, keys = hidden.shape[2:]
    # The opposite of padding on the right hides every first key, and all of a full sequence. That of a causal mask
    # hides the first key too, and leaves the last two queries only the last key, which the earlier one sees.
    corner = (xp.arange(queries)[-2:, None] < queries - 1) & (xp.arange(keys) == keys - 1)
    ends_so = hidden.all((-2, -1)) | (hidden[..., -2:, :] != corner).all((-2, -1))
    inverted = hidden[..., 0].all() & ends_so.any()
    if queries != keys:
        return inverted
    # The opposite of a mask for windows or documents hides tokens from themselves and from their successors, though
    # they see and are seen by others. The tokens that do see themselves are the padding, which all see.
    behind = xp.arange(queries)[:, None] - xp.arange(keys)
    from_itself, from_next = ((hidden & (behind == distance)).any(-2) for distance in (0, 1))
    odd = from_itself & ~hidden.all(-1) & ~hidden.all(-2)
    pairs = odd[..., :-1] & odd[..., 1:]
    mostly = 2 * (pairs & from_next[..., :-1]).sum() > pairs.sum()
    return inverted | (mostly & (from_itself | ~hidden.any(-2)).all())


def read(owner: object, argument: str, given: Any) -> Mask:
    """Transformer Engine's callers store booleans as uint8. In other dtypes, 1 or 0 usually keeps."""
    known = not isinstance(given, jax.core.Tracer) and getattr(given, "is_fully_addressable", True)
    xp: Any = np if known else jnp
    array = xp.asarray(given)
    expected = "boolean, with True where a key is hidden (if 1 keeps, pass `mask == 0`; if it is added, `mask < 0`)"
    _checks.require(array.dtype in (np.bool_, np.uint8), owner, argument, expected, array.dtype)
    _checks.require(array.ndim <= 4, owner, argument, "of at most four axes", array.shape)
    hidden = xp.expand_dims(array != 0, tuple(range(4 - array.ndim)))
    inverted = hidden.size > 0 and _is_inverted(hidden, xp)
    if not known:
        return Mask(hidden, jnp.asarray(inverted))
    expected = "True where a key is hidden, so pass `mask == 0`"
    _checks.require(not inverted, owner, argument, expected, "one where True keeps")
    return Mask(hidden)


def spoil_if_inverted(y: Array, *masks: Mask | None) -> Array:
    """NaN stands for the error that a traced program cannot raise without a call to the host in every step."""
    for mask in masks:
        if mask is not None and mask.inverted is not None:
            y = y * jnp.where(mask.inverted, jnp.nan, 1).astype(y.dtype)
    return y
