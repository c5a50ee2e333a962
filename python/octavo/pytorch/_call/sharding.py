"""What tensor, sequence and context parallelism add to a module and to its calls. The core does the rest."""

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo import _checks
from octavo.pytorch._collectives import Group, all_max
from octavo.pytorch._sharded_matrices import is_dtensor, local

if TYPE_CHECKING:
    from octavo.pytorch._request import Request

_ATTENTION_DROPOUTS = ("attention_dropout", "cross.attention_dropout")
# Steps between the seeds of ranks and of a ring's pieces. They keep a seed's words multiples of 4.
_TENSOR_STEP, _CONTEXT_STEP, _PIECE_STEP = 4 << 8, 4 << 24, 4 << 40


class Cut(NamedTuple):
    """How tensor parallelism cuts a parameter: along `axis`, each of its consecutive sections into equal parts."""

    axis: int
    sections: tuple[int, ...]  # as large as a rank has them


class Shard(NamedTuple):
    """Where a rank's values of a parameter lie in the whole: a box for each section that it has some of."""

    whole: list[int]
    boxes: list[tuple[list[int], list[int], list[int]]]  # the corner in the rank's tensor, that in the whole, the size

    @staticmethod
    def of(parameter: Tensor, cut: Cut | None, group: Group | None) -> "Shard":
        size, corner = list(parameter.shape), [0] * parameter.dim()
        if is_dtensor(parameter):
            (chunk,) = parameter.__create_chunk_list__()
            size, corner = list(chunk.sizes), list(chunk.offsets)
        whole = list(parameter.shape)
        if cut is None or group is None:
            return Shard(whole, [([0] * len(size), corner, size)] if 0 not in size else [])

        def along(values: list[int], value: int) -> list[int]:
            return [*values[: cut.axis], value, *values[cut.axis + 1 :]]

        boxes, start, first = [], 0, corner[cut.axis]
        for section in cut.sections:
            low, high = max(start, first), min(start + section, first + size[cut.axis])
            if low < high and 0 not in size:
                place = start * group.ranks + section * group.rank + low - start
                boxes.append((along([0] * len(size), low - first), along(corner, place), along(size, high - low)))
            start += section
        return Shard(along(whole, whole[cut.axis] * group.ranks), boxes)

    def views(self, own: Tensor) -> Iterator[tuple[Tensor, list[int]]]:
        """Each box of a tensor that is laid out like the parameter, and its corner in the whole."""
        for here, there, size in self.boxes:
            yield box(local(own).detach(), here, size), there


def box(tensor: Tensor, corner: list[int], size: Any) -> Tensor:
    return tensor[tuple(slice(start, start + count) for start, count in zip(corner, size, strict=True))]


class TensorSplit:
    """A module's place in tensor parallelism. Its group may come after construction."""

    def __init__(self, ranks: int, sequence_parallel: bool, group: Group | None) -> None:
        self.ranks = ranks
        self.sequence_parallel = sequence_parallel
        self.group = group
        self.cuts: dict[str, Cut] = {}

    def share(self, owner: object, argument: str, size: int) -> int:
        _checks.require(
            size % self.ranks == 0, owner, argument, f"a multiple of the {self.ranks} ranks of tp_group", size
        )
        return size // self.ranks

    def require_group(self) -> Group:
        if self.group is None:
            raise RuntimeError(f"tp_size is {self.ranks}, but there is no group: call set_tensor_parallel_group first")
        return self.group

    def add_to(self, request: "Request", prefix: str, mode: str) -> None:
        """For the linear layer of this prefix, which is split by "column" or by "row"."""
        spread = Spread.of(request)
        group = self.require_group()
        if not spread.has_linear:
            spread.has_linear = True
            spread.tensor, spread.sequence_parallel = group, self.sequence_parallel
            request.options.append(f"{group.options('tensor_parallel')} sequence_parallel={self.sequence_parallel:d}")
        _checks.require(spread.tensor == group, request.op, "tp_group", "the same in all parts of a layer", group)
        request.options.append(f"{prefix}split={mode}")
        if mode == "row":
            spread.row_biases.append(prefix + "bias")


