"""MoE: against a loop over its experts, compiled, captured, in a transformer layer, and across ranks."""

import copy
import functools
import importlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from octavo.pytorch._training import graph
from support import ranks, reference, simulated_graphs
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, build, check, each, leaf, quantized, random, step
from support.experts import BLOCKS, DELAYED, expert_mlp, filled, linear_on, mlp_on
from support.parallel_checks import on_ranks
from support.routing import route, scores_of

RECIPES = {"plain": None, "current": "current", "delayed": DELAYED, "block": BLOCKS}


def moe_on(device, dtype=BF16, experts=8, **options):
    return filled(te.MoE(32, 128, experts, params_dtype=dtype, device=device, **options))


def loop(a, p, module, routing):
    x = p["x"].flatten(0, -2)
    logits = a.store_gradient(a.store_gradient(x) @ p["router_weight"].T)
    probs, taken = route(a.cancel(logits), module.topk, *routing, module.expert_bias)
    y = 0 * x
    for expert in range(module.num_experts):
        (tokens,) = taken[:, expert].nonzero().T
        rows = expert_mlp(a, reference.scope(p, "experts."), a.store_gradient(x[tokens]), expert)
        y = y.index_add(0, tokens, a.store(rows) * probs[tokens, expert, None])
    if "shared_fc1_weight" in p:
        shared = {name: value[None] for name, value in reference.scope(p, "shared_").items()}
        y = y + a.store(expert_mlp(a, shared, a.store_gradient(x), 0))
    return y.view_as(p["x"])


@pytest.mark.kernels
@each("recipe", ["plain", "current"])
@each("case", [(BF16, (3, 70)), (FP32, (1,)), (BF16, (0,))])
@each("full", [False, True])
def test_matches_a_loop(device, recipe, case, full):
    routing = (False, 4, 2, 2.5, "sigmoid") if full else (False, None, None, None, "softmax")
    options = dict(
        zip(("use_pre_softmax", "num_groups", "group_topk", "scaling_factor", "score_function"), routing, strict=True)
    )
    if full:
        options |= {"topk": 3, "bias": True, "expert_bias": True, "shared_ffn_hidden_size": 24}
    module = moe_on(device, case[0], **options)
    if full:
        module.expert_bias[:2] = torch.tensor([9, -9])  # one expert gets every token, and one none
    check(module, lambda a, p: loop(a, p, module, routing), {"x": leaf((*case[1], 32), case[0], device)}, recipe)


@each("function", ["softmax", "sigmoid"])
def test_aux_loss_and_counts(device, function):
    module = moe_on(device, FP32, 70, topk=4, score_function=function, aux_loss_coeff=0.5, return_counts=True)
    x = leaf((1100, 32), FP32, device)
    _, loss, counts = module(x)
    exact = [each.detach().cpu().double().requires_grad_() for each in (x, module.router_weight)]
    logits = exact[0] @ exact[1].T
    scores, expected_counts = scores_of(logits, function), route(logits, 4, function=function)[1].sum(0)
    expected = 0.5 * 70 * ((scores / scores.sum(1, keepdim=True)).mean(0) * expected_counts / 4400).sum()
    assert counts.tolist() == expected_counts.tolist()
    ours = loss, *torch.autograd.grad(3 * loss, (x, module.router_weight))
    for actual, wanted in zip(ours, (expected, *torch.autograd.grad(3 * expected, exact)), strict=True):
        # The gradient is what is left of sums that nearly cancel.
        assert (actual.cpu() - wanted).norm() <= 2.0**-15 * wanted.norm()


@each("tokens", [0, 1, 37])
def test_given_logits_take_the_place_of_the_routers_product(device, tokens):
    x, logits = random((tokens, 16), FP32, device), random((6, tokens), BF16, device).T
    fc1, fc2 = random((6, 24, 16), FP32, device), random((6, 16, 24), FP32, device)
    inputs = {"x": x, "experts.fc1.weight": fc1, "experts.fc2.weight": fc2}

    def run(given):
        return native.run("moe", "topk=2 activation=relu", inputs | {"router.logits": given})[0]

    every = torch.einsum("teh,efh->tef", torch.einsum("tf,ehf->teh", x.double(), fc1.double()).relu(), fc2.double())
    best, chosen = (part[:, :2] for part in logits.double().sort(descending=True, stable=True))
    expected = (every.take_along_dim(chosen[..., None], 1) * best.softmax(1)[..., None]).sum(1)
    assert (run(logits) - expected).norm() <= 2.0**-20 * expected.norm()
    with pytest.raises(ValueError, match="must have a column for each of the 6 experts"):
        run(logits[:, :5])
    with pytest.raises(ValueError, match=f"must have a row for each of the {tokens} tokens"):
        run(logits.new_zeros(tokens + 1, 6))


