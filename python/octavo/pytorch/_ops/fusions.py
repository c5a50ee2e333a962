"""Users' own fusions: functions that replace neighbouring operations with one, for one pass or both."""

from collections.abc import Callable, Sequence
from typing import Any

from octavo.pytorch import _torch
from octavo.pytorch._ops.by_hand import Segment, Step
from octavo.pytorch._ops.call import Use
from octavo.pytorch._ops.link import leaves
from octavo.pytorch._quantization import autocast, recompute

Fusion = Callable[..., Sequence[Any]]

joint: list[Fusion] = []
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


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """For a `FusedOperation` that runs both passes, and so may save what it likes. These fusions come first."""
    _register(joint, op_fusion_func, prepend)


def are_registered() -> bool:
    return len(joint) + len(forward) + len(backward) > 0


def _fused(fusions: Sequence[Fusion], given: list[Any]) -> list[Any]:
    scope, ops = autocast.local.scope, list(given)
    for fusion in fusions:
        ops = list(fusion(ops, recipe=None if scope is None else scope.recipe))
    return ops


def _steps(ops: list[Any], basic: list[Any]) -> list[Step]:
    if [id(leaf) for op in ops for leaf in leaves(op)] != [id(op) for op in basic]:
        raise ValueError(
            f"a registered fusion must keep every operation, in order: it made {[type(op).__name__ for op in ops]} "
            f"of {[type(op).__name__ for op in basic]}"
        )
    steps: list[Step] = []
    for op in ops:
        start = steps[-1].stop if steps else 0
        steps.append(Step(op, start, start + len(leaves(op))))
        if op is not basic[start]:  # it is no part of the model, so `eval()` does not reach it
            op.training = basic[start].training
    return steps


def _require_kept(shared: list[Step], steps: list[Step]) -> None:
    """What a joint fusion saves means nothing to another backward pass."""
    for step in shared:
        if step.op.is_fused_op and step not in steps:
            raise ValueError(
                f"a fusion of one pass must leave {type(step.op).__name__} as it is, since that was fused for both"
            )


@_torch.disable_dynamo
def apply_fusions(uses: Sequence[Use]) -> list[Use | Segment]:
    """For basic operations. A segment has those that a fusion of either pass ties together."""
    recompute.enclosing_checkpoints()  # so that a recomputation sees this recipe
    basic = [use.module for use in uses]
    shared = _fused(joint, basic)
    passes = _steps(_fused(forward, shared), basic), _steps(_fused(backward, shared), basic)
    for steps in passes if joint else ():
        _require_kept(_steps(shared, basic), steps)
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
