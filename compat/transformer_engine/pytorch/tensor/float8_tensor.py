"""FP8 with one scale for the tensor."""

from octavo.pytorch import Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor

__all__ = ["Float8CurrentScalingQuantizer", "Float8Quantizer", "Float8Tensor"]
