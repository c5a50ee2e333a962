"""save_fp8 on the ranks of FSDP2 writes what one process would."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling
from support.checks import assert_same, each
from support.fp8_files import bytes_in
from support.models import small_model, tokens
from support.parallel_checks import mesh_of, needs_recent_fsdp, on_ranks

pytestmark = needs_recent_fsdp
RECIPE = Float8BlockScaling()


def sharded(model, mesh, **options):
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def save_alike(device, folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = mesh_of(device, dp=size) if size < 4 else mesh_of(device, replicate=2, shard=2)
    ways = {"llama": ["offloaded", "gathered as codes", "kept as codes"], "mixtral": ["values"]}
    for family in ways:
        sizes = {"intermediate_size": 288, "vocab_size": 97}  # a shard ends inside a block, and shards are uneven
        original = small_model(family, device, **sizes)
        te.save_fp8(te.convert(copy.deepcopy(original), RECIPE), alone := folder / f"{family}-{rank}")
        for way in ways[family]:
            model = te.convert(copy.deepcopy(original), RECIPE, fp8_weights=way == "kept as codes")
            sharded(model, mesh, **{"offload_policy": CPUOffloadPolicy(False)} if way == "offloaded" else {})
            if way == "gathered as codes":
                te.distributed.gather_weights_quantized(model)
            before = model(tokens(device).fill_(1)).logits  # which leaves the root gathered
            te.save_fp8(model, folder / "sharded", max_shard_bytes=30_000)
            assert_same(bytes_in(folder / "sharded"), bytes_in(alone))
            assert (folder / "sharded/config.json").read_text() == (alone / "config.json").read_text()
            assert_same(model(tokens(device).fill_(1)).logits, before)


@each("size", [2, 4])
def test_the_files_are_those_of_one_process(size, tmp_path):
    on_ranks(size, save_alike, "cpu", tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpus_shards_are_saved(tmp_path):
    """On one rank, since NCCL shares no GPU and DTensor's collectives do not take a GPU's tensors through gloo."""
    on_ranks(1, save_alike, "cuda", tmp_path, backend="nccl")


def fail_alike(device, folder):
    model = sharded(te.convert(small_model("llama", device)), mesh_of(device, dp=2))
    with pytest.raises(FileExistsError, match="did not write"):
        te.save_fp8(model, folder)
    te.save_fp8(model, folder / "model")
    before = bytes_in(folder / "model")
    with pytest.raises(ValueError, match="is sharded; load first"):
        te.load_fp8(folder / "model", model)
    if dist.get_rank() == 1:
        model.model.layers[1].mlp.up_proj.weight.detach().to_local().fill_(float("nan"))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight must be finite"):
        te.save_fp8(model, folder / "model", max_shard_bytes=3000)
    assert_same(bytes_in(folder / "model"), before)


def test_all_ranks_raise_what_the_writer_raises(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    on_ranks(2, fail_alike, "cpu", tmp_path)
