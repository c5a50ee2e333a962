"""Layers that are written as descriptions in blocks, with no code of their own in the core."""

from random import Random

import pytest
import torch

import octavo.pytorch as te
from octavo._spec import blocks
from octavo._spec.attention import Scores
from octavo._spec.blocks import Activation, Add, Bias, Dropout, Linear, Norm, Output, Residual, Sum
from octavo._spec.ops import Sequential
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import run
from octavo.pytorch._quantization.recompute import Caller
from octavo.pytorch._quantization.scaling import ScalingState
from support import reference
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, build, check, each, leaf, random
from support.experts import expert_mlp, filled

HIDDEN, HEADS, GROUPS, HEAD_SIZE = 32, 4, 2, 16
SHAPE = (2, 8, HIDDEN)


def call(description, inputs):
    """The outputs of a description on named inputs, under the present `autocast`."""
    request = Request("described", "x", inputs["x"])
    request.inputs.update(inputs)
    for block in blocks.walk(description):
        if isinstance(block, Linear):
            request.add_linear(LinearLayer(block.name, [inputs[f"{block.name}.weight"]], ScalingState()), ())
    attends = any(isinstance(block, blocks.Attention) for block in blocks.walk(description))
    return run(request, Sequential(description, "bshd" if attends else ""), Caller())


def checked(description, expected, inputs, recipe="plain"):
    check(lambda *_: call(description, inputs), expected, inputs, recipe)


def gemma(prefix=""):
    """A norm before and after each branch."""

    def branch(name, *body):
        first, last = (Norm(f"{prefix}{side}_{name}", "RMSNorm", 1e-6, True) for side in ("pre", "post"))
        return Residual((first, *body, last))

    attention = blocks.Attention(HEADS, GROUPS, HEAD_SIZE, Scores(window_right=0), prefix + "core")
    return (
        branch("attention", Linear(prefix + "qkv"), attention, Linear(prefix + "proj")),
        branch("mlp", Linear(prefix + "fc1"), Activation("geglu", prefix + "gate"), Linear(prefix + "fc2")),
    )


def gemma_parameters(dtype, device, prefix=""):
    shapes = {"qkv": ((HEADS + 2 * GROUPS) * HEAD_SIZE, HIDDEN), "proj": (HIDDEN, HEADS * HEAD_SIZE)}
    shapes |= {"fc1": (96, HIDDEN), "fc2": (HIDDEN, 48)}
    weights = {f"{prefix}{name}.weight": leaf(shape, dtype, device, shape[1] ** -0.5) for name, shape in shapes.items()}
    norms = [f"{prefix}{side}_{name}.gamma" for side in ("pre", "post") for name in ("attention", "mlp")]
    return weights | {name: leaf((HIDDEN,), dtype, device, 0.25) for name in norms}


def gemma_in_float64(a, p):
    def norm(x, name):
        return reference.norm(a, x, p[f"{name}.gamma"], eps=1e-6, zero_centered_gamma=True)

    def linear(x, name):
        return a.store(a.gemm(a.store_gradient(x), p[f"{name}.weight"], name))

    qkv = linear(norm(p["x"], "pre_attention"), "qkv").unflatten(-1, (-1, HEAD_SIZE))
    context = reference.attention(a, *qkv.split([HEADS, GROUPS, GROUPS], -2), "bshd")
    x = a.store(p["x"] + norm(linear(context, "proj"), "post_attention"))
    hidden = a.store(reference.activate(linear(norm(x, "pre_mlp"), "fc1"), "geglu"))
    return x + norm(linear(hidden, "fc2"), "post_mlp")


@each("recipe", ["plain", "current"])
@each("dtype", [FP32, BF16])
def test_a_gemma_layer_is_one_call_each_way(device, dtype, recipe, native_calls):
    checked(gemma(), gemma_in_float64, {"x": leaf(SHAPE, dtype, device)} | gemma_parameters(dtype, device), recipe)
    assert native_calls == ["forward", "backward"]


