"""The same as octavo.pytorch.optimizers, with this package's `FusedAdam`."""

from octavo.pytorch.optimizers import *  # noqa: F403
from transformer_engine.pytorch.optimizers.fused_adam import FusedAdam as FusedAdam  # type: ignore[assignment]
