"""The `transformer_engine` shim: its wheel, and its clients in another process."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import octavo

ROOT = Path(__file__).parents[3]

MEGATRON = ["megatron", "megatron_llama", "megatron_experts"]


def run_clients(device, clients, folder):
    """The shim is found through PYTHONPATH, beside the least metadata that an installation would have."""
    (metadata := folder / "transformer_engine-2.14.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: transformer-engine\nVersion: 2.14.0+octavo\n")
    folders = [
        folder,
        ROOT / "compat",
        ROOT / "tests/python",
        Path(octavo.__file__).parents[1],
        *map(os.path.abspath, sys.path),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "support.shim_clients", device, *clients]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    results = dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))
    assert list(results) == clients, done.stderr
    results.pop("surface", None)
    for client, result in results.items():
        assert result["layers"] >= 2 and "input.format=e4m3" in result["formats"], client
        assert result["losses"][-1] < result["losses"][0] / 2, client


def test_lightning_and_accelerate_train_in_fp8(device, tmp_path):
    on_a_gpu = ["accelerate"] if device == "cuda" else []
    run_clients(device, ["surface", "lightning", "lightning_replacing_classes", *on_a_gpu], tmp_path)


def test_megatron_trains_in_fp8(device, tmp_path):
    if device == "cpu" or not importlib.util.find_spec("megatron"):
        pytest.skip("needs a GPU and Megatron-Core")
    run_clients(device, MEGATRON, tmp_path)


def test_the_wheel_has_the_names_and_says_that_it_is_a_shim(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT / "compat")).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (found,) = importlib.metadata.distributions(name="transformer-engine", path=[str(tmp_path)])
    assert found.version == "2.14.0+octavo" and "not NVIDIA's" in found.metadata["Summary"]
    sources = {path.relative_to(ROOT / "compat") for path in (ROOT / "compat").rglob("*.py")}
    assert {path.relative_to(tmp_path) for path in tmp_path.rglob("*.py")} == sources


def test_octavo_itself_does_not_shadow_transformer_engine():
    own, shim = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "compat"))
    assert own["tool"]["scikit-build"]["wheel"]["packages"] == ["python/octavo"]
    assert "transformer_engine" not in str(own["project"]).replace("-", "_")
    assert shim["project"]["dependencies"] == [f"octavo[pytorch]=={octavo.__version__}"]
