"""Products with a kernel. Each computes in its input's dtype, and follows `autocast` unless given a `quantizer_set`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo._spec.ops import Grouped
from octavo.jax import _blocks, _jaxlib
from octavo.jax._placement import BATCH, W_TP, Axes, Placement, without
from octavo.jax._quantizers import QuantizerSet, chosen
from octavo.jax._request import Output

__all__ = ["dense", "dot_general", "grouped_dense"]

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
    return y if out_sharding is None else _jaxlib.reshard(y, out_sharding)


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    contracting_dims: _Dims = ((1,), (1,)),
    bias: Array | None = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
    quantizer_set: QuantizerSet | None = None,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
    *,
    kernel_axes: Axes = None,
) -> Array:
    """Each run of `group_sizes[g]` rows of `x` times `kernel[g]`, plus `bias[g]`. Rows after the last run give zeros.

    The kernel is [groups, in, out], or with `contracting_dims=((1,), (2,))` [groups, out, in], which spares a copy.
    """
    _checks.not_yet("grouped_dense", group_offset=group_offset)
    x, kernel, sizes = jnp.asarray(x), jnp.asarray(kernel), jnp.asarray(group_sizes)
    x, dims = x.astype(preferred_element_type or x.dtype), tuple(map(tuple, contracting_dims))
    known = ((1,), (1,)), ((1,), (2,))
    _checks.require(dims in known, "grouped_dense", "contracting_dims", f"one of {known}", contracting_dims)
    fits = x.ndim == 2 and kernel.ndim == 3 and sizes.shape == kernel.shape[:1] and sizes.dtype.kind in "iu"
    expected = "[rows, in], [groups, in, out] and integers [groups]"
    _checks.require(fits, "grouped_dense", "x, kernel and group_sizes", expected, (x.shape, kernel.shape, sizes.shape))
    order = (0, 2, 1) if dims == known[0] else (0, 1, 2)
    if not kernel_axes:
        kernel_axes = [W_TP if axis == order[1] else None for axis in range(3)]
        if kernel_fsdp_info[0] is not None:
            kernel_axes[kernel_fsdp_info[1]] = kernel_fsdp_info[0]
    linear = _blocks.Linear(kernel.transpose(order), None, chosen(quantizer_set), _permuted(kernel_axes, order))
    placement = Placement(x, kernel)
    rows = placement.of(x, 0, BATCH)
    (_, outer, inner), gathered = linear.split(placement, [rows])
    rows = without(rows, outer + inner)

    request = _blocks.start("grouped_linear", placement, x)
    request.add("x", x, [rows, inner])
    request.add("weight", linear.kernel, [(), outer, inner], gathered=gathered)
    if (shards := placement.size(rows)) > 1:
        # Each device takes the part of each run that falls into its rows. Bad sizes stay bad, for the core to refuse.
        each, ends = len(x) // shards, jnp.pad(sizes.cumsum(), (1, 0))
        own = jnp.diff(jnp.clip(ends[None] - each * jnp.arange(shards)[:, None], 0, each))
        sizes = jnp.where((sizes < 0).any() | (ends[-1] > len(x)), -1, own)
    request.add("counts", sizes.astype(jnp.int32), [rows], merged=[sizes.ndim])
    if bias is not None:  # of the devices that share a sum, the first adds it
        terms = jnp.pad(jnp.asarray(bias)[None], [(0, placement.size(inner) - 1)] + [(0, 0)] * bias.ndim)
        request.add("bias", terms, [inner, (), outer], merged=[2])
    linear.quantizers._add_to(request, "", len(kernel))
    return request.run(Grouped(), Output("y", (len(x), linear.kernel.shape[1]), (rows, outer)))["y"]
