"""The base of layers that are one native call for as long as their parts are stock."""

from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, TypeVar

from torch import nn

from octavo._spec.settings import role_name
from octavo.pytorch import _torch
from octavo.pytorch._layers.module import Module

_Arguments = ParamSpec("_Arguments")
_Part = TypeVar("_Part", bound=Module)


class Composite(Module):
    """A layer whose parts a user may replace.

    A custom recipe knows each part by the part's own name, fused or not. One that has none is named by its place.
    """

    _places: ClassVar[dict[str, str]]  # what follows this module's name in that of each part

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "name":
            for key, place in self._places.items():
                part = self._modules.get(key)
                if isinstance(part, Module) and (part.name or "") in ("", role_name(self.name, place)):
                    part.name = role_name(value, place)
        elif name in self._places and isinstance(value, Module) and not value.name:
            value.name = role_name(self.name, self._places[name])
        super().__setattr__(name, value)

    def _maker_of(self, kind: Callable[_Arguments, _Part]) -> Callable[_Arguments, _Part]:
        """What builds a part of this class. The shim's layers have the shim's parts."""
        return kind

    def _part(self, name: str) -> Any:
        """A child, without the failed lookup that `nn.Module` spends on an attribute."""
        return self._modules[name]

    def _fuses(self, name: str, kind: type[Module]) -> bool:
        """Whether a child's work may be done in this module's native call, where its own `forward` never runs."""
        part = self._modules.get(name)
        return isinstance(part, kind) and part._is_plain(kind) and not part.delay_wgrad_compute and part._can_fuse()

    def _is_one_call(self) -> bool:
        return self._can_fuse() and not _torch.has_foreign_global_hooks()

    def _reset_parts(self) -> None:
        _reset_children(self)


def _reset_children(module: nn.Module) -> None:
    """A wrapper has no `reset_parameters`, or one for its own parameters only."""
    for part in module.children():
        if not isinstance(part, Module):
            _reset_children(part)
        if callable(reset := getattr(type(part), "reset_parameters", None)):
            reset(part)
