"""Calibration, and delayed scaling with the user's own functions."""

import copy

import torch

import octavo.pytorch as te
from octavo.recipe import DelayedScaling
from support.checks import FP32, NO_DROPOUT, assert_same, build, random, step


def test_calibration_changes_no_result_and_sets_the_forward_scales(device):
    layer = build(te.TransformerLayer, 16, 24, 2, dtype=FP32, device=device, **NO_DROPOUT)
    x = random((5, 2, 16), FP32, device)
    with torch.no_grad():
        with te.autocast(enabled=False, calibrating=True, recipe=DelayedScaling()):
            y = layer(x)
        assert_same(y, layer(x))
    qkv = layer.self_attention.layernorm_qkv
    normed = torch.nn.functional.layer_norm(x, (16,), qkv.layer_norm_weight, qkv.layer_norm_bias)
    weight = torch.cat([qkv.query_weight, qkv.key_weight, qkv.value_weight])
    expected = [448 / normed.abs().max().item(), 448 / weight.abs().max().item(), 0.0]
    torch.testing.assert_close(qkv._scaling[0].tensor[0].tolist(), expected, rtol=1e-5, atol=0)
    assert (layer.layernorm_mlp._scaling[1].tensor[0, :2] > 0).all()


def test_functions_that_restate_the_defaults_give_the_same_state(device):
    layers = [build(te.LayerNormMLP, 16, 24, dtype=FP32, device=device)]
    layers += [copy.deepcopy(layers[0]) for _ in range(2)]
    recipes = [
        DelayedScaling(amax_history_len=3),
        DelayedScaling(amax_history_len=3, amax_compute_algo=lambda history: history.amax(0)),
        DelayedScaling(amax_history_len=3, scaling_factor_compute_algo=lambda a, s, m, r: torch.full_like(a, m) / a),
    ]
    for gain in (1, 9, 0.1, 0.2, 0.3):
        x, dy = random((5, 16), FP32, device, gain), random((5, 16), FP32, device, gain)
        results = [
            [step(layer, x, dy, recipe), layer.state_dict()] for layer, recipe in zip(layers, recipes, strict=True)
        ]
        assert_same(results[1:], results[:1] * 2)


def test_the_scale_function_decides(device):
    layer = build(te.Linear, 16, 16, dtype=FP32, device=device)
    recipe = DelayedScaling(scaling_factor_compute_algo=lambda amax, old, largest, recipe: old * largest / 64)
    x = random((5, 16), FP32, device)
    for _ in range(2):
        step(layer, x, x, recipe)
    assert layer._scaling[0].tensor[0].tolist() == [7.0**2, 7.0**2, 896.0**2]
