"""Imports the `transformer_engine` shim for one file of tests, and forgets it again, so that no other test finds it."""

import contextlib
import importlib
import sys
from pathlib import Path

import pytest

from support import ranks

COMPAT = str(Path(__file__).parents[3] / "compat")


def shim(path=""):
    """For ranks too. The path is gone again at once, since clients look for the package there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(COMPAT)
        return importlib.import_module(f"transformer_engine.pytorch{path and '.'}{path}")


@contextlib.contextmanager
def forgetting():
    before = set(sys.modules)
    yield
    ranks.close()
    for name in [name for name in set(sys.modules) - before if name.startswith("transformer_engine")]:
        del sys.modules[name]
