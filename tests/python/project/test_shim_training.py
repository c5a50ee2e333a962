"""What the shim has for Megatron-Core's training, on every device and without Megatron-Core."""

import copy
import dataclasses
import importlib
import weakref

import pytest
import torch
import torch.distributed as dist

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._training import graph, rng
from support import ranks, simulated_graphs
from support.block_casts import array, expected_copy, uneven
from support.checks import BF16, FP32, assert_same, build, each, leaf, random, step
from support.recipes import RECIPES, TENSOR, assert_product
from support.shim import forgetting, shim

STORED = {
    "block": RECIPES["block"][::2],
    "block-f32": (recipes.Float8BlockScaling(use_f32_scales=True), RECIPES["block-wgrad"][2]),
    "current": (recipes.Float8CurrentScaling(), TENSOR),
    "delayed": (recipes.DelayedScaling(), TENSOR),
}


@pytest.fixture(scope="module", autouse=True)
def forgotten():
    with forgetting():
        yield


def stored(shape, recipe, device):
    with te.quantized_model_init(recipe=recipe):
        return te.Linear(*shape[::-1], params_dtype=BF16, device=device).weight


def in_buffer(shapes, recipe, device):
    weights = [stored(shape, recipe, device) for shape in shapes]
    buffer = torch.zeros(sum(weight.numel() for weight in weights), dtype=torch.uint8, device=device)
    for weight, piece in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        before = weight.dequantize()
        shim("tensor.utils").replace_raw_data(weight, piece.view(weight.shape))
        assert_same(weight.dequantize(), before)
    return weights, buffer


def cast_in_ranges(device, name):
    """The cuts fall inside a row, at the end of a weight, and so that a rank has nothing."""
    utils, (recipe, quantizer) = shim("tensor.utils"), STORED[name]
    shapes = [(16, 32), (400, 144), (48, 272)]
    weights, buffer = in_buffer(shapes, recipe, device)
    for cut in 512 + 144 * 200 + 77, 512, 0:
        masters = [uneven(shape, FP32, device) for shape in shapes]
        masters[1][:128, :128] = 0
        own, start = (range(cut), range(cut, len(buffer)))[dist.get_rank()], 0
        shards, offsets = [], []
        for master in masters:
            first, last = max(own.start - start, 0), min(own.stop - start, master.numel())
            shards.append(master.view(-1)[first:last] if first < last else None)
            offsets.append(first if first < last else None)
            start += master.numel()
        utils.cast_master_weights_to_fp8(weights, shards, offsets, dist.group.WORLD)
        for rank, piece in enumerate((buffer[:cut], buffer[cut:])):
            if len(piece):
                dist.broadcast(piece, rank)
        utils.post_all_gather_processing(weights)
        for weight, master in zip(weights, masters, strict=True):
            expected = torch.from_numpy(expected_copy(master.to(BF16), quantizer).values).to(master)
            assert_same(weight.dequantize(dtype=FP32), expected[: len(master), : master.shape[1]])


@each("name", STORED)
def test_ranks_cast_their_ranges_to_the_bytes_of_the_whole(device, name):
    ranks.run(2, cast_in_ranges, device, name)


def test_a_write_to_the_buffer_spoils_only_its_own_weights_backward_pass(device):
    (first, second), _ = in_buffer([(16, 32)] * 2, None, device)
    layer = te.Linear(32, 16, params_dtype=BF16, device=device)
    layer.weight = first
    with te.autocast():
        kept, spoiled = (layer(leaf((4, 32), BF16, device)).sum() for _ in range(2))
    shim("tensor.utils").post_all_gather_processing(second)
    kept.backward()
    shim("tensor.utils").post_all_gather_processing(first)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_a_flat_range_holds_no_values_and_refuses_a_step(device):
    (weight,), buffer = in_buffer([(16, 32)], None, device)
    flat = weight.detach().view(-1)[40:][:100]
    with torch.no_grad():
        weight.copy_(random((16, 32), BF16, device))
    assert_same(buffer, weight.rowwise.view(torch.uint8).flatten())
    assert_same(flat.clone(), weight.dequantize().detach().flatten()[40:140])
    assert_same(flat.view(10, 10).clone(), flat.clone().view(10, 10))
    assert not any(type(value) is torch.Tensor for value in vars(flat).values())
    with pytest.raises(NotImplementedError, match="flat range"):
        flat.grad = flat.clone()
    with pytest.raises(NotImplementedError, match="flat range"):
        flat.data.copy_(flat.clone())


