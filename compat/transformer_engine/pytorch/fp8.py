"""The older name of `quantization`."""

from transformer_engine.pytorch.quantization import *  # noqa: F403