def initialize(
    weight: Tensor, split: TensorSplit | None, name: str, tracked: bool, fill: Callable[[Tensor], object]
) -> None:
    """Every rank draws the whole weight and keeps its part, so that one seed gives one model on any number of ranks.

    A tracker's stream is meant to differ between the ranks of tensor parallelism, so with one each draws its own share.
    """
    cut = None if split is None or tracked else split.cuts.get(name)
    if split and cut and split.group is None:
        message = "with neither tp_group nor get_rng_state_tracker, ranks that share a seed get equal parts of a weight"
        warnings.warn(message, stacklevel=2)
    if not is_dtensor(weight) and not (split and cut and split.group):
        fill(weight)
        return
    shard = Shard.of(weight, cut, split.group if split else None)
    whole = torch.empty(shard.whole, dtype=weight.dtype, device=weight.device)
    fill(whole)
    for view, corner in shard.views(weight):
        view.copy_(box(whole, corner, view.shape))


class ContextSplit(NamedTuple):
    """An attention's place in context parallelism."""

    group: Group
    exchange: str

    def add_to(self, request: "Request") -> None:
        Spread.of(request).context = self
        request.options.append(f"{self.group.options('context_parallel')} context_parallel.exchange={self.exchange}")


class _SumGradients(torch.autograd.Function):
    """Passes on tensors that all ranks share, and sums their gradients in one collective."""

    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=ctx.group.process_group)
        sums = flat.split([gradient.numel() for gradient in gradients])
        return None, *[total.view_as(gradient) for total, gradient in zip(sums, gradients, strict=True)]


