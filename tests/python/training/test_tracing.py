"""PyTorch's tracers and transforms give the values of an eager call, or raise."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from support.checks import FP32, assert_same, build, each, each_recipe, leaf, quantized, random

each_requirement = each("requires_grad", [False, True])


def linear(device, requires_grad=True):
    return build(te.Linear, 16, 16, dtype=FP32, device=device).requires_grad_(requires_grad)


def accumulating(device, requires_grad):
    layer = te.Linear(16, 16, fuse_wgrad_accumulation=True, device=device).requires_grad_(requires_grad)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    return layer


ENTRIES = {
    "layer": linear,
    "norm": lambda device, wanted: te.RMSNorm(16, device=device).requires_grad_(wanted),
    "loss": lambda *_: lambda x: te.parallel_cross_entropy(x[None], torch.arange(16, device=x.device)[None]),
    "main_grad": accumulating,
    "quantizer": lambda *_: lambda x: te.Float8CurrentScalingQuantizer()(x).dequantize(),
}


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


REFUSED = {
    "vmap": lambda function, x: torch.func.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "dual": with_tangent,
}
if hasattr(torch.jit, "trace"):
    REFUSED["jit"] = lambda function, x: torch.jit.trace(function, x, check_trace=False)
TRACERS = {
    "real": lambda function, x: make_fx(lambda x: function(x))(x),
    "pre_dispatch": lambda function, x: make_fx(lambda x: function(x), pre_dispatch=True)(x),
}


@pytest.mark.filterwarnings("ignore")
@each("entry", ENTRIES)
@each("transform", REFUSED)
@each_requirement
def test_transforms_that_would_miss_the_native_call_are_refused(device, entry, transform, requires_grad):
    with pytest.raises(RuntimeError, match=r"Octavo cannot run under|autograd\.Function"):
        REFUSED[transform](ENTRIES[entry](device, requires_grad), random((16, 16), FP32, device))


@each("entry", ENTRIES)
@each("tracer", TRACERS)
@each_requirement
def test_make_fx(device, entry, tracer, requires_grad):
    function, (x, other) = ENTRIES[entry](device, requires_grad), random((2, 16, 16), FP32, device)
    if entry in ("layer", "norm", "loss"):
        assert_same(TRACERS[tracer](function, x)(other), function(other))
    else:
        with pytest.raises(NotImplementedError, match="cannot be part of a graph"):
            TRACERS[tracer](function, x)


@each_recipe
@each("strict", [False, True])
def test_export(device, recipe, strict):
    layer, (x, other) = linear(device), random((2, 4, 16), FP32, device)
    with quantized(recipe):
        assert_same(torch.export.export(layer, (x,), strict=strict).module()(other), layer(other))


def test_a_traced_backward_pass(device):
    layer, x, other = linear(device), leaf((4, 16), FP32, device), leaf((4, 16), FP32, device)

    def gradients(x):
        return torch.autograd.grad(layer(x).square().sum(), [x, layer.weight])

    assert_same(make_fx(gradients)(x)(other), gradients(other))
    y = layer(x)
    with pytest.raises(NotImplementedError, match="cannot be part of a graph"):
        make_fx(lambda dy: torch.autograd.grad(y, x, dy))(other.detach())


@each_requirement
def test_a_gradient_that_was_not_traced_is_refused(device, requires_grad):
    x = random((4, 16), FP32, device)
    y = torch.export.export(linear(device, requires_grad), (x,)).module()(x.requires_grad_())
    with pytest.raises(RuntimeError, match=r"traced without gradients for \['x'\]"):
        (x + y).sum().backward()


def test_symbolic_tracing_is_refused(device):
    with pytest.raises(TypeError, match="the input must be a tensor, got Proxy"):
        torch.fx.symbolic_trace(torch.nn.Sequential(linear(device)))


def test_fake_tensors(device):
    layer = te.Linear(16, 32, device=device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(4, 16, device=device)
        assert layer(x).shape == (4, 32)
    with pytest.raises(ValueError, match="x must be a dense tensor that holds its values"):
        layer(x)


def test_a_watching_mode_and_an_idle_dual_level_change_nothing(device):
    layer, x = linear(device), random((4, 16), FP32, device)
    expected = layer(x)
    for context in FlopCounterMode(display=False), forward_ad.dual_level():
        with context:
            assert_same(layer(x), expected)


@pytest.mark.filterwarnings("ignore")
@each("transform", ["jvp", "dual"])
@each("compiles", ["layer", "transform"])
def test_tangents_are_not_lost_in_a_compiled_graph(device, transform, compiles):
    torch._dynamo.reset()
    layer, x, run = linear(device, False), random((4, 16), FP32, device), REFUSED[transform]
    if compiles == "layer":
        layer = torch.compile(layer, backend="aot_eager")
        layer(x)
    else:
        run = torch.compile(run, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"Octavo cannot run under|functorch|torch\.func"):
        run(layer, x)


def test_an_onnx_export_needs_its_context_and_takes_a_whole_mask():
    pytest.importorskip("onnxscript")
    layer, x = te.MultiheadAttention(16, 2, device="cpu").eval(), torch.randn(4, 1, 16)
    arguments = (x, torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"inside octavo\.pytorch\.onnx_export"):
        torch.onnx.export(layer, arguments, dynamo=True)
    with te.onnx_export(True):
        program = torch.onnx.export(layer, arguments, dynamo=True)
    torch.testing.assert_close(program.exported_program.module()(*arguments), layer(*arguments))
