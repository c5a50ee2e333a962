"""The layer benchmark on the CPU with tiny shapes: what it checks and records, never how long anything takes."""

import importlib
import json
import statistics
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
benchmark, contenders, measure = (importlib.import_module(name) for name in ("layer", "contenders", "measure"))


@pytest.fixture(autouse=True)
def one_thread():
    """Tensors this small gain nothing from threads, and on a busy machine PyTorch's wait long for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        quick = ["--device", "cpu", "--no-compile", "--rounds", "3", "--steps", "1", "--out", str(tmp_path)]
        status = benchmark.main([*quick, *arguments])
        return status, json.loads((tmp_path / "layer.json").read_text())

    return run


def test_every_contender_agrees_with_the_baseline_or_is_listed_as_absent(run, tmp_path):
    status, report = run()
    assert status == 0
    assert report["baseline"] == "eager BF16 PyTorch"
    assert report["versions"].keys() == {"python", "torch", "octavo"}
    assert report["absent"].keys() == {name for name in contenders.CONTENDERS if name.startswith(("te-", "torchao"))}
    assert list(report["shapes"]) == ["tiny", "tiny-gelu"]
    for entry in report["shapes"].values():
        rows = entry["contenders"]
        assert rows.keys() == contenders.CONTENDERS.keys() - report["absent"].keys()
        for name, row in rows.items():
            assert len(row["rounds_ms"]) == 3
            assert row["ms"] == statistics.median(row["rounds_ms"])
            assert row["speed"] == rows["baseline"]["ms"] / row["ms"]
            assert len(row["errors"]) == 2 + (6 if entry["shape"]["llama"] else 12)
            # An FP8 contender as exact as BF16 would not be quantizing.
            assert (row["errors"]["output"] > 0.02) == contenders.CONTENDERS[name].quantized
    assert (tmp_path / "layer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("fault", ["no rotation", "not a number"])
def test_wrong_contender_is_not_timed(run, monkeypatch, fault):
    angles, factor = contenders.rope_angles, 0.0 if fault == "no rotation" else float("nan")
    monkeypatch.setattr(contenders, "rope_angles", lambda *arguments: factor * angles(*arguments))
    status, report = run("--shapes", "tiny", "--contenders", "octavo-current")
    row = report["shapes"]["tiny"]["contenders"]["octavo-current"]
    assert status == 1
    assert row["status"] == "disagrees"
    assert "ms" not in row


def test_failing_contender_costs_the_others_nothing(run, monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "octavo-delayed", contenders.Contender("octavo", "NoSuchScaling"))
    status, report = run("--shapes", "tiny", "--contenders", "octavo-delayed", "eager")
    rows = report["shapes"]["tiny"]["contenders"]
    assert status == 1
    assert [row["status"] for row in rows.values()] == ["ok", "failed", "ok"]
    assert "NoSuchScaling" in rows["octavo-delayed"]["reason"]


def test_interrupted_run_keeps_its_finished_shapes(run, tmp_path, monkeypatch):
    random_problem = benchmark.random_problem

    def interrupt_at_the_second_shape(shape, device):
        if not shape.llama:
            raise KeyboardInterrupt
        return random_problem(shape, device)

    monkeypatch.setattr(benchmark, "random_problem", interrupt_at_the_second_shape)
    with pytest.raises(KeyboardInterrupt):
        run("--contenders", "eager")
    assert list(json.loads((tmp_path / "layer.json").read_text())["shapes"]) == ["tiny"]


def test_profile_covers_the_octavo_contenders(run, capsys):
    _, report = run("--shapes", "tiny", "--contenders", "octavo-current", "--profile")
    rows = report["shapes"]["tiny"]["contenders"]
    assert "kernels" not in rows["baseline"]
    assert rows["octavo-current"]["kernels"][0]["kernel"][:80] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void octavo::cuda::(anonymous namespace)::cast<(octavo::DType)2>(octavo::Args, int)", "cast<(DType)2>"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT"),
        ("Memset (Device)", "Memset (Device)"),
    ],
)
def test_kernel_names_keep_what_tells_them_apart(name, short):
    assert measure.short_kernel_name(name) == short
