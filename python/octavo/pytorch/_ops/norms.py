"""Normalizing operations."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.blocks import Norm, SmMargin, sm_margin_of
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._layers.module import Device
from octavo.pytorch._layers.norm import describe_norm
from octavo.pytorch._ops.call import Call, Use
from octavo.pytorch._ops.docstrings import ARGUMENTS
from octavo.pytorch._ops.stock import StockOperation, values_of


def _token_group(use: Use) -> Group | None:
    return use.placement.group if use.placement is not None and use.placement.by_tokens else None


class _Norm(StockOperation):
    normalization: str
    weight: Tensor
    _sm_margin = SmMargin()

    def __init__(
        self,
        normalized_shape: Iterable[int] | int,
        *,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        sizes = [normalized_shape] if isinstance(normalized_shape, int | numbers.Number) else list(normalized_shape)
        _checks.require(bool(sizes), self, "normalized_shape", "at least one size", normalized_shape)
        self.normalized_shape = tuple(_checks.size(self, "normalized_shape", size) for size in sizes)
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self._sm_margin = sm_margin_of(self, sm_margin)
        for name in ("weight", "bias") if self.normalization == "LayerNorm" else ("weight",):
            self._new_parameter(name, self.normalized_shape, dtype, device)
        self._finish_construction(device)

    def _initialize(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            parameter.fill_(name == "weight" and not self.zero_centered_gamma)

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        group = _token_group(use)
        return len(self.normalized_shape) == 1 and call.allows(group, group is not None)

    def _flat(self, name: str) -> Tensor:
        parameter = self._parameter(name)
        if parameter.dim() == 1:
            return parameter
        flat = parameter.flatten()
        if getattr(parameter, "sequence_parallel", False):
            vars(flat).update(sequence_parallel=True)
        return flat

    def _describe(self, call: Call, use: Use) -> None:
        if not call.shape or call.shape[-1] != math.prod(self.normalized_shape):
            _checks.require(False, self, "the input's last axes", str(self.normalized_shape), call.shape)
        norm = Norm(use.name, self.normalization, float(self.eps), bool(self.zero_centered_gamma), self._sm_margin)
        beta = self._flat("bias") if self.normalization == "LayerNorm" else None
        call.blocks.append(describe_norm(call.request, norm, self._flat("weight"), beta))
        group = _token_group(use)
        call.spread(group, group is not None)

    def _compute(self, x: Tensor) -> Any:  # type: ignore[override]
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            _checks.require(False, self, "the input's last axes", str(self.normalized_shape), list(x.shape))
        return StockOperation._compute(self, values_of(x).flatten(-axes)).view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


@with_arguments(ARGUMENTS)
class LayerNorm(_Norm):
    """Layer normalization: `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.

    The input and the result are `[..., *normalized_shape]`. The factor starts at one, and `bias` at zero.

    Args:
        {normalized_shape, eps, device, dtype, zero_centered_gamma, sm_margin}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        norm = ops.LayerNorm(32)
        x = torch.randn(4, 32, device=norm.weight.device)
        torch.testing.assert_close(norm(x), torch.nn.functional.layer_norm(x, [32]))
        ```
    """

    normalization = "LayerNorm"


@with_arguments(ARGUMENTS)
class RMSNorm(_Norm):
    """Root mean square normalization: `x / sqrt(mean(x^2) + eps) * weight`.

    The input and the result are `[..., *normalized_shape]`. The factor starts at one.

    Args:
        {normalized_shape, eps, device, dtype, zero_centered_gamma, sm_margin}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        norm = ops.RMSNorm(32)
        x = torch.randn(4, 32, device=norm.weight.device)
        torch.testing.assert_close(norm(x), torch.nn.functional.rms_norm(x, [32], eps=1e-5))
        ```
    """

    normalization = "RMSNorm"


@with_arguments(ARGUMENTS)
class L2Normalization(StockOperation):
    """Scales the last axis to unit length: `x / sqrt(sum(x^2) + eps)`.

    The result has the input's shape.

    Args:
        {eps}
        seq_length: Has no effect. It tunes Transformer Engine's kernels.
        micro_batch_size: Has no effect either.

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        y = ops.L2Normalization()(torch.randn(4, 32))
        torch.testing.assert_close(y.norm(dim=-1), torch.ones(4))
        ```
    """

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = eps

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        return True

    def _describe(self, call: Call, use: Use) -> None:
        call.blocks.append(Norm(use.name, "L2Normalization", float(self.eps)))
