"""What a module was like when its CUDA graphs were captured.

Every replay asks, so the tree of modules is walked once, and after that only its tables are read.
"""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from octavo.pytorch import _torch


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str)


class SelfReplaying(nn.Module):
    """Holds a module whose own `__call__` chooses what is captured, and later whether to call the graph.

    So a call of the graph always replays. Running the module instead would only call the graph again.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class CapturedModule:
    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        # A layer's settings stay in the attention that it built, also when another has taken its place.
        unregistered = [value for part in parts for value in vars(part).values() if isinstance(value, nn.Module)]
        watched = [
            (vars(part), name)
            for part in dict.fromkeys(parts + unregistered)
            for name, value in vars(part).items()
            if not name.startswith("_") and _is_setting(value)
        ]
        watched += [(vars(part), "forward") for part in parts[1:]]
        self._tables, self._names = zip(*watched, strict=True)
        self._children = [_torch.own_children(part).values() for part in parts]
        self._parameters = [_torch.own_parameters(part).values() for part in parts]
        self._buffers = [_torch.own_buffers(part).values() for part in parts]
        # The module's own hooks run around the replay.
        self._hooks = [table for part in parts[1:] for table in _torch.call_hooks(part)]
        self._captured = self._present()

    def _present(self) -> list[object]:
        return [*map(dict.get, self._tables, self._names), *chain.from_iterable(self._children)]

    def is_unchanged(self) -> bool:
        """A replay would miss another training mode or setting, a replaced part, and hooks on the parts."""
        hooked = any(self._hooks) or (bool(self._hooks) and _torch.has_foreign_global_hooks())
        return not hooked and self._present() == self._captured

    def parameters(self) -> list[Tensor]:
        """The present ones, as `nn.Module.parameters` lists them."""
        return list({id(each): each for each in chain.from_iterable(self._parameters) if each is not None}.values())

    def buffers(self) -> list[Tensor]:
        return [each for each in chain.from_iterable(self._buffers) if each is not None]
