"""One row of an inspection."""

from typing import NamedTuple

OPERANDS = ("input", "weight", "gradient")


class Row(NamedTuple):
    """One operand under one recipe, over all calls. Shares are of all its values, from 0 to 1."""

    layer: str
    operand: str
    recipe: str
    smallest: float  # magnitude but zero
    amax: float
    underflow: float  # became zero
    saturation: float  # were clipped
    error: float  # |decoded - values| / |values|
    not_finite: float  # Inf or NaN, which count as zeros in the other figures
    histogram: dict[int, int]  # how many magnitudes lie from 2^key to 2^(key + 1)


def percent(share: float) -> str:
    """Only nothing at all shows as 0."""
    return "0" if share == 0 else ("<0.01%" if share < 1e-4 else f"{share:.2%}")
