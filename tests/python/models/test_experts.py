"""Converted stacks of experts in every layout of Transformers' interface, against a float64 loop over the choices."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import GptOssConfig
from transformers.activations import ACT2FN
from transformers.integrations import moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowScaling, MXFP8BlockScaling
from support.checks import BF16, each
from support.models import converted_copy, relative_error

COUNT = 5


def own_gate(self, hidden):
    return hidden[..., ::2].sin() * hidden[..., 1::2]


def experts_class(gate=None, **layout):
    class Experts(nn.Module):
        def __init__(self, config, width, inner, activation):
            super().__init__()
            self.num_experts, self.act_fn, self.alpha, self.limit = COUNT, ACT2FN[activation], 1.5, 0.8
            gated = layout.get("has_gate", True)
            shapes = {"gate_up_proj" if gated else "up_proj": (inner * (1 + gated), width), "down_proj": (width, inner)}
            for name, shape in shapes.items():
                values = torch.randn(COUNT, *shape[:: -1 if layout.get("is_transposed") else 1]) / shape[1] ** 0.5
                setattr(self, name, nn.Parameter(values))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(0.3 * torch.randn(COUNT, shape[0])))

        def forward(self, *arguments):
            raise NotImplementedError

    if gate is not None:
        Experts._apply_gate = gate
    return moe.use_experts_implementation(Experts, **layout)


LAYOUTS = {
    "plain": (experts_class(), "silu"),
    "transposed": (experts_class(is_transposed=True, has_bias=True), "gelu_pytorch_tanh"),
    "ungated": (experts_class(has_gate=False), "relu2"),
    "gpt-oss": (experts_class(GptOssExperts._apply_gate, is_transposed=True, has_bias=True), "silu"),
    "own gate": (experts_class(own_gate, is_transposed=True, has_bias=True), "silu"),
    "own activation": (experts_class(has_gate=False), "mish"),
}


def build(layout, device, width=24, inner=20):
    kind, activation = LAYOUTS[layout]
    return kind(SimpleNamespace(_experts_implementation="batched_mm"), width, inner, activation).to(device)


def routed(device, tokens=11, width=24, dtype=torch.float32):
    """Expert 3 gets no token, and the choices of COUNT are those of another rank."""
    choices = torch.tensor([0, 1, 2, 4, COUNT])[torch.rand(tokens, 5).argsort()[:, :3]]
    return torch.randn(tokens, width).to(device, dtype), choices.to(device), torch.rand(tokens, 3).to(device)


def loop(experts, x, choices, probs):
    def product(name, expert, rows):
        weight = getattr(experts, name)[expert]
        rows = rows @ (weight if experts.is_transposed else weight.T)
        return rows + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else rows

    y = torch.zeros_like(x)
    for expert in range(COUNT):
        hidden = product("gate_up_proj" if experts.has_gate else "up_proj", expert, x)
        rows = product("down_proj", expert, experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden))
        y = y + rows * (probs * (choices == expert)).sum(1, keepdim=True)
    return y


def results(function, module, x, choices, probs):
    x, probs = x.detach().requires_grad_(), probs.detach().requires_grad_()
    y = function(x, choices, probs)
    dy = torch.arange(y.numel()).sin().view(y.shape).to(y)
    trained = [each for each in module.parameters() if each.requires_grad]
    return y, *torch.autograd.grad(y, [x, probs, *trained], dy)


def errors(converted, original, x, choices, probs):
    exact = copy.deepcopy(original).double()
    expected = results(lambda *given: loop(exact, *given), exact, x.double(), choices, probs.double())
    return list(map(relative_error, results(converted, converted, x, choices, probs), expected))


@pytest.mark.kernels
@each("layout", LAYOUTS)
@each("width", [24, 21])
def test_every_layout_without_a_recipe(device, layout, width, calls):
    original = build(layout, device, width)
    assert max(errors(converted_copy(original), original, *routed(device, width=width))) < 1e-5
    in_pieces = ["permute", "grouped_linear", "grouped_linear", "unpermute"]
    assert calls.labels() == (in_pieces if layout.startswith("own") else ["experts"])


@pytest.mark.kernels
@each("layout", ["plain", "transposed", "gpt-oss", "own gate"])
@each("recipe", [None, DelayedScaling, Float8CurrentScaling, Float8RowScaling, Float8BlockScaling, MXFP8BlockScaling])
def test_every_recipe(device, layout, recipe):
    """The bounds are those of two or three casts in a row. A clamp's gradient is off wherever a rounding crosses it."""
    original = build(layout, device, 160, 128).to(BF16)
    original.limit = 7.0
    found = errors(converted_copy(original, recipe and recipe()), original, *routed(device, 150, 160, BF16))
    assert max(found) < (0.02 if recipe is None else 0.13) and (recipe is None or found[0] > 0.02)


