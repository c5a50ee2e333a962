"""LatentAttention."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec import blocks, ops
from octavo._spec.settings import role_name
from octavo.pytorch import _torch
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers import arguments, parts
from octavo.pytorch._layers.attention import AttentionCall, Bias, DotProductAttention, Window, as_keywords
from octavo.pytorch._layers.composite import Composite
from octavo.pytorch._layers.linear import LayerNormLinear, Linear
from octavo.pytorch._layers.masks import Lengths, length_inputs
from octavo.pytorch._layers.module import Device, InitMethod, Module
from octavo.pytorch._layers.multihead import HEADS, setting_of
from octavo.pytorch._layers.padding import clear_unseen

_NORMED = ("q_up", "kv_up")


@with_arguments(arguments.LAYER, arguments.ATTENTION)
class LatentAttention(Composite):
    """DeepSeek's multi-head latent attention (MLA) with its projections, in one call.

    Each token is compressed to a latent, from which all heads' keys and values are expanded. RoPE turns only the last
    `qk_rope_head_dim` channels of queries and keys, and all keys of a token share those. Inside `autocast` the
    projections are quantized. The parameters lie in these parts:

    - `q`, or with `q_lora_rank` `q_down` and `q_up`, which give the queries;
    - `kv_down`, which gives the latent and then the shared channels;
    - `kv_up`, which gives each head's other channels of the key, and then its value;
    - `core_attention` and `proj`.

    `q_up` and `kv_up` begin with an RMSNorm. The layer takes no KV cache, and no tensor or context parallelism.

    Args:
        {hidden_size, num_attention_heads}
        kv_lora_rank: The size of the latent.
        qk_nope_head_dim: The channels of each query and key that RoPE leaves alone.
        qk_rope_head_dim: Those that it turns.
        v_head_dim: The size of each value.
        q_lora_rank: The size to which the input is compressed on its way to the queries. None projects it directly.
        {attention_dropout, attn_mask_type, window_size, qkv_format, rotary_pos_interleaved}
        softmax_scale: What the products of queries and keys are multiplied by. The default is
            `1 / sqrt(qk_nope_head_dim + qk_rope_head_dim)`.
        {layernorm_epsilon}
        bias: Whether `q_down`, `kv_down` and `proj` have a bias. The other projections never do.
        {init_method, output_layer_init_method, fuse_wgrad_accumulation, params_dtype, device, name}

    Example:
        ```python
        attention = te.LatentAttention(32, 4, 16, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8, device="cpu")
        angles = te.RotaryPositionEmbedding(4)(6).cpu()
        with te.autocast():
            y = attention(torch.randn(6, 2, 32), rotary_pos_emb=angles)  # sequence, batch, hidden
        assert y.shape == (6, 2, 32)
        ```
    """

    _core: DotProductAttention  # as it was built, whatever has taken its place since
    _places: ClassVar[dict[str, str]] = {name: name for name in ("q", "q_down", "q_up", "kv_down", "kv_up", "proj")}

    attn_mask_type = setting_of("_core", "attn_mask_type")
    window_size = setting_of("_core", "window_size")
    qkv_format = setting_of("_core", "qkv_format")
    softmax_scale = setting_of("_core", "softmax_scale")

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_lora_rank: int = 512,
        *,
        qk_nope_head_dim: int = 128,
        qk_rope_head_dim: int = 64,
        v_head_dim: int = 128,
        q_lora_rank: int | None = None,
        attention_dropout: float = 0.0,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        qkv_format: str = "sbhd",
        rotary_pos_interleaved: bool = False,
        softmax_scale: float | None = None,
        layernorm_epsilon: float = 1e-6,
        bias: bool = False,
        init_method: InitMethod = None,
        output_layer_init_method: InitMethod = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        hidden = self.hidden_size = _checks.size(self, "hidden_size", hidden_size)
        heads = self.num_attention_heads = _checks.size(self, "num_attention_heads", num_attention_heads)
        latent = self.kv_lora_rank = _checks.size(self, "kv_lora_rank", kv_lora_rank)
        plain = self.qk_nope_head_dim = _checks.size(self, "qk_nope_head_dim", qk_nope_head_dim, least=0)
        turned = self.qk_rope_head_dim = _checks.size(self, "qk_rope_head_dim", qk_rope_head_dim)
        value = self.v_head_dim = _checks.size(self, "v_head_dim", v_head_dim)
        self.q_lora_rank = None if q_lora_rank is None else _checks.size(self, "q_lora_rank", q_lora_rank)
        self.rotary_pos_interleaved = rotary_pos_interleaved
        sizes = {"q": (hidden, heads * (plain + turned))}
        if self.q_lora_rank is not None:
            sizes = {"q_down": (hidden, self.q_lora_rank), "q_up": (self.q_lora_rank, sizes["q"][1])}
        sizes |= {"kv_down": (hidden, latent + turned), "kv_up": (latent, heads * (plain + value))}
        sizes["proj"] = (heads * value, hidden)
        self._projections = tuple(sizes)
        for place, features in sizes.items():
            options: dict[str, Any] = {
                "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
                "init_method": output_layer_init_method if place == "proj" else init_method,
                "bias": bias and place in ("q_down", "kv_down", "proj"),
                "params_dtype": params_dtype,
                "device": device,
                "name": role_name(name, place),
            }
            if place in _NORMED:
                self.add_module(
                    place, LayerNormLinear(*features, layernorm_epsilon, normalization="RMSNorm", **options)
                )
            else:
                self.add_module(place, Linear(*features, **options))
        self.core_attention = DotProductAttention(
            heads,
            (plain + turned, value),
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            softmax_scale=softmax_scale,
        )
        vars(self)["_core"] = self.core_attention  # and not as a second child

    def _can_fuse(self) -> bool:
        fuses = [self._fuses(place, LayerNormLinear if place in _NORMED else Linear) for place in self._projections]
        return all(fuses) and self._fuses("core_attention", DotProductAttention)

    def _describe(self, request: Request, angles: Tensor | None, call: AttentionCall) -> blocks.Blocks:
        of = {place: self._part(place)._describe(request, place).blocks() for place in self._projections}
        core = self._part("core_attention")
        if core is not self._core:
            parts.check_replacement(self, "core_attention", core, self._core, ("attention_type", *HEADS))
        if angles is not None:
            request.inputs["angles"] = angles
        attention = blocks.LatentAttention(
            self.num_attention_heads,
            self.qk_nope_head_dim + self.qk_rope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
            core._describe(request, "", self._core.qkv_format, self._core._handed_on(call, core)),
            query=of["q"] if self.q_lora_rank is None else of["q_down"] + of["q_up"],
            compression=of["kv_down"],
            expansion=of["kv_up"],
            rope_interleaved=bool(self.rotary_pos_interleaved),
        )
        return attention, *of["proj"]

    def _rotated(self, heads: Tensor, angles: Tensor | None, call: AttentionCall) -> Tensor:
        if angles is None:
            return heads
        request, layout = Request("rope", "x", heads), self._core.qkv_format
        request.inputs["angles"] = angles
        if layout == "thd":
            lengths = length_inputs(self, layout, call.lengths, False)
            given = {"cu_seqlens": lengths["cu_seqlens_q"], "cu_seqlens_padded": lengths["cu_seqlens_q_padded"]}
            request.inputs.update({name: sums for name, sums in given.items() if sums is not None})
        return run(request, ops.Rope(layout, bool(self.rotary_pos_interleaved), None))[0]

    def _call_parts(
        self, x: Tensor, angles: Tensor | None, call: AttentionCall, is_first_microbatch: bool | None
    ) -> Tensor:
        def through(tokens: Tensor, *places: str) -> Tensor:
            for place in places:
                tokens = parts.biased(parts.call_part(self, place, tokens, is_first_microbatch=is_first_microbatch))
            return tokens

        def as_heads(tokens: Tensor, heads: int) -> Tensor:
            return torch.unflatten(tokens.flatten(0, -2) if layout == "thd" else tokens, -1, (heads, -1))

        layout, ranks = self._core.qkv_format, parts.ranks_of(self, self._core, False)
        for kind, group in ("tensor", ranks.tensor), ("context", ranks.context):
            if group is not None:
                raise NotImplementedError(f"LatentAttention: latent attention does not work under {kind} parallelism")
        if isinstance(self.core_attention, DotProductAttention):  # its call checks the heads, which a hook may change
            parts.check_replacement(self, "core_attention", self.core_attention, self._core, ("attention_type",))
        padding = parts.Padding(self._core, x, layout, call, ranks)
        x, heads, plain = padding.cleared(x), self.num_attention_heads, self.qk_nope_head_dim
        q = as_heads(through(x, "q") if self.q_lora_rank is None else through(x, "q_down", "q_up"), heads)
        latent, shared = through(x, "kv_down").split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        k, v = as_heads(through(latent, "kv_up"), heads).split([plain, self.v_head_dim], -1)
        q = torch.cat((q[..., :plain], self._rotated(q[..., plain:], angles, call)), -1)
        k = torch.cat((k, self._rotated(as_heads(shared, 1), angles, call).expand(*k.shape[:-1], -1)), -1)
        context = parts.as_sequence(self.core_attention(q, k, v, qkv_format=layout, **as_keywords(call)))[0]
        if context.shape[: q.dim() - 2] != q.shape[:-2]:
            expected = f"in the layout {layout}, like the queries {list(q.shape)}"
            _checks.require(False, self, "the result of core_attention", expected, list(context.shape))
        return padding.cleared(through(context.reshape(*x.shape[:-1], heads * self.v_head_dim), "proj"))

    @with_arguments(arguments.CALL)
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        *,
        rotary_pos_emb: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        is_first_microbatch: bool | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """Projects the tokens, attends, and projects the result. It adds no residual.

        Args:
            {hidden_states, attention_mask}
            rotary_pos_emb: The angles of RoPE, as `RotaryPositionEmbedding(qk_rope_head_dim)` gives them. Without them
                nothing is turned.
            {attn_mask_type, window_size, cu_seqlens_q, cu_seqlens_q_padded, is_first_microbatch}
            inference_params: Not supported. Giving a KV cache raises `NotImplementedError`.

        Returns:
            The result, shaped like `hidden_states`.
        """
        if inference_params is not None:
            raise NotImplementedError("LatentAttention: inference_params must be None, since it takes no KV cache")
        found = None
        if is_first_microbatch is None and not torch.compiler.is_compiling():
            given = (attention_mask, rotary_pos_emb, attn_mask_type, window_size, cu_seqlens_q, cu_seqlens_q_padded)
            found = repeat(self._caller, Module, self, hidden_states, *given, _torch.has_foreign_global_hooks())
        if isinstance(found, tuple):
            return found[0]
        request = Request("latent_attention", "x", hidden_states, is_first_microbatch)
        if not (rotary_pos_emb is None or isinstance(rotary_pos_emb, Tensor)):
            raise TypeError(f"LatentAttention: rotary_pos_emb must be a tensor, got {type(rotary_pos_emb).__name__}")
        call = AttentionCall(
            self._core._masking(attention_mask, attn_mask_type, window_size, None, None),
            Bias("no_bias", None, None),
            Lengths(cu_seqlens_q, None, cu_seqlens_q_padded, None),
        )
        if not self._is_one_call():
            return self._call_parts(hidden_states, rotary_pos_emb, call, is_first_microbatch)
        request.prepare, layout = found, self._core.qkv_format
        cleared = blocks.ClearPadding(self._describe(request, rotary_pos_emb, call))
        return self._run(request, clear_unseen(request, "", (cleared,), "x", layout), layout)[0]
