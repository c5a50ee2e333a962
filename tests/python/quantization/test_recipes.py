"""Layers under row scaling, block scaling, MXFP8, NVFP4, custom recipes and `backward_override`."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native as _native
from octavo.recipe import (
    CustomRecipe,
    DelayedScaling,
    DelayedScalingRequest,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    QParams,
)
from support.block_casts import NV, SQUARE, array, expected_copy, uneven
from support.checks import (
    BF16,
    FP16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    assert_same,
    build,
    each,
    planned_capability,
    quantized,
    random,
    run_op,
    step,
)
from support.recipes import RECIPES, TENSOR, assert_product, mixed

MAIN = ["row", "block", "mxfp8", "nvfp4"]


def linear_case(shape, dtype, device):
    tokens, inner, outer = shape
    module = build(te.Linear, inner, outer, dtype=dtype, device=device)
    return module, uneven((tokens, inner), dtype, device), uneven((tokens, outer), dtype, device)


@each("name", RECIPES)
@each("case", [(BF16, (256, 160, 288)), (FP16, (37, 130, 50)), (FP32, (150, 7, 129))])
def test_the_three_gemms_multiply_the_specified_copies(device, name, case):
    recipe, *quantizers = RECIPES[name]
    module, x, dy = linear_case(case[1], case[0], device)
    results = step(module, x, dy, recipe)
    (x_rows, x_columns), (w_rows, w_columns), (dy_rows, dy_columns) = (
        [expected_copy(matrix, quantizer, columnwise).values for columnwise in (False, True)]
        for matrix, quantizer in zip((x, module.weight.detach(), dy), quantizers, strict=True)
    )
    assert_product(results["y"], x_rows, w_rows, array(module.bias.detach()))
    assert_product(results["x"], dy_rows, w_columns)
    assert_product(results["weight"], dy_columns, x_columns)
    assert_product(results["bias"][:, None], array(dy).T.astype(np.float64), np.ones((1, len(dy))))


@each("name", [*MAIN, "current"])
@each("override", ["high_precision", "dequantized"])
def test_backward_override(device, name, override):
    recipe, *quantizers = RECIPES.get(name, (Float8CurrentScaling(), TENSOR, TENSOR))
    module, x, dy = linear_case((70, 136, 48), BF16, device)
    results = step(module, x, dy, dataclasses.replace(recipe, backward_override=override))
    assert_same(results["y"], step(module, x, dy, recipe)["y"])
    plain = copy.deepcopy(module)
    if override == "dequantized":
        x, plain.weight.data = (
            torch.from_numpy(expected_copy(matrix, quantizer).values[: len(matrix), :136]).to(matrix)
            for matrix, quantizer in zip((x, module.weight.detach()), quantizers, strict=False)
        )
    assert_same(results, step(plain, x, dy) | {"y": results["y"]})


@each("name", [*MAIN, "block-f32", "block-wgrad", "custom"])
@each("case", [("swiglu", 256, BF16), ("swiglu", 72, BF16), ("gelu", 200, FP16), ("geglu", 128, FP32)])
@each("override", [None, "dequantized"])
def test_a_fused_mlp_equals_its_parts(device, name, case, override):
    activation, ffn, dtype = case
    recipe = dataclasses.replace(RECIPES[name][0], backward_override=override)
    mlp = build(te.LayerNormMLP, 96, ffn, activation=activation, dtype=dtype, device=device)
    norm = te.LayerNorm(96, dtype=dtype, device=device)
    fc1, fc2 = (te.Linear(*w.shape[::-1], params_dtype=dtype, device=device) for w in (mlp.fc1_weight, mlp.fc2_weight))
    for part, prefix in (norm, "layer_norm"), (fc1, "fc1"), (fc2, "fc2"):
        part.weight, part.bias = getattr(mlp, prefix + "_weight"), getattr(mlp, prefix + "_bias")

    def parts(x):
        return fc2(run_op("activation", {"x": fc1(norm(x))}, activation=activation)[0])

    x, dy = random((144, 96), dtype, device), random((144, 96), dtype, device)
    assert_same(step(mlp, x, dy, recipe), step(mlp, x, dy, recipe, parts))


def layer_case(device, **options):
    layer = build(te.TransformerLayer, 64, 128, 4, **LLAMA | NO_DROPOUT | options, dtype=FP32, device=device)
    return layer, random((2, 24, 64), FP32, device), random((2, 24, 64), FP32, device)


@each("recipe", [Float8RowScaling, Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling])
def test_a_layer_stays_near_high_precision(device, recipe):
    """A product of rounded factors is off by about 4% in E4M3 and 14% in E2M1, and eight follow in a row."""
    layer, x, dy = layer_case(device)
    exact, results = step(layer, x, dy), step(layer, x, dy, recipe())
    for name, result in results.items():
        error = (result - exact[name]).norm() / exact[name].norm()
        assert 0.005 < error < (0.14 if recipe.nvfp4() else 0.04) * 8**0.5 * 1.5, name


@each("name", MAIN)
@each("special", [float("inf"), float("nan")])
def test_a_gradient_that_is_not_finite_reaches_every_parameter(device, name, special):
    mlp = build(te.LayerNormMLP, 64, 128, activation="swiglu", dtype=FP16, device=device)
    x, dy = random((48, 64), FP16, device), random((48, 64), FP16, device)
    dy[3, 9] = special
    results = step(mlp, x, dy, RECIPES[name][0])
    assert [name for name, result in results.items() if result.isfinite().all()] == ["y"]


@each("name", MAIN)
def test_no_tokens_and_zeros(device, name):
    mlp = build(te.LayerNormMLP, 32, 128, activation="swiglu", bias=False, dtype=BF16, device=device)
    for tokens in 0, 20:
        results = step(
            mlp, random((tokens, 32), BF16, device), torch.zeros(tokens, 32).to(device, BF16), RECIPES[name][0]
        )
        assert not any(result.any() for name, result in results.items() if name != "y")


@each("name", MAIN)
def test_no_weight_and_no_column_wise_copy_is_saved(device, name):
    def saved_bytes(options, tokens):
        shapes = {"x": (tokens, 256), "fc1.gamma": (256,), "fc1.weight": (1024, 256), "fc2.weight": (256, 512)}
        inputs = {key: torch.empty(shape, dtype=BF16, device=device) for key, shape in shapes.items()}
        plan = _native.plan("mlp", options + " activation=swiglu", inputs, (True,) * 4)
        return plan.ports[_native.FORWARD][-2].shape

    for tokens in 16, 512:
        assert saved_bytes(option_text(RECIPES[name][0]._settings().recipe), tokens) == saved_bytes("", tokens)


def test_stochastic_gradients_average_to_the_unrounded_one(device):
    """Every block has a 6 in it, so no gradient is clipped. The error of a mean of 100 is a tenth of one's."""
    module, x, _ = linear_case((32, 32, 32), FP32, device)
    dy = torch.rand(32, 32).to(device) * 6
    dy[:, ::16] = 6
    exact = array(dy) @ expected_copy(module.weight.detach(), NV | SQUARE).values
    draws = np.stack([array(step(module, x, dy, NVFP4BlockScaling())["x"]) for _ in range(100)])
    one, mean = (np.linalg.norm(dx - exact) for dx in (draws[0], draws.mean(0)))
    assert 0.07 * one < mean < 0.13 * one


