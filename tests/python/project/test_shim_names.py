"""The names of the `transformer_engine` shim, imported here and forgotten again, so that no other test finds it."""

import inspect
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import octavo.pytorch
from octavo import recipe
from support import ranks
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, each, leaf, random
from support.shim import forgetting, shim

# What Automodel and BioNeMo import from below `transformer_engine.pytorch`.
PATHS = {
    "module.linear": "Linear",
    "module.rmsnorm": "RMSNorm",
    "module.layernorm": "LayerNorm",
    "module.layernorm_linear": "LayerNormLinear",
    "module.layernorm_mlp": "LayerNormMLP",
    "module.grouped_linear": "GroupedLinear",
    "module.base": "initialize_ub",
    "attention.inference": "InferenceParams",
    "attention.dot_product_attention": "DotProductAttention",
    "attention.multi_head_attention": "MultiheadAttention",
    "transformer": "TransformerLayer",
    "tensor.float8_tensor": "Float8Tensor Float8Quantizer Float8CurrentScalingQuantizer",
    "tensor.float8_blockwise_tensor": "Float8BlockwiseQTensor",
    "tensor.mxfp8_tensor": "MXFP8Tensor",
    "tensor.nvfp4_tensor": "NVFP4Tensor",
    "quantized_tensor": "QuantizedTensor",
    "utils": "get_device_compute_capability get_cudnn_version is_bf16_available",
    "constants": "DType",
}


@pytest.fixture(scope="module", autouse=True)
def forgotten():
    with forgetting():
        yield


@pytest.fixture
def te():
    return shim()


def test_the_paths_of_clients_lead_to_the_same_objects(te):
    for path, names in PATHS.items():
        assert all(getattr(shim(path), name) is getattr(te, name) for name in names.split()), path
    assert shim("optimizers.fused_adam").FusedAdam is te.optimizers.FusedAdam
    assert all(hasattr(te, name) for name in te.__all__)
    assert "ub_name" in inspect.signature(te.Linear.__init__).parameters
    assert pickle.loads(b"ctransformer_engine.pytorch.module\nTransformerLayer\n.") is te.TransformerLayer


def test_names_that_cannot_work_raise_when_they_are_used(te):
    for name in te.MXFP8Tensor, shim("attention.inference").PagedKVCacheManager:
        with pytest.raises(NotImplementedError, match=name.__name__):
            name([16, 16])
    with pytest.raises(NotImplementedError, match="wgrad_store"):
        te.GroupedLinear(2, 16, 16).wgrad_store = object()
    with pytest.raises(ValueError, match="3 equal chunks"):
        te.initialize_ub([16, 16], 3)


@each("options", [{}, {"layer_type": "decoder", "output_layernorm": True, "qk_norm_type": "RMSNorm"}])
def test_parts_are_the_shims_and_still_run_as_one_call(te, device, options, native_calls):
    layer, own = (
        kind.TransformerLayer(32, 64, 4, device=device, **options, **NO_DROPOUT) for kind in (te, octavo.pytorch)
    )
    for part, counterpart in zip(layer.modules(), own.modules(), strict=True):
        name = type(counterpart).__name__
        assert type(part) is getattr(te, name) and type(counterpart) is getattr(octavo.pytorch, name)
        assert part.__module__.startswith("transformer_engine.pytorch")
    assert (layer.self_attention.q_norm is None) == (not options)
    assert list(layer.state_dict()) == list(own.state_dict())
    layer.load_state_dict(own.state_dict())
    own.load_state_dict(layer.state_dict())
    x = random((5, 2, 32), FP32, device)
    memory = {"encoder_output": x} if options else {}
    assert_same(layer(x, **memory), own(x, **memory))
    assert native_calls == ["forward"] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each("trained", [False, True])
def test_a_distributed_checkpoint_of_octavos_layers_loads(te, device, tmp_path, trained):
    own, model = (
        torch.nn.Sequential(kind.TransformerLayer(32, 64, 4), kind.LayerNorm(32), kind.Linear(32, 16)).to(device)
        for kind in (octavo.pytorch, te)
    )
    with te.autocast(trained, recipe=recipe.DelayedScaling()):
        y = own(random((8, 2, 32), FP32, device))
    y.sum().backward()
    dcp.save({"model": own}, checkpoint_id=tmp_path)
    dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert_same({key: value for key, value in model.state_dict().items() if value.numel()}, dict(own.state_dict()))


