"""The forward pass of a description in operators that ONNX has, since no other runtime can call Octavo's kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from octavo._spec import blocks, ops
from octavo._spec.attention import Scores
from octavo._spec.blocks import within
from octavo._spec.settings import OPERANDS
from octavo.pytorch import _torch
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._export import casts, opsets
from octavo.pytorch._quantization import autocast

_CURVES: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("gelu", "geglu"): lambda x: nn.functional.gelu(x, approximate="tanh"),
    ("qgelu", "qgeglu"): lambda x: x * (1.702 * x).sigmoid(),
    ("silu", "swiglu"): nn.functional.silu,
    ("relu", "reglu"): torch.relu,
    ("srelu", "sreglu"): lambda x: x.relu().square(),
    ("", "glu"): torch.sigmoid,
}


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"onnx_export: Octavo cannot export {what}")


class _Graph:
    """Takes a request's inputs as the core does, so that whatever is left can be refused."""

    def __init__(self, request: Request, layout: str) -> None:
        self.inputs, self.layout = dict(request.inputs), layout
        self.dtype = autocast_dtype(request.device) or next(iter(self.inputs.values())).dtype
        self.states = {linear.name: linear.state for linear in request.linears}
        self.extra_outputs: list[Tensor] = []
        scope = autocast.local.scope
        settings = None if scope is None or scope.settings is None else scope.settings.settled(request.roles())
        self.delayed = settings is not None and settings.history is not None
        self.recipe = None if settings is None or settings.recipe.calibrate else settings.recipe

    def take(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        """An input, or its parts joined."""
        parts = [key for key in self.inputs if key == name or key.removeprefix(name + ".").isdigit()]
        tensors = [self.inputs.pop(key).to(dtype or self.dtype) for key in parts]
        return (tensors[0] if len(tensors) == 1 else torch.cat(tensors)) if tensors else None

    def need(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.take(name, dtype)
        assert tensor is not None
        return tensor

    def known_scale(self, linear: str, operand: str) -> float:
        """Delayed scaling's, which becomes a constant; 0 if there is none."""
        state = self.states[linear].tensor
        with _torch.outside_all_modes():
            return float(state[0, OPERANDS.index(operand)]) if self.delayed and state is not None else 0

    def cast(self, x: Tensor, linear: str, operand: str) -> Tensor:
        if self.recipe is None:
            return x.to(self.dtype)
        quantizer = getattr(self.recipe.of_layer(linear), operand)
        if quantizer.scheme not in casts.SCHEMES or quantizer.format == "int8":
            raise _unsupported("INT8, MXFP8 or NVFP4")
        return casts.cast(x, quantizer, self.known_scale(linear, operand)).to(self.dtype)

    def norm(self, x: Tensor, norm: blocks.Norm | None) -> Tensor:
        if norm is None:
            return x
        if norm.normalization == "L2Normalization":
            return (x.float() * (x.float().square().sum(-1, keepdim=True) + norm.eps).rsqrt()).to(self.dtype)
        gamma, beta = self.need(within(norm.name, "gamma")), self.take(within(norm.name, "beta"))
        values, gain = x.float(), gamma.float() + 1 if norm.zero_centered_gamma else gamma.float()
        if norm.normalization == "LayerNorm":
            y = nn.functional.layer_norm(values, gain.shape, gain, None if beta is None else beta.float(), norm.eps)
        else:
            y = values * (values.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * gain
        return y.to(self.dtype)

    def linear(self, x: Tensor, name: str) -> Tensor:
        if within(name, "weight.rowwise") in self.inputs:
            raise _unsupported("weights that are stored quantized")
        weight = self.cast(self.need(within(name, "weight"), torch.float32 if self.recipe else None), name, "weight")
        return nn.functional.linear(self.cast(x, name, "input"), weight, self.take(within(name, "bias")))

    @staticmethod
    def activation(x: Tensor, block: blocks.Activation) -> Tensor:
        if block.activation == "clamped_swiglu":
            gate, linear = x.clamp(max=block.limit).chunk(2, -1)
            return gate * (block.alpha * gate).sigmoid() * (linear.clamp(min=-block.limit) + block.glu_linear_offset)
        names, curve = next(item for item in _CURVES.items() if block.activation in item[0])
        return curve(x) if block.activation == names[0] else curve(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]

    def batch_first(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            raise _unsupported("the layout thd")
        return x.transpose(0, 1) if self.layout == "sbhd" else x

    def hidden_keys(self, name: str, scores: Scores, queries: int, keys: int, device: torch.device) -> Tensor:
        left, right = scores.window_left, scores.window_right
        mask, of_queries, of_keys = (
            self.take(within(name, key), torch.bool) for key in ("attention_mask", "padding_q", "padding_kv")
        )
        hidden = torch.zeros(queries, keys, dtype=torch.bool, device=device) if mask is None else mask
        shift: int | Tensor = keys - queries
        if of_queries is not None:
            of_keys = (of_queries if of_keys is None else of_keys).reshape(-1, 1, 1, keys)
            of_queries = of_queries.reshape(-1, 1, queries, 1)
            hidden = hidden | of_queries | of_keys
            shift = (~of_keys).sum(3, keepdim=True) - (~of_queries).sum(2, keepdim=True)
        ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
        ahead = ahead - shift if scores.bottom_right else ahead
        hidden = hidden | (ahead < -left) if left >= 0 else hidden
        return hidden | (ahead > right) if right >= 0 else hidden

    def attend(self, q: Tensor, k: Tensor, v: Tensor, name: str, spec: Scores) -> Tensor:
        """From [batch, sequence, heads, size] to the layout's order, with the heads merged."""
        if self.recipe is not None and self.recipe.fp8_dpa:
            raise _unsupported("FP8 attention")
        for option in "attention_dropout", "alibi", "off_by_one":
            if getattr(spec, option):
                raise _unsupported(f"attention with {option}")
        scale = q.shape[-1] ** -0.5 if spec.softmax_scale is None else spec.softmax_scale
        k, v = (part.repeat_interleave(q.shape[2] // part.shape[2], 2).transpose(1, 2) for part in (k, v))
        scores = (q.transpose(1, 2) @ k.transpose(2, 3)).float() * scale
        if spec.softcap is not None:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        if (bias := self.take(within(name, "attention_bias"), torch.float32)) is not None:
            scores = scores + (bias * scale if spec.pre_scale_bias else bias)
        hidden = self.hidden_keys(name, spec, q.shape[1], k.shape[2], q.device)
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

    def split_heads(self, projected: Tensor, block: blocks.Attention, counts: list[int]) -> list[Tensor]:
        """`counts` has each result's heads per group."""
        tokens, groups, size = self.batch_first(projected), block.groups, block.head_size
        if not block.interleaved:
            return list(tokens.unflatten(2, (-1, size)).split([groups * count for count in counts], 2))
        return [part.flatten(2, 3) for part in tokens.unflatten(2, (groups, -1, size)).split(counts, 3)]

    def attention(self, x: Tensor, block: blocks.Attention) -> Tensor:
        if block.qk_l2_eps is not None:
            raise _unsupported("attention with qk_l2_eps")
        if block.key_value is None:
            q, k, v = self.split_heads(x, block, [block.heads // block.groups, 1, 1])
        else:
            (q,) = self.split_heads(x, block, [block.heads // block.groups])
            k, v = self.split_heads(self.sequence(self.need("encoder_output"), block.key_value), block, [1, 1])
        of_queries, of_keys = (
            self.take(within(block.name, key), torch.float32) for key in ("query_angles", "key_angles")
        )
        if block.qk_norm_before_rope:
            q, k = self.norm(q, block.q_norm), self.norm(k, block.k_norm)
        q = self.rope(q, of_queries, block.rope_interleaved)
        k = self.rope(k, of_queries if of_keys is None else of_keys, block.rope_interleaved)
        if not block.qk_norm_before_rope:
            q, k = self.norm(q, block.q_norm), self.norm(k, block.k_norm)
        return self.attend(q, k, v, block.name, block.scores)

    def clear_padding(self, x: Tensor, block: blocks.ClearPadding) -> Tensor:
        """The attention takes the mask later, so this only looks at it."""
        names = ["padding_kv", "padding_q"] if block.kind == "clear_key_padding" else ["padding_q"]
        masks = [self.inputs[key] for name in names if (key := within(block.name, name)) in self.inputs]
        if not masks:
            return x
        padded = self.batch_first(masks[0].flatten(1).unsqueeze(2))
        return x.masked_fill(padded & ~x.isfinite(), 0)

    def block(self, x: Tensor, block: blocks.Block) -> Tensor:
        match block:
            case blocks.Norm():
                return self.norm(x, block)
            case blocks.Linear():
                return self.linear(x, block.name)
            case blocks.Activation():
                return self.activation(x, block)
            case blocks.Attention():
                return self.attention(x, block)
            case blocks.Bias():
                return x + self.need(within(block.name, "bias"))
            case blocks.Add():
                return x + self.need(within(block.name, "residual"))
            case blocks.Output():
                self.extra_outputs.append(x)
                return x
            case blocks.ClearPadding():
                return self.sequence(self.clear_padding(x, block), block.branch)
            case blocks.Residual():
                return x + self.sequence(x, block.branch)
            case blocks.Sum():
                first, *others = [self.sequence(x, branch) for branch in block.branches]
                return sum(others, first)
        raise _unsupported(block.name if isinstance(block, blocks.Dropout) else block.kind)

    def sequence(self, x: Tensor, description: blocks.Blocks) -> Tensor:
        for block in description:
            x = self.block(x, block)
        return x

    def outputs(self, spec: ops.OpSpec) -> Sequence[Tensor]:
        if isinstance(spec, ops.Sequential):
            y = self.sequence(self.need("x"), spec.blocks)
            return [y, *self.extra_outputs]
        if isinstance(spec, ops.Rope) and spec.context_parallel is None:
            x, angles = self.batch_first(self.need("x")), self.need("angles", torch.float32)
            return [self.batch_first(self.rope(x, angles, spec.rope_interleaved))]
        if isinstance(spec, ops.DotProductAttention) and spec.op == "attention":
            if spec.max_logits:
                raise _unsupported("attention with max_logits")
            q, k, v = (self.batch_first(self.need(name)) for name in "qkv")
            return [self.attend(q, k, v, "", spec.scores)]
        raise _unsupported(spec.op)


def export(request: Request, spec: ops.OpSpec) -> Sequence[Tensor]:
    if not (torch.onnx.is_in_onnx_export() and torch.compiler.is_compiling()):
        raise RuntimeError("onnx_export: only torch.onnx.export(..., dynamo=True) may run a layer inside this context")
    if request.parallelism is not None:
        raise _unsupported("parallel layers")
    opsets.require_known()
    graph = _Graph(request, getattr(spec, "layout", ""))
    outputs = graph.outputs(spec)
    if graph.inputs:
        raise _unsupported(f"{request.label} with {', '.join(graph.inputs)}")
    return outputs
