"""MultiheadAttention."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import ops
from octavo._spec.blocks import Attention, Blocks, ClearPadding, Norm, within
from octavo._spec.layers import Branch
from octavo._spec.settings import role_name
from octavo.pytorch._call.parallel import Parallelism
from octavo.pytorch._call.request import Request, RngTracker
from octavo.pytorch._call.run import run
from octavo.pytorch._layers import arguments, parts
from octavo.pytorch._layers.attention import AttentionCall, Bias, DotProductAttention, Window, as_keywords
from octavo.pytorch._layers.composite import Composite
from octavo.pytorch._layers.linear import LayerNormLinear, Linear, Projection
from octavo.pytorch._layers.masks import Lengths, length_inputs
from octavo.pytorch._layers.module import Device, InitMethod, Module
from octavo.pytorch._layers.norm import LayerNorm, NormModule, RMSNorm
from octavo.pytorch._layers.padding import clear_own, clear_unseen

Angles = Tensor | tuple[Tensor, Tensor] | None

HEADS = ("num_attention_heads", "num_gqa_groups", *(f"hidden_size_per_attention_head_{side}" for side in "kv"))


class _L2Normalization(Module):
    """x / sqrt(sum(x^2) + eps)."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = float(eps)

    def forward(self, x: Tensor) -> Tensor:
        norm = Norm("", "L2Normalization", float(self.eps))
        return run(Request("norm", "x", x), ops.Sequential((norm,), label="norm"))[0]


def setting_of(core: str, name: str) -> property:
    """A layer's attribute that the core attention which it built holds, so that assigning to either takes effect."""
    return property(
        lambda layer: getattr(getattr(layer, core), name),
        lambda layer, value: setattr(getattr(layer, core), name, value),
    )


