"""Writes to weights that come from other ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import octavo.pytorch as te
from support import ranks
from support.checks import assert_same, quantized


def write_to_the_shard(device):
    layer = te.Linear(16, 16, bias=False, device=device)
    fully_shard(layer, mesh=init_device_mesh(torch.device(device).type, (2,)), reshard_after_forward=True)
    x = torch.eye(16, device=device)
    with torch.no_grad(), quantized("current"):
        first = layer(x, is_first_microbatch=True)
        cached = layer._scaling[0].cached_weight
        layer(x, is_first_microbatch=False)
        assert layer._scaling[0].cached_weight is cached
        layer.reshard()
        layer.weight.neg_()
        assert_same(layer(x, is_first_microbatch=False), -first)


def test_a_write_to_a_shard_refreshes_the_cache_of_the_gathered_weight(device):
    ranks.run(2, write_to_the_shard, device)


def broadcast(device):
    torch.manual_seed(dist.get_rank())
    with te.quantized_model_init():
        weight = te.Linear(16, 16, device=device).weight
    before = weight.detach().dequantize()
    dist.broadcast(weight.data, 0)
    return before, weight.detach().dequantize()


def test_a_broadcast_reaches_a_quantized_weight(device):
    (sent, kept), (_, received) = ranks.run(2, broadcast, device)
    assert_same(kept, sent)
    torch.testing.assert_close(received, sent, rtol=2**-21, atol=0)


def step_in_shares(device):
    torch.manual_seed(0)
    with te.quantized_model_init():
        weights = [te.Linear(16, 16, device=device).weight for _ in range(2)]
    expected = copy.deepcopy(weights)
    for weight, other in zip(weights, expected, strict=True):
        weight.grad = other.grad = torch.randn(16, 16, device=device)
    ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.01).step()
    torch.optim.SGD(expected, lr=0.01).step()
    with pytest.raises(NotImplementedError, match="parameters_as_bucket_view=False"):
        ZeroRedundancyOptimizer(weights, torch.optim.SGD, parameters_as_bucket_view=True, lr=0.01).step()
    return [[weight.detach().dequantize() for weight in each] for each in (weights, expected)]


def test_a_step_reaches_the_quantized_weights_of_all_ranks_or_is_refused(device):
    for found, expected in ranks.run(2, step_in_shares, device):
        torch.testing.assert_close(found, expected, rtol=2**-21, atol=0)
