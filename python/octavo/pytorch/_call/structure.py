"""Whether a call's structure holds all that its description can read."""

import operator
import types
from typing import Any

from torch import nn

from octavo import _core
from octavo.pytorch import _torch

_OWN_PACKAGES = ("octavo.", "transformer_engine.")
# The ways in which a description could read a number, a flag or a text out of a leaf.
_READERS = ("__bool__", "__len__", "__float__", "__index__", "__iter__", "__getitem__", "__str__")
_LOOKUPS = ("__getattr__", "__getattribute__")
_bases = operator.attrgetter("__mro__")


def hides_nothing(leaf: Any) -> bool:
    """Whether a description can read no more of it than the structure holds: a function, but no NumPy number."""
    if type(leaf) in _torch.PLAIN:
        return bool(leaf.numel() == 0)  # as an absent bias is
    if isinstance(leaf, tuple):
        return not hasattr(leaf, "__dict__")
    return all(getattr(type(leaf), name, None) is getattr(object, name, None) for name in _READERS)


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith(_OWN_PACKAGES)


def _is_computed(attribute: object) -> bool:
    fixed = (types.FunctionType, staticmethod, classmethod, types.GetSetDescriptorType)
    return hasattr(type(attribute), "__get__") and not isinstance(attribute, fixed)


def _home(function: object) -> str:
    """The module that defines it. Unlike `__module__`, `functools.wraps` does not copy this."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _is_shipped(attribute: object) -> bool:
    """Whether an attribute of one of Octavo's classes is plain data or Octavo's code, and so no user's patch."""
    code: Any = attribute.fget if isinstance(attribute, property) else getattr(attribute, "__func__", attribute)
    while _home(code).startswith("torch.") and hasattr(code, "__wrapped__"):
        code = code.__wrapped__
    is_data = isinstance(code, type) or not (callable(code) or _is_computed(code))
    return is_data or _home(code).startswith((*_OWN_PACKAGES, nn.Module.__module__))


def _runs_foreign_code(kind: type, instances: list[Any]) -> bool:
    """Whether a subclass or a patch could give a description anything but the module's stored attributes."""
    bases = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    names = {name for base in filter(_is_own, bases) for name in vars(base)}
    private = {name for name in names if name.startswith("_") and not hasattr(nn.Module, name)}
    return any(
        (name in private or name in _LOOKUPS or _is_computed(value)) and not (_is_own(base) and _is_shipped(value))
        for base in bases
        for name, value in vars(base).items()
        if not (name.startswith("__") and name not in _LOOKUPS)
    ) or any(callable(getattr(kind, name)) for each in instances for name in private & vars(each).keys())


class Classes:
    """Those of a structure's leaves, as they are now. The structure itself has only their addresses."""

    def __init__(self, leaves: list[Any], opened: type) -> None:
        self._kinds = set(map(type, leaves))  # kept, so that no other class gets the address of one
        self._modules = [kind for kind in self._kinds if issubclass(kind, opened)]
        self._orders = [*map(_bases, self._modules)]
        self._bases = list({base for order in self._orders for base in order})
        self._held = [[*vars(base).items()] for base in self._bases]  # so that no other value gets the address of one
        self._addresses = _core.attribute_addresses(self._bases)
        self.run_foreign_code = any(
            _runs_foreign_code(kind, [leaf for leaf in leaves if type(leaf) is kind]) for kind in self._modules
        )

    def are_unchanged(self) -> bool:
        """Whether none has other bases, and no attribute of theirs has been added, replaced or removed."""
        same_bases = [*map(_bases, self._modules)] == self._orders
        return same_bases and _core.attribute_addresses(self._bases) == self._addresses
