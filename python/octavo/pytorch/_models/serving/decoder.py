"""Decoder: runs a converted language model over Octavo's KV cache, with a CUDA graph for each step of one token."""

import contextlib
import gc
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._layers.cache import InferenceParams, upload
from octavo.pytorch._models import stock
from octavo.pytorch._models.converted import Converted
from octavo.pytorch._models.known_families import Family
from octavo.pytorch._models.serving import own_forward
from octavo.pytorch._models.serving.generation import Generation, Token
from octavo.pytorch._models.serving.sampling import Sampling
from octavo.pytorch._models.serving.snapshot import Snapshot
from octavo.pytorch._models.serving.stack import PADDING, Stack, stock_stack
from octavo.pytorch._quantization import autocast


class _Graph(NamedTuple):
    replay: Callable[[], None]
    logits: Tensor


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch keeps a workspace of cuBLAS for each stream that it has seen, for good."""
    return torch.cuda.Stream(device)


def _capture(run: Callable[[], Tensor], device: torch.device) -> _Graph:
    """Other threads may go on using CUDA, as that of a data loader does to pin memory."""
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = run()

    def replay() -> None:
        with torch.cuda.device(device):
            graph.replay()

    return _Graph(replay, logits)


@contextlib.contextmanager
def _outlasting(device: torch.device) -> Iterator[None]:
    """For a graph, which outlives the caller's contexts.

    It must not read the cast weights that `torch.autocast` keeps and frees, nor leave inference tensors in PyTorch's
    generator, which a later capture writes into.
    """
    dtype, casts = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, dtype, casts, cache_enabled=False):
        yield


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """An older graph that is destroyed during a capture would spoil it. A traceback may have left one in a cycle."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def _listed(tokens: Sequence[int]) -> list[int]:
    try:
        return list(map(operator.index, tokens))
    except TypeError:
        raise TypeError(f"Decoder: each sequence must be a list of token ids, got {tokens!r:.80}") from None


def _virtual_tokens(model: Any) -> int:
    """Those that PEFT's prompt learning puts before each sequence."""
    config: Any = getattr(model, "active_peft_config", None)
    learns = getattr(config, "is_prompt_learning", False) and getattr(model, "has_active_enabled_adapter", True)
    return int(config.num_virtual_tokens) if learns else 0


def _family_of(model: Any) -> tuple[Family, Any]:
    """That of the model's stack of layers, which may be of a subclass, and its configuration."""
    has_head = hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None
    if has_head and any(isinstance(module, Converted) for module in model.modules()):
        for module in model.modules():
            for code in map(stock.code_of, type(module).__mro__):
                if code and code.role == "stack" and code.family:
                    return code.family, module.config
    expected = "a language model of a fused family, such as Llama, that convert() has converted"
    raise ValueError(f"Decoder: model must be {expected}, got a {type(model).__name__} that is not")


def cached_heads(family: Family, config: Any) -> tuple[int, int]:
    """Their number and size. Latent attention's are stored expanded, with keys and values of one size."""
    if family.latent:
        return config.num_attention_heads, max(config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_key_value_heads, size


def has_activated_lora(model: nn.Module) -> bool:
    return any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values())


