"""The same as octavo.pytorch.ops."""

from octavo.pytorch.ops import *  # noqa: F403
from transformer_engine.pytorch.ops import basic as basic
from transformer_engine.pytorch.ops import op as op
