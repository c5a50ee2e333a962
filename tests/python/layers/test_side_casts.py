"""On Hopper a large GEMM casts a later weight on the side. Kept copies come from the casts' own kernels instead."""

import copy

import pytest
import torch

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from support.checks import BF16, assert_same, each, planned_capability, quantized, step

pytestmark = pytest.mark.skipif(planned_capability() != (9, 0), reason="needs compute capability 9.0")

# Neither width is a multiple of four squares, so the rows of scales have padding.
TOKENS, WIDTH, HIDDEN = 4224, 2944, 3200
RECIPES = {
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(),
    "block": Float8BlockScaling(),
    "block-f32": Float8BlockScaling(use_f32_scales=True),
}


def tokens(width, count=TOKENS):
    return torch.randn(count, width, dtype=BF16, device="cuda")


def vary_squares(weight):
    """Neighbouring squares get other scales, and one has only zeros."""
    rows, columns = weight.shape
    sizes = 2 ** torch.randn(rows // 128, 1, columns // 128, 1, device="cuda")
    sizes[0, 0, 1] = 0
    weight.data.view(rows // 128, 128, columns // 128, 128).mul_(sizes)


def side_jobs(module, x, recipe):
    with quantized(recipe):
        steps = te.explain(module, x.detach().requires_grad_())
    return [each.name.split("+")[1] for each in steps if "+" in each.name]


def assert_like_kept_copies(module, x, dy, recipe, writes=()):
    other = copy.deepcopy(module)
    for write in lambda _: None, *writes:
        write(module), write(other)
        expected = step(other, x, dy, recipe, lambda x: other(x, is_first_microbatch=True))
        torch.testing.assert_close(step(module, x, dy, recipe), expected, rtol=0, atol=0, equal_nan=True)


@each("name", RECIPES)
def test_both_passes_of_an_mlp_give_the_same_bits(name):
    mlp = te.LayerNormMLP(WIDTH, HIDDEN, bias=False, activation="swiglu", params_dtype=BF16, device="cuda")
    vary_squares(mlp.fc1_weight), vary_squares(mlp.fc2_weight)
    x, dy = tokens(WIDTH), tokens(WIDTH)
    jobs = side_jobs(mlp, x, RECIPES[name])
    assert [job.split(".")[0] for job in jobs] == (["fc1"] if name == "delayed" else ["fc2", "fc1"])

    def largest(value):
        return lambda module: module.fc2_weight.data[-1, -1].fill_(value)

    assert_like_kept_copies(mlp, x, dy, RECIPES[name], [largest(3), largest(3), largest(0), largest(torch.inf)])


@each("name", RECIPES)
def test_split_weights_are_read_where_they_lie(name):
    parts = {"a": 2560, "b": 128, "c": 512}
    linear = te.Linear(WIDTH, HIDDEN, bias=False, parameters_split=parts, params_dtype=BF16, device="cuda")
    for weight in linear.parameters():
        vary_squares(weight)
    x, dy = tokens(WIDTH, 2 * TOKENS), tokens(HIDDEN, 2 * TOKENS)
    assert len(side_jobs(linear, x, RECIPES[name])) == 1
    assert_like_kept_copies(linear, x, dy, RECIPES[name])


def test_a_frozen_or_delayed_weight_gradient_carries_nothing():
    linear = te.Linear(WIDTH, HIDDEN, bias=False, params_dtype=BF16, device="cuda")
    delaying = te.Linear(WIDTH, HIDDEN, bias=False, params_dtype=BF16, device="cuda", delay_wgrad_compute=True)
    delaying.load_state_dict(linear.state_dict())
    x, dy = tokens(WIDTH), tokens(HIDDEN)
    expected = step(linear, x, dy, "current")["x"]
    for module in linear.requires_grad_(False), delaying:
        assert side_jobs(module, x, "current") == []
        assert_same(step(module, x, dy, "current")["x"], expected)
