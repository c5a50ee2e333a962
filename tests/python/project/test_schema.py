"""What the C API says of its ops, and the reference that is made from it."""

import subprocess
import sys
from pathlib import Path

import torch

from octavo import _schema
from octavo.pytorch._bridge import native
from support.schema import OPS, unlisted_names


def test_the_suites_check_notices_each_kind_of_unlisted_name():
    options = "blocks=residual(norm:a,linear:b) a.eps=1 b.eps=1"
    found = unlisted_names("sequential", options, ["x", "a.gamma", "b.weight.3", "a.weight"], ["y", "z"])
    assert found == ["input a.weight", "option b.eps", "output z"]


def test_a_listed_default_is_the_one_that_holds():
    x, gamma = torch.randn(4, 8) * 1e-3, torch.randn(8)
    options = [field for field in OPS["norm", True].fields if field.kind == "option"]
    spelled_out = " ".join(f"{field.name.removeprefix('<name>.')}={field.fallback}" for field in options)
    assert len(options) == 3
    assert torch.equal(*(native.run("norm", text, {"x": x, "gamma": gamma})[0] for text in ("", spelled_out)))


def test_every_listed_activation_can_be_planned():
    (field,) = (field for field in OPS["activation", False].fields if field.name == "activation")
    for name in field.values.split("|"):
        assert native.run("activation", f"activation={name}", {"x": torch.ones(1, 2)})[0].isfinite().all()


def test_the_docs_have_every_op_and_the_librarys_table_of_blocks():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[3] / "docs").glob("*.md"))
    assert [op.name for op in _schema.ops() if f"`{op.name}`" not in docs] == []
    assert _schema.render_list().split("\n\n")[1] in docs, "paste it from `python -m octavo ops` into docs/c-api.md"


def test_the_command_lists_an_ops_fields():
    text = subprocess.run([sys.executable, "-m", "octavo", "ops", "norm"], capture_output=True, text=True, check=True)
    assert "| `normalization` | optional option | LayerNorm, RMSNorm, L2Normalization | LayerNorm |" in text.stdout
    assert "| `<name>.gamma` | optional input |" in text.stdout
