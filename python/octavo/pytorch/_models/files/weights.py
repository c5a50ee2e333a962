"""What the files hold for one model: their tensors under its keys, less those that it has no use for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._models import special_layers
from octavo.pytorch._models.convert import convert, stored_scales
from octavo.pytorch._models.converted import Converted, ConvertedLinear
from octavo.pytorch._models.experts import ConvertedExperts, stack_names
from octavo.pytorch._models.files import codes, layouts, names, stacks, static, transformers_config
from octavo.pytorch._models.files.codes import NVFP4, ROW, SQUARE, Block, Codes, Entry, Stored, StoredCodes, layer_of
from octavo.pytorch._models.files.state import is_norm, modules_of, state_of
from octavo.pytorch._models.files.weights_file import Notes
from octavo.pytorch._models.static_scales import Scale
from octavo.recipe import Float8RowScaling, Recipe

_RECIPES = {
    SQUARE: "None or Float8BlockScaling, since {} has a scale for each block",
    ROW: "None or Float8RowScaling, since {} has a scale for each row",
    NVFP4: "None, since {} is in NVFP4",
}
_STACKED = "a stack of experts keeps only FP8 whose scales are for whole blocks of 128 x 128"


class Weights(NamedTuple):
    entries: dict[str, Entry]
    quantized: dict[str, StoredCodes]  # those of the entries
    notes: Notes | None
    remarks: dict[str, str]  # for the conversion's report: what does not stay as it is stored, and why
    rules: list[Any] | None  # those by which Transformers has renamed them
    static_scales: dict[str, Scale]


def _quantized(entries: dict[str, Entry]) -> dict[str, StoredCodes]:
    return {key: entry for key, entry in entries.items() if isinstance(entry, StoredCodes)}


def _recover(stored: Stored, scales: Tensor, block: Block) -> Codes:
    return codes.recovered(stored.read().flatten(0, -2), scales, block)


def _with_noted_scales(entries: dict[str, Entry], notes: Notes, preferred: Block) -> dict[str, Entry]:
    """The weights that were saved as values, as codes again."""
    found: dict[str, Entry] = {}
    for key, numbers in notes.decoded_scales.items():
        if isinstance(stored := entries.get(key), Stored):
            scales = torch.tensor(numbers, dtype=torch.float32, device="cpu")
            fitting = [each for each in (preferred, SQUARE) if list(scales.shape) == codes.grid(stored.shape, each)]
            fitting = [SQUARE] if len(stored.shape) == 3 else fitting
            block = fitting[0] if fitting else ROW  # one short row fits both
            found[key] = StoredCodes(stored.shape, block, functools.partial(_recover, stored, scales, block))
    return entries | found


def _static_scales(
    modules: dict[str, nn.Module], stored: dict[str, Entry], layout: layouts.Layout, notes: Notes | None, drops: bool
) -> tuple[dict[str, Scale], dict[str, str]]:
    """Those to keep, and remarks on the others. In Octavo's own files the tensors are only for other loaders."""
    if drops:
        keys = stored if notes is None else notes.static_scales
        return {}, dict.fromkeys(keys, "it is a static scale, which drop_static_scales has dropped")
    if notes is None:
        return static.read(modules, stored, layout), {}
    for key in notes.static_scales:
        _checks.require(static.has_place(modules, key), "load_fp8", "the model", f"one with a place for {key}", "none")
    return notes.static_scales, {}


def _linear_layers(modules: list[nn.Module]) -> set[nn.Module]:
    """Those that convert() has taken or would take. It asks its filter only about the latter."""
    found: set[nn.Module] = {module for module in modules if isinstance(module, (ConvertedLinear, ConvertedExperts))}

    def note(_: str, module: nn.Module) -> bool:
        found.add(module)
        return False

    others = [module for module in modules if not (isinstance(module, Converted) or is_norm(module))]
    convert(nn.ModuleList(others), filter=note, head=True, routers=True, fuse=False)
    return found


def without_a_layer(modules: dict[str, nn.Module], quantized: dict[str, StoredCodes]) -> dict[str, str]:
    """The weights that the model cannot hold as codes, with the cause."""
    owners = {key: modules.get(layer_of(key)) for key in quantized}
    linears = _linear_layers([owner for owner in owners.values() if owner is not None])
    linears -= {module for module in special_layers.uncalled(modules[""]) if not isinstance(module, Converted)}
    causes = {}
    for key, owner in owners.items():
        if len(quantized[key].shape) == 3:
            if owner not in linears or key.rpartition(".")[2] not in stack_names(owner):
                causes[key] = "it belongs to no experts that convert() takes"
            elif quantized[key].block != SQUARE:
                causes[key] = _STACKED
        elif owner not in linears or key != codes.weight_key(layer_of(key)):
            causes[key] = "it belongs to no linear layer that convert() takes"
        elif quantized[key].block != SQUARE and not isinstance(owner, nn.Linear):
            causes[key] = "only an nn.Linear takes scales along its rows"
    return causes


