"""LayerNorm and RMSNorm."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._module import Device, Module, add_norm, initialize_norm
from octavo.pytorch._parallel import Spread
from octavo.pytorch._request import Request


class _Norm(Module):
    normalization: str
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        given = [shape for shape in (normalized_shape, hidden_size) if shape is not None]
        _checks.require(len(given) == 1, self, "one of normalized_shape and hidden_size", "given", given)
        _checks.require(None in (dtype, params_dtype), self, "dtype", "None if params_dtype is given", dtype)
        sizes = [given[0]] if isinstance(given[0], int | numbers.Number) else list(given[0])
        _checks.require(bool(sizes), self, "normalized_shape", "at least one size", given[0])
        self.normalized_shape = tuple(_checks.size(self, "normalized_shape", size) for size in sizes)
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self.sequence_parallel = bool(sequence_parallel)
        for name in ("weight", "bias") if self.normalization == "LayerNorm" else ("weight",):
            self._new_parameter(name, self.normalized_shape, dtype or params_dtype, device)
        self._finish_construction(device)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Under `sequence_parallel`, lets the norm sum its parameters' gradients instead of the caller."""
        if tp_group is not None:
            self._join(tp_group, 1, self.sequence_parallel)
            for parameter in self.parameters():
                vars(parameter).update(sequence_parallel=False)

    @property
    def _beta(self) -> Tensor | None:
        return self.bias if self.normalization == "LayerNorm" else None

    def _initialize(self) -> None:
        initialize_norm(self.weight, self._beta, self.zero_centered_gamma)

    def _add_to(self, request: Request, prefix: str) -> None:
        beta = self._beta
        add_norm(request, prefix, self, self.weight.flatten(), None if beta is None else beta.flatten())

    def forward(self, input: Tensor) -> Tensor:
        request = Request("norm", "x", input)
        axes = len(self.normalized_shape)
        if input.shape[-axes:] != self.normalized_shape:
            _checks.require(False, self, "the input's last axes", str(self.normalized_shape), tuple(input.shape))
        if axes > 1:
            request.inputs["x"] = input.flatten(-axes)
        self._add_to(request, "")
        if self._split is not None and self.sequence_parallel:
            spread = Spread.of(request)
            spread.tensor, spread.sequence_parallel = self._split.group, True
        (out,) = request.run()
        return out.view(input.shape) if axes > 1 else out

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias. With `zero_centered_gamma` the factor is 1 + weight."""

    normalization = "LayerNorm"


class RMSNorm(_Norm):
    """x / sqrt(mean(x^2) + eps) * weight. With `zero_centered_gamma` the factor is 1 + weight."""

    normalization = "RMSNorm"
