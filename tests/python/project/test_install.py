"""Importing, the doctor, and the loading of NVIDIA's libraries. Each case that loads one has a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest
import torch

import octavo
from octavo import _core, _doctor, recipe
from octavo.__main__ import main
from octavo.pytorch._bridge import native as _native
from support.checks import planned_capability

BUILD = json.loads(_core.describe())
with_cuda = pytest.mark.skipif(not BUILD["toolkit"], reason="this build has no CUDA back end")
with_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in libraries need a C compiler")
with_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_import_loads_no_framework_and_none_of_nvidias_libraries():
    modules, maps = python(
        "import octavo, octavo.recipe, json, os, sys\n"
        "maps = open('/proc/self/maps').read() if os.path.exists('/proc/self/maps') else ''\n"
        "print(json.dumps([list(sys.modules), maps]))"
    )
    assert not {"torch", "jax", "numpy"} & set(modules)
    assert not [name for name in ("libcuda.", "libcudart", "libcublas", "libcudnn", "libnvrtc") if name in maps]


def test_import_warns_of_nothing():
    code = """import json, warnings, torch
with warnings.catch_warnings(record=True) as seen:
    import octavo.pytorch
print(json.dumps([str(warning.message) for warning in seen]))"""
    assert python(code) == []


def test_a_limit_below_the_oldest_gpu_is_refused():
    with pytest.raises(ValueError, match=r"at least 75 \(75 stands for 7.5\), got 8"):
        octavo.limit_capability(8)


@with_gpu
def test_the_limit_is_fixed_once_a_gpu_is_used():
    _core.describe()
    with pytest.raises(ValueError, match="before the first use of a GPU"):
        octavo.limit_capability(76)


def test_the_route_of_older_pytorch_gives_the_same_bytes(monkeypatch, device):
    def quantize():
        outputs = _native.run("quantize", "format=e5m2", {"x": x})
        return [output.view(torch.uint8).tolist() for output in outputs]

    x = torch.randn(20, 1, 33, device=device, requires_grad=True).transpose(0, 1)
    expected = quantize()
    monkeypatch.setattr(_native, "_EXPORTER", _native._to_dlpack)
    assert quantize() == expected


def doctor(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["octavo", "doctor", *arguments])
    return main(), capsys.readouterr().out


def test_the_doctor_tests_every_recipe_on_every_device(monkeypatch, capsys, device):
    status, output = doctor(monkeypatch, capsys, "--json")
    report = json.loads(output)
    assert status == bool(report["problems"])
    assert report["version"] == octavo.__version__
    results = {result["name"]: result for result in report["self_test"] if result["device"].startswith(device)}
    recipes = {name for name in recipe.__all__ if name.endswith("Scaling")}
    assert set(results) == {"BF16", "attention", *recipes} - ({"Int8RowScaling"} if device == "cuda" else set())
    assert [result["problem"] for result in results.values() if result["problem"]] == []
    native = device == "cuda" and planned_capability() >= (8, 9)
    assert results["Float8CurrentScaling"]["path"] == ("native" if native else "emulated")


@pytest.mark.parametrize("factor", [1.5, float("nan")])
def test_the_doctor_fails_on_a_wrong_gradient(monkeypatch, capsys, factor):
    backward = _native.Plan.backward
    monkeypatch.setattr(_native.Plan, "backward", lambda *given: [factor * found for found in backward(*given)])
    status, output = doctor(monkeypatch, capsys)
    assert status == 1
    assert "Problem: Float8CurrentScaling on cpu has a relative error" in output


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_missing_driver_is_a_problem_only_beside_a_gpu(monkeypatch, capsys, has_gpu):
    described = BUILD | {"driver": None, "problem": "No driver.", "devices": [], "libraries": []}
    monkeypatch.setattr(_core, "describe", lambda: json.dumps(described))
    monkeypatch.setattr(_doctor, "_has_gpu", lambda: has_gpu)
    status, output = doctor(monkeypatch, capsys)
    assert status == has_gpu
    assert f"{'Problem' if has_gpu else 'Note'}: No driver." in output


def test_the_doctor_sees_two_cudnn_wheels_in_one_folder(monkeypatch, tmp_path):
    for name, version in [("nvidia-cudnn-cu12", "9.10.2"), ("nvidia-cudnn-cu13", "9.19.0")]:
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = _doctor._overwritten_cudnn("12.8")
    assert "pip install nvidia-cudnn-cu12==9.10.2`" in problem


def library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-", "-ldl"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def cudnn(folder, minor, cuda=13):
    """Like the real one, it opens by name the part that does the work."""
    answer = f"int cudnnGetProperty(int which, int* value) {{ *value = which ? {minor} : 9; return 0; }}"
    library(folder / "libcudnn_graph.so.9", answer)
    return library(
        folder / "libcudnn.so.9",
        f"""#include <dlfcn.h>
        unsigned long cudnnGetCudartVersion(void) {{ return {cuda}000; }}
        int cudnnGetProperty(int which, int* value) {{
          void* part = dlopen("libcudnn_graph.so.9", RTLD_NOW);
          return part ? ((int (*)(int, int*))dlsym(part, "cudnnGetProperty"))(which, value) : 1;
        }}""",
    )


def describe(site, before="", **environment):
    """The description, with `site` first among the folders that may hold NVIDIA's wheels."""
    start = f"import ctypes, sys; sys.path.insert(0, {str(site)!r}); {before}"
    return python(f"{start}\nimport octavo; print(octavo._core.describe())", **environment)


