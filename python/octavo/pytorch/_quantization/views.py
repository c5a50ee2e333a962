"""Views of a quantized tensor, and the ops that run on decoded values: those that read it, view it or write to it."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from octavo import _checks
from octavo.pytorch import _torch
from octavo.pytorch._quantization import decoded, masters, unrounded, writes

if TYPE_CHECKING:
    from octavo.pytorch._quantization.tensor import QuantizedTensor

_aten = torch.ops.aten


class Decodable(Tensor):
    """The base of a quantized tensor and of its views."""

    __torch_function__ = _torch.disabled_torch_function  # type: ignore[assignment]

    def _current(self) -> Tensor:
        """Its values as a plain tensor, to be read only."""
        raise NotImplementedError


_torch.refuse_as_data(Decodable)


def as_view_of(base: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view is an inference tensor only if its base is one, whatever the mode."""
    differs = base.is_inference() != torch.is_inference_mode_enabled()
    return torch.inference_mode(base.is_inference()) if differs else contextlib.nullcontext()


_mirrors = WeakTensorKeyDictionary()  # those that are alive, by their codes
_drawn = WeakTensorKeyDictionary()  # by the codes: how far `_TRUNCATED_NORMAL` has come, and its unrounded values


class _Mirror:
    """The decoded values that some views share. Each write to the codes renews them."""

    def __init__(self, base: "QuantizedTensor") -> None:
        self.base = base
        self.owner = base._with(base._parts())  # `.data =` may give the base other parts
        self.values = base._decode(base.dtype)
        self._version = self._present_version()
        _mirrors.setdefault(base._codes(), weakref.WeakSet()).add(self)

    def _present_version(self) -> int:
        return _torch.writes_to(self.owner._codes())

    def refresh(self) -> None:
        self.values.data.copy_(self.owner._decode(self.owner.dtype))
        self._version = self._present_version()

    def catch_up(self) -> None:
        """With writes to the parts themselves."""
        if self._version != self._present_version():
            self.refresh()


def follow_write(codes: Tensor) -> None:
    _drawn.pop(codes, None)
    for mirror in _mirrors.get(codes, ()):
        mirror.refresh()
        torch.autograd.graph.increment_version(mirror.base)  # its views share the count


class Snapshot:
    """The values of a state dict's entry. Unlike a mirror, they stay as they are until they are written."""

    def __init__(self, base: "QuantizedTensor", values: Tensor) -> None:
        self.owner = base._with(base._parts())
        self.values = values
        self._version = _torch.writes_to(self.owner._codes())

    def catch_up(self) -> None:
        pass

    def begin_write(self) -> None:
        """A write applies to what the weight is now."""
        if self._version != _torch.writes_to(self.owner._codes()):
            self.values.copy_(decoded.exact_values(self.owner))

    def end_write(self, kind: writes.Kind, averages: bool) -> None:
        """The values stay unrounded, so a load can pass through them in pieces, and an average can build up."""
        is_in_a_run = unrounded.values_of(self.owner) is not None
        exact = writes.exact_values(self.owner)
        is_update = kind is writes.Kind.ARITHMETIC and exact is not None
        if not is_update and (stored := decoded.restored(self.owner, self.values)) is not None:
            self.owner._assign(stored)
        else:
            precise = self.values.float() if is_in_a_run else None
            writes.write(self.owner, self.values, kind, exact, precise, averages=averages)
            if kind is writes.Kind.ARITHMETIC and (kept := unrounded.values_of(self.owner)) is not None:
                self.values.copy_(kept)
        self._version = _torch.writes_to(self.owner._codes())


def state_dict_entry(weight: "QuantizedTensor") -> Tensor:
    values = decoded.values_to_store(weight)
    return values if weight._is_traced() else View.of(Snapshot(weight, values), values)


def widen(entry: Any) -> None:
    """Lets a state dict's entry take FP32 values in place. Anything else is left alone."""
    if unlinked(entry) is not entry:
        entry._mirror.values = entry._mirror.values.float()
        entry._follow_widening()


