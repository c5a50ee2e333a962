"""Norms, dense layers and the MLP. Each computes in its input's dtype."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.core import Scope
from jax import Array

from octavo import _checks
from octavo.jax import _autocast, _blocks, _transformer, dense
from octavo.jax.flax import _variables
from octavo.jax.flax._variables import Axes, Initializer, Shape, scope_of
from octavo.recipe import Recipe


def as_tuple(value: int | Sequence[int]) -> Shape:
    return tuple(value) if isinstance(value, Sequence) else (value,)


class _NormFields(nn.Module, kw_only=True):
    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)


class LayerNorm(_NormFields):
    """LayerNorm or RMSNorm of the last axis. Parameters: `scale`, and for LayerNorm `ln_bias`."""

    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Any = jnp.float32
    transpose_batch_sequence: bool = False

    @nn.nowrap
    def _declare(self, scope: Scope, size: int) -> _blocks.Norm:
        inits, axes = (self.scale_init, self.bias_init), (self.scale_axes, self.bias_axes)
        return _variables.norm(scope, size, self, self.epsilon, inits, axes)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        norm = self._declare(scope_of(self), x.shape[-1])
        return _blocks.normalize(jnp.asarray(x), norm, _blocks.Tokens(self.transpose_batch_sequence))


class _DenseFields(_variables.Parameters, kw_only=True):
    kernel_init: Initializer | None = None
    enable_low_rank_adaptation: bool = False
    axis: int | Sequence[int] = -1

    @nn.nowrap
    def _dense(self, scope: Scope, inner: Shape, outer: Shape, axes: tuple[Axes, Axes | None]) -> _blocks.Linear:
        init = self.kernel_init or _variables.fan_in("truncated_normal", len(inner), len(inner + outer))
        quantizers = _variables.quantizers(scope)
        return self._linear(scope, (inner, outer), init, axes, self.enable_low_rank_adaptation, quantizers)


class DenseGeneral(_DenseFields):
    """Contracts the input's `axis` with `kernel`, [in..., features...], and adds `bias`."""

    features: int | Sequence[int]
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_axes: Axes = ()
    input_axes: Axes = ()

    @nn.nowrap
    def _declare(self, scope: Scope, sizes: int | Shape) -> _blocks.Linear:
        axes = self.kernel_axes, self.bias_axes if self.use_bias else None
        return self._dense(scope, as_tuple(sizes), as_tuple(self.features), axes)

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        axes = as_tuple(self.axis)
        order = dense._order("DenseGeneral", inputs, axes, True)
        linear = self._declare(scope_of(self), tuple(inputs.shape[axis] for axis in axes))
        tokens = _blocks.Tokens(self.transpose_batch_sequence, dense._permuted(self.input_axes, order))
        return _blocks.project(jnp.transpose(inputs, order), linear, tokens)[0]


class _FusedFields(_DenseFields, _NormFields, kw_only=True):
    enable_layernorm: bool = True
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    use_bias: bool = False
    return_layernorm_output: bool = False
    layernorm_input_axes: Axes | None = None

    @nn.nowrap
    def _norm(self, scope: Scope, size: int) -> _blocks.Norm | None:
        inits, axes = (self.scale_init, self.ln_bias_init), (self.scale_axes, self.ln_bias_axes)
        return _variables.norm(scope, size, self, self.epsilon, inits, axes) if self.enable_layernorm else None

    @nn.nowrap
    def _tokens(self, inputs: Array) -> _blocks.Tokens:
        _checks.require(as_tuple(self.axis) in ((-1,), (inputs.ndim - 1,)), self, "axis", "the last", self.axis)
        return _blocks.Tokens(self.transpose_batch_sequence, self.layernorm_input_axes)


class LayerNormDenseGeneral(_FusedFields):
    """A norm and a dense layer. It gives the result, and the norm's output or None."""

    features: int | Sequence[int]
    kernel_axes: Axes = ()
    bias_axes: Axes = ()
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None

    @nn.nowrap
    def _declare(self, scope: Scope, size: int) -> tuple[_blocks.Norm | None, _blocks.Linear]:
        axes = self.kernel_axes, self.bias_axes if self.use_bias else None
        return self._norm(scope, size), self._dense(scope, (size,), as_tuple(self.features), axes)

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array | None]:
        norm, linear = self._declare(scope_of(self), inputs.shape[-1])
        y, normed = _blocks.project(
            jnp.asarray(inputs), linear, self._tokens(inputs), norm, self.return_layernorm_output
        )
        return y if self.depth_scaling is None else y / self.depth_scaling, normed


class LayerNormMLP(_FusedFields):
    """A norm and an MLP. It gives the result, and the norm's output or None."""

    intermediate_dim: int = 2048
    activations: Sequence[str] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    intermediate_dropout_rate: float = 0.0
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    dot_1_input_axes: Axes | None = None
    dot_2_input_axes: Axes | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"

    @nn.nowrap
    def _declare(self, scope: Scope, size: int, deterministic: bool = True) -> _blocks.Mlp:
        def linear(
            index: int, shapes: tuple[Shape, Shape], init: Initializer, axes: tuple[Axes, Axes]
        ) -> _blocks.Linear:
            quantizers = _variables.quantizers(scope, f"_{index}")
            used = axes[0], axes[1] if self.use_bias else None
            prefix = ("wi_", "wo_")[index]
            return self._linear(scope, shapes, init, used, self.enable_low_rank_adaptation, quantizers, prefix)

        norm = self._norm(scope, size)
        init, count = self.kernel_init or _variables.fan_in("truncated_normal"), len(self.activations)
        first = (size,), (count, self.intermediate_dim)
        fc1 = linear(0, first, _variables.stacked([init] * count), (self.kernel_axes_1, self.bias_axes_1))
        fc2 = linear(1, ((self.intermediate_dim,), (size,)), init, (self.kernel_axes_2, self.bias_axes_2))
        rate, between = 0.0 if deterministic else self.intermediate_dropout_rate, None
        if (key := _variables.dropout_key(scope, self.intermediate_dropout_rng_name, rate)) is not None:
            shared = self.intermediate_hidden_dropout_dims
            between = functools.partial(_transformer.drop, rate=rate, key=key, shared_axes=shared)
        activation = _blocks.Activation(self.activations, self.activation_params)
        return _blocks.Mlp(norm, fc1, activation, fc2, between, (self.ffn1_ckpt_name, self.ffn2_ckpt_name))

    @nn.compact
    def __call__(self, inputs: Array, deterministic: bool = False) -> tuple[Array, Array | None]:
        mlp = self._declare(scope_of(self), inputs.shape[-1], deterministic)
        return mlp(jnp.asarray(inputs), self._tokens(inputs), self.return_layernorm_output)


def make_dot_general_cls(quantization_recipe: Recipe | None) -> type[nn.Module]:
    """A class for the field `dot_general_cls` of Flax's own layers. With None it follows `autocast`."""
    if quantization_recipe is not None:
        _autocast.settings_of("make_dot_general_cls", quantization_recipe)

    class QuantizedDotGeneral(nn.Module):
        @nn.compact
        def __call__(self, *arguments: Any, **options: Any) -> Array:
            quantizers = _variables.quantizers(scope_of(self), recipe=quantization_recipe)
            return dense.dot_general(*arguments, **options, quantizer_set=quantizers)

    return QuantizedDotGeneral
