"""Context parallelism on four CPU devices gives the results of one device, and of plain attention."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
import plain
from octavo.jax.attention import (
    SequenceDescriptor,
    fused_attn,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from octavo.jax.flax import DotProductAttention, MultiHeadAttention, TransformerLayer
from octavo.recipe import Float8CurrentScaling
from plain import assert_close, normal

pytestmark = pytest.mark.usefixtures("cpu")

LENGTH = 32
PLACES = np.arange(LENGTH)
PADDED = np.int32(PLACES < [[19], [3]])  # segment ids, here and below
PACKED = np.int32([[1] * 5 + [2] * 18 + [0] * 2 + [3] * 6 + [0], [0] * 9 + [4] * 1 + [7] * 22])


def order_of(devices, stripe=None):
    """Where in the text each token of a balanced row is from."""
    chunk = PLACES // (LENGTH // (2 * devices))
    owner = np.minimum(chunk, 2 * devices - 1 - chunk) if stripe is None else PLACES // stripe % devices
    return np.argsort(owner, kind="stable")


@pytest.mark.parametrize(("strategy", "stripe"), [("dual_chunk_swap", None), ("striped", 1), ("striped", 4)])
def test_orders(strategy, stripe):
    x = normal(2, LENGTH, 3)
    balanced = reorder_causal_load_balancing(x, strategy, 4, -2, stripe)
    np.testing.assert_array_equal(balanced, x[:, order_of(4, stripe)])
    np.testing.assert_array_equal(inverse_reorder_causal_load_balancing(balanced, strategy, 4, 1, stripe), x)


def mesh_of(*sizes, kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices("cpu"), sizes), ("cp", "other")[: len(sizes)], axis_types=(kind,) * len(sizes))


def attend(q, k, v, sinks=None, lengths=None, mask="causal", packed=False, bias=None, dropout=0.0, **options):
    options = {
        name if name in ("window_size", "softcap", "stripe_size") else f"context_parallel_{name}": value
        for name, value in options.items()
    }
    types = "no_bias" if bias is None else "post_scale_bias", mask, "thd_thd_thd" if packed else "bshd_bshd_bshd"
    softmax, key = "vanilla" if sinks is None else "learnable", jax.random.key(0)
    return fused_attn(
        (q, k, v), bias, lengths, key, *types, softmax, 0.3, dropout, True, 3, softmax_offset=sinks, **options
    )


def hidden_by(ids, mask="causal", window_size=(-1, -1)):
    (left, right), ahead = window_size, PLACES - PLACES[:, None]
    hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right) | ("causal" in mask) & (ahead > 0)
    if ids is not None:
        hidden = hidden | ((ids[:, :, None] != ids[:, None]) | (ids[:, None] == 0))[:, None]
    return np.broadcast_to(hidden, (2, 1, LENGTH, LENGTH))


def by_ids(ids, order):
    positions = np.array([[(row[:place] == row[place]).sum() for place in PLACES] for row in ids])
    return SequenceDescriptor.from_segment_ids_and_pos(ids[:, order], positions[:, order])


def by_lengths(ids, order):
    if ids is PADDED:
        return SequenceDescriptor.from_seqlens(ids.sum(1))
    offsets = np.array([[0, 5, 25, -1], [9, 10, -1, -1]])
    return SequenceDescriptor.from_seqlens_and_offsets(np.array([[5, 18, 6], [1, 22, -1]]), offsets)


def run(function, q, k, v, sinks, dy, *others):
    y, backward = jax.vjp(lambda *arguments: function(*arguments, *others), q, k, v, sinks)
    return y, *backward(dy)


@functools.partial(jax.jit, static_argnums=0)
def reference(softcap, *arguments):
    def attention(q, k, v, sinks, hidden):
        return plain.attention(q, k, v, 0.3, hidden, sink=sinks[:, None, None], softcap=softcap)

    return run(attention, *arguments)


@functools.partial(jax.jit, static_argnums=0)
def on_one_device(options, *arguments):
    return run(functools.partial(attend, **dict(options)), *arguments)


def check(
    strategy, balanced, mesh=None, groups=4, ids=None, describe=by_ids, stripe=None, manual=False, other=(), **scores
):
    """Compares, and gives the kinds of collectives that move more than the sinks' gradient or the ids."""
    mesh, packed = mesh or mesh_of(4), ids is PACKED
    q, dy, sinks = normal(2, LENGTH, 8, 8), normal(2, LENGTH, 8, 4), normal(8)
    k, v = normal(2, LENGTH, groups, 8, seed=1), normal(2, LENGTH, groups, 4, seed=1)
    options = {"packed": packed, **scores}
    expected = reference(scores.pop("softcap", None), q, k, v, sinks, dy, hidden_by(ids, **scores))
    lengths = None if ids is None else by_lengths(ids, PLACES)
    one = on_one_device(tuple(options.items()), q, k, v, sinks, dy, lengths)

    order = order_of(mesh.shape["cp"], (stripe or 1) if packed else None) if balanced else PLACES
    options |= {"axis": "cp", "strategy": strategy, "causal_load_balanced": balanced, "stripe_size": stripe}
    shared = functools.partial(attend, **options)
    batch, heads = (*other, None, None)[:2]
    spec, of_ids = P(batch, "cp", heads), P(None, "cp") if describe is by_ids else P()
    if manual:
        specs = (*[P(None, "cp")] * 3, P(), of_ids)
        shared = jax.shard_map(shared, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names={"cp"})
    q, k, v, dy = (jax.device_put(x[:, order], NamedSharding(mesh, spec)) for x in (q, k, v, dy))
    lengths = None if ids is None else jax.device_put(describe(ids, order), NamedSharding(mesh, of_ids))
    arguments = q, k, v, jax.device_put(sinks, NamedSharding(mesh, P())), dy, lengths
    with te.autocast(mesh_resource=te.MeshResource(batch, heads, cp_resource="cp")):
        compiled = jax.jit(functools.partial(run, shared)).lower(*arguments).compile()
    *by_token, of_sinks = compiled(*arguments)
    assert all(x.sharding.is_equivalent_to(q.sharding, 4) for x in by_token)
    actual = (*(np.asarray(x)[:, np.argsort(order)] for x in by_token), of_sinks)
    assert_close(actual, expected)
    assert_close(actual, one)
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    return set(re.findall(rf"= \(?f32\[\d+,.*? ({kinds})(?:-start)?\(", compiled.as_text()))


