"""DotProductAttention."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._module import Module, check_single_device
from octavo.pytorch._request import Request, RngTracker

Window = tuple[int, int] | None

_PLAIN_MASKS = ("no_mask", "causal", "causal_bottom_right")
_OTHER_MASKS = (
    "padding",
    "padding_causal",
    "padding,causal",
    "causal,padding",
    "padding_causal_bottom_right",
    "arbitrary",
)
# Transformer Engine's switch for reproducible runs, which must not stop working when the import changes.
_NONDETERMINISM_FORBIDDEN = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"


class DotProductAttention(Module):
    """softmax(Q K^T * scale) V with grouped keys and values. The result has its heads merged into one axis."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: RngTracker = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_single_device(self, tp_group, tp_size)
        _checks.one_of(self, "softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        _checks.not_yet(
            self, cp_group=cp_group, softmax_type=softmax_type != "vanilla", return_max_logit=return_max_logit
        )
        heads = self.num_attention_heads = _checks.size(self, "num_attention_heads", num_attention_heads)
        groups = heads if num_gqa_groups is None else _checks.size(self, "num_gqa_groups", num_gqa_groups)
        _checks.require(heads % groups == 0, self, "num_gqa_groups", f"a divisor of the {heads} heads", groups)
        self.num_gqa_groups = groups
        qk_size, v_size = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        self.hidden_size_per_attention_head_k = _checks.size(self, "kv_channels", qk_size)
        self.hidden_size_per_attention_head_v = _checks.size(self, "kv_channels", v_size)
        self.attention_dropout = _checks.rate(self, "attention_dropout", attention_dropout)
        self.attention_type = _checks.one_of(self, "attention_type", attention_type, ("self", "cross"))
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_scale = softmax_scale
        self.layer_number = layer_number or 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self._warned_of_mask = False
        self._mask_options(qkv_format, attn_mask_type, window_size, bottom_right_diagonal)

    def _mask_options(self, layout: str, mask_type: str, window: Window, bottom_right: bool | None) -> str:
        if layout not in ("sbhd", "bshd") or mask_type not in _PLAIN_MASKS:
            _checks.one_of(self, "qkv_format", layout, ("sbhd", "bshd", "thd"))
            _checks.one_of(self, "attn_mask_type", mask_type, _PLAIN_MASKS + _OTHER_MASKS)
            _checks.not_yet(self, qkv_format=layout == "thd", attn_mask_type=mask_type in _OTHER_MASKS)
        left = right = -1
        if window is not None:
            _checks.require(len(window) == 2, self, "window_size", "a pair (left, right)", window)
            left, right = (_checks.size(self, "window_size", side, least=-1) for side in window)
        if "causal" in mask_type:
            _checks.require(right <= 0, self, "window_size", "(left, 0) under a causal mask", window)
            right, bottom_right = 0, mask_type.endswith("bottom_right")
        return f"layout={layout} window_left={left} window_right={right} bottom_right={bottom_right is not False:d}"

    def _add_to(
        self,
        request: Request,
        attention_mask: Any,
        qkv_format: str | None,
        attn_mask_type: str | None,
        window_size: Window,
        bottom_right_diagonal: bool | None,
        core_attention_bias_type: str,
        **unsupported: object,
    ) -> None:
        """Adds the options of a call, in which None stands for the constructor's value."""
        _checks.not_yet(self, core_attention_bias_type=core_attention_bias_type != "no_bias", **unsupported)
        mask_type = attn_mask_type or self.attn_mask_type
        if attention_mask is not None and not self._warned_of_mask:
            self._warned_of_mask = True
            warnings.warn(f"attention_mask is ignored, since the mask type is {mask_type!r}", stacklevel=2)
        window = self.window_size if window_size is None else window_size
        diagonal = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        request.options.append(self._mask_options(qkv_format or self.qkv_format, mask_type, window, diagonal))
        if self.softmax_scale is not None:
            request.options.append(f"softmax_scale={float(self.softmax_scale)}")
        if torch.are_deterministic_algorithms_enabled() or _NONDETERMINISM_FORBIDDEN:
            request.options.append("deterministic=1")
        if self.training:
            request.add_dropout("attention_dropout", self.attention_dropout, self.get_rng_state_tracker)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Tensor:
        request = Request("attention", "q", query_layer)
        self._add_to(
            request,
            attention_mask,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            core_attention_bias_type,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params,
            fp8_output=fp8_output,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            qkv_layer=qkv_layer,
            kv_layer=kv_layer,
        )
        for name, tensor, expected in (
            ("query_layer", query_layer, (self.num_attention_heads, self.hidden_size_per_attention_head_k)),
            ("key_layer", key_layer, (self.num_gqa_groups, self.hidden_size_per_attention_head_k)),
            ("value_layer", value_layer, (self.num_gqa_groups, self.hidden_size_per_attention_head_v)),
        ):
            if isinstance(tensor, Tensor) and tensor.shape[-2:] != expected:
                _checks.require(False, self, f"the heads and size of {name}", str(expected), tuple(tensor.shape))
        request.inputs.update(k=key_layer, v=value_layer)
        return request.run()[0]
