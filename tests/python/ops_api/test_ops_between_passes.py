"""A backward pass belongs to its forward pass, whatever has changed since, and whoever wrote either."""

import contextlib
import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from octavo.pytorch import ops
from support.checks import FP32, assert_same, each, each_recipe, leaf, quantized, random
from support.operations import HIDDEN, Gain, mlp_of_ops

SHAPE = (16, HIDDEN)


class Told(ops.BasicLinear):
    """Any pass of its own makes the stock ones run by hand."""

    def pre_fuser_forward(self, *, requires_grad):
        pass


class ForwardScaleLinear(ops.FusedOperation):
    def __init__(self, device, **options):
        super().__init__([ops.ConstantScale(2), ops.BasicLinear(HIDDEN, HIDDEN, device=device, **options)])

    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        scaled = input_ * self.basic_ops[0].scale
        basic_op_ctxs[1].save_for_backward(scaled)
        return scaled @ self.basic_ops[1].weight.T, [(), ()]


# How to make each, and what it computes from its input and its parameter.
KINDS = {
    "own": (Gain, lambda x, gain: x * gain),
    "subclass": (lambda device: Told(HIDDEN, HIDDEN, device=device), lambda x, weight: x @ weight.T),
    "fused": (ForwardScaleLinear, lambda x, weight: 2 * x @ weight.T),
}


def assert_gradients(y, leaves, formula):
    dy, exact = random(y.shape, FP32, y.device), [each.detach().double().requires_grad_() for each in leaves]
    expected = [each.float() for each in torch.autograd.grad(formula(*exact), exact, dy.double())]
    torch.testing.assert_close(list(torch.autograd.grad(y, leaves, dy)), expected, rtol=1e-5, atol=1e-4)


@each("kind", KINDS)
def test_parameters_that_were_lent_for_one_call(device, kind):
    make, formula = KINDS[kind]
    model = ops.Sequential(make(device))
    ((name, own),) = model.named_parameters()
    x, lent = leaf(SHAPE, FP32, device), leaf(own.shape, FP32, device)
    assert_gradients(torch.func.functional_call(model, {name: lent}, x), [x, lent], formula)
    assert model.get_parameter(name) is own


def test_an_option_that_changes_after_a_fused_forward_pass(device):
    op, x = ForwardScaleLinear(device), leaf(SHAPE, FP32, device)
    y = op(x)
    op.basic_ops[0].scale = 5
    assert_gradients(y, [x, *op.parameters()], KINDS["fused"][1])


@each("kind", ["subclass", "fused"])
def test_a_weight_that_is_written_before_the_backward_pass_is_refused(device, kind):
    op = KINDS[kind][0](device)
    y = op(leaf(SHAPE, FP32, device))
    next(op.parameters()).detach().mul_(2)
    with pytest.raises(RuntimeError, match=r"inplace operation|in place"):
        y.sum().backward()


def test_a_main_grad_gets_both_uses_after_fused_forward_passes(device):
    op, x = ForwardScaleLinear(device, accumulate_into_main_grad=True), leaf(SHAPE, FP32, device)
    (weight,) = op.parameters()
    weight.main_grad, weight.overwrite_main_grad = torch.ones_like(weight), True
    ops.Sequential(op, op)(x).sum().backward()
    exact = weight.detach().double().requires_grad_()
    (4 * x.detach().double() @ exact.T @ exact.T).sum().backward()
    torch.testing.assert_close(weight.main_grad, exact.grad.float(), rtol=1e-5, atol=1e-4)


@each("reentrant", [False, True])
def test_a_fused_forward_pass_does_not_borrow_the_recipe_of_another_use(device, reentrant):
    op, x = ForwardScaleLinear(device), leaf(SHAPE, FP32, device)

    def both(x):
        return op(op.basic_ops[1](x))

    def gradients(call):
        x.grad = op.basic_ops[1].weight.grad = None
        with quantized("current"):
            y = call(x)
        y.sum().backward()
        return x.grad, op.basic_ops[1].weight.grad

    found = gradients(lambda x: torch.utils.checkpoint.checkpoint(both, x, use_reentrant=reentrant))
    assert_same(found, gradients(both))


@each("kind", [*KINDS, "cached"])
def test_a_second_derivative_is_refused_rather_than_left_out(device, kind):
    op = ops.SiTUGLU(cache_quantized_input=True) if kind == "cached" else KINDS[kind][0](device)
    x = leaf(SHAPE, FP32, device)
    loss = op(x).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss + slope.square().sum(), [*op.parameters()] or x)


@each("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_frozen_subclass_learns_its_scales_when_the_stock_operation_does(device, mode):
    def run(kind):
        torch.manual_seed(1)
        op = kind(HIDDEN, HIDDEN, device=device).requires_grad_(False)
        results = []
        for scale in 1, 3:
            with mode(), quantized("delayed"):
                results.append(op(random(SHAPE, FP32, device, scale)))
        return results, op.get_extra_state()

    assert_same(run(Told), run(ops.BasicLinear))


@each_recipe
@each("hooked_pass", ["first", "second"])
@each("place", [0, 2])
def test_a_hook_that_only_one_pass_of_a_checkpoint_sees(device, recipe, hooked_pass, place):
    """It changes which operations share a native call."""

    def train(model, hooks):
        torch.manual_seed(1)
        for scale in 1, 4, 0.3:
            x = leaf(SHAPE, FP32, device, scale)
            with hooks("first"), quantized(recipe):
                y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
            with hooks("second"):
                y.square().sum().backward()
        return x.grad, [each.grad for each in model.parameters()], model.state_dict()

    def hooks(running):
        return (
            model[place].register_forward_hook(lambda *_: None) if running == hooked_pass else contextlib.nullcontext()
        )

    model = mlp_of_ops(device)
    twin = copy.deepcopy(model)
    if recipe == "delayed" and place > 0:
        with pytest.raises(RuntimeError, match="cannot repeat their delayed scales"):
            train(model, hooks)
    else:
        torch.testing.assert_close(train(model, hooks), train(twin, contextlib.nullcontext))


@each("nested", [False, True])
def test_a_container_finishes_its_delayed_weight_gradients(device, nested):
    def gradients(delays):
        torch.manual_seed(1)
        op = ops.GroupedLinear(2, HIDDEN, HIDDEN, delay_wgrad_compute=delays, device=device)
        model = ops.Sequential(op, nn.Tanh(), ops.FusedOperation([op]) if nested else op)
        model(leaf(SHAPE, FP32, device), [7, 9], [10, 6]).sum().backward()
        assert (op.weight0.grad is None) == delays
        model.backward_dw()
        return [each.grad for each in op.parameters()]

    assert_same(gradients(True), gradients(False))
