"""Quantized layers, and the writes and optimizers that the tests of runs of updates share."""

from functools import partial

import pytest
import torch
from torch import nn

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.optimizers import FusedAdam, FusedSGD
from support.checks import FP32, random

SHAPE = ROWS, COLUMNS = 48, 128
RECIPES = [recipes.Float8CurrentScaling, recipes.Float8BlockScaling, recipes.Float8RowScaling]
ONE_ROUNDING = 0.04  # of E4M3, to either neighbour. To the nearer one it is 0.027.


def quantized_layer(recipe, device, dtype=FP32):
    with te.quantized_model_init(recipe=recipe()):
        return te.Linear(COLUMNS, ROWS, bias=False, params_dtype=dtype, device=device)


def plain_copy(layer, dtype=FP32):
    plain = nn.Linear(COLUMNS, ROWS, bias=False, dtype=dtype, device=layer.weight.device)
    plain.weight.data.copy_(values(layer.weight))
    return plain


def values(weight):
    return (weight.dequantize(dtype=FP32) if isinstance(weight, te.QuantizedTensor) else weight.float()).detach()


def distance(found, expected):
    return float((values(found) - values(expected)).norm() / values(expected).norm())


def ramp(size, device, height):
    return 1 + torch.linspace(-height, height / 2, size, device=device)


def by_rows(w):
    for rows in w.data.chunk(3):
        rows.mul_(0.998)


RESCALINGS = {
    "decay": lambda w: w.data.mul_(0.999),
    "rows": lambda w: w.data.mul_(ramp(ROWS, w.device, 2e-3)[:, None]),
    "rows by copy": lambda w: w.data.copy_(w.data * ramp(ROWS, w.device, 2e-3)[:, None]),
    "columns by assignment": lambda w: setattr(w, "data", w.data * ramp(COLUMNS, w.device, 2e-3)),
    "views": by_rows,
    "clone": lambda w: setattr(w, "data", w.data.clone().mul_(0.999)),
    "foreach": lambda w: torch._foreach_mul_([w.data], 0.999),
    "clamp": lambda w: w.data.clamp_(-0.05, 0.05),
    "far and back": lambda w: w.data.copy_(w.data * ramp(ROWS, w.device, 0.4)[:, None]).div_(
        ramp(ROWS, w.device, 0.4)[:, None]
    ),
}
OPTIMIZERS = {
    "fused": (partial(FusedAdam, lr=1e-4), partial(torch.optim.Adam, lr=1e-4)),
    "sgd": (partial(FusedSGD, lr=1e-4), partial(torch.optim.SGD, lr=1e-4)),
    "pytorch": (partial(torch.optim.Adam, lr=1e-4),) * 2,
}


def adapted(kind, dtype, size, count, device, recipe=None):
    peft = pytest.importorskip("peft")
    model = te.convert(nn.Sequential(nn.Linear(192, 128, dtype=dtype, device=device)), fp8_weights=True)
    if recipe:
        with te.quantized_model_init(recipe=recipe()):
            model[0].weight = te.Linear(192, 128, params_dtype=dtype, device=device).weight
    config = {
        "lora": partial(peft.LoraConfig, target_modules=["0"]),
        "dora": partial(peft.LoraConfig, target_modules=["0"], use_dora=True),
        "ia3": partial(peft.IA3Config, target_modules=["0"], feedforward_modules=[]),
        "ia3 of inputs": partial(peft.IA3Config, target_modules=["0"], feedforward_modules=["0"]),
    }[kind]
    weight, names = model[0].weight, [f"adapter{number}" for number in range(count)]
    model = peft.get_peft_model(model, config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    for name, parameter in model.named_parameters():
        if "adapter" in name:
            parameter.data += random(parameter.shape, parameter.dtype, device, size)
    return model, weight, names
