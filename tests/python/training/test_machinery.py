"""PyTorch's own machinery around a whole layer, under every recipe."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.pytorch._bridge import native as _native
from support import allocations, simulated_graphs
from support.checks import BF16, FP16, FP32, LLAMA, NO_DROPOUT, assert_same, build, each, leaf, quantized, random, step
from support.every_recipe import RECIPES

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def layer(device, **options):
    """In FP32, whose attention sums in a fixed order on every device."""
    return build(te.TransformerLayer, 32, 48, 2, dtype=FP32, device=device, **options)


def train(module, recipe, call=None, lengths=(8, 8)):
    torch.manual_seed(1)
    device = next(module.parameters()).device
    data = [[random((length, 2, 32), FP32, device) for _ in range(2)] for length in lengths]
    return [step(module, x, dy, recipe, call) for x, dy in data], module.state_dict()


@every_recipe
@each("reentrant", [False, True])
def test_pytorchs_checkpoint(device, recipe, reentrant):
    module = layer(device)
    expected = train(copy.deepcopy(module), recipe, lengths=(8, 8, 8))
    assert_same(train(module, recipe, partial(checkpoint, module, use_reentrant=reentrant), (8, 8, 8)), expected)


@every_recipe
def test_one_compiled_graph_serves_all_sizes(device, recipe):
    torch._dynamo.reset()
    module, lengths = layer(device, **NO_DROPOUT), (24, 40, 56)
    expected = train(copy.deepcopy(module), recipe, lengths=lengths)
    call = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(train(module, recipe, call, lengths), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_recipe
def test_cuda_graphs(recipe):
    module = layer("cuda")
    expected = train(copy.deepcopy(module), recipe)
    te.make_graphed_callables(module, (leaf((8, 2, 32), FP32, "cuda"),), enabled=recipe is not None, recipe=recipe)
    assert_same(train(module, recipe), expected)


@every_recipe
def test_a_gradient_scaler_skips_the_steps_that_overflow(device, recipe):
    module, x = layer(device), random((8, 2, 32), FP32, device)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**32, backoff_factor=2.0**-24)
    for overflows in (True, False, False):
        before = copy.deepcopy(list(module.parameters()))
        optimizer.zero_grad()
        with torch.autocast(device, FP16), quantized(recipe):
            y = module(x)
        assert y.dtype == FP16
        scaler.scale(y.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before[-2], list(module.parameters())[-2]) == overflows
        assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert scaler.get_scale() == 2**8


@every_recipe
def test_validation_copies_moves_and_side_streams_change_nothing(device, recipe):
    module = layer(device)
    with torch.device("meta"):
        twin = te.TransformerLayer(32, 48, 2)
    twin.to_empty(device=device).load_state_dict(module.state_dict())
    assert_same(train(twin, recipe), train(module, recipe))
    twin = copy.deepcopy(twin).to("cpu", torch.float64).to(device, FP32)
    with torch.inference_mode(), quantized(recipe):
        twin(random((5, 3, 32), FP32, device, 100))
    backend = getattr(torch, device)
    backend.synchronize()
    with backend.stream(backend.Stream()):
        results = train(twin, recipe)
    backend.synchronize()
    assert_same(results, train(module, recipe))


def kept_and_peak_bytes(model, x, recipe, monkeypatch):
    """Of all that the layers allocate in one step."""
    made, peaks = [], []

    def alive():
        return sum(size for storage, size in made if not storage.expired())

    def note(tensor):
        made.append((torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        peaks.append(alive())

    monkeypatch.setattr(_native, "allocate", allocations.each_then(note))
    model.zero_grad()
    with quantized(recipe):
        y = model(x)
    kept = alive()
    y.backward(x)
    return kept, max(peaks)


@each("recipe", ["current", "delayed"])
def test_twelve_layers_need_no_more_memory_in_fp8(device, recipe, monkeypatch):
    width = 1024 if device == "cuda" else 64
    layers = [
        te.TransformerLayer(width, 3 * width, 4, params_dtype=BF16, device=device, **LLAMA, **NO_DROPOUT)
        for _ in range(12)
    ]
    model, x = torch.nn.Sequential(*layers), random((4, width, width), BF16, device)
    (kept, peak), (plain_kept, plain_peak) = (kept_and_peak_bytes(model, x, r, monkeypatch) for r in (recipe, "plain"))
    assert kept <= plain_kept + len(layers) * 4096  # each layer keeps its scales
    if device == "cpu" or te.is_fp8_available(native=True):  # an emulated GEMM needs room for its decoded factors
        assert peak <= plain_peak


@each("shape", [(), (2, 0, 3), (2, 1, 3)])
def test_a_pass_allocates_as_pytorch_does_and_dispatch_modes_see_it(device, shape):
    expected, rooms = torch.empty(shape, dtype=BF16, device=device), [_native.room_for(shape, BF16)]
    made = _native.allocate(rooms, expected.device)
    with simulated_graphs.Recording() as seen:
        made += _native.allocate(rooms, expected.device)
    assert [(x.device, x.shape, x.stride()) for x in made] == [(expected.device, shape, expected.stride())] * 2
    assert torch.ops.aten.empty.memory_format in [step[0] for step in seen.steps]


def test_the_cache_of_plans_is_bounded(device):
    module, x = te.RMSNorm(4, device=device), random((1100, 4), FP32, device)
    expected = module(x)
    for rows in range(len(x)):
        assert torch.equal(module(x[:rows]), expected[:rows])
    assert len(_native._plans) <= 1024


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_recipe
def test_a_layer_on_another_gpu_than_the_current_one(recipe):
    module = layer("cuda:1", **NO_DROPOUT)
    with torch.cuda.device(1):
        expected = train(copy.deepcopy(module), recipe)
    with torch.cuda.device(0):
        assert_same(train(module, recipe), expected)
        assert torch.cuda.current_device() == 0


def test_a_fused_optimizer_refreshes_cached_weights(device):
    module, (x, dy) = layer(device, **NO_DROPOUT), random((2, 8, 2, 32), FP32, device)
    step(module, x, dy, "current", partial(module, is_first_microbatch=True))
    torch.optim.AdamW(module.parameters(), lr=0.1, fused=True).step()
    assert_same(
        step(module, x, dy, "current", partial(module, is_first_microbatch=False)), step(module, x, dy, "current")
    )


@each("kind", [te.Linear, te.LayerNormLinear])
def test_fp8_output_and_fp8_grad(device, kind):
    module, (x, dy) = build(kind, 32, 32, dtype=BF16, device=device), random((2, 8, 32), BF16, device)
    call = partial(module, fp8_output=True, fp8_grad=True)
    assert_same(step(module, x, dy, call=call), step(module, x, dy))
    results, expected = step(module, x, dy, "current", call), step(module, x, dy, "current")
    results["y"] = results["y"].dequantize()
    for name, dtype in ("y", te.DType.kFloat8E4M3), ("x", te.DType.kFloat8E5M2):
        expected[name] = te.Float8CurrentScalingQuantizer(dtype)(expected[name]).dequantize()
    assert_same(results, expected)
