"""`Sequential(RMSNorm, Linear, SwiGLU, Linear)` is `LayerNormMLP`, bit for bit, however it is run."""

import copy
import functools
import re

import pytest
import torch
import torch.utils.checkpoint

import octavo.pytorch as te
from octavo.pytorch import ops
from octavo.pytorch._training import graph
from support import simulated_graphs
from support.checks import BF16, FP32, assert_same, each, each_recipe, leaf, quantized, random, step
from support.every_recipe import RECIPES
from support.operations import FFN, HIDDEN, mlp_of_ops, twins

SHAPE = (16, 2, HIDDEN)


def train(model, recipe, call=None):
    """The outputs and gradients of three steps, whose sizes differ so that delayed scales matter."""
    torch.manual_seed(1)
    first, results = next(model.parameters()), []
    data = [[random(SHAPE, first.dtype, first.device, size) for size in (scale, 1 / scale)] for scale in (1, 5, 0.3)]
    for x, dy in data:
        results.append(list(step(model, x, dy, RECIPES[recipe], call).values()))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.copy_(parameter - parameter.grad.sign() * 2**-7)
    return results


@each("recipe", RECIPES)
@each("dtype", [FP32, BF16])
def test_the_bits_are_the_same(device, dtype, recipe):
    chain, layer = twins(device, dtype)
    assert_same(train(chain, recipe), train(layer, recipe))


@each("recipe", RECIPES)
def test_the_kernels_are_the_same(device, recipe):
    def kernels(model):
        with quantized(RECIPES[recipe]):
            steps = te.explain(model, leaf(SHAPE, BF16, device))
        return [(each.backward, re.sub(r"^(fc\d|\d(\.basic_ops\.0)?)\.", "", each.name), *each[3:]) for each in steps]

    chain, layer = twins(device, BF16)
    assert len(kernels(layer)) > 8
    assert kernels(chain) == kernels(layer)


def test_it_is_one_native_call_each_way(device, native_calls):
    step(mlp_of_ops(device), random(SHAPE, FP32, device), random(SHAPE, FP32, device), "current")
    assert native_calls == ["forward", "backward"]


@each("recipe", ["plain", "current", "delayed", "block", "nvfp4"])
def test_compiled_as_one_graph(device, recipe):
    torch.compiler.reset()
    chain, layer = twins(device, BF16)
    compiled = torch.compile(chain, fullgraph=True, backend="aot_eager")
    assert_same(train(chain, recipe, compiled), train(layer, recipe))


@each("recipe", ["plain", "current", "delayed", "block"])
def test_in_a_cuda_graph(device, recipe, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graph, "_Capturer", simulated_graphs.Capturer)
    chain, layer = twins(device, BF16)
    sample = leaf(SHAPE, BF16, device, 100)
    te.make_graphed_callables(chain, (sample,), 2, enabled=recipe != "plain", recipe=RECIPES[recipe])
    assert_same(train(chain, recipe), train(layer, recipe))


@each_recipe
@each("reentrant", [False, True])
def test_in_a_checkpoint(device, recipe, reentrant):
    chain, layer = twins(device)
    call = functools.partial(torch.utils.checkpoint.checkpoint, chain, use_reentrant=reentrant)
    assert_same(train(chain, recipe, call), train(layer, recipe))


def test_several_calls_in_a_compiled_checkpoint(device):
    torch.compiler.reset()
    chain = mlp_of_ops(device).append(ops.Reshape(SHAPE)) + mlp_of_ops(device)
    eager = copy.deepcopy(chain)
    call = functools.partial(torch.utils.checkpoint.checkpoint, chain, use_reentrant=False)
    assert_same(train(chain, "delayed", torch.compile(call, backend="aot_eager")), train(eager, "delayed"))


@each_recipe
def test_under_torch_autocast(device, recipe):
    def mixed(model):
        return train(model, recipe, torch.autocast(device, BF16)(lambda x: model(x).float()))

    chain, layer = twins(device)
    assert_same(mixed(chain), mixed(layer))


@each_recipe
def test_accumulating_into_main_grad(device, recipe):
    def accumulated(model):
        weights = [weight for weight in model.parameters() if weight.dim() == 2]
        for weight in weights:
            weight.main_grad = torch.ones_like(weight, dtype=FP32)
        return train(model, recipe), [weight.main_grad for weight in weights]

    chain, layer = twins(device, BF16, accumulates=True)
    assert_same(accumulated(chain), accumulated(layer))
    assert chain[1].weight.grad is None and (chain[1].weight.main_grad != 1).any()


@each("recipe", ["current", "delayed", "block"])
def test_with_quantized_weights(device, recipe):
    with te.quantized_model_init(recipe=RECIPES[recipe]):
        chain, layer = twins(device, BF16)
    assert isinstance(chain[1].weight, te.QuantizedTensor)
    for own, theirs in zip(chain.parameters(), layer.parameters(), strict=True):
        values = random(own.shape, BF16, device, 0.1)
        own.detach().copy_(values), theirs.detach().copy_(values)
    assert_same(train(chain, recipe), train(layer, recipe))


def test_delayed_scales_resume_from_a_state_dict(device):
    chain, resumed = mlp_of_ops(device), mlp_of_ops(device)
    train(chain, "delayed")
    resumed.load_state_dict(chain.state_dict())
    assert_same(train(resumed, "delayed"), train(chain, "delayed"))


@each("part", [slice(None), 3])
def test_inspect_names_each_linear_operation(device, part):
    chain, layer = twins(device)
    model = chain if part == slice(None) else chain[part]
    with te.inspect(model) as of_chain, te.inspect(layer) as of_layer:
        assert_same(train(chain, "current"), train(layer, "current"))
    names = {"fc1": "1.basic_ops.0", "fc2": "3.basic_ops.0"} if model is chain else {"fc2": "basic_ops.0"}
    expected = [row._replace(layer=names[row.layer]) for row in of_layer.rows if row.layer in names]
    assert len(expected) == 3 * len(names) and str(of_chain.rows) == str(expected)


@each_recipe
def test_operations_on_the_meta_device_take_a_layers_parameters(device, recipe):
    """As in Megatron-Core's fused MLP."""
    _, layer = twins(device)
    chain = ops.Sequential()
    for op, name, parameter in [
        (ops.RMSNorm(HIDDEN, device="meta"), "weight", layer.layer_norm_weight),
        (ops.BasicLinear(HIDDEN, 2 * FFN, device="meta", userbuffers_options=None), "weight", layer.fc1_weight),
        (ops.Bias(2 * FFN, device="meta"), "bias", layer.fc1_bias),
        (ops.Linear(FFN, HIDDEN, device="meta"), "weight", layer.fc2_weight),
    ]:
        setattr(op, name, parameter)
        chain.append(op)
    chain.insert(3, ops.SwiGLU(cache_quantized_input=False))
    with pytest.raises(ValueError, match="bias is on the meta device"):
        chain(random(SHAPE, FP32, device))
    chain[-1].bias = layer.fc2_bias
    other = copy.deepcopy(layer)
    assert_same(train(chain, recipe), train(other, recipe))
