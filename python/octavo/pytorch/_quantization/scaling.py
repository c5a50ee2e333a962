"""The state of delayed scaling, and its update."""

import weakref
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from octavo.pytorch import _native
from octavo.pytorch._collectives import Group
from octavo.pytorch._handles import handle_of
from octavo.pytorch._parallel import reduce_amaxes
from octavo.recipe import _History, _Settings

SLOTS = 3  # input, weight, gradient


class Generation:
    """The scales of one state between two updates, which a recomputed forward pass needs again."""

    __slots__ = ("row", "table")

    def __init__(self) -> None:
        self.table: Tensor | None = None  # set by the update that ends it
        self.row: int | slice = 0


class ScalingState:
    """The scales and amax history of one GEMM: rows as in the core, a column per operand.

    A grouped GEMM has those columns for each of its groups in turn.
    It is no buffer of its module, so that `.to(dtype)` cannot round it and DDP cannot overwrite it.
    """

    amax_group: Group | None = None  # that of its latest training call

    def __init__(self, groups: int = 1) -> None:
        self.handle = handle_of(self)
        self.groups = groups
        self.assign(None, (0, 0))

    def assign(self, tensor: Tensor | None, targets: tuple[float, float]) -> None:
        self.tensor = tensor
        self.head = None if tensor is None else tensor[:2]  # what a layer reads and writes
        self.targets = targets
        self.generation = Generation()
        self.cached_weight: Any = None  # see is_first_microbatch

    def load(self, tensor: Tensor | None, targets: tuple[float, float]) -> None:
        """Takes new values, in place where possible, since a CUDA graph may point at the old."""
        if tensor is not None and self.tensor is not None and tensor.shape == self.tensor.shape:
            tensor = self.tensor.copy_(tensor)
        self.assign(tensor, targets)

    def __getstate__(self) -> tuple[Tensor | None, tuple[float, float], int]:
        return self.tensor, self.targets, self.groups

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.handle = handle_of(self)
        self.groups = state[2] if len(state) > 2 else 1
        self.assign(*state[:2])

    def _fits(self, history: _History, device: torch.device) -> bool:
        tensor = self.tensor
        if tensor is None:
            return False
        return tensor.device == device and tensor.shape[0] == 1 + history.length and self.targets == history.targets

    def _fitted(self, history: _History, device: torch.device) -> Tensor:
        """A copy for this recipe and device, with the newest amaxes and with scales for the recipe's formats."""
        with torch.inference_mode(False):
            fitted = torch.zeros(1 + history.length, SLOTS * self.groups, dtype=torch.float32, device=device)
            if self.tensor is not None:
                kept = min(history.length, len(self.tensor) - 1) - 1
                fitted[:2] = self.tensor[:2]
                fitted[len(fitted) - kept :] = self.tensor[len(self.tensor) - kept :]
                fitted[0].view(-1, SLOTS)[:, :2] *= history.targets[0] / self.targets[0]
                fitted[0, 2::SLOTS] *= history.targets[1] / self.targets[1]
                fitted[0].clamp_(max=torch.finfo(torch.float32).max)
            return fitted

    def for_training(self, history: _History, device: torch.device) -> Tensor:
        if not self._fits(history, device):
            self.assign(self._fitted(history, device), history.targets)
        assert self.head is not None
        return self.head

    def for_validation(self, history: _History, device: torch.device) -> Tensor | None:
        """Changes nothing. Without a state, tensors are scaled from their own values."""
        return self.head if self.tensor is None or self._fits(history, device) else self._fitted(history, device)[:2]

    def for_recomputation(self, generation: Generation) -> Tensor:
        """The scales of that generation, above amaxes that nothing reads."""
        assert self.head is not None
        scales = self.head[0] if generation.table is None else generation.table[generation.row]
        return scales.repeat(2, 1)

    @torch.no_grad()
    def update_with(self, history: _History) -> None:
        """What the update kernel does, with the recipe's own functions. They see the forward slots, then the other."""
        assert self.tensor is not None and history.custom is not None
        recipe = history.custom.recipe
        self.generation.table = self.tensor[:1].clone()
        self.generation = Generation()
        for columns, largest, target in zip(
            (slice(2), slice(2, 3)), recipe.fp8_format.value, history.targets, strict=True
        ):
            slots = self.tensor.unflatten(1, (-1, SLOTS))[..., columns]
            flat = slots.clone().flatten(1)
            scale, amaxes = flat[0], flat[1:]
            ran = amaxes[0].isfinite() & (amaxes[0] > 0)
            if callable(recipe.amax_compute_algo):
                amax = recipe.amax_compute_algo(amaxes.clone())
            else:
                amax = amaxes[0] if history.most_recent else amaxes.amax(0)
            if recipe.scaling_factor_compute_algo is None:
                new = (torch.full_like(amax, target) / amax).clamp(max=torch.finfo(torch.float32).max)
                ran_well = ran & (amax > 0)
            else:
                new, ran_well = (
                    recipe.scaling_factor_compute_algo(amax, scale.where(scale > 0, 1), largest, recipe),
                    ran,
                )
            scale.copy_(new.where(ran_well & new.isfinite() & (new > 0), scale))
            amaxes.copy_(amaxes.roll(-1, 0).where(ran, amaxes))
            amaxes[0] = 0
            slots.copy_(flat.view_as(slots))


