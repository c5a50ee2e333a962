"""A Llama-style model over bytes. Only its transformer layers are quantized."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

import octavo.pytorch as te
from lm import experts
from lm.settings import Settings
from octavo.recipe import Recipe

VOCABULARY = 256


class LanguageModel(nn.Module):
    """FP32 parameters, computing in BF16, with the layers' GEMMs in FP8 when there is a recipe."""

    angles: torch.Tensor

    def __init__(self, settings: Settings, recipe: Recipe | None, device: torch.device, **layer_options: Any) -> None:
        super().__init__()
        self.recipe = recipe
        self.context = settings.context
        std = 1 / math.sqrt(settings.hidden)
        # Each layer adds to the residual stream twice; this keeps the sum's variance independent of the depth.
        output_init = partial(nn.init.normal_, std=std / math.sqrt(2 * settings.layers))
        self.embedding = nn.Embedding(VOCABULARY, settings.hidden, device=device)
        self.layers = nn.ModuleList(
            te.TransformerLayer(
                settings.hidden,
                experts.ffn_size(settings),
                settings.heads,
                num_gqa_groups=settings.kv_heads,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                init_method=partial(nn.init.normal_, std=std),
                output_layer_init_method=output_init,
                fuse_qkv_params=True,
                bias=False,
                activation="swiglu",
                normalization="RMSNorm",
                attn_input_format="bshd",
                device=device,
                moe=experts.arguments(settings),
                **layer_options,
            )
            for _ in range(settings.layers)
        )
        self.norm = te.RMSNorm(settings.hidden, device=device)
        self.head = nn.Linear(settings.hidden, VOCABULARY, bias=False, device=device)
        angles = te.RotaryPositionEmbedding(settings.hidden // settings.heads)(settings.context)
        self.register_buffer("angles", angles.to(device), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Bytes [batch, context] to FP32 logits [batch, context, 256] for the bytes that follow them."""
        device = tokens.device.type
        x = self.embedding(tokens).bfloat16()
        with torch.autocast(device, torch.bfloat16):
            with te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
                for layer in self.layers:
                    x = experts.balanced(layer(x, rotary_pos_emb=self.angles))
            x = self.norm(x)
        # PyTorch's own BF16 GEMM is very slow on CPUs without BF16 instructions, so there the head runs in FP32.
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        return nn.functional.linear(x.to(dtype), self.head.weight.to(dtype)).float()

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        """The mean cross entropy over rows of context + 1 bytes, in nats per byte."""
        logits = self(rows[:, :-1].long())
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].long().flatten())

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, seed: int, temperature: float = 0.7) -> bytes:
        """The prompt and `length` sampled bytes after it."""
        generator = torch.Generator().manual_seed(seed)
        text = bytearray(prompt)
        for _ in range(length):
            window = text[-self.context :]
            # Padding keeps the shape fixed, as each new one costs a cuDNN plan. Causal attention never looks at it.
            tokens = torch.tensor([list(window.ljust(self.context))], device=self.angles.device)
            logits = self(tokens)[0, len(window) - 1].cpu()
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
        return bytes(text)
