"""DotProductAttention with lengths, masks, biases and sinks, against float64."""

import math
from functools import partial

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch.attention.rope import apply_rotary_pos_emb
from support import reference
from support.checks import (
    BF16,
    FP16,
    FP32,
    assert_same,
    check,
    each,
    each_dtype,
    leaf,
    planned_capability,
    random,
    randomize,
)
from support.sequences import padding, spans, sums

HEADS, GROUPS = 4, 2


def core(sizes=32, **options):
    return te.DotProductAttention(HEADS, sizes, GROUPS, **options)


def heads(dtype, device, query_axes, key_axes, size=32, value_size=None):
    return {
        "q": leaf((*query_axes, HEADS, size), dtype, device),
        "k": leaf((*key_axes, GROUPS, size), dtype, device),
        "v": leaf((*key_axes, GROUPS, value_size or size), dtype, device),
    }


def outside(own_spans, tokens):
    mask = torch.ones(tokens, dtype=torch.bool)
    for start, length in own_spans:
        mask[start : start + length] = False
    return mask


def by_sequence(query_spans, key_spans, **options):
    """The reference for thd, or for bshd with spans that count tokens through the whole batch."""

    def expected(a, p):
        def one(_, q, k, v):
            return reference.attention(a, q, k, v, sinks=p.get("softmax_offset"), **options)

        y = reference.each_sequence(one, *(p[name].flatten(0, -3) for name in "qkv"), query_spans, key_spans)
        return y.unflatten(0, p["q"].shape[:-2])

    return expected


def assert_zero_outside(y, inputs, query_spans, key_spans):
    queries, keys = (inputs[name].shape[:-2].numel() for name in "qk")
    assert not y.cpu().flatten(0, -2)[outside(query_spans, queries)].any()
    for name, own, tokens in ("q", query_spans, queries), ("k", key_spans, keys), ("v", key_spans, keys):
        assert not inputs[name].grad.cpu().flatten(0, -3)[outside(own, tokens)].any()


PADDED = [
    {"attn_mask_type": "padding"},
    {"attn_mask_type": "padding_causal"},
    {"attn_mask_type": "padding_causal_bottom_right"},
    {"attn_mask_type": "causal,padding", "window_size": (9, 0)},
    {"attn_mask_type": "padding", "window_size": (5, 3)},
]
# Queries, keys, and the room that each has in memory.
LENGTHS = {
    "self": ([70, 0, 1, 130, 64], None, None, None),
    "gaps": ([5, 0, 66, 1], None, [8, 3, 130, 2], None),
    "cross": ([9, 70, 0, 3, 20], [80, 5, 4, 0, 20], [9, 72, 1, 3, 20], [80, 8, 4, 2, 64]),
}


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("mask", PADDED)
@each("lengths", LENGTHS)
def test_packed_sequences(device, dtype, mask, lengths):
    queries, keys, query_rooms, key_rooms = LENGTHS[lengths]
    arguments = {
        "cu_seqlens_q": sums(queries, device),
        "cu_seqlens_q_padded": query_rooms and sums(query_rooms, device),
    }
    if keys:
        arguments |= {"cu_seqlens_kv": sums(keys, device), "cu_seqlens_kv_padded": sums(key_rooms, device)}
    else:
        keys, key_rooms = queries, query_rooms
    inputs = heads(dtype, device, [sum(query_rooms or queries) + 3], [sum(key_rooms or keys) + 3])
    both = spans(queries, query_rooms), spans(keys, key_rooms)
    (y,) = check(partial(core(qkv_format="thd", **mask), **arguments), by_sequence(*both, **mask), inputs)
    assert_zero_outside(y, inputs, *both)


