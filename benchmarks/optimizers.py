"""Times Newton-Schulz, Muon and FusedAdam beside PyTorch's. Contenders take turns, and must agree first.

The suite `cast_weights` times whole training steps with that option, beside the same optimizer without it.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch import LayerNormMLP, autocast, get_coefficients, orthogonalize
from octavo.pytorch.optimizers import FusedAdam, Muon
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe

BATCHES = [(32, 2048, 7168), (1, 4096, 14336), (48, 768, 3072), (1, 4096, 4096)]
# Llama 3.2 1B: Q, K, V, the projection, gate, up and down, in each of 16 layers.
LAYER = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
LAYERS = 16
OTHERS = [(128256, 2048)] + [(2048,)] * (2 * LAYERS + 1)
MLPS = {"cuda": (4, 4096, 14336), "cpu": (1, 128, 128)}  # how many, and their sizes: on a GPU, those of Llama 3.1 8B
TOKENS = (256, 8192)  # with the first, moving the weights is most of a step
RECIPES = {"delayed": DelayedScaling(), "current": Float8CurrentScaling(), "block": Float8BlockScaling()}
DTYPES = (torch.float32, torch.bfloat16)
CPU_DIVISOR = 64  # there it only checks itself
ROUND_SECONDS = 0.04
BOUND = 0.1  # the baselines compute in BF16


class Contest(NamedTuple):
    name: str
    baseline: Callable[[], object]
    octavo: Callable[[], object]
    difference: float


def plain_newton_schulz(x: Tensor) -> Tensor:
    x = x / x.norm(dim=(1, 2), keepdim=True)
    for a, b, c in get_coefficients(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def difference(got: Tensor, expected: Tensor) -> float:
    return float((got.detach().float() - expected.detach()).norm() / expected.detach().float().norm())


def fit(size: int, device: torch.device) -> int:
    return size if device.type == "cuda" else size // CPU_DIVISOR


def newton_schulz(device: torch.device) -> Iterator[Contest]:
    for batch, rows, columns in BATCHES:
        x = torch.randn(batch, fit(rows, device), fit(columns, device), dtype=torch.bfloat16, device=device)
        name = f"orthogonalize, {batch} of {x.shape[1]} x {x.shape[2]}"
        baseline, octavo = partial(plain_newton_schulz, x), partial(orthogonalize, x)
        yield Contest(name, baseline, octavo, difference(octavo(), baseline()))


def optimizer_contests(
    name: str,
    kinds: Sequence[Callable[..., torch.optim.Optimizer]],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
) -> Iterator[Contest]:
    for dtype in DTYPES:
        gradients = [torch.randn([fit(size, device) for size in shape], dtype=dtype, device=device) for shape in shapes]
        models = [[nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients] for _ in kinds]
        for model in models:
            for param, gradient in zip(model, gradients, strict=True):
                param.grad = gradient
        baseline, octavo = (kind(model, dtype).step for kind, model in zip(kinds, models, strict=True))
        baseline(), octavo()
        worst = max(map(difference, models[1][: len(LAYER)], models[0]))
        yield Contest(f"{name}, {str(dtype).removeprefix('torch.')}", baseline, octavo, worst)
        del gradients, models, model, baseline, octavo  # FP32 AdamW alone takes 45 GB


def muon(device: torch.device) -> Iterator[Contest]:
    kinds = (lambda model, _: torch.optim.Muon(model), lambda model, _: Muon(model))
    return optimizer_contests("Muon step", kinds, LAYER * LAYERS, device)


def adam(device: torch.device) -> Iterator[Contest]:
    """PyTorch keeps the moments in the parameters' dtype, so Octavo does too."""
    kinds = (
        lambda model, _: torch.optim.AdamW(model, fused=True),
        lambda model, dtype: FusedAdam(model, weight_decay=0.01, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype),
    )
    return optimizer_contests("AdamW step", kinds, LAYER * LAYERS + OTHERS, device)


class Training:
    """Of some MLPs in BF16."""

    def __init__(self, kind: Callable[..., torch.optim.Optimizer], device: torch.device, cast_weights: bool) -> None:
        count, hidden, ffn = MLPS[device.type]
        torch.manual_seed(0)
        options: dict[str, Any] = {"bias": False, "activation": "swiglu", "params_dtype": torch.bfloat16}
        self.layers = [LayerNormMLP(hidden, ffn, **options, device=device) for _ in range(count)]
        self.weights = [weight for layer in self.layers for weight in (layer.fc1_weight, layer.fc2_weight)]
        self.optimizer = kind(self.weights, lr=1e-4, cast_weights=cast_weights)

    def step(self, x: Tensor, recipe: Recipe) -> None:
        y = x
        with autocast(recipe=recipe):
            for layer in self.layers:
                y = layer(y)
        y.backward(x)
        self.optimizer.step()
        self.optimizer.zero_grad()


def cast_weights(device: torch.device) -> Iterator[Contest]:
    for kind, all_tokens in (FusedAdam, TOKENS), (Muon, TOKENS[:1]):
        for (name, recipe), tokens in itertools.product(RECIPES.items(), all_tokens):
            pair = [Training(kind, device, casts) for casts in (False, True)]
            x = torch.randn(fit(tokens, device), MLPS[device.type][1], dtype=torch.bfloat16, device=device)
            baseline, octavo = (partial(training.step, x, recipe) for training in pair)
            for _ in range(5):  # until the copies are written and the calls prepared
                baseline(), octavo()
            worst = max(map(difference, pair[1].weights, pair[0].weights))
            yield Contest(f"{kind.__name__}, {name}, {len(x)} tokens", baseline, octavo, worst)
            del pair, baseline, octavo


SUITES = {"orthogonalize": newton_schulz, "muon": muon, "adam": adam, "cast_weights": cast_weights}


def seconds(work: Callable[[], object], calls: int, device: torch.device) -> float:
    """Per call, with the host's time wherever the device has to wait for it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def medians(contenders: Sequence[Callable[[], object]], rounds: int, device: torch.device) -> list[float]:
    calls = [max(2, round(ROUND_SECONDS / seconds(work, 1, device))) for work in contenders]
    times = [[seconds(*pair, device) for pair in zip(contenders, calls, strict=True)] for _ in range(rounds)]
    return [1e3 * statistics.median(column) for column in zip(*times, strict=True)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    device, status = arguments.device, 0
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", "with PyTorch", torch.__version__)
    print(f"{'':36}{'baseline ms':>12}{'Octavo ms':>12}{'speed':>8}{'difference':>12}")
    for suite in arguments.suites:
        for contest in SUITES[suite](device):
            if contest.difference < BOUND:
                baseline, octavo = medians([contest.baseline, contest.octavo], arguments.rounds, device)
                times = f"{baseline:12.2f}{octavo:12.2f}{baseline / octavo:7.2f}x"
            else:
                times, status = f"{'not timed: the results differ':>32}", 1
            print(f"{contest.name:36}{times}{contest.difference:12.2%}", flush=True)
            del contest
    return status


if __name__ == "__main__":
    sys.exit(main())
