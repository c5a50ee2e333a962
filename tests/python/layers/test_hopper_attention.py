"""Hopper's attention is as accurate as cuDNN's, and in deterministic mode repeats whatever else the GPU does."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo.pytorch as te
from support.checks import BF16, FP16, assert_same, each, planned_capability

pytestmark = pytest.mark.skipif(planned_capability() != (9, 0), reason="needs a GPU of compute capability 9.0")


def both_passes(attention, tensors, dtype):
    *inputs, dy = (tensor.to(dtype).detach().requires_grad_() for tensor in tensors)
    y = attention(*inputs).reshape(dy.shape)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def random_heads(batch, length, heads, groups, size, dtype):
    return [torch.randn(batch, length, n, size, dtype=dtype, device="cuda") for n in (heads, groups, groups, heads)]


@each("seed", range(12))
def test_errors_are_at_most_half_as_large_again_as_cudnns(seed):
    rng = random.Random(seed)
    size, dtype, groups = (64, 128, 256)[seed % 3], rng.choice([BF16, FP16]), rng.choice([1, 2, 4])
    length, causal, sharpness = 128 * rng.randint(2, 12), rng.random() < 0.7, rng.choice([0.3, 1, 4])
    tensors = random_heads(rng.randint(1, 2), length, 4, groups, size, dtype)
    tensors[0] *= sharpness
    if seed % 4 == 0:  # lowers every score by about 60
        tensors[0][..., 0], tensors[1][..., 0] = -2 * size**0.5, 30

    def by_pytorch(q, k, v):
        with sdpa_kernel(SDPBackend.MATH if q.dtype == torch.float64 else SDPBackend.CUDNN_ATTENTION):
            heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
            y = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=True)
        return y.transpose(1, 2)

    module = te.DotProductAttention(4, size, groups, 0, "bshd", "causal" if causal else "no_mask")
    ours, cudnn = both_passes(module, tensors, dtype), both_passes(by_pytorch, tensors, dtype)
    exact = both_passes(by_pytorch, tensors, torch.float64)
    for name, own, other, wanted in zip(["y", "dq", "dk", "dv"], ours, cudnn, exact, strict=True):
        assert (own - wanted).norm() <= 1.5 * (other - wanted).norm(), name


@each("size", [64, 128, 256])
def test_deterministic_mode_repeats_beside_other_work(size):
    tensors, module = random_heads(2, 3000, 8, 2, size, BF16), te.DotProductAttention(8, size, 2, 0, "bshd")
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
    tensors = random_heads(33, 4096, 128, 1, 128, BF16)
    assert tensors[0][:-1].numel() == 2**31
    module = te.DotProductAttention(128, 128, 1, 0, "bshd", window_size=(100, 0))
    found = [tensor[-1:].clone() for tensor in both_passes(module, tensors, BF16)]
    tensors = [tensor[-1:].clone() for tensor in tensors]
    torch.cuda.empty_cache()
    for among_all, alone in zip(found, both_passes(module, tensors, BF16), strict=True):
        assert (among_all - alone).float().norm() <= torch.finfo(BF16).eps * alone.float().norm()
