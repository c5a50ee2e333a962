"""GroupedLinear and GroupedMLP, against float64 references and against a loop over dense layers."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format
from support import reference
from support.block_casts import BLOCK, E5M2, SQUARE, array, expected_copy, uneven
from support.checks import (
    BF16,
    FP16,
    FP32,
    assert_same,
    check,
    each,
    leaf,
    planned_capability,
    quantized,
    random,
    run_op,
    step,
)
from support.experts import BLOCKS, DELAYED, expert_mlp, linear_on, mlp_on
from support.recipes import RECIPES as MANY_SCALES
from support.recipes import TENSOR, assert_product

RECIPES = {
    "current": (Float8CurrentScaling(), TENSOR, TENSOR, TENSOR | E5M2),
    "block-hybrid": (Float8BlockScaling(fp8_format=Format.HYBRID), BLOCK, BLOCK | SQUARE, BLOCK | E5M2),
    "wgrad-hybrid": (
        Float8BlockScaling(True, Format.HYBRID, square_wgrad_input=True),
        *MANY_SCALES["block-wgrad"][1:3],
        MANY_SCALES["block-wgrad"][3] | E5M2,
    ),
    **{name: MANY_SCALES[name] for name in ("row", "block", "block-f32", "block-wgrad", "mxfp8", "mxfp8-2d", "custom")},
}
COUNTS = [(3, 33, 1), (0, 5, 0), (0, 0, 0), (130, 0, 257), (0, 0, 140)]
STACKED = {"single_grouped_weight": True, "single_grouped_bias": True}


def spans(counts):
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def grouped_step(module, x, dy, counts, recipe="plain", **options):
    return step(module, x, dy, recipe, lambda x: module(x, counts, **options))


def assert_products(module, counts, name):
    """Each expert's three products are those of the copies that its recipe specifies."""
    recipe, *quantizers = RECIPES.get(name) or MANY_SCALES.get(name) or (None,)
    weight, rows = module.weight.detach(), sum(counts)
    x, dy = (uneven((rows, size), weight.dtype, weight.device) for size in (module.in_features, module.out_features))
    results = grouped_step(module, x, dy, torch.tensor(counts, device=x.device), recipe)
    for expert, span in enumerate(spans(counts)):
        if not counts[expert]:
            assert not results["weight"][expert].any() and not results["bias"][expert].any()
            continue
        (x_rows, x_columns), (w_rows, w_columns), (dy_rows, dy_columns) = (
            [expected_copy(matrix, quantizers[slot], by_column).values for by_column in (False, True)]
            if recipe
            else (array(matrix).astype(float), array(matrix).astype(float).T)
            for slot, matrix in enumerate((x[span], weight[expert], dy[span]))
        )
        assert_product(results["y"][span], x_rows, w_rows, array(module.bias[expert].detach()))
        assert_product(results["x"][span], dy_rows, w_columns)
        assert_product(results["weight"][expert], dy_columns, x_columns)
        assert_product(results["bias"][expert, None], array(torch.ones(1, counts[expert])), array(dy[span].double()).T)


@pytest.mark.kernels
@each("name", ["plain", *RECIPES])
@each("case", [(BF16, 160, 264), (FP16, 136, 72), (BF16, 100, 37), (FP32, 7, 136)])
def test_products_multiply_each_experts_own_copies(device, name, case):
    assert_products(linear_on(device, case[0], 5, *case[1:], **STACKED), (130, 0, 1, 257, 33), name)


@each("name", ["plain", "current", "block", "block-wgrad"])
@each("counts", [(2200, 128, 3200), [(7 * i) % 20 for i in range(70)]])
def test_long_groups_and_many_groups(device, name, counts):
    sizes = (392, 520) if device == "cuda" else (8, 16)
    assert_products(linear_on(device, BF16, len(counts), *sizes, **STACKED), counts, name)