def test_a_nan_token_spoils_only_itself(device):
    module, x = moe_on(device), random((9, 32), BF16, device)
    x[4, 0] = torch.nan
    with quantized(BLOCKS):
        assert module(x).isfinite().all(1).tolist() == [i != 4 for i in range(9)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each("recipe", ["block", "delayed"])
def test_a_step_never_waits_for_the_gpu(recipe):
    module, linear = moe_on("cuda", shared_ffn_hidden_size=16), linear_on("cuda", inner=32, outer=32)
    x = random((40, 32), BF16, "cuda")
    run = functools.partial(step, module, x, x, RECIPES[recipe], lambda x: linear(module(x), [3, 0, 37]))
    expected = run()["y"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run()["y"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)


def test_meta_device_and_conversion(device):
    with torch.device("meta"):
        module = te.MoE(16, 8, 4, score_function="sigmoid", expert_bias=True, shared_ffn_hidden_size=8)
    module.reset_parameters()
    module.expert_bias += 1.0001
    module.to(device, BF16)
    assert_same(module.expert_bias, torch.full((4,), 1.0001, device=device))
    assert module(random((3, 16), BF16, device)).isfinite().all()


def test_bad_arguments(device):
    for options, message in [({"topk": 9}, "at most the 8"), ({"expert_bias": True}, "expert_bias")]:
        with pytest.raises(ValueError, match=message):
            moe_on(device, **options)
    with pytest.raises(ValueError, match=r"experts\.fc1\.weight must have 31 columns to fit the input"):
        moe_on(device)(random((2, 31), BF16, device))


def with_loss(function):
    def call(x):
        y, loss = function(x)
        return y + loss.to(y.dtype)

    return call


@each("recipe", ["block", "delayed"])
def test_compiles_once_for_every_size(device, recipe):
    torch._dynamo.reset()
    module = moe_on(device, shared_ffn_hidden_size=16, aux_loss_coeff=1.0)
    twin = copy.deepcopy(module)
    compiled = torch.compile(with_loss(module), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in 24, 40, 150:
            x, dy = random((2, rows, 32), BF16, device), random((2, rows, 32), BF16, device)
            assert_same(
                step(module, x, dy, RECIPES[recipe], compiled), step(twin, x, dy, RECIPES[recipe], with_loss(twin))
            )


@each("listed", [False, True])
def test_grouped_linear_compiles(device, listed):
    torch._dynamo.reset()
    module = linear_on(device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for counts in [3, 0, 9], [20, 4, 7]:
        x, dy = (random((sum(counts), size), BF16, device) for size in (48, 40))
        given = counts if listed else torch.tensor(counts, device=device)
        assert_same(*(step(module, x, dy, BLOCKS, functools.partial(f, m_splits=given)) for f in (compiled, module)))


def test_separate_weights_accumulate_late_in_a_compiled_model(device):
    torch._dynamo.reset()
    x, dy, results = random((9, 48), BF16, device), random((9, 40), BF16, device), []
    module = linear_on(device, experts=2, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)
    for call in module, torch.compile(module, backend="aot_eager"):
        module.weight0.main_grad, module.weight1.main_grad = main_grads = torch.zeros(2, 40, 48, device=device)
        results.append((step(module, x, dy, BLOCKS, functools.partial(call, m_splits=[4, 5])), main_grads))
        assert not main_grads.any()
        module.backward_dw()
        assert main_grads.any()
    assert_same(*results)


@each("recipe", RECIPES)
@each("kind", ["moe", "mlp"])
def test_a_graph_replays_with_new_counts(device, recipe, kind, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(graph, "_Capturer", simulated_graphs.Capturer)
    module = moe_on(device, shared_ffn_hidden_size=16) if kind == "moe" else mlp_on(device, sizes=(3, 32, 128))
    twin, recipe = copy.deepcopy(module), {**RECIPES, "current": te.get_default_recipe()}[recipe]

    def arguments(counts):
        return [torch.tensor(counts, device=device)] if kind == "mlp" else []

    sample = leaf((300, 32), BF16, device), *arguments([100, 100, 100])
    graphed = te.make_graphed_callables(module, sample, enabled=recipe is not None, recipe=recipe)
    for counts in [0, 300, 0], [129, 1, 140], [0, 0, 0]:
        x, dy, rest = random((300, 32), BF16, device), random((300, 32), BF16, device), arguments(counts)
        assert_same(
            *(
                step(m, x, dy, recipe, lambda x, f=f, rest=rest: f(x, *rest))
                for m, f in ((module, graphed), (twin, twin))
            )
        )


@each("options", [{}, {"apply_residual_connection_post_layernorm": True}, {"output_layernorm": True}])
def test_a_layer_with_one_expert_is_the_dense_layer(device, options):
    options = {**options, **NO_DROPOUT, "dtype": FP32, "device": device, "activation": "geglu"}
    dense = build(te.TransformerLayer, 32, 48, 4, **options)
    sparse = build(te.TransformerLayer, 32, 48, 4, moe={"num_experts": 1, "topk": 1}, **options)

    def renamed(values):
        norm = {name.replace("mlp.layer_norm_", "moe.norm."): value for name, value in values.items()}
        return {name.replace("mlp.", "moe.moe.experts."): x[None] if ".fc" in name else x for name, x in norm.items()}

    missing, unexpected = sparse.load_state_dict(renamed(dense.state_dict()), strict=False)
    assert (missing, unexpected) == (["layernorm_moe.moe.router_weight"], [])
    x, dy = (random((9, 2, 32), FP32, device) for _ in range(2))
    actual = step(sparse, x, dy)
    for name, expected in renamed(step(dense, x, dy)).items():
        torch.testing.assert_close(actual[name], expected, rtol=0, atol=2.0**-15 * max(expected.abs().max().item(), 1))


def test_a_layer_with_experts_compiles_and_drops_out(device):
    torch._dynamo.reset()
    layer = build(
        te.TransformerLayer, 32, 48, 4, moe={"num_experts": 4, "aux_loss_coeff": 1.0}, dtype=BF16, device=device
    )
    x, dy = (random((9, 2, 32), BF16, device) for _ in range(2))
    results = []
    for call in with_loss(layer), torch.compile(with_loss(layer), backend="aot_eager", fullgraph=True):
        torch.manual_seed(2)
        results.append(step(layer, x, dy, BLOCKS, call))
    assert_same(*results)
    layer.hidden_dropout = 1.0
    assert_same(layer(x)[0], x)


@each("hooked", [False, True])
def test_drop_path_takes_whole_sequences_from_the_experts(device, hooked):
    layer = te.TransformerLayer(32, 48, 4, hidden_dropout=0, moe={"num_experts": 4}, drop_path_rate=0.5, device=device)
    layer.self_attention.proj.weight.data.zero_()
    if hooked:  # so that it calls its parts
        layer.layernorm_moe.register_forward_hook(lambda *_: None)
    x, weights = torch.randn(5, 16, 32).to(device).requires_grad_(), list(layer.layernorm_moe.parameters())
    actual = layer(x)
    kept = (actual != x).any(2).any(0)
    expected = x + 2 * kept[:, None] * layer.layernorm_moe(x)
    assert 0 < kept.sum() < 16
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), [x, *weights])) for y in (actual, expected)]
    )


