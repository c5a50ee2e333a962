"""The parts of a router, for models that assemble their own mixture of experts."""

from typing import Any

from torch import Tensor

from octavo import _checks
from octavo.pytorch.permutation import _FixedRequest

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]


def _routing_options(
    owner: object,
    topk: int,
    score_function: str,
    pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
) -> str:
    _checks.one_of(owner, "score_function", score_function, ("softmax", "sigmoid", "sqrtsoftplus"))
    options = f"topk={_checks.size(owner, 'topk', topk)} score_function={score_function}"
    options += f" pre_softmax={bool(pre_softmax):d} scaling_factor={1.0 if scaling_factor is None else scaling_factor}"
    if group_topk is None or group_topk <= 0:
        return options
    _checks.require(num_groups is not None, owner, "num_groups", "given with group_topk", num_groups)
    return f"{options} groups={num_groups} group_topk={group_topk}"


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
    request = _FixedRequest("route", "logits", logits)
    request.options.append(
        _routing_options(owner, topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor)
    )
    if expert_bias is not None:
        request.inputs["expert_bias"] = expert_bias.detach()
    probs, routing_map = request.run()
    return probs, routing_map


def fused_compute_score_for_moe_aux_loss(logits: Tensor, topk: int, score_function: str) -> tuple[Tensor, Tensor]:
    """The map of each token's best experts, and FP32 scores that add up to 1 over all experts."""
    request = _FixedRequest("route", "logits", logits)
    request.options += [_routing_options("fused_compute_score_for_moe_aux_loss", topk, score_function), "scores=1"]
    scores, routing_map = request.run()
    return routing_map, scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The FP32 loss that balances the experts. It is `coeff` when scores and tokens are spread evenly."""
    owner = "fused_moe_aux_loss"
    request = _FixedRequest("balance_loss", "scores", probs)
    request.inputs["counts"] = tokens_per_expert.detach().contiguous()
    factor = _checks.size(owner, "num_experts", num_experts) * coeff / _checks.size(owner, "topk", topk)
    request.options.append(f"factor={factor}")
    if isinstance(total_num_tokens, Tensor):
        return request.run()[0] / total_num_tokens.float().square().clamp(min=1)
    return request.run()[0] / float(max(_checks.size(owner, "total_num_tokens", total_num_tokens, least=0), 1)) ** 2
