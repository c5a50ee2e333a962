"""Parameters, delayed-scaling state and Muon's state of format version 1 go on training as they did when stored."""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn

import octavo.jax as te
from octavo.jax.flax import TransformerLayer
from octavo.jax.optax import muon
from plain import RECIPES, assert_close

FIXTURE = Path(__file__).parents[1] / "data" / "jax-state-v1.npz"
LAYER = TransformerLayer(16, 16, 2, num_gqa_groups=1, use_bias=True, mlp_activations=("silu", "linear"))
OPTIMIZER = muon(0.01, accurate=True, others=optax.sgd(0.01, momentum=0.9))


def fresh(x):
    variables = nn.unbox(LAYER.init(jax.random.key(0), x, deterministic=True))
    return variables | {"optimizer": OPTIMIZER.init(variables["params"])}


@jax.jit
def step(state, x):
    def loss(variables):
        return (LAYER.apply(variables, x, deterministic=True) ** 2).mean()

    found = jax.grad(loss)({name: state[name] for name in ("params", "fp8_metas")})
    updates, optimizer = OPTIMIZER.update(found["params"], state["optimizer"], state["params"])
    return found | {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}


def by_name(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def test_stored_state_of_the_first_release_takes_the_same_step(cpu):
    stored = dict(np.load(FIXTURE))
    with te.autocast(True, RECIPES["delayed"]):
        expected = jax.eval_shape(fresh, stored["x"])
        whole = {"x": stored["x"], "before": expected, "after": expected}
        assert {name: x.shape for name, x in by_name(whole).items()} == {name: x.shape for name, x in stored.items()}
        whole = jax.tree.unflatten(jax.tree.structure(whole), [stored[name] for name in by_name(whole)])
        assert_close(step(whole["before"], whole["x"]), whole["after"])
