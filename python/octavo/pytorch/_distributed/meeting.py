"""Collectives in a call that some ranks may never make."""

import time
from typing import Any

import torch.distributed as dist

PATIENCE = 60.0  # seconds
_KEY = "octavo/arrivals"


def all_come(group: Any) -> bool:
    """Whether all ranks get here in time. It counts them in the store, since a collective cannot be called off."""
    store, deadline = group.get_group_store(), time.monotonic() + PATIENCE
    full = -(-store.add(_KEY, 1) // group.size()) * group.size()
    while store.add(_KEY, 0) < full:
        if time.monotonic() > deadline:
            if store.add(_KEY, -1) + 1 < full:
                return False
            store.add(_KEY, 1)  # the last one came just now
        time.sleep(0.02)
    return True


def gather(group: Any, value: object) -> list[Any]:
    everyones: list[Any] = [None] * group.size()
    dist.all_gather_object(everyones, value, group)
    return everyones
