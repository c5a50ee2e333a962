"""`fp8_output` and `fp8_grad`: a quantized call hands on its result, or its input's gradient, in FP8."""

from typing import Any

import torch
from torch import Tensor

from octavo.pytorch._quantizers import DType, Float8CurrentScalingQuantizer
from octavo.pytorch._request import Request


def _cast(tensor: Tensor, options: list[str], is_gradient: bool) -> Tensor:
    """The options are those that the call ran with, which in a recomputation are not those of `autocast`."""
    text = " ".join(options)
    if "calibrate=1" in text or not ("input.format=" in text or "fp8_dpa=1" in text):
        return tensor
    wide = is_gradient and "gradient.format=e5m2" in text
    return Float8CurrentScalingQuantizer(DType.kFloat8E5M2 if wide else DType.kFloat8E4M3, columnwise=False)(tensor)


class _CastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: list[str]) -> Tensor:
        ctx.options = options
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        cast = _cast(gradient, ctx.options, is_gradient=True)
        return cast if cast is gradient else cast.dequantize(), None


@torch._compile._disable_dynamo
def cast_input_gradient(request: Request) -> None:
    """Before the call. Autograd adds gradients up, so it gets the decoded values.

    A traced backward pass would see the options as they are now, before the recipe is among them.
    """
    request.inputs["x"] = _CastGradient.apply(request.inputs["x"], request.options)


def cast_output(request: Request, result: Any) -> Any:
    """After the call, on its output or the first of several."""
    if isinstance(result, tuple):
        return cast_output(request, result[0]), *result[1:]
    return _cast(result, request.options, is_gradient=False)
