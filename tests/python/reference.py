"""The layers in float64. `a` is an Arithmetic, and `p` maps Transformer Engine's parameter names to tensors."""

import math

import torch

CURVES = {
    "gelu": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "srelu": lambda x: torch.relu(x) ** 2,
    "silu": lambda x: x * torch.sigmoid(x),
}
GATES = {
    "geglu": CURVES["gelu"],
    "qgeglu": CURVES["qgelu"],
    "reglu": CURVES["relu"],
    "sreglu": CURVES["srelu"],
    "swiglu": CURVES["silu"],
    "glu": torch.sigmoid,
}
ACTIVATIONS = [*CURVES, *GATES, "clamped_swiglu"]


def activate(x, name, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    if name in CURVES:
        return CURVES[name](x)
    gate, linear_part = x.chunk(2, -1)
    if name in GATES:
        return GATES[name](gate) * linear_part
    # At the limit itself the slope is 1. That of `clamp` depends on PyTorch's version.
    gate = torch.where(gate > limit, limit, gate)
    linear_part = torch.where(linear_part.abs() > limit, limit * linear_part.detach().sign(), linear_part)
    return gate * torch.sigmoid(alpha * gate) * (linear_part + glu_linear_offset)


def norm(a, x, gamma, beta=None, eps=1e-5, zero_centered_gamma=False):
    """LayerNorm, or RMSNorm if there is no beta."""
    if beta is not None:
        x = a.cancel(x) - x.mean(-1, keepdim=True)
    unit = a.cancel(x) / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    y = a.cancel(unit) * (gamma + zero_centered_gamma)
    return a.store(y if beta is None else y + beta)


def angles(length, dim, base=10000.0, offset=0, divisor=1.0, interleaved=False):
    positions = (torch.arange(length, dtype=torch.float64) + offset) / divisor
    theta = positions[:, None] * base ** (-torch.arange(0, dim, 2, dtype=torch.float64) / dim)
    return (theta.repeat_interleave(2, -1) if interleaved else theta.repeat(1, 2))[:, None, None]


def rope(a, x, table, layout="sbhd", interleaved=False):
    table = table[: x.shape[layout.index("s")]].double().cpu()
    table = table.transpose(0, 1) if layout == "bshd" else table
    width = table.shape[-1]
    head = x[..., :width]
    if interleaved:
        partner = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-head[..., width // 2 :], head[..., : width // 2]], -1)
    return a.store(torch.cat([head * table.cos() + partner * table.sin(), x[..., width:]], -1))


def visible(queries, keys, attn_mask_type="causal", window_size=None, bottom_right_diagonal=None):
    causal = "causal" in attn_mask_type
    left, right = window_size or (-1, 0 if causal else -1)
    bottom_right = attn_mask_type.endswith("bottom_right") if causal else bottom_right_diagonal is not False
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if bottom_right else 0)
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def attention(a, q, k, v, qkv_format="sbhd", softmax_scale=None, kept=1.0, **mask):
    """`kept` multiplies the probabilities, [batch, heads, queries, keys]."""
    q, k, v = (t.permute(*(qkv_format.index(axis) for axis in "bhsd")) for t in (q, k, v))
    k, v = (a.store_gradient(t.repeat_interleave(q.shape[1] // t.shape[1], 1)) for t in (k, v))
    seen = visible(q.shape[2], k.shape[2], **mask)
    scores = a.cancel(a.store_gradient(q @ k.mT)) * (softmax_scale or q.shape[-1] ** -0.5)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp() * seen
    # Tiled kernels round the two terms of the softmax's gradient apart: one comes from the stored output.
    total = a.store_gradient(weights.sum(-1, keepdim=True) + ~seen.any(-1, keepdim=True))
    output = a.store((a.store(weights) / total * kept) @ v)
    return output.permute(*("bhsd".index(axis) for axis in qkv_format)).flatten(2)


def scope(p, prefix):
    return {name.removeprefix(prefix): value for name, value in p.items() if name.startswith(prefix)}


def linear(a, p, x, name="", parts=("",), add_bias=True):
    """`parts` are the prefixes of the row ranges of one GEMM."""
    y = a.gemm(x, torch.cat([p[f"{part}weight"] for part in parts]), name)
    if add_bias and f"{parts[0]}bias" in p:
        # The bias gradient is summed from the stored gradient.
        y = a.cancel(y) + a.cancel(torch.cat([p[f"{part}bias"] for part in parts]).expand_as(y))
    return y


def input_norm(a, p, x, **options):
    return norm(a, x, p["layer_norm_weight"], p.get("layer_norm_bias"), **options)


def mlp(a, p, x, activation="gelu", activation_params=None, add_bias=True, **norm_options):
    """The output and the norm's output."""
    normed = input_norm(a, p, x, **norm_options)
    hidden = a.store(linear(a, p, a.store_gradient(normed), "fc1", ["fc1_"]))
    hidden = a.store(activate(hidden, activation, **(activation_params or {})))
    return linear(a, p, hidden, "fc2", ["fc2_"], add_bias), normed


def split_heads(a, p, x, heads, groups, interleaved):
    fused = "weight" in p
    qkv = a.store(linear(a, p, x, "qkv", [""] if fused else ["query_", "key_", "value_"]))
    if fused and interleaved:
        rows = qkv.unflatten(-1, (groups, heads // groups + 2, -1))
        return rows[..., :-2, :].flatten(2, 3), rows[..., -2, :], rows[..., -1, :]
    return qkv.unflatten(-1, (heads + 2 * groups, -1)).split([heads, groups, groups], 2)


def self_attention(a, p, x, heads, options, add_bias=True):
    """The output and the norm's output. `options` holds MultiheadAttention's arguments, of both kinds."""
    projection = scope(p, "layernorm_qkv.") or scope(p, "qkv.")
    normed = input_norm(a, projection, x, **norm_options(options)) if "layer_norm_weight" in projection else x
    groups, interleaved = options.get("num_gqa_groups", heads), options.get("qkv_weight_interleaved", True)
    q, k, v = split_heads(a, projection, a.store_gradient(normed), heads, groups, interleaved)
    layout = options.get("qkv_format", "sbhd")
    if (tables := options.get("rotary_pos_emb")) is not None:
        tables = tables if isinstance(tables, tuple) else (tables, tables)
        pairing = options.get("rotary_pos_interleaved", False)
        q, k = rope(a, q, tables[0], layout, pairing), rope(a, k, tables[1], layout, pairing)
    mask = {name: options[name] for name in ("attn_mask_type", "window_size") if name in options}
    return linear(a, scope(p, "proj."), attention(a, q, k, v, layout, **mask), "proj", add_bias=add_bias), normed


def norm_options(options):
    return {
        "eps": options.get("layernorm_epsilon", 1e-5),
        "zero_centered_gamma": options.get("zero_centered_gamma", False),
    }


def transformer_layer(a, p, x, heads, options, kept=(1.0, 1.0)):
    """`options` holds TransformerLayer's arguments, of both kinds. `kept` multiplies the two branches."""
    renamed = {"attn_input_format": "qkv_format", "self_attn_mask_type": "attn_mask_type"}
    options = {renamed.get(name, name): value for name, value in options.items()}
    from_norm = options.get("apply_residual_connection_post_layernorm", False)

    def feed_forward(y):
        activation = {name: options[name] for name in ("activation", "activation_params") if name in options}
        return mlp(a, scope(p, "layernorm_mlp."), y, **activation, **norm_options(options))

    branch, normed = self_attention(a, scope(p, "self_attention."), x, heads, options)
    if options.get("parallel_attention_mlp"):
        return a.store(x + (a.store(branch) + a.store(feed_forward(x)[0])) * kept[0])
    x = a.store((normed if from_norm else x) + a.store(branch) * kept[0])
    branch, normed = feed_forward(x)
    y = (normed if from_norm else x) + a.store(branch) * kept[1]
    if options.get("output_layernorm"):
        return norm(a, a.store(y), p["layernorm.weight"], p.get("layernorm.bias"), **norm_options(options))
    return y
