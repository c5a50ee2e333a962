"""Tensor and sequence parallelism, on real processes."""

import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from support import ranks
from support.checks import (
    BF16,
    FP32,
    NO_DROPOUT,
    as_tuple,
    assert_same,
    each,
    hook_parts,
    quantized,
    random,
    randomize,
    step,
)
from support.parallel_checks import (
    RECIPES,
    assert_near,
    each_size,
    each_size_of_kernels,
    on_ranks,
    own,
    summed,
    traffic,
)
from support.tensor_parallel import (
    FFN,
    GATHERED,
    HIDDEN,
    LAYERS,
    compare_bits,
    compare_layer,
    cross_entropy,
    layer_pair,
    share,
)


@each_size
@each("options", LAYERS)
def test_a_layer_matches_one_process(device, size, options):
    on_ranks(size, compare_layer, device, LAYERS[options], "plain")


@each("options", LAYERS)
@each("hooked", [None, ["layernorm_mlp"], ["self_attention"]])
def test_a_layer_with_hooked_parts_matches_one_process(device, options, hooked):
    on_ranks(2, compare_layer, device, LAYERS[options], "plain", hooked)


def head_norms_with_the_group(device):
    """Trainers give the group to every module that takes one."""
    _, layer = layer_pair(device, FP32, False, qk_norm_type="RMSNorm")
    x, dy = random((2, 8, 2, HIDDEN), FP32, device)
    expected = step(layer, x, dy)
    for part in layer.modules():
        part.set_tensor_parallel_group(dist.group.WORLD)
    hook_parts(layer)
    assert_near(step(layer, x, dy), expected, FP32)


def test_hooked_head_norms_that_have_the_group_get_summed_gradients(device):
    on_ranks(2, head_norms_with_the_group, device)


@each("size,recipe", [(2 + number % 3, name) for number, name in enumerate(list(RECIPES)[1:])])
def test_a_quantized_layer_matches_one_process(device, size, recipe):
    on_ranks(2 if device == "cuda" else size, compare_layer, device, LAYERS["llama"], recipe)


@each("recipe", [pytest.param(name, marks=pytest.mark.kernels if name == "current" else ()) for name in GATHERED])
def test_gathered_operands_have_the_bits_of_one_device(device, recipe):
    on_ranks(2 if device == "cuda" else 3, compare_bits, device, recipe)


def gathered_bytes(device, recipe):
    options = {"tp_group": dist.group.WORLD, "sequence_parallel": True, "params_dtype": BF16, "device": device}
    mlp = te.LayerNormMLP(256, 256, set_parallel_mode=True, **options)
    x = random((128, 256), BF16, device).requires_grad_()
    with traffic() as forward, quantized(RECIPES[recipe]):
        y = mlp(x)
    with traffic() as backward:
        y.sum().backward()
    return [sum(count for name, count in calls if "all_gather" in name) for calls in (forward, backward)]


@each("recipe", ["current", "delayed", "row", "block", "mxfp8"])
def test_an_all_gather_of_codes_moves_half_the_bytes(device, recipe):
    (plain, _), (codes, _) = (on_ranks(2, gathered_bytes, device, name) for name in ("plain", recipe))
    assert plain == [256 * 256 * 2, 2 * 256 * 256 * 2]
    assert codes[0] <= 0.53 * plain[0]
    # With block scales the gradient travels plain, since its two copies differ; with row scales the input does too.
    assert codes[1] <= {"row": 1, "block": 0.765, "mxfp8": 0.765}.get(recipe, 0.53) * plain[1]


def step_names(device):
    _, part = layer_pair(device, BF16, True, **LAYERS["llama"])
    plans = []
    native.watch.observer = plans.append
    try:
        with te.autocast():
            part(random((16, 4, HIDDEN), BF16, device).requires_grad_())
    finally:
        native.watch.observer = None
    return [[name for name, _, _ in plans[0].steps(pass_)] for pass_ in (0, 1)]


def test_collectives_run_beside_the_products_that_do_not_need_them(device):
    forward, backward = on_ranks(2, step_names, device)[0]

    assert re.search(r"fc1.all_gather (\S+ )?fc1.weight.quantize fc1.wait", " ".join(forward))
    order = " ".join(name for name in backward if re.fullmatch(r"all_gather|reduce_scatter|wait|\w+\.[dw]grad", name))
    for layer in ("fc1", "qkv"):
        assert f"all_gather {layer}.dgrad reduce_scatter wait {layer}.wgrad wait" in order


