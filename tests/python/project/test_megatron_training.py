"""Megatron-Core's DDP and distributed optimizer through the shim, on two ranks of the CPU."""

import importlib.util
import inspect

import pytest
import torch
import torch.distributed as dist

import octavo.pytorch as te
from octavo.pytorch._bridge import collectives
from support import megatron, ranks
from support.checks import assert_same, each

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron-Core")

# The ranks' ranges end inside a row and a block, and the last blocks are partial.
SIZES = {"hidden_size": 192, "ffn_hidden_size": 272}
RECIPES = {
    "delayed": {"fp8": "hybrid", "fp8_amax_history_len": 4},
    "current": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "block": {"fp8": "e4m3", "fp8_recipe": "blockwise"},
}
OVERLAP = {"overlap_param_gather": True, "overlap_grad_reduce": True, "bucket_size": 100_000}
EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
GRAPHS = {"cuda_graph_impl": "transformer_engine", "use_te_rng_tracker": True}


@pytest.fixture(scope="module", autouse=True)
def own_ranks():
    ranks.close()
    yield
    ranks.close()


def on_two_ranks(function, *arguments):
    return ranks.run(2, function, *arguments, timeout=600)


def gathering(options):
    with megatron.parallel():
        runs, losses, sent = [], [], []
        for stored in False, True:
            runs.append(megatron.Training(**SIZES, **options, fp8_param=stored))
            megatron.gathered_bytes.clear()
            losses.append(runs[-1].steps(5))
            sent.append(sum(megatron.gathered_bytes) // 5)
        assert losses[1][-1] < 0.5 * losses[1][0]
        # The weights' scales differ at most, which is a rounding of the same size as any other in FP8.
        torch.testing.assert_close(losses[1], losses[0], rtol=0, atol=0.02 * losses[0][0])
        weights = [each for each in runs[1].gpt.parameters() if isinstance(each, te.QuantizedTensor)]
        values = sum(each.numel() for each in weights)
        assert len(weights) >= 8 and sent[0] - sent[1] == values and sent[1] < 0.55 * sent[0]
        return [each.dequantize() for each in weights]


@pytest.mark.parametrize("options", [*RECIPES.values(), RECIPES["block"] | EXPERTS], ids=[*RECIPES, "experts"])
def test_gathering_codes_halves_the_bytes_and_follows_the_loss(options):
    assert_same(*on_two_ranks(gathering, options))


HALF = {"bf16": False, "fp16": True, "params_dtype": torch.half}
REUSE = {"reuse_grad_buf_for_mxfp8_param_ag": True}
PRESETS = {  # the options of the model, of DDP and of the optimizer
    "llama": (
        {"fp8": "hybrid", "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max", "num_query_groups": 2}
        | {"layernorm_zero_centered_gamma": True, "cross_entropy_loss_fusion": True},
        OVERLAP | {"grad_reduce_in_fp32": False},
        {},
    ),
    "fp16": (
        RECIPES["current"] | HALF | {"first_last_layers_bf16": True, "num_layers": 3},
        {"grad_reduce_in_fp32": False},
        HALF | {"loss_scale": 1.0},
    ),
    "mxfp8": ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, REUSE, REUSE),
    "precision-aware": (RECIPES["block"], {}, {"use_precision_aware_optimizer": True, "exp_avg_dtype": torch.bfloat16}),
}


def preset(name):
    with megatron.parallel():
        options, *both = PRESETS[name]
        plain = ({key: value for key, value in each.items() if key not in REUSE} for each in both)
        expected = megatron.Training(0, *plain, hidden_size=64, **options).steps(3)
        assert expected[-1] < 0.8 * expected[0]
        losses = megatron.Training(0, *both, hidden_size=64, **options, fp8_param=True).steps(3)
        torch.testing.assert_close(losses, expected, rtol=0, atol=0.02 * expected[0])


@each("name", PRESETS)
def test_recommended_settings_follow_the_loss_without_fp8_parameters(name):
    on_two_ranks(preset, name)


def overlapped(recipe):
    with megatron.parallel():
        options = {**SIZES, **RECIPES[recipe], "fp8_param": True, "gradient_accumulation_fusion": False}
        unclipped = {"clip_grad": 0.0}  # the buckets set the order in which the norm is summed
        assert_same(*[megatron.Training(0, ddp, unclipped, **options).steps(3) for ddp in (OVERLAP, None)])