def across_ranks(device, recipe, tokens, on_the_wire, recomputed):
    """This rank's results, and its share of those of one process on all ranks' tokens."""
    rank, size = dist.get_rank(), dist.get_world_size()
    modules = []
    for group in None, dist.group.WORLD:
        torch.manual_seed(1)
        options = {"score_function": "sigmoid", "expert_bias": True, "bias": True, "params_dtype": FP32}
        shared = 16 if recipe == "plain" else None  # its scales would span other tokens
        modules.append(te.MoE(136, 24, 8, expert_group=group, shared_ffn_hidden_size=shared, device=device, **options))
        modules[-1].expert_bias[-2:] = -9  # with four ranks, the last gets nothing
        # A GPU sums the logits in an order that depends on the number of tokens. On this grid the sums are exact.
        modules[-1].router_weight.data.mul_(64).round_().div_(64)
    x, dy = (random((sum(tokens[:size]), 136), FP32, device) for _ in range(2))
    if on_the_wire:
        x = x.to(torch.float8_e4m3fn).float()
    own = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    call = functools.partial(checkpoint, modules[1], use_reentrant=False) if recomputed else None
    whole, ours = step(modules[0], x, dy, RECIPES[recipe]), step(modules[1], x[own], dy[own], RECIPES[recipe], call)
    for name in whole:
        if name.startswith("experts."):
            whole[name] = whole[name].chunk(size)[rank]
        elif name in "xy":
            whole[name] = whole[name][own]
        else:
            dist.all_reduce(ours[name])
    return ours, whole


