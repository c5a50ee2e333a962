"""How one array, or the three operands of a GEMM, are quantized."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo import _checks
from octavo._spec.blocks import within
from octavo._spec.ops import Dequantize, Quantize
from octavo._spec.quantizers import LARGEST, QuantizerBase, QuantizerSpec
from octavo._spec.settings import Operands, RecipeSpec, Settings, role_name
from octavo.jax import _autocast, _scaling
from octavo.jax._native import Arrays
from octavo.jax._placement import BATCH, Names, Placement
from octavo.jax._request import Output, Request
from octavo.recipe import Recipe

_TILE = 128
_ROTATION_BLOCK = 64
_ACROSS = "columnwise.block_scales"
_FP8 = ("e4m3", "e5m2")
_FORMATS = {"row": (*_FP8, "int8"), "nv": ("e2m1",)}


@dataclass(frozen=True)
class Quantizer(QuantizerBase):
    """Says how one array is quantized: its format, and which values share a scale.

    Pass one to `quantize`, or return one from the `qfactory` of a `CustomRecipe`. The fields are the C API's options.

    Args:
        format: `"e4m3"` or `"e5m2"`, or for the scheme `"nv"` `"e2m1"`. The scheme `"row"` also takes `"int8"`, whose
            codes are rotated as `Int8RowScaling` says.
        scheme: Which values share a scale: all for `"tensor"`, each row for `"row"`, each 128 for `"block"`, each 32
            for `"mx"` (MXFP8) and each 16 for `"nv"` (NVFP4).
        square: Under the last three schemes, makes each block a square with that side.
        power_of_two: Under the first three schemes, rounds each scale down to a power of two.
        amax_epsilon: Under the first three schemes, the least amax from which a scale is computed.
        margin: Under `"tensor"`, divides the scale by 2 to this power.
        hadamard: Under `"nv"`, passes the column-wise copy through a Hadamard transform.
        stochastic: Under `"nv"`, rounds up or down at random, which needs a key.
        row_scaled: Under `"nv"`, gives each row an FP32 scale of its own, instead of one for the array.
        four_over_six: Under `"nv"`, `"MAE"` or `"MSE"` lets a block map its amax to 4 instead of 6 where that gives
            less error by this measure.
        largest_scale: Under `"nv"`, the E4M3 scale of the block that holds the amax. 0 stands for 448.

    Example:
        ```python
        x = jnp.array([[448.0, 17.5]])
        assert te.Quantizer("e4m3", "tensor").round(x).tolist() == [[448, 18]]
        ```
    """

    format: str = "e4m3"
    scheme: str = "tensor"
    _: dataclasses.KW_ONLY
    square: bool = False
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    margin: float = 0.0
    hadamard: bool = False
    stochastic: bool = False
    row_scaled: bool = False
    four_over_six: str = ""
    largest_scale: float = 0.0

    def __post_init__(self) -> None:
        _checks.one_of(self, "scheme", self.scheme, ("tensor", "row", "block", "mx", "nv"))
        _checks.one_of(self, "format", self.format, _FORMATS.get(self.scheme, _FP8))

    def _spec(self) -> QuantizerSpec:
        return QuantizerSpec(**vars(self))._replace(largest_scale=self.largest_scale or LARGEST["e4m3"])

    @classmethod
    def _of(cls, spec: QuantizerSpec) -> "Quantizer":
        lowered = 0.0 if spec.largest_scale == LARGEST["e4m3"] else spec.largest_scale
        return cls(**spec._replace(largest_scale=lowered)._asdict())

    def _row_split(self, placement: Placement, x: Array, rows: int) -> Names:
        """The mesh axes of the batch, as far as they cut no block and no piece of interleaved scales."""
        unit = _ROTATION_BLOCK if self.format == "int8" else 16 if self.scheme in ("tensor", "row") else _TILE
        return () if rows % unit or x.ndim < 2 else placement.of(x, 0, BATCH, math.gcd(len(x), rows // unit))

    def _is_shared(self, part: str) -> bool:
        """Whether a part holds scales that cover the rows of all devices."""
        by_rows = part == "rowwise.scale_inv" and (self.scheme == "row" or self.row_scaled)
        return part.endswith("scale_inv") and not by_rows

    def _split(self, part: str, names: Names) -> tuple[Names, ...]:
        """That of a part, where the rows are split."""
        transposed = part.endswith("block_scales") and self.scheme == "block" and not self.square
        return () if self._is_shared(part) else ((), names) if part.startswith("columnwise") != transposed else (names,)

    def round(self, x: Array, key: Array | None = None) -> Array:
        """Quantizes an array and decodes it again. The gradient passes straight through.

        Args:
            x: The values, [..., columns].
            key: A random key, which stochastic rounding needs.

        Returns:
            The rounded values, with the shape and dtype of `x`.
        """
        x = jnp.asarray(x)
        return quantize(x, self, columnwise=False, key=key).dequantize() + (x - lax.stop_gradient(x))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedArray:
    """An array's codes and scales, as `quantize` gives them. It is a pytree whose leaves are the parts.

    Args:
        parts: The arrays, named like the outputs of the C API's `quantize`. The codes are `rowwise` and `columnwise`,
            and the names of the scales end in `scale_inv` or `block_scales`. docs/recipes.md describes their layout.
        quantizer: The `Quantizer` that made them.
        shape: The shape of the original array.
        dtype: Its dtype.

    Example:
        ```python
        quantized = te.quantize(jnp.ones((4, 16)), te.Quantizer())
        assert quantized.shape == (4, 16) and quantized.parts["rowwise"].dtype == jnp.float8_e4m3fn
        ```
    """

    parts: Arrays
    quantizer: Quantizer = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})

    def dequantize(self) -> Array:
        """Decodes the row-wise copy, or the column-wise one if that is the only one and has no Hadamard transform.

        Returns:
            The rounded values, with the original shape and dtype.
        """
        copy = "rowwise" if "rowwise" in self.parts else "columnwise"
        if copy == "columnwise" and self.quantizer.hadamard:
            raise NotImplementedError("dequantize: a column-wise copy holds the Hadamard transform of the values")
        sizes = (math.prod(self.shape[:-1]), self.shape[-1])[:: 1 if copy == "rowwise" else -1]
        placement = Placement(self.parts[copy])
        names = self.quantizer._row_split(placement, self.parts[copy], sizes[0]) if copy == "rowwise" else ()
        request = Request("dequantize", placement)
        for part, array in self.parts.items():
            if part.startswith(copy) or part == "scale_inv":
                name = "x.scale_inv" if part == "scale_inv" else part.replace(copy, "x")
                request.add(name, array, self.quantizer._split(part, names))
        decoding = self.quantizer._spec().decoding(copy == "columnwise", sizes[0] // placement.size(names), sizes[1])
        y = request.run(Dequantize(decoding, jnp.dtype(self.dtype).name), Output("y", sizes, (names,)))["y"]
        return (y if copy == "rowwise" else y.T).reshape(self.shape)


def quantize(
    x: Array, quantizer: Quantizer, *, rowwise: bool = True, columnwise: bool = True, key: Array | None = None
) -> QuantizedArray:
    """Quantizes an array, taking it as a matrix whose columns are its last axis.

    Like `jnp.round`, it has a gradient of zero. `Quantizer.round` lets the gradient through.

    Args:
        x: The values, [..., columns].
        quantizer: The format, and which values share a scale.
        rowwise: Whether to make the row-wise copy, which a GEMM reads when it sums over the last axis.
        columnwise: Whether to make the column-wise copy, the transpose. At least one of the two copies is needed.
        key: A random key, which stochastic rounding needs.

    Returns:
        A `QuantizedArray`, with the codes and scales in `parts`, and the method `dequantize()`.

    Example:
        ```python
        x = jnp.ones((4, 16))
        assert jnp.allclose(te.quantize(x, te.Quantizer()).dequantize(), x)
        ```
    """
    _checks.require(isinstance(quantizer, Quantizer), "quantize", "quantizer", "a Quantizer", quantizer)
    _checks.require(rowwise or columnwise, "quantize", "rowwise or columnwise", "True", False)
    _checks.require(key is not None or not quantizer.stochastic, "quantize", "key", "given to round at random", key)
    x = lax.stop_gradient(jnp.asarray(x))
    placement = Placement(x)
    names = quantizer._row_split(placement, x, math.prod(x.shape[:-1]))
    request = Request("quantize", placement)
    request.add("x", x)
    request.add_seed(key if quantizer.stochastic else None)
    spec = Quantize(quantizer._spec(), bool(rowwise), bool(columnwise))
    parts = _quantize_in_parts(request, spec, x, quantizer, names) if names else request.run(spec)
    return QuantizedArray(parts, quantizer, x.shape, x.dtype)


def _quantize_in_parts(request: Request, spec: Quantize, x: Array, quantizer: Quantizer, names: Names) -> Arrays:
    """The parts of the whole of `x`, from devices that each quantize some rows."""
    placement, devices = request.placement, request.placement.size(names)
    whole = {part: kind.shape for part, kind in jax.eval_shape(functools.partial(request.run, spec)).items()}
    request.add("x", x, [names])
    if quantizer.scheme == "tensor":
        rule = RecipeSpec((Operands(spec.quantizer, spec.quantizer, spec.quantizer),))
        request.add("scale", _scaling.measured(rule, (), [x, None, None])[0, :1])
    elif shared := [part for part in whole if quantizer._is_shared(part)]:
        amaxes = tuple((part.replace("scale_inv", "amax"), whole[part]) for part in shared)
        request.local = _scaling.sharing_amaxes(names, amaxes)

    # Some column-wise scales are not the devices' own side by side: they are interleaved, or padded on each device.
    shapes, blocks = dict(whole), math.prod(x.shape[:-1]) // devices // _TILE
    rearranged = _ACROSS in whole and (quantizer.scheme != "block" or quantizer.square)
    if rearranged:
        height, width = whole[_ACROSS]
        padded = (height, devices * (blocks + -blocks % 4))
        shapes[_ACROSS] = padded if quantizer.scheme == "block" else (height // _TILE, width * _TILE)
    outputs = [Output(part, shape, quantizer._split(part, names), alike=True) for part, shape in shapes.items()]
    parts = request.run(spec, *outputs)
    if rearranged:
        scales = placement.replicated(parts[_ACROSS])
        if quantizer.scheme == "block":
            scales = scales.reshape(height, devices, padded[1] // devices)[..., :blocks]
            scales = jnp.pad(scales.reshape(height, devices * blocks), [(0, 0), (0, width - devices * blocks)])
        parts[_ACROSS] = scales.reshape(height, width)
    return parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """The recipe of one matrix product, with its state under delayed scaling and its key under stochastic rounding.

    Make one with `create`, and pass it to a functional op as `quantizer_set`. It is a pytree, and its gradient is the
    set for the next step, so keep it away from the optimizer. `noop_quantizer_set` is a set that quantizes nothing.

    Args:
        state: The FP32 arrays `<operand>_scale` and `<operand>_amax_history`, for the operands `x`, `kernel` and
            `grad`. It is empty unless the scaling is delayed.
        key: The random key of stochastic rounding, or None.
        checkpoint_name: The name by which a policy of `jax.checkpoint` knows the quantized operands, or None.

    Example:
        ```python
        from octavo.recipe import DelayedScaling

        def loss(quantizers, kernel):
            return te.dense.dense(jnp.full((4, 16), 2.0), kernel, quantizer_set=quantizers).sum()

        quantizers = te.QuantizerSet.create(DelayedScaling())
        quantizers, gradient = jax.jit(jax.grad(loss, (0, 1)))(quantizers, jnp.ones((16, 8)))
        assert quantizers.state["x_scale"] == 448 / 2
        ```
    """

    state: Arrays = field(default_factory=dict)
    key: Array | None = None
    _settings: Settings | None = field(default=None, metadata={"static": True})
    checkpoint_name: str | None = field(default=None, metadata={"static": True})

    @classmethod
    def create(
        cls,
        recipe: Recipe | None = None,
        *,
        key: Array | None = None,
        name: str = "",
        groups: int | None = None,
        checkpoint_name: str | None = None,
    ) -> "QuantizerSet":
        """Makes a new set, whose delayed scales have no history yet.

        Args:
            recipe: The recipe. The default is that of the enclosing `autocast`, and outside one the set quantizes
                nothing.
            key: A random key, which the gradients need under a recipe that rounds them at random, such as NVFP4.
            name: The name by which a `CustomRecipe` knows this product.
            groups: For the state of `grouped_dense`, its number of groups.
            checkpoint_name: The name by which a policy of `jax.checkpoint` knows the quantized operands, with all else
                that their native call saves for the backward pass.

        Returns:
            The set.
        """
        settings = _autocast.scope.get().settings if recipe is None else _autocast.settings_of("QuantizerSet", recipe)
        if settings is not None:
            settings = settings.settled({"": role_name(name, "")})
        state = _scaling.new_state(settings.history, groups) if settings and settings.history else {}
        return cls(state, key if settings and settings.recipe.needs_seed() else None, settings, checkpoint_name)

    def _quantizer(self, operand: str) -> Quantizer | None:
        return Quantizer._of(getattr(self._settings.recipe.of_layer(""), operand)) if self._settings else None

    @property
    def x(self) -> Quantizer | None:
        """The recipe's quantizer for the input, or None if the set quantizes nothing."""
        return self._quantizer("input")

    @property
    def kernel(self) -> Quantizer | None:
        """The recipe's quantizer for the kernel, or None if the set quantizes nothing."""
        return self._quantizer("weight")

    @property
    def dgrad(self) -> Quantizer | None:
        """The recipe's quantizer for the output's gradient, or None if the set quantizes nothing."""
        return self._quantizer("gradient")

    def _measures_tensors(self) -> bool:
        """Whether each operand takes one scale from all its values."""
        schemes = {quantizer and quantizer.scheme for quantizer in (self.x, self.kernel, self.dgrad)}
        return schemes == {"tensor"} and not self.state

    def _add_to(self, request: Request, layer: str, groups: int | None = None) -> None:
        if self._settings is None:
            return
        request.add_recipe(layer, self._settings.recipe)
        if self.checkpoint_name is not None:
            request.saved_names += (self.checkpoint_name,)
        if self.state:
            request.add(within(layer, "scaling"), _scaling.head(self._settings, self.state, groups))
        if self._settings.recipe.needs_seed() and "seed" not in request.arrays:
            request.add_seed(jax.random.key(0) if self.key is None else self.key)
            if self.key is None:  # only gradients need it
                request.refusal = (
                    "stochastic rounding needs a key: pass one to QuantizerSet.create, or in Flax the RNG sr_rng"
                )


noop_quantizer_set = QuantizerSet()


def chosen(quantizer_set: QuantizerSet | None) -> QuantizerSet:
    """What was given, or else the recipe of `autocast` with no state."""
    if quantizer_set is None:
        return dataclasses.replace(QuantizerSet.create(), state={})
    valid = isinstance(quantizer_set, QuantizerSet)
    _checks.require(valid, "octavo.jax", "quantizer_set", "a QuantizerSet", quantizer_set)
    return quantizer_set