@each_dtype
@each("sizes", [(192, 128), (20, 20)])
def test_packed_sequences_with_an_empty_one_and_a_tail(device, dtype, sizes):
    inputs, both = heads(dtype, device, [9], [9], *sizes), [spans([5, 0, 1])] * 2
    offsets = {"cu_seqlens_q": sums([5, 0, 1], device), "cu_seqlens_kv": sums([5, 0, 1], device)}
    module = partial(core(sizes, qkv_format="thd", attn_mask_type="padding_causal"), **offsets)
    (y,) = check(module, by_sequence(*both), inputs)
    assert_zero_outside(y, inputs, *both)


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
def test_many_packed_sequences_after_a_long_gap(device, dtype):
    lengths = [66 if index == 269 else 3 * (index % 60 == 1) for index in range(270)]
    own = [(130 + start, length) for start, length in spans(lengths)]
    offsets = {"cu_seqlens_q": sums(lengths, device), "cu_seqlens_q_padded": sums(lengths, device) + 130}
    inputs = heads(dtype, device, *[[130 + sum(lengths)]] * 2)
    module = partial(core(qkv_format="thd", attn_mask_type="padding_causal"), **offsets)
    (y,) = check(module, by_sequence(own, own), inputs)
    assert_zero_outside(y, inputs, own, own)


@each("dtype", [FP32, BF16])
@each("lengths,tokens", [([], 0), ([], 4), ([0, 0], 4), ([0], 0)])
def test_packed_batches_without_a_token(device, dtype, lengths, tokens):
    inputs = heads(dtype, device, [tokens], [tokens])
    y = core(qkv_format="thd", attn_mask_type="padding")(*inputs.values(), cu_seqlens_q=sums(lengths, device))
    y.sum().backward()
    assert y.shape == (tokens, HEADS * 32)
    assert_zero_outside(y, inputs, [], [])


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("mask", PADDED[:4])
@each("cross", [False, True])
def test_padding_masks(device, dtype, mask, cross):
    queries, keys, length = [70, 0, 33, 1], [5, 7, 0, 90] if cross else [70, 0, 33, 1], 90 if cross else 70
    masks = padding(queries, 70, device), padding(keys, length, device)
    module = core(qkv_format="bshd", attention_type="cross" if cross else "self", **mask)
    inputs, both = heads(dtype, device, [4, 70], [4, length]), (spans(queries, [70] * 4), spans(keys, [length] * 4))
    (y,) = check(partial(module, attention_mask=masks if cross else masks[0]), by_sequence(*both, **mask), inputs)
    assert_zero_outside(y, inputs, *both)


@each("dtype", [FP32, BF16])
def test_running_sums_stand_for_a_padding_mask(device, dtype):
    module, inputs = core(attn_mask_type="padding_causal"), heads(dtype, device, [12, 3], [12, 3])
    hidden = padding([12, 3, 7], 12, device)
    terms = reference.hiding(hidden | hidden.mT)
    (y,) = check(
        partial(module, cu_seqlens_q=sums([12, 3, 7], device)),
        lambda a, p: reference.attention(a, *p.values(), terms=terms),
        inputs,
    )
    assert_same(y, module(*inputs.values(), hidden))


def test_values_in_the_padding_reach_nothing(device):
    module = core(qkv_format="thd", attn_mask_type="padding", softmax_type="learnable").to(device)
    offsets = {"cu_seqlens_q": sums([5, 3], device), "cu_seqlens_q_padded": sums([7, 4], device)}
    clean = [*heads(FP32, device, [12], [12]).values(), random((12, HEADS * 32), FP32, device)]

    def run(*tensors):
        inputs = [t.detach().requires_grad_() for t in tensors[:3]]
        y = module(*inputs, **offsets)
        return y, *torch.autograd.grad(y, [*inputs, module.softmax_offset], tensors[3])

    gaps = outside(spans([5, 3], [7, 4]), 12).nonzero()[:, 0].to(device)
    assert_same(run(*(t.detach().index_fill(0, gaps, math.nan) for t in clean)), run(*clean))


def assert_refused(device, function, message):
    """The CPU raises. A GPU cannot without a wait, and gives NaN."""
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            function()
    else:
        assert function().isnan().any()


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each(
    "lengths,offsets",
    [
        ([0, 5, 13], None),
        ([0, 9, 4], None),
        ([1, 5, 12], None),
        ([0, -(2**31), 2**31 - 1], None),
        ([0, 5, 8], [0, 4, 12]),
        ([0, 5, 8], [-1, 6, 12]),
        ([0, 5, 8], [0, 2**31 - 4, 2**31 - 1]),
    ],
)
def test_bad_offsets_are_never_accepted(device, dtype, lengths, offsets):
    module, inputs = core(qkv_format="thd", attn_mask_type="padding_causal"), heads(dtype, device, [12], [12]).values()
    as_tensor = partial(torch.tensor, dtype=torch.int32, device=device)

    def run():
        y = module(*inputs, cu_seqlens_q=as_tensor(lengths), cu_seqlens_q_padded=offsets and as_tensor(offsets))
        assert all(t.isnan().all() for t in [y, *torch.autograd.grad(y.sum(), list(inputs))])
        return y

    assert_refused(device, run, "cu_seqlens_q must start at 0.*12 tokens, got")


