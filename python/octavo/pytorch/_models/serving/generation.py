"""Continues any number of prompts over a cache of fixed size, admitting each as soon as there is room."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models.serving.sampling import Sampling

_STEPS_BETWEEN_WAITS = 16  # looking for a stop token makes the host wait for the GPU


class Token(NamedTuple):
    """A new token, as `Decoder.stream` gives it.

    Args:
        prompt: The number of the prompt that it continues.
        id: Its place in the vocabulary.
        log_probability: By the softmax of the model's own logits, before temperature, penalty and cuts.
        is_last: Whether its sequence ends with it.
    """

    prompt: int
    id: int
    log_probability: float
    is_last: bool


class _Steps(Protocol):
    cache: InferenceParams

    def step(self, tokens: Mapping[Any, Sequence[int]]) -> Tensor: ...

    def _follow(self, ids: Sequence[int], tokens: Tensor) -> Tensor: ...


class Generation:
    """Sequences are named by the numbers of their prompts."""

    def __init__(
        self,
        decoder: _Steps,
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling,
        generator: torch.Generator | None,
        virtual_tokens: int,
        restart_length: int | None,
    ) -> None:
        """A sequence that grows past `restart_length` is computed anew, as Phi-3's is when its frequencies change."""
        self._decoder, self._prompts, self._sampling, self._generator = decoder, prompts, sampling, generator
        self._max_new_tokens, self._restart_length = max_new_tokens, restart_length
        self._waiting = deque(range(len(prompts)))
        self._answers: list[list[int]] = [[] for _ in prompts]
        cache, lengths = decoder.cache, [virtual_tokens + len(prompt) + max_new_tokens - 1 for prompt in prompts]
        self._pages = [-(-length // cache.page_size) for length in lengths]
        for number, length in enumerate(lengths):
            cache._check_room({number: length}, self._pages[number])

    def _admit(self, step: dict[int, list[int]]) -> None:
        """Each gets the pages of its whole answer, so that none can run out."""
        cache = self._decoder.cache
        free = cache.total_num_pages - sum(self._pages[number] for number in step)
        while self._waiting and len(step) < cache.max_batch_size and self._pages[self._waiting[0]] <= free:
            number = self._waiting.popleft()
            step[number], free = self._prompts[number], free - self._pages[number]

    def _restart(self, step: dict[int, list[int]]) -> int:
        """Starts the sequences anew that are due. Gives the number of steps before another is."""
        if self._restart_length is None:
            return self._max_new_tokens
        rooms = {each: self._restart_length + 1 - len(self._prompts[each]) - len(self._answers[each]) for each in step}
        if due := [number for number, room in rooms.items() if room == 0 and self._answers[number]]:
            cache = self._decoder.cache
            cache.pre_step({number: 0 for number in step if number not in due})
            step.update({number: self._prompts[number] + self._answers[number] for number in due})
        return min((room for room in rooms.values() if room > 0), default=self._max_new_tokens)

    def _seen(self, active: list[int], logits: Tensor) -> Tensor | None:
        """Which tokens each sequence holds, if that matters. Some models take ids that they cannot predict."""
        if self._sampling.repetition_penalty == 1:
            return None
        seen = torch.zeros(logits.shape, dtype=torch.bool, device="cpu")
        for row, number in enumerate(active):
            held = {*self._prompts[number], *self._answers[number]}
            seen[row, [each for each in held if each < seen.shape[1]]] = True
        return seen.to(logits.device)

    def _run_ahead(self, step: dict[int, list[int]], steps: int) -> tuple[list[list[int]], Tensor]:
        """Each sequence's tokens from so many steps, with one wait for the GPU, and the logits of the last."""
        active, logits = list(step), self._decoder.step(step)
        seen = self._seen(active, logits)
        chosen = [self._sampling.choose(logits, seen, self._generator)]
        while len(chosen) < steps:
            if seen is not None:
                seen.scatter_(1, chosen[-1][:, None], True)
            logits = self._decoder._follow(active, chosen[-1])
            chosen.append(self._sampling.choose(logits, seen, self._generator))
        return torch.stack(chosen, 1).tolist(), logits

    def _is_finished(self, number: int) -> bool:
        answer = self._answers[number]
        return len(answer) == self._max_new_tokens or (bool(answer) and answer[-1] in self._sampling.stop_tokens)

    def _rounds(self, most_steps: int) -> Iterator[tuple[list[int], Tensor]]:
        """After each wait for the GPU, the sequences that have grown and their last logits."""
        cache = self._decoder.cache
        cache.reset()
        step: dict[int, list[int]] = {}
        while step or self._waiting:
            self._admit(step)
            active, longest = list(step), max(len(self._answers[number]) for number in step)
            steps = min(most_steps, self._max_new_tokens - longest, self._restart(step))
            made, logits = self._run_ahead(step, steps)
            for number, tokens in zip(active, made, strict=True):
                for token in tokens:
                    if not self._is_finished(number):
                        self._answers[number].append(token)
            step = {number: self._answers[number][-1:] for number in active if not self._is_finished(number)}
            sequences = cache.sequences
            yield active, logits
            if cache.sequences is not sequences:
                if step or self._waiting:
                    raise RuntimeError("Decoder: another call has released this stream's sequences; start it anew")
                return
        cache.reset()

    @torch.no_grad()
    def answers(self) -> list[list[int]]:
        for _ in self._rounds(_STEPS_BETWEEN_WAITS if self._sampling.stop_tokens else self._max_new_tokens):
            pass
        return self._answers

    @torch.no_grad()
    def tokens(self) -> Iterator[Token]:
        for active, logits in self._rounds(1):
            ids = [self._answers[number][-1] for number in active]
            values = logits.float().log_softmax(-1)[range(len(ids)), ids].tolist()
            yield from [Token(*each, self._is_finished(each[0])) for each in zip(active, ids, values, strict=True)]
