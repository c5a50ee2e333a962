"""Weights that are quantized once: between microbatches, and for good."""

import copy

import pytest
import torch

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._quantization import weights
from support.checks import BF16, FP32, LLAMA, NO_DROPOUT, assert_same, build, each, quantized, random, step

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
def test_a_write_through_data_never_meets_the_cache(grouped, kind):
    layer, name, arguments = dense_or_grouped(grouped, "cpu")
    with te.autocast(recipe=kind()), torch.no_grad():
        layer(*arguments, is_first_microbatch=True)
        getattr(layer, name).data[3, 5] = 0.1
        assert_same(layer(*arguments, is_first_microbatch=False), layer(*arguments))


@each("grouped,kind", [*((False, kind) for kind in KINDS), *((True, kind) for kind in KINDS[:3])])
@each("written", [(3, slice(None)), (slice(None), 5)])
def test_a_device_shows_a_stale_copy_as_nan(device, grouped, kind, written, monkeypatch):
    monkeypatch.setattr(weights, "_is_on_host", lambda _: False)
    layer, name, arguments = dense_or_grouped(grouped, device)
    with te.autocast(recipe=kind()), torch.no_grad():
        first = layer(*arguments, is_first_microbatch=True)
        assert_same(layer(*arguments, is_first_microbatch=False), first)
        getattr(layer, name).data[written] = 0.1
        assert layer(*arguments, is_first_microbatch=False).isnan().any()
        assert_same(layer(*arguments, is_first_microbatch=True), layer(*arguments))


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
