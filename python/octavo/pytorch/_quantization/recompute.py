"""Lets a forward pass that is recomputed quantize as it did the first time.

`torch.utils.checkpoint` runs a layer again in the backward pass, outside `autocast` and after the scales have moved.
Autograd numbers its nodes in order of creation, so the number of the node that is running tells which call is meant.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from octavo.pytorch._handles import handle_of
from octavo.pytorch._scaling import Generation, Updates, updates_after_backward
from octavo.recipe import _Settings

_REMEMBERED = 256  # changes of recipe or scales between a forward pass and its backward pass


def inside_function() -> bool:
    """Whether this is the forward of an autograd.Function, such as a reentrant checkpoint's first pass.

    Unlike `no_grad`, that also switches forward-mode gradients off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@dataclass(slots=True)
class Visit:
    """Consecutive calls of a module that quantized alike."""

    settings: _Settings | None
    generations: list[Generation]
    reentrant: bool
    first: int  # autograd's next sequence number at the first call, and at the last
    last: int


class Visits:
    """A module's latest training calls."""

    inspector: Any = None  # what runs its requests during `inspect`, on autograd's threads too

    def __init__(self) -> None:
        self.handle = handle_of(self)
        self._visits: deque[Visit] = deque(maxlen=_REMEMBERED)
        self._replayed: tuple[weakref.ref[Updates], Visit] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Visits, ()  # a copy of a module has made no call

    def add(self, settings: _Settings | None, generations: list[Generation], reentrant: bool) -> None:
        number = torch._C._autograd._get_sequence_nr()
        last = self._visits[-1] if self._visits else None
        if last and last.settings == settings and last.generations == generations and last.reentrant == reentrant:
            last.last = number
        else:
            self._visits.append(Visit(settings, generations, reentrant, number, number))

    def recomputed(self) -> Visit | None:
        """The call that the running backward pass repeats."""
        running = updates_after_backward()
        if self._replayed:
            # Checkpoints nest: the inner one's nodes were made by the outer's recomputation, and are numbered apart.
            outer, visit = self._replayed
            if outer() not in (None, running):
                return visit
        found = self._search()
        self._replayed = (weakref.ref(running), found) if found else None
        return found

    def _search(self) -> Visit | None:
        node = torch._C._current_autograd_node()
        if node is None or not self._visits:
            return None
        number = node._sequence_nr()
        if len(self._visits) == _REMEMBERED and number < self._visits[0].first:
            raise RuntimeError(
                f"Octavo cannot recompute a forward pass after {_REMEMBERED} later changes of its recipe or scales; "
                "run its backward pass sooner"
            )
        # A reentrant checkpoint's node is made before the calls it covers; any other node, after them.
        later = [visit for visit in self._visits if visit.last > number]
        if later and later[0].reentrant and isinstance(node, torch.autograd.function.BackwardCFunction):
            return later[0]
        earlier = [visit for visit in self._visits if visit.first <= number]
        return earlier[-1] if earlier else later[0]
