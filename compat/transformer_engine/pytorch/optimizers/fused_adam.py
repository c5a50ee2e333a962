"""A `FusedAdam` that also steps Megatron-Core's ranges of FP8 weights."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import octavo.pytorch.optimizers as _octavo
from octavo.pytorch import QuantizedTensor
from octavo.pytorch._shim import FlatRange, allow_steps, cast_master_weights, is_in_flat_buffer

_MASTER = "master_param"


def _data_parallel_group(optimizer: object) -> Any:
    """Megatron-Core passes none, so this asks its distributed optimizer, from which the step is called."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        if attributes.get("optimizer") is optimizer and "data_parallel_group" in attributes:
            return attributes["data_parallel_group"]
    raise NotImplementedError(
        "FusedAdam: the ranks must agree on the scales of a weight whose codes are all-gathered, so only "
        "Megatron-Core's distributed optimizer can step it"
    )


def _as_remainder(values: Tensor) -> Tensor:
    """Megatron-Core's fully reshardable checkpoints hold a remainder's integers in FP32. Other values stay."""
    integers = values.to(torch.int16)
    return integers if torch.equal(integers.to(values.dtype), values) else values


class FusedAdam(_octavo.FusedAdam):
    """Under `use_precision_aware_optimizer`, Megatron-Core leaves the masters and the cast of FP8 weights to this.

    Every rank builds it with the whole weights, and then puts its own ranges in their place. A range has a whole
    master, never a remainder, and a step ends in the cast that Megatron-Core would otherwise ask for.
    """

    _stored_weights: Sequence[Any] = ()  # the same on all ranks
    _initial_values: Mapping[int, Tensor] = MappingProxyType({})  # by the weights' addresses, until the first step
    _group: Any = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for param in param_group["params"] if self.master_weights and self.use_decoupled_grad else ():
            if isinstance(param, QuantizedTensor) and is_in_flat_buffer(param):
                allow_steps(param)
                self._stored_weights = [*self._stored_weights, param]
                # Megatron-Core clears them before any state is made.
                if (kept := getattr(param, "get_high_precision_init_val", lambda: None)()) is not None:
                    self._initial_values = {**self._initial_values, param.data_ptr(): kept}

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Megatron-Core 0.16 also passes the flag that tells a checkpoint's entry from padding."""
        if state_name == "padding":
            return
        is_remainder = state_name == _MASTER and self.store_param_remainders and self._can_have_remainder(param)
        if is_remainder and self.use_decoupled_grad:  # as under Megatron-Core
            unscaled_state = _as_remainder(unscaled_state)
        super().set_scaled_state(param, state_name, unscaled_state)

    def _forget_history(self) -> None:
        super()._forget_history()
        self._settled: dict[Tensor, int] = {}  # a range's count of writes when it last agreed with its master

    def _step_all(self) -> None:
        ranges = [param for group in self.param_groups for param in group["params"] if isinstance(param, FlatRange)]
        if not {flat.weight_address() for flat in ranges} <= {weight.data_ptr() for weight in self._stored_weights}:
            raise NotImplementedError(
                "FusedAdam: it could not cast a range of an FP8 weight that it was not built with; let Megatron-Core's "
                "get_megatron_optimizer build it"
            )
        if not self._stored_weights:
            super()._step_all()
            return
        if self._group is None:
            self._group = _data_parallel_group(self)
        with torch.no_grad():
            for flat in ranges:
                if _MASTER in self.state[flat] and flat.may_have_changed(self._settled.get(flat)):
                    self._store(flat, _MASTER, flat.followed(self._stored(flat, _MASTER)))
        super()._step_all()
        self._cast(ranges)

    def _cast(self, ranges: list[FlatRange]) -> None:
        by_weight = {flat.weight_address(): flat for flat in ranges}
        own = [by_weight.get(weight.data_ptr()) for weight in self._stored_weights]
        masters = [None if flat is None else self._values(flat) for flat in own]
        starts = [None if flat is None else flat.places.start for flat in own]
        cast_master_weights("FusedAdam", self._stored_weights, masters, starts, self._group)
        self._settled = {flat: flat.writes() for flat in ranges}
        self._initial_values = {}
        for weight in self._stored_weights:  # which 0.16 leaves to whoever has made masters of them
            getattr(weight, "clear_high_precision_init_val", lambda: None)()

    def _values(self, flat: FlatRange) -> Tensor:
        """One that has never had a gradient has no master, but its codes must follow the weight's scales."""
        return self._stored(flat, _MASTER) if _MASTER in self.state[flat] else self._first_master(flat)

    def _first_master(self, flat: FlatRange) -> Tensor:
        if (kept := self._initial_values.get(flat.weight_address())) is None:
            return flat.decoded()
        return flat.followed(kept.flatten()[flat.places.start : flat.places.stop].to(flat.device, torch.float32))

    def _can_have_remainder(self, param: Tensor) -> bool:  # type: ignore[override]
        return not isinstance(param, FlatRange) and super()._can_have_remainder(param)

    def _add_master(self, param: Tensor, as_remainder: bool) -> None:
        if isinstance(param, FlatRange):
            self._store(param, _MASTER, self._first_master(param))
        else:
            super()._add_master(param, as_remainder)

    def _convert_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """To make room for a checkpoint's state, Megatron-Core loads an empty remainder for every range."""
        if isinstance(param, FlatRange) and getattr(saved.get(_MASTER), "dtype", None) is torch.int16:
            saved = saved | {_MASTER: self._first_master(param)}
        return super()._convert_state(param, saved)

    def _write_param(self, param: Tensor) -> None:
        """One rank cannot write a range, so a loaded master reaches its weight with the next step."""
        if isinstance(param, FlatRange):
            self._settled[param] = param.writes()
        else:
            super()._write_param(param)

    def _entry(self, param: Tensor) -> dict[str, Tensor]:
        entry = super()._entry(param)
        if isinstance(param, FlatRange):
            del entry["param"]
        return entry
