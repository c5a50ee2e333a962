"""A pass that meets the same addresses again is replayed as a graph on a GPU. It must still see the present values."""

import contextlib

import torch

import octavo.pytorch as te
from checks import BF16, LLAMA, NO_DROPOUT, assert_same, build, each, random
from octavo.pytorch import _native
from octavo.recipe import Float8CurrentScaling


@each("side_stream", [False, True])
def test_replays_see_new_values_and_keep_the_order_of_their_stream(device, side_stream, monkeypatch):
    layer = build(te.TransformerLayer, 128, 256, 4, **LLAMA | NO_DROPOUT, dtype=BF16, device=device)
    x, calls = random((2, 64, 128), BF16, device), []
    run = _native.Plan._run
    monkeypatch.setattr(_native.Plan, "_run", lambda *arguments: (calls.append(arguments), run(*arguments)))
    with torch.no_grad(), te.autocast(recipe=Float8CurrentScaling()):
        layer(x)
    (plan, pass_, tensors), values = calls[0], [random(x.shape, BF16, device, 3**i) for i in range(6)]
    with torch.no_grad(), te.autocast(recipe=Float8CurrentScaling()):
        expected = [layer(value) for value in values]  # each at an address of its own
    results = []
    context = contextlib.nullcontext()
    if device == "cuda" and side_stream:
        torch.cuda.synchronize()
        context = torch.cuda.stream(torch.cuda.Stream())
    with context:
        for value in values:
            x.copy_(value)
            plan._run(pass_, tensors)
            results.append(tensors[-3].clone())
        assert_same(results, expected)
