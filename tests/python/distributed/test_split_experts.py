"""Experts under tensor and sequence parallelism, against the same layer on one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from support import checks
from support.checks import FP32, NO_DROPOUT, assert_same, each, hook_parts, quantized, random, run_op
from support.experts import filled
from support.parallel_checks import RECIPES, assert_near, dtypes_on, on_ranks, own, summed, traffic

HIDDEN = 32
MIXTURE = {"num_experts": 4, "aux_loss_coeff": 5.0, "return_counts": True}


def share(name, whole, gated=True):
    """This rank's part of a parameter of the mixture, or of its gradient."""
    if name.endswith("fc2_weight"):
        return own(whole, -1)
    if "fc1_" not in name:
        return whole
    axis = -2 if name.endswith("weight") else -1
    return torch.cat([own(half, axis) for half in whole.chunk(1 + gated, axis)], axis)


def pair(device, dtype=FP32, width=8, sequence_parallel=False, **options):
    width *= dist.get_world_size()
    options = MIXTURE | {"bias": True, "shared_ffn_hidden_size": width, "params_dtype": dtype} | options
    modules = []
    for group in None, dist.group.WORLD:
        torch.manual_seed(1)
        modules.append(
            te.MoE(HIDDEN, width, tp_group=group, sequence_parallel=sequence_parallel, device=device, **options)
        )
    whole, part = modules
    gated = whole.activation == "swiglu"
    for name, parameter in part.named_parameters():
        assert_same(parameter, share(name, whole.get_parameter(name), gated))  # one seed gives one model
    # A GPU sums the logits in an order that depends on the number of tokens. On this grid the sums are exact.
    filled(whole).router_weight.data.mul_(16).round_().div_(16)
    part.load_state_dict({name: share(name, value, gated) for name, value in whole.state_dict().items()})
    return whole, part


def tokens(dtype, device, length=12):
    return [random((length, 3, HIDDEN), dtype, device).mul(8).round().div(8) for _ in "xy"]


def step(module, x, dy, recipe=None):
    x = x.detach().requires_grad_()
    module.zero_grad()
    with quantized(recipe):
        y, loss, counts = module(x)
    ((y * dy).sum() + loss).backward()
    gradients = {name: parameter.grad.clone() for name, parameter in module.named_parameters()}
    return {"y": y.detach(), "x": x.grad, "loss": loss.detach(), "counts": counts, **gradients}


def shares(results, sequence_parallel, gated=True):
    mine = own if sequence_parallel else lambda tensor: tensor
    return {name: mine(value) if name in "xy" else share(name, value, gated) for name, value in results.items()}


def compare(device, recipe, hooked, length=12, **options):
    # A rank then has whole blocks of scales, and so the codes of one process.
    same_codes = recipe in ("plain", "block", "mxfp8")
    for dtype in dtypes_on(device):
        for sequence_parallel in False, True:
            whole, part = pair(device, dtype, 128 if recipe in ("block", "mxfp8") else 8, sequence_parallel, **options)
            hook_parts(part, hooked)
            cut = functools.partial(shares, sequence_parallel=sequence_parallel, gated=whole.activation == "swiglu")
            for _ in range(2):  # delayed scales come from the first
                x, dy = tokens(dtype, device, length)
                found = step(part, *(map(own, (x, dy)) if sequence_parallel else (x, dy)), RECIPES[recipe])
                expected = cut(step(whole, x, dy, RECIPES[recipe]))
                assert_same(found["counts"], expected["counts"])
                assert_near({"loss": found["loss"]}, {"loss": expected["loss"]}, FP32)
                assert_near(found, expected, dtype, None if same_codes else cut(step(whole, x, dy)))


@each("recipe", RECIPES)
@each("hooked", [(), ("experts",)])
def test_a_mixture_equals_one_process(device, recipe, hooked):
    on_ranks(2, compare, device, recipe, hooked)


