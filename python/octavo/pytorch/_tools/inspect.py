"""inspect: what quantization does to each operand of each linear layer."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._inspection import EXPONENTS, Inspection, Key, Tally
from octavo.pytorch._module import Module
from octavo.pytorch._quantizers import Quantizer
from octavo.pytorch._recompute import Visits
from octavo.pytorch._request import Request
from octavo.recipe import Recipe, _Settings

_TAPPED_OPS = ("linear", "mlp", "multihead_attention", "transformer_layer")
_LARGEST = {"e4m3": 448, "e5m2": 57344}
_SLOTS = ("input", "weight", "gradient")


class _Cast(Quantizer):
    """The row-wise cast of one operand, from a recipe's options. It leaves the random number generators alone."""

    rowwise, columnwise = True, False

    def __init__(self, values: dict[str, Any], scale: Tensor | None) -> None:
        self.values, self.scale = values, scale

    def _translate(self) -> dict[str, str | float]:
        return self.values

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        if self.values.get("stochastic"):
            return {"seed": torch.zeros(2, dtype=torch.int64, device=device)}
        return {} if self.scale is None else {"scale": self.scale}

    def tally(self, x: Tensor) -> Tensor:
        """The numbers of values that underflow and that saturate, and the sum of the squared errors."""
        quantized = self(x)
        decoded, codes = quantized.dequantize(dtype=torch.float32), quantized.rowwise
        assert codes is not None
        if codes.dtype == torch.uint8:
            at_limit = torch.stack((codes & 7, codes >> 4 & 7), -1).flatten(1) == 7
        else:
            at_limit = codes.float().abs() == _LARGEST[self.values["format"]]
        # The margin spares an amax that only the rounding of its own scale puts past the limit.
        clipped = at_limit[: len(x), : x.shape[1]] & (x.abs() > decoded.abs() * (1 + 2**-10))
        counts = ((decoded == 0) & (x != 0)).sum(), clipped.sum()
        return torch.stack((*counts, torch.linalg.vector_norm(decoded - x, dtype=torch.float64).square()))


def _cast_of(options: str, prefix: str, operand: str, scales: Tensor | None = None) -> _Cast | None:
    values = dict(item.split("=") for item in options.split())
    start = f"{prefix}{operand}." if f"{prefix}{operand}.format" in values else f"{operand}."
    if start + "format" not in values or "calibrate" in values or (operand == "gradient" and "backward" in values):
        return None
    own = {key.removeprefix(start): value for key, value in values.items() if key.startswith(start)}
    own = {key: value for key, value in own.items() if "." not in key and key != "quantized_only"}
    return _Cast(own, None if scales is None else scales[_SLOTS.index(operand)].clone().view(1))


