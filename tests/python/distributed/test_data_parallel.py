"""DDP and FSDP2, on real processes."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, FP32, LLAMA, NO_DROPOUT, assert_same, each, quantized, random, randomize, step
from support.parallel_checks import RECIPES, assert_near, each_size, mesh_of, needs_recent_fsdp, on_ranks, own, traffic

WEIGHTS = RECIPES | {
    "blocks of a row": recipes.Float8BlockScaling(w_block_scaling_dim=1),
    "mxfp8 squares": recipes.MXFP8BlockScaling(enable_2d_quantization=True),
    "nvfp4 rows": recipes.NVFP4BlockScaling(disable_stochastic_rounding=True, disable_2d_quantization=True),
}


def sharded(module, device, **options):
    return fully_shard(module, mesh=mesh_of(device, dp=dist.get_world_size()), **options)


def whole_gradients(results):
    """DTensor's own all-gather does not take a GPU's tensors through gloo."""

    def whole(value):
        if not hasattr(value, "to_local"):
            return value
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, value.to_local().cpu())
        return torch.cat(parts).to(value.device)

    return {name: whole(value) for name, value in results.items()}


def compare_shards(device, name):
    recipe = WEIGHTS[name]
    for rows, columns in (10, 64), (2, 64), (300, 136), (128 * dist.get_world_size(), 128):
        whole = nn.Sequential(te.Linear(columns, rows, device=device))
        with torch.no_grad():
            whole[0].weight *= torch.logspace(0, 2, rows, device=device)[:, None]  # each rank has another amax
        part = copy.deepcopy(whole)
        sharded(part[0], device)
        sharded(part, device)
        if recipe is not None:
            assert te.distributed.gather_weights_quantized(part, recipe) == []
            with te.quantized_model_init(recipe=recipe):
                stored = nn.Sequential(te.Linear(columns, rows, device=device))
        for _ in range(2):  # the second all-gather fills the tensors of the first
            x, dy = random((32, columns), FP32, device), random((32, rows), FP32, device)
            if recipe is not None:
                for target, source in zip(stored.parameters(), whole.parameters(), strict=True):
                    target.detach().copy_(source.detach())
            actual = whole_gradients(step(part, x, dy, recipe))
            expected = step(whole if recipe is None else stored, x, dy, recipe)
            assert_same([actual["y"], actual["x"]], [expected["y"], expected["x"]])
            assert_near(actual, expected, FP32)
            with torch.no_grad():
                for parameter in (*whole.parameters(), *part.parameters()):
                    parameter *= -1.7


@each(
    "size,recipe",
    [(2, name) for name in WEIGHTS] + [(3, name) for name in RECIPES] + [(4, "plain"), (4, "current"), (4, "nvfp4")],
)
@needs_recent_fsdp
def test_uneven_and_empty_shards_are_gathered_to_the_bits_of_one_device(device, size, recipe):
    on_ranks(size, compare_shards, device, recipe)


def gathered_bytes(device, name):
    layer = te.TransformerLayer(256, 256, 4, device=device, **LLAMA, **NO_DROPOUT)
    sharded(layer, device, mp_policy=MixedPrecisionPolicy(BF16, FP32))
    if RECIPES[name]:
        te.distributed.gather_weights_quantized(layer, RECIPES[name])
    with traffic() as calls, quantized(RECIPES[name]):
        layer(random((1, 4, 256), BF16, device))
    return sum(count for _, count in calls)


@each("recipe", list(RECIPES)[1:])
@needs_recent_fsdp
def test_an_all_gather_of_codes_moves_half_the_bytes(device, recipe):
    (plain, _), (codes, _) = (on_ranks(2, gathered_bytes, device, name) for name in ("plain", recipe))
    assert plain == 2 * (256 * 256 * 6 + 2 * 256)
    assert codes <= 0.53 * plain


def from_meta(device):
    def build(device):
        torch.manual_seed(1)
        return te.TransformerLayer(20, 10, 2, device=device, **NO_DROPOUT)

    expected = build(device).state_dict()
    for emptied in (True, False):
        layer = sharded(build("meta"), device)
        if emptied:
            layer.to_empty(device=device)
        layer.reset_parameters()
        assert_same(whole_gradients(layer.state_dict()), dict(expected))
        left = te.distributed.gather_weights_quantized(layer)
        assert left == [f"self_attention.layernorm_qkv.{name}_weight" for name in ("query", "key", "value")]
        x = random((4, 2, 20), FP32, device)
        assert_near(whole_gradients(step(layer, x, x, "current")), step(build(device), x, x, "current"), FP32)
    with pytest.raises(ValueError, match="sharded by fully_shard"):
        te.distributed.gather_weights_quantized(build(device))
    with pytest.raises(ValueError, match="got 'meta'"):
        te.distributed.gather_weights_quantized(sharded(build("meta"), device))


@each_size
@needs_recent_fsdp
def test_a_model_from_the_meta_device_is_that_of_one_process(device, size):
    on_ranks(size, from_meta, device)


def sharded_parts(device):
    """A part's parameters are freed when it returns, and with them a bias that is not a copy."""
    x, dy = random((2, 4, 2, 32), FP32, device)
    whole = randomize(te.TransformerLayer(32, 32, 4, device=device, **NO_DROPOUT))
    for names in ("self_attention", "layernorm_mlp"), ("self_attention.layernorm_qkv", "self_attention.proj"):
        layer = copy.deepcopy(whole)
        for name in *names, "":
            sharded(layer.get_submodule(name), device)
        for _ in range(2):
            assert_near(whole_gradients(step(layer, x, dy)), step(whole, x, dy), FP32)
    grouped = randomize(te.GroupedLinear(2, 32, 32, return_bias=True, device=device))
    expected = grouped(x[:, 0], [1, 3])
    sharded(grouped, device, reshard_after_forward=True)
    assert_same(grouped(x[:, 0], [1, 3]), expected)


