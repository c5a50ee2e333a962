"""What a model's own layers become. Each stays the same object and an instance of its class, so that its parameters,
hooks and keys stay too, and tools that look for `nn.Linear` still find it."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _autocast, _block_weights
from octavo.pytorch._module import Module, add_norm
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._request import Request
from octavo.recipe import Recipe


class Converted(Module):
    """The first base of a converted layer's class."""

    _gemms = 0
    _recipe: Recipe | None

    def reset_parameters(self, defer_init: bool = False) -> None:
        original = getattr(super(Module, self), "reset_parameters", None)
        if original is not None and not defer_init:
            original()
        for state in self._scaling:
            state.assign(None, (0, 0))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        kind, original = type(self).__bases__
        return _new, (kind, original), self.__getstate__()

    def _get_name(self) -> str:
        return "Octavo" + type(self).__name__

    def _run(self, request: Request) -> Tensor:
        """The model's own recipe yields to an enclosing `autocast`, and a recomputation repeats its first pass."""
        request.name = self.name
        eager = not torch.compiler.is_compiling()
        recomputing = eager and torch._C._current_graph_task_id() != -1
        if self._recipe is None or _autocast.local.scope is not None or recomputing:
            return request.run(self._visits)[0]
        with _autocast.autocast(recipe=self._recipe):
            if eager and self.training and (scope := _autocast.local.scope) is not None:
                scope.grad_enabled = True  # or a reentrant checkpoint's first pass would count as validation
            return request.run(self._visits)[0]


_CLASSES: dict[tuple[type, type], type[Converted]] = {}


def _derive(kind: type[Converted], original: type[nn.Module]) -> type[Converted]:
    # Transformers and FSDP pick layers by the name of their class.
    if (kind, original) not in _CLASSES:
        _CLASSES[kind, original] = type(original.__name__, (kind, original), {"__module__": kind.__module__})
    return _CLASSES[kind, original]


def _new(kind: type[Converted], original: type[nn.Module]) -> Converted:
    return object.__new__(_derive(kind, original))


def become(module: nn.Module, kind: type[Converted], name: str, recipe: Recipe | None) -> None:
    vars(module).update(vars(Module(kind._gemms, name)) | vars(module), _recipe=recipe)
    module.__class__ = _derive(kind, type(module))


class ConvertedLinear(Converted):
    _gemms = 1
    _transposed = False
    weight: Tensor
    bias: Tensor | None

    def _matrix(self) -> Tensor:
        """The weight as [out, in]."""
        if not self._transposed:
            return self.weight
        return _block_weights.transposed(self.weight) if isinstance(self.weight, QuantizedTensor) else self.weight.T

    def _add_to(self, request: Request, prefix: str) -> None:
        request.add_linear(prefix, [self._matrix()], [] if self.bias is None else [self.bias], self._scaling[0])

    def forward(self, input: Tensor) -> Tensor:
        request = Request("linear", "x", input)
        self._add_to(request, "")
        return self._run(request)


class ConvertedConv1D(ConvertedLinear):
    """GPT-2's linear layer, whose weight is [in, out]."""

    _transposed = True


class ConvertedNorm(Converted):
    weight: Tensor

    def _add_to(self, request: Request, prefix: str) -> None:
        beta = self._parameters.get("bias")
        add_norm(request, prefix, _Settings(self), self.weight.flatten(), None if beta is None else beta.flatten())

    def forward(self, input: Tensor) -> Tensor:
        axes = self.weight.dim()
        mixed = input.dtype != self.weight.dtype and not torch.is_autocast_enabled(input.device.type)
        if mixed or input.shape[-axes:] != self.weight.shape:
            result: Tensor = super().forward(input)  # the original has its own rules for those
            return result
        request = Request("norm", "x", input.flatten(-axes))
        self._add_to(request, "")
        return request.run()[0].view(input.shape)


class _Settings:
    """A norm's settings under the names that Octavo's own have."""

    zero_centered_gamma = False

    def __init__(self, norm: nn.Module) -> None:
        self.normalization = "LayerNorm" if isinstance(norm, nn.LayerNorm) else "RMSNorm"
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        self.eps = torch.finfo(torch.float32).eps if eps is None else eps
