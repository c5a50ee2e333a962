"""Shows a call's products to FLOP counters, which see only PyTorch's operators, as products of tensors without data.

The counts follow those of PyTorch's own layers: what the core recomputes is left out, and masks save nothing.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from octavo._spec import blocks as kinds
from octavo._spec.blocks import Blocks, within
from octavo._spec.ops import OpSpec, Sequential
from octavo.pytorch import _torch
from octavo.pytorch._call.request import Request


def is_counting() -> bool:
    return any("flop" in type(mode).__name__.lower() for mode in _torch.dispatch_modes())


class _Count:
    """The multiplications of each pass. `flows` says whether a gradient is wanted of what a product takes."""

    def __init__(self, request: Request, spec: OpSpec) -> None:
        self.forward = self.backward = 0
        self._inputs, self._layout = request.inputs, getattr(spec, "layout", "")
        across = request.parallelism
        self._gathered = across.tensor.ranks if across and across.tensor and across.sequence_parallel else 1
        self._context = across.context.group.ranks if across and across.context else 1
        first = next(iter(self._inputs.values()))
        tokens, flows = math.prod(first.shape[:-1]), first.requires_grad
        if isinstance(spec, Sequential):
            self._blocks(spec.blocks, tokens, flows)
        elif spec.op == "attention":
            q, k, v = (self._inputs[name] for name in "qkv")
            flows = q.requires_grad or k.requires_grad or v.requires_grad
            self._attention("", q.shape[:-2], k.shape[:-2], q.shape[-2], q.shape[-1], v.shape[-1], flows)
        elif spec.op in ("linear_cross_entropy", "router"):
            self._linear("router" if spec.op == "router" else "", tokens, flows)
        else:
            for linear in request.linears:
                flows = self._linear(linear.name, tokens, flows, grouped=linear.grouped)

    def _named(self, prefix: str) -> list[Tensor]:
        """The input of that name, or its numbered parts."""
        return [x for name, x in self._inputs.items() if name.rstrip("0123456789").rstrip(".") == prefix]

    def _wants_gradient(self, block: str, *names: str) -> bool:
        return any(x.requires_grad for name in names for x in self._named(within(block, name)))

    def _product(self, weight: Tensor, tokens: int, flows: bool) -> bool:
        multiplications = tokens * math.prod(weight.shape[-2:])
        self.forward += multiplications
        self.backward += multiplications * (flows + weight.requires_grad)
        return flows or weight.requires_grad

    def _linear(self, name: str, tokens: int, flows: bool, grouped: bool = False) -> bool:
        weights = self._named(within(name, "weight"))
        for weight in weights[:1] if grouped else weights:  # a row meets one expert
            self._product(weight, tokens, flows)
        return flows or self._wants_gradient(name, "weight", "bias")

    def _experts(self, name: str, rows: int, flows: bool) -> bool:
        flows = self._linear(within(name, "experts.fc1"), rows, flows, grouped=True)
        return self._linear(within(name, "experts.fc2"), rows, flows, grouped=True)

    def _adapter(self, name: str, tokens: int, flows: bool) -> bool:
        a, b = (self._inputs[within(name, factor)] for factor in "ab")
        return self._product(b, tokens, self._product(a, tokens, flows))

    def _lengths(self, name: str, side: str, axes: Sequence[int]) -> list[int]:
        """Of each sequence, for the axes that come before the heads."""
        if self._layout == "thd":
            starts = self._inputs.get(within(name, f"cu_seqlens_{side}"), self._inputs[within(name, "cu_seqlens_q")])
            return [length // self._context for length in starts.diff().tolist()]
        batch, length = axes if self._layout == "bshd" else axes[::-1]
        # Sequence parallelism splits the first axis.
        return [length] * (batch * self._gathered) if self._layout == "bshd" else [length * self._gathered] * batch

    def _attention(
        self,
        name: str,
        queries: Sequence[int],
        keys: Sequence[int],
        heads: int,
        size: int,
        value_size: int,
        flows: bool,
    ) -> None:
        pairs = zip(self._lengths(name, "q", queries), self._lengths(name, "kv", keys), strict=True)
        scores = heads * self._context * sum(math.prod(pair) for pair in pairs)
        self.forward += scores * (size + value_size)
        self.backward += scores * (3 * size + 2 * value_size) * flows

    def _blocks(self, blocks: Blocks, tokens: int, flows: bool) -> bool:
        for block in blocks:
            if isinstance(block, kinds.Linear):
                adapted = [self._adapter(adapter.name, tokens, flows) for adapter in block.adapters]
                flows = self._linear(block.name, tokens * (self._gathered if block.split else 1), flows) or any(adapted)
            elif isinstance(block, kinds.Attention):
                flows = self._attention_block(block, flows)
            elif isinstance(block, kinds.LatentAttention):
                flows = self._latent_block(block, tokens, flows)
            elif isinstance(block, kinds.Moe):
                given, flows = flows, self._linear(within(block.name, "router"), tokens, flows)
                seen = tokens * (self._gathered if block.split_experts else 1)
                flows |= self._experts(block.name, seen * block.routing.topk, given)
                flows |= self._blocks(block.shared or (), seen, given)
            elif isinstance(block, kinds.RemoteExperts):
                experts = len(self._inputs[within(block.name, "experts.fc1.weight")])
                rows = int((self._inputs[within(block.name, "arrivals")] < experts).sum())
                flows = self._experts(block.name, rows, flows) | self._blocks(block.shared or (), tokens, flows)
                flows |= self._wants_gradient(block.name, "probs")
            elif isinstance(block, kinds.Experts):
                probs = self._inputs[within(block.name, "probs")]
                flows = self._experts(block.name, probs.numel(), flows) or probs.requires_grad
            elif branches := kinds.branches_of(block):
                flows = True in [self._blocks(branch, tokens, flows) for branch in branches]
            else:
                flows |= self._wants_gradient(getattr(block, "name", ""), "gamma", "beta", "residual")
                flows |= isinstance(block, kinds.Bias) and self._wants_gradient(block.name, "bias")
        return flows

    def _latent_block(self, block: kinds.LatentAttention, tokens: int, flows: bool) -> bool:
        flows = self._blocks(block.query, tokens, flows) | self._blocks(
            block.compression + block.expansion, tokens, flows
        )
        axes = self._inputs["x"].shape[:-1]
        self._attention(block.name, axes, axes, block.heads, block.head_size, block.value_size, flows)
        return flows

    def _attention_block(self, block: kinds.Attention, flows: bool) -> bool:
        queries = keys = self._inputs["x"].shape[:-1]
        if block.key_value is not None:
            encoded = self._inputs["encoder_output"]
            keys = encoded.shape[:-1]
            flows |= self._blocks(block.key_value, math.prod(keys), encoded.requires_grad)
        if self._layout != "thd" or within(block.name, "cu_seqlens_q") in self._inputs:
            self._attention(block.name, queries, keys, block.heads, block.head_size, block.head_size, flows)
        return flows


def _show(multiplications: int) -> None:
    if multiplications and is_counting():
        torch.mm(torch.empty(1, multiplications, device="meta"), torch.empty(multiplications, 1, device="meta"))


def counted(request: Request, spec: OpSpec, call: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The outputs of `call`."""
    try:
        outputs = call()  # first, since it checks the inputs
    except _torch.RecomputationDone:
        _show(_Count(request, spec).forward)
        raise
    count = _Count(request, spec)
    _show(count.forward)
    if outputs[0].grad_fn is not None:
        backward = count.backward  # and not the count, which holds the inputs
        outputs[0].grad_fn.register_prehook(lambda _: _show(backward))
    return outputs
