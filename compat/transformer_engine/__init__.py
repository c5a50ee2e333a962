"""A shim that gives Octavo the import names of Transformer Engine. It is not NVIDIA's Transformer Engine."""

import importlib
from types import ModuleType

from transformer_engine import common

__all__ = ["common", "pytorch"]

# Clients choose their code by this. Below 2.12 Megatron-Core pads the experts' rows and then unpermutes them as if it
# had not. Below 2.14 it refuses its op fuser for experts. Later ones unlock paths into NVIDIA's internals.
__version__ = "2.14.0+octavo"


def __getattr__(name: str) -> ModuleType:
    """Each front end is imported on first use, since it needs its own framework."""
    if name in ("jax", "pytorch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
