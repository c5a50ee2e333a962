"""Cross entropy, alone and behind a linear layer, against PyTorch's in FP64."""

import math

import pytest
import torch
from torch.nn import functional

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from support.checks import (
    BF16,
    FP16,
    FP32,
    assert_same,
    build,
    compare,
    each,
    each_dtype,
    leaf,
    quantized,
    random,
    run_op,
)
from support.reference_arithmetic import UNIT, current_scales


def targets(shape, vocabulary, device, ignored=-100):
    """Random ids, with the first and the last of the vocabulary and every fifth ignored."""
    ids = torch.randint(vocabulary, shape).flatten()
    ids[:1], ids[1:2], ids[2::5] = 0, vocabulary - 1, ignored
    return ids.reshape(shape).to(device)


def expected_loss(logits, target, smoothing=0.0, mean=False, ignored=-100):
    losses = functional.cross_entropy(
        logits.flatten(0, -2), target.cpu().long().flatten(), None, None, ignored, None, "none", smoothing
    )
    return losses.sum() / max(int((target != ignored).sum()), 1) if mean else losses.reshape(target.shape)


def check_loss(x, target, smoothing=0.0, mean=False, ignored=-100):
    before, exact = x.detach().clone(), x.detach().cpu().double().requires_grad_()
    loss = te.parallel_cross_entropy(x, target, smoothing, mean, ignore_idx=ignored)
    expected = expected_loss(exact, target, smoothing, mean, ignored)
    dy = random(loss.shape, FP32, x.device)
    (dx,) = torch.autograd.grad(loss, x, dy)
    expected.backward(dy.cpu().double())
    assert loss.dtype == FP32 and dx.dtype == x.dtype
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=2e-6, atol=2e-6)
    # One rounding, and the FP32 error of probabilities, which are at most 1.
    torch.testing.assert_close(dx.cpu().double(), exact.grad, rtol=UNIT[x.dtype] + 4e-6, atol=1e-6)
    assert_same(x.detach(), before)


@pytest.mark.kernels
@each_dtype
@each("vocabulary", [1, 5, 13, 64, 2051, 9000])
@pytest.mark.parametrize(("smoothing", "mean"), [(0.0, False), (0.1, True)])
def test_loss_and_gradient(device, dtype, vocabulary, smoothing, mean):
    check_loss(leaf((3, 4, vocabulary), dtype, device, 3), targets((3, 4), vocabulary, device), smoothing, mean)


@pytest.mark.kernels
def test_many_rows_other_ignored_ids_and_any_layout(device):
    check_loss(leaf((2500, 7), FP32, device), targets((2500,), 7, device, 3), 1.0, True, ignored=3)
    target = targets((5, 4), 30, device)
    check_loss(leaf((4, 5, 33), BF16, device).transpose(0, 1)[:, :-1, 1:31], target[:, 1:], 0.2)
    check_loss(leaf((19, 30), BF16, device), target.int().flatten()[1:])


@pytest.mark.kernels
def test_large_and_masked_logits(device):
    x = random((6, 3000), FP32, device) + torch.tensor([1e4, -1e4, 0, 1e6, 0, 0], device=device)[:, None]
    x[:, 2:2900] = -torch.inf
    check_loss(x.requires_grad_(), torch.tensor([0, 1, 2999, 2950, 1, 0], device=device))


