"""The layers of `octavo.jax.flax` for Flax NNX, with the same fields, calls and trees.

A constructor also takes `rngs`, and first the input's size where no field gives it. For delayed scaling, construct the
layers under `autocast`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, nnx
from flax import linen as nn
from jax import Array

from octavo.jax import NVTE_FP8_COLLECTION_NAME, _autocast
from octavo.jax import flax as layers
from octavo.jax.flax import TransformerLayerType
from octavo.jax.flax._variables import ROUNDING_RNG

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "ScalingState",
    "TransformerLayer",
    "TransformerLayerType",
]


class ScalingState(nnx.Variable[Array]):
    """A scale or an amax history of delayed scaling. Its gradient is its next value."""


_COLLECTIONS: dict[str, Any] = {"params": nnx.Param, NVTE_FP8_COLLECTION_NAME: ScalingState, "cache": nnx.Cache}
_RATES = "attention_dropout", "hidden_dropout", "intermediate_dropout", "intermediate_dropout_rate", "drop_path"


class _Group(nnx.Module):
    """The variables of one scope."""

    def _store(self, kind: Any, tree: Mapping[str, Any]) -> None:
        for name, value in tree.items():
            if isinstance(value, Mapping):
                if name not in vars(self):
                    setattr(self, name, _Group())
                getattr(self, name)._store(kind, value)
            elif isinstance(value, nn.Partitioned):
                setattr(self, name, kind(value.value, logical_axes=value.names))
            elif (
                name in vars(self)
                and getattr(self, name).shape == value.shape
                and getattr(self, name).dtype == value.dtype
            ):
                getattr(self, name)[...] = value
            else:
                setattr(self, name, kind(value))

    def _collect(self, kind: Any) -> dict[str, Any]:
        tree = {name: value[...] for name, value in vars(self).items() if isinstance(value, kind)}
        groups = {name: value._collect(kind) for name, value in vars(self).items() if isinstance(value, _Group)}
        return tree | {name: group for name, group in groups.items() if group}


class _Layer(_Group):
    """Holds the variables of a linen module, and applies it."""

    def _create(self, module: Any, rngs: nnx.Rngs, declare: Callable[[core.Scope], object]) -> None:
        self._module = module
        self.deterministic = False
        self._load(core.init(declare)({"params": rngs.params()})[1])
        settings = _autocast.scope.get().settings
        if any(getattr(module, rate, 0) for rate in _RATES) or (settings and settings.recipe.needs_seed()):
            self.rngs = nnx.Rngs(rngs.dropout())

    def _load(self, variables: Mapping[str, Any]) -> None:
        for collection, tree in variables.items():
            self._store(_COLLECTIONS[collection], tree)

    def _apply(self, arguments: tuple[Any, ...], options: dict[str, Any], rngs: nnx.Rngs | None) -> Any:
        variables = {collection: self._collect(kind) for collection, kind in _COLLECTIONS.items()}
        if options.get("decode") and not variables["cache"]:
            raise ValueError(f"{type(self).__name__}: decode needs a cache; call init_cache first")
        keys = {}
        if (rngs := vars(self).get("rngs") if rngs is None else rngs) is not None:
            names = [getattr(self._module, f"{kind}dropout_rng_name", "dropout") for kind in ("", "intermediate_")]
            streams = list(dict.fromkeys([*names, ROUNDING_RNG]))
            keys = dict(zip(streams, jax.random.split(rngs.dropout(), len(streams)), strict=True))
        result, changed = self._module.apply(variables, *arguments, **options, rngs=keys, mutable=["cache"])
        if options.get("decode"):
            self._load(changed)
        return result

    def __call__(self, *arguments: Any, rngs: nnx.Rngs | None = None, **options: Any) -> Any:
        return self._apply(arguments, options, rngs)


class _Dropping(_Layer):
    """`eval()` and `train()` set the default of the keyword `deterministic`."""

    def __call__(self, *arguments: Any, rngs: nnx.Rngs | None = None, **options: Any) -> Any:
        return self._apply(arguments, {"deterministic": self.deterministic} | options, rngs)


class LayerNorm(_Layer):
    def __init__(self, in_features: int, *, rngs: nnx.Rngs, **fields: Any) -> None:
        module = layers.LayerNorm(**fields)
        self._create(module, rngs, lambda scope: module._declare(scope, in_features))


class DenseGeneral(_Layer):
    def __init__(self, in_features: int | tuple[int, ...], features: Any, *, rngs: nnx.Rngs, **fields: Any) -> None:
        module = layers.DenseGeneral(features, **fields)
        self._create(module, rngs, lambda scope: module._declare(scope, in_features))


class LayerNormDenseGeneral(_Layer):
    def __init__(self, in_features: int, features: Any, *, rngs: nnx.Rngs, **fields: Any) -> None:
        module = layers.LayerNormDenseGeneral(features, **fields)
        self._create(module, rngs, lambda scope: module._declare(scope, in_features))


class LayerNormMLP(_Dropping):
    def __init__(self, in_features: int, intermediate_dim: int = 2048, *, rngs: nnx.Rngs, **fields: Any) -> None:
        module = layers.LayerNormMLP(intermediate_dim, **fields)
        self._create(module, rngs, lambda scope: module._declare(scope, in_features))


class DotProductAttention(_Dropping):
    def __init__(self, head_dim: int, num_attention_heads: int, *, rngs: nnx.Rngs, **fields: Any) -> None:
        module = layers.DotProductAttention(head_dim, num_attention_heads, **fields)
        self._create(module, rngs, module._declare)


class RelativePositionBiases(_Layer):
    def __init__(
        self, num_buckets: int, max_distance: int, num_attention_heads: int, *, rngs: nnx.Rngs, **fields: Any
    ) -> None:
        module = layers.RelativePositionBiases(num_buckets, max_distance, num_attention_heads, **fields)
        self._create(module, rngs, module._declare)


class _Caching(_Dropping):
    def _attention(self, scope: core.Scope) -> tuple[layers.MultiHeadAttention, core.Scope]:
        return self._module, scope

    def init_cache(self, input_shape: tuple[int, ...], dtype: Any = jnp.float32) -> None:
        """Makes an empty cache for `decode`, for inputs that together have at most this shape."""

        def declare(scope: core.Scope) -> None:
            module, own = self._attention(scope)
            module._declare_cache(own, input_shape[:2], dtype)

        self._load(core.init(declare)(jax.random.key(0))[1])


class MultiHeadAttention(_Caching):
    """`in_kv_features` makes it cross attention."""

    def __init__(
        self,
        in_features: int,
        head_dim: int,
        num_attention_heads: int,
        *,
        in_kv_features: int | None = None,
        rngs: nnx.Rngs,
        **fields: Any,
    ) -> None:
        module = layers.MultiHeadAttention(head_dim, num_attention_heads, **fields)
        self._create(module, rngs, lambda scope: module._declare(scope, in_features, in_kv_features))


class TransformerLayer(_Caching):
    """`encoded_features` is the size of a decoder's second input, by default `hidden_size`."""

    def __init__(
        self,
        hidden_size: int = 512,
        mlp_hidden_size: int = 2048,
        num_attention_heads: int = 8,
        *,
        encoded_features: int | None = None,
        rngs: nnx.Rngs,
        **fields: Any,
    ) -> None:
        if fields.get("relative_embedding") is not None:
            raise NotImplementedError("TransformerLayer: in NNX, Octavo does not support relative_embedding yet")
        module = layers.TransformerLayer(hidden_size, mlp_hidden_size, num_attention_heads, **fields)

        def declare(scope: core.Scope) -> None:
            module._declare(scope, encoded_features, bias=module._relative_bias(scope, 1, jnp.float32))

        self._create(module, rngs, declare)

    def _attention(self, scope: core.Scope) -> tuple[layers.MultiHeadAttention, core.Scope]:
        module: layers.TransformerLayer = self._module
        return module._self_attention(scope)
