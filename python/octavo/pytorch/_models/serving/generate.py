"""Gives a language model's own `generate` the steps of `Decoder`, where those compute what its `forward` would.

Transformers' loop still runs, on a view of the model whose call is such a step. So the logits processors, the random
numbers, stopping, padding and streaming are its own, and nothing of them needs to be known here.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._models import by_token, stock
from octavo.pytorch._models.converted import Converted
from octavo.pytorch._models.families.derived import StandIn, original_of, stand_in, view_of
from octavo.pytorch._models.families.stack import FusedStack
from octavo.pytorch._models.serving.decoder import Decoder, cached_heads, has_activated_lora
from octavo.pytorch._models.serving.stack import Stack, stock_stack
from octavo.pytorch._quantization import autocast, block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor

_UNSEEN = "_is_seen_by_nobody"  # marks a cache that `generate` has made, and will not return
_LOOP_KEYWORDS = {"logits_processor", "stopping_criteria", "generation_config", "streamer", "tokenizer", "synced_gpus"}
_MODEL_KEYWORDS = {"attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep"}
_LOOP_METHODS = ("_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_FEWEST_GRAPH_STEPS = 8  # a capture takes the time of several steps
_LEAST_GROWTH = 512  # of the cache, in tokens. Each growth costs a capture.
_MOST_UNWINDOWED = 0.25  # of the weights' bytes: the most cache that may lie outside the windows


class _Calls:
    """Those in all threads. One that draws random numbers during another's capture would fail."""

    def __init__(self) -> None:
        self._lock, self._count = threading.RLock(), 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1

    @contextlib.contextmanager
    def is_alone(self) -> Iterator[bool]:
        """If so, no other call starts meanwhile."""
        with self._lock:
            if self._count == 1:
                yield True
                return
        yield False


_calls = _Calls()


