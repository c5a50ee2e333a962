"""The forward pass of a request in operators that ONNX has, since no other runtime can call Octavo's kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from octavo.pytorch import _autocast
from octavo.pytorch._request import Request

_FORMATS = {"e4m3": (torch.float8_e4m3fn, 448.0), "e5m2": (torch.float8_e5m2, 57344.0)}
_BLOCK = 128
_CURVES: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("gelu", "geglu"): lambda x: nn.functional.gelu(x, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda x: x * (1.702 * x).sigmoid(),
    ("silu", "swiglu"): nn.functional.silu,
    ("relu", "reglu"): torch.relu,
    ("srelu", "sreglu"): lambda x: x.relu().square(),
    ("", "glu"): torch.sigmoid,
}
# They change only how a kernel works, or what the backward pass keeps.
_WITHOUT_EFFECT = ("deterministic", "varying_lengths", "save_hidden_in_fp8")


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"onnx_export: Octavo cannot export {what}")


def _round_trip(x: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    """Q and DQ nodes, with one scale or one for each row of a matrix."""
    inputs = [scale_inv, torch.zeros_like(scale_inv).to(dtype)]
    attributes: dict[str, Any] = {"axis": 0} if scale_inv.dim() else {}
    codes = torch.onnx.ops.symbolic("::QuantizeLinear", [x, *inputs], attributes, dtype=dtype, shape=x.shape)
    return torch.onnx.ops.symbolic("::DequantizeLinear", [codes, *inputs], attributes, dtype=x.dtype, shape=x.shape)


class _Graph:
    """Reads a request as the core does, so that whatever is left unread can be refused."""

    def __init__(self, request: Request) -> None:
        self.request, self.inputs = request, dict(request.inputs)
        self.options = dict(item.split("=") for item in " ".join(request.options).split())
        self.dtype = getattr(torch, self.options.pop("dtype", ""), next(iter(self.inputs.values())).dtype)
        self.layout = self.options.pop("layout", "")
        scope = _autocast.local.scope
        settings = None if scope is None else scope.settings
        if settings is not None and settings.by_layer is not None:
            settings = settings.by_layer.settle(
                request.name, [name.removesuffix("scaling") for name in request._states]
            )
        self.delayed = settings is not None and settings.history is not None
        self.recipe = dict(item.split("=") for item in settings.options.split()) if settings else {}

    def flag(self, name: str) -> bool:
        return self.options.pop(name, "0") == "1"

    def take(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        """An input, or its parts joined."""
        parts = [key for key in self.inputs if key == name or key.removeprefix(name + ".").isdigit()]
        tensors = [self.inputs.pop(key).to(dtype or self.dtype) for key in parts]
        return (tensors[0] if len(tensors) == 1 else torch.cat(tensors)) if tensors else None

    def need(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.take(name, dtype)
        assert tensor is not None
        return tensor

    def known_scale(self, prefix: str, slot: int) -> float:
        """Delayed scaling's, which becomes a constant; 0 if there is none."""
        state = self.request._states[prefix + "scaling"].tensor
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return float(state[0, slot]) if self.delayed and state is not None else 0

    def cast(self, x: Tensor, prefix: str, operand: str) -> Tensor:
        start = f"{prefix}{operand}." if f"{prefix}{operand}.format" in self.recipe else f"{operand}."
        rule = {key.removeprefix(start): value for key, value in self.recipe.items() if key.startswith(start)}
        if not rule or "calibrate" in self.recipe:
            return x.to(self.dtype)
        scheme = rule.get("scheme", "tensor")
        if scheme not in ("tensor", "row", "block"):
            raise _unsupported("MXFP8 or NVFP4")
        dtype, largest = _FORMATS[rule["format"]]
        if known := self.known_scale(prefix, ("input", "weight").index(operand)):
            return _round_trip(x.float(), torch.tensor(1 / known, dtype=torch.float32), dtype).to(self.dtype)
        matrix, columns = x.float().reshape(-1, x.shape[-1]), x.shape[-1]
        if scheme == "block":
            matrix = nn.functional.pad(matrix, (0, -columns % _BLOCK)).reshape(-1, _BLOCK)
        amax = matrix.abs().max() if scheme == "tensor" else matrix.abs().amax(1)
        if rule.get("square"):
            rows = math.prod(x.shape[:-1])
            squares = nn.functional.pad(amax.reshape(rows, -1), (0, 0, 0, -rows % _BLOCK)).unflatten(0, (-1, _BLOCK))
            amax = squares.amax(1, keepdim=True).expand_as(squares).flatten(0, 1)[:rows].flatten()
        amax = amax.clamp(min=max(float(rule.get("amax_epsilon", 0)), 1e-30))
        scale_inv = amax / (largest / 2 ** float(rule.get("margin", 0)))
        if rule.get("power_of_two"):
            nearest = torch.pow(2.0, scale_inv.log2().round())  # a logarithm is not exact enough to round upwards
            scale_inv = torch.where(nearest < scale_inv, 2 * nearest, nearest)
        decoded = _round_trip(matrix, scale_inv, dtype).reshape(*x.shape[:-1], -1)
        return decoded[..., :columns].to(self.dtype)

    def norm(self, x: Tensor, prefix: str) -> Tensor:
        gamma, beta = self.take(prefix + "gamma"), self.take(prefix + "beta")
        if gamma is None:
            return x
        values, eps = x.float(), float(self.options.pop(prefix + "eps"))
        gain = gamma.float() + 1 if self.flag(prefix + "zero_centered_gamma") else gamma.float()
        if self.options.pop(prefix + "normalization") == "LayerNorm":
            y = nn.functional.layer_norm(values, gain.shape, gain, None if beta is None else beta.float(), eps)
        else:
            y = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
        return y.to(self.dtype)

    def linear(self, x: Tensor, prefix: str) -> Tensor:
        if prefix + "weight.rowwise" in self.inputs:
            raise _unsupported("weights that are stored quantized")
        weight = self.cast(self.need(prefix + "weight", torch.float32 if self.recipe else None), prefix, "weight")
        return nn.functional.linear(self.cast(x, prefix, "input"), weight, self.take(prefix + "bias"))

    def activation(self, x: Tensor) -> Tensor:
        name = self.options.pop("activation")
        if name == "clamped_swiglu":
            defaults = {"limit": 7, "alpha": 1.702, "glu_linear_offset": 1}
            limit, alpha, offset = (float(self.options.pop(key, value)) for key, value in defaults.items())
            gate, linear = x.clamp(max=limit).chunk(2, -1)
            return gate * (alpha * gate).sigmoid() * (linear.clamp(min=-limit) + offset)
        names, curve = next(item for item in _CURVES.items() if name in item[0])
        return curve(x) if name == names[0] else curve(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]

    def mlp(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """As every branch does, it gives its result and its normed input."""
        normed = self.norm(x, "fc1.")
        return self.linear(self.activation(self.linear(normed, "fc1.")), "fc2."), normed

    def batch_first(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            raise _unsupported("the layout thd")
        return x.transpose(0, 1) if self.layout == "sbhd" else x

    def hidden_keys(self, prefix: str, queries: int, keys: int, device: torch.device) -> Tensor:
        left, right = (int(self.options.pop(f"{prefix}window_{side}")) for side in ("left", "right"))
        mask, of_queries, of_keys = (
            self.take(prefix + name, torch.bool) for name in ("attention_mask", "padding_q", "padding_kv")
        )
        hidden = torch.zeros(queries, keys, dtype=torch.bool, device=device) if mask is None else mask
        shift: int | Tensor = keys - queries
        if of_queries is not None:
            of_keys = (of_queries if of_keys is None else of_keys).reshape(-1, 1, 1, keys)
            of_queries = of_queries.reshape(-1, 1, queries, 1)
            hidden = hidden | of_queries | of_keys
            shift = (~of_keys).sum(3, keepdim=True) - (~of_queries).sum(2, keepdim=True)
        ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
        ahead = ahead - shift if self.flag(prefix + "bottom_right") else ahead
        hidden = hidden | (ahead < -left) if left >= 0 else hidden
        return hidden | (ahead > right) if right >= 0 else hidden

    def attention(self, q: Tensor, k: Tensor, v: Tensor, prefix: str) -> Tensor:
        """From [batch, sequence, heads, size] to the layout's order, with the heads merged."""
        if "fp8_dpa" in self.recipe:
            raise _unsupported("FP8 attention")
        scale = float(self.options.pop(prefix + "softmax_scale", q.shape[-1] ** -0.5))
        k, v = (part.repeat_interleave(q.shape[2] // part.shape[2], 2).transpose(1, 2) for part in (k, v))
        scores = (q.transpose(1, 2) @ k.transpose(2, 3)).float() * scale
        if (bias := self.take(prefix + "attention_bias", torch.float32)) is not None:
            scores = scores + (bias * scale if self.flag(prefix + "pre_scale_bias") else bias)
        hidden = self.hidden_keys(prefix, q.shape[1], k.shape[2], q.device)
        weights = scores.masked_fill(hidden, torch.finfo(torch.float32).min).softmax(-1).masked_fill(hidden, 0)
        return self.batch_first((weights.to(v.dtype) @ v).transpose(1, 2)).flatten(2)

    @staticmethod
    def rope(x: Tensor, angles: Tensor | None, interleaved: bool) -> Tensor:
        if angles is None:
            return x
        width = angles.shape[-1]
        angles, turned = angles.reshape(-1, 1, width)[: x.shape[1]], x[..., :width].float()
        first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        partner = torch.stack((-second, first), -1 if interleaved else -2).flatten(-2)
        return torch.cat(((turned * angles.cos() + partner * angles.sin()).to(x.dtype), x[..., width:]), -1)

    def multihead_attention(self, x: Tensor, prefix: str = "", memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        heads, groups, size = (int(self.options.pop(prefix + name)) for name in ("heads", "groups", "head_size"))
        interleaved, pairs = self.flag(prefix + "interleaved"), self.flag(prefix + "rope_interleaved")
        first = prefix + ("qkv." if memory is None else "query.")

        def split(projected: Tensor, counts: list[int]) -> list[Tensor]:
            tokens = self.batch_first(projected)
            if not interleaved:
                return list(tokens.unflatten(2, (-1, size)).split([groups * count for count in counts], 2))
            return [part.flatten(2, 3) for part in tokens.unflatten(2, (groups, -1, size)).split(counts, 3)]

        normed = self.norm(x, first)
        if memory is None:
            q, k, v = split(self.linear(normed, first), [heads // groups, 1, 1])
        else:
            (q,) = split(self.linear(normed, first), [heads // groups])
            k, v = split(self.linear(memory, prefix + "key_value."), [1, 1])
        of_queries, of_keys = (self.take(f"{prefix}{name}_angles", torch.float32) for name in ("query", "key"))
        if self.flag(prefix + "qk_norm_before_rope"):
            q, k = self.norm(q, prefix + "q_norm."), self.norm(k, prefix + "k_norm.")
        q, k = self.rope(q, of_queries, pairs), self.rope(k, of_queries if of_keys is None else of_keys, pairs)
        context = self.attention(self.norm(q, prefix + "q_norm."), self.norm(k, prefix + "k_norm."), v, prefix)
        return self.linear(context, prefix + "proj."), normed

    def transformer_layer(self, x: Tensor) -> Tensor:
        memory, normed_residual = self.take("encoder_output"), self.flag("normed_residual")
        if self.flag("parallel"):
            return x + self.multihead_attention(x)[0] + self.mlp(x)[0]
        branches: list[Callable[[Tensor], tuple[Tensor, Tensor]]] = [self.multihead_attention, self.mlp]
        if memory is not None:
            branches.insert(1, lambda x: self.multihead_attention(x, "cross.", memory))
        for branch in branches:
            y, normed = branch(x)
            x = y + (normed if normed_residual else x)
        return self.norm(x, "output.")

    def outputs(self, op: str) -> Sequence[Tensor]:
        if op == "attention":
            q, k, v = (self.batch_first(self.need(name)) for name in "qkv")
            return [self.attention(q, k, v, "")]
        if op not in ("norm", "rope", "linear", "mlp", "multihead_attention", "transformer_layer"):
            raise _unsupported(op)
        x = self.need("x")
        if op == "norm":
            return [self.norm(x, "")]
        if op == "rope":
            angles = self.need("angles", torch.float32)
            return [self.batch_first(self.rope(self.batch_first(x), angles, self.flag("rope_interleaved")))]
        if op == "transformer_layer":
            return [self.transformer_layer(x)]
        if op == "linear":
            normed = self.norm(x, "")
            y = self.linear(normed, "")
        else:
            y, normed = self.mlp(x) if op == "mlp" else self.multihead_attention(x, "", self.take("encoder_output"))
        return [y, normed] if self.flag("return_normed") else [y]


def export(request: Request) -> Sequence[Tensor]:
    if not (torch.onnx.is_in_onnx_export() and torch.compiler.is_compiling()):
        raise RuntimeError("onnx_export: only torch.onnx.export(..., dynamo=True) may run a layer inside this context")
    graph = _Graph(request)
    outputs = graph.outputs(request.op)
    if unread := [*graph.inputs, *(name for name in graph.options if not name.endswith(_WITHOUT_EFFECT))]:
        raise _unsupported(f"{request.op} with {', '.join(unread)}")
    return outputs