@each("recipe", ["delayed", "block"])
def test_codes_may_arrive_during_the_forward_pass(recipe):
    on_two_ranks(overlapped, recipe)


def resumed(recipe, folder):
    with megatron.parallel():
        first, second = (megatron.Training(seed, **SIZES, **RECIPES[recipe], fp8_param=True) for seed in (0, 1))
        first.steps(2)
        assert_same(first.resumed(folder, second).steps(3), first.steps(3))


@each("recipe", RECIPES)
def test_a_run_that_gathers_codes_resumes_bit_for_bit(recipe, tmp_path):
    on_two_ranks(resumed, recipe, str(tmp_path))


AWARE = {"use_precision_aware_optimizer": True}
NO_REMAINDERS = {"store_param_remainders": False}
STORED = RECIPES["delayed"] | {"fp8_param": True, "hidden_size": 48, "ffn_hidden_size": 80}


def stored_weights(run):
    return [each for each in run.gpt.parameters() if isinstance(each, te.QuantizedTensor)]


def precision_aware(ddp, options):
    """Without it Megatron-Core keeps the masters itself. Remainders would round its other parameters' ties apart."""
    with megatron.parallel(**{name: size for name, size in options.items() if name.endswith("parallel_size")}):
        both = {"clip_grad": 0.0}, AWARE | NO_REMAINDERS | {"clip_grad": 0.0}
        runs = [megatron.Training(0, ddp, optimizer, **STORED, **options) for optimizer in both]
        expected, losses = (run.steps(3) for run in runs)
        assert expected[-1] < 0.8 * expected[0]
        assert_same(losses, expected)
        assert all(each.get_high_precision_init_val() is None for each in stored_weights(runs[1]))


@pytest.mark.parametrize(
    "ddp, options",
    [(None, {}), (OVERLAP | {"bucket_size": 10_000}, {}), (None, EXPERTS | {"expert_model_parallel_size": 2})],
    ids=["plain", "overlap", "experts"],
)
def test_the_precision_aware_optimizer_casts_the_same_codes(ddp, options):
    on_two_ranks(precision_aware, ddp, options)


def resumed_precision_aware(folder, sharding):
    with megatron.parallel():
        first, second = (megatron.Training(seed, None, AWARE, **STORED) for seed in (0, 1))
        first.steps(2)
        assert_same(first.resumed(folder, second, sharding).steps(3), first.steps(3))


@each("sharding", ["dp_reshardable", "fully_reshardable"])
def test_the_precision_aware_optimizer_resumes_bit_for_bit(tmp_path, sharding):
    on_two_ranks(resumed_precision_aware, str(tmp_path), sharding)


def written_between_steps(dtype):
    with megatron.parallel():
        run = megatron.Training(0, None, AWARE | {"lr": 0.0, "main_params_dtype": dtype} | NO_REMAINDERS, **STORED)
        for _ in range(2):  # before it has masters, and after
            # The scale stays, and many values move by a single code.
            loaded = [weight.detach().dequantize() for weight in stored_weights(run)]
            loaded = [values.where(values.abs() == values.abs().max(), values * 0.93) for values in loaded]
            for weight, values in zip(stored_weights(run), loaded, strict=True):
                weight.data.copy_(values)
            codes = [weight.rowwise.float() for weight in stored_weights(run)]
            run.steps(1)
            for weight, expected in zip(stored_weights(run), codes, strict=True):
                # Only a master on the boundary between two codes may stay, and BF16 has 16 values for each code.
                assert (weight.rowwise.float() != expected).float().mean() < 2**-4


@each("dtype", [torch.float32, torch.float16])
def test_the_precision_aware_optimizer_keeps_weights_that_were_loaded(dtype):
    on_two_ranks(written_between_steps, dtype)


def stepping_the_codes():
    with megatron.parallel():
        run = megatron.Training(0, None, AWARE, **STORED)
        (adam,) = (each.optimizer for each in run.optimizer.chained_optimizers)
        with pytest.raises(NotImplementedError, match="only Megatron-Core's distributed optimizer"):
            adam.step()
        with pytest.raises(NotImplementedError, match="not built with"):
            type(adam)([dict(group) for group in adam.param_groups], use_decoupled_grad=True).step()
        flat = stored_weights(megatron.Training(**STORED))[0].detach().view(-1)[:16]
        with pytest.raises(NotImplementedError, match="ranks must agree on its scales"):
            flat.decoupled_grad = torch.ones(16)


