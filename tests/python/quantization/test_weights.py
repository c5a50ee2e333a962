"""Weights that are quantized once: between microbatches, and for good."""

import copy
import functools
import math
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._bridge import native
from support.checks import BF16, FP16, FP32, LLAMA, NO_DROPOUT, assert_same, build, each, quantized, random, step

KINDS = [
    recipes.Float8CurrentScaling,
    recipes.Float8RowScaling,
    recipes.Float8BlockScaling,
    recipes.MXFP8BlockScaling,
    recipes.NVFP4BlockScaling,
]


def seeded_step(*arguments):
    torch.manual_seed(1)
    return step(*arguments)


def casts_of_weights(module, x, **keywords):
    return [step for step in te.explain(module, x, **keywords) if "weight." in step.name]


@each("kind", KINDS)
@each("options", [LLAMA, {}])
def test_cached_weights_give_the_same_bits(device, kind, options):
    layer = build(te.TransformerLayer, 32, 44, 4, dtype=FP32, device=device, **options, **NO_DROPOUT)
    x, dy = random((3, 5, 32), FP32, device), random((3, 5, 32), FP32, device)
    expected = seeded_step(layer, x, dy, kind())
    for first in (True, False):
        assert_same(
            seeded_step(layer, x, dy, kind(), lambda x, first=first: layer(x, is_first_microbatch=first)), expected
        )


def test_later_microbatches_reuse_the_bytes_with_their_scale(device):
    layer = build(te.Linear, 16, 16, dtype=FP32, device=device, bias=False)
    x = torch.eye(16, device=device)
    with quantized("delayed"):
        first = layer(x, is_first_microbatch=True)
    layer._scaling[0].tensor[0, 1] *= 0.7  # the weight's scale
    with quantized("delayed"):
        assert_same(layer(x, is_first_microbatch=False), first)
        assert not torch.equal(layer(x, is_first_microbatch=True), first)


@each("change", ["step", "load", "recipe"])
def test_any_change_refreshes_the_cache(device, change):
    layer = build(te.Linear, 16, 16, dtype=FP32, device=device)
    x, dy = random((5, 16), FP32, device), random((5, 16), FP32, device)
    recipe = recipes.Float8CurrentScaling()
    step(layer, x, dy, recipe, lambda x: layer(x, is_first_microbatch=True))
    if change == "step":
        torch.optim.SGD(layer.parameters(), lr=1).step()
    elif change == "load":
        layer.load_state_dict({name: 100 * value for name, value in layer.state_dict().items()})
    else:
        recipe = recipes.Float8RowScaling()
    assert_same(step(layer, x, dy, recipe, lambda x: layer(x, is_first_microbatch=False)), step(layer, x, dy, recipe))


def dense_or_grouped(grouped, device):
    """A layer, the name of its weight, and the arguments for which its output repeats that weight's transpose."""
    x = torch.eye(16, device=device).repeat(5, 1)  # too many tokens for the thin GEMM, which sums in another order
    if grouped:
        return te.GroupedLinear(1, 16, 16, bias=False, device=device), "weight0", (x, [len(x)])
    return te.Linear(16, 16, bias=False, device=device), "weight", (x,)


@each("grouped", [False, True])
@each("source", ["same address", "same storage", "transposed", "data", "inference"])
def test_the_cache_is_never_another_tensors(device, grouped, source):
    with torch.inference_mode(source == "inference"), quantized("current"):
        layer, name, arguments = dense_or_grouped(grouped, device)
        memory, own = torch.empty(16, 16, device=device), getattr(layer, name)
        for number in range(3):
            values = random((16, 16), FP32, device)
            memory.data.copy_(values)
            weight = own
            if source == "same address":
                weight = torch.nn.Parameter(torch.from_dlpack(memory))
            elif source == "same storage":
                weight = memory.data
            elif source == "data":
                own.data = torch.from_dlpack(memory)
            elif source == "inference":
                own.copy_(values)
            else:
                own.data = own.data.T if number else values
                if grouped and number:
                    own.data = own.data.contiguous()
            found, expected = (
                torch.func.functional_call(layer, {name: weight}, arguments, {"is_first_microbatch": first})
                for first in (number == 0, None)
            )
            assert_same(found, expected)


