"""The block-scaled layout of Hugging Face Transformers.

`<layer>.weight` holds E4M3 codes and `<layer>.weight_scale_inv` the FP32 number that decodes each block.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._quantization.block_weights import BLOCK

SCALES = "_scale_inv"
SIDES = (16, 32, 64, BLOCK)
_LARGEST_CODE = 448.0


def weight_key(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def is_ragged(shape: Sequence[int]) -> bool:
    return any(size % SIDES[0] for size in shape)


def common_side(shapes: Iterable[Sequence[int]]) -> int:
    """Transformers takes a block's side to be the weight's over the number of scales, so blocks should be whole."""
    return math.gcd(BLOCK, *(size for shape in shapes if not is_ragged(shape) for size in shape))


def spread(scales: Tensor, shape: Sequence[int], side: int) -> Tensor:
    """The scales of blocks of 128, once for each smaller block."""
    rows, columns = (torch.arange(0, size, side, device=scales.device) // BLOCK for size in shape)
    return scales[rows][:, columns]


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Values from which `encode` finds the codes again. FP16 lacks the range for that."""
    return (codes.float() * spread(scales, codes.shape, 1)).to(torch.float32 if dtype == torch.float16 else dtype)


def encode(values: Tensor, scales: Tensor) -> Tensor:
    codes = torch.where(values == 0, values.float(), values.float() / spread(scales, values.shape, 1))
    return codes.clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.float8_e4m3fn)


def take_scales(tensors: dict[str, Tensor], side: int) -> dict[str, Tensor]:
    """Removes the scales from `tensors`, and gives those of blocks of 128 by their weight's key."""
    found = {}
    for key in [key for key, value in tensors.items() if value.dtype == torch.float8_e4m3fn]:
        shape, given = tensors[key].shape, tensors.pop(key + SCALES, torch.empty(0))
        grid = [-(-size // side) for size in shape]
        fits = len(shape) == 2 and list(given.shape) == grid and given.is_floating_point()
        _checks.require(fits, "load_fp8", key + SCALES, f"floats of shape {grid}", list(given.shape))
        scales = found[key] = given.float()[:: BLOCK // side, :: BLOCK // side]
        if not torch.equal(spread(scales, shape, side), given.float()) or not scales.isfinite().all():
            raise ValueError(f"load_fp8: {key}{SCALES} must be finite, and the same within each block of 128")
    return found
