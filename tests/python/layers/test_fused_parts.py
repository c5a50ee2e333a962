"""User code on the parts of a layer runs, and the layer then computes what it does in one call."""

import copy
import random as choices
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from support import reference
from support.checks import (
    BF16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    as_tuple,
    assert_same,
    build,
    check,
    each,
    each_recipe,
    hook_parts,
    leaf,
    random,
    step,
)

WIDTH, HEADS, HEAD = 32, 4, 8
EXPERTS = {"num_experts": 4, "topk": 2}


def make(device, **options):
    layer = build(te.TransformerLayer, WIDTH, 48, HEADS, dtype=FP32, device=device, **NO_DROPOUT | options)
    for stack in (parameter for parameter in layer.parameters() if parameter.ndim == 3):
        nn.init.normal_(stack, std=stack.shape[2] ** -0.5)
    return layer


@pytest.fixture
def layer(device):
    return make(device)


@pytest.fixture
def x(device):
    return random((6, 2, WIDTH), FP32, device)


def assert_near(actual, expected):
    """Apart by the order of FP32 sums."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def scaled(layer, *names, by=2.0):
    """A copy with these parameters multiplied."""
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        for name in names:
            twin.get_parameter(name).mul_(by)
    return twin


def random_options(draw):
    options = {
        "num_gqa_groups": draw.choice([1, 2, 4]),
        "bias": draw.random() < 0.7,
        "normalization": draw.choice(["LayerNorm", "RMSNorm"]),
        "activation": draw.choice(["gelu", "swiglu"]),
        "attn_input_format": draw.choice(["sbhd", "bshd", "thd"]),
        "fuse_qkv_params": draw.random() < 0.5,
        "qkv_weight_interleaved": draw.random() < 0.5,
        "rotary_pos_interleaved": draw.random() < 0.5,
        "qk_norm_type": draw.choice([None, "RMSNorm", "LayerNorm", "L2Normalization"]),
        "qk_norm_before_rope": draw.random() < 0.5,
        "softmax_type": draw.choice(["vanilla", "learnable"]),
        "window_size": draw.choice([None, (2, 0)]),
        "self_attn_mask_type": "padding_causal",
        "moe": draw.choice([None, None, EXPERTS | {"aux_loss_coeff": 0.1}]),
    }
    if options["moe"] is None and draw.random() < 0.2:
        return options | {"parallel_attention_mlp": True}
    return options | {
        "layer_type": draw.choice(["encoder", "decoder"]),
        "enc_dec_attn_mask_type": "padding",
        "output_layernorm": draw.random() < 0.3,
        "apply_residual_connection_post_layernorm": draw.random() < 0.3,
    }


def padded_tokens(layout, lengths, device):
    """Tokens with NaN in their padding, the lengths' sums and, where they are packed, their starts."""
    lengths, slot = torch.tensor(lengths, device=device), max(lengths)
    padded = torch.arange(slot, device=device) >= lengths[:, None]
    padded = {"sbhd": padded.T, "bshd": padded, "thd": padded.flatten()}[layout]
    tokens = random((*padded.shape, WIDTH), FP32, device).masked_fill(padded[..., None], torch.nan)
    sums = nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return tokens, sums, torch.arange(len(sums), dtype=torch.int32, device=device) * slot if layout == "thd" else None


@each("seed", range(40))
def test_random_layers_with_random_hooks_match_the_single_call(device, seed):
    draw = choices.Random(seed)
    options = random_options(draw)
    layer, layout = make(device, **options), options["attn_input_format"]
    x, sums, starts = padded_tokens(layout, [5, 2, 7], device)
    inputs, keywords = {"hidden_states": x}, {"cu_seqlens_q": sums, "cu_seqlens_q_padded": starts}
    if options.get("layer_type") == "decoder":
        inputs["encoder_output"], *lengths = padded_tokens(layout, [3, 4, 1], device)
        keywords["cu_seqlens_kv"], keywords["cu_seqlens_kv_padded"] = lengths
    if draw.random() < 0.7:
        keywords["rotary_pos_emb"] = te.RotaryPositionEmbedding(draw.choice([4, HEAD]))(8).to(device)
    if draw.random() < 0.3:
        keywords["core_attention_bias_type"] = "alibi"
    dy = random(x.shape, FP32, device).masked_fill(x.isnan(), torch.nan)

    def results():
        leaves = {name: value.clone().requires_grad_() for name, value in inputs.items()}
        y, *rest = as_tuple(layer(**leaves, **keywords))
        losses = [each for each in rest if each.requires_grad]
        gradients = torch.autograd.grad(
            [y, *losses], [*leaves.values(), *layer.parameters()], [dy, *[None] * len(losses)]
        )
        return y, rest, gradients

    expected = results()
    names = draw.sample([name for name, _ in layer.named_modules()][1:], draw.randint(1, 3))
    calls = hook_parts(layer, names)
    assert_near(results(), expected)
    assert set(calls) == set(names)


