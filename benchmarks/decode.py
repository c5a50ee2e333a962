"""Tokens per second of a Llama-shaped model with random weights: Octavo's FP8 against compiled BF16 Transformers.

Every contender decodes greedily under CUDA graphs and keeps its tokens on the device, as `Decoder.generate` does. One
more goes through `Decoder.step`, which makes the host wait for each step's tokens. With --generate it times whole calls
of `model.generate` instead, before and after `convert`.
"""

import argparse
import contextlib
import copy
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling

BASELINE = "BF16 Transformers, compiled"
# hidden, FFN, layers, heads, KV heads, vocabulary
SHAPES = {"8b": (4096, 14336, 32, 32, 8, 128256), "tiny": (256, 384, 2, 4, 2, 512)}
# On |logits - baseline's| / |baseline's|. Both have the same weights, so this is BF16's rounding, which 32 random
# layers amplify. Unrelated logits give 1.4.
ERROR_BOUND = 0.3

Step = Callable[[], object]


def build_models(shape: str, device: str) -> tuple[Any, Any]:
    """The model in BF16, and a converted one with the same values."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes: dict[str, Any] = dict(zip((*names, "vocab_size"), SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device(device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    twin = copy.deepcopy(plain, {id(parameter): parameter for parameter in plain.parameters()})
    te.convert(twin, Float8BlockScaling(), fp8_weights=True)
    for parameter, stored in zip(plain.parameters(), twin.parameters(), strict=True):
        if isinstance(stored, te.QuantizedTensor):
            parameter.data.copy_(stored.dequantize())
    return plain, twin


def with_fp8_head(model: Any) -> Any:
    """A model with the same layers, whose head is stored in FP8 too."""
    twin = copy.copy(model)
    head = te.convert(copy.deepcopy(model.lm_head, {id(model.lm_head.weight): model.lm_head.weight}), fp8_weights=True)
    twin._modules = model._modules | {"lm_head": head}
    return twin


class Baseline:
    """Transformers' layers over static caches. One compiled layer serves all, and a step is one CUDA graph."""

    @torch.no_grad()
    def __init__(self, model: Any, prompts: Tensor, capacity: int, compiles: bool) -> None:
        self.model = model
        config = copy.copy(model.config)
        config.num_hidden_layers = 1
        self.caches = [transformers.StaticCache(config, max_cache_len=capacity) for _ in model.model.layers]
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0  # of its own cache, or each layer would be compiled anew
        self.keyword = "cache" if "cache" in inspect.signature(type(layer).forward).parameters else "past_key_values"
        self.keys = torch.arange(capacity, device=prompts.device)
        self.layer, self.norm = self._layer, model.model.norm
        self.first_logits = self._logits(prompts, self.keys[None, : prompts.shape[1]])
        self.tokens = self.first_logits.argmax(-1, keepdim=True)
        self.position = torch.full((1, 1), prompts.shape[1], device=prompts.device)
        if compiles:
            self.layer = torch.compile(self._layer, fullgraph=True, dynamic=False)
        self._advance()
        self.graph = torch.cuda.CUDAGraph() if prompts.is_cuda else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self._advance()

    def run(self) -> None:
        """As a method, it keeps alive the caches that the graph points at."""
        self._advance() if self.graph is None else self.graph.replay()

    def _layer(self, layer: Any, x: Tensor, mask: Tensor, rotation: Any, cache: Any) -> Any:
        return layer.forward(x, attention_mask=mask, position_embeddings=rotation, **{self.keyword: cache})

    def _logits(self, tokens: Tensor, positions: Tensor) -> Any:
        x = self.model.model.embed_tokens(tokens)
        mask, rotation = self.keys <= positions[:, None, :, None], self.model.model.rotary_emb(x, positions)
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            x = self.layer(layer, x, mask, rotation, cache)
        return self.model.lm_head(self.norm(x[:, -1]))

    @torch.no_grad()
    def _advance(self) -> None:
        self.tokens.copy_(self._logits(self.tokens, self.position).argmax(-1, keepdim=True))
        self.position += 1


