"""The decoder layer of Llama and the families like it in Hugging Face Transformers, in few native calls."""

from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo._spec.layers import Branch, residual
from octavo._spec.ops import Sequential
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._models import stock
from octavo.pytorch._models.choice import Choice
from octavo.pytorch._models.families import moe
from octavo.pytorch._models.families.batch import Batch
from octavo.pytorch._models.families.heads import (
    Core,
    count_heads,
    describe_heads,
    is_plainly_causal,
    scale_turned,
    scales_part_over_cache,
    softcap_of,
)
from octavo.pytorch._models.families.joining import Joining
from octavo.pytorch._models.families.parts import MlpParts, Parts, find_mlp, find_parts
from octavo.pytorch._models.families.rotation import rotation_of
from octavo.pytorch._models.known_families import Family, Half

_Found = TypeVar("_Found")
_Mlp = MlpParts | moe.MoeParts
# What a model passes to its layers that changes nothing in stock attention under SDPA.
IDLE_KEYWORDS = frozenset({
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "ignore_index",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
    "use_cache",
})  # fmt: skip


def are_idle(keywords: dict[str, Any], known: frozenset[str] = IDLE_KEYWORDS) -> bool:
    for name, value in keywords.items():
        if value is not None and name not in known and not (name == "is_causal" and value is True):
            return False
    return True


def _stream_dtype_is_native(x: Tensor) -> bool:
    """The core keeps the residual stream in the dtype that it computes in."""
    return not torch.is_autocast_enabled(x.device.type) or torch.get_autocast_dtype(x.device.type) == x.dtype


def _may_fuse(x: Any) -> bool:
    """A native call rounds its input before the norm, and a wider stream may exceed the range of FP16."""
    if not stock.is_plain(x) or stock.is_intercepted():
        return False
    return _stream_dtype_is_native(x) or torch.get_autocast_dtype(x.device.type) != torch.float16


def _normalizes_heads(attention: Any) -> bool:
    family = stock.family_of(attention)
    return bool(family.qk_norm and (family.qk_norm_switch is None or getattr(attention, family.qk_norm_switch)))


def _count_heads(attention: Any, parts: Parts) -> tuple[int, int] | None:
    return count_heads(attention, [weight.shape[0] for weight in parts.projections["qkv"].weights])


