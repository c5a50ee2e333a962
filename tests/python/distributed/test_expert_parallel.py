"""Expert parallelism: its chunks, what travels, and what runs meanwhile."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.recipe import Int8RowScaling
from support.checks import BF16, FP32, assert_same, each, hook_parts, quantized, random, step
from support.experts import filled
from support.parallel_checks import assert_near, mesh_of, needs_recent_fsdp, on_ranks, own, summed, traffic
from support.tensor_parallel import GATHERED

OPTIONS = {"score_function": "sigmoid", "expert_bias": True, "bias": True}


def pair(device, sizes=(136, 24, 16), dtype=FP32, **options):
    """A layer on one process, and this rank's part of it."""
    torch.manual_seed(1)
    make = functools.partial(te.MoE, *sizes, params_dtype=dtype, device=device, **OPTIONS, **options)
    whole, part = filled(make()), make(expert_group=dist.group.WORLD)
    # A GPU sums the logits in an order that depends on the number of tokens. On this grid the sums are exact.
    whole.router_weight.data.mul_(16).round_().div_(16)
    part.load_state_dict({name: own(x) if "experts." in name else x for name, x in whole.state_dict().items()})
    return whole, part


def tokens(module, counts):
    """Those of all ranks, which E4M3 holds exactly; their gradient; and this rank's range."""
    weight, rank = module.router_weight, dist.get_rank()
    x, dy = (random((sum(counts), module.hidden_size), weight.dtype, weight.device) for _ in "xy")
    return x.mul(4).round().clamp(-15, 15) / 4, dy, slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def assert_equals_one_process(found, expected, mine, dtype=FP32):
    """An expert sees the rows of one process in their order, so its gradients have the same bits."""
    for name, value in expected.items():
        if name.startswith("experts."):
            assert_same(found[name], own(value))
        elif name in "xy":
            assert_near({name: found[name]}, {name: value[mine]}, dtype)
        else:
            assert_near({name: summed(found[name])}, {name: value}, dtype)


def compare(device, recipe, chunks, hooked_ranks=(), **options):
    whole, part = pair(device, dispatch_chunks=chunks, **options)
    if dist.get_rank() in hooked_ranks:
        hook_parts(part)
    for counts in [70, 0, 1, 33], [3, 150, 0, 0], [0] * 4:  # delayed scales come from the step before
        x, dy, mine = tokens(whole, counts[: dist.get_world_size()])
        expected, found = step(whole, x, dy, GATHERED[recipe]), step(part, x[mine], dy[mine], GATHERED[recipe])
        assert_equals_one_process(found, expected, mine, x.dtype)
        with torch.no_grad(), quantized(GATHERED[recipe]):
            assert_near({"y": part(x[mine])}, {"y": whole(x)[mine]}, x.dtype)
        for module in whole, part:
            module.expert_bias[:4] = -9  # so that a chunk, or a whole rank, gets nothing


@each("recipe", [name for name in GATHERED if "nvfp4" not in name])  # whose scales span the experts of a chunk
def test_chunks_equal_one_process_under_each_recipe(device, recipe):
    on_ranks(2, compare, device, recipe, 4)


@each("chunks", [1, 2, 4])
@each("hooked_ranks", [(), (1,), (0, 1, 2, 3)])
def test_any_rank_may_call_its_experts_by_themselves(device, chunks, hooked_ranks):
    on_ranks(4, compare, device, "plain", chunks, hooked_ranks, shared_ffn_hidden_size=16)


@each("hooked_ranks", [(), (1,)])
def test_odd_sizes_in_bfloat16(device, hooked_ranks):
    on_ranks(2, compare, device, "block", 3, hooked_ranks, sizes=(21, 5, 6), dtype=BF16)


def in_nvfp4(device):
    whole, part = pair(device)
    x, dy, mine = tokens(whole, [70, 30])
    expected, plain = (
        {name: value[mine] if name in "xy" else own(value) for name, value in results.items() if "router" not in name}
        for results in (step(whole, x, dy, GATHERED["nvfp4"]), step(whole, x, dy))
    )
    found = step(part, x[mine], dy[mine], GATHERED["nvfp4"])
    assert_near({name: found[name] for name in expected}, expected, FP32, plain)