def test_a_step_without_the_other_ranks_is_refused():
    on_two_ranks(stepping_the_codes)


def without_fp8_wgrad(sizes):
    """In a first step the forward pass and the inputs' gradients are the same, so only the weights' gradients move."""
    with megatron.parallel(**sizes):
        options = {**RECIPES["delayed"], **sizes, "sequence_parallel": bool(sizes)}
        (loss, plain), (fp8_loss, fp8) = (megatron.step(megatron.gpt(fp8_wgrad=on, **options)) for on in (False, True))
        assert_same(loss, fp8_loss)
        for name, gradient in plain.items():
            error = (fp8[name] - gradient).norm() / gradient.norm()
            assert 0 < error < 2**-3 if "linear" in name and gradient.dim() == 2 else error == 0, name


@each("sizes", [{}, {"tensor_model_parallel_size": 2}])
def test_fp8_wgrad_changes_the_weights_gradients_alone(sizes):
    on_two_ranks(without_fp8_wgrad, sizes)


def with_overlap(recipe):
    sizes = {"tensor_model_parallel_size": 2}
    with megatron.parallel(**sizes), pytest.MonkeyPatch.context() as patch:
        from transformer_engine.pytorch import initialize_ub

        patch.setattr(megatron, "LENGTH", 32)  # a chunk for each rank
        initialize_ub(shape=[32, 192], tp_size=2, use_fp8=True, ub_cfgs={}, bootstrap_backend="gloo")
        options = {"hidden_size": 192, **RECIPES[recipe], **sizes, "sequence_parallel": True, "fp8_param": True}
        expected = megatron.Training(**options).steps(3)
        kinds, start = [], collectives._start
        patch.setattr(collectives, "_start", lambda kind, *rest: kinds.append(kind) or start(kind, *rest))
        assert_same(megatron.Training(**options, tp_comm_overlap=True).steps(3), expected)
        # What is left is the backward pass of the column layers: steps, microbatches, layers and two in each.
        assert kinds.count(collectives._REDUCE_SCATTER) == 3 * 2 * 2 * 2


@each("recipe", ["delayed", "block"])
def test_tp_comm_overlap_changes_no_bit(recipe):
    on_two_ranks(with_overlap, recipe)


def first_steps(recipe, folder=None):
    """The losses, and the first gradient's norm, to which Adam is blind. With a folder it also resumes from that."""
    sizes = {"tensor_model_parallel_size": dist.get_world_size()}
    with megatron.parallel(**sizes), pytest.MonkeyPatch.context() as patch:
        patch.setattr(megatron, "LENGTH", 32)  # a chunk for each rank
        options = {"hidden_size": 128, "use_cpu_initialization": True, **sizes}
        options |= RECIPES[recipe] | {"fp8_param": True} if recipe else {}
        options |= {"sequence_parallel": True, "tp_comm_overlap": True} if folder else {}
        run = megatron.Training(0, OVERLAP, **options)
        result = run.steps(3), torch.tensor(run.norms[0])
        if folder:
            assert_same(run.resumed(folder, megatron.Training(1, OVERLAP, **options)).steps(2), run.steps(2))
        return result


@each("recipe", [None, "delayed"])
def test_two_ranks_follow_one_and_resume(recipe, tmp_path):
    """Shards have their own scales and partial sums, so the runs differ by a rounding in BF16 or in E4M3."""
    (expected,) = ranks.run(1, first_steps, recipe, timeout=600)
    assert expected[0][-1] < 0.7 * expected[0][0]
    for result in on_two_ranks(first_steps, recipe, str(tmp_path)):
        torch.testing.assert_close(result, expected, rtol=2**-4 if recipe else 2**-8, atol=0)


