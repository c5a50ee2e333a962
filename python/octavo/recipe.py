"""Recipes: values that say how the operands of a layer's GEMMs are quantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from octavo import _checks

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
    """How one GEMM sums. Without the split accumulator, FP8 tensor cores keep fewer bits and run a little faster."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one operand is quantized."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


@dataclass(frozen=True, eq=False)
class _Custom:
    """A recipe with functions of its own, which the front end must call."""

    recipe: "DelayedScaling"


class _History(NamedTuple):
    """What delayed scaling needs beyond the options of a layer."""

    length: int
    most_recent: bool
    targets: tuple[float, float]  # what an amax is scaled to, forward and backward
    custom: _Custom | None = None
    reduces: bool = True  # over the group that autocast names


class _Settings(NamedTuple):
    """A recipe as the core takes it. Recipes can change; this cannot."""

    options: str
    history: _History | None = None
    stochastic: bool = False  # whether it needs the input `seed`
    by_layer: "_ByLayer | None" = None  # if set, the settings of a call come from this instead


_FP8_ATTENTION = "fp8_dpa=1"
_OF_ATTENTION = _Settings(_FP8_ATTENTION)


def _of_attention(settings: _Settings | None) -> _Settings | None:
    """What is left of a recipe for an attention that has no linear layers around it."""
    if settings is None:
        return None
    options = settings.options if settings.by_layer is None else settings.by_layer.options
    return _OF_ATTENTION if _FP8_ATTENTION in options and "calibrate=1" not in options else None


_OPERANDS = ("input", "weight", "gradient")
_GEMMS = ("fprop", "dgrad", "wgrad")


def _options(prefix: str, /, **values: str | float) -> list[str]:
    """The core's options for those values that are not false."""
    return [f"{prefix}{key}={1 if value is True else value}" for key, value in values.items() if value]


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

    def _settings(self) -> _Settings:
        """Checks the fields as they are now, and translates them."""
        raise TypeError(f"{type(self).__name__} must derive from one of the recipes in octavo.recipe")

    def _common_options(self, *gemms: MMParams) -> list[str]:
        fast = [name for name, gemm in zip(_GEMMS, gemms, strict=True) if not gemm.use_split_accumulator]
        options = [f"{name}.fast_accumulation=1" for name in fast]
        if self.fp8_dpa or self.fp8_mha:
            options.append(_FP8_ATTENTION)
        if self.backward_override is not None:
            choices = ("high_precision", "dequantized")
            options.append("backward=" + _checks.one_of(self, "backward_override", self.backward_override, choices))
        return options

    def _fp8_options(self, *gemms: MMParams) -> list[str]:
        fp8 = self.fp8_format in (Format.E4M3, Format.HYBRID)
        _checks.require(fp8, self, "fp8_format", "Format.E4M3 or Format.HYBRID", self.fp8_format)
        gradient = "e5m2" if self.fp8_format is Format.HYBRID else "e4m3"
        return [f"input.format=e4m3 weight.format=e4m3 gradient.format={gradient}", *self._common_options(*gemms)]


class _MeasuredRecipe(Recipe):
    """An FP8 recipe whose FP32 scales come from the values being cast."""

    fp8_gemm_fprop: MMParams
    fp8_gemm_dgrad: MMParams
    fp8_gemm_wgrad: MMParams
    fp8_quant_fwd_inp: QParams
    fp8_quant_fwd_weight: QParams
    fp8_quant_bwd_grad: QParams

    def _scaled_options(self, scheme: str = "", power_of_two: bool = False) -> list[str]:
        options = self._fp8_options(self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad)
        operands = (self.fp8_quant_fwd_inp, self.fp8_quant_fwd_weight, self.fp8_quant_bwd_grad)
        for name, operand in zip(_OPERANDS, operands, strict=True):
            fp4_only = operand.random_hadamard_transform or operand.stochastic_rounding or operand.fp4_2d_quantization
            _checks.require(not fp4_only, self, f"the {name}'s QParams", "free of FP4 options", operand)
            if scheme:
                options.append(f"{name}.scheme={scheme}")
            if operand.power_2_scale or power_of_two:
                options.append(f"{name}.power_of_two=1")
            if operand.amax_epsilon:
                options.append(f"{name}.amax_epsilon={float(operand.amax_epsilon)}")
        return options


