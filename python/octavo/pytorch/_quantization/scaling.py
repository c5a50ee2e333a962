"""The state of delayed scaling, and its update."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from octavo._spec.ops import UpdateScales
from octavo._spec.settings import History, RecipeSpec, Settings
from octavo._spec.text import option_text
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.collectives import Group, reduce_amaxes
from octavo.pytorch._bridge.handles import handle_of

SLOTS = 3  # input, weight, gradient


class Generation:
    """The scales of one state between two updates, which a recomputed forward pass needs again."""

    __slots__ = ("row", "table")

    def __init__(self, table: Tensor | None = None) -> None:
        self.table = table  # set by the update that ends it
        self.row: int | slice = 0


class ScalingState:
    """The scales and amax history of one GEMM: rows as in the core, a column per operand.

    A grouped GEMM has those columns for each of its groups in turn.
    It is no buffer of its module, so that `.to(dtype)` cannot round it and DDP cannot overwrite it.
    """

    amax_group: Group | None = None  # that of its latest training call
    tensor: Tensor | None = None
    generation: Generation
    _captured: tuple[Tensor, History] | None = None  # what a user's CUDA graph updates
    _kept_for_graphs: tuple[Tensor, ...] = ()

    def __init__(self, groups: int = 1) -> None:
        self.handle = handle_of(self)
        self.groups = groups
        self.assign(None, (0, 0))

    def _end_generation(self) -> None:
        if self.tensor is not None and self.generation.table is None:
            self.generation.table = self.tensor[:1].clone()

    def assign(self, tensor: Tensor | None, targets: tuple[float, float]) -> None:
        self._end_generation()
        self.tensor = tensor
        self.head = None if tensor is None else tensor[:2]  # what a layer reads and writes
        self.targets = targets
        self.form = None if tensor is None else (tensor.device, len(tensor) - 1, targets)  # cheaper than asking it
        self.generation = Generation()
        self.cached_weight: Any = None  # copies of the weight that are kept between calls

    def load(self, tensor: Tensor | None, targets: tuple[float, float]) -> None:
        """Takes new values, in place where possible, since a CUDA graph may point at the old."""
        if self._captured and self._captured[0] is self.tensor:
            captured, history = self._captured
            self.assign(tensor, targets)
            tensor, targets = captured.copy_(self._fitted(history, captured.device)), history.targets
        elif tensor is not None and self.tensor is not None and tensor.shape == self.tensor.shape:
            self._end_generation()
            tensor = self.tensor.copy_(tensor)
        self.assign(tensor, targets)

    def keep_in_place(self, history: History) -> None:
        """Once a CUDA graph points at the tensor, loads go into it and it is never freed."""
        assert self.tensor is not None
        if self._captured is None or self._captured[0] is not self.tensor:
            self._captured, self._kept_for_graphs = (self.tensor, history), (*self._kept_for_graphs, self.tensor)

    def __getstate__(self) -> tuple[Tensor | None, tuple[float, float], int]:
        return self.tensor, self.targets, self.groups

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.handle = handle_of(self)
        self.groups = state[2] if len(state) > 2 else 1
        self.assign(*state[:2])

    def _fits(self, history: History, device: torch.device) -> bool:
        return self.form == (device, history.length, history.targets)

    def _fitted(self, history: History, device: torch.device) -> Tensor:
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

    def for_training(self, history: History, device: torch.device) -> Tensor:
        if not self._fits(history, device):
            self.assign(self._fitted(history, device), history.targets)
        assert self.head is not None
        return self.head

    def for_validation(self, history: History, device: torch.device) -> Tensor | None:
        """Changes nothing. Without a state, tensors are scaled from their own values."""
        return self.head if self.tensor is None or self._fits(history, device) else self._fitted(history, device)[:2]

    def for_recomputation(self, generation: Generation) -> Tensor:
        """The scales of that generation, above amaxes that nothing reads."""
        assert self.head is not None
        scales = self.head[0] if generation.table is None else generation.table[generation.row]
        return scales.repeat(2, 1)

    @torch.no_grad()
    def update_with(self, history: History) -> None:
        """What the update kernel does, with the recipe's own functions. They see the forward slots, then the other."""
        assert self.tensor is not None and history.custom is not None
        recipe = history.custom.recipe
        self._end_generation()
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


@lru_cache(maxsize=16)
def _update_plan(recipe: RecipeSpec, history: History, count: int, groups: int, device: torch.device) -> native.Plan:
    """For a number of states. Its output is the table of their scales before."""
    spec = UpdateScales(recipe, history.length, history.most_recent, groups)
    layout = torch.float32, (1 + history.length, SLOTS * groups), (SLOTS * groups, 1)
    states = tuple((f"state.{row}", layout) for row in range(count))
    return native.plan_for_layouts(spec.op, option_text(spec), states, (False,) * count, device)


class Updates:
    """The states that have gathered amaxes since they were last updated."""

    def __init__(self, task: int = -1) -> None:
        self.task = task  # the backward pass after which they run
        self._pending: dict[ScalingState, Settings] = {}

    def add(self, state: ScalingState, settings: Settings) -> None:
        self._pending[state] = settings

    def __call__(self) -> None:
        """Updates them, with one kernel per recipe and device."""
        if self._pending and _torch.is_intercepted():
            with _torch.outside_selective_checkpoint():
                self._update()
        elif self._pending:
            self._update()

    def _update(self) -> None:
        groups: dict[tuple[Settings, torch.device, Group | None, int], list[ScalingState]] = {}
        latest = None
        for state, settings in self._pending.items():
            if state.form is not None and settings.history and state._fits(settings.history, state.form[0]):
                key = settings, state.form[0], state.amax_group, state.groups
                if key != latest:  # which is quicker than hashing the settings
                    latest, states = key, groups.setdefault(key, [])
                states.append(state)
        self._pending.clear()
        for ((recipe, history, *_), device, group, width), states in groups.items():
            assert history is not None
            if native.is_capturing(device):
                for state in states:
                    state.keep_in_place(history)
            tensors = [state.tensor for state in states if state.tensor is not None]
            if group is not None:
                reduce_amaxes(tensors, group)
            if history.custom is not None:
                for state in states:
                    state.update_with(history)
                continue
            (table,), _ = _update_plan(recipe, history, len(states), width, device).forward(tensors)
            for row, state in enumerate(states):
                state.generation.table, state.generation.row = table, row
                state.generation = Generation()


# Autograd's engine owns these, so an entry lasts as long as its backward pass.
_after_backward: weakref.WeakValueDictionary[int, Updates] = weakref.WeakValueDictionary()


class _Local(threading.local):
    outermost: Updates | None = None


_local = _Local()


@contextlib.contextmanager
def nested_backward_passes() -> Iterator[None]:
    """Backward passes that start inside, as a reentrant checkpoint's does, count as part of the running one."""
    before = _local.outermost
    _local.outermost = updates_after_backward() if _torch.backward_task() != -1 else None
    try:
        yield
    finally:
        _local.outermost = before


def outermost_backward_task() -> int:
    """The running backward pass, or the one that it counts as part of."""
    return _torch.backward_task() if _local.outermost is None else _local.outermost.task


def updates_after_backward() -> Updates:
    """The updates that run when the present backward pass ends."""
    if _local.outermost is not None:
        return _local.outermost
    task = _torch.backward_task()
    updates = _after_backward.get(task)
    if updates is None:
        updates = _after_backward[task] = Updates(task)
        _torch.queue_after_backward(updates)
    return updates
