"""Newton-Schulz and the optimizers on 2, 3 and 4 processes over gloo, against one process."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from octavo.pytorch import CusolverMpCtx, LayerNormMLP, get_coefficients, newton_schulz, orthogonalize
from octavo.pytorch.optimizers import FusedAdam, FusedSGD, Muon
from support import ranks
from support.reference_optimizers import error, muon_change, orthogonalized

CASES = []
# Two runs in FP16 differ by their roundings. In FP32 only the order of sums differs.
HALF, FULL = 0.01, 1e-4


def case(*counts):
    """Marks a function that each rank runs with the world's group and a device."""

    def add(function):
        CASES.extend(pytest.param(function, n, id=f"{function.__name__}-{n}") for n in counts or (2, 3, 4))
        return function

    return add


@contextlib.contextmanager
def traffic():
    """The name of each collective, and the bytes that this rank hands it."""
    calls = []

    def counted(name, real, *arguments, **options):
        calls.append((name, arguments[name != "all_reduce"].nbytes))
        return real(*arguments, **options)

    names = ("all_reduce", "all_to_all_single", "all_gather", "all_gather_into_tensor")
    with mock.patch.multiple(dist, **{name: functools.partial(counted, name, getattr(dist, name)) for name in names}):
        yield calls


def assert_is_shard(shard, whole, cut, tolerance):
    """Errors are relative to the whole, as a shard may be tiny or empty."""
    assembled = whole.detach().clone()
    assert cut(assembled).shape == shard.shape
    cut(assembled).copy_(shard.detach())
    assert error(assembled, whole) < tolerance


def chunk(tensor, mesh, placements):
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            each = -(-tensor.shape[placement.dim] // mesh.size(axis))
            start = each * mesh.get_local_rank(axis)
            tensor = tensor[(slice(None),) * placement.dim + (slice(start, start + each),)]
    return tensor


def distribute(whole, mesh, placements):
    shard = chunk(whole, mesh, placements).clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())


def assert_is_distributed(tensor, whole, tolerance):
    cut = functools.partial(chunk, mesh=tensor.device_mesh, placements=tensor.placements)
    assert_is_shard(tensor.to_local(), whole, cut, tolerance)


@case()
def shards_of_rows_and_columns(group, device):
    count, rank = group.size(), group.rank()
    for shape in [(48, 180), (180, 48), (60, 60), (5, 41, 100), (5, 60, 60), (2, 64), (10, 64)]:
        x = torch.randn(shape).to(device)
        for dim in (-2, -1):
            even = [len(part) for part in torch.arange(shape[dim]).tensor_split(count)]
            uneven = [shape[dim] - 1, *[0] * (count - 2), 1]
            for sizes, accurate, scale in [(even, False, 1e20), (uneven, False, 1), (uneven, True, 1e-20)]:
                shard = (x * scale).split(sizes, dim)[rank]
                got = orthogonalize(shard, group=group, dim=dim, accurate=accurate)
                whole = orthogonalize(x, accurate=accurate)
                assert_is_shard(got, whole, lambda y: y.split(sizes, dim)[rank], FULL if accurate else HALF)  # noqa: B023


@case()
def only_gram_matrices_travel(group, device):
    count = group.size()
    shard = torch.randn(3, 64, 1000).to(device, torch.bfloat16)
    with traffic() as calls:
        orthogonalize(shard, group=group, sizes=[1000] * count)
    assert calls == [("all_reduce", 3 * 8)] + [("all_reduce", 3 * 2 * 64 * 65)] * 2
    shard = shard[:1].repeat(count, 1, 1)
    with traffic() as calls:
        orthogonalize(shard, group=group, dim=-2, sizes=[64] * count)
    assert calls == [("all_to_all_single", shard.nbytes)] * 2


@case()
def transformer_engines_call_works_in_place(group, device):
    context = CusolverMpCtx(group)
    assert (context.rank, context.nranks) == (group.rank(), group.size())
    for shape, dtype, tolerance in [((40, 96), torch.float32, FULL), ((200, 48), torch.bfloat16, 0.02)]:
        x = torch.randn(shape).to(device, dtype)
        shard = x.chunk(context.nranks, 1)[context.rank].contiguous()
        assert newton_schulz(shard, context) is None
        expected = orthogonalized(x, get_coefficients(5)).to(device)
        assert_is_shard(shard, expected, lambda y: y.chunk(context.nranks, 1)[context.rank], tolerance)
    context.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        newton_schulz(shard, context)


