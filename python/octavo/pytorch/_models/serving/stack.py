"""A language model whose every module is stock, which Octavo can therefore run on packed tokens over its own cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models import stock
from octavo.pytorch._models.families.llama import Core, FusedLayer, has_fixed_scale
from octavo.pytorch._models.families.rotation import Rotation

PADDING = -1  # the token of a line that no sequence uses

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)


class Stack(NamedTuple):
    embedding: nn.Module
    rotary: Any
    layers: list[tuple[FusedLayer, int | None]]  # with their windows
    norm: nn.Module
    head: nn.Module

    def logits(self, tokens: Tensor, last: Tensor | None, cache: InferenceParams) -> Tensor:
        """For packed tokens and the places of those whose logits are wanted, or else for one token per line."""
        if last is None:  # zeros add nothing to an amax that the lines share
            x = self.embedding(tokens.clamp(min=0)[:, None]).masked_fill((tokens == PADDING)[:, None, None], 0)
        else:
            x = self.embedding(tokens)
        frequencies = self.rotary.inv_freq.to(tokens.device, torch.float32).repeat(2)
        positions = torch.arange(cache.max_sequence_length, dtype=torch.float32, device=tokens.device)
        rotation = Rotation(positions[:, None] * frequencies, self.rotary.attention_scaling)
        for layer, window in self.layers:
            x = layer._decode(x, Core("bshd" if last is None else "thd", rotation, window, cache))
        logits: Tensor = self.head(self.norm(x[:, 0] if last is None else x[last]))
        return logits


def _all_stock(module: nn.Module) -> bool:
    module = stock.uncompiled(module)
    known = type(module) in _CONTAINERS or stock.role_of(module) is not None
    return known and all(_all_stock(child) for child in module.children())


def _window(body: Any, number: int) -> int | None:
    """As the model's masks have it."""
    family, config = type(body).__name__, body.config
    slides = family == "MistralModel" or (family != "LlamaModel" and config.layer_types[number] == "sliding_attention")
    return config.sliding_window if slides else None


def _attends_plainly(attention: Any, body: Any, window: int | None) -> bool:
    return (
        stock.role_of(attention) == "attention"
        and stock.attends_by(attention, ("sdpa", "eager", "flash", "flex"))
        and attention.config._attn_implementation == body.config._attn_implementation
        and attention.is_causal
        and has_fixed_scale(attention)
        and not (attention.training and attention.attention_dropout)
        and getattr(attention, "sliding_window", window) == window
    )


def stock_stack(model: nn.Module) -> Stack | None:
    """None if a call of the model would run any code that is not known to treat each token alone."""
    if stock.is_intercepted() or not _all_stock(model):
        return None
    owner: Any = stock.uncompiled(model)
    while stock.role_of(owner) == "adapted":
        owner = stock.uncompiled(next(owner.children()))
    if stock.role_of(owner) != "language_model":
        return None
    body: Any = stock.uncompiled(owner.model)
    if stock.role_of(body) != "stack" or getattr(body.config, "is_causal", None) is False:
        return None
    rotary = body.rotary_emb
    if stock.role_of(rotary) != "rotary" or "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
        return None
    layers = []
    for number, wrapped in enumerate(list(body.layers)[: body.config.num_hidden_layers]):
        layer, window = stock.uncompiled(wrapped), _window(body, number)
        if not isinstance(layer, FusedLayer) or not _attends_plainly(layer.self_attn, body, window):
            return None
        layers.append((layer, window))
    distinct = len({layer.self_attn.layer_idx for layer, _ in layers}) == len(layers) > 0
    if not distinct or not stock.masks_are_stock(body):
        return None
    return Stack(body.embed_tokens, rotary, layers, body.norm, owner.lm_head)
