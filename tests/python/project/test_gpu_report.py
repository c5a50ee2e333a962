"""The script that runs all that needs a GPU, with a pretended one, and small programs in place of the real ones."""

import argparse
import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
sys.path.insert(0, str(ROOT / "tools"))
gpu_report = importlib.import_module("gpu_report")
SCRIPTS = {
    name: shlex.split(found[0])
    for name, command in gpu_report.STEPS.items()
    if (found := re.search(r"(benchmarks|examples)/.*", command))
}


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a pretended GPU")
    return tmp_path / "a folder"


def test_without_a_gpu_nothing_runs(out, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main(["--out", str(out)])
    assert "finds no GPU" in capsys.readouterr().err
    assert not out.exists()


def test_a_failure_is_reported_and_stops_no_other_step(out, monkeypatch):
    steps = {"tests": "seq 100; exit 3", "step": "true", "layer": "seq 200 300 >&2; touch {out}/layer.png"}
    monkeypatch.setattr(gpu_report, "STEPS", steps)
    assert gpu_report.main(["--out", str(out), "--only", "layer", "tests"]) == 1
    report = (out / "report.md").read_text()
    verdicts = re.findall(r"^\| ([a-z]+) \| (.*?) \|", report, flags=re.MULTILINE)
    assert verdicts == [("tests", "FAILED with status 3"), ("step", "not run"), ("layer", "passed")]
    assert [int(line) for line in report.splitlines() if line.isdigit()] == [*range(81, 101), *range(200, 301)]
    assert "a pretended GPU" in report
    assert len((out / "tests/log.txt").read_text().split()) == 100
    assert (out / "layer/layer.png").exists()


def test_an_earlier_report_is_not_written_over(out, monkeypatch):
    monkeypatch.setattr(gpu_report, "STEPS", {"tests": "true"})
    assert gpu_report.main(["--out", str(out)]) == 0
    report = (out / "report.md").read_text()
    monkeypatch.setattr(gpu_report, "STEPS", {"tests": "false"})
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main(["--out", str(out)])
    assert (out / "report.md").read_text() == report


@pytest.mark.parametrize("status", [0, 1])
def test_racecheck_keeps_its_verdict_and_puts_the_usual_build_back(out, tmp_path, monkeypatch, status):
    calls = tmp_path / "calls.txt"
    for program, ending in ("make", 0), ("compute-sanitizer", status):
        (tmp_path / program).write_text(f'#!/bin/sh\necho {program} "$@" >> "{calls}"\nexit {ending}\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert gpu_report.main(["--out", str(out), "--only", "racecheck"]) == status
    before, check, after = calls.read_text().splitlines()
    assert (before, after) == ("make install RACECHECK=ON", "make install")
    assert "--tool racecheck" in check and check.endswith("--racecheck")


def test_every_benchmark_that_needs_a_gpu_is_a_step():
    scripts = {f"benchmarks/{path.name}" for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()}
    on_the_cpu = {"benchmarks/lora_merge.py", "benchmarks/perplexity.py", "benchmarks/product_errors.py"}
    assert scripts - {words[0] for words in SCRIPTS.values()} == on_the_cpu


@pytest.mark.parametrize("name", [name for name, words in SCRIPTS.items() if words[1:]])
def test_a_steps_script_takes_its_arguments(name, monkeypatch):
    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, arguments=None):
        assert parser.parse_known_args(arguments)[1] == []
        raise Parsed

    script = ROOT / SCRIPTS[name][0]
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", SCRIPTS[name])
    monkeypatch.syspath_prepend(script.parent)
    with pytest.raises(Parsed):
        runpy.run_path(str(script), run_name="__main__")
