"""A mesh of four CPU devices gives one device's results, with no collective to spare."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
import plain
from octavo.jax import flax as layers
from octavo.jax.attention import SequenceDescriptor, fused_attn
from octavo.jax.dense import dense
from plain import assert_close, normal

pytestmark = pytest.mark.usefixtures("cpu")

X, DY = normal(4, 32, 64), normal(4, 32, 64, seed=1)
LAYER = layers.TransformerLayer(
    64,
    128,
    8,
    num_gqa_groups=4,
    layernorm_type="rmsnorm",
    hidden_dropout=0.0,
    attention_dropout=0.0,
    mlp_activations=("silu", "linear"),
    enable_relative_embedding=False,
    enable_rotary_pos_emb=True,
    scale_attn_logits=True,
)
RESOURCES = {
    "dp": te.MeshResource(dp_resource="a"),
    "fsdp": te.MeshResource(fsdp_resource="a"),
    "tp": te.MeshResource(tp_resource="a"),
    "tpsp": te.MeshResource(tpsp_resource="a"),
    "cp": te.MeshResource(cp_resource="a"),
    "tp+tpsp": te.MeshResource(tp_resource="a", tpsp_resource="b"),
    "fsdp+tp": te.MeshResource(fsdp_resource="a", tp_resource="b"),
}


def mesh_of(*sizes, kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), sizes), ("a", "b")[: len(sizes)], axis_types=(kind,) * len(sizes))


def collectives(compiled):
    """For each kind, the numbers of elements in its results. XLA may join several into one instruction."""
    found = collections.defaultdict(list)
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        found[kind] += [int(np.prod(eval(f"[{sizes}]"))) for sizes in re.findall(r"\[([\d,]*)\]", results)]
    return {kind: sorted(sizes) for kind, sizes in found.items()}


def step(function):
    def run(variables, x, dy):
        y, backward = jax.vjp(function, variables, x)
        return y, *backward(dy)

    return run


def on_mesh(mesh, run, arguments, specs):
    """The results, laid out like the arguments, and the collectives."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    arguments = jax.device_put(arguments, shardings)
    compiled = jax.jit(run, out_shardings=(shardings[2], *shardings[:2])).lower(*arguments).compile()
    return compiled(*arguments), collectives(compiled)


def run_layer(name, recipe, kind=AxisType.Auto, **fields):
    """The results on the mesh and on one device, and the collectives."""
    layer = LAYER.clone(**fields)
    resource, run = RESOURCES[name], step(layer.apply)
    with te.autocast(recipe is not None, recipe):
        boxed = jax.eval_shape(layer.init, jax.random.key(0), X)
        variables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), nn.unbox(boxed))
        variables["params"] = plain.filled(variables["params"])
        if "fp8_metas" in variables:  # a first step has no history, so each device would measure for itself
            variables["fp8_metas"] = jax.device_get(jax.jit(run)(variables, X, DY)[1]["fp8_metas"])
        expected = jax.jit(run)(variables, X, DY)
    with te.autocast(recipe is not None, recipe, resource):
        specs = nn.logical_to_mesh(nn.get_partition_spec(boxed), layers.extend_logical_axis_rules(()))
        tokens = P(resource.dp_resource or resource.fsdp_resource, resource.tpsp_resource or resource.cp_resource)
        mesh = mesh_of(2, 2, kind=kind) if "+" in name else mesh_of(4, kind=kind)
        return *on_mesh(mesh, run, (variables, X, DY), (specs, tokens, tokens)), expected


KERNELS = [64 * 64, 64 * 128, 128 * 64, 64 * 256]  # out, qkv, fc2, fc1
STREAM = X.size


