"""The decoder layer of the Llama, Mistral and Qwen families in Hugging Face Transformers, in few native calls."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.attention import Scores
from octavo._spec.blocks import Activation, Attention, ClearPadding, Linear, Norm
from octavo._spec.layers import Branch, transformer_layer
from octavo._spec.ops import DotProductAttention
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import run
from octavo.pytorch._layers.attention import must_be_deterministic
from octavo.pytorch._layers.cache import InferenceParams
from octavo.pytorch._models import stock
from octavo.pytorch._models.converted import Converted, ConvertedLinear, ConvertedNorm, takes
from octavo.pytorch._models.families.rotation import Rotation, rotation_of
from octavo.pytorch._quantization import block_weights, recompute
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor

_GATED = {"silu": "swiglu", "gelu_tanh": "geglu", "relu": "reglu"}
# What a model passes to its layers that changes nothing in stock attention under SDPA.
_IDLE_KEYWORDS = frozenset({
    "cache_position",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "position_embeddings",
    "position_ids",
    "return_dict",
    "shift_labels",
    "use_cache",
})  # fmt: skip


class Core(NamedTuple):
    """How the heads attend: causally, and over the last `window` tokens if that is given."""

    layout: str
    rotation: Rotation
    window: int | None = None
    cache: InferenceParams | None = None


class _Parts(NamedTuple):
    """The stock parts of half a layer, by the names of their blocks."""

    norms: dict[str, tuple[ConvertedNorm, Tensor, Tensor | None]]
    linears: dict[str, tuple[list[Tensor], list[Tensor], ScalingState]]

    def add_to(self, request: Request) -> dict[str, Norm]:
        """Adds their parameters, and gives the norms' blocks."""
        norms = {name: norm._describe(request, name, gamma, beta) for name, (norm, gamma, beta) in self.norms.items()}
        for name, (weights, biases, state) in self.linears.items():
            stored = len(weights) > 1 and isinstance(weights[0], QuantizedTensor)
            joined: list[Tensor] = [block_weights.join(weights)] if stored else weights  # type: ignore[arg-type]
            request.add_linear(LinearLayer(name, joined, state), biases)
        return norms


def _head_norms(attention: Any) -> dict[str, Any]:
    normed = type(attention).__name__ == "Qwen3Attention"
    return {"q_norm": attention.q_norm, "k_norm": attention.k_norm} if normed else {}


def _stream_dtype_is_native(x: Tensor) -> bool:
    """The core keeps the residual stream in the dtype that it computes in."""
    return not torch.is_autocast_enabled(x.device.type) or torch.get_autocast_dtype(x.device.type) == x.dtype


def _may_fuse(x: Any) -> bool:
    """A native call rounds its input before the norm, and a wider stream may exceed the range of FP16."""
    if not stock.is_plain(x) or stock.is_intercepted():
        return False
    return _stream_dtype_is_native(x) or torch.get_autocast_dtype(x.device.type) != torch.float16


