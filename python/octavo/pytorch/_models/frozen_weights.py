"""Keeps the quantized copies of a converted model's frozen weights from step to step, while memory is plentiful.

A call gives the same bits with them and without, so the choice may depend on history.
"""

import functools
import os
import resource
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo._spec.ops import Quantize
from octavo._spec.settings import RecipeSpec
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call import kept_weights
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._layers.module import Module
from octavo.pytorch._models.choice import Choice
from octavo.pytorch._quantization import autocast, recompute
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.weights import key_of

_MEMORY_SHARE = 0.5  # of the device's, for the peak so far and all copies. The rest is for longer batches.
_BYTES_PER_VALUE = 2
_FEWEST_VALUES_ON_A_GPU = 2**23  # below that, the launches of a check take longer than the casts


@dataclass
class _Weight:
    """One that the last call of its layer found frozen."""

    key: list[object]
    device: torch.device
    watcher: object  # forgets it when its memory is freed
    kept_bytes: int | None = None  # until its second call decides. 0 if there was no room.


_weights: weakref.WeakKeyDictionary[ScalingState, _Weight] = weakref.WeakKeyDictionary()
_choices: weakref.WeakKeyDictionary[recompute.Caller, Choice] = weakref.WeakKeyDictionary()


def _memory(device: torch.device) -> tuple[int, float]:
    """The most bytes that this process has used, and that it could use."""
    if device.type != "cuda":
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return torch.cuda.max_memory_allocated(device), min(free + torch.cuda.memory_reserved(device), allowed)


def _bytes_that_fit(parts: Sequence[Tensor], device: torch.device) -> int:
    """The peak may not hold the other copies yet."""
    wanted = _BYTES_PER_VALUE * sum(part.numel() for part in parts)
    others = sum(each.kept_bytes or 0 for each in list(_weights.values()) if each.device == device)
    peak, available = _memory(device)
    return wanted if peak + others + wanted <= _MEMORY_SHARE * available else 0


def _forget(state: ScalingState | None) -> None:
    if state is not None and _weights.pop(state, None) is not None:
        state.cached_weight = None


def _is_worth_keeping(linear: LinearLayer, key: list[object], device: torch.device) -> bool:
    """Not at its first call: a step's peak is not known yet, and an offloaded weight never has a second."""
    known = _weights.get(linear.state)
    if known is None or known.key != key:
        _forget(linear.state)
        state = weakref.ref(linear.state)
        watcher = weakref.ref(linear.weights[0].untyped_storage(), lambda _: _forget(state()))
        _weights[linear.state] = _Weight(key, device, watcher)
        return False
    if known.kept_bytes is None:
        known.kept_bytes = _bytes_that_fit(linear.weights, device)
    return known.kept_bytes > 0


def _stateless_recipe(request: Request) -> RecipeSpec | None:
    """Delayed scales learn from every cast."""
    scope = autocast.local.scope
    if scope is None or scope.settings is None or scope.calibrating:
        return None
    settings = scope.settings if scope.settings.factory is None else scope.settings.settled(request.roles())
    return None if settings.history else settings.recipe


def _may_keep(module: Module, request: Request) -> bool:
    """Copies would undo FSDP's sharding. Without a gradient, few tokens would take the thin GEMM, and other bits."""
    if _torch.is_fsdp_managed(module) or _torch.is_replica(module) or module._caller.inspector is not None:
        return False
    if _torch.is_intercepted() or native.watch.exporter is not None or native.is_capturing(request.device):
        return False
    return any(tensor.requires_grad for tensor in request.inputs.values())


def _is_candidate(linear: LinearLayer, request: Request) -> bool:
    if linear.grouped or linear.name in request.stored_weights or any(part.requires_grad for part in linear.weights):
        return False
    return request.device.type != "cuda" or sum(map(Tensor.numel, linear.weights)) >= _FEWEST_VALUES_ON_A_GPU


def add_copies(module: Module, request: Request) -> None:
    """For an eager call with gradients on."""
    frozen = []
    for linear in request.linears:
        if _is_candidate(linear, request):
            frozen.append(linear)
        elif linear.state.cached_weight is not None:
            _forget(linear.state)
    recipe = _stateless_recipe(request) if frozen else None
    if recipe is None:
        return
    may_keep = _may_keep(module, request)
    # A checkpoint that is not reentrant must save the same tensors in both passes.
    checkpoints = [each for each in recompute.enclosing_checkpoints() if not each.is_function]
    choice = _choices.get(module._caller) or _choices.setdefault(module._caller, Choice())

    def wants_copies(linear: LinearLayer, spec: Quantize) -> bool:
        return may_keep and _is_worth_keeping(linear, key_of(linear.weights, spec), request.device)

    for linear in frozen:
        spec = kept_weights.spec_of(linear, recipe, training=True)
        assert spec is not None
        keeps, first = choice.make(functools.partial(wants_copies, linear, spec), checkpoints)
        if keeps and first is not None:
            kept_weights.add_again(request, linear, spec, first)
        elif keeps:
            kept_weights.add_to(request, linear, spec)
