"""Awkward layouts, extreme values, and unusual uses of autograd."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import octavo.pytorch as te
from support import reference
from support.checks import (
    BF16,
    FP32,
    NO_DROPOUT,
    assert_same,
    build,
    check,
    compare,
    each,
    each_fp8_recipe,
    each_recipe,
    leaf,
    quantized,
    random,
    run_op,
    step,
)

MODULES = {
    "Linear": (64, 64),
    "LayerNorm": (64,),
    "LayerNormMLP": (64, 80),
    "TransformerLayer": (64, 80, 4, None, 1e-5, 0.0, 0.0),
}


def make(name, device, dtype=BF16):
    return build(getattr(te, name), *MODULES[name], dtype=dtype, device=device)


def linear(a, p):
    return reference.linear(a, p, p["x"])


def at_odd_offset(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = {
    "swapped": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "odd_offset": at_odd_offset,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "wide_rows": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "broadcast": lambda x: x[:1, :1].expand_as(x),
    "lazily_negated": lambda x: x._neg_view(),
}


@each("recipe", ["plain", "current"])
@each("name", MODULES)
@each("layout", LAYOUTS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(device, recipe, name, layout):
    module = make(name, device)
    x, dy = (LAYOUTS[layout](random((12, 3, 64), BF16, device)) for _ in range(2))
    copies = [torch.empty(t.shape, dtype=BF16, device=device).copy_(t) for t in (x, dy)]
    assert_same(step(module, x, dy, recipe), step(module, *copies, recipe))


@each_recipe
def test_parameters_at_odd_offsets(device, recipe):
    module = make("LayerNormMLP", device)
    shifted = copy.deepcopy(module)
    for parameter in shifted.parameters():
        parameter.data = at_odd_offset(parameter.data)
    for x, dy in random((2, 2, 20, 64), BF16, device):
        assert_same(step(shifted, x, dy, recipe), step(module, x, dy, recipe))


@each_recipe
def test_rows_outside_a_view_affect_nothing(device, recipe):
    x, dy = buffers = random((2, 256, 64), BF16, device)
    buffers[:, 200:] = float("nan")
    module = make("LayerNormMLP", device)
    expected = step(copy.deepcopy(module), x[:200].clone(), dy[:200].clone(), recipe)
    assert_same(step(module, x[:200], dy[:200], recipe), expected)


@each_recipe
@each("name", MODULES)
def test_zeros_give_zero_gradients_and_leave_valid_scales(device, recipe, name):
    zeros = torch.zeros(12, 3, 64, dtype=BF16, device=device)
    module = make(name, device)
    results = step(module, zeros, zeros, recipe)
    assert results.pop("y").isfinite().all()
    assert not any(gradient.any() for gradient in results.values())
    assert all(
        t.isfinite().all() and t.any() for t in step(module, *random((2, 12, 3, 64), BF16, device), recipe).values()
    )


@each_fp8_recipe
def test_an_input_that_peaks_at_1e_38(device, recipe):
    module = build(te.Linear, 64, 32, bias=False, dtype=FP32, device=device)
    x = random((16, 64), FP32, "cpu").clamp(-1, 1) * 1e-38
    for _ in range(2):
        results = step(module, x.to(device), random((16, 32), FP32, device), recipe)
        assert all(t.isfinite().all() for t in results.values())
        assert results["y"].abs().max() < 1e-36


@each_fp8_recipe
def test_tiny_gradients_survive_the_first_step(device, recipe):
    check(make("Linear", device), linear, {"x": leaf((20, 64), BF16, device)}, recipe, gradient_scale=1e-7)


@each_recipe
@each("name", ["Linear", "LayerNormMLP", "TransformerLayer"])
@each("value", [float("inf"), float("nan")])
def test_a_non_finite_gradient_shows_and_the_next_step_is_right(device, recipe, name, value):
    module = make(name, device)
    x, dy = random((2, 12, 3, 64), BF16, device)
    step(module, x, dy, recipe)
    expected = step(copy.deepcopy(module), x, dy, recipe)
    spoiled = dy.clone()
    spoiled[3, 1, 5] = value
    results = step(module, x, spoiled, recipe)
    assert not any(results[key].isfinite().all() for key in results if key == "x" or key.endswith("weight"))
    assert_same(step(module, x, dy, recipe), expected)


@each_recipe
@each("name", ["LayerNormMLP", "TransformerLayer"])
def test_backward_twice_doubles_the_gradients(device, recipe, name):
    module, x = make(name, device), leaf((12, 3, 64), BF16, device)
    with quantized(recipe):
        y = module(x)
    dy = random(y.shape, BF16, device)
    y.backward(dy, retain_graph=True)
    doubled = [2 * t.grad for t in (x, *module.parameters())]
    y.backward(dy)
    assert_same([t.grad for t in (x, *module.parameters())], doubled)


def test_a_second_derivative_raises(device):
    module, x = make("Linear", device), leaf((4, 64), BF16, device)
    with pytest.raises(RuntimeError, match=r"twice|second"):
        torch.autograd.grad(module(x).square().sum(), x, create_graph=True)[0].sum().backward()


@each_recipe
@each("name", ["Linear", "LayerNormMLP"])
@each("computed", [False, True])
def test_a_second_derivative_raises_for_inputs_that_were_not_kept(device, recipe, name, computed):
    module, x = make(name, device), leaf((4, 64), BF16, device)
    x = 2 * x if computed else x
    for target in x, *module.parameters():
        with quantized(recipe):
            loss = module(x).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss + slope.square().sum(), target)


@each_recipe
def test_changing_a_weight_before_backward_raises(device, recipe):
    module = make("Linear", device)
    with quantized(recipe):
        y = module(leaf((4, 64), BF16, device))
    with torch.no_grad():
        module.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@each_recipe
def test_the_output_may_be_changed_in_place(device, recipe):
    module = make("LayerNormMLP", device)
    twin, (x, dy) = copy.deepcopy(module), random((2, 20, 64), BF16, device)
    assert_same(
        step(module, x, dy, recipe, lambda x: module(x).mul_(2)), step(twin, x, dy, recipe, lambda x: twin(x) * 2)
    )


def test_an_unused_output_has_a_zero_gradient(device):
    module = build(te.LayerNormLinear, 64, 32, return_layernorm_output=True, dtype=FP32, device=device)
    x, dy = random((9, 64), FP32, device), random((9, 32), FP32, device)
    results = step(module, x, dy, call=lambda x: module(x)[0])
    leaves = {"x": x.requires_grad_(), **dict(module.named_parameters())}
    results = {"output 0" if name == "y" else f"gradient of {name}": t for name, t in results.items()}
    compare(
        results, lambda a, p: reference.linear(a, p, reference.input_norm(a, p, p["x"])), leaves, [dy], FP32, device
    )


@each_recipe
def test_evaluation_mode_still_backpropagates(device, recipe):
    module = build(te.TransformerLayer, 64, 80, 4, dtype=FP32, device=device).eval()
    inputs = {"x": leaf((12, 3, 64), FP32, device)}
    check(module, lambda a, p: reference.transformer_layer(a, p, p["x"], 4, {}), inputs, recipe)


@each_recipe
@each("mode", ["no_grad", "inference_mode"])
def test_running_without_gradients_gives_the_same_output(device, recipe, mode):
    module, (x, dy) = make("TransformerLayer", device, FP32), random((2, 12, 3, 64), FP32, device)
    with getattr(torch, mode)(), quantized(recipe):
        y = module(x)
    assert_same(y, step(module, x, dy, recipe)["y"])


def test_threads_and_streams_share_neither_scratch_nor_recipe(device):
    module = build(te.TransformerLayer, 64, 80, 4, dtype=FP32, device=device, **NO_DROPOUT)
    jobs = [(copy.deepcopy(module), *random((2, 12, 3, 64), FP32, device), name) for name in ["plain", "current"] * 2]
    expected = [[step(*job)] * 5 for job in jobs]
    backend = getattr(torch, device)
    backend.synchronize()

    def work(job):
        with backend.stream(backend.Stream()):
            results = [step(*job) for _ in range(5)]
        backend.synchronize()
        return results

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert_same(list(pool.map(work, jobs)), expected)


@each_recipe
def test_results_do_not_depend_on_the_number_of_threads(recipe):
    module, (x, dy) = make("TransformerLayer", "cpu"), random((2, 200, 3, 64), BF16, "cpu")
    expected, threads = step(copy.deepcopy(module), x, dy, recipe), torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        assert_same(step(module, x, dy, recipe), expected)
    finally:
        torch.set_num_threads(threads)


def test_more_than_2_to_the_31_elements(device):
    if device != "cuda" or torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs a GPU with 32 GiB free")
    block = random((16, 16384), BF16, device)
    x = block.repeat(140000 // 16, 1)
    for small, large in zip(*(run_op("quantize", {"x": t}, format="e4m3")[:2] for t in (block, x)), strict=True):
        rows, columns = small.shape
        assert_same(large.view(torch.uint8)[-rows:, -columns:], small.view(torch.uint8))
    del large
    module = build(te.RMSNorm, 16384, dtype=BF16, device=device)
    small, large = step(module, block, block), step(module, x, x)
    assert_same([large["y"][-16:], large["x"][-16:]], [small["y"], small["x"]])
    del x, large
    torch.cuda.empty_cache()
