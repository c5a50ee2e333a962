"""Latent attention, as a module and as a block, against float64."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from octavo._spec.attention import Scores
from octavo._spec.blocks import LatentAttention, Linear
from octavo._spec.ops import Sequential
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from support import every_recipe, reference
from support.checks import (
    BF16,
    FP32,
    assert_same,
    build,
    check,
    each,
    each_dtype,
    each_fp8_recipe,
    hook_parts,
    leaf,
    quantized,
    random,
    step,
)
from support.reference import scope

HIDDEN, HEADS = 32, 3
SMALL = {"kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8, "q_lora_rank": 16}
DEEPSEEK = {"kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 128}
ODD = {"kv_lora_rank": 7, "qk_nope_head_dim": 3, "qk_rope_head_dim": 6, "v_head_dim": 11, "q_lora_rank": 5}


def expected(a, p, x, table, options, spans=None, terms=None):
    def project(name, y):
        own = scope(p, f"{name}.")
        y = reference.input_norm(a, own, y, eps=1e-6) if "layer_norm_weight" in own else a.store_gradient(y)
        return a.store(reference.linear(a, own, y, name))

    def attend(layout, q, k, v):
        def turned(heads):
            pairing = options.get("rotary_pos_interleaved", False)
            last = (
                heads[..., plain:] if table is None else reference.rope(a, heads[..., plain:], table, layout, pairing)
            )
            return torch.cat([heads[..., :plain], last], -1)

        settings = {
            name: options[name] for name in ("attn_mask_type", "window_size", "softmax_scale") if name in options
        }
        return reference.attention(a, turned(q), turned(k), v, layout, terms=terms, **settings)

    plain, rank = options["qk_nope_head_dim"], options["kv_lora_rank"]
    q = project("q", x) if options["q_lora_rank"] is None else project("q_up", project("q_down", x))
    compressed = project("kv_down", x)
    expanded = project("kv_up", compressed[..., :rank]).unflatten(-1, (HEADS, -1))
    shared = torch.stack([compressed[..., rank:]] * HEADS, -2)
    heads = q.unflatten(-1, (HEADS, -1)), torch.cat([expanded[..., :plain], shared], -1), expanded[..., plain:]
    if spans is None:
        return project("proj", attend(options.get("qkv_format", "sbhd"), *heads))
    return project("proj", reference.each_sequence(lambda _, *own: attend("sbhd", *own), *heads, spans, spans))


def layer_of(device, dtype=FP32, **options):
    return build(te.LatentAttention, HIDDEN, HEADS, dtype=dtype, device=device, **SMALL | options)


def table_of(device, length=16, **options):
    width, pairing = (SMALL | options)["qk_rope_head_dim"], options.get("rotary_pos_interleaved", False)
    return reference.angles(length, width, base=50.0, interleaved=pairing).float().to(device)


def check_layer(device, dtype, shape, options, recipe="plain", hooked=False, call=None, turns=True, **known):
    layer, options = layer_of(device, dtype, **options), SMALL | options
    table = table_of(device, max(shape), **options) if turns else None
    seen = hook_parts(layer) if hooked else []
    check(
        partial(layer, rotary_pos_emb=table, **call or {}),
        lambda a, p: expected(a, p, p["x"], table, options, **known),
        {"x": leaf((*shape, HIDDEN), dtype, device)},
        recipe,
    )
    assert len(seen) == hooked * len(list(layer.children()))


def sums(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@each_dtype
@each("layout", ["sbhd", "bshd"])
@each("rank", [None, 16])
def test_one_call_each_way(device, dtype, layout, rank, native_calls):
    check_layer(device, dtype, (5, 7), {"qkv_format": layout, "q_lora_rank": rank})
    assert native_calls == ["forward", "backward"]


@each(
    "options",
    [
        ODD,
        {"qk_nope_head_dim": 0},
        {"qk_rope_head_dim": 16, "v_head_dim": 40, "rotary_pos_interleaved": True},
        {"bias": True, "softmax_scale": 0.4},
        {"window_size": (2, 0)},
        {"attn_mask_type": "no_mask", "q_lora_rank": None},
    ],
)
@each("hooked", [False, True])
def test_settings(device, options, hooked):
    check_layer(device, BF16, (9, 2), options, hooked=hooked)


def test_without_angles(device):
    check_layer(device, FP32, (9, 2), {}, turns=False)


@each("layout", ["sbhd", "bshd"])
def test_deepseeks_heads(device, layout):
    shape = (150, 2) if layout == "sbhd" else (2, 150)
    check_layer(device, BF16, shape, DEEPSEEK | {"qkv_format": layout, "rotary_pos_interleaved": True})


@each("sizes, dtype", [({}, FP32), (DEEPSEEK, BF16)])
@each("gaps", [False, True])
@each("hooked", [False, True])
def test_packed_sequences(device, sizes, dtype, gaps, hooked):
    call = {"cu_seqlens_q": sums([0, 5, 5, 6, 19], device)}
    if gaps:
        call["cu_seqlens_q_padded"] = sums([0, 7, 8, 10, 24], device)
    spans = list(zip([0, 7, 8, 10] if gaps else [0, 5, 5, 6], [5, 0, 1, 13], strict=True))
    options = sizes | {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    check_layer(device, dtype, (24,), options, hooked=hooked, call=call, spans=spans)


@each("sizes, dtype", [({}, FP32), (DEEPSEEK, BF16)])
def test_a_mask_of_the_callers(device, sizes, dtype):
    mask = (torch.rand(2, 1, 9, 9) < 0.4) & ~torch.eye(9, dtype=torch.bool)
    options = sizes | {"attn_mask_type": "arbitrary"}
    check_layer(device, dtype, (9, 2), options, call={"attention_mask": mask.to(device)}, terms=reference.hiding(mask))


@each("recipe", ["plain", "current"])
@each("hooked", [False, True])
def test_nan_in_padding_reaches_nothing(device, recipe, hooked):
    layer = layer_of(device, BF16, qkv_format="bshd", attn_mask_type="padding_causal")
    hook_parts(layer, None if hooked else [])
    padded = (torch.arange(9) >= torch.tensor([[9], [4]])).to(device)
    call = partial(layer, attention_mask=padded[:, None, None], rotary_pos_emb=table_of(device))
    x, dy = (random((2, 9, HIDDEN), BF16, device) for _ in range(2))
    results = [
        step(layer, *(each.masked_fill(padded[..., None], value) for each in (x, dy)), recipe, call)
        for value in (0, torch.nan)
    ]
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@each_fp8_recipe
@each("rank", [None, 16])
def test_in_fp8(device, recipe, rank):
    check_layer(device, BF16, (16, 2), {"q_lora_rank": rank}, recipe)


@each("recipe", every_recipe.RECIPES)
def test_every_recipe_gives_what_the_parts_give(device, recipe):
    """The parts are tested against float64 under each. NVFP4 rounds its gradients at random."""
    fused = layer_of(device, BF16, **DEEPSEEK)
    apart, table = copy.deepcopy(fused), table_of(device, **DEEPSEEK)
    hook_parts(apart)
    x, dy = (random((16, 2, HIDDEN), BF16, device) for _ in range(2))
    for _ in range(2):
        ours, theirs = (
            step(layer, x, dy, every_recipe.RECIPES[recipe], partial(layer, rotary_pos_emb=table))
            for layer in (fused, apart)
        )
        for name, value in theirs.items():
            bound = 0.02 if name == "y" else 0.5 if recipe == "nvfp4" else 0.08
            assert (ours[name] - value).float().norm() < bound * value.float().norm(), name


@each("shape", [(0, 2), (3, 0)])
def test_no_tokens(device, shape):
    layer, x = layer_of(device), random((*shape, HIDDEN), FP32, device)
    results = step(layer, x, x, call=partial(layer, rotary_pos_emb=table_of(device)))
    assert results["y"].shape == x.shape and not any(each.any() for each in results.values())


@each("way", ["repeated", "checkpoint", "compiled"])
def test_other_ways_to_call(device, way):
    layer, table = layer_of(device, attention_dropout=0.0 if way == "compiled" else 0.3), table_of(device)
    x, dy = (random((6, 2, HIDDEN), FP32, device) for _ in range(2))
    call = other = partial(layer, rotary_pos_emb=table)
    if way == "checkpoint":
        other = partial(checkpoint, call, use_reentrant=False)
    elif way == "compiled":
        other = torch.compile(lambda x: call(x), backend="aot_eager", fullgraph=True)
    results = []
    for function in call, other, other, other:
        torch.manual_seed(1)
        results.append(step(layer, x, dy, "current", function))
    assert_same(results[1:], results[:1] * 3)
    with quantized("current"):
        assert not torch.equal(layer(x, rotary_pos_emb=table * 2), results[0]["y"])


def test_frozen_parts(device):
    layer, table = layer_of(device), table_of(device)
    x, dy = (random((6, 2, HIDDEN), FP32, device) for _ in range(2))
    wanted = step(layer, x, dy, call=partial(layer, rotary_pos_emb=table))
    for name in "q_up.weight", "kv_down.weight", "kv_up.weight":
        layer.zero_grad()
        layer.requires_grad_(False).get_parameter(name).requires_grad_()
        layer(x, rotary_pos_emb=table).backward(dy)
        torch.testing.assert_close(layer.get_parameter(name).grad, wanted[name])


def test_flops():
    layer, x = layer_of("cpu"), leaf((6, 2, HIDDEN), FP32, "cpu")
    with FlopCounterMode(display=False) as counter:
        layer(x)
    weights = sum(each.numel() for each in layer.parameters() if each.dim() == 2)
    assert counter.get_total_flops() == 2 * (12 * weights + 2 * HEADS * 6 * 6 * (24 + 8))


def test_a_cache_is_refused():
    with pytest.raises(NotImplementedError, match="KV cache"):
        layer_of("cpu")(torch.zeros(1, 1, HIDDEN), inference_params=te.InferenceParams(1, 4, HEADS, 24, FP32))


def test_the_block_leaves_its_input_alone(device):
    """With empty branches x is both the queries and the latent. `check` compares the inputs before and after."""
    table = table_of(device, qk_rope_head_dim=4)

    def wanted(a, p):
        def turned(heads):
            return torch.cat([heads[..., :2], 1.5 * reference.rope(a, heads[..., 2:], table, "bshd")], -1)

        x, weight = a.store_gradient(p["x"]), p["weight"]
        k, v = a.store(a.gemm(x[..., :8], weight)).unflatten(-1, (2, 5)).split([2, 3], -1)
        k = torch.cat([k, torch.stack([x[..., 8:]] * 2, -2)], -1)
        return reference.attention(a, turned(x.unflatten(-1, (2, 6))), turned(k), v, "bshd", attn_mask_type="no_mask")

    def actual(x, weight):
        request = Request("latent_attention", "x", x)
        request.inputs.update({"up.weight": weight, "angles": table})
        block = LatentAttention(2, 6, 4, 3, Scores(), (), (), (Linear("up"),), rope_scale=1.5)
        return run(request, Sequential((block,), "bshd"))[0]

    check(actual, wanted, {"x": leaf((2, 5, 12), FP32, device), "weight": leaf((10, 8), FP32, device, 0.3)})


@each(
    "options, message",
    [
        ({"heads": 3}, "the query of latent attention must give 18"),
        ({"value_size": 4}, "the expansion of latent attention must give 12"),
        ({"heads": 1, "head_size": 12, "rope_size": 12}, "must give a latent and 12 more"),
        ({"rope_size": 7}, "rope_size"),
        ({"blocks": "latent_attention(|)"}, "from 3 to 3 branches"),
        ({"context_parallel.group": 0}, "under context parallelism"),
        ({"tensor_parallel.group": 0}, "under tensor parallelism"),
    ],
)
def test_what_the_block_refuses(options, message):
    sound = {"blocks": "latent_attention(||linear:up)", "layout": "bshd"}
    sound |= {"heads": 2, "head_size": 6, "rope_size": 4, "value_size": 3}
    text = " ".join(f"{name}={value}" for name, value in (sound | options).items())
    inputs = {"x": torch.zeros(2, 5, 12), "up.weight": torch.zeros(10, 8)}
    with pytest.raises((ValueError, NotImplementedError), match=message):
        native.plan("sequential", text, inputs, (False, False))


@each("hooked", [False, True])
def test_a_replaced_attention_cannot_drop_the_layers_softmax_scale(device, hooked):
    layer = build(te.LatentAttention, HIDDEN, HEADS, **SMALL, softmax_scale=0.9, dtype=FP32, device=device)
    x = random((5, 2, HIDDEN), FP32, device)
    if hooked:
        hook_parts(layer, ["proj"])
    expected = layer(x)
    layer.core_attention = te.DotProductAttention(HEADS, (24, 8))
    with pytest.raises(ValueError, match=r"the softmax_scale of core_attention must be 0\.9"):
        layer(x)
    layer.core_attention.softmax_scale = 0.9
    assert_same(layer(x), expected)
