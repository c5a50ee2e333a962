"""A pass that meets the same addresses again is replayed as a graph on a GPU. It must still see the present values."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.recipe import Float8CurrentScaling
from support.checks import BF16, LLAMA, NO_DROPOUT, assert_same, build, each, random


@each("side_stream", [False, True])
def test_replays_see_new_values_and_keep_the_order_of_their_stream(device, side_stream, monkeypatch):
    layer = build(te.TransformerLayer, 128, 256, 4, **LLAMA | NO_DROPOUT, dtype=BF16, device=device)
    x, calls = random((2, 64, 128), BF16, device), []
    run = native.Plan._run
    monkeypatch.setattr(native.Plan, "_run", lambda *arguments: (calls.append(arguments), run(*arguments)))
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


def test_graphs_are_dropped_when_too_many_and_when_their_memory_is_freed(device):
    mlp = build(te.LayerNormMLP, 32, 64, dtype=BF16, device=device)
    inputs = random((1100 if device == "cuda" else 3, 16, 32), BF16, device)  # the core remembers 1024
    with torch.no_grad(), te.autocast(recipe=Float8CurrentScaling()):
        for number, x in enumerate(inputs):
            first, *later = (mlp(x).to("cpu", copy=True) for _ in range(4))
            assert_same(later, [first] * 3)
            if device == "cuda" and number % 100 == 0:
                torch.cuda.empty_cache()
                assert_same(mlp(x).cpu(), first)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_with_replay_switched_on():
    """The core reads the setting once, so the cases above and those that train for steps run in a new process."""
    files = [__file__, Path(__file__).parents[1] / "training" / "test_graphs.py"]
    files.append(Path(__file__).parents[1] / "quantization" / "test_delayed_scaling.py")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not cpu and not switched_on", *files]
    result = subprocess.run(
        command, env=os.environ | {"OCTAVO_REPLAY": "1"}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-4000:]