@each_recipe
@each("options", [{}, LLAMA, {"output_layernorm": True}])
def test_a_layer_of_hooked_parts_matches_float64(device, recipe, options):
    module = build(te.TransformerLayer, 64, 80, 4, dtype=BF16, device=device, **NO_DROPOUT, **options)
    hook_parts(module)
    arguments = {"rotary_pos_emb": te.RotaryPositionEmbedding(16)(12).to(device)}
    check(
        partial(module, **arguments),
        lambda a, p: reference.transformer_layer(a, p, p["x"], 4, options | arguments),
        {"x": leaf((12, 3, 64), BF16, device)},
        recipe,
    )


@each("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_hook_on_every_part_runs_once(device, x, kind):
    layer, calls = make(device, layer_type="decoder", qk_norm_type="RMSNorm", output_layernorm=True), []
    for name, part in list(layer.named_modules())[1:]:
        with getattr(part, "register_" + kind)(lambda *_, name=name: calls.append(name)):
            layer(x.requires_grad_(), encoder_output=x).sum().backward()
    assert calls == [name for name, _ in layer.named_modules()][1:]


def test_a_layer_is_one_call_again_without_its_hook(layer, x, native_calls):
    with layer.self_attention.proj.register_forward_hook(lambda *_: None):
        layer(x)
    assert len(native_calls) > 1
    native_calls.clear()
    layer(x)
    assert native_calls == ["forward"]


def test_what_a_hook_returns_is_used(layer, x):
    twin = scaled(layer, "self_attention.proj.weight", "layernorm_mlp.fc2_bias")
    layer.self_attention.proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    layer.layernorm_mlp.register_forward_hook(lambda _, __, results: (results[0], 2 * results[1]))
    assert_near(layer(x), twin(x))


def test_a_global_hook_sees_every_part(layer, x):
    expected, seen = layer(x), []
    with nn.modules.module.register_module_forward_pre_hook(lambda part, _: seen.append(part)):
        assert_near(layer(x), expected)
    assert set(seen) == set(layer.modules())


def test_pytorchs_own_observers_cost_no_fusion(layer, x, native_calls):
    with FlopCounterMode(display=False):
        observed = layer(x)
    assert native_calls == ["forward"]
    assert_same(observed, layer(x))


def test_a_forward_that_is_patched_on_the_class_runs(layer, x, monkeypatch):
    expected, forward = scaled(layer, "self_attention.proj.weight")(x), te.Linear.forward
    monkeypatch.setattr(te.Linear, "forward", lambda self, x: forward(self, 2 * x))
    assert_near(layer(x), expected)


def test_a_subclass_with_its_own_call_runs(layer, x):
    expected = scaled(layer, "layernorm_mlp.fc2_weight", "layernorm_mlp.fc2_bias", by=0)(x)
    layer.layernorm_mlp.__class__ = type("Skipped", (te.LayerNormMLP,), {"__call__": lambda self, x: 0 * x})
    assert_near(layer(x), expected)


def test_modules_of_pytorchs_take_the_place_of_parts(device, x):
    layer = make(device, qk_norm_type="RMSNorm")
    expected, attention = layer(x), layer.self_attention
    proj, norm = nn.Linear(WIDTH, WIDTH, device=device), nn.RMSNorm(HEAD, 1e-6, device=device)
    proj.load_state_dict(attention.proj.state_dict())
    norm.load_state_dict(attention.k_norm.state_dict())
    attention.proj, attention.k_norm = proj, norm
    assert_near(layer(x), expected)


@each("kind", [te.RMSNorm, nn.RMSNorm])
def test_head_norms_that_are_assigned_later_are_applied(device, layer, x, kind):
    twin = make(device, qk_norm_type="RMSNorm")
    layer.self_attention.q_norm, layer.self_attention.k_norm = (kind(HEAD, 1e-6, device=device) for _ in range(2))
    layer.load_state_dict(twin.state_dict())
    assert_near(layer(x), twin(x))


class OwnAttention(nn.Module):
    def forward(self, q, k, v, *, attn_mask_type, qkv_format, **_):
        assert qkv_format == "sbhd"
        q, k, v = (heads.permute(1, 2, 0, 3) for heads in (q, k, v))
        out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=attn_mask_type == "causal")
        return out.permute(2, 0, 1, 3).flatten(2)


@each("mask_type", ["causal", "no_mask"])
def test_another_attention_gets_the_layers_settings(device, x, mask_type):
    layer = make(device, self_attn_mask_type=mask_type)
    expected = layer(x)
    for core in OwnAttention(), te.DotProductAttention(HEADS, HEAD, qkv_format="bshd", attn_mask_type="causal"):
        layer.self_attention.core_attention = core
        assert_near(layer(x), expected)


