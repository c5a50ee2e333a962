"""Products with a kernel. Each computes in its input's dtype, and follows `autocast` unless given a `quantizer_set`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo.jax import _blocks
from octavo.jax._placement import Axes, Placement
from octavo.jax._quantizers import QuantizerSet, chosen

__all__ = ["dense", "dot_general"]

_Dims = tuple[Sequence[int], Sequence[int]]


def _order(owner: str, array: Array, dims: Sequence[int], last: bool) -> list[int]:
    """The array's axes, with `dims` moved to the end or to the front."""
    valid = all(-array.ndim <= dim < array.ndim for dim in dims) and len({d % array.ndim for d in dims}) == len(dims)
    _checks.require(valid, owner, "the contracted axes", f"distinct axes of the shape {array.shape}", dims)
    moved = [dim % array.ndim for dim in dims]
    others = [axis for axis in range(array.ndim) if axis not in moved]
    return others + moved if last else moved + others


def _permuted(axes: Axes, order: Sequence[int]) -> Axes:
    return [axes[axis] for axis in order] if axes and len(axes) == len(order) else axes


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    contracting_dims: _Dims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Axes = None,
    kernel_axes: Axes = None,
    output_axes: Axes = None,
    collective_op_set: None = None,
    quantizer_set: QuantizerSet | None = None,
) -> Array:
    """`x` contracted with `kernel`, plus `bias`. The `*_axes` name each axis, logically or by the mesh's names."""
    _checks.not_yet("dense", collective_op_set=collective_op_set)
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    x_dims, kernel_dims = contracting_dims
    _checks.require(len(x_dims) == len(kernel_dims), "dense", "contracting_dims", "of one length", contracting_dims)
    x_order, kernel_order = _order("dense", x, x_dims, True), _order("dense", kernel, kernel_dims, False)
    axes = _permuted(kernel_axes, kernel_order)
    linear = _blocks.Linear(kernel.transpose(kernel_order), bias, chosen(quantizer_set), axes, len(x_dims))
    tokens = _blocks.Tokens(transpose_batch_sequence, _permuted(input_axes, x_order))
    y, _ = _blocks.project(x.transpose(x_order), linear, tokens)
    return Placement(y).constrain(y, output_axes) if output_axes else y


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: tuple[_Dims, _Dims],
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    quantizer_set: QuantizerSet | None = None,
) -> Array:
    """`lax.dot_general`, with `rhs` as the kernel. Sums are in FP32 whatever `precision` says."""
    contracted, batch = dimension_numbers
    if len(batch[0]) != len(batch[1]):
        raise ValueError(f"dot_general: both operands must have as many batch axes, got {batch}")
    operands = [jnp.asarray(lhs).astype(preferred_element_type or jnp.result_type(lhs, rhs)), jnp.asarray(rhs)]
    dims = []
    for side, operand in enumerate(operands):
        order = _order("dot_general", operand, batch[side], False)
        operands[side] = operand.transpose(order)
        dims.append([order.index(dim) - len(batch[side]) for dim in contracted[side]])

    def product(x: Array, kernel: Array) -> Array:
        return dense(x, kernel, contracting_dims=(dims[0], dims[1]), quantizer_set=quantizer_set)

    for _ in batch[0]:
        product = jax.vmap(product)
    y = product(*operands)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
