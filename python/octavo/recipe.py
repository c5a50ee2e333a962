"""Recipes: values that say how the operands of a layer's GEMMs are quantized.

A linear layer has three operands: its input, its weight and the gradient of its output. Each is multiplied by a *scale*
and cast to a narrow format. The scale comes from the *amax*, the largest magnitude among the values that share it, and
recipes differ mainly in how many values those are. docs/recipes.md explains how to choose one.

Recipes are mutable dataclasses that compare by value. They serve PyTorch and JAX alike. The examples use PyTorch, and
assume `import torch` and `import octavo.pytorch as te`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from octavo import _checks
from octavo._docstrings import with_arguments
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
    "Int8RowScaling",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "QuantizerRole",
    "Recipe",
]

_FIELDS = """
fp8_format: `Format.E4M3` for all operands, or `Format.HYBRID` for E5M2 gradients, which have a wider range
    and fewer digits.
fp8_dpa: Also quantizes attention: its queries, keys and values are cast to E4M3, with scales measured from
    their own values.
fp8_mha: Has the same effect as `fp8_dpa`.
backward_override: Leaves the backward pass unquantized. `"high_precision"` computes the gradients from the
    original input and weight, and `"dequantized"` from the values that the forward pass multiplied.
use_power_2_scales: Rounds each scale down to a power of two.
fp8_gemm_fprop: How the GEMM of the forward pass sums, as `MMParams`.
fp8_gemm_dgrad: The same for the GEMM of the input's gradient.
fp8_gemm_wgrad: The same for the GEMM of the weight's gradient.
fp8_quant_fwd_inp: The input's `QParams`. Like the next two, it can be assigned after construction.
fp8_quant_fwd_weight: The weight's `QParams`.
fp8_quant_bwd_grad: The `QParams` of the output's gradient.
margin: Divides each scale by 2 to this power, which leaves room for values to grow. It is from -24 to 24.
amax_history_len: How many steps' amaxes are kept.
amax_compute_algo: Which amax gives the next scale: `"max"` for the largest in the history, `"most_recent"`
    for the latest, or a function. That takes a history [steps, operands], whose first row is the present
    step's, and returns an amax for each operand.
scaling_factor_compute_algo: A function `(amax, scale, largest, recipe)` that returns the next scales, in
    place of the usual formula. `scale` holds the present ones, and `largest` is the format's largest value.
    A result counts only if it is finite and positive.
reduce_amax: Takes the largest amaxes over the ranks of `autocast`'s `amax_reduction_group`, if it names
    one. JAX supports only True.
