"""TransformerLayer."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import ops
from octavo._spec.blocks import Add
from octavo._spec.layers import Branch, drops, transformer_layer
from octavo._spec.settings import role_name
from octavo.pytorch import _torch
from octavo.pytorch._call.parallel import Parallelism
from octavo.pytorch._call.request import Request, RngTracker
from octavo.pytorch._call.run import run
from octavo.pytorch._layers import arguments, parts
from octavo.pytorch._layers.attention import AttentionCall, Bias, DotProductAttention, Masking, Window, as_keywords
from octavo.pytorch._layers.cache import as_layer
from octavo.pytorch._layers.composite import Composite
from octavo.pytorch._layers.experts.moe import LayerNormMoE
from octavo.pytorch._layers.masks import Lengths
from octavo.pytorch._layers.mlp import LayerNormMLP
from octavo.pytorch._layers.module import Device, InitMethod
from octavo.pytorch._layers.multihead import Angles, MultiheadAttention, setting_of
from octavo.pytorch._layers.norm import LayerNorm, NormModule, RMSNorm
from octavo.pytorch._layers.padding import clear_unseen


class _Inputs(NamedTuple):
    """What a call gives the layer's attentions."""

    angles: Angles
    own: AttentionCall
    memory: Tensor | None  # these two in a decoder
    cross: AttentionCall | None


def _lengths_over_whole_memory(
    layer: "TransformerLayer", masking: Masking, bias: Bias, lengths: Lengths, memory: Tensor
) -> Lengths:
    """For cross attention without `cu_seqlens_kv`. The queries' lengths are left out where they change no token."""
    if lengths.q is None or isinstance(masking.attention_mask, (tuple, list)):
        return Lengths()
    core = layer._cross_core
    known = getattr(layer.inter_attention, "core_attention", None) is core  # another may have a window of its own
    if known and not core._counts_from_the_end(masking, bias):
        return Lengths()
    if core.qkv_format == "thd":
        return lengths
    sequences = torch.arange(len(lengths.q), dtype=torch.int32, device=memory.device)
    return Lengths(lengths.q, sequences * memory.shape[1 if core.qkv_format == "bshd" else 0])


