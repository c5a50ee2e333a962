"""The transformer layer. The core plans its description as one call, or `_Segments` interprets it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from octavo import _checks
from octavo._spec import blocks
from octavo._spec.blocks import Block, Blocks
from octavo._spec.layers import Branch, transformer_layer
from octavo.jax import _blocks, _masks, _padding
from octavo.jax._blocks import Mlp, Norm, Tokens
from octavo.jax._multihead import Multihead
from octavo.jax._placement import Placement
from octavo.jax._request import Output

_CROSS, _OUTPUT = "cross", "output"


def drop(x: Array, rate: float, key: Array | None, shared_axes: Sequence[int] = ()) -> Array:
    """Dropout with one draw along each of `shared_axes`."""
    if rate == 0 or key is None:
        return x
    shape = list(x.shape)
    for axis in shared_axes:
        shape[axis] = 1
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape), x / (1 - rate or 1), 0)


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

    def describe(self) -> Blocks:
        return transformer_layer(
            self.attention.describe(),
            self.mlp.describe(),
            cross_attention=self.cross.describe(_CROSS) if self.cross else None,
            output_norm=self.output_norm.describe(_OUTPUT) if self.output_norm else None,
            dropout=float(self.dropout),
            drop_path=float(self.drop_path),
            normed_residual=self.normed_residual,
        )

    def __call__(self, x: Array, memory: Array | None, tokens: Tokens) -> Array:
        _checks.require(x.ndim == 3, "TransformerLayer", "inputs", "of three axes", x.shape)
        description = self.describe()
        placement = Placement(x, self.mlp.fc1.kernel)
        split = tokens.split(placement, x)
        attentions = [self.attention, *([self.cross] if self.cross else [])]
        linears = [self.mlp.fc1, self.mlp.fc2, *(linear for part in attentions for linear in part.linears())]
        fuses = all(part.can_fuse(placement, split, tokens) for part in attentions)
        fuses &= _blocks.can_fuse(linears, any(split)) and not self.mlp.features(placement, split)
        if not fuses or self.mlp.between or (self.dropout and self.shared_axes):
            return _Segments(self, memory, tokens).run(description, x)

        request = _blocks.start("transformer_layer", placement, x)
        request.add("x", x, split)
        request.add_seed(self.key)
        self.attention.add_to(request, "", x, None, split, tokens)
        if self.cross:
            self.cross.add_to(request, _CROSS, x, memory, split, tokens)
        self.mlp.add_to(request, split)
        if self.output_norm:
            self.output_norm.add_to(request, _OUTPUT)
        y = _blocks.run(request, description, Output("y", x.shape, tuple(split)), layout=tokens.layout)["y"]
        return _masks.spoil_if_inverted(y, *(part.scores.mask for part in attentions))


class _Segments:
    """Runs a layer's blocks one by one, except that each branch runs whole, in as few calls as its sharding allows."""

    def __init__(self, layer: Layer, memory: Array | None, tokens: Tokens) -> None:
        self._layer, self._memory, self._tokens = layer, memory, tokens
        self._sites = itertools.count()
        self._norms = {_OUTPUT: layer.output_norm}
        self._branches: dict[Blocks, Multihead | Mlp] = {}
        parts: list[tuple[Multihead | Mlp, Branch]] = [(part, part.describe()) for part in (layer.attention, layer.mlp)]
        if layer.cross:
            parts.append((layer.cross, layer.cross.describe(_CROSS)))
        for part, branch in parts:
            self._branches[branch.body] = part._replace(norm=None)
            if branch.norm is not None:
                self._branches[branch.blocks()] = part
                self._norms[branch.norm.name] = part.norm

    def run(self, description: Blocks, x: Array) -> Array:
        while description:
            branch = next((known for known in self._branches if description[: len(known)] == known), ())
            x = self._run_branch(self._branches[branch], x) if branch else self._run_block(description[0], x)
            description = description[len(branch) or 1 :]
        return x

    def _run_branch(self, part: Multihead | Mlp, x: Array) -> Array:
        if isinstance(part, Mlp):
            return part(x, self._tokens)[0]
        return part(x, self._memory if part.of_memory else None, self._tokens, clears=False)[0]

    def _run_block(self, block: Block, x: Array) -> Array:
        layer, tokens = self._layer, self._tokens
        match block:
            case blocks.Residual():
                return self.run(block.branch, x) + x
            case blocks.Sum():
                first, *others = (self.run(branch, x) for branch in block.branches)
                return sum(others, first)
            case blocks.Dropout():
                return drop(x, block.rate, self._next_key(), layer.shared_axes)
            case blocks.DropPath():
                return drop(x, block.drop_path, self._next_key(), (0 if tokens.sequence_first else 1, 2))
            case blocks.ClearPadding(name="", kind="clear_padding"):
                padded = layer.attention.padding(x, None, tokens)
                return _padding.clear_gradient(self.run(block.branch, _padding.clear_input(x, padded)), padded)
            case blocks.Norm() if norm := self._norms.get(block.name):
                return _blocks.normalize(x, norm, tokens)
        raise NotImplementedError(f"TransformerLayer: Octavo cannot run {block} in segments")

    def _next_key(self) -> Array:
        assert self._layer.key is not None
        return jax.random.fold_in(self._layer.key, next(self._sites))
