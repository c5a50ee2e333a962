"""What the layers have in common."""

from typing import Any

import torch
from torch import Tensor

from octavo.pytorch._shim import Module
from transformer_engine.pytorch.quantization import FP8GlobalStateManager


class TransformerEngineBaseModule(Module):
    """Adds the attributes that clients read. They describe the present `autocast`."""

    save_original_input = False  # Megatron-Core sets it to save memory, and it has no effect
    _keeps_empty_extra_state = True  # Megatron-Core looks the entry up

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


def get_dummy_wgrad(shape: list[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu").expand(shape)
