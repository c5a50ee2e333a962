"""A weight as files hold it: codes without padding, and the number that decodes each block of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.block_weights import BLOCK
from octavo.pytorch._quantization.tensor import QuantizedTensor

Block = tuple[int, int]  # the rows and columns that share a scale
_ALL = 1 << 40
SQUARE: Block = (BLOCK, BLOCK)
ROW: Block = (1, _ALL)
WHOLE: Block = (_ALL, _ALL)
NVFP4: Block = (1, 16)
SIDES = (16, 32, 64, BLOCK)
E4M3 = torch.float8_e4m3fn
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


def grid(shape: Sequence[int], block: Block) -> list[int]:
    """The shape of the scales of a matrix, or of a stack of them."""
    return [*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True))]


class Codes(NamedTuple):
    """A matrix or a stack of them, in E4M3. NVFP4 has pairs of E2M1 in bytes, and a second scale for all."""

    codes: Tensor
    scales: Tensor  # FP32
    block: Block
    tensor_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * (1 if self.tensor_scale is None else 2)

    def scales_by(self, block: Block) -> Tensor:
        """For each block of another size, the scale of its first value."""
        rows, columns = (
            torch.arange(0, size, side, device=self.scales.device) // own
            for size, side, own in zip(self.shape[-2:], block, self.block, strict=True)
        )
        return self.scales[..., rows, :][..., columns]

    def regrouped(self, block: Block) -> "Codes | None":
        """The same codes in other blocks, unless the scales differ within one of those."""
        other = self._replace(scales=self.scales_by(block), block=block)
        common = min(block[0], self.block[0]), min(block[1], self.block[1])
        return other if torch.equal(other.scales_by(common), self.scales_by(common)) else None

    def transposed(self) -> "Codes":
        return Codes(self.codes.T, self.scales.T, self.block[::-1])

    def decode(self, dtype: torch.dtype) -> Tensor:
        if self.tensor_scale is not None:
            return self.held(dtype, False).dequantize()
        if self.codes.dim() == 2:
            return (self.codes.float() * self.scales_by((1, 1))).to(dtype)
        values = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        for matrix, codes, scales in zip(values, self.codes, self.scales, strict=True):  # never all in FP32
            matrix.copy_(Codes(codes, scales, self.block).decode(dtype))
        return values

    def to(self, device: torch.device | str) -> "Codes":
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.to(device)
        return Codes(self.codes.to(device), self.scales.to(device), self.block, tensor_scale)

    def held(self, dtype: torch.dtype, power_of_two: bool) -> QuantizedTensor:
        """A copy in the layout of Octavo's kernels."""
        if self.tensor_scale is not None:
            return self._held_in_nvfp4(dtype, self.tensor_scale)
        if self.block == SQUARE:
            return block_weights.padded(self.codes, self.scales, dtype, power_of_two)
        assert self.block == ROW
        parts = {
            "rowwise": _padded(self.codes.view(torch.uint8), 16, 16).view(E4M3),
            "rowwise_scale_inv": _padded(self.scales, 16, 1).flatten(),
        }
        return QuantizedTensor(self.shape, dtype, block_weights.row_quantizer(power_of_two), parts)

    def _held_in_nvfp4(self, dtype: torch.dtype, tensor_scale: Tensor) -> QuantizedTensor:
        """Each row has a copy of the tensor's scale, so that weights with different ones can be joined."""
        codes, scales = _padded(self.codes, 32, 16), _padded(self.scales, 128, 4)
        pieces = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3)  # docs/recipes.md gives the order
        parts = {
            "rowwise": codes,
            "rowwise_scale_inv": tensor_scale.repeat(len(codes)),
            "rowwise_block_scales": pieces.reshape(scales.shape).to(E4M3),
        }
        return QuantizedTensor(self.shape, dtype, block_weights.nvfp4_quantizer(), parts)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)).contiguous()


def block_of(weight: QuantizedTensor) -> Block | None:
    """None for the formats that are not saved."""
    spec = weight.quantizer._spec()
    if spec.format != "e4m3" or weight.rowwise is None:
        return None
    return {("block", True): SQUARE, ("row", False): ROW}.get((spec.scheme, spec.square))


def codes_of(weight: QuantizedTensor) -> Codes:
    """The inverse of `Codes.held`."""
    if weight.rowwise_scale_inv is None:
        return Codes(*block_weights.unpadded(weight), SQUARE)
    rows, columns = weight.shape
    return Codes(weight._codes()[:rows, :columns], weight.rowwise_scale_inv[:rows, None], ROW)


def recoverable_values(weight: Codes, dtype: torch.dtype) -> Tensor:
    """Values from which `recovered` finds the codes again. FP16 lacks the range for that."""
    return weight.decode(torch.float32 if dtype == torch.float16 else dtype)


def recovered(values: Tensor, scales: Tensor, block: Block) -> Codes:
    codes = torch.where(values == 0, values.float(), values.float() / Codes(values, scales, block).scales_by((1, 1)))
    return Codes(codes.clamp(-_LARGEST_CODE, _LARGEST_CODE).to(E4M3), scales, block)


class Stored(NamedTuple):
    """A tensor that is read when it is needed. What `read` gives may be a view of the file, so keep only copies."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


class StoredCodes(NamedTuple):
    """The same for a quantized weight, with the shape of its values."""

    shape: tuple[int, ...]
    block: Block
    read: Callable[[], Codes]


Entry = Stored | StoredCodes


def values_of(entry: Entry, dtype: torch.dtype) -> Tensor:
    """Codes are decoded to `dtype`, and other tensors keep their own."""
    return entry.read().decode(dtype).view(entry.shape) if isinstance(entry, StoredCodes) else entry.read()