def _unheld_stacks(
    quantized: dict[str, StoredCodes], causes: dict[str, str], is_own: bool, recipe: Recipe | None
) -> dict[str, str]:
    """Those of experts that must be decoded, with the cause. The stacks of one module share their fate."""
    shapes = {key: entry.shape for key, entry in quantized.items() if len(entry.shape) == 3}
    by_module = {layer_of(key): cause for key, cause in causes.items()}
    for key, shape in shapes.items():
        if not (is_own or stacks.has_whole_blocks(shape)):
            by_module[layer_of(key)] = _STACKED
        elif shape[1] % SQUARE[0] and recipe is not None and not scales_for(recipe)[1]:
            by_module[layer_of(key)] = "its experts share blocks, which the recipe would round again"
    return {key: by_module[layer_of(key)] for key in shapes if layer_of(key) in by_module}


def for_model(
    model: nn.Module,
    entries: dict[str, Entry],
    layout: layouts.Layout,
    notes: Notes | None,
    recipe: Recipe | None,
    drop_static_scales: bool,
) -> Weights:
    """Raises if they cannot be used under the recipe."""
    has_codes = _quantized(entries) or (notes and notes.decoded_scales)
    _checks.require(bool(has_codes), "load_fp8", "the weights", "in FP8 (convert() takes any others)", "none")
    for entry in _quantized(entries).values():
        entry.read()  # which checks its scales
    modules = modules_of(model)
    state, decoded, rules = state_of(model, modules), list[str](), None
    if names.has_rules(modules[""]) and (notes is None or notes.is_renamed):
        entries, decoded, rules = names.to_model(modules[""], entries, state)
    causes = {key: _STACKED if len(entries[key].shape) == 3 else "Transformers cuts up its blocks" for key in decoded}
    others = {key: entry for key, entry in entries.items() if key not in state}
    unused = {key for key in others if notes is None and transformers_config.is_left_over(modules[""], key)}
    may_have_scales = notes is None or bool(notes.static_scales)
    calibrated = {
        key: others[key] for key in others if may_have_scales and key not in unused and layouts.is_static_scale(key)
    }
    scales, remarks = _static_scales(modules, calibrated, layout, notes, drop_static_scales)
    remarks |= {key: "the model has no use for it" for key in others if key in unused}
    entries = {key: entry for key, entry in entries.items() if key not in unused and key not in calibrated}
    if notes is None:
        causes |= without_a_layer(modules, {key: entry for key, entry in _quantized(entries).items() if key in state})
    else:
        entries = _with_noted_scales(entries, notes, scales_for(recipe)[0])
    if recipe is None:
        entries = static.with_rows(modules, entries, scales)
    coded = {key: entry for key, entry in _quantized(entries).items() if key in state}
    causes |= _unheld_stacks(coded, causes, notes is not None, recipe)
    for key in causes.keys() & coded.keys():
        read: Callable[[], Tensor] = functools.partial(codes.values_of, entries[key], state[key].dtype)
        entries[key] = Stored(entries[key].shape, state[key].dtype, read)
    remarks |= {layer_of(key): f"its stored codes were decoded, since {cause}" for key, cause in causes.items()}
    _check_scales(_quantized(entries), recipe)
    return Weights(entries, _quantized(entries), notes, remarks, rules, scales)


def scales_for(recipe: Recipe | None) -> tuple[Block, bool]:
    """The blocks of the weights that it takes as they are, and whether their scales must be powers of two."""
    if isinstance(recipe, Float8RowScaling):
        weight = recipe._settings().recipe.of_layer("").weight
        _checks.require(weight.format == "e4m3", "load_fp8", "the recipe's format for weights", "E4M3", weight.format)
        return ROW, weight.power_of_two
    return SQUARE, stored_scales(recipe, "load_fp8")


def _check_scales(quantized: dict[str, StoredCodes], recipe: Recipe | None) -> None:
    """That the recipe would round no weight a second time."""
    block, power_of_two = scales_for(recipe)
    for key, entry in quantized.items() if recipe is not None else ():
        if entry.block != block:
            _checks.require(False, "load_fp8", "recipe", _RECIPES[entry.block].format(key), type(recipe).__name__)
        if power_of_two and (entry.read().scales.frexp().mantissa != 0.5).any():
            option = "use_f32_scales=True" if block == SQUARE else "use_power_2_scales=False"
            raise ValueError(f"load_fp8: the scales of {key} are not all powers of two; {option} takes any")