def unlinked(tensor: Any) -> Any:
    """The plain tensor of a state dict's entry, through which no write reaches the weight. Anything else passes."""
    return tensor._current() if isinstance(tensor, View) and isinstance(tensor._mirror, Snapshot) else tensor


class View(Decodable):
    """A view of a quantized tensor. It has decoded values in real memory, and passes writes on to the codes."""

    _mirror: _Mirror | Snapshot
    _plain: Tensor

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """For Accelerate, which makes a parameter of a state dict's entry, and then calls its class to move it."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *arguments: object, requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def of(mirror: _Mirror | Snapshot, values: Tensor) -> Tensor:
        """`values` as a view, if they lie in the mirror."""
        if values.untyped_storage() is not mirror.values.untyped_storage():
            return values
        view = _torch.make_subclass(View, values)
        view._mirror, view._plain = mirror, values
        return view

    def _current(self) -> Tensor:
        self._mirror.catch_up()
        self._follow_widening()
        return self._plain

    def _follow_widening(self) -> None:
        """A load may fill one view of an entry, and pass another to `load_state_dict`."""
        whole = self._mirror.values
        if self._plain.untyped_storage() is not whole.untyped_storage() and self.dtype == self._mirror.owner.dtype:
            self.data = self._plain = whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _within(self, whole: Tensor) -> Tensor:
        """The same view of other decoded values."""
        typed = whole if self.dtype == self._mirror.owner.dtype else whole.flatten().view(self.dtype)
        return typed.as_strided(self.shape, self.stride(), self.storage_offset())

    def tolist(self) -> Any:
        return self._current().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to the array could not reach the codes."""
        array = self._current().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._current().clone().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._current().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._current())

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(op, args, kwargs or {})


_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv", "addmm", "addr", "addbmm", "index_add", "scatter_add"}
)
_UNPROMOTED_WRITES = frozenset(
    {"addmm", "addbmm", "baddbmm", "addmv", "index_add", "index_copy", "index_put", "index_reduce", "put"}
    | {"masked_scatter", "scatter", "scatter_add", "scatter_reduce"}
)
# These read no values. A master follows them as it is, and they leave the other codes alone.
_FILLS = frozenset({"fill", "zero", "masked_fill", "index_fill"})
# `trunc_normal_` of PyTorch 2.8. If its uniform values were rounded, some would be 1 and become infinite.
_TRUNCATED_NORMAL = ("uniform", "erfinv", "mul", "add", "clamp")


def _run(op: Any, args: Sequence[Any], kwargs: dict[str, Any], values: Callable[[Tensor], Tensor]) -> Any:
    return op(*_torch.pytree.tree_map_only(Tensor, values, args), **_torch.pytree.tree_map_only(Tensor, values, kwargs))


def _is_wide_entry(tensor: object) -> bool:
    """Whether it is a state dict's entry that holds a narrower weight in FP32."""
    if not (isinstance(tensor, View) and isinstance(tensor._mirror, Snapshot)):
        return False
    return tensor._current().dtype == torch.float32 != tensor._mirror.owner.dtype


def _in_dtype(operand: Any, dtype: torch.dtype) -> Any:
    if not (isinstance(operand, Tensor) and operand.is_floating_point()) or operand.dtype == dtype:
        return operand
    return (operand._current() if isinstance(operand, Decodable) else operand).to(dtype)


def _lerp_operands(start: Tensor, *others: Any) -> tuple[Any, ...]:
    """A scalar weight needs no cast, and would lose by one."""
    if not any(map(_is_wide_entry, (start, *others))):
        return start, *others
    return start, *(_in_dtype(each, start.dtype) if getattr(each, "ndim", 0) else each for each in others)


