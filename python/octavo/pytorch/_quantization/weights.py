"""Weights that come quantized already: those of `quantized_model_init`, and those kept between microbatches."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.pytorch import _native
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._quantizers import Quantizer
from octavo.recipe import Float8CurrentScaling, Recipe, _Settings

_DECODING = ("scheme", "square", "row_scaled", "power_of_two")


class Copies(NamedTuple):
    """Quantized copies of a weight as a linear layer takes them. Names and options follow "weight."."""

    inputs: dict[str, Tensor]
    options: list[str]

    @staticmethod
    def of(parts: dict[str, Tensor], values: dict[str, Any]) -> "Copies":
        copies = [copy for copy in ("rowwise", "columnwise") if copy in parts]
        options = [
            f"{copy}.{key}={1 if values[key] is True else values[key]}"
            for copy in copies
            for key in _DECODING
            if values.get(key) and (copy, key) != ("columnwise", "row_scaled")
        ]
        return Copies({name.replace("wise_", "wise."): part for name, part in parts.items()}, options)


def _quantizer_options(settings: _Settings, prefix: str) -> dict[str, Any]:
    options = dict(item.split("=") for item in settings.options.split())
    start = f"{prefix}weight." if f"{prefix}weight.format" in options else "weight."
    return {key.removeprefix(start): value for key, value in options.items() if key.startswith(start)}


class Cached(NamedTuple):
    """A weight's copies from the first microbatch, with all that they depend on but the delayed scale."""

    key: tuple[object, ...]
    copies: Copies


class _OptimizerSteps:
    """Counts the steps of all optimizers from now on, since fused ones leave the versions of weights alone."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(torch._compile._disable_dynamo(lambda *_: self._add()))

    def _add(self) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


def cached_copies(
    cached: Cached | None,
    weights: Sequence[Tensor],
    settings: _Settings,
    prefix: str,
    head: Tensor | None,
    training: bool,
) -> Cached:
    """`cached` if the weights and the recipe are as they were, and otherwise new copies."""
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    key = (settings.options, training, _optimizer_steps().count, *versions)
    if cached is not None and cached.key == key:
        return cached
    values = _quantizer_options(settings, prefix)
    inputs = {"x": (weights[0] if len(weights) == 1 else torch.cat(list(weights))).detach()}
    if head is not None:
        inputs |= {"scale": head[0, 1:2], "amax": head[1, 1:2]} if training else {"scale": head[0, 1:2]}
    options = " ".join([f"{key}={value}" for key, value in values.items()] + [f"columnwise={training:d}"])
    return Cached(key, Copies.of(_native.quantize(options, inputs), values))


class _StandIn(torch.autograd.Function):
    """A plain tensor of one element that receives a quantized weight's gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def stored_copies(weight: QuantizedTensor) -> tuple[Tensor, Copies]:
    if weight.rowwise is None:
        raise ValueError("a quantized weight must have its row-wise copy, got only the column-wise one")
    # Dynamo cannot trace the tensor's own methods.
    inputs, options = Copies.of(QuantizedTensor._parts(weight), weight.quantizer._translate())
    return _StandIn.apply(weight), Copies(inputs, [*options, "quantized_only=1"])


class _WeightQuantizer(Quantizer):
    """That of a recipe's weights. It makes the row-wise copy alone; the backward pass derives the other."""

    rowwise, columnwise = True, False

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def _translate(self) -> dict[str, str | float]:
        return self._values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WeightQuantizer) and self._values == other._values

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self._values.items())


class Storage(NamedTuple):
    """How a module's GEMM weights are to be stored."""

    settings: _Settings
    keeps_initial_values: bool

    def quantizer(self, name: str | None, prefix: str) -> Quantizer:
        """For the linear layer with this prefix, such as "fc1.", in the module of this name."""
        by_layer = self.settings.by_layer
        settings = self.settings if by_layer is None else by_layer.settle(name, [prefix])
        return _WeightQuantizer(_quantizer_options(settings, prefix))

    def quantize(self, weight: Tensor, name: str | None, prefix: str) -> nn.Parameter:
        parameter = nn.Parameter(self.quantizer(name, prefix)(weight), weight.requires_grad)
        if self.keeps_initial_values:
            kept = _InitialValues(weight.detach().to("cpu", copy=True))
            vars(parameter).update(get_high_precision_init_val=kept.get, clear_high_precision_init_val=kept.clear)
        return parameter


class _InitialValues:
    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | None = values

    def get(self) -> Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None


class _Local(threading.local):
    storage: Storage | None = None


local = _Local()


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers built inside keep their GEMM weights only as `recipe` quantizes them, by default with current scaling.

    With the last flag each such weight has `get_high_precision_init_val()` and `clear_high_precision_init_val()`.
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"quantized_model_init: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    settings = (Float8CurrentScaling() if recipe is None else recipe)._settings()
    outer, local.storage = local.storage, Storage(settings, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        local.storage = outer


fp8_model_init = quantized_model_init
