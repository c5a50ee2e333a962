"""A norm and a dense layer in one call."""

import jax.numpy as jnp
from jax import Array

from octavo.jax import _blocks
from octavo.jax._placement import Axes
from octavo.jax._quantizers import QuantizerSet, chosen

__all__ = ["layernorm_dense"]


def layernorm_dense(
    x: Array,
    kernel: Array,
    gamma: Array,
    beta: Array | None,
    bias: Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: Axes = None,
    dot_input_axes: Axes = None,
    kernel_axes: Axes = None,
    quantizer_set: QuantizerSet | None = None,
) -> Array:
    """`kernel` is [hidden, out...]. The split of the norm's output follows from the others, not `dot_input_axes`."""
    linear = _blocks.Linear(jnp.asarray(kernel), bias, chosen(quantizer_set), kernel_axes)
    tokens = _blocks.Tokens(transpose_batch_sequence, layernorm_input_axes)
    norm = _blocks.Norm(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    return _blocks.project(jnp.asarray(x), linear, tokens, norm)[0]
