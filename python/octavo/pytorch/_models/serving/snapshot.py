"""What a CUDA graph took for granted when it was captured."""

import operator
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._layers.module import Module
from octavo.pytorch._models import stock
from octavo.pytorch._quantization.tensor import QuantizedTensor

_REGISTRIES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
    ("transformers.masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS"),
    ("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS"),
)


def _registered() -> list[object]:
    return [function for home, name in _REGISTRIES for function in getattr(sys.modules[home], name).values()]


def _namespaces(modules: list[Any]) -> list[Any]:
    """Of the classes of these modules, and of the files whose functions those call."""
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__[:-1]}
    homes = {kind.__module__ for kind in classes} | {"torch.nn.functional", *(home for home, _ in _REGISTRIES[1:])}
    return [vars(each) for each in chain(classes, (sys.modules[home] for home in homes))]


class Snapshot:
    """The identity of every attribute, hook and function of a model, and the address of every tensor.

    It keeps them alive, so that a graph that is out of date still reads memory of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
        states = [state for module in modules if isinstance(module, Module) for state in module._scaling]
        recipes = {id(recipe): recipe for module in modules if (recipe := vars(module).get("_recipe")) is not None}
        attributes = [vars(each) for each in chain(modules, configs.values(), recipes.values(), states)]
        members = [value for own in attributes for value in own.values() if isinstance(value, (dict, list, set))]
        self._collections: list[Any] = [*attributes, *members, *_namespaces(modules), *_torch.global_hooks()]
        self._views = [each.values() if hasattr(each, "values") else each for each in self._collections if each]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._sizes = list(map(len, self._collections))
        self._values = list(self._present_values())
        self._memory = [part.detach() for part in self._parts()]
        self._addresses = list(map(Tensor.data_ptr, self._memory))

    def _present_values(self) -> Iterable[object]:
        return chain(map(type, self._modules), _registered(), chain.from_iterable(self._views))

    def _parts(self) -> Iterable[Tensor]:
        for tensor in self._tensors:
            yield from tensor._parts().values() if isinstance(tensor, QuantizedTensor) else (tensor,)

    def holds(self) -> bool:
        return (
            list(map(len, self._collections)) == self._sizes
            and not stock.has_function_modes()
            and all(map(operator.is_, self._present_values(), self._values))
            and list(map(Tensor.data_ptr, self._parts())) == self._addresses
        )
