"""What save_fp8 does to a folder that holds other files, and what it leaves if it is killed or fails."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import octavo.pytorch as te
from support.checks import each


def llama(number):
    """Its number is in the weights, the configuration and the settings for generation."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, rms_norm_eps=float(number), **sizes))
    nn.init.constant_(model.model.norm.weight, number)
    model.generation_config.max_length = number
    return model


def numbers_in(model):
    return {model.model.norm.weight[0].item(), model.config.rms_norm_eps, model.generation_config.max_length}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


OTHER_MODELS = {
    "single": lambda folder: llama(1).save_pretrained(folder),
    "sharded": lambda folder: llama(1).save_pretrained(folder, max_shard_size=2000),
    "pickled": lambda folder: torch.save({}, folder / "pytorch_model.bin"),
    "index": lambda folder: (folder / "pytorch_model.bin.index.json").write_text("{}"),
    "unreadable": lambda folder: (folder / "model.safetensors").write_text("a pointer of Git LFS"),
    "adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
    "config": lambda folder: llama(1).config.save_pretrained(folder),
    "generation": lambda folder: llama(1).generation_config.save_pretrained(folder),
}


@each("other", OTHER_MODELS)
def test_another_model_is_never_replaced(other, tmp_path):
    OTHER_MODELS[other](tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="did not write"):
        te.save_fp8(te.convert(llama(2)), tmp_path)
    assert contents(tmp_path) == before


def test_other_files_stay_and_stale_configurations_go(tmp_path):
    others = {"tokenizer.json": b"{}", "training_args.bin": b"1", "optimizer.safetensors": b"2"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    for number in 1, 2:
        te.save_fp8(te.convert(llama(number)), tmp_path)
    assert numbers_in(te.load_fp8(tmp_path, device="cpu")) == {2}
    te.save_fp8(te.convert(nn.Linear(16, 16)), tmp_path)
    after = contents(tmp_path)
    assert after.pop("model.safetensors") and after == others


@each("earlier", [True, False])
def test_a_kill_at_any_moment_leaves_one_model(earlier, tmp_path, monkeypatch):
    folder, moments = tmp_path / "model", []
    folder.mkdir()
    if earlier:
        te.save_fp8(te.convert(llama(1)), folder)

    def recording(function):
        def call(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "rmdir":
            patch.setattr(os, name, recording(getattr(os, name)))
        te.save_fp8(te.convert(llama(2)), folder)
    found, third = [], te.convert(llama(3))
    for moment in moments:
        try:
            (number,) = numbers_in(te.load_fp8(moment, device="cpu"))
        except FileNotFoundError:
            number = 0
        found.append(number)
        if (moment / "model.safetensors").exists():  # Transformers raises without it
            decoding = transformers.FineGrainedFP8Config(dequantize=True)
            theirs = transformers.LlamaForCausalLM.from_pretrained(moment, quantization_config=decoding)
            assert numbers_in(theirs) == {number}
        te.save_fp8(third, moment)
        assert sorted(contents(moment)) == ["config.json", "generation_config.json", "model.safetensors"]
        assert numbers_in(te.load_fp8(moment, device="cpu")) == {3}
    assert found == sorted(found) and set(found) == {int(earlier), 2}


def test_files_are_synced_before_they_are_named_and_the_folder_after(tmp_path, monkeypatch):
    synced, fsync, replace = [], os.fsync, os.replace

    def checked_replace(source, target):
        assert os.stat(source).st_ino in synced
        replace(source, target)
        synced.append("renamed")

    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(os, "replace", checked_replace)
    te.save_fp8(te.convert(llama(1)), tmp_path)
    assert synced[-2:] == ["renamed", tmp_path.stat().st_ino]


def test_a_full_disk_leaves_the_old_model(tmp_path, monkeypatch):
    te.save_fp8(te.convert(llama(1)), tmp_path)
    before = contents(tmp_path)

    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        te.save_fp8(te.convert(llama(2)), tmp_path)
    assert contents(tmp_path) == before


def test_saves_at_the_same_time_take_turns(tmp_path):
    models = [te.convert(llama(number)) for number in range(1, 5)]
    with ThreadPoolExecutor(len(models)) as threads:
        list(threads.map(lambda model: te.save_fp8(model, tmp_path), models))
    assert len(numbers_in(te.load_fp8(tmp_path, device="cpu"))) == 1


def test_a_save_replaces_its_own_configuration_that_was_rewritten(tmp_path):
    te.save_fp8(model := te.convert(llama(1)), tmp_path)
    model.config.save_pretrained(tmp_path)
    te.save_fp8(te.convert(llama(2)), tmp_path)
    assert numbers_in(te.load_fp8(tmp_path, device="cpu")) == {2}


def test_the_weights_are_as_readable_as_any_new_file(tmp_path):
    te.save_fp8(te.convert(llama(1)), tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
