"""The single ops against float64. They are small, and reach every kernel, so that a sanitizer can run them."""

import numpy as np
import pytest
import torch

from support import reference
from support import reference_formats as formats
from support.checks import BF16, FP16, FP32, assert_same, check, compare, each, each_dtype, leaf, random, run_op
from support.reference_arithmetic import current_scales

pytestmark = pytest.mark.kernels


def check_op(op, expected, inputs, **options):
    return check(lambda *tensors: run_op(op, dict(zip(inputs, tensors, strict=True)), **options), expected, inputs)


def gemm(a, p):
    return a.cancel(a.gemm(p["a"], p["b"])) + p.get("bias", 0) + p.get("residual", 0)


def gemm_inputs(m, n, k, dtype, device, epilogue):
    shapes = {"a": (m, k), "b": (n, k)} | ({"bias": (n,), "residual": (m, n)} if epilogue else {})
    return {name: random(shape, dtype, device) for name, shape in shapes.items()}


@each_dtype
@each("epilogue", [False, True])
@each("sizes", [(0, 16, 16), (5, 16, 0), (1, 1, 1), (7, 37, 100), (129, 128, 127), (64, 272, 600)])
def test_gemm(device, dtype, epilogue, sizes):
    inputs = gemm_inputs(*sizes, dtype, device, epilogue)
    compare({"output 0": run_op("gemm", inputs)[0]}, gemm, inputs, None, dtype, device)


@each("transposed", ["a", "b", "ab"])
def test_gemm_of_transposed_factors(device, transposed):
    inputs = gemm_inputs(40, 24, 56, BF16, device, epilogue=False)
    inputs |= {name: inputs[name].T.contiguous().T for name in transposed}
    compare({"output 0": run_op("gemm", inputs)[0]}, gemm, inputs, None, BF16, device)


@each_dtype
@each("pair", [("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e5m2")])
@each(
    "sizes,epilogue,fast", [((7, 37, 100), True, False), ((129, 144, 256), True, True), ((32, 48, 600), False, False)]
)
def test_fp8_gemm(device, dtype, pair, sizes, epilogue, fast):
    plain = gemm_inputs(*sizes, dtype, device, epilogue)
    inputs, options = dict(plain), {"dtype": str(dtype).removeprefix("torch."), "fast_accumulation": fast}
    for name, fp8 in zip("ab", pair, strict=True):
        inputs[name], _, inputs[f"{name}.scale_inv"] = run_op("quantize", {"x": plain[name]}, format=fp8)
        options[f"{name}.rows"] = len(plain[name])
    operands = [*map(formats.CurrentScale, pair), None]
    compare({"output 0": run_op("gemm", inputs, **options)[0]}, gemm, plain, None, dtype, device, lambda _: operands)


@each_dtype
@each("normalization", ["LayerNorm", "RMSNorm"])
@each("shape", [(0, 8), (7, 37), (130, 128), (5, 1030), (3, 4096), (2, 20000), (6401, 16), (801, 2056)])
def test_norm(device, dtype, normalization, shape):
    shapes = {"x": shape, "gamma": shape[1:]} | ({"beta": shape[1:]} if normalization == "LayerNorm" else {})
    inputs = {name: leaf(size, dtype, device) for name, size in shapes.items()}
    check_op("norm", lambda a, p: reference.norm(a, *p.values()), inputs, normalization=normalization)


@each_dtype
@each("activation", reference.ACTIVATIONS)
@each("shape", [(7, 74), (129, 272)])
def test_activation(device, dtype, activation, shape):
    inputs = {"x": leaf(shape, dtype, device, 4)}
    check_op("activation", lambda _, p: reference.activate(p["x"], activation), inputs, activation=activation)


@each("activation", reference.CURVES)
def test_activations_of_extreme_values(device, activation):
    x = torch.tensor([[-1e18, -1e4, -100, 0, 100, 1e4, 1e18, float("nan")]], dtype=torch.float64, requires_grad=True)
    ours = x.detach().float().to(device).requires_grad_()
    y, expected = run_op("activation", {"x": ours}, activation=activation)[0], reference.activate(x, activation)
    y.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(y.cpu(), expected.float(), equal_nan=True)
    torch.testing.assert_close(ours.grad.cpu()[:, :-1], x.grad.float()[:, :-1])


