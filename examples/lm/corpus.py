"""Holding some of a text out, and putting the rest in batches."""

import hashlib
from dataclasses import dataclass

import torch

from lm import DemoError

HOLD_OUT_EVERY = 20


@dataclass(frozen=True)
class Corpus:
    """Rows of context + 1 bytes: a row without its last byte is an input, and without its first the target."""

    train: torch.Tensor
    validation: torch.Tensor
    digest: str


def split(text: bytes, context: int, validation_tokens: int, device: torch.device) -> Corpus:
    """Cuts the text into rows that share no byte, and holds out rows spread evenly over all of it."""
    width = context + 1
    count = len(text) // width
    if count < HOLD_OUT_EVERY:
        raise DemoError(
            f"--text: too short: a context of {context} needs at least {HOLD_OUT_EVERY * width} bytes, got {len(text)}"
        )
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * width].view(count, width)
    held = min(count // HOLD_OUT_EVERY, max(1, validation_tokens // context))
    held_out = torch.zeros(count, dtype=torch.bool)
    held_out[(2 * torch.arange(held) + 1) * count // (2 * held)] = True
    return Corpus(rows[~held_out].to(device), rows[held_out].to(device), hashlib.sha256(text).hexdigest()[:16])


def batch_order(rows: int, steps: int, batch: int, seed: int) -> torch.Tensor:
    """Row numbers, [steps, batch]. No row comes twice before every row has come once."""
    generator = torch.Generator().manual_seed(seed)
    epochs = -(-steps * batch // rows)
    order = torch.cat([torch.randperm(rows, generator=generator) for _ in range(epochs)])
    return order[: steps * batch].view(steps, batch)
