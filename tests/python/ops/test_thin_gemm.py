"""Few tokens through a weight that is stored in FP8, against the product of the decoded operands in float64."""

import pytest
import torch

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling, Float8RowScaling
from support.checks import BF16, FP16, FP32, each, planned_capability, quantized, random, randomize
from support.reference_arithmetic import UNIT

KINDS = {
    "tensor": (Float8CurrentScaling(), te.Float8CurrentScalingQuantizer()),
    "row": (Float8RowScaling(), te.Float8RowQuantizer()),
    "block": (Float8BlockScaling(), te.Float8BlockQuantizer(block_scaling_dim=1)),
}


def stored_linear(kind, columns, rows, dtype, device):
    with te.quantized_model_init(recipe=KINDS[kind][0]):
        layer = te.Linear(columns, rows, params_dtype=dtype, device=device)
    with torch.no_grad():  # blocks and rows of different sizes, so that a wrong scale shows
        sizes = 2.0 ** (torch.arange(rows)[:, None] // 50 % 3 + torch.arange(columns) // 128 % 4)
        layer.weight.copy_(torch.randn(rows, columns) * sizes / 64)
        layer.bias.normal_()
    return layer.requires_grad_(False)


@pytest.mark.kernels
@each("kind", KINDS)
@each("dtype,quantizes", [(BF16, False), (FP16, False), (BF16, True), (FP32, True)])
@each("shape", [(1, 8, 5), (3, 200, 130), (9, 1160, 257), (33, 4224, 48)])
def test_matches_the_decoded_product(device, kind, dtype, quantizes, shape):
    tokens, columns, rows = shape
    layer, (recipe, quantizer) = stored_linear(kind, columns, rows, dtype, device), KINDS[kind]
    x = random((tokens, columns), dtype, device) * 2.0 ** (torch.arange(tokens, device=device)[:, None] % 3).to(dtype)
    with quantized(recipe if quantizes else None):
        y, steps = layer(x), te.explain(layer, x)
    if device == "cuda" and planned_capability() == (9, 0):
        assert [step.implementation for step in steps if step.name == "fprop"] == ["thin"]
    a = (quantizer(x).dequantize(dtype=FP32) if quantizes else x).cpu().double()
    b = layer.weight.dequantize(dtype=FP32).cpu().double()
    expected = a @ b.T + layer.bias.cpu().double()
    # Other paths round a decoded weight to the dtype; independent errors add up as a root of squares.
    bound = UNIT[dtype] * expected.abs() + max(4 * UNIT[dtype], 1e-4) * (a.square() @ b.square().T).sqrt()
    if device == "cuda" and quantizes:  # Hopper keeps about 14 bits of a sum of codes, four times in each block
        bound += 4 * 2.0**-14 * (a.abs() @ b.abs().T)
    assert ((y.cpu().double() - expected).abs() <= bound).all()


@pytest.mark.kernels
def test_nan_stays_visible(device):
    layer, x = stored_linear("block", 256, 16, BF16, device), random((2, 256), BF16, device)
    layer.weight.rowwise.view(torch.uint8)[3, 200] = 0x7F
    x[1, 7] = torch.nan
    y = layer(x)
    assert y[1].isnan().all()
    assert y[0].isnan().tolist() == [row == 3 for row in range(16)]


@pytest.mark.kernels
@each("activation", ["swiglu", "reglu", "gelu"])
@each("shape", [(1, 1024, 200), (35, 136, 72)])
def test_an_mlp_matches_its_decoded_weights(device, activation, shape):
    tokens, *sizes = shape
    with te.quantized_model_init(recipe=Float8BlockScaling()):
        stored = te.LayerNormMLP(*sizes, activation=activation, params_dtype=FP16, device=device)
    state = {name: value.cpu().double() for name, value in randomize(stored).state_dict().items()}
    x = random((tokens, sizes[0]), FP16, device)
    normed = torch.layer_norm(x.cpu().double(), sizes[:1], state["layer_norm_weight"], state["layer_norm_bias"])
    hidden = normed @ state["fc1_weight"].T + state["fc1_bias"]
    gate, linear = hidden.chunk(2, -1)
    gated = {"swiglu": gate * gate.sigmoid() * linear, "reglu": gate.relu() * linear}
    activated = gated.get(activation, torch.nn.functional.gelu(hidden, approximate="tanh"))
    expected = activated @ state["fc2_weight"].T + state["fc2_bias"]
    with torch.no_grad():  # four roundings lie behind the result
        assert (stored(x).cpu() - expected).abs().max() <= 4 * UNIT[FP16] * expected.abs().max()


@each("quantizes", [False, True])
def test_a_layer_of_few_tokens_matches_one_of_many(device, quantizes):
    recipe = Float8BlockScaling()
    with te.quantized_model_init(recipe=recipe):
        layer = te.TransformerLayer(
            128, 256, 2, activation="swiglu", fuse_qkv_params=True, params_dtype=BF16, device=device
        ).eval()
    x = random((160, 1, 128), BF16, device)
    with torch.no_grad(), quantized(recipe if quantizes else None):
        few, many, steps = layer(x[:4]), layer(x)[:4], te.explain(layer, x[:4])
    torch.testing.assert_close(few, many, rtol=4 * UNIT[BF16], atol=0.03)
    if device == "cuda" and planned_capability() == (9, 0):
        assert [step.implementation for step in steps if step.name.endswith("fprop")] == ["thin"] * 4
