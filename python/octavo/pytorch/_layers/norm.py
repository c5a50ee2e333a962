"""LayerNorm and RMSNorm."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.blocks import NORMALIZATIONS, Norm, SmMargin, sm_margin_of, within
from octavo._spec.ops import Sequential
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers import arguments
from octavo.pytorch._layers.module import Device, Module

_ARGUMENTS = """
normalized_shape: The size of the last axis, or the sizes of the last axes, over which to normalize.
sequence_parallel: Says that each rank of tensor parallelism passes only some of the tokens. The parameters
    then get the attribute `sequence_parallel`, which tells a trainer to sum their gradients over the ranks.
    After `set_tensor_parallel_group` the norm sums them itself.
hidden_size: The older name of `normalized_shape`. Give exactly one of the two.
dtype: Another name for `params_dtype`. Give at most one of the two.
sm_margin: How many multiprocessors to leave to other streams, such as those of collectives: a number, or a dict
    with some of the keys `"forward"`, `"backward"` and `"inference"`. With 0, the environment decides; see
    docs/distributed.md.
"""


def describe_norm(request: Request, norm: Norm, gamma: Tensor, beta: Tensor | None) -> Norm:
    """Adds a norm's parameters to the request."""
    request.inputs[within(norm.name, "gamma")] = gamma
    if beta is not None:
        request.inputs[within(norm.name, "beta")] = beta
    return norm


def _initialize_norm(gamma: Tensor, beta: Tensor | None, zero_centered_gamma: bool) -> None:
    gamma.fill_(0 if zero_centered_gamma else 1)
    if beta is not None:
        beta.zero_()


class NormedModule(Module):
    """A module that begins with a norm, whose parameters are `layer_norm_weight` and `layer_norm_bias`."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def _new_norm(
        self, size: int, kind: str, eps: float, zero_centered_gamma: bool, dtype: torch.dtype | None, device: Device
    ) -> None:
        self.normalization = _checks.one_of(self, "normalization", kind, NORMALIZATIONS)
        self.eps = float(eps)
        self.zero_centered_gamma = zero_centered_gamma
        self._new_parameter("layer_norm_weight", (size,), dtype, device)
        if kind == "LayerNorm":
            self._new_parameter("layer_norm_bias", (size,), dtype, device)
        else:
            self.layer_norm_bias = None

    def _initialize_norm(self) -> None:
        _initialize_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _describe_norm(self, request: Request, name: str) -> Norm:
        norm = Norm(name, self.normalization, float(self.eps), bool(self.zero_centered_gamma))
        return describe_norm(request, norm, self.layer_norm_weight, self.layer_norm_bias)


class NormModule(Module):
    normalization: str
    weight: Tensor
    bias: Tensor
    _sm_margin = SmMargin()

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
        self.eps = float(eps)
        self.zero_centered_gamma = zero_centered_gamma
        self.sequence_parallel = bool(sequence_parallel)
        self._sm_margin = sm_margin_of(self, sm_margin)
        for name in ("weight", "bias") if self.normalization == "LayerNorm" else ("weight",):
            self._new_parameter(name, self.normalized_shape, dtype or params_dtype, device)
        self._finish_construction(device)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Under `sequence_parallel`, lets the norm sum its parameters' gradients instead of the caller.

        Args:
            tp_group: The process group whose ranks each have some of the tokens. None changes nothing.
        """
        if tp_group is not None:
            self._join(tp_group, 1, self.sequence_parallel)
            for parameter in self.parameters():
                vars(parameter).update(sequence_parallel=False)

    @property
    def _beta(self) -> Tensor | None:
        return self.bias if self.normalization == "LayerNorm" else None

    def _initialize(self) -> None:
        _initialize_norm(self.weight, self._beta, self.zero_centered_gamma)

    def _can_fuse(self) -> bool:
        return len(self.normalized_shape) == 1

    def _describe(self, request: Request, name: str) -> Norm:
        norm = Norm(name, self.normalization, float(self.eps), bool(self.zero_centered_gamma), self._sm_margin)
        beta = self._beta
        return describe_norm(request, norm, self.weight.flatten(), None if beta is None else beta.flatten())

    def forward(self, input: Tensor) -> Tensor:
        """Normalizes the last axes.

        Args:
            input: A tensor whose shape ends in `normalized_shape`.

        Returns:
            A tensor of the same shape.
        """
        found = repeat(self._caller, Module, self, input)
        if isinstance(found, tuple):
            return found[0]
        request = Request("norm", "x", input)
        request.prepare = found
        axes = len(self.normalized_shape)
        if input.shape[-axes:] != self.normalized_shape:
            _checks.require(False, self, "the input's last axes", str(self.normalized_shape), tuple(input.shape))
        if axes > 1:
            request.inputs["x"] = input.flatten(-axes)
        if self._split is not None and self.sequence_parallel:
            parallelism = request.across_ranks()
            parallelism.tensor, parallelism.sequence_parallel = self._split.group, True
        (out,) = run(request, Sequential((self._describe(request, ""),), label="norm"))
        return out.view(input.shape) if axes > 1 else out

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


@with_arguments(arguments.LAYER, _ARGUMENTS)
class LayerNorm(NormModule):
    """Layer normalization: `y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`.

    The mean and the variance are taken over the last axes. `weight` and `bias` have the shape of those axes, and start
    at 1 and 0. `autocast` does not quantize this layer.

    Args:
        {normalized_shape, eps, sequence_parallel, params_dtype, zero_centered_gamma, hidden_size, device, dtype}
        {sm_margin}

    Example:
        ```python
        x = torch.randn(4, 32)
        torch.testing.assert_close(te.LayerNorm(32, device="cpu")(x), torch.nn.functional.layer_norm(x, [32]))
        ```
    """

    normalization = "LayerNorm"


@with_arguments(arguments.LAYER, _ARGUMENTS)
class RMSNorm(NormModule):
    """Normalization by the root mean square: `y = x / sqrt(mean(x^2) + eps) * weight`.

    The mean is taken over the last axes. `weight` has the shape of those axes and starts at 1, and there is no bias.
    `autocast` does not quantize this layer.

    Args:
        {normalized_shape, eps, sequence_parallel, params_dtype, zero_centered_gamma, hidden_size, device, dtype}
        {sm_margin}

    Example:
        ```python
        x = torch.randn(4, 32)
        y = te.RMSNorm(32, device="cpu")(x)
        torch.testing.assert_close(y, x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt())
        ```
    """

    normalization = "RMSNorm"
