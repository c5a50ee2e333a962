"""A program that keeps writing to a quantized weight ends one rounding away from the same program on a plain one."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.optimizers import FusedAdam, FusedSGD
from support.checks import BF16, FP32, assert_same, each, random

SHAPE = ROWS, COLUMNS = 48, 128
RECIPES = [recipes.Float8CurrentScaling, recipes.Float8BlockScaling, recipes.Float8RowScaling]
ONE_ROUNDING = 0.04  # of E4M3, to either neighbour. To the nearer one it is 0.027.


def quantized_layer(recipe, device, dtype=FP32):
    with te.quantized_model_init(recipe=recipe()):
        return te.Linear(COLUMNS, ROWS, bias=False, params_dtype=dtype, device=device)


def plain_copy(layer, dtype=FP32):
    plain = nn.Linear(COLUMNS, ROWS, bias=False, dtype=dtype, device=layer.weight.device)
    plain.weight.data.copy_(values(layer.weight))
    return plain


def values(weight):
    return (weight.dequantize(dtype=FP32) if isinstance(weight, te.QuantizedTensor) else weight.float()).detach()


def distance(found, expected):
    return float((values(found) - values(expected)).norm() / values(expected).norm())


def ramp(size, device, height):
    return 1 + torch.linspace(-height, height / 2, size, device=device)


def by_rows(w):
    for rows in w.data.chunk(3):
        rows.mul_(0.998)


RESCALINGS = {
    "decay": lambda w: w.data.mul_(0.999),
    "rows": lambda w: w.data.mul_(ramp(ROWS, w.device, 2e-3)[:, None]),
    "rows by copy": lambda w: w.data.copy_(w.data * ramp(ROWS, w.device, 2e-3)[:, None]),
    "columns by assignment": lambda w: setattr(w, "data", w.data * ramp(COLUMNS, w.device, 2e-3)),
    "views": by_rows,
    "clone": lambda w: setattr(w, "data", w.data.clone().mul_(0.999)),
    "foreach": lambda w: torch._foreach_mul_([w.data], 0.999),
    "clamp": lambda w: w.data.clamp_(-0.05, 0.05),
    "far and back": lambda w: w.data.copy_(w.data * ramp(ROWS, w.device, 0.4)[:, None]).div_(
        ramp(ROWS, w.device, 0.4)[:, None]
    ),
}
NORMALIZATIONS = {
    "in place": lambda w: w.data.div_(4 * w.data.norm(dim=1, keepdim=True)),
    "copy": lambda w: w.data.copy_(nn.functional.normalize(w.data.float(), dim=1) / 4),
    "renorm": lambda w: w.data.renorm_(2, 0, 0.25),
}
OPTIMIZERS = {
    "fused": (partial(FusedAdam, lr=1e-4), partial(torch.optim.Adam, lr=1e-4)),
    "sgd": (partial(FusedSGD, lr=1e-4), partial(torch.optim.SGD, lr=1e-4)),
    "pytorch": (partial(torch.optim.Adam, lr=1e-4),) * 2,
}


def trained(weight, make_optimizer, write, gradient, steps=30):
    optimizer = make_optimizer([weight])
    for _ in range(steps):
        weight.grad = gradient.clone()
        optimizer.step()
        write(weight)
    optimizer.step()
    return optimizer.state[weight].get("master_param", weight).detach()


@each("recipe", RECIPES)
@each("kind", OPTIMIZERS)
@each("name", RESCALINGS)
def test_a_write_between_steps_loses_nothing_of_the_master(device, recipe, kind, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, (ours, theirs) = plain_copy(layer), OPTIMIZERS[kind]
    master = trained(layer.weight, ours, RESCALINGS[name], gradient)
    assert distance(master, trained(plain.weight, theirs, RESCALINGS[name], gradient)) < 1e-4
    assert distance(layer.weight, plain.weight) < ONE_ROUNDING


@each("recipe", RECIPES)
@each("kind", ["fused", "pytorch"])
@each("name", NORMALIZATIONS)
def test_rows_that_are_normalized_between_steps_keep_their_directions(device, recipe, kind, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, (ours, theirs) = plain_copy(layer), OPTIMIZERS[kind]
    found = trained(layer.weight, ours, NORMALIZATIONS[name], gradient)
    expected = trained(plain.weight, theirs, NORMALIZATIONS[name], gradient)
    # The program reads the norms of the rounded rows. The steps come to 14% of the weight.
    assert distance(found, expected) < 0.01
    assert distance(*(nn.functional.normalize(each_weight) for each_weight in (found, expected))) < 1e-3


def put_back_by_assignment(w):
    before = w.data.clone()
    w.data.add_(w.grad, alpha=1e-3)
    w.data = before


def put_back_by_copy(w):
    before = w.dequantize().detach()
    w.data.add_(w.grad, alpha=1e-3).copy_(before)


def swapped(w):
    before = w.data.clone()
    w.data.copy_(w.data + 1e-4).copy_(before)


@each("recipe", RECIPES[:2])
@each("kind", ["fused", "pytorch"])
@each("write", [put_back_by_assignment, put_back_by_copy, swapped])
def test_a_weight_that_is_changed_and_put_back_keeps_its_master(device, recipe, kind, write):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    twin, make_optimizer = copy.deepcopy(layer), OPTIMIZERS[kind][0]
    found = trained(layer.weight, make_optimizer, write, gradient, 10)
    assert distance(found, trained(twin.weight, make_optimizer, lambda _: None, gradient, 10)) < 1e-5


def replayed(weight, make_optimizer, write, gradient, steps):
    """As `trained`. On the CPU a replay is a step that may ask the host as little as a capture may."""
    optimizer, weight.grad = make_optimizer([weight]), gradient.clone()
    optimizer.step()
    if weight.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
    for step in range(steps):
        if step:
            write(weight)
        if weight.is_cuda:
            graph.replay()
        else:
            with mock.patch.object(te.QuantizedTensor, "_is_capturing", return_value=True):
                optimizer.step()
    return optimizer.state[weight]["master_param"]


def perturbed_twice(w):
    before = w.data.clone()
    w.data.add_(w.grad, alpha=1e-3).sub_(w.grad, alpha=2e-3).copy_(before)


BETWEEN_REPLAYS = {name: RESCALINGS[name] for name in ("decay", "rows by copy", "clamp")} | {
    "clone": lambda w: w.data.copy_(w.data.clone().mul_(0.999)),
    "put back": perturbed_twice,
    "put back decoded": put_back_by_copy,
}


@each("recipe", RECIPES[:2])
@each("make_optimizer", [partial(FusedAdam, capturable=True), FusedSGD])
@each("name", BETWEEN_REPLAYS)
def test_a_write_between_replays_loses_nothing_of_the_master(device, recipe, make_optimizer, name):
    layer, gradient = quantized_layer(recipe, device), random(SHAPE, FP32, device)
    plain, write = plain_copy(layer), BETWEEN_REPLAYS[name]
    found = replayed(layer.weight, partial(make_optimizer, lr=2e-5), write, gradient, 12)
    optimizer = (torch.optim.SGD if make_optimizer is FusedSGD else torch.optim.Adam)(plain.parameters(), lr=2e-5)
    plain.weight.grad = gradient
    for step in range(13):
        if step > 1 and not name.startswith("put back"):
            write(plain.weight)
        optimizer.step()
    assert distance(found, plain.weight) < 1e-4


@each("recipe", [*RECIPES[:2], recipes.NVFP4BlockScaling])
@each("write", [torch.Tensor.mul_, lambda w, mask: w.copy_(w * mask), lambda w, mask: w.masked_fill_(~mask, 0)])
def test_a_mask_between_steps_leaves_zeros(device, recipe, write):
    weight, mask = quantized_layer(recipe, device).weight, random(SHAPE, FP32, device) > 0

    def prune(weight):
        write(weight.data, mask)
        assert not values(weight)[~mask].any()

    trained(weight, OPTIMIZERS["fused"][0], prune, random(SHAPE, FP32, device), 10)


PRUNINGS = {
    "fill": lambda w, mask: w.masked_fill_(mask, 0),
    "copy": lambda w, mask: w.copy_(w * ~mask),
    "difference": lambda w, mask: w.sub_(w * mask),
}


@each("recipe", [recipes.Float8BlockScaling, recipes.NVFP4BlockScaling])
@each("source", ["updates", "fused", "pytorch"])
@each("way", PRUNINGS)
def test_what_was_rounded_away_does_not_come_back_where_a_weight_is_pruned(device, recipe, source, way):
    weight, mask = quantized_layer(recipe, device).weight, random(SHAPE, FP32, device) > 0
    mask[:16] = True
    optimizer = None if source == "updates" else OPTIMIZERS[source][0]([weight], lr=1e-3)
    for _ in range(3):
        weight.grad = random(SHAPE, FP32, device)
        optimizer.step() if optimizer else weight.data.add_(weight.grad, alpha=1e-3)
    PRUNINGS[way](weight.data, mask)
    assert not values(weight)[mask].any()
    if optimizer:
        optimizer.param_groups[0]["lr"] = 0
        optimizer.step()
        assert not values(weight)[mask].any()


def by_loading(average, new, decay):
    average.load_state_dict({"weight": decay * average.state_dict()["weight"] + (1 - decay) * new})


AVERAGES = {
    "copy": lambda m, new, decay: m.weight.data.copy_(decay * m.weight.data + (1 - decay) * new),
    "assignment": lambda m, new, decay: setattr(m.weight, "data", decay * m.weight.data + (1 - decay) * new),
    "lerp": lambda m, new, decay: m.weight.data.lerp_(new, 1 - decay),
    "entry": lambda m, new, decay: (v := m.state_dict()["weight"]).copy_(decay * v + (1 - decay) * new),
    "load": by_loading,
}


@each("recipe", RECIPES[:2])
@each("dtype", [FP32, BF16])
@each("way", AVERAGES)
@each("decay,pace", [(0.99, 1e-3), (0.9, 4e-3), (0.7, 4e-3)])
def test_a_moving_average_is_one_rounding_from_a_plain_one(device, recipe, dtype, way, decay, pace):
    layer = quantized_layer(recipe, device, dtype).requires_grad_(False)
    exact, narrow, walk = plain_copy(layer), plain_copy(layer, dtype), values(layer.weight)
    for _ in range(60):
        walk += random(SHAPE, FP32, device, pace)
        for model in layer, exact, narrow:
            AVERAGES[way](model, walk.to(dtype).to(model.weight.dtype), decay)
    # What the program's own BF16 arithmetic loses, it loses on any weight.
    assert distance(layer.weight, exact.weight) < ONE_ROUNDING + distance(narrow.weight, exact.weight)


@each("dtype", [FP32, BF16])
def test_an_average_of_a_list_with_plain_tensors_is_that_of_the_weight_alone(device, dtype):
    layer = quantized_layer(recipes.Float8BlockScaling, device, dtype).requires_grad_(False)
    alone, exact, target = copy.deepcopy(layer), values(layer.weight), random(SHAPE, dtype, device, 0.02)
    norm, expected, ones = (torch.full((8,), value, device=device) for value in (0.0, 0.0, 1.0))
    for _ in range(60):
        get_ema_multi_avg_fn(0.999)([layer.weight, norm], [target, ones], None)
        for average, new in (alone.weight, target), (exact, target.float()), (expected, ones):
            average.lerp_(new, 1 - 0.999)
    assert_same([values(layer.weight), norm], [values(alone.weight), expected])
    assert distance(layer.state_dict()["weight"], exact) < 1e-4


LERPS = {
    "method": lambda average, new: average.lerp_(new, 1 / 32),
    "tensor weight": lambda average, new: average.lerp_(new, torch.full_like(new, 1 / 32)),
    "list": lambda average, new: torch._foreach_lerp_([average], [new], 1 / 32),
    "list of weights": lambda average, new: torch._foreach_lerp_([average], [new], [1 / 32]),
}


@each("way", LERPS)
@each("quantized", ["average", "model", "both"])
def test_state_dicts_in_bf16_are_averaged_though_their_entries_are_in_fp32(device, way, quantized):
    average, model = (quantized_layer(recipes.Float8BlockScaling, device, BF16) for _ in range(2))
    average = plain_copy(average, BF16) if quantized == "model" else average.requires_grad_(False)
    model = plain_copy(model, BF16) if quantized == "average" else model
    exact = values(average.weight)
    for _ in range(4):
        LERPS[way](average.state_dict()["weight"], model.state_dict()["weight"])
        exact.lerp_(values(model.weight), 1 / 32)
    assert distance(average.weight, exact) < ONE_ROUNDING


def test_lerp_with_an_entry_in_fp32_has_the_dtype_of_its_start(device):
    entry = quantized_layer(recipes.Float8BlockScaling, device, BF16).state_dict()["weight"]
    other, weight = random(SHAPE, BF16, device, 0.02), torch.tensor(0.001)
    assert_same(entry.lerp(other, weight), entry.clone().lerp(other.float(), weight))
    assert_same(other.lerp(entry, weight), other.lerp(entry.clone().to(BF16), weight))


WITHOUT_PROMOTION = {
    "addmm": lambda w, new, rows: w.addmm_(new[:, :4], new[:4], alpha=8),
    "index_add": lambda w, new, rows: w.index_add_(0, rows, new[rows]),
    "index_copy": lambda w, new, rows: w.index_copy_(0, rows, new[rows]),
    "index_put": lambda w, new, rows: w.__setitem__(rows, new[rows]),
    "scatter": lambda w, new, rows: w.scatter_(0, rows[:, None].expand(-1, COLUMNS), new),
    "masked_scatter": lambda w, new, rows: w.masked_scatter_(new > 0, new),
}


@each("way", WITHOUT_PROMOTION)
def test_an_entry_in_fp32_takes_operands_of_its_weights_dtype(device, way):
    layer = quantized_layer(recipes.Float8BlockScaling, device, BF16)
    plain, new = plain_copy(layer, BF16), random(SHAPE, BF16, device, 0.02)
    for model in layer, plain:
        WITHOUT_PROMOTION[way](model.state_dict()["weight"], new, torch.arange(0, ROWS, 2, device=device))
    assert distance(layer.weight, plain.weight) < ONE_ROUNDING


@each("dtype", [FP32, BF16])
@each("name,make", [("avg_fn", lambda _: None), ("avg_fn", get_ema_avg_fn), ("multi_avg_fn", get_ema_multi_avg_fn)])
def test_averaged_model_averages_quantized_weights(device, dtype, name, make):
    options = {name: make(0.9)}
    layer = quantized_layer(recipes.Float8BlockScaling, device, dtype)
    walk = values(layer.weight)
    ours, exact, narrow = (
        AveragedModel(each_layer, **options) for each_layer in (layer, plain_copy(layer), plain_copy(layer, dtype))
    )
    for _ in range(60):
        walk += random(SHAPE, FP32, device, 2e-3)
        layer.weight.data.copy_(layer.weight.quantizer(walk))
        for average, model in (ours, layer), (exact, plain_copy(layer)), (narrow, plain_copy(layer, dtype)):
            average.update_parameters(model)
    found, expected = ours.module.weight, exact.module.weight
    assert distance(found, expected) < ONE_ROUNDING + distance(narrow.module.weight, expected)


@each("recipe", RECIPES[:2])
@each("pace", [1e-4, 1e-3, 3e-3])
@each("source", ["the weight", "a master"])
def test_steps_that_are_copied_in_add_up_whatever_they_were_computed_from(device, recipe, pace, source):
    weight = quantized_layer(recipe, device).weight.data
    master = values(weight)
    for _ in range(40):
        step = random(SHAPE, FP32, device, pace)
        master += step
        weight.copy_(weight + step if source == "the weight" else master)
    assert distance(weight, master) < 1.25 * ONE_ROUNDING  # the errors of the first two writes stay


def adapted(kind, dtype, size, count, device, recipe=None):
    peft = pytest.importorskip("peft")
    model = te.convert(nn.Sequential(nn.Linear(192, 128, dtype=dtype, device=device)), fp8_weights=True)
    if recipe:
        with te.quantized_model_init(recipe=recipe()):
            model[0].weight = te.Linear(192, 128, params_dtype=dtype, device=device).weight
    config = {
        "lora": partial(peft.LoraConfig, target_modules=["0"]),
        "dora": partial(peft.LoraConfig, target_modules=["0"], use_dora=True),
        "ia3": partial(peft.IA3Config, target_modules=["0"], feedforward_modules=[]),
        "ia3 of inputs": partial(peft.IA3Config, target_modules=["0"], feedforward_modules=["0"]),
    }[kind]
    weight, names = model[0].weight, [f"adapter{number}" for number in range(count)]
    model = peft.get_peft_model(model, config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    for name, parameter in model.named_parameters():
        if "adapter" in name:
            parameter.data += random(parameter.shape, parameter.dtype, device, size)
    return model, weight, names


@pytest.mark.filterwarnings("ignore:Unmerge result can be inaccurate")
@each("kind", ["lora", "dora", "ia3", "ia3 of inputs"])
@each("dtype", [FP32, BF16])
@each("size,count", [(1e-3, 1), (1e-2, 1), (0.1, 1), (1e-2, 2)])
@each("safe", [False, True])
def test_unmerging_gives_the_same_weight_back(device, kind, dtype, size, count, safe):
    model, weight, names = adapted(kind, dtype, size, count, device)
    start = values(weight)
    for _ in range(3):
        model.merge_adapter(names, safe_merge=safe)
        assert size < 1e-2 or not torch.equal(values(weight), start)
        model.unmerge_adapter()
        assert_same(values(weight), start)


@pytest.mark.filterwarnings("ignore:Unmerge result can be inaccurate", "ignore:Already following adapters")
@each("kind,size", [("lora", 3), ("dora", 1), ("dora", 3), ("ia3", 0.1), ("ia3", 1), ("ia3 of inputs", 1)])
@each("recipe", [None, recipes.NVFP4BlockScaling])
@each("dtype", [FP32, BF16])
def test_unmerging_gives_a_weight_back_of_which_the_merge_left_little(device, kind, size, recipe, dtype):
    model, weight, names = adapted(kind, dtype, size, 2, device, recipe)
    start = values(weight)
    for name in names:
        model.merge_adapter([name])
    assert distance(weight, start) > 0.05
    model.unmerge_adapter()
    assert_same(values(weight), start)


def test_unmerging_keeps_what_was_written_since_the_merge(device):
    model, weight, names = adapted("lora", FP32, 1e-2, 1, device)
    start = values(weight)
    model.merge_adapter(names)
    weight.data[:8] += 0.1
    model.unmerge_adapter()
    start[:8] += 0.1
    assert distance(weight, start) < 1.5 * ONE_ROUNDING


def test_unmerging_keeps_a_permutation_since_the_merge(device):
    model, weight, names = adapted("lora", FP32, 1e-3, 1, device)
    start = values(weight)
    model.merge_adapter(names)
    weight.data.copy_(values(weight).flip(0))
    model.unmerge_adapter()
    assert distance(weight, start.flip(0)) < 1.5 * ONE_ROUNDING


@each("write", [lambda w, change: w.add_(change), lambda w, change: w.copy_(w + change)])
@each("rest", ["share", "other"])
def test_a_write_that_takes_back_only_most_of_an_update_keeps_the_rest(device, write, rest):
    layer, change = quantized_layer(recipes.Float8BlockScaling, device), random(SHAPE, FP32, device, 1e-3)
    left = 0.05 * (change if rest == "share" else random(SHAPE, FP32, device, 1e-3))
    start = values(layer.weight)
    write(layer.weight.data, change)
    write(layer.weight.data, left - change)
    assert not torch.equal(values(layer.weight), start)


def test_later_small_updates_are_kept_like_the_first(device):
    with te.quantized_model_init(recipe=recipes.Float8BlockScaling()):
        weight = te.Linear(512, 512, device=device).weight.data
    for _ in range(3):
        start, change = values(weight), random(weight.shape, FP32, device, 1e-4)
        assert abs(((values(weight.add_(change)) - start) * change).sum() / change.square().sum() - 1) < 0.05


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
