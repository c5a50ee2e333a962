"""NVFP4."""

from octavo.pytorch import NVFP4Quantizer, NVFP4Tensor

__all__ = ["NVFP4Quantizer", "NVFP4Tensor"]
