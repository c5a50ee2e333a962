"""A family's mixture of experts, with its router and its shared expert, as one block of the core."""

import sys
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo._spec.blocks import Moe, RouterLogits, Routing, within
from octavo._spec.layers import Branch
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._models import stock
from octavo.pytorch._models.choice import Choice
from octavo.pytorch._models.converted import takes
from octavo.pytorch._models.experts import ConvertedExperts, Mlps
from octavo.pytorch._models.families.batch import Batch
from octavo.pytorch._models.families.joining import Joining
from octavo.pytorch._models.families.parts import MlpParts, Parts, find_mlp
from octavo.pytorch._models.known_families import Mixture

NAME = "moe"  # of the block, and of the norm before it


def _routing(router: Any, kind: str, experts: int) -> Routing | None:
    """None for settings that the core would refuse."""
    topk = router.top_k
    if not (isinstance(topk, int) and 0 < topk <= experts):
        return None
    if kind != "grouped sigmoid":
        return Routing(topk, pre_softmax=kind == "softmax" and not router.norm_topk_prob)
    groups, chosen, factor = router.num_group, router.topk_group, router.routed_scaling_factor
    if not (isinstance(groups, int) and isinstance(chosen, int) and isinstance(factor, (int, float))):
        return None
    size = experts // max(groups, 1)
    if size * groups != experts or size < 2 or not 0 < chosen <= groups or topk > size * chosen:
        return None
    normalize = bool(router.norm_topk_prob)
    if chosen == groups:
        return Routing(topk, "sigmoid", False, float(factor), normalize=normalize)
    return Routing(topk, "sigmoid", False, float(factor), groups, chosen, 2, normalize) if chosen <= topk else None


class Router(NamedTuple):
    module: Any
    inputs: dict[str, Tensor]
    routing: Routing
    precision: str = "summed"


def _router(x: Tensor, router: Any, mixture: Mixture, experts: int) -> Router | None:
    """Its logits are rounded as the model's own are, since that decides which experts tie."""
    if stock.role_of(router) != "router" or stock.family_of(router).mixture != mixture:
        return None
    weight, routing = router.weight, _routing(router, mixture.routing, experts)
    if routing is None or not stock.is_plain(weight) or weight.shape != (experts, x.shape[-1]):
        return None
    inputs = {"router.weight": weight}
    if mixture.routing != "grouped sigmoid":
        bias = router.bias if mixture.router_bias else None
        inputs |= {} if bias is None else {"router.bias": bias}
        return Router(router, inputs, routing, "rounded") if takes(x, weight, bias) else None
    inputs["expert_bias"] = correction = router.e_score_correction_bias
    if not stock.is_plain(correction) or correction.requires_grad or correction.shape != (experts,):
        return None
    unrounded = "summed" if weight.dtype == x.dtype else "float32"
    return Router(router, inputs, routing, unrounded if autocast_dtype(x.device) is None else "rounded")


def collects_logits() -> bool:
    """Whether a model that is running has been asked for `output_router_logits`."""
    library = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(library, "_active_collector", None)
    return library is not None and (collector is None or "router_logits" in (collector.get() or ()))


class MoeParts(NamedTuple):
    router: Router
    mlps: Mlps
    shared: MlpParts | None
    norm: Parts | None = None  # holds the one before the block

    def describe(self, request: Request) -> Branch:
        norm = None if self.norm is None else self.norm.add_norms(request)[NAME]
        router, mlps = self.router, self.mlps
        request.inputs.update({within(NAME, name): tensor for name, tensor in router.inputs.items()})
        mlps.add_to(request, NAME)
        shared = None if self.shared is None else self.shared.describe(request).body
        logits = RouterLogits(router.precision)
        return Branch(norm, (Moe(router.routing, mlps.activation, NAME, None, shared, logits, mlps.options()),))

    def showing_logits(self, x: Tensor, batch: Batch | None) -> "MoeParts":
        """The block alone, on logits that Transformers has collected, with a row for every place of the batch.

        The block reads those very logits, so that their gradient is whole and a hook on them reaches the weights.
        """
        router, inputs = self.router, dict(self.router.inputs)
        weight, bias = inputs.pop("router.weight"), inputs.pop("router.bias", None)
        if router.routing.score_function == "sigmoid":
            x, weight = x.float(), weight.float()
        logits = nn.functional.linear(x, weight, bias)
        shown = (logits if batch is None else batch.unpack(logits)).flatten(0, 1)
        for hook in _torch.only_forward_hooks(router.module) or ():  # a stock router has no other than the collector's
            hook(router.module, (), (shown,))
        inputs["router.logits"] = shown if batch is None else batch.pack(shown.view(batch.rows, batch.length, -1))
        return MoeParts(Router(router.module, inputs, router.routing), self.mlps, self.shared)


class FusedMoe(Joining):
    """Its scaling state is that of the shared expert's gate and up projection, which are joined."""

    _gemms = 1

    @property
    def _mixture(self) -> Mixture:
        family = self._original.family
        assert family is not None and family.mixture is not None
        return family.mixture

    @cached_property
    def _choices(self) -> dict[str, Choice]:
        return {"fusion": Choice(), "logits": Choice()}

    def _parts(self: Any, x: Tensor) -> MoeParts | None:
        """None unless every part is converted and stock."""
        mixture, experts = self._mixture, self.experts
        if native.watch.exporter is not None or (mixture.jitter and self.training and self.jitter_noise > 0):
            return None
        if not isinstance(experts, ConvertedExperts) or stock.role_of(experts) != "experts":
            return None
        stacks = experts._stacks(x) if experts._recipe is self._recipe else None
        mlps = None if stacks is None else experts._mlps(stacks, NAME)
        if mlps is None:
            return None
        router = _router(x, getattr(self, mixture.router), mixture, mlps.fc1.weight.shape[0])
        if router is None or mixture.shared is None:
            return None if router is None else MoeParts(router, mlps, None)
        shared = find_mlp(x, getattr(self, mixture.shared), {}, None, self._recipe, self._scaling[0])
        return None if shared is None else MoeParts(router, mlps, shared)

    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states
        may_fuse = self._may_stand_in(x) and x.dim() == 3 and not (stock.is_intercepted() or self._mixture.gives_probs)
        parts = self._parts(x) if may_fuse else None
        if not torch.compiler.is_compiling():  # or else the collector's hook has left no parts
            parts = self._choices["fusion"].as_at_first(parts)
            if parts is not None and self._choices["logits"].make(collects_logits).yes:
                parts = parts.showing_logits(x, None)
        if parts is None:
            return super().forward(x)
        request = Request("moe", "x", x)
        return self._run(request, parts.describe(request).blocks())[0].to(x.dtype)