def test_nvfp4_stays_within_its_rounding(device):
    on_ranks(2, in_nvfp4, device)


def in_int8(device):
    whole, part = pair(device)
    _, dy, mine = tokens(whole, [70, 30])
    x = dy.flip(0)  # which E4M3 would round
    assert_equals_one_process(
        step(part, x[mine], dy[mine], Int8RowScaling()), step(whole, x, dy, Int8RowScaling()), mine
    )


def test_tokens_for_int8_are_not_rounded_on_their_way():
    on_ranks(2, in_int8, "cpu")


def wanting_other_gradients(device, lacking, hooked):
    whole, part = pair(device, (32, 8, 8))
    hook_parts(part, hooked)
    x, dy, mine = tokens(whole, [9, 0 if lacking == "tokens" else 5])
    expected, is_first = step(whole, x, dy), dist.get_rank() == 0
    given = x[mine].requires_grad_(is_first and lacking == "tokens")
    part.experts.requires_grad_(is_first or lacking == "tokens")
    part(given).backward(dy[mine])
    found = {name: leaf.grad for name, leaf in [("x", given), *part.named_parameters()] if leaf.requires_grad}
    assert_equals_one_process(found, {name: expected[name] for name in found}, mine)


@each("lacking", ["tokens", "trained experts"])
@each("hooked", [(), ("experts",)])
def test_ranks_may_want_different_gradients(device, lacking, hooked):
    on_ranks(2, wanting_other_gradients, device, lacking, hooked)


def losses_apart(device):
    whole, part = pair(device, (32, 8, 8), aux_loss_coeff=1.0)
    x, _, mine = tokens(whole, [9, 0])
    for module, rows in (whole, x), (part, x[mine]):
        module(rows)[1].backward()
    assert_near({"router": summed(part.router_weight.grad)}, {"router": whole.router_weight.grad}, FP32)


def test_the_loss_of_a_rank_without_tokens_has_a_gradient(device):
    on_ranks(2, losses_apart, device)


def adding_in_place(device, spread):
    whole, part = pair(device, (32, 8, 8), shared_ffn_hidden_size=8)
    x, dy, mine = tokens(whole, [6, 6])
    expected, module = step(whole, x, dy), part if spread else whole
    hook_parts(module)
    kept = set(module.experts.parameters())
    fully_shard(module, mesh=mesh_of(device, dp=2), ignored_params=kept, reshard_after_forward=True)
    found = step(module, x[mine], dy[mine], call=lambda x: module(x).add_(x))
    assert_near({"x": found["x"]}, {"x": (expected["x"] + dy)[mine]}, FP32)


@needs_recent_fsdp
@each("spread", [False, True])
def test_a_residual_may_be_added_in_place_under_fsdp(device, spread):
    on_ranks(2, adding_in_place, device, spread)


def accumulate(device, width, dtype):
    whole, part = modules = pair(device, (32, width, 8), fuse_wgrad_accumulation=True)
    for module in modules:
        for weight in module.experts.fc1_weight, module.experts.fc2_weight:
            weight.main_grad = torch.ones_like(weight, dtype=dtype)
    for first in None, True, False:
        x, dy, mine = tokens(whole, [20, 9])
        for module, rows in (whole, slice(None)), (part, mine):
            step(module, x[rows], dy[rows], GATHERED["delayed"], functools.partial(module, is_first_microbatch=first))
        for name in "fc1_weight", "fc2_weight":
            assert_same(getattr(part.experts, name).main_grad, own(getattr(whole.experts, name).main_grad))


@each("width", [16, 5])
@each("dtype", [FP32, BF16])
def test_chunks_accumulate_into_main_grad_with_kept_weights(device, width, dtype):
    on_ranks(2, accumulate, device, width, dtype)


