"""Argument checks, in one voice: who, which argument, what was expected and what came."""

import numbers
from collections.abc import Collection


def _name(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__


def require(condition: bool, owner: object, argument: str, expected: str, got: object) -> None:
    if not condition:
        raise ValueError(f"{_name(owner)}: {argument} must be {expected}, got {got!r}")


def one_of(owner: object, argument: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        require(False, owner, argument, "one of " + ", ".join(choices), value)
    return value


def size(owner: object, argument: str, value: int, least: int = 1) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(whole and value >= least, owner, argument, f"an integer of at least {least}", value)
    return int(value)


def rate(owner: object, argument: str, value: float) -> float:
    require(isinstance(value, numbers.Real) and 0 <= value <= 1, owner, argument, "a number from 0 to 1", value)
    return float(value)


def not_yet(owner: object, **used: object) -> None:
    """Refuses each argument that is given as anything but None or False."""
    for argument, value in used.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{_name(owner)}: Octavo does not support this value of {argument} yet")
