"""A program that keeps writing to a quantized weight ends one rounding away from the same program on a plain one."""

import copy
from functools import partial
from unittest import mock

import torch
from torch import nn

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.optimizers import FusedAdam, FusedSGD
from support.checks import FP32, each, random
from support.update_runs import (
    ONE_ROUNDING,
    OPTIMIZERS,
    RECIPES,
    RESCALINGS,
    SHAPE,
    distance,
    plain_copy,
    quantized_layer,
    values,
)

NORMALIZATIONS = {
    "in place": lambda w: w.data.div_(4 * w.data.norm(dim=1, keepdim=True)),
    "copy": lambda w: w.data.copy_(nn.functional.normalize(w.data.float(), dim=1) / 4),
    "renorm": lambda w: w.data.renorm_(2, 0, 0.25),
}


def trained(weight, make_optimizer, write, gradient, steps=30):
    optimizer = make_optimizer([weight])
    for _ in range(steps):
        weight.grad = gradient.clone()
        optimizer.step()
        write(weight)
    optimizer.step()
    return optimizer.state[weight].get("master_param", weight).detach()


@each("recipe", RECIPES)
@each("kind", OPTIMIZERS)
@each("name", RESCALINGS)
def test_a_write_between_steps_loses_nothing_of_the_master(device, recipe, kind, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, (ours, theirs) = plain_copy(layer), OPTIMIZERS[kind]
    master = trained(layer.weight, ours, RESCALINGS[name], gradient)
    assert distance(master, trained(plain.weight, theirs, RESCALINGS[name], gradient)) < 1e-4
    assert distance(layer.weight, plain.weight) < ONE_ROUNDING


@each("recipe", RECIPES)
@each("kind", ["fused", "pytorch"])
@each("name", NORMALIZATIONS)
def test_rows_that_are_normalized_between_steps_keep_their_directions(device, recipe, kind, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, (ours, theirs) = plain_copy(layer), OPTIMIZERS[kind]
    found = trained(layer.weight, ours, NORMALIZATIONS[name], gradient)
    expected = trained(plain.weight, theirs, NORMALIZATIONS[name], gradient)
    # The program reads the norms of the rounded rows. The steps come to 14% of the weight.
    assert distance(found, expected) < 0.01
    assert distance(*(nn.functional.normalize(each_weight) for each_weight in (found, expected))) < 1e-3


def put_back_by_assignment(w):
    before = w.data.clone()
    w.data.add_(w.grad, alpha=1e-3)
    w.data = before


def put_back_by_copy(w):
    before = w.dequantize().detach()
    w.data.add_(w.grad, alpha=1e-3).copy_(before)


def swapped(w):
    before = w.data.clone()
    w.data.copy_(w.data + 1e-4).copy_(before)


@each("recipe", RECIPES[:2])
@each("kind", ["fused", "pytorch"])
@each("write", [put_back_by_assignment, put_back_by_copy, swapped])
def test_a_weight_that_is_changed_and_put_back_keeps_its_master(device, recipe, kind, write):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    twin, make_optimizer = copy.deepcopy(layer), OPTIMIZERS[kind][0]
    found = trained(layer.weight, make_optimizer, write, gradient, 10)
    assert distance(found, trained(twin.weight, make_optimizer, lambda _: None, gradient, 10)) < 1e-5


def replayed(weight, make_optimizer, write, gradient, steps):
    """As `trained`. On the CPU a replay is a step that may ask the host as little as a capture may."""
    optimizer, weight.grad = make_optimizer([weight]), gradient.clone()
    optimizer.step()
    if weight.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
    for step in range(steps):
        if step:
            write(weight)
        if weight.is_cuda:
            graph.replay()
        else:
            with mock.patch.object(te.QuantizedTensor, "_is_capturing", return_value=True):
                optimizer.step()
    return optimizer.state[weight]["master_param"]


def perturbed_twice(w):
    before = w.data.clone()
    w.data.add_(w.grad, alpha=1e-3).sub_(w.grad, alpha=2e-3).copy_(before)


BETWEEN_REPLAYS = {name: RESCALINGS[name] for name in ("decay", "rows by copy", "clamp")} | {
    "clone": lambda w: w.data.copy_(w.data.clone().mul_(0.999)),
    "put back": perturbed_twice,
    "put back decoded": put_back_by_copy,
}


@each("recipe", RECIPES[:2])
@each("make_optimizer", [partial(FusedAdam, capturable=True), FusedSGD])
@each("name", BETWEEN_REPLAYS)
def test_a_write_between_replays_loses_nothing_of_the_master(device, recipe, make_optimizer, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, write = plain_copy(layer), BETWEEN_REPLAYS[name]
    found = replayed(layer.weight, partial(make_optimizer, lr=2e-5), write, gradient, 12)
    optimizer = (torch.optim.SGD if make_optimizer is FusedSGD else torch.optim.Adam)(plain.parameters(), lr=2e-5)
    plain.weight.grad = gradient
    for step in range(13):
        if step > 1 and not name.startswith("put back"):
            write(plain.weight)
        optimizer.step()
    assert distance(found, plain.weight) < 1e-4


@each("recipe", [*RECIPES[:2], recipes.NVFP4BlockScaling])
@each("write", [torch.Tensor.mul_, lambda w, mask: w.copy_(w * mask), lambda w, mask: w.masked_fill_(~mask, 0)])
def test_a_mask_between_steps_leaves_zeros(device, recipe, write):
    weight, mask = quantized_layer(recipe, device).weight, random(SHAPE, FP32, device) > 0

    def prune(weight):
        write(weight.data, mask)
        assert not values(weight)[~mask].any()

    trained(weight, OPTIMIZERS["fused"][0], prune, random(SHAPE, FP32, device), 10)


PRUNINGS = {
    "fill": lambda w, mask: w.masked_fill_(mask, 0),
    "copy": lambda w, mask: w.copy_(w * ~mask),
    "difference": lambda w, mask: w.sub_(w * mask),
}


@each("recipe", [recipes.Float8BlockScaling, recipes.NVFP4BlockScaling])
@each("source", ["updates", "fused", "pytorch"])
@each("way", PRUNINGS)
def test_what_was_rounded_away_does_not_come_back_where_a_weight_is_pruned(device, recipe, source, way):
    weight, mask = quantized_layer(recipe, device).weight, random(SHAPE, FP32, device) > 0
    mask[:16] = True
    optimizer = None if source == "updates" else OPTIMIZERS[source][0]([weight], lr=1e-3)
    for _ in range(3):
        weight.grad = random(SHAPE, FP32, device)
        optimizer.step() if optimizer else weight.data.add_(weight.grad, alpha=1e-3)
    PRUNINGS[way](weight.data, mask)
    assert not values(weight)[mask].any()
    if optimizer:
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
        assert not values(weight)[mask].any()
