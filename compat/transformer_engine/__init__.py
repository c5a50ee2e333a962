"""A shim that gives Octavo the import names of Transformer Engine. It is not NVIDIA's Transformer Engine."""

from transformer_engine import common, pytorch

__all__ = ["common", "pytorch"]

# Clients choose their code by this. Later releases would switch on paths that reach into NVIDIA's internals.
__version__ = "2.10.0+octavo"
