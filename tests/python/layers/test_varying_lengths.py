"""Lengths that change on every step. Where cuDNN runs, it then takes the lines of a batch as packed sequences."""

import copy
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from support import reference
from support.attention import attention, heads
from support.checks import (
    BF16,
    LLAMA,
    NO_DROPOUT,
    assert_same,
    build,
    check,
    each,
    leaf,
    planned_capability,
    random,
    step,
)

SIZE = 192, 192  # whose backward pass is cuDNN's on Hopper too


def can_share(device):
    return device == "cuda" and (9, 0) <= planned_capability() < (12, 0)


def shares(module, *inputs, **keywords):
    return any(step.name == "cudnn_sequences" for step in te.explain(module, *inputs, **keywords))


@each("layout", ["sbhd", "bshd"])
def test_lengths_and_batches(device, layout):
    module = te.DotProductAttention(4, SIZE, num_gqa_groups=2, qkv_format=layout)
    for length, batch in (40, 2), (136, 1), (3, 3), (193, 2), (1100, 1), (20, 17):
        inputs = heads(BF16, device, length, length, *SIZE, batch=batch, layout=layout)
        check(module, attention(qkv_format=layout), inputs)
        assert shares(module, *inputs.values()) == can_share(device)


@each(
    "queries,keys,mask",
    [
        (19, 133, {"attn_mask_type": "causal"}),
        (75, 20, {"attn_mask_type": "causal"}),
        (1, 70, {"attn_mask_type": "causal_bottom_right"}),
        (19, 70, {"attn_mask_type": "causal_bottom_right"}),
        (70, 70, {"attn_mask_type": "causal", "window_size": (9, 0)}),
        (75, 20, {"attn_mask_type": "causal", "window_size": (9, 0)}),
    ],
)
def test_masks(device, queries, keys, mask):
    check(te.DotProductAttention(4, SIZE, 2, **mask), attention(**mask), heads(BF16, device, queries, keys, *SIZE))


@each("layout", ["sbhd", "bshd"])
def test_padding_and_sinks(device, layout):
    module = te.DotProductAttention(4, SIZE, 2, 0.0, layout, "padding_causal", softmax_type="off-by-one")
    padding = (torch.arange(140) >= torch.tensor([140, 0, 37])[:, None])[:, None, None]
    terms, sinks = reference.hiding(padding | padding.mT), torch.zeros(4, dtype=torch.float64)
    inputs = heads(BF16, device, 140, 140, *SIZE, batch=3, layout=layout)
    check(
        partial(module, attention_mask=padding.to(device)),
        attention(qkv_format=layout, terms=terms, sinks=sinks),
        inputs,
    )


@each("options", [{"num_gqa_groups": 2}, LLAMA | {"qkv_weight_interleaved": False}])
def test_a_layer_gives_the_results_of_a_round_length(device, options):
    """The layer is causal, so tokens at the end that get no gradient change nothing."""
    layer = build(te.TransformerLayer, 64, 64, 4, kv_channels=160, dtype=BF16, device=device, **options, **NO_DROPOUT)
    axis = int(options.get("attn_input_format") == "bshd")
    x, dy = (each.transpose(0, axis).contiguous() for each in random((2, 16, 3, 64), BF16, device))
    dy.narrow(axis, 11, 5).zero_()
    short_x, short_dy = x.narrow(axis, 0, 11).contiguous(), dy.narrow(axis, 0, 11).contiguous()
    assert not shares(layer, x.detach().requires_grad_())
    assert shares(layer, short_x) == can_share(device)
    expected = step(copy.deepcopy(layer), x, dy)
    for name, value in step(layer, short_x, short_dy).items():
        want = expected[name].narrow(axis, 0, 11) if value.dim() == 3 else expected[name]
        if not name.endswith("key_bias"):  # zero, but for rounding
            assert (value - want).float().norm() <= 2**-6 * want.float().norm(), name


def test_a_shape_has_one_way_so_that_a_checkpoint_draws_the_same_dropout(device):
    module = te.DotProductAttention(4, 64, attention_dropout=0.5)
    inputs = [leaf((length, 2, 4, 64), BF16, device) for length in (16, 24, 32)]

    def gradients(call):
        torch.manual_seed(1)
        return torch.autograd.grad(sum(call(x, x, x).square().sum() for x in inputs), inputs)

    assert_same(gradients(partial(checkpoint, module, use_reentrant=False)), gradients(module))
    by_cudnn = can_share(device) and planned_capability() != (9, 0)
    assert [shares(module, x, x, x) for x in inputs] == [False, by_cudnn, False]
