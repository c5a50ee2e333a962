"""Multi-head attention and the transformer layer: one native call, or segments where `_blocks` says so."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo.jax import _blocks
from octavo.jax._blocks import Linear, Mlp, Norm, Tokens
from octavo.jax._placement import HEAD, W_FSDP, W_TP, Names, Placement
from octavo.jax._request import Output, Request
from octavo.jax._scores import Scores, attend, line_shape, rotate


def drop(x: Array, rate: float, key: Array | None, shared_axes: Sequence[int] = ()) -> Array:
    """Dropout with one draw along each of `shared_axes`."""
    if rate == 0 or key is None:
        return x
    shape = list(x.shape)
    for axis in shared_axes:
        shape[axis] = 1
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape), x / (1 - rate or 1), 0)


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

    def add_to(
        self, request: Request, prefix: str, x: Array, memory: Array | None, split: list[Names], tokens: Tokens
    ) -> None:
        def add(name: str, linear: Linear) -> None:
            linear.add_to(request, f"{prefix}{name}.", (), linear.split(request.placement, split)[1])

        shapes = [line_shape(array, tokens.sequence_first) for array in (x, x if memory is None else memory)]
        self.scores.add_to(request, prefix, shapes, sum(split, ()), ())
        first = "query" if self.of_memory else "qkv"
        add(first, _joined(self.of_input, 1))
        add("proj", self.out)
        if self.of_memory:
            add("key_value", _joined(self.of_memory, 1))
            request.add("encoder_output", memory, split)
        if self.norm:
            self.norm.add_to(request, f"{prefix}{first}.")
        if self.angles:
            request.add(prefix + "query_angles", self.angles(max(length for _, length in shapes)))
        request.add_options(layout="sbhd" if tokens.sequence_first else "bshd")
        request.add_options(prefix, heads=self.heads, groups=self.groups, head_size=self.head_size)
        request.add_options(prefix, rope_interleaved=self.interleaved)

    def __call__(
        self, x: Array, memory: Array | None, tokens: Tokens, return_normed: bool = False
    ) -> tuple[Array, Array | None]:
        placement = Placement(x, self.out.kernel)
        split = tokens.split(placement, x)
        return_normed = return_normed and self.norm is not None
        if not self.can_fuse(placement, split, tokens):
            return self._in_segments(x, memory, tokens, return_normed, placement.size(self.head_split(placement)))
        request = _blocks.start("multihead_attention", placement, x)
        request.add("x", x, split)
        self.add_to(request, "", x, memory, split, tokens)
        request.add_options(return_normed=return_normed)
        results = request.run(*(Output(name, x.shape, tuple(split)) for name in ("y", "normed")[: 1 + return_normed]))
        return results["y"], results.get("normed")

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
            heads += self._project(memory.astype(x.dtype), self.of_memory, tokens, shards, None, False)[0]
        q, k, v = heads
        first = tokens.sequence_first
        if self.angles:
            q, k = (
                rotate(z, self.angles(line_shape(z, first)[1]), self.interleaved, self.groups, first) for z in (q, k)
            )
        if self.remember:
            k, v = self.remember(k, v)
        context = attend(q, k, v, self.scores, first).reshape(*x.shape[:2], -1)
        return _blocks.project(context, self.out, tokens)[0], normed


class Layer(NamedTuple):
    attention: Multihead
    cross: Multihead | None
    mlp: Mlp
    output_norm: Norm | None
    normed_residual: bool
    dropout: float
    shared_axes: Sequence[int]  # of that dropout
    drop_path: float
    key: Array | None

    def __call__(self, x: Array, memory: Array | None, tokens: Tokens) -> Array:
        _checks.require(x.ndim == 3, "TransformerLayer", "inputs", "of three axes", x.shape)
        placement = Placement(x, self.mlp.fc1.kernel)
        split = tokens.split(placement, x)
        attentions = [self.attention, *([self.cross] if self.cross else [])]
        linears = [self.mlp.fc1, self.mlp.fc2, *(linear for part in attentions for linear in part.linears())]
        fuses = all(part.can_fuse(placement, split, tokens) for part in attentions)
        fuses &= _blocks.can_fuse(linears, any(split)) and not self.mlp.features(placement, split)
        if not fuses or self.mlp.between or (self.dropout and self.shared_axes):
            return self._in_segments(x, memory, tokens)

        request = _blocks.start("transformer_layer", placement, x)
        request.add("x", x, split)
        request.add_seed(self.key)
        request.add_options(hidden_dropout=self.dropout or None, drop_path=self.drop_path or None)
        request.add_options(normed_residual=self.normed_residual)
        self.attention.add_to(request, "", x, None, split, tokens)
        if self.cross:
            self.cross.add_to(request, "cross.", x, memory, split, tokens)
        self.mlp.add_to(request, split)
        if self.output_norm:
            self.output_norm.add_to(request, "output.")
        return request.run(Output("y", x.shape, tuple(split)))["y"]

    def _in_segments(self, x: Array, memory: Array | None, tokens: Tokens) -> Array:
        keys = (None if self.key is None else jax.random.fold_in(self.key, site) for site in itertools.count())

        def joined(x: Array, branch: tuple[Array, Array | None], drop_path: float) -> Array:
            y, normed = branch
            y = drop(y, self.dropout, next(keys), self.shared_axes)
            y = drop(y, drop_path, next(keys), (0 if tokens.sequence_first else 1, 2))
            return y + (x if normed is None else normed)

        x = joined(x, self.attention(x, None, tokens, self.normed_residual), self.drop_path)
        if self.cross:
            x = joined(x, self.cross(x, memory, tokens, self.normed_residual), 0)
        x = joined(x, self.mlp(x, tokens, self.normed_residual), self.drop_path)
        return _blocks.normalize(x, self.output_norm, tokens) if self.output_norm else x
