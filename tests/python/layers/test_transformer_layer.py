"""TransformerLayer against float64, and against the modules that it fuses."""

from functools import partial

import torch

import octavo.pytorch as te
from support import reference
from support.checks import (
    BF16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    assert_same,
    build,
    check,
    each,
    each_dtype,
    each_recipe,
    leaf,
    quantized,
    random,
    randomize,
    step,
)


def layer(options):
    return lambda a, p: reference.transformer_layer(a, p, p["x"], 4, options)


def check_layer(device, dtype, recipe, options, shape=(12, 3, 64), **arguments):
    module = build(te.TransformerLayer, shape[-1], 80, 4, dtype=dtype, device=device, **NO_DROPOUT, **options)
    check(partial(module, **arguments), layer(options | arguments), {"x": leaf(shape, dtype, device)}, recipe)


@each_dtype
@each_recipe
def test_default_layer(device, dtype, recipe):
    check_layer(device, dtype, recipe, {})


@each_dtype
@each_recipe
def test_llama_layer(device, dtype, recipe):
    check_layer(device, dtype, recipe, LLAMA, (2, 67, 64), rotary_pos_emb=te.RotaryPositionEmbedding(16)(80).to(device))


@each_recipe
@each("shape", [(1, 1, 64), (7, 1, 40)])
def test_awkward_shapes(device, recipe, shape):
    check_layer(device, BF16, recipe, {}, shape)


@each_recipe
def test_an_empty_batch_gives_zero_gradients(device, recipe):
    module = build(te.TransformerLayer, 64, 80, 4, dtype=BF16, device=device)
    x = random((5, 0, 64), BF16, device)
    zeros = {name: torch.zeros_like(p) for name, p in module.named_parameters()}
    assert_same(step(module, x, x, recipe), {"y": x, "x": x, **zeros})


@each("recipe", ["plain", "current"])
@each(
    "options",
    [
        {"apply_residual_connection_post_layernorm": True},
        {"output_layernorm": True},
        {"output_layernorm": True, "normalization": "RMSNorm", "zero_centered_gamma": True, "layernorm_epsilon": 0.1},
        {"parallel_attention_mlp": True},
        {"self_attn_mask_type": "no_mask", "kv_channels": 24},
        {"window_size": (2, 0), "fuse_qkv_params": True, "qkv_weight_interleaved": False, "num_gqa_groups": 2},
        {"activation": "clamped_swiglu", "activation_params": {"limit": 0.5}},
    ],
)
def test_options(device, recipe, options):
    check_layer(device, FP32, recipe, options)


def test_arguments_of_forward_override_the_constructor(device):
    table = reference.angles(12, 8, interleaved=True).float().to(device)
    arguments = {"self_attn_mask_type": "no_mask", "window_size": (2, 1), "rotary_pos_emb": table}
    check_layer(device, FP32, "plain", {"rotary_pos_interleaved": True}, **arguments)


@each_recipe
def test_torch_autocast_with_float32_parameters(device, recipe):
    module = randomize(te.TransformerLayer(64, 80, 4, device=device, **NO_DROPOUT), BF16)
    x = random((12, 3, 64), BF16, device).float().requires_grad_()
    check(module, layer({}), {"x": x}, recipe, autocast=BF16)


@each_recipe
def test_the_attention_branch_gives_the_bits_of_its_parts(device, recipe):
    """Through several casts the bound against float64 is wide. Each part has a tight one, and this ties them up."""

    def run(fused):
        torch.manual_seed(0)
        options = {"attention_dropout": 0.0, "input_layernorm": True, "fuse_qkv_params": True}
        module = build(te.MultiheadAttention, 64, 4, dtype=BF16, device=device, **options)

        def parts(x):
            qkv = module.layernorm_qkv(x).unflatten(-1, (4, 3, 16)).unbind(3)
            return module.proj(module.core_attention(*qkv))

        return [step(module, *random((2, 12, 3, 64), BF16, device), recipe, None if fused else parts) for _ in range(2)]

    assert_same(run(fused=True), run(fused=False))


@each_recipe
def test_a_layer_is_one_native_call_each_way(device, recipe, native_calls):
    module = build(te.TransformerLayer, 64, 80, 4, dtype=BF16, device=device)
    with quantized(recipe):
        y = module(leaf((12, 3, 64), BF16, device))
        assert native_calls == ["forward"]
    y.backward(torch.ones_like(y))
    update = ["forward"] * (recipe == "delayed")  # of all scales at once, however many layers there are
    assert native_calls == ["forward", *update, "backward", *update]


def test_state_dict_has_transformer_engines_names_and_aliases_the_parameters(device):
    module = te.TransformerLayer(64, 80, 4, device=device, **LLAMA)
    state = module.state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == {
        "self_attention.layernorm_qkv.layer_norm_weight": (64,),
        "self_attention.layernorm_qkv.weight": (128, 64),
        "self_attention.proj.weight": (64, 64),
        "layernorm_mlp.layer_norm_weight": (64,),
        "layernorm_mlp.fc1_weight": (160, 64),
        "layernorm_mlp.fc2_weight": (64, 80),
    }
    assert all(state[name].data_ptr() == p.data_ptr() for name, p in module.named_parameters())
