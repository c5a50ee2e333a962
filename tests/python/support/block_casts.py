"""Schemes with more than one scale, and the copies that NumPy says they give."""

import ml_dtypes
import torch

from support import reference_blocks as blocks
from support.checks import BF16

ROW = {"scheme": "row", "format": "e4m3"}
BLOCK = {"scheme": "block", "format": "e4m3", "power_of_two": True}
MX = {"scheme": "mx", "format": "e4m3"}
NV = {"scheme": "nv", "format": "e2m1"}
SQUARE = {"square": True}
E5M2 = {"format": "e5m2"}
FOUR_OVER_SIX = {"four_over_six": "MAE", "largest_scale": 256}


def uneven(shape, dtype, device):
    """Values whose size differs by row and by column, so that a scale from the wrong place shows.

    They lie on a grid on which the Hadamard transform's sums are exact in FP32, in any order.
    """
    rows, columns = (2.0 ** torch.randint(-2, 3, size) for size in [(shape[0], 1), (1, shape[1])])
    return ((torch.randn(shape) * rows * columns * 2**10).round() / 2**10).to(dtype).to(device)


def array(tensor):
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.float()).cpu().numpy()


def expected_copy(x, quantizer, columnwise=False):
    overflow = ml_dtypes.finfo(ml_dtypes.bfloat16).max if x.dtype == BF16 else blocks.F32_MAX
    return blocks.quantize(array(x), columnwise, overflow, **quantizer)