class Decoder:
    """Generates text from a converted language model, over Octavo's KV cache and with CUDA graphs.

    Every step computes the model as it is then, so you may change weights or adapters between steps. A step that finds
    a hook or any code of yours in the model calls the model's own `forward` once for each sequence, which is much
    slower. Under any recipe a token's activations share no scale with another's. docs/inference.md is the guide.

    Args:
        model: A language model of Transformers that `convert` has converted, of a family whose layers it fuses. It must
            be on its final device, and not offloaded.
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens in a sequence, with those of its prompt.
        cache_dtype: The cache's dtype, by default the model's. Under `torch.autocast`, pass that one's.
            `torch.float8_e4m3fn` stores the cache in FP8.
        page_size: Makes the cache paged, with so many tokens in a page.
        total_num_pages: With `page_size`, the size of the pool of pages. By default it can hold all sequences at their
            full length.
        cuda_graphs: On a GPU, replays a CUDA graph for each step that has one token for each sequence.

    Attributes:
        cache: The KV cache, an `InferenceParams`.

    Example:
        ```python
        import transformers

        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))  # or from_pretrained
        decoder = te.Decoder(te.convert(model), max_batch_size=2, max_sequence_length=16)
        answers = decoder.generate([[5, 6, 7], [8]], max_new_tokens=4, stop_tokens=())
        assert [len(answer) for answer in answers] == [4, 4]
        ```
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
        self._model = owner
        self._family, self._config = _family_of(model)
        weight = owner.get_input_embeddings().weight
        _checks.require(not weight.is_meta, self, "the model's embedding", "on a device, not offloaded", "meta")
        self.cache = InferenceParams(
            max_batch_size,
            max_sequence_length,
            *cached_heads(self._family, self._config),
            cache_dtype or weight.dtype,
            is_paged=page_size is not None,
            total_num_pages=total_num_pages,
            page_size=page_size,
        )
        with torch.inference_mode(False):
            self._tokens = torch.zeros(max_batch_size, dtype=torch.int64, device=weight.device)
        self._uses_graphs = cuda_graphs and weight.is_cuda
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._snapshot: Snapshot | None = None  # of the model that the graphs compute
        self._stack: Stack | None = None  # if the latest step found the model stock
        self._cached_layers: set[int] = set()
        self._key_factors: dict[int, float] = {}  # see `Stack.key_factors`
        self._look_at_model(())

    def _look_at_model(self, ids: Collection[Any]) -> None:
        if self._snapshot is not None and self._snapshot.holds():
            return
        self._graphs.clear()
        self._snapshot = None
        if has_activated_lora(self._model):
            raise NotImplementedError(
                "Decoder: an activated LoRA looks for its invocation in all tokens, and a step has only the new ones; "
                "use the model's own generate()"
            )
        self._stack = stock_stack(self._model)
        if self._stack is not None:
            layers, factors = (
                {place.layer.self_attn.layer_idx for place in self._stack.layers},
                self._stack.key_factors(),
            )
            if not any(self.cache.sequences.get(key) for key in ids):
                self._key_factors = factors
            elif not layers <= self._cached_layers:
                raise ValueError("Decoder: the model has layers that these sequences did not pass; start them anew")
            elif factors != self._key_factors:  # the kernels would misread the keys that these sequences have
                self._stack = None
        if self._stack is None and self._family.latent:
            raise NotImplementedError(
                "Decoder: a model with latent attention must be fused and stock, without hooks or code of yours, since "
                "its own forward cannot read Octavo's cache; use the model's own generate()"
            )

    def _lengthen(self, max_sequence_length: int) -> None:
        self._graphs.clear()
        self.cache._lengthen(max_sequence_length)

    def _graph_key(self, count: int) -> tuple[Any, ...]:
        """A graph serves a few sizes of batch."""
        size = min(1 << (count - 1).bit_length() if count <= 8 else count + -count % 8, len(self._tokens))
        scope, device = autocast.local.scope, self._tokens.device.type
        settings = None if scope is None else scope.settings
        recipe = scope and (scope.calibrating, settings and (settings.recipe, settings.factory))
        return size, recipe, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    def _logits(self, tokens: Tensor, last: Tensor | None = None, length: int | None = None) -> Tensor:
        assert self._stack is not None
        return self._stack.logits(tokens, last, self.cache, length)

    def _advance(self, count: int) -> Tensor:
        """The logits after `_tokens`, valid until the next step."""
        if not (self._uses_graphs and self._stack and self._stack.is_capturable):
            return self._logits(self._tokens[:count])
        key = self._graph_key(count)
        if key not in self._graphs:
            run = partial(self._logits, self._tokens[: key[0]])
            with _outlasting(self._tokens.device), _without_collection():
                run()  # plans the step
                self.cache._repeat_step()
                self._graphs[key] = _capture(run, self._tokens.device)
            self._snapshot = Snapshot(self._model)
        self._graphs[key].replay()
        return self._graphs[key].logits[:count]

    def _follow(self, ids: Sequence[int], tokens: Tensor) -> Tensor:
        """A step whose tokens are on the device already, so that the host can run ahead."""
        if self._stack is None:
            return self.step(dict(zip(ids, tokens[:, None].tolist(), strict=True)))
        self.cache.pre_step(dict.fromkeys(ids, 1))
        self._tokens[: len(ids)] = tokens
        self._tokens[len(ids) :] = PADDING
        return self._advance(len(ids))

    def _packed_logits(self, tokens: Mapping[Any, list[int]], length: int | None) -> Tensor:
        ends = torch.tensor(list(accumulate(map(len, tokens.values()))), device=self._tokens.device)
        flat = torch.tensor(list(chain.from_iterable(tokens.values())), device=self._tokens.device)
        return self._logits(flat, ends - 1, length)

    def _prompt_logits(self, tokens: Mapping[Any, list[int]]) -> Tensor:
        """A pass has one angle for each position, so prompts whose length sets their frequencies take their own."""
        assert self._stack is not None
        steady = self._stack.steady_length()
        passes: dict[int | None, dict[Any, list[int]]] = {}
        for key, own in tokens.items():
            length = self.cache.sequences[key]
            is_apart = steady is not None and length > steady and len(own) > 1
            passes.setdefault(length if is_apart else None, {})[key] = own
        if len(passes) == 1:
            return self._packed_logits(tokens, *passes)
        self.cache._undo_step()
        rows: dict[Any, Tensor] = {}
        for shared, part in passes.items():
            self.cache.pre_step({key: len(part.get(key, ())) for key in tokens})
            rows.update(zip(part, self._packed_logits(part, shared), strict=True))
        return torch.stack([rows[key] for key in tokens])

    def _step_natively(self, tokens: Mapping[Any, list[int]]) -> Tensor:
        lengths = self.cache.sequences
        self.cache.pre_step({key: len(own) for key, own in tokens.items()})
        try:
            if any(len(own) > 1 for own in tokens.values()):
                return self._prompt_logits(tokens)
            upload(self._tokens, [own[0] for own in tokens.values()] + [PADDING] * (len(self._tokens) - len(tokens)))
            return self._advance(len(tokens)).clone()
        except BaseException:  # such as a long prompt that runs out of memory
            self.cache._undo_step(lengths)
            raise

    def _check_tokens(self, counts: dict[Any, int], flat: list[int]) -> None:
        _checks.require(min(counts.values(), default=0) > 0, self, "each sequence's tokens", "one or more", counts)
        size = len(self._model.get_input_embeddings().weight)
        for token in (min(flat), max(flat)):
            _checks.require(0 <= token < size, self, "a token", f"from 0 to {size - 1}", token)

    @torch.no_grad()
    def step(self, tokens: Mapping[Any, Sequence[int]]) -> Tensor:
        """Appends tokens to sequences, and gives the logits of the token that follows each.

        Args:
            tokens: Maps each sequence's id to its new tokens, one or more. An id is any hashable value. A new one
                starts a sequence, and sequences that are left out are released.

        Returns:
            The logits, [sequences, vocabulary], in the order of `tokens`.

        Raises:
            ValueError: If the step does not fit into the cache, which is then unchanged.
        """
        listed = {key: _listed(own) for key, own in tokens.items()}
        counts, flat = {key: len(own) for key, own in listed.items()}, list(chain.from_iterable(listed.values()))
        self._check_tokens(counts, flat)
        if self._stack and self._snapshot and len(flat) == len(counts) and self._graph_key(len(flat)) in self._graphs:
            # The host looks for changes while the GPU works, and seldom has to take the step back.
            logits = self._step_natively(listed)
            if self._snapshot.holds():
                return logits
            self.cache._undo_step()
        self._look_at_model(counts)
        if self._stack is None:
            logits, self._cached_layers = own_forward.step(
                self._model, self._family, listed, self.cache, self._cached_layers, self._key_factors
            )
            return logits
        logits = self._step_natively(listed)
        self._cached_layers = {place.layer.self_attn.layer_idx for place in self._stack.layers}
        return logits

    def _restart_length(self) -> int | None:
        return getattr(self._config, self._family.restart_length or "", None)

    def _generation(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        config: Any,
        generator: torch.Generator | None,
        **given: Any,
    ) -> Generation:
        """Checks every prompt first, so that a late one cannot cost the answers of the others."""
        _checks.size(self, "max_new_tokens", max_new_tokens)
        sampling = Sampling.of((config, getattr(self._model, "generation_config", None)), **given)
        listed = [_listed(prompt) for prompt in prompts]
        if listed:
            self._check_tokens(dict(enumerate(map(len, listed))), [token for prompt in listed for token in prompt])
        virtual = _virtual_tokens(self._model)
        restart_length = None if virtual else self._restart_length()  # virtual tokens make Transformers miss it
        return Generation(self, listed, max_new_tokens, sampling, generator, virtual, restart_length)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop_tokens: Collection[int] | None = None,
        generation_config: Any = None,
        generator: torch.Generator | None = None,
    ) -> list[list[int]]:
        """Continues each prompt, token by token. It releases all earlier sequences.

        Each setting of the choice that you leave out is that of `generation_config`. They apply in Transformers' order:
        the penalty, the temperature, `top_k`, `top_p` and `min_p`.

        Args:
            prompts: The token ids of each prompt. They may differ in length. Those that do not fit into the cache at
                once wait for others to end.
            max_new_tokens: The most tokens to add to each.
            temperature: What the logits are divided by before a token is drawn from their softmax. 0 always takes the
                likeliest token, as a configuration without `do_sample` does.
            top_k: Draws only from so many of the likeliest tokens, or with 0 from all.
            top_p: Draws only from the fewest tokens that together have this probability.
            min_p: Draws only from the tokens that have at least this share of the likeliest one's probability.
            repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens that a
                sequence holds already, its prompt included.
            stop_tokens: The ids after which a sequence ends, in place of the configuration's `eos_token_id`.
            generation_config: A `GenerationConfig` of Transformers. What it leaves unset is as in the model's own.
            generator: The source of random numbers, on the model's device. The default is PyTorch's own.

        Returns:
            The new tokens of each prompt, up to and including its first stop token.

        Raises:
            ValueError: If a prompt with its answer would not fit into the cache alone.
            NotImplementedError: If the configuration asks for more, such as beams or banned words.
        """
        cuts = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "stop_tokens": stop_tokens}
        scales = {"temperature": temperature, "repetition_penalty": repetition_penalty}
        return self._generation(prompts, max_new_tokens, generation_config, generator, **cuts, **scales).answers()

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        generation_config: Any = None,
        generator: torch.Generator | None = None,
        **sampling: Any,
    ) -> Iterator[Token]:
        """Does what `generate` does, and gives each token as soon as it is chosen.

        The host waits for the GPU at each step, so this is a little slower. Using the decoder for anything else ends
        the stream, which then raises `RuntimeError`.

        Args:
            prompts: As for `generate`.
            max_new_tokens: As for `generate`.
            generation_config: As for `generate`.
            generator: As for `generate`.
            **sampling: The other keywords of `generate`, such as `temperature` and `stop_tokens`.

        Returns:
            The tokens of all prompts, step by step.

        Example:
            ```python
            import transformers

            sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
            for token in te.Decoder(te.convert(model), 1, 16).stream([[5, 6, 7]], 4, temperature=0.7, top_p=0.9):
                print(token.id, token.log_probability)
            ```
        """
        return self._generation(prompts, max_new_tokens, generation_config, generator, **sampling).tokens()
