"""Octavo for JAX. The layers are in `octavo.jax.flax` and `octavo.jax.nnx`, which need Flax."""

from collections.abc import Mapping as _Mapping
from typing import Any as _Any

from octavo.jax import _jaxlib  # noqa: F401 (it checks JAX before anything else imports that)

# isort: split
from octavo.jax import activation, attention, dense, layernorm, layernorm_dense, layernorm_mlp
from octavo.jax._autocast import MeshResource, autocast, fp8_autocast
from octavo.jax._orthogonalize import orthogonalize
from octavo.jax._quantizers import QuantizedArray, Quantizer, QuantizerSet, noop_quantizer_set, quantize
from octavo.jax._scaling import combine_by_max

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "QuantizedArray",
    "Quantizer",
    "QuantizerSet",
    "activation",
    "attention",
    "autocast",
    "combine_by_max",
    "dense",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "noop_quantizer_set",
    "orthogonalize",
    "quantize",
    "update_collections",
]

NVTE_FP8_COLLECTION_NAME = "fp8_metas"


def update_collections(new: _Mapping[str, _Any], original: _Mapping[str, _Any]) -> _Any:
    """`original`, with the collections that `new` has in place of its own."""
    return type(original)({**original, **new})  # type: ignore[call-arg]


def __getattr__(name: str) -> _Any:
    if name in ("flax", "nnx", "optax"):
        return __import__(f"{__name__}.{name}", fromlist=[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
