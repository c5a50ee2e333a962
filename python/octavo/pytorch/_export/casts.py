"""A quantizer as ONNX's Q and DQ nodes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from octavo._spec.quantizers import LARGEST, QuantizerSpec
from octavo.pytorch._export import opsets

SCHEMES = ("tensor", "row", "block")
_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_BLOCK = 128


def _round_trip(x: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    """Q and DQ nodes, with one scale or one for each row of a matrix."""
    opsets.require_fp8()
    inputs = [scale_inv, torch.zeros_like(scale_inv).to(dtype)]
    attributes: dict[str, Any] = {"axis": 0} if scale_inv.dim() else {}
    codes = torch.onnx.ops.symbolic("::QuantizeLinear", [x, *inputs], attributes, dtype=dtype, shape=x.shape)
    return torch.onnx.ops.symbolic("::DequantizeLinear", [codes, *inputs], attributes, dtype=x.dtype, shape=x.shape)


def cast(x: Tensor, quantizer: QuantizerSpec, known_scale: float) -> Tensor:
    """The FP32 values after quantizing and decoding. The scale is measured unless one is known."""
    dtype, scheme = _DTYPES[quantizer.format], quantizer.scheme
    if known_scale:
        return _round_trip(x.float(), torch.tensor(1 / known_scale, dtype=torch.float32), dtype)
    matrix, columns = x.float().reshape(-1, x.shape[-1]), x.shape[-1]
    if scheme == "block":
        matrix = nn.functional.pad(matrix, (0, -columns % _BLOCK)).reshape(-1, _BLOCK)
    amax = matrix.abs().max() if scheme == "tensor" else matrix.abs().amax(1)
    if quantizer.square:
        rows = math.prod(x.shape[:-1])
        squares = nn.functional.pad(amax.reshape(rows, -1), (0, 0, 0, -rows % _BLOCK)).unflatten(0, (-1, _BLOCK))
        amax = squares.amax(1, keepdim=True).expand_as(squares).flatten(0, 1)[:rows].flatten()
    amax = amax.clamp(min=max(quantizer.amax_epsilon, 1e-30))
    scale_inv = amax / (LARGEST[quantizer.format] / 2**quantizer.margin)
    if quantizer.power_of_two:
        nearest = torch.pow(2.0, scale_inv.log2().round())  # a logarithm is not exact enough to round upwards
        scale_inv = torch.where(nearest < scale_inv, 2 * nearest, nearest)
    return _round_trip(matrix, scale_inv, dtype).reshape(*x.shape[:-1], -1)[..., :columns]
