"""However a checkpoint is made and run, its second pass has the recipe and the scales of its first."""

import copy
import functools
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint as stock

import octavo.pytorch as te
from octavo.pytorch._quantization import recompute, scope
from octavo.recipe import DelayedScaling, Float8BlockScaling, NVFP4BlockScaling
from support.checks import FP32, RECIPES, assert_same, build, each, each_fp8_recipe, leaf, quantized, random, step

reentrant = functools.partial(stock.checkpoint, use_reentrant=True)
non_reentrant = functools.partial(stock.checkpoint, use_reentrant=False)


def selective(function, x):
    saved = [torch.ops.aten.empty.memory_format, torch.ops.aten.sin.default]
    return non_reentrant(function, x, context_fn=lambda: stock.create_selective_checkpoint_contexts(saved))


def nested(outer, inner):
    return lambda function, x: outer(lambda x: inner(function, x * 1) * 1, x)


def behind_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        return non_reentrant(function, x)


class Reversible(torch.autograd.Function):
    """A user's own checkpoint, whose order of recomputation nobody else knows."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


BASIC = {"reentrant": reentrant, "non_reentrant": non_reentrant}
KINDS = BASIC | {
    "octavo": te.checkpoint,
    "octavo_non_reentrant": functools.partial(te.checkpoint, use_reentrant=False),
    "selective": selective,
    **{f"{inner}_in_{outer}": nested(BASIC[outer], BASIC[inner]) for outer in BASIC for inner in BASIC},
    "behind_hooks": nested(non_reentrant, behind_hooks),
}
each_kind = each("kind", KINDS)


def directly(work):
    return work()


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def compare(checkpoint, device, recipe, forward, microbatches=1, run=directly, backward_recipe=None):
    """Three steps of `forward(layer, checkpoint, x)` on growing inputs, against the same without a checkpoint."""
    original = build(te.LayerNormMLP, 32, 32, dtype=FP32, device=device)

    def train(checkpoint):
        torch.manual_seed(1)
        layer, results = copy.deepcopy(original), []

        def first_pass(x):
            if recipe is None:
                return forward(layer, checkpoint, x)
            with quantized(recipe):
                return forward(layer, checkpoint, x)

        def second_pass(y):
            with quantized(backward_recipe):
                y.square().sum().backward()

        for _ in range(3):
            # A first pass without gradients would give fewer tokens to the thin GEMM, which sums in another order.
            inputs = [leaf((80, 32), FP32, device) for _ in range(microbatches)]
            outputs = [run(functools.partial(first_pass, x)) for x in inputs]
            for x, y in zip(inputs, outputs, strict=True):
                layer.zero_grad()
                run(functools.partial(second_pass, y) if backward_recipe else y.square().sum().backward)
                results.append([y, x.grad, *(parameter.grad for parameter in layer.parameters())])
            layer.layer_norm_weight.data.mul_(1.7)
        return results, layer.state_dict()

    assert_same(train(checkpoint), train(lambda function, x: function(x)))


def once(layer, checkpoint, x):
    return checkpoint(layer, x)


def under(recipe, layer, x):
    with quantized(recipe):
        return layer(x)


@each_kind
@each_fp8_recipe
def test_microbatches_in_flight_on_changing_threads(device, kind, recipe):
    compare(KINDS[kind], device, recipe, once, microbatches=3, run=on_a_new_thread)


@each_kind
@each("recipe", ["plain", "delayed", None])
def test_a_backward_pass_inside_another_autocast(device, kind, recipe):
    compare(KINDS[kind], device, recipe, once, backward_recipe="current")


@each_kind
@each("inner,outer", [("plain", "current"), ("current", "delayed"), ("delayed", "plain"), ("delayed", None)])
@each("together", [True, False])
def test_one_layer_under_two_recipes(device, kind, inner, outer, together):
    def forward(layer, checkpoint, x):
        first = functools.partial(under, inner, layer)
        return checkpoint(lambda x: layer(first(x)), x) if together else checkpoint(layer, checkpoint(first, x))

    compare(KINDS[kind], device, outer, forward)


@each_kind
@each("second", [RECIPES["delayed"], DelayedScaling(margin=1, amax_history_len=2)])
def test_scales_that_move_inside_the_checkpoint(device, kind, second):
    def forward(layer, checkpoint, x):
        return checkpoint(lambda x: under(second, layer, under("delayed", layer, x).sin()), x)

    compare(KINDS[kind], device, None, forward)


@each("kind", BASIC)
@each_fp8_recipe
def test_weights_that_are_quantized_once_for_all_microbatches(device, kind, recipe):
    flags = itertools.cycle([True, False, False])

    def forward(layer, checkpoint, x):
        return checkpoint(functools.partial(layer, is_first_microbatch=next(flags)), x)

    compare(BASIC[kind], device, recipe, forward, microbatches=3)


@each("kind", BASIC)
def test_around_a_compiled_function_with_a_checkpoint_of_its_own(device, kind):
    torch._dynamo.reset()
    inner = torch.compile(lambda layer, x: non_reentrant(layer, x), backend="aot_eager", fullgraph=True)
    compare(lambda layer, x: BASIC[kind](functools.partial(inner, layer), x), device, "delayed", once, microbatches=2)


def test_a_call_without_gradients_inside_the_checkpoint(device):
    def forward(layer, checkpoint, x):
        def block(x):
            with torch.no_grad():
                target = layer(x)
            return layer(x.sin()) * target

        return checkpoint(block, x)

    compare(non_reentrant, device, "delayed", forward)


@each("kind", [*BASIC, "octavo", "selective"])
@each("recipe", [*RECIPES.values(), Float8BlockScaling(), NVFP4BlockScaling()])
def test_around_a_compiled_layer(device, kind, recipe):
    torch._dynamo.reset()
    call = torch.compile(lambda layer, x: layer(x), backend="aot_eager", fullgraph=True)

    def forward(layer, checkpoint, x):
        return checkpoint(lambda x: torch.dropout(call(layer, x), 0.5, train=True), x)

    compare(KINDS[kind], device, recipe, forward, microbatches=2, backward_recipe=None if recipe else "current")


@each_fp8_recipe
def test_a_users_own_checkpoint(device, recipe):
    compare(Reversible.apply, device, recipe, once, microbatches=2)


def test_calls_that_cannot_be_told_apart_are_refused():
    layer, x = te.Linear(16, 16, device="cpu"), leaf((4, 16), FP32, "cpu")
    y = Reversible.apply(lambda x: layer(under("current", layer, x)), x)
    with pytest.raises(RuntimeError, match="cannot tell which call of a layer is being recomputed"):
        y.sum().backward()


def test_a_recomputation_from_nowhere_is_refused():
    layer, x = te.Linear(16, 16, device="cpu"), leaf((4, 16), FP32, "cpu")
    y = under("current", layer, x)
    y.register_hook(torch.enable_grad()(lambda _: layer(x)))
    with pytest.raises(RuntimeError, match="did not see the checkpoint"):
        y.sum().backward()


class WithSetupContext(Reversible):
    """A checkpoint whose forward pass has no context for Octavo to find."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()


