"""`Int8RowScaling` on several ranks of the CPU, whose shards may cut the blocks of its rotation."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import octavo.pytorch as te
from octavo.recipe import Int8RowScaling
from support.checks import BF16, FP32, assert_same, each, random, randomize, step
from support.parallel_checks import assert_near, mesh_of, needs_recent_fsdp, on_ranks, own, summed

INT8 = Int8RowScaling()


def sequence_parallel(device, overlap):
    """A rank's products of gathered operands are those of a plain layer that has its weight and all the tokens."""
    size = dist.get_world_size()
    for tokens in 64, 48, 5:
        x, dy = random((2, tokens * size, 200), BF16, device)
        common = {"params_dtype": BF16, "device": device, "bias": False}
        options = {"tp_group": dist.group.WORLD, "sequence_parallel": True, **common}
        options |= {"ub_overlap_ag": overlap, "ub_overlap_rs": overlap}
        column = te.Linear(200, 200 * size, parallel_mode="column", **options)
        row = te.Linear(200 * size, 200, parallel_mode="row", **options)
        for part, gathered, reduced in (column, "y", "x"), (row, "x", "y"):
            plain = te.Linear(200, 200, **common)
            plain.load_state_dict(randomize(part).state_dict())
            expected = step(plain, x, dy, INT8)
            actual = step(part, *((own(x), dy) if part is column else (x, own(dy))), INT8)
            assert_same([actual[gathered], actual["weight"]], [expected[gathered], expected["weight"]])
            assert_near({"sum": actual[reduced]}, {"sum": own(summed(expected[reduced].float()))}, BF16)


@each("overlap", [False, True])
def test_gathered_operands_have_the_bits_of_one_device(overlap):
    on_ranks(2, sequence_parallel, "cpu", overlap)


def gathered_weights(device):
    for rows, columns in (10, 64), (1, 7), (300, 136):
        whole = te.Linear(columns, rows, device=device)
        part = fully_shard(copy.deepcopy(whole), mesh=mesh_of(device, dp=dist.get_world_size()))
        assert te.distributed.gather_weights_quantized(part, INT8) == []
        x, dy = random((32, columns), FP32, device), random((32, rows), FP32, device)
        actual, expected = step(part, x, dy, INT8), step(whole, x, dy, INT8)
        assert_same(actual["y"], expected["y"])
        # The backward pass casts the gathered weight's values, which adds a third error to a product's two.
        assert torch.dist(actual["x"], dy @ whole.weight) < 0.02 * expected["x"].norm()


@needs_recent_fsdp
def test_fsdp_gathers_the_codes_of_one_device():
    on_ranks(2, gathered_weights, "cpu")
