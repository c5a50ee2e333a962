"""convert: puts Octavo's layers in place of a model's own."""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._layers.module import Module
from octavo.pytorch._models import attention, experts, special_layers, static_scales, stock, subclasses, torchtitan
from octavo.pytorch._models.adapter_scales import adapt_peft
from octavo.pytorch._models.converted import (
    Converted,
    ConvertedConv1D,
    ConvertedLinear,
    ConvertedNorm,
    ConvertedProduct,
    become,
    clash,
    is_derivable,
)
from octavo.pytorch._models.experts import ConvertedExperts
from octavo.pytorch._models.families.latent import FusedLatentLayer
from octavo.pytorch._models.families.llama import FusedLayer
from octavo.pytorch._models.families.moe import FusedMoe
from octavo.pytorch._models.families.stack import fuse_stacks
from octavo.pytorch._models.head.model import fuse_losses
from octavo.pytorch._models.report import Report, complete
from octavo.pytorch._models.serving.generate import fuse_generation
from octavo.pytorch._models.sharded import frozen
from octavo.pytorch._models.static_recipe import STATIC
from octavo.pytorch._models.unconvert import ENCODER_ACTIVATION
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Float8BlockScaling, Recipe

_Model = TypeVar("_Model", bound=nn.Module)
Filter = Callable[[str, nn.Module], bool]

_KINDS: dict[str, type[Converted]] = {
    "linear": ConvertedLinear,
    "conv1d": ConvertedConv1D,
    "norm": ConvertedNorm,
    "experts": ConvertedExperts,
}
_FUSED: dict[str, type[Converted]] = {"layer": FusedLayer, "moe": FusedMoe}
_PRODUCTS = (ConvertedProduct, ConvertedExperts)


def _kind_of(module: nn.Module, declared: subclasses.Declared) -> tuple[type[Converted] | None, Any]:
    """What it would become, and the known class whose maths it has."""
    if torchtitan.has_plain_product(module):
        return torchtitan.ConvertedTitanLinear, nn.Linear
    known = subclasses.known_class(module, declared)
    code = None if known is None else stock.code_of(known)
    return None if code is None else _KINDS.get(code.role), known


def _refusal(module: nn.Module, kind: type[Converted] | None, code: stock.Code | None) -> str | None:
    """Why a module that looks like a linear layer, a norm or experts stays. None if it may go, or is none of them."""
    name = subclasses.unwrapped(type(module)).__name__
    if kind is None or code is None:
        if isinstance(module, nn.Embedding):
            return "it is an embedding"
        related = isinstance(module, (nn.Linear, nn.LayerNorm, nn.RMSNorm)) or name.endswith(
            ("Norm", "Linear", "Experts")
        )
        return f"Octavo does not know what {name} computes" if related and _torch.own_parameters(module) else None
    reason = experts.refusal(module, code) if kind is ConvertedExperts else _refusal_of_layer(module, kind, code)
    if reason is None and (member := clash(module, kind)):
        return f"Octavo's layer needs the name of its {member}"
    return reason


def _refusal_of_layer(module: nn.Module, kind: type[Converted], code: stock.Code) -> str | None:
    weight = _torch.own_parameters(module).get("weight")
    if weight is None:
        return "it has no weight parameter"
    if id(module.weight) != id(weight):
        return "its weight is computed when it is read"
    epsilons = [getattr(module, each) for each in ("eps", "variance_epsilon") if hasattr(module, each)]
    if kind is ConvertedNorm and epsilons[:1] != epsilons[-1:]:
        return "its eps and its variance_epsilon differ"
    if kind._replaces in vars(module) or not code.is_stock():
        return f"its {kind._replaces} has been replaced"
    own = _torch.local(weight)
    if type(own) not in _torch.PLAIN or weight.dtype not in FLOATS:
        return f"its weight is a {type(own).__name__} of {weight.dtype}"
    return None


def _filtered(filter: Filter | None, name: str, module: nn.Module, is_stack: bool) -> str | None:
    """Why the filter does not pass it. One that judges a layer by its `weight` cannot pass a stack of experts."""
    try:
        return None if filter is None or filter(name, module) else "the filter left it out"
    except AttributeError as error:
        if not (is_stack and error.obj is module):
            raise
        return f"the filter reads its {error.name}, which stacked experts do not have"


def _fuse(model: nn.Module, recipe: Recipe | None, report: Report, keep_padding: bool) -> None:
    for name, layer in model.named_modules():
        code = subclasses.code_of(layer)
        if code is None or code.role not in _FUSED or isinstance(layer, Converted):
            continue
        if sys.modules["transformers"].__version__.startswith("4."):
            report.skipped[name] = "fused blocks need Transformers 5"
        elif "forward" in vars(layer):
            report.skipped[name] = "its forward has been replaced"
        else:
            latent = code.role == "layer" and code.family is not None and code.family.latent
            become(layer, FusedLatentLayer if latent else _FUSED[code.role], name, recipe)
    fuse_stacks(model, keep_padding)
    fuse_losses(model)
    fuse_generation(model)
    attention.adopt(model)


