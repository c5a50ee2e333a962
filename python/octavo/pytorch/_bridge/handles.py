"""Tensors that stand for Python objects, since a compiled graph can pass nothing else to an op."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count()
_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_of(target: object) -> Tensor:
    number = next(_numbers)
    _objects[number] = target
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def object_of(handle: Tensor) -> Any:
    return _objects[int(handle)]
