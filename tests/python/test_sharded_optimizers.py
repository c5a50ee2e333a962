"""Newton-Schulz and the optimizers on 2, 3 and 4 processes over gloo, against one process."""

import json
import subprocess
import sys

import pytest

import sharded_optimizer_cases as cases


def test_processes_give_the_result_of_one(device, tmp_path):
    """One test, so that the processes start once however the suite is spread over workers."""
    run = subprocess.run(
        [sys.executable, cases.__file__, device, tmp_path], capture_output=True, text=True, timeout=900
    )
    outcomes = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    if outcomes != [dict.fromkeys(cases.CASES, "passed")] * cases.RANKS:
        last = [": ".join(outcome.popitem()) for outcome in outcomes]
        pytest.fail("\n".join(["The last case of each rank:", *last, run.stderr[-3000:]]), pytrace=False)
