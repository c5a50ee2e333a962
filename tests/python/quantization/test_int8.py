"""Rotated INT8, which runs on the CPU alone: its codes, and layers under `Int8RowScaling`."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo._spec.ops import Dequantize, Quantize
from octavo._spec.quantizers import Decoding, QuantizerSpec
from octavo.pytorch import ops
from octavo.pytorch._bridge import native
from octavo.recipe import Float8RowScaling, Int8RowScaling
from support import reference_int8 as reference
from support.block_casts import array, uneven
from support.checks import (
    BF16,
    FP16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    assert_same,
    build,
    each,
    each_dtype,
    quantized,
    random,
    run_op,
    step,
)
from support.experts import linear_on

CPU = "cpu"
INT8 = Int8RowScaling()
STACKED = {"single_grouped_weight": True, "single_grouped_bias": True}


def cast(x):
    return native.quantize(Quantize(QuantizerSpec("int8", "row"), True, True), {"x": x})


def rounded(matrix):
    """What its row-wise copy stands for, in float64. The padded columns stay, since they take part in a product."""
    return reference.quantize(array(matrix.detach())).values[: len(matrix)]


def assert_product(actual, a, b, addend=0.0):
    """Sums of codes are exact, so only the scales and the result are rounded."""
    expected = rounded(a) @ rounded(b).T + addend
    unit = torch.finfo(actual.dtype).eps / 2 + 2.0**-22
    assert (np.abs(array(actual) - expected) <= (np.abs(expected) + np.abs(addend) + 2.0**-14) * unit).all()


def error(actual, exact):
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


def test_the_reference_rotation_is_orthogonal():
    assert (np.eye(64) == reference.ROTATION @ reference.ROTATION.T).all()


@each_dtype
@each("shape", [(1, 1), (16, 64), (37, 130), (200, 7), (129, 320)])
def test_codes_and_scales_equal_numpys(dtype, shape):
    x = uneven(shape, dtype, CPU)
    x[len(x) // 2] = 0
    parts = cast(x)
    for name, matrix in ("rowwise", x), ("columnwise", x.T):
        expected = reference.quantize(array(matrix))
        assert_same(parts[name], torch.from_numpy(expected.codes))
        assert_same(parts[f"{name}_scale_inv"], torch.from_numpy(expected.scale_inv))
        spec = Dequantize(Decoding("row", rows=len(matrix), columns=matrix.shape[1]), "float32")
        (values,) = native.run_spec(spec, {"x": parts[name], "x.scale_inv": parts[f"{name}_scale_inv"]})
        assert_same(values, torch.from_numpy(expected.values[: len(matrix), : matrix.shape[1]]).float())


@each("block", ["outlier", "constant", "alternating"])
def test_an_outlier_and_a_mean_are_both_spread_evenly(block):
    x = {"outlier": torch.eye(64)[21], "constant": torch.ones(64), "alternating": torch.tensor([1.0, -1] * 32)}[block]
    assert (cast(x[None])["rowwise"][0].abs() == 127).all()


@each("size", [1e-44, 1e-38, 1e-30, 1e36])
def test_scales_are_finite_at_any_size(size):
    x = uneven((3, 100), FP32, CPU).sign() * size
    parts = cast(x)
    assert parts["rowwise_scale_inv"].isfinite().all() and (parts["rowwise_scale_inv"] > 0).all()
    with quantized(INT8):
        y = ops.Quantize()(x)
    assert type(y) is torch.Tensor and ((y.double() - x).abs() <= 0.04 * size + 2.0**-126).all()


@each("case", [(BF16, (256, 160, 288)), (FP16, (37, 130, 50)), (FP32, (150, 7, 129))])
def test_the_three_gemms_multiply_the_specified_copies(case):
    dtype, (tokens, inner, outer) = case
    module = build(te.Linear, inner, outer, dtype=dtype, device=CPU)
    module.weight.data = uneven((outer, inner), dtype, CPU)
    x, dy = uneven((tokens, inner), dtype, CPU), uneven((tokens, outer), dtype, CPU)
    results = step(module, x, dy, INT8)
    assert_product(results["y"], x, module.weight, array(module.bias.detach()))
    assert_product(results["x"], dy, module.weight.T)
    assert_product(results["weight"], dy.T, x.T)


@each("transposed", [False, True])
@each("case", [(BF16, 160, 264), (FP32, 7, 136)])
def test_each_expert_multiplies_its_own_copies(case, transposed):
    (dtype, inner, outer), counts = case, (130, 0, 1, 257, 33)
    module = linear_on(CPU, dtype, len(counts), inner, outer, **STACKED)
    weight = uneven((len(counts) * outer, inner), dtype, CPU).view(module.weight.shape)
    module.weight.data = weight.mT.contiguous().mT if transposed else weight
    x, dy = (uneven((sum(counts), size), dtype, CPU) for size in (inner, outer))
    results = step(module, x, dy, INT8, lambda x: module(x, list(counts)))
    assert not results["weight"][1].any()
    for expert, ends in enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))):
        if counts[expert]:
            span = slice(*ends)
            assert_product(results["y"][span], x[span], weight[expert], array(module.bias[expert].detach()))
            assert_product(results["x"][span], dy[span], weight[expert].T)
            assert_product(results["weight"][expert], dy[span].T, x[span].T)


def dense_or_grouped(kind):
    """A layer of 72 to 40 features for 150 tokens, and how to call it."""
    if kind == "dense":
        module = build(te.Linear, 72, 40, dtype=FP32, device=CPU)
        return module, module
    module = linear_on(CPU, FP32, 2, 72, 40, **STACKED)
    return module, lambda x, **options: module(x, [20, 130], **options)


@each("kind", ["dense", "grouped"])
@each("bad", [float("nan"), float("inf"), 3e38])
def test_what_is_not_finite_gives_nan_and_spares_the_rest(kind, bad):
    """The last value is finite, but a block of it leaves FP32's range when it is rotated."""
    module, call = dense_or_grouped(kind)
    x, dy = random((150, 72), FP32, CPU), random((150, 40), FP32, CPU)
    clean = step(module, x, dy, INT8, call)
    x[149, :64] = torch.from_numpy(np.sign(reference.ROTATION[:, 0])) * bad
    y = step(module, x, dy, INT8, call)["y"]
    assert y[149].isnan().all()
    assert_same(y[:149], clean["y"][:149])
    dy[3, 5] = float("inf")
    results = step(module, x.nan_to_num(0, 0, 0).clamp(-9, 9), dy, INT8, call)
    assert results["x"].isnan().all(1).nonzero().flatten().tolist() == [3]
    assert results["weight"].view(-1, 72).isnan().all(1).nonzero().flatten().tolist() == [5]


