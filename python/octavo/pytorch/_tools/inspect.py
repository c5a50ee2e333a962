"""inspect: what quantization does to each operand of each linear layer."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.blocks import Attention, Linear, walk, within
from octavo._spec.ops import OpSpec, Sequential
from octavo._spec.quantizers import LARGEST, QuantizerSpec
from octavo._spec.settings import OPERANDS, RecipeSpec, Settings
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import autocast_dtype, run_eagerly
from octavo.pytorch._layers.module import Module
from octavo.pytorch._quantization.quantizers import Quantizer
from octavo.pytorch._quantization.recompute import Caller, is_recomputing
from octavo.pytorch._tools.inspection import EXPONENTS, Inspection, Key, Tally
from octavo.recipe import Recipe


class _Cast(Quantizer):
    """The row-wise cast of one operand, as a recipe says. It leaves the random number generators alone."""

    rowwise, columnwise = True, False

    def __init__(self, spec: QuantizerSpec, scale: Tensor | None) -> None:
        self.spec, self.scale = spec, scale

    def _spec(self) -> QuantizerSpec:
        return self.spec

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        if self.spec.stochastic:
            return {"seed": torch.zeros(2, dtype=torch.int64, device=device)}
        return {} if self.scale is None else {"scale": self.scale}

    def tally(self, x: Tensor) -> Tensor:
        """The numbers of values that underflow and that saturate, and the sum of the squared errors."""
        quantized = self(x)
        decoded, codes = quantized.dequantize(dtype=torch.float32), quantized.rowwise
        assert codes is not None
        if codes.dtype == torch.int8:  # rotated, so no value has a code of its own, and none is clipped
            at_limit = torch.zeros_like(codes, dtype=torch.bool)
        elif codes.dtype == torch.uint8:
            at_limit = torch.stack((codes & 7, codes >> 4 & 7), -1).flatten(1) == 7
        else:
            at_limit = codes.float().abs() == LARGEST[self.spec.format]
        # The margin spares an amax that only the rounding of its own scale puts past the limit.
        clipped = at_limit[: len(x), : x.shape[1]] & (x.abs() > decoded.abs() * (1 + 2**-10))
        counts = ((decoded == 0) & (x != 0)).sum(), clipped.sum()
        return torch.stack((*counts, torch.linalg.vector_norm(decoded - x, dtype=torch.float64).square()))


def _cast_of(recipe: RecipeSpec | None, linear: str, operand: str, scales: Tensor | None = None) -> _Cast | None:
    if recipe is None or recipe.calibrate or (operand == "gradient" and recipe.backward):
        return None
    scale = None if scales is None else scales[OPERANDS.index(operand)].clone().view(1)
    return _Cast(getattr(recipe.of_layer(linear), operand), scale)


def _reading_encoder(spec: Sequential) -> set[str]:
    """The linear layers whose tokens are the encoder's."""
    branches = [block.key_value or () for block in walk(spec.blocks) if isinstance(block, Attention)]
    return {block.name for branch in branches for block in walk(branch) if isinstance(block, Linear)}


