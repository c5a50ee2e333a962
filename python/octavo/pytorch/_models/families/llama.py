"""The decoder layer of the Llama, Mistral and Qwen families in Hugging Face Transformers, in few native calls."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _block_weights
from octavo.pytorch._converted import Converted, ConvertedLinear, ConvertedNorm
from octavo.pytorch._inference import InferenceParams
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._request import Request
from octavo.pytorch._shapes import Shapes

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu", "relu": "reglu"}


def _is_bare(module: nn.Module) -> bool:
    """Whether nobody would miss a call of its `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooks and "forward" not in module.__dict__


def _can_fuse(block: nn.Module, norms: list[Any], joined: list[Any], last: Any) -> bool:
    """An adapter, a hook or a filter takes a part out of the fused call."""
    return (
        all(isinstance(norm, ConvertedNorm) for norm in norms)
        and all(isinstance(linear, ConvertedLinear) for linear in (*joined, last))
        and all(_is_bare(part) for part in (block, *norms, *joined, last))
        and len({linear.bias is None for linear in joined}) == 1
        and _block_weights.can_join([linear.weight for linear in joined])
    )


def angles_at(rotary: Any, positions: Tensor) -> Tensor:
    """[positions, head size], from the model's own frequencies."""
    angles: Tensor = positions[:, None].float() * rotary.inv_freq.to(positions.device, torch.float32)
    return torch.cat((angles, angles), -1)


class FusedLayer(Converted):
    """Its two scaling states are those of the joined weights: QKV, and the gate with the up projection."""

    _gemms = 2
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    _rotary: Any  # the model's, which is not a child
    _shapes: Shapes

    def _head_norms(self) -> dict[str, Any]:
        return {name: part for name, part in self.self_attn._modules.items() if name in ("q_norm", "k_norm")}

    def _qkv(self) -> list[Any]:
        return [self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj]

    def _fuses_attention(self) -> bool:
        norms = [self.input_layernorm, *self._head_norms().values()]
        return _can_fuse(self.self_attn, norms, self._qkv(), self.self_attn.o_proj)

    def _fuses_mlp(self) -> bool:
        mlp = self.mlp
        return _can_fuse(mlp, [self.post_attention_layernorm], [mlp.gate_proj, mlp.up_proj], mlp.down_proj)

    def _add_joined(self, request: Request, prefix: str, linears: list[Any], state: int) -> None:
        weights = [linear.weight for linear in linears]
        if isinstance(weights[0], QuantizedTensor):
            weights = [_block_weights.join(weights)]
        biases = [linear.bias for linear in linears if linear.bias is not None]
        request.add_linear(prefix, weights, biases, self._scaling[state])

    def _add_mlp(self, request: Request) -> None:
        self.post_attention_layernorm._add_to(request, "fc1.")
        self._add_joined(request, "fc1.", [self.mlp.gate_proj, self.mlp.up_proj], 1)
        self.mlp.down_proj._add_to(request, "fc2.")
        request.options.append(f"activation={ACTIVATIONS[self.mlp.config.hidden_act]}")

    def _add_core(self, request: Request, layout: str, angles: Tensor, cache: InferenceParams | None) -> None:
        attention = self.self_attn
        mistral = attention.config.model_type == "mistral"
        window = getattr(attention.config if mistral else attention, "sliding_window", None)
        scale = attention.scaling * self._rotary.attention_scaling**2  # Transformers scales the sines and cosines
        request.options.append(
            f"layout={layout} window_left={-1 if window is None else window - 1} window_right=0 softmax_scale={scale}"
        )
        request.inputs["query_angles"] = angles
        if cache is not None:
            cache._add_to(request, self, attention.layer_idx + 1, layout)
        elif attention.training:
            request.add_dropout("attention_dropout", attention.attention_dropout)
        self._shapes.add_to(request, "", may_share=layout != "thd" and cache is None)

    def _whole(self, x: Tensor, layout: str, angles: Tensor, cache: InferenceParams | None = None) -> Tensor:
        request = Request("transformer_layer", "x", x)
        attention, config = self.self_attn, self.self_attn.config
        self.input_layernorm._add_to(request, "qkv.")
        self._add_joined(request, "qkv.", self._qkv(), 0)
        attention.o_proj._add_to(request, "proj.")
        request.options.append(
            f"heads={config.num_attention_heads} groups={config.num_key_value_heads} head_size={attention.head_dim}"
        )
        for name, norm in self._head_norms().items():
            norm._add_to(request, name + ".")
        if self._head_norms():
            request.options.append("qk_norm_before_rope=1")
        self._add_core(request, layout, angles, cache)
        self._add_mlp(request)
        return self._run(request)

    def _after_attention(self, x: Tensor) -> Tensor:
        if not self._fuses_mlp():
            result: Tensor = x + self.mlp(self.post_attention_layernorm(x))
            return result
        request = Request("mlp", "x", x)
        self._add_mlp(request)
        return x + self._run(request)

    def _decode(self, x: Tensor, layout: str, angles: Tensor, cache: InferenceParams) -> Tensor:
        """One step over Octavo's cache."""
        if self._fuses_attention() and self._fuses_mlp():
            return self._whole(x, layout, angles, cache)
        normed, norms = self.input_layernorm(x), self._head_norms()
        q, k, v = (linear(normed).unflatten(-1, (-1, self.self_attn.head_dim)) for linear in self._qkv())
        request = Request("cached_attention", "q", norms["q_norm"](q) if norms else q)
        request.inputs.update(k=norms["k_norm"](k) if norms else k, v=v)
        self._add_core(request, layout, angles, cache)
        return self._after_attention(x + self.self_attn.o_proj(request.run()[0]))

    def _is_plain_causal(self, keywords: dict[str, Any]) -> bool:
        """Under SDPA no mask means causal. Other implementations find packed sequences in other arguments."""
        positions = keywords.get("position_ids")
        return (
            self.self_attn.config._attn_implementation == "sdpa"
            and all(keywords.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
            and self.self_attn.is_causal
            and keywords.get("is_causal") is not False
            and positions is not None
            and positions.shape[:-1] == (1,)
        )

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            return super().forward(hidden_states, *arguments, **keywords)
        if self._is_plain_causal(keywords) and self._fuses_attention() and self._fuses_mlp():
            return self._whole(hidden_states, "bshd", angles_at(self._rotary, keywords["position_ids"][0]))
        attended = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **keywords)[0]
        return self._after_attention(hidden_states + attended)