@each("name", ["nvfp4", "nvfp4-bare"])
def test_nvfp4(device, name):
    """Its outer scales span all experts, so one expert shows the bits, and three that each gets its own weight."""
    assert_products(linear_on(device, BF16, 1, **STACKED), (150,), name)
    module, x, dy = linear_on(device), random((170, 48), BF16, device), random((170, 40), BF16, device)
    exact, rounded = (grouped_step(module, x, dy, [20, 20, 130], recipe) for recipe in (None, MANY_SCALES[name][0]))
    assert all((rounded[key] - value).float().norm() < 0.25 * value.float().norm() for key, value in exact.items())


@each("recipe", ["plain", "current", "delayed"])
@each("counts", COUNTS)
def test_separate_weights(device, recipe, counts):
    def loop(a, p):
        pieces = [(p["x"][span], p[f"weight{i}"], p[f"bias{i}"]) for i, span in enumerate(spans(counts))]
        return torch.cat([reference.linear(a, {"weight": w, "bias": b}, x) for x, w, b in pieces])

    call = functools.partial(linear_on(device), m_splits=list(counts))
    check(call, loop, {"x": leaf((sum(counts), 48), BF16, device)}, recipe)


@pytest.mark.kernels
@each("recipe", ["plain", "current"])
@each(
    "case", [("swiglu", 128, BF16), ("geglu", 24, FP16), ("srelu", 136, BF16), ("gelu", 21, BF16), ("reglu", 9, FP32)]
)
def test_mlp(device, recipe, case):
    (activation, width, dtype), counts = case, (131, 0, 6)

    def loop(a, p):
        return torch.cat([expert_mlp(a, p, p["x"][span], i, activation) for i, span in enumerate(spans(counts))])

    module = mlp_on(device, dtype, (3, 48, width), activation=activation, bias=True)
    check(functools.partial(module, m_splits=counts), loop, {"x": leaf((137, 48), dtype, device)}, recipe)


@each("name", ["plain", "current", "row", "block", "mxfp8"])
@each("counts", COUNTS)
def test_fusing_the_activation_changes_no_bit(device, name, counts):
    mlp, recipe = mlp_on(device, bias=True), RECIPES.get(name, [None])[0]
    layers = [linear_on(device, BF16, 3, *sizes, **STACKED) for sizes in ((48, 256), (128, 48))]
    for layer, prefix in zip(layers, ("fc1_", "fc2_"), strict=True):
        layer.load_state_dict(reference.scope(mlp.state_dict(), prefix))
    x, dy = (random((sum(counts), 48), BF16, device) for _ in range(2))

    def apart(x):
        return layers[1](run_op("activation", {"x": layers[0](x, counts)}, activation="swiglu")[0], counts)

    expected = step(torch.nn.ModuleList(layers), x, dy, recipe, apart)
    assert_same(list(grouped_step(mlp, x, dy, counts, recipe).values()), list(expected.values()))


def dense_twins(module):
    twins = torch.nn.ModuleList(te.Linear(48, 40, device=module.weight0.device) for _ in range(3))
    for i, twin in enumerate(twins):
        twin.load_state_dict({"weight": getattr(module, f"weight{i}"), "bias": getattr(module, f"bias{i}")})
    return twins


def assert_like_dense(module, twins, counts, recipe, scale=1.0):
    """Only the order of the sums differs, and on a GPU where the tensor cores cut them short."""
    device = module.weight0.device
    x, dy = (random((sum(counts), size), FP32, device, scale) for size in (48, 40))
    actual = grouped_step(module, x, dy, counts, recipe)
    expected = step(
        twins, x, dy, recipe, lambda x: torch.cat([f(x[s]) for f, s in zip(twins, spans(counts), strict=True)])
    )
    for ours, theirs in zip(actual.values(), expected.values(), strict=True):
        assert (ours - theirs).norm() <= (2.0**-10 if x.is_cuda else 2.0**-18) * theirs.norm()