@each("reentrant", [False, True])
def test_stochastic_rounding_repeats_under_a_checkpoint(device, reentrant):
    layer, x, dy = layer_case(device, hidden_dropout=0.2)

    def run(call):
        torch.manual_seed(1)
        return step(layer, x, dy, NVFP4BlockScaling(), call)

    def twice(x):
        return layer(layer(x))

    assert_same(run(lambda x: checkpoint(twice, x, use_reentrant=reentrant)), run(twice))


def test_validation_draws_no_random_numbers(device):
    module, x, _ = linear_case((16, 32, 32), BF16, device)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    with torch.no_grad(), quantized(NVFP4BlockScaling()):
        module(x)
    assert_same(state(), before)


@pytest.mark.parametrize(
    ("recipe", "dynamic"),
    [
        (Float8BlockScaling(), True),
        (NVFP4BlockScaling(), True),
        (MXFP8BlockScaling(), False),
        (CustomRecipe(mixed), False),
    ],
    ids=["block", "nvfp4", "mxfp8", "custom"],
)
def test_torch_compile_gives_the_eager_bits(device, recipe, dynamic):
    torch._dynamo.reset()
    module, x, dy = linear_case((40, 48, 24), BF16, device)

    def call(x):
        with te.autocast(recipe=recipe):
            return module(x)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    results = []
    for function in call, compiled:
        torch.manual_seed(1)
        results.append(step(module, x, dy, None, function))
    assert_same(*results)
    with torch.no_grad():
        assert_same(compiled(x), results[0]["y"])


