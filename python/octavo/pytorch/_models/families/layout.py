"""How the layers of a stock stack attend, as its configuration and its masks have it."""

import sys
from typing import Any, NamedTuple

from octavo.pytorch._models import stock
from octavo.pytorch._models.families.heads import is_plainly_causal, softcap_of
from octavo.pytorch._models.families.llama import FusedLayer

_SLIDING, _FULL = "sliding_attention", "full_attention"


class Place(NamedTuple):
    """A layer in its stack."""

    module: Any  # what the stack calls, which may wrap the layer
    layer: FusedLayer
    layer_type: str | None  # if the family has them
    rotary_type: str | None  # the same, if each has a rotation of its own
    window: int | None
    softcap: float | None


def _place(stack: Any, number: int, module: Any, kind: str) -> Place | None:
    family, config, layer = stock.family_of(stack), stack.config, stock.inside_wrappers(module)
    if not isinstance(layer, FusedLayer) or layer._family is not family:
        return None
    layer_type = config.layer_types[number] if family.windows == "by layer type" else None
    window = config.sliding_window if family.windows == "every layer" or layer_type == _SLIDING else None
    if layer_type not in (None, _FULL, _SLIDING) or ((window is not None or layer_type == _SLIDING) and not window):
        return None
    attention = layer.self_attn
    if stock.role_of(attention) != "attention" or stock.family_of(attention) is not family:
        return None
    if attention.config._attn_implementation != config._attn_implementation or not is_plainly_causal(attention):
        return None
    # Flash attention takes its window from the module, and the others from their mask.
    own = attention.config.sliding_window if family.windows == "every layer" else None
    if family.windows == "by layer type":
        own = attention.sliding_window
    known, softcap = softcap_of(attention, kind)
    if not known or (kind == "flash" and own != window) or (family.sinks and kind != "eager"):
        return None
    return Place(module, layer, layer_type, layer_type if family.rope_by_layer_type else None, window, softcap)


def places_of(stack: Any) -> tuple[str, list[Place]] | None:
    """The kind of attention and the layers. None unless those are fused and attend causally by stock code."""
    family, config = stock.family_of(stack), stack.config
    if getattr(config, "is_causal", None) is False or getattr(config, "use_bidirectional_attention", False):
        return None
    if family.scaled_embedding and not hasattr(sys.modules[family.home], family.scaled_embedding):
        return None
    if family.mixture and len(stack.layers) != config.num_hidden_layers:  # which of them run differs by family
        return None
    modules = list(stack.layers)[: None if family.position_planes else config.num_hidden_layers]
    first = getattr(stock.inside_wrappers(modules[0]), "self_attn", None) if modules else None
    kind = stock.attention_kind(first) if stock.role_of(first) == "attention" else None
    if kind is None or not stock.masks_are_stock(stack, kind) or stock.role_of(stack.rotary_emb) != "rotary":
        return None
    places = [_place(stack, number, module, kind) for number, module in enumerate(modules)]
    return None if None in places else (kind, [place for place in places if place])


def rotary_setting(stack: Any, name: str, rotary_type: str | None) -> Any:
    """`inv_freq` or `attention_scaling` of a stock rotary module, for such a layer."""
    return getattr(stack.rotary_emb, f"{rotary_type}_{name}" if rotary_type else name)
