"""What a family's attention module computes between its projections, as a block of the core."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from octavo._spec.attention import Scores
from octavo._spec.blocks import Attention, Norm
from octavo.pytorch._call.request import Request
from octavo.pytorch._layers.attention import must_be_deterministic
from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models import stock
from octavo.pytorch._models.families.batch import Batch
from octavo.pytorch._models.families.rotation import Rotation


class Core:
    """Which keys a layer's queries see: the last `window` of their sequence, or else those that a mask leaves.

    It is no tuple, whose tensors FSDP would round on their way into a layer.
    """

    def __init__(
        self,
        layout: str,
        rotation: Rotation,
        window: int | None = None,
        softcap: float | None = None,
        *,
        inputs: dict[str, Tensor] | None = None,  # the core's lengths, or its mask
        cache: InferenceParams | None = None,
        batch: Batch | None = None,  # if a router's logits are collected, which have a row for each of its places
    ) -> None:
        self.layout, self.rotation, self.window, self.softcap = layout, rotation, window, softcap
        self.inputs, self.cache, self.batch = inputs or {}, cache, batch


def scales_part_over_cache(core: Core, head_size: int) -> bool:
    """The cache's kernel turns heads without a scale, and the scores can take that only for whole heads."""
    return core.cache is not None and core.rotation.scale != 1 and core.rotation.angles.shape[-1] != head_size


def scale_turned(heads: Tensor, count: int, core: Core) -> Core:
    """Scales the channels of the first `count` heads that will be turned, in place. Gives what is left to do."""
    heads[..., :count, : core.rotation.angles.shape[-1]] *= core.rotation.scale
    return Core(core.layout, core.rotation._replace(scale=1.0), core.window, core.softcap, cache=core.cache)


def is_plainly_causal(attention: Any) -> bool:
    """A learned scale is a tensor."""
    return bool(attention.is_causal) and isinstance(attention.scaling, (int, float)) and attention.scaling > 0


@functools.cache
def _sdpa_ignores_softcap() -> bool:
    """Some releases of Transformers drop the cap in silence, and later ones raise."""
    attend = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    heads = torch.arange(4.0, device="cpu").view(1, 1, 2, 2) / 4
    try:
        capped, plain = (attend(None, heads, heads, heads, None, softcap=cap)[0] for cap in (0.01, None))
    except ValueError:
        return False
    return torch.equal(capped, plain)


def softcap_of(attention: Any, kind: str) -> tuple[bool, float | None]:
    """Whether the core can cap scores as that kind of attention would, and the cap."""
    name = stock.family_of(attention).softcap
    cap = None if name is None else getattr(attention, name)
    if cap is None:
        return True, None
    if kind == "sdpa":
        return _sdpa_ignores_softcap(), None
    return (True, float(cap)) if isinstance(cap, (int, float)) and 1e-3 <= cap <= 1e3 else (False, None)


def count_heads(attention: Any, features: list[int]) -> tuple[int, int] | None:
    """Query heads and groups, from the widths of the projections. None where the original would fail."""
    size, per_group = attention.head_dim, attention.num_key_value_groups
    groups = sum(features) // (size * (per_group + 2))
    heads = groups * per_group
    if len(features) == 1:
        declared = (attention.config.num_attention_heads, attention.num_key_value_heads)
        return declared if declared == (heads, groups) and features[0] == (heads + 2 * groups) * size else None
    return (heads, groups) if features == [heads * size, groups * size, groups * size] else None


def describe_scores(request: Request, layer: Any, core: Core, factor: float = 1.0) -> Scores:
    """Adds the lengths or the cache, and a seed. `factor` multiplies the attention's own scale."""
    attention = layer.self_attn
    request.inputs.update(core.inputs)
    if stock.family_of(attention).sinks:
        request.inputs["softmax_offset"] = attention.sinks
    dropout = float(attention.attention_dropout) if attention.training and core.cache is None else 0.0
    if core.cache is not None:
        core.cache._add_to(request, layer, attention.layer_idx + 1, core.layout)
    elif dropout:
        request.add_seed()
    masked = "attention_mask" in core.inputs
    return Scores(
        window_left=-1 if core.window is None else core.window - 1,
        window_right=-1 if masked else 0,
        softmax_scale=float(attention.scaling) * factor,
        attention_dropout=dropout,
        deterministic=must_be_deterministic(),
        varying_lengths=core.layout != "thd" and core.cache is None,
        softcap=core.softcap,
        trusted_mask=masked,
    )


def describe_heads(
    request: Request, layer: Any, core: Core, counts: tuple[int, int], norms: dict[str, Norm]
) -> Attention:
    """Adds the angles, and the inputs of the scores."""
    attention, rotation = layer.self_attn, core.rotation
    family = stock.family_of(attention)
    turns = family.rope_switch is None or bool(getattr(attention, family.rope_switch))
    if turns:
        request.inputs["query_angles"] = rotation.angles
    # Transformers scales the sines and cosines. If they turn whole heads, that scales the scores.
    scale = rotation.scale if turns else 1.0
    whole = rotation.angles.shape[-1] == attention.head_dim
    scores = describe_scores(request, layer, core, scale**2 if whole else 1.0)
    normed = "q_norm" in norms
    return Attention(
        *counts,
        attention.head_dim,
        scores,
        rope_interleaved=turns and family.rope_interleaved,
        q_norm=norms.get("q_norm"),
        k_norm=norms.get("k_norm"),
        qk_norm_before_rope=normed,
        qk_norm_across_heads=normed and family.qk_norm == "across heads",
        angles_by_token=turns and rotation.by_token,
        rope_scale=1.0 if whole else scale,
    )