class FusedLayer(Converted):
    """Its two scaling states are those of the joined weights: QKV, and the gate with the up projection."""

    _gemms = 2
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    _rotation_scale: float | None = None  # of the last call that looked

    @cached_property
    def _halves(self) -> dict[str, recompute.Caller]:
        return {"attention": recompute.Caller(), "mlp": recompute.Caller()}

    def _as_at_first(self, half: str, parts: _Parts | None) -> _Parts | None:
        """A recomputed half must save the tensors that it saved at first, though a hook may have gone meanwhile."""
        if torch.compiler.is_compiling():
            return parts
        first = self._halves[half].repeat(None, differentiable=False)
        fuses = parts is not None and (first is None or first.training)
        self._halves[half].record(recompute.enclosing_checkpoints(), None, fuses, ())  # `training` holds the choice
        return parts if fuses else None

    def _attention_parts(self, x: Tensor) -> _Parts | None:
        attention = self.self_attn
        if stock.role_of(attention) != "attention":
            return None
        norms = {"qkv": self.input_layernorm, **_head_norms(attention)}
        linears = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "proj": [attention.o_proj]}
        found = self._parts(x, norms, linears, self._scaling[0])
        if found is None:
            return None
        heads, groups, values = (weight.shape[0] // attention.head_dim for weight in found.linears["qkv"][0])
        return found if groups == values and heads == groups * attention.num_key_value_groups else None

    def _mlp_parts(self, x: Tensor) -> _Parts | None:
        mlp = self.mlp
        if stock.role_of(mlp) != "mlp" or stock.role_of(mlp.act_fn) not in _GATED:
            return None
        linears = {"fc1": [mlp.gate_proj, mlp.up_proj], "fc2": [mlp.down_proj]}
        return self._parts(x, {"fc1": self.post_attention_layernorm}, linears, self._scaling[1])

    def _parts(
        self, x: Tensor, norms: dict[str, Any], linears: dict[str, list[Any]], joined: ScalingState
    ) -> _Parts | None:
        """None unless every part is converted and stock."""
        found = _Parts({}, {})
        for name, norm in norms.items():
            if not isinstance(norm, ConvertedNorm) or stock.role_of(norm) != "norm":
                return None
            gamma, beta = norm.weight, norm._beta()
            if not takes(x, gamma, beta) or gamma.dim() != 1:
                return None
            found.norms[name] = (norm, gamma, beta)
        for name, parts in linears.items():
            weights, biases = [], []
            for part in parts:
                if not isinstance(part, ConvertedLinear) or stock.role_of(part) != "linear":
                    return None
                weight, bias = part.weight, part.bias
                if part._recipe is not self._recipe or not takes(x, weight, bias):
                    return None
                weights.append(weight)
                biases += [] if bias is None else [bias]
            if len(parts) > 1 and not (len(biases) in (0, len(parts)) and block_weights.can_join(weights)):
                return None
            found.linears[name] = (weights, biases, joined if len(parts) > 1 else parts[0]._scaling[0])
        return found

    def _scores(self, request: Request, core: Core) -> Scores:
        """Adds the angles, and the cache or a seed."""
        attention = self.self_attn
        request.inputs["query_angles"] = core.rotation.angles
        dropout = float(attention.attention_dropout) if attention.training and core.cache is None else 0.0
        if core.cache is not None:
            core.cache._add_to(request, self, attention.layer_idx + 1, core.layout)
        elif dropout:
            request.add_seed()
        return Scores(
            window_left=-1 if core.window is None else core.window - 1,
            window_right=0,
            # Transformers scales the sines and cosines.
            softmax_scale=float(attention.scaling) * core.rotation.scale**2,
            attention_dropout=dropout,
            deterministic=must_be_deterministic(),
            varying_lengths=core.layout != "thd" and core.cache is None,
        )

    def _describe_attention(self, request: Request, parts: _Parts, core: Core) -> Branch:
        norms, size = parts.add_to(request), self.self_attn.head_dim
        heads, groups, _ = (weight.shape[0] // size for weight in parts.linears["qkv"][0])
        attention = Attention(
            heads,
            groups,
            size,
            self._scores(request, core),
            q_norm=norms.get("q_norm"),
            k_norm=norms.get("k_norm"),
            qk_norm_before_rope="q_norm" in norms,
        )
        return Branch(norms["qkv"], (Linear("qkv"), attention, Linear("proj")))

    def _describe_mlp(self, request: Request, parts: _Parts) -> Branch:
        activation = Activation(_GATED[stock.role_of(self.mlp.act_fn) or ""])
        return Branch(parts.add_to(request)["fc1"], (Linear("fc1"), activation, Linear("fc2")))

    def _from_attention(self, x: Tensor, attention: _Parts, core: Core) -> Tensor:
        mlp = self._as_at_first("mlp", self._mlp_parts(x))
        if mlp is None or not _stream_dtype_is_native(x):
            request = Request("multihead_attention", "x", x)
            blocks = (ClearPadding(self._describe_attention(request, attention, core).blocks()),)
            return self._from_mlp(x + self._run(request, blocks, core.layout)[0], mlp)
        request = Request("transformer_layer", "x", x)
        layer = transformer_layer(self._describe_attention(request, attention, core), self._describe_mlp(request, mlp))
        return self._run(request, layer, core.layout)[0]

    def _from_mlp(self, x: Tensor, mlp: _Parts | None) -> Tensor:
        if mlp is None:
            update: Tensor = self.mlp(self.post_attention_layernorm(x))
            return x + update
        request = Request("mlp", "x", x)
        return x + self._run(request, self._describe_mlp(request, mlp).blocks())[0]

    def _after_attention(self, x: Tensor) -> Tensor:
        return self._from_mlp(x, self._as_at_first("mlp", self._mlp_parts(x) if _may_fuse(x) else None))

    def _decode(self, x: Tensor, core: Core) -> Tensor:
        """One step over Octavo's cache. The caller has seen that the attention module is stock."""
        if _may_fuse(x) and (parts := self._attention_parts(x)) is not None:
            return self._from_attention(x, parts, core)
        attention, normed = self.self_attn, self.input_layernorm(x)
        projections, norms = (attention.q_proj, attention.k_proj, attention.v_proj), _head_norms(attention)
        q, k, v = (linear(normed).unflatten(-1, (-1, attention.head_dim)) for linear in projections)
        request = Request("cached_attention", "q", norms["q_norm"](q) if norms else q)
        request.inputs.update(k=norms["k_norm"](k) if norms else k, v=v)
        spec = DotProductAttention(core.layout, self._scores(request, core), op="cached_attention")
        return self._after_attention(x + attention.o_proj(run(request, spec)[0]))

    def _causal_core(self, x: Tensor, keywords: dict[str, Any]) -> Core | None:
        """Under SDPA no mask means causal. Other implementations find packed sequences in other arguments."""
        attention = self.self_attn
        for name, value in keywords.items():
            if value is not None and name not in _IDLE_KEYWORDS and not (name == "is_causal" and value is True):
                return None
        if torch.compiler.is_compiling() or x.dim() != 3 or stock.role_of(attention) != "attention":
            return None
        if not (attention.is_causal and has_fixed_scale(attention) and stock.attends_by(attention, ("sdpa",))):
            return None
        rotation = rotation_of(
            keywords.get("position_embeddings"), x.shape[1], attention.head_dim, self._rotation_scale
        )
        vars(self)["_rotation_scale"] = None if rotation is None else rotation.scale
        return None if rotation is None else Core("bshd", rotation)

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        x = hidden_states
        if arguments or not self._original.is_stock():
            return super().forward(x, *arguments, **keywords)
        core = self._causal_core(x, keywords) if _may_fuse(x) else None
        parts = self._as_at_first("attention", None if core is None else self._attention_parts(x))
        if core is not None and parts is not None:
            return self._from_attention(x, parts, core)
        keywords = {"attention_mask": None, "position_ids": None, "position_embeddings": None} | keywords
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(x), **keywords)
        return self._after_attention(x + attended)


def has_fixed_scale(attention: Any) -> bool:
    """A learned one is a tensor."""
    return isinstance(attention.scaling, (int, float)) and attention.scaling > 0
