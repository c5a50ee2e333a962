"""Times BF16 attention, forward and backward, beside PyTorch's best for each case, and what a new length costs.

Contenders take turns, and the median round counts. One whose results disagree with the baseline's is not timed.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import octavo.pytorch as te
from measure import BF16_BOUND, FP8_BOUND
from octavo.recipe import Float8CurrentScaling

ROUNDS, STEPS = 5, 10

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    """Causal attention in `bshd`."""

    batch: int = 2
    length: int = 4096
    heads: int = 32
    groups: int = 8
    sizes: tuple[int, int] = (128, 128)
    window: int | None = None
    document: int | None = None  # the length of each, which Octavo gets as a boolean mask
    softcap: float | None = None
    bias: bool = False  # a constant one for each head, which PyTorch gets with the causal mask in it
    dropout: float = 0.0
    deterministic: bool = False
    fp8: bool = False

    @property
    def baseline(self) -> str:
        if self.window or self.document or self.softcap:
            return "flex"
        return "flash" if self.deterministic else "cudnn"

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        seen = key <= query
        if self.window:
            seen = seen & (query - key <= self.window)
        return seen & (query // self.document == key // self.document) if self.document else seen

    def draw_bias(self, device: str) -> Tensor | None:
        if not self.bias:
            return None
        shape, generator = (1, self.heads, self.length, self.length), torch.Generator(device).manual_seed(0)
        return torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator)


CASES = {
    "causal": Case(),
    "heads-64": Case(4, 2048, sizes=(64, 64)),
    "long": Case(1, 16384),
    "odd-length": Case(1, 4097),
    "heads-192-128": Case(1, groups=32, sizes=(192, 128)),
    "heads-256": Case(heads=16, sizes=(256, 256)),
    "bias": Case(bias=True),
    "dropout": Case(dropout=0.1),
    "deterministic": Case(deterministic=True),
    "documents": Case(document=700),
    "softcap-window": Case(heads=16, sizes=(256, 256), window=1024, softcap=50.0),
    "fp8_dpa": Case(fp8=True),
}


def by_pytorch(case: Case, device: str) -> Attention:
    bias, places = case.draw_bias(device), torch.arange(case.length, device=device)
    if bias is not None:
        bias.masked_fill_(~case.sees(places[:, None], places), -torch.inf)
    if case.baseline == "flex":
        blocks = create_block_mask(lambda _b, _h, i, j: case.sees(i, j), None, None, case.length, case.length, device)
        flex, cap = torch.compile(flex_attention, dynamic=False), case.softcap
        capped = (lambda score, _b, _h, _i, _j: cap * torch.tanh(score / cap)) if cap else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if case.baseline == "flex":
            y = flex(q, k, v, capped, blocks, enable_gqa=True)
            assert isinstance(y, Tensor)
        else:
            backend = SDPBackend.FLASH_ATTENTION if case.baseline == "flash" else SDPBackend.CUDNN_ATTENTION
            with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
                y = torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, bias, case.dropout, bias is None, enable_gqa=True
                )
        return y.transpose(1, 2)

    return attend


def by_octavo(case: Case, device: str) -> Attention:
    window, places = (case.window, 0) if case.window else None, torch.arange(case.length, device=device)
    hidden = ~case.sees(places[:, None], places)[None, None] if case.document else None
    mask_type, recipe = "arbitrary" if case.document else "causal", Float8CurrentScaling(fp8_dpa=True)
    bias, bias_type = case.draw_bias(device), "post_scale_bias" if case.bias else "no_bias"
    module = te.DotProductAttention(
        case.heads, case.sizes, case.groups, case.dropout, "bshd", mask_type, window, softcap=case.softcap
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with te.autocast(enabled=case.fp8, recipe=recipe):
            y: Tensor = module(q, k, v, hidden, core_attention_bias_type=bias_type, core_attention_bias=bias)
        return y.unflatten(-1, (case.heads, -1))  # type: ignore[no-any-return, no-untyped-call]

    return attend


def random_heads(case: Case, device: str) -> list[Tensor]:
    """q, k, v and the result's gradient."""
    counts, sizes = (case.heads, case.groups, case.groups, case.heads), (case.sizes[0], *case.sizes, case.sizes[1])
    shapes = [(case.batch, case.length, *last) for last in zip(counts, sizes, strict=True)]
    return [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in shapes]


def both_passes(attention: Attention, tensors: list[Tensor]) -> list[Tensor]:
    *inputs, dy = tensors
    y = attention(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy.detach())]


def milliseconds(attention: Attention, tensors: list[Tensor], steps: int) -> float:
    synchronize = getattr(torch, tensors[0].device.type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        both_passes(attention, tensors)
    synchronize()
    return 1e3 * (time.perf_counter() - start) / steps


@contextlib.contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(wanted)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compare(name: str, case: Case, device: str) -> None:
    tensors, attentions = random_heads(case, device), [by_octavo(case, device), by_pytorch(case, device)]
    with determinism(case.deterministic):
        results = [both_passes(attention, tensors) for attention in attentions]
        error = max(float((a - b).float().norm() / b.float().norm()) for a, b in zip(*results, strict=True))
        if not case.dropout and not error <= (FP8_BOUND if case.fp8 else BF16_BOUND):
            raise SystemExit(f"{name}: Octavo and {case.baseline} differ by {error:.3f}")
        rounds = [[milliseconds(attention, tensors, STEPS) for attention in attentions] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"{name:<16}{ours:>8.3f} ms   {case.baseline:<6}{theirs:>8.3f} ms{theirs / ours:>7.2f}x", flush=True)


def new_lengths(name: str, attention: Attention, lengths: Sequence[int], device: str) -> None:
    first, *later = [milliseconds(attention, random_heads(Case(length=length), device), 1) for length in lengths]
    spread = f"median {statistics.median(later):.1f} ms, at most {max(later):.1f}"
    print(f"{name}: first length {first:.0f} ms; {len(later)} new ones, {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    print(torch.cuda.get_device_name() if on_gpu else "CPU, on 16 tokens and without flex attention's cases")
    for name in arguments.cases:
        if on_gpu or CASES[name].baseline != "flex":
            compare(name, CASES[name] if on_gpu else replace(CASES[name], length=16), device)
    for name, make, step in ("pytorch", by_pytorch, 50), ("octavo", by_octavo, 3):
        new_lengths(name, make(Case(), device), range(600, 1000, step) if on_gpu else range(2, 8), device)


if __name__ == "__main__":
    main()
