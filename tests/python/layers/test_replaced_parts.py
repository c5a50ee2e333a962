"""A part with other settings than the layer built does what it says, or is refused, whether or not it has a hook."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import octavo.pytorch as te
from octavo.recipe import CustomRecipe
from support.checks import FP32, NO_DROPOUT, build, each, hook_parts, quantized, random, randomize, step

WIDTH, HEADS, HEAD = 32, 4, 8
each_path = each("hooked", [(), None])
assert_near = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)  # apart by the order of FP32 sums


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return self.inner(*arguments, **keywords)


def make(device, **options):
    return build(te.TransformerLayer, WIDTH, 48, HEADS, dtype=FP32, device=device, **NO_DROPOUT | options)


def attention(device, **options):
    return build(te.MultiheadAttention, WIDTH, HEADS, dtype=FP32, device=device, attention_dropout=0.0, **options)


@pytest.fixture
def x(device):
    return random((6, 2, WIDTH), FP32, device)


@each_path
def test_an_attention_of_another_type_or_layout_is_refused(device, x, hooked):
    def refuses(layer, message):
        hook_parts(layer, hooked)
        with pytest.raises(ValueError, match=message):
            layer(x, encoder_output=x)

    first, second, third = (make(device, layer_type="decoder", attn_input_format="bshd") for _ in range(3))
    first.inter_attention.core_attention = te.DotProductAttention(HEADS, HEAD)
    refuses(first, "the attention_type of core_attention must be 'cross'")
    second.self_attention = attention(device)
    refuses(second, "the qkv_format of self_attention must be 'bshd'")
    third.self_attention.qkv_format = "sbhd"
    refuses(third, "the qkv_format of inter_attention must be that of self_attention")


@each_path
def test_an_attention_with_other_heads_is_refused(device, x, hooked):
    module = attention(device)
    module.core_attention = te.DotProductAttention(HEADS, 2 * HEAD)
    hook_parts(module, hooked)
    with pytest.raises(ValueError, match="head"):
        module(x)


@each_path
def test_an_attention_keeps_its_scale_and_may_give_more(device, x, hooked):
    module = attention(device, bias=False)
    twin = copy.deepcopy(module)
    twin.qkv.query_weight.detach().mul_(HEAD**0.5)
    module.core_attention = te.DotProductAttention(HEADS, HEAD, softmax_scale=1.0, return_max_logit=True)
    hook_parts(module, hooked)
    assert_near(module(x), twin(x))


@each_path
def test_a_cross_attentions_own_window_counts_from_the_last_query(device, x, hooked):
    layer = make(device, layer_type="decoder")
    twin, sums = copy.deepcopy(layer), torch.tensor([0, 3, 9], dtype=torch.int32, device=device)
    twin.enc_dec_window_size = (1, 1)
    core = te.DotProductAttention(HEADS, HEAD, window_size=(1, 1), attention_type="cross")
    layer.inter_attention.core_attention = core
    hook_parts(layer, hooked)
    assert_near(*(module(x, encoder_output=x, cu_seqlens_q=sums) for module in (layer, twin)))


def test_an_attentions_result_in_another_layout_is_refused(device, x):
    module = attention(device)
    module.core_attention.register_forward_hook(lambda _, __, out: out.transpose(0, 1))
    with pytest.raises(ValueError, match="the result of core_attention must be in the layout sbhd"):
        module(x)


@each_path
def test_a_post_norm_layer_adds_its_input_to_an_attention_with_a_norm(device, x, hooked):
    layer = make(device, output_layernorm=True, apply_residual_connection_post_layernorm=True)
    layer.self_attention = attention(device, input_layernorm=True)
    out, bias, normed = layer.layernorm_mlp(x + layer.self_attention(x))
    hook_parts(layer, hooked)
    assert_near(layer(x), layer.layernorm(out + bias + normed))


@each_path
def test_flags_that_are_assigned_later(device, x, hooked):
    moe = {"num_experts": 4, "aux_loss_coeff": 0.1}
    layer, twin = (
        te.TransformerLayer(
            WIDTH, 48, HEADS, apply_residual_connection_post_layernorm=on, moe=moe, device=device
        ).eval()
        for on in (True, False)
    )
    twin.load_state_dict(layer.state_dict())
    layer.apply_residual_connection_post_layernorm = False
    hook_parts(layer, hooked)
    assert_near(layer(x), twin(x))
    layer = make(device, apply_residual_connection_post_layernorm=True)
    layer.parallel_attention_mlp = True
    hook_parts(layer, hooked)
    with pytest.raises(ValueError, match="parallel_attention_mlp must be False"):
        layer(x)


@each("extra", [torch.ones(1), torch.ones(WIDTH, dtype=torch.int32)])
def test_a_loss_or_counts_are_not_taken_for_a_bias(device, x, extra):
    layer = make(device)
    layer.layernorm_mlp.register_forward_hook(lambda _, __, results: (results[0], extra.to(device)))
    with pytest.raises(ValueError, match="the result of layernorm_mlp must be out or"):
        layer(x)


def test_head_norms_over_two_axes_and_functions(device, x):
    module = attention(device)
    twin, norm = copy.deepcopy(module), randomize(te.RMSNorm((HEADS, HEAD), device=device))
    module.q_norm = module.k_norm = norm
    twin.q_norm = twin.k_norm = lambda heads: nn.functional.rms_norm(heads, (HEADS, HEAD), norm.weight, norm.eps)
    assert_near(module(x), twin(x))


def test_an_mlp_may_delay_its_weight_gradients(device, x):
    layer = make(device)
    expected, mlp = step(layer, x, x), layer.layernorm_mlp
    mlp.delay_wgrad_compute = True
    assert "layernorm_mlp.fc1_weight" not in step(layer, x, x)
    mlp.backward_dw()
    assert_near(mlp.fc1_weight.grad, expected["layernorm_mlp.fc1_weight"])


def test_an_mlp_may_recompute(device, x, native_calls):
    layer = make(device)
    layer.layernorm_mlp.checkpoint = True
    y = layer(x)
    native_calls.clear()
    y.backward(x)
    assert native_calls.count("forward") == 1


def test_angles_that_end_before_the_cache_are_refused_on_the_host(device, x):
    module, cache = attention(device), te.InferenceParams(2, 8, HEADS, HEAD, FP32)
    hook_parts(module)
    cache.pre_step({0: 6, 1: 6})
    with torch.no_grad(), pytest.raises(ValueError, match="rotary_pos_emb must be 6 or longer"):
        module(x, inference_params=cache, rotary_pos_emb=te.RotaryPositionEmbedding(HEAD)(4).to(device))


def test_a_hooked_norm_before_experts_compiles_whole(device, x):
    layer = make(device, moe={"num_experts": 2}, apply_residual_connection_post_layernorm=True)
    hook_parts(layer, ["layernorm_moe.norm"])
    torch.compiler.reset()
    assert_near(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def roles_of(layer, *arguments, **keywords):
    names = set()
    with quantized(CustomRecipe(lambda role: names.add(role.name) or te.Float8RowQuantizer())):
        layer(*arguments, **keywords)
    return names


@each_path
def test_a_recipe_knows_a_part_by_its_own_name_or_else_by_its_place(device, x, hooked):
    layer = make(device, layer_type="decoder", name="old")
    layer.self_attention.proj = te.Linear(WIDTH, WIDTH, device=device, name="special")
    layer.layernorm_mlp = te.LayerNormMLP(WIDTH, 16, device=device)
    layer.name = "new"
    hook_parts(layer, hooked)
    places = "qkv", "cross.query", "cross.key_value", "cross.proj", "fc1", "fc2"
    assert roles_of(layer, x, encoder_output=x) == {"special", *(f"new.{place}" for place in places)}
    layer = make(device, moe={"num_experts": 2, "shared_ffn_hidden_size": 16})
    layer.name = "new"
    hook_parts(layer, hooked)
    assert roles_of(layer, x) == {
        f"new.{place}" for place in ("qkv", "proj", "fc1", "fc2", "experts.fc1", "experts.fc2")
    }


@each("wrap", [lambda experts: experts, Wrapper])
def test_the_shared_expert_keeps_its_settings_beside_other_experts(device, x, wrap):
    moe = build(te.MoE, WIDTH, 16, 4, dtype=FP32, device=device, shared_ffn_hidden_size=16, bias=True)
    experts = te.GroupedMLP(4, WIDTH, 16, activation="geglu", device=device)
    nn.init.zeros_(experts.fc2_weight)
    moe.experts = wrap(experts)
    gate, up = nn.functional.linear(x, moe.shared_fc1_weight, moe.shared_fc1_bias).chunk(2, -1)
    assert_near(moe(x), nn.functional.linear(nn.functional.silu(gate) * up, moe.shared_fc2_weight, moe.shared_fc2_bias))


def test_a_reset_reaches_wrapped_parts_and_those_of_pytorch(device):
    layer = te.TransformerLayer(WIDTH, 48, HEADS, moe={"num_experts": 2}, device="meta")
    layer.self_attention.proj = nn.Linear(WIDTH, WIDTH, device="meta")
    layer.self_attention = Wrapper(layer.self_attention)
    layer.layernorm_moe.moe.experts = Wrapper(layer.layernorm_moe.moe.experts)
    for parameter in layer.to_empty(device=device).parameters():
        nn.init.constant_(parameter, torch.nan)
    layer.reset_parameters()
    assert [name for name, parameter in layer.named_parameters() if parameter.isnan().any()] == []
