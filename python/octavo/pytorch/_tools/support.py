"""What can run here. Every recipe runs on every device, so the question that remains is whether it runs natively."""

from typing import Literal, overload

import torch

from octavo._spec.blocks import Linear
from octavo._spec.ops import CallSpec, Sequential
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native as _native
from octavo.pytorch._layers.module import resolve_device
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling, NVFP4BlockScaling, Recipe


def get_default_recipe() -> Recipe:
    """The recipe that `autocast` uses when it is given none."""
    return Float8CurrentScaling()


def _why_not_native(recipe: Recipe) -> str:
    """Plans a small layer on the default device, so that the answer is the one that a real layer gets."""
    matrix = torch.empty(128, 128, dtype=torch.bfloat16, device=resolve_device(None))
    if not matrix.is_cuda:
        return "the CPU has no tensor cores"
    settings, inputs = recipe._settings(), {"x": matrix, "weight": matrix}
    if settings.recipe.needs_seed():
        inputs["seed"] = matrix.new_empty(2, dtype=torch.int64)
    call = CallSpec(Sequential((Linear(),)), recipe=settings.recipe)
    plan = _native.plan(call.op, option_text(call), inputs)
    return next((refusal for _, _, refusal in plan.steps(_native.FORWARD) if refusal.startswith("emulated")), "")


class _Availability:
    """Whether a recipe can be used, which it always can. With `native`, whether the GPU's tensor cores have its format.

    With `return_reason` the result is a pair, whose second member says why not, or is empty.
    """

    def __init__(self, recipe: type[Recipe]) -> None:
        self._recipe = recipe

    @overload
    def __call__(self, return_reason: Literal[False] = False, *, native: bool = False) -> bool: ...
    @overload
    def __call__(self, return_reason: Literal[True], *, native: bool = False) -> tuple[bool, str]: ...

    def __call__(self, return_reason: bool = False, *, native: bool = False) -> bool | tuple[bool, str]:
        answer = self.check(native=native)
        return answer if return_reason else answer[0]

    def check(self, *, native: bool = False) -> tuple[bool, str]:
        """Whether the recipe can be used, or with `native` whether it runs natively, and if not, why."""
        reason = _why_not_native(self._recipe()) if native else ""
        return not reason, reason


is_fp8_available = _Availability(Float8CurrentScaling)
is_fp8_block_scaling_available = _Availability(Float8BlockScaling)
is_mxfp8_available = _Availability(MXFP8BlockScaling)
is_nvfp4_available = _Availability(NVFP4BlockScaling)

check_fp8_support = is_fp8_available.check
check_fp8_block_scaling_support = is_fp8_block_scaling_available.check
check_mxfp8_support = is_mxfp8_available.check
check_nvfp4_support = is_nvfp4_available.check
