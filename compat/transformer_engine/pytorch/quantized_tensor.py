"""Quantized tensors, under their newer path."""

from transformer_engine.pytorch.tensor import *  # noqa: F403