class _Updater:
    """The update kernel for a number of states. It gives the table of their scales before."""

    # Tables outlive their step. Allocated one at a time, they would move every other small tensor to a new address in
    # each step, and the core could replay no pass.
    _MOST_TABLES, _MOST_BYTES = 512, 2**24

    def __init__(self, options: str, history: _History, count: int, groups: int, device: torch.device) -> None:
        options += f" history={history.length} most_recent={history.most_recent:d} groups={groups}"
        layout = torch.float32, (1 + history.length, SLOTS * groups), (SLOTS * groups, 1)
        states = tuple((f"state.{row}", layout) for row in range(count))
        self._shape = -(-count // 4) * 4, SLOTS * groups  # padded, so that each table is aligned
        self._plan = _native.plan_for_layouts("update_scales", options, states, (False,) * count, device)
        self._nothing = torch.empty(0, dtype=torch.uint8, device=device)
        self._tables: dict[int, list[Tensor]] = {}  # by stream

    def __call__(self, states: list[Any]) -> Tensor:
        device = self._nothing.device
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return self._plan.forward(states)[0][0]
        tables = self._tables.setdefault(torch._C._cuda_getCurrentRawStream(device.index), [])
        if not tables:
            count = max(1, min(self._MOST_TABLES, self._MOST_BYTES // (4 * self._shape[0] * self._shape[1])))
            many = torch.empty(count, *self._shape, dtype=torch.float32, device=device)
            tables += many[:, : len(states)].unbind()
        table = tables.pop()
        self._plan._run(_native.FORWARD, [*states, table, self._nothing, self._nothing])
        return table


_updater = lru_cache(maxsize=16)(_Updater)


class Updates:
    """The states that have gathered amaxes since they were last updated."""

    def __init__(self) -> None:
        self._pending: dict[ScalingState, _Settings] = {}

    def add(self, state: ScalingState, settings: _Settings) -> None:
        self._pending[state] = settings

    def __call__(self) -> None:
        """Updates them, with one kernel per recipe and device."""
        groups: dict[tuple[_Settings, torch.device, Group | None, int], list[ScalingState]] = {}
        for state, settings in self._pending.items():
            if state.tensor is not None and settings.history and state._fits(settings.history, state.tensor.device):
                groups.setdefault((settings, state.tensor.device, state.amax_group, state.groups), []).append(state)
        self._pending.clear()
        for ((options, history, *_), device, group, width), states in groups.items():
            assert history is not None
            if group is not None:
                reduce_amaxes([state.tensor for state in states if state.tensor is not None], group)
            if history.custom is not None:
                for state in states:
                    state.update_with(history)
                continue
            table = _updater(options, history, len(states), width, device)([state.tensor for state in states])
            for row, state in enumerate(states):
                state.generation.table, state.generation.row = table, row
                state.generation = Generation()


# Autograd's engine owns these, so an entry lasts as long as its backward pass.
_after_backward: weakref.WeakValueDictionary[int, Updates] = weakref.WeakValueDictionary()


def updates_after_backward() -> Updates:
    """The updates that run when the present backward pass ends."""
    task = torch._C._current_graph_task_id()
    updates = _after_backward.get(task)
    if updates is None:
        updates = _after_backward[task] = Updates()
        torch.autograd.Variable._execution_engine.queue_callback(updates)
    return updates
