"""Arguments and attributes of the attention layers that are easy to lose on the way to the core."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import octavo.pytorch as te
from support import reference
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, build, each, random
from support.sequences import padding, sums


def layer_on(device, **options):
    torch.manual_seed(1)
    return build(te.TransformerLayer, 32, 48, 2, dtype=FP32, device=device, **NO_DROPOUT, **options)


def test_keys_lie_where_their_queries_do_whichever_tensor_gives_their_lengths(device):
    layer, x = layer_on(device, attn_input_format="thd"), random((12, 32), FP32, device)
    lengths = {name: sums([3, 4], device) for name in ("cu_seqlens_q", "cu_seqlens_kv")}
    out = layer(x, cu_seqlens_q_padded=sums([6, 6], device), **lengths)
    torch.testing.assert_close(out[6:10], layer(x[6:10], cu_seqlens_q=sums([4], device)))


@each("kind", ["square", "row", "vector", "longer keys"])
def test_masks_of_other_shapes_under_a_padding_type(device, kind):
    q, k, v = random((3, 2, 6, 4, 8), FP32, device)
    hidden = padding([6, 4], 6, device)
    future = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    mask = {"square": future, "row": hidden[1, 0], "vector": hidden[1, 0, 0], "longer keys": hidden}[kind]
    q = q[:, :4] if kind == "longer keys" else q
    out = te.DotProductAttention(4, 8, qkv_format="bshd", attn_mask_type="padding")(q, k, v, mask)
    heads = [tensor.transpose(1, 2).double().cpu() for tensor in (q, k, v)]
    expected = F.scaled_dot_product_attention(*heads, ~torch.atleast_2d(mask).cpu()).transpose(1, 2).flatten(2)
    torch.testing.assert_close(out[:, :4].cpu(), expected[:, :4].float())


@each("options", [{"enc_dec_attn_mask_type": "causal_bottom_right"}, {"enc_dec_window_size": (2, 1)}])
def test_a_decoders_lengths_place_the_diagonal_over_a_whole_memory(device, options):
    layer = layer_on(device, layer_type="decoder", **options)
    x, memory = random((6, 2, 32), FP32, device), random((9, 2, 32), FP32, device)
    out = layer(x, encoder_output=memory, cu_seqlens_q=sums([6, 3], device))
    torch.testing.assert_close(out[:3, 1:], layer(x[:3, 1:], encoder_output=memory[:, 1:]))


@each(
    "options",
    [
        {"self_attn_mask_type": "no_mask"},
        {"window_size": (1, 0)},
        {"enc_dec_attn_mask_type": "causal"},
        {"enc_dec_window_size": (1, 1), "enc_dec_bottom_right_diagonal": np.False_},
    ],
)
def test_mask_settings_can_be_assigned(device, options):
    layer = layer_on(device, layer_type="decoder")
    x, memory = random((6, 2, 32), FP32, device), random((9, 2, 32), FP32, device)
    for name, value in options.items():
        setattr(layer, name, value)
    plain = {name: False if value is np.False_ else value for name, value in options.items()}
    expected = layer_on(device, layer_type="decoder", **plain)(x, encoder_output=memory)
    assert_same(layer(x, encoder_output=memory), expected)


def test_numpy_scalars_compile(device):
    torch._dynamo.reset()
    attention = te.DotProductAttention(4, 8, softmax_scale=1 / np.sqrt(5), window_size=(np.int64(2), 0))
    heads = random((3, 6, 2, 4, 8), FP32, device).unbind()
    assert_same(torch.compile(attention, backend="aot_eager", fullgraph=True)(*heads), attention(*heads))


def test_an_interpolation_factor_alone_is_refused():
    with pytest.raises(ValueError, match="pretrained_max_position_embeddings must be given beside"):
        te.RotaryPositionEmbedding(32, seq_len_interpolation_factor=4)


@each("loaded", [True, False])
def test_frequencies_that_were_rounded_elsewhere_are_exact_again(loaded):
    rope = te.RotaryPositionEmbedding(32)
    rounded = rope.inv_freq.to(BF16)
    rounded[1] = 0.25  # the user's own, which stays
    if loaded:
        rope.load_state_dict({"inv_freq": rounded})
    else:
        rope.inv_freq.data = rounded
    expected = reference.angles(4096, dim=32)
    expected[..., 1::16] = torch.arange(4096).view(-1, 1, 1, 1) / 4
    torch.testing.assert_close(rope(4096).cpu().double(), expected, rtol=2**-20, atol=0)


@each("layout", ["sbhd", "bshd", "thd"])
def test_nan_beside_a_caches_new_tokens_stays_out_of_the_scales(device, layout):
    layer = layer_on(device, attn_input_format=layout)
    hidden = padding([5, 2, 0], 5, device).flatten(1)
    outside = {"sbhd": hidden.T, "bshd": hidden, "thd": hidden.flatten()}[layout]
    x = random((*outside.shape, 32), FP32, device)

    @torch.no_grad()
    def prefill(value):
        cache = te.InferenceParams(4, 8, 2, 16, FP32)
        cache.pre_step({"a": 5, "b": 2})
        with te.autocast():
            return layer(x.masked_fill(outside[..., None], value), inference_params=cache)

    assert_same(prefill(torch.nan), prefill(0))


def test_an_autocast_without_a_recipe_compiles(device):
    torch._dynamo.reset()
    layer, x = te.Linear(32, 32, device=device), random((4, 32), FP32, device)

    def function(x):
        with te.autocast():
            return layer(x)

    assert_same(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))
