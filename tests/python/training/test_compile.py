"""torch.compile gives the eager call's bits, with no graph break and no recompilation per step, size or layer."""

import copy
import functools

import pytest
import torch
import torch.utils.checkpoint

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling
from support.checks import (
    BF16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    RECIPES,
    assert_same,
    build,
    each,
    each_recipe,
    quantized,
    random,
    step,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def compiles_once():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def layer_on(device, dtype=FP32):
    return build(te.TransformerLayer, 32, 48, 4, dtype=dtype, device=device, **LLAMA, **NO_DROPOUT)


def batch(rows, device, dtype=FP32, scale=1.0):
    return random((2, rows, 32), dtype, device, scale), random((2, rows, 32), dtype, device, scale)


@each_recipe
@each("dynamic", [False, True])
def test_a_layer_matches_eager_over_steps_and_sizes(compiles_once, device, recipe, dynamic):
    eager = layer_on(device)
    twin = copy.deepcopy(eager)
    angles = te.RotaryPositionEmbedding(8)(64).to(device)
    call = compiled(lambda x: twin(x, rotary_pos_emb=angles), dynamic=dynamic)
    for index, rows in enumerate([24, 40, 56] if dynamic else [24] * 3):
        x, dy = batch(rows, device, scale=3.0**-index)
        expected = step(eager, x, dy, recipe, lambda x: eager(x, rotary_pos_emb=angles))
        assert_same(step(twin, x, dy, recipe, call), expected)
    assert_same(twin.state_dict(), eager.state_dict())


@each("recipe", [RECIPES["delayed"], Float8BlockScaling()])
@each("frozen,dynamic", [(True, True), (False, False)])
def test_quantized_weights_match_eager_and_may_change(compiles_once, device, recipe, frozen, dynamic):
    with te.quantized_model_init(recipe=recipe):
        eager = te.LayerNormMLP(32, 48, device=device).requires_grad_(not frozen)
    twin = copy.deepcopy(eager)
    call = compiled(twin, dynamic=dynamic)
    for rows in [24, 40] if dynamic else [24] * 2:
        x, dy = batch(rows, device)
        assert_same(step(twin, x, dy, recipe, call), step(eager, x, dy, recipe))
        values = random(eager.fc1_weight.shape, FP32, device)
        with torch.no_grad():
            for layer in eager, twin:
                layer.fc1_weight.copy_(values)


@each("quantizer", [te.Float8CurrentScalingQuantizer(), te.MXFP8Quantizer()])
def test_quantized_tensors_are_decoded_in_the_graph(device, quantizer):
    linear = te.Linear(32, 32, device=device)

    def function(x):
        return linear(x) + x.dequantize() * x

    call = compiled(function)
    for rows in 24, 40, 56:
        x, dy = batch(rows, device)
        x = quantizer(x)
        assert_same(step(linear, x, dy, "current", call), step(linear, x, dy, "current", function))


BREAKING = {
    "fp8_output": lambda linear, x: linear(linear(x, fp8_output=True)),
    "fp8_grad": lambda linear, x: linear(2 * x, fp8_grad=True),
    "quantizer": lambda linear, x: linear(te.Float8BlockQuantizer()(2 * x)),
    "orthogonalize": lambda linear, x: linear(x) * te.orthogonalize(x.detach()),
}


@each("name", BREAKING)
def test_calls_that_break_the_graph_match_eager(device, name):
    linear = te.Linear(32, 32, device=device)
    function = functools.partial(BREAKING[name], linear)
    x, dy = batch(8, device)
    call = torch.compile(function, backend="aot_eager")
    assert_same(step(linear, x, dy, "current", call), step(linear, x, dy, "current", function))


@each_recipe
def test_autocast_inside_the_compiled_function(compiles_once, device, recipe):
    eager = layer_on(device)
    twin = copy.deepcopy(eager)
    chosen = RECIPES[recipe]

    def function(x):
        with te.autocast(enabled=chosen is not None, recipe=chosen):
            return twin(x)

    call = compiled(function)
    for index in range(3):
        x, dy = batch(8, device, scale=3.0**-index)
        assert_same(step(twin, x, dy, "plain", call), step(eager, x, dy, recipe))


def test_layers_share_one_graph_but_not_their_scales(compiles_once, device):
    eager = torch.nn.Sequential(*[layer_on(device) for _ in range(3)])
    twin = copy.deepcopy(eager)
    call = compiled(lambda layer, x: layer(x))
    for _ in range(2):
        x, dy = batch(8, device)
        found = step(twin, x, dy, "delayed", lambda x: call(twin[2], call(twin[1], call(twin[0], x))))
        assert_same(found, step(eager, x, dy, "delayed"))
    assert_same(twin.state_dict(), eager.state_dict())


def test_a_change_of_recipe_is_seen(device):
    eager = build(te.Linear, 32, 32, dtype=FP32, device=device)
    twin = copy.deepcopy(eager)
    call = compiled(twin)
    x, dy = batch(8, device)
    for recipe in ["current", "plain", "delayed", "current"]:
        assert_same(step(twin, x, dy, recipe, call), step(eager, x, dy, recipe))


def test_two_forward_passes_in_flight_and_a_validation(device):
    eager = layer_on(device)
    twin = copy.deepcopy(eager)
    inputs = [batch(8, device, scale=scale)[0] for scale in (1, 100, 1e4)]
    for call in (eager, compiled(twin)):
        outputs = []
        for x in inputs[:2]:
            with quantized("delayed"):
                outputs.append(call(x))
        with torch.no_grad(), quantized("delayed"):
            call(inputs[2])
        for y in outputs:
            y.square().sum().backward()
    assert_same([p.grad for p in twin.parameters()], [p.grad for p in eager.parameters()])
    assert_same(twin.state_dict(), eager.state_dict())


@each_recipe
def test_a_checkpoint_inside_the_compiled_function(device, recipe):
    eager = layer_on(device)
    twin = copy.deepcopy(eager)
    call = compiled(lambda x: torch.utils.checkpoint.checkpoint(twin, x, use_reentrant=False))
    for index in range(3):
        x, dy = batch(8, device, scale=3.0**index)
        assert_same(step(twin, x, dy, recipe, call), step(eager, x, dy, recipe))
    assert_same(twin.state_dict(), eager.state_dict())


def test_single_modules_with_dynamic_sizes(compiles_once, device):
    norm = build(te.LayerNormLinear, 32, 96, dtype=FP32, device=device, return_layernorm_output=True)
    attention = te.DotProductAttention(4, 8, qkv_format="bshd")
    angles = te.RotaryPositionEmbedding(8)(64).to(device)
    last = build(te.RMSNorm, 32, dtype=FP32, device=device)
    model = torch.nn.ModuleList([norm, last])

    def function(x):
        packed, normed = norm(x)
        q, k, v = packed.unflatten(-1, (3, 4, 8)).unbind(2)
        return last(attention(te.apply_rotary_pos_emb(q, angles, "bshd"), k, v) + normed)

    call = compiled(function, dynamic=True)
    for rows in (24, 40):
        x, dy = batch(rows, device)
        assert_same(step(model, x, dy, "current", call), step(model, x, dy, "current", function))


@each("recipe", ["current", "delayed"])
@each("options", [{"dynamic": True}, {"mode": "reduce-overhead"}])
def test_inductor(device, recipe, options):
    if "mode" in options and device != "cuda":
        pytest.skip("CUDA graphs need a GPU")
    eager = layer_on(device, BF16)
    twin = copy.deepcopy(eager)
    call = torch.compile(twin, fullgraph=True, **options)
    for index in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x, dy = batch(24, device, BF16, 2.0**-index)
        assert_same(step(twin, x, dy, recipe, call), step(eager, x, dy, recipe))


def test_dropout_draws_a_new_mask_on_each_call(device):
    call = compiled(build(te.TransformerLayer, 32, 48, 4, dtype=FP32, device=device))
    x, _ = batch(8, device)
    assert not torch.equal(call(x), call(x))
