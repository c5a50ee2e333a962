"""Weights that come quantized already: those of `quantized_model_init`, and those kept between calls."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo._spec.ops import Quantize, StoredWeight
from octavo._spec.quantizers import QuantizerSpec
from octavo._spec.settings import Settings, role_name
from octavo._spec.text import option_text
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._quantization.quantizers import Quantizer
from octavo.pytorch._quantization.tensor import QUANTIZED, QuantizedTensor
from octavo.recipe import Float8CurrentScaling, Int8RowScaling, Recipe

_CHECKSUM = native.room_for([1], torch.int64)


class Copies(NamedTuple):
    """Quantized copies of a weight as a linear layer takes them. The inputs' names follow "weight."."""

    inputs: dict[str, Tensor]
    spec: StoredWeight | None = None


def _stored_weight(quantizer: QuantizerSpec, columnwise: bool, quantized_only: bool) -> StoredWeight:
    return StoredWeight(
        quantizer.decoding(), quantizer.decoding(columnwise=True) if columnwise else None, quantized_only
    )


class Kept:
    """A weight's copies from an earlier call, which carry the scale that they were made with.

    PyTorch counts no write through `.data` or another alias, by a collective or a fused optimizer, or in a replayed
    graph. So before each use the device compares the weight's checksum, and casts again if that has changed.
    """

    def __init__(self, key: list[object], spec: Quantize, is_delayed: bool, made: dict[str, Tensor]) -> None:
        """`made` has the copies and their checksum, and from an optimizer each matrix's one scale and amax."""
        self.key, self.spec, self.is_delayed = key, spec, is_delayed
        self.uses = 0  # each of which may have cast again
        self.weight_ids: tuple[int, ...] = ()  # by which an optimizer knows its parameters
        self.used = {name: made.pop(name) for name in ("scale", "amax") if name in made}
        checksum = made.pop("checksum")
        self._refreshes: dict[tuple[str, ...], native.Plan] = {}  # by the names of their inputs
        # Whatever offloads saved tensors leaves parameters where they are.
        tensors: dict[str, Tensor] = {name: _torch.make_subclass(nn.Parameter, part) for name, part in made.items()}
        self.copies = Copies(tensors, _stored_as(spec))
        self.checked = Copies(tensors | {"checksum": checksum}, self.copies.spec)  # a layer's plan refreshes these

    @classmethod
    def cast(cls, key: list[object], spec: Quantize, inputs: dict[str, Tensor]) -> "Kept":
        """`inputs` are those of the spec's op."""
        (checksum,) = native.allocate([_CHECKSUM], next(iter(inputs.values())).device)
        inputs = inputs | {"checksum": checksum}
        plan = native.plan(spec.op, option_text(spec), inputs)
        made = dict(zip(plan.output_names, plan.forward(list(inputs.values()))[0], strict=True))
        return cls(key, spec, "scaling" in inputs, made | {"checksum": checksum})

    def refresh(self, inputs: dict[str, Tensor]) -> None:
        """For weights that it `can_follow`, whose layout is therefore that of every earlier refresh."""
        inputs = inputs | self.checked.inputs
        names = tuple(inputs)
        if names not in self._refreshes:
            self._refreshes[names] = native.plan(self.spec.op, option_text(self.spec), inputs)
        self._refreshes[names].forward([*inputs.values()])
        self.uses += 1

    def confirm(self, inputs: dict[str, Tensor]) -> None:
        """For an optimizer's copies that no call has used. It leaves them, and the amax, as a cast would now."""
        self.refresh(inputs | self.used if self.is_delayed else inputs)

    def can_follow(self, weights: Sequence[Tensor]) -> bool:
        """Whether these have memory, in any place, and are otherwise as the key says."""
        *facts, storages = key_of(weights, self.spec)
        return facts == self.key[:-1] and all(storage().nbytes() for storage in storages)


@lru_cache(maxsize=64)
def _stored_as(spec: Quantize) -> StoredWeight | None:
    """Experts take copies of their recipe's kind alone, and need no options for them."""
    return _stored_weight(spec.quantizer, spec.columnwise, False) if spec.op == "quantize_weight" else None


