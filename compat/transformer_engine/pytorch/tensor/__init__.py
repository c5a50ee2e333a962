"""Quantized tensors. Octavo has one class for all formats."""

from octavo.pytorch import QuantizedTensor, Quantizer

__all__ = ["QuantizedTensor", "Quantizer"]
