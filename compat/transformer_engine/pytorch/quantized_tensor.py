"""What the quantized tensors of all formats share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octavo.pytorch import QuantizedTensor, Quantizer

__all__ = ["QuantizedTensor", "Quantizer", "prepare_for_saving", "restore_from_saved"]


def prepare_for_saving(*tensors: Tensor | None) -> tuple[list[Tensor | None], list[None]]:
    """What to pass to `save_for_backward`, and what to keep beside it. A quantized tensor is saved as it is."""
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(f"prepare_for_saving: each argument must be a tensor or None, got {type(tensor).__name__}")
    return list(tensors), [None] * len(tensors)


def restore_from_saved(
    tensors: Sequence[None], saved_tensors: Sequence[Tensor | None], return_saved_tensors: bool = False
) -> Any:
    """The arguments of `prepare_for_saving` from its two results, and on request the saved tensors that are left."""
    count = len(tensors)
    if len(saved_tensors) < count:
        raise ValueError(f"restore_from_saved: saved_tensors must have {count} entries, got {len(saved_tensors)}")
    restored = list(saved_tensors[:count])
    return (restored, saved_tensors[count:]) if return_saved_tensors else restored