@each(
    "options",
    [
        {"length": 0},
        {"bias": False, "activation": "gelu"},
        {"shared_ffn_hidden_size": None, "score_function": "sigmoid"},
    ],
)
def test_so_does_each_kind_on_four_ranks(device, options):
    for hooked in (), ("experts",):
        on_ranks(4, compare, device, "plain", hooked, **options)


def compare_layers(device, hooked, folder):
    for sequence_parallel in False, True:
        options = NO_DROPOUT | {"activation": "swiglu", "device": device}
        options["moe"] = MIXTURE | {"shared_ffn_hidden_size": 24}
        whole = filled(te.TransformerLayer(HIDDEN, 16, 4, **options))
        part = te.TransformerLayer(
            HIDDEN, 16, 4, tp_size=2, set_parallel_mode=True, sequence_parallel=sequence_parallel, **options
        )
        part.set_tensor_parallel_group(dist.group.WORLD)
        te.distributed.save_checkpoint(folder, 2 * sequence_parallel, whole)
        te.distributed.load_checkpoint(folder, part)
        hook_parts(part, hooked)
        optimizers = [te.optimizers.Muon(mixture_weights(layer), lr=0.01) for layer in (whole, part)]
        x, dy = tokens(FP32, device)
        found = step(part, *(map(own, (x, dy)) if sequence_parallel else (x, dy)))
        expected = shares(step(whole, x, dy), sequence_parallel)
        names = [name for name in expected if "self_attention" not in name]
        assert_near({name: found[name] for name in names}, {name: expected[name] for name in names}, FP32)
        norms = [te.distributed.clip_grad_norm_(layer.parameters(), 1.0) for layer in (part, whole)]
        torch.testing.assert_close(*norms)

        before = {name: value.clone() for name, value in whole.state_dict().items()}
        for optimizer in optimizers:
            optimizer.step()
        te.distributed.save_checkpoint(folder, 2 * sequence_parallel + 1, part)
        joined = te.TransformerLayer(HIDDEN, 16, 4, **options)
        te.distributed.load_checkpoint(folder, joined)
        for name, value in whole.state_dict().items():  # Muon orthogonalizes in BF16
            assert (joined.state_dict()[name] - value).norm() <= 2**-4 * (value - before[name]).norm(), name


def mixture_weights(layer):
    return [value for name, value in layer.layernorm_moe.moe.named_parameters() if name.endswith("weight")]


@each("hooked", [(), ("layernorm_moe",), ("layernorm_moe.moe.experts",)])
def test_a_transformer_layer_loads_trains_and_saves_as_one_process(device, hooked, tmp_path):
    on_ranks(2, compare_layers, device, hooked, tmp_path)


def dropping_paths(device):
    options = {"moe": MIXTURE, "hidden_dropout": 0.25, "attention_dropout": 0, "drop_path_rate": 0.5, "device": device}
    x, results = random((4, 16, HIDDEN), FP32, device), []
    for group in None, dist.group.WORLD:
        torch.manual_seed(1)
        layer = te.TransformerLayer(HIDDEN, 16, 4, tp_group=group, set_parallel_mode=True, **options)
        results.append({name: value for name, value in step(layer, x, x).items() if name in "xy"})
    assert 0 < (results[0]["y"] == x).all(2).all(0).sum() < 16
    assert_near(*results, FP32)


def test_ranks_drop_the_same_paths_and_values(device):
    on_ranks(2, dropping_paths, device)


def summed_by_the_trainer(device, hooked):
    whole, part = pair(device, sequence_parallel=True)
    hook_parts(part, hooked)
    marked = "router_weight", "shared_fc2_bias", "experts.fc2_bias"
    for name in marked:
        part.get_parameter(name).sequence_parallel = True
    x, dy = tokens(FP32, device)
    found = step(part, own(x), own(dy))
    assert_near(found | {name: summed(found[name]) for name in marked}, shares(step(whole, x, dy), True), FP32)


