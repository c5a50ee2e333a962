"""What a run of updates to a quantized weight stores, and how it resumes."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch import nn

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.optimizers import FusedAdam
from support.checks import BF16, FP32, assert_same, each, random
from support.update_runs import (
    ONE_ROUNDING,
    OPTIMIZERS,
    RECIPES,
    RESCALINGS,
    ROWS,
    SHAPE,
    adapted,
    distance,
    plain_copy,
    quantized_layer,
    values,
)


class Run:
    def __init__(self, recipe, dtype, device, kind=None):
        self.layer = quantized_layer(recipe, device, dtype)
        self.optimizer = kind and OPTIMIZERS[kind][0](self.layer.parameters())

    def go(self, numbers):
        """Even numbers are steps, and odd ones rescale."""
        weight, seen = self.layer.weight, []
        for number in numbers:
            torch.manual_seed(number)
            weight.grad = random(SHAPE, weight.dtype, weight.device)
            if number % 2:
                RESCALINGS["rows by copy"](weight)
            elif self.optimizer:
                self.optimizer.step()
            else:
                weight.data.sub_(weight.grad, alpha=3e-4)
            seen.append(values(weight))
        return seen


def through_a_file(run, resumed, folder):
    resumed.layer.load_state_dict(load(save(run.layer.state_dict())))
    if run.optimizer:
        resumed.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def through_a_checkpoint(run, resumed, folder):
    te.distributed.save_checkpoint(folder, 1, run.layer, run.optimizer)
    te.distributed.load_checkpoint(folder, resumed.layer, resumed.optimizer)


def in_place(run, resumed, folder):
    dcp.save(run.layer.state_dict(), checkpoint_id=folder, no_dist=True)
    dcp.load(resumed.layer.state_dict(), checkpoint_id=folder, no_dist=True)


def by_a_deep_copy(run, resumed, folder):
    resumed.layer = copy.deepcopy(run.layer)


@each("recipe", [*RECIPES, recipes.MXFP8BlockScaling, recipes.NVFP4BlockScaling])
@each("dtype", [FP32, BF16])
@each("route", [through_a_file, through_a_checkpoint, in_place, by_a_deep_copy])
def test_a_run_of_updates_resumes_bit_for_bit(device, recipe, dtype, route, tmp_path):
    run, resumed = (Run(recipe, dtype, device) for _ in range(2))
    last = run.go(range(3))[-1]
    route(run, resumed, tmp_path)
    assert_same(values(resumed.layer.weight), last)
    assert_same(resumed.go(range(3, 12)), run.go(range(3, 12)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("cut", [lambda w: [w.detach()], lambda w: [w[:, :ROWS].T, w[:, ROWS:]], lambda w: w.chunk(2)])
def test_a_checkpoint_of_32_bits_fills_views_of_an_entry_of_16(device, cut, tmp_path):
    saved, resumed = (quantized_layer(recipes.Float8BlockScaling, device, BF16).requires_grad_(False) for _ in range(2))
    saved.weight.data.add_(random(SHAPE, BF16, device, 1e-3)).add_(1e-4)
    stored, state = saved.state_dict()["weight"].clone(), resumed.state_dict()
    assert (stored.dtype, state["weight"].dtype) == (FP32, BF16)
    dcp.save({"pieces": list(cut(stored))}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"pieces": list(cut(state["weight"]))}, checkpoint_id=tmp_path, no_dist=True)
    resumed.load_state_dict(state)
    assert_same(resumed.state_dict()["weight"].clone(), stored)


STEPS = {
    "in place": lambda w: w.data.sub_(w.grad),
    "parameter": lambda w: w.sub_(w.grad),
    "foreach": lambda w: torch._foreach_sub_([w], [w.grad]),
    "view": lambda w: w[:20].sub_(w.grad[:20]),
    "assignment": lambda w: setattr(w, "data", w.data - w.grad),
    "large copy": lambda w: w.data.copy_(0.99 * w.data - 20 * w.grad),
    "decay": lambda w: w.data.mul_(0.998).sub_(w.grad),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each("recipe", [*RECIPES[:2], recipes.NVFP4BlockScaling])
@each("dtype", [FP32, BF16])
@each("way", STEPS)
@torch.no_grad()
def test_a_hand_written_optimizer_resumes_bit_for_bit_after_its_first_step(device, recipe, dtype, way, tmp_path):
    def go(run, number):
        torch.manual_seed(number)
        run.layer.weight.grad = random(SHAPE, dtype, device, 2e-4)
        STEPS[way](run.layer.weight)
        run.layer.zero_grad()
        return values(run.layer.weight)

    for route in through_a_file, through_a_checkpoint, in_place, by_a_deep_copy:
        run, resumed = (Run(recipe, dtype, device) for _ in range(2))
        go(run, 0)
        route(run, resumed, tmp_path / route.__name__)
        assert_same(*([go(each_run, number) for number in (1, 2, 3)] for each_run in (resumed, run)))


@each("dtype", [FP32, BF16])
@each("place", ["data", "entry"])
def test_an_average_by_lerp_resumes_bit_for_bit_after_one_update(device, dtype, place, tmp_path):
    run, resumed = (Run(recipes.Float8BlockScaling, dtype, device) for _ in range(2))
    target = random(SHAPE, dtype, device, 0.02)

    def go(each_run):
        average = each_run.layer.weight.data if place == "data" else each_run.layer.state_dict()["weight"]
        torch._foreach_lerp_([average], [target], 0.01)
        return values(each_run.layer.weight)

    go(run)
    through_a_file(run, resumed, tmp_path)
    assert_same(*([go(each_run) for _ in range(3)] for each_run in (resumed, run)))


@each("route", [through_a_file, by_a_deep_copy])
def test_an_average_that_is_saved_after_one_update_resumes_as_near_to_the_exact_one(device, route, tmp_path):
    run, resumed = (Run(recipes.Float8BlockScaling, FP32, device) for _ in range(2))
    exact, target = values(run.layer.weight), random(SHAPE, FP32, device, 0.02)
    for weight in exact, run.layer.weight.data:
        weight.copy_(weight.lerp(target, 0.01))
    route(run, resumed, tmp_path)
    for weight in [exact, run.layer.weight.data, resumed.layer.weight.data] * 20:
        weight.lerp_(target, 0.01)
    assert distance(resumed.layer.weight, exact) < 1.25 * ONE_ROUNDING
    assert route is through_a_file or torch.equal(values(resumed.layer.weight), values(run.layer.weight))


def assert_stores_what_it_uses(layer):
    entry = layer.state_dict()["weight"].clone()
    assert_same(entry, layer.weight.dequantize(dtype=entry.dtype).detach())
    return entry


@each("kind", ["lora", "dora", "ia3"])
@each("dtype", [FP32, BF16])
@each("safe", [False, True])
@each("trains", [False, True])
def test_the_state_dict_of_a_merged_weight_holds_the_values_in_use(device, kind, dtype, safe, trains):
    model, weight, _ = adapted(kind, dtype, 1e-2, 1, device)
    start = values(weight.requires_grad_(trains))
    model(random((4, 192), dtype, device)).sum().backward()
    model.zero_grad()
    layer = model.merge_and_unload(safe_merge=safe)[0]
    assert not torch.equal(values(layer.weight), start)
    assert_same(assert_stores_what_it_uses(layer).to(dtype), layer.weight.dequantize().detach())


@each("start", ["pissa", "olora"])
def test_an_adapter_that_is_cut_from_a_trainable_weight_leaves_no_unrounded_values(device, start):
    peft = pytest.importorskip("peft")
    model = te.convert(nn.Sequential(nn.Linear(192, 128, device=device)), fp8_weights=True).requires_grad_()
    layer, before = model[0], values(model[0].weight)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=start))
    assert not torch.equal(assert_stores_what_it_uses(layer), before)


@each("write", [nn.init.kaiming_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_, lambda w: w.data[0].zero_()])
def test_new_values_are_rounded_to_nearest_although_a_weight_has_a_gradient(device, write):
    layer = quantized_layer(recipes.Float8BlockScaling, device)
    layer.weight.grad = random(SHAPE, FP32, device)
    write(layer.weight)
    assert_stores_what_it_uses(layer)


def test_a_perturbation_along_the_gradient_is_taken_back_exactly(device):
    layer = quantized_layer(recipes.Float8BlockScaling, device)
    start, layer.weight.grad = values(layer.weight), random(SHAPE, FP32, device, 1e-3)
    layer.weight.data.add_(layer.weight.grad).sub_(layer.weight.grad)
    assert_same(assert_stores_what_it_uses(layer), start)


@each("recipe", RECIPES[:2])
@each("dtype", [FP32, BF16])
@each("kind", ["fused", "pytorch"])
@each("route", [through_a_file, through_a_checkpoint])
@each("stop", [3, 4])
def test_a_rescaled_run_resumes_bit_for_bit_before_or_after_the_write(
    device, recipe, dtype, kind, route, stop, tmp_path
):
    run, resumed = (Run(recipe, dtype, device, kind) for _ in range(2))
    run.go(range(stop))
    route(run, resumed, tmp_path)
    assert_same(resumed.go(range(stop, 9)), run.go(range(stop, 9)))


def test_pytorchs_optimizers_and_octavos_start_from_unrounded_values(device):
    for make_optimizer in FusedAdam, torch.optim.Adam:
        layer = quantized_layer(recipes.Float8BlockScaling, device)
        layer.weight.data.add_(1e-4).add_(1e-4)
        expected, optimizer = layer.state_dict()["weight"].clone(), make_optimizer(layer.parameters(), lr=0)
        layer.weight.grad = torch.ones_like(expected)
        optimizer.step()
        assert_same(optimizer.state[layer.weight]["master_param"], expected)


def test_a_state_dict_holds_unrounded_values_only_during_a_run(device):
    layer = quantized_layer(recipes.Float8BlockScaling, device)

    def is_decoded():
        return torch.equal(layer.state_dict()["weight"], values(layer.weight))

    layer.weight.data.add_(1e-4)
    assert is_decoded()
    expected = values(layer.weight) + 2e-4
    layer.weight.data.add_(1e-4).add_(1e-4)
    plain = plain_copy(layer)
    plain.load_state_dict(layer.state_dict())
    torch.testing.assert_close(plain.weight.detach(), expected, rtol=1e-6, atol=1e-9)
    layer.load_state_dict({"weight": random(SHAPE, FP32, device)})
    assert is_decoded()


def test_unrounded_values_do_not_outlive_a_write_to_the_codes(device):
    layer = quantized_layer(recipes.Float8BlockScaling, device)
    layer.weight.data.add_(1e-4).add_(1e-4)
    codes = layer.weight.rowwise.data  # as a replayed graph writes them
    codes.copy_(-codes.float())
    expected = values(layer.weight)
    assert distance(layer.weight.data.add_(1e-6), expected) < 0.01


def test_taking_an_update_back_keeps_a_later_write_to_the_codes(device):
    layer, change = quantized_layer(recipes.Float8BlockScaling, device), random(SHAPE, FP32, device, 1e-3)
    layer.weight.data.add_(change)
    codes = layer.weight.rowwise.data  # as a replayed graph writes them
    codes.copy_(-codes.float())
    expected = values(layer.weight) - change
    assert distance(layer.weight.data.sub_(change), expected) < ONE_ROUNDING


@each("kind", ["constant", "ternary"])
def test_a_checkpoint_whose_few_values_are_all_odd_is_rounded_to_nearest(device, kind):
    layer = quantized_layer(recipes.Float8BlockScaling, device)
    signs = torch.ones(SHAPE) if kind == "constant" else torch.randint(-1, 2, SHAPE)
    layer.load_state_dict({"weight": 0.1 * signs})
    assert_same(layer.state_dict()["weight"].cpu().clone(), 13 / 128 * signs)


def test_a_load_during_a_run_leaves_none_of_its_values(device):
    layer = quantized_layer(recipes.Float8BlockScaling, device, BF16)
    for _ in range(3):
        layer.weight.data.add_(random(SHAPE, BF16, device, 1e-3))
    loaded = (layer.state_dict()["weight"] + random(SHAPE, FP32, device, 1e-3)).bfloat16()
    layer.load_state_dict({"weight": loaded})
    assert_same(layer.state_dict()["weight"].bfloat16(), loaded)


def test_an_optimizer_of_plain_tensors_may_keep_any_state(device):
    class Counter(torch.optim.Optimizer):
        def step(self):
            for tensor in self.param_groups[0]["params"]:
                self.state[tensor] = self.state.get(tensor, 0) + 1

    quantized_layer(recipes.Float8BlockScaling, device).weight.detach()  # from here on optimizers are watched
    tensor = torch.zeros(3, requires_grad=True)
    optimizer = Counter([tensor], {})
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[tensor] == 2
