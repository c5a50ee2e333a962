"""What a model's own layers become. Each stays the same object and an instance of its class, so that its parameters,
hooks and keys stay too, and tools that look for `nn.Linear` still find it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from octavo._spec.blocks import Blocks, Linear, Norm
from octavo._spec.ops import Sequential
from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.module import Module
from octavo.pytorch._layers.norm import describe_norm
from octavo.pytorch._models import by_token, frozen_weights, stock, subclasses
from octavo.pytorch._models.sharded import frozen, tensor_parallel
from octavo.pytorch._models.static_recipe import STATIC, add_scale
from octavo.pytorch._quantization import autocast, block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Recipe

# Members that a user's class may have too: Octavo's call the original's, or a converted layer never uses them.
_CHAINED = {
    "_apply",
    "forward",
    "reset_parameters",
    "name",
    "_get_name",
    "_save_to_state_dict",
    "_load_from_state_dict",
}
_UNUSED = {"_linear", "_initialize", "_initialize_weight", "_join", "_share", "tp_size", "set_tensor_parallel_group"}
_PLAIN = frozenset(dir(nn.Module))


class Converted(Module):
    """The first base of a converted layer's class."""

    _gemms = 0
    _recipe: Recipe | None
    _original: ClassVar[stock.Code]  # what the class that it came from runs
    _known: ClassVar[type[nn.Module]]  # that class, or the one of `stock` whose maths it has
    _replaces = "forward"  # the method of the original that it stands in for
    _had_name = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        """For `type(layer)(...)`, which takes the original's arguments."""
        own = Module(self._gemms)
        self._scaling = []  # the original's constructor may call `reset_parameters`
        super(Module, self).__init__(*arguments, **options)
        vars(self).update(vars(own) | vars(self), _scaling=own._scaling, _recipe=None)

    def reset_parameters(self, *arguments: Any, defer_init: bool = False, **options: Any) -> None:  # type: ignore[override]
        original = getattr(super(Module, self), "reset_parameters", None)
        if original is not None and not defer_init:
            original(*arguments, **options)
        for state in self._scaling:
            state.assign(None, (0, 0))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """No name leads to a derived class. A subclass of one is the user's, and is found as usual."""
        if is_derived(type(self)):
            return _new, (*type(self).__bases__, self._known), self.__getstate__()
        return object.__new__, (type(self),), self.__getstate__()

    def _get_name(self) -> str:
        return "Octavo" + type(self).__name__

    def _may_stand_in(self, x: object) -> bool:
        """Whether the original's `forward` would run stock code alone on this input."""
        return self._original.is_stock() and stock.is_plain(x) and not stock.has_function_modes()

    def _under_recipe(self, call: Callable[..., Sequence[Tensor]], *arguments: Any) -> Sequence[Tensor]:
        """The model's own recipe yields to an enclosing `autocast`."""
        if by_token.local.is_on:
            call, arguments = by_token.call, (call, *arguments)
        if self._recipe is None or autocast.local.scope is not None:
            return call(*arguments)
        with autocast.autocast(recipe=self._recipe):
            return call(*arguments)

    def _run(self, request: Request, blocks: Blocks, layout: str = "") -> Sequence[Tensor]:
        return self._under_recipe(self._run_in_scope, request, blocks, layout)

    def _run_in_scope(self, request: Request, blocks: Blocks, layout: str) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            frozen_weights.add_copies(self, request)
        return Module._run(self, request, blocks, layout)


class _OfOriginal:
    """A member of the original class that one of Octavo's would hide."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, kind: Any) -> Any:
        return getattr(super(Module, kind if layer is None else layer), self._name)


_CLASSES: dict[tuple[type, ...], type[Converted]] = {}


def _derive(kind: type[Converted], original: type[nn.Module], known: type[nn.Module]) -> type[Converted]:
    if (kind, original, known) not in _CLASSES:
        members: dict[str, Any] = {"__module__": kind.__module__, "_original": stock.Code(known), "_known": known}
        members |= {name: _OfOriginal(name) for name in _UNUSED - {kind._replaces} if hasattr(original, name)}
        # Transformers and FSDP pick layers by the name of their class.
        derived = _CLASSES[kind, original, known] = type(original.__name__, (kind, original), members)
        codes = [members["_original"]]
        if kind._replaces == "forward":  # or else the user's still runs, and nothing may go around it
            stock.adopt(derived, kind, known)
            codes.append(stock.code_of(derived))
        for code in codes if original is not known else ():
            subclasses.watch_methods(code, original, kind._replaces)
    return _CLASSES[kind, original, known]


def is_derivable(module: nn.Module, kind: type[Converted], known: type[nn.Module]) -> bool:
    """A user's `__init_subclass__` or metaclass may want arguments, or a name that is not taken."""
    try:
        _derive(kind, subclasses.unwrapped(type(module)), known)
    except Exception:
        return False
    return True


def is_derived(kind: type) -> bool:
    """Whether `convert` made this class."""
    return "_known" in vars(kind)


def _new(kind: type[Converted], original: type[nn.Module], known: type[nn.Module] | None = None) -> Converted:
    return object.__new__(_derive(kind, original, known or original))


@functools.cache
def _members(kind: type) -> frozenset[str]:
    """The names of all that a converted layer has beyond an `nn.Module`, in its classes or in itself."""
    classes = [base for base in kind.__mro__ if issubclass(base, Module)]
    names = {name for base in classes for name in vars(base)} | vars(Module()).keys() - vars(nn.Module()).keys()
    names |= {name for base in classes for name in inspect.get_annotations(base) if name.startswith("_")}
    return frozenset(name for name in names if not name.startswith("__"))


