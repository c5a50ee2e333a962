"""Recipes: values that say how the operands of a layer's GEMMs are quantized."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from octavo import _checks

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "MMParams", "QParams", "Recipe"]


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


class _History(NamedTuple):
    """What delayed scaling needs beyond the options of a layer."""

    length: int
    most_recent: bool
    targets: tuple[float, float]  # what an amax is scaled to, forward and backward


class _Settings(NamedTuple):
    """A recipe as the core takes it. Recipes can change; this cannot."""

    options: str
    history: _History | None = None


_OPERANDS = ("input", "weight", "gradient")
_GEMMS = ("fprop", "dgrad", "wgrad")


class Recipe:
    """The base of all recipes."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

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
        return False

    @classmethod
    def mxfp8(cls) -> bool:
        return False

    @classmethod
    def nvfp4(cls) -> bool:
        return False

    @classmethod
    def custom(cls) -> bool:
        return False

    def __post_init__(self) -> None:
        self._settings()

    def _settings(self) -> _Settings:
        """Checks the fields as they are now, and translates them."""
        raise TypeError(f"{type(self).__name__} must derive from one of the recipes in octavo.recipe")

    def _fp8_options(self, *gemms: MMParams) -> list[str]:
        fp8 = self.fp8_format in (Format.E4M3, Format.HYBRID)
        _checks.require(fp8, self, "fp8_format", "Format.E4M3 or Format.HYBRID", self.fp8_format)
        _checks.not_yet(self, fp8_dpa=self.fp8_dpa, fp8_mha=self.fp8_mha, backward_override=self.backward_override)
        gradient = "e5m2" if self.fp8_format is Format.HYBRID else "e4m3"
        fast = [name for name, gemm in zip(_GEMMS, gemms, strict=True) if not gemm.use_split_accumulator]
        return [f"input.format=e4m3 weight.format=e4m3 gradient.format={gradient}"] + [
            f"{name}.fast_accumulation=1" for name in fast
        ]


_FAST, _SPLIT = MMParams(use_split_accumulator=False), MMParams()


@dataclass
class Float8CurrentScaling(Recipe):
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
        options = self._fp8_options(self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad)
        operands = (self.fp8_quant_fwd_inp, self.fp8_quant_fwd_weight, self.fp8_quant_bwd_grad)
        for name, operand in zip(_OPERANDS, operands, strict=True):
            fp4_only = operand.random_hadamard_transform or operand.stochastic_rounding or operand.fp4_2d_quantization
            _checks.require(not fp4_only, self, f"the {name}'s QParams", "free of FP4 options", operand)
            if operand.power_2_scale or self.use_power_2_scales:
                options.append(f"{name}.power_of_two=1")
            if operand.amax_epsilon:
                options.append(f"{name}.amax_epsilon={float(operand.amax_epsilon)}")
        return _Settings(" ".join(options))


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
        _checks.not_yet(
            self,
            amax_compute_algo=callable(self.amax_compute_algo),
            scaling_factor_compute_algo=self.scaling_factor_compute_algo,
        )
        algorithm = _checks.one_of(self, "amax_compute_algo", str(self.amax_compute_algo), ("max", "most_recent"))
        options = self._fp8_options(_FAST, _SPLIT, _SPLIT)
        if self.margin:
            options += [f"{name}.margin={float(self.margin)}" for name in _OPERANDS]
        maxima = self.fp8_format.value
        history = _History(
            length=_checks.size(self, "amax_history_len", self.amax_history_len),
            most_recent=algorithm == "most_recent",
            targets=(maxima.max_fwd / 2**self.margin, maxima.max_bwd / 2**self.margin),
        )
        return _Settings(" ".join(options), history)
