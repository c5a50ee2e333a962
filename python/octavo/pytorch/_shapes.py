"""Tells a training run with a few fixed shapes from one whose lengths keep changing.

cuDNN builds a graph for each shape, which stalls the step. The core can instead share one graph among all lengths,
at the price of slower steps.
"""

import os

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from octavo.pytorch._request import Request

_OWN_GRAPHS = 4
# Transformer Engine's switch for reproducible runs, which must not stop working when the import changes.
_NONDETERMINISM_FORBIDDEN = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"


class Shapes:
    """The first few that an attention has met. Its answer for one never changes, so a recomputation repeats it."""

    def __init__(self) -> None:
        self._first: list[tuple[torch.Size, torch.Size]] = []

    def add_to(self, request: Request, prefix: str, may_share: bool) -> None:
        """Adds the options that choose attention's kernels. A deterministic call must not depend on earlier ones."""
        deterministic = torch.are_deterministic_algorithms_enabled() or _NONDETERMINISM_FORBIDDEN
        if deterministic:
            request.options.append(prefix + "deterministic=1")
        if may_share and (deterministic or self._vary(request.inputs)):
            request.options.append(prefix + "varying_lengths=1")

    def _vary(self, inputs: dict[str, Tensor]) -> bool:
        queries = next(iter(inputs.values()))
        keys = inputs.get("k", inputs.get("encoder_output", queries))
        shapes = (queries.shape, keys.shape)
        if torch.compiler.is_compiling():
            return not all(has_static_value(size) for shape in shapes for size in shape[:2])
        if shapes in self._first:
            return False
        if len(self._first) < _OWN_GRAPHS:
            self._first.append(shapes)
            return False
        return True
