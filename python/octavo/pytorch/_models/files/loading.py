"""Puts stored weights into a model, one at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._layers.module import Device, resolve_device
from octavo.pytorch._models import report, static_scales
from octavo.pytorch._models.convert import convert
from octavo.pytorch._models.converted import Converted, ConvertedLinear
from octavo.pytorch._models.files import stacks, static, transformers_config
from octavo.pytorch._models.files.codes import Block, Codes, Entry, Stored, StoredCodes, layer_of, weight_key
from octavo.pytorch._models.files.state import EXTRA_STATE, is_norm, modules_of, plain_name, state_of
from octavo.pytorch._models.files.weights import Weights, without_a_layer
from octavo.pytorch._models.static_recipe import STATIC
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Recipe


def _are_same(first: Entry, second: Entry) -> bool:
    def same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and (all(map(same, a, b)) if isinstance(a, Codes) else a == b)
        return a.dtype == b.dtype and torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (a, b)))

    return same(first.read(), second.read())


def _sources(state: dict[str, Tensor], weights: Weights, tied: dict[str, str]) -> dict[str, str]:
    """The stored key for each of the model's. Tied keys stay tied unless their stored values differ."""
    sharing = defaultdict(list)
    for key, value in state.items():
        sharing[id(value)].append(key)
    sources, entries = {}, weights.entries
    for keys in sharing.values():
        stored = [key for key in keys if key in entries]
        for key in stored:
            sources[key] = next(other for other in stored if other == key or _are_same(entries[other], entries[key]))
        for key in keys if stored else []:
            sources.setdefault(key, sources[tied[key] if tied.get(key) in stored else stored[0]])
    # Accelerate's `init_empty_weights` builds a model without its ties.
    return sources | {key: sources[tied[key]] for key in state if key not in sources and tied.get(key) in sources}


def _check_fit(
    modules: dict[str, nn.Module], state: dict[str, Tensor], weights: Weights, sources: dict[str, str]
) -> None:
    faults = [f"{key} is missing" for key in state if key not in sources and not key.endswith(EXTRA_STATE)]
    faults += [f"{key} is sharded; load first" for key, value in state.items() if _torch.is_dtensor(value)]
    for key, value in weights.entries.items():
        if key not in state or (not key.endswith(EXTRA_STATE) and state[key].shape != value.shape):
            faults.append(f"{key} of shape {list(value.shape)} has no place")
        elif isinstance(value, StoredCodes):
            continue
        elif value.dtype.is_floating_point and value.dtype.itemsize == 1:
            faults.append(f"{key} is {value.dtype}, not E4M3")
        elif value.dtype.is_floating_point != state[key].is_floating_point():
            faults.append(f"{key} is {value.dtype}, where the model has {state[key].dtype}")
    places: dict[tuple[int, str], str] = {}
    for key, source in sources.items():
        if places.setdefault((id(modules.get(layer_of(key), key)), key.rpartition(".")[2]), source) != source:
            faults.append(f"{key} differs from what is stored under its module's other name")
    quantized = {key: weights.quantized[source] for key, source in sources.items() if source in weights.quantized}
    faults += [f"{key} is in FP8, but {cause}" for key, cause in without_a_layer(modules, quantized).items()]
    if faults:
        raise ValueError(f"load_fp8: the file does not fit the model in {len(faults)} places: {'; '.join(faults[:5])}")


def _dtypes(model: nn.Module, state: dict[str, Tensor], weights: Weights, given: bool) -> dict[str, torch.dtype]:
    """For each stored key, the dtype that it gets in the model."""
    own = {key: state[key].dtype for key in weights.entries}
    noted = {} if weights.notes is None else weights.notes.dtypes
    stored = {
        key: value.dtype if isinstance(value, Stored) else noted.get(key, own[key])
        for key, value in weights.entries.items()
    }
    if given:  # it says what to compute in, but if that is what the stored model computed in, nothing is narrowed
        alike = bool(noted) and all(own[key] == stored[key] for key in weights.quantized)
        return {key: torch.promote_types(own[key], stored[key]) for key in own} if alike else own
    if weights.notes is not None:
        return stored
    # Other writers count on Transformers, which casts to the configuration's dtype.
    return {
        key: stored[key]
        if transformers_config.is_kept_in_fp32(model, key) or not isinstance(state[key], nn.Parameter)
        else own[key]
        for key in own
    }


def _stored_weight(
    linear: nn.Module, stored: Codes, like: Tensor, dtype: torch.dtype, power_of_two: bool
) -> nn.Parameter:
    if like.dim() == 3:
        return nn.Parameter(stacks.held(stored, like.shape, dtype, power_of_two), requires_grad=False)
    matrix = (stored.transposed() if linear._transposed else stored).held(dtype, power_of_two)
    return nn.Parameter(block_weights.transposed(matrix) if linear._transposed else matrix, requires_grad=False)


def _would_be_rounded_again(weight: Any) -> bool:
    """If it were decoded. So it is with one scale for a whole matrix, which a recipe measures for each block or row."""
    values = weight.dequantize(dtype=torch.float32)
    return bool((weight.quantizer(values).dequantize() - values).norm() > 2**-8 * values.norm())


