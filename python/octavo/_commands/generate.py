"""`octavo generate`: streams a model's answer to a prompt, from FP8 weights."""

import argparse
import contextlib
from typing import Any

import torch
import transformers

import octavo.pytorch as te
from octavo._commands import devices, models


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens: list[int] = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template).input_ids
    return tokens


def _stream(model: Any, prompt: list[int], count: int, streamer: Any) -> None:
    """By `Decoder` where that takes the model and its settings, and otherwise by Transformers' own loop."""
    tokens = None
    if model.conversion_report.fused and model.config.get_text_config() is model.config:
        with contextlib.suppress(NotImplementedError):
            tokens = te.Decoder(model, 1, len(prompt) + count).stream([prompt], count)
    ids = torch.tensor([prompt], device=model.device)
    if tokens is None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, streamer=streamer)
        return
    streamer.put(ids.cpu())
    for token in tokens:
        streamer.put(torch.tensor([token.id]))
    streamer.end()


def run(options: argparse.Namespace) -> None:
    if not options.prompt:
        raise ValueError("the prompt must not be empty")
    options.prompt.encode()  # refuses bytes that the terminal's encoding could not read
    device, is_quantized = devices.device_of(options.device), models.is_quantized(options.model)
    models.require_tokenizer(options.model)
    if is_quantized:
        model: Any = te.load_fp8(options.model, device=device)
    else:
        model = te.convert(models.load_plain(options.model), fp8_weights=True).to(device)
    if not models.predicts_next_tokens(model):
        raise ValueError(f"{options.model} is a {type(model).__name__}, which does not continue a text")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt, longest = _encode(tokenizer, options.prompt), models.longest_sequence(model)
    count = options.tokens if longest is None else min(options.tokens, longest - len(prompt))
    if count < 1:
        raise ValueError(f"the model takes {longest} tokens, and the prompt has {len(prompt)}")
    if options.temperature is not None:
        model.generation_config.do_sample = options.temperature > 0
        model.generation_config.temperature = options.temperature or 1.0
    torch.seed() if options.seed is None else torch.manual_seed(options.seed)
    _stream(model, prompt, count, transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