def _unreached(model: nn.Module, report: Report) -> str:
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(report.skipped.items())[:8])
    hint = "\nPass treat_as for classes of your own, and use autocast for Octavo's own layers."
    return f"convert: the recipe would reach no linear layer of {type(model).__name__}{reasons}{hint}"


def _sharded_weights(linears: dict[Any, type[ConvertedLinear]]) -> dict[int, Any]:
    """FSDP's records of the weights that are sharded and not yet in FP8, by their ids."""
    records = {id(record.sharded_param): record for record in _torch.fsdp2_records() if frozen.can_keep(record)}
    found = {}
    for linear, kind in linears.items():
        weight = linear.weight
        is_gathered = _torch.is_fsdp_managed(linear) and _torch.fsdp2_record_of(weight) is not None
        if isinstance(weight, QuantizedTensor) or frozen.is_kept(weight):
            continue
        if id(weight) in records and not kind._transposed:
            found[id(weight)] = records[id(weight)]
        elif is_gathered or _torch.is_dtensor(weight):
            raise ValueError("convert: these shards cannot be made FP8; pass fp8_weights before you shard the model")
    return found


def _store_weights(
    model: nn.Module, left_out: set[nn.Module], sharded: dict[int, Any], power_of_two: bool
) -> list[str]:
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
        elif id(linear.weight) in sharded:
            frozen.store(sharded.pop(id(linear.weight)), power_of_two, sharing)
        elif not frozen.is_kept(linear.weight):
            matrix = block_weights.quantize(linear._matrix(), power_of_two)
            weight: Tensor = block_weights.transposed(matrix) if linear._transposed else matrix
            stored = nn.Parameter(weight, requires_grad=False)
            for module in sharing:
                module.weight = stored
    return tied


def _store_stacks(model: nn.Module, left_out: set[nn.Module], recipe: Recipe | None, report: Report) -> None:
    """Likewise for experts. A stack is stored as one matrix of all its rows."""
    power_of_two = stored_scales(recipe, "convert")
    uses = Counter(id(each) for module in model.modules() for each in _torch.own_parameters(module).values())
    for name, module in model.named_modules():
        if not isinstance(module, ConvertedExperts) or module in left_out:
            continue
        for own in experts.stack_names(module):
            stack, reason = getattr(module, own), None
            if _torch.is_dtensor(stack) or _torch.is_fsdp_managed(module):
                reason = "it is sharded already"
            elif uses[id(stack)] != 1:
                reason = "it is tied or computed"
            elif recipe is not None and not power_of_two and stack.shape[1] % block_weights.BLOCK:
                reason = "its experts would share blocks, which the recipe would round again"
            elif not isinstance(stack, QuantizedTensor):
                setattr(module, own, nn.Parameter(block_weights.quantize(stack, power_of_two), requires_grad=False))
            if reason:
                report.skipped[f"{name}.{own}".lstrip(".")] = f"{reason}, so it is not stored in FP8"


