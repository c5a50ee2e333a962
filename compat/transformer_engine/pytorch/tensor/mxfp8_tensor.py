"""MXFP8."""

from octavo.pytorch import MXFP8Quantizer, MXFP8Tensor

__all__ = ["MXFP8Quantizer", "MXFP8Tensor"]
