"""Activations, plain and gated."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from octavo.jax import _blocks
from octavo.jax._quantizers import Quantizer

__all__ = ["activation"]


def activation(
    x: Array,
    activation_type: Sequence[str],
    quantizer: Quantizer | None = None,
    act_params: Mapping[str, float] | None = None,
) -> Array:
    """Takes [..., len(activation_type), features], as for ("silu", "linear"), to [..., features].

    `act_params` holds `limit`, `alpha` and `glu_linear_offset` of the clamped kind. A `quantizer` rounds the result.
    """
    y = _blocks.activate(jnp.asarray(x), _blocks.Activation(activation_type, act_params))
    return y if quantizer is None else quantizer.round(y)
