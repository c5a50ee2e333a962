"""The doctor's test of the JAX front end: a quantized product and attention, forward and backward on each device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.jax._autocast import autocast
from octavo.jax.attention import fused_attn
from octavo.jax.dense import dense

_BOUND = 0.1


def _product(x: Array) -> Array:
    with autocast(True):
        return dense(x[0, :, 0], x[1, :64, 1])


def _attention(x: Array) -> Array:
    return fused_attn([x] * 3, None, None, None, "no_bias", "causal", "bshd_bshd_bshd", "vanilla", 0.02, 0, True)


_CASES: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "JAX, FP8 dense": (_product, lambda x: x[0, :, 0] @ x[1, :64, 1]),
    "JAX, attention": (_attention, lambda x: jax.nn.dot_product_attention(x, x, x, scale=0.02, is_causal=True)),
}


def _both_passes(function: Callable[[Array], Array], x: Array) -> tuple[Array, ...]:
    y, backward = jax.vjp(function, x)
    return y, *backward(y)


def _run(function: Callable[[Array], Array], x: Any, device: Any) -> list[Any]:
    with jax.default_device(device):
        return [np.asarray(found, np.float32) for found in jax.jit(_both_passes, static_argnums=0)(function, x)]


def self_test() -> list[dict[str, Any]]:
    cpu = jax.local_devices(backend="cpu")[0]
    gpus = {f"cuda:{gpu.local_hardware_id}": gpu for gpu in jax.local_devices() if gpu.platform == "gpu"}
    x = np.random.default_rng(0).standard_normal((2, 128, 2, 64)).astype(jnp.bfloat16)
    results = []
    for name, (function, exact) in _CASES.items():
        expected = _run(exact, x.astype(np.float32), cpu)
        for label, device in {"cpu": cpu, **gpus}.items():
            result: dict[str, Any] = {"device": label, "name": name, "error": None, "problem": None}
            results.append(result)
            try:
                pairs = zip(_run(function, x, device), expected, strict=True)
            except RuntimeError as error:
                result["problem"] = str(error)
                continue
            worst = float(np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]))
            if worst <= _BOUND:
                result["error"] = worst
            else:
                result["problem"] = f"{name} on {label} has a relative error of {worst:.2g}, over {_BOUND}."
    return results
