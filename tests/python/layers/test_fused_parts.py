"""User code on a part that runs inside its layer's call is never skipped silently."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from support.checks import NO_DROPOUT, assert_same, each

X = torch.linspace(-1, 1, 96).view(3, 2, 16)


@pytest.fixture
def layer():
    return te.TransformerLayer(16, 16, 2, device="cpu", **NO_DROPOUT)


@each("kind", ["forward_hook", "forward_pre_hook"])
def test_a_global_hook_is_refused(layer, kind):
    hook = getattr(nn.modules.module, f"register_module_{kind}")(lambda *_: None)
    with hook, pytest.raises(NotImplementedError, match="global module hooks would miss self_attention"):
        layer(X)


def test_pytorchs_own_observers_are_let_through(layer):
    with FlopCounterMode(display=False):
        observed = layer(X)
    assert_same(observed, layer(X))


def test_a_forward_that_is_patched_on_the_class_is_refused(layer, monkeypatch):
    monkeypatch.setattr(te.Linear, "forward", lambda self, x: x)
    with pytest.raises(NotImplementedError, match="replacing proj"):
        layer(X)


def test_a_subclass_with_its_own_call_is_refused(layer):
    layer.layernorm_mlp.__class__ = type("Skipped", (te.LayerNormMLP,), {"__call__": lambda self, x: x})
    with pytest.raises(NotImplementedError, match="replacing layernorm_mlp"):
        layer(X)


def test_pruning_is_refused_until_it_is_made_permanent(layer):
    prune.l1_unstructured(layer.self_attention.proj, "weight", 0.5)
    with pytest.raises(NotImplementedError, match="hooks on proj"):
        layer(X)
    prune.remove(layer.self_attention.proj, "weight")
    assert layer(X).isfinite().all()


def test_parametrizations_of_every_parameter_are_applied(layer):
    twin = te.TransformerLayer(16, 16, 2, device="cpu", **NO_DROPOUT)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    twin.load_state_dict({key: value.tanh() for key, value in layer.state_dict().items()})
    for key in layer.state_dict():
        path, _, name = key.rpartition(".")
        parametrize.register_parametrization(layer.get_submodule(path), name, nn.Tanh())
    assert_same(layer(X), twin(X))