class FusedLayer(Joining):
    """Its two scaling states are those of the joined weights: QKV, and the gate with the up projection."""

    _gemms = 2
    self_attn: Any
    mlp: Any
    _rotation_scale: float | None = None  # of the last call that looked

    @property
    def _family(self) -> Family:
        assert self._original.family is not None
        return self._original.family

    @property
    def _head_size(self) -> int:
        return int(self.self_attn.head_dim)

    @property
    def _rope_size(self) -> int:
        """The channels of a head that the rotation is applied to."""
        return self._head_size

    @cached_property
    def _choices(self) -> dict[str, Choice]:
        return {"attention": Choice(), "mlp": Choice(), "logits": Choice()}

    def _as_at_first(self, half: str, parts: _Found | None) -> _Found | None:
        return parts if torch.compiler.is_compiling() else self._choices[half].as_at_first(parts)

    def _shows_logits(self) -> bool:
        """Whether its router's logits are collected. Under `torch.compile` the collector's hook keeps it unfused."""
        if self._family.mixture is None or torch.compiler.is_compiling():
            return False
        return self._choices["logits"].make(moe.collects_logits).yes

    def _around(self, half: Half, first: str, last: str) -> tuple[dict[str, Any], Any]:
        """The norms of a half, by the names of the projections beside them, and its dropout."""
        places = {first: half.norm_before, last: half.norm_after}
        norms = {name: getattr(self, norm) for name, norm in places.items() if norm}
        return norms, getattr(self, half.dropout) if half.dropout else None

    def _attention_parts(self, x: Tensor) -> Parts | None:
        attention = self.self_attn
        if stock.role_of(attention) != "attention":
            return None
        norms, dropout = self._around(self._family.attention, "qkv", "proj")
        if _normalizes_heads(attention):
            norms = {"q_norm": attention.q_norm, "k_norm": attention.k_norm} | norms
        linears = {"qkv": [getattr(attention, name) for name in stock.family_of(attention).qkv]}
        found = find_parts(x, norms, linears | {"proj": [attention.o_proj]}, dropout, self._recipe, self._scaling[0])
        return None if found is None or _count_heads(attention, found) is None else found

    def _mlp_parts(self, x: Tensor) -> _Mlp | None:
        mlp, family = self.mlp, self._family
        if not isinstance(mlp, moe.FusedMoe):
            return find_mlp(x, mlp, *self._around(family.mlp, "fc1", "fc2"), self._recipe, self._scaling[1])
        if stock.role_of(mlp) != "moe" or mlp._mixture != family.mixture or mlp._recipe is not self._recipe:
            return None
        norm = find_parts(x, self._around(family.mlp, moe.NAME, "")[0], {}, None, self._recipe, self._scaling[1])
        parts = None if norm is None else mlp._parts(x)
        return None if parts is None else moe.MoeParts(parts.router, parts.mlps, parts.shared, norm)

    def _describe_attention(self, request: Request, parts: Parts, core: Core) -> Branch:
        norms, counts = parts.add_norms(request), _count_heads(self.self_attn, parts)
        assert counts is not None
        return parts.branch(request, norms, (describe_heads(request, self, core, counts, norms),))

    def _from_attention(self, x: Tensor, attention: Parts, core: Core) -> Tensor:
        """No padding needs clearing: what a fused stack adds to a batch is zeros."""
        mlp, shows_logits = self._as_at_first("mlp", self._mlp_parts(x)), self._shows_logits()
        if mlp is None or not _stream_dtype_is_native(x):
            request = Request("multihead_attention", "x", x)
            blocks = self._describe_attention(request, attention, core).blocks()
            return self._from_mlp(x + self._run(request, blocks, core.layout)[0], mlp, shows_logits, core.batch)
        request = Request("transformer_layer", "x", x)
        first = residual(self._describe_attention(request, attention, core))
        if shows_logits and isinstance(mlp, moe.MoeParts):
            return self._from_mlp(self._run(request, first, core.layout)[0], mlp, True, core.batch)
        return self._run(request, first + residual(mlp.describe(request)), core.layout)[0]

    def _through(self, x: Tensor, *names: str | None) -> Tensor:
        """Calls these modules in turn, as the original does."""
        for name in names:
            x = x if name is None else getattr(self, name)(x)
        return x

    def _mlp_piece_by_piece(self, x: Tensor, batch: Batch | None) -> Tensor:
        """With `batch` the block gets all of its places, for the logits of its own router to have a row for each."""
        half, mixture = self._family.mlp, self._family.mixture
        normed = self._through(x, half.norm_before)
        is_flat = mixture is not None and batch is None and x.dim() == 2  # most blocks of experts need three axes
        y = self.mlp(normed[None] if is_flat else normed if batch is None else batch.unpack(normed))
        y = y[0] if mixture and mixture.gives_probs else y
        y = y[0] if is_flat else y
        return self._through(y if batch is None else batch.pack(y), half.norm_after, half.dropout)

    def _from_mlp(self, x: Tensor, mlp: _Mlp | None, shows_logits: bool, batch: Batch | None) -> Tensor:
        if mlp is None:
            return x + self._mlp_piece_by_piece(x, batch)
        given = x
        if shows_logits and isinstance(mlp, moe.MoeParts):
            given = self._through(x, self._family.mlp.norm_before)
            mlp = mlp.showing_logits(given, batch)
        request = Request("mlp", "x", given)
        return x + self._run(request, mlp.describe(request).blocks())[0]

    def _after_attention(self, x: Tensor, attended: Tensor, batch: Batch | None = None) -> Tensor:
        x = x + self._through(attended, self._family.attention.norm_after, self._family.attention.dropout)
        mlp = self._as_at_first("mlp", self._mlp_parts(x) if _may_fuse(x) else None)
        return self._from_mlp(x, mlp, self._shows_logits(), batch)

    def _attend_piece_by_piece(self, x: Tensor, core: Core) -> Tensor:
        """What the attention module gives, with its projections and norms called as they are."""
        attention = self.self_attn
        family = stock.family_of(attention)
        projected = [getattr(attention, name)(x) for name in family.qkv]
        if _normalizes_heads(attention):
            width = attention.head_dim if family.qk_norm == "each head" else -1
            for place, norm in enumerate((attention.q_norm, attention.k_norm)):
                projected[place] = norm(projected[place].unflatten(-1, (-1 if width > 0 else 1, width))).flatten(-2)
        features = [each.shape[-1] for each in projected]
        counts = count_heads(attention, features)
        if counts is None:
            raise ValueError(f"{type(attention).__name__}: its heads do not fit projections of widths {features}")
        qkv = torch.cat(projected, -1)
        if scales_part_over_cache(core, attention.head_dim):
            core = scale_turned(qkv.unflatten(-1, (-1, attention.head_dim)), sum(counts), core)
        request = Request("attention", "x", qkv)
        spec = Sequential((describe_heads(request, self, core, counts, {}),), core.layout, request.label)
        attended: Tensor = attention.o_proj(run(request, spec)[0])
        return attended

    def _fuses_over_cache(self, core: Core) -> bool:
        return not scales_part_over_cache(core, self._head_size)

    def _over(self, x: Tensor, core: Core) -> Tensor:
        """The layer on tokens that only `core` can tell apart. The caller has seen that every part is stock."""
        may_fuse = _may_fuse(x) and (core.cache is None or self._fuses_over_cache(core))
        parts = self._as_at_first("attention", self._attention_parts(x) if may_fuse else None)
        if parts is not None:
            return self._from_attention(x, parts, core)
        normed = self._through(x, self._family.attention.norm_before)
        return self._after_attention(x, self._attend_piece_by_piece(normed, core), core.batch)

    def _causal_core(self, x: Tensor, keywords: dict[str, Any]) -> Core | None:
        """Under SDPA no mask means causal. Other implementations find packed sequences in other arguments."""
        attention = self.self_attn
        if torch.compiler.is_compiling() or not are_idle(keywords):
            return None
        if x.dim() != 3 or stock.role_of(attention) != "attention" or not is_plainly_causal(attention):
            return None
        if stock.attention_kind(attention) != "sdpa" or not softcap_of(attention, "sdpa")[0]:
            return None
        family, embeddings = stock.family_of(attention), keywords.get("position_embeddings")
        if family.sinks:  # which SDPA does not have
            return None
        rotation = rotation_of(embeddings, x.shape[1], self._rope_size, family.partial_rope, self._rotation_scale)
        vars(self)["_rotation_scale"] = None if rotation is None else rotation.scale
        return None if rotation is None else Core("bshd", rotation.paired(family.rope_interleaved))

    def forward(self, hidden_states: Tensor, *arguments: Any, octavo_core: Core | None = None, **keywords: Any) -> Any:
        """`octavo_core` comes from a fused stack, in place of a mask and position embeddings."""
        x = hidden_states
        if octavo_core is not None:
            return self._over(x, octavo_core)
        if arguments or not self._original.is_stock():
            return super().forward(x, *arguments, **keywords)
        core = self._causal_core(x, keywords) if _may_fuse(x) else None
        parts = self._as_at_first("attention", None if core is None else self._attention_parts(x))
        if core is not None and parts is not None:
            return self._from_attention(x, parts, core)
        keywords = {"attention_mask": None, "position_ids": None, "position_embeddings": None} | keywords
        attended, _ = self.self_attn(hidden_states=self._through(x, self._family.attention.norm_before), **keywords)
        return self._after_attention(x, attended)
