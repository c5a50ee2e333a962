"""A recipe that a GPU emulates says so, once."""

import pytest
import torch

import octavo.pytorch as te
from octavo import _emulation
from octavo.pytorch._bridge import native
from octavo.recipe import Float8BlockScaling, NVFP4BlockScaling
from support.checks import BF16, planned_capability, quantized


@pytest.fixture(autouse=True)
def nothing_said(monkeypatch):
    monkeypatch.setattr(_emulation, "_said", set())
    monkeypatch.setattr(native, "_plans", {})


def call(recipe, tokens, device):
    with quantized(recipe):
        te.Linear(64, 32, params_dtype=BF16, device=device)(torch.ones(tokens, 64, dtype=BF16, device=device))


def test_each_reason_is_said_once(monkeypatch, caplog):
    """The CPU's plans stand in for a GPU's."""
    plans = []
    monkeypatch.setattr(native.watch, "observer", plans.append)
    for recipe in None, Float8BlockScaling(), Float8BlockScaling(use_f32_scales=True):
        for tokens in 16, 32:
            call(recipe, tokens, "cpu")
    with _emulation.unannounced():
        _emulation.announce(plans[-1]._handle)
    assert caplog.messages == []
    for plan in plans:
        _emulation.announce(plan._handle)
    assert len(caplog.messages) == 2
    assert "emulated in bfloat16" in caplog.messages[0] and "emulated in float32" in caplog.messages[1]


def test_only_a_call_on_a_gpu_says_it(device, caplog):
    te.is_nvfp4_available(native=True)
    assert caplog.messages == []
    for tokens in 32, 64:
        call(NVFP4BlockScaling(), tokens, device)
    assert len(caplog.messages) == (device == "cuda" and planned_capability() < (10, 0))
