"""The frequencies of a stock rotary module, some of which depend on a sequence's length.

Transformers takes that length from the longest sequence of the batch, or even from an earlier call. Here each sequence
has its own, at the end of its step, as if it were the only one that the model had seen.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._models import stock
from octavo.pytorch._models.families.layout import rotary_setting

_HOME = "transformers.modeling_rope_utils"


class Frequencies(NamedTuple):
    short: Tensor  # for sequences of up to `limit` tokens
    limit: int | None = None
    long: Tensor | None = None  # LongRoPE's, for all others
    base: float = 0  # which dynamic scaling raises with the length, the faster the larger `factor` is
    factor: float = 0

    def of_length(self, lengths: Tensor) -> Tensor:
        """A row for each of a column of lengths, or one for all."""
        short = self.short.to(lengths.device, torch.float32)
        if self.limit is None:
            return short
        long = self.long
        if long is None:
            width = 2 * len(short)
            growth = (self.factor * lengths.clamp(min=self.limit) / self.limit - (self.factor - 1)) ** (
                width / (width - 2)
            )
            long = 1 / (self.base * growth) ** (torch.arange(0, width, 2, device=lengths.device) / width)
        return long.to(lengths.device, torch.float32).where(lengths > self.limit, short)


def frequencies_of(body: Any, rotary_type: str | None) -> Frequencies | None:
    """None if code of the user's computes them anew as sequences grow."""
    rotary, config = body.rotary_emb, body.rotary_emb.config
    kind = rotary.rope_type[rotary_type] if rotary_type else rotary.rope_type
    if "dynamic" not in kind and kind != "longrope":
        return Frequencies(rotary_setting(body, "inv_freq", rotary_type))
    compute = sys.modules[_HOME].ROPE_INIT_FUNCTIONS[kind]
    short = rotary_setting(body, "original_inv_freq", rotary_type)
    settings = config.rope_parameters[rotary_type] if rotary_type else config.rope_parameters
    if kind == "dynamic" and stock.is_defined_as(compute, _HOME, "_compute_dynamic_ntk_parameters"):
        fits = rotary.original_max_seq_len == config.max_position_embeddings and len(short) > 1
        limit = rotary.original_max_seq_len
        return Frequencies(short, limit, None, settings["rope_theta"], settings["factor"]) if fits else None
    if kind != "longrope" or not stock.is_defined_as(compute, _HOME, "_compute_longrope_parameters"):
        return None
    limit = settings["original_max_position_embeddings"]
    long = getattr(rotary, f"{rotary_type}_long_inv_freq" if rotary_type else "long_inv_freq", None)
    if long is None:
        long = compute(config, short.device, seq_len=limit + 1, layer_type=rotary_type)[0]
    return Frequencies(short, limit, long.to(short))


def forget_lengths(model: nn.Module) -> None:
    """Dynamic scaling keeps the frequencies of the longest sequence so far, which may have been another."""
    for module in model.modules():
        own = vars(module)
        for name in [name for name in own if name.endswith("max_seq_len_cached") and "original_max_seq_len" in own]:
            prefix = name.removesuffix("max_seq_len_cached")
            if own[name] > own["original_max_seq_len"]:
                setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
                own[name] = own["original_max_seq_len"]
