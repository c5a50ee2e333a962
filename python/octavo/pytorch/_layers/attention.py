"""DotProductAttention."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch import _fp8_ends
from octavo.pytorch._collectives import Group
from octavo.pytorch._inference import InferenceParams
from octavo.pytorch._module import Device, Module
from octavo.pytorch._parallel import ContextSplit, Cut, Spread
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._request import Request, RngTracker
from octavo.pytorch._shapes import Shapes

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


class Masking(NamedTuple):
    """Which keys a query sees in one call. None stands for the constructor's value."""

    attention_mask: Any
    mask_type: str | None
    window: Window
    bottom_right: bool | None
    cache: InferenceParams | None = None


class Bias(NamedTuple):
    kind: str
    values: Tensor | None
    alibi_slopes: Tensor | None


class Lengths(NamedTuple):
    """The running sums of the sequences' lengths, and where they start if gaps separate them."""

    q: Tensor | None = None
    kv: Tensor | None = None
    q_padded: Tensor | None = None
    kv_padded: Tensor | None = None


class DotProductAttention(Module):
    """softmax(Q K^T * scale) V with grouped keys and values. The result has its heads merged into one axis.

    With `return_max_logit` it gives (result, the largest masked and scaled score of each head).
    """

    softmax_offset: Tensor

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
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_scale = softmax_scale
        self.layer_number = layer_number or 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self._warned_of_mask = False
        self._shapes = Shapes()
        _checks.one_of(self, "qkv_format", qkv_format, ("sbhd", "bshd", "thd"))
        self._band_options("", attn_mask_type, window_size, bottom_right_diagonal)
        self._place(None)
        DotProductAttention.set_context_parallel_group(self, cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int] | None = None, cp_stream: Any = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Spreads each sequence over the group, or with None over none. The group brings its own ranks and stream."""
        _checks.not_yet(self, cp_comm_type=cp_comm_type == "a2a+p2p")
        group = Group.of(cp_group, self, "cp_group")
        if group is not None:
            _checks.one_of(self, "cp_comm_type", cp_comm_type, ("p2p", "all_gather", "a2a"))
            _checks.require(self.attention_type == "self", self, "cp_group", "None in cross attention", cp_group)
            fits = cp_comm_type != "a2a" or self.num_gqa_groups % group.ranks == 0
            _checks.require(
                fits,
                self,
                "a rank's num_gqa_groups",
                f"a multiple of the {group.ranks} ranks of cp_group under a2a",
                self.num_gqa_groups,
            )
        self._context = None if group is None else ContextSplit(group, cp_comm_type)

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

    def _band_options(self, prefix: str, mask_type: str, window: Window, bottom_right: bool | None) -> str:
        _checks.one_of(self, "attn_mask_type", mask_type, _MASK_TYPES)
        left = right = -1
        if window is not None:
            _checks.require(len(window) == 2, self, "window_size", "a pair (left, right)", window)
            left, right = (_checks.size(self, "window_size", side, least=-1) for side in window)
        if "causal" in mask_type:
            right, bottom_right = 0, mask_type.endswith("bottom_right")
        aligned = int(bottom_right is not False)
        return f"{prefix}window_left={left} {prefix}window_right={right} {prefix}bottom_right={aligned}"

    def _pads(self, masking: Masking) -> bool:
        return "padding" in (masking.mask_type or self.attn_mask_type)

    def _sum_inputs(self, layout: str, lengths: Lengths) -> dict[str, Tensor | None]:
        """Keys that share the queries' tensors are left out, which tells the core that their lengths are equal."""
        cross = self.attention_type == "cross"
        _checks.require(lengths.q is not None, self, "cu_seqlens_q", "given, for thd or along with the others", None)
        _checks.require(lengths.kv is not None or not cross, self, "cu_seqlens_kv", "given in cross attention", None)
        if layout != "thd":
            gaps = lengths.q_padded is not None or lengths.kv_padded is not None
            _checks.require(not gaps, self, "qkv_format", "thd with padded offsets", layout)
        inputs = {"cu_seqlens_q": lengths.q, "cu_seqlens_q_padded": lengths.q_padded}
        same_sums = lengths.kv is None or lengths.kv is lengths.q
        if cross or not same_sums or not (lengths.kv_padded is None or lengths.kv_padded is lengths.q_padded):
            inputs["cu_seqlens_kv"] = lengths.q if lengths.kv is None else lengths.kv
            inputs["cu_seqlens_kv_padded"] = lengths.kv_padded
        return inputs

    def _padding_inputs(self, mask_type: str, mask: Any) -> dict[str, Tensor | None]:
        _checks.require(mask is not None, self, "attention_mask or cu_seqlens_q", f"given for {mask_type}", None)
        if not isinstance(mask, (tuple, list)):
            is_self = self.attention_type == "self"
            _checks.require(is_self, self, "attention_mask", "a (q, kv) pair in cross attention", type(mask))
            return {"padding_q": mask}
        whole = len(mask) == 2 and mask[0] is not None and mask[1] is not None
        _checks.require(whole, self, "attention_mask", "a tensor or a (q, kv) pair", [type(part) for part in mask])
        return {"padding_q": mask[0], "padding_kv": None if mask[1] is mask[0] else mask[1]}

    def _mask_inputs(self, layout: str, mask_type: str, mask: Any, lengths: Lengths) -> dict[str, Tensor | None]:
        inputs: dict[str, Tensor | None] = {}
        if layout == "thd" or any(sums is not None for sums in lengths):
            _checks.require(
                "padding" in mask_type, self, "attn_mask_type", "a padding type for thd or cu_seqlens_q", mask_type
            )
            inputs = self._sum_inputs(layout, lengths)
        elif "padding" in mask_type:
            return self._padding_inputs(mask_type, mask)
        elif mask_type == "arbitrary":
            _checks.require(mask is not None, self, "attention_mask", "given for the mask type arbitrary", None)
            return {"attention_mask": mask}
        self._warn_of_mask(mask, "cu_seqlens_q gives the lengths" if inputs else f"the mask type is {mask_type!r}")
        return inputs

    def _warn_of_mask(self, mask: Any, reason: str) -> None:
        if mask is not None and not torch.compiler.is_compiling() and not self._warned_of_mask:
            self._warned_of_mask = True
            warnings.warn(f"attention_mask is ignored, since {reason}", stacklevel=2)

    def _add_bias(self, request: Request, prefix: str, bias: Bias) -> None:
        kind = _checks.one_of(self, "core_attention_bias_type", bias.kind, _BIAS_TYPES)
        fits = (bias.values is not None) == kind.endswith("scale_bias")
        _checks.require(fits, self, "core_attention_bias", "given exactly for pre_scale_bias and post_scale_bias", kind)
        _checks.require(
            bias.alibi_slopes is None or kind == "alibi", self, "alibi_slopes", "given only for alibi", kind
        )
        if bias.values is not None:
            request.inputs[prefix + "attention_bias"] = bias.values
        if bias.alibi_slopes is not None:
            request.inputs[prefix + "alibi_slopes"] = bias.alibi_slopes
        if kind in ("pre_scale_bias", "alibi"):
            request.options.append(f"{prefix}{kind}=1")

    def _add_to(
        self, request: Request, prefix: str, layout: str, masking: Masking, bias: Bias, lengths: Lengths
    ) -> None:
        """Adds all but the option `layout`, which the attentions of one request share."""
        mask_type = masking.mask_type or self.attn_mask_type
        window = self.window_size if masking.window is None else masking.window
        diagonal = self.bottom_right_diagonal if masking.bottom_right is None else masking.bottom_right
        request.options.append(self._band_options(prefix, mask_type, window, diagonal))
        if masking.cache is None:
            for name, tensor in self._mask_inputs(layout, mask_type, masking.attention_mask, lengths).items():
                if tensor is not None:
                    request.inputs[prefix + name] = tensor
        else:
            fits = isinstance(masking.cache, InferenceParams) and self.attention_type == "self"
            _checks.require(fits, self, "inference_params", "an InferenceParams, in self attention", masking.cache)
            masking.cache._add_to(request, self, self.layer_number, layout)
            self._warn_of_mask(masking.attention_mask, "inference_params gives the lengths")
        self._add_bias(request, prefix, bias)
        if self.softmax_type == "learnable":
            request.inputs[prefix + "softmax_offset"] = self.softmax_offset.to(request.device)
        elif self.softmax_type == "off-by-one":
            request.options.append(prefix + "off_by_one=1")
        if self.softmax_scale is not None:
            request.options.append(f"{prefix}softmax_scale={float(self.softmax_scale)}")
        self._shapes.add_to(request, prefix, may_share=layout != "thd" and self._context is None)
        if self._context is not None:
            self._context.add_to(request)
        if self._split is not None:
            Spread.of(request).tensor = self._split.group
            known = bias.kind != "alibi" or bias.alibi_slopes is not None
            _checks.require(known, self, "alibi_slopes", "given for this rank's heads under tensor parallelism", None)
        if self.training:
            request.add_dropout(prefix + "attention_dropout", self.attention_dropout, self.get_rng_state_tracker)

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
        request.inputs["k"] = self._checked(
            "key_layer", key_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_k
        )
        request.inputs["v"] = self._checked(
            "value_layer", value_layer, self.num_gqa_groups, self.hidden_size_per_attention_head_v
        )
        layout = _checks.one_of(self, "qkv_format", qkv_format or self.qkv_format, ("sbhd", "bshd", "thd"))
        request.options.append(f"layout={layout}")
        self._add_to(
            request,
            "",
            layout,
            Masking(attention_mask, attn_mask_type, window_size, bottom_right_diagonal, inference_params),
            Bias(core_attention_bias_type, core_attention_bias, alibi_slopes),
            Lengths(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded),
        )
        if self.return_max_logit:
            request.options.append("max_logits=1")
        out, *max_logits = request.run(self._visits if inference_params is None else None)
        if fp8_output:
            out = _fp8_ends.cast_output(request, out)
        return (out, max_logits[0].detach()) if max_logits else out
