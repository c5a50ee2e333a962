"""Padded batches through the fused layers of a model that PyTorch has wrapped for data parallelism."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import octavo.pytorch as te
from octavo.pytorch._models.families.llama import FusedLayer
from octavo.recipe import Float8BlockScaling
from support.checks import BF16
from support.families import batch, family_model, step
from support.mixtures import WHOLE_BLOCKS, mixture
from support.models import relative_error
from support.parallel_checks import mesh_of, needs_recent_fsdp, on_ranks

pytestmark = needs_recent_fsdp


def sharded(model, device, dtype, with_stack=True):
    options = {"mesh": mesh_of(device, dp=dist.get_world_size()), "mp_policy": MixedPrecisionPolicy(dtype)}
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    for module in *model.model.layers, *[model.model] * with_stack, model:
        fully_shard(module, **options)
    return model


def padded_batches(device):
    original, inputs = family_model("qwen3", device), batch("right labelled", device) | {"use_cache": False}
    for dtype, bound in (None, 1e-4), (BF16, 0.08):
        expected = torch.cat([each.flatten() for each in step(original, inputs)[1].values()])
        before = sharded(te.convert(copy.deepcopy(original)), device, dtype)
        after = te.convert(sharded(copy.deepcopy(original), device, dtype))
        for model in before, after:
            with mock.patch.object(FusedLayer, "_over", autospec=True, side_effect=FusedLayer._over) as over:
                actual = torch.cat([each.full_tensor().flatten() for each in step(model, inputs)[1].values()])
            assert over.call_count == 3  # the first layer is recomputed
            assert relative_error(actual, expected) < bound
            assert all(call.args[2].rotation.angles.dtype == torch.float32 for call in over.call_args_list)


def experts(device):
    """Transformers collects no router logits from a stack that is sharded itself."""
    original = mixture("qwen3_moe", device, output_router_logits=True, router_aux_loss_coef=1.0)
    inputs = batch("right", device) | {"use_cache": False}
    expected = torch.cat([each.flatten() for each in step(original, inputs)[1].values()])
    apart = copy.deepcopy(original)
    fully_shard(apart.model.layers[1].mlp.experts, mesh=mesh_of(device, dp=dist.get_world_size()))
    before = sharded(te.convert(copy.deepcopy(original)), device, None, False)
    for model in before, te.convert(sharded(apart, device, None, False)):
        actual = torch.cat([each.full_tensor().flatten() for each in step(model, inputs)[1].values()])
        assert relative_error(actual, expected) < 1e-4
    for stored in False, True:
        whole = te.convert(mixture("mixtral", device, **WHOLE_BLOCKS), Float8BlockScaling(), fp8_weights=stored)
        loss = step(whole, inputs)[0].loss
        assert relative_error(step(sharded(whole, device, None), inputs)[0].loss, loss) < 1e-6


def test_experts_under_fsdp2():
    on_ranks(2, experts, "cpu")


def test_under_fsdp2():
    """On the CPU alone, since DTensor's collectives do not take a GPU's tensors through gloo."""
    on_ranks(2, padded_batches, "cpu")
