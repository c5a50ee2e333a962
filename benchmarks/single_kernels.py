"""Times single kernels on a GPU: Octavo's GEMM beside cuBLASLt's, and casts, norms and activations beside a copy.

Where DeepGEMM is installed, it takes part in the block-scaled products.
"""

import argparse
import importlib
import importlib.util
import json
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import octavo.pytorch as te
from measure import BF16_BOUND
from octavo._spec.ops import Quantize
from octavo._spec.quantizers import QuantizerSpec
from octavo.pytorch._bridge import native
from octavo.recipe import Float8BlockScaling
from shapes import GPU_SHAPES, Shape

GEMM_ROUNDS = 12
PROFILED_CALLS = 5
SCHEMES = ("bf16", "tensor", "row", "block", "squares")  # the last is block with square_wgrad_input


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def products(shape: Shape) -> Iterator[tuple[str, int, int, int]]:
    """The layer's twelve GEMMs, each as its kind, rows, columns and depth."""
    tokens, hidden = shape.batch * shape.sequence, shape.hidden
    qkv = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    for outputs, inputs in (qkv, hidden), (hidden, hidden), (2 * shape.ffn, hidden), (hidden, shape.ffn):
        yield from [("fprop", tokens, outputs, inputs), ("dgrad", tokens, inputs, outputs)]
        yield "wgrad", outputs, inputs, tokens


def gemm_call(scheme: str, kind: str, m: int, n: int, k: int) -> tuple[str, dict[str, Tensor]]:
    """The options and inputs of a product, with the formats that the recipe of that scheme gives it."""
    if scheme == "bf16":
        a = normal(k, m).T if kind == "wgrad" else normal(m, k)
        return "", {"a": a, "b": normal(n, k) if kind == "fprop" else normal(k, n).T}
    options, inputs = ["dtype=bfloat16"], {}
    scheme, squares = scheme.replace("squares", "block"), scheme == "squares"
    for name, rows in ("a", m), ("b", n):
        wide_range = scheme == "tensor" and name == "a" and kind != "fprop"
        square, power_of_two = scheme == "block" and name == "b" and (squares or kind != "wgrad"), scheme == "block"
        quantizer = QuantizerSpec("e5m2" if wide_range else "e4m3", scheme, square, power_of_two)
        decoding = [f"scheme={scheme}", f"power_of_two={power_of_two:d}", *["square=1"] * square]
        for part, tensor in native.quantize(Quantize(quantizer, columnwise=False), {"x": normal(rows, k)}).items():
            inputs[part.replace("rowwise_", f"{name}.").replace("rowwise", name)] = tensor
        options += [f"{name}.{option}" for option in (*decoding, f"rows={rows}")]
    return " ".join(options), inputs


def deepgemm_call(options: str, inputs: dict[str, Tensor]) -> Callable[[], object]:
    """The same block-scaled product, checked. Without squares DeepGEMM can only add it to FP32, which costs it time."""
    multiply = partial(importlib.import_module("deep_gemm").fp8_gemm_nt, compiled_dims="nk")
    (expected,) = native.run("gemm", options, inputs)
    a, b, b_scales = (inputs["a"], inputs["a.block_scales"].T), inputs["b"], inputs["b.block_scales"]
    if "b.square=1" in options:
        d = torch.zeros_like(expected)
        call = partial(multiply, a, (b, b_scales[:, : len(inputs["a.block_scales"])].contiguous()), d)
    else:
        d = torch.zeros_like(expected, dtype=torch.float32)
        call = partial(multiply, a, (b, b_scales.T), d, c=d, recipe=(1, 1, 128))
    call()
    if not torch.dist(d.float(), expected.float()) <= BF16_BOUND * expected.float().square().sum().sqrt():
        raise RuntimeError(f"DeepGEMM disagrees on {options}")
    return call


def time_gemms(shape: Shape, scheme: str) -> dict[str, dict[str, float]]:
    """Microseconds by product and library. The calls are shuffled, so that all see the same clock."""
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    for number, (kind, m, n, k) in enumerate(products(shape)):
        options, inputs = gemm_call(scheme, kind, m, n, k)
        name = f"{('qkv', 'proj', 'fc1', 'fc2')[number // 3]} {kind}"
        for library in ("octavo", "cublaslt"):
            calls[name, library] = partial(native.run, "gemm", f"{options} prefer={library}", inputs)
        whole_blocks = shape.batch * shape.sequence % 128 == 0
        if scheme in ("block", "squares") and whole_blocks and importlib.util.find_spec("deep_gemm"):
            calls[name, "deepgemm"] = deepgemm_call(options, inputs)
    events: dict[tuple[str, str], list[list[Any]]] = {key: [] for key in calls}
    for _ in range(GEMM_ROUNDS):
        for key in random.sample(list(calls), len(calls)):
            events[key].append(pair := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
            pair[0].record()
            calls[key]()
            pair[1].record()
    torch.cuda.synchronize()
    times: dict[str, dict[str, float]] = {}
    for (name, library), pairs in events.items():
        times.setdefault(name, {})[library] = 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs[2:])
    return times