_FAST, _SPLIT = MMParams(use_split_accumulator=False), MMParams()


@dataclass
class Float8CurrentScaling(_MeasuredRecipe):
    """One scale per tensor, taken from the values being cast. It has no state.

    `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` and `fp8_quant_bwd_grad` can be assigned after construction.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp8_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp8_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    def _settings(self) -> _Settings:
        return _Settings(" ".join(self._scaled_options(power_of_two=self.use_power_2_scales)))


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

    def _settings(self) -> _Settings:
        _checks.require(self.backward_override is None, self, "backward_override", "None", self.backward_override)
        _checks.require(-24 <= self.margin <= 24, self, "margin", "from -24 to 24", self.margin)
        algorithm, scaler = self.amax_compute_algo, self.scaling_factor_compute_algo
        if not callable(algorithm):
            _checks.one_of(self, "amax_compute_algo", algorithm, ("max", "most_recent"))
        _checks.require(scaler is None or callable(scaler), self, "scaling_factor_compute_algo", "a function", scaler)
        options = self._fp8_options(_FAST, _SPLIT, _SPLIT)
        if self.margin:
            options += [f"{name}.margin={float(self.margin)}" for name in _OPERANDS]
        maxima = self.fp8_format.value
        history = _History(
            length=_checks.size(self, "amax_history_len", self.amax_history_len),
            most_recent=algorithm == "most_recent",
            targets=(maxima.max_fwd / 2**self.margin, maxima.max_bwd / 2**self.margin),
            custom=_Custom(self) if callable(algorithm) or scaler is not None else None,
            reduces=bool(self.reduce_amax),
        )
        return _Settings(" ".join(options), history)


@dataclass
class Float8RowScaling(_MeasuredRecipe):
    """One scale for each row of a GEMM's factors: each token or feature has its own. It has no state.

    `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` and `fp8_quant_bwd_grad` can be assigned after construction.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.E4M3
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _SPLIT
    fp8_gemm_wgrad: MMParams = _SPLIT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    fp8_quant_fwd_inp: QParams = field(default=QParams(), init=False)
    fp8_quant_fwd_weight: QParams = field(default=QParams(), init=False)
    fp8_quant_bwd_grad: QParams = field(default=QParams(), init=False)

    def _settings(self) -> _Settings:
        return _Settings(" ".join(self._scaled_options("row", self.use_power_2_scales)))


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

    def _settings(self) -> _Settings:
        attention = self.fp8_dpa or self.fp8_mha
        _checks.require(not attention, self, "fp8_dpa and fp8_mha", "False", (self.fp8_dpa, self.fp8_mha))
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            _checks.require(getattr(self, name) == _SPLIT, self, name, "MMParams(True)", getattr(self, name))
        dims = [self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim]
        valid = all(dim in (1, 2) for dim in dims) and sum(dims) <= 4
        _checks.require(valid, self, "the x, w and grad block_scaling_dim", "1 or 2, and at most one of them 2", dims)
        squares = [f"{name}.square=1" for name, dim in zip(_OPERANDS, dims, strict=True) if dim == 2]
        return _Settings(" ".join(self._scaled_options("block") + squares))