@each("kind", ["dense", "grouped"])
@each("override", ["high_precision", "dequantized"])
def test_backward_override(kind, override):
    module, call = dense_or_grouped(kind)
    module.weight.data = uneven((module.weight.numel() // 72, 72), FP32, CPU).view(module.weight.shape)
    x, dy = uneven((150, 72), FP32, CPU), uneven((150, 40), FP32, CPU)
    results = step(module, x, dy, Int8RowScaling(override), call)
    y = step(module, x, dy, INT8, call)["y"]
    if override == "dequantized":
        x, module.weight.data = (
            torch.from_numpy(rounded(each.view(-1, 72))[:, :72]).float().view(each.shape) for each in (x, module.weight)
        )
    assert_same(results, step(module, x, dy, None, call) | {"y": y})


@each("kind", ["dense", "grouped"])
def test_kept_copies_change_no_bit_and_follow_the_weight(kind):
    module, call = dense_or_grouped(kind)
    x, dy = random((150, 72), FP32, CPU), random((150, 40), FP32, CPU)
    for first in True, False, False, False:
        kept = step(module, x, dy, INT8, lambda x, first=first: call(x, is_first_microbatch=first))
        assert_same(kept, step(module, x, dy, INT8, call))
        module.weight.data[..., 3] += 1


def test_it_errs_less_than_fp8_with_outliers_and_means():
    module = build(te.Linear, 256, 128, bias=False, dtype=FP32, device=CPU)
    x, dy = random((512, 256), FP32, CPU) + 3, random((512, 128), FP32, CPU)
    x[:, [5, 77]] *= 1000
    dy[[9, 300]] *= 100
    exact, fp8, int8 = (step(module, x, dy, recipe) for recipe in (None, Float8RowScaling(), INT8))
    for name, value in exact.items():
        assert error(int8[name], value) < min(0.02, error(fp8[name], value)), name


@each("how", ["eager", "checkpoint", "compiled"])
def test_a_transformer_layer(how):
    layer = build(te.TransformerLayer, 64, 128, 4, **LLAMA | NO_DROPOUT, dtype=FP32, device=CPU)
    x, dy = random((2, 24, 64), FP32, CPU), random((2, 24, 64), FP32, CPU)
    exact, first = step(layer, x, dy), step(layer, x, dy, INT8)
    assert all(0 < error(first[name], value) < 0.04 for name, value in exact.items())
    call = {
        "eager": layer,
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True),
    }[how]
    for _ in range(3):  # the last is a prepared call
        assert_same(step(layer, x, dy, INT8, call), first)


def test_no_tokens():
    module = build(te.Linear, 72, 40, dtype=FP32, device=CPU)
    assert not step(module, torch.ones(0, 72), torch.ones(0, 40), INT8)["weight"].any()


def test_convert_and_inspect():
    plain = nn.Sequential(nn.Linear(96, 128), nn.GELU(), nn.Linear(128, 96), nn.Linear(96, 96))
    model, x = te.convert(copy.deepcopy(plain), INT8), uneven((50, 96), FP32, CPU)
    assert "run in INT8" in str(model.conversion_report)
    assert_product(model[0](x).detach(), x, plain[0].weight, array(plain[0].bias.detach()))
    with te.inspect(model, [INT8]) as inspection:
        model(x).sum().backward()
    figures = inspection.to_dict()
    expected = error(torch.from_numpy(rounded(x)[:, :96]), x)
    assert figures["0/input/Int8RowScaling/error"] == pytest.approx(expected, rel=1e-4)
    assert not any(value for name, value in figures.items() if name.endswith("saturation"))


def test_a_weight_that_is_stored_in_fp8_is_cast_from_its_values():
    with te.quantized_model_init():
        stored = te.Linear(72, 40, device=CPU)
    plain = te.Linear(72, 40, device=CPU)
    plain.weight.data = stored.weight.dequantize().detach()
    x, dy = random((20, 72), FP32, CPU), random((20, 40), FP32, CPU)
    assert_same(step(stored, x, dy, INT8), step(plain, x, dy, INT8))


def test_what_would_leave_a_rotation_uncancelled_is_refused():
    x = torch.ones(16, 64)
    formats = {"input.format": "int8", "weight.format": "e4m3", "gradient.format": "int8"}
    with pytest.raises(ValueError, match="all three operands"):
        run_op("linear", {"x": x, "weight": x}, **formats, **{"input.scheme": "row", "gradient.scheme": "row"})
    with pytest.raises(ValueError, match="must be row for int8"):
        run_op("quantize", {"x": x}, format="int8", scheme="block")
    a, b = cast(x), te.Float8RowQuantizer()(x)
    inputs = {
        "a": a["rowwise"],
        "a.scale_inv": a["rowwise_scale_inv"],
        "b": b.rowwise,
        "b.scale_inv": b.rowwise_scale_inv,
    }
    with pytest.raises(ValueError, match="both be int8 or neither"):
        run_op("gemm", inputs, dtype="float32", **{"a.scheme": "row", "b.scheme": "row"})
    with pytest.raises(ValueError, match="16 rows and 64 columns"):
        native.run_spec(
            Dequantize(Decoding("row"), "float32"),
            {"x": torch.zeros(16, 48, dtype=torch.int8), "x.scale_inv": torch.ones(16)},
        )


def test_weights_cannot_be_stored():
    with pytest.raises(NotImplementedError, match="INT8"), te.quantized_model_init(recipe=INT8):
        pass
    with pytest.raises(ValueError, match="the recipe of FP8 weights"):
        te.convert(nn.Sequential(nn.Linear(16, 16)), INT8, fp8_weights=True)
