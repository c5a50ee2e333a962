"""Lengths of sequences in each form that attention takes."""

import itertools

import torch


def sums(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def spans(lengths, rooms=None):
    return list(zip([0, *itertools.accumulate(rooms or lengths)], lengths, strict=False))


def padding(lengths, length, device):
    return (torch.arange(length) >= torch.tensor(lengths)[:, None])[:, None, None].to(device)