def copies(report, name):
    return next(entry["copies"] for entry in report["libraries"] if entry["name"] == name)


def used(report, name):
    return next((copy["path"], copy["version"]) for copy in copies(report, name) if copy["used"])


@with_cuda
@with_compiler
class TestLoading:
    def test_a_wheels_cudnn_gets_its_own_parts_whatever_the_loaders_path(self, tmp_path):
        site = tmp_path / 'a "site" é'
        wheel, system = cudnn(site / "nvidia/cudnn/lib", 77), cudnn(tmp_path / "system", 88)
        report = describe(site, LD_LIBRARY_PATH=str(tmp_path / "system"))
        assert used(report, "cuDNN") == (wheel, "9.77")
        assert system in [copy["path"] for copy in copies(report, "cuDNN")]

    def test_the_frameworks_copy_wins(self, tmp_path):
        cudnn(tmp_path / "nvidia/cudnn/lib", 77)
        loaded = cudnn(tmp_path / "framework", 66)
        assert used(describe(tmp_path, f"ctypes.CDLL({loaded!r})"), "cuDNN") == (loaded, "9.66")

    def test_a_loaded_copy_that_is_too_old_is_an_error(self, tmp_path):
        loaded = cudnn(tmp_path / "framework", 1)
        problem = describe(tmp_path, f"ctypes.CDLL({loaded!r})")["libraries"][1]["problem"]
        assert f"{loaded} (9.1, already loaded in this process): it is 9.1, and Octavo needs 9.10" in problem
        assert "`pip install" in problem

    def test_a_copy_is_never_mixed_with_another_releases_part(self, tmp_path):
        for name, minor in [("a", 77), ("b", 88)]:
            last = cudnn(tmp_path / "nvidia" / name / "lib", minor)
            (tmp_path / "nvidia" / name / "include").mkdir()
            header = tmp_path / "nvidia" / name / "include/cudnn_version.h"
            header.write_text(f"#define CUDNN_MAJOR 9\n#define CUDNN_MINOR {minor}\n")
        report = describe(tmp_path, f"ctypes.CDLL({last.replace('libcudnn.', 'libcudnn_graph.')!r})")
        assert used(report, "cuDNN") == (last, "9.88")
        assert "the process holds a part of cuDNN 9.88" in copies(report, "cuDNN")[0]["refusal"]

    def test_an_engine_that_does_not_load_is_left_to_cudnn(self, tmp_path):
        wheel = cudnn(tmp_path / "nvidia/cudnn/lib", 77)
        (tmp_path / "nvidia/cudnn/lib/libcudnn_engines_optional.so.9").touch()
        assert used(describe(tmp_path), "cuDNN") == (wheel, "9.77")

    def test_nvrtc_is_that_of_cudnns_cuda_release(self, tmp_path):
        cudnn(tmp_path / "nvidia/cudnn/lib", 77, cuda=12)
        source = "int nvrtcVersion(int* major, int* minor) { *major = MAJOR; *minor = 55; return 0; }"
        library(tmp_path / "nvidia/cu13/lib/libnvrtc.so.13", source.replace("MAJOR", "13"))
        twelve = library(tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", source.replace("MAJOR", "12"))
        assert used(describe(tmp_path), "NVRTC") == (twelve, "12.55")

    def test_a_damaged_file_is_passed_over(self, tmp_path):
        damaged = tmp_path / "nvidia/a/lib/libcudnn.so.9"
        damaged.parent.mkdir(parents=True)
        damaged.write_text("half a download")
        sound = cudnn(tmp_path / "nvidia/cudnn/lib", 77)
        report = describe(tmp_path)
        assert used(report, "cuDNN") == (sound, "9.77")
        assert "too short" in copies(report, "cuDNN")[0]["refusal"]

    def test_an_old_driver_gives_the_doctor_and_a_plan_the_same_sentence(self, tmp_path):
        library(tmp_path / "libcuda.so.1", "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }")
        status, problems, raised = python(OLD_DRIVER, LD_LIBRARY_PATH=str(tmp_path))
        assert status == 1
        assert problems[0].startswith("The NVIDIA driver supports CUDA 11.8, and this Octavo was built with CUDA 1")
        assert raised == f"norm: {problems[0]}"


# Without PyTorch, and with a DLPack tensor made by hand: it claims to be one float on cuda:0.
OLD_DRIVER = """
import contextlib, ctypes, io, json, struct, sys
sys.modules["torch"] = None
from octavo import _core
from octavo.__main__ import main

sys.argv = ["octavo", "doctor", "--json"]
with contextlib.redirect_stdout(io.StringIO()) as output:
    status = main()
shape = ctypes.c_int64(1)
tensor = ctypes.create_string_buffer(struct.pack("PiiiBBHPPQ", 0, 2, 0, 1, 2, 32, 1, ctypes.addressof(shape), 0, 0))
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
name = ctypes.c_char_p(b"dltensor")
try:
    _core.plan("norm", "", ("x",), lambda x: ctypes.pythonapi.PyCapsule_New(x, name, None), [tensor], (False,))
except RuntimeError as error:
    print(json.dumps([status, json.loads(output.getvalue())["problems"], str(error)]))
"""

ATTENTION = """
import json

def operands():
    import torch
    torch.manual_seed(0)
    return [torch.randn(2, 128, 4, 64, device="cuda", dtype=torch.bfloat16) for _ in "qkv"]

def with_octavo():
    from octavo.pytorch._bridge import native as _native
    inputs = dict(zip("qkv", operands()))
    plan = _native.plan("attention", "layout=bshd window_right=0", inputs)
    assert "cudnn" in [implementation for _, implementation, _ in plan.steps(0)], plan.steps(0)
    return plan.forward(list(inputs.values()))[0][0].float().flatten().tolist()

def with_pytorch():
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        y = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands()), is_causal=True)
    return y.transpose(1, 2).float().flatten().tolist()

def with_jax():
    import jax.numpy as jnp, jax
    heads = [jnp.asarray(x.float().cpu().numpy(), jnp.bfloat16) for x in operands()]
    y = jax.nn.dot_product_attention(*heads, is_causal=True, implementation="cudnn")
    return y.astype(jnp.float32).ravel().tolist()
"""
JAX_HAS_CUDA = any(util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


@with_gpu
@pytest.mark.parametrize(
    "start,order",
    [
        ("", ["pytorch", "octavo"]),
        ("import octavo; octavo._core.describe()", ["octavo", "pytorch"]),
        ("import jax; jax.devices()", ["jax", "octavo", "pytorch"]),
        ("import octavo", ["octavo", "jax"]),
    ],
    ids=["after_pytorch", "before_pytorch", "after_jax", "before_jax"],
)
def test_attention_shares_cudnn_with_a_framework(start, order):
    if "jax" in order and not JAX_HAS_CUDA:
        pytest.skip("JAX with CUDA is not installed")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuDNN's attention needs compute capability 8.0")
    calls = ", ".join(f"with_{name}()" for name in order)
    # Hopper's own kernels would take the call from cuDNN.
    code = f"import octavo; octavo.limit_capability(80)\n{start}\n{ATTENTION}\nprint(json.dumps([{calls}]))"
    first, *others = torch.tensor(python(code, XLA_PYTHON_CLIENT_PREALLOCATE="false"))
    for other in others:
        assert (other - first).norm() < 0.01 * first.norm()


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The build back end on a Linux machine whose only folder of programs is tmp_path/cuda/bin."""
    pytest.importorskip("scikit_build_core")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "cmake")
    import octavo_build

    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "cuda/bin")})
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(octavo_build, "TOOLKIT_ROOTS", [])
    monkeypatch.setattr(octavo_build, "SYSTEM_ROOTS", [])
    return octavo_build


TOOLKIT_HEADERS = ["cublasLt.h", "nvrtc.h", "nvtx3/nvToolsExt.h"]


def toolkit(root, release, *headers):
    for folder in ("bin", "include/nvtx3"):
        (root / folder).mkdir(parents=True)
    (root / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    (root / "bin/nvcc").chmod(0o755)
    for header in headers:
        (root / "include" / header).write_text("#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 12\n")


@pytest.mark.parametrize(
    "release,headers,first",
    [
        (None, [], ["nvidia-cuda-nvcc"]),
        ("12.4", TOOLKIT_HEADERS, ["nvidia-cuda-nvcc"]),
        ("13.0", [], ["nvidia-cuda-nvcc"]),
        ("13.0", TOOLKIT_HEADERS[:2], ["nvidia-cuda-nvcc"]),
        ("12.9", TOOLKIT_HEADERS, ["nvidia-cudnn-cu12"]),
        ("13.0", [*TOOLKIT_HEADERS, "cudnn_version.h"], []),
    ],
)
def test_the_build_asks_for_what_the_machine_lacks(backend, tmp_path, release, headers, first):
    if release:
        toolkit(tmp_path / "cuda", release, *headers)
    assert [requirement.split("==")[0] for requirement in backend.cuda_requirements(None)[:1]] == first


def test_a_cpu_only_build_is_a_choice_except_on_macos(backend, monkeypatch):
    assert backend.cuda_requirements({"cmake.define.OCTAVO_CUDA_ARCHITECTURES": "0"})
    assert not backend.cuda_requirements({"cmake.define.OCTAVO_CUDA": "OFF"})
    assert not backend.cuda_requirements({"cmake.args": ["-GNinja", "-DOCTAVO_CUDA:BOOL=off"]})
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not backend.cuda_requirements(None)
