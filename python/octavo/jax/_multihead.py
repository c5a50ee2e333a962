"""Multi-head attention: one native call, or segments where `_blocks` says so."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from octavo._spec import blocks
from octavo._spec.blocks import ClearPadding, within
from octavo._spec.layers import Branch
from octavo.jax import _blocks, _masks, _padding
from octavo.jax._blocks import Linear, Norm, Tokens
from octavo.jax._placement import BATCH, HEAD, SEQUENCE_CP, W_FSDP, W_TP, Names, Placement
from octavo.jax._request import Output, Request
from octavo.jax._scores import Scores, attend, line_shape, rotate


def _pieces(array: Array, axis: int) -> Sequence[Array]:
    """The arrays that are stacked on the last axis but one, if that is `axis`."""
    return jnp.unstack(array, axis=axis) if array.ndim == axis + 2 else [array]


def _joined(linears: Sequence[Linear], shards: int) -> Linear:
    """One layer for several, with a kernel [hidden, shards, width] in which each shard holds its part of each."""

    def join(arrays: Sequence[Array], axis: int) -> Array:
        if len(arrays) > 1 or shards > 1:
            arrays = [piece for array in arrays for piece in _pieces(array, axis)]
        # On explicit mesh axes, one reshape cannot both merge axes and make new ones.
        flat = [array.reshape(*array.shape[:axis], -1) for array in arrays]
        return jnp.concatenate([array.reshape(*array.shape[:axis], shards, -1) for array in flat], axis=-1)

    biases = [linear.bias for linear in linears if linear.bias is not None]
    kernel = join([linear.kernel for linear in linears], 1)
    return Linear(kernel, join(biases, 0) if biases else None, linears[0].quantizers, (W_FSDP, W_TP, None))


def _line_shapes(x: Array, memory: Array | None, tokens: Tokens) -> list[tuple[int, int]]:
    """[batch, length] of the queries and of the keys."""
    return [line_shape(array, tokens.sequence_first) for array in (x, x if memory is None else memory)]


def _by_tokens(heads: Array, sequence_first: bool) -> Array:
    """Attention splits heads over `cp_resource`. Unless it is stopped here, XLA spreads that to the projections."""
    placement = Placement(heads)
    tokens = (SEQUENCE_CP, BATCH) if sequence_first else (BATCH, SEQUENCE_CP)
    return placement.constrain(heads, (*tokens, HEAD, None)) if placement.resolve(SEQUENCE_CP) else heads


class Multihead(NamedTuple):
    norm: Norm | None
    of_input: list[Linear]  # together they give q, or in self attention q, k and v
    of_memory: list[Linear]  # k and v in cross attention
    out: Linear
    heads: int
    groups: int
    head_size: int
    scores: Scores
    angles: Callable[[int], Array] | None = None  # of a number of tokens
    interleaved: bool = False
    remember: Callable[[Array, Array], tuple[Array, Array]] | None = None  # gives the keys and values so far
    start: Array | int = 0  # the position of the first token among those

    def linears(self) -> list[Linear]:
        """Those whose recipes and adapters matter."""
        parts = [*self.of_input, *self.of_memory]
        return [
            self.out,
            *(part._replace(quantizers=self.out.quantizers) for part in parts),
            parts[0],
            *self.of_memory[:1],
        ]

    def head_split(self, placement: Placement) -> Names:
        return placement.of(self.of_input[0].kernel, -1, HEAD, self.groups)

    def can_fuse(self, placement: Placement, split: Sequence[Names], tokens: Tokens) -> bool:
        whole = not split[0 if tokens.sequence_first else 1] and not self.head_split(placement)
        return whole and self.remember is None and _blocks.can_fuse(self.linears(), any(split))

    def describe(self, name: str = "") -> Branch:
        first, key_value = within(name, "query" if self.of_memory else "qkv"), None
        if self.of_memory:
            key_value = (ClearPadding((blocks.Linear(within(name, "key_value")),), name, "clear_key_padding"),)
        sizes = self.heads, self.groups, self.head_size
        attention = blocks.Attention(
            *sizes, self.scores.describe(), name, rope_interleaved=self.interleaved, key_value=key_value
        )
        body = blocks.Linear(first), attention, blocks.Linear(within(name, "proj"))
        return Branch(self.norm.describe(first) if self.norm else None, body)

    def add_to(
        self, request: Request, name: str, x: Array, memory: Array | None, split: list[Names], tokens: Tokens
    ) -> None:
        def add(layer: str, linear: Linear) -> None:
            linear.add_to(request, within(name, layer), (), linear.split(request.placement, split)[1])

        request.placement.require_whole_sequences()
        shapes = _line_shapes(x, memory, tokens)
        self.scores.add_to(request, name, shapes, sum(split, ()), ())
        first = "query" if self.of_memory else "qkv"
        add(first, _joined(self.of_input, 1))
        add("proj", self.out)
        if self.of_memory:
            add("key_value", _joined(self.of_memory, 1))
            request.add("encoder_output", memory, split)
        if self.norm:
            self.norm.add_to(request, within(name, first))
        if self.angles:
            request.add(within(name, "query_angles"), self.angles(max(length for _, length in shapes)))

    def padding(self, x: Array, memory: Array | None, tokens: Tokens, of_memory: bool = False) -> Array | None:
        """Which tokens of `x`, or of the memory, are past their sequence's end or hidden from every query."""
        shapes, padded = _line_shapes(x, memory, tokens), None
        count, mask = shapes[of_memory][1], self.scores.mask
        if self.scores.lengths is not None:
            lengths = self.scores.lengths._inputs(shapes, None)
            own = lengths["lengths_kv" if of_memory and "lengths_kv" in lengths else "lengths_q"]
            padded = jnp.arange(count)[None] >= own
        are_keys = of_memory or memory is None
        if are_keys and mask is not None and mask.hidden.shape[1:3] == (1, 1) and mask.hidden.shape[3] >= count:
            hidden = lax.dynamic_slice_in_dim(jnp.squeeze(mask.hidden, (1, 2)), self.start, count, 1)
            padded = hidden if padded is None else padded | hidden
        return padded.T if padded is not None and tokens.sequence_first else padded

    def as_self_attention_if_equal(self, x: Array, memory: Array, tokens: Tokens) -> tuple[Array, Array]:
        """Inputs for cross attention that make it self attention, whose keys see the norm, if their values are equal.

        An array that is passed twice through `jit` arrives as two, and only the running program can tell.
        """
        if self.norm is None or (x.shape, x.dtype) != (memory.shape, memory.dtype):
            return x, memory
        memory = Placement(x).like(memory, x)
        equal = ((x == memory) | (jnp.isnan(x) & jnp.isnan(memory))).all()
        padded = self.padding(x, None, tokens)
        x = _padding.clear_input(x, None if padded is None else padded & equal)
        normed = _blocks.normalize(jnp.where(equal, x, 0), self.norm, tokens)
        return x, jnp.where(equal, Placement(x).like(normed, x), memory)

    def __call__(
        self, x: Array, memory: Array | None, tokens: Tokens, return_normed: bool = False, clears: bool = True
    ) -> tuple[Array, Array | None]:
        """Without `clears`, the padding of `x` is left to the layer around it."""
        placement = Placement(x, self.out.kernel)
        split = tokens.split(placement, x)
        return_normed = return_normed and self.norm is not None
        if not self.can_fuse(placement, split, tokens):
            padded = self.padding(x, memory, tokens) if clears else None
            shards = placement.size(self.head_split(placement))
            y, normed = self._in_segments(_padding.clear_input(x, padded), memory, tokens, return_normed, shards)
            return _padding.clear_gradient(y, padded), normed
        description = self.describe().blocks(return_normed)
        if clears:
            description = (
                ClearPadding(description, kind="clear_padding" if memory is None else "clear_query_padding"),
            )
        request = _blocks.start("multihead_attention", placement, x)
        request.add("x", x, split)
        self.add_to(request, "", x, memory, split, tokens)
        outputs = [Output(name, x.shape, tuple(split)) for name in ("y", "normed")[: 1 + return_normed]]
        results = _blocks.run(request, description, *outputs, layout=tokens.layout)
        return _masks.spoil_if_inverted(results["y"], self.scores.mask), results.get("normed")

    def _project(
        self, x: Array, linears: list[Linear], tokens: Tokens, shards: int, norm: Norm | None, return_normed: bool
    ) -> tuple[list[Array], Array | None]:
        """Heads, [..., heads, size], for each of q, k and v that these layers give."""
        adapted = linears[0].adapter is not None
        y, normed = _blocks.project(x, _joined(linears, shards), tokens, norm, return_normed or adapted)
        widths = [piece.shape[-1] // shards for linear in linears for piece in _pieces(linear.kernel, 1)]
        parts = jnp.split(y, list(itertools.accumulate(widths[:-1])), axis=-1)
        if adapted:
            source = x if normed is None else normed
            extras = [piece for linear in linears if linear.adapter for piece in _pieces(linear.adapter(source), 2)]
            parts = [_blocks.add(part, extra.reshape(part.shape)) for part, extra in zip(parts, extras, strict=True)]
        heads = [part.reshape(*x.shape[:2], shards, -1, self.head_size) for part in parts]
        return [part.reshape(*x.shape[:2], -1, self.head_size) for part in heads], normed if return_normed else None

    def _in_segments(
        self, x: Array, memory: Array | None, tokens: Tokens, return_normed: bool, shards: int
    ) -> tuple[Array, Array | None]:
        heads, normed = self._project(x, self.of_input, tokens, shards, self.norm, return_normed)
        if memory is not None:
            memory = _padding.clear_input(memory.astype(x.dtype), self.padding(x, memory, tokens, of_memory=True))
            heads += self._project(memory, self.of_memory, tokens, shards, None, False)[0]
        first = tokens.sequence_first
        q, k, v = (_by_tokens(part, first) for part in heads)
        if self.angles:
            q, k = (
                rotate(z, self.angles(line_shape(z, first)[1]), self.interleaved, self.groups, first) for z in (q, k)
            )
        if self.remember:
            k, v = self.remember(k, v)
        context = _by_tokens(attend(q, k, v, self.scores, first), first).reshape(*x.shape[:2], -1)
        return _blocks.project(context, self.out, tokens)[0], normed