@pytest.mark.kernels
@each("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_row_unless_that_is_ignored(device, value):
    x = random((3, 50), FP32, device)
    x[:2, 20] = value
    loss = te.parallel_cross_entropy(x.requires_grad_(), torch.tensor([1, -100, 1], device=device))
    loss.sum().backward()
    assert loss[0].isnan() and x.grad[0].isnan().all()
    assert loss[1] == 0 and not x.grad[1].any()
    assert loss[2].isfinite() and x.grad[2].isfinite().all()


@pytest.mark.kernels
@each("rows", [0, 4])
def test_without_targets_the_mean_is_zero(device, rows):
    x, target = leaf((rows, 16), FP32, device), torch.full((rows,), -100, device=device)
    head = build(te.LinearCrossEntropy, 16, 40, bias=True, dtype=FP32, device=device)
    loss = te.parallel_cross_entropy(x, target, reduce_loss=True) + head(x, target)
    loss.backward()
    assert loss == 0 and not any(tensor.grad.any() for tensor in (x, head.weight, head.bias))


@pytest.mark.kernels
@each("bad", [-1, 21, 2**32, -(2**63), 2**63 - 1])
def test_a_target_outside_the_vocabulary_is_never_accepted(device, bad):
    x, target = leaf((3, 21), FP32, device), torch.tensor([2, bad, 20], device=device)
    head = build(te.LinearCrossEntropy, 21, 21, reduce_loss=False, chunk_logits=1, dtype=FP32, device=device)
    for function in te.parallel_cross_entropy, head:
        if device == "cpu":
            with pytest.raises(ValueError, match=rf"entropy: target must hold ids from 0 to 20 .* got {bad}"):
                function(x, target)
            continue
        loss = function(x, target)
        (dx,) = torch.autograd.grad(loss.sum(), x)
        assert loss.isnan().tolist() == dx.isnan().all(1).tolist() == dx.isnan().any(1).tolist() == [False, True, False]


def test_no_autocast_changes_the_loss_of_given_logits(device):
    x, target = random((8, 40), FP32, device), targets((8,), 40, device)
    with torch.autocast(device, BF16), quantized("current"):
        loss = te.parallel_cross_entropy(x, target)
    assert_same(loss, te.parallel_cross_entropy(x, target))


def test_wrong_arguments():
    x, target = torch.zeros(2, 3, 8), torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"cross_entropy: target must have shape \[2, 3\], got \[3, 2\]"):
        te.parallel_cross_entropy(x, target.T)
    with pytest.raises(TypeError, match="target must have dtype int64 or int32, got float32"):
        te.parallel_cross_entropy(x, target.float())
    with pytest.raises(ValueError, match=r"label_smoothing must be a number from 0 to 1, got '1\.5'"):
        te.parallel_cross_entropy(x, target, 1.5)
    with pytest.raises(ValueError, match="the vocabulary must have at least one entry"):
        te.parallel_cross_entropy(x[..., :0], target)
    with pytest.raises(ValueError, match=r"weight must have shape \[vocabulary, 8\] to fit the input, got \[5, 4\]"):
        te.LinearCrossEntropy(4, 5, device="cpu")(x, target)
    with pytest.raises(TypeError, match="dist_process_group"):
        te.parallel_cross_entropy(x, target, dist_process_group=object())


def check_head(head, x, target, dtype):
    """The loss is a function of logits rounded to `dtype`, so it is bounded like a result in that dtype."""

    def reference(arithmetic, leaves):
        logits = arithmetic.store(arithmetic.gemm(leaves["x"], leaves["weight"]) + leaves.get("bias", 0))
        return expected_loss(logits, target, head.label_smoothing, head.reduce_loss)

    leaves = {"x": x, **dict(head.named_parameters())}
    with torch.autocast(x.device.type, dtype, enabled=dtype != x.dtype):
        loss = head(x, target)
    dy = random(loss.shape, FP32, x.device)
    loss.backward(dy)
    results = {"output 0": loss} | {f"gradient of {name}": t.grad for name, t in leaves.items() if t.requires_grad}
    compare(results, reference, leaves, [dy], dtype, x.device.type)


