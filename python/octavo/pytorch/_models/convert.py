"""convert: puts Octavo's layers in place of a model's own."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _block_weights
from octavo.pytorch._converted import Converted, ConvertedConv1D, ConvertedLinear, ConvertedNorm, become
from octavo.pytorch._llama import ACTIVATIONS, FAMILIES, FusedLayer
from octavo.pytorch._module import Module
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._shapes import Shapes
from octavo.recipe import Float8BlockScaling, Recipe

_Model = TypeVar("_Model", bound=nn.Module)
Filter = Callable[[str, nn.Module], bool]

_TORCH: dict[type, type[Converted]] = {
    nn.Linear: ConvertedLinear,
    nn.LayerNorm: ConvertedNorm,
    nn.RMSNorm: ConvertedNorm,
}
# By name, since other families' norms differ: Gemma's multiplies by 1 + weight.
_TRANSFORMERS: dict[str, type[Converted]] = {
    "Conv1D": ConvertedConv1D,
    **{f"{family}RMSNorm": ConvertedNorm for family in (*FAMILIES, "Mixtral", "Phi3", "Qwen2Moe", "Qwen3Moe")},
}
_HEADS = ("lm_head", "head", "score", "classifier")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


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
        if name in _HEADS or module._parameters.get("weight") in embeddings:
            found.add(module)
    return found


def _refusal(module: nn.Module, kind: type[Converted] | None) -> str | None:
    """Why a module that looks like a linear layer or a norm stays. None if it may go, or is neither."""
    name = type(module).__name__
    if kind is None:
        if isinstance(module, nn.Embedding):
            return "it is an embedding"
        related = isinstance(module, tuple(_TORCH)) or name.endswith(("Norm", "Linear", "Experts"))
        return f"Octavo does not know what {name} computes" if related and module._parameters else None
    weight = module._parameters.get("weight")
    if weight is None:
        return "it has no weight parameter"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if type(weight) is not nn.Parameter or weight.dtype not in _FLOATS:
        return f"its weight is a {type(weight).__name__} of {weight.dtype}"
    return None


def _fuse(model: nn.Module, recipe: Recipe | None, report: Report) -> None:
    for prefix, parent in model.named_modules():
        if _transformers_name(parent) not in [f"{family}Model" for family in FAMILIES]:
            continue
        owner: Any = parent
        for name, layer in owner.layers.named_modules(prefix=f"{prefix}.layers".lstrip(".")):
            if _transformers_name(layer) not in [f"{family}DecoderLayer" for family in FAMILIES]:
                continue
            if not hasattr(owner.config, "rope_parameters"):
                report.skipped[name] = "fused blocks need Transformers 5"
            elif owner.config.hidden_act not in ACTIVATIONS:
                report.skipped[name] = f"no fused block has the activation {owner.config.hidden_act}"
            elif "forward" in vars(layer):
                report.skipped[name] = "its forward has been replaced"
            else:
                become(layer, FusedLayer, name, recipe)
                vars(layer).update(_rotary=owner.rotary_emb, _shapes=Shapes())


def store_weights(model: nn.Module, make: Callable[[ConvertedLinear], QuantizedTensor | None]) -> list[str]:
    """Replaces weights by what `make` gives as [out, in]. Returns the layers whose weight other modules need."""
    users: dict[int, list[nn.Module]] = defaultdict(list)  # by id, so that each old weight is freed at once
    for module in model.modules():
        for parameter in module._parameters.values():
            users[id(parameter)].append(module)
    tied = []
    for name, linear in model.named_modules():
        if not isinstance(linear, ConvertedLinear) or isinstance(linear.weight, QuantizedTensor):
            continue
        sharing = users[id(linear.weight)]
        if any(type(module) is not type(linear) for module in sharing):
            tied.append(name)
        elif (matrix := make(linear)) is not None:
            weight: Tensor = _block_weights.transposed(matrix) if linear._transposed else matrix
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

    report, heads, chosen = Report(), set() if head else _heads(model), []
    for name, module in model.named_modules():
        kind = _TORCH.get(type(module)) or _TRANSFORMERS.get(_transformers_name(module))
        if reason := None if isinstance(module, Module) else _refusal(module, kind):
            report.skipped[name] = reason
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
        if isinstance(module, Converted):
            module._recipe = recipe
            (report.fused if isinstance(module, FusedLayer) else report.converted).append(name)
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # or its own fast path would go around its children in evaluation
    if fp8_weights:
        for name in store_weights(model, lambda linear: _block_weights.quantize(linear._matrix(), power_of_two)):
            report.skipped[f"{name}.weight"] = "another kind of module shares it, so it is not stored in FP8"
    vars(model)["conversion_report"] = report
    logging.getLogger("octavo").info("%s", report)
    return model


def stored_scales(recipe: Recipe | None, owner: str) -> bool:
    """Whether stored weights need scales that are powers of two, for this recipe to take them as they are."""
    if recipe is None:
        return False
    options = recipe._settings().options.split()
    fits = isinstance(recipe, Float8BlockScaling) and {"weight.square=1", "weight.format=e4m3"} <= set(options)
    _checks.require(fits, owner, "the recipe of FP8 weights", "None, or block scaling with square weights", recipe)
    return "weight.power_of_two=1" in options