@with_arguments(arguments.LAYER, arguments.ATTENTION)
class TransformerLayer(Composite):
    """A whole transformer layer, which is one native call forward and one backward.

    By default it computes:

        x = x + dropout(self_attention(norm(x)))
        x = x + dropout(mlp(norm(x)))

    Inside `autocast` all its linear layers are quantized. The parameters lie in the parts `self_attention`, a
    `MultiheadAttention`, and `layernorm_mlp`, a `LayerNormMLP`. A decoder also has `inter_attention`, and
    `output_layernorm` adds `layernorm`. If you hook or replace a part, the layer calls its parts one by one, which is
    slower.

    Args:
        {hidden_size, ffn_hidden_size, num_attention_heads, num_gqa_groups, layernorm_epsilon}
        hidden_dropout: The share of each branch's output that is dropped in training, before the residual is added.
        {attention_dropout, init_method, output_layer_init_method, layer_number, kv_channels}
        self_attn_mask_type: Which keys a query sees in self attention: `"causal"`, `"no_mask"`, `"padding"`,
            `"padding_causal"`, or any other `attn_mask_type` of `DotProductAttention`.
        {window_size, bottom_right_diagonal}
        enc_dec_attn_mask_type: The mask type of a decoder's cross attention.
        enc_dec_bottom_right_diagonal: The `bottom_right_diagonal` of a decoder's cross attention.
        enc_dec_window_size: The `window_size` of a decoder's cross attention.
        {tp_group, tp_size, params_dtype, get_rng_state_tracker, fuse_wgrad_accumulation, seq_length, micro_batch_size}
        {sequence_parallel}
        apply_residual_connection_post_layernorm: Adds each branch to the output of its norm, instead of to the norm's
            input.
        output_layernorm: Moves the norm that comes before self attention to the end of the layer.
        parallel_attention_mlp: Computes `x + dropout(self_attention(norm(x)) + mlp(norm(x)))`, where each branch has a
            norm of its own. It cannot be combined with a decoder or with either of the two arguments above.
        layer_type: `"encoder"`, or `"decoder"` to put cross attention to `encoder_output` between self attention and
            the MLP. A decoder-only language model is made of `"encoder"` layers with a causal mask.
        drop_path_rate: The probability with which, in training, the self-attention branch or the MLP branch is dropped
            for a whole sequence.
        {set_parallel_mode, fuse_qkv_params, rotary_pos_interleaved, zero_centered_gamma, qkv_weight_interleaved}
        {ub_tp_comm_overlap, ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad, bias}
        {activation, activation_params, normalization, device}
        attn_input_format: The layout of the tokens: `"sbhd"` for [sequence, batch, hidden_size], `"bshd"` for
            [batch, sequence, hidden_size], or `"thd"` for sequences that are packed into [tokens, hidden_size].
        {name, qk_norm_type, qk_norm_eps, qk_norm_before_rope, softmax_type}
        moe: Makes the MLP a mixture of experts. It is a dict of those arguments of `MoE` that this layer does not have
            itself, such as `{"num_experts": 8}`. The part `layernorm_moe` then takes the place of `layernorm_mlp`. It
            cannot be combined with `parallel_attention_mlp` or `save_hidden_in_fp8`.
        {save_hidden_in_fp8}
        softcap: Bounds each scaled score s by replacing it with `softcap * tanh(s / softcap)`, in a decoder in both
            attentions. It is from 0.001 to 1000, and None or 0 turns it off. It is also an attribute, which can be
            assigned.

    Example:
        ```python
        layer = te.TransformerLayer(32, 64, num_attention_heads=4, activation="swiglu", device="cpu")
        x = torch.randn(6, 2, 32)  # sequence, batch, hidden
        with te.autocast():
            y = layer(x)
        y.square().mean().backward()
        assert y.shape == x.shape
        ```
    """

    _core: DotProductAttention  # these two as they were built, whatever has taken their place since
    _cross_core: DotProductAttention
    _places: ClassVar[dict[str, str]] = {
        "self_attention": "",
        "inter_attention": "cross",
        "layernorm_mlp": "",
        "layernorm_moe": "",
    }

    self_attn_mask_type = setting_of("_core", "attn_mask_type")
    window_size = setting_of("_core", "window_size")
    bottom_right_diagonal = setting_of("_core", "bottom_right_diagonal")
    enc_dec_attn_mask_type = setting_of("_cross_core", "attn_mask_type")
    enc_dec_window_size = setting_of("_cross_core", "window_size")
    enc_dec_bottom_right_diagonal = setting_of("_cross_core", "bottom_right_diagonal")

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod = None,
        output_layer_init_method: InitMethod = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: RngTracker = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        *,
        moe: dict[str, Any] | None = None,
        save_hidden_in_fp8: bool = False,
        softcap: float | None = None,
    ) -> None:
        super().__init__(name=name)
        self._join(tp_group, tp_size, sequence_parallel, splits=False)
        self.layer_type = _checks.one_of(self, "layer_type", layer_type, ("encoder", "decoder"))
        self.drop_path_rate = _checks.rate(self, "drop_path_rate", drop_path_rate)
        self.hidden_dropout = _checks.rate(self, "hidden_dropout", hidden_dropout)
        self.layer_number = layer_number
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        if parallel_attention_mlp:
            self._check_parallel()

        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "ub_overlap_ag": ub_tp_comm_overlap and ub_overlap_ag,
            "ub_overlap_rs": ub_tp_comm_overlap and ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_tp_comm_overlap and ub_overlap_rs_dgrad,
            "set_parallel_mode": set_parallel_mode,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        sizes = (hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon)
        attention: dict[str, Any] = {
            "layer_number": layer_number,
            "num_gqa_groups": num_gqa_groups,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
            "softcap": softcap,
            **shared,
        }
        self.self_attention = self._maker_of(MultiheadAttention)(
            *sizes,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            name=name,
            **attention,
        )
        vars(self)["_core"] = self.self_attention._core
        if layer_type == "decoder":
            self.inter_attention = self._maker_of(MultiheadAttention)(
                *sizes,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                name=role_name(name, "cross"),
                **attention,
            )
            vars(self)["_cross_core"] = self.inter_attention._core
        _checks.require(moe is None or not save_hidden_in_fp8, self, "save_hidden_in_fp8", "False with moe", True)
        mlp: Any = functools.partial(self._maker_of(LayerNormMLP), save_hidden_in_fp8=save_hidden_in_fp8)
        if moe is not None:
            mlp = functools.partial(LayerNormMoE, self, moe)
        branch = mlp(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            name=name,
            **shared,
        )
        self._mlp = "layernorm_mlp" if moe is None else "layernorm_moe"
        self.add_module(self._mlp, branch)
        if output_layernorm:
            norm = self._maker_of(LayerNorm) if normalization == "LayerNorm" else self._maker_of(RMSNorm)
            self.layernorm = norm(
                hidden_size,
                layernorm_epsilon,
                zero_centered_gamma=zero_centered_gamma,
                dtype=params_dtype,
                device=device,
            )

    @property
    def softcap(self) -> float | None:
        return self._core.softcap

    @softcap.setter
    def softcap(self, value: float | None) -> None:
        self._core.softcap = value
        if self.layer_type == "decoder":
            self._cross_core.softcap = value

    @with_arguments(arguments.ATTENTION)
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Spreads each sequence over the ranks of a group. A decoder refuses this, since it has cross attention.

        Args:
            {cp_group, cp_global_ranks, cp_stream, cp_comm_type}
        """
        for name in ("inter_attention", "self_attention")[self.layer_type != "decoder" :]:
            getattr(self, name).set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _check_parallel(self) -> None:
        fits = not (self.apply_residual_connection_post_layernorm or self.output_layernorm)
        expected = "False in a decoder, or with apply_residual_connection_post_layernorm or output_layernorm"
        _checks.require(fits and self.layer_type != "decoder", self, "parallel_attention_mlp", expected, True)

    def _check_attention(self, name: str, built: DotProductAttention) -> None:
        part = self._modules.get(name)
        if isinstance(part, MultiheadAttention) and part._core is not built:
            parts.check_replacement(self, name, part._core, built, ("attention_type", "qkv_format"))

    def _can_fuse_attention(self) -> bool:
        decoder = self.layer_type == "decoder"
        if not self._fuses("self_attention", MultiheadAttention):
            return False
        if decoder and not self._fuses("inter_attention", MultiheadAttention):
            return False
        # The single call adds a branch to its norm's output exactly if it has a norm.
        return not self.apply_residual_connection_post_layernorm or (
            self.self_attention.input_layernorm != self.output_layernorm
            and (not decoder or self.inter_attention.input_layernorm)
        )

    def _can_fuse(self) -> bool:
        return (
            self._can_fuse_attention()
            and self._fuses(self._mlp, LayerNormMLP if self._mlp == "layernorm_mlp" else LayerNormMoE)
            and (not self.output_layernorm or self._fuses("layernorm", NormModule))
        )

    def _rates(self) -> tuple[float, float]:
        """Of dropout and of drop path."""
        return (float(self.hidden_dropout), float(self.drop_path_rate)) if self.training else (0.0, 0.0)

    def _run_fused(self, request: Request, inputs: _Inputs, whole: bool) -> Sequence[Tensor]:
        """The attentions in one native call, and with `whole` the rest too."""
        dropout, drop_path = self._rates()
        if dropout or drop_path:
            request.add_seed()
        own, cross = self._part("self_attention"), None
        attention = own._describe(request, "", inputs.angles, self._core._handed_on(inputs.own, own._core))
        if inputs.memory is not None and inputs.cross is not None:
            request.inputs["encoder_output"] = inputs.memory
            inter = self._part("inter_attention")
            cross = inter._describe(
                request, "cross", inputs.angles, self._cross_core._handed_on(inputs.cross, inter._core)
            )
        mlp: Branch | None = self._part(self._mlp)._describe(request) if whole else None
        blocks = transformer_layer(
            attention,
            mlp,
            cross_attention=cross,
            output_norm=self.layernorm._describe(request, "output") if whole and self.output_layernorm else None,
            dropout=dropout,
            drop_path=drop_path,
            parallel=bool(self.parallel_attention_mlp),
            normed_residual=bool(self.apply_residual_connection_post_layernorm),
        )
        layout = self._core.qkv_format
        return self._run(request, clear_unseen(request, "", blocks, "x", layout, inputs.own.masking.cache), layout)

    def _added(self, out: Tensor, residual: Tensor, lengths: Lengths | None, ranks: Parallelism) -> Tensor:
        """residual + drop(out). Without `lengths` no path is dropped."""
        dropout, drop_path = self._rates()
        request = Request("transformer_layer", "x", out)
        request.inputs["residual"] = residual
        layout = self._core.qkv_format if drop_path and lengths is not None else ""
        _checks.not_yet("TransformerLayer with split tokens", drop_path_rate=bool(layout) and ranks.splits_tokens())
        if lengths is not None and layout == "thd":
            given = {"cu_seqlens_q": lengths.q, "cu_seqlens_q_padded": lengths.q_padded}
            request.inputs.update({name: sums for name, sums in given.items() if sums is not None})
        blocks = drops(dropout, drop_path if layout else 0.0)
        if blocks:
            request.add_seed()
            ranks.part_seeds(request.inputs)
        return run(request, ops.Sequential((*blocks, Add()), layout, request.label))[0]

    def _call_parts(self, request: Request, inputs: _Inputs, hints: dict[str, Any]) -> Any:
        x, lengths, normed = request.inputs["x"], inputs.own.lengths, self.apply_residual_connection_post_layernorm
        ranks = parts.ranks_of(self.self_attention, self._core, self.sequence_parallel)
        padding = parts.Padding(self._core, x, self._core.qkv_format, inputs.own, ranks)

        def branch(name: str, x: Tensor, normed: bool, **keywords: Any) -> tuple[Tensor, Tensor]:
            """Its output, and the residual that this is added to."""
            results = parts.call_part(
                self, name, x, normed, is_first_microbatch=request.is_first_microbatch, **keywords
            )
            return parts.biased(results), results.normed if normed and results.normed is not None else x

        def attend(name: str, x: Tensor, normed: bool, call: AttentionCall, **keywords: Any) -> tuple[Tensor, Tensor]:
            return branch(name, x, normed, rotary_pos_emb=inputs.angles, **as_keywords(call), **hints, **keywords)

        rest: list[Tensor] = []
        if self._can_fuse_attention() and not (self.parallel_attention_mlp or _torch.has_foreign_global_hooks()):
            (x,) = self._run_fused(request, inputs, whole=False)
        else:
            x = padding.cleared(x)
            attended, residual = attend("self_attention", x, normed and not self.output_layernorm, inputs.own)
            if not self.parallel_attention_mlp:
                x = self._added(attended, residual, lengths, ranks)
            if inputs.cross is not None:
                x = self._added(
                    *attend("inter_attention", x, normed, inputs.cross, encoder_output=inputs.memory), None, ranks
                )
        if self._mlp == "layernorm_moe":
            out, *rest = parts.as_sequence(getattr(self, self._mlp)(x, request.is_first_microbatch))
            gave_normed = len(rest) > 0 and getattr(rest[-1], "shape", None) == x.shape
            _checks.require(gave_normed or not normed, self, "the norm's output", "layernorm_moe's last result", None)
            residual, rest = rest[-1] if normed else x, rest[:-1] if gave_normed else rest
        else:
            out, residual = branch(self._mlp, x, normed)
        x = self._added(attended + out if self.parallel_attention_mlp else out, residual, lengths, ranks)
        if self.output_layernorm:
            x = parts.call_on_share(self.layernorm, x, ranks.tensor if ranks.sequence_parallel else None)
        x = padding.cleared(x)
        return (x, *rest) if rest else x

    @with_arguments(arguments.CALL)
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
        """Runs the layer. In a decoder, `rotary_pos_emb` and the bias reach both attentions.

        Args:
            {hidden_states, attention_mask}
            self_attn_mask_type: The mask type of self attention for this call, in place of the layer's.
            {window_size, bottom_right_diagonal}
            encoder_output: The tokens to which a decoder's cross attention attends, in the same layout and with the
                same last axis as `hidden_states`. A decoder needs it, and an encoder refuses it.
            enc_dec_attn_mask: The mask of a decoder's cross attention, in the forms of `attention_mask`.
            enc_dec_attn_mask_type: The mask type of cross attention for this call, in place of the layer's.
            enc_dec_window_size: The window of cross attention for this call, in place of the layer's.
            enc_dec_bottom_right_diagonal: The diagonal of cross attention for this call, in place of the layer's.
            {is_first_microbatch, checkpoint_core_attention, inference_params, rotary_pos_emb}
            {core_attention_bias_type, core_attention_bias, alibi_slopes, cu_seqlens_q}
            cu_seqlens_kv: The same for the keys and values, which in an encoder default to the queries'. In a decoder
                they describe `encoder_output`.
            {cu_seqlens_q_padded}
            cu_seqlens_kv_padded: The same for the sequences that `cu_seqlens_kv` describes.
            {max_seqlen_q, max_seqlen_kv, fast_zero_fill, pad_between_seqs}

        Returns:
            The result, shaped like `hidden_states`. If `moe` asks for the auxiliary loss or the counts, it is a tuple,
            as from `MoE`.
        """
        is_usual = inference_params is None and self._mlp == "layernorm_mlp"
        found = self._repeat(locals()) if is_usual and not torch.compiler.is_compiling() else None
        if isinstance(found, tuple):
            return found[0]
        request = Request("transformer_layer", "x", hidden_states, is_first_microbatch)
        decoder = self.layer_type == "decoder"
        fits = encoder_output is not None if decoder else encoder_output is None and enc_dec_attn_mask is None
        expected = "given to a decoder, and neither it nor enc_dec_attn_mask to an encoder"
        _checks.require(fits, self, "encoder_output", expected, self.layer_type)
        if self.parallel_attention_mlp:
            self._check_parallel()
        self._check_attention("self_attention", self._core)
        masking = self._core._masking(
            attention_mask, self_attn_mask_type, window_size, bottom_right_diagonal, inference_params
        )
        bias = Bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        lengths = Lengths(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded)
        # In a decoder, the keys' lengths are the encoder's.
        own_lengths = Lengths(q=cu_seqlens_q, q_padded=cu_seqlens_q_padded) if decoder else lengths
        own, cross = AttentionCall(masking, bias, own_lengths), None
        if encoder_output is not None:
            self._check_attention("inter_attention", self._cross_core)
            if (layout := self._cross_core.qkv_format) != self._core.qkv_format:
                _checks.require(False, self, "the qkv_format of inter_attention", "that of self_attention", layout)
            masking = self._cross_core._masking(
                enc_dec_attn_mask, enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal, None
            )
            if cu_seqlens_kv is None and cu_seqlens_kv_padded is None:
                lengths = _lengths_over_whole_memory(self, masking, bias, lengths, encoder_output)
            cross = AttentionCall(masking, bias, lengths)
        inputs = _Inputs(rotary_pos_emb, own, encoder_output, cross)
        if self._is_one_call():
            if inference_params is None:
                request.prepare = found
                outputs = self._run_fused(request, inputs, whole=True)
            else:
                outputs = as_layer(inference_params, self.layer_number, self._run_fused)(request, inputs, whole=True)
            return getattr(self, self._mlp).moe._results(outputs) if self._mlp == "layernorm_moe" else outputs[0]
        hints = parts.hints(checkpoint_core_attention, max_seqlen_q, max_seqlen_kv, fast_zero_fill, pad_between_seqs)
        return as_layer(inference_params, self.layer_number, self._call_parts)(request, inputs, hints)
