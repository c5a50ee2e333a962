"""One native call: layers add their arrays and recipes, and it runs on each device's share of them.

The core holds no collective, so they are here. An output is summed over the mesh axes that split the work but not the
output, and JAX sums the gradient of an input over those that do not split the input.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from octavo._spec.ops import CallSpec, OpSpec
from octavo._spec.settings import RecipeSpec
from octavo.jax import _jaxlib, _native, _scaling
from octavo.jax._native import Arrays, Op
from octavo.jax._placement import Names, Placement, without

Local = Callable[[Op, Arrays], Arrays]

_FORMAT_NAMES = {"e4m3": "f8_e4m3", "e5m2": "f8_e5m2", "e2m1": "f4_e2m1", "int8": "int8"}


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    split: tuple[Names, ...] = ()
    scattered: tuple[Names, ...] = ()  # axes of the sum whose devices each get a part of it
    alike: bool = False  # devices that do not split it have the same values, and not terms of a sum


class _Input(NamedTuple):
    name: str
    split: tuple[Names, ...]
    gathered: tuple[Names, ...]
    merged: tuple[int, ...]


class _Call(NamedTuple):
    op: Op
    local: Local
    inputs: tuple[_Input, ...]
    outputs: tuple[Output, ...]
    mesh: Any
    free: frozenset[str]
    explicit: frozenset[str]

    @property
    def names(self) -> Names:
        """The mesh axes that split the work."""
        return tuple(dict.fromkeys(name for given in self.inputs for names in given.split for name in names))


def _joined(major: Sequence[Names], minor: Sequence[Names]) -> list[Names]:
    return [first + second for first, second in itertools.zip_longest(major, minor, fillvalue=())]


def _spec(split: Sequence[Names]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in split))


def _prepared(call: _Call, given: _Input, array: Array, varying: frozenset[str]) -> Array:
    if _native.is_state(given.name):
        return _scaling.spread(array, tuple(sorted(varying - _jaxlib.varying(array))))
    array = _jaxlib.vary(array, varying)
    if given.name == "seed" and call.names:  # or every device would draw the same mask
        array = array + 4 * _jaxlib.vary(lax.axis_index(call.names).astype(array.dtype), varying)
    for axis, names in enumerate(given.gathered):
        array = lax.all_gather(array, names, axis=axis, tiled=True) if names else array
    sizes = iter(array.shape)
    shape = [math.prod(itertools.islice(sizes, count)) for count in given.merged]
    return array.reshape(*shape, *sizes) if shape else array


def _finished(call: _Call, output: Output, array: Array) -> Array:
    counts = [math.prod(call.mesh.shape[name] for name in names) for names in output.split]
    array = array.reshape([size // count for size, count in itertools.zip_longest(output.shape, counts, fillvalue=1)])
    for axis, names in enumerate(output.scattered):
        array = lax.psum_scatter(array, names, scatter_dimension=axis, tiled=True) if names else array
    summed = without(call.names, sum(output.split + output.scattered, ()))
    if summed and output.alike:
        bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")  # a maximum of floats may drop a NaN
        return lax.bitcast_convert_type(lax.pmax(bits, summed), array.dtype)
    return lax.psum(array, summed) if summed else array


def _run_locally(call: _Call, *arrays: Array) -> Arrays:
    varying = _jaxlib.varying(*arrays)
    inputs = {given.name: _prepared(call, given, x, varying) for given, x in zip(call.inputs, arrays, strict=True)}
    results = call.local(call.op, inputs)
    return {output.name: _finished(call, output, results[output.name]) for output in call.outputs} or results


def _run(call: _Call, *arrays: Array) -> Arrays:
    if call.mesh is None:
        return _run_locally(call, *arrays)
    splits = [_joined(given.split, given.gathered) for given in call.inputs]
    if call.explicit:
        automatic = set(call.free - call.explicit)
        typed = [_spec([without(names, automatic) for names in split]) for split in splits]
        arrays = tuple(map(_jaxlib.reshard, arrays, [NamedSharding(call.mesh, spec) for spec in typed]))
    specs = {output.name: _spec(_joined(output.split, output.scattered)) for output in call.outputs}
    local: Callable[..., Arrays] = functools.partial(_run_locally, call)
    if len(call.free) < len(call.mesh.axis_names):  # JAX cannot compile what a nested shard_map saves
        local = jax.checkpoint(local)
    results: Arrays = jax.shard_map(
        local,
        mesh=call.mesh,
        in_specs=tuple(map(_spec, splits)),
        out_specs=specs or PartitionSpec(),
        axis_names=call.free,
    )(*arrays)
    return results


@functools.cache
def _named_run(name: str) -> Callable[..., Arrays]:
    def run(call: _Call, *arrays: Array) -> Arrays:
        return _run(call, *arrays)

    run.__name__ = name
    return jax.jit(run, static_argnums=0)


class Request:
    """The inputs of one op, and what holds for all of its blocks. `label` names it in errors and profiles."""

    def __init__(self, label: str, placement: Placement, dtype: str = "") -> None:
        self.label = label
        self.placement = placement
        self.dtype = dtype
        self.recipe: RecipeSpec | None = None
        self.transposed_weights = False
        self.saved_names: tuple[str, ...] = ()  # for policies of `jax.checkpoint`
        self.output_names: tuple[str, ...] = ()
        self.refusal = ""  # why it cannot be differentiated
        self.local: Local = _native.call
        self.arrays: Arrays = {}
        self._inputs: dict[str, _Input] = {}

    def add(
        self,
        name: str,
        array: Array | None,
        split: Sequence[Names] = (),
        *,
        gathered: Sequence[Names] = (),
        merged: Sequence[int] = (),
    ) -> None:
        """Adds an input, unless it is None.

        The op takes it `split` over mesh axes. It is stored with a further split, which is `gathered` first. `merged`
        counts the axes that make up each of the first axes that the core sees.
        """
        if array is not None:
            self.arrays[name] = jnp.asarray(array)
            self._inputs[name] = _Input(name, tuple(split), tuple(gathered), tuple(merged))

    def add_recipe(self, layer: str, recipe: RecipeSpec) -> None:
        """That of one linear layer. Those of one call may differ only in their quantizers."""
        earlier = self.recipe.operands if self.recipe else ()
        self.recipe = recipe._replace(operands=(*earlier, recipe.of_layer("")._replace(name=layer)))

    def add_seed(self, key: Array | None) -> None:
        if key is not None:
            # Two int64 that are positive multiples of 4, as cuDNN's generator wants them.
            self.add("seed", jax.random.bits(key, (4,), jnp.uint32) >> 4 << 2)

    def run(self, spec: OpSpec, *outputs: Output) -> Arrays:
        """The results by name. Without `outputs` nothing may be split, and they come as the core shapes them."""
        placement = self.placement
        working = {name for given in self._inputs.values() for names in given.split for name in names}
        idle = set(placement.free - working)  # the devices along these all do the same

        def fitted(given: _Input) -> _Input:
            """Leaves to XLA what cannot be gathered here."""
            axes = zip(
                self.arrays[given.name].shape, given.gathered, (*given.split, *[()] * len(given.gathered)), strict=False
            )
            kept = (placement.dividing(without(names, idle), size // placement.size(own)) for size, names, own in axes)
            return given._replace(gathered=tuple(kept))

        inputs = tuple(map(fitted, self._inputs.values()))
        whole = CallSpec(spec, self.dtype, self.recipe, transposed_weights=self.transposed_weights)
        op = Op(whole, self.saved_names, self.output_names, self.refusal and f"{self.label}: {self.refusal}")
        call = _Call(op, self.local, inputs, outputs, placement.mesh, placement.free, placement.explicit)
        return _named_run(self._name())(call, *self.arrays.values())

    def _name(self) -> str:
        """For jaxprs and profiles, with the operands' formats: quantized arrays stay in the call, so no dtype shows."""
        layers = self.recipe.operands if self.recipe else ()
        formats = {spec.format for each in layers for spec in (each.input, each.weight, each.gradient) if spec}
        return "_".join([self.label, *(_FORMAT_NAMES[name] for name in sorted(formats))])
