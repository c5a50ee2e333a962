"""The router's functions and the permutations, against plain PyTorch in float64."""

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch import router
from octavo.recipe import MXFP8BlockScaling
from support.checks import BF16, FP16, FP32, assert_same, each, leaf, quantized, random
from support.reference_arithmetic import UNIT
from support.routing import route, scores_of

pytestmark = pytest.mark.kernels
FUNCTIONS = ["softmax", "sigmoid", "sqrtsoftplus"]


def compare(function, reference, *leaves):
    """Integer results must be equal. The others, and the gradients, may be off by a rounding of the largest."""
    exact = [x.detach().cpu().double().requires_grad_() for x in leaves]
    actual, expected = (list(f(*xs)) for f, xs in ((function, leaves), (reference, exact)))
    pairs = [(y, z, random(y.shape, y.dtype, "cpu")) for y, z in zip(actual, expected, strict=True) if y.requires_grad]
    actual += torch.autograd.grad([y for y, *_ in pairs], leaves, [dy.to(y.device) for y, _, dy in pairs])
    expected += torch.autograd.grad([z for _, z, _ in pairs], exact, [dy.double() for *_, dy in pairs])
    for ours, theirs in zip(actual, expected, strict=True):
        scale = float(theirs.detach().abs().max()) if ours.is_floating_point() and theirs.numel() else 0
        bound = (UNIT.get(ours.dtype, 0) + 4 * UNIT[FP32]) * scale
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach(), rtol=0, atol=bound, check_dtype=False)


@each("function", [*FUNCTIONS, "pre_softmax"])
@each("case", [(FP32, 8, 2, None, None), (BF16, 96, 6, 8, 3), (FP32, 300, 5, 2, 2), (FP16, 5, 5, None, None)])
def test_topk(device, function, case):
    dtype, experts, topk, *groups = case
    bias = None if "softmax" in function else random((experts,), FP32, device, 0.2)
    options = (topk, function == "pre_softmax", *groups, 2.5, function.removeprefix("pre_"), bias)
    logits = leaf((37, experts), dtype, device)
    compare(lambda x: router.fused_topk_with_score_function(x, *options), lambda x: route(x, *options), logits)


@each("function", FUNCTIONS)
@each("tokens", [0, 9])
def test_top_one(device, function, tokens):
    options = (1, True, None, None, None, function, None)
    logits = leaf((tokens, 3, 7), FP32, device)
    compare(lambda x: router.fused_topk_with_score_function(x, *options), lambda x: route(x, *options), logits)


@each("function", FUNCTIONS)
def test_extreme_logits(device, function):
    rows = [[0.0, -0.0, 0.0, 0.0], [1, 2, torch.nan, 3], [-200, 300, -torch.inf, 299]]
    logits = torch.tensor(rows, device=device, requires_grad=True)
    probs, taken = router.fused_topk_with_score_function(logits, 2, False, None, None, None, function, None)
    assert taken.nonzero()[:, 1].tolist() == [0, 1, 2, 3, 1, 3]
    (gradient,) = torch.autograd.grad(probs, logits, torch.randn_like(probs))
    assert probs.isfinite().all(1).tolist() == gradient.isfinite().all(1).tolist() == [True, False, True]


@each("function", FUNCTIONS)
@each("dtype", [torch.int64, FP32])
def test_aux_loss(device, function, dtype):
    def ours(logits):
        taken, scores = router.fused_compute_score_for_moe_aux_loss(logits, 3, function)
        return taken, scores, router.fused_moe_aux_loss(scores, taken.sum(0).to(dtype), 300, 40, 3, 70.0)

    def reference(logits):
        taken, scores = route(logits, 3, function=function)[1], scores_of(logits, function)
        scores = scores / scores.sum(-1, keepdim=True)
        return taken, scores, (scores.sum(0) * taken.sum(0)).sum() * 40 * 70 / (3 * 300**2)

    compare(ours, reference, leaf((300, 40), FP32, device))


