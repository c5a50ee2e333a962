"""Offloading of activations."""

from octavo.pytorch import get_cpu_offload_context, mark_not_offload

__all__ = ["get_cpu_offload_context", "mark_not_offload"]
