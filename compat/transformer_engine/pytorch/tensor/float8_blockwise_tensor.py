"""FP8 with a scale for each block."""

from octavo.pytorch import Float8BlockQuantizer, Float8BlockwiseQTensor

__all__ = ["Float8BlockQuantizer", "Float8BlockwiseQTensor"]
