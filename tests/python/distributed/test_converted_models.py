"""Converted models under FSDP2 and DTensor's tensor parallelism, converted before or after, on real processes."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling
from support import ranks
from support.checks import BF16, FP32, assert_same, each
from support.models import converted_copy, relative_error, small_model, tokens
from support.parallel_checks import assert_near, mesh_of, needs_recent_fsdp, on_ranks, own, traffic

pytestmark = needs_recent_fsdp
RECIPE = Float8CurrentScaling()


def sharded(model, device, parts=(), **options):
    for module in *parts, model:
        fully_shard(module, mesh=mesh_of(device, dp=dist.get_world_size()), **options)
    return model


def sharded_llama(model, device):
    return sharded(model, device, model.model.layers)


def results(model, ids, part):
    """Every rank has the same batch, so the mean of their gradients is that of one process."""
    model.zero_grad()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: part(each.grad) for name, each in model.named_parameters()}


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def convert_and_shard(device):
    original, ids = small_model("llama", device), tokens(device)
    expected = results(converted_copy(original, RECIPE), ids, own)
    before = sharded_llama(converted_copy(original, RECIPE), device)
    after = te.convert(sharded_llama(copy.deepcopy(original), device), RECIPE)
    assert after.conversion_report == before.conversion_report
    after.train().gradient_checkpointing_enable()
    for model in before, after:
        assert isinstance(model.model.layers[0], FSDPModule)
        assert_near(results(model, ids, DTensor.to_local), expected, FP32)
        assert_near(results(te.unconvert(model), ids, DTensor.to_local), results(original, ids, own), FP32)


def test_converting_before_and_after_fully_shard(device):
    on_ranks(2, convert_and_shard, device)


def continue_over_the_default_cache(device):
    original, ids, found = small_model("llama", device).train(), tokens(device), []
    for model, part in (sharded_llama(converted_copy(original), device), DTensor.to_local), (original, own):
        logits, cache = model(ids[:, :8], return_dict=False)
        (logits.mean() + model(ids[:, 8:], None, None, cache).logits.square().mean()).backward()
        found.append({name: part(each.grad) for name, each in model.named_parameters()})
    assert_near(*found, FP32)


def test_gradients_pass_through_the_default_cache_of_a_sharded_model(device):
    on_ranks(2, continue_over_the_default_cache, device)


def gather_codes(device):
    original, ids = small_model("llama", device), tokens(device)
    for recipe in RECIPE, Float8BlockScaling():
        plain, model = (te.convert(sharded_llama(copy.deepcopy(original), device), recipe, fuse=False) for _ in "ab")
        assert te.distributed.gather_weights_quantized(te.convert(model, recipe)) == []
        seen = []
        projection = model.model.layers[0].self_attn.o_proj
        with projection.register_forward_pre_hook(lambda module, _, seen=seen: seen.append(type(module.weight))):
            results(model, ids, DTensor.to_local)
        assert seen == [te.Float8Tensor if recipe is RECIPE else te.Float8BlockwiseQTensor]
        for _ in range(2):
            assert_near(*(results(each, ids, DTensor.to_local) for each in (model, plain)), FP32)
            with torch.no_grad():
                for parameter in *model.parameters(), *plain.parameters():
                    parameter *= 1.1
        with pytest.raises(ValueError, match="gathers its weight quantized"):
            te.unconvert(model)
    gpt2 = te.convert(sharded(small_model("gpt2", device), device), RECIPE)
    assert len(te.distributed.gather_weights_quantized(gpt2)) == 8


def test_the_all_gather_of_codes_covers_converted_layers(device):
    on_ranks(2, gather_codes, device)


def bytes_of(tensor):
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(bytes_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.untyped_storage().nbytes()


def frozen_layers(device, dtype=BF16):
    """Shards end inside blocks, and the last layer's would be uneven on two ranks."""
    model = nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 128), nn.Linear(128, 17)).to(device, dtype)
    with torch.no_grad():
        model[0].weight *= torch.logspace(0, 1, 300, device=device)[:, None]
    return model


def run_frozen(model, x):
    x = x.clone().requires_grad_()
    (y := model(x)).square().sum().backward()
    return y.detach(), x.grad


def frozen_shards(device):
    recipe, x = Float8BlockScaling(use_f32_scales=True), torch.randn(16, 256, device=device, dtype=BF16)
    original = frozen_layers(device)[:2]
    stored = converted_copy(original, recipe, fp8_weights=True)
    before, after = copy.deepcopy(stored), copy.deepcopy(original)
    sharded(before, device, before)
    te.convert(sharded(after, device, after), recipe, fp8_weights=True)
    for model in before, after:
        assert te.distributed.gather_weights_quantized(model) == []
        for _ in range(2):
            with traffic() as calls, torch.no_grad():
                model(x)
            assert sum(count for _, count in calls) < 1.1 * (256 * 300 + 300 * 128)
            assert_same(run_frozen(model, x), run_frozen(stored, x))
        shard = model[0].weight.to_local()
        assert bytes_of(shard) <= 1.04 * shard.numel() and not model[0].weight.requires_grad
        assert_same(shard + 0, own(stored[0].weight.dequantize()))


@each("size", [1, 2])
def test_frozen_fp8_shards_take_one_byte_each(device, size):
    on_ranks(size, frozen_shards, device)


