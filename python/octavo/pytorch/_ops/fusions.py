"""Users' own fusions: functions that replace neighbouring operations with one, for either pass."""

from collections.abc import Callable, Sequence
from typing import Any

from octavo.pytorch import _torch
from octavo.pytorch._ops.by_hand import Segment, Step
from octavo.pytorch._ops.call import Use
from octavo.pytorch._ops.link import leaves
from octavo.pytorch._quantization import autocast, recompute

Fusion = Callable[..., Sequence[Any]]

forward: list[Fusion] = []
backward: list[Fusion] = []


def _register(fusions: list[Fusion], function: Fusion, prepend: bool) -> None:
    if not callable(function):
        raise TypeError(f"a fusion must be a function of (ops, *, recipe), got {function!r}")
    fusions.insert(0 if prepend else len(fusions), function)


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """`op_fusion_func(ops, *, recipe)` gives the operations back, with a `FusedOperation` in place of some.

    The forward pass runs its `fuser_forward`, which saves what each basic operation's backward pass reads.
    """
    _register(forward, op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Like `register_forward_fusion`, for `fuser_backward`. The operations come in their forward order."""
    _register(backward, op_fusion_func, prepend)


def _steps(fusions: Sequence[Fusion], basic: list[Any]) -> list[Step]:
    scope, ops = autocast.local.scope, list(basic)
    for fusion in fusions:
        ops = list(fusion(ops, recipe=None if scope is None else scope.recipe))
    if [id(leaf) for op in ops for leaf in leaves(op)] != [id(op) for op in basic]:
        raise ValueError(
            f"a registered fusion must keep every operation, in order: it made {[type(op).__name__ for op in ops]} "
            f"of {[type(op).__name__ for op in basic]}"
        )
    steps: list[Step] = []
    for op in ops:
        start = steps[-1].stop if steps else 0
        steps.append(Step(op, start, start + len(leaves(op))))
    return steps


@_torch.disable_dynamo
def apply_fusions(uses: Sequence[Use]) -> list[Use | Segment]:
    """For basic operations. A segment has those that a fusion of either pass ties together."""
    recompute.enclosing_checkpoints()  # so that a recomputation sees this recipe
    basic = [use.module for use in uses]
    passes = _steps(forward, basic), _steps(backward, basic)
    found: list[Use | Segment] = []
    start = 0
    for stop in sorted({step.stop for step in passes[0]} & {step.stop for step in passes[1]}):
        first, second = (
            [Step(op, low - start, high - start) for op, low, high in steps if start <= low < stop] for steps in passes
        )
        untouched = first[0].op is basic[start] is second[0].op
        found.append(uses[start] if untouched else Segment(uses[start:stop], first, second))
        start = stop
    return found
