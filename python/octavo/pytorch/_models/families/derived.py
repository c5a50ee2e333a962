"""Gives a model of Transformers another `forward`, and leaves the rest of it as it is."""

import functools
from typing import Any

from torch import nn

from octavo.pytorch._models import stock, subclasses


class StandIn:
    """The first base of such a model's class. It has the new `forward`, or other methods."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The name of a derived class leads to its original. A subclass of one is the user's, and is found as usual."""
        kind, mixins = type(self), []
        while _CLASSES.get(kind.__bases__) is kind:
            mixin, kind = kind.__bases__
            mixins.append(mixin)
        return _new, (kind, *reversed(mixins)), self.__getstate__()


_CLASSES: dict[tuple[type, ...], type] = {}


def _derive(mixin: Any, original: Any) -> type:
    """Transformers looks a model up by the name and the file of its class, and reads the signature of `forward`."""
    if (mixin, original) not in _CLASSES:

        def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            # A trainer may have bound it to the model, which `stand_down` has restored since.
            return (mixin if isinstance(self, mixin) else original).forward(self, *arguments, **keywords)

        # Dynamo keeps what it has compiled with the code object, and only a few entries.
        forward.__code__ = forward.__code__.replace()
        functools.update_wrapper(forward, original.forward)
        members = {"__module__": original.__module__, "__doc__": original.__doc__}
        members |= {"forward": forward} if hasattr(mixin, "forward") else {}
        _CLASSES[mixin, original] = derived = type(original.__name__, (mixin, original), members)
        stock.extend(derived, original)
    return _CLASSES[mixin, original]


def _new(kind: type, *mixins: type) -> Any:
    for mixin in mixins:
        kind = _derive(mixin, kind)
    return object.__new__(kind)


def stand_in(model: nn.Module, mixin: type[StandIn]) -> None:
    if not isinstance(model, mixin):
        model.__class__ = subclasses.rewrapped(type(model), _derive(mixin, subclasses.unwrapped(type(model))))


def original_of(model: Any, mixin: type[StandIn]) -> Any:
    """The class that `stand_in` found."""
    return next(kind.__bases__[1] for kind in type(model).__mro__ if kind.__bases__[:1] == (mixin,))


def stand_down(model: Any) -> None:
    """Undoes `stand_in`."""
    if isinstance(model, StandIn):
        kind: type = subclasses.unwrapped(type(model))
        while _CLASSES.get(kind.__bases__) is kind:
            kind = kind.__bases__[1]
        model.__class__ = subclasses.rewrapped(type(model), kind)


@functools.cache
def _view_class(kind: type, slots: tuple[str, ...]) -> Any:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind,), {**names, "__slots__": slots})


def view_of(model: Any, **replaced: Any) -> Any:
    """Shares all of the model's other attributes. The model itself stays as it is, for other threads and hooks."""
    view: Any = object.__new__(_view_class(model.__class__, tuple(replaced)))
    for name, value in ("__dict__", vars(model)), *replaced.items():
        object.__setattr__(view, name, value)
    return view
