"""Newton-Schulz against its polynomial, applied to a float64 SVD."""

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch import get_coefficients, orthogonalize
from octavo.pytorch._bridge import native
from support.checks import BF16, FP16, FP32, each, each_dtype, planned_capability
from support.reference_optimizers import bound, error, orthogonalized, with_spectrum

SETS = ["simple", "quintic", "polar_express", "cans", "aol"]
QUINTIC = get_coefficients(5)
GAUSSIAN, DECAYING, ACCURATE = 0.02, 0.08, 1e-4
SPECTRA = {
    "exponential": lambda ranks: torch.exp(-0.1 * ranks),
    "steep": lambda ranks: torch.exp(-0.5 * ranks),
    "power": lambda ranks: (1 + ranks) ** -2,
}


def decaying(spectrum, rows, columns):
    return with_spectrum(SPECTRA[spectrum](torch.arange(rows, dtype=torch.float64)), columns)


def steps_of(x, options=""):
    return native.plan("orthogonalize", options, {"x": x}).steps(native.FORWARD)


@pytest.mark.kernels
@each_dtype
@each("shape", [(64, 256), (256, 64), (96, 96), (37, 101), (101, 90), (3, 48, 130), (2, 2, 72, 40), (1, 77), (9, 1)])
def test_gaussian_matrices_of_any_shape(device, shape, dtype):
    x = torch.randn(shape).to(device, dtype)
    before = x.clone()
    y = orthogonalize(x)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert torch.equal(x, before)
    assert error(y, orthogonalized(x, QUINTIC)) < GAUSSIAN


@each("name", SETS)
@each("shape", [(128, 512), (128, 128)])
def test_every_set_of_coefficients(device, name, shape):
    x, coefficients = torch.randn(shape, device=device), get_coefficients(5, name)
    expected = orthogonalized(x, coefficients)
    assert error(orthogonalize(x, 5, name), expected) < GAUSSIAN
    assert error(orthogonalize(x, 5, name, accurate=True), expected) < ACCURATE


@each("name", SETS)
@each("spectrum", SPECTRA)
def test_fast_decaying_spectra(device, name, spectrum):
    x = decaying(spectrum, 128, 512).to(device)
    assert error(orthogonalize(x, 5, name), orthogonalized(x, get_coefficients(5, name))) < DECAYING


@each("name", SETS)
@each("steps", [1, 2, 4, 7, 12])
def test_any_number_of_steps_by_name_or_by_value(device, name, steps):
    x, coefficients = torch.randn(64, 200, device=device), get_coefficients(steps, name)
    y = orthogonalize(x, steps, name)
    assert torch.equal(y, orthogonalize(x, steps, coefficients))
    # A third round of quintic's steep first steps magnifies the rounding errors of the other two past FP16's bound.
    if (name, steps) == ("quintic", 12):
        assert error(orthogonalize(x, steps, name, accurate=True), orthogonalized(x, coefficients)) < ACCURATE
    else:
        assert error(y, orthogonalized(x, coefficients)) < GAUSSIAN


def test_sets_repeat_as_transformer_engines_do():
    assert get_coefficients(7)[5:] == QUINTIC[:2]
    assert get_coefficients(5, "aol")[4] == (4.0098, -7.0585, 2.4635)
    assert get_coefficients(10, "polar_express")[7:] == [(1.875, -1.25, 0.375)] * 3
    assert get_coefficients(6, "cans")[4:] == [(2.2737, -1.6447, 0.4162)] * 2


