"""What --experts changes: each layer's MLP becomes a mixture that does the same work for a token."""

from typing import Any

import torch

from lm.settings import Settings

TOPK = 2
AUX_LOSS_COEFF = 0.01


def ffn_size(settings: Settings) -> int:
    return settings.ffn // min(max(settings.experts, 1), TOPK)


def arguments(settings: Settings) -> dict[str, Any] | None:
    """The argument `moe` of a layer."""
    if not settings.experts:
        return None
    return {"num_experts": settings.experts, "topk": min(settings.experts, TOPK), "aux_loss_coeff": AUX_LOSS_COEFF}


def balanced(result: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """A layer's output. A backward pass through it also descends the layer's auxiliary loss, if there is one.

    The loss that is reported thus stays the cross entropy, which can be compared with a dense model's.
    """
    return _AlsoDescend.apply(*result) if isinstance(result, tuple) else result


class _AlsoDescend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