@each("grouped", [False, True])
@each("kind", KINDS)
def test_a_write_through_data_never_meets_the_cache(device, grouped, kind):
    layer, name, arguments = dense_or_grouped(grouped, device)
    with te.autocast(recipe=kind()), torch.no_grad():
        layer(*arguments, is_first_microbatch=True)
        for value in 0.1, -3.0:
            getattr(layer, name).data[3, 5] = value
            assert_same(layer(*arguments, is_first_microbatch=False), layer(*arguments))


@each("grouped,kind", [*((False, kind) for kind in KINDS), *((True, kind) for kind in KINDS[:3])])
def test_an_unchanged_weight_is_not_cast_again(device, grouped, kind):
    layer, name, arguments = dense_or_grouped(grouped, device)
    with te.autocast(recipe=kind()), torch.no_grad():
        layer(*arguments, is_first_microbatch=True)
        for value in None, 0.1:
            if value is not None:
                getattr(layer, name).data[3, 5] = value
                assert layer(*arguments, is_first_microbatch=False).any()
            layer._scaling[0].cached_weight.copies.inputs["rowwise"].data.view(torch.uint8).zero_()
            assert not layer(*arguments, is_first_microbatch=False).any()


def test_a_pending_backward_pass_keeps_the_copy_of_its_own_weight(device):
    layer, _, (x,) = dense_or_grouped(False, device)
    x, weights = x.requires_grad_(), [random((16, 16), FP32, device) for _ in range(2)]

    def gradient(first):
        with quantized("current"):
            keywords = {"is_first_microbatch": first}
            y, _ = [torch.func.functional_call(layer, {"weight": each}, (x,), keywords) for each in weights]
        return torch.autograd.grad(y.sum(), x)

    assert_same(gradient(False), gradient(None))


@each("grouped,undoing", [(False, "in place"), (True, "in place"), (False, "other data")])
def test_a_write_that_is_undone_misses_a_pending_backward_pass(device, grouped, undoing):
    layer, name, (x, *rest) = dense_or_grouped(grouped, device)
    weight, x = getattr(layer, name), x.requires_grad_()
    values = weight.detach().clone()
    with quantized("current"):
        expected = torch.autograd.grad(layer(x, *rest).sum(), x)
        y = layer(x, *rest, is_first_microbatch=True)
        weight.data.neg_()
        layer(x, *rest, is_first_microbatch=False)
    if undoing == "in place":
        weight.data.neg_()
    else:
        weight.data = values
    assert_same(torch.autograd.grad(y.sum(), x), expected)


@each("change", ["counted write", "freed"])
def test_pending_backward_passes_keep_their_copies_of_a_weight_that_is_gone(device, change):
    layer, _, (x,) = dense_or_grouped(False, device)
    with quantized("current"):
        expected = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
        results = [layer(x, is_first_microbatch=first) for first in (True, False)]
    if change == "freed":
        layer.weight.untyped_storage().resize_(0)
    else:
        layer.weight.detach().neg_()
    for y in results:
        assert_same(torch.autograd.grad(y.sum(), x), expected)


@each("grouped", [False, True])
@each("first", [True, False])
def test_a_validation_leaves_the_delayed_scales_alone(device, grouped, first):
    layer, _, arguments = dense_or_grouped(grouped, device)
    with quantized("delayed"):
        layer(*arguments)
    before = layer.get_extra_state()
    with quantized("delayed"), torch.no_grad():
        layer(*arguments, is_first_microbatch=first)
    assert_same(layer.get_extra_state(), before)


@each("grouped", [False, True])
def test_microbatches_of_a_validation_before_there_are_delayed_scales(device, grouped):
    layer, _, arguments = dense_or_grouped(grouped, device)
    with quantized("delayed"), torch.no_grad():
        for first in True, False:
            assert_same(layer(*arguments, is_first_microbatch=first), layer(*arguments))


@each("dtype", [FP32, BF16, torch.float64])
def test_a_stored_weight_keeps_its_attributes_when_its_layer_is_converted(device, dtype):
    with te.quantized_model_init():
        layer = te.Linear(16, 16, device=device)
    total = torch.zeros(16, 16, device=device)
    vars(layer.weight).update(main_grad=total, overwrite_main_grad=True)
    layer.to(device, dtype)
    assert layer.weight.dtype == dtype and layer.weight.main_grad is total and layer.weight.overwrite_main_grad


