"""FusedAdam, FusedSGD and the multi-tensor functions against PyTorch's optimizers in float64, and what Muon shares."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import octavo.pytorch as te
from octavo.pytorch import optimizers
from octavo.pytorch._bridge import native
from octavo.pytorch.optimizers import FusedAdam, FusedSGD, Muon, multi_tensor_applier
from octavo.recipe import Float8BlockScaling, Float8CurrentScaling
from support.checks import BF16, FP16, FP32, each, each_dtype
from support.reference_optimizers import error

SHAPES = [(33, 300), (256,), (1,), (0, 4), (), (2, 3, 5)]
MATRICES = [(40, 72), (40, 72), (50, 36)]
FP8 = torch.uint8
KINDS = {
    "adam": lambda params: FusedAdam(params, 0.01, weight_decay=0.1),
    "capturable": lambda params: FusedAdam(params, 0.01, capturable=True, master_weights=True),
    "narrow": lambda params: FusedAdam(
        params,
        0.01,
        capturable=True,
        master_weights=True,
        master_weight_dtype=FP16,
        exp_avg_dtype=FP8,
        exp_avg_sq_dtype=FP8,
    ),
    "bf16": lambda params: FusedAdam(params, 0.01, exp_avg_dtype=BF16, exp_avg_sq_dtype=BF16),
    "half": lambda params: FusedAdam(params, 0.01, exp_avg_dtype=BF16, exp_avg_sq_dtype=FP16),
    "remainders": lambda params: FusedAdam(params, 0.01, master_weights=True, store_param_remainders=True),
    "sgd": lambda params: FusedSGD(params, 0.01, 0.9, master_weights=True),
    "dampened": lambda params: FusedSGD(params, 0.01, 0.9, dampening=0.5),
    "muon": lambda params: Muon([{"params": params[:-1]}, {"params": params[-1:], "algorithm": "adamw"}], 0.01),
}


def make(shapes, device, dtype=FP32):
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def twins(params, dtype=None):
    return [nn.Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def give_gradients(step, *lists, scale=1.0):
    """The same for each list, and exact in every dtype."""
    generator = torch.Generator().manual_seed(step)
    for params in zip(*lists, strict=True):
        gradient = torch.randint(-127, 128, params[0].shape, generator=generator) / 64 * scale
        for param in params:
            param.grad = gradient.to(param.device, param.dtype, copy=True)


def train(steps, *all_optimizers, scale=1.0):
    for step in steps:
        lists = [[param for group in each.param_groups for param in group["params"]] for each in all_optimizers]
        give_gradients(step, *lists, scale=scale)
        for optimizer in all_optimizers:
            optimizer.step()


def assert_close(params, expected, tolerance=2e-6):
    for param, reference in zip(params, expected, strict=True):
        torch.testing.assert_close(param.detach().double(), reference.detach().double(), rtol=tolerance, atol=tolerance)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict()["state"], second.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.kernels
@each("adam_w_mode", [True, False])
@each("capturable", [True, False])
def test_adam_follows_pytorchs_under_a_schedule(device, adam_w_mode, capturable):
    params = make(SHAPES + [(7,)] * 100, device)
    expected = twins(params, torch.float64)
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}
    ours = FusedAdam(params, **settings, adam_w_mode=adam_w_mode, capturable=capturable)
    theirs = (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(expected, **settings)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=9) for optimizer in (ours, theirs)]
    for step in range(4):
        train([step], ours, theirs)
        for schedule in schedules:
            schedule.step()
    assert_close(params, expected)
    assert ours.param_groups[0]["step"] == 4
    assert ours.state[params[0]].keys() == {"exp_avg", "exp_avg_sq"}


def test_adam_without_bias_correction(device):
    (param,) = make([(5,)], device)
    expected = param.detach() - 0.5 * 0.1 / 0.001**0.5
    param.grad = torch.ones_like(param)
    FusedAdam([param], torch.tensor(0.5), bias_correction=False).step()
    assert_close([param], [expected], 1e-4)


@pytest.mark.kernels
@each("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5, "dampening": 0.3}])
def test_sgd_follows_pytorchs(device, options):
    params = make(SHAPES, device)
    expected = twins(params, torch.float64)
    settings = {"lr": 0.01, "weight_decay": 0.1, **options}
    train(range(4), FusedSGD(params, **settings), torch.optim.SGD(expected, **settings))
    assert_close(params, expected)


def test_sgd_can_keep_the_decay_out_of_the_momentum(device):
    (param,) = make([(9,)], device)
    start, param.grad = param.detach().clone(), torch.ones_like(param)
    optimizer = FusedSGD([param], 0.1, 0.9, weight_decay=0.5, wd_after_momentum=True)
    optimizer.step()
    assert_close([param, optimizer.state[param]["momentum_buffer"]], [0.95 * start - 0.1, param.grad])


@pytest.mark.kernels
@each_dtype
@each("kinds", [(FusedAdam, torch.optim.Adam), (FusedSGD, torch.optim.SGD)])
def test_masters_keep_steps_that_the_parameters_are_too_coarse_for(device, dtype, kinds):
    params = make(SHAPES, device, dtype)
    expected = twins(params, torch.float64)
    optimizer = kinds[0](params, 1e-4, master_weights=True)
    train(range(4), optimizer, kinds[1](expected, 1e-4))
    masters = [optimizer.state[param]["master_param"] for param in params]
    assert_close(masters, expected, 5e-7)
    assert_close(params, [master.to(dtype) for master in masters], 0)


@pytest.mark.kernels
def test_remainders_hold_the_bits_of_masters(device):
    params = make(SHAPES, device, BF16)
    others = twins(params)
    ours, whole = KINDS["remainders"](params), FusedAdam(others, 0.01, master_weights=True)
    train(range(4), ours, whole)
    for param, other in zip(params, others, strict=True):
        remainder, master = ours.get_unscaled_state(param, "master_param"), whole.state[other]["master_param"]
        assert remainder.dtype is torch.int16
        assert torch.equal((param.detach().float().view(torch.int32) + remainder).view(FP32), master)
        assert ((param - master).abs() <= master.abs() * 2**-8).all()


@pytest.mark.kernels
@each("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize(("dtype", "unit"), [(FP16, 2**-10), (BF16, 2**-7), (FP8, 2**-3)], ids=str)
def test_narrow_moments(device, dtype, unit, scale):
    params = make([(33, 300)], device)
    expected, start = twins(params, torch.float64), params[0].detach().clone()
    ours = FusedAdam(params, 0.1, eps=1e-8 * scale, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    theirs = torch.optim.Adam(expected, 0.1, eps=1e-8 * scale)
    train(range(4), ours, theirs, scale=scale)
    assert error(params[0] - start, expected[0] - start) < unit
    for name in ("exp_avg", "exp_avg_sq"):
        assert ours.state[params[0]][name].dtype is dtype
        assert error(ours.get_unscaled_state(params[0], name), theirs.state[expected[0]][name]) < unit


@pytest.mark.kernels
def test_all_in_bf16_rounds_what_fp32_parameters_get(device):
    params = make(SHAPES, device, BF16)
    wide = twins(params, FP32)
    ours, theirs = KINDS["bf16"](params), KINDS["bf16"](wide)
    for step in range(3):
        train([step], ours, theirs)
        for param in wide:
            param.data = param.data.bfloat16().float()
    assert_close(params, wide, 0)
    assert_same_state(ours, theirs)


@each("dtype", [BF16, FP8])
def test_narrow_second_moments_decay(device, dtype):
    (param,) = make([(4096,)], device)
    optimizer = FusedAdam([param], exp_avg_sq_dtype=dtype)
    optimizer.set_scaled_state(param, "exp_avg_sq", torch.ones_like(param))
    param.grad = torch.zeros_like(param)
    for _ in range(200):
        optimizer.step()
    assert float(optimizer.get_unscaled_state(param, "exp_avg_sq").mean()) == pytest.approx(0.999**200, rel=0.01)


def test_an_outlier_gives_its_neighbours_no_huge_step(device):
    param = nn.Parameter(torch.zeros(256, device=device))
    optimizer = FusedAdam([param], 1.0, exp_avg_sq_dtype=FP8)
    for gradient in (torch.tensor([1e4] + [1.0] * 255), torch.zeros(256)):
        param.grad = gradient.to(device)
        optimizer.step()
    assert param.abs().max() < 2


@each("kind", KINDS)
def test_resuming_gives_the_same_bits(device, kind):
    params = make(MATRICES, device, BF16)
    optimizer = KINDS[kind](params)
    train(range(3), optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    others = twins(params)
    resumed, copied = KINDS[kind](others), copy.deepcopy(optimizer)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    train(range(3, 6), optimizer, resumed, copied)
    assert_close(others, params, 0)
    assert_same_state(resumed, optimizer)
    assert_same_state(copied, optimizer)


@each("kind", ["narrow", "remainders", "sgd", "muon"])
def test_stored_state_of_the_first_release_loads(kind):
    saved = torch.load(Path(__file__).parents[2] / "data" / "optimizers-v1.pt", weights_only=True)[kind]
    optimizer = KINDS[kind](make([(3, 5), (5,)], "cpu", BF16))
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    train([0], optimizer)


@each("kind", ["adam", "sgd", "muon"])
def test_state_of_a_later_format_is_refused(kind):
    writer, reader = (KINDS[kind](make(MATRICES, "cpu")) for _ in range(2))
    train([0], writer)
    saved = writer.state_dict()
    saved["param_groups"][-1]["octavo_format_version"] = 2
    with pytest.raises(ValueError, match="format version must be 1, got 2"):
        reader.load_state_dict(saved)
    assert not reader.state


def test_adam_continues_from_pytorchs_state(device):
    expected = make(MATRICES, device)
    theirs = torch.optim.AdamW(expected, 0.01)
    train(range(3), theirs)
    params = twins(expected)
    ours = FusedAdam(params)
    ours.load_state_dict(theirs.state_dict())
    train(range(3, 5), ours, theirs)
    assert_close(params, expected)
    with pytest.raises(ValueError, match="adam_w_mode must be False"):
        ours.load_state_dict(torch.optim.Adam(expected, weight_decay=0.1).state_dict())
    with pytest.raises(ValueError, match="a saved state must be of"):
        Muon(params).load_state_dict(theirs.state_dict())


def test_a_bad_state_is_refused_and_changes_nothing(device):
    params = make(MATRICES, device, BF16)
    optimizer = KINDS["half"](params)
    train([0], optimizer)
    before = copy.deepcopy(optimizer)
    for kind, shapes, message in [
        ("adam", MATRICES[::-1], "shape of exp_avg"),
        ("adam", MATRICES[1:], "sizes of the saved groups"),
        ("remainders", MATRICES, "master weights"),
        ("dampened", MATRICES, "a saved state must be of"),
    ]:
        other = KINDS[kind](make(shapes, device, BF16))
        train([0], other)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other.state_dict())
    assert_same_state(optimizer, before)


@pytest.mark.kernels
@each("kind", KINDS)
def test_parameters_may_be_any_views(device, kind):
    storage = torch.randn(3, 40 * 72 + 3).to(device, BF16)
    views = [storage[0, 1:-2].view(40, 72), storage[1, :-3].view(72, 40).T, storage[2, :-3].view(40, 72)[:, ::2]]
    params, before = [nn.Parameter(view) for view in views], storage.clone()
    expected = [nn.Parameter(view.clone(memory_format=torch.contiguous_format)) for view in views]
    train(range(2), KINDS[kind](params), KINDS[kind](expected))
    assert_close(params, expected, 0)
    assert torch.equal(storage[:, -2:], before[:, -2:])
    assert torch.equal(storage[2, 1::2], before[2, 1::2])


@each("kind", KINDS)
def test_grad_scaler_unscales_and_skips_an_overflow(device, kind):
    params = make(MATRICES, device, BF16 if device == "cpu" else FP32)
    expected = twins(params)
    scaled, plain = KINDS[kind](params), KINDS[kind](expected)
    scaler = torch.amp.GradScaler(device, 1024.0)
    for step in range(5):
        give_gradients(step, params, scale=float(scaler.scale(torch.ones((), device=device))))
        if step in (0, 3):
            params[1].grad[0, 0] = torch.inf
        else:
            train([step], plain)
        if step == 2:
            scaler.unscale_(scaled)
        scaled.step(grad_scaler=scaler) if step == 4 else scaler.step(scaled)
        scaler.update()
        assert_close(params, expected, 0)
    assert_same_state(scaled, plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each("kind", ["capturable", "narrow", "sgd", "muon"])
def test_cuda_graph_replays_steps(kind):
    params = make(MATRICES, "cuda", BF16)
    expected = twins(params)
    graphed, eager = KINDS[kind](params), KINDS[kind](expected)
    rate = torch.tensor(0.01, device="cuda")
    for group in graphed.param_groups + eager.param_groups:
        group["lr"] = rate
    train([0], graphed, eager)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in range(1, 4):
        rate.mul_(0.5)
        train([step], eager)
        for param, other in zip(params, expected, strict=True):
            param.grad.copy_(other.grad)
        graph.replay()
    assert_close(params, expected, 0)
    assert_same_state(graphed, eager)


@each("kind", ["adam", "capturable", "remainders", "sgd", "muon"])
@each("recipe", [Float8CurrentScaling, Float8BlockScaling])
def test_quantized_parameters_follow_an_fp32_master(device, kind, recipe):
    with te.quantized_model_init(recipe=recipe(), preserve_high_precision_init_val=True):
        params = [te.Linear(64, 48, bias=False, params_dtype=BF16, device=device).weight for _ in range(2)]
    expected = [nn.Parameter(param.get_high_precision_init_val().to(device, FP32)) for param in params]
    optimizer = KINDS[kind](params)
    train(range(3), optimizer, KINDS[kind](expected))
    masters = [optimizer.state[param]["master_param"] for param in params]
    assert_close(masters, expected)
    for param, master in zip(params, masters, strict=True):
        assert torch.equal(param.dequantize(dtype=FP32), param.quantizer(master).dequantize())


def test_a_skipped_step_leaves_quantized_weights_that_were_loaded(device):
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        weight = te.Linear(64, 48, bias=False, device=device).weight
    with torch.no_grad():
        before = weight.copy_(torch.randn(48, 64)).dequantize()
    optimizer, scaler = KINDS["narrow"]([weight]), torch.amp.GradScaler(device)
    weight.grad = scaler.scale(torch.full((48, 64), torch.inf, device=device))
    scaler.step(optimizer)
    assert torch.equal(weight.dequantize(), before)
    assert error(optimizer.get_unscaled_state(weight, "master_param"), before) < 2**-10


@each("kind", ["adam", "sgd", "muon"])
def test_autograd_and_weight_caches_see_a_step(device, kind):
    params = make(MATRICES, device)
    loss = params[0].square().sum()
    train([0], KINDS[kind](params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_decoupled_gradients_closures_and_missing_gradients(device):
    params = make(MATRICES, device, BF16)
    expected = twins(params, FP32)
    ours = FusedAdam(params, master_weights=True, use_decoupled_grad=True)
    give_gradients(0, expected[:2])
    for param, other in zip(params, expected, strict=True):
        param.decoupled_grad = other.grad
    torch.optim.Adam(expected).step()
    assert ours.step(torch.is_grad_enabled) is True
    assert_close([ours.state[param]["master_param"] for param in params[:2]] + params[2:], expected)
    ours.zero_grad(set_to_none=False)
    assert not params[0].decoupled_grad.any()
    ours.zero_grad()
    assert params[0].decoupled_grad is None


def test_a_bad_gradient_stops_a_step_before_it_changes_anything():
    params = make(MATRICES[:2], "cpu")
    before, optimizer = twins(params), FusedAdam([{"params": [param]} for param in params])
    give_gradients(0, params)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(TypeError, match="must be dense"):
        optimizer.step()
    assert_close(params, before, 0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"amsgrad": True}, "AMSGrad"),
        (FusedAdam, {"lr": -1}, "lr must be"),
        (FusedAdam, {"betas": (0.9, 1.0)}, "betas must be two numbers"),
        (FusedAdam, {"eps": float("nan")}, "eps must be"),
        (FusedAdam, {"exp_avg_dtype": torch.int8}, "exp_avg_dtype must be"),
        (FusedAdam, {"master_weight_dtype": BF16}, "master_weight_dtype must be"),
        (FusedSGD, {"nesterov": True}, "nesterov must be"),
        (FusedSGD, {"momentum": -0.1}, "momentum must be"),
    ],
)
def test_bad_arguments(kind, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        kind(make(MATRICES, "cpu"), **options)


@pytest.mark.kernels
@each_dtype
def test_multi_tensor_scale(device, dtype):
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    sources = [param.detach() for param in make(SHAPES, device, dtype)]
    targets = [torch.empty_like(source, dtype=FP32) for source in sources]
    multi_tensor_applier(optimizers.multi_tensor_scale, flag, [sources, targets], 0.3)
    assert_close(targets, [source.float() * 0.3 for source in sources], 0)
    assert flag == 0
    sources[0][-1, -1] = torch.inf
    expected = [source * 2 for source in sources]
    multi_tensor_applier(
        optimizers.multi_tensor_scale_tensor, flag, [sources, sources], torch.tensor(2.0, device=device)
    )
    assert_close(sources, expected, 0)
    assert flag == 1


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "scale"), [(FP32, 1e-25), (FP32, 1e25), (FP16, 1e3), (BF16, 1)], ids=str)
def test_multi_tensor_l2norm(device, dtype, scale):
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    tensors = [param.detach() * scale for param in make([(70001,), *SHAPES] + [(7,)] * 100, device, dtype)]
    tensors += [tensors[0][1:], tensors[1].T]
    expected = torch.stack([tensor.double().norm() for tensor in tensors])
    norm, norms = multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [tensors], True)
    torch.testing.assert_close((norm[0].double(), norms.double()), (expected.norm(), expected), rtol=2e-7, atol=0)
    half, none = optimizers.multi_tensor_unscale_l2norm(0, flag, [tensors], torch.full((1,), 0.5, device=device))
    assert (half, none.numel(), flag) == (norm / 2, 0, 0)
    assert optimizers.multi_tensor_l2norm(0, flag, [[]])[0] == 0
    tensors[2][3] = torch.nan
    assert optimizers.multi_tensor_l2norm(0, flag, [tensors])[0].isnan()
    assert flag == 1


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ("rule=lion", {}, "one of adam"),
        ("rule=adam", {}, "option lr is required"),
        ("rule=adam lr=1 nesterov=1", {}, "nesterov is unknown or has no effect"),
        ("rule=adam lr=1", {"lr": torch.ones(1)}, "lr is unknown or has no effect"),
        ("rule=adam lr=1", {"first.0": torch.zeros(299)}, "first.0 must have shape"),
        ("rule=adam lr=1", {"param.0": torch.zeros(600)[::2]}, "param.0 must be contiguous"),
        ("rule=adam lr=1", {"second.0": torch.zeros(300).half()}, "second.0.scale_inv is required"),
        ("rule=adam lr=1", {"master.0": torch.zeros(300).bfloat16()}, "needs a bfloat16 param.0"),
        ("rule=adam lr=1", {"param.2": torch.zeros(300)}, "param.2 is unknown"),
    ],
)
def test_the_core_refuses_a_bad_update(options, changes, message):
    inputs = {f"{name}.0": torch.zeros(300) for name in ("gradient", "param", "first", "second")}
    with pytest.raises(ValueError, match=message):
        native.run("update", options, {**inputs, "step": torch.ones(1, dtype=torch.int32), **changes})