@each("recipe", [Float8CurrentScaling, Float8RowScaling, Float8BlockScaling])
def test_a_transposed_stack_is_cast_as_its_copy_would_be(device, recipe):
    transposed, inputs = build("transposed", device, 160, 136).to(BF16), routed(device, 40, 160, BF16)
    upright = copy.deepcopy(transposed)
    upright.is_transposed = False
    for weight in upright.gate_up_proj, upright.down_proj:
        weight.data = weight.data.mT.contiguous()
    actual, expected = (results(te.convert(each, recipe()), each, *inputs) for each in (transposed, upright))
    assert all(torch.equal(*pair) for pair in zip(actual[:3], expected[:3], strict=True))
    assert torch.equal(actual[3].mT, expected[3])


@pytest.mark.kernels
@each(("layout", "width"), [("plain", 256), ("plain", 24), ("gpt-oss", 128), ("own gate", 40)])
@each("recipe", [None, Float8BlockScaling()])
def test_fp8_weights_are_not_rounded_again(device, layout, width, recipe):
    stored = te.convert(build(layout, device, width, 128).to(BF16), recipe, fp8_weights=True)
    assert isinstance(stored.down_proj, te.QuantizedTensor) and not stored.down_proj.requires_grad
    decoded, inputs = te.convert(te.unconvert(copy.deepcopy(stored)), recipe), routed(device, 33, width, BF16)
    assert type(decoded.down_proj) is nn.Parameter
    for actual, expected in zip(*[results(part, part, *inputs) for part in (stored, decoded)], strict=True):
        assert relative_error(actual, expected) < 1e-3


