"""The same as octavo.pytorch.optimizers."""

from octavo.pytorch.optimizers import *  # noqa: F403
