"""What the innermost `autocast` of this thread has set."""

import threading
from dataclasses import dataclass

from octavo._spec.settings import Settings
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._quantization.scaling import Updates
from octavo.recipe import Recipe


@dataclass
class Scope:
    settings: Settings | None  # None if quantization is off
    updates: Updates  # shared with the enclosing scopes
    grad_enabled: bool  # when the outermost was entered
    backward_task: int  # the backward pass it was entered in, or -1
    calibrating: bool = False
    amax_group: Group | None = None
    recipe: Recipe | None = None  # None if quantization is off

    @property
    def needs_python(self) -> bool:
        """Whether a compiled graph could not describe it."""
        history = None if self.settings is None else self.settings.history
        return (
            self.calibrating
            or (history is not None and self.amax_group is not None)
            or (history is not None and history.custom is not None)
        )


class _Local(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which torch.compile would read in place of this thread's value.
        self.scope: Scope | None = None


local = _Local()
