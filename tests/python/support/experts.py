"""Grouped layers and their references."""

import torch

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Float8BlockScaling
from support import reference
from support.checks import BF16

BLOCKS, DELAYED = Float8BlockScaling(), DelayedScaling(amax_history_len=3)


def filled(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.randn(parameter.shape) * (0.25 if "bias" in name else parameter.shape[-1] ** -0.5))
    return module


def linear_on(device, dtype=BF16, experts=3, inner=48, outer=40, **options):
    return filled(te.GroupedLinear(experts, inner, outer, params_dtype=dtype, device=device, **options))


def mlp_on(device, dtype=BF16, sizes=(3, 48, 128), **options):
    return filled(te.GroupedMLP(*sizes, params_dtype=dtype, device=device, **options))


def expert_mlp(a, p, x, expert, activation="swiglu"):
    own = {name: value[expert] for name, value in p.items() if name.startswith("fc")}
    hidden = a.store(reference.linear(a, reference.scope(own, "fc1_"), x))
    return reference.linear(a, reference.scope(own, "fc2_"), a.store(reference.activate(hidden, activation)))
