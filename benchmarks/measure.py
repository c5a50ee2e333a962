"""Measurements of one layer: agreement, memory, time, and where the time goes."""

import gc
import re
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from contenders import Layer

WARM_UP_STEPS = 3
PROFILED_STEPS = 5

# Later steps of a round can find the launch queue full, and would then show the GPU's time as the host's.
HOST_TIMED_STEPS = 3

# Bounds on |result - baseline's| / |baseline's|; unrelated tensors give 1.4. One cast to E4M3 adds about 0.027 and one
# to E5M2 0.053, and up to sixteen casts, four of them to E5M2, lie behind a gradient: 0.14 as a root of squares.
BF16_BOUND = 0.03
FP8_BOUND = 0.25
FP4_BOUND = 0.7  # one cast to E2M1 adds about 0.1, and 0.14 with stochastic rounding


def warm_results(layer: Layer) -> dict[str, torch.Tensor]:
    """What a step computes once the layer is compiled and planned and its delayed scales have settled."""
    for _ in range(WARM_UP_STEPS):
        output = layer.step()
    # The residual passes through unchanged and would hide an error in the rest.
    results = {"output": output.detach().float() - layer.problem.input}
    for name, leaf in {"input": layer.input, **layer.parameters}.items():
        if leaf.grad is None:
            raise RuntimeError(f"{name} received no gradient")
        results[f"gradient of {name}"] = leaf.grad
    layer.clear_gradients()
    return results


def relative_errors(results: dict[str, torch.Tensor], reference: dict[str, torch.Tensor]) -> dict[str, float]:
    norm = torch.linalg.vector_norm
    return {
        name: float(norm(results[name].float() - expected) / norm(expected, dtype=torch.float32))
        for name, expected in reference.items()
    }


def kept_mib(layer: Layer) -> float | None:
    """The GPU memory that a forward keeps for its backward, input and output aside."""
    if not layer.input.is_cuda:
        return None
    gc.collect()
    before = torch.cuda.memory_allocated()
    output = layer.forward(layer.input)
    kept = torch.cuda.memory_allocated() - before - output.nbytes
    torch.autograd.backward(output, layer.problem.output_gradient)
    layer.clear_gradients()
    return kept / 2**20


def time_round(layer: Layer, steps: int) -> tuple[float, list[float]]:
    """Milliseconds per step over one round, and the host's milliseconds in each of the round's first steps."""
    on_gpu = layer.input.is_cuda
    if on_gpu:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        start.record()
    host = []
    for _ in range(steps):
        began = time.perf_counter()
        layer.step()
        host.append(1e3 * (time.perf_counter() - began))
    total = sum(host)
    if on_gpu:
        end.record()
        end.synchronize()
        total = start.elapsed_time(end)
    layer.clear_gradients()
    return total / steps, host[:HOST_TIMED_STEPS]


def short_kernel_name(name: str) -> str:
    """The name without its return type, namespaces and parameters."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", name)
    return re.sub(r"(?<=[\w>])\([^()]*\)$", "", name)


def kernel_times(layer: Layer) -> list[dict[str, Any]]:
    """The calls and microseconds per step of each GPU kernel (on the CPU, of each operator), slowest first."""
    on_gpu = layer.input.is_cuda
    time_round(layer, WARM_UP_STEPS)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        time_round(layer, PROFILED_STEPS)
    rows = [
        {
            "kernel": short_kernel_name(event.key),
            "calls": event.count / PROFILED_STEPS,
            "us": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / PROFILED_STEPS,
        }
        for event in profiler.key_averages()
        if event.device_type.name == layer.input.device.type.upper()
    ]
    return sorted(rows, key=lambda row: -row["us"])
