"""Times the decoder layer of layer.py in JAX: against jitted BF16 with cuDNN attention, and against Octavo in PyTorch.

python benchmarks/jax_layer.py [--shape 8b] [--recipes delayed current block]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from importlib import util
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import octavo.jax as te
from octavo import recipe
from octavo.jax.flax import TransformerLayer
from shapes import SHAPES, Shape

EPSILON = 1e-5
FP8_BOUND = 0.25  # as in measure.py
BASELINE = "jax bf16"
RECIPES = {"delayed": recipe.DelayedScaling, "current": recipe.Float8CurrentScaling, "block": recipe.Float8BlockScaling}

Round = Callable[[int], Any]  # runs that many steps, and waits for them


def octavo_layer(shape: Shape) -> TransformerLayer:
    return TransformerLayer(
        shape.hidden,
        shape.ffn,
        shape.heads,
        num_gqa_groups=shape.kv_heads,
        layernorm_type="rmsnorm",
        layernorm_epsilon=EPSILON,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp_activations=("silu", "linear"),
        enable_relative_embedding=False,
        enable_rotary_pos_emb=True,
        rotary_pos_emb_group_method="alternate",
        scale_attn_logits=True,
        scaled_query_init=False,
        dtype=jnp.bfloat16,
    )


def plain_parameters(params: Any) -> dict[str, Array]:
    """Four matrices, so that the baseline joins and reshapes nothing."""
    attention, mlp = params["attention"], params["mlp"]
    parts = [attention[name] for name in ("qkv", "query", "kv") if name in attention]
    hidden = len(mlp["scale"])
    return {
        "attention_norm": parts[0]["scale"],
        "qkv": jnp.concatenate([part["kernel"].reshape(hidden, -1) for part in parts], 1),
        "proj": attention["out"]["kernel"],
        "mlp_norm": mlp["scale"],
        "fc1": mlp["wi_kernel"].reshape(hidden, -1),
        "fc2": mlp["wo_kernel"],
    }


def plain_layer(shape: Shape, weights: dict[str, Array], x: Array) -> Array:
    def norm(x: Array, gain: Array) -> Array:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPSILON) * gain).astype(x.dtype)

    def rotate(heads: Array) -> Array:
        rates = 10000.0 ** -(jnp.arange(0, shape.head_size, 2) / shape.head_size)
        angles = jnp.outer(jnp.arange(shape.sequence), rates)[:, None]
        (u, v), cos, sin = jnp.split(heads, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([u * cos - v * sin, v * cos + u * sin], -1).astype(x.dtype)

    heads = (norm(x, weights["attention_norm"]) @ weights["qkv"]).reshape(*x.shape[:2], -1, shape.head_size)
    q, k, v = jnp.split(heads, [shape.heads, shape.heads + shape.kv_heads], 2)
    on_gpu = jax.default_backend() == "gpu"
    context = jax.nn.dot_product_attention(
        rotate(q), rotate(k), v, is_causal=True, implementation="cudnn" if on_gpu else "xla"
    )
    x = x + context.reshape(x.shape) @ weights["proj"]
    gate, up = jnp.split(norm(x, weights["mlp_norm"]) @ weights["fc1"], 2, -1)
    return x + (jax.nn.silu(gate) * up) @ weights["fc2"]


def jax_round(forward: Callable[[Any, Any, Array], Array], params: Any, state: Any, x: Array, dy: Array) -> Round:
    @jax.jit
    def step(params: Any, state: Any, x: Array, dy: Array) -> tuple[Any, ...]:
        y, backward = jax.vjp(forward, params, state, x)
        return y, *backward(dy)

    def run(steps: int) -> tuple[Any, ...]:
        nonlocal state
        for _ in range(steps):
            y, gradients, state, dx = step(params, state, x, dy)
        return jax.block_until_ready((y, dx, gradients))  # type: ignore[no-untyped-call, no-any-return]

    return run


def pytorch_round(shape: Shape, name: str) -> Round:
    import torch

    import contenders
    from plain_layer import random_problem

    device = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")
    layer = contenders.build(contenders.CONTENDERS[f"octavo-{name}"], random_problem(shape, device), False)

    def run(steps: int) -> None:
        for _ in range(steps):
            layer.step()
        layer.clear_gradients()
        torch.get_device_module(device).synchronize()

    run(3)
    return run


@jax.jit
def largest_error(x: Array, results: Any, expected: Any) -> Array:
    """Over the output without its residual, and all gradients."""

    def parts(y: Array, dx: Array, gradients: Any) -> list[Array]:
        return [y.astype(jnp.float32) - x, *(leaf.astype(jnp.float32) for leaf in jax.tree.leaves((dx, gradients)))]

    pairs = zip(parts(results[0], results[1], plain_parameters(results[2])), parts(*expected), strict=True)
    return jnp.stack([jnp.linalg.norm(got - want) / jnp.linalg.norm(want) for got, want in pairs]).max()


def prepare(shape: Shape, recipes: Sequence[str]) -> dict[str, Round]:
    """The contenders, compiled, warm, and checked against the baseline."""
    x, dy = jax.random.normal(jax.random.key(0), (2, shape.batch, shape.sequence, shape.hidden), jnp.bfloat16)
    layer = octavo_layer(shape)
    with te.autocast(True, recipe.DelayedScaling()):
        variables = nn.unbox(jax.jit(layer.init)(jax.random.key(1), x))
    params = variables.pop("params")
    weights = jax.jit(plain_parameters)(params)
    rounds = {BASELINE: jax_round(lambda weights, _, x: plain_layer(shape, weights, x), weights, {}, x, dy)}
    expected = rounds[BASELINE](1)
    for name in recipes:

        def forward(params: Any, state: Any, x: Array, name: str = name) -> Any:
            with te.autocast(True, RECIPES[name]()):
                return layer.apply({"params": params, **state}, x)

        run = rounds[f"jax {name}"] = jax_round(forward, params, variables if name == "delayed" else {}, x, dy)
        if not (error := float(largest_error(x, run(3), expected))) <= FP8_BOUND:
            raise SystemExit(f"{name} differs from the baseline by {error:.2g}, over {FP8_BOUND}")
        if util.find_spec("torch"):
            rounds[f"pytorch {name}"] = pytorch_round(shape, name)
    return rounds


def measure(rounds: dict[str, Round], count: int, steps: int) -> dict[str, float]:
    """The median milliseconds per step. Contenders take turns, in one order and then in the other."""
    times: dict[str, list[float]] = {name: [] for name in rounds}
    for number in range(count):
        for name in list(rounds)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            rounds[name](steps)
            times[name].append(1e3 * (time.perf_counter() - start) / steps)
    return {name: statistics.median(values) for name, values in times.items()}


def report(times: dict[str, float]) -> str:
    lines = [f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"]
    for name, milliseconds in times.items():
        line = f"{name:<18}{milliseconds:8.2f} ms{times[BASELINE] / milliseconds:7.2f}x"
        if name.startswith("jax") and (other := times.get(name.replace("jax", "pytorch"))):
            line += f"{milliseconds / other - 1:+8.1%} time against PyTorch"
        lines.append(line)
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=[name for name, shape in SHAPES.items() if shape.llama], default="8b")
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10, help="in one round")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    print(report(measure(prepare(shape, arguments.recipes), arguments.rounds, arguments.steps)))


if __name__ == "__main__":
    main()
