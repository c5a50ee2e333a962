"""An empty tensor may have huge other axes. No kernel spends time or memory on them."""

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from support.checks import assert_same, run_op

HUGE = 2**40


def heads(q, k):
    return "attention", "layout=bshd", {"q": q, "k": k, "v": k}


EMPTY = {
    "batch": heads((HUGE, 0, 1, 2), (HUGE, 0, 1, 2)),
    "groups": heads((1, 0, HUGE, 2), (1, 0, HUGE, 2)),
    "sequence": heads((0, 2**30, 1, 2), (0, 2**30, 1, 2)),
    "rope": ("rope", "layout=bshd", {"x": (0, 2**30, 1, 2), "angles": (2**30, 0)}),
    "linear": ("linear", "", {"x": (HUGE, 0), "weight": (0, 0)}),
}


@pytest.mark.parametrize(("op", "options", "shapes"), EMPTY.values(), ids=EMPTY)
def test_without_a_result_nothing_is_launched(device, op, options, shapes):
    inputs = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    plan = native.plan(op, options, inputs, tuple(name != "angles" for name in inputs))
    assert plan.steps(native.FORWARD) == plan.steps(native.BACKWARD) == []


def test_keys_that_no_query_sees_get_zeros_however_many_heads_there_are():
    q, k = torch.ones(1, 0, HUGE, 2), torch.ones(1, 3, 1, 2, requires_grad=True)
    run_op("attention", {"q": q, "k": k, "v": k}, layout="bshd")[0].sum().backward()
    assert k.grad.tolist() == [[[[0, 0]]] * 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_empty_output_stays_differentiable(device, compiled):
    layer = te.LayerNormLinear(16, 16, bias=False, return_layernorm_output=True, device=device)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    call(torch.zeros(0, 16, device=device))[0].sum().backward()
    assert layer.weight.grad.tolist() == [[0] * 16] * 16


@pytest.mark.parametrize("groups", [None, 2])
def test_a_nan_of_the_first_expert_is_chosen_like_any_other(device, groups):
    """A rank that no search could reach would leave a slot without an expert."""
    logits = torch.tensor([[torch.nan, 1, 2, 3], [torch.nan] * 4], device=device)
    for topk in (2, 4):
        probs, chosen = te.router.fused_topk_with_score_function(
            logits, topk, False, groups, groups, 1, "sigmoid", None
        )
        assert chosen.sum(1).tolist() == [topk] * 2
        assert chosen[:, 0].all() and probs[:, 0].isnan().all()


def test_a_cache_without_pages_is_refused():
    """It has no address, which the kernel would take for having no cache."""
    inputs = dict.fromkeys("qkv", torch.ones(1, 1, 1, 8))
    inputs |= dict.fromkeys(["cache.keys", "cache.values"], torch.zeros(0, 4, 1, 8))
    inputs |= {"cache.spans": torch.zeros(1, 3, dtype=torch.int32), "cache.table": torch.zeros(1, 1, dtype=torch.int32)}
    with pytest.raises(ValueError, match=r"cache.keys .* room for a token, got \[0, 4, 1, 8\]"):
        native.run("cached_attention", "layout=bshd window_right=0", inputs)


@pytest.mark.parametrize("backward", ["high_precision", "dequantized"])
def test_calibration_has_nothing_to_decode(backward):
    x, weight = (torch.randn(rows, 7, requires_grad=True) for rows in (18, 2))
    options = {f"{operand}.format": "e4m3" for operand in ("input", "weight", "gradient")}
    inputs = {"x": x, "weight": weight}
    calibrated = run_op("linear", inputs | {"scaling": torch.zeros(2, 3)}, **options, calibrate=1, backward=backward)
    assert_same(*(torch.autograd.grad(y.sum(), (x, weight)) for (y,) in (calibrated, run_op("linear", inputs))))
