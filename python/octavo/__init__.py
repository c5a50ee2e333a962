"""Octavo trains transformers in FP8. The layers are in `octavo.pytorch`, and the recipes in `octavo.recipe`."""

from octavo import _core

__all__ = ["__version__"]

__version__ = _core.version()