@each("case", [(BF16, 1160), (FP16, 13), (FP32, 24)])
@each("map_type", ["mask", "index"])
@each("tokens", [0, 21])
def test_permute_and_unpermute(device, case, map_type, tokens):
    chosen = torch.rand(tokens, 40).argsort()[:, :3]
    chosen[:2, 1:] = -1
    mask = (chosen[..., None] == torch.arange(40)).any(1)
    expert, token = mask.T.nonzero().T
    slot = expert if map_type == "mask" else (chosen[token] == expert[:, None]).int().argmax(1)
    routing_map = (mask if map_type == "mask" else chosen.int()).to(device)

    def ours(x, rows, probs):
        permuted, row_id_map = te.moe_permute(x, routing_map, len(rows), map_type=map_type)
        return permuted, te.moe_unpermute(rows, row_id_map, probs, x.shape, map_type)

    def reference(x, rows, probs):
        return x[token], torch.zeros_like(x).index_add(0, token, rows * probs[token, slot, None])

    dtype, width = case
    shapes = ((tokens, width), dtype), ((len(token), width), dtype), (routing_map.shape, FP32)
    compare(ours, reference, *(leaf(*shape, device) for shape in shapes))


def test_permute_with_probs_and_padding(device):
    mask = torch.rand(11, 4) < torch.tensor([0.5, 0, 1, 0.3])
    counts, (expert, token) = mask.sum(0), mask.T.nonzero().T

    def ours(x, probs):
        given = mask.to(device)
        out, moved, row_id_map, offsets, padded = te.moe_permute_and_pad_with_probs(x, probs, given, given.sum(0), 8)
        back = te.moe_unpermute(out.detach(), row_id_map, pad_offsets=offsets)
        return *te.moe_permute_with_probs(x, probs, given, len(token) + 2)[:2], out, moved, padded, back

    def reference(x, probs):
        def pad(rows, count):
            return torch.cat([rows, rows.new_zeros(count, *rows.shape[1:])])

        moved = x[token], probs[token, expert]
        padded = [torch.cat([pad(run, -len(run) % 8) for run in rows.split(counts.tolist())]) for rows in moved]
        return *(pad(rows, 2) for rows in moved), *padded, (counts + 7) // 8 * 8, x * mask.sum(1, keepdim=True)

    compare(ours, reference, leaf((11, 5), FP32, device), leaf((11, 4), FP32, device))


def test_sort_chunks(device):
    sizes, order = [3, 0, 5, 1], [2, 0, 3, 1]

    def ours(x, probs):
        given = [torch.tensor(values, device=device, dtype=torch.int32) for values in (sizes, order)]
        return te.moe_sort_chunks_by_index(x, sizes, order), *te.moe_sort_chunks_by_index_with_probs(x, probs, *given)

    def reference(x, probs):
        return [torch.cat([rows.split(sizes)[i] for i in order]) for rows in (x, x, probs)]

    compare(ours, reference, leaf((9, 16), FP32, device), leaf((9,), FP32, device))


@each("case", [(None, [16, 0, 48]), (MXFP8BlockScaling(), [32, 0, 64])])
def test_padding(device, case):
    x, counts = leaf((36, 8), BF16, device), [3, 0, 33]
    with quantized(case[0]):
        padded, padded_counts = te.Fp8Padding(3)(x, counts)
        back = te.Fp8Unpadding(3)(padded, counts)
    assert padded_counts == case[1]
    for rows, own in zip(padded.split(padded_counts), x.split(counts), strict=True):
        assert_same(rows, torch.nn.functional.pad(own, (0, 0, 0, len(rows) - len(own))))
    assert_same((back, torch.autograd.grad(back, x, x)[0]), (x, x))


def test_autocast_rounds_nothing(device):
    x = random((3, 8), FP32, device)
    positions = torch.tensor([[2, -1], [-1, -7]], dtype=torch.int32, device=device)
    with torch.autocast(device, BF16):
        assert_same(te.moe_unpermute(x, positions), torch.stack([x[2], 0 * x[0]]))


def unchecked(function, device):
    """The host checks what is on the CPU, unless it is compiling."""
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True) if device == "cpu" else function


@each("position", [3, 2**31 - 1])
def test_a_copy_past_the_rows_gives_its_token_nan(device, position):
    rows, probs = leaf((3, 8), FP32, device), leaf((2, 2), FP32, device)
    y = te.moe_unpermute(rows, torch.tensor([[2, -1], [0, position]], dtype=torch.int32, device=device), probs)
    assert_same(y[0], rows[2] * probs[0, 0])
    d_rows, d_probs = torch.autograd.grad(y.sum(), (rows, probs))
    assert y[1].isnan().all() and d_rows.isnan().all()
    assert d_probs.isnan().tolist() == [[False, False], [False, True]]


