"""Static scales in files: where in a model each writer's belong, and how other loaders get them."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._models import static_scales
from octavo.pytorch._models.files.codes import ROW, SQUARE, Entry, Stored, StoredCodes, layer_of, weight_key
from octavo.pytorch._models.files.layouts import Layout
from octavo.pytorch._models.static_scales import INPUT, Scale

_OF_CACHE = ("k_scale", "v_scale", "kv_scale")
_OF_EXPERT = re.compile(rf"(.+)\.(\d+)\.(\w+)\.{INPUT}")


def of_model(modules: dict[str, nn.Module]) -> dict[str, Scale]:
    """By their keys in the state dict."""
    return {
        f"{layer}.{name}".lstrip("."): scale
        for layer, module in modules.items()
        for name, scale in static_scales.of(module).items()
    }


def has_place(modules: dict[str, nn.Module], key: str) -> bool:
    module, name = modules.get(layer_of(key)), key.rpartition(".")[2]
    return module is not None and (name in static_scales.of(module) or not hasattr(module, name))


def _refusal(keys: list[str]) -> ValueError:
    kinds = {key.rpartition(".")[2]: key for key in reversed(keys)}
    return ValueError(
        f"load_fp8: the files hold {len(keys)} static scales or offsets that Octavo cannot keep, such as "
        f"{' and '.join(sorted(kinds.values()))}. It takes one FP8 scale for the input of a linear layer, and one each "
        "for a layer's keys and values, if the configuration declares them. Pass drop_static_scales=True to load the "
        "weights alone. Activations and the cache then stay unquantized, or are scaled by their own values."
    )


def read(modules: dict[str, nn.Module], entries: dict[str, Entry], layout: Layout) -> dict[str, Scale]:
    """Another writer's, by the keys that they get in the model. Those of experts are joined, as their weights are."""
    scales: dict[str, Scale] = {}
    of_experts: dict[str, dict[int, float]] = defaultdict(dict)
    refused = []
    for stored_key, entry in entries.items():
        key = re.sub("activation_scale$", INPUT, stored_key)
        numbers = entry.read().float().flatten().tolist() if isinstance(entry, Stored) else [torch.nan]
        name, expert = key.rpartition(".")[2], _OF_EXPERT.fullmatch(key)
        is_declared = layout.static_inputs if name.endswith(INPUT) else name in _OF_CACHE and layout.static_cache
        is_single = name in (INPUT, *_OF_CACHE)
        if name.endswith("zero_point") and not any(numbers):
            continue
        if not is_declared or (is_single and len(numbers) != 1):
            refused.append(stored_key)
        elif has_place(modules, key):
            scales[key] = numbers[0] if is_single else tuple(numbers)
        elif expert and int(expert[2]) < getattr(modules.get(expert[1]), "num_experts", 0):
            of_experts[f"{expert[1]}.{expert[3]}_{INPUT}"][int(expert[2])] = numbers[0]
        else:
            refused.append(stored_key)
    if refused:
        raise _refusal(refused)
    for key, each in of_experts.items():
        experts: Any = modules[layer_of(key)]
        scales[key] = tuple(each.get(number, 0.0) for number in range(experts.num_experts))
    for key, scale in scales.items():
        expected = "positive and finite, unless you pass drop_static_scales=True"
        _checks.require(static_scales.is_usable(scale), "load_fp8", key, expected, scale)
    return scales


def _in_rows(entry: StoredCodes) -> Any:
    return entry.read().regrouped(ROW)


def with_rows(modules: dict[str, nn.Module], entries: dict[str, Entry], scales: Collection[str]) -> dict[str, Entry]:
    """Tensor cores multiply an input that has one scale by a weight with one for each row, and not by blocks."""
    found = dict(entries)
    for layer in [layer_of(key) for key in scales if key.rpartition(".")[2] == INPUT]:
        entry = entries.get(weight_key(layer))
        has_blocks = isinstance(modules[layer], nn.Linear) and isinstance(entry, StoredCodes) and entry.block == SQUARE
        if isinstance(entry, StoredCodes) and has_blocks and _in_rows(entry) is not None:
            found[weight_key(layer)] = StoredCodes(entry.shape, ROW, functools.partial(_in_rows, entry))
    return found


def why_unused(key: str, has_recipe: bool) -> str:
    if key.endswith(_OF_CACHE):
        return "it is kept and not used, since Octavo's FP8 cache measures a scale for each head of each token"
    if has_recipe:
        return "it is kept and not used, since the recipe measures its own"
    return "it is kept and not used, since only a linear layer in FP8 with a scale for its weight or each row can"


def _tensor(scale: Scale) -> Tensor:
    return torch.tensor([scale], dtype=torch.float32, device="cpu")


def inputs_in_files(scales: dict[str, Scale], names: dict[str, str], in_fp8: Collection[str]) -> dict[str, Tensor]:
    """As compressed-tensors names them, given the files' name for each of the model's keys."""
    weights = {weight_key(layer_of(key)): scale for key, scale in scales.items() if key.rpartition(".")[2] == INPUT}
    return {names[key].removesuffix("weight") + INPUT: _tensor(each) for key, each in weights.items() if key in in_fp8}


def cache_in_files(modules: dict[str, nn.Module], scales: dict[str, Scale], names: dict[str, str]) -> dict[str, Tensor]:
    """Likewise. They belong to the attention, where ModelOpt has them on its projections."""
    tensors: dict[str, Tensor] = {}
    for key in [key for key in scales if key.rpartition(".")[2] in _OF_CACHE]:
        layer, name = layer_of(key), key.rpartition(".")[2]
        attention = layer_of(layer) if isinstance(modules[layer], nn.Linear) else layer
        inner = next((each for each in names if each.startswith(f"{attention}.")), None)
        if inner is not None:
            stored = names[inner].rsplit(".", inner.count(".") - attention.count("."))[0]
            tensors |= {f"{stored}.{side}_scale": _tensor(scales[key]) for side in name.removesuffix("_scale")}
    return tensors
