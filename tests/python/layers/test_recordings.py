"""Replays recordings of Transformer Engine."""

import json
from pathlib import Path

from safetensors import safe_open

import octavo.pytorch as te
import octavo.recipe
from support.checks import BF16, each, quantized

FOLDER = Path(__file__).parents[2] / "data" / "te-cases"
CASES = [
    "attention-packed",
    "attention-window",
    "grouped-current",
    "layer-defaults",
    "layer-llama-bf16",
    "layer-llama-block",
    "layer-llama-current",
    "layer-llama-delayed",
    "linear-bf16",
    "linear-block",
    "linear-current",
    "linear-delayed",
    "mlp-gelu-delayed",
    "mlp-swiglu",
    "normlinear-centered",
]


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected.cpu().double()).norm() / expected.cpu().double().norm()).item()


@each("name", CASES)
def test_recording(device, name):
    tensors = {"state": {}, "in": {}, "out": {}, "dy": {}}
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        case = json.loads(file.metadata()["case"])
        for key in file.keys():  # noqa: SIM118 (not a dict)
            group, _, rest = key.partition("/")
            tensors[group][rest] = file.get_tensor(key)

    module = getattr(te, case["class"])(*case["args"], **case["kwargs"]).to(device, BF16)
    module.load_state_dict(tensors["state"])
    recipe = case["recipe"] and getattr(octavo.recipe, case["recipe"][0])(**case["recipe"][1])
    positional = {key: x.to(device).requires_grad_() for key, x in sorted(tensors["in"].items()) if key.isdigit()}
    named = {key: x.to(device) for key, x in tensors["in"].items() if not key.isdigit()}
    with quantized(recipe):
        y = module(*positional.values(), **named, **case["forward"])
    y.backward(tensors["dy"][""].to(device))

    results = {"y": y} | {f"d:{key}": t.grad for key, t in [*positional.items(), *module.named_parameters()]}
    for key, bound in case["bounds"].items():
        assert relative_error(results[key], tensors["out"][key]) <= bound, key
    if recipe:
        plain = module(*positional.values(), **named, **case["forward"])
        assert relative_error(plain, y) > 1e-3, "the recipe changed nothing"
