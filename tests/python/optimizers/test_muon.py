"""Muon against PyTorch's, and against float64 steps through an SVD."""

import copy
import inspect

import pytest
import torch
from torch import nn

import octavo.pytorch as te
from octavo.pytorch import get_coefficients
from octavo.pytorch._optimizers import muon as _muon
from octavo.pytorch.optimizers import Muon
from support.checks import BF16, each
from support.reference_optimizers import error, muon_change, orthogonalized

needs_pytorchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")


def step_with(optimizer, params, gradients):
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient.to(param.device, param.dtype, copy=True)
    optimizer.step()


def zeros(shapes, device, dtype=torch.float32):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) for shape in shapes]


@needs_pytorchs
def test_arguments_defaults_and_state_are_pytorchs():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (Muon, torch.optim.Muon))
    positional = [(each.name, each.default) for each in ours if each.kind is not each.KEYWORD_ONLY]
    assert positional == [(each.name, each.default) for each in theirs]
    saved, gradient = [], torch.randn(8, 16)
    for kind in (Muon, torch.optim.Muon):
        params = zeros([(8, 16)], "cpu")
        step_with(optimizer := kind(params), params, [gradient])
        saved.append(optimizer.state_dict())
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"])


@needs_pytorchs
@each("options", [{}, {"nesterov": False, "momentum": 0.5}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
def test_either_optimizer_continues_the_others_run(device, options):
    shapes = [(40, 96), (96, 40)]
    runs = [zeros(shapes, device) for _ in range(2)]
    pair = [kind(params, lr=0.5, **options) for kind, params in zip((Muon, torch.optim.Muon), runs, strict=True)]
    for _ in range(2):
        for _ in range(2):
            gradients = [torch.randn(shape) for shape in shapes]
            for optimizer, params in zip(pair, runs, strict=True):
                step_with(optimizer, params, gradients)
        saved = [optimizer.state_dict() for optimizer in pair]
        pair = [kind(params) for kind, params in zip((torch.optim.Muon, Muon), runs, strict=True)]
        for optimizer, state in zip(pair, saved, strict=True):
            optimizer.load_state_dict(state)
    # PyTorch's iterates in BF16, which is itself about 2% from the exact result.
    assert max(map(error, *runs)) < 0.04


@pytest.mark.kernels
@each("accurate", [False, True])
@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        ((48, 100), None),
        ((100, 48), None),
        ((3, 72, 40), None),
        ((176, 64), (96, 40, 40)),
        ((192, 64), (32, 8, 8)),
        ((2, 96, 40), (48, 48)),
    ],
    ids=["wide", "tall", "experts", "qkv", "interleaved", "gated experts"],
)
def test_each_matrix_takes_its_own_step(device, shape, splits, accurate):
    starts = [torch.randn(shape) * 0.1 for _ in range(2)]
    params = [nn.Parameter(start.to(device, copy=True)) for start in starts]
    optimizer = Muon([{"params": params, "splits": splits}], lr=0.02, accurate=accurate)
    gradients = torch.randn(3, 2, *shape) * torch.logspace(-1, 0, shape[-2]).view(-1, 1)
    for step in gradients:
        step_with(optimizer, params, step)
    for number, (param, start) in enumerate(zip(params, starts, strict=True)):
        expected = muon_change(start, gradients[:, number], splits)
        assert error(param.cpu() - start, expected) < (1e-4 if accurate else 0.02)


def test_equal_shapes_share_calls_up_to_a_size(device, native_calls, monkeypatch):
    shapes = [(40, 64)] * 5 + [(2, 40, 64), (64, 40)]
    gradients, runs, calls = [torch.randn(shape) for shape in shapes], [], []
    for elements in (2**29, 3 * 40 * 64):
        monkeypatch.setattr(_muon, "_BATCH_ELEMENTS", elements)
        runs.append(zeros(shapes, device))
        step_with(Muon(runs[-1]), runs[-1], gradients)
        calls.append(len(native_calls) - sum(calls))
    assert calls == [2 * 3, 3 * 3]
    assert max(map(error, *runs)) < 0.005