class _Inspector(NamedTuple):
    """Runs one module's requests with taps on their linear layers."""

    inspection: Inspection
    name: str
    recipes: Mapping[str, Settings] | None

    def __call__(self, request: Request, spec: OpSpec, caller: Caller) -> Sequence[Tensor]:
        if not isinstance(spec, Sequential) or request.parallelism is not None:
            return run_eagerly(request, spec, caller)
        x, linears = request.inputs["x"], [linear for linear in request.linears if not linear.grouped]
        dtype, of_encoder = autocast_dtype(x.device) or x.dtype, _reading_encoder(spec)
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in request.inputs.values())
        stored = set(request.stored_weights)  # before a first microbatch adds its copies
        for name, weights, *_ in linears:
            source = request.inputs["encoder_output"] if name in of_encoder else x
            rows, out_features = source.shape[:-1].numel(), sum(map(len, weights))
            request.inputs[within(name, "input_tap")] = x.new_empty(rows, weights[0].shape[1], dtype=dtype)
            if differentiable:
                tap = x.new_empty((), dtype=dtype).expand(rows, out_features)
                request.inputs[within(name, "gradient_tap")] = tap.requires_grad_()
        outputs = run_eagerly(request, spec, caller)
        recomputing = is_recomputing()
        for name, weights, *_ in linears:
            layer = ".".join(part for part in (self.name, name) if part) or "model"
            casts = partial(self._casts, request, name)
            values = request.inputs.pop(within(name, "input_tap"))
            if not recomputing:
                self._record(layer, "input", casts("input"), values)
            if not recomputing and name not in stored:
                self._record(layer, "weight", casts("weight"), torch.cat(list(weights)))
            if differentiable:
                hook = partial(self._record_gradient, layer, casts("gradient"))
                request.inputs[within(name, "gradient_tap")].register_post_accumulate_grad_hook(hook)
        return outputs

    def _casts(self, request: Request, linear: str, operand: str) -> dict[str, _Cast | None]:
        if self.recipes is None:
            head = request.inputs.get(within(linear, "scaling"))
            return {"active": _cast_of(request.applied.spec, linear, operand, None if head is None else head[0])}
        roles = request.roles()
        return {label: _cast_of(each.settled(roles).recipe, linear, operand) for label, each in self.recipes.items()}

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


def _labelled(recipes: Sequence[Recipe] | Mapping[str, Recipe]) -> dict[str, Settings]:
    named = dict(recipes) if isinstance(recipes, Mapping) else {type(recipe).__name__: recipe for recipe in recipes}
    for recipe in named.values():
        if not isinstance(recipe, Recipe):
            raise TypeError(f"inspect: a recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    expected = "one or more of different classes, or a dictionary by name"
    _checks.require(len(named) == len(recipes) > 0, "inspect", "recipes", expected, list(named))
    return {str(label): recipe._settings() for label, recipe in named.items()}


@contextlib.contextmanager
def inspect(model: nn.Module, recipes: Sequence[Recipe] | Mapping[str, Recipe] | None = None) -> Iterator[Inspection]:
    """A context that records what quantization does to each operand of each linear layer in a model.

    It looks at the inputs, weights and output gradients of every pass that runs inside, so keep the backward pass
    inside too. No result of the model changes, but the steps are slower and run uncompiled. docs/inspect.md explains
    the figures.

    Args:
        model: A module that is or holds Octavo's layers, such as one from `convert`.
        recipes: The recipes to try on the recorded values, as a list of different classes or a dict by name. By default
            you get the recipe in force, under the name `active`.

    Yields:
        The inspection, which prints as a table. Its `rows` are named tuples, one for each layer, operand and recipe.
        `to_dict()` gives each figure under `layer/operand/recipe/figure`, and `save_html(path)` writes a page with
        charts.

    Example:
        ```python
        from octavo.recipe import Float8RowScaling, NVFP4BlockScaling

        mlp = te.LayerNormMLP(32, 64, device="cpu")
        with te.inspect(mlp, [Float8RowScaling(), NVFP4BlockScaling()]) as inspection:
            mlp(torch.randn(16, 32)).square().mean().backward()
        figures = inspection.to_dict()
        assert figures["fc1/weight/Float8RowScaling/error"] < figures["fc1/weight/NVFP4BlockScaling/error"]
        ```
    """
    settings, inspection = None if recipes is None else _labelled(recipes), Inspection()
    modules = {name: module for name, module in model.named_modules() if isinstance(module, Module)}
    _checks.require(bool(modules), "inspect", "model", "one with Octavo layers; see convert()", type(model).__name__)
    if any(module._caller.inspector is not None for module in modules.values()):
        raise RuntimeError("inspect: the model is being inspected already")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in modules.items():
            stack.callback(setattr, module._caller, "inspector", None)
            module._caller.inspector = _Inspector(inspection, name, settings)
        yield inspection
