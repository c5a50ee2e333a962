"""Recomputation and random streams."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import octavo.pytorch as _octavo
from octavo.pytorch import checkpoint
from octavo.pytorch._shim import enclosing_checkpoints, is_recomputing
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "get_all_rng_states",
    "is_fp8_activation_recompute_enabled",
]

_latest = weakref.WeakValueDictionary[str, "CudaRNGStatesTracker"]()  # the tracker that last got a stream


class CudaRNGStatesTracker(_octavo.CudaRNGStatesTracker):
    """Where there is a GPU a state is that of its generator alone, since Megatron-Core loads it into one to resume.

    The CPU's state goes along as an attribute, which recomputing and `torch.save` keep.
    """

    def add(self, name: str, seed: int) -> None:
        super().add(name, seed)
        _latest["tracker"] = self

    def get_states(self) -> dict[str, Tensor]:
        states, length = super().get_states(), len(torch.get_rng_state())
        for name, state in states.items():
            if len(state) > length:
                states[name] = state[length:].clone()
                vars(states[name])["cpu_state"] = state[:length].clone()
        return states

    def set_states(self, states: Mapping[str, Any]) -> None:
        split = {name: state for name, state in states.items() if hasattr(state, "cpu_state")}
        joined = {name: torch.cat([state.cpu_state.cpu(), state.cpu()]) for name, state in split.items()}
        super().set_states({**states, **joined})
        _latest["tracker"] = self


def get_all_rng_states() -> dict[str, torch.Generator]:
    """The GPU's generators of the tracker that last got a stream, and not copies: a CUDA graph must register these."""
    streams = {} if (tracker := _latest.get("tracker")) is None else tracker._streams
    return {name: stream.cuda for name, stream in streams.items() if stream.cuda is not None}


def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Octavo's layers tell a recomputation by themselves, so this has nothing to mark."""
    return contextlib.nullcontext()


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a checkpoint, under an `autocast` that quantizes."""
    return FP8GlobalStateManager.is_fp8_enabled() and (is_recomputing() or bool(enclosing_checkpoints()))
