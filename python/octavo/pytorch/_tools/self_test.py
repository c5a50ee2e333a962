"""The doctor's self-test: a linear layer in each recipe, and attention, forward and backward on each device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import recipe
from octavo._spec.attention import Scores
from octavo._spec.blocks import Linear
from octavo._spec.ops import CallSpec, DotProductAttention, Sequential
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native

_REINSTALL = (
    "Run `pip install --force-reinstall --no-deps .` in Octavo's source folder, and report it if that fails too."
)
_GPU_BOUND = 0.02  # against the CPU, which quantizes alike but sums in another order


class _Case(NamedTuple):
    name: str
    call: CallSpec
    shapes: dict[str, tuple[int, ...]]
    exact: Callable[..., Tensor]
    bound: float  # of the relative error against exact arithmetic
    quantized: bool = False
    seeded: bool = False
    runs_on_gpus: bool = True


def _attention(*heads: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in heads)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _cases() -> list[_Case]:
    linear = _Case(
        "BF16",
        CallSpec(Sequential((Linear(),), label="linear")),
        {"x": (256, 256), "weight": (256, 256)},
        torch.nn.functional.linear,
        0.01,
    )
    cases = [linear]
    for kind in (getattr(recipe, name) for name in recipe.__all__):
        if issubclass(kind, recipe.Recipe) and kind not in (recipe.Recipe, recipe.CustomRecipe):
            settings = kind()._settings()
            case = linear._replace(
                name=kind.__name__,
                call=linear.call._replace(recipe=settings.recipe),
                seeded=settings.recipe.needs_seed(),
                runs_on_gpus=not kind.int8_row_scaling(),
            )
            cases.append(case._replace(bound=0.3 if kind.nvfp4() else 0.1, quantized=True))
    heads: dict[str, tuple[int, ...]] = dict.fromkeys("qkv", (2, 128, 2, 64))
    return [
        *cases,
        _Case("attention", CallSpec(DotProductAttention("bshd", Scores(window_right=0))), heads, _attention, 0.02),
    ]


def _run(case: _Case, inputs: dict[str, Tensor], dy: Tensor, device: str) -> tuple[list[Tensor], str]:
    """The output and the gradients, and why a faster implementation was refused."""
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    if case.seeded:
        inputs["seed"] = torch.zeros(2, dtype=torch.int64, device=device)
    tensors = list(inputs.values())
    plan = native.plan(case.call.op, option_text(case.call), inputs, tuple(name != "seed" for name in inputs))
    outputs, saved = plan.forward(tensors)
    kept = [tensors[number] for number in plan.kept_inputs] + [outputs[number] for number in plan.kept_outputs]
    gradients = plan.backward(kept, [dy.to(device)], saved)
    refusals = [refusal for pass_ in (native.FORWARD, native.BACKWARD) for _, _, refusal in plan.steps(pass_)]
    refusals.sort(key=lambda refusal: not refusal.startswith("emulated"))
    return [tensor.cpu().float() for tensor in (*outputs, *gradients)], next(filter(None, refusals), "")


def _test(case: _Case, gpus: Sequence[str]) -> list[dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in case.shapes.items()}
    leaves = [tensor.float().requires_grad_() for tensor in inputs.values()]
    y = case.exact(*leaves)
    dy = torch.randn(y.shape, generator=generator).bfloat16()
    expected, bound = [y.detach(), *torch.autograd.grad(y, leaves, dy.float())], case.bound

    results = []
    for device in ("cpu", *gpus) if case.runs_on_gpus else ("cpu",):
        result: dict[str, Any] = {"device": device, "name": case.name}
        result |= dict.fromkeys(("path", "reason", "error", "problem"))
        results.append(result)
        try:
            actual, refusal = _run(case, inputs, dy, device)
        except RuntimeError as error:
            result["problem"] = str(error)
            continue
        if device == "cpu" and case.quantized:
            refusal = "emulated: a CPU has no arithmetic in this format"
        result |= {"path": "emulated" if refusal.startswith("emulated") else "native", "reason": refusal or None}
        errors = [(got - want).norm() / want.norm() for got, want in zip(actual, expected, strict=True)]
        worst = torch.stack(errors).max().item()
        if not worst <= bound:
            result["problem"] = (
                f"{case.name} on {device} has a relative error of {worst:.2g}, over {bound}. {_REINSTALL}"
            )
            continue
        result["error"] = worst
        if device == "cpu":
            expected, bound = actual, _GPU_BOUND
    return results


def self_test(gpus: Sequence[str]) -> list[dict[str, Any]]:
    results = [result for case in _cases() for result in _test(case, gpus)]
    return sorted(results, key=lambda result: result["device"])
