"""Tensors that stand for Python objects, since a compiled graph can pass nothing else to an op."""

import itertools
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

# A graph that was saved with its handles must not find another object under them in another process.
_numbers = itertools.count(secrets.randbits(62))
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_of(target: object) -> Tensor:
    number = next(_numbers)
    _objects[number] = target
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def object_of(handle: Tensor) -> Any:
    found = _objects.get(int(handle))
    if found is None:
        raise RuntimeError(
            "a graph with delayed scaling needs the layers that it was traced from, in the same process; trace it "
            "under another recipe"
        )
    return found
