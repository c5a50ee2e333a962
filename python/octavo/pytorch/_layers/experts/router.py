"""The parts of a router, for models that assemble their own mixture of experts."""

from typing import Any

from torch import Tensor

from octavo import _checks
from octavo._spec.blocks import Routing
from octavo._spec.ops import BalanceLoss, Route
from octavo.pytorch._call.request import Request
from octavo.pytorch._layers.experts.permutation import run_exactly


def checked_routing(
    owner: object,
    topk: int,
    score_function: str,
    pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
) -> Routing:
    _checks.one_of(owner, "score_function", score_function, ("softmax", "sigmoid", "sqrtsoftplus"))
    factor = 1.0 if scaling_factor is None else float(scaling_factor)
    ungrouped = (_checks.size(owner, "topk", topk), score_function, bool(pre_softmax), factor)
    if group_topk is None or group_topk <= 0:
        return Routing(*ungrouped)
    _checks.require(num_groups is not None, owner, "num_groups", "given with group_topk", num_groups)
    return Routing(*ungrouped, num_groups, group_topk)


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    **extras: Any,
) -> tuple[Tensor, Tensor]:
    """Each token's probabilities, which are zero for the experts not chosen, and the boolean map of those chosen."""
    owner = "fused_topk_with_score_function"
    _checks.not_yet(owner, **extras)
    request = Request("route", "logits", logits)
    routing = checked_routing(owner, topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor)
    if expert_bias is not None:
        request.inputs["expert_bias"] = expert_bias.detach()
    probs, routing_map = run_exactly(request, Route(routing))
    return probs, routing_map


def fused_compute_score_for_moe_aux_loss(logits: Tensor, topk: int, score_function: str) -> tuple[Tensor, Tensor]:
    """The map of each token's best experts, and FP32 scores that add up to 1 over all experts."""
    request = Request("route", "logits", logits)
    routing = checked_routing("fused_compute_score_for_moe_aux_loss", topk, score_function)
    scores, routing_map = run_exactly(request, Route(routing, scores=True))
    return routing_map, scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The FP32 loss that balances the experts. It is `coeff` when scores and tokens are spread evenly."""
    owner = "fused_moe_aux_loss"
    request = Request("balance_loss", "scores", probs)
    request.inputs["counts"] = tokens_per_expert.detach().contiguous()
    factor = _checks.size(owner, "num_experts", num_experts) * coeff / _checks.size(owner, "topk", topk)
    loss = run_exactly(request, BalanceLoss(float(factor)))[0]
    if isinstance(total_num_tokens, Tensor):
        return loss / total_num_tokens.float().square().clamp(min=1)
    return loss / float(max(_checks.size(owner, "total_num_tokens", total_num_tokens, least=0), 1)) ** 2