def returned_values(device):
    options = {"return_bias": True, "return_layernorm_output": True, "device": device}
    parallel = {"tp_size": 2, "set_parallel_mode": True, "sequence_parallel": True}
    whole = randomize(te.LayerNormMLP(HIDDEN, FFN, **options))
    part = te.LayerNormMLP(HIDDEN, FFN, return_layernorm_output_gathered=True, **options, **parallel)
    part.load_state_dict({name: share(name, value, {}) for name, value in whole.state_dict().items()})
    x, dy = random((8, HIDDEN), FP32, device), random((8, HIDDEN), FP32, device)
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        part(own(x))
    part.set_tensor_parallel_group(dist.group.WORLD)
    part = copy.deepcopy(part)

    def call(module, pick, x):
        out, bias, normed = module(x)
        return out + bias + pick(normed) ** 2

    expected = step(whole, x, dy, call=functools.partial(call, whole, lambda normed: normed))
    expected = {name: own(value) if name in "xy" else share(name, value, {}) for name, value in expected.items()}
    assert_near(step(part, own(x), own(dy), call=functools.partial(call, part, own)), expected, FP32)


def test_returned_values_and_a_group_that_comes_late(device):
    on_ranks(2, returned_values, device)


def marks(device):
    row = te.Linear(8, 8, tp_group=dist.group.WORLD, parallel_mode="row", sequence_parallel=True, device=device)
    assert (row.weight.tensor_model_parallel, row.weight.partition_dim, row.weight.partition_stride) == (True, 1, 1)
    x = torch.ones(6, 4, device=device)
    assert step(row, x, torch.ones(3, 8, device=device))["bias"].tolist() == [6] * 8
    row.bias.sequence_parallel = True
    assert step(row, x, torch.ones(3, 8, device=device))["bias"].tolist() == [3] * 8
    norm = te.LayerNorm(4, sequence_parallel=True, device=device)
    assert norm.bias.sequence_parallel
    assert step(norm, x, x)["bias"].tolist() == [6] * 4
    norm.set_tensor_parallel_group(dist.group.WORLD)
    assert not norm.bias.sequence_parallel
    assert step(norm, x, x)["bias"].tolist() == [12] * 4


def test_a_gradient_is_summed_unless_its_parameter_is_marked(device):
    on_ranks(2, marks, device)


def masks(device):
    x = torch.ones(8, 2, HIDDEN, device=device)
    _, replicated = layer_pair(device, FP32, False, hidden_dropout=0.5, attention_dropout=0.5)
    _, scattered = layer_pair(device, FP32, True, hidden_dropout=0.5)
    attention = te.DotProductAttention(4, 8, attention_dropout=0.5, tp_group=dist.group.WORLD)
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", dist.get_rank())
    options = {"tp_group": dist.group.WORLD, "parallel_mode": "column", "device": device}
    tracked = te.Linear(4, 4, get_rng_state_tracker=lambda: tracker, **options)
    heads = torch.ones(8, 2, 2, 8, device=device)
    return replicated(x), scattered(x) == x, attention(heads, heads, heads), tracked.weight


def test_ranks_draw_alike_only_for_what_they_share(device):
    first, second = on_ranks(2, masks, device)
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [True, False, False, False]


def recomputation(device):
    _, part = layer_pair(device, FP32, False, hidden_dropout=0.2, attention_dropout=0.2)
    x, dy = random((8, 2, HIDDEN), FP32, device), random((8, 2, HIDDEN), FP32, device)
    options = {"distribute_saved_activations": True, "tp_group": dist.group.WORLD}
    results = []
    for reentrant in (None, True, False):
        torch.manual_seed(2)
        call = None if reentrant is None else functools.partial(te.checkpoint, part, use_reentrant=reentrant, **options)
        with traffic() as calls:
            results.append(step(part, x, dy, "current", call))
        assert (("all_gather_into_tensor", x.nbytes) in calls) == (reentrant is not None)
    assert_same(results[1:], results[:1] * 2)
    if device == "cpu":
        _, part = layer_pair(device, FP32, True)
        assert_same(step(part, x, dy, call=torch.compile(part, backend="eager")), step(part, x, dy))


def test_checkpointed_and_compiled_layers(device):
    on_ranks(2, recomputation, device)


def weight_gradient_options(device):
    options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": True, "device": device}
    plain = te.LayerNormMLP(HIDDEN, FFN, **options)
    late = te.LayerNormMLP(HIDDEN, FFN, fuse_wgrad_accumulation=True, delay_wgrad_compute=True, **options)
    late.load_state_dict(plain.state_dict())
    for weight in late.fc1_weight, late.fc2_weight:
        weight.main_grad = torch.zeros_like(weight)
    x, dy = (own(random((32, HIDDEN), FP32, device)) for _ in range(2))
    actual = step(late, x, dy, "current", functools.partial(late, is_first_microbatch=True))
    late.backward_dw()
    actual |= {name: late.get_parameter(name).main_grad for name in ("fc1_weight", "fc2_weight")}
    assert_same(actual, step(plain, x, dy, "current"))


def test_late_and_accumulated_weight_gradients(device):
    on_ranks(2, weight_gradient_options, device)


@each_size_of_kernels
def test_cross_entropy_over_a_shared_vocabulary(device, size):
    on_ranks(size, cross_entropy, device)