@each("algorithm", ["max", "custom"])
def test_delayed_scales_are_each_experts_own(device, algorithm):
    recipe = DELAYED if algorithm == "max" else DelayedScaling(0, Format.HYBRID, 3, lambda history: history.amax(0))
    module = linear_on(device, FP32)
    twins = dense_twins(module)
    for counts, scale in ((5, 9, 2), 1), ((4, 0, 140), 30), ((0, 0, 0), 1), ((7, 7, 7), 0.1), ((7, 7, 7), 1):
        assert_like_dense(module, twins, counts, recipe, scale)
        for ours, twin in zip(module._scaling[0].tensor.split(3, dim=1), twins, strict=True):
            # An idle expert's weight is still cast, and so its amax recorded.
            assert_same((ours[0], ours[:, ::2]), (twin._scaling[0].tensor[0], twin._scaling[0].tensor[:, ::2]))


@each("override", ["high_precision", "dequantized"])
@each("name", ["current", "row", "block", "mxfp8"])
def test_backward_override(device, name, override):
    recipe = copy.copy(RECIPES[name][0])
    recipe.backward_override = override
    module = linear_on(device, FP32)
    assert_like_dense(module, dense_twins(module), (130, 0, 9), recipe)


def test_calibration(device):
    module, x = linear_on(device, FP32), random((9, 48), FP32, device)
    with torch.no_grad(), te.autocast(False, calibrating=True, recipe=DELAYED):
        y = module(x, [4, 0, 5])
    assert_same(y, module(x, [4, 0, 5]).detach())
    amaxes = module._scaling[0].tensor[-1].view(3, 3)
    assert amaxes[:, 0].tolist() == [x[:4].abs().max(), 0, x[4:].abs().max()]
    assert amaxes[2, 1] == module.weight2.abs().max()


def test_state_survives_a_checkpoint_and_a_recomputation(device):
    module, x, dy = mlp_on(device), random((20, 48), BF16, device), random((20, 48), BF16, device)
    for scale in (1, 8):
        grouped_step(module, x * scale, dy, [9, 0, 11], DELAYED)
    loaded, wrapped = mlp_on(device), copy.deepcopy(module)
    loaded.load_state_dict(module.state_dict())
    for counts in [5, 5, 10], [9, 1, 10]:
        expected = grouped_step(module, x, dy, counts, DELAYED)
        assert_same(grouped_step(loaded, x, dy, counts, DELAYED), expected)
        again = functools.partial(checkpoint, wrapped, m_splits=counts, use_reentrant=False)
        assert_same(step(wrapped, x, dy, DELAYED, again), expected)
    with pytest.raises(ValueError, match="scales of 6 GEMMs"):
        mlp_on(device, sizes=(2, 48, 128)).set_extra_state(module.get_extra_state())


def test_transformer_engines_state_loads_by_expert(device):
    """It has three forward slots and two backward ones for each expert in turn."""
    forward, backward = torch.arange(2.0, 11), torch.arange(20.0, 26)
    state = {"scale_fwd": forward, "scale_bwd": backward}
    state |= {"amax_history_fwd": torch.ones(3, 9), "amax_history_bwd": torch.ones(3, 6)}
    module = linear_on(device)
    module.set_extra_state(torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8))
    assert module._scaling[0].tensor[0].tolist() == [2, 3, 20, 5, 6, 22, 8, 9, 24]


@pytest.mark.kernels
@each("name", ["plain", "current", "row", "block", "block-wgrad", "mxfp8", "nvfp4"])
def test_spare_rows_affect_nothing(device, name):
    module, recipe = mlp_on(device, bias=True), (RECIPES | MANY_SCALES).get(name, [None])[0]
    x, dy = (random((256, 48), BF16, device) for _ in range(2))
    x[200:] = dy[200:] = torch.nan
    counts = torch.tensor([150, 0, 50], device=device, dtype=torch.int32)
    expected = grouped_step(module, x[:200], dy[:200], counts, recipe)
    expected |= {key: torch.nn.functional.pad(expected[key], (0, 0, 0, 56)) for key in "xy"}
    assert_same(grouped_step(module, x, dy, counts, recipe), expected)