def convert(
    model: _Model,
    recipe: Recipe | None = None,
    *,
    filter: Filter | None = None,
    head: bool = False,
    routers: bool = False,
    fuse: bool = True,
    keep_padding: bool = False,
    fp8_weights: bool = False,
    treat_as: subclasses.Declared | None = None,
) -> _Model:
    """Makes the linear layers, experts and norms of a PyTorch or Hugging Face Transformers model Octavo's, in place.

    Each converted module stays the same object and an instance of its class. So parameters, ties, hooks and the keys of
    the state dict survive, and `save_pretrained`, `generate`, `Trainer` and PEFT's LoRA work as before. Embeddings,
    adapters and classes whose maths Octavo does not know are left alone. `unconvert` goes back, and docs/models.md is
    the guide.

    Args:
        model: Any `torch.nn.Module`. Converting it again changes the recipe of the layers that `filter` passes.
        recipe: What the layers run under, unless an `autocast` encloses them. With neither, nothing is quantized
            but the inputs for which `load_fp8` has found static scales.
        filter: A function `(name, module)` that returns False for each layer that must stay as it is.
        head: Also converts the model's output layer.
        routers: Also converts the routers of mixtures of experts.
        fuse: Runs each decoder layer of a known family, such as Llama, Qwen or Mixtral, as one fused block, and the
            head together with its loss. Fused blocks need Transformers 5.
        keep_padding: Makes fused layers compute all padding, for a loss of your own that reads it. Otherwise their
            results are zeros at padding that no label counts.
        fp8_weights: Keeps the weights in FP8 alone, with a scale for each 128 x 128, and freezes them. The recipe must
            then be `Float8BlockScaling`, or None to leave the activations unquantized.
        treat_as: Declares what classes of your own compute, as in `{MyLinear: nn.Linear}`. Each is tried on random
            values, and refused if its results differ.

    Returns:
        The same model. Its new attribute `conversion_report` says what was converted, fused and skipped, and why.

    Raises:
        ValueError: If a recipe would reach no linear layer. The model is then unchanged.

    Example:
        ```python
        from octavo.recipe import Float8BlockScaling

        model = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 64), torch.nn.GELU())
        te.convert(model, Float8BlockScaling())
        print(model.conversion_report)
        model(torch.randn(4, 32)).sum().backward()
        ```
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, got {type(model).__name__}")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"convert: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    power_of_two = stored_scales(recipe, "convert") if fp8_weights else False
    real = not fp8_weights or not any(parameter.is_meta for parameter in model.parameters())
    _checks.require(real, "convert", "fp8_weights", "False for a model on the meta device", fp8_weights)
    declared = {} if treat_as is None else treat_as
    subclasses.check_declarations(declared)

    report, adapters, chosen = Report(), special_layers.adapters(model), []
    heads, gates = set() if head else special_layers.heads(model), set() if routers else special_layers.routers(model)
    uncalled = special_layers.uncalled(model)
    left_out: set[nn.Module] = set()  # of those that an earlier call converted
    for name, module in model.named_modules():
        is_converted = isinstance(module, (*_PRODUCTS, ConvertedNorm))
        if is_converted and (reason := _filtered(filter, name, module, isinstance(module, ConvertedExperts))):
            report.skipped[name] = reason
            left_out.add(module)
        if isinstance(module, Module):
            continue
        kind, known = _kind_of(module, declared)
        if reason := _refusal(module, kind, known and stock.code_of(known)):
            report.skipped[name] = reason
        elif kind is not None and module in adapters:
            report.skipped[name] = "it belongs to an adapter"
        elif kind is not None and module in heads:
            report.skipped[name] = "it is the head; pass head=True to convert it"
        elif kind is not None and module in gates:
            report.skipped[name] = "it is a router; pass routers=True to convert it"
        elif kind is not None and module in uncalled:
            report.skipped[name] = "nn.MultiheadAttention reads its weight without calling it"
        elif kind is not None and (reason := _filtered(filter, name, module, kind is ConvertedExperts)):
            report.skipped[name] = reason
        elif kind is not None and not is_derivable(module, kind, known):
            report.skipped[name] = "its class refuses a subclass"
        elif kind is not None:
            chosen.append((module, kind, name))
    subclasses.check_maths({name: module for module, kind, name in chosen if kind._replaces == "forward"}, declared)
    kinds = {module: type(module) for module in model.modules() if module not in left_out}
    kinds |= {module: kind for module, kind, _ in chosen}
    linears = {module: kind for module, kind in kinds.items() if issubclass(kind, ConvertedLinear)}
    if recipe is not None and not any(issubclass(kind, _PRODUCTS) for kind in kinds.values()):
        raise ValueError(_unreached(model, report))
    if fp8_weights and any(issubclass(kind, torchtitan.ConvertedTitanLinear) for kind in kinds.values()):
        raise ValueError("convert: fp8_weights must be False for torchtitan's layers, whose weights may be stacks")
    sharded = _sharded_weights(linears) if fp8_weights else {}
    for module, kind, name in chosen:  # only now, so that an error leaves the model as it was
        become(module, kind, name, recipe, _kind_of(module, declared)[1])
        if isinstance(module, ConvertedExperts):
            module._scale_each_expert()
    if fuse:
        _fuse(model, recipe, report, keep_padding)
    for name, module in model.named_modules():
        if isinstance(module, Converted) and module not in left_out:
            module._recipe = recipe
            if not isinstance(module, (FusedLayer, FusedMoe)):
                report.converted.append(name)
            elif not (report.fused and name.startswith(f"{report.fused[-1]}.".lstrip("."))):  # or it is a layer's part
                report.fused.append(name)
        elif isinstance(module, nn.TransformerEncoderLayer):
            vars(module).setdefault(ENCODER_ACTIVATION, module.activation_relu_or_gelu)
            module.activation_relu_or_gelu = 0  # or its own fast path would go around its children in evaluation
    if fp8_weights:
        for name in _store_weights(model, left_out, sharded, power_of_two):
            report.skipped[f"{name}.weight"] = "another kind of module shares it, so it is not stored in FP8"
        _store_stacks(model, left_out, recipe, report)
    complete(report, model, STATIC if static_scales.apply(model) and recipe is None else recipe, fuse)
    adapt_peft()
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
