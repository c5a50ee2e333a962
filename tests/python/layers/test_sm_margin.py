"""Margins of multiprocessors, as arguments of the norms and as Transformer Engine's environment variables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import octavo.pytorch as te
from support.checks import BF16, FP32, assert_same, each, planned_capability, random, step

KINDS = [te.LayerNorm, te.RMSNorm, te.ops.LayerNorm, te.ops.RMSNorm]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def thread_blocks(work, folder):
    """The most that each kernel was launched with."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        work()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = [
        each
        for each in json.loads((folder / "trace.json").read_text())["traceEvents"]
        if "grid" in each.get("args", {})
    ]
    return {
        name: max(
            [event["args"]["grid"][0] * event["args"]["grid"][1] for event in events if name in event["name"]] + [0]
        )
        for name in ("norm_kernel", "norm_backward_kernel", "sm90::gemm_kernel")
    }


def multiprocessors():
    return torch.cuda.get_device_properties(0).multi_processor_count


@each("kind", KINDS)
@each("margin", [8, 5000, {"backward": 3}])
def test_a_margin_changes_only_the_order_of_the_parameters_sums(device, kind, margin):
    x, dy = random((1100, 40), FP32, device), random((1100, 40), FP32, device)
    actual, expected = (step(kind(40, device=device, sm_margin=each), x, dy) for each in (margin, 0))
    assert_same([actual["y"], actual["x"]], [expected["y"], expected["x"]])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1100 * 2**-20)


@each("kind", KINDS)
@each("margin", [-1, {"forwards": 8}, {"forward": -8}])
def test_bad_margins(kind, margin):
    with pytest.raises(ValueError, match="sm_margin must be"):
        kind(8, device="cpu", sm_margin=margin)


@needs_gpu
@each("kind", [te.RMSNorm, te.ops.LayerNorm])
def test_a_norm_on_cuda_leaves_its_margin(kind, tmp_path):
    x, total = random((8192, 4096), BF16, "cuda"), multiprocessors()

    def blocks(margin):
        norm = kind(4096, device="cuda", dtype=BF16, sm_margin=margin)
        training = thread_blocks(lambda: step(norm, x, x), tmp_path)
        inference = thread_blocks(torch.no_grad()(lambda: norm(x)), tmp_path)
        return [training["norm_kernel"], training["norm_backward_kernel"], inference["norm_kernel"]]

    expected = [count // total * (total - margin) for count, margin in zip(blocks(0), (2, 4, 6), strict=True)]
    assert blocks({"forward": 2, "backward": 4, "inference": 6}) == expected


def report_blocks(folder):
    layer = te.LayerNormLinear(4096, 4096, params_dtype=BF16, device="cuda")
    x = random((8192, 4096), BF16, "cuda")
    plain, quantized = step(layer, x, x), step(layer, x, x, "current")
    assert all(torch.dist(quantized[name], value) < 0.1 * value.norm() for name, value in plain.items())
    print(json.dumps(thread_blocks(lambda: step(layer, x, x, "current"), Path(folder))))


def run_under(variables, code):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | variables | {"PYTHONPATH": paths}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


@needs_gpu
def test_the_environment_sets_margins_on_cuda(tmp_path, capsys):
    report_blocks(tmp_path)
    whole, total = json.loads(capsys.readouterr().out), multiprocessors()
    margins = {"NVTE_EXT_MARGIN_SM": "8", "NVTE_FWD_LAYERNORM_SM_MARGIN": "2", "NVTE_BWD_LAYERNORM_SM_MARGIN": "16"}
    result = run_under(margins, f"import test_sm_margin; test_sm_margin.report_blocks({str(tmp_path)!r})")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "norm_kernel": whole["norm_kernel"] // total * (total - 8),
        "norm_backward_kernel": whole["norm_backward_kernel"] // total * (total - 16),
        "sm90::gemm_kernel": total - 8 if planned_capability() == (9, 0) else 0,
    }


def test_a_bad_variable_is_named():
    code = "import torch, octavo.pytorch as te; te.RMSNorm(8, device='cpu')(torch.ones(8))"
    result = run_under({"NVTE_BWD_LAYERNORM_SM_MARGIN": "8x"}, code)
    assert "NVTE_BWD_LAYERNORM_SM_MARGIN must be a number of multiprocessors, got '8x'" in result.stderr