@each("reentrant", [False, True])
@each("between", ["nothing", "first microbatch", "validation"])
def test_a_recomputed_microbatch_has_the_copies_of_its_first_pass(device, reentrant, between):
    original, _, (x,) = dense_or_grouped(False, device)

    def gradients(call):
        layer, leaf = copy.deepcopy(original), x.clone().requires_grad_()

        def microbatch(first):
            with quantized("delayed"):
                y = call(lambda x: layer(x, is_first_microbatch=first).sin(), leaf)
            layer._scaling[0].tensor[0, 1] *= 0.7  # so that each cast of the weight gives other codes
            return y.sum()

        losses = [microbatch(True), microbatch(False)]
        if between == "first microbatch":
            microbatch(True)
        elif between == "validation":
            with quantized("delayed"), torch.no_grad():
                layer(x, is_first_microbatch=False)
        for loss in losses:
            loss.backward()
        return leaf.grad, microbatch(False).detach() if between != "validation" else None

    expected = gradients(lambda function, x: function(x))
    assert_same(gradients(functools.partial(checkpoint, use_reentrant=reentrant)), expected)


@each("reentrant", [None, False, True])
def test_a_loss_keeps_no_copies_after_its_backward_pass(device, reentrant):
    layer, _, (x,) = dense_or_grouped(False, device)
    call = layer if reentrant is None else functools.partial(checkpoint, layer, use_reentrant=reentrant)
    with quantized("delayed"):
        layer(x, True)
        loss = call(x.requires_grad_(), False).sum()
    copies = weakref.ref(layer._scaling[0].cached_weight.copies.inputs["rowwise"])
    loss.backward()
    with quantized("delayed"):
        layer(x, True)
    assert copies() is None


def reference_checksum(parts):
    """The sum of SplitMix64's outputs, with each word of eight bytes as the seed and its place as the count."""
    data = [part.cpu().contiguous().view(torch.uint8).numpy().tobytes() for part in parts]
    words = np.frombuffer(b"".join(each + bytes(-len(each) % 8) for each in data), "<u8")
    x = words + np.arange(1, len(words) + 1, dtype="u8") * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x.view("i8").sum()


@pytest.mark.kernels
@each("rows,columns", [([1], 1), ([0, 5], 3), ([7, 2, 9], 37), ([3] * 35, 5), ([1029, 4], 1100)])
def test_the_checksum_covers_every_byte(device, rows, columns):
    parts = [random((count, columns), BF16, device) for count in rows]
    inputs = {f"weight.{number}": part for number, part in enumerate(parts)}
    inputs["checksum"] = checksum = torch.ones(1, dtype=torch.int64, device=device)
    names = "rowwise", "rowwise.scale_inv", "columnwise", "columnwise.scale_inv"
    copies = dict(zip(names, native.run("quantize_weight", "format=e4m3", inputs), strict=True))
    assert int(checksum) == reference_checksum(parts)
    parts[-1][-1, -1] = 9
    assert native.run("quantize_weight", "format=e4m3", inputs | copies) == []
    assert int(checksum) == reference_checksum(parts)
    rowwise, columnwise, scale_inv = native.run("quantize", "format=e4m3", {"x": torch.cat(parts)})
    for found, expected in zip(copies.values(), (rowwise, scale_inv, columnwise, scale_inv), strict=True):
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.kernels
@each("dtypes", [(FP32,), (BF16,), (FP16,), (FP16, FP16), (BF16, FP32)])
@each("largest", [-300.0, math.inf, math.nan])
def test_the_checksums_pass_finds_the_amax_in_any_place(device, dtypes, largest):
    """The last places lie in bytes that fill no load."""
    for place in 0, 1, 2, 3, 600, -7, -4, -3, -2, -1:
        parts = [random((33, 31), dtype, device) for dtype in dtypes]
        parts[-1].view(-1)[place] = largest
        inputs = {f"weight.{number}": part for number, part in enumerate(parts)}
        checksum = torch.zeros(1, dtype=torch.int64, device=device)
        found = native.run("quantize_weight", "format=e4m3 dtype=float32", inputs | {"checksum": checksum})
        rowwise, _, scale_inv = native.run("quantize", "format=e4m3", {"x": torch.cat(parts)})
        assert torch.equal(found[1].view(torch.int32), scale_inv.view(torch.int32))
        assert torch.equal(found[0].view(torch.uint8), rowwise.view(torch.uint8))