@pytest.mark.kernels
def test_padding_on_the_left_is_never_accepted(device):
    module, inputs = core(attn_mask_type="padding"), heads(FP32, device, [6, 2], [6, 2]).values()
    mask = padding([6, 4], 6, device)
    for _ in range(5):  # the host sees only the first few masks
        module(*inputs, mask.copy_(padding([6, 4], 6, device)))
    assert_refused(device, lambda: module(*inputs, mask.flip(-1)), "position 2 of sequence 1")


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("shape", [(2, HEADS, 70, 81), (2, 1, 70, 81), (70, 81), (2, 1, 1, 81), (HEADS, 70, 1)])
def test_arbitrary_masks(device, dtype, shape):
    hidden = torch.rand(shape) < 0.5
    hidden[..., -1, :] |= shape[-2] > 1
    mask = {"attn_mask_type": "arbitrary", "window_size": (30, -1) if len(shape) == 2 else None}
    inputs = heads(dtype, device, [70, 2], [81, 2])
    module = partial(core(**mask), attention_mask=hidden.mT.contiguous().mT.to(device))
    (y,) = check(
        module, lambda a, p: reference.attention(a, *p.values(), terms=reference.hiding(hidden), **mask), inputs
    )
    if shape[-2] > 1:
        assert not y[-1].any()
        assert not inputs["q"].grad[-1].any()


def check_bias(device, dtype, kind, bias, queries, keys, hidden=None, **mask):
    module = core(**mask)
    inputs = heads(dtype, device, [queries, 2], [keys, 2]) | {"bias": bias}

    def expected(a, p):
        terms = p["bias"] * (32**-0.5 if kind == "pre_scale_bias" else 1)
        terms = terms if hidden is None else terms + reference.hiding(hidden | hidden.mT)
        return reference.attention(a, p["q"], p["k"], p["v"], terms=terms, **mask)

    return check(
        lambda q, k, v, b: module(q, k, v, hidden, core_attention_bias_type=kind, core_attention_bias=b),
        expected,
        inputs,
    )


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("kind,mask_type", [("pre_scale_bias", "causal_bottom_right"), ("post_scale_bias", "no_mask")])
@each("shape", [(2, HEADS, 70, 81), (1, HEADS, 70, 81), (2, 1, 70, 81), (70, 81), (2, 1, 1, 81), (1, HEADS, 70, 1)])
def test_biases_and_their_gradients(device, dtype, kind, mask_type, shape):
    check_bias(device, dtype, kind, leaf(shape, dtype, device), 70, 81, attn_mask_type=mask_type)


@each("dtype,mask_type,shape", [(BF16, "causal", (1, HEADS)), (BF16, "no_mask", (2, 1)), (FP16, "causal", (2, HEADS))])
def test_a_bias_in_whole_tiles_with_a_hidden_row(device, dtype, mask_type, shape):
    """These are the biases that cuDNN takes."""
    bias = random((*shape, 128, 128), dtype, device)
    bias[..., 70, :] = -math.inf
    (y,) = check_bias(device, dtype, "post_scale_bias", bias.requires_grad_(), 128, 128, attn_mask_type=mask_type)
    assert not y[70].any()


def test_a_bias_of_another_dtype_with_padding(device):
    bias, hidden = random((1, HEADS, 20, 20), BF16, device).float(), padding([20, 11], 20, device)
    check_bias(device, BF16, "post_scale_bias", bias.requires_grad_(), 20, 20, hidden, attn_mask_type="padding_causal")


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("mask_type", ["causal", "causal_bottom_right", "no_mask"])
@each("slopes", [None, (6,), (2, 6)])
def test_alibi(device, dtype, mask_type, slopes):
    given = slopes and torch.rand(slopes).to(device) / 8
    terms = reference.alibi(reference.alibi_slopes(6) if given is None else given, 66, 75, mask_type != "causal")
    module = te.DotProductAttention(6, 16, attn_mask_type=mask_type)
    inputs = {name: leaf((length, 2, 6, 16), dtype, device) for name, length in zip("qkv", (66, 75, 75), strict=True)}
    check(
        partial(module, core_attention_bias_type="alibi", alibi_slopes=given),
        lambda a, p: reference.attention(a, *p.values(), terms=terms, attn_mask_type=mask_type),
        inputs,
    )