def test_weights_whose_codes_cannot_lie_in_a_buffer_are_refused(device):
    utils, room = shim("tensor.utils"), torch.zeros(32, 32, dtype=torch.uint8, device=device)
    weight = stored((32, 32), None, device)
    with pytest.raises(ValueError, match="two multiples of 16"):
        utils.replace_raw_data(stored((8, 128), None, device), room)
    with pytest.raises(NotImplementedError, match="one for each 128 x 128"):
        utils.replace_raw_data(stored((32, 32), recipes.MXFP8BlockScaling(), device), room)
    with pytest.raises(ValueError, match="new_raw_data"):
        utils.replace_raw_data(weight, room[1:])
    with pytest.raises(ValueError, match="an offset must be from 0 to 24"):
        utils.cast_master_weights_to_fp8([weight], [torch.ones(1000, device=device)], [25], None)
    with pytest.raises(NotImplementedError, match="fsdp_shard_model_weights"):
        utils.cast_master_weights_to_fp8([weight], [None], [None], None, [room])


@each("name", ["block", "delayed"])
def test_masters_start_from_what_was_written_before_the_weight_moved_into_a_buffer(device, name):
    with te.quantized_model_init(recipe=STORED[name][0], preserve_high_precision_init_val=True):
        weights = [shim().Linear(32, 16, params_dtype=BF16, device=device).weight for _ in range(3)]
    first, values = weights[0].get_high_precision_init_val().clone(), random((16, 32), BF16, device)
    for weight in weights[1:]:
        weight.data.copy_(values)
    weights[2]._high_precision_init_val.copy_(values)  # as Megatron-Core 0.21 does, and 0.16 does not
    for weight, expected in zip(weights, (first, weights[1].dequantize(), values), strict=True):
        shim("tensor.utils").replace_raw_data(weight, torch.empty(16, 32, dtype=torch.uint8, device=device))
        assert_same(weight.get_high_precision_init_val(), expected.detach().cpu())


def test_a_trackers_states_resume_as_tensors_and_as_generators(device, tmp_path):
    """Megatron-Core loads each saved state into a generator of the GPU, and hands those back."""
    own = "cuda" if torch.cuda.is_available() else "cpu"

    def drawn(states, device):
        tracker = shim("distributed").CudaRNGStatesTracker()
        tracker.set_states(states)
        with tracker.fork():
            return torch.rand(4, device=device)

    tracker = shim("distributed").CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 5)
    with tracker.fork():
        torch.rand(4, device=device), torch.rand(4, device=own)
        torch.save(tracker.get_states(), tmp_path / "states")
        expected = {each: torch.rand(4, device=each) for each in {str(device), own}}
    states = torch.load(tmp_path / "states", weights_only=True)
    assert_same(drawn(states, device), expected[str(device)])
    generators = {name: torch.Generator(own).set_state(state) for name, state in states.items()}
    assert_same(drawn(generators, own), expected[own])


def test_a_graph_gets_the_generators_that_the_tracker_keeps(monkeypatch):
    """Without a GPU, generators of the CPU stand in for its own."""
    own, seeded, module = "cuda" if torch.cuda.is_available() else "cpu", rng._Stream.seeded, shim("distributed")
    if own == "cpu":
        monkeypatch.setattr(
            rng._Stream, "seeded", lambda seed: rng._Stream(seeded(seed).cpu, torch.Generator().manual_seed(seed))
        )
    earlier, tracker = module.CudaRNGStatesTracker(), module.CudaRNGStatesTracker()
    earlier.add("other", 3)
    tracker.add("first", 5)
    tracker.add("second", 6)
    generators, states = module.get_all_rng_states(), tracker.get_states()
    assert {name: each.initial_seed() for name, each in generators.items()} == {"first": 5, "second": 6}
    drawn = torch.rand(4, device=own, generator=generators["first"])
    assert not torch.equal(tracker.get_states()["first"], states["first"])
    tracker.set_states(states)
    assert all(each is generators[name] for name, each in module.get_all_rng_states().items())
    assert_same(torch.rand(4, device=own, generator=generators["first"]), drawn)
    tracker.reset()
    assert module.get_all_rng_states() == {}


