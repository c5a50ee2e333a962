"""Delayed scaling for one native call: which scales each pass reads, and when they are updated."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.pytorch import _autocast
from octavo.pytorch._recompute import Visit
from octavo.pytorch._scaling import ScalingState, updates_after_backward
from octavo.recipe import _Settings


class Delayed(NamedTuple):
    settings: _Settings
    states: dict[int, ScalingState]  # by the number of their input
    schedules_update: bool = True

    def backward(self, device: torch.device) -> dict[int, Tensor]:
        """The states as they are now, not as the forward pass saw them."""
        assert self.settings.history is not None
        if self.schedules_update:
            updates = updates_after_backward()
            for state in self.states.values():
                updates.add(state, self.settings)
        return {number: state.for_training(self.settings.history, device) for number, state in self.states.items()}


def add_scaling(
    inputs: dict[str, Tensor],
    states: dict[str, ScalingState],
    settings: _Settings,
    device: torch.device,
    training: bool,
    recomputed: Visit | None,
) -> Delayed:
    """Adds to `inputs` the scales for a training call, a validation or a recomputation."""
    assert settings.history is not None
    scope = _autocast.local.scope
    numbers = {}
    for place, (name, state) in enumerate(states.items()):
        head: Tensor | None
        if recomputed and recomputed.generations:
            head = state.for_recomputation(recomputed.generations[place])
            # A reentrant checkpoint runs a backward pass of its own; the update waits for the end of this one.
            updates_after_backward().add(state, settings)
        elif training:
            head = state.for_training(settings.history, device)
            if scope:  # an autocast inside a compiled function is gone by now, and the backward pass updates alone
                scope.updates.add(state, settings)
                state.amax_group = scope.amax_group if settings.history.reduces else None
        else:
            head = state.for_validation(settings.history, device)
        if head is not None:
            numbers[len(inputs)] = state
            inputs[name] = head
    return Delayed(settings, numbers, schedules_update=recomputed is None)
