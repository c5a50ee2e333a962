"""Weights that are stored as E4M3 with a scale for each 128 x 128 values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._quantizers import Float8BlockQuantizer

BLOCK = 128
_PARTS = ("rowwise", "rowwise_block_scales")


def _quantizer(power_of_two: bool, rowwise: bool = True) -> Float8BlockQuantizer:
    return Float8BlockQuantizer(rowwise=rowwise, columnwise=not rowwise, force_pow_2_scales=power_of_two)


def quantize(matrix: Tensor, power_of_two: bool) -> QuantizedTensor:
    return _quantizer(power_of_two)(matrix.detach())


def has_power_of_two_scales(weight: QuantizedTensor) -> bool:
    return bool(weight.quantizer._translate()["power_of_two"])


def transposed(weight: QuantizedTensor) -> QuantizedTensor:
    """The same bytes, as the other copy of the transposed matrix."""
    old, new = ("rowwise", "columnwise") if weight.rowwise is not None else ("columnwise", "rowwise")
    parts = {name.replace(old, new): part for name, part in weight._parts().items()}
    quantizer = _quantizer(has_power_of_two_scales(weight), new == "rowwise")
    return QuantizedTensor(weight.shape[::-1], weight.dtype, quantizer, parts)


def unpadded(weight: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """The codes, and what decodes each block."""
    codes, scales = (getattr(weight, name) for name in _PARTS)
    rows, columns = weight.shape
    return codes[:rows, :columns], scales[:, : -(-columns // BLOCK)]


def padded(codes: Tensor, scales: Tensor, dtype: torch.dtype, power_of_two: bool) -> QuantizedTensor:
    """The inverse of `unpadded`."""
    rows, columns = codes.shape
    parts = (
        nn.functional.pad(codes.view(torch.uint8), (0, -columns % 16, 0, -rows % 16)).contiguous().view(codes.dtype),
        nn.functional.pad(scales.float(), (0, -scales.shape[1] % 4)).contiguous(),
    )
    return QuantizedTensor(codes.shape, dtype, _quantizer(power_of_two), dict(zip(_PARTS, parts, strict=True)))


def can_join(weights: Sequence[Tensor]) -> bool:
    """Whether they can be the row ranges of one GEMM's weight: all plain, or all stored with whole blocks."""
    stored = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
    if len(stored) < len(weights):
        return not stored
    alike = all(weight.quantizer == stored[0].quantizer and not weight.requires_grad for weight in stored)
    return alike and all(len(weight) % BLOCK == 0 for weight in stored[:-1])


def join(weights: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """One weight whose memory the given ones share. It moves them there if they do not lie in a row already."""
    parts = {}
    for name in _PARTS:
        pieces: list[Tensor] = [getattr(weight, name) for weight in weights]
        first, sizes = pieces[0], [len(piece) for piece in pieces]
        start, row_bytes = first.data_ptr(), first[0].nbytes
        in_a_row = all(piece.data_ptr() == start + sum(sizes[:n]) * row_bytes for n, piece in enumerate(pieces))
        if in_a_row and first.untyped_storage().data_ptr() == pieces[-1].untyped_storage().data_ptr():
            parts[name] = first.as_strided((sum(sizes), first.shape[1]), first.stride())
            continue
        with torch.inference_mode(False):
            parts[name] = torch.cat([piece.view(torch.uint8) for piece in pieces]).view(first.dtype)
            for weight, piece in zip(weights, parts[name].split(sizes), strict=True):
                setattr(weight, name, piece)
    shape = (sum(len(weight) for weight in weights), weights[0].shape[1])
    return QuantizedTensor(shape, weights[0].dtype, weights[0].quantizer, parts)
