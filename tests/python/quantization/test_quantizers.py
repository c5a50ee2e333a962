"""The public quantizers and the tensor that they return."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch

import octavo.pytorch as te
from support import ranks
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


@each("name", QUANTIZERS)
def test_a_pickle_and_a_shallow_copy_keep_the_codes_and_their_aliases(device, name):
    x = uneven((20, 40), BF16, device)
    tensor = QUANTIZERS[name][0](x)
    loaded, alias = pickle.loads(pickle.dumps((tensor, tensor.detach())))
    assert loaded.rowwise.dtype == tensor.rowwise.dtype and loaded.device == tensor.device
    assert_same(loaded.dequantize(), tensor.dequantize())
    for written, other in (loaded, alias), (tensor, copy.copy(tensor)):
        written.zero_()
        assert not other.dequantize().any()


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


def parts_of(tensor):
    return {name: part.view(torch.uint8) for name, part in tensor._parts().items()}


@each("name", QUANTIZERS)
def test_every_way_to_fill_a_tensor_gives_the_parts_of_a_cast(device, name):
    quantizer, x = QUANTIZERS[name][0], uneven((42, 150), BF16, device)
    for fill in (
        lambda out, **flag: out.quantize_(x, **flag),
        lambda out, **flag: quantizer.update_quantized(x, out, **flag),
        lambda out, **flag: out if flag else quantizer.quantize(x, out=out),
    ):
        out = quantizer.make_empty(x.shape, dtype=BF16, device=device, requires_grad=True)
        alias = out.detach()
        assert_same(fill(out, noop_flag=torch.ones(1)).dequantize(), torch.zeros_like(x))
        assert fill(out) is out and out.is_leaf
        assert_same(parts_of(alias), parts_of(quantizer(x)))
    wide = quantizer.quantize(x, dtype=FP32)
    assert_same(wide.dequantize(), quantizer(x).dequantize(dtype=FP32))


def test_a_tensor_of_another_format_or_shape_is_left_alone(device):
    x = uneven((4, 32), FP32, device)
    out = te.MXFP8Quantizer().make_empty(x.shape, device=device)
    with pytest.raises(ValueError, match="dst must be in this quantizer's format"):
        te.MXFP8Quantizer(te.DType.kFloat8E5M2).update_quantized(x, out)
    with pytest.raises(ValueError, match="shape and device of the values"):
        out.quantize_(x[:1])
    with pytest.raises(ValueError, match="dtype must be None or that of out"):
        te.MXFP8Quantizer().quantize(x, out=out, dtype=BF16)
    assert not out.dequantize().any()


def test_an_update_uses_the_given_scale_and_an_empty_tensor_moves_no_state(device):
    first, second = (te.Float8Quantizer(*torch.tensor([[scale], [0]], device=device)) for scale in (1.0, 100.0))
    state = torch.get_rng_state()
    te.NVFP4Quantizer(stochastic_rounding=True).make_empty((2, 16), device=device)
    assert_same(torch.get_rng_state(), state)
    out = second.update_quantized(torch.tensor([1e3], device=device), first.make_empty((1,), device=device))
    assert (out.item(), first.amax.item(), second.amax.item()) == (pytest.approx(4.48), 0, 1e3)


@each("name", QUANTIZERS)
@each("kept, dropped", [("rowwise", "columnwise"), ("columnwise", "rowwise")])
def test_dropping_and_making_copies(device, name, kept, dropped):
    quantizer, x = QUANTIZERS[name][0], uneven((42, 150), FP32, device)
    tensor = quantizer(x)
    earlier = tensor.detach()
    tensor.update_usage(**{f"{dropped}_usage": False})
    assert tensor.get_usages() == {kept: True, dropped: False}
    assert_same(parts_of(tensor.quantize_(3 * x)), parts_of(dataclasses.replace(quantizer, **{dropped: False})(3 * x)))
    assert_same(parts_of(earlier), parts_of(quantizer(x)))
    with pytest.raises(ValueError, match="rowwise_usage or columnwise_usage must be True"):
        tensor.update_usage(False, False)
    if name == "current":
        tensor.update_usage(True, True)
        assert_same(parts_of(tensor), parts_of(quantizer(3 * x)))
    else:
        with pytest.raises(ValueError, match="one with a single scale"):
            tensor.update_usage(True, True)


def test_a_stored_weight_keeps_its_one_copy():
    with te.quantized_model_init():
        weight = te.Linear(16, 16, device="cpu").weight
    weight.update_usage(rowwise_usage=True, columnwise_usage=False)
    with pytest.raises(ValueError, match="a stored weight's copies"):
        weight.update_usage(columnwise_usage=True)


@each("name", QUANTIZERS)
def test_a_scalar_is_quantized_like_a_vector_of_one(device, name):
    x = torch.tensor(-2.7, device=device)
    scalar, vector = (QUANTIZERS[name][0](values) for values in (x, x[None]))
    for write in lambda t: t, lambda t: t.copy_(5 * x), lambda t: t.mul_(3), lambda t: t.quantize_(x.expand(t.shape)):
        assert_same(write(scalar).dequantize(), write(vector).dequantize()[0])


def cast_shards(device):
    whole, world = uneven((42, 150), BF16, device), torch.distributed.group.WORLD
    whole[0, 0] = 2 * whole.abs().max()
    own = torch.distributed.get_rank()
    shard, expected = whole.chunk(2)[own], te.Float8CurrentScalingQuantizer()(whole).dequantize().chunk(2)[own]
    quantizer = te.Float8CurrentScalingQuantizer(with_amax_reduction=True, amax_reduction_group=world)
    for tensor in quantizer(shard), quantizer.make_empty(shard.shape, dtype=BF16, device=device).quantize_(shard):
        assert_same(tensor.dequantize(), expected)
        assert_same(parts_of(tensor)["columnwise"], parts_of(tensor)["rowwise"].T)


def test_shards_that_share_their_amax_get_the_codes_of_the_whole(device):
    ranks.run(2, cast_shards, device)


def test_settings_that_cannot_take_effect_are_refused():
    with pytest.raises(ValueError, match="amax_reduction_group must be given"):
        te.Float8CurrentScalingQuantizer(with_amax_reduction=True)(torch.ones(2))
    with pytest.raises(NotImplementedError, match="with_amax_reduction"):
        te.NVFP4Quantizer(with_amax_reduction=True)
    with pytest.raises(ValueError, match="with_random_sign_mask must be True"):
        te.NVFP4Quantizer(with_rht=True, with_random_sign_mask=False)


def test_a_backward_pass_notices_that_a_saved_tensor_decodes_to_other_values(device):
    x, weight = uneven((32, 48), FP32, device), torch.ones(32, 48, device=device, requires_grad=True)
    same, other = te.Float8CurrentScalingQuantizer()(x), te.NVFP4Quantizer()(x)
    expected, sums = same.dequantize(), [(weight * tensor).sum() for tensor in (same, other)]
    for tensor in same, other:
        tensor.update_usage(rowwise_usage=False)
    sums[0].backward()
    assert_same(weight.grad, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sums[1].backward()
