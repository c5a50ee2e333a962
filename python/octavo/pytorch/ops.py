"""Operations, of which a `Sequential` runs neighbours as one native call each way."""

from octavo.pytorch._ops.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    ScaledClampedQGeGLU,
    ScaledSiTUGLU,
    ScaledSReLU,
    ScaledSwiGLU,
    SiLU,
    SiTUGLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from octavo.pytorch._ops.by_hand import OperationContext
from octavo.pytorch._ops.collectives import AllGather, AllReduce, ReduceScatter
from octavo.pytorch._ops.elementwise import AddExtraInput, ConstantScale, Dropout, Identity, MakeExtraOutput, Reshape
from octavo.pytorch._ops.fusions import (
    register_backward_fusion,
    register_forward_backward_fusion,
    register_forward_fusion,
)
from octavo.pytorch._ops.linear import BasicLinear, Bias, GroupedLinear, Linear
from octavo.pytorch._ops.norms import L2Normalization, LayerNorm, RMSNorm
from octavo.pytorch._ops.operation import BasicOperation, FusedOperation, FusibleOperation
from octavo.pytorch._ops.quantize import Quantize
from octavo.pytorch._ops.sequential import Sequential

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "FusedOperation",
    "FusibleOperation",
    "GroupedLinear",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "OperationContext",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "ScaledClampedQGeGLU",
    "ScaledSReLU",
    "ScaledSiTUGLU",
    "ScaledSwiGLU",
    "Sequential",
    "SiLU",
    "SiTUGLU",
    "SwiGLU",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]