def test_the_cache_follows_quantized_experts_and_lets_a_module_move(device):
    with te.quantized_model_init():
        layer, _, arguments = dense_or_grouped(True, device)
    with quantized("current"), torch.no_grad():
        first = layer(*arguments, is_first_microbatch=True)
        layer.weight0.data.neg_()
        assert_same(layer(*arguments, is_first_microbatch=False), -first)
    assert layer.half().weight0.dtype is torch.float16


def stored_and_plain(kind, device, dtype=FP32, sizes=(256, 384)):
    plain = build(te.Linear, *sizes, dtype=dtype, device=device)
    with te.quantized_model_init(recipe=kind()):
        stored = te.Linear(*sizes, params_dtype=dtype, device=device)
    stored.load_state_dict(plain.state_dict())
    return stored, plain


@each("kind", KINDS)
@each("sizes", [(256, 384), (100, 37)])
def test_stored_weights_give_the_results_of_plain_ones(device, kind, sizes):
    stored, plain = stored_and_plain(kind, device, sizes=sizes)
    x, dy = random((9, sizes[0]), FP32, device), random((9, sizes[1]), FP32, device)
    found, expected = seeded_step(stored, x, dy, kind()), seeded_step(plain, x, dy, kind())
    # The column-wise copy comes from the stored values.
    plain.load_state_dict(stored.state_dict())
    torch.testing.assert_close(found.pop("x"), seeded_step(plain, x, dy, kind())["x"])
    del expected["x"]
    assert_same(found, expected)


@each("recipe", ["plain", recipes.Float8RowScaling()])
def test_stored_weights_serve_other_recipes_and_none(device, recipe):
    stored, plain = stored_and_plain(recipes.Float8BlockScaling, device, sizes=(100, 37))
    plain.load_state_dict(stored.state_dict())
    x, dy = random((9, 100), FP32, device), random((9, 37), FP32, device)
    assert_same(step(stored, x, dy, recipe), step(plain, x, dy, recipe))


@each("kind", KINDS)
@each("enabled", [True, False])
def test_a_frozen_weight_costs_about_a_byte_under_an_adapter(device, kind, enabled):
    stored, _ = stored_and_plain(kind, device, BF16)
    stored.requires_grad_(False)
    adapter = torch.nn.Linear(256, 256, bias=False, dtype=BF16, device=device)
    x = adapter(random((4, 256), BF16, device))
    held = {part.data_ptr(): part.nbytes for part in stored.weight._parts().values()}

    def keep(tensor):
        held[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), te.autocast(enabled, recipe=kind()):
        y = stored(x)
    y.sum().backward()
    assert sum(held.values()) < 1.1 * stored.weight.numel()
    assert adapter.weight.grad.abs().max() > 0


@each("kind", KINDS)
def test_a_state_dict_is_plain_and_loads_to_the_same_codes(device, kind):
    stored, _ = stored_and_plain(kind, device, BF16)
    other, _ = stored_and_plain(kind, device, BF16)
    state = stored.state_dict()
    assert {type(value.clone()) for value in state.values()} == {torch.Tensor}
    other.load_state_dict(state)
    assert_same(other.weight.dequantize(), stored.weight.dequantize())
    assert_same(copy.deepcopy(stored).weight.dequantize(), stored.weight.dequantize())


def test_a_whole_layer_from_the_meta_device_trains(device):
    with te.fp8_model_init(preserve_high_precision_init_val=True):
        layer = te.TransformerLayer(32, 48, 4, device="meta", **LLAMA, **NO_DROPOUT)
    layer.to_empty(device=device).reset_parameters()
    weight = layer.layernorm_mlp.fc2_weight
    assert isinstance(weight, te.QuantizedTensor)
    torch.testing.assert_close(weight.dequantize().cpu(), weight.get_high_precision_init_val(), rtol=2**-4, atol=1e-5)
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None
    x, before = random((2, 5, 32), FP32, device), weight.dequantize().detach()
    step(layer, x, x, "delayed")
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert not torch.equal(weight.dequantize(), before)
    with quantized("current"), torch.no_grad():
        assert casts_of_weights(layer, x) == []


def test_split_weights_cannot_be_stored_quantized():
    with pytest.raises(ValueError, match="fuse_qkv_params=True"), te.quantized_model_init():
        te.TransformerLayer(32, 48, 4)
