"""The language-model demo on several ranks follows its run on one."""

import contextlib
import io
import json
from unittest import mock

import pytest

from support import ranks
from support.checks import each
from support.demo import TEXT, train_lm, training
from support.parallel_checks import needs_recent_fsdp

MODES = {
    "fsdp,sequence": (4, "--data-parallel fsdp --tensor-parallel 2 --sequence-parallel"),
    "ddp,ring,tensor": (4, "--context-parallel 2 --tensor-parallel 2"),
}


def demo(folder, flags, stop_at=None):
    """The status, and what it printed."""
    quick = "--device cpu --context 16 --batch 5 --steps 4 --save-every 2"
    arguments = [*quick.split(), "--text", str(folder / "text.txt"), "--out", str(folder), *flags.split()]
    step, printed = training.Trainer._step, io.StringIO()

    def interrupted(self, number):
        if number == stop_at:
            raise KeyboardInterrupt
        return step(self, number)

    with (
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        mock.patch.object(train_lm, "SAMPLE_BYTES", 2),
        mock.patch.object(training.Trainer, "_step", interrupted),
    ):
        return train_lm.main(arguments), printed.getvalue()


def losses(folder, recipe):
    run = json.loads((folder / "loss.json").read_text())["runs"][recipe]
    return run["train_losses"] + run["validation_losses"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT[:2000], "utf-8")
    return tmp_path


@each("mode", MODES)
@needs_recent_fsdp
def test_each_mode_follows_one_process(mode, folder):
    size, flags = MODES[mode]
    assert demo(folder, "--recipes bf16")[0] == 0
    expected = losses(folder, "bf16")
    (status, printed), *others = ranks.run(size, demo, folder, f"--recipes bf16 {flags}")
    assert (status, others) == (0, [(0, "")] * (size - 1))
    assert "Sample from bf16" in printed
    assert losses(folder, "bf16") == pytest.approx(expected, rel=2**-8)


def test_an_interrupted_run_resumes_with_the_same_bits(folder):
    flags = "--recipes delayed --tensor-parallel 2 --sequence-parallel"
    ranks.run(2, demo, folder, flags)
    expected = losses(folder, "delayed")
    assert ranks.run(2, demo, folder, flags, stop_at=3)[0][0] == 130
    assert "Resuming after step 2" in ranks.run(2, demo, folder, flags + " --resume")[0][1]
    assert losses(folder, "delayed") == expected
    assert [path.name for path in (folder / "tiny-delayed").iterdir()] == ["step-4"]


def test_what_does_not_fit_is_an_error_on_every_rank(folder):
    assert "torchrun" in demo(folder, "--tensor-parallel 2")[1]
    for flags, message in {
        "--tensor-parallel 2": "must divide the 3 ranks",
        "--tensor-parallel 3": "num_attention_heads must be a multiple of the 3 ranks",
        "--context-parallel 3": "a multiple of 6",
        "--resume": "there is no checkpoint",
    }.items():
        for status, printed in ranks.run(3, demo, folder, flags):
            assert status == 1
            assert message in printed