@each("recipe", [None, Float8CurrentScaling(), BLOCKS])
def test_a_value_that_is_not_finite_shows_in_its_own_expert_alone(device, recipe):
    module, x, dy = linear_on(device), random((30, 48), BF16, device), random((30, 40), BF16, device)
    dy[12, 3] = torch.inf
    results = grouped_step(module, x, dy, [10, 10, 10], recipe)
    assert [results[f"weight{i}"].isfinite().all().item() for i in range(3)] == [True, False, True]
    assert not results["x"][12].isfinite().any() and results["x"][:10].isfinite().all()


@pytest.mark.kernels
@each("counts", [[-3, 5, 4], [4, 2**62, 2**62], [9, 9, 9], [-(2**63), 0, 21]])
def test_bad_counts(device, counts):
    module, x = mlp_on(device), random((20, 48), BF16, device)
    for given in counts, torch.tensor(counts):
        with pytest.raises(ValueError, match=r"negative.*at most the 20 rows"):
            module(x, given)


def test_bad_arguments(device):
    module, x = linear_on(device), random((6, 48), BF16, device)
    with pytest.raises(ValueError, match="3 integers"):
        module(x, [3, 3])
    with pytest.raises(ValueError, match="3 integers"):
        module(x, [1.5, 1.5, 3])
    with pytest.raises(TypeError, match="counts must have dtype"):
        module(x, torch.ones(3, device=device))
    with pytest.raises(ValueError, match="47 columns"):
        module(x[:, 1:], [2, 2, 2])
    with pytest.raises(TypeError, match="input's dtype"):
        module(x.float(), [2, 2, 2])
    with pytest.raises(ValueError, match="dtype and device of out"):
        module(x, [2, 2, 2], out=x)
    with pytest.raises(ValueError, match="bias must be False"):
        te.GroupedLinear(2, 8, 8, tp_size=2, parallel_mode="row", device=device)
    with pytest.raises(NotImplementedError, match="quantized_model_init"), te.quantized_model_init():
        te.GroupedMLP(2, 8, 8, device=device)


def test_strided_input_and_buffers(device):
    module, counts = linear_on(device), [5, 0, 13]
    x, dy = random((6, 3, 49), BF16, device)[..., 1:].transpose(0, 1), random((40,), BF16, device).expand(3, 6, 40)
    expected = grouped_step(module, x.contiguous(), dy.contiguous(), counts, BLOCKS)
    out, dgrad_out = torch.empty_like(expected["y"]), torch.empty_like(expected["x"])
    assert_same(grouped_step(module, x, dy, counts, BLOCKS, out=out, dgrad_out=dgrad_out), expected)
    assert_same((out, dgrad_out), (expected["y"], expected["x"]))


@each("options", [{}, STACKED])
def test_return_bias_and_mixed_precision(device, options):
    module, x = linear_on(device, FP32, return_bias=True, **options), leaf((6, 48), FP32, device)
    narrow = copy.deepcopy(module).bfloat16()
    with torch.autocast(device, BF16):
        y, biases = module(x, [1, 2, 3])
    assert_same((y, biases), narrow(x.bfloat16(), [1, 2, 3]))
    y.sum().backward()
    weight = module.weight.grad[0] if options else module.weight0.grad
    assert len(biases) == 3 and not any(p.grad is not None for n, p in module.named_parameters() if "bias" in n)
    assert_same(weight, x[0].detach().bfloat16().float().expand(40, 48))


def test_tensor_parallel_shards(device):
    column, row = (
        te.GroupedLinear(2, 8, 12, tp_size=4, bias=False, parallel_mode=mode, device=device)
        for mode in ("column", "row")
    )
    assert [(list(m.weight1.shape), m.weight1.partition_dim) for m in (column, row)] == [([3, 8], 0), ([12, 2], 1)]
    x = torch.ones(3, 8, device=device)
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        column(x, [1, 2])
    column.load_state_dict({name: torch.ones_like(each) for name, each in column.state_dict().items()})
    assert column(x, [1, 2]).eq(8).all()