@pytest.mark.parametrize(
    ("name", "needed"),
    [
        ("dp", {"all-reduce": [64, 64, *KERNELS]}),
        ("fsdp", {"all-gather": KERNELS, "reduce-scatter": [size // 4 for size in KERNELS], "all-reduce": [64, 64]}),
        ("tp", {"all-reduce": [64, 64, *[STREAM] * 4]}),
        ("tpsp", {"all-gather": [STREAM] * 4, "reduce-scatter": [STREAM // 4] * 4, "all-reduce": [64, 64]}),
    ],
)
def test_a_layer_holds_only_the_collectives_that_it_needs(name, needed):
    actual, found, expected = run_layer(name, None)
    assert_close(actual, expected)
    assert found == needed


# A sum in another order can move a value across a rounding boundary, which then moves others. Scales of a device's own
# would round every value anew, for an error of about 0.05.
REROUNDED = 0.01


@pytest.mark.parametrize(("name", "recipe"), [("fsdp+tp", "current"), ("fsdp+tp", "delayed"), ("dp", "mxfp8")])
def test_quantized_layers_match_one_device(name, recipe):
    actual, found, expected = run_layer(name, plain.RECIPES[recipe])
    assert_close(actual, expected, REROUNDED if "tp" in name else plain.FP32_BOUND)
    assert set(found) <= {"all-reduce", "all-gather", "reduce-scatter"}
    assert found.get("all-gather", []) == ([size // 2 for size in KERNELS] if "fsdp" in name else [])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_column_then_row_parallel_dense(kind):
    explicit = kind == AxisType.Explicit

    def two_layers(weights, x):
        last = ((2,), (0,))
        y = dense(x, weights[0], weights[1], last, kernel_axes=None if explicit else (None, "b"))
        return dense(y, weights[2], weights[3], last, kernel_axes=None if explicit else ("b", None))

    arguments = [normal(64, 32), normal(32), normal(32, 64), normal(64)], X, DY
    specs = [P(None, "b"), P("b"), P("b"), P()], P("a"), P("a")
    with te.autocast(True):
        expected = jax.jit(step(two_layers))(*arguments)
    with te.autocast(True, mesh_resource=None if explicit else te.MeshResource("a", "b")):
        actual, found = on_mesh(mesh_of(2, 2, kind=kind), step(two_layers), arguments, specs)
    assert_close(actual, expected)
    assert set(found) == {"all-reduce"} and found["all-reduce"].count(STREAM // 2) == 2


def test_a_layer_on_explicit_axes():
    actual, found, expected = run_layer("fsdp+tp", None, AxisType.Explicit)
    assert_close(actual, expected)
    assert found["all-gather"] == [size // 2 for size in KERNELS]


@pytest.mark.parametrize(("name", "adapted"), [("fsdp", "none"), ("tpsp", "all")])
def test_stacked_kernels_and_adapters_on_explicit_axes(name, adapted):
    fields = {"num_gqa_groups": None, "use_bias": True, "low_rank_adaptation_scope": adapted}
    actual, _, expected = run_layer(name, None, AxisType.Explicit, **fields)
    assert_close(actual, expected)


def test_a_layer_trades_its_part_of_the_sequence_for_heads():
    actual, found, expected = run_layer("cp", None)
    assert_close(actual, expected)
    assert set(found) == {"all-to-all", "all-reduce"} and found["all-reduce"] == [64, 64, *KERNELS]


def test_biases_and_sinks_follow_the_traded_heads():
    actual, _, expected = run_layer("cp", None, enable_relative_embedding=True, softmax_type="learnable")
    assert_close(actual, expected)


def test_tensor_parallelism_over_two_axes():
    actual, _, expected = run_layer("tp+tpsp", None, use_bias=True)
    assert_close(actual, expected)


def test_split_heads_keep_their_softcap():
    actual, _, expected = run_layer("fsdp+tp", None, softcap=0.75)
    assert_close(actual, expected)


def test_packed_attention_is_split_by_rows_and_heads():
    lengths = SequenceDescriptor.from_seqlens(np.array([[3, 20], [32, 0], [1, 1], [9, 9]]))

    def attend(_, x):
        heads = [x.reshape(4, 32, 4, 16)] * 3
        y = fused_attn(heads, None, lengths, None, "no_bias", "padding", "thd_thd_thd", "vanilla", 0.2, 0, True, 2)
        return y.reshape(x.shape)

    with te.autocast(mesh_resource=te.MeshResource("a", "b")):
        actual, found = on_mesh(mesh_of(2, 2), step(attend), ((), X, DY), ((), *[P("a", None, "b")] * 2))
    assert_close(actual, jax.jit(step(attend))((), X, DY))
    assert found == {}


@pytest.mark.filterwarnings("ignore:`with mesh")
def test_devices_draw_their_own_dropout_masks():
    def attend(x):
        key = jax.random.key(0)
        return fused_attn([x] * 3, None, None, key, "no_bias", "no_mask", "bshd_bshd_bshd", "vanilla", 1, 0.5, True)

    with mesh_of(4), te.autocast(mesh_resource=RESOURCES["dp"]):
        y = np.asarray(jax.jit(attend)(jnp.ones((4, 16, 1, 8))))
    assert len({row.tobytes() for row in y}) == 4


def test_an_undescribed_mesh_is_not_silent():
    x = jax.device_put(X[0], NamedSharding(mesh_of(4), P("a")))
    with pytest.warns(UserWarning, match="Pass a MeshResource"):
        assert_close(jax.jit(dense)(x, X[1].T), X[0] @ X[1].T)
    with te.autocast(mesh_resource=te.MeshResource("data")), pytest.raises(ValueError, match="one of the mesh's"):
        jax.jit(dense)(x, X[1].T)


# Each with the sizes of the amaxes that the devices must agree on, and whether they join their column-wise scales.
QUANTIZERS = {
    "tensor": (te.Quantizer(), [1], False),
    "row": (te.Quantizer(scheme="row"), [144], False),
    "int8": (te.Quantizer("int8", "row"), [144], False),
    "block": (te.Quantizer(scheme="block"), [], False),
    "squares": (te.Quantizer(scheme="block", square=True), [], True),
    "mx": (te.Quantizer(scheme="mx"), [], True),
    "mx squares": (te.Quantizer(scheme="mx", square=True), [], True),
    "nv": (te.Quantizer("e2m1", "nv", hadamard=True), [1, 1], True),
    "nv squares": (te.Quantizer("e2m1", "nv", square=True, four_over_six="MSE"), [1, 1], True),
    "nv rows": (te.Quantizer("e2m1", "nv", row_scaled=True), [1], True),
}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantize_is_split_by_rows(name, kind):
    quantizer, amaxes, joins = QUANTIZERS[name]
    x = normal(4, 384, 136) * np.float32([1, 30, 0.1, 5])[:, None, None]

    def run(x):
        quantized = te.quantize(x, quantizer)
        return quantized.parts, quantized.dequantize()

    with te.autocast(mesh_resource=RESOURCES["dp"]):
        sharded = jax.device_put(x, NamedSharding(mesh_of(4, kind=kind), P("a")))
        compiled = jax.jit(run).lower(sharded).compile()
    expected = jax.jit(run)(x)
    assert_close(compiled(sharded), expected, 0)
    found = collectives(compiled)
    assert found.pop("all-reduce", []) == 2 * amaxes  # the scales follow, to leave as one array
    assert sum(map(sum, found.values())) <= (2 * expected[0]["columnwise.block_scales"].size if joins else 0)


@pytest.mark.parametrize("special", [np.inf, np.nan])
@pytest.mark.parametrize("name", ["tensor", "row", "int8", "nv"])
def test_devices_agree_on_scales_when_one_overflows(name, special):
    x = jnp.asarray(normal(512, 32)).at[300, 7].set(special)
    run = jax.jit(lambda x: te.quantize(x, QUANTIZERS[name][0]).parts)
    with te.autocast(mesh_resource=RESOURCES["dp"]):
        actual = run(jax.device_put(x, NamedSharding(mesh_of(4), P("a"))))
    for part, expected in run(x).items():
        np.testing.assert_array_equal(np.float32(actual[part]), np.float32(expected), part)


def test_tensor_parallelism_inside_a_shard_map():
    def product(kernel, x):
        return dense(x, kernel, None, ((2,), (0,)))

    def staged(kernel, x):
        return jax.shard_map(product, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"), axis_names={"a"})(kernel, x)

    mesh, arguments = mesh_of(2, 2), (normal(64, 64), X, DY)
    with te.autocast(mesh_resource=te.MeshResource(tp_resource="b")):
        actual = jax.jit(step(staged))(*arguments)
    assert_close(actual, jax.jit(step(lambda kernel, x: x @ kernel))(*arguments))
