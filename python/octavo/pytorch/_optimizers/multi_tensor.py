"""Runs the op `update` on lists of tensors, and offers Transformer Engine's `multi_tensor_*` functions."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.optimizers import L2Norm, Update
from octavo.pytorch._bridge import native
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._torch import is_dtensor

Entry = dict[str, Tensor]  # plain tensors by the op's names, such as "gradient" or "first.scale_inv"
Settings = Mapping[str, float | Tensor | None]

_Result = TypeVar("_Result")
_LARGEST_BATCH = 32
_SCALE, _L2_NORM = Update("scale"), L2Norm()

_ARGUMENTS = """
chunk_size: No effect. `multi_tensor_applier` passes it for you.
noop_flag: A tensor of one int32, on the tensors' device. It is set to 1 if the norm of the tensors is not
    finite, and is otherwise left as it is.
tensor_lists: A list that holds one list of tensors.
per_tensor: Whether to give each tensor's own norm too.
"""


def _scalar(name: str, value: float | Tensor, device: torch.device) -> Tensor:
    """On the device, so that a schedule needs no new plan. Unlike a copy, a fill does not wait and can be captured."""
    dtype = torch.int32 if name in ("step", "overflow") else torch.float32
    if isinstance(value, Tensor):
        if value.device.type != "cpu" or device.type == "cpu":
            return (value.full_tensor() if is_dtensor(value) else value).detach().to(device, dtype).reshape(1)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"update: a tensor for {name} must be on {device} to be captured, got one on the CPU")
        value = value.item()
    return torch.full((1,), value, dtype=dtype, device=device)


def scalars_of(settings: Settings, device: torch.device) -> dict[str, Tensor]:
    return {name: _scalar(name, value, device) for name, value in settings.items() if value is not None}


@functools.lru_cache(maxsize=16384)
def _numbered(names: tuple[str, ...], number: int) -> list[str]:
    return [name.replace(".", f".{number}.") if "." in name else f"{name}.{number}" for name in names]


class PlanBudget:
    """Which lists of tensors get a plan for the whole list, as is fastest.

    Such a plan is large, and the lists can differ in every step, as with idle experts. So only the first few do.
    """

    def __init__(self, lists: int) -> None:
        self._lists = lists
        self._admitted: set[int] = set()

    def admits(self, key: Hashable) -> bool:
        digest = hash(key)
        if len(self._admitted) < self._lists:
            self._admitted.add(digest)
        return digest in self._admitted


_function_plans = PlanBudget(32)  # of the `multi_tensor_*` functions


def _alike(entries: Sequence[Entry]) -> Iterator[list[int]]:
    """The entries' numbers in batches of one layout and a power of two in size, which need few plans in all."""
    by_layout: dict[Hashable, list[int]] = {}
    for number, entry in enumerate(entries):
        shape = next(iter(entry.values())).shape
        by_layout.setdefault((shape, *entry, *[tensor.dtype for tensor in entry.values()]), []).append(number)
    for numbers in by_layout.values():
        while numbers:
            size = min(1 << (len(numbers).bit_length() - 1), _LARGEST_BATCH)
            yield numbers[:size]
            del numbers[:size]


def update(spec: Update, settings: Settings, entries: Iterable[Entry], one_plan: bool) -> None:
    by_device: dict[torch.device, list[Entry]] = {}
    for entry in entries:
        by_device.setdefault(entry["gradient"].device, []).append(entry)
    for device, found in by_device.items():
        scalars = scalars_of(settings, device)
        for batch in [found] if one_plan else ([found[number] for number in numbers] for numbers in _alike(found)):
            _update_batch(spec, scalars, batch)


def numbered(entries: Iterable[Entry]) -> dict[str, Tensor]:
    """As an op's inputs."""
    inputs: dict[str, Tensor] = {}
    for number, entry in enumerate(entries):
        inputs.update(zip(_numbered(tuple(entry), number), entry.values(), strict=True))
    return inputs


def _update_batch(spec: Update, scalars: dict[str, Tensor], batch: list[Entry]) -> None:
    inputs = numbered(batch)
    strided = {name: tensor for name, tensor in inputs.items() if not tensor.is_contiguous()}
    inputs |= {name: tensor.contiguous() for name, tensor in strided.items()}
    native.run_spec(spec, inputs | scalars)
    for name, tensor in strided.items():
        if not name.startswith("gradient"):
            tensor.copy_(inputs[name])


def _l2_norm(tensors: Iterable[Tensor]) -> list[Tensor]:
    return native.run_spec(_L2_NORM, {f"x.{number}": x for number, x in enumerate(tensors)})


def _read_lists(owner: str, flag: Tensor, lists: Sequence[Sequence[Tensor]], count: int) -> None:
    lengths = [len(tensors) for tensors in lists]
    fits = len(lengths) == count and len(set(lengths)) == 1
    _checks.require(fits, owner, "the lengths of tensor_lists", f"{count} equal numbers", lengths)
    is_flag = isinstance(flag, Tensor) and flag.dtype is torch.int32 and flag.numel() == 1
    _checks.require(is_flag, owner, "the flag", "a tensor of one int32", flag)
    for tensors in lists:
        for tensor in tensors:
            if isinstance(tensor, QuantizedTensor) or is_dtensor(tensor):
                raise TypeError(f"{owner}: tensor_lists must hold plain tensors, got a {type(tensor).__name__}")
            _checks.require(tensor.device == flag.device, owner, "each tensor", f"on {flag.device}", tensor.device)


