"""What the `GroupedLinear` operation has beyond the layer."""

import pytest
import torch

from octavo.pytorch import ops
from support.checks import BF16, FP32, assert_same, check, each, leaf, random, randomize

COUNTS = [5, 0, 8]  # of 16 rows


def scaling_biases(device, dtype=FP32, **options):
    return randomize(ops.GroupedLinear(3, 16, 32, scale_bias=True, device=device, dtype=dtype, **options))


@each("how", ["list", "tensor", "compiled", "stacked", "fp8"])
@each("dtype", [FP32, BF16])
def test_each_rows_bias_is_scaled(device, dtype, how):
    op = scaling_biases(device, dtype, single_grouped_bias=how == "stacked")
    model = ops.Sequential(op, ops.AddExtraInput())
    counts = COUNTS if how == "list" else torch.tensor(COUNTS, dtype=torch.int32, device=device)
    if how == "compiled":
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")

    def call(x, scales, term):
        return model(x, counts, scales, term)

    def expected(a, p):
        parts = []
        for i, (x, scales) in enumerate(zip(p["x"][:13].split(COUNTS), p["scales"][:13].split(COUNTS), strict=True)):
            bias = p["bias"][i] if how == "stacked" else p[f"bias{i}"]
            parts.append(a.store(a.gemm(x, p[f"weight{i}"])) + a.store(scales[:, None] * bias))
        return a.store(torch.cat([*parts, torch.zeros(3, 32)])) + p["term"]

    call.func = op
    shapes = {"x": (16, 16), "scales": (16,), "term": (16, 32)}
    inputs = {name: leaf(shape, dtype, device) for name, shape in shapes.items()}
    check(call, expected, inputs, "current" if how == "fp8" else "plain")


def test_rows_after_the_last_run_may_hold_anything(device):
    op, values = scaling_biases(device), [random(shape, FP32, device) for shape in ((16, 16), (16,), (16, 32))]

    def passes(filling):
        x, scales, dy = (each.index_fill(0, torch.arange(13, 16, device=device), filling) for each in values)
        y = op(x.requires_grad_(), COUNTS, scales.requires_grad_())
        return y, torch.autograd.grad(y, [x, scales, *op.parameters()], dy)

    assert_same(passes(torch.nan), passes(0))


def test_the_factors_are_an_input_only_with_a_bias(device):
    x = random((16, 16), FP32, device)
    assert scaling_biases(device, bias=False)(x, COUNTS).shape == (16, 32)
    with pytest.raises(ValueError, match="extra inputs must be 2, got 1"):
        scaling_biases(device)(x, COUNTS)
    with pytest.raises(ValueError, match=r"second extra input must be a tensor of shape \[16\]"):
        scaling_biases(device)(x, COUNTS, x[:, :1])


def test_the_callers_buffers_get_the_whole_results(device):
    op, x, scales = scaling_biases(device), leaf((16, 16), FP32, device), random((16,), FP32, device)
    buffers = {"output": torch.empty(16, 32, device=device), "grad_input": torch.empty(16, 16, device=device)}
    op(x, COUNTS, scales, **buffers).sum().backward()
    y = op(x, COUNTS, scales)
    assert_same(list(buffers.values()), [y, *torch.autograd.grad(y.sum(), x)])
    with pytest.raises(ValueError, match="dtype and device of grad_input must be"):
        op(x, COUNTS, scales, grad_input=buffers["output"])


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "weight0 weight1 bias0 bias1"),
        ({"bias": False}, "weight0 weight1"),
        ({"single_grouped_bias": True}, "weight0 weight1 bias"),
        ({"single_grouped_weight": True}, "bias0 bias1 weight"),
        ({"single_grouped_weight": True, "single_grouped_bias": True}, "weight bias"),
    ],
)
def test_the_parameters_come_in_transformer_engines_order(options, names):
    op = ops.GroupedLinear(2, 8, 8, device="meta", **options)
    op.reset_parameters()
    assert list(dict(op.named_parameters())) == names.split()


def test_one_factor_serves_all_tokens(device):
    x, factor = leaf((16, 64), FP32, device), leaf((1,), FP32, device)
    y = ops.ScaledSwiGLU()(x, factor)
    unscaled = torch.nn.functional.silu(x[:, :32]) * x[:, 32:]
    torch.testing.assert_close(y, unscaled * factor)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), factor)[0], unscaled.sum().view(1))
