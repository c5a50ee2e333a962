"""Delayed scaling over several steps against a NumPy model, and the ways in which hidden state can go wrong."""

import copy
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Format
from support import reference
from support.checks import BF16, FP32, assert_same, build, compare, each, each_recipe, leaf, quantized, random, step
from support.reference_formats import DelayedScale

RECIPE = DelayedScaling(amax_history_len=3)


class Modelled:
    """A Linear, and what its three scales should be."""

    def __init__(self, device, recipe=RECIPE):
        self.module, self.device, self.recipe = build(te.Linear, 48, 32, dtype=FP32, device=device), device, recipe
        formats = ["e4m3", "e4m3", "e5m2" if recipe.fp8_format is Format.HYBRID else "e4m3"]
        rule = recipe.amax_history_len, recipe.margin, recipe.amax_compute_algo
        self.models = [DelayedScale(fp8, *rule) for fp8 in formats]

    def batch(self, size=1.0):
        return leaf((24, 48), FP32, self.device, size), random((24, 32), FP32, self.device, 1 / size)

    def verify(self, batches, outputs):
        """Checks the outputs, and the gradients summed over the batches."""
        leaves = {f"x{index}": x for index, (x, _) in enumerate(batches)} | dict(self.module.named_parameters())
        results = {f"output {index}": y for index, y in enumerate(outputs)}
        results |= {f"gradient of {name}": t.grad for name, t in leaves.items() if t.requires_grad}
        compare(
            results,
            lambda a, p: [reference.linear(a, p, p[f"x{index}"]) for index in range(len(batches))],
            leaves,
            [dy for _, dy in batches],
            FP32,
            self.device,
            lambda _: copy.deepcopy(self.models),
        )

    def advance(self, batches):
        for x, dy in batches:
            for model, values in zip(self.models, (x, self.module.weight, dy), strict=True):
                model.scale(values.detach().cpu().numpy())
        for model in self.models:
            model.update()
        self.module.zero_grad()

    def step(self, *sizes):
        train([self], sizes)


def train(layers, sizes):
    """One step, in which every layer is called once for each size."""
    batches = [[layer.batch(size) for size in sizes] for layer in layers]
    with quantized(layers[0].recipe):
        outputs = [[layer.module(x) for x, _ in own] for layer, own in zip(layers, batches, strict=True)]
    torch.autograd.backward([y for own in outputs for y in own], [dy for own in batches for _, dy in own])
    for layer, own, ys in zip(layers, batches, outputs, strict=True):
        layer.verify(own, ys)
        layer.advance(own)


@each(
    "options",
    [{}, {"amax_history_len": 1}, {"margin": 2}, {"amax_compute_algo": "most_recent"}, {"fp8_format": Format.E4M3}],
)
def test_scales_follow_the_history(device, options):
    """A step that is larger than its history saturates, and a large step is forgotten once the history has passed."""
    layer = Modelled(device, DelayedScaling(**{"amax_history_len": 3} | options))
    for size in 1, 30, 0.7, 0.1, 0.3, 0.2, 5, 1:
        layer.step(size)
        layer.module.weight.data.mul_(1.3)


def test_the_amax_covers_both_calls_of_a_layer(device):
    layer = Modelled(device, DelayedScaling(amax_history_len=1))
    for sizes in (1, 1), (9, 1), (1, 3), (1, 1):
        layer.step(*sizes)


def test_skipped_and_frozen_layers_hold_up_no_other(device):
    frozen, sometimes, always = (Modelled(device) for _ in range(3))
    frozen.module.requires_grad_(False)
    for index, size in enumerate([7, 1, 0.3, 2, 0.6, 1.5, 1]):
        train([frozen, sometimes, always] if index in (0, 5, 6) else [frozen, always], [size])


def test_backward_decodes_with_the_scales_of_its_forward(device):
    layer = Modelled(device)
    layer.step(1)
    (x, dy), (larger, _) = layer.batch(), layer.batch(100)
    with quantized(RECIPE):
        y = layer.module(x)
    for _ in range(2):
        with quantized(RECIPE):
            layer.module(larger)
    y.backward(dy)
    layer.verify([(x, dy)], [y])


