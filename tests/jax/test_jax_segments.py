"""A layer that tensor parallelism cuts into segments computes what the core makes of the same description."""

import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import octavo.jax as te
import plain
from octavo.jax import _transformer
from octavo.jax import flax as layers
from octavo.jax.attention import SequenceDescriptor
from plain import assert_close, normal

pytestmark = pytest.mark.usefixtures("cpu")

X, DY, MEMORY = normal(4, 6, 16), normal(4, 6, 16, seed=1), normal(4, 5, 8)
LENGTHS, MEMORY_LENGTHS = np.array([6, 3, 5, 1]), np.array([2, 5, 4, 3])
PADDED, MEMORY_PADDED = np.arange(6) >= LENGTHS[:, None], np.arange(5) >= MEMORY_LENGTHS[:, None]
LAYER = layers.TransformerLayer(16, 16, 4, hidden_dropout=0.0, attention_dropout=0.0, enable_relative_embedding=False)
DECODER = {"layer_type": layers.TransformerLayerType.DECODER}
NORMED_RESIDUAL = {"apply_residual_connection_post_layernorm": True}
KEY = jax.random.key(0)


def both_passes(module, inputs, dy, kind=None, **options):
    """The result and all gradients: of one native call, or with a `kind` of axes of segments on a mesh."""
    params = plain.filled(nn.unbox(jax.eval_shape(lambda: module.init(KEY, *inputs)))["params"])

    def apply(params, *inputs):
        y = module.apply({"params": params}, *inputs, **options, rngs={"dropout": KEY})
        return y[0] if isinstance(y, tuple) else y

    def run(dy, *arguments):
        y, backward = jax.vjp(apply, *arguments)
        return y, backward(dy)

    arguments, resource = (dy, params, *inputs), None
    if kind is not None:
        mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("a", "b"), axis_types=(kind, AxisType.Auto))
        batch = P(None, "a") if module.transpose_batch_sequence else P("a")
        shardings = [NamedSharding(mesh, spec) for spec in (batch, P(), *[batch] * len(inputs))]
        arguments, resource = jax.device_put(list(arguments), shardings), te.MeshResource("a", "b")
    with te.autocast(mesh_resource=resource):
        traced = jax.jit(run).trace(*arguments)
    assert (str(traced.jaxpr).count("ffi_call") == 2) == (kind is None)
    return traced.lower().compile()(*arguments)


# Dropout that keeps nothing has the same mask in the core and in JAX.
OPTIONS = {
    "bias and relative positions": {"use_bias": True, "enable_relative_embedding": True, "zero_centered_gamma": True},
    "normed residual": NORMED_RESIDUAL,
    "output norm": {"output_layernorm": True, "fuse_qkv_params": False},
    "decoder": DECODER | {"enable_rotary_pos_emb": True, "num_gqa_groups": 2},
    "decoder with all norms": DECODER | NORMED_RESIDUAL | {"output_layernorm": True, "layernorm_type": "rmsnorm"},
    "sequence first": {"transpose_batch_sequence": True, "window_size": (2, 0), "softmax_type": "learnable"},
    "dropout": DECODER | NORMED_RESIDUAL | {"hidden_dropout": 1.0},
    "drop path": DECODER | {"drop_path": 1.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_segments_agree_with_the_fused_layer(name):
    module = LAYER.clone(**OPTIONS[name])
    x, dy = (array.swapaxes(0, 1) if module.transpose_batch_sequence else array for array in (X, DY))
    inputs = (x, MEMORY) if "layer_type" in OPTIONS[name] else (x,)
    assert_close(both_passes(module, inputs, dy, AxisType.Auto), both_passes(module, inputs, dy))


def test_segments_follow_the_description(monkeypatch):
    in_sequence = both_passes(LAYER, [X], DY)[0]
    side_by_side = functools.partial(_transformer.transformer_layer, parallel=True)
    monkeypatch.setattr(_transformer, "transformer_layer", side_by_side)
    fused = both_passes(LAYER, [X], DY)
    assert not np.allclose(fused[0], in_sequence, atol=0.01)
    assert_close(both_passes(LAYER, [X], DY, AxisType.Auto), fused)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_equal_inputs_are_self_attention_on_a_mesh(kind):
    module = layers.MultiHeadAttention(4, 4, num_gqa_groups=2)
    params = plain.filled(nn.unbox(jax.eval_shape(lambda: module.init(KEY, X, X)))["params"])
    y, _ = both_passes(module, [X, X], DY, kind)
    assert_close(y, plain.multihead(params, X, 4, hidden=plain.future(6)))


def filled_with(value, array, padded):
    return np.where(padded[..., None], np.float32(value), array)


@pytest.mark.parametrize(
    ("by_mask", "sequence_first", "kind"),
    [(False, False, AxisType.Explicit), (False, True, AxisType.Auto), (True, False, AxisType.Auto)],
)
def test_nan_in_padding_counts_as_zero_in_segments(by_mask, sequence_first, kind):
    module = LAYER.clone(**DECODER, transpose_batch_sequence=sequence_first, use_bias=True)
    own, of_memory = map(SequenceDescriptor.from_seqlens, (LENGTHS, (LENGTHS, MEMORY_LENGTHS)))
    if by_mask:
        own, of_memory = PADDED[:, None, None], MEMORY_PADDED[:, None, None]

    def run(value, kind):
        arrays = map(functools.partial(filled_with, value), (X, MEMORY, DY), (PADDED, MEMORY_PADDED, PADDED))
        *inputs, dy = (array.swapaxes(0, 1) if sequence_first else array for array in arrays)
        return both_passes(module, inputs, dy, kind, attention_mask=own, encoder_decoder_mask=of_memory)

    assert_close(run(np.nan, kind), run(0, None))


def test_nan_in_padding_counts_as_zero_in_an_attention_alone():
    module = layers.MultiHeadAttention(4, 4, attn_mask_type="padding")
    lengths = SequenceDescriptor.from_seqlens((LENGTHS, MEMORY_LENGTHS))

    def run(value, kind):
        *inputs, dy = map(functools.partial(filled_with, value), (X, MEMORY, DY), (PADDED, MEMORY_PADDED, PADDED))
        return both_passes(module, inputs, dy, kind, mask=lengths)

    assert_close(run(np.nan, AxisType.Auto), run(0, None))