# Enough tiles for Hopper's own kernels, with each height of the triangle's last band and ragged edges.
@pytest.mark.kernels
@each("shape", [(34, 264, 400), (10, 720, 512), (13, 520, 520), (6, 648, 904), (4, 1000, 900), (3, 1160, 1600)])
def test_large_batches(device, shape):
    if device == "cpu":
        shape = (2, 264, shape[2] // 4)
    x = torch.randn(shape, device=device)
    if device == "cuda" and planned_capability() == (9, 0):
        assert {"symmetric", "octavo"} == {implementation for _, implementation, _ in steps_of(x)}
    x = x.bfloat16().float()
    expected = x.double() / x.double().norm(dim=(1, 2), keepdim=True)
    for a, b, c in QUINTIC:
        gram = expected @ expected.mT
        expected = a * expected + (b * gram + c * gram @ gram) @ expected
    for dtype in (FP32, FP16, BF16):
        assert error(orthogonalize(x.to(dtype)), expected) < GAUSSIAN


@each("spectrum", SPECTRA)
@each("name", ["simple", "quintic", "polar_express"])
def test_decaying_spectra_in_a_large_batch(device, spectrum, name):
    x = decaying(spectrum, 272, 544)
    y = orthogonalize(x.to(device).repeat(20 if device == "cuda" else 1, 1, 1), 5, name)
    assert error(y[-1], orthogonalized(x, get_coefficients(5, name))) < DECAYING


def test_very_many_small_matrices(device):
    x = torch.randn(70000 if device == "cuda" else 700, 3, 8, device=device)
    assert error(orthogonalize(x)[-100:], orthogonalized(x[-100:], QUINTIC)) < GAUSSIAN


@each("scale", [1e-36, 1e-20, 1e-7, 1e7, 1e20, 1e34])
def test_scale_does_not_matter(device, scale):
    x = torch.randn(128, 512, device=device)
    assert error(orthogonalize(x * scale), orthogonalized(x, QUINTIC)) < GAUSSIAN
    assert error(orthogonalize(x * scale, accurate=True), orthogonalized(x, QUINTIC)) < ACCURATE


@each_dtype
def test_each_matrix_is_on_its_own(device, dtype):
    x = (torch.randn(8, 64, 256) * torch.logspace(-3, 3, 8).view(8, 1, 1)).to(device, dtype)
    expected = orthogonalized(x, QUINTIC)
    x[1], x[2, 5, 7], x[3, 0, 0] = 0, torch.inf, torch.nan
    y = orthogonalize(x)
    assert not y[1].any()
    assert y[2:4].isnan().all()
    assert error(y[[0, 4, 5, 6, 7]], expected[[0, 4, 5, 6, 7]]) < GAUSSIAN


AWKWARD = {
    "tall": lambda: torch.randn(500, 40),
    "row": lambda: torch.randn(1, 333),
    "odd": lambda: torch.randn(67, 191),
    "transposed": lambda: torch.randn(200, 64).T,
    "rank 1": lambda: torch.randn(64, 1) * torch.randn(256),
    "constant": lambda: torch.ones(64, 256),
    "one row": lambda: torch.randn(64, 256) * (torch.arange(64) == 3).view(64, 1),
    "diagonal": lambda: torch.eye(64, 256) * 0.7 ** torch.arange(256),
    "badly conditioned": lambda: decaying("steep", 64, 256),
}


@each("dtype", [FP16, BF16])
@each("kind", AWKWARD)
def test_awkward_matrices_stay_within_the_polynomials_bound(device, kind, dtype):
    x = AWKWARD[kind]().to(device, dtype)
    for name in SETS:
        y = orthogonalize(x, 5, name)
        assert y.isfinite().all()
        assert 0.3 < torch.linalg.matrix_norm(y.cpu().double(), 2) < 1.02 * bound(get_coefficients(5, name)), name


def test_views_give_the_result_of_their_copies(device):
    storage = torch.randn(3 * 48 * 160 + 1, device=device)
    x = storage[1:].view(3, 48, 160)
    for view in (x, x[:, :, ::2], x.transpose(0, 1), x[:1].expand(2, 48, 160), torch._neg_view(x)):
        assert torch.equal(orthogonalize(view), orthogonalize(view.clone(memory_format=torch.contiguous_format)))
    assert error(orthogonalize(x.mT), orthogonalized(x.mT, QUINTIC)) < GAUSSIAN


@each("shape", [(0, 5), (5, 0), (0, 4, 4)])
def test_empty(device, shape):
    assert orthogonalize(torch.empty(shape, device=device)).shape == shape


def test_form_follows_the_shape_and_restarts(device):
    def long_products(*shape):
        return [name for name, _, _ in steps_of(torch.empty(shape, device=device))].count("apply")

    assert [long_products(64, 256), long_products(256, 64), long_products(64, 64)] == [2, 2, 5]


def test_coefficients_without_a_margin_fall_back_in_the_open(device):
    x = torch.randn(64, 256, device=device)
    with te.strict():
        with pytest.raises(RuntimeError, match="safety factor"):
            orthogonalize(x, 5, "cans")
        y = orthogonalize(x, 5, "cans", safety=1.05)
        for name in set(SETS) - {"cans"}:
            orthogonalize(x, 5, name)
    safe = [(a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in get_coefficients(5, "cans")]
    assert error(y, orthogonalized(x, safe)) < GAUSSIAN


def test_eps_is_the_least_norm(device):
    x = torch.randn(40, 80, device=device) * 1e-9
    assert error(orthogonalize(x, 1, [(2, 0, 0)], eps=1e-6), 2e6 * x) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, "rows, columns"),
        ({"x": torch.ones(4, 4).double()}, TypeError, "float64"),
        ({"x": [[1.0]]}, TypeError, "got list"),
        ({"x": torch.ones(4, 4, requires_grad=True)}, NotImplementedError, "no gradient"),
        ({"num_iterations": 0}, ValueError, "at least 1"),
        ({"num_iterations": 100}, ValueError, "under 100"),
        ({"coefficients": "cubic"}, ValueError, "one of simple"),
        ({"coefficients": QUINTIC[:4]}, ValueError, "5 triples"),
        ({"coefficients": [(1, 2, float("nan"))] * 5}, ValueError, "5 triples"),
        ({"safety": 0.9}, ValueError, "safety"),
        ({"dim": 0}, ValueError, "without a group"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        orthogonalize(**{"x": torch.ones(4, 4), **arguments})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused_and_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="cannot run under"):
        orthogonalize(torch.autograd.forward_ad.make_dual(torch.randn(4, 8), torch.ones(4, 8)))