def padded_and_restored():
    """False for a release that does not pad as it permutes, such as 0.16."""
    megatron.start()
    from megatron.core.transformer.moe.moe_utils import permute, unpermute

    if "pad_offsets" not in inspect.signature(unpermute).parameters:
        return False
    x, chosen = torch.randn(9, 8), torch.rand(9, 3) > 0.4
    padding = {"tokens_per_expert": chosen.sum(0), "align_size": 16}
    rows, _, places, offsets, _ = permute(x, chosen, chosen.float(), int(chosen.sum()), fused=True, **padding)
    restored = unpermute(rows, places, x.shape, routing_map=chosen, fused=True, pad_offsets=offsets)
    torch.testing.assert_close(restored, x * chosen.sum(1, keepdim=True))
    return True


def test_the_version_lets_megatron_take_its_padding_out_again():
    if not all(on_two_ranks(padded_and_restored)):
        pytest.skip("needs a later Megatron-Core")


FUSER = {"use_transformer_engine_op_fuser": True}


def has_the_fuser_for_experts():
    megatron.start()
    from megatron.core.transformer import TransformerConfig

    return hasattr(TransformerConfig, "moe_use_grouped_tensor")


def on_two_ranks_with_the_fuser(function, *arguments):
    if not all(on_two_ranks(has_the_fuser_for_experts)):
        pytest.skip("needs a later Megatron-Core")
    on_two_ranks(function, *arguments)


def fused_gradients(options):
    """In FP32 the operations differ from the layers only in the order of sums."""
    sizes = {"expert_model_parallel_size": 2}
    with megatron.parallel(**sizes):
        options = EXPERTS | sizes | options
        expected, model = megatron.step(megatron.gpt(**options)), megatron.gpt(**options, **FUSER)
        torch.testing.assert_close(megatron.step(model), expected, rtol=1e-4, atol=1e-4)
        assert all(layer.mlp.experts._fused_ops for layer in model.decoder.layers)


@each("options", [{}, {"add_bias_linear": True}, {"overlap_dispatch_backward_with_experts_wgrad": True}])
def test_fused_experts_have_the_layers_gradients(options):
    on_two_ranks_with_the_fuser(fused_gradients, options)


def fused_training(options, fused, folder):
    with megatron.parallel():
        expected = megatron.Training(0, OVERLAP, **EXPERTS, **options).steps(3)
        first, second = (megatron.Training(seed, OVERLAP, **EXPERTS, **options, **FUSER, **fused) for seed in (0, 1))
        assert expected[-1] < 0.9 * expected[0]
        torch.testing.assert_close(first.steps(3), expected, rtol=2**-8, atol=0)
        assert_same(first.resumed(folder, second).steps(2), first.steps(2))


@pytest.mark.parametrize(
    "options, fused",
    [(RECIPES["block"] | {"fp8_param": True}, {}), ({}, {"moe_single_grouped_weight": True})],
    ids=["gathered codes", "single weight"],
)
def test_fused_experts_follow_the_loss_and_resume(options, fused, tmp_path):
    on_two_ranks_with_the_fuser(fused_training, options, fused, str(tmp_path))


def resumed_without_scales(options, folder):
    with megatron.parallel():
        from transformer_engine.pytorch import graph

        first, second = (megatron.Training(seed, **RECIPES["delayed"], **options, num_layers=1) for seed in (0, 1))
        first.steps(2)
        losses, mlp = first.resumed(folder, second).steps(2), first.gpt.decoder.layers[0].mlp
        operations = mlp.experts._fused_ops if hasattr(mlp, "experts") else mlp._fused_impl
        graph.restore_fp8_tensors(operations, [(None, None)] * 2)
        assert_same(losses, first.steps(2))


@each("options", [EXPERTS | FUSER, {"spec": {"use_te_op_fuser": True}}])
def test_a_resumed_fuser_lacks_only_the_history_of_its_scales(options, tmp_path):
    on_two_ranks_with_the_fuser(resumed_without_scales, options, str(tmp_path))


SHARED = EXPERTS | {"moe_shared_expert_intermediate_size": 64, "hidden_size": 64, "num_layers": 1}
SHARED |= {"bf16": True, "params_dtype": torch.bfloat16, "fp8": "e4m3", "fp8_recipe": "mxfp8"}
FUSED_SHARED = {"use_grouped_gemm_for_shared_expert": True, "moe_shared_expert_glu_interleave_size": 32}


