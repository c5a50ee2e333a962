"""The same as octavo.pytorch.permutation."""

from octavo.pytorch.permutation import *  # noqa: F403
