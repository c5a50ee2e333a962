"""The state of delayed scaling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import octavo.jax as te
from octavo.jax.dense import dense
from octavo.recipe import DelayedScaling
from plain import assert_close, normal

RECIPE = DelayedScaling(amax_history_len=4)
KERNEL = normal(16, 8)
XS = normal(4, 6, 16) * np.float32([1, 5, 2, 3])[:, None, None]
DYS = normal(4, 6, 8) * np.float32([7, 1, 2, 3])[:, None, None]
LARGEST = {"x": 448, "kernel": 448, "grad": 57344}


def loss(quantizers, x, dy, kernel=KERNEL):
    return (dense(x, kernel, quantizer_set=quantizers) * dy).sum()


@jax.jit
def step(quantizers, x, dy):
    return jax.grad(loss, (0, 1))(quantizers, x, dy)


def assert_holds(quantizers, *steps):
    """`steps` are the inputs and output gradients so far."""
    amaxes = {"x": [x for x, _ in steps], "kernel": [KERNEL] * len(steps), "grad": [dy for _, dy in steps]}
    for name, arrays in amaxes.items():
        seen = [np.abs(array).max() for array in arrays]
        assert quantizers.state[f"{name}_amax_history"].tolist() == [1, *[0, 0, 0, *seen][-3:]]
        assert quantizers.state[f"{name}_scale"].item() == np.float32(LARGEST[name]) / max(seen[-4:])


def test_the_gradient_is_the_next_state(device):
    quantizers, steps = te.QuantizerSet.create(RECIPE), [(XS[n], DYS[n]) for n in (0, 1, 2, 3, 2, 2)]
    for count, given in enumerate(steps, 1):
        quantizers, _ = step(quantizers, *given)
        assert_holds(quantizers, *steps[:count])


def test_an_overflow_leaves_the_history_alone(device):
    before, _ = step(te.QuantizerSet.create(RECIPE), XS[0], DYS[0])
    after, dx = step(before, XS[1], DYS[1] * np.inf)
    assert not np.isfinite(dx).any()
    assert all((after.state[name] == before.state[name]).all() for name in ("grad_scale", "grad_amax_history"))


def _scanned(function, quantizers, xs):
    return jax.lax.map(lambda pair: function(quantizers, *pair), (xs, DYS)).sum()


def _mapped(function, quantizers, xs):
    def local(quantizers, x, dy):
        return jax.lax.psum(function(quantizers, x[0], dy[0]), "x")

    mesh = Mesh(jax.devices("cpu"), ("x",))
    return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P())(quantizers, xs, DYS)


MICROBATCHES = {
    "loop": lambda q, xs: (lambda q: sum(loss(q, xs[n], DYS[n]) for n in range(4)))(te.combine_by_max(q)),
    "scan": lambda q, xs: _scanned(loss, te.combine_by_max(q), xs),
    "remat": lambda q, xs: _scanned(jax.checkpoint(loss), te.combine_by_max(q), xs),
    "vmap": lambda q, xs: jax.vmap(loss, (None, 0, 0))(q, xs, DYS).sum(),
    "shard_map": lambda q, xs: _mapped(loss, q, xs),
}


@pytest.mark.parametrize("name", MICROBATCHES)
def test_microbatches_combine_by_max(device, name):
    if name == "shard_map" and device != "cpu":
        pytest.skip("the mesh is of CPU devices")
    quantizers, _ = step(te.QuantizerSet.create(RECIPE), XS[0], DYS[1])
    quantizers, _ = jax.jit(jax.grad(MICROBATCHES[name], (0, 1)))(quantizers, XS)
    assert_holds(quantizers, (XS[0], DYS[1]), (XS, DYS))


def test_summed_states_are_never_used(device):
    new = te.QuantizerSet.create(RECIPE)
    once, _ = step(new, XS[0], DYS[0])
    summed = jax.tree.map(lambda leaf: 4 * np.asarray(leaf), once)
    assert_close(step(summed, XS[1], DYS[1]), step(new, XS[1], DYS[1]), 0)


def test_the_recipes_own_functions(cpu):
    recipe = DelayedScaling(
        amax_history_len=4,
        amax_compute_algo=lambda history: 2 * history.max(0),
        scaling_factor_compute_algo=lambda amax, scale, largest, recipe: jnp.floor(largest / amax),
    )
    quantizers, _ = step(te.QuantizerSet.create(recipe), XS[0], DYS[0])
    assert quantizers.state["grad_scale"].item() == 57344 // (2 * np.abs(DYS[0]).max())
