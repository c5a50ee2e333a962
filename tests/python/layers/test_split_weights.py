"""A weight in row ranges gives the bits of the whole, and is neither joined nor cut by a copy."""

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.recipe import DelayedScaling, Float8CurrentScaling
from support import recipes
from support.checks import BF16, FP32, assert_same, build, each, random, step

RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling()}
RECIPES |= {name: recipes.RECIPES[name][0] for name in ("row", "block", "mxfp8", "nvfp4")}


@pytest.mark.kernels
@each("recipe", RECIPES)
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [((144, 16, 32), 160, BF16), ((132, 4), 37, FP32), ((5, 30), 32, BF16), ((8,) * 4, 16, BF16)],
)
def test_row_ranges_give_the_bits_of_the_whole(device, recipe, rows, columns, dtype):
    splits = {f"part{number}": count for number, count in enumerate(rows)}
    split = build(te.Linear, columns, sum(rows), bias=False, parameters_split=splits, dtype=dtype, device=device)
    whole = te.Linear(columns, sum(rows), bias=False, params_dtype=dtype, device=device)
    with torch.no_grad():
        list(split.parameters())[-1].mul_(8)  # the amax is not in the first part
        whole.weight.copy_(torch.cat(list(split.parameters())))
    x, dy = random((24, columns), dtype, device), random((24, sum(rows)), dtype, device)
    actual, expected = (step(layer, x, dy, RECIPES[recipe]) for layer in (split, whole))
    actual["weight"] = torch.cat([actual.pop(f"{name}_weight") for name in splits])
    assert_same(actual, expected)


def test_a_gate_and_an_up_projection_take_no_copy(device):
    def blank(*shape):
        return torch.empty(shape, dtype=BF16, device=device)

    inputs = {"x": blank(256, 2048), "weight.0": blank(8192, 2048), "weight.1": blank(8192, 2048)}
    options = " ".join(f"{operand}.format=e4m3" for operand in ("input", "weight", "gradient"))
    plan = native.plan("linear", options, inputs, (True,) * 3)
    names = [name for pass_ in (native.FORWARD, native.BACKWARD) for name, *_ in plan.steps(pass_)]
    assert names.count("weight.quantize") == 2 and not [name for name in names if name.endswith("copy")]


@pytest.mark.parametrize(
    "recipe", [Float8CurrentScaling(use_power_2_scales=True), RECIPES["block"]], ids=["current", "block"]
)
@each("shares", [(4, 4), (4, 1, 1)])
def test_large_parts_get_the_gradient_of_the_whole(device, recipe, shares):
    """On a GPU only parts that fill it get a GEMM of their own."""
    rows, columns = (1024, 4096) if device == "cuda" else (16, 48)
    splits = {f"part{number}": rows * share for number, share in enumerate(shares)}
    rows *= sum(shares)
    split = build(te.Linear, columns, rows, bias=False, parameters_split=splits, dtype=BF16, device=device)
    whole = te.Linear(columns, rows, bias=False, params_dtype=BF16, device=device)
    x = random((256, columns), BF16, device)
    dy = random((256, rows), BF16, device) * 2 ** torch.randint(4, (rows,), device=device)
    actual, expected = (step(layer, x, dy, recipe) for layer in (split, whole))
    assert_same(torch.cat([actual[f"{name}_weight"] for name in splits]), expected["weight"])
