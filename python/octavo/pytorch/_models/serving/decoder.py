"""Decoder: runs a converted language model over Octavo's KV cache, with a CUDA graph for each step of one token."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _autocast
from octavo.pytorch._inference import InferenceParams, upload
from octavo.pytorch._llama import FusedLayer, angles_at

_STEPS_BETWEEN_WAITS = 16  # looking for a stop token makes the host wait for the GPU


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    logits: Tensor


class Decoder:
    """For a Llama, Mistral or Qwen model of Transformers that `convert` has fused.

    With `page_size` the cache is paged. `cache_dtype` is by default the model's, and may be `torch.float8_e4m3fn`.
    """

    def __init__(
        self,
        model: nn.Module,
        max_batch_size: int,
        max_sequence_length: int,
        *,
        cache_dtype: torch.dtype | None = None,
        page_size: int | None = None,
        total_num_pages: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        owner: Any = model
        self._layers = [layer for layer in model.modules() if isinstance(layer, FusedLayer)]
        config = self._layers[0].self_attn.config if self._layers else None
        self._head: Any = owner.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if config is None or self._head is None or len(self._layers) != config.num_hidden_layers:
            expected = "a Llama, Mistral or Qwen language model that convert() has fused"
            raise ValueError(f"Decoder: model must be {expected}, got a {type(model).__name__} that is not")
        self._model, self._embedding, self._norm = model, owner.get_input_embeddings(), owner.get_decoder().norm
        weight, rotary = self._embedding.weight, self._layers[0]._rotary
        self.cache = InferenceParams(
            max_batch_size,
            max_sequence_length,
            config.num_key_value_heads,
            self._layers[0].self_attn.head_dim,
            cache_dtype or weight.dtype,
            is_paged=page_size is not None,
            total_num_pages=total_num_pages,
            page_size=page_size,
        )
        fixed = "dynamic" not in rotary.rope_type and rotary.rope_type != "longrope"
        _checks.require(fixed, self, "the model's rope_type", "one whose frequencies are fixed", rotary.rope_type)
        with torch.inference_mode(False):
            self._angles = angles_at(rotary, torch.arange(max_sequence_length, device=weight.device))
            self._tokens = torch.zeros(max_batch_size, dtype=torch.int64, device=weight.device)
        self._uses_graphs = cuda_graphs and weight.is_cuda
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._captured_memory: list[Tensor] = []

    def _logits(self, tokens: Tensor, last: Tensor | None = None) -> Tensor:
        """For packed tokens and the places of those whose logits are wanted, or else for one token per sequence."""
        x = self._embedding(tokens if last is not None else tokens[:, None])
        for layer in self._layers:
            x = layer._decode(x, "bshd" if last is None else "thd", self._angles, self.cache)
        logits: Tensor = self._head(self._norm(x[:, 0] if last is None else x[last]))
        return logits

    def _advance(self, count: int) -> Tensor:
        """The logits after `_tokens`, valid until the next step. A graph serves a few sizes of batch."""
        if not self._uses_graphs:
            return self._logits(self._tokens[:count])
        size = min(1 << (count - 1).bit_length() if count <= 8 else count + -count % 8, len(self._tokens))
        scope, recipe = _autocast.local.scope, self._layers[0]._recipe
        settings = scope.settings if scope else recipe and recipe._settings()
        key = (size, settings and settings.options, torch.is_autocast_enabled("cuda"))
        with torch.cuda.device(self._tokens.device):
            if key not in self._graphs:
                self._logits(self._tokens[:size])  # plans the step; running it twice stores the same keys twice
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    self._graphs[key] = _Graph(graph, self._logits(self._tokens[:size]))
                self._captured_memory = self._memory()
            self._graphs[key].graph.replay()
        return self._graphs[key].logits[:count]

    def _follow(self, ids: Sequence[int], tokens: Tensor) -> Tensor:
        """A step whose tokens are on the device already, so that the host can run ahead."""
        self.cache.pre_step(dict.fromkeys(ids, 1))
        self._tokens[: len(ids)] = tokens
        return self._advance(len(ids))

    def _memory(self) -> list[Tensor]:
        parameters: list[Any] = list(self._model.parameters())
        return [
            part.detach()
            for each in parameters
            for part in (each._parts().values() if hasattr(each, "_parts") else [each])
        ]

    def _drop_stale_graphs(self) -> None:
        """They point at the weights, which may have been replaced since."""
        if [part.data_ptr() for part in self._memory()] != [part.data_ptr() for part in self._captured_memory]:
            self._graphs.clear()
            self._captured_memory = []

    @torch.no_grad()
    def step(self, tokens: Mapping[Any, Sequence[int]]) -> Tensor:
        """Takes each sequence's id and new tokens, and gives [sequences, vocabulary] logits of its next token.

        Sequences that are left out are released. A step that does not fit raises ValueError and changes nothing.
        """
        counts = {key: len(own) for key, own in tokens.items()}
        _checks.require(min(counts.values(), default=0) > 0, self, "each sequence's tokens", "one or more", counts)
        flat = [int(token) for own in tokens.values() for token in own]
        size = len(self._embedding.weight)
        for token in (min(flat), max(flat)):
            _checks.require(0 <= token < size, self, "a token", f"from 0 to {size - 1}", token)
        if self._graphs and not any(key in self.cache.sequences for key in counts):
            self._drop_stale_graphs()
        self.cache.pre_step(counts)
        try:
            if len(flat) == len(counts):
                upload(self._tokens[: len(flat)], flat)
                return self._advance(len(flat)).clone()
            ends = torch.tensor(list(accumulate(counts.values())), device=self._tokens.device)
            return self._logits(torch.tensor(flat, device=self._tokens.device), ends - 1)
        except BaseException:  # such as a long prompt that runs out of memory
            self.cache._undo_step()
            raise

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        stop_tokens: Collection[int] = (),
        generator: torch.Generator | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt, up to and with its first stop token. It releases all earlier sequences."""
        _checks.size(self, "max_new_tokens", max_new_tokens)
        _checks.require(0 <= temperature < math.inf, self, "temperature", "0, for the likeliest, or more", temperature)
        if top_k is not None:
            _checks.size(self, "top_k", top_k)
        lengths = {number: len(prompt) + max_new_tokens - 1 for number, prompt in enumerate(prompts)}
        self.cache._check_room(lengths, sum(-(-length // self.cache.page_size) for length in lengths.values()))
        self.cache.reset()
        results: list[list[int]] = [[] for _ in prompts]
        active, logits = list(range(len(prompts))), self.step(dict(enumerate(prompts)))
        unread: list[Tensor] = []
        for made in range(1, max_new_tokens + 1):
            chosen = _sample(logits, temperature, top_k, generator)
            unread.append(chosen)
            if made == max_new_tokens or (stop_tokens and len(unread) == _STEPS_BETWEEN_WAITS):
                for number, new in zip(active, torch.stack(unread, 1).tolist(), strict=True):
                    end = next((place + 1 for place, token in enumerate(new) if token in stop_tokens), len(new))
                    results[number] += new[:end]
                going = [row for row, number in enumerate(active) if results[number][-1] not in stop_tokens]
                if made == max_new_tokens or not going:
                    break
                active, chosen, unread = [active[row] for row in going], chosen[going], []
            logits = self._follow(active, chosen)
        self.cache.reset()
        return results


def _sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is not None and top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    # The winner of a race of exponentials follows the softmax, and the host need not wait for the GPU.
    scaled = logits.float() / temperature
    return (scaled - torch.empty_like(scaled).exponential_(generator=generator).log()).argmax(-1)
