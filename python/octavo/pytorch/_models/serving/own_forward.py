"""A step by the model's own `forward`, for a model that is not all stock.

Each sequence runs alone, as in Transformers' `generate`, so the user's code sees the shapes, positions and masks that
it was written for. Keys and values are copied out of Octavo's cache before, and the new ones into it after.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models import by_token
from octavo.pytorch._models.known_families import Family
from octavo.pytorch._models.serving.frequencies import forget_lengths

_Heads = dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values, as [tokens, heads, size]


def _pasts(
    cache: InferenceParams,
    layers: Collection[int],
    factors: Mapping[int, float],
    ids: Collection[Any],
    dtype: torch.dtype,
) -> dict[Any, _Heads]:
    rows = {key: row for row, (key, length) in enumerate(cache.sequences.items()) if length and key in ids}
    pasts: dict[Any, _Heads] = {key: {} for key in rows}
    for layer in sorted(layers) if rows else ():
        both = cache.convert_paged_to_nonpaged(layer + 1)
        for key, row in rows.items():
            keys, values = (part[row, : cache.sequences[key]].to(dtype, copy=True) for part in both)
            pasts[key][layer] = (keys.mul_(factors.get(layer, 1)), values)
    return pasts


def _forward(model: Any, family: Family, tokens: Tensor, past: _Heads) -> tuple[Tensor, _Heads]:
    """The last token's logits, and all keys and values."""
    from transformers import DynamicCache

    from octavo.pytorch._models.families.deferred_cache import CACHE_KEYWORD

    own: Any = DynamicCache()
    for layer, (keys, values) in past.items():
        own.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None], layer)
    if past and getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        model = model.get_base_model()  # the virtual tokens are in the cache already
    inputs = {"input_ids": tokens[None], CACHE_KEYWORD: own}
    if family.position_planes and past:  # or else the model would shift them by the images of its last other call
        inputs["position_ids"] = own.get_seq_length() + torch.arange(len(tokens), device=tokens.device)[None]
    forget_lengths(model)
    with by_token.scaling():
        output = model(**inputs, use_cache=True, logits_to_keep=1, return_dict=True)
    filled = getattr(output, CACHE_KEYWORD, None)
    heads = {
        number: (layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1))
        for number, layer in enumerate((own if filled is None else filled).layers)
        if layer.get_seq_length()
    }
    return output.logits[0, -1], heads


def step(
    model: Any,
    family: Family,
    tokens: Mapping[Any, Sequence[int]],
    cache: InferenceParams,
    layers: Collection[int],
    factors: Mapping[int, float],
) -> tuple[Tensor, set[int]]:
    """The logits, and the layers that the cache now holds. It changes only once every sequence has run.

    `factors` make the cached keys of some layers those of Transformers.
    """
    weight = model.get_input_embeddings().weight
    pasts, logits = _pasts(cache, layers, factors, tokens, weight.dtype), []
    counts: dict[Any, int] = {}
    fresh: list[_Heads] = []
    for key, own in tokens.items():
        before = cache.sequences.get(key, 0)
        last, heads = _forward(
            model, family, torch.tensor(list(map(int, own)), device=weight.device), pasts.pop(key, {})
        )
        added = {len(keys) - before for keys, _ in heads.values()}
        counts[key] = max(added, default=0)
        # A new sequence may begin with virtual tokens.
        fits = counts[key] == len(own) if before else counts[key] >= len(own)
        if len(added) != 1 or not fits or 0 not in heads or (fresh and heads.keys() != fresh[0].keys()):
            raise ValueError(
                f"Decoder: the model's forward must add each of {len(own)} new tokens once to each layer's cache, got "
                f"{sorted(added)}. Call model.eval() if it checkpoints, and otherwise use the model's own generate()"
            )
        logits.append(last)
        fresh.append(
            {
                layer: (keys[before:] / factors.get(layer, 1), values[before:].clone())
                for layer, (keys, values) in heads.items()
            }
        )
    cache.pre_step(counts)
    dtype = weight.dtype if cache.dtype.itemsize == 1 else cache.dtype
    try:
        with torch.autocast(weight.device.type, enabled=False):
            for layer in fresh[0]:
                keys, values = (torch.cat([heads[layer][side] for heads in fresh]).to(dtype) for side in (0, 1))
                cache.step(layer + 1, keys, values, "thd")
    except BaseException:
        cache._undo_step()
        raise
    return torch.stack(logits), set(fresh[0])
