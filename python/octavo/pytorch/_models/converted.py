"""What a model's own layers become. Each stays the same object and an instance of its class, so that its parameters,
hooks and keys stay too, and tools that look for `nn.Linear` still find it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from octavo._spec.blocks import Blocks, Linear, Norm
from octavo._spec.ops import Sequential
from octavo.pytorch import _torch
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.module import Module
from octavo.pytorch._layers.norm import describe_norm
from octavo.pytorch._models import stock
from octavo.pytorch._quantization import autocast, block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Recipe


class Converted(Module):
    """The first base of a converted layer's class."""

    _gemms = 0
    _recipe: Recipe | None
    _original: ClassVar[stock.Code]  # what the class that it came from runs

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """For `type(layer)(...)`, which takes the original's arguments."""
        own = Module(self._gemms)
        self._scaling = []  # the original's constructor may call `reset_parameters`
        super(Module, self).__init__(*arguments, **options)
        vars(self).update(vars(own) | vars(self), _scaling=own._scaling, _recipe=None)

    def reset_parameters(self, defer_init: bool = False) -> None:
        original = getattr(super(Module, self), "reset_parameters", None)
        if original is not None and not defer_init:
            original()
        for state in self._scaling:
            state.assign(None, (0, 0))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """No name leads to a derived class. A subclass of one is the user's, and is found as usual."""
        if _CLASSES.get(type(self).__bases__) is type(self):
            return _new, type(self).__bases__, self.__getstate__()
        return object.__new__, (type(self),), self.__getstate__()

    def _get_name(self) -> str:
        return "Octavo" + type(self).__name__

    def _may_stand_in(self, x: object) -> bool:
        """Whether the original's `forward` would run stock code alone on this input."""
        return self._original.is_stock() and stock.is_plain(x) and not stock.has_function_modes()

    def _run(self, request: Request, blocks: Blocks, layout: str = "") -> Sequence[Tensor]:
        """The model's own recipe yields to an enclosing `autocast`."""
        if self._recipe is None or autocast.local.scope is not None:
            return Module._run(self, request, blocks, layout)
        with autocast.autocast(recipe=self._recipe):
            return Module._run(self, request, blocks, layout)


_CLASSES: dict[tuple[type, ...], type[Converted]] = {}


def _derive(kind: type[Converted], original: type[nn.Module]) -> type[Converted]:
    # Transformers and FSDP pick layers by the name of their class.
    if (kind, original) not in _CLASSES:
        members = {"__module__": kind.__module__, "_original": stock.Code(original)}
        _CLASSES[kind, original] = type(original.__name__, (kind, original), members)
        stock.adopt(_CLASSES[kind, original], kind, original)
    return _CLASSES[kind, original]


def _new(kind: type[Converted], original: type[nn.Module]) -> Converted:
    return object.__new__(_derive(kind, original))


def become(module: nn.Module, kind: type[Converted], name: str, recipe: Recipe | None) -> None:
    vars(module).update(vars(Module(kind._gemms, name)) | vars(module), _recipe=recipe)
    module.__class__ = _derive(kind, type(module))


def takes(x: Tensor, weight: Any, bias: Any = None) -> bool:
    """Whether the core computes with these parameters what PyTorch would. It has its own rules for mixed dtypes."""
    if not stock.is_plain(weight) or not (bias is None or stock.is_plain(bias)):
        return False
    alike = weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    return alike or torch.is_autocast_enabled(x.device.type)


def _over_rows(forward: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    """For the nested tensors that `nn.TransformerEncoder` makes of a padded batch."""
    parts = nested.unbind()
    rows = forward(torch.cat(parts)).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(rows))


class ConvertedLinear(Converted):
    _gemms = 1
    _transposed = False
    weight: Tensor
    bias: Tensor | None

    def _matrix(self) -> Tensor:
        """The weight as [out, in]."""
        return self._oriented(self.weight)

    def _oriented(self, weight: Tensor) -> Tensor:
        if not self._transposed:
            return weight
        return block_weights.transposed(weight) if isinstance(weight, QuantizedTensor) else weight.T

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and input.is_nested and input.dim() == 3:
            return _over_rows(lambda rows: ConvertedLinear.forward(self, rows), input)
        weight, bias = self.weight, self.bias  # once, since a parametrization runs at each reading
        if not (self._may_stand_in(input) and takes(input, weight, bias)):
            result: Tensor = super().forward(input)
            return result
        if self._transposed and isinstance(weight, QuantizedTensor) and torch.compiler.is_compiling():
            return self._forward_outside_graph(input)
        request = Request("linear", "x", input)
        request.add_linear(LinearLayer("", [self._oriented(weight)], self._scaling[0]), [] if bias is None else [bias])
        return self._run(request, (Linear(),))[0]

    @_torch.disable_dynamo
    def _forward_outside_graph(self, input: Tensor) -> Tensor:
        """Dynamo cannot trace the making of a quantized tensor, as a transposed weight is one."""
        return ConvertedLinear.forward(self, input)


class ConvertedConv1D(ConvertedLinear):
    """GPT-2's linear layer, whose weight is [in, out]."""

    _transposed = True


class ConvertedNorm(Converted):
    weight: Tensor

    def _beta(self) -> Tensor | None:
        return self.bias if isinstance(self, nn.LayerNorm) else None

    def _describe(self, request: Request, name: str, gamma: Tensor, beta: Tensor | None) -> Norm:
        eps = getattr(self, "variance_epsilon", getattr(self, "eps", None))
        kind = "LayerNorm" if isinstance(self, nn.LayerNorm) else "RMSNorm"
        norm = Norm(name, kind, torch.finfo(torch.float32).eps if eps is None else float(eps))
        return describe_norm(request, norm, gamma.flatten(), None if beta is None else beta.flatten())

    def _keeps_dtype(self, x: Tensor, gamma: Tensor, beta: Tensor | None) -> bool:
        """Whether the original's result has the input's dtype. Autocast may widen those of PyTorch's norms."""
        if gamma.dtype != x.dtype or (beta is not None and beta.dtype != x.dtype):
            return False
        widens = isinstance(self, (nn.LayerNorm, nn.RMSNorm)) and torch.is_autocast_enabled(x.device.type)
        return not widens or x.dtype == torch.float32

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and input.is_nested and input.dim() == 3 and self.weight.dim() == 1:
            return _over_rows(lambda rows: ConvertedNorm.forward(self, rows), input)
        gamma, beta = self.weight, self._beta()
        if not (
            self._may_stand_in(input)
            and takes(input, gamma, beta)
            and self._keeps_dtype(input, gamma, beta)
            and input.shape[-gamma.dim() :] == gamma.shape
        ):
            result: Tensor = super().forward(input)
            return result
        request = Request("norm", "x", input.flatten(-gamma.dim()))
        spec = Sequential((self._describe(request, "", gamma, beta),), label="norm")
        if not torch.is_autocast_enabled(input.device.type):
            return run(request, spec)[0].view(input.shape)
        with torch.autocast(input.device.type, enabled=False):  # the result may be a residual stream
            return run(request, spec)[0].view(input.shape)
