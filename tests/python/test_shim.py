"""The `transformer_engine` shim, built as a wheel and used by its clients in another process."""

import importlib.util
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch

import octavo

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_ANY_DEVICE = ["lightning", "lightning_replacing_classes"]
ON_A_GPU = ["accelerate"]
MEGATRON = ["megatron", "megatron_llama", "megatron_experts"]


def reason_to_skip(client):
    if client in ON_A_GPU + MEGATRON and DEVICE == "cpu":
        return "this client needs a GPU"
    return "Megatron-Core is not installed" if client in MEGATRON and not importlib.util.find_spec("megatron") else ""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("shim")
    (wheel,) = WheelBuilder(str(ROOT / "compat")).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder)
    clients = [client for client in ["surface", *ON_ANY_DEVICE, *ON_A_GPU, *MEGATRON] if not reason_to_skip(client)]
    path = os.pathsep.join([str(folder), str(Path(octavo.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("shim_clients.py"), DEVICE, *clients]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=folder, capture_output=True, text=True)
    return dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["')), done.stderr


def test_the_names_that_clients_use(results):
    assert "surface" in results[0], results[1]


@pytest.mark.parametrize("client", ON_ANY_DEVICE + ON_A_GPU + MEGATRON)
def test_a_client_trains_in_fp8(client, results):
    if reason := reason_to_skip(client):
        pytest.skip(reason)
    assert client in results[0], results[1]
    result = results[0][client]
    assert result["layers"] >= 2 and "input.format=e4m3" in result["formats"]
    assert result["losses"][-1] < result["losses"][0] / 2


def test_octavo_itself_does_not_shadow_transformer_engine():
    own, shim = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "compat"))
    assert own["tool"]["scikit-build"]["wheel"]["packages"] == ["python/octavo"]
    assert "transformer_engine" not in str(own["project"]).replace("-", "_")
    assert shim["project"]["dependencies"] == [f"octavo[pytorch]=={octavo.__version__}"]
