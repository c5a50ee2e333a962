"""Linear, the norms, LayerNormLinear and LayerNormMLP against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo.pytorch as te
from octavo.recipe import Float8CurrentScaling, Format, MMParams, QParams
from support import reference
from support.checks import (
    BF16,
    FP16,
    FP32,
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
from support.reference_arithmetic import current_scales

each_norm = each("normalization", ["LayerNorm", "RMSNorm"])


def linear(a, p):
    return reference.linear(a, p, p["x"])


def norm_linear(a, p):
    return reference.linear(a, p, reference.input_norm(a, p, p["x"]))


def mlp(**options):
    return lambda a, p: reference.mlp(a, p, p["x"], **options)[0]


@each_dtype
@each_recipe
@each(
    "sizes",
    [
        (0, 256, 32),
        (1, 100, 37),
        (7, 100, 37),
        (50, 100, 37),
        (3, 1, 1),
        (127, 129, 128),
        (129, 128, 127),
        (300, 64, 272),
    ],
)
def test_linear(device, dtype, recipe, sizes):
    rows, inner, outer = sizes
    module = build(te.Linear, inner, outer, dtype=dtype, device=device)
    check(module, linear, {"x": leaf((rows, inner), dtype, device)}, recipe)


@each_recipe
@given(st.lists(st.integers(0, 9), max_size=3), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_linear_takes_any_shape(device, recipe, batch, inner, outer, bias):
    torch.manual_seed(0)
    module = build(te.Linear, inner, outer, bias=bias, dtype=BF16, device=device)
    check(module, linear, {"x": leaf((*batch, inner), BF16, device)}, recipe)


def test_current_scaling_with_e4m3_gradients(device):
    module = build(te.Linear, 64, 48, dtype=FP32, device=device)
    recipe = Float8CurrentScaling(fp8_format=Format.E4M3)
    check(module, linear, {"x": leaf((40, 64), FP32, device)}, recipe, scales=current_scales("e4m3"))


def test_current_scaling_with_power_of_two_scales(device):
    module = build(te.Linear, 64, 48, dtype=FP32, device=device)
    recipe = Float8CurrentScaling(use_power_2_scales=True, fp8_gemm_fprop=MMParams(use_split_accumulator=True))
    check(module, linear, {"x": leaf((40, 64), FP32, device)}, recipe, scales=current_scales(power_of_two=True))


def test_current_scaling_with_an_amax_epsilon(device):
    module = build(te.Linear, 64, 48, dtype=FP32, device=device)
    recipe = Float8CurrentScaling()
    recipe.fp8_quant_fwd_inp = recipe.fp8_quant_fwd_weight = recipe.fp8_quant_bwd_grad = QParams(amax_epsilon=100.0)
    check(module, linear, {"x": leaf((40, 64), FP32, device)}, recipe, scales=current_scales(epsilon=100.0))


def test_an_inner_autocast_switches_quantization_off_and_the_outer_one_resumes(device):
    module, x = build(te.Linear, 32, 32, dtype=BF16, device=device), random((8, 32), BF16, device)
    plain = module(x)
    with te.autocast():
        before = module(x)
        with te.autocast(enabled=False):
            assert_same(module(x), plain)
        assert_same(module(x), before)
    with quantized("current"):
        assert_same(module(x), before)
    assert not torch.equal(before, plain)


@each_recipe
@each("split", [("q_", "k", "v"), {"q": 32, "k": 7, "v": 9}])
def test_split_parameters_are_one_gemm(device, recipe, split):
    module = build(te.Linear, 40, 48, parameters_split=split, dtype=BF16, device=device)
    rows = split if isinstance(split, dict) else dict.fromkeys("qkv", 16)
    assert {name: len(p) for name, p in module.named_parameters()} == {
        f"{part}_{kind}": count for part, count in rows.items() for kind in ("weight", "bias")
    }
    inputs = {"x": leaf((20, 40), BF16, device)}
    check(module, lambda a, p: reference.linear(a, p, p["x"], parts=("q_", "k_", "v_")), inputs, recipe)


@each_recipe
def test_linear_returns_its_bias_instead_of_adding_it(device, recipe):
    module = build(te.Linear, 40, 24, return_bias=True, dtype=BF16, device=device)
    inputs = {"x": leaf((20, 40), BF16, device)}
    check(module, lambda a, p: (reference.linear(a, p, p["x"], add_bias=False), p["bias"]), inputs, recipe)


@each_dtype
@each_norm
@each("shape", [(0, 64), (1, 2), (7, 37), (3, 43, 128), (300, 129), (5, 1024), (3, 4100), (2, 8192), (3, 20000)])
def test_norm(device, dtype, normalization, shape):
    module = build(getattr(te, normalization), shape[-1], dtype=dtype, device=device)
    check(module, lambda a, p: reference.norm(a, p["x"], p["weight"], p.get("bias")), {"x": leaf(shape, dtype, device)})


@each_norm
@each("options", [{"zero_centered_gamma": True}, {"eps": 0.5}])
def test_norm_options(device, normalization, options):
    module = build(getattr(te, normalization), 100, dtype=BF16, device=device, **options)
    inputs = {"x": leaf((9, 100), BF16, device)}
    check(module, lambda a, p: reference.norm(a, p["x"], p["weight"], p.get("bias"), **options), inputs)


def test_norm_over_several_axes(device):
    def expected(a, p):
        return reference.norm(a, p["x"].flatten(1), p["weight"].flatten(), p["bias"].flatten()).view_as(p["x"])

    check(build(te.LayerNorm, (5, 8), dtype=FP32, device=device), expected, {"x": leaf((3, 5, 8), FP32, device)})


def test_layer_norm_keeps_the_variance_under_a_large_mean(device):
    module = build(te.LayerNorm, 512, dtype=FP32, device=device)
    x = (random((5, 512), FP32, device) + 3000).requires_grad_()
    check(module, lambda a, p: reference.norm(a, p["x"], p["weight"], p["bias"]), {"x": x})


@each_dtype
@each_recipe
@each_norm
@each("sizes", [(0, 64, 32), (7, 100, 37), (129, 128, 48)])
def test_norm_linear(device, dtype, recipe, normalization, sizes):
    rows, inner, outer = sizes
    module = build(te.LayerNormLinear, inner, outer, normalization=normalization, dtype=dtype, device=device)
    check(module, norm_linear, {"x": leaf((rows, inner), dtype, device)}, recipe)


@each_recipe
@each("dtype", [FP32, BF16])
def test_norm_linear_returns_bias_and_norm_output(device, dtype, recipe):
    options = {"eps": 0.1, "zero_centered_gamma": True}
    returns = {"return_bias": True, "return_layernorm_output": True}
    module = build(te.LayerNormLinear, 48, 40, dtype=dtype, device=device, **returns, **options)

    def expected(a, p):
        normed = reference.input_norm(a, p, p["x"], **options)
        return reference.linear(a, p, a.store_gradient(normed), add_bias=False), p["bias"], normed

    check(module, expected, {"x": leaf((5, 6, 48), dtype, device)}, recipe)


@each("dtype,recipe", [(FP32, "plain"), (FP16, "plain"), (BF16, "plain"), (FP32, "current"), (BF16, "delayed")])
@each("activation", reference.ACTIVATIONS)
def test_mlp_activations(device, dtype, recipe, activation):
    module = build(te.LayerNormMLP, 48, 72, activation=activation, dtype=dtype, device=device)
    check(module, mlp(activation=activation), {"x": leaf((33, 48), dtype, device)}, recipe)


@each_dtype
@each_recipe
@each("sizes", [(0, 32, 64), (1, 100, 37), (130, 64, 144)])
def test_mlp_shapes(device, dtype, recipe, sizes):
    rows, hidden, inner = sizes
    options = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False}
    module = build(te.LayerNormMLP, hidden, inner, dtype=dtype, device=device, **options)
    check(module, mlp(activation="swiglu"), {"x": leaf((rows, hidden), dtype, device)}, recipe)


@each_recipe
def test_mlp_options(device, recipe):
    options = {
        "activation": "clamped_swiglu",
        "activation_params": {"limit": 0.75, "alpha": 1.25, "glu_linear_offset": 0.5},
        "eps": 0.1,
        "zero_centered_gamma": True,
    }
    returns = {"return_bias": True, "return_layernorm_output": True}
    module = build(te.LayerNormMLP, 48, 40, dtype=FP32, device=device, **returns, **options)

    def expected(a, p):
        y, normed = reference.mlp(a, p, p["x"], add_bias=False, **options)
        return y, p["fc2_bias"], normed

    check(module, expected, {"x": leaf((5, 6, 48), FP32, device)}, recipe)


@each_recipe
@each("dtype", [FP16, BF16])
@each("module", ["Linear", "LayerNormLinear", "LayerNormMLP"])
def test_torch_autocast_sets_the_compute_dtype(device, dtype, recipe, module):
    expected = {"Linear": linear, "LayerNormLinear": norm_linear, "LayerNormMLP": mlp()}[module]
    module = randomize(getattr(te, module)(48, 40, device=device), dtype)
    x = random((30, 48), dtype, device).float().requires_grad_()
    check(module, expected, {"x": x}, recipe, autocast=dtype)


@each_recipe
@each("frozen", [["x"], ["fc1_weight", "fc2_bias"], ["layer_norm_weight", "fc2_weight"], ["x", "layer_norm", "fc1"]])
def test_freezing_leaves_the_other_gradients_unchanged(device, recipe, frozen):
    def gradients(frozen):
        torch.manual_seed(0)
        module, x = build(te.LayerNormMLP, 48, 64, dtype=BF16, device=device), leaf((20, 48), BF16, device)
        leaves = {"x": x, **dict(module.named_parameters())}
        for name, tensor in leaves.items():
            tensor.requires_grad_(not name.startswith(frozen))
        with quantized(recipe):
            y = module(x)
        y.backward(random(y.shape, BF16, device))
        return {name: tensor.grad for name, tensor in leaves.items() if tensor.grad is not None}

    expected = {name: gradient for name, gradient in gradients(()).items() if not name.startswith(tuple(frozen))}
    assert_same(gradients(tuple(frozen)), expected)


@each_recipe
def test_microbatch_flag_changes_no_result(device, recipe):
    def steps(flags):
        torch.manual_seed(0)
        module, results = build(te.Linear, 32, 32, dtype=BF16, device=device), []
        for index, flag in enumerate(flags):
            if index == 2:
                randomize(module)
            x, dy = random((2, 8, 32), BF16, device)
            results.append(step(module, x, dy, recipe, lambda x, flag=flag: module(x, is_first_microbatch=flag)))
        return results

    assert_same(steps([True, False, True, False]), steps([None] * 4))


def test_default_initialization(device):
    module = te.LayerNormMLP(256, 512, device=device)
    for weight in module.fc1_weight, module.fc2_weight:
        assert weight.std().item() == pytest.approx(0.023, rel=0.02)
        assert weight.mean().item() == pytest.approx(0, abs=5e-4)
    assert module.layer_norm_weight.eq(1).all()
    assert not any(bias.any() for bias in (module.layer_norm_bias, module.fc1_bias, module.fc2_bias))
    assert not te.RMSNorm(8, zero_centered_gamma=True, device=device).weight.any()


def test_init_methods_reach_their_weights(device):
    module = te.LayerNormMLP(
        8, 8, init_method=torch.nn.init.ones_, output_layer_init_method=torch.nn.init.eye_, device=device
    )
    assert_same([module.fc1_weight.cpu(), module.fc2_weight.cpu()], [torch.ones(8, 8), torch.eye(8)])


def test_absent_biases_look_as_in_transformer_engine(device):
    module = te.LayerNormLinear(8, 8, bias=False, normalization="RMSNorm", device=device)
    assert module.layer_norm_bias is None
    assert type(module.bias) is torch.Tensor
    assert module.bias.numel() == 0
    assert set(module.state_dict()) == {"layer_norm_weight", "weight"}
