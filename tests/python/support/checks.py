"""Builds inputs, runs Octavo beside a reference, and compares the two."""

import functools
import json

import pytest
import torch

import octavo.pytorch as te
from octavo import _core
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.recipe import DelayedScaling, Float8CurrentScaling
from support.reference_arithmetic import UNIT, Arithmetic, current_scales

FP32, FP16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
RECIPES = {"plain": None, "current": Float8CurrentScaling(), "delayed": DelayedScaling(amax_history_len=4)}
NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
LLAMA = {
    "num_gqa_groups": 2,
    "bias": False,
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "attn_input_format": "bshd",
    "fuse_qkv_params": True,
}


@functools.cache
def planned_capability():
    """The first GPU's compute capability under the option --capability, or (0, 0) without a GPU."""
    if not torch.cuda.is_available():
        return 0, 0
    return divmod(json.loads(_core.describe())["devices"][0]["planned_capability"], 10)


def label(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={setting}" for name, setting in value.items()).replace(" ", "") or "defaults"
    return str(getattr(value, "__name__", value)).removeprefix("torch.").replace(" ", "")


def each(name, values):
    return pytest.mark.parametrize(name, list(values), ids=label)


each_dtype = each("dtype", DTYPES)
each_recipe = each("recipe", RECIPES)
each_fp8_recipe = each("recipe", ["current", "delayed"])


def quantized(recipe):
    """The context for a recipe, or for its name in RECIPES."""
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    return te.autocast(enabled=recipe is not None, recipe=recipe)


def raw_spec(op, options):
    """A spec with any options, sound or not. Its `kind` tells it from others with the same values."""
    members = {"_fields": (*options, "kind"), "op": op}
    return type("RawSpec", (tuple,), members)((*options.values(), f"{op} {options}"))


def run_op(op, inputs, **options):
    """The outputs of one of the core's ops, under autograd."""
    request = Request(op, *next(iter(inputs.items())))
    request.inputs.update(inputs)
    return run(request, raw_spec(op, options))


def random(shape, dtype, device, scale=1.0):
    """Drawn on the CPU, so that every back end sees the same values."""
    return (torch.randn(shape, device="cpu") * scale).to(dtype).to(device)


def randomize(module, dtype=FP32):
    """Gives every parameter values that matter, and that `dtype` holds exactly."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape)
            if parameter.ndim == 2:
                noise /= parameter.shape[1] ** 0.5
            else:
                noise = noise / 4 + name.endswith("weight")
            parameter.copy_(noise.to(dtype))
    return module


def build(kind, *args, dtype, device, **options):
    return randomize(kind(*args, params_dtype=dtype, device=device, **options))


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def assert_same(actual, expected):
    """Equal values, shapes and dtypes, through any nesting of dicts and lists."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def evaluate(reference, arithmetic, leaves, output_gradients):
    leaves = {name: t.detach().cpu().double().requires_grad_(t.requires_grad) for name, t in leaves.items()}
    outputs = as_tuple(reference(arithmetic, leaves))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    if output_gradients:
        sum((y * dy.cpu().double()).sum() for y, dy in zip(outputs, output_gradients, strict=True)).backward()
        results |= {f"gradient of {name}": t.grad for name, t in leaves.items() if t.requires_grad}
    return {name: arithmetic.round(result) for name, result in results.items()}


def assert_close(name, actual, exact, strays, dtype):
    """Bounds the error in the Frobenius norm, and at the worst element so that one wrong row or column shows."""
    assert actual is not None, f"{name} is missing"
    assert actual.shape == exact.shape, name
    if exact.numel() == 0:
        return
    error = actual.detach().cpu().double() - exact
    # The fewer the elements, the likelier that the errors of a straying run cancel by chance.
    chance = 8 / exact.numel() ** 0.5
    for order, factor in (2, 2 + chance), (torch.inf, 4 + chance):
        size, stray, scale = (
            max(torch.linalg.vector_norm(t, order).item() for t in tensors)
            for tensors in ([error], [run - exact for run in strays], [exact])
        )
        bound = factor * max(stray, UNIT[dtype] * scale)
        assert size <= bound, f"{name}: error {size:.3g} exceeds {bound:.3g} in norm {order}, on values of {scale:.3g}"


def compare(results, reference, leaves, output_gradients, dtype, device, scales=None):
    def run(seed, sign):
        return evaluate(reference, Arithmetic(dtype, device, scales, seed, sign), leaves, output_gradients)

    exact, strays = run(0, 0), [run(seed, sign) for seed in (1, 2) for sign in (1, -1)]
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        assert_close(name, actual, exact[name], [stray[name] for stray in strays], dtype)


def check(function, reference, inputs, recipe="plain", *, autocast=None, scales=None, gradient_scale=1.0):
    """Compares the outputs and every gradient of `function(*inputs.values())` with `reference(arithmetic, leaves)`.

    The leaves are the inputs and, for a module or a partial of one, the parameters. A tensor with no amax history
    is scaled from its own values, so the first step of both recipes has one reference.
    """
    first = next(iter(inputs.values()))
    dtype, device = autocast or first.dtype, first.device.type
    module = getattr(function, "func", function)
    leaves = inputs | (dict(module.named_parameters()) if isinstance(module, torch.nn.Module) else {})
    before = {name: leaf.detach().clone() for name, leaf in leaves.items()}
    for leaf in leaves.values():
        leaf.grad = None
    with quantized(recipe), torch.autocast(device, autocast, enabled=autocast is not None):
        outputs = as_tuple(function(*inputs.values()))
    assert all(y.dtype == dtype and y.device == first.device for y in outputs)
    gradients = [random(y.shape, dtype, device, gradient_scale) for y in outputs]
    torch.autograd.backward(outputs, gradients)
    assert_same({name: leaf.detach() for name, leaf in leaves.items()}, before)
    results = {f"output {index}": y for index, y in enumerate(outputs)}
    results |= {f"gradient of {name}": t.grad for name, t in leaves.items() if t.requires_grad}
    scales = scales or (None if recipe == "plain" else current_scales())
    compare(results, reference, leaves, gradients, dtype, device, scales)
    return outputs


def leaf(shape, dtype, device, scale=1.0):
    return random(shape, dtype, device, scale).requires_grad_()


def step(module, x, dy, recipe="plain", call=None):
    """The output and all gradients of one forward and backward pass."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    with quantized(recipe):
        y = (module if call is None else call)(x)
    y.backward(dy)
    gradients = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
    return {"y": y.detach(), "x": x.grad, **gradients}


def hook_parts(module, names=None):
    """Gives these parts, or all, a hook that changes nothing. The list that it returns gets the name of each call."""
    calls = []
    for name, part in module.named_modules():
        if name and (names is None or name in names):
            part.register_forward_hook(lambda *_, name=name: calls.append(name))
    return calls
