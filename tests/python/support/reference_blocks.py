"""Row scaling, block scaling, MXFP8 and NVFP4 in NumPy and ml_dtypes, and the order in which cuBLASLt reads scales."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support import reference_formats
from support.reference_formats import LARGEST, decode

F32 = np.float32
F32_MAX = np.finfo(F32).max
BLOCK = {"block": 128, "mx": 32, "nv": 16}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIGNS = np.array([1 if sign == "+" else -1 for sign in "+++-+------+-+--"])
HADAMARD = SIGNS[:, None] * np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4


def cast(values, scales, fp8):
    """With one code for every NaN."""
    codes = reference_formats.cast(values, scales, fp8)
    return np.where(np.isnan(decode(codes, fp8)), np.uint8(0x7F), codes)


def pad(matrix, rows, columns):
    return np.pad(matrix, [(0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % columns)])


def block_amaxes(x, height, width):
    """The amax of each element's block."""
    whole = np.abs(pad(x, height, width))
    amaxes = whole.reshape(len(whole) // height, height, whole.shape[1] // width, width).max(axis=(1, 3))
    return amaxes.repeat(height, 0).repeat(width, 1)[: len(x), : x.shape[1]]


def scales_for(amaxes, target, power_of_two=False, amax_epsilon=0.0, overflow=F32_MAX):
    amaxes = np.maximum(amaxes, F32(amax_epsilon))
    scales = F32(target) / amaxes
    scales = np.where((amaxes == 0) | ~np.isfinite(amaxes), F32(1), np.where(np.isinf(scales), F32(overflow), scales))
    return np.ldexp(F32(1), np.frexp(scales)[1] - 1) if power_of_two else scales


def interleave(scales):
    """Pieces of 128 rows by 4 blocks, each stored as [row % 32][row // 32][block]."""
    whole = pad(scales, 128, 4)
    pieces = whole.reshape(len(whole) // 128, 4, 32, whole.shape[1] // 4, 4)
    return pieces.transpose(0, 3, 2, 1, 4).reshape(whole.shape)


@dataclass
class Copy:
    codes: np.ndarray
    values: np.ndarray  # what they stand for, in float64
    scale_inv: np.ndarray | None = None
    block_scales: np.ndarray | None = None


def quantize(x, columnwise=False, overflow=F32_MAX, *, scheme="tensor", format, hadamard=False, **options):
    """One copy of a matrix, padded. The keywords are the core's options."""
    padding = 32 if scheme in ("mx", "nv") else 16
    x = pad(np.asarray(x.T if columnwise else x, F32), padding, padding)
    width = BLOCK.get(scheme, x.shape[1])
    square = options.pop("square", False) | (options.pop("square_columnwise", False) and columnwise)
    height = len(x) if scheme == "tensor" else width if square else 1
    with np.errstate(all="ignore"):
        if hadamard and columnwise:
            x = (x.reshape(-1, 16).astype(np.float64) @ HADAMARD + 0.0).reshape(x.shape).astype(F32)
        amaxes = block_amaxes(x, height, width)
        if scheme == "nv":
            row_scaled = options.pop("row_scaled", False) and not columnwise
            return _nvfp4(x, amaxes, height, row_scaled, **options)
        if scheme == "mx":
            return _mxfp8(x, amaxes, format)
        scales = scales_for(amaxes, LARGEST[format], overflow=overflow if scheme == "block" else F32_MAX, **options)
        codes, inverses = cast(x, scales, format), F32(1) / scales
        copy = Copy(codes, decode(codes, format) * inverses)
    if scheme != "block":
        copy.scale_inv = inverses[::height, 0]
    else:
        copy.block_scales = inverses[:, ::128].T if height == 1 else pad(inverses[::128, ::128], 1, 4)
    return copy


def _mxfp8(x, amaxes, fp8):
    ratios = (amaxes * (F32(1) / LARGEST[fp8])).astype(np.float64)
    exponents = np.clip(np.ceil(np.log2(ratios)), -127, 127)
    codes = cast(x, 2.0**-exponents, fp8)
    stored = np.nan_to_num(exponents + 127, nan=255).astype(np.uint8)
    return Copy(codes, decode(codes, fp8) * 2.0**exponents, block_scales=interleave(stored[:, ::32]))


def _nvfp4(x, amaxes, height, row_scaled, four_over_six=None, largest_scale=448):
    outer = scales_for(np.abs(x).max(axis=1 if row_scaled else None, keepdims=True), largest_scale * 6)

    def mapped_to(top):
        stored = cast(amaxes, outer * (F32(1) / F32(top)), "e4m3")
        blocks = decode(stored, "e4m3").astype(F32)
        scaled = np.where(np.isfinite(amaxes), x * np.minimum(F32(1) / (blocks * (F32(1) / outer)), F32_MAX), F32(0))
        nibbles = np.clip(scaled, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        return stored, nibbles, E2M1[nibbles] * blocks * (F32(1) / outer)

    def block_errors(values):
        errors = np.abs(values - x) ** {"MAE": 1, "MSE": 2}[four_over_six]
        return errors.reshape(len(x) // height, height, -1, 16).sum(axis=(1, 3)).repeat(height, 0).repeat(16, 1)

    stored, nibbles, values = six = mapped_to(6)
    if four_over_six:
        four = mapped_to(4)
        better = block_errors(four[2]) < block_errors(six[2])
        stored, nibbles, values = (np.where(better, *pair) for pair in zip(four, six, strict=True))
    return Copy(nibbles[:, ::2] | nibbles[:, 1::2] << 4, values, F32(1) / outer[:, 0], interleave(stored[:, ::16]))


def unpack(pairs):
    """The values of E2M1 codes."""
    return E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)]


def product(a, b, rows, columns):
    """Of two copies, without their padding."""
    depth = min(a.values.shape[1], b.values.shape[1])
    return a.values[:rows, :depth] @ b.values[:columns, :depth].T
