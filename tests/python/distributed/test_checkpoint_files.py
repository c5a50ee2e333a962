"""`load_checkpoint` refuses what is damaged, foreign or too much, before the model changes."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import octavo.pytorch as te
from octavo.pytorch.distributed import load_checkpoint, save_checkpoint
from support import ranks
from support.checks import assert_same, each

FIXTURE = Path(__file__).parents[2] / "data" / "sharded-v2"
WEIGHT = torch.arange(32.0).view(8, 4)  # which two ranks saved there, as a column layer without a bias
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def linear(**options):
    return te.Linear(4, 8, device="cpu", **{"bias": False} | options)


def refused(folder, model, message):
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        load_checkpoint(folder, model)
    assert_same(dict(model.state_dict()), before)


def flip(path, index):
    data = bytearray(path.read_bytes())
    data[index] ^= 4
    path.write_bytes(data)


def test_a_checkpoint_of_version_2_loads_also_in_pytorch():
    model = linear()
    assert load_checkpoint(FIXTURE, model) == (1, None)
    assert_same(model.weight.detach(), WEIGHT)
    dcp.load(state := {"model.weight": torch.zeros(8, 4)}, checkpoint_id=FIXTURE / "step-1", no_dist=True)
    assert_same(state["model.weight"], WEIGHT)


@each("name", [".metadata", "__0_0.distcp"])
def test_a_flipped_bit_anywhere_is_named(tmp_path, name):
    save_checkpoint(tmp_path, 1, linear())
    path, model = tmp_path / "step-1" / name, linear()
    for index in [*range(0, path.stat().st_size, 97), *range(-12, 0)]:
        flip(path, index)
        refused(tmp_path, model, name)
        flip(path, index)


def split_and_refused(folder):
    refused(folder, linear(tp_group=dist.group.WORLD, parallel_mode="column"), "is damaged")


@each("rank", [0, 1])
def test_damage_to_one_ranks_share_stops_all(tmp_path, rank):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "step-1" / f"__{rank}_0.distcp"
    flip(path, path.read_bytes().index(WEIGHT.chunk(2)[rank].numpy().tobytes()) + 7)
    ranks.run(2, split_and_refused, tmp_path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@each("where", ["metadata", "item"])
def test_a_pickle_runs_no_code(tmp_path, where):
    hostile = Touch(tmp_path / "ran")
    dcp.save({"format_version": hostile}, checkpoint_id=tmp_path / "step-1", no_dist=True)
    if where == "metadata":
        (tmp_path / "step-1" / ".metadata").write_bytes(pickle.dumps(hostile))
    refused(tmp_path, linear(), "safe names" if where == "metadata" else "is a pickle")
    assert not (tmp_path / "ran").exists()


def stack(count, **options):
    return nn.Sequential(*[linear(**options) for _ in range(count)])


def test_weights_that_the_model_lacks_are_refused(tmp_path):
    save_checkpoint(tmp_path, 1, stack(3, bias=True))
    refused(tmp_path, stack(2, bias=True), "no place for 2 stored weights, such as model.2.bias")
    refused(tmp_path, stack(3), "no place for 3")


def as_stages(folder):
    stage = nn.ModuleDict({str(dist.get_rank()): linear()})
    refused(folder / "3", stage, "such as model.2.weight")
    load_checkpoint(folder / "2", stage)
    return stage[str(dist.get_rank())].weight


def test_the_stages_of_a_pipeline_must_take_all_weights_between_them(tmp_path):
    models = {count: stack(count) for count in (2, 3)}
    for count, model in models.items():
        save_checkpoint(tmp_path / str(count), 1, model)
    assert_same(ranks.run(2, as_stages, tmp_path), [each.weight for each in models[2]])