def test_named_coefficients_leave_bf16_momentum_and_gradients_alone(device):
    params, gradient = zeros([(40, 96)], device, BF16), torch.randn(40, 96).to(device, BF16)
    optimizer = Muon(params, lr=1, momentum=0.5, nesterov=False, ns_coefficients="polar_express")
    step_with(optimizer, params, [gradient])
    assert torch.equal(params[0].grad, gradient)
    assert torch.equal(optimizer.state[params[0]]["momentum_buffer"], gradient / 2)
    assert error(-params[0], orthogonalized(gradient, get_coefficients(5, "polar_express"))) < 0.02


def test_marked_groups_take_adamws_steps(device):
    shapes = [(10, 6), (6,)]
    params, expected = zeros(shapes, device), zeros(shapes, device)
    ours = Muon([{"params": params, "algorithm": "adamw", "betas": (0.9, 0.95)}], lr=0.01)
    theirs = torch.optim.AdamW(expected, 0.01, (0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        gradients = [torch.randn(shape) for shape in shapes]
        step_with(ours, params, gradients)
        step_with(theirs, expected, gradients)
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-7)


def test_a_zero_gradient_only_decays_the_weights(device):
    params = [nn.Parameter(torch.ones(40, 64, device=device)), *zeros([(0, 4)], device)]
    step_with(Muon(params, lr=0.5, weight_decay=0.5), params, [torch.zeros(40, 64), torch.zeros(0, 4)])
    assert (params[0] == 0.75).all()


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.ones(4)]}, "a matrix or a stack"),
        ({"splits": (4, 4, 4)}, "a divisor of the 8 rows"),
        ({"splits": (8, 0)}, "at least 1"),
        ({"splits": 2}, "a sequence"),
        ({"algorithm": "lion"}, "one of muon, adamw"),
        ({"algorithm": "adamw", "splits": (4, 4)}, "absent"),
        ({"adjust_lr_fn": "other"}, "one of original"),
        ({"ns_coefficients": (1, 2)}, "triples"),
        ({"ns_steps": 100}, "under 100"),
        ({"momentum": -1}, "momentum must be"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(group, message):
    optimizer = Muon([torch.ones(8, 4)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.ones(8, 4)], **group})
    assert len(optimizer.param_groups) == 1


@each("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("shape", "flatten"), [((24, 4, 3, 3), None), ((24, 2, 1, 1), None), ((24, 3, 8, 8), True)])
def test_a_convolution_is_one_matrix(device, shape, flatten, layout):
    param, gradient = nn.Parameter(torch.zeros(shape, device=device).to(memory_format=layout)), torch.randn(shape)
    step_with(Muon([{"params": [param], "flatten": flatten}], lr=0.02, accurate=True), [param], [gradient])
    assert error(param.flatten(1), muon_change(torch.zeros(shape).flatten(1), [gradient.flatten(1)])) < 1e-4


@each("shape", [(16, 8, 3), (8, 4, 9), (64, 1, 31), (256, 4, 64), (8, 3, 16, 16)])
def test_a_shape_in_doubt_is_refused_until_it_is_named(shape):
    params, gradient = zeros([shape], "cpu"), torch.randn(shape)
    with pytest.raises(ValueError, match="flatten=True"):
        Muon(params)
    step_with(Muon([{"params": params, "flatten": False}], lr=0.02, accurate=True), params, [gradient])
    assert error(params[0], muon_change(torch.zeros(shape), [gradient])) < 1e-3


class ManyExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(24, 4, 9))


OWNERS = {
    "even window": (lambda: nn.Conv1d(4, 8, 16), True),
    "wide window": (lambda: copy.deepcopy(nn.Conv1d(40, 8, 64)), True),
    "patches": (lambda: nn.Conv2d(3, 8, 16), True),
    "transposed": (lambda: nn.ConvTranspose1d(8, 4, 8), True),
    "experts": (lambda: te.GroupedLinear(24, 9, 4, single_grouped_weight=True, device="cpu"), False),
    "foreign experts": (ManyExperts, False),
}


@each("name", OWNERS)
def test_the_owner_tells_a_convolution_from_a_stack(name):
    build, is_one = OWNERS[name]
    owner = build()
    param, gradient = nn.init.zeros_(owner.weight), torch.randn(owner.weight.shape)
    step_with(Muon([param], lr=0.02, accurate=True), [param], [gradient])
    matrices = (lambda x: x.flatten(1)) if is_one else (lambda x: x)
    assert error(matrices(param), muon_change(matrices(torch.zeros(param.shape)), [matrices(gradient)])) < 1e-3
