"""LayerNorm and RMSNorm."""

import jax.numpy as jnp
from jax import Array

from octavo.jax import _blocks
from octavo.jax._quantizers import Quantizer

__all__ = ["layernorm"]


def layernorm(
    x: Array,
    gamma: Array,
    beta: Array | None,
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    quantizer: Quantizer | None = None,
) -> Array:
    """Normalizes the last axis. `norm_type` is "layernorm" or "rmsnorm". A `quantizer` rounds the result."""
    norm = _blocks.Norm(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    y = _blocks.normalize(jnp.asarray(x), norm, _blocks.Tokens())
    return y if quantizer is None else quantizer.round(y)
