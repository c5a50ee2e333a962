"""Every scheme with more than one scale: its bytes and scales bit for bit against NumPy, and its GEMM."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octavo.pytorch._bridge import native as _native
from support import reference_blocks as blocks
from support.block_casts import BLOCK, E5M2, FOUR_OVER_SIX, MX, NV, ROW, SQUARE, array, expected_copy, uneven
from support.checks import BF16, FP16, FP32, assert_same, each, each_dtype, planned_capability, random, run_op
from support.reference_arithmetic import UNIT

pytestmark = pytest.mark.kernels

QUANTIZERS = [
    ROW,
    ROW | E5M2 | {"power_of_two": True, "amax_epsilon": 0.5},
    BLOCK,
    BLOCK | SQUARE,
    BLOCK | E5M2 | {"power_of_two": False},
    MX,
    MX | SQUARE | E5M2,
    NV,
    NV | SQUARE,
    NV | {"hadamard": True, "row_scaled": True},
    NV | {"four_over_six": "MSE"},
    NV | SQUARE | FOUR_OVER_SIX,
]
each_quantizer = each("quantizer", QUANTIZERS)


def assert_copies(outputs, x, quantizer):
    copies = [expected_copy(x, quantizer, columnwise) for columnwise in (False, True)]
    expected = [part for copy in copies for part in (copy.codes, copy.scale_inv, copy.block_scales) if part is not None]
    for actual, part in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(array(actual), part, strict=True)


def factor(name, x, quantizer):
    """The inputs and options that give an op the row-wise copy of x."""
    outputs = run_op("quantize", {"x": x}, **quantizer, columnwise=False)
    scheme = quantizer.get("scheme", "tensor")
    parts = {"block": [".block_scales"], "mx": [".block_scales"], "nv": [".scale_inv", ".block_scales"]}
    inputs = dict(zip([name + part for part in ["", *parts.get(scheme, [".scale_inv"])]], outputs, strict=True))
    kept = {key: value for key, value in quantizer.items() if key in ("scheme", "square", "row_scaled", "power_of_two")}
    return inputs, {f"{name}.{key}": value for key, value in (kept | {"rows": len(x)}).items()}


def round_trip(x, quantizer):
    inputs, options = factor("x", x, quantizer)
    return run_op("dequantize", inputs, dtype="float32", **options, **{"x.columns": x.shape[1]})[0]


@each_quantizer
@each_dtype
@each("shape", [(1, 1), (256, 128), (130, 275)])
def test_bytes_and_scales(device, quantizer, dtype, shape):
    x = uneven(shape, dtype, device)
    assert_copies(run_op("quantize", {"x": x}, **quantizer), x, quantizer)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(QUANTIZERS), st.sampled_from([FP32, FP16, BF16]))
def test_any_shape(device, rows, columns, quantizer, dtype):
    x = uneven((rows, columns), dtype, device)
    assert_copies(run_op("quantize", {"x": x}, **quantizer), x, quantizer)
    expected = expected_copy(x, quantizer).values[:rows, :columns]
    np.testing.assert_array_equal(array(round_trip(x, quantizer)), expected.astype(np.float32))


@each_quantizer
@each("shape", [(0, 40), (40, 0)])
def test_empty(device, quantizer, shape):
    assert round_trip(torch.zeros(shape, device=device), quantizer).shape == shape


@each("quantizer", [ROW, BLOCK, BLOCK | {"power_of_two": False}, MX, MX | E5M2, NV])
def test_every_finite_bfloat16_value(device, quantizer):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).reshape(256, 256)
    x = x.where(x.isfinite(), 0).to(device)
    assert_copies(run_op("quantize", {"x": x}, **quantizer), x, quantizer)


def test_worked_examples(device):
    x = torch.zeros(1, 32, device=device)
    x[0, 0] = 480
    assert array(run_op("quantize", {"x": x}, **MX)[1])[0, 0] == 127 + 1
    x[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x[0, 16] = 2688  # makes the outer scale, and the first block's, 1
    assert round_trip(x, NV)[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@each_quantizer
@each("peak", [0.0, 1e-38])
@each("dtype", [FP32, BF16])
def test_zero_and_tiny_blocks_have_finite_scales(device, quantizer, peak, dtype):
    for others in 0, 1:
        x = uneven((256, 256), FP32, device) * others
        x[:128] = 0
        x[3, 5] = peak
        x = x.to(dtype)
        outputs = run_op("quantize", {"x": x}, **quantizer)
        assert_copies(outputs, x, quantizer)
        assert all(part.isfinite().all() for part in outputs if part.dtype == FP32)
        values = round_trip(x, quantizer)
        assert values.isfinite().all()
        assert (values[x == 0] == 0).all()


@each_quantizer
@each("special", [float("inf"), -float("inf"), float("nan")])
def test_inf_and_nan_stay_visible(device, quantizer, special):
    x = uneven((160, 160), BF16, device)
    x[5, 7] = special
    outputs = run_op("quantize", {"x": x}, **quantizer)
    if not quantizer.get("hadamard"):  # whose Inf - Inf depends on the order of its sums
        assert_copies(outputs, x, quantizer)
    values = round_trip(x, quantizer)
    assert values[5, 7].isnan()
    assert values[128:].isfinite().all()


@each("quantizer", [ROW, BLOCK, MX, NV])
@each_dtype
@each("shape", [(130, 256), (37, 102)])
def test_fused_producers_give_the_bytes_of_the_plain_result(device, quantizer, dtype, shape):
    x, gamma, beta = uneven(shape, dtype, device), random(shape[1:], dtype, device), random(shape[1:], dtype, device)
    for op, inputs, options in [
        ("norm", {"gamma": gamma, "beta": beta}, {}),
        ("norm", {"gamma": gamma}, {"normalization": "RMSNorm"}),
        ("activation", {}, {"activation": "gelu"}),
        ("activation", {}, {"activation": "swiglu"}),
        ("combine", {"bias": beta}, {}),
    ]:
        (plain,) = run_op(op, {"x": x} | inputs, **options)
        assert_copies(run_op(op, {"x": x} | inputs, **options, **quantizer), plain, quantizer)


def test_four_over_six_lowers_the_error_and_keeps_a_square_the_same_both_ways(device):
    x = random((128, 128), BF16, device)
    errors = [(round_trip(x, NV | extra) - x).norm() for extra in ({}, FOUR_OVER_SIX | {"four_over_six": "MSE"})]
    assert errors[1] < 0.95 * errors[0]
    outputs = run_op("quantize", {"x": x}, **NV | SQUARE | FOUR_OVER_SIX)
    np.testing.assert_array_equal(blocks.unpack(array(outputs[0])), blocks.unpack(array(outputs[3])).T)


def round_stochastically(x, seed):
    inputs = {"x": x, "seed": torch.tensor([seed, 0], device=x.device)}
    return run_op("quantize", inputs, **NV, stochastic=True)


def test_stochastic_rounding_is_unbiased(device):
    """Every run of 16 has a 6 in it, so each value has one scale in all its draws, and none is clipped."""
    values = torch.linspace(-5.9, 5.9, 128)
    values[::16] = 6
    draws = 4096
    for copy, x in (0, values.expand(draws, -1)), (3, values[:, None].expand(-1, draws)):
        rounded = blocks.unpack(array(round_stochastically(x.to(device), seed=1)[copy]))
        grid = np.unique(blocks.E2M1)
        exact = values.double().numpy()
        low, high = grid[np.searchsorted(grid, exact, "right") - 1], grid[np.searchsorted(grid, exact)]
        assert ((rounded == low) | (rounded == high)).all()
        errors, variances = rounded - exact, (exact - low) * (high - exact)
        assert (np.abs(errors.mean(0)) <= 4.5 * np.sqrt(variances / draws)).all()
        # Draws are independent within a row too, so its sum has the sum of their variances.
        assert errors.sum(1).var() == pytest.approx(variances.sum(), rel=0.1)


def test_stochastic_rounding_follows_the_seed_and_leaves_the_scales(device):
    x = uneven((150, 150), BF16, device)
    x = x.triu() + x.triu(1).T
    first, other = ([array(part) for part in round_stochastically(x, seed)] for seed in (1, 2))
    nearest = [array(part) for part in run_op("quantize", {"x": x}, **NV)]
    np.testing.assert_equal(first, [array(part) for part in round_stochastically(x.cpu(), 1)])
    np.testing.assert_equal([first[i] for i in (1, 2, 4, 5)], [nearest[i] for i in (1, 2, 4, 5)])
    assert (first[0] != other[0]).mean() > 0.25
    assert (first[0] != first[3]).mean() > 0.25, "the two copies of a symmetric matrix drew the same bits"


PAIRS = {
    "row": (ROW, ROW),
    "row-hybrid": (ROW | E5M2, ROW),
    "block": (BLOCK, BLOCK),
    "block-square": (BLOCK, BLOCK | SQUARE),
    "square-block": (BLOCK | SQUARE | E5M2, BLOCK),
    "block-f32": (BLOCK | {"power_of_two": False}, BLOCK | SQUARE | {"power_of_two": False}),
    "mx": (MX, MX),
    "nv": (NV, NV | SQUARE),
    "nv-rows": (NV | {"row_scaled": True}, NV),
    "tensor-row": ({"format": "e4m3"}, ROW),
    "mx-block": (MX, BLOCK),
    "e5m2": (E5M2, E5M2),
}


def gemm_request(pair, a, b, dtype, **addends):
    (a_inputs, a_options), (b_inputs, b_options) = factor("a", a, PAIRS[pair][0]), factor("b", b, PAIRS[pair][1])
    options = a_options | b_options | {"dtype": str(dtype)[6:]}
    words = [f"{key}={int(value) if isinstance(value, bool) else value}" for key, value in options.items()]
    return "gemm", " ".join(words), a_inputs | b_inputs | addends


@each("pair", PAIRS)
@each("shape", [(3, 5, 7), (144, 400, 656), (301, 136, 200), (384, 256, 128)])
def test_gemm_is_the_product_of_the_dequantized_factors(device, pair, shape):
    """No shape is square and no two blocks have one scale, so a scale that is read from the wrong place shows."""
    m, n, k = shape
    a, b = uneven((m, k), FP32, device), uneven((n, k), FP32, device) / 64
    for matrix in a, b:
        for row in range(0, len(matrix), 128):
            for column in range(0, k, 128):
                matrix[row : row + 128, column : column + 128] *= 2.0 ** ((row // 128 + 2 * column // 128) % 3)
    copies = expected_copy(a, PAIRS[pair][0]), expected_copy(b, PAIRS[pair][1])
    exact = blocks.product(*copies, m, n)
    terms = blocks.product(*(blocks.Copy(copy.codes, np.abs(copy.values)) for copy in copies), m, n)
    for dtype, has_addends in (FP32, False), (BF16, False), (BF16, True), (FP16, True), (FP32, True):
        addends = (
            {"bias": random((n,), dtype, device), "residual": random((m, n), dtype, device)} if has_addends else {}
        )
        (y,) = _native.run(*gemm_request(pair, a, b, dtype, **addends))
        expected = exact + sum(array(addend).astype(np.float64) for addend in addends.values())
        # FP8 tensor cores cut each of 32 products to about 13 bits below the largest. Others sum in FP32.
        bound = terms * (2.0**-9 if device == "cuda" else 2.0**-20) + (np.abs(expected) + 4) * UNIT[dtype]
        assert (np.abs(array(y) - expected) <= bound).all(), (dtype, has_addends)


@each("pair", ["row", "row-hybrid", "block", "block-square", "square-block", "block-f32", "mx", "nv", "mx-block"])
@each("rows", [256, 250])
def test_a_gemm_is_native_where_the_hardware_allows_and_says_so_elsewhere(device, pair, rows):
    x = uneven((rows, 384), BF16, device)
    plan = _native.plan(*gemm_request(pair, x, x[:160], BF16))
    (refusal,) = [refusal for name, _, refusal in plan.steps(_native.FORWARD) if name == "gemm"]
    capability = planned_capability() if device == "cuda" else (0, 0)
    first, second = (quantizer["scheme"] for quantizer in PAIRS[pair])
    native = {"row": capability >= (8, 9), "block": capability == (9, 0)}.get(first, capability >= (10, 0))
    assert refusal.startswith("emulated in") != (native and first == second), refusal
    if native and first == second and capability == (9, 0) and rows == 256:
        assert refusal == ""


def test_threads_do_not_change_the_bytes():
    x = uneven((300, 300), BF16, "cpu")
    one = [array(part) for quantizer in (ROW, NV) for part in run_op("quantize", {"x": x}, **quantizer)]
    torch.set_num_threads(3)
    try:
        several = [array(part) for quantizer in (ROW, NV) for part in run_op("quantize", {"x": x}, **quantizer)]
    finally:
        torch.set_num_threads(1)
    assert_same(one, several)


def test_wrong_options_and_scales_are_refused(device):
    x = uneven((32, 64), BF16, device)
    for options, message in [
        (NV | {"scheme": "mx"}, "scheme must be nv for E2M1"),
        (MX | {"scheme": "nv"}, "scheme must be nv for E2M1"),
        (ROW | SQUARE, "option square is unknown or has no effect"),
        (MX | {"hadamard": True}, "option hadamard is unknown or has no effect"),
        (NV | FOUR_OVER_SIX | {"hadamard": True}, "four_over_six cannot be combined"),
        (NV | {"stochastic": True}, "input seed is required"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_op("quantize", {"x": x}, **options)
    inputs, options = factor("x", x, MX)
    with pytest.raises(ValueError, match=r"x.block_scales must have shape \[128, 4\], got \[32, 4\]"):
        run_op("dequantize", inputs | {"x.block_scales": inputs["x.block_scales"][:32]}, dtype="float32", **options)
    with pytest.raises(ValueError, match=r"x\.block_scales is required"):
        run_op("dequantize", {"x": inputs["x"]}, dtype="float32", **options)
