"""A converted model quantizes its frozen weights once, and gives the bits that it would without that."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._models import frozen_weights
from support import ranks
from support.checks import BF16, assert_same, each
from support.families import batch, family_model
from support.models import small_model

peft = pytest.importorskip("peft")

RECIPES = {
    "current": recipes.Float8CurrentScaling(),
    "row": recipes.Float8RowScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
    "plain-backward": recipes.Float8CurrentScaling(backward_override="high_precision"),
    "decoded-backward": recipes.Float8CurrentScaling(backward_override="dequantized"),
}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(frozen_weights, "_FEWEST_VALUES_ON_A_GPU", 0)
    monkeypatch.setattr(frozen_weights, "_MEMORY_SHARE", 100)


def adapted(device, recipe=RECIPES["current"], family="qwen3"):
    base = small_model(family, device, n_positions=32) if family == "gpt2" else family_model(family, device)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    return te.convert(peft.get_peft_model(base.to(BF16), config), recipe), batch("right", device) | {"use_cache": False}


def step(model, inputs):
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return loss.detach(), gradients


def kept(model):
    states = [state for module in model.modules() for state in getattr(module, "_scaling", ())]
    return [state.cached_weight for state in states if state.cached_weight is not None]


def warm(model, inputs):
    step(model, inputs)
    assert not kept(model)
    step(model, inputs)
    assert kept(model)


def assert_as_a_fresh_copy(model, inputs):
    assert_same(step(model, inputs), step(copy.deepcopy(model), inputs))


@each("recipe,family", [*((name, "qwen3") for name in RECIPES), ("current", "gpt2")])
def test_later_steps_cast_no_weight_and_give_the_same_bits(device, recipe, family):
    model, inputs = adapted(device, RECIPES[recipe], family)
    first = step(model, inputs)
    for _ in range(2):
        assert_same(step(model, inputs), first)
    assert len(kept(model)) == (7 if family == "gpt2" else 8)  # no gradient passes through its first
    casts = [each for each in te.explain(model, **inputs) if "weight." in each.name]
    assert all(recipe.endswith("backward") if each.backward else ".h.0.attn.c_attn" in each.module for each in casts)


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data[3, 5].fill_(2),
    "other data": lambda weight: setattr(weight, "data", weight.data.flip(0)),
    "two rows swapped": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "dlpack": lambda weight: torch.from_dlpack(weight)[-1, -1].fill_(2),
}


@each("write", WRITES)
def test_any_write_reaches_the_next_step(device, write):
    model, inputs = adapted(device)
    warm(model, inputs)
    before = step(model, inputs)
    WRITES[write](model.base_model.model.model.layers[0].self_attn.v_proj.base_layer.weight)
    assert_as_a_fresh_copy(model, inputs)
    assert not torch.equal(step(model, inputs)[0], before[0])


def test_adapters_that_are_merged_for_a_while_miss_a_pending_backward_pass(device):
    model, inputs = adapted(device)

    def gradients(model):
        loss, before = model(**inputs).loss, copy.deepcopy(model)
        model.merge_adapter()
        embedded = model.get_input_embeddings()(inputs["input_ids"]).requires_grad_()
        model(inputs_embeds=embedded, use_cache=False)
        model.unmerge_adapter()
        for parameter, exact in zip(model.parameters(), before.parameters(), strict=True):
            parameter.data.copy_(exact)  # merging rounds
        return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    fresh = copy.deepcopy(model)
    warm(model, inputs)
    assert_same(gradients(model), gradients(fresh))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_so_does_a_replayed_graphs():
    (model, inputs), graph = adapted("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight.mul_(2)
    warm(model, inputs)
    graph.replay()
    assert_as_a_fresh_copy(model, inputs)


def frozen_linear(device, recipe=RECIPES["current"]):
    model = te.convert(nn.Sequential(nn.Linear(32, 32, device=device)), recipe).requires_grad_(False)
    return model, torch.randn(4, 32, device=device, requires_grad=True)


@each("reentrant", [False, True])
def test_a_checkpoint_repeats_its_first_pass_whatever_came_between(device, reentrant):
    model, x = frozen_linear(device)
    call = functools.partial(checkpoint, lambda x: model(x).sin(), x, use_reentrant=reentrant)
    with FlopCounterMode(display=False):
        results = [call()]
    results += [call() for _ in range(3)]
    gradients = []
    for result in results:
        result.sum().backward()
        gradients.append(x.grad)
        x.grad = None
        if len(gradients) == 3:
            assert kept(model)
            model[0]._scaling[0].cached_weight = None
    assert_same(gradients[1:], gradients[:1] * 3)


@each("end", ["moved", "thawed", "unconverted"])
def test_the_copies_go_with_their_reason(device, end):
    model, x = frozen_linear(device)
    for _ in range(2):
        model(x)
    copies = weakref.ref(kept(model)[0])
    if end == "moved":
        model.to(BF16)
    elif end == "thawed":
        model.requires_grad_()(x)
    else:
        te.unconvert(model)
    gc.collect()
    assert copies() is None


@each("reason", ["delayed", "no gradient", "offloaded"])
def test_nothing_is_kept(device, reason):
    model, x = frozen_linear(device, recipes.DelayedScaling() if reason == "delayed" else RECIPES["current"])
    for _ in range(3):
        if reason == "offloaded":
            model[0].weight.data = model[0].weight.clone()
        model(x.detach() if reason == "no gradient" else x)
    assert not kept(model)


def test_only_what_fits_is_kept(device, monkeypatch):
    assert 0 < frozen_weights._memory(torch.empty(1, device=device).device)[0] < 2**40
    gc.collect()
    others = sum(each.kept_bytes or 0 for each in frozen_weights._weights.values() if each.device.type == device)
    monkeypatch.setattr(frozen_weights, "_MEMORY_SHARE", 0.5)
    monkeypatch.setattr(frozen_weights, "_memory", lambda _: (1000, 2 * (1000 + others + 5000)))
    pairs = [frozen_linear(device) for _ in range(3)]
    for model, x in pairs * 3:
        model(x)
    assert [len(kept(model)) for model, _ in pairs] == [1, 1, 0]


def sharded_steps(device):
    frozen_weights._FEWEST_VALUES_ON_A_GPU, frozen_weights._MEMORY_SHARE = 0, 100
    model, x = frozen_linear(device)
    fully_shard(model, mesh=dist.init_device_mesh(torch.device(device).type, (2,)))
    for _ in range(3):
        model(x).sum().backward()
    assert not kept(model)


def test_a_sharded_weight_has_no_whole_copy(device):
    ranks.run(2, sharded_steps, device)
