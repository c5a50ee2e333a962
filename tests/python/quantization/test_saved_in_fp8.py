"""`save_hidden_in_fp8`."""

import torch

import octavo.pytorch as te
from support import reference
from support.checks import BF16, FP32, assert_same, build, each, each_recipe, quantized, random, step


def rounded_in_blocks(matrix):
    """To E4M3, with a power of two for each 128 values of a row."""
    blocks = []
    for block in matrix.split(128, dim=1):
        scale = 2 ** torch.log2(448 / block.abs().amax(1, keepdim=True)).floor()
        blocks.append((block * scale).float().to(torch.float8_e4m3fn).double() / scale)
    return torch.cat(blocks, dim=1)


@each("activation", ["swiglu", "gelu"])
def test_the_backward_pass_sees_rounded_values(device, activation):
    mlp = build(te.LayerNormMLP, 32, 150, activation=activation, save_hidden_in_fp8=True, dtype=FP32, device=device)
    x, dy = random((19, 32), FP32, device), random((19, 32), FP32, device)
    found = step(mlp, x, dy)
    p = {name: parameter.detach().cpu().double() for name, parameter in mlp.named_parameters()}
    normed = torch.nn.functional.layer_norm(x.cpu().double(), [32], p["layer_norm_weight"], p["layer_norm_bias"])
    hidden = rounded_in_blocks(normed @ p["fc1_weight"].T + p["fc1_bias"]).requires_grad_()
    activated = reference.activate(hidden, activation)
    activated.backward(dy.cpu().double() @ p["fc2_weight"])
    for name, expected in ("fc1_weight", hidden.grad.T @ normed), ("fc2_weight", dy.cpu().double().T @ activated):
        assert (found[name].cpu() - expected).norm() < 1e-4 * expected.norm()


@each_recipe
def test_the_output_is_unchanged_and_less_is_kept(device, recipe):
    x, outputs, kept = random((64, 32), BF16, device), [], []
    for lean in (False, True):
        torch.manual_seed(0)
        mlp = build(te.LayerNormMLP, 32, 512, activation="swiglu", save_hidden_in_fp8=lean, dtype=BF16, device=device)
        with quantized(recipe):
            outputs.append(mlp(x))
        kept.append(outputs[-1].grad_fn.saved_tensors[-1].nbytes)
    assert_same(*outputs)
    assert kept[1] < 0.55 * kept[0]