@case(2)
def every_rank_refuses_shards_that_do_not_fit(group, device):
    with pytest.raises(ValueError, match="does not fit"):
        orthogonalize(torch.ones(4 + group.rank(), 8, device=device), group=group)


@case()
def dtensors(group, device):
    mesh = DeviceMesh.from_group(group, device)
    for shape in [(50, 130), (5, 130, 50), (2, 64)]:
        x = torch.randn(shape).to(device)
        for placement in [Replicate(), *map(Shard, range(len(shape)))]:
            y = orthogonalize(distribute(x, mesh, [placement]))
            assert (y.placements, y.shape) == ((placement,), x.shape)
            assert_is_distributed(y, orthogonalize(x), HALF)


def model_and_groups(device):
    torch.manual_seed(1)
    widths = [(48, 100), (100, 48), (48, 100), (100, 48), (48, 48), (48, 144), (144, 2)]
    model = nn.Sequential(*(nn.Linear(*pair, bias=pair[1] == 2) for pair in widths)).to(device)

    def groups():
        *matrices, fused, head, bias = model.parameters()
        adamw = {"params": [bias], "algorithm": "adamw"}
        return [{"params": [*matrices, head]}, {"params": [fused], "splits": (24, 12, 12)}, adamw]

    return model, groups


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@case()
def muon_under_ddp(group, device):
    (model, groups), (alone, its_groups) = model_and_groups(device), model_and_groups(device)
    batches = torch.randn(2, group.size(), 16, 48).to(device)
    train(alone, Muon(its_groups(), 0.02, accurate=True), batches)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    with traffic() as calls:
        train(wrapped, Muon(groups(), 0.02, group=group, accurate=True), batches[:, group.rank()])
    assert calls[0] == ("all_gather_into_tensor", 100 * 48 * 4)  # one of the two matrices of that shape
    for param, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert error(param, expected) < FULL
        dist.broadcast(first := param.detach().clone(), group=group, group_src=0)
        assert torch.equal(param, first)


@case()
def optimizers_under_fsdp(group, device):
    kinds = [
        functools.partial(Muon, lr=0.02, accurate=True),
        functools.partial(FusedAdam, eps=1e-4, master_weights=True, exp_avg_sq_dtype=torch.float16),
        functools.partial(FusedSGD, lr=0.1, momentum=0.9),
    ]
    for kind in kinds:
        (model, groups), (alone, its_groups) = model_and_groups(device), model_and_groups(device)
        batches = torch.randn(2, group.size(), 16, 48).to(device)
        train(alone, kind(its_groups()), batches)
        fully_shard(model, mesh=DeviceMesh.from_group(group, device))
        train(model, optimizer := kind(groups()), batches[:1, group.rank()])
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
        set_optimizer_state_dict(model, optimizer := kind(groups()), saved)
        train(model, optimizer, batches[1:, group.rank()])
        for param, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_is_distributed(param, expected, FULL)


def check_muon(mesh, shape, placements, splits, device):
    whole = nn.Parameter(torch.zeros(shape, device=device))
    param = nn.Parameter(distribute(whole.detach(), mesh, placements))
    whole.grad = torch.randn(shape).to(device)
    param.grad = distribute(whole.grad, mesh, placements)
    for each in (whole, param):
        Muon([{"params": [each], "splits": splits}]).step()
    assert_is_distributed(param, whole, HALF)


@case()
def muon_splits_follow_the_whole_shape(group, device):
    mesh = DeviceMesh.from_group(group, device)
    for shape, splits in [((200, 64), (120, 40, 40)), ((200, 64), (30, 10, 10)), ((3, 100, 40), (50, 50))]:
        for dim in range(len(shape)):
            check_muon(mesh, shape, [Shard(dim)], splits, device)


def assert_steps_as_whole(param, make, cut, splits=None, shape=(96, 40)):
    gradient = torch.randn(shape)
    param.data.zero_()
    param.grad = cut(gradient).to(param.device).contiguous()
    make([{"params": [param], "splits": splits}], 0.02, accurate=True).step()
    assert error(param, cut(muon_change(torch.zeros(shape), [gradient], splits))) < FULL


