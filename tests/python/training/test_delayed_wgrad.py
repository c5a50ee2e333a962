"""`delay_wgrad_compute`: `backward_dw` gives the weight gradients that the backward pass would have."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from support.checks import BF16, FP32, assert_same, each, leaf, quantized, random, randomize, step
from support.every_recipe import RECIPES

MODULES = {
    "Linear": partial(te.Linear, 40, 40),
    "split": partial(te.LayerNormLinear, 40, 40, parameters_split=("a", "b")),
    "LayerNormMLP": partial(te.LayerNormMLP, 40, 48, activation="swiglu"),
}


def twins(name, device, dtype=BF16, **options):
    plain = randomize(MODULES[name](params_dtype=dtype, device=device, **options), dtype)
    delaying = MODULES[name](params_dtype=dtype, device=device, delay_wgrad_compute=True, **options)
    delaying.load_state_dict(plain.state_dict())
    return plain, delaying


def weights(module):
    return [parameter for parameter in module.parameters() if parameter.dim() == 2]


def gradients(module):
    return {name: None if p.grad is None else p.grad.clone() for name, p in module.named_parameters()}


@each("recipe", RECIPES)
@each("name", MODULES)
def test_microbatches_are_finished_oldest_first_with_the_same_bits(device, recipe, name):
    plain, delaying = twins(name, device)
    data = [random((2, rows, 40), BF16, device, scale) for rows, scale in ((32, 1), (0, 1), (7, 0.1))]

    def run(module):
        torch.manual_seed(1)
        for x, dy in data:
            x = x.clone().requires_grad_()
            with quantized(RECIPES[recipe]):
                y = module(x)
            y.backward(dy)
            yield y.detach(), x.grad, gradients(module)

    expected, actual = list(run(plain)), list(run(delaying))
    assert_same([results[:2] for results in actual], [results[:2] for results in expected])
    assert not any(weight.grad is not None and weight.grad.any() for weight in weights(delaying))
    names = [key for key, parameter in plain.named_parameters() if parameter.dim() == 2]
    for _, _, so_far in expected:
        delaying.backward_dw()
        assert_same([weight.grad for weight in weights(delaying)], [so_far[key] for key in names])
    assert_same(gradients(delaying), gradients(plain))
    assert_same(delaying.state_dict(), plain.state_dict())


@each("recipe", ["plain", "delayed"])
def test_main_grad_is_written_by_backward_dw(device, recipe):
    plain, delaying = modules = twins("LayerNormMLP", device, fuse_wgrad_accumulation=True)
    data = random((2, 2, 32, 40), BF16, device)
    for module in modules:
        for weight in weights(module):
            weight.main_grad = torch.ones_like(weight, dtype=FP32)
        for (x, dy), first in zip(data, (True, False), strict=True):
            step(module, x, dy, recipe, partial(module, is_first_microbatch=first))
    assert all((weight.main_grad == 1).all() for weight in weights(delaying))
    delaying.backward_dw()
    delaying.backward_dw()
    assert_same([w.main_grad for w in weights(delaying)], [w.main_grad for w in weights(plain)])
    assert all(weight.grad is None for weight in weights(delaying))


@each("way", ["checkpoint", "reentrant", "compile", "stored", "side stream"])
def test_other_ways_to_run_it(device, way):
    with te.quantized_model_init(enabled=way == "stored"):
        plain, delaying = twins("LayerNormMLP", device)
    x, dy = random((2, 32, 40), BF16, device)
    calls = {
        "checkpoint": partial(checkpoint, delaying, use_reentrant=False),
        "reentrant": partial(checkpoint, delaying, use_reentrant=True),
        "compile": way == "compile" and torch.compile(delaying, backend="aot_eager"),
    }
    expected = step(plain, x, dy, "current")
    assert_same(step(delaying, x, dy, "current", calls.get(way))["x"], expected["x"])
    backend = getattr(torch, device)
    backend.synchronize()
    with backend.stream(backend.Stream() if way == "side stream" else None):
        delaying.backward_dw()
    backend.synchronize()
    assert_same(gradients(delaying), gradients(plain))


def test_hooks_on_a_weight_see_its_gradient_and_a_frozen_one_gets_none(device):
    plain, delaying = twins("LayerNormMLP", device)
    x, dy, seen = *random((2, 8, 40), BF16, device), []
    delaying.fc1_weight.requires_grad_(False)
    delaying.fc2_weight.register_hook(seen.append)
    step(delaying, x, dy)
    delaying.backward_dw()
    assert_same(seen[-1], step(plain, x, dy)["fc2_weight"])
    assert delaying.fc1_weight.grad is None


def test_explain_lists_both_halves(device):
    _, delaying = twins("Linear", device)
    assert {"dgrad", "wgrad"} <= {step.name for step in te.explain(delaying, leaf((8, 40), BF16, device))}


def test_misuse_is_refused(device):
    plain, delaying = twins("Linear", device)
    plain.backward_dw()
    x, dy = (random((8, 40), BF16, device) for _ in range(2))
    for changed, name in (x, "x"), (dy, "the gradient of y"):
        delaying(x).backward(dy)
        with pytest.raises(RuntimeError, match="backward_dw needs a backward pass"):
            copy.deepcopy(delaying).backward_dw()
        changed.mul_(2)
        with pytest.raises(RuntimeError, match=f"Linear: {name} was changed in place"):
            delaying.backward_dw()
    with pytest.raises(RuntimeError, match="backward_dw needs a backward pass"):
        delaying.backward_dw()
