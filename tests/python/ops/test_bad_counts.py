"""Expert counts that are negative or exceed the rows. The CPU raises, and a GPU, which cannot, gives NaN."""

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling
from support import allocations
from support.checks import BF16, FP32, assert_same, build, each, random, step

pytestmark = pytest.mark.kernels
RECIPES = [None, Float8CurrentScaling(), DelayedScaling(), Float8BlockScaling(), MXFP8BlockScaling()]
# The last two are bad only in their sum, and in a count past the 32 that a warp reads at once.
COUNTS = [[-3, 5, 4], [4, 2**62, 2**62], [-(2**63), 0, 21], [9, 9, 9], [0] * 39 + [-1]]


@each("recipe", RECIPES)
@each("dtype", [BF16, FP32])
def test_every_result_shows_them(device, recipe, dtype, monkeypatch):
    monkeypatch.setattr(
        native, "allocate", allocations.each_then(torch.Tensor.zero_)
    )  # or an unwritten result would pass
    x, dy = random((20, 48), dtype, device), random((20, 48), dtype, device)
    for counts in COUNTS:
        module = build(te.GroupedMLP, len(counts), 48, 32, bias=True, dtype=dtype, device=device)

        def run(counts, module=module):
            return step(module, x, dy, recipe, lambda x: module(x, torch.tensor(counts, device=device)))

        if device == "cpu":
            with pytest.raises(ValueError, match=r"negative.*at most the 20 rows"):
                run(counts)
            continue
        assert [name for name, result in run(counts).items() if not result.isnan().all()] == []
        assert all(result.isfinite().all() for result in run([20] + [0] * (len(counts) - 1)).values())


def test_counts_that_fill_the_rows_exactly_are_good(device):
    module = build(te.GroupedLinear, 40, 8, 8, bias=False, single_grouped_weight=True, dtype=FP32, device=device)
    module.weight.detach().copy_(torch.eye(8) * torch.arange(40)[:, None, None])
    x = torch.ones(40, 8, device=device)
    y = module(x, torch.ones(40, dtype=torch.int32, device=device))
    assert_same(y, x * torch.arange(40, device=device)[:, None])
