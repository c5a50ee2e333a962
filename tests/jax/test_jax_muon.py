"""Orthogonalization and Muon, against the singular value decomposition."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
from octavo.jax.optax import muon
from plain import assert_close, normal

SIMPLE = 3.4445, -4.7750, 2.0315
BOUND = 1e-3  # five steps can magnify an error of FP32 500 times


def expected(x):
    u, s, vt = np.linalg.svd(np.float64(x), full_matrices=False)
    s /= np.linalg.norm(s, axis=-1, keepdims=True)
    for _ in range(5):
        s = SIMPLE[0] * s + SIMPLE[1] * s**3 + SIMPLE[2] * s**5
    return u * s[..., None, :] @ vt


def test_each_matrix_is_orthogonalized_whatever_its_size(device):
    x = normal(3, 24, 40) * np.float32([1e-20, 1, 1e20])[:, None, None]
    assert_close(te.orthogonalize(x, coefficients="simple", accurate=True), expected(x), BOUND)
    assert_close(jax.vmap(lambda x: te.orthogonalize(x, 5, [SIMPLE] * 5))(x), expected(x), 0.02)
    with pytest.raises(ValueError, match="no gradient"):
        jax.eval_shape(jax.grad(lambda x: te.orthogonalize(x).sum()), x)


def test_sharded_matrices_are_not_gathered(cpu):
    x, axes = normal(2, 8, 64) * np.float32(1e20), ("a", None, "b")
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    sharded = jax.device_put(x, NamedSharding(mesh, P(*axes)))
    with te.autocast(mesh_resource=te.MeshResource()):
        compiled = (
            jax.jit(lambda x: te.orthogonalize(x, 5, "simple", axes=axes, accurate=True)).lower(sharded).compile()
        )
    assert_close(compiled(sharded), expected(x), BOUND)
    assert "all-gather" not in compiled.as_text() and "all-to-all" not in compiled.as_text()


def test_muon_over_two_steps(device):
    def tree(seed):
        shapes = {"wi_kernel": (8, 2, 32), "wo_kernel": (32, 8), "wi_bias": (2, 32)}
        return {name: nn.Partitioned(normal(*shape, seed=seed), (None,) * len(shape)) for name, shape in shapes.items()}

    optimizer = muon(0.1, 0.5, momentum=0.9, accurate=True, others=optax.sgd(1.0))
    params, update = tree(0), jax.jit(optimizer.update)
    state = update(tree(1), optimizer.init(params), params)[1]
    updates = nn.unbox(update(tree(2), state, params)[0])
    weights, first, second = (nn.unbox(tree(seed)) for seed in range(3))
    direction = {name: 0.9 * (0.09 * first[name] + 0.1 * second[name]) + 0.1 * second[name] for name in first}
    steps = {
        "wi_kernel": 2 * expected(direction["wi_kernel"].swapaxes(0, 1)).swapaxes(0, 1),
        "wo_kernel": expected(direction["wo_kernel"]),
    }
    steps = {name: -0.1 * (step + 0.5 * weights[name]) for name, step in steps.items()}
    assert_close(updates, steps | {"wi_bias": -second["wi_bias"]}, BOUND)
