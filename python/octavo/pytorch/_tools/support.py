"""What can run here. FP8 and FP4 run on every device, so the question that remains is whether they run natively."""

from typing import Literal, overload

import torch

from octavo import _emulation
from octavo._spec.blocks import Linear
from octavo._spec.ops import CallSpec, Sequential
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native as _native
from octavo.pytorch._layers.module import resolve_device
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling, NVFP4BlockScaling, Recipe


def get_default_recipe() -> Recipe:
    """Gives the recipe that `autocast` uses when it is given none.

    Returns:
        A new `Float8CurrentScaling()`, on every device.

    Example:
        ```python
        assert te.get_default_recipe().float8_current_scaling()
        ```
    """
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
    with _emulation.unannounced():
        plan = _native.plan(call.op, option_text(call), inputs)
    return next((refusal for _, _, refusal in plan.steps(_native.FORWARD) if refusal.startswith("emulated")), "")


class _Availability:
    """Call it to ask whether a recipe can be used, or with `native=True` whether the GPU has its format.

    `is_fp8_available` asks about `Float8CurrentScaling`, `is_fp8_block_scaling_available` about `Float8BlockScaling`,
    `is_mxfp8_available` about `MXFP8BlockScaling`, and `is_nvfp4_available` about `NVFP4BlockScaling`.
    """

    def __init__(self, recipe: type[Recipe]) -> None:
        self._recipe = recipe

    @overload
    def __call__(self, return_reason: Literal[False] = False, *, native: bool = False) -> bool: ...
    @overload
    def __call__(self, return_reason: Literal[True], *, native: bool = False) -> tuple[bool, str]: ...

    def __call__(self, return_reason: bool = False, *, native: bool = False) -> bool | tuple[bool, str]:
        """Tells whether the recipe can be used. It always can, since a format that the device lacks is emulated.

        Args:
            return_reason: Gives a pair of the answer and the reason, which is empty if the answer is True.
            native: Asks instead whether the tensor cores of the default device have the recipe's format.

        Returns:
            The answer, or with `return_reason` the pair.

        Example:
            ```python
            assert te.is_nvfp4_available()
            native, reason = te.is_fp8_available(return_reason=True, native=True)
            ```
        """
        answer = self.check(native=native)
        return answer if return_reason else answer[0]

    def check(self, *, native: bool = False) -> tuple[bool, str]:
        """Tells whether a recipe can be used, and if not, why. Without `native` the answer is always True.

        `check_fp8_support` asks about `Float8CurrentScaling`, `check_fp8_block_scaling_support` about
        `Float8BlockScaling`, `check_mxfp8_support` about `MXFP8BlockScaling`, and `check_nvfp4_support` about
        `NVFP4BlockScaling`.

        Args:
            native: Asks instead whether the tensor cores of the default device have the recipe's format.

        Returns:
            A pair of the answer and the reason, which is empty if the answer is True.

        Example:
            ```python
            native, reason = te.check_mxfp8_support(native=True)
            print("native" if native else reason)
            ```
        """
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
