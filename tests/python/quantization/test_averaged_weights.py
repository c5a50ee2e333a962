"""An average of quantized weights ends one rounding away from that of plain ones."""

import copy

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

from octavo import recipe as recipes
from support.checks import BF16, FP32, assert_same, each, random
from support.update_runs import (
    COLUMNS,
    ONE_ROUNDING,
    RECIPES,
    ROWS,
    SHAPE,
    distance,
    plain_copy,
    quantized_layer,
    values,
)


def by_loading(average, new, decay):
    average.load_state_dict({"weight": decay * average.state_dict()["weight"] + (1 - decay) * new})


AVERAGES = {
    "copy": lambda m, new, decay: m.weight.data.copy_(decay * m.weight.data + (1 - decay) * new),
    "assignment": lambda m, new, decay: setattr(m.weight, "data", decay * m.weight.data + (1 - decay) * new),
    "lerp": lambda m, new, decay: m.weight.data.lerp_(new, 1 - decay),
    "entry": lambda m, new, decay: (v := m.state_dict()["weight"]).copy_(decay * v + (1 - decay) * new),
    "load": by_loading,
}


@each("recipe", RECIPES[:2])
@each("dtype", [FP32, BF16])
@each("way", AVERAGES)
@each("decay,pace", [(0.99, 1e-3), (0.9, 4e-3), (0.7, 4e-3)])
def test_a_moving_average_is_one_rounding_from_a_plain_one(device, recipe, dtype, way, decay, pace):
    layer = quantized_layer(recipe, device, dtype).requires_grad_(False)
    exact, narrow, walk = plain_copy(layer), plain_copy(layer, dtype), values(layer.weight)
    for _ in range(60):
        walk += random(SHAPE, FP32, device, pace)
        for model in layer, exact, narrow:
            AVERAGES[way](model, walk.to(dtype).to(model.weight.dtype), decay)
    # What the program's own BF16 arithmetic loses, it loses on any weight.
    assert distance(layer.weight, exact.weight) < ONE_ROUNDING + distance(narrow.weight, exact.weight)


@each("dtype", [FP32, BF16])
def test_an_average_of_a_list_with_plain_tensors_is_that_of_the_weight_alone(device, dtype):
    layer = quantized_layer(recipes.Float8BlockScaling, device, dtype).requires_grad_(False)
    alone, exact, target = copy.deepcopy(layer), values(layer.weight), random(SHAPE, dtype, device, 0.02)
    norm, expected, ones = (torch.full((8,), value, device=device) for value in (0.0, 0.0, 1.0))
    for _ in range(60):
        get_ema_multi_avg_fn(0.999)([layer.weight, norm], [target, ones], None)
        for average, new in (alone.weight, target), (exact, target.float()), (expected, ones):
            average.lerp_(new, 1 - 0.999)
    assert_same([values(layer.weight), norm], [values(alone.weight), expected])
    assert distance(layer.state_dict()["weight"], exact) < 1e-4


LERPS = {
    "method": lambda average, new: average.lerp_(new, 1 / 32),
    "tensor weight": lambda average, new: average.lerp_(new, torch.full_like(new, 1 / 32)),
    "list": lambda average, new: torch._foreach_lerp_([average], [new], 1 / 32),
    "list of weights": lambda average, new: torch._foreach_lerp_([average], [new], [1 / 32]),
}


@each("way", LERPS)
@each("quantized", ["average", "model", "both"])
def test_state_dicts_in_bf16_are_averaged_though_their_entries_are_in_fp32(device, way, quantized):
    average, model = (quantized_layer(recipes.Float8BlockScaling, device, BF16) for _ in range(2))
    average = plain_copy(average, BF16) if quantized == "model" else average.requires_grad_(False)
    model = plain_copy(model, BF16) if quantized == "average" else model
    exact = values(average.weight)
    for _ in range(4):
        LERPS[way](average.state_dict()["weight"], model.state_dict()["weight"])
        exact.lerp_(values(model.weight), 1 / 32)
    assert distance(average.weight, exact) < ONE_ROUNDING


def test_lerp_with_an_entry_in_fp32_has_the_dtype_of_its_start(device):
    entry = quantized_layer(recipes.Float8BlockScaling, device, BF16).state_dict()["weight"]
    other, weight = random(SHAPE, BF16, device, 0.02), torch.tensor(0.001)
    assert_same(entry.lerp(other, weight), entry.clone().lerp(other.float(), weight))
    assert_same(other.lerp(entry, weight), other.lerp(entry.clone().to(BF16), weight))


WITHOUT_PROMOTION = {
    "addmm": lambda w, new, rows: w.addmm_(new[:, :4], new[:4], alpha=8),
    "index_add": lambda w, new, rows: w.index_add_(0, rows, new[rows]),
    "index_copy": lambda w, new, rows: w.index_copy_(0, rows, new[rows]),
    "index_put": lambda w, new, rows: w.__setitem__(rows, new[rows]),
    "scatter": lambda w, new, rows: w.scatter_(0, rows[:, None].expand(-1, COLUMNS), new),
    "masked_scatter": lambda w, new, rows: w.masked_scatter_(new > 0, new),
}


@each("way", WITHOUT_PROMOTION)
def test_an_entry_in_fp32_takes_operands_of_its_weights_dtype(device, way):
    layer = quantized_layer(recipes.Float8BlockScaling, device, BF16)
    plain, new = plain_copy(layer, BF16), random(SHAPE, BF16, device, 0.02)
    for model in layer, plain:
        WITHOUT_PROMOTION[way](model.state_dict()["weight"], new, torch.arange(0, ROWS, 2, device=device))
    assert distance(layer.weight, plain.weight) < ONE_ROUNDING


@each("dtype", [FP32, BF16])
@each("name,make", [("avg_fn", lambda _: None), ("avg_fn", get_ema_avg_fn), ("multi_avg_fn", get_ema_multi_avg_fn)])
def test_averaged_model_averages_quantized_weights(device, dtype, name, make):
    options = {name: make(0.9)}
    layer = quantized_layer(recipes.Float8BlockScaling, device, dtype)
    walk = values(layer.weight)
    ours, exact, narrow = (
        AveragedModel(each_layer, **options) for each_layer in (layer, plain_copy(layer), plain_copy(layer, dtype))
    )
    for _ in range(60):
        walk += random(SHAPE, FP32, device, 2e-3)
        layer.weight.data.copy_(layer.weight.quantizer(walk))
        for average, model in (ours, layer), (exact, plain_copy(layer)), (narrow, plain_copy(layer, dtype)):
            average.update_parameters(model)
    found, expected = ours.module.weight, exact.module.weight
    assert distance(found, expected) < ONE_ROUNDING + distance(narrow.module.weight, expected)


@each("recipe", RECIPES[:2])
@each("pace", [1e-4, 1e-3, 3e-3])
@each("source", ["the weight", "a master"])
def test_steps_that_are_copied_in_add_up_whatever_they_were_computed_from(device, recipe, pace, source):
    weight = quantized_layer(recipe, device).weight.data
    master = values(weight)
    for _ in range(40):
        step = random(SHAPE, FP32, device, pace)
        master += step
        weight.copy_(weight + step if source == "the weight" else master)
    assert distance(weight, master) < 1.25 * ONE_ROUNDING  # the errors of the first two writes stay