def test_a_share_of_the_sinks_is_marked_as_one_only_in_a_layers_part(te):
    """Whoever builds the attention alone marks them, and Megatron-Core asserts that nobody has."""
    options = {"softmax_type": "learnable", "tp_size": 2}
    part = te.MultiheadAttention(32, 4, set_parallel_mode=True, **options).core_attention
    alone = te.DotProductAttention(4, 8, **options)
    assert part.softmax_offset.shape == alone.softmax_offset.shape == (2,) and part.softmax_offset.tensor_model_parallel
    assert not vars(alone.softmax_offset).keys() & {"tensor_model_parallel", "partition_dim", "partition_stride"}


@each("name", ["fp8", "fp8_block_scaling", "mxfp8", "nvfp4"])
def test_availability_is_about_the_hardware(te, name):
    expected = getattr(octavo.pytorch, f"check_{name}_support")(native=True)
    assert torch.cuda.is_available() or not expected[0]
    assert getattr(te, f"is_{name}_available")() is expected[0]
    assert getattr(te, f"is_{name}_available")(return_reason=True) == expected
    assert getattr(te.fp8, f"check_{name}_support")() == expected
    assert getattr(te.fp8.FP8GlobalStateManager, f"is_{name}_available")() == expected


@each("capability, cudnn, version", [((7, 5), 8907, (8, 9, 7)), ((9, 0), 91002, (9, 10, 2))])
def test_questions_about_the_gpu(te, monkeypatch, capability, cudnn, version):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    assert (te.get_device_compute_capability(), te.get_cudnn_version()) == (capability, version)
    assert te.is_bf16_available() == (capability == (9, 0)) != bool(te.is_bf16_available(return_reason=True)[1])


def test_the_manager_follows_contexts_and_recomputation(te):
    manager, chosen, seen = te.fp8.FP8GlobalStateManager, recipe.Float8BlockScaling(), []

    def square(x):
        seen.append(manager.get_fp8_recipe())
        return x * x

    with te.autocast(enabled=False), te.autocast(recipe=chosen):
        assert manager.AUTOCAST_DEPTH == 2
        y = te.checkpoint(square, leaf((2,), FP32, "cpu"))
    y.sum().backward()
    assert manager.AUTOCAST_DEPTH == 0 and seen == [chosen] * 2 and not manager.with_fp8_parameters()
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        assert manager.with_fp8_parameters() and manager.with_high_precision_init_val()


def test_a_tensor_is_an_instance_of_its_formats_class_alone(te, device):
    makers = {
        te.Float8Tensor: (te.Float8CurrentScalingQuantizer(), recipe.DelayedScaling()),
        te.Float8BlockwiseQTensor: (te.Float8BlockQuantizer(), recipe.Float8BlockScaling()),
        te.MXFP8Tensor: (te.MXFP8Quantizer(), recipe.MXFP8BlockScaling()),
        te.NVFP4Tensor: (te.NVFP4Quantizer(), recipe.NVFP4BlockScaling()),
    }
    x = random((32, 32), BF16, device)
    for kind, (quantizer, chosen) in makers.items():
        with te.quantized_model_init(recipe=chosen):
            weight = te.Linear(32, 32, device=device).weight
        for tensor in quantizer(x), weight, weight.detach():
            assert [other for other in makers if isinstance(tensor, other)] == [type(tensor)] == [kind]
        assert issubclass(kind, te.QuantizedTensor) and not isinstance(x, kind)