class _Steps:
    """Stands for the model during one `generate`. Its cache grows, since most answers end long before their limit."""

    def __init__(self, model: nn.Module, prompts: list[list[int]], new_tokens: int, dtype: torch.dtype) -> None:
        self._prompts: list[list[int]] | None = prompts
        self._length = max(map(len, prompts))
        self._most = self._length + new_tokens - 1
        self._decoder = Decoder(
            model, len(prompts), self._room(), cache_dtype=dtype, cuda_graphs=new_tokens > _FEWEST_GRAPH_STEPS
        )
        self._wants_graphs = self._decoder._uses_graphs

    def _room(self) -> int:
        return max(self._length, min(self._length + max(_LEAST_GROWTH, self._length // 4), self._most))

    def __call__(self, input_ids: Tensor, **_: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast

        decoder, tokens, self._prompts = self._decoder, self._prompts, None
        if tokens is None:
            tokens = input_ids[:, -1:].tolist()
            self._length += 1
        if self._length > decoder.cache.max_sequence_length:
            decoder._lengthen(self._room())
        with _calls.is_alone() as is_alone:
            decoder._uses_graphs = self._wants_graphs and is_alone
            logits: Any = decoder.step(dict(enumerate(tokens)))[:, None]
        return CausalLMOutputWithPast(logits=logits)


def _has_library_loop(model: Any) -> bool:
    original = original_of(model, Generating)
    methods = [getattr(original, name) for name in _LOOP_METHODS if hasattr(original, name)]
    return vars(model).keys().isdisjoint(_LOOP_METHODS) and all(map(stock.is_of_transformers, methods))


def _asks_only_for_tokens(keywords: dict[str, Any]) -> bool:
    from octavo.pytorch._models.families.deferred_cache import CACHE_KEYWORD

    config, given = keywords["generation_config"], {name for name, value in keywords.items() if value is not None}
    options = ("cache_implementation", "prefill_chunk_size", "disable_compile")
    return (
        getattr(keywords.get(CACHE_KEYWORD), _UNSEEN, False)
        and given <= _LOOP_KEYWORDS | _MODEL_KEYWORDS | {CACHE_KEYWORD}
        and not keywords.get("synced_gpus")
        and isinstance(keywords.get("logits_to_keep", 0), int)
        and not any(getattr(config, name, None) for name in options)
    )


def _only_stores(cache: Any, stack: Stack) -> bool:
    """Whether that cache is empty, and would give each layer all that it may see, as it came."""
    windows = {place.layer.self_attn.layer_idx: place.window for place in stack.layers}
    for number, layer in enumerate(cache.layers):
        if number in windows and getattr(layer, "sliding_window", None) not in (None, windows[number]):
            return False
    return not cache.get_seq_length() and all(stock.is_of_transformers(each.update) for each in (cache, *cache.layers))


def _is_random_or_recomputed(module: nn.Module) -> bool:
    """Transformers keeps no cache for a layer that it checkpoints."""
    own = vars(module)
    is_dropout = isinstance(module, nn.Dropout) and module.p > 0
    return module.training and bool(is_dropout or own.get("jitter_noise") or own.get("gradient_checkpointing"))


def _joins_alike(settings: Settings, stack: Stack) -> bool:
    """Whether Q, K and V keep their values when they are quantized as one. Over Transformers' cache they are apart."""
    spec = settings.recipe.of_layer("").weight
    if spec.scheme != "nv" and (spec.power_of_two or not spec.square):
        return True
    for layer in (place.layer for place in stack.layers):
        weights = [getattr(layer.self_attn, name).weight for name in layer._family.qkv]
        if spec.scheme == "nv":  # which has a scale for the whole matrix
            shares_scales = len(weights) > 1
        else:
            plain = [weight for weight in weights[:-1] if not isinstance(weight, QuantizedTensor)]
            shares_scales = any(len(weight) % block_weights.BLOCK for weight in plain)
        if shares_scales:
            return False
    return True


def _computes_alike(model: nn.Module, stack: Stack) -> bool:
    """`Decoder` would give other bytes under a recipe whose tokens share scales, and hide its steps from a watcher."""
    if _torch.is_intercepted() or native.watch.observer or has_activated_lora(model):
        return False
    layers, scope = [module for module in model.modules() if isinstance(module, Converted)], autocast.local.scope
    recipes = {id(layer._recipe): layer._recipe for layer in layers}.values()
    settings = [recipe._settings() for recipe in recipes if recipe] if scope is None else [scope.settings]
    return (
        all(each is None or (by_token.settings_of(each) == each and _joins_alike(each, stack)) for each in settings)
        and not any(layer._caller.inspector for layer in layers)
        and not any(map(_is_random_or_recomputed, model.modules()))
    )


def _suits_the_cache(model: Any, stack: Stack, rows: int, length: int, dtype: torch.dtype) -> bool:
    """Whether the batch keeps its frequencies, and Octavo's cache fits and is not much larger than Transformers'."""
    family = stock.family_of(model)
    limits = stack.steady_length(), getattr(model.config, family.restart_length or "", None)
    if any(limit is not None and length > limit for limit in limits):
        return False
    heads, size = cached_heads(family, model.config)
    for attention in (place.layer.self_attn for place in stack.layers):  # pruning may have left each with its own
        width = len(attention.k_proj.weight) if "k_proj" in family.qkv else attention.num_key_value_heads * size
        if (attention.head_dim, width) != (size, heads * size):
            return False
    outside = sum(max(length - place.window, 0) for place in stack.layers if place.window)
    weight_bytes = sum(each.numel() * each.element_size() for each in model.parameters())
    return bool(rows * outside * 2 * heads * size * dtype.itemsize <= _MOST_UNWINDOWED * weight_bytes)


def _prompts(ids: Tensor, mask: Tensor | None, positions: Tensor | None, vocabulary: int) -> list[list[int]] | None:
    """None unless all padding is on the left, and each prompt's positions count from 0."""
    if ids.dim() != 2 or ids.numel() == 0 or ids.is_floating_point():
        return None
    ids, mask = ids.cpu(), torch.ones_like(ids, device="cpu") if mask is None else mask.cpu()
    if mask.shape != ids.shape or ids.min() < 0 or ids.max() >= vocabulary:
        return None
    starts = (mask == 0).sum(1, keepdim=True)
    places = torch.arange(ids.shape[1], device="cpu") - starts
    real = places >= 0
    if not ((mask == real).all() and real[:, -1].all()):
        return None
    positions = (places + starts)[:1] if positions is None else positions.cpu()
    if positions.shape not in (ids.shape, ids[:1].shape) or (positions != places)[real].any():
        return None
    return [row[start:] for row, (start,) in zip(ids.tolist(), starts.tolist(), strict=True)]


def _steps(model: Any, ids: Tensor, keywords: dict[str, Any]) -> _Steps | None:
    """None if the model's own `forward` must run."""
    from octavo.pytorch._models.families.deferred_cache import CACHE_KEYWORD

    if not (_asks_only_for_tokens(keywords) and _has_library_loop(model)):
        return None
    stack, length = stock_stack(model), keywords["stopping_criteria"].max_length
    if stack is None or length is None or not all(map(stock.is_plain, model.parameters())):
        return None
    if stock.family_of(model).latent:  # whose cache here would be many times as large
        return None
    if not (_computes_alike(model, stack) and _only_stores(keywords[CACHE_KEYWORD], stack)):
        return None
    embedding = model.get_input_embeddings().weight
    dtype = autocast_dtype(embedding.device) or embedding.dtype
    prompts = _prompts(ids, keywords.get("attention_mask"), keywords.get("position_ids"), len(embedding))
    if prompts is None or not _suits_the_cache(model, stack, len(prompts), length, dtype):
        return None
    return _Steps(model, prompts, length - ids.shape[1], dtype)


class Generating(StandIn):
    """A language model around a fused stack."""

    def _prepare_cache_for_generation(
        self: Any, generation_config: Any, model_kwargs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> Any:
        from octavo.pytorch._models.families.deferred_cache import CACHE_KEYWORD

        is_seen = model_kwargs.get(CACHE_KEYWORD) is not None or generation_config.return_dict_in_generate
        prepare = original_of(self, Generating)._prepare_cache_for_generation
        result = prepare(self, generation_config, model_kwargs, *arguments, **keywords)
        if not is_seen and model_kwargs.get(CACHE_KEYWORD) is not None:
            setattr(model_kwargs[CACHE_KEYWORD], _UNSEEN, True)
        return result

    def _sample(self: Any, input_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        """Transformers' loop for greedy search and for sampling."""
        sample = original_of(self, Generating)._sample
        if arguments or torch.compiler.is_compiling():
            return sample(self, input_ids, *arguments, **keywords)
        with _calls.running():
            steps = _steps(self, input_ids, keywords)
            return sample(self if steps is None else view_of(self, __call__=steps), input_ids, **keywords)


def fuse_generation(model: nn.Module) -> None:
    """For each language model in it that is of a family's own class."""
    for module in model.modules():
        code = stock.code_of(type(module))
        if code and code.role == "language_model" and isinstance(getattr(module, "model", None), FusedStack):
            stand_in(module, Generating)
