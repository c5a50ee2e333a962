"""Times a whole training step of a model shaped like Llama-3.2-1B, optimizer included, and takes its peak memory.

All contenders have BF16 parameters, a head that is tied to the embedding and not quantized, and PyTorch's fused AdamW.
Plain PyTorch and torchao compile each layer, and the last norm together with the head and the loss.
"""

import argparse
import contextlib
import gc
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo.pytorch as te
from contenders import BASELINE, CONTENDERS, build, why_absent
from layer import count
from plain_layer import EPSILON, Problem, random_problem
from shapes import SHAPES

MODELS = {"1b": (16, 128256), "tiny": (2, 256)}  # Layers and vocabulary, by the layer's shape.
NAMES = [BASELINE, "torchao", "octavo-bf16", "octavo-delayed", "octavo-current", "octavo-block", "octavo-lean"]
WARM_UP_STEPS = 4


def plain_loss(x: Tensor, gamma: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = nn.functional.rms_norm(x, gamma.shape, gamma, EPSILON) @ weight.T
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def make_step(name: str, model: str, problem: Problem, allow_compile: bool) -> Callable[[], Tensor]:
    depth, vocabulary = MODELS[model]
    shape, device = problem.shape, problem.input.device
    layers = [build(CONTENDERS[name], problem, allow_compile) for _ in range(depth)]
    torch.manual_seed(0)
    norm = te.RMSNorm(shape.hidden, EPSILON, dtype=torch.bfloat16, device=device)
    head = te.LinearCrossEntropy(shape.hidden, vocabulary, params_dtype=torch.bfloat16, device=device)
    tokens = torch.randint(vocabulary, (shape.batch, shape.sequence + 1), device=device)
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    parameters = [norm.weight, head.weight, *(each for layer in layers for each in layer.parameters.values())]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    their_loss = torch.compile(plain_loss, dynamic=False) if allow_compile else plain_loss

    def step() -> Tensor:
        x = nn.functional.embedding(inputs, head.weight)
        for layer in layers:
            x = layer.forward(x)
        ours = CONTENDERS[name].package == "octavo"
        loss: Tensor = head(norm(x), targets) if ours else their_loss(x, norm.weight, head.weight, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(step: Callable[[], Tensor], steps: int, problem: Problem) -> dict[str, Any]:
    losses = [float(step()) for _ in range(WARM_UP_STEPS)]
    on_gpu = problem.input.is_cuda
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    losses += torch.stack([step() for _ in range(steps)]).tolist()
    return {
        "tokens_per_second": steps * problem.shape.batch * problem.shape.sequence / (time.perf_counter() - began),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "losses": losses,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=CONTENDERS, default=NAMES)
    add("--steps", type=count, default=10, help="timed steps (default: 10)")
    add("--no-compile", action="store_true", help="skip torch.compile: starts sooner, but the baseline is slower")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="for step.json (default: out)")
    arguments = parser.parse_args(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    on_gpu = torch.cuda.is_available()
    device, model = torch.device("cuda" if on_gpu else "cpu"), "1b" if on_gpu else "tiny"
    problem = random_problem(SHAPES[model], device)
    report: dict[str, Any] = {"hardware": torch.cuda.get_device_name() if on_gpu else "CPU", "model": model}
    print(f"The {model} model on {report['hardware']}\n{'':<16}  tokens/s  peak GiB  first and last loss")
    for name in arguments.contenders:
        if reason := why_absent(CONTENDERS[name], device):
            print(f"{name} is absent: {reason}")
            continue
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu else contextlib.nullcontext():
            row = report[name] = measure(
                make_step(name, model, problem, not arguments.no_compile), arguments.steps, problem
            )
        peak = "-" if row["peak_gib"] is None else f"{row['peak_gib']:.1f}"
        first, *_, last = row["losses"]
        print(f"{name:<16}{row['tokens_per_second']:>10,.0f}{peak:>10}  {first:.3f}, {last:.3f}", flush=True)
        gc.collect()
    (arguments.out / "step.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
