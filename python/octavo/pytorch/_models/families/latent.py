"""The decoder layer of DeepSeek-V3, which is Llama's with latent attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo._spec.blocks import Attention, Blocks, LatentAttention
from octavo._spec.layers import Branch
from octavo._spec.ops import Sequential
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._models import stock
from octavo.pytorch._models.families.heads import Core, describe_scores, scale_turned
from octavo.pytorch._models.families.llama import FusedLayer
from octavo.pytorch._models.families.parts import Parts, find_parts

_INPUT_NORM = "input"


def _count_heads(attention: Any, queries: int, compressed: int, expanded: int) -> int | None:
    """From the widths of the projections. None where the original would fail."""
    plain, turned = attention.qk_nope_head_dim, attention.qk_rope_head_dim
    heads = queries // attention.qk_head_dim
    expected = heads * (plain + turned), attention.kv_lora_rank + turned, heads * (plain + attention.v_head_dim)
    return heads if (queries, compressed, expanded) == expected and attention.qk_head_dim == plain + turned else None


def _heads_of(attention: Any, parts: Parts) -> int | None:
    names = "q" if attention.q_lora_rank is None else "q_up", "kv_down", "kv_up"
    return _count_heads(attention, *[parts.projections[name].weights[0].shape[0] for name in names])


class FusedLatentLayer(FusedLayer):
    """No projection of its attention is joined to another, so each has its own scaling state."""

    @property
    def _head_size(self) -> int:
        return int(self.self_attn.qk_head_dim)

    @property
    def _rope_size(self) -> int:
        return int(self.self_attn.qk_rope_head_dim)

    def _fuses_over_cache(self, core: Core) -> bool:
        """The core's latent attention takes no cache."""
        return False

    def _attention_parts(self, x: Tensor) -> Parts | None:
        attention = self.self_attn
        if stock.role_of(attention) != "attention":
            return None
        norms = {_INPUT_NORM: self.input_layernorm, "kv_up": attention.kv_a_layernorm}
        if attention.q_lora_rank is None:
            linears = {"q": [attention.q_proj]}
        else:
            linears, norms["q_up"] = (
                {"q_down": [attention.q_a_proj], "q_up": [attention.q_b_proj]},
                attention.q_a_layernorm,
            )
        linears |= {"kv_down": [attention.kv_a_proj_with_mqa], "kv_up": [attention.kv_b_proj]}
        found = find_parts(x, norms, linears | {"proj": [attention.o_proj]}, None, self._recipe, self._scaling[0])
        return None if found is None or _heads_of(attention, found) is None else found

    def _describe_attention(self, request: Request, parts: Parts, core: Core) -> Branch:
        attention, norms = self.self_attn, parts.add_norms(request)
        heads, interleaved = _heads_of(attention, parts), bool(attention.config.rope_interleave)
        assert heads is not None
        blocks: dict[str, Blocks] = {
            name: Branch(norms.get(name), (projection.add_to(request, name),)).blocks()
            for name, projection in parts.projections.items()
        }
        request.inputs["angles"] = core.rotation.paired(interleaved).angles
        latent = LatentAttention(
            heads,
            self._head_size,
            self._rope_size,
            attention.v_head_dim,
            describe_scores(request, self, core),
            query=blocks["q"] if "q" in blocks else blocks["q_down"] + blocks["q_up"],
            compression=blocks["kv_down"],
            expansion=blocks["kv_up"],
            rope_interleaved=interleaved,
            angles_by_token=core.rotation.by_token,
            rope_scale=core.rotation.scale,
        )
        return Branch(norms[_INPUT_NORM], (latent, *blocks["proj"]))

    def _attend_piece_by_piece(self, x: Tensor, core: Core) -> Tensor:
        """As ordinary attention, which turns the first channels and has heads of one size. Zeros fill them up."""
        attention, rope_size = self.self_attn, self._rope_size
        if attention.q_lora_rank is None:
            q = attention.q_proj(x)
        else:
            q = attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(x)))
        compressed = attention.kv_a_proj_with_mqa(x)
        expanded = attention.kv_b_proj(attention.kv_a_layernorm(compressed[..., : attention.kv_lora_rank]))
        widths = [each.shape[-1] for each in (q, compressed, expanded)]
        heads = _count_heads(attention, *widths)
        if heads is None:
            raise ValueError(f"{type(attention).__name__}: its heads do not fit projections of widths {widths}")
        k, v = expanded.unflatten(-1, (heads, -1)).split([attention.qk_nope_head_dim, attention.v_head_dim], -1)
        k = torch.cat((compressed[..., None, -rope_size:].expand(*k.shape[:-1], -1), k), -1)
        q = q.unflatten(-1, (heads, -1)).roll(rope_size, -1)
        size, interleaved = max(self._head_size, attention.v_head_dim), bool(attention.config.rope_interleave)
        qkv = torch.cat([pad(each, (0, size - each.shape[-1])) for each in (q, k, v)], -2)
        if core.cache is not None and core.rotation.scale != 1:
            core = scale_turned(qkv, 2 * heads, core)
        request = Request("attention", "x", qkv.flatten(-2))
        request.inputs["query_angles"] = core.rotation.paired(interleaved).angles
        block = Attention(
            heads,
            heads,
            size,
            describe_scores(request, self, core),
            rope_interleaved=interleaved,
            angles_by_token=core.rotation.by_token,
            rope_scale=core.rotation.scale,
        )
        context = run(request, Sequential((block,), core.layout, request.label))[0].unflatten(-1, (heads, size))
        attended: Tensor = attention.o_proj(context[..., : attention.v_head_dim].flatten(-2))
        return attended