"""


class _Maxima(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The number formats that a recipe can ask for.

    A member's value is the pair `(max_fwd, max_bwd)`: the largest value of the format in the forward pass, and that of
    the format for gradients.

    Attributes:
        E2M1: Four bits, with values up to 6.
        E4M3: Eight bits, with values up to 448 and a rounding error of at most 1/16 of a normal value.
        E5M2: Eight bits, with values up to 57344 and an error of at most 1/8. No recipe takes it for all operands.
        HYBRID: E4M3 for inputs and weights, and E5M2 for gradients.

    Example:
        ```python
        from octavo.recipe import Format

        assert (Format.HYBRID.value.max_fwd, Format.HYBRID.value.max_bwd) == (448, 57344)
        ```
    """

    E2M1 = _Maxima(6, 6)
    E4M3 = _Maxima(448, 448)
    E5M2 = _Maxima(57344, 57344)
    HYBRID = _Maxima(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """How one of a linear layer's three GEMMs sums its products.

    Args:
        use_split_accumulator: Adds the FP8 tensor cores' partial sums up in FP32 at short intervals. Without that they
            keep only about 14 bits of a running sum, and long sums lose accuracy. It is the default in every pass.

    Example:
        ```python
        from octavo.recipe import Float8CurrentScaling, MMParams

        recipe = Float8CurrentScaling(fp8_gemm_fprop=MMParams(use_split_accumulator=False))
        ```
    """

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one operand is quantized.

    Assign it to a recipe's `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` or `fp8_quant_bwd_grad`. In `NVFP4BlockScaling`
    those names begin with `fp4`. An FP8 recipe takes only the first two options, and NVFP4 only the last three.

    Args:
        power_2_scale: Rounds the scale down to a power of two.
        amax_epsilon: The least amax from which a scale is computed. A smaller one is raised to this.
        random_hadamard_transform: Passes the copy for the weight's gradient through a Hadamard transform. It must be
            set for both the input and the gradient, or for neither.
        stochastic_rounding: Rounds up or down at random. Only gradients may have this.
        fp4_2d_quantization: Gives a scale to each 16 x 16 values instead of each 16.

    Example:
        ```python
        from octavo.recipe import Float8CurrentScaling, QParams

        recipe = Float8CurrentScaling()
        recipe.fp8_quant_bwd_grad = QParams(power_2_scale=True, amax_epsilon=1e-12)
        ```
    """

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


class Recipe:
    """The base of all recipes. Its methods tell which kind a recipe is.

    To quantize in a way of your own, use `CustomRecipe` and not a subclass of this.

    Example:
        ```python
        recipe = te.get_default_recipe()
        assert recipe.float8_per_tensor_scaling() and not recipe.delayed()
        ```
    """

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None

    @classmethod
    def delayed(cls) -> bool:
        """Whether this is `DelayedScaling`."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether this is `Float8CurrentScaling`."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether this is `DelayedScaling` or `Float8CurrentScaling`, which give each tensor one scale."""
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether this is `Float8BlockScaling`."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def float8_row_scaling(cls) -> bool:
        """Whether this is `Float8RowScaling`."""
        return issubclass(cls, Float8RowScaling)

    @classmethod
    def int8_row_scaling(cls) -> bool:
        """Whether this is `Int8RowScaling`."""
        return issubclass(cls, Int8RowScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether this is `MXFP8BlockScaling`."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """Whether this is `NVFP4BlockScaling`."""
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        """Whether this is a `CustomRecipe`."""
        return issubclass(cls, CustomRecipe)

    def __post_init__(self) -> None:
        self._recent_settings()

    def _recent_settings(self) -> Settings:
        """`_settings`. A loop makes the same recipe again and again, and comparing is quicker than checking."""
        kind = type(self)
        if kind not in _FIELDS_OF:
            return self._settings()
        values, latest = _FIELDS_OF[kind](self), _latest.get(kind)
        if latest is not None and all(map(operator.is_, latest[0], values)):
            history = latest[1].history
            if history is None or history.custom is None or history.custom.recipe is self:
                return latest[1]
        settings = self._settings()
        _latest[kind] = values, settings
        return settings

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


class _SwitchedRecipe(Recipe):
    """Has fields that switch a member of some QParams off. Assigning one rewrites those, so that they always agree."""

    _switches: ClassVar[dict[str, tuple[str, tuple[str, ...]]]]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        member, holders = self._switches.get(name, ("", ()))
        for holder in holders:
            setattr(self, holder, replace(getattr(self, holder), **{member: not value}))


class _MeasuredRecipe(Recipe):
    """An FP8 recipe whose FP32 scales come from the values being cast."""

    fp8_gemm_fprop: MMParams
    fp8_gemm_dgrad: MMParams
    fp8_gemm_wgrad: MMParams
    fp8_quant_fwd_inp: QParams
    fp8_quant_fwd_weight: QParams
    fp8_quant_bwd_grad: QParams

    def _measured(
        self, scheme: str, power_of_two: bool = False, dims: Sequence[int] = (1, 1, 1), square_wgrad_input: bool = False
    ) -> Settings:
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
        fp8_dpa, backward = common.fp8_dpa, common.backward
        return Settings(
            RecipeSpec(operands, fprop, dgrad, wgrad, fp8_dpa, backward, square_wgrad_input=square_wgrad_input)
        )


_SPLIT = MMParams(use_split_accumulator=True)


@with_arguments(_FIELDS)
@dataclass
class Float8CurrentScaling(_MeasuredRecipe):
    """FP8 with one scale for each tensor, taken from the values being cast. This is the default recipe.

    The scale is `largest / amax`, where `largest` is the format's largest value, so nothing is clipped. The recipe has
    no state.

    Args:
        {use_power_2_scales, fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad, fp8_dpa, fp8_mha}
        {backward_override}

    Attributes:
        {fp8_quant_fwd_inp, fp8_quant_fwd_weight, fp8_quant_bwd_grad}

    Example:
        ```python
        from octavo.recipe import Float8CurrentScaling, Format

        with te.autocast(recipe=Float8CurrentScaling(fp8_format=Format.E4M3)):
            y = te.Linear(32, 16, device="cpu")(torch.randn(4, 32))
        ```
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


@with_arguments(_FIELDS)
@dataclass
class DelayedScaling(Recipe):
    """FP8 with one scale for each tensor, taken from the amaxes of earlier steps.

    The scale is `largest / (amax * 2^margin)`, where `largest` is the format's largest value. Knowing it in advance
    saves a pass over each tensor, but values that have outgrown it are clipped. A tensor that has no history yet is
    scaled from its own values.

    This is the only recipe with state. A PyTorch layer keeps the scales and the history itself, and saves them in its
    state dict as `_extra_state`. In JAX they are arrays that you pass along; see docs/jax.md.

    Args:
        {margin, fp8_format, amax_history_len, amax_compute_algo, scaling_factor_compute_algo, reduce_amax, fp8_dpa}
        {fp8_mha}
        backward_override: Must be None under this recipe.

    Example:
        ```python
        from octavo.recipe import DelayedScaling

        layer, recipe = te.Linear(32, 16, device="cpu"), DelayedScaling(amax_history_len=16)
        for step in range(2):
            with te.autocast(recipe=recipe):
                y = layer(torch.randn(4, 32))
            y.sum().backward()
        assert "_extra_state" in layer.state_dict()
        ```
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __post_init__(self) -> None:
        self._settings()  # torch.compile can construct this recipe, but could not follow `_recent_settings`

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


@with_arguments(_FIELDS)
@dataclass
class Float8RowScaling(_MeasuredRecipe):
    """FP8 with one scale for each row of a GEMM's factors, taken from the values being cast.

    A row runs along the axis that the GEMM sums over, so each token or feature has its own scale, `largest / amax`.
    Choose it when some of them are far larger than the rest. The recipe has no state.

    Args:
        {use_power_2_scales, fp8_format, fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad, fp8_dpa, fp8_mha}
        {backward_override}

    Attributes:
        {fp8_quant_fwd_inp, fp8_quant_fwd_weight, fp8_quant_bwd_grad}

    Example:
        ```python
        from octavo.recipe import Float8RowScaling

        with te.autocast(recipe=Float8RowScaling()):
            y = te.Linear(32, 16, device="cpu")(torch.randn(4, 32))
        ```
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


@with_arguments(_FIELDS)
@dataclass
class Float8BlockScaling(_MeasuredRecipe, _SwitchedRecipe):
    """FP8 with one scale for each 128 values, or for each 128 x 128 of a weight.

    A block's scale is `largest / amax`, rounded down to a power of two. An outlier then affects only its own block,
    which suits long runs of large models. The recipe has no state.

    Args:
        use_f32_scales: Keeps the scales as they are, instead of rounding them to powers of two. That is the more
            accurate choice for a pretrained model.
        {fp8_format}
        x_block_scaling_dim: The input's blocks: 1 for runs of 128 values, or 2 for squares of 128 x 128. At most one of
            the three operands may have squares.
        w_block_scaling_dim: The same for the weight.
        grad_block_scaling_dim: The same for the output's gradient.
        fp8_gemm_fprop: How the GEMM of the forward pass sums. Under this recipe it must keep the split accumulator, and
            so must the next two.
        {fp8_gemm_dgrad, fp8_gemm_wgrad}
        fp8_dpa: Must be False, since this recipe has no FP8 attention.
        fp8_mha: Must be False too.
        {backward_override}
        square_wgrad_input: Gives squares of 128 x 128 to the copy of the input that the weight's gradient reads, which
            makes that GEMM faster. Outputs and the input's gradient do not change. Transformer Engine has no such
            field. It needs `grad_block_scaling_dim=1`.

    Attributes:
        {fp8_quant_fwd_inp, fp8_quant_fwd_weight, fp8_quant_bwd_grad}

    Example:
        ```python
        from octavo.recipe import Float8BlockScaling

        with te.autocast(recipe=Float8BlockScaling(use_f32_scales=True)):
            y = te.Linear(256, 16, device="cpu")(torch.randn(4, 256))
        ```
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
    square_wgrad_input: bool = False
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
        squares = bool(self.square_wgrad_input)
        both = squares and self.grad_block_scaling_dim == 2
        _checks.require(not both, self, "grad_block_scaling_dim", "1 with square_wgrad_input", dims[2])
        return self._measured("block", dims=dims, square_wgrad_input=squares)


@with_arguments(_FIELDS)
@dataclass
class MXFP8BlockScaling(Recipe):
    """FP8 with one power-of-two scale for each 32 values, stored in one byte.

    Each block is divided by the least power of two with which nothing is clipped. Tensor cores have this format from
    compute capability 10.0 on, and elsewhere the GEMMs are emulated. The recipe has no state.

    Args:
        margin: No effect. It is accepted for programs written for Transformer Engine.
        {fp8_format, fp8_dpa, fp8_mha, backward_override}
        enable_2d_quantization: Scales weights in squares of 32 x 32, so that both passes see the same weight.

    Example:
        ```python
        from octavo.recipe import MXFP8BlockScaling

        with te.autocast(recipe=MXFP8BlockScaling()):
            y = te.Linear(64, 16, device="cpu")(torch.randn(4, 64))
        ```
    """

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


@with_arguments(_FIELDS)
@dataclass
class NVFP4BlockScaling(_SwitchedRecipe):
    """Four-bit values, with an E4M3 scale for each 16 of them and an FP32 scale for the tensor.

    Three more steps make four bits enough. A weight is scaled in squares of 16 x 16, so that both passes see the same
    weight. Both factors of the weight's gradient pass through a Hadamard transform, which spreads outliers and cancels
    in the product. Gradients round up or down at random, so that their errors average out.

    Tensor cores have this format from compute capability 10.0 on, and elsewhere the GEMMs are emulated. The recipe has
    no state.

    Args:
        disable_rht: Leaves out the Hadamard transform.
        disable_stochastic_rounding: Rounds gradients to nearest.
        disable_2d_quantization: Scales weights in runs of 16 values instead of squares.
        row_scaled_activation: Gives each row of the input an FP32 scale of its own.
        nvfp4_4over6: Lets a block map its amax to 4 instead of 6 where that gives less error, since the format has no
            value between the two. It names the operands that may: `"none"`, `"weights"`, `"activations"` or `"all"`.
            The last two need `disable_rht`.
        nvfp4_4over6_e4m3_use_256: Among those operands, the ones whose block scales are fitted to 256 instead of 448,
            which leaves room for the larger scale that mapping to 4 needs. It takes the same four words.
        nvfp4_4over6_err_mode: How that error is measured: `"MAE"` by magnitudes, or `"MSE"` by squares.
        fp4_format: The format of the values, which must be `Format.E2M1`.
        fp8_format: The format of the blocks' scales, which must be `Format.E4M3`.
        {fp8_dpa, fp8_mha, backward_override}

    Attributes:
        fp4_quant_fwd_inp: The input's `QParams`. Like the next two, it can be assigned after construction.
        fp4_quant_fwd_weight: The weight's `QParams`.
        fp4_quant_bwd_grad: The `QParams` of the output's gradient.

    Example:
        ```python
        from octavo.recipe import NVFP4BlockScaling

        with te.autocast(recipe=NVFP4BlockScaling()):
            y = te.Linear(64, 16, device="cpu")(torch.randn(4, 64))
        y.sum().backward()
        ```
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


@with_arguments(_FIELDS)
@dataclass
class Int8RowScaling(Recipe):
    """INT8 with one scale for each row of a GEMM's factors, after a rotation that spreads outliers.

    Each 64 values along the summed axis are multiplied by one orthogonal Hadamard matrix, which cancels in the product.
    A row's scale is then `127 / amax`. A product errs about a third as much as in FP8. The recipe has no state.

    It runs on the CPU alone, and raises on a GPU. Weights cannot be stored in it.

    Args:
        {backward_override}

    Example:
        ```python
        from octavo.recipe import Int8RowScaling

        layer, x = te.Linear(256, 64, device="cpu"), torch.randn(4, 256)
        with te.autocast(recipe=Int8RowScaling()):
            y = layer(x)
        assert (y - layer(x)).norm() / y.norm() < 0.015
        ```
    """

    backward_override: str | None = None

    fp8_dpa = fp8_mha = False

    def _settings(self) -> Settings:
        quantizer = QuantizerSpec("int8", "row")
        return Settings(self._spec(Operands(quantizer, quantizer, quantizer)))


@dataclass(frozen=True)
class QuantizerRole:
    """The operand for which a `CustomRecipe` asks its `qfactory` for a quantizer.

    Args:
        module_type: The kind of layer, which is always `"linear"`.
        tensor_type: `"input"`, `"weight"` or `"grad_output"`.
        name: The `name` of the module that you call. If that has several linear layers, a dot and the layer's own name
            follow, such as `qkv`, `proj`, `fc1` or `fc2`.

    Example:
        ```python
        from octavo.recipe import CustomRecipe, QuantizerRole

        roles = []
        with te.autocast(recipe=CustomRecipe(lambda role: roles.append(role) or te.Float8RowQuantizer())):
            te.LayerNormMLP(32, 64, name="mlp", device="cpu")(torch.randn(4, 32))
        assert QuantizerRole("linear", "weight", "mlp.fc2") in roles
        ```
    """

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


@with_arguments(_FIELDS)
@dataclass(frozen=True)
class DelayedScalingRequest:
    """What a `CustomRecipe`'s `qfactory` returns to get delayed scaling, whose state the layers keep.

    Return an equal request for all operands of a module. It cannot be mixed with quantizers in one module, or be
    combined with `backward_override`. The fields are those of `DelayedScaling`.

    Args:
        {fp8_format, margin, amax_history_len, amax_compute_algo, scaling_factor_compute_algo, reduce_amax}

    Example:
        ```python
        from octavo.recipe import CustomRecipe, DelayedScalingRequest

        with te.autocast(recipe=CustomRecipe(lambda role: DelayedScalingRequest(amax_history_len=16))):
            y = te.Linear(32, 16, device="cpu")(torch.randn(4, 32))
        ```
    """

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


@with_arguments(_FIELDS)
@dataclass
class CustomRecipe(Recipe):
    """A recipe that asks a function of yours how to quantize each operand of each linear layer.

    A GEMM whose factors have different kinds of blocks is emulated.

    Args:
        qfactory: A function that takes a `QuantizerRole`, and returns one of Octavo's quantizers that has no state, or
            a `DelayedScalingRequest`. It is asked again on every call of a layer.
        fp8_format: No effect. The quantizers decide the formats.
        {fp8_dpa, fp8_mha, backward_override}
        quantization_alignment: No effect. Any shape works.

    Example:
        ```python
        from octavo.recipe import CustomRecipe

        def choose(role):
            return te.Float8RowQuantizer() if role.name.endswith("fc2") else te.Float8CurrentScalingQuantizer()

        with te.autocast(recipe=CustomRecipe(choose)):
            y = te.LayerNormMLP(32, 64, device="cpu")(torch.randn(4, 32))
        ```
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


_FIELDS_OF = {
    kind: operator.attrgetter(*[each.name for each in fields(kind)])
    for kind in (DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowScaling)
}
_latest: dict[type, tuple[tuple[object, ...], Settings]] = {}