def test_alibi_follows_the_lengths_of_packed_sequences(device):
    queries, keys, slopes = [3, 9], [8, 6], torch.rand(2, HEADS).to(device)

    def expected(a, p):
        def one(b, *own):
            terms = reference.alibi(slopes[b], queries[b], keys[b], True)
            return reference.attention(a, *own, terms=terms, attn_mask_type="no_mask")

        return reference.each_sequence(one, *p.values(), spans(queries), spans(keys))

    offsets = {"cu_seqlens_q": sums(queries, device), "cu_seqlens_kv": sums(keys, device)}
    module = core(qkv_format="thd", attn_mask_type="padding")
    function = partial(module, core_attention_bias_type="alibi", alibi_slopes=slopes, **offsets)
    check(function, expected, heads(FP32, device, [12], [14]))


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("softmax_type", ["off-by-one", "learnable"])
@each("queries,keys", [(70, 70), (9, 5)])
def test_sinks(device, dtype, softmax_type, queries, keys):
    module = core(softmax_type=softmax_type, attn_mask_type="causal_bottom_right").to(device)
    assert_same(list(module.state_dict().values()), [torch.zeros(HEADS, device=device)] * (softmax_type == "learnable"))

    def expected(a, p):
        sinks = p.get("softmax_offset", torch.zeros(HEADS))
        return reference.attention(a, p["q"], p["k"], p["v"], sinks=sinks, attn_mask_type="causal_bottom_right")

    check(randomize(module), expected, heads(dtype, device, [queries, 2], [keys, 2]))


