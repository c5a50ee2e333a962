"""DotProductAttention."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import ops
from octavo._spec.attention import LAYOUTS, Scores, checked_softcap
from octavo._spec.blocks import within
from octavo._spec.masks import window_bounds
from octavo.pytorch._call.parallel import ContextSplit
from octavo.pytorch._call.request import Request, RngTracker
from octavo.pytorch._call.run import run
from octavo.pytorch._call.sharding import Cut
from octavo.pytorch._layers import arguments, fp8_ends
from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._layers.masks import HostCheck, Lengths, length_inputs, mask_inputs
from octavo.pytorch._layers.module import Device, Module
from octavo.pytorch._quantization.tensor import QuantizedTensor

Window = tuple[int, int] | None

_MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding,causal",
    "causal,padding",
    "padding_causal_bottom_right",
    "arbitrary",
)
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def _is_bottom_right(mask_type: str, bottom_right_diagonal: bool | None) -> bool:
    if "causal" in mask_type:
        return mask_type.endswith("bottom_right")
    return bottom_right_diagonal is None or bool(bottom_right_diagonal)


# Transformer Engine's switch for reproducible runs, which must not stop working when the import changes.
_NONDETERMINISM_FORBIDDEN = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"


def must_be_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or _NONDETERMINISM_FORBIDDEN


class Masking(NamedTuple):
    """Which keys a query sees in one call. None stands for what the mask type implies."""

    attention_mask: Any
    mask_type: str
    window: Window
    bottom_right: bool | None
    cache: InferenceParams | None


class Bias(NamedTuple):
    kind: str
    values: Tensor | None
    alibi_slopes: Tensor | None


class AttentionCall(NamedTuple):
    """The arguments that a layer hands on to its attention."""

    masking: Masking
    bias: Bias
    lengths: Lengths


def as_keywords(call: AttentionCall) -> dict[str, Any]:
    """For `DotProductAttention` or `MultiheadAttention`."""
    masking, bias, lengths = call
    return {
        "attention_mask": masking.attention_mask,
        "attn_mask_type": masking.mask_type,
        "window_size": masking.window,
        "bottom_right_diagonal": masking.bottom_right,
        "inference_params": masking.cache,
        "core_attention_bias_type": bias.kind,
        "core_attention_bias": bias.values,
        "alibi_slopes": bias.alibi_slopes,
        "cu_seqlens_q": lengths.q,
        "cu_seqlens_kv": lengths.kv,
        "cu_seqlens_q_padded": lengths.q_padded,
        "cu_seqlens_kv_padded": lengths.kv_padded,
    }


@with_arguments(arguments.LAYER, arguments.ATTENTION)
class DotProductAttention(Module):
    """Attention on given heads: `softmax(Q K^T * scale + bias) V`, over the keys that each query may see.

    A query sees a key only if the mask type, the window, the lengths and the call's mask all let it. One that sees no
    key gives zeros. The matrix of scores is never stored. The layer has no parameter but `softmax_offset` [heads], if
    the softmax is learnable, and `autocast` quantizes it only under a recipe with `fp8_dpa` or `fp8_mha`.
    docs/attention.md is the guide.

    Args:
        {num_attention_heads}
        kv_channels: The size of each head, or a pair of sizes: that of the queries and keys, and that of the values.
        {num_gqa_groups, attention_dropout, qkv_format, attn_mask_type, window_size, bottom_right_diagonal}
        sequence_parallel: No effect here, since attention always takes all of its heads' tokens.
        {tp_size}
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`, from whose stream `model-parallel-rng`
            dropout is then drawn.
        tp_group: The process group of tensor parallelism. Give the numbers of heads of the whole layer. Each rank then
            passes its share of the heads, and nothing is exchanged.
        {layer_number, attention_type, cp_group, cp_global_ranks, cp_stream, cp_comm_type}
        softmax_scale: What the products of queries and keys are multiplied by. The default is `1 / sqrt(size)`, for the
            size of a query's head.
        {softmax_type}
        return_max_logit: Also returns each head's largest visible score.
        name: A name for the layer, which is kept as its attribute `name`.
        {softcap}

    Example:
        ```python
        attention = te.DotProductAttention(num_attention_heads=4, kv_channels=8, num_gqa_groups=2)
        q = torch.randn(6, 1, 4, 8)  # sequence, batch, heads, size
        k, v = torch.randn(2, 6, 1, 2, 8)
        assert attention(q, k, v).shape == (6, 1, 32)
        ```
    """

    softmax_offset: Tensor
    _softcap: float | None = None  # also of a module that was pickled without it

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
        softcap: float | None = None,
    ) -> None:
        super().__init__(name=name)
        self._join(tp_group, tp_size, sequence_parallel)
        self.softmax_type = _checks.one_of(self, "softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.return_max_logit = return_max_logit
        heads = self.num_attention_heads = _checks.size(self, "num_attention_heads", num_attention_heads)
        groups = heads if num_gqa_groups is None else _checks.size(self, "num_gqa_groups", num_gqa_groups)
        _checks.require(heads % groups == 0, self, "num_gqa_groups", f"a divisor of the {heads} heads", groups)
        self.num_attention_heads = self._share("num_attention_heads", heads)
        self.num_gqa_groups = self._share("num_gqa_groups", groups)
        self._cut(softmax_offset=Cut(0, (self.num_attention_heads,)))
        qk_size, v_size = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        self.hidden_size_per_attention_head_k = _checks.size(self, "kv_channels", qk_size)
        self.hidden_size_per_attention_head_v = _checks.size(self, "kv_channels", v_size)
        self.attention_dropout = _checks.rate(self, "attention_dropout", attention_dropout)
        self.attention_type = _checks.one_of(self, "attention_type", attention_type, ("self", "cross"))
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        # Python's own numbers, since torch.compile takes NumPy's for tensors.
        self.window_size = None if window_size is None else self._window("no_mask", window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_scale = None if softmax_scale is None else float(softmax_scale)
        self.softcap = softcap
        self.layer_number = layer_number or 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self._host_check = HostCheck()
        _checks.one_of(self, "qkv_format", qkv_format, LAYOUTS)
        self._window(attn_mask_type, window_size)
        self._place(None)
        DotProductAttention.set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    @property
    def softcap(self) -> float | None:
        return self._softcap

    @softcap.setter
    def softcap(self, value: float | None) -> None:
        self._softcap = checked_softcap(self, value)

    @with_arguments(arguments.ATTENTION)
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Spreads each sequence over the ranks of a group. Only self attention can be spread.

        Args:
            {cp_group, cp_global_ranks, cp_stream, cp_comm_type}
        """
        context = ContextSplit.of(self, cp_group, cp_comm_type)
        if context is not None:
            _checks.require(self.attention_type == "self", self, "cp_group", "None in cross attention", cp_group)
            traders = context.group if context.exchange == "a2a" else context.inner
            if traders is not None and self.num_gqa_groups % traders.ranks:
                expected = f"a multiple of the {traders.ranks} ranks of cp_group under a2a"
                _checks.require(False, self, "a rank's num_gqa_groups", expected, self.num_gqa_groups)
        self._context, self._cp_comm_type, self.cp_global_ranks = context, cp_comm_type, cp_global_ranks

    def _place(self, device: Device) -> None:
        """Makes the parameter, if there is one, on this device."""
        if self.softmax_type == "learnable":
            self._new_parameter("softmax_offset", (self.num_attention_heads,), None, device)
            self._finish_construction(device)

    def _initialize(self) -> None:
        if self.softmax_type == "learnable":
            self.softmax_offset.zero_()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state_dict.pop(prefix + "fused_attention._extra_state", None)  # where Transformer Engine once kept scales
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _window(self, mask_type: str, window: Window) -> tuple[int, int]:
        _checks.one_of(self, "attn_mask_type", mask_type, _MASK_TYPES)
        return window_bounds(self, mask_type, window)

    def _masking(
        self, mask: Any, mask_type: str | None, window: Window, bottom_right: bool | None, cache: InferenceParams | None
    ) -> Masking:
        """A call's arguments, with this module's settings for those that it leaves out."""
        return Masking(
            mask,
            mask_type or self.attn_mask_type,
            self.window_size if window is None else window,
            self.bottom_right_diagonal if bottom_right is None else bottom_right,
            cache,
        )

    def _handed_on(self, call: AttentionCall, to: "DotProductAttention") -> AttentionCall:
        """A call that has this module's settings, as the attention that took its place would complete it."""
        return call if to is self else AttentionCall(to._masking(*call.masking), call.bias, call.lengths)

    def _band(self, masking: Masking) -> tuple[int, int, bool]:
        """How far a query sees to the left and to the right of a diagonal, and whether that is at the bottom right."""
        left, right = self._window(masking.mask_type, masking.window)
        return left, right, _is_bottom_right(masking.mask_type, masking.bottom_right)

    def _counts_from_the_end(self, masking: Masking, bias: Bias) -> bool:
        """Whether a query's result depends on how many queries follow it."""
        left, right, bottom_right = self._band(masking)
        return bottom_right and (left != -1 or right != -1 or bias.kind == "alibi")

    def _add_masks(self, request: Request, name: str, layout: str, masking: Masking, lengths: Lengths) -> bool:
        """Says whether there is a mask beside what the mask type does."""
        mask_type = masking.mask_type
        first, keys = next(iter(request.inputs.values())), request.inputs.get("k")
        # Few callers who bring keys of another length say that their attention is cross.
        cross = self.attention_type == "cross" or (keys is not None and keys.shape[:-2] != first.shape[:-2])
        cached, inputs = masking.cache is not None, {}
        if cached:
            inputs = {"cu_seqlens_q": lengths.q, "cu_seqlens_kv": lengths.kv}
            inputs["cu_seqlens_q_padded"] = lengths.q_padded if layout == "thd" else None
        elif layout == "thd" or any(sums is not None for sums in lengths):
            inputs = length_inputs(self, layout, lengths, cross)
        masks = mask_inputs(self, masking.attention_mask, mask_type, first, layout, lengths, cross, cached)
        extra = "attention_mask" in masks and mask_type != "arbitrary"
        if masks and not torch.compiler.is_compiling() and self._context is None:
            queries = first.shape[1 if layout == "bshd" else 0] if first.dim() > 1 else 1
            bottom_right = cached or _is_bottom_right(mask_type, masking.bottom_right)
            key = "padding_q" if "padding_q" in masks else "attention_mask"
            request.check(HostCheck.run, (self._host_check, masks[key]), (key, extra, bottom_right, queries))
        for key, tensor in (inputs | masks).items():
            if tensor is not None:
                request.inputs[within(name, key)] = tensor
        return extra

    def _check_cache(self, cache: object) -> None:
        fits = isinstance(cache, InferenceParams) and self.attention_type == "self"
        _checks.require(fits, self, "inference_params", "an InferenceParams, in self attention", cache)

    def _add_bias(self, request: Request, name: str, bias: Bias) -> None:
        kind = _checks.one_of(self, "core_attention_bias_type", bias.kind, _BIAS_TYPES)
        fits = (bias.values is not None) == kind.endswith("scale_bias")
        _checks.require(fits, self, "core_attention_bias", "given exactly for pre_scale_bias and post_scale_bias", kind)
        _checks.require(
            bias.alibi_slopes is None or kind == "alibi", self, "alibi_slopes", "given only for alibi", kind
        )
        if bias.values is not None:
            request.inputs[within(name, "attention_bias")] = bias.values
        if bias.alibi_slopes is not None:
            request.inputs[within(name, "alibi_slopes")] = bias.alibi_slopes

    def _describe(self, request: Request, name: str, layout: str, call: AttentionCall) -> Scores:
        """Adds all its inputs but q, k and v."""
        masking, bias, lengths = call
        left, right, bottom_right = self._band(masking)
        extra_mask = self._add_masks(request, name, layout, masking, lengths)
        if masking.cache is not None:
            self._check_cache(masking.cache)
            masking.cache._add_to(request, self, masking.cache._number_of(self.layer_number), layout)
        if bias.kind != "no_bias" or bias.values is not None or bias.alibi_slopes is not None:
            self._add_bias(request, name, bias)
        if self.softmax_type == "learnable":
            request.inputs[within(name, "softmax_offset")] = self.softmax_offset.to(request.device)
        if self._context is not None:
            request.across_ranks().context = self._context
        if self._split is not None:
            request.across_ranks().tensor = self._split.group
            known = bias.kind != "alibi" or bias.alibi_slopes is not None
            _checks.require(known, self, "alibi_slopes", "given for this rank's heads under tensor parallelism", None)
        dropout = float(self.attention_dropout) if self.training else 0.0
        if dropout:
            request.add_seed(self.get_rng_state_tracker)
        return Scores(
            left,
            right,
            bottom_right,
            None if self.softmax_scale is None else float(self.softmax_scale),
            dropout,
            extra_mask,
            pre_scale_bias=bias.kind == "pre_scale_bias",
            alibi=bias.kind == "alibi",
            off_by_one=self.softmax_type == "off-by-one",
            deterministic=must_be_deterministic(),
            varying_lengths=layout != "thd" and self._context is None,
            softcap=None if self._softcap is None else float(self._softcap),
        )

    def _unpack(
        self, name: str, packed: Tensor, count: int, axis: int, replaced: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        alone = all(tensor is None for tensor in replaced)
        _checks.require(alone, self, name, "given in place of the tensors that it packs", "both")
        _checks.require(axis in (-3, -2), self, "qkv_interleave_dim", "-3 or -2", axis)
        if packed.dim() < 4 or packed.shape[axis] != count:
            _checks.require(False, self, name, f"of size {count} on axis {axis}", tuple(packed.shape))
        return packed.unbind(axis)

    def _checked(self, name: str, tensor: Tensor | None, heads: int, size: int) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{type(self).__name__}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.shape[-2:] != (heads, size):
            _checks.require(False, self, f"the heads and size of {name}", str((heads, size)), tuple(tensor.shape))
        return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor

    @with_arguments(arguments.CALL)
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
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
    ) -> Any:
        """Attends from the queries to the keys and values.

        Args:
            query_layer: The queries: [sequence, batch, heads, size] for `"sbhd"`, [batch, sequence, heads, size] for
                `"bshd"`, or [tokens, heads, size] for `"thd"`.
            key_layer: The keys, in the same layout, with `num_gqa_groups` heads. Their sequences may have another
                length.
            value_layer: The values, shaped like the keys but for the size of a head.
            {attention_mask}
            qkv_format: The layout for this call, in place of the layer's.
            {cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv}
            {attn_mask_type, window_size, bottom_right_diagonal, checkpoint_core_attention, core_attention_bias_type}
            {core_attention_bias, alibi_slopes, fast_zero_fill, inference_params, pad_between_seqs}
            fp8_output: Under a recipe with `fp8_dpa` or `fp8_mha`, returns the result as a `QuantizedTensor` in E4M3.
                That is a further cast, with a scale of its own, and saves no time.
            bf16_backward: No effect. The backward pass never runs in FP8.
            num_splits: No effect. It is accepted for programs written for Transformer Engine.
            score_mod: Not supported. Giving one raises `NotImplementedError`.
            score_mod_bprop: Not supported, like `score_mod`.
            score_mod_tensors: Not supported, like `score_mod`.
            score_mod_bprop_tensors: Not supported, like `score_mod`.
            qkv_layer: The queries, keys and values stacked in one tensor, in place of the first three arguments.
            kv_layer: The keys and values stacked in one tensor, in place of `key_layer` and `value_layer`.
            qkv_interleave_dim: The axis on which those are stacked: -3, before the heads, or -2, after them.

        Returns:
            The result in the queries' layout, with the heads merged into a last axis of `heads * value size`. With
            `return_max_logit` it is a pair of that and the largest scores, [heads], which have no gradient.
        """
        is_usual = inference_params is None and not (fp8_output or self.return_max_logit)
        found = self._repeat(locals()) if is_usual and not torch.compiler.is_compiling() else None
        if isinstance(found, tuple):
            return found[0]
        _checks.not_yet(
            self,
            score_mod=score_mod,
            score_mod_bprop=score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        if qkv_layer is not None:
            replaced = (query_layer, key_layer, value_layer, kv_layer)
            query_layer, key_layer, value_layer = self._unpack("qkv_layer", qkv_layer, 3, qkv_interleave_dim, replaced)
        elif kv_layer is not None:
            key_layer, value_layer = self._unpack("kv_layer", kv_layer, 2, qkv_interleave_dim, (key_layer, value_layer))
        q = self._checked("query_layer", query_layer, self.num_attention_heads, self.hidden_size_per_attention_head_k)
        request = Request("attention" if inference_params is None else "cached_attention", "q", q)
        request.prepare = found
        request.inputs["k"] = self._checked(
            "key_layer", key_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_k
        )
        request.inputs["v"] = self._checked(
            "value_layer", value_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_v
        )
        layout = _checks.one_of(self, "qkv_format", qkv_format or self.qkv_format, LAYOUTS)
        call = AttentionCall(
            self._masking(attention_mask, attn_mask_type, window_size, bottom_right_diagonal, inference_params),
            Bias(core_attention_bias_type, core_attention_bias, alibi_slopes),
            Lengths(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        )
        scores = self._describe(request, "", layout, call)
        spec = ops.DotProductAttention(layout, scores, bool(self.return_max_logit), request.label)
        out, *max_logits = run(request, spec, self._caller if inference_params is None else None)
        if fp8_output:
            out = fp8_ends.cast_output(request, out)
        return (out, max_logits[0].detach()) if max_logits else out
