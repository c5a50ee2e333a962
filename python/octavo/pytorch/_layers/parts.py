"""For a layer that calls its parts one by one, as it does when one of them is not stock.

Parts are called as Transformer Engine's layers call theirs, so that hooks and replacements written for those work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.func import functional_call

from octavo import _checks
from octavo._spec.blocks import ClearPadding
from octavo._spec.ops import Sequential
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._call.parallel import Parallelism, sum_gradients
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.attention import AttentionCall, DotProductAttention
from octavo.pytorch._layers.module import Module
from octavo.pytorch._layers.padding import clear_own, clear_unseen

_WITH_NORMED = "(out, [bias], norm output), as with return_layernorm_output=True"


def as_sequence(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (tuple, list)) else (results,)


def hints(*values: Any) -> dict[str, Any]:
    """The arguments that only tune an attention. Octavo's needs none of them, but a replacement may."""
    names = ("checkpoint_core_attention", "max_seqlen_q", "max_seqlen_kv", "fast_zero_fill", "pad_between_seqs")
    return dict(zip(names, values, strict=True))


class Results(NamedTuple):
    """What a part gave: `out`, or `(out, [bias], [norm output])`."""

    out: Tensor
    bias: Tensor | None
    normed: Tensor | None


def _is_bias(result: Any, out: Tensor) -> bool:
    """A loss or counts would broadcast just as well."""
    return isinstance(result, Tensor) and result.is_floating_point() and result.shape in (out.shape[-1:], (0,))


def call_part(layer: nn.Module, name: str, x: Tensor, needs_normed: bool = False, **keywords: Any) -> Results:
    # A module of PyTorch's takes no such keyword.
    if keywords.get("is_first_microbatch") is None:
        keywords.pop("is_first_microbatch", None)
    out, *rest = as_sequence(getattr(layer, name)(x, **keywords))
    rest = [each for each in rest if each is not None]
    shapes = [list(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in (out, *rest)]
    bias = rest.pop(0) if rest and isinstance(out, Tensor) and _is_bias(rest[0], out) else None
    normed = rest.pop() if rest and isinstance(rest[-1], Tensor) and rest[-1].shape == x.shape else None
    fits = isinstance(out, Tensor) and not rest and (normed is not None or not needs_normed)
    expected = _WITH_NORMED if needs_normed else "out or (out, [bias], [norm output])"
    _checks.require(fits, layer, f"the result of {name}", expected, shapes)
    return Results(out, bias if bias is not None and len(bias) else None, normed)


def biased(results: Results) -> Tensor:
    return results.out if results.bias is None else results.out + results.bias.to(results.out.dtype)


def _sums_itself(part: nn.Module) -> bool:
    return isinstance(part, Module) and part._split is not None and part.sequence_parallel


def call_on_share(norm: nn.Module, x: Tensor, group: Group | None) -> Tensor:
    """Calls a norm that all ranks of `group` have on this rank's share of the tokens or heads."""
    summed: dict[str, Tensor] = {}
    if group is not None and isinstance(norm, nn.Module) and not any(map(_sums_itself, norm.modules())):
        summed = sum_gradients(group, dict(norm.named_parameters()))
    normed: Tensor = functional_call(norm, summed, (x,)) if summed else norm(x)
    return normed


def ranks_of(attention: nn.Module, built: DotProductAttention, sequence_parallel: bool) -> Parallelism:
    """How a layer's tokens and heads are split. `built` answers for a replacement that has nothing of Octavo's."""
    ranks = Parallelism()
    for part in built, *attention.modules():
        if isinstance(part, Module) and part._split is not None:
            ranks.tensor, ranks.sequence_parallel = part._split.group, sequence_parallel
        if isinstance(part, DotProductAttention):
            ranks.context = part._context or ranks.context
    return ranks


def check_replacement(
    layer: nn.Module, name: str, core: DotProductAttention, built: DotProductAttention, settings: Sequence[str]
) -> None:
    """`core` attends for the part `name` in place of `built`, by whose `settings` the layer prepares its calls."""
    for setting in settings:
        own, wanted = getattr(core, setting), getattr(built, setting)
        if own != wanted:
            _checks.require(False, layer, f"the {setting} of {name}", f"{wanted!r}, as the layer was built", own)
    for setting in "softcap", "softmax_scale":  # unlike a window, these cannot be handed on with the call
        own, wanted = getattr(core, setting), getattr(built, setting)
        if wanted not in (None, own):
            expected = f"{wanted}, the layer's; give both the same, or the layer None"
            _checks.require(False, layer, f"the {setting} of {name}", expected, own)
    if built._context is not None and core._context is None:
        expected = "the layer's; call set_context_parallel_group after replacing it"
        _checks.require(False, layer, f"the cp_group of {name}", expected, None)


class Padding:
    """Clears what `ClearPadding` would clear around an attention, in native calls of their own."""

    def __init__(
        self, core: DotProductAttention, x: Tensor, layout: str, call: AttentionCall, ranks: Parallelism
    ) -> None:
        if call.masking.cache is not None:
            core._check_cache(call.masking.cache)
        request = Request("clear_padding", "x", x)
        core._add_masks(request, "", layout, call.masking, call.lengths)
        self._masks = {name: tensor for name, tensor in request.inputs.items() if name != "x"}
        self._layout, self._cache, self._ranks = layout, call.masking.cache, ranks

    def cleared(self, x: Tensor, kind: str = "clear_padding") -> Tensor:
        if native.watch.exporter is not None:  # it takes masks only in an attention
            return x
        tokens = "encoder_output" if kind == "clear_key_padding" else "x"
        found = Request(kind, tokens, x)
        found.inputs.update(self._masks)
        found.parallelism = self._ranks
        if kind == "clear_query_padding":
            blocks = clear_own(found, "", (), tokens, self._layout, by_mask=False)
        else:
            blocks = clear_unseen(found, "", (), tokens, self._layout, self._cache)
        inputs = {name: each for name, each in found.inputs.items() if name != tokens and name not in self._masks}
        if self._cache is None and not self._ranks.splits_tokens() and (masks := self._masks_of(kind)):
            blocks += (ClearPadding((), "", kind),)
            inputs.update(masks)
        if not blocks:
            return x
        request = Request(kind, "x", x)
        request.inputs.update(inputs)
        return run(request, Sequential(blocks, self._layout, kind))[0]

    def _masks_of(self, kind: str) -> dict[str, Tensor]:
        """Those that the block reads, since the core refuses any other."""
        of_keys = kind == "clear_key_padding" and ("cu_seqlens_kv" in self._masks or "padding_kv" in self._masks)
        side = "kv" if of_keys else "q"
        names = [f"cu_seqlens_{side}", f"cu_seqlens_{side}_padded", f"padding_{side}"]
        if kind != "clear_query_padding" and self._layout != "thd":
            names.append("attention_mask")
        return {name: self._masks[name] for name in names if name in self._masks}
