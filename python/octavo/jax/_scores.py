"""Attention and rotary embeddings as native calls."""

from enum import Enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo._spec import attention
from octavo._spec.blocks import within
from octavo._spec.masks import window_bounds
from octavo._spec.ops import DotProductAttention, Rope
from octavo.jax import _autocast, _blocks, _masks
from octavo.jax._context import Context, GatheringKeys, TradingHeads
from octavo.jax._orders import ReorderStrategy
from octavo.jax._placement import BATCH, HEAD, SEQUENCE_CP, Names, Placement, without
from octavo.jax._request import Output, Request
from octavo.jax._sequences import SequenceDescriptor, call_with_lengths


class AttnBiasType(Enum):
    """Where attention adds its bias. A member's value, a string, may stand in its place.

    Attributes:
        NO_BIAS: There is no bias.
        PRE_SCALE_BIAS: The scores are `(q k^T + bias) * scale`.
        POST_SCALE_BIAS: The scores are `q k^T * scale + bias`.
    """

    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnMaskType(Enum):
    """Which keys j a query i sees. A member's value, a string, may stand in its place.

    A mask or a `SequenceDescriptor` hides further keys under every type. In `fused_attn` the padding types need one.

    Attributes:
        NO_MASK: All keys.
        PADDING_MASK: All that are not padding.
        CAUSAL_MASK: Those with `j <= i`.
        PADDING_CAUSAL_MASK: Those with `j <= i` that are not padding.
        CAUSAL_BOTTOM_RIGHT_MASK: Those with `j <= i + keys - queries`, so that the last query sees the last key.
        PADDING_CAUSAL_BOTTOM_RIGHT_MASK: The same, by each sequence's true lengths.
    """

    NO_MASK = "no_mask"
    PADDING_MASK = "padding"
    CAUSAL_MASK = "causal"
    PADDING_CAUSAL_MASK = "padding_causal"
    CAUSAL_BOTTOM_RIGHT_MASK = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = "padding_causal_bottom_right"


class AttnSoftmaxType(Enum):
    """What the denominator of attention's softmax holds besides the keys. A member's value may stand in its place.

    Attributes:
        VANILLA_SOFTMAX: Nothing.
        OFF_BY_ONE_SOFTMAX: The number 1.
        LEARNABLE_SOFTMAX: `exp(softmax_offset[head])`.
    """

    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"


def word(argument: str, given: Enum | str, kind: type[Enum]) -> str:
    """The value of a member, which may also be given in any of Transformer Engine's spellings."""
    text = str(given.value if isinstance(given, Enum) else given).lower().replace("-", "_").replace(",", "_")
    text = text.replace("causal_padding", "padding_causal")
    return _checks.one_of("attention", argument, text, [member.value for member in kind])


class Scores(NamedTuple):
    """All that shapes attention's weights, besides the queries and keys."""

    scale: float
    mask_type: str
    window: tuple[int, int] | None = None
    lengths: SequenceDescriptor | None = None
    mask: _masks.Mask | None = None
    bias: Array | None = None
    bias_type: str = "no_bias"
    softmax_type: str = "vanilla"
    softmax_offset: Array | None = None
    dropout: float = 0.0
    key: Array | None = None
    segments: int | None = None  # the most that a row holds, if rows are packed
    softcap: float | None = None

    def hiding(self, owner: object, argument: str, given: Array | SequenceDescriptor | None) -> "Scores":
        """With lengths or a mask, which hide keys beside those that the mask type hides."""
        if given is None:
            return self
        is_lengths = isinstance(given, SequenceDescriptor)
        is_first = (self.lengths if is_lengths else self.mask) is None
        _checks.require(is_first, owner, argument, "None beside another of its kind", type(given).__name__)
        if isinstance(given, SequenceDescriptor):
            return self._replace(lengths=given)
        return self._replace(mask=_masks.read(owner, argument, given))

    def describe(self) -> attention.Scores:
        for name, value, wanted in (
            ("bias", self.bias, self.bias_type != "no_bias"),
            ("softmax_offset", self.softmax_offset, self.softmax_type == "learnable"),
        ):
            kind = self.bias_type if name == "bias" else self.softmax_type
            if (value is not None) != wanted:
                raise ValueError(f"attention: {name} must be {'given' if wanted else 'None'} for the type {kind}")
        left, right = window_bounds("attention", self.mask_type, self.window)
        fits = self.window is None or self.window[1] <= 0 or "causal" not in self.mask_type
        _checks.require(fits, "attention", "window_size", "(left, 0) if causal", self.window)
        return attention.Scores(
            left,
            right,
            bottom_right="bottom_right" in self.mask_type,
            softmax_scale=float(self.scale),
            attention_dropout=_checks.rate("attention", "the dropout rate", self.dropout),
            pre_scale_bias=self.bias_type == "pre_scale_bias",
            off_by_one=self.softmax_type == "off_by_one",
            softcap=attention.checked_softcap("attention", self.softcap),
        )

    def add_to(self, request: Request, block: str, shapes: list[tuple[int, int]], batch: Names, heads: Names) -> None:
        """`shapes` are [batch, length] of the queries and of the keys."""
        if self.dropout:
            _checks.require(self.key is not None, "attention", "seed", "a key, since there is dropout", None)
            request.add_seed(self.key)
        for name, term in ("attention_mask", self.mask.hidden if self.mask else None), ("attention_bias", self.bias):
            if term is not None:
                term = jnp.expand_dims(term, range(4 - term.ndim))
                request.add(within(block, name), term, [batch * (term.shape[0] > 1), heads * (term.shape[1] > 1)])
        if self.softmax_offset is not None:
            request.add(within(block, "softmax_offset"), self.softmax_offset.ravel(), [heads])
        if self.lengths is not None:
            request.local = call_with_lengths
            for name, array in self.lengths._inputs(shapes, self.segments).items():
                request.add(within(block, name), array, [batch])


