"""A language model whose every module is stock, which Octavo can therefore run on packed tokens over its own cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models import by_token, stock
from octavo.pytorch._models.experts import ConvertedExperts
from octavo.pytorch._models.families.heads import Core
from octavo.pytorch._models.families.layout import Place, places_of, rotary_setting
from octavo.pytorch._models.families.rotation import Rotation, fits_heads
from octavo.pytorch._models.serving.frequencies import Frequencies, frequencies_of

PADDING = -1  # the token of a line that no sequence uses


class Stack(NamedTuple):
    body: Any
    layers: list[Place]
    frequencies: dict[str | None, Frequencies]  # by the layers' rotary type
    head: nn.Module
    softcap: float | None  # of the logits
    is_capturable: bool

    def steady_length(self) -> int | None:
        """That up to which a sequence's length does not change its frequencies, if there is an end to that."""
        return min((each.limit for each in self.frequencies.values() if each.limit is not None), default=None)

    def key_factors(self) -> dict[int, float]:
        """What the cached keys of a layer lack, if the scale of its rotation goes into the scores instead."""
        factors = {}
        for place in self.layers:
            attention, family = place.layer.self_attn, place.layer._family
            scale = rotary_setting(self.body, "attention_scaling", place.rotary_type)
            turns = family.rope_switch is None or getattr(attention, family.rope_switch)
            if scale != 1 and turns and 2 * len(self.frequencies[place.rotary_type].short) == place.layer._head_size:
                factors[attention.layer_idx] = scale
        return factors

    def _rotation(self, layer_type: str | None, positions: Tensor, length: int | None) -> Rotation:
        frequencies = self.frequencies[layer_type]
        if frequencies.limit is None:
            rows = frequencies.of_length(positions)
        else:
            rows = frequencies.of_length(positions + 1 if length is None else torch.full_like(positions, length))
        rotation = Rotation(positions * rows.tile(2), rotary_setting(self.body, "attention_scaling", layer_type))
        return rotation.paired(stock.family_of(self.body).rope_interleaved)

    def logits(self, tokens: Tensor, last: Tensor | None, cache: InferenceParams, length: int | None = None) -> Tensor:
        """For packed tokens and the places of those whose logits are wanted, or else for one token per line.

        Tokens get the frequencies of a sequence of `length`, or else of one that ends with them.
        """
        embedding = self.body.embed_tokens
        if last is None:  # zeros add nothing to the amax of a calibration
            x = embedding(tokens.clamp(min=0)[:, None]).masked_fill((tokens == PADDING)[:, None, None], 0)
        else:
            x = embedding(tokens)
        positions = torch.arange(cache.max_sequence_length, dtype=torch.float32, device=tokens.device)[:, None]
        rotations = {name: self._rotation(name, positions, length) for name in self.frequencies}
        layout = "bshd" if last is None else "thd"
        with by_token.scaling():
            for place in self.layers:
                x = place.layer._over(
                    x, Core(layout, rotations[place.rotary_type], place.window, place.softcap, cache=cache)
                )
            logits: Tensor = self.head(self.body.norm(x[:, 0] if last is None else x[last]))
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def _attends_over_cache(place: Place, frequencies: Frequencies | None) -> bool:
    attention = place.layer.self_attn
    return (
        stock.uncompiled(place.module) is place.layer
        and frequencies is not None
        and fits_heads(2 * len(frequencies.short), place.layer._rope_size, place.layer._family.partial_rope)
        and not (attention.training and attention.attention_dropout)
    )


def _reads_on_host(module: nn.Module) -> bool:
    """Transformers' own experts may count their tokens there, and an embedding with `max_norm` its distinct ones."""
    if isinstance(module, nn.Embedding):
        return module.max_norm is not None
    code = stock.code_of(type(module))
    return code is not None and code.role == "experts" and not isinstance(module, ConvertedExperts)


def _text_model(model: nn.Module) -> tuple[Any, nn.Module, float | None] | None:
    """The stack, the head and the cap of the logits, if a call on text would run only stock code."""
    owner: Any = stock.uncompiled(model)
    while stock.role_of(owner) == "adapted":
        owner = stock.uncompiled(next(owner.children()))
    if stock.role_of(owner) == "language_model" and stock.is_stock_throughout(model):
        softcap = owner.config.final_logit_softcapping if stock.family_of(owner).caps_logits else None
        return stock.uncompiled(owner.model), owner.lm_head, softcap
    if stock.role_of(owner) != "multimodal" or stock.role_of(stock.uncompiled(owner.model)) != "multimodal":
        return None
    body, learns_prompt = owner.model.language_model, hasattr(model, "prompt_encoder")
    # Releases differ in whether such a model caps its logits.
    if learns_prompt or getattr(owner.config.get_text_config(), "final_logit_softcapping", None) is not None:
        return None
    is_stock = stock.is_stock_throughout(body) and stock.is_stock_throughout(owner.lm_head)
    return (stock.uncompiled(body), owner.lm_head, None) if is_stock else None


def stock_stack(model: nn.Module) -> Stack | None:
    """None if a call of the model would run any code that is not known to treat each token alone."""
    parts = None if stock.is_intercepted() else _text_model(model)
    if parts is None:
        return None
    body, head, softcap = parts
    found = places_of(body) if stock.role_of(body) == "stack" else None
    if found is None:
        return None
    layers = found[1]
    frequencies = {name: frequencies_of(body, name) for name in {place.rotary_type for place in layers}}
    if not all(_attends_over_cache(place, frequencies[place.rotary_type]) for place in layers):
        return None
    if len({place.layer.self_attn.layer_idx for place in layers}) < len(layers):
        return None
    known = {name: each for name, each in frequencies.items() if each}
    return Stack(body, layers, known, head, softcap, not any(map(_reads_on_host, body.modules())))
