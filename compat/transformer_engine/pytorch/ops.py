"""The same as octavo.pytorch.ops."""

from octavo.pytorch.ops import *  # noqa: F403
