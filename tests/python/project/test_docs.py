"""The Python examples of the README and of docs/ run, their links lead somewhere, and they cover the API."""

import enum
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import octavo.pytorch
import octavo.recipe

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = {"api", "distributed", "experts", "inference", "inspect", "jax", "models", "onnx", "optimizers", "shim"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.stem == "distributed" and torch.__version__ < (2, 10):
        pytest.skip("gather_weights_quantized needs PyTorch 2.10")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def public_modules(package=octavo):
    """Those without a leading underscore, but for a framework that is not installed."""
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_") and (found.name != "jax" or importlib.util.find_spec("jax")):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def words_in_code(pages):
    """Those between backticks, outside the examples."""
    prose = re.sub(r"^```.*?^```", "", "\n".join(page.read_text() for page in pages), flags=re.MULTILINE | re.DOTALL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", prose))))


def test_the_reference_covers_every_public_name():
    covered = words_in_code(page for page in PAGES if page.stem in REFERENCE)
    names = [(module.__name__, name) for module in public_modules() for name in module.__all__]
    assert len(names) > 50
    assert [f"{module}.{name}" for module, name in names if name not in covered] == []


def test_the_docs_name_every_argument_of_the_recipes_and_of_the_pytorch_package():
    covered, missing = words_in_code(PAGES), []
    for module in octavo.recipe, octavo.pytorch:
        for name, value in ((name, getattr(module, name)) for name in module.__all__):
            if callable(value) and not isinstance(value, enum.EnumType) and name != "QuantizedTensor":
                arguments = inspect.signature(value).parameters
                missing += [f"{name}({each})" for each in arguments if each not in covered and each[0] != "_"]
    assert missing == []