def kernel_us(call: Callable[[], object], kernel: str) -> float:
    """The microseconds per call of the kernels with this in their name, none of whose input is in the L2 cache."""
    other = normal(2**26)
    call()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(PROFILED_CALLS):
            other.amax()
            call()
        torch.cuda.synchronize()
    total: float = sum(event.self_device_time_total for event in profiler.key_averages() if kernel in event.key)
    return total / PROFILED_CALLS


def memory_bound(shape: Shape) -> Iterator[tuple[str, Callable[[], object], str, int]]:
    """Each case's name, its call, a part of its kernel's name, and the bytes that it must read and write."""
    tokens = shape.batch * shape.sequence
    x, gamma, hidden = normal(tokens, shape.hidden), normal(shape.hidden), normal(tokens, 2 * shape.ffn)
    weight = normal(2 * shape.ffn, shape.hidden)
    mlp = te.LayerNormMLP(shape.hidden, shape.ffn, bias=False, activation="swiglu", params_dtype=torch.bfloat16)

    def train(recipe: Any) -> None:
        with te.autocast(recipe=recipe):
            y = mlp(x.detach().requires_grad_())
        y.backward(x)

    yield "copy", partial(torch.empty_like(hidden).copy_, hidden), "Memcpy", 4 * hidden.numel()
    for scheme in ("tensor", "block"):
        known = {"scale": torch.full((1,), 16.0, device="cuda")} if scheme == "tensor" else {}

        def op(name: str, options: str, scheme: str = scheme, known: Any = known, **inputs: Tensor) -> Any:
            return partial(native.run, name, f"format=e4m3 scheme={scheme} {options}", inputs | known)

        yield f"{scheme}: cast, both layouts", op("quantize", "", x=x), "octavo", 4 * x.numel()
        yield f"{scheme}: cast of a weight", op("quantize", "rowwise=0", x=weight), "octavo", 3 * weight.numel()
        norm = op("norm", "columnwise=0 normalization=RMSNorm", x=x, gamma=gamma)
        yield f"{scheme}: norm", norm, "norm_kernel", 3 * x.numel()
        activation = op("activation", "columnwise=0 activation=swiglu", x=hidden)
        yield f"{scheme}: SwiGLU", activation, "octavo", 5 * hidden.numel() // 2
    train_blocks = partial(train, Float8BlockScaling())  # with one scale, a GEMM takes the activation's gradient
    yield "block: SwiGLU's gradient", train_blocks, "Producer<true, true>", 11 * hidden.numel() // 2
    yield "norm's gradient", train_blocks, "norm_backward", 6 * x.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=GPU_SHAPES, default="8b")
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES, help="of the GEMMs (default: all)")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="for kernels.json (default: out)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    shape = GPU_SHAPES[arguments.shape]
    report: dict[str, Any] = {"hardware": torch.cuda.get_device_name(), "gemms_us": {}, "terabytes_per_second": {}}
    print(report["hardware"])
    for scheme in arguments.schemes:
        times = report["gemms_us"][scheme] = time_gemms(shape, scheme)
        total = {library: sum(row[library] for row in times.values()) for library in next(iter(times.values()))}
        rivals = [library for library in total if library != "octavo"]
        print(f"\n{scheme + ' GEMMs, us':<18}   octavo", *[f"{rival:>8}   speed" for rival in rivals])
        for name, row in (times | {"all": total}).items():
            cells = [f"{row[rival]:>8.0f}{row[rival] / row['octavo']:>7.2f}x" for rival in rivals]
            print(f"  {name:<16}{row['octavo']:>9.0f}", *cells)
    print(f"\n{'kernel':<32}     us   TB/s  of a copy")
    rates = report["terabytes_per_second"]
    for name, call, kernel, moved in memory_bound(shape):
        microseconds = kernel_us(call, kernel)
        rates[name] = moved / microseconds / 1e6
        print(f"  {name:<30}{microseconds:>7.1f}{rates[name]:>7.2f}{rates[name] / rates['copy']:>11.0%}", flush=True)
    (arguments.out / "kernels.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
