"""Turns an attention's `attention_mask` and `cu_seqlens_*` into inputs of the core, which applies them all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _checks
from octavo._spec.attention import Scores
from octavo._spec.ops import DotProductAttention
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run

Inputs = dict[str, Tensor | None]

_MASKS_CHECKED_ON_HOST = 4


class Lengths(NamedTuple):
    """The running sums of the sequences' lengths, and where they start if gaps separate them."""

    q: Tensor | None = None
    kv: Tensor | None = None
    q_padded: Tensor | None = None
    kv_padded: Tensor | None = None


def length_inputs(owner: object, layout: str, lengths: Lengths, cross: bool) -> Inputs:
    """Keys that share the queries' tensors are left out, which tells the core that their lengths are equal."""
    q, kv, q_padded, kv_padded = lengths
    needs_q = layout == "thd" or q_padded is not None or (kv is None and kv_padded is not None)
    _checks.require(q is not None or not needs_q, owner, "cu_seqlens_q", "given, for thd or with padded offsets", None)
    _checks.require(kv is not None or q is None or not cross, owner, "cu_seqlens_kv", "given in cross attention", None)
    if layout != "thd":  # each sequence starts its own line, whatever room the offsets give it
        q_padded = kv_padded = None
    elif kv_padded is None and not cross:  # the keys are the queries' tokens, and so lie where those do
        kv_padded = q_padded
    inputs = {"cu_seqlens_q": q, "cu_seqlens_q_padded": q_padded}
    if cross or not (kv is None or kv is q) or not (kv_padded is None or kv_padded is q_padded):
        inputs |= {"cu_seqlens_kv": q if kv is None else kv, "cu_seqlens_kv_padded": kv_padded}
    return inputs


def _boolean(owner: object, mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = str(mask.dtype).removeprefix("torch.") if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(
            f"{type(owner).__name__}: attention_mask must be a tensor of dtype bool, got {got}. True hides a key, so "
            "pass `mask == 0` for one of Hugging Face's, and an additive mask as core_attention_bias"
        )
    return mask


def _is_padding_shaped(mask: Tensor) -> bool:
    return mask.dim() == 2 or (mask.dim() == 4 and mask.shape[1] == 1 and mask.shape[2] == 1)


def _pair_inputs(owner: object, pair: Any, gives_lengths: bool) -> Inputs:
    whole = len(pair) == 2 and pair[0] is not None and pair[1] is not None
    _checks.require(whole, owner, "attention_mask", "a tensor or a (q, kv) pair", [type(part) for part in pair])
    of_queries, of_keys = _boolean(owner, pair[0]), _boolean(owner, pair[1])
    if gives_lengths:
        return {"padding_q": of_queries, "padding_kv": None if of_keys is of_queries else of_keys}
    fits = _is_padding_shaped(of_queries) and _is_padding_shaped(of_keys)
    _checks.require(fits, owner, "attention_mask", "a pair of padding masks", (of_queries.shape, of_keys.shape))
    return {"attention_mask": of_queries.flatten(1)[:, None, :, None] | of_keys.flatten(1)[:, None, None, :]}


def batch_and_length(tokens: Tensor, layout: str, lengths: Lengths) -> tuple[int, int]:
    if lengths.q is not None and layout == "thd":
        return lengths.q.numel() - 1, tokens.shape[0]
    outer, inner = (*tokens.shape, 0, 0)[:2]  # the core refuses too few axes
    return (inner, outer) if layout == "sbhd" else (outer, inner)


def _with_batch_axis(owner: object, mask: Tensor, batch: int, queries: int) -> Tensor:
    """A matrix is [batch, keys] if it has a row for each sequence, and otherwise [queries, keys]."""
    if mask.shape[0] != batch:
        return mask
    if batch == queries and batch > 1:
        expected = "[batch, 1, 1, keys] or [1, 1, queries, keys] when there are as many sequences as queries"
        _checks.require(False, owner, "attention_mask", expected, tuple(mask.shape))
    return mask[:, None, None]


def mask_inputs(
    owner: object, mask: Any, mask_type: str, first: Tensor, layout: str, lengths: Lengths, cross: bool, cached: bool
) -> Inputs:
    """A padding mask becomes the lengths if nothing else gives them. `first` has the queries' token axes."""
    gives_lengths = not cached and lengths.q is None and lengths.kv is None
    if mask is None:
        if mask_type == "arbitrary":
            _checks.require(False, owner, "attention_mask", "given for the mask type arbitrary", None)
        if gives_lengths and "padding" in mask_type:
            _checks.require(False, owner, "attention_mask or cu_seqlens_q", f"given for {mask_type}", None)
        return {}
    if isinstance(mask, (tuple, list)):
        return _pair_inputs(owner, mask, gives_lengths)
    mask = _boolean(owner, mask)
    batch, queries = batch_and_length(first, layout, lengths)
    if mask.dim() in (1, 2) and mask.numel() == mask.shape[-1]:
        mask = mask.reshape(1, 1, 1, mask.numel())
    of_scores = mask.dim() == 2 and mask.shape[0] == mask.shape[1] != batch
    if gives_lengths and "padding" in mask_type and not cross and _is_padding_shaped(mask) and not of_scores:
        return {"padding_q": mask}
    if mask.dim() == 2 and mask_type != "arbitrary":
        mask = _with_batch_axis(owner, mask, batch, queries)
    return {"attention_mask": mask}


class HostCheck:
    """Shows a module's first few masks on a GPU to the CPU, which can say what is wrong where a GPU only gives NaN.

    Which value hides is a habit of the program, so later masks are not worth the wait.
    """

    def __init__(self) -> None:
        self._seen: list[tuple[int, int]] = []

    def run(self, mask: Tensor, name: str, extra: bool, bottom_right: bool, call_queries: int) -> None:
        if len(self._seen) == _MASKS_CHECKED_ON_HOST or type(mask) is not Tensor or not mask.is_cuda or mask.dim() > 4:
            return
        watched = native.watch.observer is not None or native.watch.exporter is not None
        identity = id(mask), _torch.writes_to(mask)
        if identity in self._seen or watched or mask.numel() == 0 or torch.cuda.is_current_stream_capturing():
            return
        on_host = mask.cpu().flatten(1)[:, None, None] if name == "padding_q" else mask.cpu()
        batch, heads, queries, keys = (1, 1, 1, 1, *on_host.shape)[-4:]
        queries = max(queries, min(call_queries, 2))  # one row may stand for many
        # Heads of one channel that see one key each: next to no work but the check.
        q, k = (torch.zeros(batch, length, heads, 1, device="cpu") for length in (queries, keys))
        request = Request("attention", "q", k if name == "padding_q" else q)
        request.inputs |= {"k": k, "v": k, name: on_host}
        run(request, DotProductAttention("bshd", Scores(0, 0, bottom_right, extra_mask=extra)))
        self._seen.append(identity)
