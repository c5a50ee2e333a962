"""The demo's Muon runs and the optimizers' benchmark, on the CPU at tiny sizes."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

sys.path[:0] = [str(Path(__file__).parents[3] / folder) for folder in ("examples", "benchmarks")]
train_lm, training, benchmark = map(importlib.import_module, ("train_lm", "lm.training", "optimizers"))

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch 2.9")


def test_demo_trains_with_either_muon_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(train_lm, "SAMPLE_BYTES", 1)
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 100)

    def losses(out, optimizer, *more):
        quick = ["--device", "cpu", "--context", "16", "--batch", "4", "--steps", "4", "--save-every", "2"]
        arguments = [*quick, "--text", text, "--out", tmp_path / out, "--optimizer", optimizer, *more]
        assert train_lm.main(list(map(str, arguments))) == 0
        runs = json.loads((tmp_path / out / "loss.json").read_text())["runs"]
        return {recipe: run["train_losses"] for recipe, run in runs.items()}

    def save_halfway(path, identity, state, save=training.checkpoint.save):
        if len(state["history"]["train_losses"]) == 2:
            save(path, identity, state)

    monkeypatch.setattr(training.checkpoint, "save", save_halfway)
    mixed = losses("mixed", "muon-vs-torch")
    assert losses("mixed", "muon-vs-torch", "--resume") == mixed
    ours = losses("ours", "muon", "--recipes", "bf16")["bf16"]
    assert ours != mixed["bf16"]
    assert ours == pytest.approx(mixed["bf16"], rel=0.01)
    assert mixed["current"] == pytest.approx(mixed["bf16"], rel=0.01)
    assert ours[-1] < 0.9 * ours[0]


def test_benchmark_times_only_contenders_that_agree(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "LAYERS", 1)
    monkeypatch.setattr(benchmark, "ROUND_SECONDS", 0)
    monkeypatch.setattr(benchmark, "BATCHES", [(2, 4096, 8192)])
    assert benchmark.main(["--device", "cpu", "--rounds", "1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2 + 5 + 9
    monkeypatch.setattr(benchmark, "orthogonalize", torch.clone)
    assert benchmark.main(["--device", "cpu", "--suites", "orthogonalize"]) == 1
    assert "the results differ" in capsys.readouterr().out