def without_fp8_wgrad():
    shim()
    delayed = importlib.import_module("transformer_engine.common.recipe").DelayedScaling
    return dataclasses.replace(delayed(override_linear_precision=(False, False, True)), amax_history_len=4)


@each("kind", ["linear", "experts"])
def test_an_overridden_wgrad_multiplies_the_original_values(device, kind):
    sizes = (te.Linear, 136, 48) if kind == "linear" else (te.GroupedLinear, 3, 136, 48)
    module, counts = build(*sizes, dtype=BF16, device=device), [70] if kind == "linear" else [61, 0, 9]
    twin, arguments = copy.deepcopy(module), [counts] * (kind == "experts")
    for _ in range(2):  # with measured scales, and with delayed ones
        x, dy = uneven((70, 136), BF16, device), uneven((70, 48), BF16, device)
        found = step(module, x, dy, without_fp8_wgrad(), lambda x: module(x, *arguments))
        fp8 = step(twin, x, dy, recipes.DelayedScaling(amax_history_len=4), lambda x: twin(x, *arguments))
        weights = {name: found.pop(name) for name in list(found) if "weight" in name}
        assert_same(found, {name: fp8[name] for name in found})
        for gradient, *factors in zip(weights.values(), dy.split(counts), x.split(counts), strict=True):
            assert_product(gradient, *(array(factor).T.astype("float64") for factor in factors))


def test_an_overridden_wgrad_in_a_fused_mlp(device):
    mlp = build(te.LayerNormMLP, 128, 256, activation="swiglu", bias=False, dtype=BF16, device=device)
    norm, options = te.LayerNorm(128, dtype=BF16, device=device), {"params_dtype": BF16, "device": device}
    fc1, fc2 = te.Linear(128, 512, bias=False, **options), te.Linear(256, 128, bias=False, **options)
    norm.weight, norm.bias, fc1.weight, fc2.weight = (
        getattr(mlp, name) for name in ("layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc2_weight")
    )
    parts = torch.nn.Sequential(norm, fc1, te.ops.SwiGLU(), fc2)
    for _ in range(2):
        x, dy = random((144, 128), BF16, device), random((144, 128), BF16, device)
        assert_same(step(mlp, x, dy, without_fp8_wgrad()), step(mlp, x, dy, without_fp8_wgrad(), parts))


class SelfReplayingLayer(torch.nn.Module):
    """Calls a graph as Megatron-Core's layers do: it holds only a part of `forward`, and is called in its place."""

    def __init__(self, device):
        super().__init__()
        self.linear = build(te.Linear, 32, 32, fuse_wgrad_accumulation=True, dtype=BF16, device=device, bias=False)
        self.linear.weight.main_grad = torch.zeros(32, 32, device=device)
        self.graph, self.is_captured, self.eager_calls = None, False, 0

    def _te_cuda_graph_capture(self, x, attention_mask):
        self.eager_calls += 1
        return self.linear(x, is_first_microbatch=False).masked_fill(attention_mask, 0)

    def __call__(self, x, attention_mask, context=None):
        if self.is_captured:
            return self._te_cuda_graph_capture(x, attention_mask)
        if self.graph is None:
            return self._te_cuda_graph_capture(x, attention_mask).tanh()
        return self.graph(x, attention_mask=attention_mask, context=context, is_first_microbatch=True).tanh()


