"""Stands for NVIDIA's compiled extension, which Megatron-Core imports. Octavo has none of its kernels."""

from octavo.pytorch import DType

__all__ = ["DType"]