@with_arguments(arguments.LAYER, arguments.ATTENTION)
class MultiheadAttention(Composite):
    """Attention with its projections, in one call: `y = proj(attention(qkv(x)))`.

    The steps are an optional norm, the projection to queries, keys and values, optional RoPE and norms on the heads,
    `DotProductAttention`, and the output projection. Inside `autocast` the projections are quantized. The parameters
    lie in these parts:

    - in self attention `qkv`, or with `input_layernorm` `layernorm_qkv`;
    - in cross attention `query_layer`, or with `input_layernorm` `layernorm_query`, and then `key_value`;
    - `q_norm` and `k_norm`, if `qk_norm_type` asks for norms with parameters;
    - `core_attention` and `proj`.

    Args:
        {hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon, init_method}
        {output_layer_init_method, layer_number, attn_mask_type, window_size, bottom_right_diagonal, tp_group, tp_size}
        {num_gqa_groups, fuse_wgrad_accumulation, get_rng_state_tracker, sequence_parallel, params_dtype, return_bias}
        return_layernorm_output: With `input_layernorm`, also returns the norm's output, as the last result.
        input_layernorm: Begins with a norm of the input.
        attention_type: `"self"`, or `"cross"` to project the keys and values from the call's `encoder_output`.
        {set_parallel_mode, fuse_qkv_params, zero_centered_gamma, qkv_weight_interleaved, rotary_pos_interleaved}
        {ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad, bias, normalization, device}
        {qkv_format, name, qk_norm_type, qk_norm_eps, qk_norm_before_rope, seq_length, micro_batch_size, softmax_type}
        {softcap}

    Example:
        ```python
        attention = te.MultiheadAttention(32, num_attention_heads=4, qkv_format="bshd", device="cpu")
        with te.autocast():
            y = attention(torch.randn(2, 6, 32))  # batch, sequence, hidden
        assert y.shape == (2, 6, 32)
        ```
    """

    q_norm: Any
    k_norm: Any
    _core: DotProductAttention  # as it was built, whatever has taken its place since
    _places: ClassVar[dict[str, str]] = {
        "qkv": "qkv",
        "layernorm_qkv": "qkv",
        "query_layer": "query",
        "layernorm_query": "query",
        "key_value": "key_value",
        "proj": "proj",
    }

    attn_mask_type = setting_of("_core", "attn_mask_type")
    window_size = setting_of("_core", "window_size")
    bottom_right_diagonal = setting_of("_core", "bottom_right_diagonal")
    qkv_format = setting_of("_core", "qkv_format")
    softcap = setting_of("_core", "softcap")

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
        *,
        softcap: float | None = None,
    ) -> None:
        super().__init__(name=name)
        self._join(tp_group, tp_size, sequence_parallel, splits=False)
        _checks.require(set_parallel_mode or self.tp_size == 1, self, "set_parallel_mode", "True on many ranks", False)
        if qk_norm_type is not None:
            _checks.one_of(self, "qk_norm_type", qk_norm_type, ("RMSNorm", "LayerNorm", "L2Normalization"))
        self.hidden_size = _checks.size(self, "hidden_size", hidden_size)
        heads = _checks.size(self, "num_attention_heads", num_attention_heads)
        head_size = _checks.size(self, "kv_channels", hidden_size // heads if kv_channels is None else kv_channels)
        core_attention = self._maker_of(DotProductAttention)(
            heads,
            head_size,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            tp_size=tp_size,
            tp_group=tp_group,
            get_rng_state_tracker=get_rng_state_tracker,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            softcap=softcap,
        )
        core_attention._place(device)
        vars(self)["_core"] = core_attention  # and not as a second child
        self.num_attention_heads, self.num_gqa_groups = (
            core_attention.num_attention_heads,
            core_attention.num_gqa_groups,
        )
        groups = self.num_gqa_groups * self.tp_size
        self.hidden_size_per_attention_head = head_size
        self.attention_type = attention_type
        self.qk_norm_type = qk_norm_type
        self.qk_norm_before_rope = qk_norm_before_rope
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved

        shared: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "ub_overlap_ag": ub_overlap_ag,
            "ub_overlap_rs": ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_overlap_rs_dgrad,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        if qk_norm_type is None:
            self.q_norm = self.k_norm = None
        elif qk_norm_type == "L2Normalization":
            self.q_norm = self.k_norm = _L2Normalization(qk_norm_eps)
        else:
            kind = self._maker_of(RMSNorm) if qk_norm_type == "RMSNorm" else self._maker_of(LayerNorm)
            self.q_norm = kind(head_size, qk_norm_eps, dtype=params_dtype, device=device)
            self.k_norm = kind(head_size, qk_norm_eps, dtype=params_dtype, device=device)

        def project(role: str, rows: dict[str, int], normed: bool, split: bool = not fuse_qkv_params) -> Projection:
            options = {**shared, "init_method": init_method, "parameters_split": rows if split else None}
            options.update(name=role_name(name, role))
            options.update(
                parallel_mode="column", _sections=() if split or self.qkv_weight_interleaved else [*rows.values()]
            )
            if not normed:
                return self._maker_of(Linear)(hidden_size, sum(rows.values()), **options)
            options.update(normalization=normalization, zero_centered_gamma=zero_centered_gamma)
            options.update(return_layernorm_output=return_layernorm_output)
            return self._maker_of(LayerNormLinear)(hidden_size, sum(rows.values()), layernorm_epsilon, **options)

        query, key_value = {"query": heads * head_size}, {"key": groups * head_size, "value": groups * head_size}
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, project("qkv", query | key_value, input_layernorm))
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            split = input_layernorm and not fuse_qkv_params
            self.add_module(self._first, project("query", query, input_layernorm, split))
            self.key_value = project("key_value", key_value, normed=False)
        self.core_attention = core_attention
        shared.update(init_method=output_layer_init_method, return_bias=return_bias, name=role_name(name, "proj"))
        self.proj = self._maker_of(Linear)(heads * head_size, hidden_size, parallel_mode="row", **shared)

    @with_arguments(arguments.ATTENTION)
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Spreads each sequence over the ranks of a group. Only self attention can be spread.

        Args:
            {cp_group, cp_global_ranks, cp_stream, cp_comm_type}
        """
        for core in dict.fromkeys((self._core, self.core_attention)):
            core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _can_fuse(self) -> bool:
        if self.q_norm is None or self.k_norm is None:
            norms = self.q_norm is self.k_norm
        elif isinstance(self.q_norm, _L2Normalization):
            norms = self.q_norm is self.k_norm and self._fuses("q_norm", _L2Normalization)
        else:
            norms = self._fuses("q_norm", NormModule) and self._fuses("k_norm", NormModule)
        return (
            norms
            and self._fuses(self._first, LayerNormLinear if self.input_layernorm else Linear)
            and (self.attention_type != "cross" or self._fuses("key_value", Linear))
            and self._fuses("core_attention", DotProductAttention)
            and self._fuses("proj", Linear)
        )

    def _describe(
        self, request: Request, name: str, rotary_pos_emb: Angles, call: AttentionCall, add_bias: bool = True
    ) -> Branch:
        """Adds all its inputs but `encoder_output`."""
        cross = self.attention_type == "cross"
        first: Projection = self._part(self._first)
        norm, projection = first._describe(request, within(name, "query" if cross else "qkv"))
        key_value: Blocks | None = None
        if cross:
            key_value = self.key_value._describe(request, within(name, "key_value")).body
        if isinstance(rotary_pos_emb, (tuple, list)):
            request.inputs[within(name, "query_angles")], request.inputs[within(name, "key_angles")] = rotary_pos_emb
        elif rotary_pos_emb is not None:
            request.inputs[within(name, "query_angles")] = rotary_pos_emb
        layout, core = self._core.qkv_format, self._part("core_attention")
        if core is not self._core:
            parts.check_replacement(self, "core_attention", core, self._core, ("attention_type", *HEADS))
        scores = core._describe(request, name, layout, self._core._handed_on(call, core))
        if key_value is not None:
            key_value = (ClearPadding(key_value, name, "clear_key_padding"),)
            key_value = clear_unseen(request, name, key_value, "encoder_output", layout)
        proj = self._part("proj")._describe(request, within(name, "proj"), add_bias).body
        q_norm = k_norm = l2_eps = None
        if isinstance(self.q_norm, _L2Normalization):
            l2_eps = float(self.q_norm.eps)
        elif self.q_norm is not None:
            q_norm = self.q_norm._describe(request, within(name, "q_norm"))
            k_norm = self.k_norm._describe(request, within(name, "k_norm"))
        attention = Attention(
            self.num_attention_heads,
            self.num_gqa_groups,
            self.hidden_size_per_attention_head,
            scores,
            name,
            interleaved=bool(self.qkv_weight_interleaved),
            rope_interleaved=bool(self.rotary_pos_interleaved),
            q_norm=q_norm,
            k_norm=k_norm,
            qk_l2_eps=l2_eps,
            qk_norm_before_rope=self.q_norm is not None and bool(self.qk_norm_before_rope),
            key_value=key_value,
        )
        return Branch(norm, (*projection, attention, *proj))

    def _split_heads(self, projected: Tensor, counts: list[int]) -> list[Tensor]:
        """`counts` has each result's heads per group."""
        groups, size = self.num_gqa_groups, self.hidden_size_per_attention_head
        tokens = projected.flatten(0, -2) if self._core.qkv_format == "thd" else projected
        if self.qkv_weight_interleaved:
            return [
                part.flatten(-3, -2) for part in tokens.unflatten(-1, (groups, sum(counts), size)).split(counts, -2)
            ]
        return list(tokens.unflatten(-1, (groups * sum(counts), size)).split([groups * count for count in counts], -2))

    def _rotated(self, heads: Tensor, side: str, angles: Tensor, call: AttentionCall, ranks: Parallelism) -> Tensor:
        """`side` is q or kv."""
        layout, cache = self._core.qkv_format, call.masking.cache
        request = Request("rope", "x", heads)
        inputs: dict[str, Tensor | None] = {"angles": angles}
        if cache is not None:
            cache._check_angles(angles)  # a GPU would only give NaN
            cached, inputs["cu_seqlens"] = cache._step_of(heads, layout)
            inputs["start_positions"] = cached.contiguous()
        elif layout == "thd":
            lengths = length_inputs(self, layout, call.lengths, self.attention_type == "cross")
            sums = f"cu_seqlens_{side}" if f"cu_seqlens_{side}" in lengths else "cu_seqlens_q"
            inputs.update(cu_seqlens=lengths[sums], cu_seqlens_padded=lengths[f"{sums}_padded"])
        request.inputs.update({name: tensor for name, tensor in inputs.items() if tensor is not None})
        group = None if ranks.context is None else ranks.context.place()
        return run(request, ops.Rope(layout, bool(self.rotary_pos_interleaved), group))[0]

    def _call_parts(
        self,
        x: Tensor,
        memory: Tensor | None,
        is_first_microbatch: bool | None,
        rotary_pos_emb: Angles,
        call: AttentionCall,
        hints: dict[str, Any],
    ) -> Any:
        layout, ranks = self._core.qkv_format, parts.ranks_of(self, self._core, self.sequence_parallel)
        if isinstance(self.core_attention, DotProductAttention):  # its call checks the heads, which a hook may change
            parts.check_replacement(self, "core_attention", self.core_attention, self._core, ("attention_type",))
        padding = parts.Padding(self._core, x, layout, call, ranks)
        rows = "clear_padding" if memory is None else "clear_query_padding"
        returns_normed = self.return_layernorm_output and self.input_layernorm
        first = parts.call_part(
            self, self._first, padding.cleared(x, rows), returns_normed, is_first_microbatch=is_first_microbatch
        )
        per_group = self.num_attention_heads // self.num_gqa_groups
        if memory is None:
            q, k, v = self._split_heads(parts.biased(first), [per_group, 1, 1])
        else:
            memory = padding.cleared(memory, "clear_key_padding")
            key_value = parts.call_part(self, "key_value", memory, is_first_microbatch=is_first_microbatch)
            (q,) = self._split_heads(parts.biased(first), [per_group])
            k, v = self._split_heads(parts.biased(key_value), [1, 1])

        def prepared(heads: Tensor, side: str, norm: Any, angles: Tensor | None) -> Tensor:
            if norm is not None and self.qk_norm_before_rope:
                heads = parts.call_on_share(norm, heads, ranks.tensor)
            if angles is not None:
                heads = self._rotated(heads, side, angles, call, ranks)
            if norm is not None and not self.qk_norm_before_rope:
                heads = parts.call_on_share(norm, heads, ranks.tensor)
            return heads

        pair = rotary_pos_emb if isinstance(rotary_pos_emb, (tuple, list)) else (rotary_pos_emb, rotary_pos_emb)
        q, k = prepared(q, "q", self.q_norm, pair[0]), prepared(k, "kv", self.k_norm, pair[1])
        context = parts.as_sequence(self.core_attention(q, k, v, qkv_format=layout, **as_keywords(call), **hints))[0]
        axes = q.dim() - 2
        if context.shape[:axes] != q.shape[:axes]:
            expected = f"in the layout {layout}, like the queries {list(q.shape)}"
            _checks.require(False, self, "the result of core_attention", expected, list(context.shape))
        context = context.reshape(*first.out.shape[:-1], math.prod(context.shape[axes:]))
        last = parts.call_part(self, "proj", context, is_first_microbatch=is_first_microbatch)
        out = padding.cleared(last.out if self.return_bias else parts.biased(last), rows)
        rest = [out.new_empty(0) if last.bias is None else last.bias] if self.return_bias else []
        rest += [first.normed] if first.normed is not None and returns_normed else []
        return (out, *rest) if rest else out

    @with_arguments(arguments.CALL)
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
        """Projects the tokens, attends, and projects the result. It adds no residual.

        Args:
            {hidden_states, attention_mask}
            encoder_output: The tokens from which cross attention takes its keys and values, in the same layout and with
                the same last axis as `hidden_states`. Give it exactly if `attention_type` is `"cross"`.
            {attn_mask_type, window_size, bottom_right_diagonal, is_first_microbatch, checkpoint_core_attention}
            {inference_params, rotary_pos_emb, core_attention_bias_type, core_attention_bias, alibi_slopes}
            {cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv}
            {fast_zero_fill, pad_between_seqs}

        Returns:
            The result, shaped like `hidden_states`. With `return_bias` or `return_layernorm_output` it is a tuple of
            the result, then the bias of `proj` if that is asked for, and then the norm's output if that is.
        """
        found = self._repeat(locals()) if inference_params is None and not torch.compiler.is_compiling() else None
        if isinstance(found, tuple):
            return self._branch_results(found, self.proj._returned_bias(True) if self.return_bias else None)
        request = Request("multihead_attention", "x", hidden_states, is_first_microbatch)
        fits = (encoder_output is not None) == (self.attention_type == "cross")
        _checks.require(fits, self, "encoder_output", "given exactly if attention_type is cross", self.attention_type)
        call = AttentionCall(
            self._core._masking(attention_mask, attn_mask_type, window_size, bottom_right_diagonal, inference_params),
            Bias(core_attention_bias_type, core_attention_bias, alibi_slopes),
            Lengths(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        )
        if not self._is_one_call():
            hints = parts.hints(
                checkpoint_core_attention, max_seqlen_q, max_seqlen_kv, fast_zero_fill, pad_between_seqs
            )
            return self._call_parts(hidden_states, encoder_output, is_first_microbatch, rotary_pos_emb, call, hints)
        request.prepare, request.undescribed = found, self.proj._biases() if self.return_bias else ()
        if encoder_output is not None:
            request.inputs["encoder_output"] = encoder_output
        branch = self._describe(request, "", rotary_pos_emb, call, add_bias=not self.return_bias)
        bias = self.proj._returned_bias(self.return_bias)
        blocks = branch.blocks(self.return_layernorm_output and self.input_layernorm)
        layout = self._core.qkv_format
        if encoder_output is None:
            blocks = clear_unseen(request, "", (ClearPadding(blocks),), "x", layout, inference_params)
        else:
            blocks = (ClearPadding(blocks, "", "clear_query_padding"),)
            blocks = clear_own(request, "", blocks, "x", layout, by_mask=False)
        return self._run_branch(request, blocks, bias, layout)
