"""Level 6: what the `transformer_engine` shim may use beyond the public names."""

from octavo.pytorch._layers.module import Module
from octavo.pytorch._quantization.autocast import local as autocast_state

__all__ = ["Module", "autocast_state"]
