"""Refuses the gradient with respect to a deferred cache's tensors, which the call's results were not computed from."""

import functools
import weakref
from collections.abc import Iterable, Sized

from torch import Tensor

from octavo.pytorch import _torch


def _refuse() -> None:
    raise RuntimeError(
        "this KV cache was computed when it was first read, so a gradient with respect to its keys or values would "
        "lack what comes from the results of the call that returned it; pass use_cache=True to that call"
    )


class CacheGuard:
    """Only the graph of the call's results keeps it alive. Without that graph the cache's gradients are whole."""

    def __init__(self, results: Iterable[Tensor]) -> None:
        self._watched: list[tuple[weakref.ref[Tensor], Sized]] = []  # each tensor, and its hooks
        self._held_back: set[int] = set()  # those whose gradient has come, and has not gone on
        for result in results:
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(self._refuse_observers)

    def watch(self, tensor: Tensor) -> None:
        """`torch.autograd.grad` shows that it was asked for a tensor by going no further."""
        if tensor.grad_fn is None:
            return
        number, held_back = len(self._watched), self._held_back
        tensor.register_hook(functools.partial(self._arrive, weakref.ref(self), number))
        tensor.grad_fn.register_prehook(lambda _: held_back.discard(number))
        self._watched.append((weakref.ref(tensor), _torch.gradient_hooks(tensor)))

    @staticmethod
    def _arrive(reference: weakref.ref["CacheGuard"], number: int, gradient: Tensor) -> None:
        if (guard := reference()) is not None:
            guard._held_back.add(number)
            _torch.queue_after_backward(functools.partial(guard._refuse_if_held_back, number))

    def _refuse_if_held_back(self, number: int) -> None:
        if number in self._held_back:
            _refuse()

    def _refuse_observers(self, gradients: object) -> None:
        for reference, hooks in self._watched:
            if len(hooks) > 1 or getattr(reference(), "retains_grad", False):
                _refuse()