@each("dtype", [FP32, BF16])
def test_sinks_of_packed_sequences(device, dtype):
    module = randomize(core(softmax_type="learnable", qkv_format="thd", attn_mask_type="padding_causal").to(device))
    function = partial(module, cu_seqlens_q=sums([40, 0, 7], device))
    check(function, by_sequence(*[spans([40, 0, 7])] * 2), heads(dtype, device, [50], [50]))


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
def test_the_largest_logits_leave_out_hidden_keys_and_padding(device, dtype):
    inputs, hidden = heads(dtype, device, [4, 70], [4, 70]), padding([70, 0, 33, 1], 70, device)
    with torch.no_grad():
        inputs["q"][2, 33:] *= 64
        inputs["k"][0, 69] *= 64
        inputs["q"][0, 69] = 0
    options = {"qkv_format": "bshd", "attn_mask_type": "padding_causal"}
    module, found = core(return_max_logit=True, **options), []

    def function(*qkv):
        found[:] = module(*qkv, hidden)
        return found[0]

    check(function, by_sequence(*[spans([70, 0, 33, 1], [70] * 4)] * 2), inputs)
    q, k = (inputs[name].detach().cpu().double().transpose(1, 2) for name in "qk")
    scores = q @ k.repeat_interleave(HEADS // GROUPS, 1).mT / 32**0.5 + reference.hiding(hidden | hidden.mT)
    expected = scores.masked_fill(~reference.visible(70, 70), -math.inf).amax((0, 2, 3))
    assert not found[1].requires_grad
    torch.testing.assert_close(found[1].cpu(), expected.to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=0)


@each("axis", [-3, -2])
@each("dtype", [FP32, BF16])
def test_packed_arguments(device, axis, dtype):
    module = te.DotProductAttention(2, 32, qkv_format="thd", attn_mask_type="padding_causal")
    module = partial(module, cu_seqlens_q=sums([5, 7], device), qkv_interleave_dim=axis)
    inputs = {name: leaf((12, 2, 32), dtype, device) for name in "qkv"}
    expected = by_sequence(*[spans([5, 7])] * 2)
    check(lambda *qkv: module(qkv_layer=torch.stack(qkv, axis)), expected, inputs)
    check(lambda q, *kv: module(q, kv_layer=torch.stack(kv, axis)), expected, inputs)


@each("dtype", [FP32, BF16])
@each("packed", [False, True])
def test_dropout_draws_one_mask_for_every_gradient(device, dtype, packed):
    """With the identity as values, the output shows which probabilities were kept."""
    module = core(attention_dropout=0.5, qkv_format="thd" if packed else "bshd", softmax_type="learnable").to(device)
    inputs = heads(dtype, device, *[[64] if packed else [2, 32]] * 2)
    inputs |= {} if packed else {"bias": leaf((1, HEADS, 32, 32), dtype, device)}

    def function(q, k, v, bias=None):
        torch.manual_seed(3)
        if packed:
            return module(q, k, v, attn_mask_type="padding", cu_seqlens_q=sums([32, 32], device))
        return module(
            q, k, v, attn_mask_type="no_mask", core_attention_bias_type="post_scale_bias", core_attention_bias=bias
        )

    function.func = module
    identity = torch.eye(32, dtype=dtype, device=device)[:, None].repeat(2, 1, GROUPS, 1).view(inputs["v"].shape)
    kept = function(*(inputs | {"v": identity}).values()).cpu().view(2, 32, HEADS, 32).transpose(1, 2) != 0
    assert kept.double().mean().item() == pytest.approx(0.5, abs=0.03)
    assert (kept[0] == kept[1]).double().mean().item() == pytest.approx(0.5, abs=0.04)

    def expected(a, p):
        qkv = (p[name].view(2, 32, -1, 32) for name in "qkv")
        extras = {"kept": 2.0 * kept, "terms": p.get("bias"), "sinks": p["softmax_offset"], "attn_mask_type": "no_mask"}
        return reference.attention(a, *qkv, "bshd", **extras).reshape(*p["q"].shape[:-2], -1)

    check(function, expected, inputs)


@each("packed", [False, True])
def test_deterministic_mode_repeats_the_bits_of_every_gradient(device, packed):
    module = core(qkv_format="thd" if packed else "bshd", softmax_type="learnable").to(device)
    inputs = list(heads(BF16, device, *[[512] if packed else [2, 256]] * 2).values())
    leaves = [*inputs, module.softmax_offset]
    if packed:
        arguments = {"attn_mask_type": "padding_causal", "cu_seqlens_q": sums([400, 100], device)}
    else:
        leaves.append(leaf((1, 1, 256, 256), BF16, device))
        arguments = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": leaves[-1]}
    dy = random((*inputs[0].shape[:-2], HEADS * 32), BF16, device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(*(torch.autograd.grad(module(*inputs, **arguments), leaves, dy) for _ in range(2)))
    finally:
        torch.use_deterministic_algorithms(False)


@each("kind", ["packed", "padded", "sinks", "bias", "alibi"])
def test_the_chosen_path_and_the_reason_can_be_read(device, kind):
    options, arguments, axes = {
        "packed": (
            {"qkv_format": "thd", "attn_mask_type": "padding_causal"},
            {"cu_seqlens_q": sums([5, 7], device)},
            [12],
        ),
        "padded": ({"attn_mask_type": "padding_causal"}, {"cu_seqlens_q": sums([12, 3, 7], device)}, [12, 3]),
        "sinks": ({"softmax_type": "off-by-one"}, {}, [70, 2]),
        "bias": (
            {},
            {
                "core_attention_bias_type": "post_scale_bias",
                "core_attention_bias": leaf((1, HEADS, 128, 128), BF16, device),
            },
            [128, 2],
        ),
        "alibi": ({}, {"core_attention_bias_type": "alibi"}, [12, 3]),
    }[kind]
    steps = te.explain(core(**options), *heads(BF16, device, axes, axes).values(), **arguments)
    found = [(step.implementation, step.refusal) for step in steps if step.name in ("attention", "attention_backward")]
    if device == "cpu":
        assert found == [("octavo", "")] * 2
    elif planned_capability()[0] != 9:
        assert [name == "octavo" for name, _ in found] == [bool(reason) for _, reason in found]
        assert kind != "alibi" or all("cuDNN" in reason for _, reason in found)
    else:
        assert found == [("hopper", "")] * 2


@each(
    "options,arguments,error,message",
    [
        ({"attn_mask_type": "padding"}, {}, ValueError, "attention_mask or cu_seqlens_q must be given"),
        ({"attn_mask_type": "arbitrary"}, {}, ValueError, "attention_mask must be given"),
        ({"attn_mask_type": "padding"}, {"attention_mask": (2, 1, 1, 5)}, TypeError, "bool, got float32"),
        ({"attn_mask_type": "padding"}, {"cu_seqlens_q": [0, 5]}, ValueError, r"shape \[3\], got \[2\]"),
        (
            {"attn_mask_type": "padding", "attention_type": "cross"},
            {"cu_seqlens_q": [0, 5, 7]},
            ValueError,
            "cu_seqlens_kv",
        ),
        (
            {"attn_mask_type": "padding"},
            {"cu_seqlens_q_padded": [0, 5, 10]},
            ValueError,
            "cu_seqlens_q must be given",
        ),
        ({}, {"core_attention_bias": (5, 5)}, ValueError, "core_attention_bias must be given exactly"),
        ({}, {"core_attention_bias_type": "pre_scale_bias"}, ValueError, "core_attention_bias must be given exactly"),
        (
            {},
            {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": (5, 4)},
            ValueError,
            r"\[2, 4, 5, 5\], got",
        ),
        ({}, {"alibi_slopes": (HEADS,)}, ValueError, "alibi_slopes must be given only for alibi"),
        (
            {},
            {"core_attention_bias_type": "alibi", "alibi_slopes": (3,)},
            ValueError,
            r"alibi_slopes must have shape \[4\]",
        ),
        ({}, {"kv_layer": (5, 2, 2, GROUPS, 32)}, ValueError, "kv_layer must be given in place of"),
    ],
)
def test_arguments_that_do_not_fit(device, options, arguments, error, message):
    """A tuple stands for zeros of that shape, and a list for those integers."""
    makers = {
        tuple: partial(torch.zeros, device=device),
        list: partial(torch.tensor, dtype=torch.int32, device=device),
        str: str,
    }
    arguments = {name: makers[type(value)](value) for name, value in arguments.items()}
    with pytest.raises(error, match=message):
        core(**options)(*heads(FP32, device, [5, 2], [5, 2]).values(), **arguments)


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("layout,shifted", [("thd", None), ("thd", torch.int32), ("sbhd", torch.int64), ("bshd", torch.int32)])
def test_rotary_positions_of_each_sequence(device, dtype, layout, shifted):
    table, starts = random((12, 1, 1, 16), FP32, device, 100), [5, 99, 0] if layout == "thd" else [5, 2, 0]
    lengths = [7, 0, 4] if layout == "thd" else [7] * 3
    arguments = {"start_positions": shifted and torch.tensor(starts, dtype=shifted, device=device)}
    arguments |= {"cu_seqlens": sums(lengths, device)} if layout == "thd" else {}

    def expected(a, p):
        tokens = (p["x"].transpose(0, 1) if layout == "sbhd" else p["x"]).flatten(0, -3)
        *parts, tail = tokens.split([*lengths, len(tokens) - sum(lengths)])
        turned = [
            reference.rope(a, part[:, None], table[start if shifted else 0 :])[:, 0]
            for part, start in zip(parts, starts, strict=True)
        ]
        y = torch.cat([*turned, tail])
        return {
            "thd": lambda: y,
            "bshd": lambda: y.view(3, 7, 2, 32),
            "sbhd": lambda: y.view(3, 7, 2, 32).transpose(0, 1),
        }[layout]()

    shape = {"thd": (13,), "sbhd": (7, 3), "bshd": (3, 7)}[layout]
    function = partial(apply_rotary_pos_emb, freqs=table, tensor_format=layout, **arguments)
    check(function, expected, {"x": leaf((*shape, 2, 32), dtype, device)})


@pytest.mark.kernels
@each("start", [-1, 6, 2**62])
def test_positions_outside_the_rotary_table_are_never_accepted(device, start):
    x, table = random((7, 2, 2, 16), FP32, device), random((12, 1, 1, 16), FP32, device)
    starts = torch.tensor([5, start], device=device)
    assert_refused(device, lambda: apply_rotary_pos_emb(x, table, start_positions=starts), "of sequence 1, got 12")