class Octavo:
    """One decoder, whose steps quantize the activations or leave them in BF16."""

    def __init__(self, model: Any, prompts: Tensor, capacity: int) -> None:
        self.decoder, self.ids = te.Decoder(model, len(prompts), capacity), range(len(prompts))
        with te.autocast(enabled=False):
            self.decoder.step(dict(enumerate(prompts[:, :-1].tolist())))
            self.first_logits = self.decoder.step(dict(enumerate(prompts[:, -1:].tolist())))  # by the kernels timed
        self.tokens = self.first_logits.argmax(-1)
        for step in self.steps().values():
            step()

    @torch.no_grad()
    def _follow(self, quantizes: bool) -> None:
        with contextlib.nullcontext() if quantizes else te.autocast(enabled=False):
            self.tokens = self.decoder._follow(self.ids, self.tokens).argmax(-1)

    def _step(self) -> None:
        with te.autocast(enabled=False):
            self.tokens = self.decoder.step(dict(enumerate(self.tokens[:, None].tolist()))).argmax(-1)

    def steps(self) -> dict[str, Step]:
        return {
            "FP8 weights": lambda: self._follow(False),
            "FP8 weights and activations": lambda: self._follow(True),
            "FP8 weights, by step()": self._step,
        }


def check_agreement(ours: Octavo, baseline: Baseline) -> float:
    error = float((ours.first_logits - baseline.first_logits).float().norm() / baseline.first_logits.float().norm())
    if not error < ERROR_BOUND:
        raise RuntimeError(f"the logits differ from the baseline's by {error:.3f}, past {ERROR_BOUND}")
    return error


def prepare(plain: Any, converted: Any, batch: int, context: int, steps: int, compiles: bool) -> dict[str, Step]:
    """The contenders after their prompts, each with room for `steps` more tokens."""
    prompts = torch.randint(plain.config.vocab_size, (batch, context), device=plain.device)
    capacity = context + 3 * steps + 8  # three contenders share a decoder
    ours, baseline = Octavo(converted, prompts, capacity), Baseline(plain, prompts, capacity, compiles)
    print(f"batch {batch:<4}logits differ by {check_agreement(ours, baseline):.3f}", flush=True)
    contenders = {BASELINE: baseline.run, **ours.steps()}
    if batch == 1:
        contenders["FP8 weights, with the head"] = Octavo(with_fp8_head(converted), prompts, capacity).steps()[
            "FP8 weights"
        ]
    return contenders


def measure(contenders: dict[str, Step], batch: int, rounds: int, steps: int) -> dict[str, float]:
    """Prints and gives the median milliseconds of a step. Contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            began = time.perf_counter()
            for _ in range(steps):
                step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - began) / steps)
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, ms in medians.items():
        speed = f"{medians[BASELINE] / ms:6.2f}x" if BASELINE in medians else ""
        print(f"batch {batch:<4}{name:<30}{ms:8.3f} ms{1e3 * batch / ms:9.0f} tokens/s{speed}", flush=True)
    return medians


def measure_generate(plain: Any, converted: Any, batch: int, context: int, rounds: int, tokens: int) -> None:
    """A call includes its prompt and any capture of a graph. The first round warms up, and does not count."""
    prompts = torch.randint(plain.config.vocab_size, (batch, context), device=plain.device)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    models = {"generate, BF16": plain, "generate, FP8 weights": converted}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + rounds):
        for name, model in models.items():
            began = time.perf_counter()
            with te.autocast(enabled=False):
                answers = model.generate(prompts, max_new_tokens=tokens, **options).cpu()
            times[name].append(time.perf_counter() - began)
            if answers.shape[1] != context + tokens:
                raise RuntimeError(f"{name} gave {answers.shape[1] - context} tokens instead of {tokens}")
    rates = {name: batch * tokens / statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, rate in rates.items():
        print(f"batch {batch:<4}{name:<30}{rate:9.0f} tokens/s{rate / rates['generate, BF16']:6.2f}x", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--context", type=int, default=320, help="tokens of each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--generate", type=int, metavar="TOKENS", help="time model.generate for so many new tokens")
    options = parser.parse_args(arguments)
    plain, converted = build_models(options.shape, options.device)
    for batch in options.batch:
        if options.generate:
            measure_generate(plain, converted, batch, options.context, options.rounds, options.generate)
            continue
        contenders = prepare(
            plain, converted, batch, options.context, options.rounds * options.steps, not options.no_compile
        )
        measure(contenders, batch, options.rounds, options.steps)


if __name__ == "__main__":
    main()
