"""Clipping by the norm of a whole model's gradient, of which each rank holds a part."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo import _checks
from octavo.pytorch._call.sharding import cut_parameters
from octavo.pytorch._torch import is_dtensor, local

_OWNER = "clip_grad_norm_"


def _sharding_groups(parameter: Tensor) -> list[Any]:
    if not is_dtensor(parameter):
        return []
    fits = parameter.grad is None or getattr(parameter.grad, "placements", None) == parameter.placements
    _checks.require(fits, _OWNER, "a gradient's placements", "its parameter's", parameter.grad)
    axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    return [parameter.device_mesh.get_group(axis) for axis in axes]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As PyTorch's, but the norm covers all ranks' shares of a `tp_group`, an `expert_group` or a DTensor's mesh.

    All ranks of those groups must call it, with the same parameters. It gives the norm before clipping, in FP32.
    """
    power, cut = float(norm_type), cut_parameters()
    _checks.require(power > 0, _OWNER, "norm_type", "positive", norm_type)
    listed = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
    zero = torch.zeros((), dtype=torch.float32, device=listed[0].device if listed else None)
    gradients: dict[tuple[Any, ...], list[Tensor]] = {}  # by the groups that they are spread over
    for parameter in listed:
        split = [cut[parameter][0].require_group().process_group] if parameter in cut else []
        own = gradients.setdefault((*split, *_sharding_groups(parameter)), [])  # other ranks may have a gradient
        if parameter.grad is not None and local(parameter.grad).numel():
            own.append(local(parameter.grad))

    def joined(norms: list[Tensor]) -> Tensor:
        total: Tensor = torch.linalg.vector_norm(torch.stack([zero, *(each.to(zero) for each in norms)]), power)
        return total

    parts = []
    for groups, own in gradients.items():
        norm = joined(
            [torch.linalg.vector_norm(each, power, dtype=torch.promote_types(each.dtype, zero.dtype)) for each in own]
        )
        for group in groups:
            everyones = [torch.empty_like(norm) for _ in range(group.size())]
            dist.all_gather(everyones, norm, group)
            norm = joined(everyones)
        parts.append(norm)
    total = joined(parts)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"{_OWNER}: the norm of the gradients is {float(total)}, so they cannot be clipped")
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1)
    for own in gradients.values():
        for gradient in own:
            gradient.mul_(factor.to(gradient.device))
    return total