EXCHANGES = {"default": {"all-to-all"}, "all_gather": {"all-gather", "reduce-scatter"}}
CASES = {
    "causal": {},
    "unmasked": {"mask": "no_mask", "softcap": 0.8},
    "window": {"mask": "causal_bottom_right", "window_size": (5, 0)},
    "padded": {"mask": "padding", "ids": PADDED, "describe": by_lengths},
    "padded window": {"mask": "padding", "ids": PADDED, "window_size": (9, 0)},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strategy", EXCHANGES)
def test_balanced_sequences(strategy, name):
    assert check(strategy, True, **CASES[name]) == EXCHANGES[strategy]


@pytest.mark.parametrize(
    ("strategy", "balanced", "options"),
    [
        ("default", False, {"mask": "no_mask", "window_size": (3, 11)}),
        ("all_gather", False, {}),
        ("default", True, {"ids": PACKED, "mask": "padding_causal", "window_size": (6, 0)}),
        ("default", True, {"ids": PACKED, "mask": "padding", "describe": by_lengths, "stripe": 2}),
        ("all_gather", False, {"ids": PACKED, "mask": "padding_causal", "window_size": (6, 0)}),
        ("all_gather", False, {"ids": PACKED, "mask": "padding", "describe": by_lengths}),
    ],
)
def test_other_orders_and_packed_sequences(strategy, balanced, options):
    assert check(strategy, balanced, **options) == EXCHANGES[strategy]


def test_too_few_heads_are_gathered():
    assert check("default", True, mesh_of(2, 2), groups=2, other=P(None, "other")) == EXCHANGES["all_gather"]


@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [
        ("default", AxisType.Auto, {"other": P(None, "other")}),
        ("default", AxisType.Explicit, {"other": P(None, "other")}),
        ("all_gather", AxisType.Explicit, {"other": P("other")}),
        ("default", AxisType.Auto, {"manual": True}),
    ],
)
def test_beside_another_axis(strategy, kind, options):
    if "manual" in options and not jax.config.jax_use_shardy_partitioner:
        pytest.skip("it is refused without Shardy")
    check(strategy, True, mesh_of(2, 2, kind=kind), ids=PADDED, **options)


