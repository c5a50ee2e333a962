"""Runs everything that needs a GPU, and writes a report. `make test-gpu` sets up for it and runs it.

The steps are the test suites, the benchmarks behind the figures in docs/, and compute-sanitizer. One that fails does
not stop the others. Give the run a GPU that nothing else uses, or its times mean little.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
LINES_OF_A_CHECK = 20  # The end of a suite's output has its verdict. A benchmark's is all figures, and is kept whole.

SANITIZED_TESTS = (
    "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name kns=octavo --error-exitcode 1 --tool {tool} "
    "{{python}} -m pytest -m kernels -k cuda"
)
DEMO = "{python} examples/train_lm.py --model 100m --save-every 0 --out {out}"

# Commands for the shell. {python} stands for this interpreter, and {out} for the step's own folder.
CHECKS = {
    "doctor": "{python} -m octavo doctor",
    # Without its plugin for CUDA, JAX would pass all its tests on the CPU.
    "jax-device": "{python} -c 'import jax; print(jax.devices(\"gpu\"))'",
    "tests": "make test ARGS='-n 8'",
    "memcheck": SANITIZED_TESTS.format(tool="memcheck"),
}
BENCHMARKS = {
    "recipes": "{python} -m octavo bench",
    "layer": "{python} benchmarks/layer.py --profile --out {out}",
    "single-kernels": "{python} benchmarks/single_kernels.py --out {out}",
    "step": "{python} benchmarks/step.py --out {out}",
    "finetune": "{python} benchmarks/finetune.py --out {out}",
    "fp8-head": "{python} benchmarks/fp8_head.py",
    "attention": "{python} benchmarks/attention.py",
    "experts": "{python} benchmarks/experts.py --recipe block current delayed bf16 --profile",
    "optimizers": "{python} benchmarks/optimizers.py",
    "decode": "{python} benchmarks/decode.py",
    "generate": "{python} benchmarks/decode.py --generate 128 --rounds 3",
    "jax-layer": "{python} benchmarks/jax_layer.py",
    "parallel": "{python} -m torch.distributed.run --standalone --nproc-per-node gpu benchmarks/parallel.py",
    "loss": DEMO + " --recipes bf16 delayed current lean row block squares mxfp8 nvfp4",
    "loss-muon": DEMO + " --optimizer muon-vs-torch",
}
# This needs a build with slower kernels, so it comes after all that is timed, and puts the usual build back.
RACECHECK = "make install RACECHECK=ON && " + SANITIZED_TESTS.format(tool="racecheck") + " --racecheck"
STEPS = CHECKS | BENCHMARKS | {"racecheck": RACECHECK + "; status=$?; make install >/dev/null && exit $status"}


class Result(NamedTuple):
    command: str
    status: int
    seconds: float
    output: str

    @property
    def verdict(self) -> str:
        return "passed" if self.status == 0 else f"FAILED with status {self.status}"


def run(name: str, folder: Path) -> Result:
    """The output goes to a file as it comes, so that a long step can be watched."""
    folder.mkdir()
    command = STEPS[name].format(python=shlex.quote(sys.executable), out=shlex.quote(str(folder)))
    log, started = folder / "log.txt", time.perf_counter()
    with log.open("wb") as file:
        status = subprocess.call(command, shell=True, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
    return Result(command, status, time.perf_counter() - started, log.read_text("utf-8", errors="replace"))


def describe_run() -> str:
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty 2>/dev/null")
    gpus = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    return f"Commit {commit or 'unknown'}, on {gpus}, with PyTorch {torch.__version__}, {time.strftime('%Y-%m-%d')}."


def render(description: str, results: dict[str, Result]) -> str:
    lines = ["# Octavo on a GPU", "", description, "", "| Step | Result | Seconds |", "|---|---|---|"]
    for name in STEPS:
        result = results.get(name)
        lines.append(f"| {name} | {result.verdict} | {result.seconds:.0f} |" if result else f"| {name} | not run | |")
    for name, result in results.items():
        output = result.output.splitlines()
        shown = output if name in BENCHMARKS or name == "doctor" else output[-LINES_OF_A_CHECK:]
        lines += ["", f"## {name}", "", "```", f"$ {result.command}", *shown, "```", ""]
        lines.append(f"[All its output]({name}/log.txt)")
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, metavar="STEP", help=" ".join(STEPS))
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: out/gpu-<date>-<time>)")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU, so the tests would pass without one; see `python -m octavo doctor`")
    folder = (arguments.out or Path(time.strftime("out/gpu-%Y%m%d-%H%M%S"))).resolve()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        parser.error(f"--out: cannot make the new folder {folder}: {error.strerror}")

    description, report = describe_run(), folder / "report.md"
    results: dict[str, Result] = {}
    for name in (name for name in STEPS if name in arguments.only):
        print(f"{name} ... ", end="", flush=True)
        results[name] = run(name, folder / name)
        print(results[name].verdict)
        report.write_text(render(description, results), encoding="utf-8")  # An interrupted run keeps what it has.
    print(f"Wrote {report}")
    return int(any(result.status for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