def test_a_layer_that_calls_its_own_graph(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graph, "_Capturer", simulated_graphs.Capturer)
    layer, twin = (torch.manual_seed(0) and SelfReplayingLayer(device) for _ in range(2))
    recipe, mask = recipes.DelayedScaling(), torch.rand(1, 32, device=device) < 0.3
    layer.is_captured = True
    (layer.graph,) = shim("graph").make_graphed_callables(
        (layer,),
        [(leaf((16, 32), BF16, device),)],
        sample_kwargs=[{"attention_mask": torch.zeros(16, 32, dtype=torch.bool, device=device)}],
        fp8_enabled=(True,),
        fp8_recipe=recipe,
        _order=[1, -1],
    )
    layer.is_captured, layer.eager_calls = False, 0
    layer.linear.register_forward_pre_hook(lambda *_: None)
    for _ in range(3):
        x, dy = random((16, 32), BF16, device), random((16, 32), BF16, device)
        assert_same(*[step(each, x, dy, recipe, lambda x, each=each: each(x, mask)) for each in (layer, twin)])
        assert_same(layer.linear.weight.main_grad, twin.linear.weight.main_grad)
    assert layer.eager_calls == 0
    with te.autocast(recipe=recipe), pytest.raises(ValueError, match="arranged like the sample"):
        layer(x, mask, context=x)


def test_megatrons_own_graphs_are_refused():
    with pytest.raises(NotImplementedError, match="cuda_graph_impl"):
        shim("graph").set_capture_start()


def test_offloading_inside_a_graph_is_refused(device):
    layer = SelfReplayingLayer(device)
    layer.offload_module_in_cuda_graph = True
    with pytest.raises(NotImplementedError, match="offload_modules"):
        shim("graph").make_graphed_callables((layer,), [(leaf((16, 32), BF16, device),)], _order=[1, -1])


@each("earlier_steps", [0, 2])
def test_restored_scales_undo_a_warm_up_in_place(device, earlier_steps):
    graphs, recipe = shim("graph"), recipes.DelayedScaling(amax_history_len=4, amax_compute_algo="max")
    model = build(te.LayerNormMLP, 32, 64, dtype=BF16, device=device)
    x, dy = random((16, 32), BF16, device), random((16, 32), BF16, device)
    for _ in range(earlier_steps):
        step(model, x, dy, recipe)
    twin, saved = copy.deepcopy(model), graphs.save_fp8_tensors([model], recipe)
    for _ in range(2):
        step(model, x, dy * 1000, recipe)
        addresses = [state.tensor.data_ptr() for state in model._scaling]
        graphs.restore_fp8_tensors([model], saved)
        assert [state.tensor.data_ptr() for state in model._scaling] == addresses
    for _ in range(2):
        assert_same(step(model, x, dy, recipe), step(twin, x, dy, recipe))
    assert_same(model.get_extra_state(), twin.get_extra_state())
    with pytest.raises(ValueError, match="have 2 states, got 1"):
        graphs.restore_fp8_tensors([model], saved[:1])


def test_a_weak_alias_shares_memory_and_keeps_none(device):
    whole = torch.arange(12.0, device=device).view(3, 4)
    alias, memory = shim("utils").make_weak_ref(whole[1:].T), weakref.ref(whole.untyped_storage())
    alias[0] = -1
    assert whole[:, 0].tolist() == [0, -1, -1] and alias[1].tolist() == [5, 9]
    del whole
    assert memory() is None
    with pytest.raises(ValueError, match="resolve_neg"):
        shim("utils").make_weak_ref(torch.ones(2, dtype=torch.complex64, device=device).conj().imag)
    with pytest.raises(TypeError, match="plain tensor, got Float8Tensor"):
        shim("utils").make_weak_ref(te.Float8CurrentScalingQuantizer()(torch.ones(16, 16, device=device)))


def test_a_quantized_checkpoint_is_reported(device):
    seen, ask = [], shim("distributed").is_fp8_activation_recompute_enabled
    layer = te.Linear(32, 16, device=device)
    for enabled in True, False:
        with te.autocast(enabled):
            y = te.checkpoint(lambda x: (layer(x), seen.append(ask()))[0], leaf((4, 32), FP32, device))
            assert not ask()
        y.sum().backward()
    assert seen == [True, True, False, False]
