"""Runs every case on each back end present, from a fixed seed and on poisoned memory."""

import pytest
import torch
from hypothesis import HealthCheck, settings

from octavo import _core, limit_capability
from octavo.pytorch._bridge import native

pytest.register_assert_rewrite("support")

from support import allocations, schema  # noqa: E402

if torch.__version__ < (2, 10):  # as docs/install.md tells their users; later ones take it from fullgraph=True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True

settings.register_profile(
    "octavo", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("octavo")


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, help="plan for the GPU as for an older one, such as 75 or 80")
    parser.addoption("--racecheck", action="store_true", help="skip the cases that run cuBLASLt's or cuDNN's kernels")


def pytest_configure(config):
    if capability := config.getoption("capability"):
        limit_capability(capability)
    config.addinivalue_line("markers", "kernels: small tests of single ops, which compute-sanitizer can run")
    # The tensors are small, and on a busy machine threads that wait for each other cost more than they save.
    torch.set_num_threads(1)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Outputs and scratch start as bytes of 0xFF, a NaN in every format, so that a place left unwritten shows."""
    monkeypatch.setattr(native, "allocate", allocations.poisoning())


@pytest.fixture(autouse=True)
def plans_fit_the_schema(monkeypatch):
    """Whatever the core accepts and gives anywhere in the suite, the C API must also list."""
    plan = _core.plan

    def checked_plan(op, options, names, *arguments):
        made = plan(op, options, names, *arguments)
        outputs = [port[0] for port in _core.ports(made, native.FORWARD) if port[1] == native.OUTPUT]
        assert schema.unlisted_names(op, options, names, outputs) == [], f"src/catalog/schema.cpp lacks these for {op}"
        return made

    monkeypatch.setattr(_core, "plan", checked_plan)


@pytest.fixture(autouse=True)
def own_kernels_only(request, monkeypatch):
    """compute-sanitizer's racecheck crashes in cuBLASLt's FP8 kernels. Planning tries some of them out."""
    if not request.config.getoption("racecheck"):
        return
    if hasattr(request.module, "ranks"):
        monkeypatch.setattr(request.module.ranks, "run", lambda *_, **__: pytest.skip("plans in other processes"))
    plan = _core.plan

    def plan_or_skip(op, options, *arguments):
        multiplies = op == "gemm" or "linear" in f"{op} {options}"
        if multiplies and ("scheme=block" in options or "scheme=row" in options) and "prefer=octavo" not in options:
            pytest.skip("plans a GEMM with block or row scales")
        made = plan(op, options, *arguments)
        if any(step[1].startswith(("cublaslt", "cudnn")) for pass_ in (0, 1) for step in _core.steps(made, pass_)):
            pytest.skip("runs a library's kernel")
        return made

    monkeypatch.setattr(_core, "plan", plan_or_skip)


@pytest.fixture
def native_calls(monkeypatch):
    """The passes that the core has run, in order."""
    calls, run = [], _core.run

    def record(plan, pass_, *arguments):
        calls.append(["forward", "backward"][pass_])
        run(plan, pass_, *arguments)

    monkeypatch.setattr(_core, "run", record)
    return calls
