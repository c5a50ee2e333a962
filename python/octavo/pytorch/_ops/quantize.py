"""The operation that casts values or their gradient as the recipe would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo._spec import blocks
from octavo._spec.quantizers import QuantizerSpec
from octavo._spec.settings import Operands, role_name
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._ops.call import Call, Use
from octavo.pytorch._ops.linear import BasicLinear
from octavo.pytorch._ops.stock import StockOperation
from octavo.pytorch._quantization import autocast, recompute
from octavo.pytorch._quantization.quantizers import Quantizer
from octavo.pytorch._quantization.tensor import QuantizedTensor


@dataclass  # a compiled graph's guard compares it with a copy
class _RecipeQuantizer(Quantizer):
    """It has no history, so it scales each tensor from its own values."""

    spec: QuantizerSpec
    rowwise: bool = True
    columnwise: bool = False

    def _spec(self) -> QuantizerSpec:
        return self.spec

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        return {"seed": native.draw_seed(device)} if self.spec.stochastic else {}


class _CastGradient(torch.autograd.Function):
    """Autograd adds gradients up, so it gets the decoded values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: QuantizerSpec) -> Tensor:
        ctx.spec = spec
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _RecipeQuantizer(ctx.spec)(gradient).dequantize(), None


def _is_quantizing() -> bool:
    if not torch.compiler.is_compiling():
        recompute.enclosing_checkpoints()  # so that a recomputation sees this recipe, or that there is none
    scope = autocast.local.scope
    return scope is not None and scope.settings is not None and not scope.settings.recipe.calibrate


class Quantize(StockOperation):
    """Inside `autocast`, casts its input or its gradient as a linear layer would. Outside, it does nothing.

    The result has the input's shape. Beside a linear operation that makes the same cast, it is that cast. Elsewhere it
    scales each tensor from its own values, even under delayed scaling, and breaks a compiled graph.

    Args:
        forward: Whether the result is a `QuantizedTensor`, in the format of a linear layer's input. Under
            `Int8RowScaling` it is a plain tensor of the rounded values.
        backward: Whether the gradient is rounded to the format of a linear layer's output gradient.

    Example:
        ```python
        import torch
        import octavo.pytorch as te
        from octavo.pytorch import ops

        with te.autocast():
            y = ops.Quantize()(torch.randn(16, 32))
        assert isinstance(y, te.QuantizedTensor)
        ```
    """

    _is_affine = True

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self.quantize_forward, self.quantize_backward = forward, backward

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        """A linear layer beside it makes the same cast anyway."""
        before_linear = following is not None and isinstance(following.module, BasicLinear)
        after_linear = len(call.blocks) > 0 and isinstance(call.blocks[-1], blocks.Linear)
        covered = (before_linear or not self.quantize_forward) and (after_linear or not self.quantize_backward)
        return covered or not _is_quantizing()

    def _describe(self, call: Call, use: Use) -> None:
        pass

    def _operands(self) -> Operands:
        scope = autocast.local.scope
        assert scope is not None and scope.settings is not None
        return scope.settings.settled({"": role_name(self.name, "")}).recipe.of_layer("")

    @_torch.disable_dynamo
    def _compute(self, x: Tensor) -> Any:  # type: ignore[override]
        if not _is_quantizing():
            return x
        operands = self._operands()
        if self.quantize_backward:
            x = _CastGradient.apply(x.dequantize() if isinstance(x, QuantizedTensor) else x, operands.gradient)
        casts = self.quantize_forward and not isinstance(x, QuantizedTensor)
        if not casts:
            return x
        quantized = _RecipeQuantizer(operands.input)(x)
        return quantized.dequantize() if operands.input.format == "int8" else quantized  # those codes take no writes
