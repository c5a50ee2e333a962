"""Orthogonalization and Muon, against the singular value decomposition."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
from octavo.jax.optax import kernel_axes, muon, scale_by_muon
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


def first_step(rule, tree):
    return jax.jit(rule.update)(tree, rule.init(tree), tree)[0]


@pytest.mark.parametrize(
    ("module", "kernel", "bias", "matrices"),
    [
        ("query", (12, 2, 4), None, (12, 8)),
        ("query", (3, 12, 2, 4), None, (3, 12, 8)),
        ("out", (2, 6, 12), None, (12, 12)),
        ("DenseGeneral_0", (12, 2, 4), (2, 4), (12, 8)),
        ("DenseGeneral_0", (2, 4, 12), (12,), (8, 12)),
        ("Conv_0", (3, 4, 8), None, (12, 8)),
        ("stem", (3, 3, 2, 8), None, (18, 8)),
        ("patches", (4, 4, 3, 8), (8,), (48, 8)),
        ("Conv_0", (2, 3, 4, 8), (2, 8), (2, 12, 8)),
        ("layers", (3, 8, 12), (3, 12), (3, 8, 12)),
        ("Dense_0", (3, 8, 12), None, (3, 8, 12)),
        ("experts", (3, 8, 12), None, (3, 8, 12)),
        ("experts", (2, 4, 8, 12), None, (2, 4, 8, 12)),
    ],
)
def test_a_kernel_steps_as_its_true_matrices(cpu, module, kernel, bias, matrices):
    tree = {module: {"kernel": normal(*kernel)} | ({"bias": normal(*bias)} if bias else {})}
    step = first_step(muon(1.0, 0.0, accurate=True), tree)[module]["kernel"]
    gain = max(1, matrices[-1] / matrices[-2]) ** 0.5
    assert_close(step, -gain * expected(tree[module]["kernel"].reshape(matrices)).reshape(kernel), BOUND)


@pytest.mark.parametrize(
    ("module", "shape"),
    [("mix", (12, 2, 4)), ("stem", (3, 4, 8)), ("out", (4, 8, 8)), ("patches", (4, 4, 8, 8)), ("qkv", (12, 3, 4, 8))],
)
def test_a_kernel_in_doubt_is_refused_until_its_axes_are_named(cpu, module, shape):
    tree = {module: {"kernel": normal(*shape)}}
    with pytest.raises(ValueError, match=f"{module}/kernel of shape .* pass matrix_axes"):
        muon().init(tree)
    step = first_step(scale_by_muon(matrix_axes=lambda path, x: (range(1, x.ndim), 0), accurate=True), tree)
    matrix = tree[module]["kernel"].reshape(shape[0], -1)
    gain = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
    assert_close(step[module]["kernel"], gain * expected(matrix).reshape(shape), BOUND)


def test_the_parameters_beside_a_kernel_tell_a_stack_from_a_window(cpu):
    kernel = normal(3, 8, 8)
    tree = {"body": {"mixer": {"kernel": kernel}, "norm": {"scale": normal(3, 8)}}, "final": {"scale": normal(8)}}
    step = first_step(muon(1.0, 0.0, accurate=True), tree)["body"]["mixer"]["kernel"]
    assert_close(step, -expected(kernel), BOUND)
    for beside in {"scale": normal(8)}, {"kernel": kernel}:
        with pytest.raises(ValueError, match="a convolution's kernel"):
            muon().init({"body": {"mixer": {"kernel": kernel}, "next": beside}})


def test_a_scanned_layers_kernels_are_stacks_by_their_names():
    for path in ("attention", "out", "kernel"), ("attention", "query", "kernel"), ("mlp", "wo_kernel"):
        assert kernel_axes(path, np.zeros((3, 8, 8))) == (-2, -1)


@pytest.mark.parametrize("names", [("wo", "kernel"), ("c_proj", "kernel"), ("wo",)])
def test_attentions_last_kernel_is_one_matrix_under_an_mlps_name_too(names):
    assert kernel_axes(("attn", *names), np.zeros((4, 8, 32))) == ((-3, -2), -1)
    assert kernel_axes(("attn", *names), np.zeros((4, 32, 32))) == (-2, -1)
    assert kernel_axes(("experts", *names), np.zeros((4, 8, 32))) == (-2, -1)


def test_flattened_parameters_are_refused(cpu):
    tree = {"kernel": normal(12, 8), "bias": normal(8)}
    with pytest.raises(ValueError, match="around `others` alone"):
        optax.flatten(muon()).init(tree)
    assert_close(first_step(muon(others=optax.flatten(optax.adam(1e-3))), tree), first_step(muon(), tree), 1e-6)


def test_a_shard_inside_shard_map_is_refused(cpu):
    mesh, tree = Mesh(np.array(jax.devices("cpu")), ("a",)), {"kernel": normal(8, 16)}
    step = jax.shard_map(lambda tree: first_step(muon(), tree), mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    with pytest.raises(ValueError, match="only a part of its matrix"):
        jax.eval_shape(step, tree)


WRAPPERS = {
    "apply_if_finite": lambda make: optax.apply_if_finite(make(), 3),
    "inject_hyperparams": lambda make: optax.apply_if_finite(optax.inject_hyperparams(make)(), 3),
    "MultiSteps": lambda make: optax.MultiSteps(make(), 1, should_skip_update_fn=optax.skip_not_finite),
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make()),
    "masked": lambda make: optax.masked(make(), {"kernel": True, "bias": False}),
    "multi_transform": lambda make: optax.multi_transform({0: make(), 1: optax.sgd(1.0)}, {"kernel": 0, "bias": 1}),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_of_optax_take_muon(cpu, wrapper, dtype):
    tree = {"kernel": jnp.asarray(normal(12, 8), dtype), "bias": jnp.ones(8, dtype)}
    step = first_step(WRAPPERS[wrapper](muon), tree)
    kernel = np.float32(tree["kernel"])
    assert {each.dtype for each in step.values()} == {jnp.dtype(dtype)}
    assert_close(np.float32(step["kernel"]), -1e-3 * (expected(kernel) + 0.1 * kernel), 0.02)


def test_injected_settings_take_effect_or_are_refused(cpu):
    tree, later = {"kernel": normal(12, 8)}, {"kernel": normal(12, 8, seed=1)}
    rule = optax.inject_hyperparams(scale_by_muon)(momentum=0.9, accurate=True)
    state = rule.update(tree, rule.init(tree))[1]
    state.hyperparams["momentum"] = jnp.zeros(())
    assert_close(jax.jit(rule.update)(later, state)[0]["kernel"], expected(later["kernel"]), BOUND)
    with pytest.raises(TypeError, match=r"ns_steps .* static_args"):
        first_step(optax.inject_hyperparams(muon)(ns_steps=3), tree)
