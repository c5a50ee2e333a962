"""Questions about the GPU, and small helpers for weights."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.pytorch._shim import storage_at

__all__ = [
    "deinterleave_glu_tensor",
    "get_cudnn_version",
    "get_device_compute_capability",
    "init_method_normal",
    "interleave_glu_tensor",
    "is_bf16_available",
    "is_bf16_compatible",
    "make_weak_ref",
    "scaled_init_method_normal",
]


def get_device_compute_capability() -> tuple[int, int]:
    if not torch.cuda.is_available():
        raise RuntimeError("get_device_compute_capability: there is no GPU")
    return torch.cuda.get_device_capability()


def get_cudnn_version() -> tuple[int, int, int]:
    """That of the cuDNN which PyTorch has loaded, and which Octavo shares."""
    version = torch.backends.cudnn.version()
    if version is None:
        raise RuntimeError("get_cudnn_version: this PyTorch has no cuDNN")
    major, rest = divmod(version, 10000 if version >= 90000 else 1000)
    return major, rest // 100, rest % 100


def is_bf16_compatible() -> bool:
    return torch.cuda.is_available() and get_device_compute_capability() >= (8, 0)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    reason = "" if is_bf16_compatible() else "BF16 tensor cores need a GPU of compute capability 8.0 or more"
    return (not reason, reason) if return_reason else not reason


def make_weak_ref(tensor: Tensor) -> Tensor:
    """An alias that does not keep the memory alive. It is valid while something else does, such as a graph's pool."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"make_weak_ref: the argument must be a plain tensor, got {type(tensor).__name__}")
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("make_weak_ref: the tensor must hold its values in memory; call resolve_neg or resolve_conj")
    own = tensor.untyped_storage()
    borrowed = storage_at(own.data_ptr(), tensor.device, own.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def init_method_normal(sigma: float) -> Callable[[Tensor], Tensor]:
    return functools.partial(torch.nn.init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[Tensor], Tensor]:
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def _swapped(owner: str, tensor: Tensor, size: int, outer: tuple[int, int]) -> Tensor:
    if size < 1 or tensor.dim() == 0 or len(tensor) % (2 * size):
        shape = list(tensor.shape)
        raise ValueError(f"{owner}: the first axis must be a multiple of twice interleave_size, {size}, got {shape}")
    runs: Tensor = tensor.unflatten(0, (*outer, size))
    return runs.transpose(0, 1).flatten(0, 2).contiguous()


def interleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Turns the two halves of the first axis into alternating runs, as an operation's `glu_interleave_size` wants."""
    return _swapped("interleave_glu_tensor", tensor, interleave_size, (2, -1))


def deinterleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Undoes `interleave_glu_tensor`."""
    return _swapped("deinterleave_glu_tensor", tensor, interleave_size, (-1, 2))