@each_dtype
@each("shape", [(1, 1), (100, 37), (260, 136)])
@each("rate", [0.0, 0.5])
def test_combine(device, dtype, shape, rate):
    seed = {"seed": torch.tensor([7, 0], device=device)} if rate else {}
    (kept,) = run_op("combine", {"x": torch.ones(shape, device=device)} | seed, dropout=rate)
    assert set(kept.unique().tolist()) <= {0 if rate else 1, 1 / (1 - rate)}
    assert kept.mean().item() == pytest.approx(1, abs=5 / kept.numel() ** 0.5)
    inputs = {
        name: leaf(size, dtype, device) for name, size in {"x": shape, "bias": shape[1:], "residual": shape}.items()
    }
    check(
        lambda *tensors: run_op("combine", dict(zip(inputs, tensors, strict=True)) | seed, dropout=rate),
        lambda a, p: p["residual"] + a.store(p["x"] + p["bias"]) * kept.cpu(),
        inputs,
    )


@each_dtype
@each("interleaved", [False, True])
@each("layout,size,width", [("sbhd", 64, 64), ("bshd", 64, 16), ("bshd", 20, 10)])
def test_rope(device, dtype, interleaved, layout, size, width):
    inputs = {"x": leaf((5, 6, 3, size), dtype, device), "angles": random((6, 1, 1, width), FP32, device, 1000)}

    def expected(a, p):
        return reference.rope(a, p["x"], p["angles"], layout, interleaved)

    check_op("rope", expected, inputs, layout=layout, rope_interleaved=interleaved)


@each("dtype,size", [(FP32, 16), (FP32, 300), (FP16, 20), (BF16, 20)])
@each("queries,keys,window", [(70, 70, (-1, 0)), (9, 40, (-1, -1)), (40, 9, (3, 1))])
def test_attention(device, dtype, size, queries, keys, window):
    """cuDNN takes none of these dtypes and head sizes, so they run Octavo's own kernel."""
    shapes = {"q": (queries, 2, 4, size), "k": (keys, 2, 2, size), "v": (keys, 2, 2, size)}
    inputs = {name: leaf(shape, dtype, device) for name, shape in shapes.items()}

    def expected(a, p):
        return reference.attention(a, *p.values(), attn_mask_type="no_mask", window_size=window)

    check_op(
        "attention", expected, inputs, layout="sbhd", window_left=window[0], window_right=window[1], bottom_right=1
    )


@each_dtype
@each("activation,rows,hidden,inner", [("swiglu", 130, 48, 144), ("gelu", 7, 20, 37)])
def test_mlp_block(device, dtype, activation, rows, hidden, inner):
    """The activation's gradient is written in FP8 only inside a block."""
    widened = inner * (1 + (activation == "swiglu"))
    shapes = {
        "x": (rows, hidden),
        "fc1.weight": (widened, hidden),
        "fc1.bias": (widened,),
        "fc2.weight": (hidden, inner),
    }
    inputs = {name: leaf(shape, dtype, device, 0.3) for name, shape in shapes.items()}
    options = {"input.format": "e4m3", "weight.format": "e4m3", "gradient.format": "e5m2", "activation": activation}

    def expected(a, p):
        activated = a.store(reference.activate(a.store(reference.linear(a, p, p["x"], parts=["fc1."])), activation))
        return reference.linear(a, p, activated, parts=["fc2."])

    def ours(*tensors):
        return run_op("mlp", dict(zip(inputs, tensors, strict=True)), **options)

    check(ours, expected, inputs, scales=current_scales())


@each("count,length", [(1, 1), (3, 4), (2, 1100), (400, 2)])
@each("algorithm", ["max", "most_recent"])
def test_update_scales(device, count, length, algorithm):
    slots = {"input": "e4m3", "weight": "e4m3", "gradient": "e5m2"}
    options = {f"{slot}.format": fp8 for slot, fp8 in slots.items()} | {f"{slot}.margin": 2 for slot in slots}
    models = [formats.DelayedScale(fp8, length, 2, algorithm) for _ in range(count) for fp8 in slots.values()]
    generator = np.random.default_rng(0)
    for model in models[::2]:
        model.history[:] = generator.lognormal(size=length)
    states = torch.zeros(count, 1 + length, 3, device=device)

    def modelled():
        columns = np.array([[model.known, *model.history] for model in models], np.float32)
        return torch.from_numpy(columns).reshape(count, 3, -1).mT

    for _ in range(6):
        for model in models:
            model.history[0] = generator.choice([0, np.inf, np.nan, 1e-38, *generator.lognormal(0, 3, size=6)])
        before = modelled()
        states.copy_(before)
        inputs = {f"state.{index}": state for index, state in enumerate(states)}
        (previous,) = run_op("update_scales", inputs, history=length, most_recent=algorithm == "most_recent", **options)
        for model in models:
            model.update()
        assert_same([states.cpu(), previous.cpu()], [modelled(), before[:, 0]])
