"""FP8 casts and scale arithmetic in NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np

TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": np.float32(448), "e5m2": np.float32(57344)}


def cast(values, scale, fp8):
    """The bytes of values * scale: nearest even and saturating, but NaN where a value is not finite."""
    values = np.asarray(values, np.float32)
    with np.errstate(all="ignore"):
        scaled = np.clip(values * np.float32(scale), -LARGEST[fp8], LARGEST[fp8])
        return np.where(np.isfinite(values), scaled, np.float32("nan")).astype(TYPES[fp8]).view(np.uint8)


def decode(codes, fp8):
    return codes.view(TYPES[fp8]).astype(np.float64)


def amax(values):
    return np.abs(np.asarray(values, np.float32)).max(initial=np.float32(0))


def scale_for(largest, fp8, margin=0, epsilon=0.0, power_of_two=False):
    largest = np.maximum(np.float32(largest), np.float32(epsilon))
    if largest == 0 or not np.isfinite(largest):
        return np.float32(1)
    with np.errstate(over="ignore"):
        scale = min(LARGEST[fp8] / (largest * np.float32(2**margin)), np.finfo(np.float32).max)
    return np.float32(2.0 ** (np.frexp(scale)[1] - 1.0)) if power_of_two else scale


class CurrentScale:
    """One operand under current scaling."""

    def __init__(self, fp8, **rule):
        self.fp8, self.rule = fp8, rule

    def scale(self, values):
        return scale_for(amax(values), self.fp8, **self.rule)


class DelayedScale:
    """One operand under delayed scaling. Until its first update it is scaled from its own values."""

    def __init__(self, fp8, length, margin=0, algorithm="max"):
        self.fp8, self.margin, self.algorithm = fp8, margin, algorithm
        self.history = np.zeros(length, np.float32)
        self.known = np.float32(0)

    def scale(self, values):
        self.history[0] = np.maximum(self.history[0], amax(values))
        return self.known or scale_for(amax(values), self.fp8, self.margin)

    def update(self):
        newest = self.history[0]
        if newest != 0 and np.isfinite(newest):
            self.known = scale_for(self.history.max() if self.algorithm == "max" else newest, self.fp8, self.margin)
            self.history = np.roll(self.history, -1)
        self.history[0] = 0


def round_trip(values, operand):
    """What a GEMM sees of `values`, in float64."""
    scale = operand.scale(values)
    return decode(cast(values, scale, operand.fp8), operand.fp8) / np.float64(scale)
