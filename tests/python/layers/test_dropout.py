"""Dropout. Chosen inputs reveal a mask; with the same seed, ordinary inputs must then follow that mask."""

import pytest
import torch

import octavo.pytorch as te
from support import reference
from support.checks import BF16, FP32, assert_same, build, check, each, leaf, random

RATE = 0.25


def assert_rate(kept, share=1 - RATE):
    """Within five standard deviations of a fair draw."""
    assert kept.double().mean().item() == pytest.approx(share, abs=5 * (share * (1 - share) / kept.numel()) ** 0.5)


def assert_independent(first, second):
    assert_rate(first & second, (1 - RATE) ** 2)


def reveal_hidden_masks(device, dtype, shape, **options):
    """The two branches give 1 and 2 everywhere, so that each bit of the output is one mask."""
    module = te.TransformerLayer(64, 80, 4, hidden_dropout=RATE, attention_dropout=0.0, **options)
    module.to(device, dtype).requires_grad_(False)
    for parameter in module.parameters():
        parameter.zero_()
    module.self_attention.proj.bias.fill_(1)
    module.layernorm_mlp.fc2_bias.fill_(2)
    torch.manual_seed(5)
    y = module(torch.zeros(shape, dtype=dtype, device=device)).cpu().double() * (1 - RATE)
    torch.testing.assert_close(y, y.round(), rtol=2**-7, atol=0)
    return y.round().long() % 2 == 1, y.round() >= 2


@each("dtype,recipe", [(FP32, "plain"), (BF16, "plain"), (FP32, "current")])
@each("parallel", [False, True])
def test_hidden_dropout(device, dtype, recipe, parallel):
    shape, options = (12, 3, 64), {"parallel_attention_mlp": parallel}
    masks = reveal_hidden_masks(device, dtype, shape, **options)
    for mask in masks:
        assert_rate(mask)
        assert_independent(mask[1:], mask[:-1])
    if not parallel:
        assert_independent(*masks)
    rates = {"hidden_dropout": RATE, "attention_dropout": 0.0}
    module = build(te.TransformerLayer, 64, 80, 4, dtype=dtype, device=device, **rates, **options)
    inputs, kept = {"x": leaf(shape, dtype, device)}, [mask.double() / (1 - RATE) for mask in masks]
    torch.manual_seed(5)
    check(module, lambda a, p: reference.transformer_layer(a, p, p["x"], 4, options, kept), inputs, recipe)


@each("dtype", [FP32, BF16])
@each("mask", ["no_mask", "causal"])
def test_attention_dropout(device, dtype, mask):
    module = te.DotProductAttention(4, 64, 2, attention_dropout=RATE, qkv_format="bshd", attn_mask_type=mask)
    inputs = {name: leaf((2, 64, count, 64), dtype, device) for name, count in {"q": 4, "k": 2, "v": 2}.items()}
    identity = torch.eye(64, dtype=dtype, device=device)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    torch.manual_seed(5)
    kept = module(inputs["q"], inputs["k"], identity).cpu().unflatten(-1, (4, 64)).transpose(1, 2) != 0
    seen = kept[..., reference.visible(64, 64, mask)]
    assert_rate(seen)
    assert_independent(seen[0], seen[1])
    assert_independent(seen[:, 0], seen[:, 1])

    def expected(a, p):
        return reference.attention(a, *p.values(), "bshd", kept=kept.double() / (1 - RATE), attn_mask_type=mask)

    torch.manual_seed(5)
    check(module, expected, inputs)


@each("rates", [(0.1, 0.0), (0.0, 0.1)])
def test_dropout_follows_the_seed_and_stops_in_evaluation(device, rates):
    options = dict(zip(["hidden_dropout", "attention_dropout"], rates, strict=True))
    module = build(te.TransformerLayer, 64, 80, 4, dtype=FP32, device=device, **options)
    plain = te.TransformerLayer(64, 80, 4, hidden_dropout=0.0, attention_dropout=0.0, device=device)
    plain.load_state_dict(module.state_dict())
    x = random((12, 3, 64), FP32, device)
    torch.manual_seed(5)
    first, second = module(x), module(x)
    torch.manual_seed(5)
    assert_same([module(x), module(x)], [first, second])
    assert not torch.equal(first, second)
    assert_same(module.eval()(x), plain(x))


def test_a_rate_of_one_leaves_only_the_residual(device):
    module = build(te.TransformerLayer, 64, 80, 4, hidden_dropout=1.0, attention_dropout=1.0, dtype=FP32, device=device)
    x = random((12, 3, 64), FP32, device)
    assert_same(module(x), x)
