"""One op of the core on one device, as a differentiable JAX function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from octavo import _core, _emulation
from octavo._spec.ops import CallSpec
from octavo._spec.text import option_text
from octavo.jax import _jaxlib

FORWARD, BACKWARD = range(2)
INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT, SAVED, WORKSPACE = range(6)
_CPU, _CUDA = 1, 2  # DLPack's numbers, like the type codes
_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_INT64 = (0, 64)

Arrays = dict[str, Array]


def _dlpack(dtype: Any) -> tuple[int, int]:
    dtype = np.dtype(dtype)
    return _CODES.get(dtype.name, _KINDS.get(dtype.kind, 3)), 8 * dtype.itemsize


_DTYPES = {_dlpack(name): np.dtype(name) for name in ("float32", "float16", "int8", "uint8", "bool", "int32", *_CODES)}


def is_state(name: str) -> bool:
    """Whether an input is a `scaling`, whose gradient stands for the amaxes that both passes record."""
    return name.rpartition(".")[2] == "scaling"


class Op(NamedTuple):
    call: CallSpec
    saved_names: tuple[str, ...] = ()  # by which policies of `jax.checkpoint` know what is saved
    output_names: tuple[str, ...] = ()
    refusal: str = ""  # the error if it is differentiated
    before_backward: Callable[[Arrays, Arrays], Arrays] | None = None  # new inputs, from these and the gradients


class _Input(NamedTuple):
    name: str
    dtype: tuple[int, int]
    shape: tuple[int, ...]
    wanted: bool


class _Port(NamedTuple):
    name: str
    role: int
    number: int
    kind: jax.ShapeDtypeStruct
    written: bool


def _devices() -> tuple[tuple[int, int], ...]:
    """Where a program that is traced now may run. Only its lowering will tell, which is too late for shapes."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = jax.default_backend() if default is None else getattr(default, "platform", default)
    if platform not in ("gpu", "cuda"):
        return ((_CPU, 0),)
    return (_CUDA, jax.local_devices(backend="cuda")[0].local_hardware_id), (_CPU, 0)


@jax.tree_util.register_static
class Plan:
    """The ports of both passes, with enough of them, and enough bytes to save, for each of the devices."""

    def __init__(self, op: str, options: str, inputs: tuple[_Input, ...], devices: tuple[tuple[int, int], ...]) -> None:
        self.inputs, self._op, self._options, self._devices = inputs, op, options, devices
        self.ports: list[dict[tuple[int, int], _Port]] = [{}, {}]
        names, wanted = tuple(given.name for given in inputs), tuple(given.wanted for given in inputs)
        for device in devices:
            tensors = [(*device, *dtype, shape, _strides(shape)) for _, dtype, shape, _ in inputs]
            plan = _core.plan(op, options, names, None, tensors, wanted)
            if device[0] == _CUDA:
                _emulation.announce(plan)
            for pass_, ports in enumerate(self.ports):
                for name, role, number, dtype, shape, _, _, written in _core.ports(plan, pass_):
                    known = ports.get((role, number))
                    if role == SAVED:  # JAX 0.11's compiler crashes on an empty array that enters a shard_map
                        shape = [max(shape[0], 1)]
                    if known is None or (role == SAVED and shape[0] > known.kind.shape[0]):
                        kind = jax.ShapeDtypeStruct(shape, _DTYPES.get(dtype, np.dtype("uint32")))
                        ports[role, number] = _Port(name, role, number, kind, written)
        self._head = f"{op}\n{options}\n"
        self._described = " ".join(
            " ".join(map(str, (name, *dtype, int(wanted), len(shape), *shape))) for name, dtype, shape, wanted in inputs
        )

    def wanting(self, names: Sequence[str]) -> "Plan":
        """The same call with the gradients of these inputs."""
        inputs = tuple(given._replace(wanted=given.name in names) for given in self.inputs)
        return _cached_plan(self._op, self._options, inputs, self._devices)

    def of(self, pass_: int, role: int) -> list[_Port]:
        return [port for port in self.ports[pass_].values() if port.role == role]

    def run(self, pass_: int, given: Mapping[int, Arrays]) -> dict[int, Arrays]:
        """Arrays go in and come out by role and name. An input that the pass updates comes out as well."""
        ports = list(self.ports[pass_].values())
        read = [port for port in ports if port.role in given]
        updated = [port for port in read if port.role == INPUT and port.written]
        results = updated + [port for port in ports if port.role not in given]
        table = " ".join(f"{port.role} {port.number}" for port in read + results)
        operands = [given[port.role][port.name] for port in read]
        names = _jaxlib.varying(*operands)
        call = jax.ffi.ffi_call(
            _jaxlib.TARGET,
            [port.kind for port in results],
            vmap_method="sequential",
            input_output_aliases={read.index(port): place for place, port in enumerate(updated)},
        )
        request = f"{self._head}{pass_} {len(self.inputs)} {self._described} {table}"
        made: dict[int, Arrays] = {role: {} for role in range(WORKSPACE + 1)}
        for port, array in zip(
            results, call(*(_jaxlib.vary(x, names) for x in operands), request=request), strict=True
        ):
            made[port.role][port.name] = _jaxlib.vary(array, names)
        return made


