"""The scales that a calibration has fixed for activations and the KV cache, as attributes of a model's modules.

They are numbers and not buffers: `.to(dtype)` cannot round them, and the host can tell which layers share one.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._models.converted import ConvertedLinear
from octavo.pytorch._models.families.llama import FusedLayer
from octavo.pytorch._models.static_recipe import STATIC

Scale = float | tuple[float, ...]  # what decodes the values. Experts have one each.
INPUT = "input_scale"
_RECORD = "_static_scales"


class _Record(NamedTuple):
    names: tuple[str, ...]
    hooks: tuple[Any, ...]


def is_usable(scale: Scale) -> bool:
    """An expert that the calibration never met has 0."""
    if isinstance(scale, tuple):
        return all(0 <= each < math.inf for each in scale)
    return torch.finfo(torch.float32).tiny <= scale < 1 / torch.finfo(torch.float32).tiny


def of(module: nn.Module) -> dict[str, Scale]:
    record = vars(module).get(_RECORD)
    return {} if record is None else {name: getattr(module, name) for name in record.names}


def _save(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, scale in of(module).items():
        state[prefix + name] = torch.tensor(scale, dtype=torch.float32, device="cpu")


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
    *_, missing, _, errors = arguments
    for name, old in of(module).items():
        key, shape = prefix + name, [len(old)] if isinstance(old, tuple) else []
        if key not in state:
            missing.append(key)
            continue
        given = state.pop(key)
        if isinstance(given, Tensor) and not given.is_meta and given.numel() == math.prod(shape):
            numbers = given.float().flatten().tolist()
            if is_usable(new := tuple(numbers) if shape else numbers[0]):
                setattr(module, name, new)
                continue
        errors.append(f"{key} must be a tensor of shape {shape} with positive scales, got {given!r:.80}")


def drop(module: nn.Module) -> None:
    record = vars(module).pop(_RECORD, _Record((), ()))
    for name in record.names:
        delattr(module, name)
    for hook in record.hooks:
        hook.remove()


def keep(module: Any, scales: Mapping[str, Scale]) -> None:
    """In place of those that it has. They go into its state dict."""
    drop(module)
    if scales:
        hooks = module.register_state_dict_post_hook(_save), module.register_load_state_dict_pre_hook(_load)
        vars(module).update(scales, **{_RECORD: _Record(tuple(scales), hooks)})


def apply(model: nn.Module) -> bool:
    """Has the layers without a recipe use the scales that they can. Tells whether there are any."""
    linears = [each for each in model.modules() if isinstance(each, ConvertedLinear) and each._takes_input_scale]
    for linear in linears:
        linear._recipe = linear._recipe or STATIC
    static = {linear for linear in linears if linear._recipe is STATIC}
    for layer in model.modules() if static else ():
        if isinstance(layer, FusedLayer) and not static.isdisjoint(layer.modules()):
            layer._recipe = layer._recipe or STATIC
    return bool(static)