@each("recipe", ["plain", "current"])
def test_a_layer_with_experts_is_one_call_each_way(device, recipe, native_calls):
    """Each token takes every expert, so that no rounding changes the choice."""
    options = NO_DROPOUT | {"attn_input_format": "bshd", "activation": "swiglu", "moe": {"num_experts": 3, "topk": 3}}
    layer = filled(te.TransformerLayer(HIDDEN, 48, 2, device=device, **options))

    def expected(a, p):
        x, own = p["x"], reference.scope(p, "layernorm_moe.")
        attended, _ = reference.multihead_attention(
            a, reference.scope(p, "self_attention."), x, 2, {"qkv_format": "bshd"}
        )
        x = a.store(x + a.store(attended))
        normed = reference.norm(a, x, own["norm.weight"], own["norm.bias"])
        probs = a.cancel(a.store_gradient(a.store_gradient(normed) @ own["moe.router_weight"].T)).softmax(-1)
        stacks = reference.scope(own, "moe.experts.")
        return x + sum(a.store(expert_mlp(a, stacks, a.store_gradient(normed), e)) * probs[..., [e]] for e in range(3))

    check(layer, expected, {"x": leaf(SHAPE, FP32, device)}, recipe)
    assert native_calls == ["forward", "backward"]


@each("recipe", ["plain", "current"])
def test_two_layers_in_one_description_match_the_two_apart(device, recipe):
    first, second = (gemma_parameters(FP32, device, prefix) for prefix in ("a.", "b."))
    x, dy = leaf(SHAPE, FP32, device), random(SHAPE, FP32, device)
    with te.autocast(enabled=recipe != "plain"):
        (together,) = call(gemma("a.") + gemma("b."), {"x": x} | first | second)
        (apart,) = call(gemma("b."), {"x": call(gemma("a."), {"x": x} | first)[0]} | second)
    leaves = [x, *first.values(), *second.values()]
    assert_same(*[(y, torch.autograd.grad(y, leaves, dy)) for y in (together, apart)])


class Drawn:
    """Random blocks that keep the shape, and their inputs."""

    def __init__(self, seed, dtype, device):
        self.draw, self.place, self.count = Random(seed), (dtype, device), 0
        self.inputs = {"x": leaf(SHAPE, dtype, device)}

    def blocks(self, depth=0):
        return tuple(self.block(depth) for _ in range(self.draw.randint(0 if depth else 2, 3)))

    def block(self, depth):
        self.count += 1
        name = f"b{self.count}"
        kind = self.draw.choice([Linear, Linear, Norm, Activation, Bias, Add, Output] + [Residual, Sum] * (3 - depth))
        if kind is Residual:
            return Residual(self.blocks(depth + 1))
        if kind is Sum:
            return Sum(tuple(self.blocks(depth + 1) for _ in range(self.draw.randint(1, 3))))
        shapes = {
            Linear: {"weight": (HIDDEN, HIDDEN)} | self.draw.choice([{}, {"bias": (HIDDEN,)}]),
            Norm: {"gamma": (HIDDEN,), "beta": (HIDDEN,)},
            Bias: {"bias": (HIDDEN,)},
            Add: {"residual": SHAPE},
        }
        for port, shape in shapes.get(kind, {}).items():
            self.inputs[f"{name}.{port}"] = leaf(shape, *self.place, HIDDEN**-0.5 if port == "weight" else 1)
        return Activation(self.draw.choice(["gelu", "silu"]), name) if kind is Activation else kind(name)


def in_float64(a, p, x, description, outputs, masks=None):
    for block in description:
        own = reference.scope(p, f"{getattr(block, 'name', '')}.")
        match block:
            case Linear():
                x = reference.linear(a, own, x)
            case Norm():
                x = reference.norm(a, x, own["gamma"], own["beta"])
            case Activation():
                x = reference.activate(a.cancel(x), block.activation)
            case Bias():
                x = x + a.cancel(own["bias"].expand_as(x))
            case Add():
                x = x + own["residual"]
            case Dropout():
                x = x * masks[block.name] / (1 - block.rate)
            case Output():
                outputs.append(x)
            case Residual() | Sum():
                branches = block.branches if isinstance(block, Sum) else ((), block.branch)
                total = 0
                for branch in branches:
                    total = a.store(total + in_float64(a, p, a.store_gradient(x), branch, outputs, masks))
                x = total
        x = a.store(x)
    return x


def checked_nested(description, inputs, recipe, masks=None):
    def expected(a, p):
        outputs = []
        return in_float64(a, p, p["x"], description, outputs, masks), *outputs

    checked(description, expected, inputs, recipe)


@each("seed", range(60))
def test_random_nested_descriptions(device, seed):
    dtype, recipe = [(FP32, "plain"), (BF16, "plain"), (FP32, "current")][seed % 3]
    drawn = Drawn(seed, dtype, device)
    checked_nested(drawn.blocks(), drawn.inputs, recipe)


