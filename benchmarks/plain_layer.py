"""The decoder layer in plain PyTorch, and the random weights and data that all contenders share."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from shapes import Shape

EPSILON = 1e-5


def rope_angles(shape: Shape, device: torch.device) -> torch.Tensor:
    """The angle of each position and channel pair, [sequence, head_size / 2]."""
    frequencies = 10000.0 ** -(torch.arange(0, shape.head_size, 2, device=device) / shape.head_size)
    return torch.outer(torch.arange(shape.sequence, device=device, dtype=torch.float32), frequencies)


class PlainLayer(nn.Module):
    """Written to be fast: four GEMMs, stored sines and cosines, no repeated KV heads, no copies around attention."""

    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.shape = shape

        def norm() -> nn.Module:
            kind = nn.RMSNorm if shape.llama else nn.LayerNorm
            return kind(shape.hidden, eps=EPSILON, device=device, dtype=torch.bfloat16)

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=not shape.llama, device=device, dtype=torch.bfloat16)

        self.attention_norm = norm()
        self.qkv = linear(shape.hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        self.proj = linear(shape.hidden, shape.hidden)
        self.mlp_norm = norm()
        self.fc1 = linear(shape.hidden, 2 * shape.ffn if shape.llama else shape.ffn)
        self.fc2 = linear(shape.ffn, shape.hidden)
        angles = rope_angles(shape, device)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        u, v = x.chunk(2, dim=-1)
        halves = u * self.cos - v * self.sin, v * self.cos + u * self.sin
        return torch.cat([half.to(x.dtype) for half in halves], dim=-1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, shape.head_size))
        q, k, v = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=2)
        attended = functional.scaled_dot_product_attention(
            self.rotate(q).transpose(1, 2),
            self.rotate(k).transpose(1, 2),
            v.transpose(1, 2),
            is_causal=True,
            enable_gqa=shape.kv_heads != shape.heads,
        )
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        inner = self.fc1(self.mlp_norm(x))
        if shape.llama:
            gate, up = inner.chunk(2, dim=-1)
            inner = functional.silu(gate) * up
        else:
            inner = functional.gelu(inner, approximate="tanh")
        output: torch.Tensor = x + self.fc2(inner)
        return output


@dataclass(frozen=True)
class Problem:
    shape: Shape
    weights: dict[str, torch.Tensor]  # By their names in PlainLayer.
    input: torch.Tensor
    output_gradient: torch.Tensor


def random_problem(shape: Shape, device: torch.device) -> Problem:
    """Weights that keep activations near unit size, with gains and biases that a contender cannot ignore unseen."""
    torch.manual_seed(0)
    weights = PlainLayer(shape, device).state_dict()
    for name, weight in weights.items():
        if weight.ndim == 2:
            weight.normal_(0.0, weight.shape[1] ** -0.5)
        else:
            weight.normal_(0.0 if name.endswith("bias") else 1.0, 0.25)
    x = torch.randn(shape.batch, shape.sequence, shape.hidden, device=device, dtype=torch.bfloat16)
    return Problem(shape, weights, x, torch.randn_like(x))
