"""Gradients are clipped by the norm of the whole model, however it is spread."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import octavo.pytorch as te
from octavo.pytorch._distributed.clipping import clip_grad_norm_
from support import ranks
from support.checks import each
from support.parallel_checks import mesh_of, needs_recent_fsdp


def clipped(kind, power):
    options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True} if kind == "tensor" else {}
    models = []
    for given in {}, options:
        torch.manual_seed(0)
        models.append(te.LayerNormMLP(16, 32, device="cpu", **given))
    whole, spread = models
    if kind == "fsdp":
        fully_shard(spread, mesh=mesh_of("cpu", dp=2))
    x = torch.randn(8, 16)
    for model in models:
        model(x).square().sum().backward()
    expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01, power)
    torch.testing.assert_close(clip_grad_norm_(spread.parameters(), 0.01, power), expected)
    torch.testing.assert_close(clip_grad_norm_(spread.parameters(), 1, power).item(), 0.01, rtol=1e-4, atol=0)


@each("kind", ["tensor", pytest.param("fsdp", marks=needs_recent_fsdp)])
@each("power", [1, 2, math.inf])
def test_the_norm_is_that_of_one_process(kind, power):
    ranks.run(2, clipped, kind, power)