@each("hooked", [(), ("experts",)])
def test_a_trainer_may_sum_the_shared_gradients_itself(device, hooked):
    on_ranks(2, summed_by_the_trainer, device, hooked)


def costs(device):
    whole, part = pair(device)
    x, dy = tokens(FP32, device)
    with traffic() as calls:
        step(part, x, dy)
    assert calls == [("all_reduce", x.nbytes), ("all_reduce", 36 * 2 * 4), ("all_reduce", x.nbytes)]
    names = [each.name for each in te.explain(part, x.requires_grad_()) if each.backward]
    assert names[names.index("experts.fc1.wgrad") - 1] == "all_reduce"

    def flops(module, x):
        with FlopCounterMode(display=False) as counter:
            module(x)
        return counter.get_total_flops()

    assert 2 * flops(pair(device, sequence_parallel=True)[1], own(x)) == flops(whole, x)


def test_each_token_is_summed_once_in_each_pass(device):
    on_ranks(2, costs, device)


def with_whole_experts(device):
    whole, part = pair(device)
    part.experts = whole.experts
    x, _ = tokens(FP32, device)
    assert_near({"y": part(x)[0]}, {"y": whole(x)[0]}, FP32)


def test_experts_that_are_not_split_are_not_summed(device):
    on_ranks(2, with_whole_experts, device)


def grouped(device):
    modules = []
    for size in 1, 2:
        torch.manual_seed(1)
        modules.append(te.GroupedMLP(3, HIDDEN, 16, bias=True, tp_size=size, device=device))
        modules[-1].fc2_bias.data.fill_(1)
    modules[1].set_tensor_parallel_group(dist.group.WORLD)
    counts = torch.tensor([3, 0, 5], device=device)
    for _ in range(4):  # the last calls are prepared ones
        x = random((10, HIDDEN), FP32, device)
        expected, found = (checks.step(mlp, x, x, call=functools.partial(mlp, m_splits=counts)) for mlp in modules)
        assert_near(found, shares(expected, False), FP32)


def test_a_grouped_mlp_whose_group_comes_late(device):
    on_ranks(2, grouped, device)


def refusals(device):
    world, layer = dist.group.WORLD, functools.partial(te.TransformerLayer, HIDDEN, 16, 4, device=device)
    with pytest.raises(ValueError, match="ffn_hidden_size must be a multiple of the 2 ranks"):
        te.MoE(HIDDEN, 15, 4, tp_group=world, device=device)
    with pytest.raises(ValueError, match="shared_ffn_hidden_size must be a multiple of the 2 ranks"):
        te.MoE(HIDDEN, 16, 4, shared_ffn_hidden_size=15, tp_group=world, device=device)
    with pytest.raises(NotImplementedError, match="expert_group"):
        te.MoE(HIDDEN, 16, 4, tp_group=world, expert_group=world, device=device)
    with pytest.raises(ValueError, match="the layer's own arguments"):
        layer(moe=MIXTURE | {"tp_group": None}, tp_group=world, set_parallel_mode=True)
    with pytest.raises(RuntimeError, match="call set_tensor_parallel_group"):
        te.MoE(HIDDEN, 16, 4, tp_size=2, device=device)(torch.zeros(2, HIDDEN, device=device))
    shapes = {"x": (2, 8), "router.weight": (2, 8), "fc1.weight": (8, 8), "fc2.weight": (8, 8), "fc2.bias": (8,)}
    shapes |= {"experts.fc1.weight": (2, 8, 8), "experts.fc2.weight": (2, 8, 8)}
    group = {"tensor_parallel.group": 0, "tensor_parallel.ranks": 2, "tensor_parallel.rank": 0}
    inputs = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=r"every rank would add fc2\.bias"):
        run_op("moe", inputs, topk=1, activation="gelu", split_experts=1, **group)


def test_what_cannot_be_split_is_refused(device):
    on_ranks(2, refusals, device)
