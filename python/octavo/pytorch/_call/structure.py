"""Whether a call's structure holds all that its description can read."""

import operator
import types
from typing import Any

from torch import nn

from octavo.pytorch import _torch

_OWN_PACKAGES = ("octavo.", "transformer_engine.")
# The ways in which a description could read a number, a flag or a text out of a leaf.
_READERS = ("__bool__", "__len__", "__float__", "__index__", "__iter__", "__getitem__", "__str__")
# What a layer looks up on the class of a part, to see whether it is stock.
_behaviour = operator.attrgetter("forward", "__call__", "__getattr__", "delay_wgrad_compute")


def hides_nothing(leaf: Any) -> bool:
    """Whether a description can read no more of it than the structure holds: a function, but no NumPy number."""
    if type(leaf) in _torch.PLAIN:
        return bool(leaf.numel() == 0)  # as an absent bias is
    if isinstance(leaf, tuple):
        return not hasattr(leaf, "__dict__")
    return all(getattr(type(leaf), name, None) is getattr(object, name, None) for name in _READERS)


def _users_bases(kind: type) -> list[type]:
    return [
        base for base in kind.__mro__ if not (base.__module__.startswith(_OWN_PACKAGES) or base in nn.Module.__mro__)
    ]


def _computes_attributes(kind: type) -> bool:
    """Whether a user's class among its bases could give a description anything but the module's stored attributes."""
    own = [base for base in kind.__mro__ if base.__module__.startswith(_OWN_PACKAGES)]
    private = {name for base in own for name in vars(base) if name.startswith("_") and not hasattr(nn.Module, name)}
    return any(
        name in private or name in ("__getattr__", "__getattribute__") or _is_computed(value)
        for base in _users_bases(kind)
        for name, value in vars(base).items()
    )


def _is_computed(attribute: object) -> bool:
    fixed = (types.FunctionType, staticmethod, classmethod, types.GetSetDescriptorType)
    return hasattr(type(attribute), "__get__") and not isinstance(attribute, fixed)


class Classes:
    """Those of a structure's leaves, as they are now. The structure itself has only their addresses."""

    def __init__(self, leaves: list[Any], opened: type) -> None:
        self._kinds = set(map(type, leaves))  # kept, so that no other class gets the address of one
        self._modules = [kind for kind in self._kinds if issubclass(kind, opened)]
        self._tables = [vars(base) for base in {base for kind in self._modules for base in kind.__mro__[:-1]}]
        self._users_values = [vars(base).values() for kind in self._modules for base in _users_bases(kind)]
        self._held = [*map(tuple, self._users_values)]  # so that no other value gets the id of one
        self._found = self._read()
        self.compute_attributes = any(map(_computes_attributes, self._modules))

    def _read(self) -> list[object]:
        found = [*map(_behaviour, self._modules), *map(len, self._tables)]
        for values in self._users_values:
            found += map(id, values)
        return found

    def are_unchanged(self) -> bool:
        """Whether none has been patched or given another attribute, and no attribute of a user's class replaced."""
        return self._read() == self._found
