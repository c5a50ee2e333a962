"""Trains the model of train_lm.py with Flax and Optax, with the batch split over all devices.

python examples/train_lm_jax.py --recipe delayed
"""

import argparse
import dataclasses
import math
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import linen as nn
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import octavo.jax as te
from lm import DemoError
from lm.settings import MODELS, RECIPES, Settings
from lm.text import python_text, read_text
from octavo.jax.flax import LayerNorm, TransformerLayer
from octavo.jax.optax import kernel_axes, muon

VOCABULARY = 256
HOLD_OUT_EVERY = 20
REPORTS = 10


class LanguageModel(nn.Module):
    """A Llama-style model over bytes, with FP32 parameters. Only its transformer layers are quantized."""

    settings: Settings

    @nn.compact
    def __call__(self, rows: Array) -> Array:
        """The mean cross entropy over rows of context + 1 bytes, in nats per byte."""
        settings = self.settings
        x = nn.Embed(VOCABULARY, settings.hidden, embedding_init=nn.initializers.normal(1))(rows[:, :-1])
        x = x.astype(jnp.bfloat16)
        for _ in range(settings.layers):
            x = TransformerLayer(
                settings.hidden,
                settings.ffn,
                settings.heads,
                num_gqa_groups=settings.kv_heads,
                layernorm_type="rmsnorm",
                layernorm_epsilon=1e-5,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
                rotary_pos_emb_group_method="alternate",
                scale_attn_logits=True,
                scaled_query_init=False,
            )(x)
        x = LayerNorm(layernorm_type="rmsnorm", epsilon=1e-5)(x)
        logits = nn.Dense(VOCABULARY, use_bias=False, name="head")(x)
        loss: Array = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()
        return loss


def make_optimizer(settings: Settings) -> optax.GradientTransformation:
    peak, warm_up = settings.learning_rate, settings.steps // 10
    rate = optax.warmup_cosine_decay_schedule(peak / (warm_up + 1), peak, warm_up, settings.steps, peak / 20)
    optimizer = optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    if settings.optimizer == "muon":
        optimizer = muon(
            rate,
            adjust_lr_fn="match_rms_adamw",
            matrix_axes=lambda path, x: None if "head" in path else kernel_axes(path, x),
            others=optax.adam(rate, b2=0.95),
        )
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def train(settings: Settings, recipe_name: str, text: bytes) -> tuple[list[float], float]:
    """The loss of each step, and the final one on held-out text."""
    width, devices = settings.context + 1, jax.devices()
    rows = np.frombuffer(text, np.uint8)[: len(text) // width * width].reshape(-1, width)
    held_out, rows = rows[::HOLD_OUT_EVERY], np.delete(rows, np.s_[::HOLD_OUT_EVERY], 0)
    if len(held_out) < settings.batch:
        raise DemoError(f"--text: too short: it needs at least {HOLD_OUT_EVERY * settings.batch * width} bytes")
    mesh = Mesh(devices[: math.gcd(len(devices), settings.batch)], ("data",))
    model, optimizer, recipe = LanguageModel(settings), make_optimizer(settings), RECIPES[recipe_name]()
    generator, key = np.random.default_rng(settings.seed), jax.random.key(settings.seed)

    def batch(source: Any) -> Any:
        chosen = source[generator.choice(len(source), settings.batch, replace=False)].astype(np.int32)
        return jax.device_put(chosen, NamedSharding(mesh, PartitionSpec("data")))

    @jax.jit
    def start(rows: Array) -> tuple[Any, Any]:
        variables = model.init(key, rows)
        return variables, optimizer.init(variables["params"])

    @jax.jit
    def step(variables: Any, state: Any, rows: Array, number: int) -> tuple[Any, Any, Array]:
        rngs = {"sr_rng": jax.random.fold_in(key, number)}
        loss, gradients = jax.value_and_grad(model.apply)(variables, rows, rngs=rngs)
        updates, state = optimizer.update(gradients["params"], state, variables["params"])
        # The gradient of delayed scaling's state is its next value.
        return gradients | {"params": optax.apply_updates(variables["params"], updates)}, state, loss

    with te.autocast(recipe is not None, recipe, te.MeshResource(dp_resource="data")):
        variables, state = start(batch(rows))
        losses, began = [], time.perf_counter()
        for number in range(1, settings.steps + 1):
            variables, state, loss = step(variables, state, batch(rows), number)
            losses.append(loss)
            if number % max(1, settings.steps // REPORTS) == 0:
                if not math.isfinite(loss):
                    raise DemoError(f"the loss is not finite by step {number}")
                print(f"step {number:5}  loss {float(loss):.3f}  {time.perf_counter() - began:6.1f} s", flush=True)
        validate = jax.jit(model.apply)
        count = max(1, min(len(held_out), settings.validation_tokens // settings.context) // settings.batch)
        validation = float(np.mean([validate(variables, batch(held_out)) for _ in range(count)]))
    return [float(loss) for loss in losses], validation


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="tiny")
    parser.add_argument("--recipe", choices=list(RECIPES), default="current")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--steps", type=int, help="by default the model's")
    parser.add_argument("--text", type=Path, help="by default Python's own sources and documentation")
    parser.add_argument("--encoding", help="of the text, if it is not UTF-8 and has no byte-order mark")
    arguments = parser.parse_args()
    settings = dataclasses.replace(MODELS[arguments.model], optimizer=arguments.optimizer)
    if arguments.steps is not None:
        if arguments.steps < 1:
            parser.error(f"--steps must be at least 1, got {arguments.steps}")
        settings = dataclasses.replace(settings, steps=arguments.steps)
    try:
        text = read_text(arguments.text, arguments.encoding) if arguments.text else python_text()
        print(f"validation loss {train(settings, arguments.recipe, text)[1]:.3f} nats per byte")
    except DemoError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
