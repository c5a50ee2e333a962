"""One native call, as neighbouring operations describe it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.blocks import Block, within
from octavo._spec.ops import Sequential
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._call.parallel import sum_gradients
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import autocast_dtype, run
from octavo.pytorch._ops.placement import Placement
from octavo.pytorch._quantization.recompute import Caller

_MOST_BLOCKS = 512  # the core plans a bounded number


class Use(NamedTuple):
    """A module at one place of a chain. One that is used twice has two names."""

    module: Any
    name: str
    extra_inputs: Sequence[Any]
    options: Mapping[str, Any]
    placement: Placement | None = None


class Call:
    """`shape` is that of the result so far."""

    def __init__(self, x: Tensor) -> None:
        self.request = Request("ops", "x", x)
        self.x = x
        self.dtype = autocast_dtype(x.device) or x.dtype
        self.shape = list(x.shape)
        self.blocks: list[Block] = []
        self.extra_outputs: list[Tensor] = []  # those before the first block
        self.caller: Caller | None = None  # that of its first linear layer
        self._ranks: tuple[Group | None, bool] | None = None

    def has_room(self) -> bool:
        return len(self.blocks) < _MOST_BLOCKS

    def allows(self, group: Group | None, sequence_parallel: bool) -> bool:
        """A call has one group, and sequence parallelism in all of its blocks or in none."""
        if self._ranks is None:
            return True
        own, own_sequence_parallel = self._ranks
        return own_sequence_parallel == sequence_parallel and (own is None or group is None or own == group)

    def spread(self, group: Group | None, sequence_parallel: bool) -> None:
        """For a block that `allows` has admitted."""
        if group is not None:
            parallelism = self.request.across_ranks()
            parallelism.tensor, parallelism.sequence_parallel = group, sequence_parallel
        if group is not None or self._ranks is None:
            self._ranks = group, sequence_parallel

    def add_parameter(self, block: str, name: str, parameter: Tensor, placement: Placement | None) -> None:
        """On a rank's own tokens, its gradient is summed over the ranks."""
        if placement is not None and placement.by_tokens:
            parameter = sum_gradients(placement.group, {name: parameter}).get(name, parameter)
        self.request.inputs[within(block, name)] = parameter

    def run(self, inspector: Any = None) -> list[Tensor]:
        """The result, then the extra outputs. `inspector` is that of the module under which the blocks are named."""
        if not self.blocks:
            return [self.x, *self.extra_outputs]
        spec, caller = Sequential(tuple(self.blocks), "", self.request.label), self.caller
        if caller is None or inspector is None or torch.compiler.is_compiling():
            y, *rest = run(self.request, spec, caller)
        else:
            own, caller.inspector = caller.inspector, inspector
            try:
                y, *rest = run(self.request, spec, caller)
            finally:
                caller.inspector = own
        return [y, *self.extra_outputs, *rest]
