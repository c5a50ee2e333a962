"""The public quantizers and the tensor that they return."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch

import octavo.pytorch as te
from support.block_casts import BLOCK, E5M2, FOUR_OVER_SIX, MX, NV, ROW, SQUARE, array, expected_copy, uneven
from support.checks import BF16, FP32, assert_same, each

QUANTIZERS = {
    "current": (te.Float8CurrentScalingQuantizer(te.DType.kFloat8E5M2), E5M2),
    "row": (te.Float8RowQuantizer(force_pow_2_scales=True), ROW | {"power_of_two": True}),
    "square": (te.Float8BlockQuantizer(torch.float8_e4m3fn), BLOCK | SQUARE),
    "block": (te.Float8BlockQuantizer(block_scaling_dim=1, amax_epsilon=2), BLOCK | {"amax_epsilon": 2}),
    "mxfp8": (te.MXFP8Quantizer(), MX),
    "nvfp4": (te.NVFP4Quantizer(with_2d_quantization=True), NV | SQUARE),
    "4over6": (te.NVFP4Quantizer(use_4over6=True), NV | FOUR_OVER_SIX),
    "nvfp4-rows": (te.NVFP4Quantizer(row_scaled=True), NV | {"row_scaled": True}),
}


@each("name", QUANTIZERS)
@each("copy_name", ["rowwise", "columnwise"])
def test_parts_and_values(device, name, copy_name):
    quantizer, options = QUANTIZERS[name]
    columnwise = copy_name == "columnwise"
    x = uneven((42, 150), BF16, device)
    tensor = dataclasses.replace(quantizer, rowwise=not columnwise, columnwise=columnwise)(x.view(6, 7, 150))
    assert (tensor.shape, tensor.dtype, tensor.device) == ((6, 7, 150), BF16, x.device)
    assert getattr(tensor, "rowwise" if columnwise else "columnwise") is None
    expected = expected_copy(x, options, columnwise)
    for suffix, part in (
        ("", expected.codes),
        ("_scale_inv", expected.scale_inv),
        ("_block_scales", expected.block_scales),
    ):
        actual = getattr(tensor, copy_name + suffix)
        np.testing.assert_array_equal(None if actual is None else array(actual), part, strict=True)
    values = (expected.values.T if columnwise else expected.values)[:42, :150]
    values = torch.from_numpy(values).to(device, FP32).reshape(6, 7, 150)
    assert_same(tensor.dequantize(dtype=FP32), values)
    assert_same(tensor.dequantize(), values.to(BF16))


def test_a_given_scale_is_used_and_the_amax_recorded(device):
    scale, amax = torch.tensor(4.0, device=device), torch.zeros(1, device=device)
    x = torch.tensor([1.0, -200.0, 0.3], device=device)
    assert te.Float8Quantizer(scale, amax)(x).dequantize().tolist() == [1.0, -112.0, 0.3125]
    assert amax.item() == 200


def test_stochastic_rounding_follows_the_generator(device):
    quantizer, x = te.NVFP4Quantizer(stochastic_rounding=True), uneven((32, 32), FP32, device)
    draws = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        draws.append(quantizer(x).dequantize())
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_gradients_pass_straight_through_and_ops_see_the_values(device):
    x, dy = uneven((8, 40), FP32, device).requires_grad_(), uneven((8, 40), FP32, device)
    tensor = te.MXFP8Quantizer()(x)
    (tensor.dequantize() + tensor * 2).backward(dy)
    assert_same(x.grad, 3 * dy)
    assert_same(torch.cat([tensor, tensor]), tensor.dequantize().repeat(2, 1))
    assert_same(tensor[2:, 5], tensor.dequantize()[2:, 5])


@each("name", ["current", "block", "nvfp4"])
def test_writing_quantizes_again_and_copies_are_independent(device, name):
    quantizer = QUANTIZERS[name][0]
    x, other = uneven((20, 40), BF16, device), uneven((20, 40), BF16, device) * 9
    tensor = quantizer(x)
    before, alias = tensor.dequantize(), tensor.detach()
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    copies = [tensor.clone(), copy.deepcopy(tensor), tensor.to("cpu", copy=True), torch.load(file, weights_only=False)]

    assert tensor.copy_(other) is tensor
    assert_same(alias.dequantize(), quantizer(other).dequantize())
    expected = quantizer(tensor.dequantize() + x).dequantize()
    assert tensor.add_(x) is tensor
    assert_same(tensor.dequantize(), expected)
    expected[3] = 0
    tensor[3] = 0
    assert_same(tensor.dequantize(), quantizer(expected).dequantize())
    for duplicate in copies:
        assert_same(duplicate.dequantize().to(device), before)
    tensor.copy_(copies[0])
    assert_same(tensor.float().dequantize(), quantizer(x).dequantize(dtype=FP32))


def test_a_tensor_outlives_changes_to_its_quantizer(device):
    quantizer, x = te.Float8BlockQuantizer(), uneven((20, 40), BF16, device)
    tensor = quantizer(x)
    before = tensor.dequantize()
    quantizer.block_scaling_dim = 1
    quantizer.set_usage(columnwise=False)
    assert quantizer(x).columnwise is None
    assert_same(tensor.dequantize(), before)


def test_a_layer_takes_a_quantized_input_as_its_values(device):
    layer, tensor = te.Linear(40, 8, device=device), te.MXFP8Quantizer()(uneven((20, 40), FP32, device))
    assert_same(layer(tensor), layer(tensor.dequantize()))


def test_misuse_is_refused(device):
    x = uneven((16, 16), FP32, device)
    for call, error, message in [
        (lambda: te.MXFP8Quantizer(te.DType.kFloat4E2M1), ValueError, "MXFP8Quantizer: fp8_dtype must be"),
        (lambda: te.Float8BlockQuantizer(block_scaling_dim=3), ValueError, "block_scaling_dim must be 1 or 2, got 3"),
        (lambda: te.MXFP8Quantizer(rowwise=False, columnwise=False)(x), ValueError, "rowwise or columnwise"),
        (lambda: te.MXFP8Quantizer()(x.long()), TypeError, "x must have dtype float32, float16 or bfloat16, got int64"),
        (lambda: te.MXFP8Quantizer()([1.0]), TypeError, "must be a tensor, got list"),
        (lambda: te.MXFP8Quantizer()(x).dequantize(dtype=torch.int8), ValueError, "dtype must be float32"),
        (lambda: te.MXFP8Quantizer()(x).t_(), NotImplementedError, "dequantize it first"),
        (lambda: te.NVFP4Quantizer(rowwise=False, with_rht=True)(x).dequantize(), ValueError, "row-wise copy"),
    ]:
        with pytest.raises(error, match=message):
            call()