@pytest.mark.parametrize(("strategy", "ids"), [("default", PACKED), ("all_gather", PADDED)])
def test_inside_a_shard_map(strategy, ids):
    assert check(strategy, True, ids=ids, manual=True) == EXCHANGES[strategy]


@pytest.mark.skipif(not hasattr(jax.config, "jax_use_shardy_partitioner"), reason="Shardy is the only partitioner")
def test_a_partial_shard_map_without_shardy_is_refused():
    def mapped(mesh):
        options = {"mesh": mesh, "in_specs": P(None, "cp"), "out_specs": P(None, "cp"), "axis_names": {"cp"}}
        return jax.jit(jax.shard_map(lambda x: attend(x, x, x, axis="cp"), **options))

    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with te.autocast(mesh_resource=te.MeshResource()):
            with pytest.raises(NotImplementedError, match=r"leaves out the axes \['other'\]. Turn on jax_use_shardy"):
                mapped(mesh_of(2, 2)).trace(X)  # XLA would abort the process
            y = mapped(mesh_of(4, 1))(X)
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)
    assert_close(y, jax.jit(plain.attention)(X, X, X, 0.3, plain.future(LENGTH)))


@pytest.mark.parametrize("kind", ["function", "multihead", "transformer"])
def test_a_shard_of_the_cp_resource_is_not_taken_for_a_sequence(kind):
    def call(x):
        tokens, key = x.reshape(*x.shape[:2], -1), jax.random.key(0)
        if kind == "function":
            return attend(x, x, x)
        if kind == "multihead":
            return MultiHeadAttention(8, 4).init_with_output(key, tokens, tokens, deterministic=True)[0][0]
        return TransformerLayer(32, 32, 4).init_with_output(key, tokens, deterministic=True)[0]

    def mapped(mesh):
        return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=P(None, "cp"), out_specs=P(None, "cp")))

    with te.autocast(mesh_resource=te.MeshResource(cp_resource="cp")):
        with pytest.raises(ValueError, match="Pass context_parallel_axis='cp'"):
            mapped(mesh_of(4)).trace(X)
        assert_close(mapped(mesh_of(1, 4))(X), jax.jit(call)(X))
    with te.autocast(mesh_resource=te.MeshResource()):
        assert_close(mapped(mesh_of(4))(X)[:, : LENGTH // 4], jax.jit(call)(X[:, : LENGTH // 4]))


def on_mesh(function, *arrays, spec=(None, "cp"), sizes=(4,)):
    with te.autocast(mesh_resource=te.MeshResource()):
        return np.asarray(jax.jit(function)(*jax.device_put(arrays, NamedSharding(mesh_of(*sizes), P(*spec)))))


X = normal(2, LENGTH, 4, 8)


@pytest.mark.parametrize(("strategy", "sizes"), [("DEFAULT", (4,)), ("ALL_GATHER", (4,)), ("ring", (1, 4))])
def test_the_module_with_the_sequence_first(strategy, sizes):
    module, order = DotProductAttention(8, 4, scale_factor=0.3, transpose_batch_sequence=True), order_of(sizes[0])
    module = module.clone(
        context_parallel_axis="cp", context_parallel_causal_load_balanced=True, context_parallel_strategy=strategy
    )
    y = on_mesh(lambda x: module.apply({}, x, x, x), X[:, order].swapaxes(0, 1), spec=["cp"], sizes=sizes)
    assert_close(y.swapaxes(0, 1), plain.attention(X, X, X, 0.3, plain.future(LENGTH))[:, order])


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("strategy", EXCHANGES)
def test_no_two_devices_or_chunks_draw_one_dropout_mask(strategy, manual):
    def dropped(v):
        return attend(v * 0, v, v, mask="no_mask", dropout=0.5, axis="cp", strategy=strategy, causal_load_balanced=True)

    if manual:
        dropped = jax.shard_map(dropped, mesh=mesh_of(4), in_specs=P(None, "cp"), out_specs=P(None, "cp"))
    y = on_mesh(dropped, np.broadcast_to(X[:1, :, :1], X.shape))
    assert len(np.unique(y.reshape(-1, 8), axis=0)) == y.size // 8 and 0.5 < y.std() * LENGTH**0.5 < 2


def test_lengths_that_do_not_fit_stay_refused():
    lengths = SequenceDescriptor.from_seqlens(np.array([LENGTH + 1, LENGTH + 1]))
    with pytest.raises(Exception, match="cu_seqlens"):
        on_mesh(lambda x: attend(x, x, x, lengths=lengths, axis="cp", strategy="all_gather"), X)


GATHERED = {"strategy": "all_gather"}
STRIPED = {"packed": True, "causal_load_balanced": True, "lengths": by_lengths(PACKED, None)}
TWO_SIDES = SequenceDescriptor.from_seqlens((np.array([3, 4]), np.array([5, 6])))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strategy": "ring"}, NotImplementedError, "no ring"),
        ({"bias": np.zeros((1, 1, LENGTH, LENGTH), np.float32)}, NotImplementedError, "bias"),
        ({"lengths": plain.future(LENGTH)}, NotImplementedError, "mask"),
        (GATHERED | {"mask": "no_mask", "window_size": (3, -1)}, NotImplementedError, "not causal"),
        (GATHERED | {"mask": "no_mask", "window_size": (-1, 3)}, NotImplementedError, "not causal"),
        (GATHERED | STRIPED, NotImplementedError, "packed sequences that are load-balanced"),
        (GATHERED | {"lengths": TWO_SIDES}, NotImplementedError, "separate lengths"),
        (STRIPED | {"stripe_size": 3}, ValueError, "a multiple of 12"),
        ({"stripe_size": 2, "causal_load_balanced": True}, ValueError, "stripe_size must be None"),
        ({"axis": "data"}, ValueError, "one of the mesh's axes"),
        ({"axis": "", "causal_load_balanced": True}, ValueError, "context_parallel_axis"),
        ({"cut": (28, 28), "causal_load_balanced": True}, ValueError, "a multiple of 8"),
        ({"cut": (16, 32)}, ValueError, "the keys' batch and length"),
    ],
)
def test_all_else_is_refused(options, error, message):
    options = {"axis": "cp"} | options
    queries, keys = options.pop("cut", (LENGTH, LENGTH))
    with pytest.raises(error, match=message):
        on_mesh(lambda q, k: attend(q, k, k, **options), jnp.asarray(X[:, :queries]), X[:, :keys])


@pytest.mark.parametrize("strategy", EXCHANGES)
def test_fp8_attention_rounds_as_on_one_device(strategy):
    alone, order = (lambda x, **options: attend(x, x, x, **options)), order_of(4)
    x, shared = np.clip(X, -2, 2), functools.partial(alone, axis="cp", strategy=strategy, causal_load_balanced=True)
    x[:, :, :, 0] = 2  # so that every share has the same scale
    x = x.astype(jnp.bfloat16)
    with te.autocast(True, Float8CurrentScaling(fp8_dpa=True), te.MeshResource()):
        expected = jax.jit(alone)(x)[:, order]
        y = jax.jit(shared)(jax.device_put(x[:, order], NamedSharding(mesh_of(4), P(None, "cp"))))
    assert_close(y, expected, 2**-9)
    assert np.linalg.norm(np.float32(y) - np.float32(alone(x)[:, order])) > 2**-7 * np.linalg.norm(np.float32(y))
