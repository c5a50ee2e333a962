"""The same as octavo.pytorch.export."""

from octavo.pytorch.export import *  # noqa: F403
