"""`octavo bench`: what it checks and prints, never how long anything takes."""

import re

import pytest

from octavo import recipe
from octavo.__main__ import main
from octavo._commands import bench
from octavo.pytorch._bridge import native


@pytest.fixture
def run(monkeypatch, capsys, device):
    monkeypatch.setitem(bench._SIZES, device, (128, 128, 256))
    monkeypatch.setitem(bench._SECONDS_OF_A_TURN, device, 0)

    def run():
        status = main(["bench", "--device", device])
        rows = re.findall(r"^(.{24})(ok|refused|FAILED) *(.*)$", capsys.readouterr().out, re.MULTILINE)
        return status, {name.strip(): (verdict, rest) for name, verdict, rest in rows}

    return run


def test_every_recipe_is_checked_and_timed(run, device):
    status, rows = run()
    assert status == 0
    assert rows.keys() > {"torch.nn.Linear", *(name for name in recipe.__all__ if name.endswith("Scaling"))}
    if device == "cuda":
        assert rows.pop("Int8RowScaling")[0] == "refused"
    for name, (verdict, rest) in rows.items():
        error, _, speed = rest.split()[:3]
        assert verdict == "ok" and speed.endswith("x")
        assert (float(error) > 0.005) == (name not in ("torch.nn.Linear", "no recipe"))  # so it does quantize
    assert "emulated in float32" in rows["with use_f32_scales"][1] or device == "cuda"


@pytest.mark.parametrize("factor", [1.5, float("nan")])
def test_a_wrong_gradient_fails_and_is_not_timed(run, monkeypatch, factor):
    launch = native.Plan._launch

    def wrong(plan, pass_, tensors):
        launch(plan, pass_, tensors)
        if pass_ == native.BACKWARD:
            tensors[-3].mul_(factor)

    monkeypatch.setattr(native.Plan, "_launch", wrong)
    status, rows = run()
    assert status == 1 and rows["torch.nn.Linear"][0] == "ok"
    verdict, rest = rows["Float8CurrentScaling"]
    assert verdict == "FAILED" and rest.split(maxsplit=1)[1] == "the error is over 0.08"