@case(2)
def muon_under_tensor_parallelism(group, device):
    def part(whole, dim=0, sections=1):
        return torch.cat([each.chunk(2, dim)[group.rank()] for each in whole.chunk(sections, dim)], dim)

    options = {"activation": "swiglu", "set_parallel_mode": True, "tp_group": group, "device": device}
    mlp = copy.deepcopy(LayerNormMLP(40, 48, **options))
    for splits in (None, (48, 48), (20, 12)):
        assert_steps_as_whole(mlp.fc1_weight, Muon, functools.partial(part, sections=2), splits)
    assert_steps_as_whole(mlp.fc2_weight, Muon, functools.partial(part, dim=1), shape=(40, 48))
    for dim, stride in [(0, 1), (0, 2), (1, 1)]:
        cut = functools.partial(part, dim=dim, sections=stride)
        marked = nn.Parameter(cut(torch.zeros(96, 40, device=device)))
        vars(marked).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=stride)
        with pytest.raises(ValueError, match="pass tp_group"):
            assert_steps_as_whole(marked, Muon, cut)
        assert_steps_as_whole(marked, functools.partial(Muon, tp_group=group), cut, (64, 32))


@case(2)
def muon_flattens_a_sharded_convolution(group, device):
    for dim in (0, 1) if device == "cpu" else (0,):  # DTensor's all-gather does not take a GPU's tensors through gloo
        mesh, gradient = DeviceMesh.from_group(group, device), torch.randn(41, 6, 3, 3)
        param = nn.Parameter(distribute(torch.zeros_like(gradient, device=device), mesh, [Shard(dim)]))
        param.grad = distribute(gradient.to(device), mesh, [Shard(dim)])
        Muon([param], 0.02, accurate=True).step()
        expected = muon_change(torch.zeros(41, 54), [gradient.flatten(1)]).view(gradient.shape)
        assert error(param.to_local().flatten(), chunk(expected, mesh, [Shard(dim)]).flatten()) < FULL


@case(4)
def muon_under_fsdp_and_tensor_parallelism(group, device):
    mesh = DeviceMesh(device, [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    mlp = LayerNormMLP(40, 96, set_parallel_mode=True, tp_group=mesh.get_group("tp"), device=device)
    fully_shard(mlp, mesh=mesh["dp"])
    for dim, (param, gradient) in enumerate(
        [(mlp.fc1_weight, torch.randn(96, 40)), (mlp.fc2_weight, torch.randn(40, 96))]
    ):
        own = gradient.chunk(2, dim)[mesh.get_local_rank("tp")]
        param.grad = distribute(own.to(device), mesh["dp"], [Shard(0)])
        param.data.zero_()
        Muon([param], 0.02, accurate=True).step()
        expected = muon_change(torch.zeros_like(gradient), [gradient]).chunk(2, dim)[mesh.get_local_rank("tp")]
        assert error(param.full_tensor(), expected) < FULL


@case(4)
def meshes_of_two_axes(group, device):
    mesh = DeviceMesh(device, [[0, 1], [2, 3]])
    x = torch.randn(100, 48).to(device)
    for placements in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)]):
        assert_is_distributed(orthogonalize(distribute(x, mesh, placements)), orthogonalize(x), HALF)
        check_muon(mesh, (100, 48), placements, (60, 40), device)
    halves = DTensor.from_local(x * (0.5 if dist.get_rank() < 2 else -1), mesh, [Partial(), Replicate()])
    assert_is_distributed(orthogonalize(halves), orthogonalize(-x), HALF)


@case(3)
def only_the_named_group_takes_part(group, device):
    pair = dist.new_group([1, 2])
    if group.rank() == 0:
        model, groups = model_and_groups(device)
        train(model, Muon(groups()), torch.randn(1, 16, 48, device=device))
        return
    x = torch.randn(40, 100).to(device)
    own = functools.partial(torch.narrow, dim=0, start=20 * pair.rank(), length=20)
    assert_is_shard(orthogonalize(own(x), group=pair, dim=0), orthogonalize(x), own, HALF)
    muon_under_ddp(pair, device)


def in_the_world(function, device):
    function(dist.group.WORLD, device)


@pytest.mark.parametrize(("function", "count"), CASES)
def test_processes_give_the_result_of_one(device, function, count):
    if device == "cuda" and function in (meshes_of_two_axes, muon_under_fsdp_and_tensor_parallelism):
        pytest.skip("DTensor's own all-gather does not take a GPU's tensors through gloo")
    if function is optimizers_under_fsdp and torch.__version__ < (2, 10):
        pytest.skip("in PyTorch 2.8 gloo sums the gradients that FSDP2 asks it to average")
    ranks.run(count, in_the_world, function, device)
