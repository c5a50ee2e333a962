"""What tensor, sequence and context parallelism add to a call. The core does the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo import _checks
from octavo._spec.blocks import Attention, Linear, Moe, Norm, walk, within
from octavo._spec.groups import GroupSpec
from octavo._spec.ops import CallSpec, DotProductAttention, OpSpec, Ring, Sequential
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._call.sharding import TensorSplit

# Steps between the seeds of ranks and of a ring's pieces. They keep a seed's words multiples of 4.
_TENSOR_STEP, _CONTEXT_STEP, _PIECE_STEP = 4 << 8, 4 << 24, 4 << 40

_TWO_GROUPS = "a list of two groups under a2a+p2p: the one that trades heads, and the ring"


class ContextSplit(NamedTuple):
    """An attention's place in context parallelism."""

    group: Group
    exchange: str
    inner: Group | None  # as in `GroupSpec`
    ranks: int  # these two count the ranks of both groups
    rank: int

    @staticmethod
    def of(owner: object, cp_group: Any, exchange: str) -> "ContextSplit | None":
        """None if this rank is alone. A pair with a group of one rank is just the other group."""
        if cp_group is None:
            return None
        inner = None
        if isinstance(cp_group, list | tuple):
            _checks.require(exchange == "a2a+p2p", owner, "cp_comm_type", "a2a+p2p for a list of groups", exchange)
            inner, group = _crossing_groups(owner, cp_group)
            if group is None:
                inner, group, exchange = None, inner, "a2a"
            elif inner is None:
                exchange = "p2p"
        elif (group := Group.of(cp_group, owner, "cp_group")) is not None:
            _checks.one_of(owner, "cp_comm_type", exchange, ("p2p", "all_gather", "a2a", "a2a+p2p"))
            _checks.require(exchange != "a2a+p2p", owner, "cp_group", _TWO_GROUPS, cp_group)
        if group is None:
            return None
        if inner is None:
            return ContextSplit(group, exchange, None, group.ranks, group.rank)
        return ContextSplit(group, exchange, inner, group.ranks * inner.ranks, group.rank * inner.ranks + inner.rank)

    def place(self) -> GroupSpec:
        """For an op that must know which tokens it has, and exchanges nothing."""
        return self.group.spec()._replace(inner=self.inner.spec() if self.inner else None)


def _crossing_groups(owner: object, groups: Sequence[Any]) -> tuple[Group | None, Group | None]:
    _checks.require(len(groups) == 2, owner, "cp_group", _TWO_GROUPS, groups)
    inner, ring = (Group.of(group, owner, "cp_group") for group in groups)
    if inner is not None and ring is not None:
        members = [dist.get_process_group_ranks(group) for group in groups]
        fits = len(set(members[0]) & set(members[1])) == 1
        _checks.require(fits, owner, "cp_group", "two groups that share only this rank", members)
    return inner, ring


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


def needs_sum(x: Tensor) -> bool:
    """Of a tensor that ranks apply to different tokens. `sequence_parallel` leaves the sum to the caller."""
    return x.requires_grad and not getattr(x, "sequence_parallel", False) and torch.is_grad_enabled()