@dataclass
class MXFP8BlockScaling(Recipe):
    """One power-of-two scale for each 32 values. It has no state, and `margin` plays no part."""

    margin: float = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _settings(self) -> _Settings:
        options = [*self._fp8_options(_SPLIT, _SPLIT, _SPLIT), "input.scheme=mx weight.scheme=mx gradient.scheme=mx"]
        return _Settings(" ".join(options + _options("weight.", square=bool(self.enable_2d_quantization))))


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

    def _settings(self) -> _Settings:
        _checks.require(self.fp4_format is Format.E2M1, self, "fp4_format", "Format.E2M1", self.fp4_format)
        _checks.require(self.fp8_format is Format.E4M3, self, "fp8_format", "Format.E4M3", self.fp8_format)
        scopes = ("none", "weights", "activations", "all")
        _checks.one_of(self, "nvfp4_4over6_e4m3_use_256", self.nvfp4_4over6_e4m3_use_256, scopes)
        _checks.one_of(self, "nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        scope = _checks.one_of(self, "nvfp4_4over6", self.nvfp4_4over6, scopes)
        clash = scope in ("activations", "all") and self.fp4_quant_fwd_inp.random_hadamard_transform
        _checks.require(not clash, self, "nvfp4_4over6", "none or weights unless disable_rht is set", scope)
        options = self._common_options(_SPLIT, _SPLIT, _SPLIT)
        operands = (self.fp4_quant_fwd_inp, self.fp4_quant_fwd_weight, self.fp4_quant_bwd_grad)
        for name, operand in zip(_OPERANDS, operands, strict=True):
            fp8_only = operand.power_2_scale or operand.amax_epsilon
            _checks.require(not fp8_only, self, f"the {name}'s QParams", "free of FP8 options", operand)
            options += _options(
                f"{name}.",
                format="e2m1",
                scheme="nv",
                square=operand.fp4_2d_quantization,
                hadamard=operand.random_hadamard_transform,
                stochastic=operand.stochastic_rounding,
                row_scaled=name == "input" and bool(self.row_scaled_activation),
            )
        for name, kind in ("input", "activations"), ("weight", "weights"):
            if scope in (kind, "all"):
                largest = "256" if self.nvfp4_4over6_e4m3_use_256 in (kind, "all") else ""
                options += _options(f"{name}.", four_over_six=self.nvfp4_4over6_err_mode, largest_scale=largest)
        stochastic = self.fp4_quant_bwd_grad.stochastic_rounding and self.backward_override is None
        return _Settings(" ".join(options), stochastic=stochastic)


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


class _Quantizer:
    """What a recipe needs of a framework's quantizers."""

    def _translate(self) -> dict[str, str | float]:
        """Checks the fields as they are now, and gives the core's options."""
        raise TypeError(f"{type(self).__name__} must derive from one of Octavo's quantizers")

    def _has_state(self) -> bool:
        return False


class _ByLayer(NamedTuple):
    """Asks a factory about the linear layers of one call."""

    factory: Callable[[QuantizerRole], object]
    options: str

    def settle(self, name: str | None, prefixes: Sequence[str]) -> _Settings:
        """`name` is the module's, and `prefixes` are those of its layers' inputs, such as "fc1."."""
        chosen = {
            f"{prefix}{operand}.": self.factory(QuantizerRole("linear", kind, f"{name or ''}.{prefix}".strip(".")))
            for prefix in prefixes
            for operand, kind in zip(_OPERANDS, ("input", "weight", "grad_output"), strict=True)
        }
        requests = [answer for answer in chosen.values() if isinstance(answer, DelayedScalingRequest)]
        if requests:
            if requests != [requests[0]] * len(chosen) or "backward=" in self.options:
                raise NotImplementedError(
                    "CustomRecipe: Octavo does not support delayed scaling beside other quantizers in one module, "
                    "or with backward_override"
                )
            return DelayedScaling(**vars(requests[0]), fp8_dpa=_FP8_ATTENTION in self.options)._settings()
        options, stochastic = [self.options], False
        for prefix, quantizer in chosen.items():
            if not isinstance(quantizer, _Quantizer) or quantizer._has_state():
                raise TypeError(
                    "CustomRecipe: qfactory must return one of Octavo's quantizers that has no state, or a "
                    f"DelayedScalingRequest, got {quantizer!r} for {prefix[:-1]}"
                )
            values = quantizer._translate()
            options += _options(prefix, **values)
            stochastic |= bool(values.get("stochastic"))
        return _Settings(" ".join(options), stochastic=stochastic and "backward=" not in self.options)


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
        self._common_options(_FAST, _SPLIT, _SPLIT)

    def _settings(self) -> _Settings:
        return _Settings("", by_layer=_ByLayer(self.qfactory, " ".join(self._common_options(_FAST, _SPLIT, _SPLIT))))