def has_weights(request: str) -> bool:
    """Whether the text that `Plan.run` gives to XLA lists a weight among the inputs."""
    return any(word.rpartition(".")[2] == "weight" for word in request.rpartition("\n")[2].split())


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


_cached_plan = functools.lru_cache(maxsize=1024)(Plan)


def plan(op: Op, inputs: Arrays, wanted: Sequence[str] = ()) -> Plan:
    # A seed comes as four uint32, since JAX has no int64 by default.
    described = tuple(
        _Input(name, *((_INT64, (2,)) if name == "seed" else (_dlpack(x.dtype), x.shape)), name in wanted)
        for name, x in inputs.items()
    )
    return _cached_plan(op.call.op, option_text(op.call), described, _devices())


def update(op: Op, inputs: Arrays) -> Arrays:
    """The inputs that an op changes, as they are afterwards."""
    return plan(op, inputs).run(FORWARD, {INPUT: inputs})[INPUT]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call(op: Op, inputs: Arrays) -> Arrays:
    return plan(op, inputs).run(FORWARD, {INPUT: inputs})[OUTPUT]


class _Residuals(NamedTuple):
    """What the backward pass gets. Its tree, and which leaves are inputs, must not depend on the gradients wanted.

    If one traced call is differentiated by several sets of inputs, JAX keeps a forward pass for each, but only the
    latest tree. So shapes tell the set, and `jit` prunes the leaves that the backward pass leaves unread.
    """

    planned: Plan  # for any of those sets
    moved: Arrays  # for each input an array of length 2 if it is differentiated, or else 1
    inputs: Arrays
    updated: Arrays
    outputs: Arrays
    saved: Arrays


def _forward(op: Op, primals: dict[str, Any]) -> tuple[Arrays, _Residuals]:
    if op.refusal:
        raise ValueError(op.refusal)
    inputs = {name: primal.value for name, primal in primals.items()}
    moved = [name for name, x in primals.items() if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)]
    planned = plan(op, inputs, [name for name in moved if not is_state(name)])
    made = planned.run(FORWARD, {INPUT: inputs})
    # Updated inputs count as saved, or the pass would run again for its amaxes alone.
    for role, tags in (SAVED, op.saved_names), (INPUT, op.saved_names), (OUTPUT, op.output_names):
        made[role] = {name: functools.reduce(checkpoint_name, tags, array) for name, array in made[role].items()}
    marks = {name: jnp.zeros(1 + (name in moved), bool) for name in inputs}
    needed = {port.name for port in planned.of(BACKWARD, OUTPUT)}
    outputs = {name: y if name in needed else jnp.zeros(1, bool) for name, y in made[OUTPUT].items()}
    return made[OUTPUT], _Residuals(planned, marks, inputs, made[INPUT], outputs, made[SAVED])


def without_nan(sizes: Array) -> Array:
    """For a maximum, which across devices may pass over NaN. Infinity marks an overflow just as well."""
    return jnp.where(jnp.isnan(sizes), jnp.inf, sizes)


@jax.custom_batching.custom_vmap
def _recorded(state: Array, amaxes: Array) -> Array:
    """`amaxes`. Under `vmap` it is their maximum if the state is shared, where JAX would take their sum."""
    return amaxes


@_recorded.def_vmap
def _recorded_in_batch(size: int, batched: Sequence[bool], state: Array, amaxes: Array) -> tuple[Array, bool]:
    if batched[0]:
        return _recorded(state, amaxes), batched[1]
    return _recorded(state, without_nan(amaxes).max(0, initial=0) if batched[1] else amaxes), False


def _backward(op: Op, kept: _Residuals, cotangents: dict[str, Any]) -> tuple[dict[str, Array | None]]:
    moved = [name for name, mark in kept.moved.items() if len(mark) == 2]
    planned = kept.planned.wanting([name for name in moved if not is_state(name)])
    gradients = {
        name: jnp.zeros(given.shape, given.dtype) if isinstance(given, SymbolicZero) else given
        for name, given in cotangents.items()
    }
    needed = {port.name for port in planned.of(BACKWARD, INPUT)} | set(filter(is_state, kept.inputs))
    inputs = {name: array for name, array in (kept.inputs | kept.updated).items() if name in needed}
    inputs |= op.before_backward(inputs, gradients) if op.before_backward else {}
    # Zeros and not None, since JAX 0.6 wants the same tree from each call.
    results: dict[str, Array | None] = {
        name: jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else None for name, x in kept.inputs.items()
    }
    if planned.of(BACKWARD, INPUT_GRADIENT):
        made = planned.run(
            BACKWARD, {INPUT: inputs, OUTPUT: kept.outputs, SAVED: kept.saved, OUTPUT_GRADIENT: gradients}
        )
        inputs |= made[INPUT]
        results |= made[INPUT_GRADIENT]
    return (results | {name: _recorded(kept.inputs[name], inputs[name]) for name in filter(is_state, moved)},)


_call.defvjp(_forward, _backward, symbolic_zeros=True)


def call(op: Op, inputs: Arrays) -> Arrays:
    """The outputs by name. Inside `shard_map`, all inputs must differ along the same axes."""
    return _call(op, inputs)