def sum_gradients(group: Group, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Stand-ins for those of the tensors whose gradients Octavo sums."""
    ours = {name: x for name, x in tensors.items() if needs_sum(x)}
    if not ours:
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


def _own_part(group: Group, whole: Tensor) -> Tensor:
    """This rank's run of the first axis."""
    return torch.unflatten(whole, 0, (group.ranks, len(whole) // group.ranks))[group.rank].clone()


class _Regroup(torch.autograd.Function):
    """Goes between each rank's own tokens and all tokens, where all ranks do the same work on those."""

    @staticmethod
    def forward(ctx: Any, group: Group, x: Tensor, gathers: bool) -> Tensor:
        ctx.group, ctx.gathers = group, gathers
        return gathered(group, x) if gathers else _own_part(group, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, (_own_part if ctx.gathers else gathered)(ctx.group, gradient), None


def regrouped(group: Group, x: Tensor, *, gathers: bool) -> Tensor:
    result: Tensor = _Regroup.apply(group, x, gathers)
    return result


class _ShareGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.ranks, None


def counted_once(x: Tensor, ranks: int) -> Tensor:
    """For a tensor whose whole gradient every rank computes. If the caller will sum that, each gets a share."""
    if not (x.requires_grad and getattr(x, "sequence_parallel", False)):
        return x
    shared: Tensor = _ShareGradient.apply(x, ranks)
    return shared


class Parallelism:
    """What one call does across ranks outside the core."""

    def __init__(self) -> None:
        self.tensor: Group | None = None
        self.sequence_parallel = False
        self.context: ContextSplit | None = None
        self._ring: Ring | None = None
        self._modes: list[str] = []  # of its split linear layers

    def add_linear(self, owner: str, split: TensorSplit, mode: str) -> None:
        """For a linear layer that is split by "column" or by "row", or for "experts", which are a pair of those."""
        group = split.require_group()
        if not self._modes:
            self.tensor, self.sequence_parallel = group, split.sequence_parallel
            self._ring = split.ring
        _checks.require(self.tensor == group, owner, "tp_group", "the same in all parts of a layer", group)
        self._modes.append(mode)

    def splits_tokens(self) -> bool:
        return self.context is not None or self.sequence_parallel

    def with_groups(self, call: CallSpec) -> CallSpec:
        if self._modes and self.tensor is not None:
            call = call._replace(
                tensor_parallel=self.tensor.spec(), sequence_parallel=self.sequence_parallel, ring=self._ring
            )
        if self.context is not None:
            call = call._replace(context_parallel=self.context.place()._replace(exchange=self.context.exchange))
        return call

    def finish(self, inputs: dict[str, Tensor], spec: OpSpec) -> None:
        """Once the call has all its inputs."""
        if "seed" in inputs:
            self.part_seeds(inputs, _dropping_attentions(spec))
        if self.tensor is not None and isinstance(spec, Sequential):
            inputs.update(sum_gradients(self.tensor, self._partly_applied(inputs, spec)))

    def _partly_applied(self, inputs: dict[str, Tensor], spec: Sequential) -> dict[str, Tensor]:
        """The inputs that all ranks have, but that each applies to only some of the tokens or heads."""
        norms: list[Norm] = []
        names: list[str] = []
        for block in walk(spec.blocks):
            if isinstance(block, Attention):
                norms += [norm for norm in (block.q_norm, block.k_norm) if norm is not None]
            elif self.sequence_parallel and isinstance(block, Norm):
                norms.append(block)
            elif self.sequence_parallel and isinstance(block, Linear) and block.split == "row":
                bias = within(block.name, "bias")
                names += [name for name in inputs if name == bias or name.startswith(f"{bias}.")]
            elif self.sequence_parallel and isinstance(block, Moe) and block.split_experts:
                names += [within(block.name, "router.weight"), within(block.name, "shared.bias")]
        names += [within(norm.name, parameter) for norm in norms for parameter in ("gamma", "beta")]
        return {name: inputs[name] for name in names if name in inputs}

    def part_seeds(self, inputs: dict[str, Tensor], attentions: Sequence[str] = ()) -> None:
        """Ranks draw the same mask for values that they share, and different masks for all others."""
        shared = inputs["seed"] + (self.context.rank * _CONTEXT_STEP if self.context else 0)
        own = shared + self.tensor.rank * _TENSOR_STEP if self.tensor else shared
        inputs["seed"] = own if self.sequence_parallel else shared
        for name in attentions:
            inputs[within(name, "attention_dropout.seed")] = own
        if self.context and self.context.exchange != "a2a" and attentions:
            pieces = torch.arange(max(self.context.group.ranks, 2), device=own.device)
            inputs["context_parallel.seeds"] = own + pieces[:, None] * _PIECE_STEP

    def changes_returned(self, bias: Tensor | None, gathers: bool) -> bool:
        """Whether `returned` has anything to do."""
        sums = bias is not None and "row" in self._modes and needs_sum(bias)
        return self.tensor is not None and self.sequence_parallel and (sums or gathers)

    def returned(self, bias: Tensor | None, rest: list[Tensor], gathers: bool) -> tuple[Tensor | None, list[Tensor]]:
        """The bias and the norm's output that a module returns beside its result, if `changes_returned`."""
        assert self.tensor is not None
        if bias is not None and "row" in self._modes:
            bias = sum_gradients(self.tensor, {"bias": bias}).get("bias", bias)
        return bias, [_Gather.apply(self.tensor, normed) if gathers else normed for normed in rest]


def _dropping_attentions(spec: OpSpec) -> list[str]:
    """The names of those that have dropout."""
    if isinstance(spec, DotProductAttention):
        return [""] if spec.scores.attention_dropout else []
    blocks = walk(spec.blocks) if isinstance(spec, Sequential) else ()
    return [block.name for block in blocks if isinstance(block, Attention) and block.scores.attention_dropout]