def prepared_calls(device, name):
    """Each state lasts until its call is prepared, if it can be, and a copy of the layer describes its call."""
    split = {"tp_group": dist.group.WORLD, "sequence_parallel": True, "device": device}
    layer = {
        "column": lambda: te.LayerNormLinear(
            HIDDEN, HIDDEN, parallel_mode="column", return_layernorm_output=True, **split
        ),
        "row": lambda: te.Linear(2 * HIDDEN, HIDDEN, parallel_mode="row", return_bias=True, **split),
        "layer": lambda: te.TransformerLayer(HIDDEN, FFN, 4, set_parallel_mode=True, **NO_DROPOUT, **split),
    }[name]()
    x = own(random((32, 2, HIDDEN), FP32, device)).requires_grad_()

    def results(layer):
        torch.manual_seed(1)
        with quantized("current"):
            outputs = as_tuple(layer(x, is_first_microbatch=False))
        return outputs, torch.autograd.grad(sum((y * y + y).sum() for y in outputs), [x, *layer.parameters()])

    def leave_sums_to_the_caller(marked):
        for parameter in layer.parameters():
            parameter.sequence_parallel = marked

    def check(is_prepared):
        for _ in range(4):
            assert_same(results(layer), results(copy.deepcopy(layer, {id(each): each for each in layer.parameters()})))
        assert (layer._caller.misses == 0) == is_prepared

    for marked in True, False, True:
        leave_sums_to_the_caller(marked)
        check(is_prepared=marked)
    layer.set_tensor_parallel_group(dist.new_group())  # of the same ranks
    results(layer)
    assert layer._caller.misses == 1
    if name != "row":
        vars(layer).update(return_layernorm_output_gathered=True, hidden_dropout=0.5)
        check(is_prepared=False)


@each("name", ["column", "row", "layer"])
def test_a_prepared_call_sees_what_decides_its_collectives(device, name):
    on_ranks(2, prepared_calls, device, name)


def refusals(device):
    group = {"tp_group": dist.group.WORLD, "device": device}
    layer = {"set_parallel_mode": True, **group}
    for argument, build in {
        "out_features": lambda: te.Linear(6, 8, parallel_mode="column", **group),
        "in_features": lambda: te.Linear(8, 6, parallel_mode="row", **group),
        "parameters_split": lambda: te.Linear(6, 6, parallel_mode="column", parameters_split=("a", "b", "c"), **group),
        "ffn_hidden_size": lambda: te.TransformerLayer(12, 8, 3, **layer),
        "num_attention_heads": lambda: te.TransformerLayer(12, 6, 4, **layer),
        "num_gqa_groups": lambda: te.MultiheadAttention(12, 6, num_gqa_groups=2, **layer),
    }.items():
        with pytest.raises(ValueError, match=f"{argument} must be a multiple of the 3 ranks"):
            build()
    with pytest.raises(ValueError, match="set_parallel_mode"):
        te.TransformerLayer(12, 6, 3, **group)
    with pytest.raises(ValueError, match="a norm needs all features"):
        te.LayerNormLinear(6, 6, parallel_mode="row", **group)
    with pytest.raises(ValueError, match="tp_group must be of 1 ranks"):
        te.Linear(6, 6, parallel_mode="row").set_tensor_parallel_group(dist.group.WORLD)
    with pytest.raises(ValueError, match="a multiple of the 3 ranks"):
        te.Linear(6, 6, parallel_mode="row", sequence_parallel=True, **group)(torch.ones(4, 2, device=device))
    with pytest.raises(NotImplementedError, match="drop_path"):
        te.TransformerLayer(12, 6, 3, drop_path_rate=0.1, sequence_parallel=True, **layer)(torch.ones(2, 2, 12))
    return summed(torch.ones(1))  # the group still works


def test_sizes_that_do_not_divide_raise_on_every_rank():
    assert ranks.run(3, refusals, "cpu") == [3] * 3


def alone(device):
    group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    layer = te.TransformerLayer(
        HIDDEN, FFN, 4, tp_group=group, sequence_parallel=True, set_parallel_mode=True, device=device
    )
    layer.set_tensor_parallel_group(group)
    layer.set_context_parallel_group(group, [dist.get_rank()], None)
    with traffic() as calls, te.autocast(recipe=RECIPES["delayed"], amax_reduction_group=group):
        layer(random((4, 2, HIDDEN), FP32, device)).sum().backward()
    return calls


def test_groups_of_one_rank_exchange_nothing(device):
    assert on_ranks(2, alone, device) == [[], []]


def distributed_input_that_differs(device):
    options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": True, "device": device}
    part = te.LayerNormMLP(HIDDEN, FFN, **options)
    x, dy = (own(random((8, HIDDEN), FP32, device)) for _ in range(2))
    call = functools.partial(te.checkpoint, part, distribute_saved_activations=True, tp_group=dist.group.WORLD)
    assert_same(step(part, x, dy, call=call), step(part, x, dy))


def test_a_checkpoint_distributes_no_input_that_differs_between_ranks(device):
    on_ranks(2, distributed_input_that_differs, device)
