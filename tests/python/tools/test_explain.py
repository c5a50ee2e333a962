"""explain() lists the steps and changes nothing; strict() forbids fallbacks."""

import pytest
import torch

import octavo.pytorch as te
from support.checks import BF16, FP32, assert_same, quantized, random


def test_steps_follow_what_is_needed(device):
    model = torch.nn.Sequential(te.Linear(16, 16, device=device), torch.nn.ReLU(), te.Linear(16, 16, device=device))
    model[2].weight.requires_grad_(False)
    with quantized("current"):
        explanation = te.explain(model, random((5, 16), FP32, device))
    gemms = [(step.module, step.backward, step.name) for step in explanation if step.name.endswith(("prop", "grad"))]
    assert gemms == [("0", False, "fprop"), ("0", True, "wgrad"), ("2", False, "fprop"), ("2", True, "dgrad")]
    assert len(str(explanation).splitlines()) == 1 + len(explanation)


def test_scales_and_random_numbers_stay_as_they_were(device):
    layer, x = te.TransformerLayer(16, 16, 2, device=device), random((5, 2, 16), FP32, device)
    with quantized("delayed"):
        layer(x)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.manual_seed(1)
    with quantized("delayed"):
        assert te.explain(layer, 100 * x)
    drawn = torch.rand(4, device=device)
    torch.manual_seed(1)
    assert_same(drawn, torch.rand(4, device=device))
    assert_same(dict(layer.state_dict()), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has faster and slower paths")
def test_a_fallback_is_explained_and_can_be_forbidden_on_cuda():
    attention, x = te.DotProductAttention(2, 20), random((5, 2, 2, 20), BF16, "cuda")
    (fallback,) = te.explain(attention, x, x, x).fallbacks
    assert (fallback.name, fallback.implementation) == ("attention", "octavo")
    assert "cuDNN" in fallback.refusal
    with te.strict():
        te.LayerNorm(20, dtype=BF16)(x)
        with pytest.raises(RuntimeError, match="strict mode forbids attention"):
            attention(x, x, x)
        with te.strict(False):
            attention(x, x, x)