@needs_recent_fsdp
def test_the_parts_of_a_layer_can_be_sharded_on_their_own(device):
    on_ranks(2, sharded_parts, device)


def variants(device):
    """Replicas of shards, weights that stay gathered, a recomputed layer, and a model that was built quantized."""
    x, dy = random((4, 2, 32), FP32, device), random((4, 2, 32), FP32, device)
    for reshard in (True, False):
        with te.quantized_model_init():
            layer = te.TransformerLayer(32, 32, 4, device=device, **LLAMA, **NO_DROPOUT)
        expected = step(layer, x, dy, "current")
        layer.zero_grad()
        fully_shard(layer, mesh=mesh_of(device, replicas=2, shards=2), reshard_after_forward=reshard)
        te.distributed.gather_weights_quantized(layer)
        actual = step(layer, x, dy, "current", functools.partial(te.checkpoint, layer, use_reentrant=False))
        group = mesh_of(device, replicas=2, shards=2).get_group("shards")
        assert_near(
            {name: value if name in "xy" else value.to_local() for name, value in actual.items()},
            {name: value if name in "xy" else own(value, 0, group) for name, value in expected.items()},
            FP32,
        )


@needs_recent_fsdp
def test_the_options_of_fsdp(device):
    on_ranks(4, variants, device)


def replicas(device):
    for recipe in RECIPES.values():
        for stored in (False, recipe is not None):
            with te.quantized_model_init(stored, recipe):
                alone = te.LayerNormMLP(32, 32, device=device)
            model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
            x, dy = (random((16 * dist.get_world_size(), 32), FP32, device) for _ in range(2))
            actual = step(model, own(x), own(dy), recipe)
            parts = [step(copy.deepcopy(alone), *pair, recipe) for pair in zip(x.split(16), dy.split(16), strict=True)]
            expected = {
                f"module.{name}": sum(part[name] for part in parts) / len(parts) for name, _ in alone.named_parameters()
            }
            assert_near(actual, expected | {name: parts[dist.get_rank()][name] for name in "xy"}, FP32)


@each("size", [2, 3])
def test_ddp_averages_the_ranks_gradients_under_every_recipe(device, size):
    on_ranks(size, replicas, device)


def scales(device, group, reduce_amax):
    layer = te.Linear(8, 8, device=device)
    recipe = recipes.DelayedScaling(amax_history_len=2, reduce_amax=reduce_amax)
    size = 2.0 ** dist.get_rank()
    with te.autocast(recipe=recipe, amax_reduction_group=dist.group.WORLD if group else None):
        y = layer(torch.full((4, 8), size, device=device))
    y.backward(torch.full_like(y, 1 / size))
    return layer._scaling[0].tensor[0, ::2].tolist()


@each("group,reduce_amax", [(True, True), (True, False), (False, True)])
def test_amaxes_are_reduced_on_the_named_group_alone(device, group, reduce_amax):
    expected = [[224, 57344]] * 2 if group and reduce_amax else [[448, 57344], [224, 2 * 57344]]
    assert on_ranks(2, scales, device, group, reduce_amax) == expected


def going_apart(device):
    layers = [te.Linear(8, 8, device=device) for _ in range(3)]
    x = torch.ones(4, 8, device=device)
    with traffic() as calls:
        for recipe in RECIPES.values():
            with quantized(recipe):
                y = nn.Sequential(*layers[: 1 + 2 * dist.get_rank()])(x)
            y.sum().backward()
        if dist.get_rank() == 0:
            with torch.no_grad(), te.autocast(recipe=RECIPES["delayed"], amax_reduction_group=dist.group.WORLD):
                layers[0](x)
    return calls


def test_ranks_may_run_different_layers_and_validate_alone(device):
    assert on_ranks(2, going_apart, device) == [[], []]


def delay_weight_gradients(device, wrapper):
    layer = te.Linear(16, 16, delay_wgrad_compute=True, device=device)
    model = sharded(layer, device) if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(layer)
    x = random((4, 16), FP32, device)
    with torch.no_grad():
        assert model(x).isfinite().all()
    with pytest.raises(NotImplementedError, match="would miss the gradients"):
        model(x)


@each("wrapper", ["ddp", "fsdp"])
def test_weight_gradients_that_would_not_be_reduced_are_refused(device, wrapper):
    on_ranks(2, delay_weight_gradients, device, wrapper)
