"""Times causal attention with and without `fp8_dpa`, and what a sequence length costs the first time that it is seen.

The baseline is PyTorch's `scaled_dot_product_attention` on cuDNN, in BF16.
Contenders take turns, and the median round counts.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo.pytorch as te
from octavo.recipe import Float8CurrentScaling

HEADS, GROUPS, SIZE = 32, 8, 128
SHAPES = [(2, 4096), (1, 16384)]  # batch and sequence

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def baseline(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def contenders() -> dict[str, Attention]:
    module, recipe = te.DotProductAttention(HEADS, SIZE, GROUPS, qkv_format="bshd"), Float8CurrentScaling(fp8_dpa=True)
    return {"pytorch": baseline, "octavo": module, "octavo fp8_dpa": te.autocast(recipe=recipe)(module)}


def heads(batch: int, length: int, device: str) -> list[Tensor]:
    shapes = [(batch, length, count, SIZE) for count in (HEADS, GROUPS, GROUPS)]
    return [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in shapes]


def milliseconds(attention: Attention, inputs: list[Tensor], backward: bool, steps: int) -> float:
    synchronize = getattr(torch, inputs[0].device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        y = attention(*inputs)
        if backward:
            torch.autograd.grad(y, inputs, y.detach())
    synchronize()
    return 1e3 * (time.perf_counter() - start) / steps


def steady(attentions: dict[str, Attention], batch: int, length: int, device: str, rounds: int = 5) -> None:
    inputs, steps = heads(batch, length, device), max(3, 40960 // length) if device == "cuda" else 1
    for backward in (False, True):
        times = [
            [milliseconds(each, inputs, backward, steps) for each in attentions.values()] for _ in range(rounds + 1)
        ]
        medians = [statistics.median(column) for column in zip(*times[1:], strict=True)]
        results = ", ".join(f"{name} {median:.3f} ms" for name, median in zip(attentions, medians, strict=True))
        print(f"{batch} x {length}, {'both passes' if backward else 'forward'}: {results}", flush=True)


def new_lengths(name: str, attention: Attention, lengths: Sequence[int], device: str) -> None:
    first, *later = [milliseconds(attention, heads(2, length, device), True, 1) for length in lengths]
    spread = f"median {statistics.median(later):.1f} ms, at most {max(later):.1f}"
    print(f"{name}, both passes: first length {first:.0f} ms; {len(later)} new ones, {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    attentions, varying = contenders(), contenders()["octavo"]
    for name, attention, step in ("pytorch", baseline, 50), ("octavo", varying, 3):
        new_lengths(name, attention, range(600, 1000, step) if device == "cuda" else range(2, 8), device)
    for batch, length in SHAPES if device == "cuda" else [(1, 16)]:
        steady(attentions | {"octavo, varying lengths": varying}, batch, length, device)


if __name__ == "__main__":
    main()
