"""Keeps the scale of each of a converted model's weights from step to step, under current scaling.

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
from octavo.pytorch._models.frozen_weights import stateless_recipe
from octavo.pytorch._quantization.scaling import ScalingState

_FEWEST_VALUES_ON_A_GPU = 2**23  # a smaller weight is still in the L2 cache when it is read again

_scales: weakref.WeakKeyDictionary[ScalingState, dict[torch.device, Tensor]] = weakref.WeakKeyDictionary()


def _gains(linear: LinearLayer, request: Request, recipe: RecipeSpec) -> bool:
    if linear.grouped or within(linear.name, "weight.rowwise") in request.inputs:
        return False
    if recipe.of_layer(linear.name).weight.scheme != "tensor" or any(part.itemsize != 2 for part in linear.weights):
        return False
    return request.device.type != "cuda" or sum(map(Tensor.numel, linear.weights)) >= _FEWEST_VALUES_ON_A_GPU


def add_last_scales(request: Request) -> None:
    """For an eager call. A CUDA graph could outlive the scales that it points at."""
    device, recipe = request.device, stateless_recipe(request)
    if recipe is None or _torch.is_intercepted() or native.watch.exporter is not None or native.is_capturing(device):
        return
    for linear in request.linears:
        if _gains(linear, request, recipe):
            scales = _scales.setdefault(linear.state, {})
            if device not in scales:
                scales[device] = torch.zeros(1, dtype=torch.float32, device=device)
            request.inputs[within(linear.name, "weight.last_scale")] = scales[device]
