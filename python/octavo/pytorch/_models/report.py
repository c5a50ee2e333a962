"""What `convert` did to a model: how much of its work is quantized, and which blocks are fused."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from octavo.pytorch import _torch
from octavo.pytorch._models import lora, special_layers, stock, subclasses
from octavo.pytorch._models.converted import Converted
from octavo.pytorch._models.families.latent import FusedLatentLayer
from octavo.pytorch._models.families.moe import FusedMoe
from octavo.pytorch._models.static_recipe import STATIC
from octavo.pytorch._quantization import gathered
from octavo.pytorch._quantization.block_weights import BLOCK
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import CustomRecipe, Int8RowScaling, NVFP4BlockScaling, Recipe

_TOP_K = ("top_k", "topk", "num_experts_per_tok")
_JOINED_FIRST = ("q_proj", "k_proj", "gate_proj")  # other weights follow these in one GEMM
_SHARED_INPUTS = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "fc1", "up_proj": "fc1"}
_PRECISIONS: dict[type, str] = {
    NVFP4BlockScaling: "in FP4",
    Int8RowScaling: "in INT8",
    CustomRecipe: "under the recipe",
}


@dataclass
class Report:
    """By the names of modules."""

    converted: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    unfused: dict[str, str] = field(default_factory=dict)  # the blocks that run piece by piece, wholly or in part
    quantized_share: float = 0.0  # of a token's FLOPs in products with weights
    recipe: Recipe | None = None

    def __str__(self) -> str:
        precision = _PRECISIONS.get(type(self.recipe), "in FP8")
        runs = "would be quantized under a recipe" if self.recipe is None else f"run {precision}"
        summary = (
            f"Converted {len(self.converted)} layers and fused {len(self.fused)} blocks. "
            f"{self.quantized_share:.0%} of the FLOPs in products with weights {runs}."
        )
        return "\n".join([summary, *_lines("Piece by piece:", self.unfused), *_lines("Skipped", self.skipped)])


def _lines(verb: str, reasons: dict[str, str]) -> Iterator[str]:
    """One for all names that differ only in their numbers."""
    alike = defaultdict(list)
    for name, reason in reasons.items():
        alike[re.sub(r"(?<=\.)\d+\b", "*", name), reason].append(name)
    for (pattern, reason), names in alike.items():
        yield f"{verb} {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {reason}"


def _active_share(block: nn.Module, experts: nn.Module) -> float:
    """The share of its experts that a token meets."""
    owners = [block, *block.children(), getattr(block, "config", None), getattr(experts, "config", None)]
    chosen = [value for owner in owners for name in _TOP_K if isinstance(value := getattr(owner, name, None), int)]
    count = special_layers.expert_count(experts)
    return chosen[0] / count if chosen and count else 1.0


def _products(module: nn.Module, uses: float = 1.0, in_experts: bool = False) -> Iterator[tuple[nn.Module, float]]:
    """Each module, with the multiplications by its own weights that one token costs."""
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag) and "Norm" not in type(module).__name__:
        for name, weight in module.named_parameters(recurse=False):
            multiplies = "weight" in name or (in_experts and "bias" not in name)
            if multiplies and not nn.parameter.is_lazy(weight) and weight.dim() > 1:
                yield module, uses * weight.numel()
    for name, child in module.named_children():
        share = _active_share(module, child) if name == "experts" else 1.0
        yield from _products(child, uses * share, in_experts or name == "experts")


def _quantized_share(model: nn.Module, recipe: Recipe | None) -> float:
    total = quantized = 0.0
    for module, products in _products(model):
        total += products
        if isinstance(module, Converted) and (recipe is None or module._recipe is not None):
            quantized += products
    return quantized / total if total else 0.0


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of lists that are made of layers."""
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict)
    for name, child in module.named_children():
        child_is_a_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if listed and not child_is_a_list and any(isinstance(part, Converted) for part in list(child.modules())[1:]):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _has_other_adapters(part: nn.Module) -> bool:
    """Whether it is a layer of PEFT's that does more than plain LoRA."""
    if not type(part).__module__.startswith("peft."):
        return False
    base = getattr(part, "base_layer", None)
    weight = None if base is None else special_layers.matrix_of(base)
    return weight is None or lora.unwrap(part, torch.empty(0, dtype=weight.dtype, device="cpu"))[0] is part


def _why_in_pieces(name: str, layer: nn.Module, report: Report) -> str | None:
    """What is known before a call of a fused layer."""
    added, scales = special_layers.adapters(layer), dict[str, object]()
    for path, part in list(layer.named_modules())[1:]:
        if part in added or isinstance(part, nn.ModuleDict | nn.ParameterDict):
            continue
        if reason := report.skipped.get(f"{name}.{path}".lstrip(".")):
            return f"{path} is skipped, since {reason}"
        if stock.role_of(part) is None and _torch.has_call_hooks(part):
            return f"{path} has hooks, such as those of tensor parallelism or of its own fully_shard"
        if _has_other_adapters(part):
            return f"{path} has an adapter other than one plain LoRA"
        if stock.role_of(part) is None:
            return f"{path} does not run the code that Octavo knows"
        if isinstance(part, Converted) and part._gemms and vars(layer)["_recipe"] is STATIC:
            if part._recipe is not STATIC:
                return f"{path} uses no static scale, unlike other parts"
            group = _SHARED_INPUTS.get(path.rpartition(".")[2], path)
            if scales.setdefault(group, part.input_scale) != part.input_scale:
                return f"{path} cannot be joined, since its static scale is another"
        weight = _torch.own_parameters(part).get("weight")
        joined = ("gate_proj",) if isinstance(layer, FusedLatentLayer) else _JOINED_FIRST
        if weight is not None and path.removesuffix(".base_layer").endswith(joined):
            if gathered.travels_quantized(weight):
                return "FSDP gathers its FP8 weights apart"
            if isinstance(weight, QuantizedTensor) and len(weight) % BLOCK:
                return f"the FP8 weight of {path} cannot be joined, since its rows are no multiple of {BLOCK}"
    return None


def complete(report: Report, model: nn.Module, recipe: Recipe | None, fuse: bool) -> None:
    """Adds what follows from the model, once its layers are converted."""
    report.recipe, report.quantized_share = recipe, _quantized_share(model, recipe)
    for name in report.fused:
        if reason := _why_in_pieces(name, model.get_submodule(name), report):
            report.unfused[name] = reason
    layers = [name for name in report.fused if not isinstance(model.get_submodule(name), FusedMoe)]
    for name, block in _blocks(model):
        if not any(f"{fused}.".startswith(f"{name}.") for fused in layers):
            inner = getattr(block, _torch.CHECKPOINTED_CHILD, getattr(block, _torch.COMPILED_CHILD, block))
            unknown = f"Octavo has no fused layer for {subclasses.unwrapped(type(inner)).__name__}"
            report.unfused[name] = report.skipped.get(name, unknown if fuse else "fuse is False")
