"""Quantizers: each turns a tensor into a `QuantizedTensor` as one recipe would, or tells a `CustomRecipe` to."""

import copy
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._spec.ops import Quantize
from octavo._spec.quantizers import QuantizerBase, QuantizerSpec
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._quantization.tensor import QuantizedTensor


class DType(IntEnum):
    """The formats of quantized values, as Transformer Engine names them. PyTorch's two FP8 dtypes serve as well."""

    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


_FP8: dict[object, str] = {
    DType.kFloat8E4M3: "e4m3",
    DType.kFloat8E5M2: "e5m2",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


class _Quantize(torch.autograd.Function):
    """The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, quantizer: "Quantizer") -> Tensor:
        return QuantizedTensor(tensor.shape, tensor.dtype, copy.copy(quantizer), quantizer._cast(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@_torch.disable_dynamo
def _quantize_outside_graph(tensor: Tensor, quantizer: "Quantizer") -> Any:
    """Dynamo would break its graph inside the constructor, and then meet half a tensor."""
    return _Quantize.apply(tensor, quantizer)


class Quantizer(QuantizerBase):
    """The base of all quantizers. `rowwise` and `columnwise` say which copies to make.

    A tensor is taken as a matrix whose columns are its last axis.
    """

    rowwise: bool
    columnwise: bool

    def __post_init__(self) -> None:
        self._spec()

    def quantize(self, tensor: Tensor) -> QuantizedTensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{type(self).__name__}: the input must be a tensor, got {type(tensor).__name__}")
        quantize = _quantize_outside_graph if torch.compiler.is_compiling() else _Quantize.apply
        result: QuantizedTensor = quantize(tensor, self)
        return result

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        return self.quantize(tensor)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        self.rowwise = self.rowwise if rowwise is None else rowwise
        self.columnwise = self.columnwise if columnwise is None else columnwise

    def _format(self, dtype: object) -> str:
        _checks.require(dtype in _FP8, self, "fp8_dtype", "DType.kFloat8E4M3 or DType.kFloat8E5M2", dtype)
        return _FP8[dtype]

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        """The inputs that a cast needs besides the values."""
        return {}

    def _cast(self, tensor: Tensor) -> dict[str, Tensor]:
        """The parts of a `QuantizedTensor`."""
        _checks.require(self.rowwise or self.columnwise, self, "rowwise or columnwise", "True", False)
        values = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor.resolve_neg()
        inputs = {"x": values.detach(), **self._state(tensor.device)}
        return native.quantize(Quantize(self._spec(), bool(self.rowwise), bool(self.columnwise)), inputs)


@dataclass(eq=False)
class Float8Quantizer(Quantizer):
    """Multiplies by `scale`, or measures one if that is 0, and raises `amax`. Each is one float32 number."""

    scale: Tensor
    amax: Tensor
    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True

    def _spec(self) -> QuantizerSpec:
        for name, state in ("scale", self.scale), ("amax", self.amax):
            _checks.require(isinstance(state, Tensor) and state.numel() == 1, self, name, "a tensor of one", state)
        return QuantizerSpec(self._format(self.fp8_dtype))

    def _has_state(self) -> bool:
        return True

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        return {"scale": self.scale.detach().view(1), "amax": self.amax.detach().view(1)}


@dataclass
class Float8CurrentScalingQuantizer(Quantizer):
    """One scale, from the values being cast. It keeps nothing on a device, so `device` plays no part."""

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    device: torch.device | str | int | None = None
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    force_pow_2_scales: bool = False
    amax_epsilon: float = 0.0

    def _spec(self) -> QuantizerSpec:
        return _measured(self, "tensor")


@dataclass
class Float8RowQuantizer(Quantizer):
    """One scale for each row of each copy."""

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    force_pow_2_scales: bool = False
    amax_epsilon: float = 0.0

    def _spec(self) -> QuantizerSpec:
        return _measured(self, "row")


@dataclass
class Float8BlockQuantizer(Quantizer):
    """One scale for each 128 x 128 values, or with `block_scaling_dim=1` for each 128."""

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    force_pow_2_scales: bool = True
    amax_epsilon: float = 0.0
    block_scaling_dim: int = 2

    def _spec(self) -> QuantizerSpec:
        _checks.require(self.block_scaling_dim in (1, 2), self, "block_scaling_dim", "1 or 2", self.block_scaling_dim)
        return _measured(self, "block", square=self.block_scaling_dim == 2)


@dataclass
class MXFP8Quantizer(Quantizer):
    """One power-of-two scale for each 32 values, or for each 32 x 32."""

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    with_2d_quantization: bool = False

    def _spec(self) -> QuantizerSpec:
        return QuantizerSpec(self._format(self.fp8_dtype), "mx", square=bool(self.with_2d_quantization))


@dataclass
class NVFP4Quantizer(Quantizer):
    """Four-bit values, with an E4M3 scale for each 16 or 16 x 16 and an FP32 scale above those.

    `with_rht` applies the Hadamard transform to the column-wise copy, whose amax is then taken after it.
    With `use_4over6` a block's amax maps to 4 instead of 6 where that gives less error, by `err_mode`.
    """

    fp4_dtype: DType = DType.kFloat4E2M1
    rowwise: bool = True
    columnwise: bool = True
    _: KW_ONLY
    with_rht: bool = False
    with_post_rht_amax: bool = True
    with_2d_quantization: bool = False
    stochastic_rounding: bool = False
    row_scaled: bool = False
    use_4over6: bool = False
    e4m3_use_256: bool = True
    err_mode: str = "MAE"

    def _spec(self) -> QuantizerSpec:
        _checks.require(self.fp4_dtype == DType.kFloat4E2M1, self, "fp4_dtype", "DType.kFloat4E2M1", self.fp4_dtype)
        _checks.require(self.with_post_rht_amax or not self.with_rht, self, "with_post_rht_amax", "True", False)
        both = self.row_scaled and self.with_2d_quantization
        _checks.require(not both, self, "row_scaled", "False under with_2d_quantization", self.row_scaled)
        _checks.one_of(self, "err_mode", self.err_mode, ("MAE", "MSE"))
        return QuantizerSpec(
            "e2m1",
            "nv",
            square=bool(self.with_2d_quantization),
            hadamard=bool(self.with_rht),
            stochastic=bool(self.stochastic_rounding),
            row_scaled=bool(self.row_scaled),
            four_over_six=self.err_mode if self.use_4over6 else "",
            largest_scale=256.0 if self.use_4over6 and self.e4m3_use_256 else 448.0,
        )

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        return {"seed": native.draw_seed(device)} if self.stochastic_rounding else {}


def _measured(
    quantizer: Float8CurrentScalingQuantizer | Float8RowQuantizer | Float8BlockQuantizer,
    scheme: str,
    square: bool = False,
) -> QuantizerSpec:
    power_of_two, amax_epsilon = bool(quantizer.force_pow_2_scales), float(quantizer.amax_epsilon)
    return QuantizerSpec(quantizer._format(quantizer.fp8_dtype), scheme, square, power_of_two, amax_epsilon)
