"""An embedding that is tied to the head adds its few rows to the head's gradient, in place.

Autograd would fill a second gradient with zeros, and add all of it. The sum of the two has the same bits. Any third
term, such as a penalty on the weight, is added to that sum.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._models import stock
from octavo.pytorch._quantization import recompute

_FEWEST_WORDS_PER_TOKEN = 4  # below that, gathering the rows moves more bytes than it spares


class Tie:
    """One call of a model. Only its head may use the stand-in, so nobody else sees the gradient that is added to."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = self.stand_in = weight
        _local.tie = weakref.ref(self)

    def for_head(self, weight: Tensor) -> Tensor:
        """A hook may have frozen the weight since the lookup, or given it other memory."""
        has_stand_in = weight is self.weight and self.stand_in is not weight
        return self.stand_in if has_stand_in and weight.requires_grad and weight.is_set_to(self.stand_in) else weight


class _Local(threading.local):
    tie: weakref.ref[Tie] | None = None


_local = _Local()


def _is_bare_lookup(module: Any) -> bool:
    if type(module) is not nn.Embedding or stock.role_of(module) is None or _torch.is_intercepted():
        return False
    stock_function = stock.is_defined_as(nn.functional.embedding, "torch.nn.functional", "embedding")
    return stock_function and module.max_norm is None and not module.scale_grad_by_freq and not module.sparse


def _gains(module: Any, ids: Tensor, weight: Tensor) -> bool:
    """A checkpoint must find the same graph in both passes, and may run the stack again without the model around it."""
    if not (_is_bare_lookup(module) and module.weight is weight and type(ids) is Tensor):
        return False
    trains = type(weight) is nn.Parameter and weight.requires_grad and torch.is_grad_enabled()
    is_sparse = 0 < ids.numel() * _FEWEST_WORDS_PER_TOKEN <= len(weight)
    sums_in_own_dtype = trains and getattr(weight, "grad_dtype", weight.dtype) == weight.dtype
    return sums_in_own_dtype and is_sparse and not (recompute.enclosing_checkpoints() or recompute.is_recomputing())


def embed(module: Any, ids: Tensor) -> Any:
    """`module(ids)`."""
    tie, _local.tie = None if _local.tie is None else _local.tie(), None
    if tie is None or not _gains(module, ids, tie.weight):
        return module(ids)
    embedded, tie.stand_in = _Lookup.apply(tie.weight, ids, module.padding_idx)
    return embedded


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        # A backward pass for the head alone would free a saved tensor, and the embedding's may follow.
        ctx.ids = ids.flatten().to(torch.int64, copy=True)
        ctx.words = len(weight)
        ctx.padding_id = -1 if padding_id is None else padding_id % ctx.words
        return nn.functional.embedding(ids, weight, padding_id), weight.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, of_head: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return of_head, None, None
        ids, sum_by_id = ctx.ids, torch.ops.aten.embedding_dense_backward
        dy, count = dy.reshape(len(ids), -1), len(ids)
        if of_head is None or torch.is_grad_enabled():
            own = sum_by_id(dy, ids, ctx.words, ctx.padding_id, False)
            return own if of_head is None else own + of_head, None, None
        # Each id is summed in the row of its first token, and padding in none.
        tokens = torch.arange(count, device=ids.device)
        firsts = ids.new_empty(ctx.words).scatter_reduce_(0, ids, tokens, "amin", include_self=False)[ids]
        firsts.masked_fill_(ids == ctx.padding_id, count)
        sums = sum_by_id(dy, firsts, count + 1, count, False).index_select(0, firsts)
        return of_head.index_copy_(0, ids, sums.add_(of_head.index_select(0, ids))), None, None