def test_tied_weights_add_their_gradients(device):
    first, second = (build(te.Linear, 32, 32, dtype=FP32, device=device) for _ in range(2))
    second.weight.data.copy_(first.weight)
    apart = torch.nn.Sequential(first, second)
    tied = copy.deepcopy(apart)
    tied[1].weight = tied[0].weight
    for x, dy in random((3, 2, 16, 32), FP32, device):
        expected = step(apart, x, dy, RECIPE)
        expected["0.weight"] += expected.pop("1.weight")
        assert_same(step(tied, x, dy, RECIPE), expected)


def test_a_non_finite_amax_is_forgotten(device):
    layer = Modelled(device)
    layer.step(1)
    x, dy = layer.batch()
    x.data[0, 0], dy[1, 1] = float("nan"), float("inf")
    step(layer.module, x, dy, RECIPE)
    layer.advance([(x, dy)])
    for size in 4, 1, 1:
        layer.step(size)


def make_layer(device, dtype=FP32):
    torch.manual_seed(0)
    return build(te.TransformerLayer, 64, 80, 4, dtype=dtype, device=device)


def run_steps(module, recipe, call=None, between=lambda: None):
    results, parameter = [], next(module.parameters())
    for index, size in enumerate([1, 6, 0.5, 2]):
        torch.manual_seed(index)
        x, dy = random((2, 12, 3, 64), parameter.dtype, parameter.device, size)
        results.append(step(module, x, dy, recipe, call))
        between()
    return results, module.state_dict()


@each("mode", ["no_grad", "inference_mode"])
def test_validation_leaves_training_untouched(device, mode):
    module = make_layer(device)

    def validate():
        with getattr(torch, mode)(), quantized(RECIPE):
            module.eval()(random((12, 3, 64), FP32, device, 100))
        module.train()

    validate()
    assert_same(run_steps(module, RECIPE, between=validate), run_steps(make_layer(device), RECIPE))


@each_recipe
@each("reentrant", [False, True])
def test_recomputation_changes_nothing(device, recipe, reentrant):
    module = make_layer(device)
    wrapped = run_steps(module, recipe, partial(checkpoint, module, use_reentrant=reentrant))
    assert_same(wrapped, run_steps(make_layer(device), recipe))


@each("reentrant", [False, True])
@each("order", [(0, 1, 2), (2, 1, 0)])
def test_recomputation_with_several_microbatches_in_flight(device, reentrant, order):
    def run(wrap):
        module, results = make_layer(device), []
        for _ in range(2):
            batches = [random((2, 12, 3, 64), FP32, device, size) for size in (1, 8, 0.3)]
            outputs = []
            for x, _ in batches:
                with quantized(RECIPE):
                    outputs.append(wrap(module, x.clone().requires_grad_()))
            for index in order:
                outputs[index].backward(batches[index][1])
                results.append([parameter.grad.clone() for parameter in module.parameters()])
        return results, module.state_dict()

    assert_same(run(partial(checkpoint, use_reentrant=reentrant)), run(lambda module, x: module(x)))


def test_converting_the_dtype_leaves_the_scales_alone(device):
    module = make_layer(device, BF16)
    converted = run_steps(module, RECIPE, between=lambda: module.float().bfloat16())
    assert_same(converted, run_steps(make_layer(device, BF16), RECIPE))


def test_a_copy_has_scales_of_its_own(device):
    layer = Modelled(device)
    layer.step(1)
    twin = copy.deepcopy(layer)
    for size in 20, 1:
        layer.step(size)
    for size in 0.3, 3, 1:
        twin.step(size)


def test_scales_move_with_the_module(device):
    layer = Modelled("cpu")
    layer.step(5)
    for layer.device in device, "cpu":
        layer.module.to(layer.device)
        layer.step(1)
        layer.step(9)