def _plain_tensor(
    module: nn.Module, old: Tensor, stored: Stored, dtype: torch.dtype, device: torch.device, is_taken: bool
) -> Tensor:
    """The old tensor itself, where it can hold the stored values."""
    new, is_in_fp8 = old, isinstance(old, QuantizedTensor) and isinstance(module, Converted)
    if old.is_meta or is_in_fp8 or old.dtype != dtype or is_taken:
        new = torch.empty(old.shape, dtype=dtype, device=device)
        new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    if type(new) in _torch.PLAIN:
        new.detach().copy_(stored.read())
    return new


def _keep_static_scales(modules: dict[str, nn.Module], scales: dict[str, static_scales.Scale]) -> None:
    by_module: dict[nn.Module, dict[str, static_scales.Scale]] = {module: {} for module in modules.values()}
    for key, scale in scales.items():
        by_module[modules[layer_of(key)]][key.rpartition(".")[2]] = scale
    for module, own in by_module.items():
        static_scales.keep(module, own)
        if isinstance(module, ConvertedLinear):
            has_rows = getattr(module.weight, "quantizer", None) == block_weights.row_quantizer(False)
            module._takes_input_scale = has_rows and static_scales.INPUT in own
            module._needs_its_codes |= module._takes_input_scale and _would_be_rounded_again(module.weight)


def _unused_scales(modules: dict[str, nn.Module], keys: Iterable[str], has_recipe: bool) -> Iterator[tuple[str, str]]:
    for key in keys:
        if not (key.endswith(static_scales.INPUT) and vars(modules[layer_of(key)]).get("_recipe") is STATIC):
            yield key, static.why_unused(key, has_recipe)


def put_weights(
    model: nn.Module, weights: Weights, recipe: Recipe | None, power_of_two: bool, device: Device, given: bool
) -> None:
    """Converts the model and fills it, or raises before it has changed."""
    modules, tied = modules_of(model), transformers_config.tied_keys(model)
    state = state_of(model, modules)
    sources = _sources(state, weights, tied)
    _check_fit(modules, state, weights, sources)
    dtypes, default_device = _dtypes(model, state, weights, given), resolve_device(device)
    buffers = transformers_config.computed_buffers(modules[""], state)
    keys = {key: sources.get(plain_name(key)) for key in model.state_dict(keep_vars=True)}
    norms = () if weights.notes is None else weights.notes.unconverted_norms

    noted = {} if weights.notes is None else weights.notes.dtypes
    experts = {
        layer_of(key)
        for key in state
        if state[key].dim() == 3 and (key in noted or sources.get(key) in weights.quantized)
    }
    experts -= weights.remarks.keys()  # a recipe would round their decoded values again

    def was_converted(name: str, module: nn.Module) -> bool:
        name = plain_name(name)
        in_fp8 = sources.get(weight_key(name)) in weights.quantized or name in experts
        return in_fp8 or isinstance(module, Converted) or (is_norm(module) and name not in norms)

    _keep_static_scales(modules, {})  # those of a given model belong to its old weights
    convert(model, recipe, head=True, routers=True, filter=was_converted)

    loaded: dict[str, Tensor] = {}
    file_scales: dict[str, tuple[Block, Tensor]] = {}
    taken: set[int] = set()
    for key, source in sources.items():
        old, module, name = state.pop(key), modules.get(layer_of(key)), key.rpartition(".")[2]
        if module is None or getattr(module, name, None) is not old:
            continue  # it is extra state or a hook's, or was replaced under another name of its module
        if source not in loaded:
            place, stored = default_device if old.is_meta else old.device, weights.entries[source]
            if isinstance(stored, StoredCodes):
                read = stored.read()
                loaded[source] = _stored_weight(module, read.to(place), old, dtypes[source], power_of_two)
                file_scales[source] = (
                    read.block,
                    (read.scales if read.tensor_scale is None else read.tensor_scale).clone(),
                )
            else:
                loaded[source] = _plain_tensor(module, old, stored, dtypes[source], place, id(old) in taken)
            taken.add(id(old))
        setattr(module, name, loaded[source])
        if isinstance(module, ConvertedLinear) and name == "weight":
            module._file_scales = file_scales.get(source)
            has_codes = recipe is not None and source in weights.quantized
            module._needs_its_codes = has_codes and _would_be_rounded_again(loaded[source])
    # Modules and hooks may have their own ways to load. What is in place already costs them no memory.
    plain = {
        key: loaded[source].detach() if type(loaded.get(source)) in _torch.PLAIN else weights.entries[source].read()
        for key, source in keys.items()
        if source and source not in weights.quantized
    }
    model.load_state_dict(plain, strict=False)
    for key, buffer in buffers.items():
        setattr(modules[layer_of(key)], key.rpartition(".")[2], buffer.to(default_device))
    for key in [key for key, other in tied.items() if sources.get(key) != sources.get(other)]:
        del tied[key]
    account = vars(model)["conversion_report"]
    _keep_static_scales(modules, weights.static_scales)
    in_effect = STATIC if static_scales.apply(model) else recipe
    account.skipped |= weights.remarks | dict(_unused_scales(modules, weights.static_scales, recipe is not None))
    report.complete(account, model, in_effect, fuse=True)  # whether weights can be joined depends on their format
