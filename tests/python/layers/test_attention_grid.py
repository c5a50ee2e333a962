"""Seeded random attentions over several tiles, with every option drawn at once, against float64."""

import contextlib
import math
import random
from types import SimpleNamespace

import pytest
import torch

import octavo.pytorch as te
from support import reference
from support.checks import planned_capability

pytestmark = pytest.mark.kernels

SIZES = [(64, 64), (128, 128), (128, 128), (256, 256), (192, 128), (32, 32), (80, 80), (40, 104), (136, 200)]
BANDS = [
    ("causal", None),
    ("causal", None),
    ("causal_bottom_right", None),
    ("no_mask", None),
    ("causal", (37, 0)),
    ("causal_bottom_right", (200, 0)),
    ("no_mask", (70, 150)),
]


def draw(seed, longest):
    rng = random.Random(seed)

    def length():
        return rng.choice([rng.randint(1, longest), rng.randint(longest // 2, longest), rng.choice([1, 64, 128, 129])])

    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.2 else None

    case = SimpleNamespace(rng=rng, dense_bias=False, dtype=rng.choice([torch.bfloat16, torch.bfloat16, torch.float16]))
    case.sizes, (case.mask_type, case.window) = SIZES[seed % len(SIZES)], rng.choice(BANDS)
    case.groups = rng.choice([1, 2, 3])
    case.heads, case.batch = case.groups * rng.choice([1, 2, 4]), rng.randint(1, 3)
    case.layout = rng.choice(["sbhd", "bshd", "thd"])
    case.ragged = case.layout == "thd" or rng.random() < 0.3
    case.queries = [rng.choice([length(), length(), length(), 0]) for _ in range(case.batch)]
    case.keys = case.queries if rng.random() < 0.6 else [length() for _ in range(case.batch)]
    if not case.ragged:
        case.queries, case.keys = ([max(*lengths, 1)] * case.batch for lengths in (case.queries, case.keys))
    case.mask = sometimes("documents", "holes") or sometimes("documents", "holes", "keys")
    case.bias = sometimes("alibi") if case.layout == "thd" else sometimes("alibi", "post_scale_bias", "pre_scale_bias")
    case.softcap, case.dropout, case.scale = sometimes(2.0, 30.0), sometimes(0.1, 0.5), sometimes(0.3, -0.1)
    case.sink, case.deterministic = sometimes(True), rng.random() < 0.3
    return case


class Side:
    """Where the sequences of the queries or the keys lie. Gaps and padding hold NaN."""

    def __init__(self, case, lengths):
        self.case, self.lengths = case, lengths
        gaps = [case.rng.choice([0, 0, 5]) if case.ragged else 0 for _ in lengths]
        self.offsets = [0, *torch.tensor([length + gap for length, gap in zip(lengths, gaps, strict=True)]).cumsum(0)]
        self.size = max(int(self.offsets[-1]) if case.layout == "thd" else max(lengths) + gaps[0], 1)

    def own(self, tensor, b):
        if self.case.layout == "thd":
            return tensor[self.offsets[b] : self.offsets[b] + self.lengths[b]]
        return tensor[b, : self.lengths[b]] if self.case.layout == "bshd" else tensor[: self.lengths[b], b]

    def tokens(self, b):
        start = int(self.offsets[b]) if self.case.layout == "thd" else 0
        return slice(start, start + self.lengths[b])

    def filled(self, inner, device, dtype, values):
        lines = {"thd": (self.size,), "bshd": (self.case.batch, self.size), "sbhd": (self.size, self.case.batch)}
        tensor = torch.full((*lines[self.case.layout], *inner), math.nan, dtype=dtype, device=device)
        for b in range(self.case.batch):
            self.own(tensor, b).copy_(values(self.own(tensor, b)))
        return tensor

    def keywords(self, name, device):
        sums = {f"cu_seqlens_{name}": [0, *torch.tensor(self.lengths).cumsum(0)]} if self.case.ragged else {}
        if self.case.layout == "thd":
            sums[f"cu_seqlens_{name}_padded"] = self.offsets
        return {key: torch.tensor(values, dtype=torch.int32, device=device) for key, values in sums.items()}


def draw_mask(case, queries, keys, device):
    """None for sizes at which a mask could be taken for one of the opposite convention."""
    if case.mask is None or min(queries.size, keys.size) < 8:
        return None
    batch = 1 if case.layout == "thd" else case.rng.choice([1, case.batch])
    if case.mask == "keys":
        mask = torch.rand(batch, 1, 1, keys.size) < 0.3
    elif case.mask == "documents":
        length = case.rng.choice([50, 128, 300])
        mask = (torch.arange(queries.size)[:, None] // length != torch.arange(keys.size) // length)[None, None]
    else:
        shape = (batch, case.rng.choice([1, case.heads]), queries.size, keys.size)
        coarse = torch.rand(*shape[:2], shape[2] // 128 + 1, shape[3] // 128 + 1) < 0.4
        mask = coarse.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., : shape[2], : shape[3]]
        mask = mask | (torch.rand(shape) < 0.002)
    mask[..., :4] = torch.tensor([False, True, False, True])
    return mask.to(device)


@contextlib.contextmanager
def determinism(wanted):
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def dropout_factors(case, queries, keys, lengths, device):
    """In FP32, on equal scores and with a unit vector for each value, the result is the mask."""
    q = queries.filled((case.heads, 8), device, torch.float32, torch.zeros_like)
    k = keys.filled((case.groups, 8), device, torch.float32, torch.zeros_like)
    v = keys.filled((case.groups, keys.size), device, torch.float32, lambda t: torch.eye(len(t), keys.size)[:, None])
    module = te.DotProductAttention(case.heads, (8, keys.size), case.groups, case.dropout, case.layout, "no_mask")
    torch.manual_seed(1)
    return (module(q, k, v, **lengths).unflatten(-1, (case.heads, -1)) > 0) / (1 - case.dropout)


def attend(case, q, k, v, hidden, bias, kept):
    """One sequence in float64, as [heads, positions, size]. Also gives each head's largest score."""
    k, v = (t.repeat_interleave(case.heads // case.groups, 0) for t in (k, v))
    scale, lengths = case.scale or q.shape[-1] ** -0.5, (q.shape[1], k.shape[1])
    scores = q @ k.mT * scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.bias == "alibi":
        slopes = reference.alibi_slopes(case.heads)
        scores = scores + reference.alibi(slopes, *lengths, case.mask_type != "causal").to(q.device)
    elif case.bias:
        scores = scores + bias * (scale if case.bias == "pre_scale_bias" else 1)
    seen = reference.visible(*lengths, case.mask_type, case.window).to(q.device) & ~hidden
    scores = scores.masked_fill(~seen, -math.inf)
    rest = torch.zeros_like(scores[..., :1]).masked_fill(seen.any(-1, keepdim=True) & (not case.sink), -math.inf)
    return (torch.cat([scores, rest], -1).softmax(-1)[..., :-1] * kept) @ v, scores.detach().amax((1, 2))


def assert_near(name, found, expected, eps):
    """A rounding is at most eps / 2, and up to four independent ones lie behind each result. In a gradient, terms of
    about 1 cancel, and one of them comes from the rounded output."""
    error = found.double() - expected
    assert error.norm() <= eps * (expected.norm() + 0.5 * expected.numel() ** 0.5), name
    assert error.abs().max() <= 4 * eps * (expected.abs().max() + 1), name


@pytest.mark.parametrize("seed", range(180))
def test_a_random_attention_matches_float64(device, seed):
    if device == "cpu" and seed % 4 != 0:
        pytest.skip("the CPU has one kernel for all sizes")
    check_against_float64(draw(seed, 700 if device == "cuda" else 150), device)


@pytest.mark.parametrize("seed", range(45))
def test_a_random_attention_with_a_dense_bias_matches_float64(device, seed):
    """In the heads' dtype and with aligned rows, a bias reaches Hopper's kernels in whole tiles."""
    if device == "cpu" and seed % 8 != 0:
        pytest.skip("the CPU has one kernel for all biases")
    case = draw(1000 + seed, 500 if device == "cuda" else 150)
    case.bias, case.dense_bias, case.softcap = case.rng.choice(["post_scale_bias", "pre_scale_bias"]), True, None
    if case.layout == "thd":
        case.layout = "bshd"
    if not case.ragged:
        case.keys = [-(-length // 8) * 8 for length in case.keys]
    check_against_float64(case, device)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_attention_with_wider_keys_than_values_matches_float64(device, seed):
    if device == "cpu" and seed % 8 != 0:
        pytest.skip("the CPU has one kernel for all sizes")
    case = draw(2000 + seed, 700 if device == "cuda" else 150)
    case.sizes = [(192, 128), (192, 128), (136, 72), (168, 128)][seed % 4]
    case.bias = case.softcap = case.dropout = case.scale = None
    check_against_float64(case, device)


def draw_bias(case, queries, keys, device):
    shape = [case.rng.choice([size, size, 1]) for size in (case.batch, case.heads, queries.size)]
    if not case.dense_bias:
        dtype = case.rng.choice([case.dtype, torch.float32])
        return torch.randn(*shape, keys.size, dtype=dtype, device=device, requires_grad=True)
    bias = torch.randn(*shape[:2], queries.size, -(-keys.size // 8) * 8, dtype=case.dtype, device=device)
    bias[..., keys.size :] = math.nan
    return bias[..., : keys.size].requires_grad_()


def check_against_float64(case, device):
    queries, keys = Side(case, case.queries), Side(case, case.keys)
    inputs = {
        name: side.filled((heads, size), device, case.dtype, torch.randn_like).requires_grad_()
        for name, side, heads, size in (
            ("q", queries, case.heads, case.sizes[0]),
            ("k", keys, case.groups, case.sizes[0]),
            ("v", keys, case.groups, case.sizes[1]),
        )
    }
    lengths = queries.keywords("q", device) | keys.keywords("kv", device)
    mask, bias = draw_mask(case, queries, keys, device), None
    if case.bias and case.bias != "alibi":
        bias = inputs["bias"] = draw_bias(case, queries, keys, device)
    options = {"softmax_type": "off-by-one" if case.sink else "vanilla", "softcap": case.softcap}
    module = te.DotProductAttention(
        case.heads, case.sizes, case.groups, case.dropout or 0, case.layout, case.mask_type, case.window,
        softmax_scale=case.scale, return_max_logit=True, **options,
    )  # fmt: skip
    dy = queries.filled((case.heads * case.sizes[1],), device, case.dtype, torch.randn_like)

    def run():
        torch.manual_seed(1)
        terms = {"core_attention_bias_type": case.bias or "no_bias", "core_attention_bias": bias}
        with determinism(case.deterministic):
            y, largest = module(inputs["q"], inputs["k"], inputs["v"], mask, **lengths, **terms)
            return y, largest, *torch.autograd.grad(y, list(inputs.values()), dy)

    y, largest, *gradients = results = run()
    if case.deterministic:
        assert all(map(torch.equal, results, run())), case

    kept = dropout_factors(case, queries, keys, lengths, device) if case.dropout else None
    exact = {name: x.detach().double().nan_to_num().requires_grad_() for name, x in inputs.items()}
    expected = torch.zeros_like(y, dtype=torch.float64) + 0 * sum(x.sum() for x in exact.values())
    expected_largest = torch.full_like(largest, -math.inf, dtype=torch.float64)
    for b in range(case.batch):
        if not case.queries[b] or not case.keys[b]:
            continue

        def own_scores(whole, b=b):
            whole = whole.expand(case.batch, case.heads, queries.size, keys.size)
            return whole[b, :, queries.tokens(b), keys.tokens(b)]

        heads = [side.own(exact[name], b).transpose(0, 1) for name, side in (("q", queries), ("k", keys), ("v", keys))]
        hidden = own_scores(torch.tensor(False, device=device) if mask is None else mask)
        factors = 1 if kept is None else queries.own(kept, b).transpose(0, 1)[..., : case.keys[b]]
        output, top = attend(case, *heads, hidden, None if bias is None else own_scores(exact["bias"]), factors)
        queries.own(expected, b).copy_(output.transpose(0, 1).flatten(1))
        expected_largest = torch.maximum(expected_largest, top)
    expected_gradients = torch.autograd.grad(expected, list(exact.values()), dy.double().nan_to_num())

    eps = torch.finfo(case.dtype).eps
    torch.testing.assert_close(largest.double(), expected_largest, rtol=eps, atol=1e-4)
    for name, found, wanted in zip(["y", *inputs], [y, *gradients], [expected, *expected_gradients], strict=True):
        assert_near(f"{name} of {case}", found, wanted, eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_independent_along_every_axis(device, dtype, rate):
    q, v = torch.zeros(2, 256, 4, 256, dtype=dtype, device=device), torch.eye(256, dtype=dtype, device=device)
    module = te.DotProductAttention(4, 256, None, rate, "bshd", "no_mask")
    draws = torch.stack([module(q, q, v[:, None].expand_as(q).contiguous()).view_as(q) > 0 for _ in range(2)])
    unit = (draws.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    # Five deviations, with each pair counted twice along the shortest axes.
    bound = 5 * (2 / unit.numel()) ** 0.5
    assert abs(unit.mean()) < bound
    for axis, size in enumerate(unit.shape):
        for shift in {min(distance, size - 1) for distance in (1, 2, 3, 4, 8, 16, 64, 128)}:
            assert abs((unit * unit.roll(shift, axis)).mean()) < bound, (axis, shift)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_keys_past_the_band_of_every_query_may_hold_nan(device, size):
    if device != "cuda" or planned_capability() != (9, 0):
        pytest.skip("only Hopper's kernel stops at the band's last key")
    q, k, v = (torch.randn(length, 2, 2, size, dtype=torch.bfloat16, device=device) for length in (100, 256, 256))
    k[100:] = v[100:] = math.nan
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    y = te.DotProductAttention(2, size)(*leaves)
    dq, dk, dv = torch.autograd.grad(y, leaves, y)
    assert all(tensor.isfinite().all() for tensor in (y, dq, dk, dv))
    assert not dk[100:].any()
    assert not dv[100:].any()
