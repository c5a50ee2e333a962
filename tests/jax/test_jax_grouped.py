"""Grouped products against one product for each group."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
import plain
from octavo.jax.dense import dense, grouped_dense
from plain import assert_close, assert_matches, normal, with_gradients

SIZES = np.array([5, 0, 16, 7])  # four rows are spare
X, KERNEL, BIAS = normal(32, 16), normal(4, 16, 24), normal(4, 24)


def grouped(x, kernel, bias, **options):
    return grouped_dense(x, kernel, SIZES, bias=bias, **options)


def one_by_one(product):
    def run(x, kernel, bias):
        *runs, spare = jnp.split(x, SIZES.cumsum())
        results = [product(rows, kernel[group]) + bias[group] for group, rows in enumerate(runs)]
        return jnp.concatenate([*results, jnp.zeros((len(spare), kernel.shape[2]))])

    return run


def test_groups_match_plain_jax_under_transformations(device):
    def batched(function):
        return jax.vmap(jax.checkpoint(function), (0, None, None))

    assert_matches(batched(grouped), batched(one_by_one(jnp.matmul)), np.stack([X, -2 * X]), KERNEL, BIAS)


@pytest.mark.parametrize("name", ["current", "block"])
def test_each_group_is_quantized_like_a_dense_layer(device, name):
    with te.autocast(True, plain.RECIPES[name]):
        assert_matches(grouped, one_by_one(dense), X, KERNEL, BIAS, bound=2**-10)  # FP8 tensor cores sum with 13 bits


def test_each_group_has_its_own_delayed_state(device):
    quantizers = te.QuantizerSet.create(plain.RECIPES["delayed"], groups=4)
    step = with_gradients(lambda own, x: grouped(x, KERNEL, None, quantizer_set=own))
    first, (quantizers, _) = step(quantizers, X)
    runs = {
        "x": np.split(X, SIZES.cumsum()),
        "kernel": KERNEL,
        "grad": np.split(normal(32, 24, seed=9), SIZES.cumsum()),
    }
    for name, arrays in runs.items():
        assert quantizers.state[f"{name}_amax_history"][:, -1].tolist() == [abs(x).max(initial=0) for x in arrays[:4]]
    assert (step(quantizers, X)[0] == first).all()
    with pytest.raises(ValueError, match=r"x_scale must be float32\[4, 1\]"):
        step(te.QuantizerSet.create(plain.RECIPES["delayed"]), X)


@pytest.mark.parametrize("axes", [(None, None, "b"), (None, "b", None)], ids=["columns", "rows"])
def test_rows_and_features_are_split(cpu, axes):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"))
    shardings = [NamedSharding(mesh, spec) for spec in (P("a", axes[1]), P(*axes), P(None, axes[2]))]
    arguments = jax.device_put([X, KERNEL, BIAS], shardings)
    with te.autocast(mesh_resource=te.MeshResource("a", "b")):
        compiled = with_gradients(lambda *given: grouped(*given, kernel_axes=axes)).lower(*arguments).compile()
    assert_close(compiled(*arguments), with_gradients(one_by_one(jnp.matmul))(X, KERNEL, BIAS))
    assert "all-gather" not in compiled.as_text()


def test_runs_longer_than_the_input_are_refused(cpu):
    with pytest.raises(Exception, match="counts"):
        grouped_dense(X, KERNEL, 2 * SIZES).block_until_ready()
