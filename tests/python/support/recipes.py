"""Recipes with the casts that they stand for, and a check of their products."""

import numpy as np

import octavo.pytorch as te
from octavo.recipe import (
    CustomRecipe,
    Float8BlockScaling,
    Float8RowScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)
from support.block_casts import BLOCK, E5M2, FOUR_OVER_SIX, MX, NV, ROW, SQUARE, array
from support.reference_arithmetic import UNIT

TENSOR = {"format": "e4m3"}
HADAMARD = NV | {"hadamard": True}
F32_BLOCK = BLOCK | {"power_of_two": False}
NEAREST = {"disable_stochastic_rounding": True}


def mixed(role):
    return {
        "input": te.MXFP8Quantizer(),
        "weight": te.Float8CurrentScalingQuantizer(),
        "grad_output": te.Float8RowQuantizer(te.DType.kFloat8E5M2),
    }[role.tensor_type]


# Each with how it must quantize the input, the weight and the gradient.
RECIPES = {
    "row": (Float8RowScaling(), ROW, ROW, ROW),
    "block": (Float8BlockScaling(), BLOCK, BLOCK | SQUARE, BLOCK),
    "block-f32": (
        Float8BlockScaling(True, Format.HYBRID, x_block_scaling_dim=2, w_block_scaling_dim=1),
        F32_BLOCK | SQUARE,
        F32_BLOCK,
        F32_BLOCK | E5M2,
    ),
    # With powers of two, squares would change only what underflows.
    "block-wgrad": (
        Float8BlockScaling(True, square_wgrad_input=True),
        F32_BLOCK | {"square_columnwise": True},
        F32_BLOCK | SQUARE,
        F32_BLOCK,
    ),
    "mxfp8": (MXFP8BlockScaling(), MX, MX, MX),
    "mxfp8-2d": (MXFP8BlockScaling(3, Format.HYBRID, enable_2d_quantization=True), MX, MX | SQUARE, MX | E5M2),
    "nvfp4": (NVFP4BlockScaling(**NEAREST), HADAMARD, NV | SQUARE, HADAMARD),
    "nvfp4-bare": (NVFP4BlockScaling(True, True, True, row_scaled_activation=True), NV | {"row_scaled": True}, NV, NV),
    "4over6": (
        NVFP4BlockScaling(True, True, nvfp4_4over6="all", nvfp4_4over6_e4m3_use_256="weights"),
        NV | {"four_over_six": "MAE"},
        NV | SQUARE | FOUR_OVER_SIX,
        NV,
    ),
    "custom": (CustomRecipe(mixed), MX, TENSOR, ROW | E5M2),
}


def assert_product(actual, a, b, addend=0.0):
    """actual = a @ b.T + addend, for float64 factors."""
    depth = min(a.shape[1], b.shape[1])
    a, b = a[: actual.shape[0], :depth], b[: actual.shape[1], :depth]
    expected = a @ b.T + addend
    # FP8 tensor cores cut each of 32 products to about 13 bits below the largest. Others sum in FP32.
    bound = np.abs(a) @ np.abs(b).T * (2.0**-9 if actual.is_cuda else 2.0**-20)
    bound += (np.abs(expected) + np.abs(addend) + 2.0**-14) * UNIT[actual.dtype]
    assert (np.abs(array(actual) - expected) <= bound).all()
