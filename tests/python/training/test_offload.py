"""Parking activations in host memory. On the CPU the same schedule runs, with plain copies."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import octavo.pytorch as te
from octavo.pytorch._training import offload as _offload
from support.checks import FP32, assert_same, build, each, each_recipe, leaf, quantized, random

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def device(device, monkeypatch):
    monkeypatch.setattr(_offload, "_DEVICE_TYPE", device)
    monkeypatch.setattr(_offload, "_LEAST_BYTES", 256)
    return device


def forward(layers, x, context, sync, *_):
    for layer in layers:
        with context:
            x = layer(x)
        x = sync(x)
    return x


class Watched:
    """A layer that saves two views of a tensor that nothing else holds."""

    def __init__(self, prepare=lambda hidden: None):
        self.prepare = prepare

    def __call__(self, x):
        hidden = torch.cat([x, x + 1], dim=1)
        self.memory = StorageWeakRef(hidden.untyped_storage())
        left, right = hidden.chunk(2, dim=1)
        y = (left * right.T).tanh() + 0
        self.prepare(hidden)
        return y


@each_recipe
def test_offloading_changes_no_bit(device, recipe):
    data = [random((16, 2, 32), FP32, device, scale) for scale in (1, 30)]

    def train(enabled):
        torch.manual_seed(0)
        layers = [build(te.TransformerLayer, 32, 64, 2, dtype=FP32, device=device) for _ in range(3)]
        offload = te.get_cpu_offload_context(enabled, 2, 3)
        with quantized(recipe):
            outputs = [forward(layers, x, *offload) for x in data]  # two microbatches in flight
        for y in outputs:
            y.square().sum().backward()
        return outputs, [(layer.state_dict(), [p.grad for p in layer.parameters()]) for layer in layers]

    assert_same(train(True), train(False))


@each("parked", [0, 1, 3])
def test_the_first_layers_free_their_memory_and_come_back_ahead_of_need(device, parked, monkeypatch):
    layers, x = [Watched() for _ in range(4)], leaf((16, 16), FP32, device)
    expected = torch.autograd.grad(forward(layers, x, *te.get_cpu_offload_context()).sum(), x)
    loss = forward(layers, x, *te.get_cpu_offload_context(True, parked, 4)).sum()
    assert [layer.memory.expired() for layer in layers] == [number < parked for number in range(4)]

    early, fetch = [], _offload._Storage.fetch
    monkeypatch.setattr(_offload._Storage, "fetch", lambda self: (early.append(self.bytes is not None), fetch(self))[1])
    assert_same(torch.autograd.grad(loss, x, retain_graph=True), expected)
    assert early == [True] * 3 * parked
    assert_same(torch.autograd.grad(loss, x), expected)


def test_parameters_and_marked_tensors_stay(device, monkeypatch):
    copied, copy = [], _offload._Storage._copy
    monkeypatch.setattr(
        _offload._Storage, "_copy", lambda self, *pair: (copied.append(len(pair[0])), copy(self, *pair))
    )
    marked = Watched(te.mark_not_offload)
    layers = [torch.nn.Linear(64, 32, device=device), te.Linear(32, 16, device=device), marked, torch.sin]
    y = forward(layers, leaf((16, 64), FP32, device), *te.get_cpu_offload_context(True, 3, 4))
    assert y.requires_grad and not marked.memory.expired()
    assert copied == [4 * 16 * 64, 4 * 16 * 32, 4 * 16 * 16]  # two inputs, and the result of tanh


def test_manual_mode(device):
    layers, x = [Watched(), Watched()], leaf((16, 16), FP32, device)
    expected = torch.autograd.grad(layers[1](layers[0](x)).sum(), x)
    context, sync, control = te.get_cpu_offload_context(True, model_layers=2, manual_synchronization=True)
    loss = forward(layers, x, context, sync).sum()
    for number, layer in enumerate(layers):
        control.start_offload_layer(number)
        assert not layer.memory.expired()
        control.release_activation_forward_gpu_memory(number)
        assert layer.memory.expired()
    control.start_reload_layer(1)  # the backward pass fetches the other
    assert_same(torch.autograd.grad(loss, x), expected)
    with pytest.raises(ValueError, match="layer_id must be from 0 to 1, got 2"):
        control.start_reload_layer(2)


def test_a_saved_tensor_that_is_changed_in_place_is_noticed(device):
    layers = [Watched(lambda hidden: hidden.detach().mul_(2)), Watched()]
    loss = forward(layers, leaf((16, 16), FP32, device), *te.get_cpu_offload_context(True, 1, 2)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_pass_that_failed_does_not_shift_the_layers(device):
    layers, x = [Watched(), Watched(), Watched()], leaf((16, 16), FP32, device)
    offload = te.get_cpu_offload_context(True, 1, 3)
    with pytest.raises(ZeroDivisionError):
        forward([layers[0], lambda x: 1 / 0], x, *offload)
    y = forward(layers, x, *offload)
    assert y.requires_grad and [layer.memory.expired() for layer in layers] == [True, False, False]


def test_wrong_arguments():
    with pytest.raises(ValueError, match="num_layers must be below model_layers, 2, got 2"):
        te.get_cpu_offload_context(True, 2, 2)
    with pytest.raises(NotImplementedError, match="offload_weights"):
        te.get_cpu_offload_context(True, 1, 2, offload_weights=True)


@needs_gpu
def test_peak_memory_falls_and_a_slow_copy_is_waited_for():
    layers = [build(te.LayerNormMLP, 256, 1024, dtype=FP32, device="cuda") for _ in range(8)]
    x, side = leaf((8192, 256), FP32, "cuda"), torch.cuda.Stream()

    def delayed(layer):
        def call(x):
            with torch.cuda.stream(side):
                torch.cuda._sleep(10_000_000)
            return layer(x)

        return call

    def train(enabled):
        start = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        y = forward(map(delayed, layers), x, *te.get_cpu_offload_context(enabled, 6, 8, offload_stream=side))
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
        return torch.autograd.grad(y.square().sum(), x), torch.cuda.max_memory_allocated() - start

    (plain, plain_peak), (parked, parked_peak) = train(False), train(True)
    assert_same(parked, plain)
    assert parked_peak < 0.7 * plain_peak
