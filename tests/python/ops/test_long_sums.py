"""FP8 tensor cores cut their sums short, and lose a third of a long one of one sign unless it is promoted to FP32."""

import torch

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, build, each, quantized

RECIPES = {
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(),
    "row": recipes.Float8RowScaling(),
    "block": recipes.Float8BlockScaling(),
    "custom": recipes.CustomRecipe(lambda _: te.Float8CurrentScalingQuantizer()),
    "custom-delayed": recipes.CustomRecipe(lambda _: recipes.DelayedScalingRequest()),
}


def long_side(device):
    return 28672 if device == "cuda" else 512


def positive(shape, device):
    """Every recipe casts these without an error: their ratios are powers of two, with few digits in any format."""
    return (7 * 2.0 ** torch.randint(-6, -2, shape, device=device)).to(BF16)


def assert_promoted(actual, expected):
    """One rounding to BF16, and as much again for the tensor cores' sums within a block of 128."""
    torch.testing.assert_close(actual.double(), expected, rtol=2**-7, atol=0)


@each("name", RECIPES)
@each("grouped", [False, True])
@each("summed", ["inputs", "outputs", "tokens"])
def test_each_pass_of_a_linear_layer(device, name, grouped, summed):
    inputs, outputs, tokens = (long_side(device) if axis == summed else 32 for axis in ("inputs", "outputs", "tokens"))
    kind, sizes = (te.GroupedLinear, (1, inputs, outputs)) if grouped else (te.Linear, (inputs, outputs))
    layer = build(kind, *sizes, bias=False, dtype=BF16, device=device)
    weight = layer.weight0 if grouped else layer.weight
    weight.detach().copy_(positive(weight.shape, device))
    x, dy = positive((tokens, inputs), device).requires_grad_(), positive((tokens, outputs), device)
    with quantized(RECIPES[name]):
        y = layer(x, [tokens]) if grouped else layer(x)
    y.backward(dy)
    assert_promoted(y, x.double() @ weight.double().T)
    assert_promoted(x.grad, dy.double() @ weight.double())
    assert_promoted(weight.grad, dy.double().T @ x.double())


@each("name", ["current", "block"])
def test_few_tokens_with_a_stored_weight(device, name):
    values, x = positive((128, long_side(device)), device), positive((4, long_side(device)), device)
    with te.quantized_model_init(recipe=RECIPES[name]):
        layer = te.Linear(values.shape[1], 128, bias=False, params_dtype=BF16, device=device)
    with torch.no_grad(), quantized(RECIPES[name]):
        layer.weight.copy_(values)
        assert_promoted(layer(x), x.double() @ values.double().T)


@each("name", ["current", "delayed", "block"])
def test_a_product_with_a_gated_activation(device, name):
    """The norm passes ones on, and the second layer picks single features, so only the first sums are long."""
    hidden, ffn, tokens = (8192, 2176, 2048) if device == "cuda" else (128, 128, 4)
    layer = te.LayerNormMLP(
        hidden, ffn, bias=False, activation="swiglu", normalization="RMSNorm", params_dtype=BF16, device=device
    )
    row = positive((hidden,), device)
    with torch.no_grad():
        layer.fc1_weight.copy_(row.expand_as(layer.fc1_weight))
        layer.fc2_weight.copy_(torch.eye(hidden, ffn))
        with quantized(RECIPES[name]):
            y = layer(torch.ones(tokens, hidden, dtype=BF16, device=device))
    gate = row.double().sum()
    # A scale that is a power of two leaves the activation a rounding to E4M3.
    bound = 2**-4 + 2**-6 if name == "block" else 2**-6
    assert (y[:, :ffn] / (torch.nn.functional.silu(gate) * gate) - 1).abs().max() <= bound
