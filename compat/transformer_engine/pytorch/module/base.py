"""What the layers have in common."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import octavo.pytorch as _octavo
from octavo.pytorch._shim import Composite, Module
from transformer_engine.pytorch.module._megatron import check_fusion
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

_Part = TypeVar("_Part", bound=Module)

_own_classes: dict[object, Any] = {}  # by Octavo's


class _InitialValues:
    """Megatron-Core writes its own through this, when it has drawn a weight on the CPU. It holds none once cleared."""

    def __init__(self, get: Callable[[], Tensor | None]) -> None:
        self._get = get

    def copy_(self, values: Tensor) -> None:
        if (kept := self._get()) is not None:
            kept.copy_(values)


class _Counterpart(Module):
    """A class of this package that derives from one of Octavo's layers stands for it."""

    _is_part = False  # of another of this package's layers

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("transformer_engine.") and (kind := getattr(_octavo, cls.__name__, None)):
            _own_classes[kind] = cls

    def _quantize_weights(self, storage: Any) -> None:
        super()._quantize_weights(storage)
        for weight in self.parameters(recurse=False):
            if get := getattr(weight, "get_high_precision_init_val", None):
                vars(weight)["_high_precision_init_val"] = _InitialValues(get)


class WithOwnParts(_Counterpart, Composite):
    """A layer whose parts are of this package's classes too."""

    def _maker_of(self, kind: Callable[..., _Part]) -> Callable[..., _Part]:
        def make(*arguments: Any, **keywords: Any) -> _Part:
            part: _Part = _own_classes[kind](*arguments, **keywords)
            # Megatron-Core uses no parts, and Accelerate's `load_checkpoint_and_dispatch` refuses the entry.
            part._keeps_empty_extra_state = False
            vars(part)["_is_part"] = True
            part._mark_parameters()
            return part

        return make


class TransformerEngineBaseModule(_Counterpart):
    """Adds the attributes that clients read. They describe the present `autocast`."""

    save_original_input = False  # Megatron-Core sets it to save memory, and it has no effect
    ub_name = None  # Megatron-Core's op fuser asks for it, and no user buffer has a name here
    _keeps_empty_extra_state = True  # Megatron-Core looks the entry up

    def _finish_construction(self, device: Any) -> None:
        check_fusion(self)
        super()._finish_construction(device)

    @property
    def fp8(self) -> bool:
        return FP8GlobalStateManager.is_fp8_enabled()

    @property
    def fp8_calibration(self) -> bool:
        return FP8GlobalStateManager.is_fp8_calibration()

    @property
    def fp8_meta(self) -> dict[str, Any]:
        meta: dict[str, Any] = vars(self).setdefault("_fp8_meta", {})
        if self.fp8 or "recipe" not in meta:
            meta["recipe"] = FP8GlobalStateManager.get_fp8_recipe()
        meta["fp8_checkpoint"] = any(state.tensor is not None for state in self._scaling)
        return meta

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Octavo makes the scaling state when it is first used or loaded."""


def by_name(names: tuple[str, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(names[: len(arguments)], arguments, strict=True)), **keywords)


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
) -> None:
    """The chunks of the layers' rings lie in each call's workspace, so there is no buffer to make or to tune."""
    if len(shape) != 2 or tp_size < 1 or shape[0] % tp_size:
        raise ValueError(f"initialize_ub: shape must be [tokens, hidden] for {tp_size} equal chunks, got {list(shape)}")


def destroy_ub() -> None:
    """`initialize_ub` makes nothing to free."""


def get_dummy_wgrad(shape: list[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu").expand(shape)