@each("map_type", ["mask", "index"])
def test_copies_that_overflow_give_nan_unless_they_may_be_dropped(device, map_type):
    chosen = torch.tensor([[0, 2], [2, 1], [0, 1]], device=device)
    routing_map = chosen if map_type == "index" else (chosen[..., None] == torch.arange(3, device=device)).any(1)
    x = leaf((3, 5), BF16, device)
    rows, row_id_map = unchecked(te.moe_permute, device)(x, routing_map, 5, map_type=map_type)
    assert rows.isnan().all()
    for result in te.moe_unpermute(torch.ones_like(rows), row_id_map), *torch.autograd.grad(rows.sum(), x):
        assert result.isnan().tolist() == [[False] * 5, [True] * 5, [False] * 5]

    rows, row_id_map = te.moe_permute(x, routing_map, 5, map_type=map_type, drop_overflow=True)
    assert_same(rows, x[[0, 2, 1, 2, 0]])
    copies = torch.tensor([[2], [1], [2]], dtype=BF16, device=device).expand_as(x)
    assert_same((te.moe_unpermute(rows, row_id_map), *torch.autograd.grad(rows.sum(), x)), (x * copies, copies))


def test_chunks_that_the_host_cannot_check_give_nan(device):
    x, sort = leaf((4, 3), FP32, device), unchecked(te.moe_sort_chunks_by_index, device)
    assert_same(sort(x, *torch.tensor([[1, 3], [1, 0]], device=device)), x.roll(-1, 0))
    bad_sizes = [[sizes, [1, 0]] for sizes in ([2, 3], [-1, 4], [2**62, 2**62])]
    for sizes_and_order in bad_sizes + [[[1, 3], order] for order in ([1, 1], [0, 2], [-1, 0])]:
        y = sort(x, *torch.tensor(sizes_and_order, device=device))
        assert y.isnan().all() and torch.autograd.grad(y.sum(), x)[0].isnan().all()


def test_a_negative_count_gives_a_nan_aux_loss(device):
    scores = leaf((4, 3), FP32, device)
    loss = router.fused_moe_aux_loss(scores, torch.tensor([5, -1, 4], device=device), 4, 3, 2, 1.0)
    assert loss.isnan() and torch.autograd.grad(loss, scores)[0][:, 1].isnan().all()


def test_compiles_without_a_break(device):
    def function(x, logits):
        probs, mask = router.fused_topk_with_score_function(logits, 2, False, None, None, None, "softmax", None)
        rows, row_id_map = te.moe_permute(x, mask, 2 * len(x))
        return te.moe_unpermute(2 * rows, row_id_map, probs)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for tokens in 5, 9:
        leaves = leaf((tokens, 8), FP32, device), leaf((tokens, 4), FP32, device)
        results = [(y := f(*leaves), torch.autograd.grad(y, leaves, y)) for f in (compiled, function)]
        assert_same(*results)


def test_bad_arguments(device):
    x, mask = random((4, 6), FP32, device), torch.ones(4, 2, dtype=torch.bool, device=device)
    topk = router.fused_topk_with_score_function
    for call, message in [
        (lambda: topk(x, 7, False, None, None, None, "softmax", None), "topk"),
        (lambda: topk(x, 2, False, 4, 2, None, "softmax", None), "divide the 6 experts"),
        (lambda: topk(x, 3, False, 3, 1, None, "softmax", None), "of the chosen groups"),
        (lambda: topk(x, 2, False, None, None, None, "tanh", None), "score_function"),
        (lambda: topk(x, 2, False, None, None, None, "softmax", x[0]), "expert_bias needs"),
        (lambda: te.moe_permute(x, mask[1:], 6), "a row for each token"),
        (lambda: te.moe_permute(x.cpu(), mask.cpu(), 7), "at least 8"),
        (
            lambda: te.moe_permute_and_pad_with_probs(x, mask.float(), mask, torch.tensor([5, 3]), 8),
            "counts of routing_map",
        ),
        (lambda: te.moe_unpermute(x, mask.int(), x), "probs must have shape"),
        (lambda: te.moe_sort_chunks_by_index(x, [2, 2], [1, 1]), "a permutation"),
        (lambda: te.moe_sort_chunks_by_index(x, [2, 3], [1, 0]), "at most the 4 rows"),
        (lambda: te.Fp8Padding(2)(x, [1, 2]), "rows must be 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