def line_shape(x: Array, sequence_first: bool) -> tuple[int, int]:
    """Batch and length."""
    return (x.shape[1], x.shape[0]) if sequence_first else (x.shape[0], x.shape[1])


def _split_heads(
    placement: Placement, q: Array, groups: int, sequence_first: bool, context: Context | None = None
) -> tuple[Names, Names, list[Names]]:
    """Without a context of its own, a call takes whole sequences, so the devices of `cp_resource` share its heads."""
    tokens = (context.axis,) if context and context.axis in placement.free else ()
    batch = without(placement.of(q, int(sequence_first), BATCH), tokens)
    heads = without(placement.of(q, 2, HEAD if context else (HEAD, SEQUENCE_CP), groups), batch + tokens)
    return batch, heads, [tokens, batch, heads] if sequence_first else [batch, tokens, heads]


def _in_context(
    context: Context, placement: Placement, scores: Scores, shapes: list[tuple[int, int]], groups: int
) -> tuple[Scores, tuple[int, int], TradingHeads | GatheringKeys]:
    """The scores and the shape of whole rows, and the exchange. `groups` counts one device's heads of keys."""
    owner, (batch, length) = "attention with context parallelism", shapes[0]
    _checks.not_yet(owner, bias=scores.bias, mask=scores.mask)
    _checks.require(shapes[0] == shapes[1], owner, "the keys' batch and length", f"{shapes[0]}", shapes[1])
    length *= 1 if context.axis in placement.free else context.devices
    unit = context.devices * (2 if context.order is ReorderStrategy.DualChunkSwap else 1)
    _checks.require(length % unit == 0, owner, "the length of the sequence", f"a multiple of {unit}", length)
    if scores.lengths is not None:
        scores = scores._replace(lengths=context.whole(scores.lengths, placement))
    if context.strategy == "default" and groups % context.devices == 0:
        return scores, (batch, length), TradingHeads(context)

    described = scores.describe()
    causal = described.window_right == 0
    for refused, what in (
        (not causal and max(described.window_left, described.window_right) >= 0, "a window that is not causal"),
        (context.order is ReorderStrategy.Striped, "packed sequences that are load-balanced"),
        (scores.lengths and scores.lengths._side_count() > 1, "separate lengths for queries and keys"),
    ):
        if refused:
            raise NotImplementedError(
                f"{owner}: gathering the keys does not support {what}. Use the context_parallel_strategy DEFAULT, with "
                f"heads of keys in a multiple of {context.devices} (each device has {groups})."
            )
    if causal:
        lengths = scores.lengths or SequenceDescriptor.from_seqlens(jnp.full(batch, length))
        scores = scores._replace(mask_type="padding_causal_bottom_right", lengths=lengths)
    return scores, (batch, length), GatheringKeys(context, causal)


def attend(
    q: Array,
    k: Array,
    v: Array,
    scores: Scores,
    sequence_first: bool = False,
    name: str = "context",
    context: Context | None = None,
) -> Array:
    """Heads are [batch, sequence, heads, size], or sequence first, and so is the result."""
    shapes = [x.shape for x in (q, k, v)]
    _checks.require({q.ndim, k.ndim, v.ndim} == {4}, "attention", "q, k and v", "of four axes each", shapes)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"attention: q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    placement = Placement(q, k)
    if context is None:
        placement.require_whole_sequences()
    batch, heads, split = _split_heads(placement, q, k.shape[2], sequence_first, context)
    request = _blocks.start("attention", placement, q)
    request.saved_names = request.output_names = (name,)
    for port, x in zip("qkv", (q, k, v), strict=True):
        request.add(port, x, split)
    if (settings := _autocast.scope.get().settings) and (settings := settings.of_attention()):
        request.recipe = settings.recipe
    lines, exchange = [line_shape(x, sequence_first) for x in (q, k)], None
    if context:
        scores, whole, exchange = _in_context(context, placement, scores, lines, k.shape[2] // placement.size(heads))
        lines = [whole, whole]
    spec = DotProductAttention("thd" if scores.segments else _blocks.Tokens(sequence_first).layout, scores.describe())
    scores.add_to(request, "", lines, batch, heads)
    request.local = exchange or request.local
    y = request.run(spec, Output("y", (*q.shape[:3], v.shape[3]), tuple(split)))["y"]
    return _masks.spoil_if_inverted(y, scores.mask)


def rotate(x: Array, angles: Array, interleaved: bool, groups: int, sequence_first: bool) -> Array:
    placement = Placement(x)
    split = _split_heads(placement, x, groups, sequence_first)[2]
    request = _blocks.start("rope", placement, x)
    request.add("x", x, split)
    request.add("angles", angles)
    spec = Rope(_blocks.Tokens(sequence_first).layout, interleaved)
    return request.run(spec, Output("y", x.shape, tuple(split)))["y"]
