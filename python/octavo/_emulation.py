"""Tells the user, once for each reason, that a GPU emulates a recipe's products."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

from octavo import _core

_said: set[str] = set()
_is_unannounced = contextvars.ContextVar("is_unannounced", default=False)


def announce(plan: object) -> None:
    """For a new plan of the core on a GPU. Nobody expects speed of a CPU."""
    if _is_unannounced.get():
        return
    for _, _, refusal in _core.steps(plan, 0) + _core.steps(plan, 1):
        reason = refusal.partition(";")[0]  # what follows depends on the shape
        if reason.startswith("emulated") and reason not in _said:
            _said.add(reason)
            logging.getLogger("octavo").warning(
                "Octavo: this recipe's products are %s. The results are right, but come slower than with no recipe. "
                "`python -m octavo bench` times each recipe on this GPU.",
                reason,
            )


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """For code that plans in order to report on emulation itself."""
    token = _is_unannounced.set(True)
    try:
        yield
    finally:
        _is_unannounced.reset(token)
