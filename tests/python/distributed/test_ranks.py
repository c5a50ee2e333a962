"""The worlds that the parallel tests run in report what goes wrong in them."""

import os

import pytest
import torch
import torch.distributed as dist

from support import ranks


def total(device):
    x = torch.full((2,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(x)
    return x, os.getpid()


def desert(how):
    if dist.get_rank() == 0:
        dist.barrier()
    elif how == "raised":
        raise KeyError("lost")


def test_a_world_is_reused(device):
    first, second = (ranks.run(2, total, device) for _ in range(2))
    assert [x.tolist() for x, _ in first] == [[3, 3]] * 2
    assert [pid for _, pid in first] == [pid for _, pid in second]


@pytest.mark.parametrize(("how", "timeout"), [("raised", 120), ("hung", 0.5)])
def test_a_failure_is_reported_and_spoils_no_later_test(how, timeout):
    with pytest.raises(ranks.RankError, match=how):
        ranks.run(2, desert, how, timeout=timeout)
    assert ranks.run(2, total, "cpu")[0][0].tolist() == [3, 3]
