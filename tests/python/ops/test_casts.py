"""FP8 bytes, amaxes and scales, bit for bit against NumPy and ml_dtypes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import reference
from support import reference_formats as formats
from support.checks import BF16, FP16, FP32, each, each_dtype, random, run_op

pytestmark = pytest.mark.kernels
each_format = each("fp8", ["e4m3", "e5m2"])


def codes(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def assert_cast(outputs, x, scale, fp8):
    """Both layouts, padded with zeros to multiples of 16, and the scale that decodes them."""
    rowwise, columnwise, scale_inv = outputs
    expected = formats.cast(x.float().cpu().numpy(), scale, fp8)
    expected = np.pad(expected, [(0, -size % 16) for size in expected.shape])
    np.testing.assert_array_equal(codes(rowwise), expected, strict=True)
    np.testing.assert_array_equal(codes(columnwise), expected.T, strict=True)
    assert scale_inv.item() == np.float32(1) / np.float32(scale)


def assert_current_cast(outputs, x, fp8, **rule):
    assert_cast(outputs, x, formats.scale_for(formats.amax(x.float().cpu().numpy()), fp8, **rule), fp8)


def scalar(value, device):
    return torch.tensor([value], dtype=FP32, device=device)


@each_format
@each("dtype", [FP16, BF16])
@each("scale", [1.0, 2.0**-7, 0.3, 1234.5, 3e38])
def test_every_finite_16_bit_value(device, fp8, dtype, scale):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(256, 256)
    x = x.where(x.isfinite(), 0).to(device)
    assert_cast(run_op("quantize", {"x": x, "scale": scalar(scale, device)}, format=fp8), x, scale, fp8)


@each_format
def test_float32_values_at_and_beside_every_tie(device, fp8):
    grid = formats.decode(np.arange(128, dtype=np.uint8), fp8)
    grid = grid[np.isfinite(grid)]
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    values = np.stack([np.nextafter(ties, np.float32(0)), ties, np.nextafter(ties, np.float32("inf"))])
    x = torch.from_numpy(np.concatenate([values, -values])).to(device)
    assert_cast(run_op("quantize", {"x": x, "scale": scalar(1, device)}, format=fp8), x, 1, fp8)


@each_format
@each_dtype
@each("known", [0.0, 2.0])
def test_inf_and_nan_become_nan(device, fp8, dtype, known):
    for special in float("inf"), -float("inf"), float("nan"):
        x, amax = random((16, 32), dtype, device), scalar(0, device)
        x[5, 7] = special
        inputs = {"x": x, "scale": scalar(known, device), "amax": amax}
        rowwise, columnwise, scale_inv = run_op("quantize", inputs, format=fp8)
        expected = formats.decode(formats.cast(x.float().cpu().numpy(), known or 1, fp8), fp8)
        np.testing.assert_array_equal(formats.decode(codes(rowwise), fp8), expected)
        np.testing.assert_array_equal(formats.decode(codes(columnwise), fp8), expected.T)
        assert scale_inv.item() == 1 / (known or 1)
        assert not amax.isfinite().item()


@each_dtype
@each("shape", [(0, 32), (1, 1), (7, 16), (100, 37), (127, 129), (128, 128), (129, 127), (300, 272), (3, 2050)])
def test_shapes(device, dtype, shape):
    x = random(shape, dtype, device)
    x[-1:, -1] = -9  # the amax is where a kernel is likeliest to miss it
    assert_current_cast(run_op("quantize", {"x": x}, format="e4m3"), x, "e4m3")


@given(st.integers(1, 140), st.integers(1, 140), st.integers(-30, 30), st.sampled_from(["e4m3", "e5m2"]))
def test_any_shape_and_magnitude(device, rows, columns, exponent, fp8):
    torch.manual_seed(0)
    x = random((rows, columns), BF16, device, 10.0**exponent)
    assert_current_cast(run_op("quantize", {"x": x}, format=fp8), x, fp8)


@each("layout", ["rowwise", "columnwise"])
def test_one_layout_alone(device, layout):
    x = random((100, 37), BF16, device)
    both = dict(zip(["rowwise", "columnwise"], run_op("quantize", {"x": x}, format="e4m3"), strict=False))
    data, _ = run_op("quantize", {"x": x}, format="e4m3", **{name: name == layout for name in both})
    np.testing.assert_array_equal(codes(data), codes(both[layout]))


@each_format
@each("peak", [0.0, 1e-38, 1e-30, 0.7, 448.0, 3e38])
@each("rule", [{}, {"power_of_two": True}, {"epsilon": 2.5}, {"margin": 3}])
def test_scales(device, fp8, peak, rule):
    if "margin" in rule:
        peak = min(peak, 1e30)  # numerics leaves open what happens when amax * 2^margin overflows
    x = (torch.linspace(-1, 0.5, 64, dtype=torch.float64) * peak).float().reshape(4, 16).to(device)
    options = {name.replace("epsilon", "amax_epsilon"): value for name, value in rule.items()}
    assert_current_cast(run_op("quantize", {"x": x}, format=fp8, **options), x, fp8, **rule)


@each("known", [0.0, 1000.0])
def test_amax_is_of_the_unscaled_values_and_folds_by_max(device, known):
    x, amax, seen = random((130, 48), BF16, device), scalar(0, device), []
    for factor in 1, 4, 2:
        run_op("quantize", {"x": x * factor, "scale": scalar(known, device), "amax": amax}, format="e4m3")
        seen.append(amax.item() / x.abs().max().item())
    assert seen == [1, 4, 4]


def assert_fused_equals_plain(op, inputs, device, **options):
    (plain,) = run_op(op, inputs, **options)
    assert_current_cast(run_op(op, inputs, format="e4m3", **options), plain, "e4m3")
    for known in 0, 300:
        state = {"scale": scalar(known, device), "amax": scalar(0, device)}
        outputs = run_op(op, inputs | state, format="e5m2", **options)
        assert_cast(outputs, plain, known or formats.scale_for(plain.abs().max().item(), "e5m2"), "e5m2")
        assert state["amax"].item() == plain.abs().max().item()


@each_dtype
@each("normalization", ["LayerNorm", "RMSNorm"])
@each("shape", [(7, 37), (130, 144), (2, 20000)])
def test_fused_norm(device, dtype, normalization, shape):
    inputs = {"x": random(shape, dtype, device), "gamma": random(shape[1:], dtype, device)}
    if normalization == "LayerNorm":
        inputs["beta"] = random(shape[1:], dtype, device)
    assert_fused_equals_plain("norm", inputs, device, normalization=normalization, zero_centered_gamma=shape[0] == 7)


@each("activation", reference.ACTIVATIONS)
@each("dtype,shape", [(BF16, (130, 288)), (FP16, (7, 74)), (FP32, (20, 40))])
def test_fused_activation(device, activation, dtype, shape):
    assert_fused_equals_plain("activation", {"x": random(shape, dtype, device, 4)}, device, activation=activation)


@each_dtype
def test_fused_combine(device, dtype):
    x, residual = random((2, 130, 40), dtype, device)
    seed = torch.tensor([7, 0], device=device)
    inputs = {"x": x, "bias": random((40,), dtype, device), "residual": residual, "seed": seed}
    assert_fused_equals_plain("combine", inputs, device, dropout=0.25)