def sum_gradients(group: Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stand-ins for those of the tensors whose gradients Octavo sums. `sequence_parallel` leaves one to the caller."""
    ours = {name: x for name, x in tensors.items() if x.requires_grad and not getattr(x, "sequence_parallel", False)}
    if not ours or not torch.is_grad_enabled():
        return {}
    return dict(zip(ours, _SumGradients.apply(group, *ours.values()), strict=True))


def gathered(group: Group, own: Tensor) -> Tensor:
    """The tensors of all ranks, joined along the first axis."""
    whole = own.new_empty(group.ranks * len(own), *own.shape[1:])
    dist.all_gather_into_tensor(whole, own.contiguous(), group.process_group)
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, own: Tensor) -> Tensor:
        ctx.group, ctx.shape = group, own.shape
        return gathered(group, own)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        own = gradient.new_empty(ctx.shape)
        dist.reduce_scatter_tensor(own, gradient.contiguous(), group=ctx.group.process_group)
        return None, own


class Spread:
    """What one call does across ranks outside the core."""

    def __init__(self) -> None:
        self.tensor: Group | None = None
        self.sequence_parallel = False
        self.has_linear = False
        self.context: ContextSplit | None = None
        self.row_biases: list[str] = []

    @staticmethod
    def of(request: "Request") -> "Spread":
        if request.spread is None:
            request.spread = Spread()
        return request.spread

    def finish(self, request: "Request") -> None:
        """Once the request has all its inputs."""
        if "seed" in request.inputs:
            self._part_seeds(request)
        if self.tensor is not None:
            partial = {name: x for name, x in request.inputs.items() if self._sees_a_part(name)}
            request.inputs.update(sum_gradients(self.tensor, partial))

    def _sees_a_part(self, name: str) -> bool:
        """Whether all ranks have this input, but each applies it to only some of the tokens or heads."""
        if name.endswith(("gamma", "beta")):
            return self.sequence_parallel or "_norm." in name
        return self.sequence_parallel and name.startswith(tuple(self.row_biases))

    def _part_seeds(self, request: "Request") -> None:
        """Ranks draw the same mask for values that they share, and different masks for all others."""
        inputs, options = request.inputs, " " + " ".join(request.options)
        shared = inputs["seed"] + (self.context.group.rank * _CONTEXT_STEP if self.context else 0)
        own = shared + self.tensor.rank * _TENSOR_STEP if self.tensor else shared
        inputs["seed"] = own if self.sequence_parallel else shared
        for name in _ATTENTION_DROPOUTS:
            if f" {name}=" in options:
                inputs[name + ".seed"] = own
        if self.context and self.context.exchange != "a2a" and "attention_dropout.seed" in inputs:
            pieces = torch.arange(max(self.context.group.ranks, 2), device=own.device)
            inputs["context_parallel.seeds"] = own + pieces[:, None] * _PIECE_STEP

    def returned(self, bias: Tensor | None, rest: list[Tensor], gathers: bool) -> tuple[Tensor | None, list[Tensor]]:
        """The bias and the norm's output that a module returns beside its result."""
        if self.tensor is None or not self.sequence_parallel:
            return bias, rest
        if bias is not None and self.row_biases:
            bias = sum_gradients(self.tensor, {"bias": bias}).get("bias", bias)
        return bias, [_Gather.apply(self.tensor, normed) if gathers else normed for normed in rest]


def reduce_amaxes(states: list[Tensor], group: Group) -> None:
    """Raises the present amaxes of these delayed-scaling states to those of all ranks, in one collective."""
    rows = [state[1] for state in states]
    table = torch.stack(rows)
    all_max(table, group.process_group)
    torch._foreach_copy_(rows, table.unbind())


def split_while_saved(tensor: Tensor, group: Group) -> Any:
    """A context in which autograd keeps only this rank's part of `tensor`, which all ranks have."""
    shape, address = tensor.shape, tensor.data_ptr()
    fits = tensor.numel() % group.ranks == 0
    _checks.require(fits, "checkpoint", "the first argument's size", f"a multiple of {group.ranks}", list(shape))

    def pack(saved: Tensor) -> tuple[Tensor, bool]:
        if type(saved) is not Tensor or (saved.shape, saved.data_ptr(), saved.stride()) != (shape, address, strides):
            return saved.detach(), False
        return saved.detach().reshape(group.ranks, -1)[group.rank].clone(), True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return gathered(group, packed[0]).view(shape) if packed[1] else packed[0]

    strides = tensor.stride()
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def context_positions(cp_group: Any, length: int, cu_seqlens: Tensor | None = None) -> Tensor:
    """The positions that this rank holds of `length` under context parallelism, in its order.

    Packed sequences need their `cu_seqlens`, the padded ones if there are gaps. Those are read on the host.
    """
    owner = "context_positions"
    group = Group.of(cp_group, owner, "cp_group")
    device = "cpu" if cu_seqlens is None else cu_seqlens.device
    positions = torch.arange(_checks.size(owner, "length", length, least=0), device="cpu")
    if group is None:
        return positions.to(device)
    offsets, chunks = [0, length] if cu_seqlens is None else cu_seqlens.tolist(), 2 * group.ranks
    fits = offsets[0] == 0 and offsets == sorted(offsets) and offsets[-1] <= length
    _checks.require(fits, owner, "cu_seqlens", f"rising from 0 to at most {length}", offsets)
    fits = length % group.ranks == 0 and all(offset % chunks == 0 for offset in offsets)
    _checks.require(
        fits,
        owner,
        "each sequence's length",
        f"a multiple of {chunks}, and the sum of {group.ranks}",
        [*offsets, length],
    )
    *slots, rest = positions.tensor_split(offsets[1:])
    own = [slot.view(chunks, len(slot) // chunks)[[group.rank, chunks - 1 - group.rank]].flatten() for slot in slots]
    return torch.cat([*own, rest.view(group.ranks, len(rest) // group.ranks)[group.rank]]).to(device)
