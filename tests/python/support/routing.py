"""Routing in plain PyTorch."""

import torch


def scores_of(logits, function):
    if function == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if function == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


def route(logits, topk, pre_softmax=False, groups=None, group_topk=None, factor=None, function="softmax", bias=None):
    scores = scores_of(logits, function)
    merit = (logits if function == "softmax" and not pre_softmax else scores).detach()
    merit = merit if bias is None else merit + bias.cpu()
    if group_topk:
        by_group = merit.unflatten(-1, (groups, -1))
        best = by_group.topk(topk // group_topk).values.sum(-1).argsort(stable=True, descending=True)
        merit = by_group.masked_fill(best.argsort()[..., None] >= group_topk, -torch.inf).flatten(-2)
    taken = merit.argsort(stable=True, descending=True).argsort() < topk
    probs = scores * taken
    if not pre_softmax if function == "softmax" else topk > 1:
        probs = probs / (probs.sum(-1, keepdim=True) + 1e-20)
    return probs * (factor or 1), taken
