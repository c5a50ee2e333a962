"""The kernels that only wide or large tensors reach: the Hopper GEMM, and casts that other kernels do on the side."""

import pytest
import torch

import octavo.pytorch as te
from octavo._spec.blocks import Activation, Linear
from octavo._spec.ops import Sequential
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import run
from octavo.pytorch._quantization.recompute import Caller
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, MMParams
from support.checks import (
    BF16,
    FP16,
    FP32,
    assert_same,
    build,
    each,
    planned_capability,
    quantized,
    random,
    run_op,
    step,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {
    "plain": None,
    "current": Float8CurrentScaling(),
    "fast": Float8CurrentScaling(fp8_gemm_fprop=MMParams(use_split_accumulator=False)),
    "delayed": DelayedScaling(amax_history_len=2),
    "block": Float8BlockScaling(),
}
FORMS = {
    "fast": (E4M3, "tensor", "tensor"),
    "promoted": (E4M3, "tensor", "tensor"),
    "e5m2": (E5M2, "tensor", "tensor"),
    "row": (E4M3, "row", "row"),
    "squares": (E4M3, "block", "square"),
    "columns": (E4M3, "block", "block"),
}
# Rows, columns and depth.
SIZES = [(1, 8, 16), (130, 264, 272), (300, 136, 1168)]
# Wide tiles, two for each block of an H100, in an even and in an odd number of rows.
SIZES += [(3001, 2568, 656), (2900, 2568, 272)]
# The ring of squares goes round within a tile, and over tiles of one K block.
SIZES += [(300, 136, 4624), (6100, 6408, 16)]


def on_hopper(device):
    return device == "cuda" and planned_capability() == (9, 0)


def whole_numbers(shape, device, largest=2):
    return torch.randint(-largest, largest + 1, shape).to(device, FP32)


def factor(name, rows, depth, dtype, scheme, device):
    """Inputs, options and values. Small codes and scales that are powers of two make every sum exact."""
    padded, blocks = -(-rows // 16) * 16, -(-depth // 128)
    codes = whole_numbers((padded, depth), device)
    codes[rows:] = 0
    shape = {"tensor": (1,), "row": (padded,), "block": (blocks, padded)}.get(scheme)
    scales = 2 ** whole_numbers(shape or (-(-padded // 128), -(-blocks // 4) * 4), device, 1)
    if scheme in ("tensor", "row"):
        inputs, by_value = {f"{name}.scale_inv": scales}, scales[:, None]
    else:
        by_row = scales.T if scheme == "block" else scales.repeat_interleave(128, 0)[:padded]
        inputs, by_value = {f"{name}.block_scales": scales}, by_row.repeat_interleave(128, 1)[:, :depth]
    options = {f"{name}.rows": rows, f"{name}.scheme": scheme.replace("square", "block")}
    options |= {f"{name}.square": 1} if scheme == "square" else {}
    return {name: codes.to(dtype), **inputs}, options, (codes * by_value)[:rows].double()


def product(inputs, options, device):
    text = " ".join(f"{key}={value}" for key, value in options.items())
    plan = native.plan("gemm", f"{text} prefer=octavo", inputs)
    if on_hopper(device):
        assert plan.steps(0) == [("clear", "octavo", ""), ("gemm", "octavo", "")]
    return plan.forward(list(inputs.values()))[0][0]


def sizes(device):
    return SIZES if device == "cuda" else SIZES[:2]


@pytest.mark.kernels
@each("form", FORMS)
@each("dtype", [BF16, FP16, FP32])
def test_quantized_products_are_exact(device, form, dtype):
    a_dtype, a_scheme, b_scheme = FORMS[form]
    for number, (m, n, k) in enumerate(sizes(device)):
        a_inputs, a_options, a = factor("a", m, k, a_dtype, a_scheme, device)
        b_inputs, b_options, b = factor("b", n, k, E4M3, b_scheme, device)
        addends = {"bias": whole_numbers((n,), device), "residual": whole_numbers((m, n), device)} if number % 2 else {}
        inputs = a_inputs | b_inputs | {name: addend.to(dtype) for name, addend in addends.items()}
        options = a_options | b_options | {"dtype": str(dtype)[6:], "fast_accumulation": int(form == "fast")}
        assert_same(product(inputs, options, device), (a @ b.T + sum(addends.values())).to(dtype))


@pytest.mark.kernels
@each("transposed", ["", "b", "ab"])
def test_plain_products_are_exact(device, transposed):
    for m, n, k in sizes(device):
        a, b = whole_numbers((-(-m // 8) * 8, k - 8), device), whole_numbers((n, k - 8), device)
        inputs = {"a": a.to(BF16), "b": b.to(BF16)}
        inputs |= {name: inputs[name].T.contiguous().T for name in transposed}
        assert_same(product(inputs, {}, device), (a.double() @ b.double().T).to(BF16))


@pytest.mark.kernels
@each("shape", [(21, 128), (21, 1152), (21, 4096), (21, 8320), (6401, 128)])  # in the last a thread has several rows
@each("dtype", [BF16, FP32])
@each("scale", ["block", 0.0, 37.0])
@each("kind", ["LayerNorm", "RMSNorm"])
def test_a_norm_casts_as_quantize_does(device, shape, dtype, scale, kind):
    inputs = {"x": random(shape, dtype, device), "gamma": random(shape[1], dtype, device)}
    inputs["x"][3] = 0
    options = {"format": "e4m3", "columnwise": False} | ({"scheme": "block"} if scale == "block" else {})

    def cast(op, inputs, **more):
        state = {"scale": scale, "amax": 0.0} if scale != "block" else {}
        state = {name: torch.tensor([value], device=device) for name, value in state.items()}
        return [t.view(torch.uint8) for t in (*run_op(op, inputs | state, **options, **more), *state.values())]

    (plain,) = run_op("norm", inputs, normalization=kind)
    assert_same(cast("norm", inputs, normalization=kind), cast("quantize", {"x": plain}))


@pytest.mark.kernels
@each("width", [2048, 4096, 8192])
def test_the_widths_that_have_a_norm_of_their_own(device, width):
    x, gamma = random((1603 if device == "cuda" else 3, width), BF16, device), random(width, BF16, device)
    (y,) = run_op("norm", {"x": x, "gamma": gamma}, normalization="RMSNorm")
    expected = x.double() * (x.double().square().mean(1, keepdim=True) + 1e-5).rsqrt() * gamma.double()
    torch.testing.assert_close(y.double(), expected, rtol=2**-8 + 2**-20, atol=0)


class TwoLayers(torch.nn.Module):
    """An MLP whose first product is exact in every recipe, so that any GEMM gives the same bits."""

    def __init__(self, ffn, activation, device, bias=True):
        super().__init__()
        self.activation, self.caller = activation, Caller()
        self.fc1 = build(te.Linear, 128, 2 * ffn, bias=bias, dtype=BF16, device=device)
        self.fc2 = build(te.Linear, ffn, 128, dtype=BF16, device=device)
        with torch.no_grad():
            self.fc1.weight.copy_(self.exact(self.fc1.weight.shape, device))
            if bias:
                self.fc1.bias.copy_(whole_numbers((2 * ffn,), device))

    @staticmethod
    def exact(shape, device):
        values = whole_numbers(shape, device) / 4
        values[0, 0] = 7 / 8  # the amax, which makes the scale a power of two
        return values.to(BF16)

    def forward(self, x):
        request = Request("mlp", "x", x)
        for name, linear in self.named_children():
            biases = [linear.bias] if linear.use_bias else []
            request.add_linear(LinearLayer(name, [linear.weight], linear._scaling[0]), biases)
        blocks = Linear("fc1"), Activation(self.activation), Linear("fc2")
        return run(request, Sequential(blocks), self.caller)[0]

    def in_parts(self, x):
        return self.fc2(run_op("activation", {"x": self.fc1(x)}, activation=self.activation)[0])


@pytest.mark.kernels
@each("name", RECIPES)
@each("activation", ["swiglu", "geglu"])
def test_an_activation_in_the_gemm_equals_its_parts(device, name, activation):
    rows, ffn = (2101, 2176) if device == "cuda" else (21, 128)
    fused, parts = (torch.manual_seed(0) and TwoLayers(ffn, activation, device) for _ in range(2))
    for size in (1, 4, 1):  # so that delayed scales are missing, too large and too small
        x, dy = TwoLayers.exact((rows, 128), device) * size, random((rows, 128), BF16, device)
        results = step(fused, x, dy, RECIPES[name]), step(parts, x, dy, RECIPES[name], parts.in_parts)
        for result in results:
            del result["fc1.bias"]  # summed in another order
        assert_same(*results)
        assert_same(fused.fc2.get_extra_state(), parts.fc2.get_extra_state())
    with quantized(RECIPES[name]):
        assert ("fc1.fprop_activation" in [each.name for each in te.explain(fused, x)]) == on_hopper(device)
    with quantized(RECIPES[name]), torch.no_grad():
        assert_same(fused(x), parts.in_parts(x))


GRADIENT_RECIPES = {
    "current": RECIPES["current"],
    "delayed": RECIPES["delayed"],
    "delayed-e4m3": DelayedScaling(amax_history_len=2, fp8_format=Format.E4M3),
}


# The second has an odd number of tile rows, and ends on a part of a tile in each direction.
@pytest.mark.kernels
@each("name", GRADIENT_RECIPES)
@each("case", [("swiglu", False, 2304, 4096), ("swiglu", True, 2069, 4160), ("geglu", False, 2200, 4224)])
def test_an_activations_gradient_in_the_gemm_equals_its_parts(device, name, case):
    activation, bias, rows, ffn = case if device == "cuda" else (*case[:2], 21, 64)
    recipe = GRADIENT_RECIPES[name]
    fused, parts = (torch.manual_seed(0) and TwoLayers(ffn, activation, device, bias) for _ in range(2))
    for size in (1, 4, 1, torch.inf):  # so that delayed scales are missing, too large and too small
        x, dy = TwoLayers.exact((rows, 128), device), random((rows, 128), BF16, device)
        dy[-1] *= size
        results = step(fused, x, dy, recipe), step(parts, x, dy, recipe, parts.in_parts)
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=size == torch.inf)
        assert results[0]["fc1.weight"].isfinite().all() == (size != torch.inf)
        assert_same(fused.fc2.get_extra_state(), parts.fc2.get_extra_state())
        assert_same(fused.fc1.get_extra_state(), parts.fc1.get_extra_state())
    with quantized(recipe):
        names = [each.name for each in te.explain(fused, x.requires_grad_())]
    assert ("fc2.dgrad_activation" in names) == (on_hopper(device) and recipe.delayed())


@pytest.mark.kernels
def test_a_gradient_that_overflows_in_the_gemm_becomes_nan(device):
    """Under a delayed scale a cast would otherwise clip it, and a loss scaler would not skip the step."""
    rows, ffn = (2304, 4096) if device == "cuda" else (21, 64)
    mlp, x = TwoLayers(ffn, "swiglu", device, bias=False), TwoLayers.exact((rows, 128), device) * 2**50
    dy = random((rows, 128), BF16, device) * 2.0**90
    for _ in range(2):
        assert step(mlp, x, dy, RECIPES["delayed"])["x"].isnan().any()
