"""Recipes: values that say how the operands of a layer's GEMMs are quantized."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from octavo import _checks
from octavo._spec.blocks import within
from octavo._spec.quantizers import QuantizerBase, QuantizerSpec
from octavo._spec.settings import (
    OPERANDS,
    CustomUpdate,
    GemmSpec,
    Operands,
    RecipeSpec,
    Settings,
    delayed_settings,
)

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DelayedScalingRequest",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "QuantizerRole",
    "Recipe",
]


class _Maxima(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """Number formats, by their largest values. HYBRID is E4M3 for inputs and weights and E5M2 for gradients."""

    E2M1 = _Maxima(6, 6)
    E4M3 = _Maxima(448, 448)
    E5M2 = _Maxima(57344, 57344)
    HYBRID = _Maxima(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """How one GEMM sums. The split accumulator promotes the FP8 tensor cores' partial sums to FP32."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one operand is quantized."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


class Recipe:
    """The base of all recipes."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    # Fields that switch a member of some QParams off. Assigning one rewrites those, so that they never disagree.
    _switches: ClassVar[dict[str, tuple[str, tuple[str, ...]]]] = {}

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def float8_row_scaling(cls) -> bool:
        return issubclass(cls, Float8RowScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        return issubclass(cls, CustomRecipe)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        member, holders = self._switches.get(name, ("", ()))
        for holder in holders:
            setattr(self, holder, replace(getattr(self, holder), **{member: not value}))

    def __post_init__(self) -> None:
        self._settings()

    def _settings(self) -> Settings:
        """Checks the fields as they are now, and translates them."""
        raise TypeError(f"{type(self).__name__} must derive from one of the recipes in octavo.recipe")

    def _spec(self, *operands: Operands) -> RecipeSpec:
        if self.backward_override is not None:
            _checks.one_of(self, "backward_override", self.backward_override, ("high_precision", "dequantized"))
        return RecipeSpec(operands, fp8_dpa=bool(self.fp8_dpa or self.fp8_mha), backward=self.backward_override or "")

    def _fp8_formats(self) -> tuple[str, str, str]:
        """Those of the input, the weight and the gradient."""
        fp8 = self.fp8_format in (Format.E4M3, Format.HYBRID)
        _checks.require(fp8, self, "fp8_format", "Format.E4M3 or Format.HYBRID", self.fp8_format)
        return "e4m3", "e4m3", "e5m2" if self.fp8_format is Format.HYBRID else "e4m3"


class _MeasuredRecipe(Recipe):
    """An FP8 recipe whose FP32 scales come from the values being cast."""

    fp8_gemm_fprop: MMParams
    fp8_gemm_dgrad: MMParams
    fp8_gemm_wgrad: MMParams
    fp8_quant_fwd_inp: QParams
    fp8_quant_fwd_weight: QParams
    fp8_quant_bwd_grad: QParams

    def _measured(self, scheme: str, power_of_two: bool = False, dims: Sequence[int] = (1, 1, 1)) -> Settings:
        quantizers = []
        parameters = (self.fp8_quant_fwd_inp, self.fp8_quant_fwd_weight, self.fp8_quant_bwd_grad)
        for name, format_, operand, dim in zip(OPERANDS, self._fp8_formats(), parameters, dims, strict=True):
            fp4_only = operand.random_hadamard_transform or operand.stochastic_rounding or operand.fp4_2d_quantization
            _checks.require(not fp4_only, self, f"the {name}'s QParams", "free of FP4 options", operand)
            rounded = bool(operand.power_2_scale or power_of_two)
            quantizers.append(QuantizerSpec(format_, scheme, dim == 2, rounded, float(operand.amax_epsilon)))
        gemms = (self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad)
        fprop, dgrad, wgrad = [GemmSpec(not gemm.use_split_accumulator) for gemm in gemms]
        common = self._spec()
        operands = (Operands(quantizers[0], quantizers[1], quantizers[2]),)
        return Settings(RecipeSpec(operands, fprop, dgrad, wgrad, common.fp8_dpa, common.backward))


_SPLIT = MMParams(use_split_accumulator=True)


@dataclass
class Float8CurrentScaling(_MeasuredRecipe):
    """One scale per tensor, taken from the values being cast. It has no state.

    `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` and `fp8_quant_bwd_grad` can be assigned after construction.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _SPLIT
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp8_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp8_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    def _settings(self) -> Settings:
        return self._measured("tensor", self.use_power_2_scales)


