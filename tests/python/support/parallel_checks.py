"""What the parallel tests share. They run inside the ranks, and compare with the same layer on one process."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from octavo import recipe as recipes
from support import ranks
from support.checks import BF16, FP32
from support.reference_arithmetic import UNIT

RECIPES = {
    "plain": None,
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(amax_history_len=4),
    "row": recipes.Float8RowScaling(),
    "block": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
# Before that FSDP2 gathers no codes, and in 2.8 gloo sums the gradients that FSDP2 asks it to average.
needs_recent_fsdp = pytest.mark.skipif(torch.__version__ < (2, 10), reason="needs PyTorch 2.10")
each_size = pytest.mark.parametrize("size", [2, 3, 4])
each_size_of_kernels = pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.kernels), 3, 4])


def on_ranks(size, function, device, *arguments, **options):
    """Ranks on a GPU share it, and two of them show all that is particular to a GPU."""
    if device == "cuda" and size > 2:
        pytest.skip("two ranks share the GPU")
    return ranks.run(size, function, device, *arguments, **options)


@functools.cache
def mesh_of(device, **sizes):
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def dtypes_on(device):
    """FP32 gives a tight bound, and BF16 takes cuDNN's kernels."""
    return [FP32, BF16] if device == "cuda" else [FP32]


def own(tensor, axis=0, group=None):
    return tensor.chunk(dist.get_world_size(group), axis)[dist.get_rank(group)]


def summed(tensor, group=None):
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    return total


def distance(actual, expected):
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return torch.linalg.vector_norm(actual.double() - expected.double()).item()


def assert_near(actual, expected, dtype, plain=None):
    """Dicts of results. The ranks sum in another order, which moves a result by a few roundings of each step.

    With quantization they also scale their shards apart, so each run has an error of its own against `plain`.
    """
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        # A result that cancels to nothing, such as the gradient of the keys' bias, keeps the error of its terms.
        scale = max(torch.linalg.vector_norm(value.double()).item(), value.numel() ** 0.5 * 0.1)
        bound = (64 if dtype == FP32 else 8) * UNIT[dtype] * scale
        if plain is not None:
            bound += 2 * distance(value, plain[name])
        error = distance(actual[name], value)
        assert error <= bound, f"{name}: error {error:.3g} exceeds {bound:.3g}, on values of {scale:.3g}"


@contextlib.contextmanager
def traffic():
    """Gives a list of the collectives that really run inside, each with the bytes of its first argument."""
    calls = []

    def counted(name, collective, *arguments, **options):
        calls.append((name, next(iter(arguments or options.values())).nbytes))
        return collective(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for name in (
            "all_gather_into_tensor",
            "all_gather_single",
            "reduce_scatter_tensor",
            "all_reduce",
            "all_to_all_single",
        ):
            if hasattr(dist, name):
                stack.enter_context(
                    mock.patch.object(dist, name, functools.partial(counted, name, getattr(dist, name)))
                )
        yield calls