def clash(module: nn.Module, kind: type[Converted]) -> str | None:
    """A name that the module has, and that would mean something else once it is converted."""
    classes = [base for base in subclasses.unwrapped(type(module)).__mro__ if base not in nn.Module.__mro__]
    names = {name for base in classes for name in vars(base)} | {name for name in dir(module) if name not in _PLAIN}
    ours = _members(cast(type, kind))
    return min(names & ours - _CHAINED - _UNUSED, default=None)


def become(
    module: nn.Module, kind: type[Converted], name: str, recipe: Recipe | None, known: type[nn.Module] | None = None
) -> None:
    original = subclasses.unwrapped(type(module))
    derived, added = _derive(kind, original, known or original), vars(Module(kind._gemms, name))
    if hasattr(module, "name"):
        added["_had_name"] = True
        del added["name"]
    vars(module).update(added | vars(module), _recipe=recipe)
    module.__class__ = subclasses.rewrapped(type(module), derived)


def revert(module: Converted) -> None:
    """Undoes `become`, whatever the kind."""
    kind, original = subclasses.unwrapped(type(module)).__bases__
    private = [name for name in _members(kind) - _UNUSED if name.startswith("_")]
    for name in private if module._had_name else [*private, "name"]:
        vars(module).pop(name, None)
    module.__class__ = subclasses.rewrapped(type(module), original)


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


class ConvertedProduct(Converted):
    """A layer that multiplies by its weight."""

    _gemms = 1
    _transposed = False
    _takes_gathered_codes = True
    weight: Tensor
    bias: Tensor | None

    def _oriented(self, weight: Tensor) -> Tensor:
        if not self._transposed:
            return weight
        return block_weights.transposed(weight) if isinstance(weight, QuantizedTensor) else weight.T

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        request = Request("linear", "x", x)
        request.add_linear(LinearLayer("", [self._oriented(weight)], self._scaling[0]), [] if bias is None else [bias])
        if self._recipe is STATIC:
            add_scale(request, "", self)
        return self._run(request, (Linear(),))[0]

    def _across_ranks(self, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if not (_torch.is_dtensor(x) and self._original.is_stock()) or stock.has_function_modes():
            return None
        if x.dtype not in FLOATS or not takes(x, _torch.local(weight), None if bias is None else _torch.local(bias)):
            return None
        return tensor_parallel.linear(self._multiply, x, weight, bias, out_axis=int(self._transposed))


class ConvertedLinear(ConvertedProduct):
    # What `load_fp8` notes, since offloading and some kinds of sharding leave only a weight's decoded values.
    _file_scales: tuple[tuple[int, int], Tensor] | None = None  # the block, and the FP32 scales
    _needs_its_codes = False  # whether the recipe would not find the codes again from those values
    _takes_input_scale = False  # whether it has a static one, and a weight that suits it

    def _has_lost_its_codes(self, weight: Tensor) -> bool:
        return self._needs_its_codes and self._recipe is not None and not isinstance(weight, QuantizedTensor)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and _torch.is_dtensor(value):
            frozen.on_sharding(self, _torch.own_parameters(self).get(name))
        super().__setattr__(name, value)

    def _matrix(self) -> Tensor:
        """The weight as [out, in]."""
        return self._oriented(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and input.is_nested and input.dim() == 3:
            return _over_rows(lambda rows: ConvertedLinear.forward(self, rows), input)
        weight, bias = self.weight, self.bias  # once, since a parametrization runs at each reading
        if not (self._may_stand_in(input) and takes(input, weight, bias)):
            if _torch.is_in_flight(input):
                return ConvertedLinear.forward(self, tensor_parallel.arrived(input))
            result = self._across_ranks(input, weight, bias) if _torch.is_dtensor(weight) else None
            return super().forward(input) if result is None else result
        if self._has_lost_its_codes(weight):
            raise RuntimeError(
                "a weight from load_fp8 is held as decoded values, as after offloading or sharding, and the recipe "
                "would round those a second time; load the model without a recipe, and with "
                "drop_static_scales=True if it has any"
            )
        if self._transposed and isinstance(weight, QuantizedTensor) and torch.compiler.is_compiling():
            return self._forward_outside_graph(input)
        return self._multiply(input, weight, bias)

    @_torch.disable_dynamo
    def _forward_outside_graph(self, input: Tensor) -> Tensor:
        """Dynamo cannot trace the making of a quantized tensor, as a transposed weight is one."""
        return ConvertedLinear.forward(self, input)


class ConvertedConv1D(ConvertedLinear):
    """GPT-2's linear layer, whose weight is [in, out]."""

    _transposed = True
    _takes_gathered_codes = False


class ConvertedNorm(Converted):
    weight: Tensor
    bias: Tensor | None

    def _beta(self) -> Tensor | None:
        return self.bias if self._known is nn.LayerNorm else None

    def _describe(self, request: Request, name: str, gamma: Tensor, beta: Tensor | None) -> Norm:
        eps = getattr(self, "variance_epsilon", getattr(self, "eps", None))
        kind = "LayerNorm" if self._known is nn.LayerNorm else "RMSNorm"
        family = self._original.family
        zero_centered = family is not None and family.zero_centered_gamma
        norm = Norm(name, kind, torch.finfo(torch.float32).eps if eps is None else float(eps), zero_centered)
        return describe_norm(request, norm, gamma.flatten(), None if beta is None else beta.flatten())

    def _keeps_dtype(self, x: Tensor, gamma: Tensor, beta: Tensor | None) -> bool:
        """Whether the original's result has the input's dtype. Autocast may widen those of PyTorch's norms."""
        if gamma.dtype != x.dtype or (beta is not None and beta.dtype != x.dtype):
            return False
        widens = self._known in (nn.LayerNorm, nn.RMSNorm) and torch.is_autocast_enabled(x.device.type)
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
