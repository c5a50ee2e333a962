"""Where Transformer Engine defines its basic operations."""

from octavo.pytorch.ops import *  # noqa: F403