@pytest.mark.kernels
@each_dtype
@pytest.mark.parametrize(("tokens", "vocabulary", "width"), [(70, 37, 24), (38, 101, 19), (64, 128, 32)])
@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_logits": 900, "bias": True, "label_smoothing": 0.1}, {"chunk_logits": 1, "reduce_loss": False}],
    ids=["whole", "chunks", "per-token"],
)
def test_linear_cross_entropy(device, dtype, tokens, vocabulary, width, options):
    head = build(te.LinearCrossEntropy, width, vocabulary, dtype=dtype, device=device, **options)
    shape = (2, tokens // 2)
    check_head(head, leaf((*shape, width), dtype, device), targets(shape, vocabulary, device), dtype)


@pytest.mark.kernels
@each("dtype,vocabulary", [(BF16, 24576), (FP16, 32771), (BF16, 128259), (FP32, 70001)])
def test_rows_of_logits_that_fill_a_gpus_shared_memory_or_exceed_it(device, dtype, vocabulary):
    head = build(te.LinearCrossEntropy, 8, vocabulary, dtype=dtype, device=device, label_smoothing=0.1)
    target = torch.tensor([0, -100, vocabulary - 1, vocabulary // 2, vocabulary - 20], device=device)
    check_head(head, leaf((5, 8), dtype, device), target, dtype)


@each("frozen", ["x", "weight", "nothing"])
def test_linear_cross_entropy_with_master_weights(device, frozen):
    head = build(te.LinearCrossEntropy, 32, 80, bias=True, chunk_logits=1000, dtype=BF16, device=device).float()
    head.weight.requires_grad_(frozen != "weight")
    check_head(
        head, random((48, 32), BF16, device).float().requires_grad_(frozen != "x"), targets((48,), 80, device), BF16
    )


def test_chunks_add_up_in_full_precision(device):
    """In BF16 a sum of 256 like terms stalls, and would end several percent off."""
    head = te.LinearCrossEntropy(8, 16, chunk_logits=1, init_method=torch.nn.init.zeros_, device=device).to(BF16)
    x = torch.full((4096, 8), 1.1, dtype=BF16, device=device)
    head(x, torch.zeros(4096, dtype=torch.int64, device=device)).backward()
    expected = (1 / 16 - torch.eye(16)[0].double())[:, None] * x[0].cpu().double()
    assert_same(head.weight.grad.cpu(), expected.to(BF16))


def test_linear_cross_entropy_is_not_quantized(device):
    head = build(te.LinearCrossEntropy, 32, 48, dtype=BF16, device=device)
    x, target = random((16, 32), BF16, device), targets((16,), 48, device)
    with quantized("delayed"):
        loss = head(x, target)
    assert_same(loss, head(x, target))
    assert list(head.state_dict()) == ["weight"]


def head_plan(device, tokens, vocabulary, options, wanted=(True, False, True)):
    def blank(*shape, dtype=BF16):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    inputs = {"x": blank(tokens, 512), "target": blank(tokens, dtype=torch.int64), "weight": blank(vocabulary, 512)}
    return native.plan("linear_cross_entropy", options, inputs, wanted)


@pytest.mark.parametrize(("tokens", "vocabulary"), [(16384, 128256), (2**18, 32000)])
@each("mean", [0, 1])
def test_a_large_head_needs_a_fraction_of_the_memory_of_its_logits(device, tokens, vocabulary, mean):
    gradients = mean * 4 * 512 * (tokens + vocabulary)
    for *_, saved, workspace in head_plan(device, tokens, vocabulary, f"mean={mean}").ports:
        assert saved.shape[0] <= gradients + 16 * tokens * (not mean) + 1024
        assert workspace.shape[0] < 2 * tokens * vocabulary / 4


@pytest.mark.parametrize(
    ("wanted", "products"),
    [((True, False, True), "fprop dgrad wgrad"), ((True, False, False), "fprop dgrad"), ((False,) * 3, "fprop")],
)
def test_a_mean_takes_one_product_for_the_logits_and_one_for_each_gradient(device, wanted, products):
    plan = head_plan(device, 256, 1024, "mean=1", wanted)
    names = [name for pass_ in (native.FORWARD, native.BACKWARD) for name, *_ in plan.steps(pass_)]
    assert [name for name in names if name.endswith(("prop", "grad"))] == products.split()
    assert [name for name in names if name.startswith("cross_entropy")] == ["cross_entropy"]


def test_a_retained_graph_gives_its_gradients_again(device):
    head = build(te.LinearCrossEntropy, 32, 80, bias=True, chunk_logits=1000, dtype=BF16, device=device)
    x = leaf((48, 32), BF16, device)
    loss, leaves = head(x, targets((48,), 80, device)), [x, *head.parameters()]
    first, second = (torch.autograd.grad(loss * factor, leaves, retain_graph=True) for factor in (1, -4))
    assert_same([gradient * -4 for gradient in first], list(second))


def test_loss_scaling_reaches_probabilities_below_the_range_of_fp16(device):
    """All logits but the target's are -18, so their probabilities are a quarter of FP16's least value."""
    head = te.LinearCrossEntropy(8, 64, init_method=torch.nn.init.zeros_, params_dtype=FP16, device=device)
    head.weight.data[1:, 0] = -18
    x, target = torch.eye(8, dtype=FP16, device=device)[[0] * 4], torch.zeros(4, dtype=torch.int64, device=device)
    (head(x, target) * 2.0**16).backward()
    expected = torch.full((63,), math.exp(-18) * 2**16)
    torch.testing.assert_close(head.weight.grad[1:, 0].float().cpu(), expected, rtol=2 * UNIT[FP16], atol=0)
    head.zero_grad()
    (head(x, target + 1) * 2.0**17).backward()
    assert head.weight.grad.isinf().any()  # which tells a GradScaler to skip the step


@pytest.mark.kernels
@each("vocabulary", [13, 9000])
@each("options", [{}, {"sum": 1}, {"mean": 1, "label_smoothing": 0.1}])
def test_soft_capped_logits(device, vocabulary, options):
    x, target = leaf((7, vocabulary), FP32, device, 6), targets((7,), vocabulary, device)
    exact = x.detach().cpu().double().requires_grad_()
    (loss,) = run_op("cross_entropy", {"x": x, "target": target}, softcap=5, **options)
    expected = expected_loss(5 * (exact / 5).tanh(), target, options.get("label_smoothing", 0), "mean" in options)
    expected = expected.sum() if "sum" in options else expected
    torch.autograd.backward([loss.sum(), expected.sum()])
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(x.grad.cpu().double(), exact.grad, rtol=5e-6, atol=1e-6)


@each("dtype", [BF16, FP16])
@each("chunk_logits", [16 * 101, 2**20])
def test_a_quantized_head(device, dtype, chunk_logits):
    """Each chunk of tokens has scales of its own."""
    leaves = {"x": leaf((38, 32), dtype, device), "weight": leaf((101, 32), dtype, device, 0.2)}
    leaves["bias"] = leaf((101,), dtype, device)
    target, formats = targets((38,), 101, device), {"input": "e4m3", "weight": "e4m3", "gradient": "e5m2"}
    options = {f"{operand}.format": name for operand, name in formats.items()}
    (loss,) = run_op("linear_cross_entropy", leaves | {"target": target}, sum=1, chunk_logits=chunk_logits, **options)
    dy = torch.tensor(0.25, device=device)
    loss.backward(dy)

    def reference(arithmetic, p):
        chunks = [arithmetic.gemm(rows, p["weight"]) for rows in p["x"].split(chunk_logits // 101)]
        return expected_loss(arithmetic.store(torch.cat(chunks) + p["bias"]), target).sum()

    results = {"output 0": loss} | {f"gradient of {name}": t.grad for name, t in leaves.items()}
    compare(results, reference, leaves, [dy], dtype, device, current_scales())


@each("dtype", [BF16, torch.float16])
def test_a_quantized_heads_weight_gradient_may_come_from_the_original_values(device, dtype):
    x, weight = random((38, 32), dtype, device), random((101, 32), dtype, device, 0.2)
    target, formats = targets((38,), 101, device), {"input": "e4m3", "weight": "e4m3", "gradient": "e5m2"}
    x, weight = x.to(torch.float8_e4m3fn).to(dtype), weight.to(torch.float8_e4m3fn).to(dtype)
    x[::10, 0], weight[0, 0] = 7, 0.875  # with these amaxes the logits' operands are cast exactly
    options = {f"{operand}.format": name for operand, name in formats.items()} | {"sum": 1, "chunk_logits": 1010}
    exact = weight.double().requires_grad_()
    torch.nn.functional.cross_entropy((x.double() @ exact.T), target, reduction="sum").backward()
    errors = []
    for flag in 0, 1:
        inputs = {"x": x, "weight": weight.clone().requires_grad_(), "target": target}
        run_op("linear_cross_entropy", inputs, high_precision_wgrad=flag, **options)[0].backward()
        errors.append((inputs["weight"].grad - exact.grad).norm() / exact.grad.norm())
    assert errors[1] < 2**-7 < errors[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mean": 1, "sum": 1}, "mean and sum cannot be combined"), ({"softcap": 1e-40}, "softcap must be 0 or at least")],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        run_op("cross_entropy", {"x": torch.zeros(2, 3), "target": torch.zeros(2, dtype=torch.int64)}, **options)


@each("mean", [False, True])
def test_both_compile_once_for_any_number_of_tokens(device, mean):
    options = {"label_smoothing": 0.1, "reduce_loss": mean}
    head = build(te.LinearCrossEntropy, 32, 48, bias=True, chunk_logits=900, dtype=FP32, device=device, **options)

    def losses(x, target):
        return head(x, target) + te.parallel_cross_entropy(x, target % 32, **options)

    torch._dynamo.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 24, 40, 56:
            x, target = leaf((tokens, 32), FP32, device), targets((tokens,), 48, device)
            results = [function(x, target) for function in (compiled, losses)]
            assert_same(*[(loss, torch.autograd.grad(loss.sum(), [x, *head.parameters()])) for loss in results])
