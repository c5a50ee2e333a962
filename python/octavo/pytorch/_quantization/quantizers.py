"""Quantizers: each turns a tensor into a `QuantizedTensor` as one recipe would, or tells a `CustomRecipe` to."""

import copy
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import Any, Self

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.ops import Quantize
from octavo._spec.quantizers import QuantizerBase, QuantizerSpec
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.collectives import Group, all_max
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._quantization.tensor import QuantizedTensor

_FIELDS = """
fp8_dtype: The format: `DType.kFloat8E4M3` or `DType.kFloat8E5M2`, or PyTorch's `float8_e4m3fn` or
    `float8_e5m2`.
rowwise: Whether to make the row-wise copy, which a GEMM reads when it sums over the last axis.
columnwise: Whether to make the column-wise copy, the transpose, which a GEMM reads when it sums over the
    rows. At least one of the two copies is needed.
force_pow_2_scales: Rounds each scale down to a power of two.
amax_epsilon: The least amax from which a scale is computed. A smaller one is raised to this.
"""

_PADDING = 16  # of both axes of a copy with one scale


class DType(IntEnum):
    """The formats of quantized values, as Transformer Engine names them. PyTorch's two FP8 dtypes serve as well.

    Attributes:
        kByte: Stands for `torch.uint8`. No quantizer takes this or the next four.
        kInt32: Stands for `torch.int32`.
        kFloat32: Stands for `torch.float32`.
        kFloat16: Stands for `torch.float16`.
        kBFloat16: Stands for `torch.bfloat16`.
        kFloat8E4M3: Eight bits, with values up to 448.
        kFloat8E5M2: Eight bits, with values up to 57344 but fewer digits.
        kFloat4E2M1: Four bits, with values up to 6.

    Example:
        ```python
        quantized = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E5M2)(torch.randn(16, 32))
        assert quantized.rowwise.dtype == torch.float8_e5m2
        ```
    """

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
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
    def forward(ctx: Any, tensor: Tensor, quantizer: "Quantizer", dtype: torch.dtype) -> Tensor:
        return QuantizedTensor(tensor.shape, dtype, quantizer.copy(), quantizer._cast_with_ranks(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


@_torch.disable_dynamo
def _quantize_outside_graph(tensor: Tensor, quantizer: "Quantizer", dtype: torch.dtype) -> Any:
    """Dynamo would break its graph inside the constructor, and then meet half a tensor."""
    return _Quantize.apply(tensor, quantizer, dtype)


class Quantizer(QuantizerBase):
    """The base of all quantizers. A quantizer casts one tensor as a recipe would.

    It takes the tensor as a matrix whose columns are its last axis, and makes a row-wise copy, a column-wise copy or
    both. Each is cast from the original values. Call one of the subclasses on a tensor, or return one from the
    `qfactory` of a `CustomRecipe`. docs/recipes.md describes the layout of the results.

    Attributes:
        rowwise: Whether it makes the row-wise copy.
        columnwise: Whether it makes the column-wise copy.

    Example:
        ```python
        quantizer = te.Float8RowQuantizer()
        quantizer.set_usage(columnwise=False)
        assert quantizer(torch.randn(16, 32)).columnwise is None
        ```
    """

    rowwise: bool
    columnwise: bool

    def __init_subclass__(cls, **options: Any) -> None:
        """Lets `torch.load` open quantized tensors with `weights_only`. A user's class is not Octavo's to vouch for."""
        super().__init_subclass__(**options)
        if cls.__module__.startswith("octavo."):
            torch.serialization.add_safe_globals([cls, DType, QuantizerSpec])

    def __post_init__(self) -> None:
        self._spec()

    def quantize(
        self, tensor: Tensor, *, out: QuantizedTensor | None = None, dtype: torch.dtype | None = None
    ) -> QuantizedTensor:
        """Casts a tensor. Calling the quantizer does the same.

        Args:
            tensor: The values, [..., columns] or a scalar, in float32, float16 or bfloat16.
            out: A tensor to write into and return, as `update_quantized` does. No gradient passes then.
            dtype: The dtype that the result reports and decodes to. The default is that of `out`, or of the values.

        Returns:
            A `QuantizedTensor` of the same shape. Gradients pass straight through it.
        """
        self._check_tensor(tensor)
        if out is not None:
            _checks.require(dtype in (None, out.dtype), self, "dtype", f"None or that of out, {out.dtype}", dtype)
            return self.update_quantized(tensor, out)
        if dtype is not None:
            self._check_dtype(dtype)
        quantize = _quantize_outside_graph if torch.compiler.is_compiling() else _Quantize.apply
        result: QuantizedTensor = quantize(tensor, self, dtype or tensor.dtype)
        return result

    @_torch.disable_dynamo
    def update_quantized(
        self, src: Tensor, dst: QuantizedTensor, *, noop_flag: Tensor | None = None
    ) -> QuantizedTensor:
        """Casts values into the codes and scales that a tensor already has. Autograd does not record it.

        Args:
            src: The values, in the shape of `dst` and on its device.
            dst: A quantized tensor in this quantizer's format. It gets the copies that it has, and keeps its quantizer.
            noop_flag: A tensor of one number, which is read on the host. Unless it is 0, nothing is written.

        Returns:
            `dst`.
        """
        self._check_tensor(src)
        _checks.require(isinstance(dst, QuantizedTensor), self, "dst", "a QuantizedTensor", type(dst).__name__)
        formats = [each._spec()._replace(amax_epsilon=0.0, stochastic=False) for each in (self, dst.quantizer)]
        _checks.require(formats[0] == formats[1], self, "dst", "in this quantizer's format", dst)
        wanted, got = ((list(each.shape), each.device) for each in (dst, src))
        _checks.require(got == wanted, self, "the shape and device of the values", str(wanted), got)
        if noop_flag is None or not noop_flag.item():
            quantizer = self.copy()
            quantizer.set_usage(rowwise=dst.rowwise is not None, columnwise=dst.columnwise is not None)
            with torch.no_grad():
                dst.copy_(dst._with(quantizer._cast_with_ranks(src)))
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """Makes a quantized tensor of zeros, to be filled by its `quantize_`.

        Args:
            shape: Its shape.
            dtype: The dtype that it reports and decodes to.
            device: Where to make it. The default is as for a layer's parameters.
            requires_grad: Whether it requires a gradient.

        Returns:
            A `QuantizedTensor`. Making it moves no amax and no generator, and involves no other rank.
        """
        self._check_dtype(dtype)
        if device is None and torch.get_default_device().type == "cpu" and torch.cuda.is_available():
            device = "cuda"
        zeros = torch.zeros(tuple(shape), dtype=dtype, device=device)
        parts = self._parts_of(zeros, self._spec()._replace(stochastic=False), {})
        empty = QuantizedTensor(zeros.shape, dtype, self.copy(), parts)
        empty.requires_grad_(requires_grad)
        return empty

    def copy(self) -> Self:
        """Copies the quantizer.

        Returns:
            One with the same settings, which shares any `scale` and `amax` with this one.
        """
        return copy.copy(self)

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        """Casts a tensor, as `quantize` does.

        Args:
            tensor: The values, [..., columns], in float32, float16 or bfloat16.

        Returns:
            A `QuantizedTensor` that reports the original shape and dtype.
        """
        return self.quantize(tensor)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Says which copies later casts make.

        Args:
            rowwise: Whether to make the row-wise copy. None leaves that as it is.
            columnwise: Whether to make the column-wise copy. None leaves that as it is.
        """
        self.rowwise = self.rowwise if rowwise is None else rowwise
        self.columnwise = self.columnwise if columnwise is None else columnwise

    def _check_tensor(self, tensor: object) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{type(self).__name__}: the input must be a tensor, got {type(tensor).__name__}")

    def _check_dtype(self, dtype: torch.dtype) -> None:
        _checks.require(dtype in FLOATS, self, "dtype", "float32, float16 or bfloat16", dtype)

    def _format(self, dtype: object) -> str:
        _checks.require(dtype in _FP8, self, "fp8_dtype", "DType.kFloat8E4M3 or DType.kFloat8E5M2", dtype)
        return _FP8[dtype]

    def _state(self, device: torch.device) -> dict[str, Tensor]:
        """The inputs that a cast needs besides the values."""
        return {}

    def _cast(self, tensor: Tensor) -> dict[str, Tensor]:
        """The parts of a `QuantizedTensor`."""
        return self._parts_of(tensor, self._spec(), self._state(tensor.device))

    def _cast_with_ranks(self, tensor: Tensor) -> dict[str, Tensor]:
        """For a cast that the caller asked for by name. Other writes cast a number of times that varies by rank."""
        return self._cast(tensor)

    def _parts_of(self, tensor: Tensor, spec: QuantizerSpec, state: dict[str, Tensor]) -> dict[str, Tensor]:
        _checks.require(self.rowwise or self.columnwise, self, "rowwise or columnwise", "True", False)
        values = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor.resolve_neg()
        inputs = {"x": values.detach() if values.dim() else values.detach().view(1), **state}
        return native.quantize(Quantize(spec, bool(self.rowwise), bool(self.columnwise)), inputs)


@with_arguments(_FIELDS)
@dataclass(eq=False)
class Float8Quantizer(Quantizer):
    """Casts to FP8 with a scale that you keep, as delayed scaling does.

    It multiplies by `scale`, and clips what then exceeds the format. It has state, so a `CustomRecipe` cannot return
    it: return a `DelayedScalingRequest` there.

    Args:
        scale: A tensor of one float32 number, on the values' device. If it is 0, the scale is measured from the values.
        amax: Another such tensor. Each cast raises it, in place, to the largest magnitude that it met.
        {fp8_dtype, rowwise, columnwise}

    Example:
        ```python
        quantizer = te.Float8Quantizer(scale=torch.ones(1), amax=torch.zeros(1))
        assert quantizer(torch.tensor([[1.0, -500.0]])).dequantize().tolist() == [[1, -448]]
        assert quantizer.amax.item() == 500
        ```
    """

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


@with_arguments(_FIELDS)
@dataclass
class Float8CurrentScalingQuantizer(Quantizer):
    """Casts to FP8 with one scale for the tensor, which maps its largest magnitude to the format's largest value.

    Args:
        {fp8_dtype}
        device: No effect. The quantizer keeps nothing on a device.
        {rowwise, columnwise, force_pow_2_scales, amax_epsilon}
        with_amax_reduction: Scales by the largest magnitude on any rank of `amax_reduction_group`, so that shards of a
            tensor get the codes of the whole. All ranks must then call `quantize`, `update_quantized` or the result's
            `quantize_` together. Other writes use this rank's own amax, and a `CustomRecipe` refuses it.
        amax_reduction_group: The process group for that.

    Example:
        ```python
        x = torch.randn(16, 32)
        quantized = te.Float8CurrentScalingQuantizer()(x)
        assert (quantized.dequantize() - x).norm() / x.norm() < 0.04
        ```
    """

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    device: torch.device | str | int | None = None
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    force_pow_2_scales: bool = False
    amax_epsilon: float = 0.0
    with_amax_reduction: bool = False
    amax_reduction_group: Any = field(default=None, compare=False, repr=False)

    def _spec(self) -> QuantizerSpec:
        return _measured(self, "tensor")

    def _has_state(self) -> bool:
        return bool(self.with_amax_reduction)

    def _cast_with_ranks(self, tensor: Tensor) -> dict[str, Tensor]:
        if not self.with_amax_reduction:
            return self._cast(tensor)
        named = self.amax_reduction_group
        _checks.require(named is not None, self, "amax_reduction_group", "given for with_amax_reduction", None)
        if Group.of(named, self, "amax_reduction_group") is None:
            return self._cast(tensor)
        # Further rows bring the shared amax into the core's own arithmetic, and are then cut off.
        rows, columns = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
        values = torch.zeros(rows + -rows % _PADDING + _PADDING, columns, dtype=tensor.dtype, device=tensor.device)
        values[:rows] = tensor.detach().reshape(rows, columns)
        amax = torch.linalg.vector_norm(values, math.inf, dtype=torch.float32)
        all_max(amax, named)
        values[-1, 0] = amax
        parts = self._cast(values)
        for name, axis in ("rowwise", 0), ("columnwise", 1):
            if name in parts:
                parts[name] = parts[name].narrow_copy(axis, 0, len(values) - _PADDING)
        return parts


@with_arguments(_FIELDS)
@dataclass
class Float8RowQuantizer(Quantizer):
    """Casts to FP8 with one scale for each row of each copy, from that row's largest magnitude.

    Args:
        {fp8_dtype, rowwise, columnwise, force_pow_2_scales, amax_epsilon}

    Example:
        ```python
        x = torch.tensor([[1e6, 5e5], [1e-6, 5e-7]])
        torch.testing.assert_close(te.Float8RowQuantizer()(x).dequantize(), x, rtol=1e-6, atol=0)
        ```
    """

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    force_pow_2_scales: bool = False
    amax_epsilon: float = 0.0

    def _spec(self) -> QuantizerSpec:
        return _measured(self, "row")


@with_arguments(_FIELDS)
@dataclass
class Float8BlockQuantizer(Quantizer):
    """Casts to FP8 with one scale for each block of values, from that block's largest magnitude.

    Args:
        {fp8_dtype, rowwise, columnwise, force_pow_2_scales, amax_epsilon}
        block_scaling_dim: 2 for squares of 128 x 128, or 1 for runs of 128 values along each row of a copy.

    Example:
        ```python
        x = torch.randn(16, 256)
        quantized = te.Float8BlockQuantizer(block_scaling_dim=1)(x)
        assert (quantized.dequantize() - x).norm() / x.norm() < 0.04
        ```
    """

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


@with_arguments(_FIELDS)
@dataclass
class MXFP8Quantizer(Quantizer):
    """Casts to FP8 with one power-of-two scale for each 32 values, chosen so that nothing is clipped.

    Args:
        {fp8_dtype, rowwise, columnwise}
        with_2d_quantization: Gives a scale to each square of 32 x 32 instead.

    Example:
        ```python
        x = torch.randn(32, 64)
        assert (te.MXFP8Quantizer()(x).dequantize() - x).norm() / x.norm() < 0.04
        ```
    """

    fp8_dtype: DType | torch.dtype = DType.kFloat8E4M3
    _: KW_ONLY
    rowwise: bool = True
    columnwise: bool = True
    with_2d_quantization: bool = False

    def _spec(self) -> QuantizerSpec:
        return QuantizerSpec(self._format(self.fp8_dtype), "mx", square=bool(self.with_2d_quantization))


@with_arguments(_FIELDS)
@dataclass
class NVFP4Quantizer(Quantizer):
    """Casts to four bits, with an E4M3 scale for each 16 values and an FP32 scale for the tensor.

    Args:
        fp4_dtype: The format, which must be `DType.kFloat4E2M1`.
        {rowwise, columnwise}
        with_rht: Passes the column-wise copy through a Hadamard transform over 16 rows, which spreads outliers.
        with_post_rht_amax: Must be True under `with_rht`: that copy's amax is always taken after the transform.
        with_2d_quantization: Gives a scale to each square of 16 x 16 instead of each run of 16.
        stochastic_rounding: Rounds up or down at random, with bits that follow PyTorch's generator.
        row_scaled: Gives each row of the row-wise copy an FP32 scale of its own. It excludes `with_2d_quantization`.
        use_4over6: Lets a block map its amax to 4 instead of 6 where that gives less error.
        e4m3_use_256: Under `use_4over6`, fits the block scales to 256 instead of 448, which leaves room for the larger
            scale that mapping to 4 needs.
        err_mode: How `use_4over6` measures the error: `"MAE"` by magnitudes, or `"MSE"` by squares.
        with_random_sign_mask: Must be True under `with_rht`: the transform always flips a fixed set of signs.
        with_amax_reduction: Not supported. True raises `NotImplementedError`.
        amax_reduction_group: No effect without `with_amax_reduction`.

    Example:
        ```python
        weight = torch.randn(32, 64, dtype=torch.bfloat16)
        packed = te.NVFP4Quantizer(columnwise=False)(weight)
        assert packed.shape == weight.shape and packed.rowwise.nbytes == weight.nbytes // 4
        ```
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
    with_random_sign_mask: bool = True
    with_amax_reduction: bool = False
    amax_reduction_group: Any = field(default=None, compare=False, repr=False)

    def _spec(self) -> QuantizerSpec:
        _checks.not_yet(self, with_amax_reduction=bool(self.with_amax_reduction))
        _checks.require(self.with_random_sign_mask or not self.with_rht, self, "with_random_sign_mask", "True", False)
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