def _with_matching_dtypes(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A wide entry goes with operands of its weight's dtype, also in the ops that promote none."""
    name = _plain_name(op)
    if name == "lerp" and isinstance(args[0], Tensor):
        return _lerp_operands(*args)
    if name == "lerp":
        lists = [each for each in args if isinstance(each, (list, tuple))]
        rows = [_lerp_operands(*each) for each in zip(*lists, strict=True)]
        return *map(list, zip(*rows, strict=True)), *args[len(lists) :]
    if name in _UNPROMOTED_WRITES and _is_wide_entry(args[0]):
        return [_in_dtype(each, torch.float32) for each in args]
    return args


def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = _with_matching_dtypes(op, args)
    first = args[0] if args else None
    if torch.Tag.inplace_view in op.tags:
        if not isinstance(first, View) or op.overloadpacket in (_aten.set_, _aten.resize_, _aten.resize_as_):
            raise NotImplementedError(f"QuantizedTensor: {op} would change its shape or storage; dequantize it first")
        first.data = op(first._plain, *args[1:], **kwargs)
        return first
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name in _torch.written_arguments(op)]
    if op.namespace == "c10d" and _torch.op_name(op).endswith("_"):  # their schemas do not say that they write
        written = [first]
    written = _torch.pytree.tree_leaves(written)
    if any(isinstance(each, Decodable) for each in written):
        return _write_through_snapshots(op, args, kwargs, written)
    if op.is_view and isinstance(first, Decodable) and not _owner(first)._is_traced():
        with as_view_of(first):
            mirror = first._mirror if isinstance(first, View) else _Mirror(_owner(first))
            values = first._current() if isinstance(first, View) else mirror.values
            return _torch.pytree.tree_map_only(
                Tensor, lambda each: View.of(mirror, each), op(values, *args[1:], **kwargs)
            )
    return _run(op, args, kwargs, lambda tensor: tensor._current() if isinstance(tensor, Decodable) else tensor)


def _owner(tensor: Tensor) -> "QuantizedTensor":
    return tensor._mirror.owner if isinstance(tensor, View) else cast("QuantizedTensor", tensor)


def _kind_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], reads_itself: bool) -> writes.Kind:
    name = _plain_name(op)
    accumulates = name == "index_put" and bool(args[3] if len(args) > 3 else kwargs.get("accumulate"))
    if reads_itself and (name in _ARITHMETIC or name.startswith("fused_") or accumulates):
        return writes.Kind.ARITHMETIC
    return writes.Kind.COPY if name in ("copy", "index_put", "index_copy") or not reads_itself else writes.Kind.OTHER


def _averages(op: Any, kind: writes.Kind) -> bool:
    return kind is writes.Kind.ARITHMETIC and _plain_name(op) == "lerp"


def _plain_name(op: Any) -> str:
    return _torch.op_name(op).removeprefix("_foreach_").strip("_")


def _communicate(
    op: Any, owners: dict[int, "QuantizedTensor"], wholes: dict[int, Tensor], run: Callable[[dict[int, Tensor]], Any]
) -> Any:
    """What arrives shall give every rank the same weight, so it owes nothing to what a rank's host has kept."""
    before = {key: values.clone() for key, values in wholes.items()}
    result = run(wholes)
    work = torch.distributed.Work.unbox(_torch.pytree.tree_leaves(result)[-1])
    if work is not None:  # NCCL gives none for a call that is ordered on the stream
        work.wait()
    for key, owner in owners.items():
        if owner._is_capturing():
            owner._assign(wholes[key])
        elif torch.equal(wholes[key], before[key]):
            owner._count_write()
        elif unrounded.are_marked(wholes[key]):
            owner._assign(unrounded.quantized(owner, wholes[key]))
        else:
            owner._inherit(None)
            writes.write(owner, wholes[key], writes.Kind.OTHER, None)
    return result