def test_quantized_tensors_are_saved_for_a_backward_pass(te, device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            tensors, ctx.objects = te.prepare_for_saving(None, factor)
            ctx.save_for_backward(*tensors, x)
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            (nothing, factor), rest = te.restore_from_saved(ctx.objects, ctx.saved_tensors, return_saved_tensors=True)
            assert nothing is None and len(rest) == 1 and isinstance(factor, te.MXFP8Tensor)
            return gradient * factor, None

    x, factor = leaf((3, 5), FP32, device), te.MXFP8Quantizer()(random((3, 5), FP32, device))
    Product.apply(x, factor).sum().backward()
    assert_same(x.grad, factor.dequantize())


def test_the_third_result_of_offloading_is_a_synchronizer(te):
    assert isinstance(te.get_cpu_offload_context(True, manual_synchronization=True)[2], te.ManualOffloadSynchronizer)


def test_interleaving_gates_and_initializing(te):
    mixed = te.interleave_glu_tensor(torch.arange(24).view(12, 2), 2)
    assert (mixed[:, 0] // 2).tolist() == [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]
    assert_same(te.deinterleave_glu_tensor(mixed, 2), torch.arange(24).view(12, 2))
    with pytest.raises(ValueError, match="multiple of twice interleave_size"):
        te.interleave_glu_tensor(mixed, 4)
    assert te.utils.scaled_init_method_normal(2, 8)(torch.empty(10000)).std() == pytest.approx(0.5, rel=0.05)


def test_hyper_connections(device):
    mhc, n = shim("triton.mhc"), 4
    x, phi, alpha, beta, bias = (
        random(shape, FP32, device, 0.5) for shape in [(1, 1, 5, n), (24, 5 * n), (3,), (1, 24), (5,)]
    )
    mixes, mean_square = mhc.mhc_fused_projection(x.view(1, -1), phi)
    reads, writes, logits = mhc.mhc_fused_scale(mixes, alpha, beta, mean_square, n)
    matrix = mhc.mhc_fused_sinkhorn(logits.view(1, 1, n, n), n, iters=3)
    branch = mhc.mhc_fused_aggregate(x, reads[None], n).tanh()
    found = mhc.mhc_fused_expand_combine(branch, bias, writes[None], x, matrix, n)

    streams = x[0, 0].double()
    raw = phi.double() @ streams.flatten() / streams.square().mean().sqrt()
    raw = raw * alpha[[0] * n + [1] * n + [2] * n * n] + beta[0]
    matrix = raw[2 * n :].view(n, n).exp()
    for axis in (1, 0) * 3:
        matrix = matrix / matrix.sum(axis, keepdim=True)
    expected = streams @ matrix + ((streams @ raw[:n].sigmoid()).tanh() + bias).outer(2 * raw[n : 2 * n].sigmoid())
    assert mixes.shape == (1, 32)
    torch.testing.assert_close(found[0, 0], expected.float())


def test_padding_packed_sequences(device):
    helpers = shim("attention.dot_product_attention.context_parallel")
    ids, sums = torch.arange(1, 9, device=device)[None], torch.tensor([0, 3, 3, 7, 8], dtype=torch.int32, device=device)
    tokens, labels, slots = helpers.pad_thd_sequences_for_cp(ids, -ids, sums, 4, padding_token_id=9)
    assert tokens.tolist() == [1, 2, 3, 9, 4, 5, 6, 7, 8, 9, 9, 9]
    assert labels.tolist() == [-1, -2, -3, -100, -4, -5, -6, -7, -8, -100, -100, -100]
    assert_same(slots, sums.new_tensor([0, 4, 4, 8, 12]))
    assert helpers.generate_positional_ids_for_cp(sums, 4).tolist() == [0, 1, 2, 3] * 3
    assert helpers.thd_get_partitioned_indices(sums, 8, 1, 0).tolist() == list(range(8))
    with pytest.raises(ValueError, match="each length must be a multiple of 4"):
        helpers.thd_get_partitioned_indices(sums, 8, 2, 0)
    with pytest.raises(ValueError, match="must be one row of 8 tokens"):
        helpers.pad_thd_sequences_for_cp(ids.view(2, 4), ids, sums, 4)


def spread_over_two(device):
    te, helpers = shim(), shim("attention.dot_product_attention.context_parallel")
    rank, world = dist.get_rank(), dist.group.WORLD
    sums, ids = torch.tensor([0, 8, 8, 12], dtype=torch.int32, device=device), torch.arange(12, device=device)
    own = [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]][rank]
    found = helpers.get_batch_on_this_cp_rank(sums, ids, ids[None], None, world)
    assert_same(found, (ids[own], ids[None, own], None))
    with_tail = helpers.thd_get_partitioned_indices(sums, 16, 2, rank)
    assert_same(with_tail, octavo.pytorch.distributed.context_positions(world, 16, sums).int())

    core, heads = te.DotProductAttention(2, 8, qkv_format="thd"), random((12, 2, 8), FP32, device)
    whole = core(heads, heads, heads, cu_seqlens_q=sums)
    for exchange, group in itertools.product(["p2p", "a2a"], [world, None]):
        core.cp_comm_type, core.cp_group, tokens = exchange, group, own if group else ids
        assert (core.cp_comm_type, core.cp_group) == (exchange, group)
        torch.testing.assert_close(core(*[heads[tokens]] * 3, cu_seqlens_q=sums), whole[tokens])

    layer = octavo.pytorch.Linear(32, 16, bias=False, tp_group=world, parallel_mode="row", device=device)
    layer.parallel_mode, x = None, random((4, 16), FP32, device)
    torch.testing.assert_close(layer(x), x @ layer.weight.T)


def test_each_rank_gets_its_tokens_and_assigned_settings_take_effect(device):
    ranks.run(2, spread_over_two, device)
