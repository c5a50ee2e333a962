"""A stand-in for CUDA graphs, so that what surrounds a capture is tested on the CPU too.

Like a graph it repeats a fixed list of operations on fixed memory, and none of the Python between them.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo import _core


def pinned(arguments):
    """Aliases that stay on this memory, whatever is later assigned to `.data`."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, arguments)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.steps.append((function, *pinned((args, kwargs or {}, result))))
        return result

    def replay(self):
        with torch.no_grad():
            for function, args, kwargs, result in self.steps:
                results = tree_leaves(function(*args, **kwargs))
                if getattr(function, "namespace", "") == "c10d":  # a graph orders what follows after a collective
                    torch.distributed.Work.unbox(results[-1]).wait()
                for old, new in zip(tree_leaves(result), results, strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


class Capturer:
    def __init__(self, device, pool):
        pass

    def aside(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def capture(self):
        recording, run = Recording(), _core.run
        with mock.patch.object(_core, "run", lambda *args: recording.steps.append((run, args, {}, None))), recording:
            yield recording.replay