@each("seed", range(20))
def test_dropouts_gradient_takes_its_mask_wherever_it_is(device, seed):
    """Masks depend on the seed and on a dropout's place among the others, so they can be drawn on ones."""
    drawn, (first, second) = Drawn(seed, FP32, device), (Dropout(0.25, "first"), Dropout(0.5, "second"))
    description = (*drawn.blocks(2), Residual((*drawn.blocks(2), first, *drawn.blocks(2))), second, *drawn.blocks(2))
    drawn.inputs["seed"] = native.draw_seed(torch.device(device))
    ones = {"x": torch.ones(SHAPE, device=device), "seed": drawn.inputs["seed"]}
    _, *kept = call((Sum(((first, Output("a")), (second, Output("b")))),), ones)
    masks = {block.name: mask.cpu() != 0 for block, mask in zip((first, second), kept, strict=True)}
    assert not any(mask.all() for mask in masks.values())
    checked_nested(description, drawn.inputs, "plain", masks)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lineal", "kind must be one of norm, linear, .* got 'lineal'"),
        ("residual(bias", "a closing parenthesis"),
        ("bias)", "a comma or the end after 4 characters"),
        ("bias,,bias", "a word after 5 characters"),
        ("bias:", "a word"),
        ("residual", "residual must have from 1 to 1 branches, got 0"),
        ("residual(bias|bias)", "got 2"),
        ("bias(bias)", "bias must have from 0 to 0 branches"),
        ("bias,norm", "input gamma is required"),
        ("bias,output", "output must have a name"),
        ("bias,output:y", "output y is given twice"),
        ("bias,bias", "input bias must serve one block only"),
        ("bias,add:a", "input a.residual is required"),
        ("output:a", "input bias is unknown or has no effect"),
        ("residual(" * 20 + "bias" + ")" * 20, "at most 16 deep"),
        (",".join(["bias"] * 1025), "at most 1024 blocks"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_description_is_refused(device, text, message):
    inputs = {"x": leaf(SHAPE, FP32, device), "bias": leaf((HIDDEN,), FP32, device)}
    with pytest.raises(ValueError, match=message):
        native.plan("sequential", f"blocks={text}", inputs, (True, True))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ((Residual((Activation("swiglu"),)),), "a branch must give the shape of what it is added to"),
        ((Sum(((), (Activation("swiglu"),))),), "a branch must give the shape"),
        ((Activation("relu"), Activation("gelu")), "two blocks of one name need different options"),
    ],
)
def test_blocks_that_do_not_fit_together_are_refused(device, description, message):
    with pytest.raises(ValueError, match=message):
        call(description, {"x": leaf(SHAPE, FP32, device)})


@each(
    "options",
    [
        {},
        {"hidden_dropout": 0.0, "drop_path_rate": 0.25, "normalization": "RMSNorm", "activation": "swiglu"},
        {"parallel_attention_mlp": True},
        {"apply_residual_connection_post_layernorm": True},
        {"output_layernorm": True},
        {"layer_type": "decoder"},
    ],
)
@each("recipe", ["plain", "current"])
def test_the_op_transformer_layer_records_the_steps_of_pythons_description(device, options, recipe, monkeypatch):
    layer, planned, plan = (
        build(te.TransformerLayer, HIDDEN, 64, 2, dtype=BF16, device=device, **options),
        [],
        native.plan,
    )
    monkeypatch.setattr(native, "plan", lambda *arguments: planned.append(arguments) or plan(*arguments))
    memory = {"encoder_output": leaf((4, 8, HIDDEN), BF16, device)} if "layer_type" in options else {}
    with te.autocast(enabled=recipe != "plain"):
        layer(leaf(SHAPE, BF16, device), **memory)
    ((op, text, *inputs),) = planned
    flags = {"parallel_attention_mlp": "parallel=1", "apply_residual_connection_post_layernorm": "normed_residual=1"}
    own = [word for word in text.split() if not word.startswith("blocks=")]
    named = plan("transformer_layer", " ".join(own + [flags[name] for name in options if name in flags]), *inputs)
    assert op == "sequential:transformer_layer" and len(named.steps(native.BACKWARD)) > 10
    for pass_ in native.FORWARD, native.BACKWARD:
        assert named.steps(pass_) == plan(op, text, *inputs).steps(pass_)
