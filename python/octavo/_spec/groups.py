"""Groups of ranks, which both blocks and ops name."""

from typing import NamedTuple


class GroupSpec(NamedTuple):
    """A process group, by the number under which the front end knows it."""

    group: int
    ranks: int
    rank: int
    exchange: str = ""  # how context parallelism moves keys and values
    inner: "GroupSpec | None" = None  # under a2a+p2p, the ranks that trade heads and are one rank of this ring
