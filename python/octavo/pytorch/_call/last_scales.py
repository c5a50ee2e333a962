"""Keeps the scale of each large weight from call to call, under current scaling.

A step seldom moves the largest value of a 16-bit weight. The core casts by the last scale while it measures, and casts
again only if that was wrong. A call gives the same bits with it and without.
"""

import weakref

import torch
from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.settings import RecipeSpec
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization.scaling import ScalingState

_FEWEST_VALUES = 2**23  # a smaller weight is still in the L2 cache when it is read again

_scales: weakref.WeakKeyDictionary[ScalingState, dict[torch.device, Tensor]] = weakref.WeakKeyDictionary()


def _gains(linear: LinearLayer, request: Request, recipe: RecipeSpec) -> bool:
    if linear.grouped or sum(map(Tensor.numel, linear.weights)) < _FEWEST_VALUES:
        return False
    if within(linear.name, "weight.rowwise") in request.inputs:
        return False
    return recipe.of_layer(linear.name).weight.scheme == "tensor" and all(x.itemsize == 2 for x in linear.weights)


def scale_of(state: ScalingState, device: torch.device) -> Tensor:
    scales = _scales.get(state) or _scales.setdefault(state, {})
    if device not in scales:
        scales[device] = torch.zeros(1, dtype=torch.float32, device=device)
    return scales[device]


def add_to(request: Request, recipe: RecipeSpec) -> None:
    """For an eager call without delayed scales. A CUDA graph could outlive the scales that it points at."""
    linears = [linear for linear in request.linears if _gains(linear, request, recipe)]
    if not linears or _torch.is_intercepted() or native.is_capturing(request.device):
        return
    request.with_last_scales = linears
    for linear in linears:
        request.inputs[within(linear.name, "weight.last_scale")] = scale_of(linear.state, request.device)
