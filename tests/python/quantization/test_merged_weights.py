"""Taking an update back, as unmerging an adapter does, gives the earlier codes."""

import pytest
import torch

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, FP32, assert_same, each, random
from support.update_runs import ONE_ROUNDING, SHAPE, adapted, distance, quantized_layer, values


@pytest.mark.filterwarnings("ignore:Unmerge result can be inaccurate")
@each("kind", ["lora", "dora", "ia3", "ia3 of inputs"])
@each("dtype", [FP32, BF16])
@each("size,count", [(1e-3, 1), (1e-2, 1), (0.1, 1), (1e-2, 2)])
@each("safe", [False, True])
def test_unmerging_gives_the_same_weight_back(device, kind, dtype, size, count, safe):
    model, weight, names = adapted(kind, dtype, size, count, device)
    start = values(weight)
    for _ in range(3):
        model.merge_adapter(names, safe_merge=safe)
        assert size < 1e-2 or not torch.equal(values(weight), start)
        model.unmerge_adapter()
        assert_same(values(weight), start)


@pytest.mark.filterwarnings("ignore:Unmerge result can be inaccurate", "ignore:Already following adapters")
@each("kind,size", [("lora", 3), ("dora", 1), ("dora", 3), ("ia3", 0.1), ("ia3", 1), ("ia3 of inputs", 1)])
@each("recipe", [None, recipes.NVFP4BlockScaling])
@each("dtype", [FP32, BF16])
def test_unmerging_gives_a_weight_back_of_which_the_merge_left_little(device, kind, size, recipe, dtype):
    model, weight, names = adapted(kind, dtype, size, 2, device, recipe)
    start = values(weight)
    for name in names:
        model.merge_adapter([name])
    assert distance(weight, start) > 0.05
    model.unmerge_adapter()
    assert_same(values(weight), start)


def test_unmerging_keeps_what_was_written_since_the_merge(device):
    model, weight, names = adapted("lora", FP32, 1e-2, 1, device)
    start = values(weight)
    model.merge_adapter(names)
    weight.data[:8] += 0.1
    model.unmerge_adapter()
    start[:8] += 0.1
    assert distance(weight, start) < 1.5 * ONE_ROUNDING


def test_unmerging_keeps_a_permutation_since_the_merge(device):
    model, weight, names = adapted("lora", FP32, 1e-3, 1, device)
    start = values(weight)
    model.merge_adapter(names)
    weight.data.copy_(values(weight).flip(0))
    model.unmerge_adapter()
    assert distance(weight, start.flip(0)) < 1.5 * ONE_ROUNDING


@each("write", [lambda w, change: w.add_(change), lambda w, change: w.copy_(w + change)])
@each("rest", ["share", "other"])
def test_a_write_that_takes_back_only_most_of_an_update_keeps_the_rest(device, write, rest):
    layer, change = quantized_layer(recipes.Float8BlockScaling, device), random(SHAPE, FP32, device, 1e-3)
    left = 0.05 * (change if rest == "share" else random(SHAPE, FP32, device, 1e-3))
    start = values(layer.weight)
    write(layer.weight.data, change)
    write(layer.weight.data, left - change)
    assert not torch.equal(values(layer.weight), start)


def test_later_small_updates_are_kept_like_the_first(device):
    with te.quantized_model_init(recipe=recipes.Float8BlockScaling()):
        weight = te.Linear(512, 512, device=device).weight.data
    for _ in range(3):
        start, change = values(weight), random(weight.shape, FP32, device, 1e-4)
        assert abs(((values(weight.add_(change)) - start) * change).sum() / change.square().sum() - 1) < 0.05