@each("compiled", [False, True])
def test_a_checkpoint_that_cannot_be_seen_is_refused(compiled):
    torch._dynamo.reset()
    layer = te.Linear(16, 16, device="cpu")
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with quantized("current"):
        y = WithSetupContext.apply(call, leaf((4, 16), FP32, "cpu"))
    with pytest.raises(RuntimeError, match="did not see the checkpoint"):
        y.sum().backward()


def test_a_layer_on_a_thread_of_the_checkpointed_function(device):
    def forward(recipe, layer, checkpoint, x):
        return checkpoint(lambda x: on_a_new_thread(functools.partial(under, recipe, layer, x)) * 1, x)

    compare(non_reentrant, device, None, functools.partial(forward, "current"))
    for checkpoint in BASIC.values():
        with pytest.raises(RuntimeError, match="on a thread that a checkpointed function waits for"):
            compare(checkpoint, device, None, functools.partial(forward, "delayed"))


@each("kind", [*BASIC, "own"])
def test_a_replay_finds_the_checkpoint_for_its_layers(monkeypatch, kind):
    scopes, checkpoint = [], BASIC.get(kind, Reversible.apply)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: scopes.append(scope.local.scope))
    recompute.look_for_checkpoints_on_replay.__wrapped__()
    with quantized("current"):
        y = checkpoint(lambda x: torch.cuda.CUDAGraph.replay(None) or x.sin(), leaf((4,), FP32, "cpu"))
    y.sum().backward()
    first, second = scopes
    assert second is first is not None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_around_a_layer_in_a_compiled_cuda_graph():
    """PyTorch 2.11 itself raises for a checkpoint that is not reentrant there, around any module."""
    torch._dynamo.reset()
    eager = build(te.LayerNormMLP, 32, 32, dtype=FP32, device="cuda")
    layer = copy.deepcopy(eager)
    call = functools.partial(BASIC["reentrant"], torch.compile(layer, mode="reduce-overhead", fullgraph=True))
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x, dy = random((2, 16, 32), FP32, "cuda")
        assert_same(step(layer, x.clone(), dy, "current", call), step(eager, x.clone(), dy, "current"))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@each("kind", BASIC)
def test_a_validation_in_a_checkpoint_leaves_the_scales_alone(device, kind):
    layer = te.Linear(16, 16, device=device)
    with quantized("delayed"), torch.no_grad():
        BASIC[kind](layer, leaf((4, 16), FP32, device))
    assert list(layer.state_dict()) == ["weight", "bias"]


@each_kind
def test_nothing_is_left_to_the_garbage_collector(kind):
    layer, x = te.Linear(16, 16, device="cpu"), leaf((4, 16), FP32, "cpu") * 2
    alive = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with quantized("delayed"):
            KINDS[kind](layer, x)
        del x
        assert alive() is None
    finally:
        gc.enable()


@each("kind", BASIC)
def test_pytorchs_checkpoints_rewind_a_tracker(device, kind):
    def train(checkpoint):
        torch.manual_seed(0)
        tracker = te.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 5)
        layer = te.TransformerLayer(32, 32, 2, get_rng_state_tracker=lambda: tracker, device=device)
        x = leaf((8, 2, 32), FP32, device)
        checkpoint(layer, checkpoint(layer, x)).backward(random(x.shape, FP32, device))
        return x.grad, tracker.get_states()

    assert_same(train(BASIC[kind]), train(lambda function, x: function(x)))


@each("use_reentrant", [True, False])
@each_fp8_recipe
def test_gradient_checkpointing_of_a_converted_model(device, use_reentrant, recipe):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    batches = torch.randint(32, (3, 2, 8), device=device)

    def train(checkpointed):
        model, gradients = te.convert(copy.deepcopy(original).to(device), recipe=RECIPES[recipe]).train(), []
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        for loss in [model(ids, labels=ids).loss for ids in batches]:
            model.zero_grad()
            loss.backward()
            gradients.append([parameter.grad for parameter in model.model.layers.parameters()])
        return gradients, model.state_dict()

    assert_same(train(True), train(False))