@dataclass
class DelayedScaling(Recipe):
    """One scale per tensor, taken from the amaxes of earlier steps, or from its own values while there are none."""

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _settings(self) -> Settings:
        _checks.require(self.backward_override is None, self, "backward_override", "None", self.backward_override)
        _checks.require(-24 <= self.margin <= 24, self, "margin", "from -24 to 24", self.margin)
        algorithm, scaler = self.amax_compute_algo, self.scaling_factor_compute_algo
        if not callable(algorithm):
            _checks.one_of(self, "amax_compute_algo", algorithm, ("max", "most_recent"))
        _checks.require(scaler is None or callable(scaler), self, "scaling_factor_compute_algo", "a function", scaler)
        return delayed_settings(
            gradient_format=self._fp8_formats()[2],
            margin=float(self.margin),
            fp8_dpa=bool(self.fp8_dpa or self.fp8_mha),
            length=_checks.size(self, "amax_history_len", self.amax_history_len),
            most_recent=algorithm == "most_recent",
            custom=CustomUpdate(self) if callable(algorithm) or scaler is not None else None,
            reduces=bool(self.reduce_amax),
        )


@dataclass
class Float8RowScaling(_MeasuredRecipe):
    """One scale for each row of a GEMM's factors: each token or feature has its own. It has no state.

    `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` and `fp8_quant_bwd_grad` can be assigned after construction.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.E4M3
    fp8_gemm_fprop: MMParams = _SPLIT
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp8_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp8_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    def _settings(self) -> Settings:
        return self._measured("row", self.use_power_2_scales)


@dataclass
class Float8BlockScaling(_MeasuredRecipe):
    """One scale for each 128 values, or for each 128 x 128 where a `*_block_scaling_dim` is 2. It has no state.

    `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` and `fp8_quant_bwd_grad` can be assigned after construction.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _SPLIT
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp8_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp8_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    _switches: ClassVar = {
        "use_f32_scales": ("power_2_scale", ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad"))
    }

    def _settings(self) -> Settings:
        attention = self.fp8_dpa or self.fp8_mha
        _checks.require(not attention, self, "fp8_dpa and fp8_mha", "False", (self.fp8_dpa, self.fp8_mha))
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            _checks.require(getattr(self, name) == _SPLIT, self, name, "MMParams(True)", getattr(self, name))
        dims = [self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim]
        valid = all(dim in (1, 2) for dim in dims) and sum(dims) <= 4
        _checks.require(valid, self, "the x, w and grad block_scaling_dim", "1 or 2, and at most one of them 2", dims)
        return self._measured("block", dims=dims)


@dataclass
class MXFP8BlockScaling(Recipe):
    """One power-of-two scale for each 32 values. It has no state, and `margin` plays no part."""

    margin: float = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _settings(self) -> Settings:
        x, weight, gradient = self._fp8_formats()
        square = QuantizerSpec(weight, "mx", square=bool(self.enable_2d_quantization))
        return Settings(self._spec(Operands(QuantizerSpec(x, "mx"), square, QuantizerSpec(gradient, "mx"))))


@dataclass
class NVFP4BlockScaling(Recipe):
    """Four-bit values, with an E4M3 scale for each 16 and an FP32 scale for the tensor. It has no state.

    Weights are scaled in squares of 16 x 16, the factors of the weight gradient pass through a Hadamard transform, and
    gradients are rounded stochastically. `fp4_quant_fwd_inp`, `fp4_quant_fwd_weight` and `fp4_quant_bwd_grad` can be
    assigned after construction.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp4_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp4_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp4_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    _switches: ClassVar = {
        "disable_rht": ("random_hadamard_transform", ("fp4_quant_fwd_inp", "fp4_quant_bwd_grad")),
        "disable_stochastic_rounding": ("stochastic_rounding", ("fp4_quant_bwd_grad",)),
        "disable_2d_quantization": ("fp4_2d_quantization", ("fp4_quant_fwd_weight",)),
    }

    def _settings(self) -> Settings:
        _checks.require(self.fp4_format is Format.E2M1, self, "fp4_format", "Format.E2M1", self.fp4_format)
        _checks.require(self.fp8_format is Format.E4M3, self, "fp8_format", "Format.E4M3", self.fp8_format)
        scopes = ("none", "weights", "activations", "all")
        _checks.one_of(self, "nvfp4_4over6_e4m3_use_256", self.nvfp4_4over6_e4m3_use_256, scopes)
        _checks.one_of(self, "nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        scope = _checks.one_of(self, "nvfp4_4over6", self.nvfp4_4over6, scopes)
        clash = scope in ("activations", "all") and self.fp4_quant_fwd_inp.random_hadamard_transform
        _checks.require(not clash, self, "nvfp4_4over6", "none or weights unless disable_rht is set", scope)
        x = self._quantizer("input", self.fp4_quant_fwd_inp, "activations")
        weight = self._quantizer("weight", self.fp4_quant_fwd_weight, "weights")
        return Settings(self._spec(Operands(x, weight, self._quantizer("gradient", self.fp4_quant_bwd_grad))))

    def _quantizer(self, name: str, operand: QParams, scope: str = "") -> QuantizerSpec:
        """`scope` is the word by which the fields of 4-over-6 name this operand, if they can."""
        fp8_only = operand.power_2_scale or operand.amax_epsilon
        _checks.require(not fp8_only, self, f"the {name}'s QParams", "free of FP8 options", operand)
        four_over_six = bool(scope) and self.nvfp4_4over6 in (scope, "all")
        return QuantizerSpec(
            "e2m1",
            "nv",
            square=bool(operand.fp4_2d_quantization),
            hadamard=bool(operand.random_hadamard_transform),
            stochastic=bool(operand.stochastic_rounding),
            row_scaled=name == "input" and bool(self.row_scaled_activation),
            four_over_six=self.nvfp4_4over6_err_mode if four_over_six else "",
            largest_scale=256.0 if four_over_six and self.nvfp4_4over6_e4m3_use_256 in (scope, "all") else 448.0,
        )


@dataclass(frozen=True)
class QuantizerRole:
    """The tensor that a `CustomRecipe` asks for a quantizer for."""

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


@dataclass(frozen=True)
class DelayedScalingRequest:
    """What a `CustomRecipe`'s factory returns to get delayed scaling, whose state the layers keep."""

    fp8_format: Format = Format.HYBRID
    margin: float = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True


class _Factory(NamedTuple):
    """Asks a user's `qfactory` about the linear layers of one call."""

    qfactory: Callable[[QuantizerRole], object]
    common: RecipeSpec

    def settle(self, roles: Mapping[str, str]) -> Settings:
        answers = {
            layer: [self.qfactory(QuantizerRole("linear", kind, role)) for kind in ("input", "weight", "grad_output")]
            for layer, role in roles.items()
        }
        every = [answer for three in answers.values() for answer in three]
        requests = [answer for answer in every if isinstance(answer, DelayedScalingRequest)]
        if requests:
            if requests != [requests[0]] * len(every) or self.common.backward:
                raise NotImplementedError(
                    "CustomRecipe: Octavo does not support delayed scaling beside other quantizers in one module, "
                    "or with backward_override"
                )
            return DelayedScaling(**vars(requests[0]), fp8_dpa=self.common.fp8_dpa)._settings()
        operands = []
        for layer, three in answers.items():
            x, weight, gradient = [
                _stateless(answer, within(layer, name)) for answer, name in zip(three, OPERANDS, strict=True)
            ]
            operands.append(Operands(x, weight, gradient, layer))
        return Settings(RecipeSpec(tuple(operands), fp8_dpa=self.common.fp8_dpa, backward=self.common.backward))


def _stateless(quantizer: object, operand: str) -> QuantizerSpec:
    if not isinstance(quantizer, QuantizerBase) or quantizer._has_state():
        raise TypeError(
            "CustomRecipe: qfactory must return one of Octavo's quantizers that has no state, or a "
            f"DelayedScalingRequest, got {quantizer!r} for {operand}"
        )
    return quantizer._spec()


@dataclass
class CustomRecipe(Recipe):
    """Takes a quantizer for each operand of each linear layer from `qfactory(role)`, which is called on every pass.

    The quantizers decide the formats and any shape works, so `fp8_format` and `quantization_alignment` play no part.
    """

    qfactory: Callable[[QuantizerRole], object]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    quantization_alignment: int = 128

    def __post_init__(self) -> None:
        _checks.require(callable(self.qfactory), self, "qfactory", "callable", self.qfactory)
        self._spec()

    def _settings(self) -> Settings:
        return Settings(self._spec(), factory=_Factory(self.qfactory, self._spec()))