def nvfp4_factory(role):
    weight, gradient = role.tensor_type == "weight", role.tensor_type == "grad_output"
    return te.NVFP4Quantizer(with_rht=not weight, with_2d_quantization=weight, stochastic_rounding=gradient)


@pytest.mark.parametrize(
    ("factory", "recipe"),
    [
        (lambda role: te.Float8CurrentScalingQuantizer(), Float8CurrentScaling(fp8_format=Format.E4M3)),
        (
            lambda role: te.Float8BlockQuantizer(block_scaling_dim=1 + (role.tensor_type == "weight")),
            Float8BlockScaling(),
        ),
        (nvfp4_factory, NVFP4BlockScaling()),
        (lambda role: DelayedScalingRequest(margin=1, amax_history_len=2), DelayedScaling(1, amax_history_len=2)),
    ],
    ids=["current", "block", "nvfp4", "delayed"],
)
def test_a_custom_recipe_can_be_a_built_in_one(device, factory, recipe):
    def train(recipe):
        torch.manual_seed(0)
        layer, x, dy = layer_case(device)
        return [step(layer, x * gain, dy * gain, recipe) for gain in (1, 3)]

    assert_same(train(CustomRecipe(factory)), train(recipe))


def test_a_custom_recipe_chooses_by_name(device):
    roles = []

    def factory(role):
        roles.append((role.module_type, role.name, role.tensor_type))
        return te.NVFP4Quantizer() if role.name.endswith("fc2") else te.MXFP8Quantizer()

    layer, x, dy = layer_case(device, name="first")
    step(layer, x, dy, CustomRecipe(factory))
    kinds = "input", "weight", "grad_output"
    assert roles == [("linear", f"first.{name}", kind) for name in ("qkv", "proj", "fc1", "fc2") for kind in kinds]

    mlp = build(te.LayerNormMLP, 64, 32, activation="relu", bias=False, dtype=FP32, device=device)
    fc1 = te.LayerNormLinear(64, 32, bias=False, device=device)
    fc2 = te.Linear(32, 64, bias=False, device=device)
    fc1.layer_norm_weight, fc1.layer_norm_bias = mlp.layer_norm_weight, mlp.layer_norm_bias
    fc1.weight, fc2.weight = mlp.fc1_weight, mlp.fc2_weight

    def parts(x):
        with quantized(NVFP4BlockScaling(True, True, True)):
            with quantized(MXFP8BlockScaling()):
                hidden = fc1(x).relu()
            return fc2(hidden)

    assert_same(step(mlp, x, dy, CustomRecipe(factory)), step(mlp, x, dy, None, parts))


