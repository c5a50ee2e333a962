"""Importing, the doctor, and the scripts."""

import dataclasses
import importlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib.version
import pytest

from octavo import _core, _doctor
from octavo.jax import _jaxlib

ROOT = Path(__file__).parents[2]


def test_importing_starts_no_back_end_and_needs_neither_pytorch_nor_flax():
    program = """
import sys, jax, octavo.jax
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end runs
assert not {"torch", "flax", "optax"} & set(sys.modules)
assert octavo.jax.dense.dense(jax.numpy.ones((1, 2)), jax.numpy.ones((2, 1))) == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


def _old(monkeypatch, tmp_path):
    monkeypatch.setattr(jaxlib.version, "__version__", "0.5.3")


def _incompatible(monkeypatch, tmp_path):
    (tmp_path / "xla/ffi/api").mkdir(parents=True)
    (tmp_path / "xla/ffi/api/c_api.h").write_text("#define XLA_FFI_API_MAJOR 1\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))


def _left_out(monkeypatch, tmp_path):
    monkeypatch.setattr(_core, "xla_handlers", dict)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_old, "jaxlib is 0.5.3, and Octavo needs 0.6.2"),
        (_incompatible, "version 1 of XLA's"),
        (_left_out, "OCTAVO_JAX"),
    ],
)
def test_an_unsupported_jaxlib_fails_the_import_and_the_doctor(monkeypatch, tmp_path, spoil, message):
    spoil(monkeypatch, tmp_path)
    for name in [name for name in sys.modules if name.startswith("octavo.jax")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=message):
        importlib.import_module(_jaxlib.__package__)
    problems = []
    assert _doctor._test_jax(problems) == [] and message in problems[0]


def test_the_doctor_runs_jax_on_every_device(device):
    problems = []
    results = [result for result in _doctor._test_jax(problems) if result["device"].startswith(device)]
    assert problems == [] and results and all(0 < result["error"] < 0.1 for result in results)


def test_the_example_learns(monkeypatch, device):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(jax, "devices", lambda found=jax.devices(device)[:2]: found)  # noqa: B008
    example = importlib.import_module("train_lm_jax")
    sizes = {"layers": 1, "hidden": 32, "ffn": 32, "context": 16, "batch": 4, "validation_tokens": 64}
    settings = dataclasses.replace(example.MODELS["tiny"], steps=30, learning_rate=0.02, optimizer="muon", **sizes)
    losses, validation = example.train(settings, "delayed", b"the quick brown fox jumps over the lazy dog. " * 100)
    assert losses[0] > 5 and validation < 2
