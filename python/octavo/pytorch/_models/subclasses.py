"""Which known class a user's class computes as: one whose code it inherits, or one that the user has declared."""

import copy
import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._models import stock

Declared = Mapping[type[nn.Module], type[nn.Module]]

_DECLARABLE = (nn.Linear, nn.LayerNorm, nn.RMSNorm)
_INHERITED_ROLES = ("linear", "conv1d", "norm")
_WRAPPER_PREFIXES = ("FSDP", "Replicate", "DDP", "Parametrized")
_PROBE_BOUND = 0.03  # a few roundings to BF16
_FP32_NORM_BOUND = 1e-5  # a product may round FP32 operands further, and a norm does not


def _is_wrapper(kind: type) -> bool:
    made_by_torch = kind.__module__.startswith("torch.") or kind.__module__ == "abc"  # which is its metaclass's module
    return made_by_torch and kind.__name__ in [prefix + kind.__bases__[-1].__name__ for prefix in _WRAPPER_PREFIXES]


def unwrapped(kind: type) -> Any:
    """A module's class without those that `fully_shard`, `replicate` and parametrizations derive from it."""
    while _is_wrapper(kind):
        kind = kind.__bases__[-1]
    return kind


def _rebased(wrapper: type, inner: type) -> type:
    members = {name: value for name, value in vars(wrapper).items() if name not in ("__dict__", "__weakref__")}
    if getattr(members.get("forward"), "__wrapped__", None) is getattr(wrapper.__bases__[-1], "forward"):  # noqa: B009
        del members["forward"]  # Transformers wraps that of each subclass of a layer, and does so again for the new one
    return type(wrapper.__name__, (*wrapper.__bases__[:-1], inner), members)


_rebased_once = functools.cache(_rebased)  # layers of one class share their compiled code


def rewrapped(kind: type, inner: type) -> Any:
    """`kind` with `inner` in place of `unwrapped(kind)`. PyTorch finds what it has wrapped by its place in the MRO."""
    if not _is_wrapper(kind):
        return inner
    is_of_one_module = len(kind.__bases__) == 1  # as a parametrization's is
    return (_rebased if is_of_one_module else _rebased_once)(kind, rewrapped(kind.__bases__[-1], inner))


def _methods_run(kind: type, first: str = "forward") -> list[str]:
    """The first, and the methods that it names, directly or not."""
    names = [first]
    for name in names:
        code = getattr(inspect.unwrap(getattr(kind, name)), "__code__", None)
        for other in code.co_names if code else ():
            if other not in names and inspect.isfunction(getattr(kind, other, None)):
                names.append(other)
    return names


def known_class(module: nn.Module, declared: Declared) -> Any:
    """The class of `stock` whose maths the module has, or None. A declaration holds for no subclass."""
    kind = unwrapped(type(module))
    stock.learn_experts(kind)
    if stock.code_of(kind) is not None:
        return kind
    if kind in declared:
        return declared[kind]
    for base in kind.__mro__:
        if (code := stock.code_of(base)) is not None:
            inherits = all(getattr(kind, name) is getattr(base, name) for name in _methods_run(base))
            return base if inherits and code.role in _INHERITED_ROLES else None
    return None


def code_of(module: nn.Module) -> stock.Code | None:
    known = known_class(module, {})
    return None if known is None else stock.code_of(known)


class _Method:
    """One of a user's class, which counts as stock for as long as it is not replaced."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name, self._function = owner, name, getattr(owner, name)

    def is_stock(self) -> bool:
        return getattr(self._owner, self._name) is self._function


def watch_methods(code: Any, kind: type, first: str) -> None:
    """Makes a `stock.Code` of the known class also notice patches of the user's."""
    code._slots += [_Method(kind, name) for name in _methods_run(kind, first)]


