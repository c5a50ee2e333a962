"""The same as octavo.pytorch.router."""

from octavo.pytorch.router import *  # noqa: F403