def test_a_result_that_the_layer_cannot_use_is_refused(device, x):
    layer = make(device, apply_residual_connection_post_layernorm=True)
    layer.layernorm_mlp = nn.Identity()
    with pytest.raises(ValueError, match=r"the result of layernorm_mlp must be \(out, \[bias\], norm output\)"):
        layer(x)


def test_pruning_is_applied(layer, x):
    prune.l1_unstructured(layer.self_attention.proj, "weight", 0.5)
    with torch.no_grad():
        layer.self_attention.proj.weight_orig.mul_(2)
    pruned = layer(x)
    prune.remove(layer.self_attention.proj, "weight")
    assert_near(pruned, layer(x))


def test_parametrizations_of_every_parameter_are_applied(device, layer, x):
    twin = make(device)
    twin.load_state_dict({key: value.tanh() for key, value in layer.state_dict().items()})
    for key in layer.state_dict():
        path, _, name = key.rpartition(".")
        parametrize.register_parametrization(layer.get_submodule(path), name, nn.Tanh())
    assert_same(layer(x), twin(x))


@each("rate", ["hidden_dropout", "drop_path_rate"])
def test_branches_are_dropped_in_training_only(device, rate):
    layer = scaled(make(device, **{rate: 0.25}), "layernorm_mlp.fc2_weight", "layernorm_mlp.fc2_bias", by=0)
    x = random((4, 400, WIDTH), FP32, device)
    branch = layer.eval()(x) - x
    hook_parts(layer)
    assert_near(layer(x) - x, branch)
    dropped = layer.train()(x) - x
    kept = dropped != 0
    assert_near(dropped, branch * kept / 0.75)
    assert abs(kept.float().mean() - 0.75) < 0.08
    assert bool((kept == kept[:1, :, :1]).all()) == (rate == "drop_path_rate")


@each("mask_type", ["padding_causal", "causal", "arbitrary"])
def test_nan_that_a_mask_hides_reaches_no_scale(device, mask_type):
    layer, (x, *_) = make(device, self_attn_mask_type=mask_type), padded_tokens("sbhd", [5, 2, 7], device)
    hook_parts(layer)
    mask = x[..., 0].isnan().T[:, None, None]
    call = partial(layer, attention_mask=mask.expand(3, 1, 7, 7) if mask_type == "arbitrary" else mask)
    dy = random(x.shape, FP32, device).masked_fill(x.isnan(), torch.nan)
    assert_same(step(layer, x, dy, "current", call), step(layer, x.nan_to_num(), dy.nan_to_num(), "current", call))


@each_recipe
def test_compiled_and_recomputed_parts_give_the_same_bits(device, x, recipe):
    layer = make(device, qk_norm_type="RMSNorm")
    layer.self_attention.proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    angles, dy = te.RotaryPositionEmbedding(HEAD)(6).to(device), random(x.shape, FP32, device)

    def two_steps(wrap):
        twin = copy.deepcopy(layer)
        call = wrap(lambda x: twin(x, rotary_pos_emb=angles))
        return [step(twin, x * factor, dy, recipe, call) for factor in (1, 3)]

    expected = two_steps(lambda call: call)
    assert_same(two_steps(lambda call: partial(te.checkpoint, call)), expected)
    torch.compiler.reset()
    assert_same(two_steps(partial(torch.compile, backend="aot_eager", fullgraph=True)), expected)


@each("change", ["hook", "patch"])
def test_a_change_that_comes_after_compiling_is_not_missed(layer, x, change):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager")
    compiled(x)
    expected = scaled(layer, "self_attention.proj.weight")(x)
    proj = layer.self_attention.proj
    if change == "hook":
        proj.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    else:
        proj.forward = lambda x: te.Linear.forward(proj, 2 * x)
    assert_near(compiled(x), expected)


def test_a_hook_that_comes_and_goes_leaves_one_history_of_scales(device):
    attention = build(te.MultiheadAttention, WIDTH, HEADS, dtype=BF16, device=device, attention_dropout=0.0)
    twin, (x, dy) = copy.deepcopy(attention), random((2, 6, 2, WIDTH), BF16, device)
    for factor in 1, 5, 2, 9:
        hook = twin.proj.register_forward_hook(lambda *_: None)
        if factor < 5:
            hook.remove()
        with hook:
            assert_same(*(step(module, x * factor, dy, "delayed") for module in (twin, attention)))
    assert_same(twin.state_dict(), attention.state_dict())


def test_hooks_on_the_experts_of_a_mixture_run(device, x):
    moe = build(te.MoE, WIDTH, 48, dtype=FP32, device=device, **EXPERTS)
    expected = moe(x)
    moe.experts.register_forward_hook(lambda _, __, rows: 2 * rows)
    assert_near(moe(x), 2 * expected)