def check_declarations(declared: Any) -> None:
    if not isinstance(declared, Mapping):
        raise TypeError(f"convert: treat_as must be a dict such as {{MyLinear: nn.Linear}}, got {declared!r}")
    for kind, known in declared.items():
        if not (isinstance(kind, type) and issubclass(kind, nn.Module) and known in _DECLARABLE):
            raise TypeError(
                "convert: treat_as must map classes of modules to nn.Linear, nn.LayerNorm or nn.RMSNorm, "
                f"got {kind!r}: {known!r}"
            )
        if len(inspect.signature(kind.forward).parameters) != 2:
            raise ValueError(f"convert: the forward of {kind.__name__}, in treat_as, must take one tensor and no more")


def _expected(known: type, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if known is nn.Linear:
        return nn.functional.linear(x, weight, bias)
    if known is nn.LayerNorm:
        return nn.functional.layer_norm(x, weight.shape, weight, bias, eps)
    return nn.functional.rms_norm(x, weight.shape, weight, eps)


def _scratch_copy(module: nn.Module) -> Any:
    """One that shares only its parameters' values with the module."""
    probe = object.__new__(unwrapped(type(module)))
    vars(probe).update(
        {name: copy.copy(each) if isinstance(each, dict) else each for name, each in vars(module).items()}
    )
    for name, child in module.named_children():
        setattr(probe, name, copy.deepcopy(child))
    for name, buffer in module.named_buffers(recurse=False):
        setattr(probe, name, buffer.clone())
    return probe


def _difference(module: Any, known: type) -> str | None:
    """How a copy of the module, with random parameters, differs from the known class on random rows."""
    parameters = _torch.own_parameters(module)
    weight = parameters["weight"]
    if known is not nn.RMSNorm and not hasattr(module, "bias"):
        return "it has no attribute bias, which may be None"
    if known is not nn.Linear and not (hasattr(module, "eps") or hasattr(module, "variance_epsilon")):
        return "it has no attribute eps"
    if others := [name for name, _ in module.named_parameters() if name not in ("weight", "bias")]:
        return f"it has the parameter {others[0]}"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu") if weight.is_meta else weight.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=weight.dtype, device=device)

    probe = _scratch_copy(module)
    drawn = {name: random(*each.shape) for name, each in parameters.items() if each is not None}
    _torch.own_parameters(probe).update(drawn)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    eps = torch.finfo(torch.float32).eps if eps is None else float(eps)
    shape = weight.shape[1:] if known is nn.Linear else weight.shape
    bound = _FP32_NORM_BOUND if known is not nn.Linear and weight.dtype == torch.float32 else _PROBE_BOUND
    # Small rows show a bias, and where eps is added. A model that is loaded for evaluation may be trained later.
    for size, training in itertools.product((1, eps**0.5), (False, True)):
        for part in probe.modules():
            part.training = training
        x = (random(2, 4, *shape) + 1) * size
        wide = {name: each.float() for name, each in drawn.items()}
        actual, expected = probe.forward(x), _expected(known, x.float(), wide["weight"], wide.get("bias"), eps)
        if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, x.dtype):
            return "its result has another type, shape or dtype"
        if not (error := float((actual - expected).norm() / expected.norm())) <= bound:
            return f"its result differs by {100 * error:.3g}%"
    return None


def check_maths(modules: Mapping[str, nn.Module], declared: Declared) -> None:
    """Tries one module of each declared class and setting, since a wrong declaration would give wrong numbers."""
    tried = set()
    for name, module in modules.items():
        kind = unwrapped(type(module))
        if kind not in declared:
            continue
        settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str | torch.dtype)]
        shapes = [(own, each.shape) for own, each in module.named_parameters()]
        key = (kind, *settings, *shapes, *map(repr, module.children()))
        if key in tried:
            continue
        tried.add(key)
        claim = f"convert: treat_as says that {kind.__name__} computes as {declared[kind].__name__}"
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                difference = _difference(module, declared[kind])
        except Exception as error:
            raise ValueError(f"{claim}, but {name} could not be tried on random values: {error!r}") from error
        if difference:
            raise ValueError(f"{claim}, but {name} does not: {difference}")
