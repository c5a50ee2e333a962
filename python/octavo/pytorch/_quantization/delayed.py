"""Delayed scaling for one native call: which scales each pass reads, and when they are updated."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo._spec.settings import Settings
from octavo.pytorch._quantization import autocast
from octavo.pytorch._quantization.recompute import FirstPass
from octavo.pytorch._quantization.scaling import Generation, ScalingState, updates_after_backward


class Delayed(NamedTuple):
    settings: Settings
    states: dict[int, ScalingState]  # by the number of their input
    generations: Sequence[Generation | None] = ()  # of the scales that the forward pass read

    def backward(self, device: torch.device) -> dict[int, Tensor]:
        """The states as they are now, not as the forward pass saw them."""
        settings, updates, heads = self.settings, updates_after_backward(), {}
        assert settings.history is not None
        for number, state in self.states.items():
            updates.add(state, settings)
            heads[number] = state.for_training(settings.history, device)
        return heads


def read_scales(
    states: Collection[ScalingState], settings: Settings, device: torch.device, training: bool, first: FirstPass | None
) -> tuple[list[Tensor | None], list[Generation | None]]:
    """Each state's scales for a training call, a validation or a recomputation, and their generation."""
    history, scope = settings.history, autocast.local.scope
    assert history is not None
    if first and len(first.generations) != len(states):
        raise RuntimeError(
            "a checkpoint's second pass groups its linear layers into other calls than the first did, so Octavo cannot "
            "repeat their delayed scales; keep the modules and their hooks as they are until the backward pass"
        )
    heads, generations = [], []
    for place, state in enumerate(states):
        head: Tensor | None
        if first:
            generation = first.generations[place]
            head = None if generation is None else state.for_recomputation(generation)
        elif training:
            head = state.for_training(history, device)
            generation = state.generation
            if scope:  # an autocast inside a compiled function is gone by now, and the backward pass updates alone
                scope.updates.add(state, settings)
                state.amax_group = scope.amax_group if history.reduces else None
        else:
            head = state.for_validation(history, device)
            generation = None if head is None else state.generation if head is state.head else Generation(head)
        heads.append(head)
        generations.append(generation)
    return heads, generations


def add_scaling(
    inputs: dict[str, Tensor],
    states: dict[str, ScalingState],
    settings: Settings,
    device: torch.device,
    training: bool,
    first: FirstPass | None,
) -> Delayed:
    """Adds to `inputs` the scales of those states that have some."""
    heads, generations = read_scales(states.values(), settings, device, training, first)
    numbers = {}
    for name, head in zip(states, heads, strict=True):
        if head is not None:
            numbers[len(inputs)] = states[name]
            inputs[name] = head
    return Delayed(settings, numbers, generations)
