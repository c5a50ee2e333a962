"""A choice between two ways to run a call, which a recomputation repeats: it must save what was saved at first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from octavo.pytorch._quantization import recompute

_Found = TypeVar("_Found")


class Made(NamedTuple):
    yes: bool
    first: recompute.FirstPass | None = None  # if this call is a recomputation


class Choice:
    def __init__(self) -> None:
        self._calls = recompute.Caller()

    def make(self, decide: Callable[[], bool], checkpoints: Sequence[recompute.Checkpoint] | None = None) -> Made:
        """Only `checkpoints` repeat it, by default all that enclose the call."""
        first = self._calls.repeat(None, differentiable=False)
        yes = decide() if first is None else first.training  # which holds the choice
        self._calls.record(recompute.enclosing_checkpoints() if checkpoints is None else checkpoints, None, yes, ())
        return Made(yes, first)

    def as_at_first(self, parts: _Found | None) -> _Found | None:
        """The parts to fuse, unless a hook that has gone since kept the first pass from that."""
        return parts if self.make(lambda: parts is not None).yes else None