class _Inspector(NamedTuple):
    """Runs one module's requests with taps on their linear layers."""

    inspection: Inspection
    name: str
    recipes: Mapping[str, _Settings] | None

    def __call__(self, request: Request, visits: Visits) -> Sequence[Tensor]:
        if request.op not in _TAPPED_OPS or request.spread is not None:
            return request._run_eagerly(visits)
        x, prefixes = request.inputs["x"], [name.removesuffix("scaling") for name in request._states]
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in request.inputs.values())
        for prefix in prefixes:
            weights = request._plain_weights.get(prefix) or [request.inputs[prefix + "weight"]]
            source = request.inputs["encoder_output"] if prefix.endswith("key_value.") else x
            rows, out_features = source.shape[:-1].numel(), sum(map(len, weights))
            request.inputs[prefix + "input_tap"] = x.new_empty(rows, weights[0].shape[1], dtype=dtype)
            if differentiable:
                tap = x.new_empty((), dtype=dtype).expand(rows, out_features)
                request.inputs[prefix + "gradient_tap"] = tap.requires_grad_()
        outputs = request._run_eagerly(visits)
        recomputing = torch._C._current_graph_task_id() != -1
        for prefix in prefixes:
            layer = ".".join(part for part in (self.name, prefix.rstrip(".")) if part) or "model"
            casts = partial(self._casts, request, prefix, prefixes)
            values = request.inputs.pop(prefix + "input_tap")
            if not recomputing:
                self._record(layer, "input", casts("input"), values)
            if not recomputing and prefix in request._plain_weights:
                self._record(layer, "weight", casts("weight"), torch.cat(list(request._plain_weights[prefix])))
            if differentiable:
                hook = partial(self._record_gradient, layer, casts("gradient"))
                request.inputs[prefix + "gradient_tap"].register_post_accumulate_grad_hook(hook)
        return outputs

    def _casts(self, request: Request, prefix: str, prefixes: list[str], operand: str) -> dict[str, _Cast | None]:
        if self.recipes is None:
            head = request.inputs.get(prefix + "scaling")
            return {"active": _cast_of(" ".join(request.options), prefix, operand, None if head is None else head[0])}
        settled = {
            label: settings if settings.by_layer is None else settings.by_layer.settle(request.name, prefixes)
            for label, settings in self.recipes.items()
        }
        return {label: _cast_of(settings.options, prefix, operand) for label, settings in settled.items()}

    def _record_gradient(self, layer: str, casts: dict[str, _Cast | None], tap: Tensor) -> None:
        gradient, tap.grad = tap.grad, None
        if gradient is not None:
            self._record(layer, "gradient", casts, gradient)

    @torch.no_grad()
    def _record(self, layer: str, operand: str, casts: dict[str, _Cast | None], values: Tensor) -> None:
        """Everything stays on the device until somebody reads it."""
        if values.numel() == 0:
            return
        with torch.autocast(values.device.type, enabled=False):
            finite = values.isfinite()
            x = values.where(finite, 0)
            size = x.abs().float()
            exponents = size.log2().floor().clamp(EXPONENTS[0], EXPONENTS[-1]).long().flatten() - EXPONENTS[0]
            histogram = exponents.new_zeros(len(EXPONENTS)).index_add_(0, exponents, (size > 0).long().flatten())
            squares = torch.linalg.vector_norm(size, dtype=torch.float64).square()
            extremes = torch.stack((size.max(), -size.where(size > 0, math.inf).min()))
            for label, cast in casts.items():
                losses = squares.new_zeros(3) if cast is None else cast.tally(x)
                sums = torch.cat((torch.stack(((~finite).sum(), squares)), losses))
                self.inspection._add(Key(layer, operand, label), Tally(x.numel(), sums, extremes, histogram))


def _labelled(recipes: Sequence[Recipe] | Mapping[str, Recipe]) -> dict[str, _Settings]:
    named = dict(recipes) if isinstance(recipes, Mapping) else {type(recipe).__name__: recipe for recipe in recipes}
    for recipe in named.values():
        if not isinstance(recipe, Recipe):
            raise TypeError(f"inspect: a recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    expected = "one or more of different classes, or a dictionary by name"
    _checks.require(len(named) == len(recipes) > 0, "inspect", "recipes", expected, list(named))
    return {str(label): recipe._settings() for label, recipe in named.items()}


@contextlib.contextmanager
def inspect(model: nn.Module, recipes: Sequence[Recipe] | Mapping[str, Recipe] | None = None) -> Iterator[Inspection]:
    """Records the inputs, weights and output gradients of the model's Octavo layers, in every pass run inside.

    It reports what the active recipe does to them, or what each of `recipes` would. No result of the model changes.
    """
    settings, inspection = None if recipes is None else _labelled(recipes), Inspection()
    modules = {name: module for name, module in model.named_modules() if isinstance(module, Module)}
    _checks.require(bool(modules), "inspect", "model", "one with Octavo layers; see convert()", type(model).__name__)
    if any(module._visits.inspector is not None for module in modules.values()):
        raise RuntimeError("inspect: the model is being inspected already")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in modules.items():
            stack.callback(setattr, module._visits, "inspector", None)
            module._visits.inspector = _Inspector(inspection, name, settings)
        yield inspection
