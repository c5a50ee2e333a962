"""What Transformer Engine's mask types and windows mean to the core."""

from collections.abc import Sequence

from octavo import _checks


def window_bounds(owner: object, mask_type: str, window: Sequence[int] | None) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right, or -1 for all."""
    left = right = -1
    if window is not None:
        _checks.require(len(window) == 2, owner, "window_size", "a pair (left, right)", window)
        left, right = (_checks.size(owner, "window_size", side, least=-1) for side in window)
    return left, 0 if "causal" in mask_type else right