def frozen_state(device, folder):
    x = torch.randn(16, 256, device=device)
    stored, other = (te.convert(frozen_layers(device, FP32), fp8_weights=True) for _ in "ab")
    policy = MixedPrecisionPolicy(FP32, FP32)
    first, second = (sharded(copy.deepcopy(each), device, mp_policy=policy) for each in (stored, other))
    torch.testing.assert_close(run_frozen(first, x), run_frozen(stored, x))
    te.distributed.save_checkpoint(folder, 1, first)
    with torch.no_grad():
        second(x)  # the root keeps its weights gathered
    te.distributed.load_checkpoint(folder, second)
    assert_same(run_frozen(second, x), run_frozen(first, x))
    assert bytes_of(second[0].weight.to_local()) <= 1.04 * 150 * 256

    with torch.no_grad(), pytest.raises(NotImplementedError, match="load_state_dict"):
        first[0].weight.mul_(2)
    state = second.state_dict()
    state["0.weight"].to_local()[:] *= 2
    with pytest.raises(RuntimeError, match="pass that state dict to load_state_dict"):
        second[0].weight.to_local().fsdp_pre_all_gather(second[0].weight.device_mesh)
    second.load_state_dict(state)
    with torch.no_grad():
        stored[0].weight.mul_(2)
    torch.testing.assert_close(run_frozen(second, x), run_frozen(stored, x))

    plain = frozen_layers(device, FP32)  # whose values are those of no FP8 weight
    second.load_state_dict(sharded(copy.deepcopy(plain), device).state_dict())
    assert_same(second[0].weight.to_local() + 0, own(te.convert(plain, fp8_weights=True)[0].weight.dequantize()))

    uneven = sharded(frozen_layers(device), device)
    with pytest.raises(ValueError, match="before you shard"):
        te.convert(uneven, fp8_weights=True)
    assert type(uneven[0]) is nn.Linear and uneven[0].weight.requires_grad


def test_frozen_fp8_shards_are_saved_and_loaded_but_not_written(device, tmp_path):
    on_ranks(2, frozen_state, device, tmp_path)


def frozen_llama(device):
    """The weights of a fused layer must not be joined in memory that FSDP frees."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes)).to(device)
    ids = tokens(device)
    stored = converted_copy(original, fp8_weights=True)
    model = sharded_llama(copy.deepcopy(stored), device)
    for _ in range(2):
        actual = results(model, ids, lambda each: torch.zeros(1) if each is None else each.to_local())
        assert_near(actual, results(stored, ids, lambda each: torch.zeros(1) if each is None else own(each)), FP32)


def test_a_frozen_llama_trains_its_other_weights_under_fsdp(device):
    on_ranks(2, frozen_llama, device)


# These run on the CPU alone, since DTensor's collectives do not take a GPU's tensors through gloo.


def linear_calls(model, *inputs, **keywords):
    return {step.module for step in te.explain(model, *inputs, **keywords) if step.backward and "grad" in step.name}


def split_llama(with_fsdp):
    original, ids = small_model("llama", "cpu", attention_bias=True, mlp_bias=True), tokens("cpu")
    mesh = mesh_of("cpu", dp=dist.get_world_size() // 2, tp=2)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}

    def split(model):
        for layer in model.model.layers:
            parallelize_module(layer, mesh["tp"], plan)
            if with_fsdp:
                fully_shard(layer, mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"]) if with_fsdp else model

    expected = results(original, ids, whole)
    for model in split(converted_copy(original)), te.convert(split(copy.deepcopy(original))):
        if with_fsdp:
            assert len(te.distributed.gather_weights_quantized(model)) == 14
        assert_near(results(model, ids, whole), expected, FP32)
        te.convert(model, RECIPE)
        quantized = results(model, ids, whole)
        name = "model.layers.0.mlp.down_proj.weight"
        assert 0.01 < relative_error(quantized[name], expected[name]) < 0.4
        assert len([name for name in linear_calls(model, ids, use_cache=False) if name.endswith("proj")]) == 14
    assert "tensor parallelism" in model.conversion_report.unfused["model.layers.0"]


@each("with_fsdp", [False, True])
def test_tensor_parallelism_alone_and_with_fsdp(with_fsdp):
    ranks.run(2, split_llama, with_fsdp)


def split_sequence():
    """With uneven columns, and with results of collectives that go straight into converted layers."""
    layers = [nn.RMSNorm(8), nn.Linear(8, 7), nn.Linear(7, 8), nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 4)]
    original, x = nn.Sequential(*layers), torch.randn(1, 6, 8)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "2": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "3": SequenceParallel(),
        "4": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    found = []
    for model in copy.deepcopy(original), converted_copy(original):
        parallelize_module(model, mesh_of("cpu", tp=2), plan)
        (y := model(given := own(x, 1).clone().requires_grad_())).square().sum().backward()
        found.append({"y": y, "x": given.grad} | {name: whole(each.grad) for name, each in model.named_parameters()})
    assert_near(*found, FP32)
    assert linear_calls(model, given) == {"1", "2", "3", "4", "5"}
    model.zero_grad()
    (y := torch.compile(model, backend="aot_eager")(given)).square().sum().backward()
    assert_near({"y": y, "w": whole(model[2].weight.grad)}, {"y": found[0]["y"], "w": found[0]["2.weight"]}, FP32)

    stored = converted_copy(original[1:3], fp8_weights=True)
    expected = stored(x)
    plan = {"1": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    torch.testing.assert_close(parallelize_module(stored, mesh_of("cpu", tp=2), plan)(x) + 0, expected)


def test_sequence_parallelism_gives_what_dtensor_does():
    ranks.run(2, split_sequence)
