"""A pass that comes again is launched as one CUDA graph. It must do what its single launches do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling
from support.checks import BF16, NO_DROPOUT, assert_same, build, quantized, random

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CALLS, WIDTH = 12, 128


def layer():
    options = {**NO_DROPOUT, "activation": "swiglu", "attn_input_format": "bshd"}
    return build(te.TransformerLayer, WIDTH, 2 * WIDTH, 2, **options, dtype=BF16, device="cuda")


def both_passes(module, x, recipe="current"):
    """With up to 64 tokens, the sums of attention's backward pass have one order."""
    x = x.detach().requires_grad_()
    with quantized(recipe):
        y = module(x)
    return y.detach(), torch.autograd.grad(y, [x, *module.parameters()], y.detach())


def with_single_launches(module, x, recipe="current"):
    """Launches that are being captured are never gathered."""
    both_passes(module, x, recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(module, x, recipe)
    graph.replay()
    torch.cuda.synchronize()
    return results


def runtime_calls(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "Launch" in event.name]


def test_a_pass_that_has_come_often_is_one_launch():
    norm, x = te.LayerNorm(WIDTH, device="cuda"), torch.randn(512, WIDTH, device="cuda", requires_grad=True)
    y = norm(x)
    for _ in range(CALLS):
        torch.autograd.grad(y, [x, *norm.parameters()], x, retain_graph=True)
    calls = runtime_calls(lambda: torch.autograd.grad(y, [x, *norm.parameters()], x, retain_graph=True))
    assert sum("GraphLaunch" in name for name in calls) == 1


@pytest.mark.parametrize("recipe", ["plain", "current", Float8BlockScaling()])
def test_launches_that_wait_behind_other_work_keep_their_own_addresses_and_grids(recipe):
    modules = layer(), layer()
    calls = [(modules[call % 2], random((1 + call % 3, 48, WIDTH), BF16, "cuda")) for call in range(CALLS)]
    expected = [with_single_launches(*call, recipe) for call in calls]
    torch.cuda._sleep(10**8)
    assert_same([both_passes(*call, recipe) for call in calls], expected)


def test_threads_share_a_stream_or_have_their_own():
    module, inputs = layer(), random((CALLS, 2, 48, WIDTH), BF16, "cuda")
    expected = [with_single_launches(module, x)[0] for x in inputs]

    def forward_passes(stream):
        with torch.cuda.stream(stream), quantized("current"):
            return [module(x).detach() for x in inputs]

    shared = torch.cuda.Stream()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(forward_passes, [shared, shared, torch.cuda.Stream(), None]))
    torch.cuda.synchronize()
    assert_same(results, [expected] * 4)


def test_another_thread_may_wait_for_the_device_meanwhile():
    module, x, done = layer(), random((2, 48, WIDTH), BF16, "cuda"), threading.Event()
    expected = with_single_launches(module, x)

    def keep_waiting():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(torch.cuda.Stream()):
        waiting = pool.submit(keep_waiting)
        try:
            results = [both_passes(module, x) for _ in range(CALLS)]
        finally:
            done.set()
        waiting.result()
    torch.cuda.synchronize()
    assert_same(results, [expected] * CALLS)


def test_memory_that_a_graph_pointed_at_may_be_given_back():
    module, x = layer(), random((2, 48, WIDTH), BF16, "cuda")
    expected = with_single_launches(module, x)
    for _ in range(CALLS):
        assert_same(both_passes(module, x), expected)
        torch.cuda.empty_cache()