@torch.no_grad()
@with_arguments(_ARGUMENTS)
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Sequence[Tensor]], scale: float | Tensor
) -> None:
    """Multiplies many tensors by one number: `outputs[i] = inputs[i] * scale`.

    `multi_tensor_scale_tensor` is the same function.

    Args:
        {chunk_size}
        noop_flag: A tensor of one int32, on the tensors' device. It is set to 1 if an input is not finite, and is
            otherwise left as it is.
        tensor_lists: The two lists `[inputs, outputs]`, of one length. The outputs are written in place, and may be the
            inputs.
        scale: A number, or a tensor of one.

    Example:
        ```python
        from octavo.pytorch.optimizers import multi_tensor_applier, multi_tensor_scale

        gradients, overflow = [torch.ones(2), torch.ones(3)], torch.zeros(1, dtype=torch.int32)
        multi_tensor_applier(multi_tensor_scale, overflow, [gradients, gradients], 0.5)
        assert gradients[0].tolist() == [0.5, 0.5] and not overflow
        ```
    """
    _read_lists("multi_tensor_scale", noop_flag, tensor_lists, 2)
    entries = [{"gradient": source, "param": target} for source, target in zip(*tensor_lists, strict=True)]
    one_plan = _function_plans.admits(tuple(tensor.shape for tensor in tensor_lists[0]))
    update(_SCALE, {"gain": scale, "overflow": noop_flag}, entries, one_plan)
    torch.autograd.graph.increment_version(tensor_lists[1])


multi_tensor_scale_tensor = multi_tensor_scale


@torch.no_grad()
@with_arguments(_ARGUMENTS)
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Sequence[Tensor]], per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The L2 norm of many tensors together. The squares are summed in FP64.

    Args:
        {chunk_size, noop_flag, tensor_lists, per_tensor}

    Returns:
        A pair of FP32 tensors. The first is the norm of all, [1]. The second has the norm of each tensor, or is empty
        without `per_tensor`.

    Example:
        ```python
        from octavo.pytorch.optimizers import multi_tensor_applier, multi_tensor_l2norm

        gradients, overflow = [torch.ones(9), torch.ones(16)], torch.zeros(1, dtype=torch.int32)
        norm, norms = multi_tensor_applier(multi_tensor_l2norm, overflow, [gradients], True)
        assert norm.tolist() == [5] and norms.tolist() == [3, 4]
        ```
    """
    _read_lists("multi_tensor_l2norm", noop_flag, tensor_lists, 1)
    tensors = tensor_lists[0] or [torch.empty(0, device=noop_flag.device)]
    if _function_plans.admits(tuple(tensor.shape for tensor in tensors)):
        norm, norms = _l2_norm(tensors)
    else:
        each: dict[int, Tensor] = {}
        for numbers in _alike([{"x": x} for x in tensors]):
            each.update(zip(numbers, _l2_norm(tensors[number] for number in numbers)[1].unbind(), strict=True))
        norms = torch.stack([each[number] for number in range(len(tensors))])
        norm = _l2_norm([norms])[1]
    noop_flag.masked_fill_(~norm[0].isfinite(), 1)
    return norm, norms[: len(tensor_lists[0]) if per_tensor else 0]


@with_arguments(_ARGUMENTS)
def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    inv_scale: Tensor,
    per_tensor: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The L2 norms that tensors would have after multiplying by `inv_scale`. The tensors stay as they are.

    Args:
        {chunk_size, noop_flag, tensor_lists}
        inv_scale: A tensor of one number, such as the inverse of a loss scale.
        {per_tensor}

    Returns:
        The pair that `multi_tensor_l2norm` gives, times the magnitude of `inv_scale`.

    Example:
        ```python
        from octavo.pytorch.optimizers import multi_tensor_applier, multi_tensor_unscale_l2norm

        gradients, overflow = [torch.ones(16)], torch.zeros(1, dtype=torch.int32)
        norm, _ = multi_tensor_applier(multi_tensor_unscale_l2norm, overflow, [gradients], torch.tensor([0.5]))
        assert norm.tolist() == [2]
        ```
    """
    norm, norms = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    return norm * inv_scale.abs(), norms * inv_scale.abs()


class MultiTensorApply:
    """Calls the `multi_tensor_*` functions in Transformer Engine's manner. `multi_tensor_applier` is one, ready made.

    Args:
        chunk_size: What it passes to a function as the first argument. It has no effect on Octavo's.

    Example:
        ```python
        applier, overflow = te.optimizers.MultiTensorApply(2048), torch.zeros(1, dtype=torch.int32)
        applier(te.optimizers.multi_tensor_l2norm, overflow, [[torch.tensor([float("inf")])]])
        assert overflow.item() == 1
        ```
    """

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., _Result], noop_flag_buffer: Tensor, tensor_lists: Sequence[Sequence[Tensor]], *args: Any
    ) -> _Result:
        """Calls `op(chunk_size, noop_flag_buffer, tensor_lists, *args)`.

        Args:
            op: One of the `multi_tensor_*` functions.
            noop_flag_buffer: A tensor of one int32, which the function sets to 1 if it meets something that is not
                finite.
            tensor_lists: The lists of tensors that the function takes.
            *args: Its further arguments.

        Returns:
            What the function returns.
        """
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)