@each("size", [2, 4])
@each("recipe", RECIPES)
def test_expert_parallelism_equals_one_process(device, size, recipe):
    """The tokens are E4M3 values, which the exchange leaves as they are, so only FP32 sums differ in their order."""
    for ours, whole in on_ranks(
        size, across_ranks, device, recipe, [150, 0, 1, 33][:: -1 if size == 2 else 1], True, False
    ):
        for name, expected in whole.items():
            if name.startswith("experts."):
                assert_same(ours[name], expected)
            assert (ours[name] - expected).norm() <= 2.0**-18 * expected.norm(), name


@each("recipe", ["block", "current"])
def test_tokens_travel_in_fp8_also_when_recomputed(device, recipe):
    plain, again = (ranks.run(2, across_ranks, device, recipe, [40, 0], False, flag) for flag in (False, True))
    assert_same(plain, again)
    ours, whole = plain[0]
    for name in "y", "experts.fc1_weight":
        error = (ours[name] - whole[name]).norm() / whole[name].norm()
        # Scales that are powers of two round a value alike both times, unless it is subnormal. Others round it twice.
        assert error < 2.0**-10 if recipe == "block" else 2.0**-10 < error < 2.0**-3


def save_across_ranks(device, folder):
    module = te.MoE(32, 16, 4, expert_group=dist.group.WORLD, bias=True, device=device)
    with torch.no_grad():
        module.experts.fc2_bias += dist.get_rank()
    te.distributed.save_checkpoint(folder, 0, module)
    return module.state_dict()


def test_a_checkpoint_holds_every_ranks_experts(device, tmp_path):
    parts = ranks.run(2, save_across_ranks, device, tmp_path)
    whole = te.MoE(32, 16, 4, bias=True, device=device)
    te.distributed.load_checkpoint(tmp_path, whole)
    for name, value in whole.experts.state_dict().items():
        assert_same(value.cpu(), torch.cat([part[f"experts.{name}"] for part in parts]))


def test_the_demo_trains_its_routers_and_experts(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    demo = importlib.import_module("train_lm")
    monkeypatch.setattr(demo, "SAMPLE_BYTES", 2)
    (tmp_path / "text").write_text("the quick brown fox jumps over a lazy dog. " * 100)
    given = f"--model tiny --experts 4 --recipes block --steps 12 --batch 4 --context 16 --device {device}".split()
    assert demo.main([*given, "--text", str(tmp_path / "text"), "--out", str(tmp_path)]) == 0
    state = torch.load(tmp_path / "tiny-block.pt")["state"]
    losses = state["history"]["train_losses"]
    assert losses[-1] < losses[0] / 2
    assert state["model"]["layers.0.layernorm_moe.moe.experts.fc2_weight"].shape == (4, 128, 192)
    assert all(moments["exp_avg_sq"].any() for moments in state["optimizer"].values())


def with_a_nan_token(device, spread):
    moe = te.MoE(32, 16, 4, expert_group=dist.group.WORLD if spread else None, device=device)
    moe.router_weight.data.zero_()  # all tokens choose the same experts, which no capacity may limit
    x = random((1, 32), FP32, device).repeat(70, 1)
    x[5, 3] = torch.nan
    with te.autocast(recipe=BLOCKS):
        return moe(x).detach()


@each("spread", [False, True])
def test_no_copy_vanishes_when_all_tokens_choose_alike(device, spread):
    for y in ranks.run(2, with_a_nan_token, device, True) if spread else [with_a_nan_token(device, False)]:
        assert y[5].isnan().all()
        assert y[0].any()
        assert_same(y[6:], y[:1].expand(64, -1))


def test_an_assigned_topk_takes_effect(device):
    changed, built = (te.MoE(16, 32, 4, topk=topk, device=device) for topk in (1, 3))
    built.load_state_dict(changed.state_dict())
    changed.topk = 3
    x = torch.randn(9, 16, device=device)
    assert_same(changed(x), built(x))
    with pytest.raises(ValueError, match="at most the 4 experts"):
        changed.topk = 5
