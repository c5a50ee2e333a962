"""`fp8_output` and `fp8_grad`: a quantized call hands on its result, or its input's gradient, in FP8."""

from typing import Any

import torch
from torch import Tensor

from octavo._spec.settings import RecipeSpec
from octavo.pytorch import _torch
from octavo.pytorch._call.request import AppliedRecipe, Request
from octavo.pytorch._quantization.quantizers import DType, Float8CurrentScalingQuantizer


def _cast(tensor: Tensor, recipe: RecipeSpec | None, is_gradient: bool) -> Tensor:
    if recipe is None or recipe.calibrate:
        return tensor
    wide = is_gradient and "e5m2" in [operands.gradient.format for operands in recipe.operands]
    return Float8CurrentScalingQuantizer(DType.kFloat8E5M2 if wide else DType.kFloat8E4M3, columnwise=False)(tensor)


class _CastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, applied: AppliedRecipe) -> Tensor:
        ctx.applied = applied
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        cast = _cast(gradient, ctx.applied.spec, is_gradient=True)
        return cast if cast is gradient else cast.dequantize(), None


@_torch.disable_dynamo
def cast_input_gradient(request: Request) -> None:
    """Before the call. Autograd adds gradients up, so it gets the decoded values.

    A traced backward pass would look for the recipe now, before the call has one.
    """
    request.inputs["x"] = _CastGradient.apply(request.inputs["x"], request.applied)


def cast_output(request: Request, result: Any) -> Any:
    """After the call, on its output or the first of several."""
    if isinstance(result, tuple):
        return cast_output(request, result[0]), *result[1:]
    return _cast(result, request.applied.spec, is_gradient=False)