@pytest.mark.kernels
@each("layout", ["plain", "transposed"])
@each("options", [{}, {"use_f32_scales": True}, {"backward_override": "dequantized"}])
def test_whole_squares_are_multiplied_as_they_are_stored(device, layout, options):
    original, recipe = build(layout, device, 640, 128).to(BF16), Float8BlockScaling(**options)
    for stack in original.gate_up_proj, original.down_proj:  # so that no square can take another's scale
        factors = 2.0 ** torch.randint(-3, 1, (COUNT, *[size // 128 for size in stack.shape[1:]]), device=device)
        stack.data *= factors.repeat_interleave(128, 1).repeat_interleave(128, 2)
    stored, cast = (te.convert(copy.deepcopy(original), recipe, fp8_weights=flag) for flag in (True, False))
    x, choices, probs = routed(device, 9, 640, BF16)
    for actual, expected in zip(*[results(part, part, x, choices, probs)[:3] for part in (stored, cast)], strict=True):
        assert torch.equal(actual, expected)
    steps = {step.name.rpartition(".")[2] for step in te.explain(stored, x.requires_grad_(), choices, probs)}
    assert ("dequantize" in steps) == ("backward_override" in options)


@pytest.mark.kernels
@each("layout", ["plain", "transposed"])
@each(("recipe", "stored"), [(None, True), (Float8BlockScaling(), True), (Float8CurrentScaling(), False)])
def test_one_token_in_inference_gives_what_it_does_in_training(device, layout, recipe, stored):
    """Inference prepares only the weights of the chosen experts."""
    experts = te.convert(build(layout, device, 128, 128).to(BF16), recipe, fp8_weights=stored)
    x, probs = torch.randn(1, 128).to(device, BF16), torch.rand(1, 2).to(device)
    for pair in [4, 1], [0, COUNT]:
        choices = torch.tensor([pair], device=device)
        with torch.no_grad():
            actual = experts(x, choices, probs)
        assert torch.equal(actual, experts(x.clone().requires_grad_(), choices, probs))


@each("layout", ["plain", "own gate"])
def test_bad_and_absent_choices(device, layout):
    experts, (x, choices, probs) = te.convert(build(layout, device)), routed(device)
    choices[2, 1], choices[5], probs[5] = -1, COUNT + 3, torch.nan
    y = experts(x, choices, probs)
    assert y.isnan().any(1).nonzero().tolist() == [[2]] and not y[5].any()
    assert experts(x[:0], choices[:0], probs[:0]).shape == (0, 24)
    y, dx, _, d_weight, *_ = results(experts, experts, x, torch.full_like(choices, COUNT), probs)
    assert not (y.any() or dx.any() or d_weight.any())


@each("change", ["gate", "class's gate", "activation", "activation's hook", "implementation", "function", "forward"])
def test_what_the_user_changes_afterwards_runs(change, monkeypatch):
    kind = experts_class()
    original = kind(SimpleNamespace(_experts_implementation="batched_mm"), 24, 20, "silu")
    converted, (x, choices, probs) = converted_copy(original), routed("cpu")
    inputs = x, choices % COUNT, probs
    before = converted(*inputs)
    for experts in converted, original:
        if change == "gate":
            experts._apply_gate = lambda hidden: own_gate(None, hidden)
        elif change == "activation":
            experts.act_fn = nn.Tanh()
        elif change == "activation's hook":
            experts.act_fn.register_forward_hook(lambda _, __, out: -out)
    if change == "class's gate":
        kind._apply_gate = own_gate
    elif change == "implementation":
        monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "batched_mm", lambda self, x, *_: x)
    elif change == "function":
        monkeypatch.setattr(moe, "_batched_linear", lambda *a, own=moe._batched_linear, **k: 2 * own(*a, **k))
    elif change == "forward":
        kind.forward = lambda self, x, *_: x
    assert relative_error(converted(*inputs), original(*inputs)) < 1e-5 < relative_error(before, original(*inputs))


def test_a_norm_after_each_expert_gets_its_rows_and_their_experts():
    original, (x, choices, probs) = build("plain", "cpu"), routed("cpu")
    converted = converted_copy(original)
    converted.has_post_expert_norm, converted._apply_post_expert_norm = True, lambda rows, ids: rows * ids[:, None]
    assert relative_error(converted(x, choices, probs), loop(original, x, choices, probs * choices)) < 1e-5


def test_a_loop_of_the_users_own_is_reported():
    model = nn.ModuleDict({"experts": build("plain", "cpu"), "linear": nn.Linear(2, 2)})
    model.experts.config._experts_implementation = "eager"
    assert "not Transformers' own" in te.convert(model).conversion_report.skipped["experts"]


@each("layout", ["gpt-oss", "own gate"])
@each("stored", [False, True])
def test_compiled_without_a_break(layout, stored):
    experts = te.convert(build(layout, "cpu"), Float8BlockScaling() if stored else DelayedScaling(), fp8_weights=stored)
    twin = copy.deepcopy(experts)
    torch.compiler.reset()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for tokens in 11, 14, 17:
        inputs = routed("cpu", tokens)
        torch.testing.assert_close(results(compiled, experts, *inputs), results(twin, twin, *inputs), atol=0, rtol=0)


def test_keywords_and_pickling():
    config = GptOssConfig(hidden_size=24, intermediate_size=8, num_local_experts=COUNT)
    original, (x, choices, probs) = GptOssExperts(config), routed("cpu")
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    converted = pickle.loads(pickle.dumps(converted_copy(original)))
    actual = converted(x, routing_weights=probs, router_indices=choices)
    assert relative_error(actual, loop(original, x, choices, probs)) < 1e-5
    assert type(converted)(config)._scaling[0].groups == COUNT


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each("layout", ["plain", "gpt-oss", "own gate"])
def test_cuda_never_waits_for_the_device(layout):
    experts, inputs = te.convert(build(layout, "cuda"), Float8CurrentScaling()), routed("cuda")
    experts(*inputs).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts(*inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
