"""A weight that is used several times keeps every gradient in `main_grad`, whichever call asks to overwrite."""

import functools

import torch
import torch.utils.checkpoint

import octavo.pytorch as te
from support.checks import FP32, each, leaf

CALLS = {
    "plain": lambda function, x: function(x),
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "non_reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
}


def linear(device, **options):
    layer = te.Linear(16, 16, bias=False, fuse_wgrad_accumulation=True, device=device, **options)
    layer.weight.main_grad = torch.full_like(layer.weight, torch.nan)
    return layer


def assert_gradient(weight, loss):
    exact = weight.detach().cpu().double().requires_grad_()
    (expected,) = torch.autograd.grad(loss(exact), exact)
    assert (weight.main_grad.cpu() - expected).norm() < 2e-3 * expected.norm()  # a GPU may multiply in TF32


def wide(x):
    return x.detach().cpu().double()


@each("call", CALLS)
@each("flags", [(True, True), (True, False), (None, True), (None, None)])
@each("delays", [(False, False), (True, True), (True, False), (False, True)])
def test_tied_layers(device, call, flags, delays):
    first, second = layers = [linear(device, delay_wgrad_compute=delay) for delay in delays]
    second.weight = first.weight
    first.weight.overwrite_main_grad = True not in flags
    for _ in range(2):
        y = x = leaf((4, 16), FP32, device)
        for layer, flag in zip(layers, flags, strict=True):
            y = CALLS[call](functools.partial(layer, is_first_microbatch=flag), y)
        y.square().sum().backward()
        for layer in layers:
            if layer.delay_wgrad_compute:
                layer.backward_dw()
        assert_gradient(first.weight, lambda w, x=x: (wide(x) @ w.T @ w.T).square().sum())


@each("call", CALLS)
@each("order", [(0, 1), (1, 0)])
@each("later", [True, False])
def test_backward_passes_in_any_order(device, call, order, later):
    layer, inputs = linear(device), [leaf((4, 16), FP32, device) for _ in range(2)]
    outputs = [
        CALLS[call](functools.partial(layer, is_first_microbatch=flag), x)
        for flag, x in zip((True, later), inputs, strict=True)
    ]
    for number in order:
        outputs[number].square().sum().backward()
    assert_gradient(layer.weight, lambda w: (wide(torch.cat(inputs)) @ w.T).square().sum())


def test_a_validation_between_microbatches_discards_nothing(device):
    layer, x = linear(device), leaf((4, 16), FP32, device)
    layer(x, is_first_microbatch=True).sum().backward()
    with torch.no_grad():
        layer(x, is_first_microbatch=True)
    layer(x, is_first_microbatch=False).sum().backward()
    assert_gradient(layer.weight, lambda w: 2 * (wide(x) @ w.T).sum())


def test_a_weight_can_still_be_swapped_and_saved(device, tmp_path):
    layer = linear(device)
    layer(leaf((4, 16), FP32, device), is_first_microbatch=True).sum().backward()
    torch.save(layer.weight, tmp_path / "weight")
    loaded = torch.load(tmp_path / "weight", weights_only=True)
    torch.utils.swap_tensors(layer.weight, loaded)
    assert torch.equal(layer.weight, loaded)


def test_a_weight_twice_in_one_call(device):
    mlp = te.LayerNormMLP(16, 16, activation="relu", bias=False, fuse_wgrad_accumulation=True, device=device)
    mlp.fc2_weight, x = mlp.fc1_weight, leaf((4, 16), FP32, device)
    mlp.fc1_weight.main_grad = torch.full_like(mlp.fc1_weight, torch.nan)
    mlp(x, is_first_microbatch=True).square().sum().backward()
    assert_gradient(mlp.fc1_weight, lambda w: ((torch.layer_norm(wide(x), [16]) @ w.T).relu() @ w.T).square().sum())


@each("stacked", [True, False])
def test_experts_called_twice(device, stacked):
    options = {"single_grouped_weight": stacked, "fuse_wgrad_accumulation": True, "device": device}
    layer, x = te.GroupedLinear(2, 16, 16, bias=False, **options), leaf((4, 16), FP32, device)
    weights = list(layer.parameters())
    for weight in weights:
        weight.main_grad = torch.full_like(weight, torch.nan)
    layer(layer(x, [4, 0], True), [4, 0], True).square().sum().backward()
    assert_gradient(weights[0], lambda w: (wide(x) @ w.view(-1, 16)[:16].T @ w.view(-1, 16)[:16].T).square().sum())
