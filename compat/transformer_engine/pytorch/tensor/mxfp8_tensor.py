"""What Megatron-Core needs from this module to be imported."""

from octavo.pytorch import MXFP8Quantizer

__all__ = ["MXFP8Quantizer", "MXFP8Tensor"]


class MXFP8Tensor:
    """Nothing is an instance of this: callers would read fields that Octavo's `QuantizedTensor` lacks."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise NotImplementedError("MXFP8Tensor: Octavo has one QuantizedTensor for all formats; call a quantizer")
