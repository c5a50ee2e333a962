"""The implementations of the layer that compete. A new recipe is one more row of CONTENDERS."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from plain_layer import EPSILON, PlainLayer, Problem, rope_angles

BASELINE = "baseline"


@dataclass(frozen=True)
class Layer:
    """One contender's layer, holding its own copy of a problem's weights."""

    problem: Problem
    forward: Callable[[torch.Tensor], torch.Tensor]
    parameters: dict[str, torch.Tensor]  # By their names in PlainLayer.
    input: torch.Tensor

    def clear_gradients(self) -> None:
        self.input.grad = None
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self) -> torch.Tensor:
        self.clear_gradients()
        output = self.forward(self.input)
        torch.autograd.backward(output, self.problem.output_gradient)
        return output


@dataclass(frozen=True)
class Contender:
    package: str  # "torch", "torchao", or one with Transformer Engine's interface.
    recipe: str | None = None  # For the last kind, a class of the package's recipe module.
    compiled: bool = False
    lean: bool = False  # Octavo's save_hidden_in_fp8.
    squares: bool = False  # Octavo's square_wgrad_input.
    masked: bool = False  # The causal layer is also handed its causal mask.

    @property
    def quantized(self) -> bool:
        return self.recipe is not None or self.package == "torchao"


CONTENDERS = {
    BASELINE: Contender("torch", compiled=True),
    "eager": Contender("torch"),
    "octavo-bf16": Contender("octavo"),
    "octavo-delayed": Contender("octavo", "DelayedScaling"),
    "octavo-current": Contender("octavo", "Float8CurrentScaling"),
    "octavo-masked": Contender("octavo", "Float8CurrentScaling", masked=True),
    "octavo-lean": Contender("octavo", "Float8CurrentScaling", lean=True),
    "octavo-row": Contender("octavo", "Float8RowScaling"),
    "octavo-block": Contender("octavo", "Float8BlockScaling"),
    "octavo-squares": Contender("octavo", "Float8BlockScaling", squares=True),
    "octavo-mxfp8": Contender("octavo", "MXFP8BlockScaling"),
    "octavo-nvfp4": Contender("octavo", "NVFP4BlockScaling"),
    "torchao": Contender("torchao", compiled=True),
    "te-delayed": Contender("transformer_engine", "DelayedScaling"),
    "te-current": Contender("transformer_engine", "Float8CurrentScaling"),
    "te-block": Contender("transformer_engine", "Float8BlockScaling"),
}

# The packages that may be missing, and the module that shows each one to work.
OPTIONAL_PACKAGES = {"torchao": "torchao.float8", "transformer_engine": "transformer_engine.pytorch"}

_RECIPE_MODULES = {"octavo": "octavo.recipe", "transformer_engine": "transformer_engine.common.recipe"}

# PlainLayer's modules, and what comes before "weight" and "bias" in TransformerLayer's names for their parameters.
_PARAMETER_PREFIXES = {
    "attention_norm": "self_attention.layernorm_qkv.layer_norm_",
    "qkv": "self_attention.layernorm_qkv.",
    "proj": "self_attention.proj.",
    "mlp_norm": "layernorm_mlp.layer_norm_",
    "fc1": "layernorm_mlp.fc1_",
    "fc2": "layernorm_mlp.fc2_",
}

_Built = tuple[Callable[[torch.Tensor], torch.Tensor], dict[str, torch.Tensor]]


def why_absent(contender: Contender, device: torch.device) -> str | None:
    """Imports an optional contender's package. Transformer Engine must load before PyTorch has used cuDNN."""
    if contender.package not in OPTIONAL_PACKAGES:
        return None
    if device.type != "cuda":
        return "it needs a GPU"
    try:
        importlib.import_module(OPTIONAL_PACKAGES[contender.package])
    except Exception as error:  # A package built for another PyTorch or CUDA fails with all sorts of types.
        return f"{type(error).__name__}: {error}"
    return None


def _plain_layer(contender: Contender, problem: Problem) -> _Built:
    shape = problem.shape
    layer = PlainLayer(shape, problem.input.device)
    if contender.package == "torchao":
        float8 = importlib.import_module("torchao.float8")
        config = float8.Float8LinearConfig(pad_inner_dim=shape.batch * shape.sequence % 16 != 0)
        layer = float8.convert_to_float8_training(layer, config=config)
    return layer, dict(layer.named_parameters())


def _transformer_layer(contender: Contender, problem: Problem) -> _Built:
    shape, device = problem.shape, problem.input.device
    te = importlib.import_module(f"{contender.package}.pytorch")
    recipes = importlib.import_module(_RECIPE_MODULES[contender.package])
    fields = {"square_wgrad_input": True} if contender.squares else {}
    recipe = getattr(recipes, contender.recipe)(**fields) if contender.recipe else None
    layer = te.TransformerLayer(
        shape.hidden,
        shape.ffn,
        shape.heads,
        num_gqa_groups=shape.kv_heads,
        layernorm_epsilon=EPSILON,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=torch.bfloat16,
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        bias=not shape.llama,
        activation="swiglu" if shape.llama else "gelu",
        normalization="RMSNorm" if shape.llama else "LayerNorm",
        attn_input_format="bshd",
        device=device,
        **({"save_hidden_in_fp8": True} if contender.lean else {}),
    )
    angles = rope_angles(shape, device).repeat(1, 2)[:, None, None]
    places = torch.arange(shape.sequence, device=device)
    mask = (places[:, None] < places)[None, None] if contender.masked else None

    def forward(x: torch.Tensor) -> torch.Tensor:
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            output: torch.Tensor = layer(x, attention_mask=mask, rotary_pos_emb=angles)
        return output

    parameters = {}
    for name in problem.weights:
        module, kind = name.split(".")
        parameters[name] = layer.get_parameter(_PARAMETER_PREFIXES[module] + kind)
    return forward, parameters


def build(contender: Contender, problem: Problem, allow_compile: bool) -> Layer:
    make = _transformer_layer if contender.package in _RECIPE_MODULES else _plain_layer
    forward, parameters = make(contender, problem)
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(problem.weights[name])
    if contender.compiled and allow_compile:
        forward = torch.compile(forward, dynamic=False, fullgraph=True)
    return Layer(problem, forward, parameters, problem.input.detach().requires_grad_())
