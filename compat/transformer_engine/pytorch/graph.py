"""CUDA graphs."""

from octavo.pytorch import make_graphed_callables

__all__ = ["make_graphed_callables"]