def _write_through_snapshots(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    """An op that writes to other decodable tensors goes on to `_write`, and reads snapshots as plain tensors."""

    def snapshots_of(tensors: object) -> list[Snapshot]:
        mirrors = [each._mirror for each in _torch.pytree.tree_leaves(tensors) if isinstance(each, View)]
        return [each for each in dict.fromkeys(mirrors) if isinstance(each, Snapshot)]

    snapshots, others = snapshots_of(written), [unlinked(each) for each in written]
    kind = _kind_of(op, args, kwargs, not set(snapshots).isdisjoint(snapshots_of(args)))
    for snapshot in snapshots:
        snapshot.begin_write()
    args, kwargs = _torch.pytree.tree_map_only(View, unlinked, (args, kwargs))
    result = _write(op, args, kwargs, others)
    for snapshot in snapshots:
        snapshot.end_write(kind, _averages(op, kind))
    return result


def _widened(tensor: Tensor, copy: bool) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=copy)


def _write(op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    """Runs an op on decoded values, and quantizes again those that it wrote."""
    name = _plain_name(op)
    owners = {id(_owner(each)._codes()): _owner(each) for each in written if isinstance(each, Decodable)}

    def key_of(tensor: object) -> int | None:
        return id(_owner(tensor)._codes()) if isinstance(tensor, Decodable) else None

    def run(wholes: dict[int, Tensor], other: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
        def values(tensor: Tensor) -> Tensor:
            if (key := key_of(tensor)) is None or key not in wholes:
                return other(tensor._current() if isinstance(tensor, Decodable) else tensor)
            return tensor._within(wholes[key]) if isinstance(tensor, View) else wholes[key]

        return _run(op, args, kwargs, values)

    kind = _kind_of(op, args, kwargs, any(key_of(each) in owners for each in _torch.pytree.tree_leaves(args)))
    drawn = {key: _drawn.pop(owner._codes(), (0, None)) for key, owner in owners.items()}
    drawn = {key: each for key, each in drawn.items() if _TRUNCATED_NORMAL[each[0]] == name}
    direct = {key: values for key, (_, values) in drawn.items() if values is not None}
    if kind is writes.Kind.ARITHMETIC:
        direct |= {key: master for key, each in owners.items() if (master := masters.master_of(each)) is not None}
    wholes = {key: direct[key] if key in direct else owner._current() for key, owner in owners.items()}
    if op.namespace == "c10d":
        if name == "broadcast" and all(each.dtype == torch.float32 and not isinstance(each, View) for each in written):
            wholes = {key: decoded.exact_values(owner) for key, owner in owners.items()}
        return _communicate(op, owners, wholes, run)

    exact = {key: writes.exact_values(owner) for key, owner in owners.items() if key not in direct}
    precise: dict[int, Tensor] = {}
    # A list of a model's parameters has plain ones too, and the run in FP32 writes to copies of those.
    plain = {id(each) for each in written if not key_of(each)} if _torch.op_name(op).startswith("_foreach_") else set()
    written = [each for each in written if id(each) not in plain]
    repeatable = not direct and all(key_of(each) and each.dtype == _owner(each).dtype for each in written)
    repeatable &= op.namespace == "aten" and name not in _FILLS and torch.Tag.nondeterministic_seeded not in op.tags
    is_narrow = kind is writes.Kind.ARITHMETIC and any(each.itemsize < 4 for each in written)
    if repeatable and kind is not writes.Kind.COPY and (is_narrow or any(each is not None for each in exact.values())):
        precise = {
            key: owners[key]._decode(torch.float32) if each is None else each.clone() for key, each in exact.items()
        }
        run(precise, lambda each: _widened(each, id(each) in plain))
    result = run(wholes)
    for key, owner in owners.items():
        _checks.require(wholes[key].shape == owner.shape, owner, "the result's shape", "its own", wholes[key].shape)
    for key, owner in owners.items():
        if key in direct:
            owner._assign(wholes[key])
        else:
            writes.write(owner, wholes[key], kind, exact[key], precise.get(key), averages=_averages(op, kind))
        if key in drawn and name != _TRUNCATED_NORMAL[-1]:
            _drawn.clear()  # most draws end here, and only one shall hold memory
            _drawn[owner._codes()] = drawn[key][0] + 1, wholes[key]
    return result
