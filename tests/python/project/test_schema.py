"""What the C API says of its ops, and the reference that is made from it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from octavo import _schema
from octavo.pytorch._bridge import native
from support.schema import OPS, unlisted_names

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/reference/c-ops.md").read_text(encoding="utf-8")


def test_the_suites_check_notices_each_kind_of_unlisted_name():
    options = "blocks=residual(norm:a,linear:b) a.eps=1 b.eps=1"
    found = unlisted_names("sequential", options, ["x", "a.gamma", "b.weight.3", "a.weight"], ["y", "z"])
    assert found == ["input a.weight", "option b.eps", "output z"]


def test_a_listed_default_is_the_one_that_holds():
    x, gamma = torch.randn(4, 8) * 1e-3, torch.randn(8)
    options = [field for field in OPS["norm", True].fields if field.kind == "option" and field.fallback]
    spelled_out = " ".join(f"{field.name.removeprefix('<name>.')}={field.fallback}" for field in options)
    assert len(options) == 3
    assert torch.equal(*(native.run("norm", text, {"x": x, "gamma": gamma})[0] for text in ("", spelled_out)))


def test_every_listed_activation_can_be_planned():
    (field,) = (field for field in OPS["activation", False].fields if field.name == "activation")
    for name in field.values.split("|"):
        assert native.run("activation", f"activation={name}", {"x": torch.ones(1, 2)})[0].isfinite().all()


def test_the_page_of_ops_is_current():
    generator = runpy.run_path(str(ROOT / "tools/c_reference.py"))
    assert generator["render"]() == PAGE, "run `make docs`, and commit docs/reference/c-ops.md"


def fields_on_the_page(title, prefix="", optional=False):
    """Reads a section as its introduction tells a person to, following each group."""
    section = PAGE.partition(f"### {title}\n")[2].partition("\n#")[0]
    rows = [line.replace("`", "")[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")]
    for name, kind, values, default, meaning in rows[1:]:
        if group := re.fullmatch(r"(.*)\[(\*\w+\*)\].*", name):
            yield from fields_on_the_page(f"Group {group[2]}", prefix + group[1], optional or "optional" in kind)
        else:
            required = kind.startswith("**") and not optional
            yield prefix + name, kind.strip("*"), required, values.replace(", ", "|"), default, meaning


def test_the_page_of_ops_says_all_that_the_library_does_and_no_more():
    for op in _schema.ops():
        assert set(fields_on_the_page(f"{'Block' if op.is_block else 'Op'} `{op.name}`")) == set(op.fields), op.name


def test_the_command_lists_an_ops_fields():
    text = subprocess.run([sys.executable, "-m", "octavo", "ops", "norm"], capture_output=True, text=True, check=True)
    assert "| `normalization` | optional option | LayerNorm, RMSNorm, L2Normalization | LayerNorm |" in text.stdout
    assert "| `<name>.gamma` | optional input |" in text.stdout
