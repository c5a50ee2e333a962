"""A weight's last scale spares a pass over it, and changes no bit."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._call import last_scales
from support.checks import BF16, FP16, FP32, assert_same, build, each, leaf, random, run_op, step

CURRENT = {f"{operand}.format": "e4m3" for operand in ("input", "weight", "gradient")}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(last_scales, "_FEWEST_VALUES", 0)


@pytest.mark.kernels
@each("last", ["right", 0.0, 1.0, -3.0, 1e38, torch.inf, torch.nan])
@each("case", [((144, 16, 32), 160, BF16), ((131,), 37, FP16), ((3072,), 3200, BF16), ((4,), 16, FP32)])
def test_any_last_scale_gives_the_same_bits_and_is_replaced(device, last, case):
    rows, columns, dtype = case
    inputs = {"x": leaf((8, columns), dtype, device)}
    inputs |= {f"weight.{number}": leaf((count, columns), dtype, device) for number, count in enumerate(rows)}
    dy = random((8, sum(rows)), dtype, device)
    right = torch.tensor([448.0]) / torch.cat([*inputs.values()][1:]).detach().abs().max().float().cpu()

    def results(extra):
        (y,) = run_op("linear", inputs | extra, **CURRENT)
        return y, torch.autograd.grad(y, [*inputs.values()], dy)

    kept = (right if last == "right" else torch.tensor([last])).to(device, copy=True)
    assert_same(results({"weight.last_scale": kept}), results({}))
    assert_same(kept.cpu(), right)


def converted(device, recipe, dtype=BF16):
    return te.convert(torch.nn.Sequential(torch.nn.Linear(48, 64, dtype=dtype, device=device)), recipe)


@each("backward", [None, "high_precision", "dequantized"])
@each("checkpointed", [False, True])
def test_a_model_follows_every_write_to_its_weights(device, backward, checkpointed):
    model = converted(device, recipes.Float8CurrentScaling(backward_override=backward))
    x, dy = random((24, 48), BF16, device), random((24, 64), BF16, device)
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else None
    for place, value in (0, 3), (1, 1), (1, 1), (0, 0), (2, 5):  # the amax rises, stays, falls and rises
        model[0].weight.data[place, 0] = value
        assert_same(step(model, x, dy, call=call), step(copy.deepcopy(model), x, dy))


@pytest.mark.parametrize(
    ("recipe", "dtype", "guesses"),
    [
        (recipes.Float8CurrentScaling(), BF16, True),
        (recipes.Float8CurrentScaling(), FP32, False),
        (recipes.DelayedScaling(), BF16, False),
        (recipes.Float8BlockScaling(), BF16, False),
    ],
)
def test_only_a_measured_scale_of_16_bit_values_is_kept(device, recipe, dtype, guesses):
    steps = te.explain(converted(device, recipe, dtype), leaf((24, 48), dtype, device))
    names = [each.name for each in steps]
    assert ("weight.guess" in names) == guesses
    assert not guesses or "weight.measure" not in names


@each("is_first_microbatch", [None, False])
def test_a_prepared_call_of_an_own_layer_follows_every_write(device, is_first_microbatch):
    layer = build(te.LayerNormMLP, 48, 64, dtype=BF16, device=device)
    x, dy = random((2, 24, 48), BF16, device)

    def results(module):
        return step(module, x, dy, "current", lambda x: module(x, is_first_microbatch))

    for value in 3, 3, 3, 1, 0, 5, 5:
        layer.fc2_weight.data[0, 0] = value
        assert_same(results(layer), results(copy.deepcopy(layer)))
    assert any(each and each.plans for each in layer._caller.prepared.values())
    with te.autocast():
        names = [each.name for each in te.explain(layer, x, is_first_microbatch)]
    assert ("fc2.weight.guess" in names) == (is_first_microbatch is None)