@each("options", [{}, STACKED])
@each("dtype", [FP32, BF16])
def test_main_grad(device, options, dtype):
    module = linear_on(device, fuse_wgrad_accumulation=True, **options)
    weights = [getattr(module, name) for name in module.weight_names]
    x, dy = (torch.randint(-2, 3, (9, size)).to(device, BF16) for size in (48, 40))
    with pytest.raises(ValueError, match="main_grad"):
        module(x, [4, 0, 5])
    for weight in weights:
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=dtype)
    for first in True, False, False:
        grouped_step(module, x, dy, [4, 0, 5], is_first_microbatch=first)
    expected = torch.stack([3 * dy[span].float().T @ x[span].float() for span in spans([4, 0, 5])])
    assert_same(torch.stack([weight.main_grad for weight in weights]).view(3, 40, 48), expected.to(dtype))
    assert all(weight.grad is None for weight in weights)


@each("options", [{}, STACKED])
def test_delayed_weight_gradients(device, options):
    module = linear_on(device, delay_wgrad_compute=True, **options)
    x, dy = random((9, 48), BF16, device), random((9, 40), BF16, device)
    results = grouped_step(module, x, dy, [4, 0, 5], BLOCKS)
    assert not any(name in results for name in module.weight_names)
    module.backward_dw()
    results |= {name: getattr(module, name).grad for name in module.weight_names}
    module.delay_wgrad_compute = False
    assert_same(results, grouped_step(module, x, dy, [4, 0, 5], BLOCKS))


@each("name", ["current", "block", "row", "mxfp8"])
@each("kind", [linear_on, mlp_on])
def test_cached_weights(device, name, kind, native_calls):
    module, recipe = kind(device), RECIPES[name][0]
    x, dy = random((20, 48), BF16, device), random((20, 40 if kind is linear_on else 48), BF16, device)
    for first in True, False:
        expected = grouped_step(module, x, dy, [9, 0, 11], recipe)
        assert_same(grouped_step(module, x, dy, [9, 0, 11], recipe, is_first_microbatch=first), expected)
        native_calls.clear()
        assert_same(grouped_step(module, x, dy, [9, 0, 11], recipe, is_first_microbatch=False), expected)
        assert native_calls == ["forward", "backward"]
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(1.3)


def test_cached_weights_record_their_amax(device):
    cached, x, dy = mlp_on(device), random((20, 48), BF16, device), random((20, 48), BF16, device)
    plain = copy.deepcopy(cached)
    for _ in range(2):
        expected = grouped_step(plain, x, dy, [9, 0, 11], DELAYED)
        assert_same(grouped_step(cached, x, dy, [9, 0, 11], DELAYED, is_first_microbatch=True), expected)
    assert_same(cached.get_extra_state(), plain.get_extra_state())


def test_quantized_model_init(device):
    with te.quantized_model_init(recipe=BLOCKS):
        module = te.GroupedLinear(3, 48, 40, params_dtype=BF16, device=device)
    plain = linear_on(device)
    plain.load_state_dict(module.state_dict())
    x, dy = random((20, 48), BF16, device), random((20, 40), BF16, device)
    assert isinstance(module.weight2, te.QuantizedTensor)
    assert_same(grouped_step(module, x, dy, [9, 0, 11], BLOCKS), grouped_step(plain, x, dy, [9, 0, 11], BLOCKS))


def test_launches_do_not_grow_with_the_experts(device, monkeypatch):
    plans = []
    monkeypatch.setattr(native.watch, "observer", plans.append)
    for experts in 2, 64:
        with quantized(BLOCKS):
            mlp_on(device, sizes=(experts, 48, 128))(leaf((20 * experts, 48), BF16, device), [20] * experts)
    few, many = (plan.steps(0) + plan.steps(1) for plan in plans)
    assert few == many
    if device == "cuda" and planned_capability() == (9, 0):
        assert [kind for _, kind, _ in many].count("hopper") == 6 and not any(refusal for *_, refusal in many)
