"""Examines the installation. The core finds the driver, the GPUs and the libraries, and words their problems."""

import importlib
import json
import os
import platform
import re
from importlib import metadata, util
from pathlib import Path
from typing import Any

from octavo import _core, _emulation

Report = dict[str, Any]

_OLDEST_TORCH = (2, 8)
_CUDNN_WHEELS = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _has_gpu() -> bool:
    """Whether the machine has one of NVIDIA's GPUs, which can be seen without a driver."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        try:
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
        except OSError:
            continue
    return os.path.exists("/dev/nvidiactl")


def _import_torch(problems: list[str]) -> Any:
    """PyTorch, or None if it is absent or unusable."""
    if util.find_spec("torch") is None:
        return None
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        problems.append(f"PyTorch cannot be imported: {error}. Run `pip install --force-reinstall torch`.")
        return None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        problems.append(f"PyTorch is {torch.__version__}, and Octavo needs 2.8 or later. Run `pip install -U torch`.")
        return None
    return torch


def _test_jax(problems: list[str]) -> list[dict[str, Any]]:
    if util.find_spec("jax") is None:
        return []
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a GPU may be in use
    try:
        results: list[dict[str, Any]] = importlib.import_module("octavo.jax._self_test").self_test()
    except Exception as error:  # JAX raises RuntimeError for a jaxlib that does not fit it, and for a broken plugin
        problems.append(f"octavo.jax cannot be used: {error}")
        return []
    return results


def _overwritten_cudnn(cuda: str) -> list[str]:
    found = [metadata.distribution(wheel) for wheel in _CUDNN_WHEELS if _installed(wheel)]
    if len(found) < 2 or found[0].locate_file("") != found[1].locate_file(""):
        return []
    kept = found[0 if cuda.startswith("12") else 1]
    return [
        f"{' and '.join(_CUDNN_WHEELS)} are both installed, and overwrite each other's files. "
        f"Run `pip uninstall -y {' '.join(_CUDNN_WHEELS)} && pip install {kept.name}=={kept.version}`."
    ]


def examine() -> Report:
    """The core's description, with the frameworks, the self-test, and what does and does not need mending."""
    problems: list[str] = []
    notes: list[str] = []
    # PyTorch goes first, as in a program, so that the libraries that it loads are the ones reported.
    torch = _import_torch(problems)
    report: Report = json.loads(_core.describe())

    # What only a GPU needs is no problem on a machine without one.
    gpu_findings = problems if report["driver"] or _has_gpu() else notes
    parts = [report, *report["devices"], *report["libraries"]]
    gpu_findings += dict.fromkeys(part["problem"] for part in parts if part["problem"])
    gpu_findings += _overwritten_cudnn((torch and torch.version.cuda) or report["toolkit"] or "")

    gpus = [device["device"] for device in report["devices"] if not device["problem"]]
    report["self_test"] = []
    report["jax_self_test"] = _test_jax(problems)
    if gpus and {result["device"] for result in report["jax_self_test"]} == {"cpu"}:
        notes.append('JAX does not use the GPU. Run `pip install "jax[cuda13]"` if it should.')
    if torch is None:
        notes.append("The self-test of every recipe needs PyTorch. Run `pip install torch`.")
    else:
        if gpus and not torch.cuda.is_available():
            problems.append(
                f"PyTorch {torch.__version__} cannot use the GPU. Run `pip install --force-reinstall torch`."
            )
            gpus = []
        from octavo.pytorch._tools.self_test import self_test

        with _emulation.unannounced():
            report["self_test"] = self_test(gpus)
    for result in report["self_test"] + report["jax_self_test"]:
        if result["problem"] and not any(known in result["problem"] for known in problems):
            problems.append(result["problem"])

    return report | {
        "path": str(Path(__file__).parent),
        "python": platform.python_version(),
        "frameworks": {"torch": torch.__version__ if torch else _installed("torch"), "jax": _installed("jax")},
        "notes": notes,
        "problems": problems,
    }


def _capability(number: int) -> str:
    return f"{number // 10}.{number % 10}"


def _outcome(result: dict[str, Any]) -> str:
    return "FAILED" if result["problem"] else f"ok, {result['error']:.1e}"


def render(report: Report) -> str:
    build = "for the CPU only"
    if report["toolkit"]:
        code = [f"{kind.upper()} for {', '.join(report[kind])}" for kind in ("sass", "ptx") if report[kind]]
        build = "; ".join([f"CUDA {report['toolkit']}", *code])
    rows = [
        ("Octavo", f"{report['version']} in {report['path']}"),
        ("Build", build),
        ("Python", report["python"]),
        ("PyTorch", report["frameworks"]["torch"] or "not installed"),
        ("JAX", report["frameworks"]["jax"] or "not installed"),
        ("Driver", f"supports CUDA {report['driver']}" if report["driver"] else "not found"),
    ]
    for device in report["devices"]:
        text = f"{device['name']}, compute capability {_capability(device['capability'])}"
        if device["planned_capability"] not in (None, device["capability"]):
            text += f", planned for as {_capability(device['planned_capability'])}"
        rows.append((device["device"], text))
    for library in report["libraries"]:
        lines = []
        for copy in library["copies"]:
            verdict = "used" if copy["used"] else f"not used: {copy['refusal'] or 'another copy comes first'}"
            path = os.path.realpath(copy["path"])
            lines.append(f"{path} ({copy['version'] or 'unknown version'}, {copy['origin']}): {verdict}")
        rows += [("" if index else library["name"], line) for index, line in enumerate(lines or ["not found"])]
    lines = [f"{name:<10}{text}" for name, text in rows]

    if report["self_test"]:
        lines += ["", "Self-test (relative error; the CPU against PyTorch in FP32, a GPU against the CPU)"]
    for result in report["self_test"]:
        path = "; ".join(filter(None, [result["path"] == "native" and "native", result["reason"]]))
        lines.append(f"  {result['device']:<8}{result['name']:<24}{_outcome(result):<13}{path}")
    if report["jax_self_test"]:
        lines += ["", "Self-test of JAX (relative error against plain JAX in FP32)"]
    for result in report["jax_self_test"]:
        lines.append(f"  {result['device']:<8}{result['name']:<24}{_outcome(result)}")
    lines += ["", *(f"Note: {note}" for note in report["notes"])]
    lines += [f"Problem: {problem}" for problem in report["problems"]] or ["No problems."]
    return "\n".join(lines)
