"""How tensor parallelism has cut the tensor that an operation gets.

It follows from the order of a chain's operations alone, so that a result does not depend on which of them are fused.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octavo.pytorch._bridge.collectives import Group


class Placement(NamedTuple):
    """Each rank of the group has some of the tokens, or else some of the features. A whole tensor has None."""

    group: Group
    by_tokens: bool


class Transition(NamedTuple):
    """What an operation that communicates takes and gives."""

    before: Placement | None
    after: Placement | None
    is_linear: bool = True


class _Local(threading.local):
    def __init__(self) -> None:
        self.placement: Placement | None = None  # for an operation that its chain calls as a module


local = _Local()


@contextlib.contextmanager
def placed(placement: Placement | None) -> Iterator[None]:
    outer, local.placement = local.placement, placement
    try:
        yield
    finally:
        local.placement = outer


def placements(transitions: Sequence[Sequence[Transition]]) -> list[Placement | None]:
    """That of each operation's input, given the transitions within each.

    Collectives also serve data parallelism, which sums gradients itself. So one counts only beside a linear layer
    that is cut over its group.
    """
    linears = [each for own in transitions for each in own if each.is_linear]
    known = [None, *[placement for each in linears for placement in (each.before, each.after)]]
    counted = [[each for each in own if each.before in known and each.after in known] for own in transitions]
    firsts = [own[0].before for own in counted if own]
    present = firsts[0] if firsts and linears else local.placement
    found = []
    for own in counted:
        found.append(present)
        present = own[-1].after if own and linears else present
    return found
