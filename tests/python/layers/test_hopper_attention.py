"""Hopper's attention is as accurate as cuDNN's, and in deterministic mode repeats whatever else the GPU does."""

import math
import random
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import octavo.pytorch as te
from support.checks import BF16, FP16, assert_same, each, planned_capability

pytestmark = pytest.mark.skipif(planned_capability() != (9, 0), reason="needs a GPU of compute capability 9.0")

SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


def both_passes(attention, tensors, dtype):
    *inputs, dy = (tensor.to(dtype).detach().requires_grad_() for tensor in tensors)
    y = attention(*inputs).reshape(dy.shape)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def random_heads(batch, length, heads, groups, sizes, dtype):
    """q, k, v and the result's gradient."""
    inner = (heads, sizes[0]), (groups, sizes[0]), (groups, sizes[1]), (heads, sizes[1])
    return [torch.randn(batch, length, *each, dtype=dtype, device="cuda") for each in inner]


@each("seed", range(40))
def test_errors_are_at_most_half_as_large_again_as_cudnns(seed):
    rng = random.Random(seed)
    sizes, kind = SIZES[seed % 4], ("causal", "no_mask", "window", "documents", "bias")[seed % 5]
    dtype, groups, length = rng.choice([BF16, FP16]), rng.choice([1, 2, 4]), 128 * rng.randint(2, 12)
    tensors = random_heads(rng.randint(1, 2), length, 4, groups, sizes, dtype)
    tensors[0] *= rng.choice([0.3, 1, 4])
    if seed % 3 == 0:  # lowers every score by about 60
        tensors[0][..., 0], tensors[1][..., 0] = -2 * sizes[0] ** 0.5, 30

    places = torch.arange(length, device="cuda")
    hidden = {
        "window": (places[:, None] < places) | (places[:, None] > places + 100),
        "documents": places[:, None] // 150 != places // 150,
    }.get(kind)
    bias = torch.randn(1, 4, length, length, dtype=dtype, device="cuda") if kind == "bias" else None
    if hidden is not None:
        bias = torch.zeros(1, 1, length, length, dtype=dtype, device="cuda").masked_fill(hidden, -3e4)

    def by_pytorch(q, k, v):
        with sdpa_kernel(SDPBackend.MATH if q.dtype == torch.float64 else SDPBackend.CUDNN_ATTENTION):
            heads, terms = (tensor.transpose(1, 2) for tensor in (q, k, v)), None if bias is None else bias.to(q.dtype)
            y = scaled_dot_product_attention(*heads, terms, is_causal=kind == "causal", enable_gqa=True)
        return y.transpose(1, 2)

    mask_type, window = "causal" if kind in ("causal", "window") else "no_mask", (100, 0) if kind == "window" else None
    arguments = {
        "documents": {"attention_mask": hidden, "attn_mask_type": "arbitrary"},
        "bias": {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias},
    }.get(kind, {})
    module = partial(te.DotProductAttention(4, sizes, groups, 0, "bshd", mask_type, window), **arguments)
    ours, cudnn = both_passes(module, tensors, dtype), both_passes(by_pytorch, tensors, dtype)
    exact = both_passes(by_pytorch, tensors, torch.float64)
    for name, own, other, wanted in zip(["y", "dq", "dk", "dv"], ours, cudnn, exact, strict=True):
        assert (own - wanted).norm() <= 1.5 * (other - wanted).norm(), name


@each("sizes", SIZES)
@each("cause", ["diagonal", "mask", "bias"])
def test_queries_that_see_no_key_give_zeros_and_change_nothing(sizes, cause):
    """There are 200 of them, which is a whole tile and a part of one."""
    q, k, v, dy = random_heads(2, 520, 4, 2, sizes, BF16)
    k, v = k[:, :320], v[:, :320]
    hidden = torch.arange(520, device="cuda")[:, None] - 200 < torch.arange(320, device="cuda")
    bias = torch.zeros(1, 1, 520, 320, dtype=BF16, device="cuda").masked_fill(hidden, -math.inf)
    arguments = {
        "diagonal": {"attn_mask_type": "causal_bottom_right"},
        "mask": {"attn_mask_type": "arbitrary", "attention_mask": hidden},
        "bias": {
            "attn_mask_type": "no_mask",
            "core_attention_bias_type": "post_scale_bias",
            "core_attention_bias": bias,
        },
    }[cause]
    module = te.DotProductAttention(4, sizes, 2, 0, "bshd")
    y, dq, dk, dv = both_passes(partial(module, **arguments), [q, k, v, dy], BF16)
    assert not y[:, :200].any()
    assert not dq[:, :200].any()
    without_them = both_passes(module, [q[:, 200:], k, v, dy[:, 200:]], torch.float32)
    for found, wanted in zip([y[:, 200:], dq[:, 200:], dk, dv], without_them, strict=True):
        assert (found - wanted).norm() <= torch.finfo(BF16).eps * wanted.norm()


@each("sizes", SIZES)
def test_deterministic_mode_repeats_beside_other_work(sizes):
    tensors, module = random_heads(2, 3000, 8, 2, sizes, BF16), te.DotProductAttention(8, sizes, 2, 0, "bshd")
    square, other = torch.randn(1024, 1024, device="cuda"), torch.cuda.Stream()
    torch.use_deterministic_algorithms(True)
    try:
        alone = both_passes(module, tensors, BF16)
        for _ in range(5):
            with torch.cuda.stream(other):
                for _ in range(100):
                    square.sort()
            assert_same(both_passes(module, tensors, BF16), alone)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.cuda.synchronize()


def test_the_end_of_tensors_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of the GPU's memory")
    tensors = random_heads(33, 4096, 128, 1, (128, 128), BF16)
    assert tensors[0][:-1].numel() == 2**31
    module = te.DotProductAttention(128, 128, 1, 0, "bshd", window_size=(100, 0))
    found = [tensor[-1:].clone() for tensor in both_passes(module, tensors, BF16)]
    tensors = [tensor[-1:].clone() for tensor in tensors]
    torch.cuda.empty_cache()
    for among_all, alone in zip(found, both_passes(module, tensors, BF16), strict=True):
        assert (among_all - alone).float().norm() <= torch.finfo(BF16).eps * alone.float().norm()


def test_the_end_of_a_bias_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of the GPU's memory")
    tensors = random_heads(5, 4096, 32, 1, (64, 64), BF16)
    tensors.insert(3, torch.randn(5, 32, 4096, 4096, dtype=BF16, device="cuda"))
    assert tensors[3][:-1].numel() == 2**31
    module = te.DotProductAttention(32, 64, 1, 0, "bshd")

    def attend(q, k, v, bias):
        return module(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)

    found = [tensor[-1:].clone() for tensor in both_passes(attend, tensors, BF16)]
    tensors = [tensor[-1:].clone() for tensor in tensors]
    for among_all, alone in zip(found, both_passes(attend, tensors, BF16), strict=True):
        assert (among_all - alone).float().norm() <= torch.finfo(BF16).eps * alone.float().norm()
