"""`checkpoint` and the tracker of random streams."""

import contextlib
import copy

import pytest
import torch

import octavo.pytorch as te
from support.checks import FP32, assert_same, build, each, each_recipe, leaf, random, step

each_mode = each("reentrant", [True, False])


def new_tracker():
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 5)
    tracker.add("other", 6)
    return tracker


def draws(seed, device, count):
    torch.manual_seed(seed)
    return [torch.rand(4, device=device) for _ in range(count)]


def test_each_stream_goes_on_where_it_stopped(device):
    first, other, own = draws(5, device, 4), draws(6, device, 2), draws(7, device, 2)
    torch.manual_seed(7)
    tracker = new_tracker()

    def expect(values):
        assert_same(torch.rand(4, device=device), values.pop(0))

    expect(own)
    with tracker.fork():
        expect(first)
        with tracker.fork("other"):
            expect(other)
            with tracker.fork():
                expect(first)
        expect(first)
    with contextlib.suppress(KeyError), tracker.fork("other"):
        expect(other)
        raise KeyError
    with tracker.fork():
        expect(first)
    expect(own)


def test_states_are_copies_that_can_be_saved(device, tmp_path):
    tracker, restored = new_tracker(), te.CudaRNGStatesTracker()
    with tracker.fork():
        torch.rand(4, device=device)
        states = tracker.get_states()
        expected = torch.rand(4, device=device)
        tracker.set_states(states)
        assert_same(torch.rand(4, device=device), expected)
    torch.save(states, tmp_path / "states")
    restored.set_states(torch.load(tmp_path / "states", weights_only=True))
    with restored.fork():
        assert_same(torch.rand(4, device=device), expected)


def test_the_tracker_refuses_mistakes():
    tracker = new_tracker()
    states = tracker.get_states()
    with pytest.raises(ValueError, match="name must be new, got 'other'"):
        tracker.add("other", 9)
    with pytest.raises(ValueError, match="seed must be unlike those of the other streams, got 5"):
        tracker.add("third", 5)
    with pytest.raises(ValueError, match="the state of 'other' must be a vector of bytes"):
        tracker.set_states({"other": 3})
    with pytest.raises(RuntimeError):
        tracker.set_states({"model-parallel-rng": states["other"], "other": torch.zeros_like(states["other"])})
    assert_same(tracker.get_states(), states)
    tracker.reset()
    with pytest.raises(ValueError, match=r"name must be one of those added, \[\], got 'other'"):
        tracker.fork("other")


@each_recipe
@each_mode
def test_a_checkpoint_changes_no_bit(device, recipe, reentrant):
    """The layer draws from the tracker, and the dropout after it from PyTorch's own generator."""
    trackers = []
    layer = build(te.TransformerLayer, 32, 64, 2, dtype=FP32, device=device)
    data = [(random((8, 2, 32), FP32, device, 3**number), random((8, 2, 32), FP32, device)) for number in range(3)]

    def train(wrapped):
        torch.manual_seed(1)
        trackers.append(new_tracker())
        model, calls = copy.deepcopy(layer), []

        def block(x, *, rate):
            calls.append(rate)
            with trackers[-1].fork():
                y = model(x)
            return torch.nn.functional.dropout(y, rate)

        options = {"use_reentrant": reentrant, "get_rng_state_tracker": lambda: trackers[-1]}
        call = (lambda x: te.checkpoint(block, x, rate=0.3, **options)) if wrapped else (lambda x: block(x, rate=0.3))
        steps = [step(model, x, dy, recipe, call) for x, dy in data]
        assert len(calls) == (6 if wrapped else 3)
        return steps, model.state_dict(), trackers[-1].get_states(), torch.rand(4, device=device)

    assert_same(train(True), train(False))


@each_mode
def test_keywords_nested_tensors_and_frozen_inputs_get_their_gradients(device, reentrant):
    layer, x = build(te.Linear, 16, 16, dtype=FP32, device=device), leaf((4, 16), FP32, device)

    def block(pair, shift):
        return {"y": layer(pair[0] * pair[1]) + shift, "other": None}

    def gradients(call, x):
        x.grad = layer.weight.grad = None
        hidden = x.sin()
        (call([hidden, hidden.cos()], shift=hidden.exp())["y"] * hidden).sum().backward()
        return x.grad, layer.weight.grad

    for given in x, x.detach():
        wrapped = gradients(
            lambda *args, **kwargs: te.checkpoint(block, *args, use_reentrant=reentrant, **kwargs), given
        )
        torch.testing.assert_close(wrapped, gradients(block, given))


@each_mode
def test_each_pass_runs_in_its_context(reentrant):
    events = []

    @contextlib.contextmanager
    def note(name):
        events.append(name)
        yield

    x = leaf((4,), FP32, "cpu")
    y = te.checkpoint(torch.sin, x, use_reentrant=reentrant, context_fn=lambda: (note("first"), note("again")))
    assert events == ["first"]
    y.sum().backward()
    assert events == ["first", "again"]


def test_a_checkpoint_compiles(device):
    layer = build(te.LayerNormMLP, 32, 64, dtype=FP32, device=device)
    x, dy = random((8, 32), FP32, device), random((8, 32), FP32, device)
    compiled = torch.compile(lambda x: te.checkpoint(layer, x), backend="aot_eager", fullgraph=True)
    assert_same(step(layer, x, dy, "current", compiled), step(layer, x, dy, "current"))