def test_a_custom_recipe_that_cannot_work_is_refused(device):
    module, x, dy = linear_case((16, 32, 32), BF16, device)
    one = torch.ones(1, device=device)
    for factory, error, message in [
        (lambda role: None, TypeError, "qfactory must return one of Octavo's quantizers.*got None for input"),
        (lambda role: te.Float8Quantizer(one, one), TypeError, "that has no state"),
        (lambda role: te.NVFP4Quantizer(with_rht=role.tensor_type == "input"), ValueError, "would not cancel"),
        (lambda role: te.NVFP4Quantizer(stochastic_rounding=True), ValueError, "on the gradient alone"),
        (
            lambda role: mixed(role) if role.tensor_type == "input" else DelayedScalingRequest(),
            NotImplementedError,
            "beside",
        ),
    ]:
        with pytest.raises(error, match=message):
            step(module, x, dy, CustomRecipe(factory))


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (Float8BlockScaling, {"x_block_scaling_dim": 2}, ValueError, "at most one of them 2"),
        (
            Float8BlockScaling,
            {"square_wgrad_input": True, "w_block_scaling_dim": 1, "grad_block_scaling_dim": 2},
            ValueError,
            "grad_block_scaling_dim must be 1 with square_wgrad_input",
        ),
        (Float8BlockScaling, {"w_block_scaling_dim": 3}, ValueError, "must be 1 or 2"),
        (Float8BlockScaling, {"fp8_gemm_fprop": MMParams(False)}, ValueError, "fp8_gemm_fprop must be"),
        (Float8BlockScaling, {"fp8_dpa": True}, ValueError, "fp8_dpa and fp8_mha must be False"),
        (Float8RowScaling, {"backward_override": "low"}, ValueError, "backward_override must be one of"),
        (MXFP8BlockScaling, {"fp8_format": Format.E5M2}, ValueError, "fp8_format must be"),
        (NVFP4BlockScaling, {"fp4_format": Format.E4M3}, ValueError, "fp4_format must be"),
        (NVFP4BlockScaling, {"nvfp4_4over6": "some"}, ValueError, "nvfp4_4over6 must be one of"),
        (NVFP4BlockScaling, {"nvfp4_4over6": "all"}, ValueError, "unless disable_rht is set"),
        (NVFP4BlockScaling, {"interval": 1}, TypeError, "interval"),
        (CustomRecipe, {"qfactory": 3}, ValueError, "qfactory must be callable"),
    ],
)
def test_wrong_fields_are_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**options)


def test_recipes_are_values_whose_fields_can_be_assigned():
    recipe = NVFP4BlockScaling(disable_rht=True)
    assert recipe.fp4_quant_bwd_grad == QParams(stochastic_rounding=True)
    recipe.disable_rht = False
    assert recipe == NVFP4BlockScaling() == copy.deepcopy(recipe)
    recipe = Float8BlockScaling()
    recipe.fp8_quant_fwd_inp = QParams(amax_epsilon=0.5)
    options = option_text(recipe._settings().recipe).split()
    assert {"input.amax_epsilon=0.5", "weight.power_of_two=1"} <= set(options)
    assert "input.power_of_two=1" not in options
    kinds = [Float8RowScaling, Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling, CustomRecipe]
    questions = ["float8_row_scaling", "float8_block_scaling", "mxfp8", "nvfp4", "custom", "float8_per_tensor_scaling"]
    assert [[getattr(kind, question)() for question in questions] for kind in kinds] == np.eye(
        5, 6, dtype=bool
    ).tolist()


def test_queries():
    capability = planned_capability()
    for name, native in [
        ("fp8", capability >= (8, 9)),
        ("fp8_block_scaling", capability == (9, 0)),
        ("mxfp8", capability >= (10, 0)),
        ("nvfp4", capability >= (10, 0)),
    ]:
        available, check = getattr(te, f"is_{name}_available"), getattr(te, f"check_{name}_support")
        assert available() is True
        assert available(return_reason=True) == check() == (True, "")
        answer, reason = check(native=True)
        assert available(native=True) is answer is native
        assert bool(reason) != native
    assert te.get_default_recipe() == Float8CurrentScaling()
