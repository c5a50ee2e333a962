"""inspect, against figures worked out with PyTorch's own casts."""

import copy
import html.parser

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, build, each, quantized, random, step

ALL = [recipes.Float8CurrentScaling(), recipes.Float8RowScaling(), recipes.Float8BlockScaling()]
ALL += [recipes.MXFP8BlockScaling(), recipes.NVFP4BlockScaling(), recipes.DelayedScaling()]


def figures(x, dtype, amax=None):
    x, largest = x.detach().cpu(), torch.finfo(dtype).max
    scale = largest / (x.abs().max() if amax is None else amax.cpu())
    decoded = (x * scale).clamp(-largest, largest).to(dtype).float() / scale
    return {
        "smallest": float(x.abs()[x != 0].min()),
        "amax": float(x.abs().max()),
        "underflow": float(((decoded == 0) & (x != 0)).double().mean()),
        "saturation": float((x.abs() * scale > largest * 1.001).double().mean()),
        "error": float((decoded - x).norm() / x.norm()),
        "not_finite": 0,
    }


def recorded(inspection, layer, operand, recipe="active"):
    start = f"{layer}/{operand}/{recipe}/"
    return {key.removeprefix(start): value for key, value in inspection.to_dict().items() if key.startswith(start)}


def test_it_sees_inside_a_fused_layer(device):
    mlp = build(te.LayerNormMLP, 24, 40, activation="relu", dtype=FP32, device=device)
    x, dy = random((3, 5, 24), FP32, device), random((3, 5, 24), FP32, device) ** 9
    with te.inspect(mlp, [recipes.Float8CurrentScaling()]) as inspection:
        mlp(x).backward(dy)
    normed = nn.functional.layer_norm(x, (24,), mlp.layer_norm_weight, mlp.layer_norm_bias)
    hidden = normed @ mlp.fc1_weight.T + mlp.fc1_bias
    expected = {
        "fc1": (normed, mlp.fc1_weight, dy @ mlp.fc2_weight * (hidden > 0)),
        "fc2": (hidden.relu(), mlp.fc2_weight, dy),
    }
    for layer, values in expected.items():
        for operand, value in zip(("input", "weight", "gradient"), values, strict=True):
            dtype = torch.float8_e5m2 if operand == "gradient" else torch.float8_e4m3fn
            found = recorded(inspection, layer, operand, "Float8CurrentScaling")
            assert found == pytest.approx(figures(value, dtype), rel=5e-3)
    assert recorded(inspection, "fc2", "gradient", "Float8CurrentScaling")["underflow"] > 0.05


def test_a_stale_delayed_scale_shows_as_saturation(device):
    layer, x = build(te.Linear, 16, 16, dtype=FP32, device=device), random((8, 16), FP32, device)
    step(layer, x, x, "delayed")
    with te.inspect(layer) as inspection:
        step(layer, 4 * x, x, "delayed")
    expected = figures(4 * x, torch.float8_e4m3fn, x.abs().max())
    assert expected["saturation"] > 0.1
    assert recorded(inspection, "model", "input") == pytest.approx(expected, rel=1e-4)


@each("recipe", ["plain", "delayed", recipes.Float8BlockScaling(), recipes.NVFP4BlockScaling()])
def test_it_changes_no_result_and_leaves_no_step_behind(device, recipe):
    layer = build(te.TransformerLayer, 32, 64, 2, dtype=BF16, device=device, **NO_DROPOUT)
    twin, x = copy.deepcopy(layer), random((6, 2, 32), BF16, device)
    with quantized(recipe):
        before = te.explain(layer, x)
    torch.manual_seed(1)
    with te.inspect(layer, ALL) as inspection:
        watched = step(layer, x, x, recipe, lambda x: checkpoint(layer, x, use_reentrant=False))
    torch.manual_seed(1)
    assert_same(watched, step(twin, x, x, recipe))
    assert len(inspection.rows) == 4 * 3 * len(ALL)
    assert sum(inspection.rows[0].histogram.values()) == x.numel()  # the recomputation is not counted
    for row in inspection.rows:
        assert (0.05 < row.error < 0.2) if row.recipe.startswith("NVFP4") else (0.01 < row.error < 0.07)
    with quantized(recipe):
        assert [each.name for each in te.explain(layer, x)] == [each.name for each in before]


def test_calls_add_up_and_odd_values_are_counted(device):
    layer = te.Linear(2, 2, device=device)
    with te.inspect(layer) as inspection, torch.no_grad():
        for values in ([[0, 0]], [[3, torch.inf], [-0.25, torch.nan]], []):
            layer(torch.tensor(values, dtype=FP32, device=device).view(-1, 2))
    assert inspection.rows[0][3:] == (0.25, 3, 0, 0, 0, 2 / 6, {-2: 1, 1: 1})
    assert " ".join(str(inspection).splitlines()[1].split()) == "model input active 2.50e-01 3.00e+00 0 0 0 33.33%"


def test_names_stay_text_on_the_page(device, tmp_path):
    name, label = "<script>alert(1)</script>&é\"'", "<img src=x>"
    model = nn.ModuleDict({name: te.Linear(4, 4, device=device)})
    with te.inspect(model, {label: ALL[0]}) as inspection:
        model[name](torch.randn(2, 4, device=device)).sum().backward()
    inspection.save_html(tmp_path / "page.html")
    tags, attributes, texts = set(), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, given: (tags.add(tag), attributes.update(dict(given)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert {"svg", "table"} <= tags and not tags & {"script", "img"} and not attributes & {"src", "href"}
    assert name in texts and f" {label}" in texts


def test_misuse_is_refused():
    layer = te.Linear(4, 4)
    for model, given, message in [(nn.Linear(4, 4), None, "Octavo layers"), (layer, ALL[:1] * 2, "different classes")]:
        with pytest.raises(ValueError, match=message), te.inspect(model, given):
            pass
    with te.inspect(layer), pytest.raises(RuntimeError, match="already"), te.inspect(layer):
        pass
