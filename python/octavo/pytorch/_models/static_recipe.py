"""How a linear layer quantizes its input by a scale that a calibration has fixed, which comes with a model's files."""

import weakref
from typing import Any

import torch
from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.quantizers import QuantizerSpec
from octavo._spec.settings import Operands, RecipeSpec, Settings
from octavo.pytorch._call.request import Request
from octavo.pytorch._quantization import autocast
from octavo.pytorch._quantization.scaling import SLOTS, ScalingState
from octavo.recipe import Recipe

_ROWS = QuantizerSpec("e4m3", "row")
# The files say nothing of gradients, so those are not quantized.
_SPEC = RecipeSpec((Operands(QuantizerSpec("e4m3"), _ROWS, _ROWS),), backward="high_precision", record_amax=False)
SETTINGS = Settings(_SPEC)


class _StaticScaling(Recipe):
    """The recipe of layers whose weights are stored with a scale for each row, and that have an `input_scale`."""

    def _settings(self) -> Settings:
        return SETTINGS

    def __reduce__(self) -> str:
        return "STATIC"

    def __repr__(self) -> str:
        return "the static scales of load_fp8"


STATIC = _StaticScaling()

# A CUDA graph may point at any of these, so they last as long as their layer.
_kept: weakref.WeakKeyDictionary[ScalingState, dict[tuple[float, torch.device], Tensor]] = weakref.WeakKeyDictionary()


def _scaling(scale_inv: float, device: torch.device) -> Tensor:
    """As the state of delayed scaling."""
    return torch.tensor([[1 / scale_inv] + [0.0] * (SLOTS - 1), [0.0] * SLOTS], dtype=torch.float32, device=device)


def add_scale(request: Request, name: str, linear: Any) -> None:
    """For a layer whose own recipe this is, which yields to an enclosing `autocast`."""
    if autocast.local.scope is not None:
        return
    key = linear.input_scale, request.device
    if torch.compiler.is_compiling():
        request.inputs[within(name, "scaling")] = _scaling(*key)
        return
    kept = _kept.setdefault(linear._scaling[0], {})
    if key not in kept:
        with torch.inference_mode(False):
            kept[key] = _scaling(*key)
    request.inputs[within(name, "scaling")] = kept[key]
