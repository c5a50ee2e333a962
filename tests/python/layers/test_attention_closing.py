"""On Hopper one kernel rounds dq, turns RoPE back and casts. Every way in which it finds a token's head is tried."""

import random as draws
from functools import partial

import pytest
import torch

import octavo.pytorch as te
from support import reference
from support.checks import (
    BF16,
    FP16,
    FP32,
    assert_same,
    build,
    check,
    each,
    hook_parts,
    leaf,
    planned_capability,
    quantized,
    random,
    step,
)
from support.every_recipe import RECIPES
from support.sequences import spans, sums

pytestmark = pytest.mark.kernels
WIDTH, LENGTHS, ROOMS = 48, [70, 0, 131, 1], [70, 3, 140, 1]


def attention(device, seed, dtype=BF16, size=None, grouping=None, **options):
    rng = draws.Random(seed)
    heads, groups, interleaved = grouping or rng.choice([(3, 3, True), (3, 3, False), (6, 2, False), (3, 1, True)])
    options |= {"num_gqa_groups": groups, "qkv_weight_interleaved": interleaved, "fuse_qkv_params": True}
    options |= {"kv_channels": size or (16, 32, 64, 128)[seed % 4], "rotary_pos_interleaved": rng.random() < 0.5}
    module = build(te.MultiheadAttention, WIDTH, heads, attention_dropout=0.0, dtype=dtype, device=device, **options)
    return module, heads, options


def batch(layout, ragged, device):
    """The shape of x, and the arguments that give its lengths."""
    if layout == "thd":
        lengths = {"cu_seqlens_q": sums(LENGTHS, device), "cu_seqlens_q_padded": sums(ROOMS, device)}
        return (sum(ROOMS) + 2, WIDTH), lengths
    shape = (4, 140, WIDTH) if layout == "bshd" else (140, 4, WIDTH)
    return shape, {"cu_seqlens_q": sums(LENGTHS, device)} if ragged else {}


@each("layout", ["sbhd", "bshd", "thd"])
@each("seed,wide", [*((seed, False) for seed in range(6)), *((seed, True) for seed in range(4))])
@each("norms", [{}, {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True}])
def test_gradients_through_a_rotation_match_float64(device, layout, seed, wide, norms):
    dtype, recipe = [(BF16, "plain"), (FP16, "plain"), (BF16, "current")][seed % 3]
    module, heads, options = attention(device, seed, dtype, 256 if wide else None, qkv_format=layout, **norms)
    size = options["kv_channels"]
    # Unrelated angles tell a channel's from its partner's, and large ones are those of a long context.
    width = max(16, size // 32 * 16 if seed % 2 else size) if size < 128 else (48, 128)[layout == "bshd"]
    if wide:
        width = {"sbhd": 256, "bshd": 160, "thd": (64, 256)[seed % 2]}[layout]
    tables = tuple(random((2, 140, 1, 1, width), FP32, device, (1, 1e6)[seed > 2]))
    shape, lengths = batch(layout, False, device)
    known = {"rotary_pos_emb": tables} | ({"spans": [spans(LENGTHS, ROOMS)] * 2} if lengths else {})

    def call(x):
        return module(x, rotary_pos_emb=tables, **lengths)

    call.func = module
    x = leaf(shape, dtype, device)
    check(call, lambda a, p: reference.multihead_attention(a, p, p["x"], heads, options | known)[0], {"x": x}, recipe)
    if device == "cuda" and planned_capability() == (9, 0):
        with quantized(recipe):
            names = [each.name for each in te.explain(module, x, rotary_pos_emb=tables, **lengths)]
        assert ("normed_rope_backward" if norms else "close_attention") in names
        assert not {"round_dq", "rope_backward"} & set(names)


@each("layout", ["sbhd", "bshd"])
@each("seed", range(6))
def test_query_heads_that_lie_between_their_groups_keys_are_closed_too(device, layout, seed):
    dtype, recipe = [(BF16, "plain"), (FP16, "plain"), (BF16, "current")][seed % 3]
    module, heads, options = attention(device, seed, dtype, grouping=(6, 2, True), qkv_format=layout)
    known = {"rotary_pos_emb": tuple(random((2, 140, 1, 1, options["kv_channels"]), FP32, device))} if seed else {}
    x = leaf(batch(layout, False, device)[0], dtype, device)
    call = partial(module, **known)
    check(call, lambda a, p: reference.multihead_attention(a, p, p["x"], heads, options | known)[0], {"x": x}, recipe)
    if device == "cuda" and planned_capability() == (9, 0):
        assert "close_attention" in [each.name for each in te.explain(module, x, **known)]


@each("layout,ragged", [("sbhd", True), ("bshd", True), ("bshd", False), ("thd", True)])
@each("recipe", ["plain", "current", "delayed", "row", "block", "mxfp8"])
@each("turned,size", [(0, None), (16, None), (0, 256), (256, 256)])
def test_the_cast_has_the_bytes_of_separate_kernels(device, layout, ragged, recipe, turned, size):
    """The first 128 queries see no key under the mask, so whole tiles of their sums are never written."""
    shape, arguments = batch(layout, ragged, device)
    if not ragged:
        arguments["attention_mask"] = (torch.arange(140, device=device) < 128)[:, None].expand(1, 1, 140, 140)
    if turned:
        arguments["rotary_pos_emb"] = random((140, 1, 1, turned), FP32, device)
    x, dy = random(shape, BF16, device), random(shape, BF16, device)

    def gradients(hooked):
        torch.manual_seed(0)
        module, *_ = attention(device, len(recipe), size=size, qkv_format=layout)
        hook_parts(module, hooked)
        found = step(module, x, dy, RECIPES[recipe], lambda x: module(x, **arguments))
        return found["x"], found["qkv.weight"]

    torch.use_deterministic_algorithms(True)
    try:
        fused, separate = gradients(()), gradients(["core_attention"])
    finally:
        torch.use_deterministic_algorithms(False)
    if not turned:
        assert_same(fused, separate)
    # The sines differ in their last bits, which tips about one rounding to BF16 in a thousand.
    for found, wanted in zip(fused, separate, strict=True):
        assert (found - wanted).float().norm() <= torch.finfo(BF16).eps * wanted.float().norm()


@each("size", [16, 128, 256])
def test_the_norms_of_heads_take_queries_that_see_no_key(device, size):
    """Whole tiles of their sums are never written."""
    options = {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True, "kv_channels": size, "num_gqa_groups": 2}
    options |= {"qkv_format": "bshd", "fuse_qkv_params": True, "attn_mask_type": "arbitrary"}
    module = build(te.MultiheadAttention, WIDTH, 6, attention_dropout=0.0, dtype=BF16, device=device, **options)
    mask = (torch.arange(140, device=device) < 128)[:, None].expand(1, 1, 140, 140)
    arguments = {"attention_mask": mask, "rotary_pos_emb": random((140, 1, 1, size), FP32, device)}
    known = arguments | {"terms": reference.hiding(mask)}
    check(
        partial(module, **arguments),
        lambda a, p: reference.multihead_attention(a, p, p["x"], 6, options | known)[0],
        {"x": leaf((2, 140, WIDTH), BF16, device)},
    )