def fused_shared_expert():
    with megatron.parallel():
        expert = megatron.gpt(**SHARED, **FUSED_SHARED).decoder.layers[0].mlp.shared_experts
        x, dy = torch.randn(2, 256, 1, 64, dtype=torch.bfloat16)
        leaves = [x.requires_grad_(), expert.linear_fc1.weight, expert.linear_fc2.weight]
        wide_x, fc1, fc2 = wide = [each.detach().double().requires_grad_() for each in leaves]
        gate, linear = (wide_x @ fc1.T).unflatten(-1, (-1, 2, 32)).unbind(-2)
        y, wide_y = expert(x), (torch.nn.functional.silu(gate) * linear).flatten(-2) @ fc2.T
        assert expert._fused_grouped_swiglu_ops
        found, expected = [y, *torch.autograd.grad(y, leaves, dy)], [wide_y, *torch.autograd.grad(wide_y, wide, dy)]
        for values, exact in zip(found, expected, strict=True):
            # At most 8 roundings to E4M3 enter each. They are independent, and uniform within 2**-4.
            assert (values - exact).norm() < (8 / 3) ** 0.5 * 2**-4 * exact.norm()


def test_the_fused_shared_expert_is_within_rounding_of_float64():
    on_two_ranks_with_the_fuser(fused_shared_expert)


def other_models():
    with megatron.parallel():
        from megatron.core.fusions.fused_bias_geglu import quick_gelu

        with pytest.raises(NotImplementedError, match="interleaved"):
            megatron.gpt(spec={"use_te_op_fuser": True, "use_grouped_gemm_for_dense_mlp": True})
        offset, limit, quick = {"glu_linear_offset": 1.0}, {"activation_func_clamp_value": 1.0}, EXPERTS | FUSER
        quick |= {"activation_func": quick_gelu}
        shared = [SHARED | FUSED_SHARED | other for other in (offset, {"activation_func_tanh_clamp_scale": 1.0})]
        for options in EXPERTS | FUSER | offset, *shared, quick | offset, quick | limit:
            with pytest.raises(NotImplementedError, match="would ignore"):
                megatron.gpt(**options)
    fused_gradients({"activation_func": quick_gelu} | offset | limit)


def test_fusions_that_would_compute_another_model_are_refused():
    on_two_ranks_with_the_fuser(other_models)


def dense_with_an_offset():
    with megatron.parallel():
        megatron.gpt(glu_linear_offset=1.0)
        activation = {"use_te_activation_func": True}
        for spec, options in ({"use_te_op_fuser": True}, {}), (activation, activation):
            with pytest.raises(NotImplementedError, match="would ignore glu_linear_offset"):
                megatron.gpt(spec=spec, **options, glu_linear_offset=1.0)


def test_dense_operations_do_not_drop_an_offset():
    on_two_ranks(dense_with_an_offset)


def graphed(options, ddp):
    with megatron.parallel(**{name: size for name, size in options.items() if name.endswith("parallel_size")}):
        from megatron import core

        options = dict(options)
        scope = {"cuda_graph_scope" if core.__version__ < "0.17" else "cuda_graph_modules": options.pop("scope", [])}
        expected = megatron.Training(ddp=ddp, use_te_rng_tracker=True, **options).steps(5)
        run = megatron.Training(ddp=ddp, **GRAPHS, **scope, **options)
        before = run.steps(1)
        helper, replays = run.capture()
        during = run.steps(3)
        assert len(replays) == 3 * 2 * 2 * 2  # steps, microbatches, layers and passes
        helper.delete_cuda_graphs()
        assert_same(torch.cat([before, during, run.steps(1)]), expected)


@pytest.mark.parametrize(
    "options, ddp",
    [
        ({}, None),
        # A graph casts the weights in every microbatch, and by then their delayed scales have moved.
        (RECIPES["delayed"] | {"disable_parameter_transpose_cache": True}, None),
        (RECIPES["current"] | {"tensor_model_parallel_size": 2, "sequence_parallel": True}, None),
        (RECIPES["delayed"] | {"fp8_param": True}, OVERLAP),
        (RECIPES["current"] | {"scope": ["attn"]}, OVERLAP),
        (RECIPES["block"] | EXPERTS | {"scope": ["attn", "moe_router"]}, None),
    ],
    ids=["bf16", "delayed", "tensor parallel", "gathered codes", "attention alone", "router"],
)
def test_graphs_replay_what_eager_layers_compute(options, ddp):
    on_two_ranks(graphed, options, ddp)
