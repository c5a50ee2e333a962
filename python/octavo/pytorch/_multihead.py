"""MultiheadAttention."""

from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._attention import DotProductAttention, Window
from octavo.pytorch._linear import LayerNormLinear, Linear, Projection
from octavo.pytorch._module import Device, InitMethod, Module, run_branch
from octavo.pytorch._request import Request, RngTracker

Angles = Tensor | tuple[Tensor, Tensor] | None


class MultiheadAttention(Module):
    """An optional norm, the QKV projection, RoPE, attention and the output projection in one call.

    It gives `out`, or `(out, [bias], [norm output])` as the flags ask.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod = None,
        output_layer_init_method: InitMethod = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: RngTracker = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__(name=name)
        _checks.not_yet(self, attention_type=attention_type == "cross", qk_norm_type=qk_norm_type)
        self.hidden_size = _checks.size(self, "hidden_size", hidden_size)
        heads = self.num_attention_heads = _checks.size(self, "num_attention_heads", num_attention_heads)
        head_size = _checks.size(self, "kv_channels", hidden_size // heads if kv_channels is None else kv_channels)
        core_attention = DotProductAttention(
            heads,
            head_size,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            get_rng_state_tracker=get_rng_state_tracker,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
        )
        groups = self.num_gqa_groups = core_attention.num_gqa_groups
        self.hidden_size_per_attention_head = head_size
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved

        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        rows = {"query": heads * head_size, "key": groups * head_size, "value": groups * head_size}
        qkv = {**shared, "init_method": init_method, "parameters_split": None if fuse_qkv_params else rows}
        if input_layernorm:
            norm: dict[str, Any] = {"normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
            self.layernorm_qkv = LayerNormLinear(hidden_size, sum(rows.values()), layernorm_epsilon, **norm, **qkv)
        else:
            self.qkv = Linear(hidden_size, sum(rows.values()), **qkv)
        self.core_attention = core_attention
        self.proj = Linear(rows["query"], hidden_size, init_method=output_layer_init_method, **shared)

    def _add_to(self, request: Request, rotary_pos_emb: Angles, add_bias: bool, *mask: Any, **rest: Any) -> None:
        """`mask` and `rest` go to the core attention."""
        qkv: Projection = (
            self._part("layernorm_qkv", LayerNormLinear) if self.input_layernorm else self._part("qkv", Linear)
        )
        qkv._add_to(request, "qkv.")
        self._part("core_attention", DotProductAttention)._add_to(request, *mask, **rest)
        self._part("proj", Linear)._add_to(request, "proj.", add_bias)
        request.options.append(
            f"heads={self.num_attention_heads} groups={self.num_gqa_groups} "
            f"head_size={self.hidden_size_per_attention_head} interleaved={bool(self.qkv_weight_interleaved):d} "
            f"rope_interleaved={bool(self.rotary_pos_interleaved):d}"
        )
        if rotary_pos_emb is not None:
            pair = rotary_pos_emb if isinstance(rotary_pos_emb, tuple | list) else (rotary_pos_emb, rotary_pos_emb)
            request.inputs["query_angles"], request.inputs["key_angles"] = pair

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Any:
        request = Request("multihead_attention", "x", hidden_states, is_first_microbatch)
        self._add_to(
            request,
            rotary_pos_emb,
            not self.return_bias,
            attention_mask,
            None,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            core_attention_bias_type,
            encoder_output=encoder_output,
            inference_params=inference_params,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
        )
        bias = self.proj._returned_bias(self.return_bias)
        return run_branch(request, self, bias, self.return_layernorm_output and self.input_layernorm)
