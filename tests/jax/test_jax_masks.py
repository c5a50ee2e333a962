"""Masks and lengths apply under every mask type, and masks of another convention do not pass for Octavo's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import octavo.jax as te
import plain
from octavo.jax import flax as layers
from octavo.jax.attention import AttnMaskType, SequenceDescriptor, fused_attn
from octavo.jax.dense import dense
from octavo.recipe import Float8CurrentScaling
from plain import assert_close, assert_matches, normal

QKV, X = [normal(2, 8, 2, 8, seed=seed) for seed in range(3)], normal(2, 8, 16)
QUERY, KEY = np.arange(8)[:, None], np.arange(8)
LENGTHS = np.array([8, 5])
FUTURE, DOCUMENTS, PADDING = plain.future(8), QUERY // 4 != KEY // 4, LENGTHS[:, None, None, None] <= KEY
BOTH_PADDED = PADDING | PADDING.swapaxes(2, 3)
SHORT = np.array([6, 5])[:, None, None, None] <= KEY
TYPES = [kind.value for kind in AttnMaskType]


def functional(qkv, given, kind="no_mask", layout="bshd_bshd_bshd", **options):
    return fused_attn(qkv, None, given, None, "no_bias", kind, layout, "vanilla", 0.3, 0.0, False, **options)


def module(qkv, given, kind="no_mask", **options):
    return layers.DotProductAttention(8, 2, attn_mask_type=kind, scale_factor=0.3).apply({}, *qkv, given, **options)


def assert_fails_visibly(traced, *arguments):
    """On the CPU the core itself raises for the forms that it knows."""
    try:
        result = np.asarray(traced(*arguments))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "attention_mask" in str(error)
    else:
        assert np.isnan(result).all()


@pytest.mark.parametrize("kind", TYPES)
def test_masks_and_lengths_apply_under_every_type(device, kind):
    lengths, future = SequenceDescriptor.from_seqlens(LENGTHS), FUTURE & ("causal" in kind)
    for given, hidden in (DOCUMENTS, DOCUMENTS), (DOCUMENTS.astype(np.uint8), DOCUMENTS), (lengths, BOTH_PADDED):
        for attend in functional, module:
            assert_close(attend(QKV, given, kind), plain.attention(*QKV, 0.3, hidden | future))
    both = module(QKV, lengths, kind, mask=DOCUMENTS)
    assert_close(both, plain.attention(*QKV, 0.3, DOCUMENTS | BOTH_PADDED | future))


def test_packed_sequences_need_no_padding_type(device):
    lengths = SequenceDescriptor.from_seqlens(np.full((2, 2), 4))
    actual = functional(QKV, lengths, "causal", "thd_thd_thd", max_segments_per_seq=2)
    assert_close(actual, plain.attention(*QKV, 0.3, DOCUMENTS | FUTURE))


def test_a_traced_mask_in_a_default_layer(device):
    layer = layers.TransformerLayer(16, 16, 2, enable_relative_embedding=False)
    params = plain.filled(nn.unbox(jax.eval_shape(lambda: layer.init(jax.random.key(0), X)))["params"])

    @jax.jit
    def run(x, mask):
        return layer.apply({"params": params}, x, attention_mask=mask, deterministic=True)

    def apart(x):
        return jnp.concatenate([plain.layer(params, half, 8) for half in jnp.split(x, 2, 1)], 1)

    assert_matches(lambda x: run(x, DOCUMENTS), apart, X)
    assert_fails_visibly(run, X, ~DOCUMENTS)


def test_a_mask_while_decoding(device):
    attention = layers.MultiHeadAttention(8, 2)
    variables = attention.init(jax.random.key(0), X, X, decode=True)
    step = jax.jit(lambda variables, x, mask: attention.apply(variables, x, x, mask, decode=True, mutable="cache"))
    parts = []
    for x in np.split(X, 2, 1):
        (y, _), cache = step(variables, x, DOCUMENTS)
        variables = variables | cache
        parts.append(attention.apply(variables, x, x)[0])
        assert_close(y, parts[-1])


USUAL = {
    "causal": FUTURE,
    "documents": DOCUMENTS,
    "causal documents": DOCUMENTS | FUTURE,
    "window": abs(QUERY - KEY) > 2,
    "keys": PADDING,
    "padding": BOTH_PADDED,
    "padding everywhere": SHORT | SHORT.swapaxes(2, 3),
    "causal padding": SHORT | FUTURE,
    "causal left padding": SHORT[..., ::-1] | FUTURE,
    "nothing": np.zeros((2, 1, 1, 8), bool),
}
UNUSUAL = {
    "left keys": SHORT[..., ::-1],
    "queries": SHORT.swapaxes(2, 3),
    "an empty sequence": np.array([5, 0])[:, None, None, None] <= KEY,
    "all but itself": (QUERY == KEY) | DOCUMENTS | SHORT,
    "strictly causal": (QUERY <= KEY) | SHORT,
    "left keys and right queries": SHORT[..., ::-1] | SHORT.swapaxes(2, 3),
    "random": normal(2, 2, 8, 8) > 0,
}


@pytest.mark.parametrize("name", USUAL | UNUSUAL)
def test_which_masks_are_plainly_inverted(cpu, name):
    mask, traced = (USUAL | UNUSUAL)[name], jax.jit(functional)
    for attend in functional, traced:
        assert_close(attend(QKV, mask), plain.attention(*QKV, 0.3, mask))
    if name in USUAL:
        assert_fails_visibly(traced, QKV, ~mask)
        with pytest.raises(ValueError, match=r"mask.*True keeps"):
            module(QKV, jnp.asarray(~mask))


@pytest.mark.parametrize("mask", [np.float32(~FUTURE), np.where(FUTURE, -np.inf, 0), np.int32(~PADDING)])
@pytest.mark.parametrize("attend", [functional, module])
def test_other_dtypes_are_refused(attend, mask):
    with pytest.raises(ValueError, match=r"mask.* must be boolean"):
        jax.eval_shape(attend, QKV, mask)


def test_a_mask_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    qkv, mask = jax.device_put((QKV, BOTH_PADDED), NamedSharding(mesh, PartitionSpec("data")))
    assert_close(np.asarray(jax.jit(functional)(qkv, mask)), plain.attention(*QKV, 0.3, BOTH_PADDED))


def test_a_recipe_alone_quantizes(device):
    def product(context):
        with context:
            return np.asarray(dense(X[0], X[1].T))

    recipe = Float8CurrentScaling()
    exact, quantized = product(te.autocast()), product(te.autocast(True))
    assert not np.allclose(exact, quantized, rtol=1e-3)
    np.testing.assert_array_equal(product(te.autocast(recipe=recipe)), quantized)
    np.testing.assert_array_equal(product(te.fp8_autocast(fp8_recipe=recipe)), quantized)
    np.testing.assert_array_equal(product(te.autocast(False, recipe)), exact)
