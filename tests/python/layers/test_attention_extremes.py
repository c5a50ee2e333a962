"""Attention where cuDNN alone goes wrong: NaN in padding, very negative scores, huge batches and many lengths."""

import math
from functools import partial

import pytest
import torch

import octavo.pytorch as te
from octavo.recipe import Float8CurrentScaling
from support.attention import attention, heads
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, build, check, each, quantized, random
from support.sequences import padding, sums


def both_passes(function, q, k, v, dy):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def assert_near(actual, expected):
    """Two runs of one sum in BF16, whose order may differ, are within a rounding of each other."""
    for one, other in zip(actual, expected, strict=True):
        assert (one.float() - other.float()).norm() <= torch.finfo(BF16).eps * other.float().norm()


@pytest.mark.kernels
@each("dtype,fp8", [(FP32, False), (BF16, False), (BF16, True)])
@each("layout,length", [("bshd", 128), ("sbhd", 100), ("thd", 100)])
@each("value", [math.nan, math.inf])
def test_values_in_padding_and_gaps_reach_no_token(device, dtype, fp8, layout, length, value):
    lengths = [20, 0, 70]
    outside = padding(lengths, length, device).flatten(1)
    outside = {"bshd": outside, "sbhd": outside.T, "thd": outside.flatten()}[layout]
    module = te.DotProductAttention(4, 64, 2, qkv_format=layout)
    module = partial(module, cu_seqlens_q=sums(lengths, device), cu_seqlens_q_padded=sums([length] * 3, device))
    clean = [random((*outside.shape, *rest), dtype, device) for rest in ((4, 64), (2, 64), (2, 64), (256,))]
    spoiled = [tensor.clone().index_put_((outside,), tensor.new_tensor(value)) for tensor in clean]
    with te.autocast(enabled=fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
        assert_near(both_passes(module, *spoiled), both_passes(module, *clean))


@each("dtype", [FP32, BF16])
@each("left", [False, True])
def test_keys_that_a_padding_mask_hides_reach_no_token(device, dtype, left):
    hidden = padding([100, 20], 100, device)
    hidden = hidden.flip(-1) if left else hidden
    module = partial(te.DotProductAttention(2, 64, qkv_format="bshd"), attention_mask=hidden)
    q, k, v, dy = random((4, 2, 100, 2, 64), dtype, device)
    spoiled = [tensor.masked_fill(hidden.view(2, 100, 1, 1), math.nan) for tensor in (k, v)]
    assert_near(both_passes(module, q, *spoiled, dy.flatten(2)), both_passes(module, q, k, v, dy.flatten(2)))


@pytest.mark.kernels
@each("dtype,recipe", [(FP32, "plain"), (BF16, "current")])
@each("kind", ["mask", "thd", "keys", "whole", "whole_decoder", "decoder", "cross"])
def test_nan_in_the_padded_rows_of_a_layer_counts_as_zero(device, dtype, recipe, kind):
    hidden, lengths = padding([5, 16], 16, device), sums([5, 16], device)
    outside = hidden.flatten() if kind == "thd" else hidden.flatten(1).T
    masks = ("attention_mask", "enc_dec_attn_mask")
    options, arguments = {
        "mask": ({"self_attn_mask_type": "padding_causal"}, {"attention_mask": hidden}),
        "thd": ({"attn_input_format": "thd"}, {"cu_seqlens_q": lengths, "cu_seqlens_q_padded": sums([16, 16], device)}),
        "keys": ({}, {"attention_mask": hidden}),
        "whole": ({}, {"attention_mask": hidden | hidden.mT}),
        "whole_decoder": ({"layer_type": "decoder"}, dict.fromkeys(masks, hidden.expand(-1, -1, 16, -1))),
        "decoder": ({"layer_type": "decoder"}, {"cu_seqlens_q": lengths, "cu_seqlens_kv": lengths}),
        "cross": ({"attention_type": "cross"}, {"attention_mask": (hidden, hidden)}),
    }[kind]
    if kind == "cross":
        layer = build(te.MultiheadAttention, 32, 2, dtype=dtype, device=device, attention_dropout=0.0, **options)
    else:
        layer = build(te.TransformerLayer, 32, 48, 2, dtype=dtype, device=device, **NO_DROPOUT, **options)
    tensors = random((3, *outside.shape, 32), dtype, device)

    def run(value):
        x, memory, dy = (tensor.masked_fill(outside[..., None], value).requires_grad_() for tensor in tensors)
        memory = memory if kind in ("decoder", "whole_decoder", "cross") else None
        with quantized(recipe):
            y = layer(x, encoder_output=memory, **arguments)
        leaves = [tensor for tensor in (x, memory, *layer.parameters()) if tensor is not None]
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    assert_near(run(math.nan), run(0))


@each(
    "queries,keys,extra",
    [(64, 64, None), (192, 192, None), (1, 64, None), (1, 128, None), (128, 192, "bias"), (192, 192, "shifted")],
)
def test_very_negative_scores_give_finite_gradients(device, queries, keys, extra):
    q, k, v = heads(BF16, device, queries, keys, 64).values()
    with torch.no_grad():
        q[..., 0], k[..., 0] = -30, 32  # lowers every score by 120, which changes no probability
    module = te.DotProductAttention(4, 64, 2, attn_mask_type="no_mask")
    if extra == "bias":
        bias = q.new_zeros(1, 4, queries, keys)
        module = partial(module, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    elif extra == "shifted":
        module, q = partial(module, window_size=(-1, 150)), q[:128]
    assert all(t.isfinite().all() for t in both_passes(module, q, k, v, random((len(q), 2, 256), BF16, device)))


@each("mask_type", ["no_mask", "causal_bottom_right"])
def test_half_a_tile_of_keys(device, mask_type):
    module = te.DotProductAttention(4, 64, 2, attn_mask_type=mask_type)
    check(module, attention(attn_mask_type=mask_type), heads(BF16, device, 32, 64, 64))


@each("layout,padded", [("bshd", False), ("sbhd", True)])
def test_more_sequences_than_a_grid_has_rows(device, layout, padded):
    if device != "cuda":
        pytest.skip("needs a GPU")
    module, tensors = te.DotProductAttention(1, 16, qkv_format=layout), random((4, 70000, 4, 1, 16), BF16, device)

    def run(part):
        q, k, v, dy = part if layout == "bshd" else part.transpose(1, 2).contiguous()
        lengths = sums([3, 4] * (part.shape[1] // 2), device) if padded else None
        results = both_passes(partial(module, cu_seqlens_q=lengths), q, k, v, dy.flatten(2))
        return [(each if layout == "bshd" else each.transpose(0, 1))[-8192:] for each in results]

    assert_near(run(tensors), run(tensors[:, -8192:]))


def test_a_result_does_not_depend_on_the_lengths_before_it(device):
    running, fresh = (te.DotProductAttention(2, 64, attention_dropout=0.1) for _ in range(2))
    for length in 16, 32, 64, 128, 100:
        running(*random((3, length, 2, 2, 64), BF16, device))
    for length in 256, 90:
        inputs, results = random((3, length, 2, 2, 64), BF16, device), []
        for module in running, fresh:
            torch.manual_seed(1)
            results.append(module(*inputs))
        assert_same(*results)


@pytest.mark.kernels
@each("dtype,size", [(FP32, 32), (BF16, 64), (BF16, 192)])
@each("lowest", [-1e9, None])
@each("kind", ["rows", "left padding"])
@each("length", [136, 128])
def test_a_row_with_a_huge_bias_at_every_key_has_the_gradients_of_its_softmax(
    device, dtype, size, lowest, kind, length
):
    """Its log-sum-exp rounds to the bias. The reference adds in FP32, like an eager attention.

    Only the middle sequence has such rows. Before compute capability 9.0, cuDNN takes the round length.
    """
    is_causal = kind == "left padding"
    bias = torch.zeros(3, 1, 1 if is_causal and length % 64 else length, length, dtype=dtype, device=device)
    (bias if is_causal else bias.mT)[1, ..., :40] = lowest or torch.finfo(dtype).min
    module = te.DotProductAttention(2, size, qkv_format="bshd", attn_mask_type="causal" if is_causal else "no_mask")

    def ours(q, k, v, bias):
        return module(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)

    def plain(q, k, v, bias):
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * size**-0.5 + bias
        later = torch.ones(length, length, dtype=torch.bool, device=device).triu(1) & is_causal
        return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(later, -math.inf).softmax(-1), v).flatten(2)

    *inputs, dy = random((4, 3, length, 2, size), dtype, device)
    results = []
    for function, as_dtype in (ours, dtype), (plain, FP32):
        leaves = [tensor.detach().to(as_dtype).requires_grad_() for tensor in (*inputs, bias)]
        y = function(*leaves)
        results.append((y.detach(), *torch.autograd.grad(y, leaves, dy.flatten(2).to(as_dtype))))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= (2 * torch.finfo(BF16).eps if dtype == BF16 else 1e-5) * expected.norm()
