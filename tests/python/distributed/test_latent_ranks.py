"""Latent attention works under FSDP2, and refuses to have its sequences or heads split."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import octavo.pytorch as te
from support.checks import hook_parts
from support.families import batch, step
from support.mixtures import mixture
from support.models import relative_error
from support.parallel_checks import mesh_of, needs_recent_fsdp, on_ranks


def sharded(device):
    original, inputs = mixture("deepseek_v3", device), batch("right", device) | {"use_cache": False}
    expected = torch.cat([each.flatten() for each in step(original, inputs)[1].values()])
    model = te.convert(copy.deepcopy(original))
    for module in model.model.layers[0].self_attn.kv_b_proj, *model.model.layers, model:
        fully_shard(module, mesh=mesh_of(device, dp=dist.get_world_size()))
    actual = torch.cat([each.full_tensor().flatten() for each in step(model, inputs)[1].values()])
    assert relative_error(actual, expected) < 1e-4


def split(device):
    for kind in "context", "tensor":
        layer = te.LatentAttention(16, 2, 8, device=device)
        if kind == "context":
            layer.core_attention.set_context_parallel_group(dist.group.WORLD)
        else:
            layer.proj = te.Linear(256, 16, tp_group=dist.group.WORLD, parallel_mode="row", device=device)
        for _ in "fused", "part by part":
            with pytest.raises(NotImplementedError, match=f"latent attention does not work under {kind} parallelism"):
                layer(torch.zeros(4, 1, 16, device=device))
            hook_parts(layer)


@needs_recent_fsdp
def test_deepseek_under_fsdp2():
    on_ranks(2, sharded, "cpu")


def test_split_sequences_and_heads_are_refused():
    on_ranks(2, split, "cpu")
