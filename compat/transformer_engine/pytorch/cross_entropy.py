"""The loss over a sharded vocabulary."""

from octavo.pytorch import parallel_cross_entropy

__all__ = ["parallel_cross_entropy"]
