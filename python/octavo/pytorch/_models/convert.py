"""convert: puts Octavo's layers in place of a model's own."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._layers.module import Module
from octavo.pytorch._models import stock
from octavo.pytorch._models.converted import Converted, ConvertedConv1D, ConvertedLinear, ConvertedNorm, become
from octavo.pytorch._models.families.llama import FusedLayer
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Float8BlockScaling, Recipe

_Model = TypeVar("_Model", bound=nn.Module)
Filter = Callable[[str, nn.Module], bool]

_KINDS: dict[str, type[Converted]] = {"linear": ConvertedLinear, "conv1d": ConvertedConv1D, "norm": ConvertedNorm}
_HEADS = ("lm_head", "head", "score", "classifier")


@dataclass
class Report:
    """What `convert` did, by the names of modules."""

    converted: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason

    def __str__(self) -> str:
        summary = f"Converted {len(self.converted)} layers and fused {len(self.fused)} blocks."
        return "\n".join([summary, *(f"Skipped {name}: {reason}" for name, reason in self.skipped.items())])


def _transformers_name(module: nn.Module) -> str:
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else ""


def _heads(model: nn.Module) -> set[nn.Module]:
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    found: set[Any] = set()
    for name, module in model.named_modules():
        if _transformers_name(module) and hasattr(module, "get_output_embeddings"):
            found.add(getattr(module, "get_output_embeddings")())  # noqa: B009
        if name in _HEADS or _torch.own_parameters(module).get("weight") in embeddings:
            found.add(module)
    return found | {head.get_base_layer() for head in found if hasattr(head, "get_base_layer")}  # under PEFT


def _adapters(model: nn.Module) -> set[nn.Module]:
    """What PEFT has added. In FP8 it would be rounded, and with `fp8_weights` frozen."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()) or (
                name == "prompt_encoder" and hasattr(module, "peft_config")
            ):
                found.update(child.modules())
    return found


def _refusal(module: nn.Module, code: stock.Code | None) -> str | None:
    """Why a module that looks like a linear layer or a norm stays. None if it may go, or is neither."""
    name = type(module).__name__
    if code is None or code.role not in _KINDS:
        if isinstance(module, nn.Embedding):
            return "it is an embedding"
        related = isinstance(module, (nn.Linear, nn.LayerNorm, nn.RMSNorm)) or name.endswith(
            ("Norm", "Linear", "Experts")
        )
        return f"Octavo does not know what {name} computes" if related and _torch.own_parameters(module) else None
    weight = _torch.own_parameters(module).get("weight")
    if weight is None:
        return "it has no weight parameter"
    if "forward" in vars(module) or not code.is_stock():
        return "its forward has been replaced"
    if type(weight) is not nn.Parameter or weight.dtype not in FLOATS:
        return f"its weight is a {type(weight).__name__} of {weight.dtype}"
    return None


def _fuse(model: nn.Module, recipe: Recipe | None, report: Report) -> None:
    for name, layer in model.named_modules():
        code = stock.code_of(type(layer))
        if code is None or code.role != "layer" or isinstance(layer, FusedLayer):
            continue
        if sys.modules["transformers"].__version__.startswith("4."):
            report.skipped[name] = "fused blocks need Transformers 5"
        elif "forward" in vars(layer):
            report.skipped[name] = "its forward has been replaced"
        else:
            become(layer, FusedLayer, name, recipe)


def _store_weights(model: nn.Module, left_out: set[nn.Module], power_of_two: bool) -> list[str]:
    """Replaces weights by FP8 ones. Returns the layers whose weight other modules need."""
    users: dict[int, list[nn.Module]] = defaultdict(list)  # by id, so that each old weight is freed at once
    for module in model.modules():
        for parameter in _torch.own_parameters(module).values():
            users[id(parameter)].append(module)
    tied = []
    for name, linear in model.named_modules():
        if not isinstance(linear, ConvertedLinear) or linear in left_out or isinstance(linear.weight, QuantizedTensor):
            continue
        sharing = users[id(linear.weight)]
        if any(type(module) is not type(linear) or module in left_out for module in sharing):
            tied.append(name)
        else:
            matrix = block_weights.quantize(linear._matrix(), power_of_two)
            weight: Tensor = block_weights.transposed(matrix) if linear._transposed else matrix
            stored = nn.Parameter(weight, requires_grad=False)
            for module in sharing:
                module.weight = stored
    return tied


def convert(
    model: _Model,
    recipe: Recipe | None = None,
    *,
    filter: Filter | None = None,
    head: bool = False,
    fuse: bool = True,
    fp8_weights: bool = False,
) -> _Model:
    """Makes the model's linear layers and norms Octavo's, in place, and returns it.

    They run under `recipe` unless an `autocast` encloses them. `filter(name, module)` keeps a layer as it is by giving
    False, and so does `head=False` for the output layer. `fp8_weights` keeps the weights in FP8 alone, and freezes
    them. `model.conversion_report` says what was skipped and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, got {type(model).__name__}")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"convert: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    power_of_two = stored_scales(recipe, "convert") if fp8_weights else False
    real = not fp8_weights or not any(parameter.is_meta for parameter in model.parameters())
    _checks.require(real, "convert", "fp8_weights", "False for a model on the meta device", fp8_weights)

    report, heads, adapters, chosen = Report(), set() if head else _heads(model), _adapters(model), []
    left_out: set[nn.Module] = set()  # of those that an earlier call converted
    for name, module in model.named_modules():
        if isinstance(module, (ConvertedLinear, ConvertedNorm)) and filter is not None and not filter(name, module):
            report.skipped[name] = "the filter left it out"
            left_out.add(module)
        if isinstance(module, Module):
            continue
        code = stock.code_of(type(module))
        kind = None if code is None else _KINDS.get(code.role)
        if reason := _refusal(module, code):
            report.skipped[name] = reason
        elif kind is not None and module in adapters:
            report.skipped[name] = "it belongs to an adapter"
        elif kind is not None and module in heads:
            report.skipped[name] = "it is the head; pass head=True to convert it"
        elif kind is not None and filter is not None and not filter(name, module):
            report.skipped[name] = "the filter left it out"
        elif kind is not None:
            chosen.append((module, kind, name))
    for module, kind, name in chosen:  # only now, so that a filter that raises leaves the model as it was
        become(module, kind, name, recipe)
    if fuse:
        _fuse(model, recipe, report)
    for name, module in model.named_modules():
        if isinstance(module, Converted) and module not in left_out:
            module._recipe = recipe
            (report.fused if isinstance(module, FusedLayer) else report.converted).append(name)
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # or its own fast path would go around its children in evaluation
    if fp8_weights:
        for name in _store_weights(model, left_out, power_of_two):
            report.skipped[f"{name}.weight"] = "another kind of module shares it, so it is not stored in FP8"
    vars(model)["conversion_report"] = report
    logging.getLogger("octavo").info("%s", report)
    return model


def stored_scales(recipe: Recipe | None, owner: str) -> bool:
    """Whether stored weights need scales that are powers of two, for this recipe to take them as they are."""
    if recipe is None:
        return False
    weight = recipe._settings().recipe.of_layer("").weight if isinstance(recipe, Float8BlockScaling) else None
    fits = weight is not None and weight.square and weight.format == "e4m3"
    _checks.require(fits, owner, "the recipe of FP8 weights", "None, or block scaling with square weights", recipe)
    return weight is not None and weight.power_of_two