def key_of(weights: Sequence[Any], spec: Quantize) -> list[Any]:
    """Copies are refreshed in place only while this stays, since a pending backward pass may hold them.

    It ends in the storages, weakly: an id or an address may be handed out again, but a dead reference equals no other.
    """
    key: list[Any] = [spec]
    storages = []
    for weight in weights:
        x = weight._codes() if type(weight) in QUANTIZED else weight
        key += x.device, x.storage_offset(), x.shape, x.stride(), weight.dtype, _torch.writes_to(x)
        storages.append(weakref.ref(x.untyped_storage()))
    return [*key, storages]


def layout_of(weights: Sequence[Tensor], spec: Quantize) -> list[Any]:
    """The key of an optimizer's copies until a call takes them. Nothing holds them, so the checksum does the rest."""
    return [spec, *[(weight.device, weight.shape, weight.stride(), weight.dtype) for weight in weights]]


class _StandIn(torch.autograd.Function):
    """A plain tensor of one element that receives a quantized weight's gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # there is none if it went into `main_grad`
        return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def stored_copies(weight: QuantizedTensor) -> tuple[Tensor, Copies]:
    if weight.rowwise is None:
        raise ValueError("a quantized weight must have its row-wise copy, got only the column-wise one")
    parts = QuantizedTensor._parts(weight)  # Dynamo cannot trace the tensor's own methods
    inputs = {name.replace("wise_", "wise."): part for name, part in parts.items()}
    return _StandIn.apply(weight), Copies(inputs, _stored_weight(weight.quantizer._spec(), "columnwise" in parts, True))


@dataclass(unsafe_hash=True)
class _WeightQuantizer(Quantizer):
    """That of a recipe's weights. It makes the row-wise copy alone; the backward pass derives the other."""

    spec: QuantizerSpec

    rowwise, columnwise = True, False

    def _spec(self) -> QuantizerSpec:
        return self.spec


class Storage(NamedTuple):
    """How a module's GEMM weights are to be stored."""

    settings: Settings
    keeps_initial_values: bool

    def quantizer(self, module: str | None, layer: str) -> Quantizer:
        """For the linear layer of this name, such as "fc1", in the module of that name."""
        settings = self.settings.settled({layer: role_name(module, layer)})
        return _WeightQuantizer(settings.recipe.of_layer(layer).weight)

    def quantize(self, weight: Tensor, module: str | None, layer: str) -> nn.Parameter:
        parameter = nn.Parameter(self.quantizer(module, layer)(weight), weight.requires_grad)
        if self.keeps_initial_values:
            kept = _InitialValues(weight.detach().to("cpu", copy=True))
            vars(parameter).update(get_high_precision_init_val=kept.get, clear_high_precision_init_val=kept.clear)
        return parameter


class _InitialValues:
    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | None = values

    def get(self) -> Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None


class _Local(threading.local):
    storage: Storage | None = None


local = _Local()


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers built inside keep their GEMM weights only as `recipe` quantizes them.

    Each such weight is a `QuantizedTensor`, at about one byte a value. To train it, an optimizer keeps a master weight.

    Args:
        enabled: Whether to quantize. False switches off an enclosing context.
        recipe: The recipe that the layers will run under. The default is `Float8CurrentScaling()`.
        preserve_high_precision_init_val: Keeps each weight's initial values on the host. The weight then has
            `get_high_precision_init_val()`, and `clear_high_precision_init_val()` to free them.

    Example:
        ```python
        with te.quantized_model_init():
            layer = te.Linear(32, 16, device="cpu")
        assert isinstance(layer.weight, te.QuantizedTensor)
        ```
    """
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"quantized_model_init: recipe must be an instance of a class in octavo.recipe, got {recipe!r}")
    if enabled and isinstance(recipe, Int8RowScaling):  # a write keeps small updates only if each value has a code
        raise NotImplementedError("quantized_model_init: weights cannot be stored in INT8; leave them unquantized")
    settings = (Float8CurrentScaling() if recipe is None else recipe)._settings()
    outer, local.storage = local.storage, Storage(settings, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        local.storage = outer


fp8_model_init = quantized_model_init
