"""Adam's step numbers: one for each group, and for each parameter how many of those steps left it out.

Trainers such as Megatron-Core save and restore a group's `step` alone, so a parameter's own is kept relative to it.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.pytorch import _torch


def _add_to_each(counts: list[Tensor], amount: int | Tensor) -> None:
    _torch.foreach_add_(counts, [amount] * len(counts) if isinstance(amount, Tensor) else amount)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class MissedSteps:
    """The counts lie on the devices, where a step can be captured, and skipped without waiting."""

    def __init__(self) -> None:
        self._counts: dict[Tensor, Tensor] = {}
        self._behind: set[Tensor] = set()  # the others' counts are 0, and the kernel need not be given them

    def assign(self, param: Tensor, count: int | Tensor) -> None:
        if isinstance(count, Tensor):
            self.of(param).copy_(count)
        else:
            self.of(param).fill_(count)
        if isinstance(count, Tensor) or count:
            self._behind.add(param)
        else:
            self._behind.discard(param)

    def of(self, param: Tensor) -> Tensor:
        count = self._counts.get(param)
        if count is None:
            count = self._counts[param] = torch.zeros(1, dtype=torch.int32, device=param.device)
        elif count.device != param.device:
            count = self._counts[param] = count.to(param.device)
        return count

    def add(self, params: list[Tensor], taken: int | Tensor) -> None:
        """Counts a step that left these parameters out. `taken` is 0 if it was skipped."""
        self._behind.update(params)
        for device in {param.device for param in params}:
            counts = [self.of(param) for param in params if param.device == device]
            _add_to_each(counts, taken.to(device).view(1) if isinstance(taken, Tensor) else taken)

    def are_behind(self, params: list[Tensor]) -> bool:
        return bool(self._behind) and not self._behind.isdisjoint(params)

    def own_step(self, group: dict[str, Any], param: Tensor) -> int:
        """Waits for the device."""
        return int(group.get("step", 0)) - (int(self.of(param)) if param in self._behind else 0)
