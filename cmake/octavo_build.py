"""The build back end: scikit-build-core, plus NVIDIA's wheels for the parts of CUDA that the machine lacks.

Run as a script, it prints those requirements.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

OLDEST_TOOLKIT = (12, 8)
OLDEST_CUDNN = (9, 10)
CUDNN_WHEEL = "nvidia-cudnn-cu{}==9.19.0.56"
# The compiler's parts work only with each other. cuBLAS, NVRTC and NVTX are here for their headers.
TOOLKIT_WHEELS = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-nvrtc==13.0.88",
    "nvidia-nvtx==13.0.85",
    "nvidia-cublas==13.1.0.3",
    CUDNN_WHEEL.format(13),
]
TOOLKIT_HEADERS = ["cublasLt.h", "nvrtc.h", "nvtx3/nvToolsExt.h"]
TOOLKIT_ROOTS = ["/usr/local/cuda", "/opt/cuda"]
SYSTEM_ROOTS = ["/usr", "/usr/local"]


def defined(name: str, settings: Settings) -> str | None:
    """The value that the user gave a CMake variable, by any of scikit-build-core's routes."""
    given = [os.environ.get(key, "") for key in ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")]
    for key, value in (settings or {}).items():
        given += [f"{key}={item}" for item in ([value] if isinstance(value, str) else value)]
    values = re.findall(rf"(?:\b|-D){name}(?::\w+)?=([^\s;]+)", " ".join(given))
    return values[-1] if values else None


def wants_cuda(settings: Settings) -> bool:
    choice = defined("OCTAVO_CUDA", settings)
    return sys.platform == "linux" if choice is None else choice.upper() not in ("OFF", "0", "FALSE", "NO", "N")


def release_of(nvcc: Path) -> tuple[int, int]:
    """(0, 0) for a compiler that does not run."""
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError:
        banner = ""
    found = re.search(r"release (\d+)\.(\d+)", banner)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def headers(root: Path, name: str) -> list[Path]:
    patterns = (f"include/{name}", f"targets/*/include/{name}", f"include/*-linux-gnu/{name}")
    return [path for pattern in patterns for path in root.glob(pattern) if path.is_file()]


def root_of(nvcc: Path) -> Path:
    return nvcc.resolve().parent.parent


def system_nvcc(settings: Settings) -> Path | None:
    """The compiler that the user named, or else the first that is new enough and has the libraries' headers."""
    if named := defined("CMAKE_CUDA_COMPILER", settings) or os.environ.get("CUDACXX"):
        return Path(shutil.which(named) or named)
    homes = [Path(os.environ[key], "bin") for key in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(key)]
    for folder in [*homes, *map(Path, os.get_exec_path()), *(Path(root, "bin") for root in TOOLKIT_ROOTS)]:
        nvcc = folder / "nvcc"
        if release_of(nvcc) >= OLDEST_TOOLKIT and all(headers(root_of(nvcc), h) for h in TOOLKIT_HEADERS):
            return nvcc
    return None


def has_cudnn(nvcc: Path) -> bool:
    for root in (root_of(nvcc), *map(Path, SYSTEM_ROOTS)):
        for header in headers(root, "cudnn_version.h"):
            version = re.findall(r"#define CUDNN_(?:MAJOR|MINOR) (\d+)", header.read_text())
            return tuple(map(int, version)) >= OLDEST_CUDNN
    return False


def cuda_requirements(settings: Settings) -> list[str]:
    if not wants_cuda(settings):
        return []
    nvcc = system_nvcc(settings)
    if nvcc is None:
        return TOOLKIT_WHEELS
    if defined("OCTAVO_CUDNN_INCLUDE_DIR", settings) or has_cudnn(nvcc):
        return []
    return [CUDNN_WHEEL.format(12 if release_of(nvcc)[0] == 12 else 13)]


def choose_nvcc(settings: Settings) -> None:
    """Hands CMake the compiler for which the requirements were chosen."""
    if not wants_cuda(settings) or os.environ.get("CUDACXX"):
        return
    in_wheels = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    if nvcc := system_nvcc(settings) or next(filter(Path.is_file, in_wheels), None):
        os.environ["CUDACXX"] = str(nvcc)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *cuda_requirements(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *cuda_requirements(config_settings)]


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    choose_nvcc(config_settings)
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    choose_nvcc(config_settings)
    return build.build_editable(wheel_directory, config_settings, metadata_directory)


if __name__ == "__main__":
    for requirement in cuda_requirements(None):
        print(requirement)
