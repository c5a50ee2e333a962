"""The comparison with float64 must notice small faults."""

import pytest
import torch

import octavo.pytorch as te
from support import reference
from support.checks import BF16, FP32, build, check, each, each_recipe, leaf
from support.reference_arithmetic import current_scales


def linear(a, p):
    return reference.linear(a, p, p["x"])


@each_recipe
def test_one_wrong_element_is_noticed(device, recipe):
    error = torch.zeros(300, 129)
    error[-1, -1] = 0.25
    module = build(te.Linear, 64, 129, dtype=BF16, device=device)
    with pytest.raises(AssertionError, match=r"output 0: .* in norm inf"):
        check(module, lambda a, p: linear(a, p) + error, {"x": leaf((300, 64), BF16, device)}, recipe)


@each("dtype", [FP32, BF16])
@each("fault", ["no_cast", "wrong_scale", "wrong_gradient_format"])
def test_wrong_quantization_is_noticed(device, dtype, fault):
    recipe, scales = {
        "no_cast": ("plain", current_scales()),
        "wrong_scale": ("current", current_scales(epsilon=100.0)),
        "wrong_gradient_format": ("current", current_scales("e4m3")),
    }[fault]
    module = build(te.Linear, 64, 48, dtype=dtype, device=device)
    with pytest.raises(AssertionError, match="exceeds"):
        check(module, linear, {"x": leaf((40, 64), dtype, device)}, recipe, scales=scales)
