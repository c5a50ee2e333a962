"""What shapes attention's weights, besides its tensors."""

from typing import NamedTuple

LAYOUTS = ("sbhd", "bshd", "thd")


class Scores(NamedTuple):
    window_left: int = -1  # -1 for no bound
    window_right: int = -1  # 0 is causal
    bottom_right: bool = False
    softmax_scale: float | None = None
    attention_dropout: float = 0.0
    extra_mask: bool = False  # the mask stands beside a causal or padding type, and may only repeat that
    pre_scale_bias: bool = False
    alibi: bool = False
    off_by_one: bool = False
    deterministic: bool = False
    varying_lengths: bool = False  # lengths that are not round may share a cuDNN graph, since each new one stalls
