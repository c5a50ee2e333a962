"""A norm and an MLP in one call."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo.jax import _blocks
from octavo.jax._placement import Axes
from octavo.jax._quantizers import QuantizerSet, chosen

__all__ = ["layernorm_mlp"]


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array | None,
    kernels: Sequence[Array],
    biases: Sequence[Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: Axes = None,
    dot_1_input_axes: Axes = None,
    dot_2_input_axes: Axes = None,
    kernel_1_axes: Axes = None,
    kernel_2_axes: Axes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: None = None,
    quantizer_sets: Sequence[QuantizerSet | None] = (None, None),
) -> Array:
    """The kernels are [hidden, len(activation_type), features] and [features, hidden].

    The split of what lies between follows from the others, not from `dot_1_input_axes` and `dot_2_input_axes`.
    """
    _checks.not_yet("layernorm_mlp", collective_op_sets=collective_op_sets)
    for name, pair in ("kernels", kernels), ("biases", biases), ("quantizer_sets", quantizer_sets):
        _checks.require(len(pair) == 2, "layernorm_mlp", f"the number of {name}", "2", len(pair))
    fc1, fc2 = (
        _blocks.Linear(jnp.asarray(kernels[index]), biases[index], chosen(quantizer_sets[index]), axes)
        for index, axes in enumerate((kernel_1_axes, kernel_2_axes))
    )
    norm = _blocks.Norm(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    activation = _blocks.Activation(activation_type, activation_params)
    mlp = _blocks.Mlp(norm, fc1, activation, fc2, checkpoint_names=(ffn1_ckpt_name, ffn2_ckpt_name))
    return mlp(jnp.asarray(x), _blocks.Tokens(transpose_batch_sequence, norm_input_axes))[0]