def in_flight_together(device, keeping):
    whole, part = pair(device, (32, 8, 8))
    batches = [tokens(whole, counts) for counts in ([5, 7], [7, 5])]
    inputs = [x[mine].requires_grad_() for x, _, mine in batches]
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
    with copying if keeping == "copies" else contextlib.nullcontext():
        outputs = [checkpoint(part, x, use_reentrant=False) if keeping == "nothing" else part(x) for x in inputs]
    if keeping == "nothing":  # the second pass then routes otherwise, as it would on one process
        for module in whole, part:
            module.expert_bias[0] = -9
    for (x, dy, mine), given, y in zip(batches, inputs, outputs, strict=True):
        y.backward(dy[mine])
        assert_near({"x": given.grad}, {"x": step(whole, x, dy)["x"][mine]}, FP32)


@each("keeping", ["all", "copies", "nothing"])
def test_each_backward_pass_has_the_counts_of_its_own_call(device, keeping):
    on_ranks(2, in_flight_together, device, keeping)


def costs(device):
    whole, part = pair(device, (256, 16, 8), BF16, return_counts=True)
    x, _, mine = tokens(whole, [300, 100])
    counts = whole(x)[1]
    copies, arriving = 2 * len(x[mine]), int(own(counts).sum())
    with traffic() as calls, quantized(GATHERED["block"]):
        part(x[mine].requires_grad_())[0].sum().backward()
    # The counts; then codes and scales, their results, and both gradients.
    assert sum(size for _, size in calls) == 8 * 4 + arriving * (256 + 2 * 4 + 512) + copies * 2 * 512

    with FlopCounterMode(display=False) as counter:
        part(x[mine])
    assert counter.get_total_flops() == 2 * 256 * (len(x[mine]) * 8 + arriving * 3 * 16)

    rooms = set()
    with mock.patch.object(native, "plan", wraps=native.plan) as plan:
        for _ in range(20):
            x, _, mine = tokens(whole, [300, 100])
            part(x[mine])
            chunks, room = plan.call_args.args[2]["arrivals"].shape
            fullest = own(whole(x)[1]).view(chunks, -1).sum(1).max()
            assert fullest <= room <= fullest * 1.125 + 16
            rooms.add(room)
    assert len(rooms) <= 5


def test_traffic_and_room_follow_the_rows_that_arrive(device):
    on_ranks(2, costs, device)


def order_of_steps(device):
    _, part = pair(device, (32, 8, 8), shared_ffn_hidden_size=8)
    steps = te.explain(part, random((9, 32), FP32, device).requires_grad_())

    def order(backward):
        names = [step.name for step in steps if step.backward == backward and not step.name.startswith("router")]
        names = [name for name in names if name.endswith(("all_to_all", "wait", "fprop", "grad"))]
        return " ".join(name.replace(".all_to_all", "").replace("experts.", "E") for name in names)

    assert order(False) == (
        "all_to_all wait dispatch dispatch fc1.fprop "
        "dispatch.wait Efc1.fprop Efc2.fprop collect "
        "dispatch.wait Efc1.fprop Efc2.fprop collect.wait collect "
        "fc2.fprop collect.wait"
    )
    assert order(True) == (
        "dispatch dispatch fc2.dgrad fc2.wgrad fc1.wgrad "
        "dispatch.wait Efc2.wgrad Efc2.dgrad Efc1.dgrad collect Efc1.wgrad "
        "dispatch.wait Efc2.wgrad Efc2.dgrad Efc1.dgrad collect.wait collect Efc1.wgrad "
        "fc1.dgrad collect.wait"
    )


def test_each_transfer_of_rows_has_a_gemm_beside_it(device):
    on_ranks(2, order_of_steps, device)


def refusals(device):
    with pytest.raises(ValueError, match="dispatch_chunks must be a divisor of a rank's 4 experts"):
        te.MoE(32, 8, 8, expert_group=dist.group.WORLD, dispatch_chunks=8, device=device)
    _, part = pair(device, (32, 8, 8))
    part.experts = te.GroupedMLP(8, 32, 8, device=device)
    with pytest.raises(ValueError, match="counts must have shape"):
        part(random((4, 32), FP32, device))


def test_chunks_and_experts_that_do_not_fit_are_refused(device):
    on_ranks(2, refusals, device)
