"""Times expert MLPs, forward and backward, beside PyTorch's BF16 grouped GEMM with a compiled activation.

python benchmarks/experts.py [--shape fine mixtral] [--counts even ragged] [--recipe block] [--profile]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import octavo.pytorch as te
from measure import BF16_BOUND, FP8_BOUND, short_kernel_name
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowScaling, Recipe


class Shape(NamedTuple):
    experts: int
    hidden: int
    ffn: int
    rows: int


SHAPES = {"fine": Shape(128, 2048, 768, 65536), "mixtral": Shape(8, 4096, 14336, 16384), "tiny": Shape(4, 64, 128, 512)}
RECIPES: dict[str, Recipe | None] = {
    "bf16": None,
    "block": Float8BlockScaling(),
    "squares": Float8BlockScaling(square_wgrad_input=True),
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(),
    "row": Float8RowScaling(),
}
BASELINE = "torch._grouped_mm"
Forward = Callable[[Tensor], Tensor]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


class Problem:
    """One set of weights and rows, and the contenders on it. They share the weights' memory."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self.x, self.dy = torch.randn(2, shape.rows, shape.hidden, dtype=torch.bfloat16, device=device)
        self.x.requires_grad_()
        self.counts, self.ends = torch.zeros(2, shape.experts, dtype=torch.int32, device=device)
        self.mlp = te.GroupedMLP(*shape[:3], params_dtype=torch.bfloat16, device=device)
        self.leaves = [self.x, *self.mlp.parameters()]
        self.activation = torch.compile(swiglu, dynamic=False) if device == "cuda" else swiglu
        self.linears = {
            stacked: [self._linear(weight, stacked) for weight in self.mlp.parameters()] for stacked in (True, False)
        }
        self.route("even")

    def _linear(self, stack: Tensor, stacked: bool) -> te.GroupedLinear:
        experts, rows, columns = stack.shape
        layer = te.GroupedLinear(experts, columns, rows, bias=False, single_grouped_weight=stacked, device="meta")
        for name, values in zip(layer.weight_names, [stack.data] if stacked else stack.data, strict=True):
            setattr(layer, name, nn.Parameter(values))
        self.leaves += layer.parameters()
        return layer

    def route(self, counts: str) -> None:
        """Gives every expert as many rows, or sends each row to a random expert."""
        experts, rows = self.shape.experts, self.shape.rows
        drawn = torch.randint(experts, (rows,), generator=torch.Generator().manual_seed(0))
        self.counts.copy_((torch.arange(rows) % experts if counts == "even" else drawn).bincount(minlength=experts))
        self.ends.copy_(self.counts.cumsum(0))

    def baseline(self, x: Tensor) -> Tensor:
        hidden = torch._grouped_mm(x, self.mlp.fc1_weight.mT, self.ends)
        return torch._grouped_mm(self.activation(hidden), self.mlp.fc2_weight.mT, self.ends)

    def contenders(self, recipe: Recipe | None) -> dict[str, Forward]:
        def linears(stacked: bool) -> Forward:
            first, second = self.linears[stacked]
            return lambda x: second(self.activation(first(x, self.counts)), self.counts)

        forwards: dict[str, Forward] = {
            "GroupedMLP": lambda x: self.mlp(x, self.counts),
            "GroupedMLP, cached weights": lambda x: self.mlp(x, self.counts, is_first_microbatch=False),
            "GroupedLinear, stacked": linears(True),
            "GroupedLinear, separate": linears(False),
        }
        quantized = te.autocast(enabled=recipe is not None, recipe=recipe)
        return {BASELINE: self.baseline} | {name: quantized(forward) for name, forward in forwards.items()}

    def step(self, forward: Forward) -> Tensor:
        for leaf in self.leaves:
            leaf.grad = None
        y = forward(self.x)
        torch.autograd.backward(y, self.dy)
        return y.detach()

    def error(self, forward: Forward) -> float:
        """The largest relative distance from the baseline, over the output and the gradients of x and of one expert."""

        def results(function: Forward) -> list[Tensor]:
            y = self.step(function)
            stacks = [leaf.grad[0] for leaf in self.leaves[1:] if leaf.grad is not None and leaf.dim() == 3]
            firsts = [layer.weight0.grad for layer in self.linears[False]]  # type: ignore[union-attr]
            return [each.float() for each in (y, self.x.grad, *(stacks or firsts))]  # type: ignore[union-attr]

        pairs = zip(results(forward), results(self.baseline), strict=True)
        return float(torch.stack([torch.dist(a, b) / b.square().sum().sqrt() for a, b in pairs]).max())

    def milliseconds(self, forward: Forward, steps: int) -> float:
        """A step ahead of the clock lets the host run ahead of the device, as it does in training."""
        self.step(forward)
        if self.device == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
        began = time.perf_counter()
        for _ in range(steps):
            self.step(forward)
        if self.device != "cuda":
            return 1e3 * (time.perf_counter() - began) / steps
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / steps

    def compare(self, contenders: dict[str, Forward], bound: float, rounds: int, steps: int) -> None:
        errors = {name: self.error(forward) for name, forward in contenders.items()}
        times = [{name: self.milliseconds(each, steps) for name, each in contenders.items()} for _ in range(rounds)]
        medians = {name: statistics.median(each[name] for each in times) for name in contenders}
        for name, median in medians.items():
            verdict = f"{medians[BASELINE] / median:.2f}x" if errors[name] <= bound else "WRONG"
            print(f"  {name:<28}{median:8.2f} ms  {verdict}  error {errors[name]:.3f}", flush=True)

    def profile(self, forward: Forward) -> None:
        """Prints the GPU kernels of one step, in order."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            self.milliseconds(forward, 2)
        events = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
        for event in sorted(events, key=lambda event: event.time_range.start)[-(len(events) // 3) :]:
            print(f"  {event.device_time:8.1f} us  {short_kernel_name(event.name)[:110]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["fine", "mixtral"])
    parser.add_argument("--counts", nargs="+", choices=["even", "ragged"], default=["even", "ragged"])
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=["block"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also list GroupedMLP's GPU kernels")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", f"PyTorch {torch.__version__}", sep=", ")
    for shape in arguments.shape:
        problem = Problem(SHAPES[shape], device)
        for counts in arguments.counts:
            problem.route(counts)
            for recipe in arguments.recipe:
                print(f"{SHAPES[shape]}, {counts} counts, {recipe}")
                contenders = problem.contenders(RECIPES[recipe])
                bound = BF16_BOUND if recipe == "bf16" else FP8_BOUND
                problem.compare(contenders, bound, arguments.rounds, arguments.steps)
                if arguments.profile and device == "cuda":
                    problem.profile(contenders["GroupedMLP"])


if __name__ == "__main__":
    main()
