"""Rotated INT8 in NumPy, with the rotation as one matrix in float64."""

import numpy as np

from support.reference_blocks import F32, Copy, pad, scales_for

_SIGNS = np.array([(-1) ** (high & low).bit_count() for high in range(8) for low in range(8)])
ROTATION = _SIGNS[:, None] * np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8


def _times(matrix, rotation):
    return (matrix.reshape(-1, 64).astype(np.float64) @ rotation).reshape(matrix.shape)


def quantize(x):
    """The row-wise copy. Its values are those that it stands for, with the rotation undone."""
    with np.errstate(all="ignore"):
        rotated = _times(pad(np.asarray(x, F32), 16, 64), ROTATION).astype(F32)
        amaxes = np.abs(rotated).max(axis=1, keepdims=True)
        scales = np.where(np.isfinite(amaxes), scales_for(amaxes, 127), F32("nan"))
        codes = np.nan_to_num(np.rint(rotated * scales)).astype(np.int8)
        return Copy(codes, _times(codes, ROTATION.T) * (F32(1) / scales), (F32(1) / scales)[:, 0])
