"""Tensor-parallel cases that run on each rank."""

import functools

import torch
import torch.distributed as dist

import octavo.pytorch as te
from octavo import recipe as recipes
from support.checks import BF16, FP32, NO_DROPOUT, assert_same, hook_parts, random, randomize, step
from support.parallel_checks import (
    RECIPES,
    assert_near,
    dtypes_on,
    own,
)

HIDDEN, FFN, HEADS, GROUPS, HEAD = 32, 48, 24, 12, 8
LAYERS = {
    "defaults": {},
    "llama": {"bias": False, "normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True},
    "sections": {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "activation": "geglu"},
    "head norms": {"qk_norm_type": "LayerNorm", "softmax_type": "learnable", "parallel_attention_mlp": True},
    "post norm": {"output_layernorm": True, "apply_residual_connection_post_layernorm": True},
    "decoder": {"layer_type": "decoder", "fuse_qkv_params": True, "qkv_weight_interleaved": False},
}


def share(name, whole, options):
    """This rank's part of a parameter, by Transformer Engine's layouts."""
    if "norm" in name.rpartition(".")[2] or "_norm." in name or name.startswith("layernorm."):
        return whole
    if "proj." in name or "fc2_" in name:
        return own(whole, 1) if name.endswith("weight") else whole
    sections = [len(whole)]
    if "fc1_" in name and options.get("activation", "gelu").endswith("glu"):
        sections = [FFN, FFN]
    elif options.get("qkv_weight_interleaved") is False and ("qkv." in name or "key_value." in name):
        sections = [HEADS * HEAD, GROUPS * HEAD, GROUPS * HEAD]["key_value" in name :]
    return torch.cat([own(section) for section in whole.split(sections)])


def layer_pair(device, dtype, sequence_parallel, **options):
    make = functools.partial(
        te.TransformerLayer, HIDDEN, FFN, HEADS, GROUPS, kv_channels=HEAD, params_dtype=dtype, device=device
    )
    options = NO_DROPOUT | options
    torch.manual_seed(1)
    whole = make(**options)
    torch.manual_seed(1)
    part = make(**options, tp_group=dist.group.WORLD, set_parallel_mode=True, sequence_parallel=sequence_parallel)
    for name, parameter in part.named_parameters():
        assert_same(parameter, share(name, whole.get_parameter(name), options))  # one seed gives one model
    randomize(whole)
    part.load_state_dict({name: share(name, value, options) for name, value in whole.state_dict().items()})
    return whole, part


def compare_layer(device, options, recipe, hooked=()):
    for dtype in dtypes_on(device):
        for sequence_parallel in (False, True):
            whole, part = layer_pair(device, dtype, sequence_parallel, **options)
            hook_parts(part, hooked)
            mine = own if sequence_parallel else lambda tensor: tensor
            x, dy, memory = (random((48, 4, HIDDEN), dtype, device) for _ in range(3))
            angles = te.RotaryPositionEmbedding(HEAD)(48).to(device)

            def run(layer, pick, recipe, x=x, dy=dy, memory=memory, angles=angles):
                more = {"encoder_output": pick(memory)} if "layer_type" in options else {}
                call = functools.partial(layer, rotary_pos_emb=angles, **more)
                return step(layer, pick(x), pick(dy), RECIPES[recipe], call)

            expected, plain = (
                {
                    name: mine(value) if name in "xy" else share(name, value, options)
                    for name, value in run(whole, lambda tensor: tensor, kind).items()
                }
                for kind in (recipe, "plain")
            )
            assert_near(run(part, mine, recipe), expected, dtype, plain)


GATHERED = RECIPES | {
    "high precision": recipes.Float8CurrentScaling(backward_override="high_precision"),
    "dequantized": recipes.MXFP8BlockScaling(backward_override="dequantized"),
    "squares": recipes.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "wgrad squares": recipes.Float8BlockScaling(use_f32_scales=True, square_wgrad_input=True),
}


def compare_bits(device, recipe):
    """A rank's products of gathered operands are those of a plain layer that has its weight and all the tokens."""
    size = dist.get_world_size()
    for tokens in (512, 256) if recipe == "wgrad squares" else (256, 5, 0):
        x, dy = random((tokens * size, 200), BF16, device), random((tokens * size, 200), BF16, device)
        x[:tokens] *= 100  # so that the ranks' own amaxes are far apart
        dy[tokens : 2 * tokens] = 0
        common = {"params_dtype": BF16, "device": device, "bias": False}
        options = {"tp_group": dist.group.WORLD, "sequence_parallel": True, **common}
        column = te.LayerNormLinear(200, 200 * size, parallel_mode="column", **options)
        row = te.Linear(200 * size, 200, parallel_mode="row", **options)
        for part, plain in (column, te.LayerNormLinear(200, 200, **common)), (row, te.Linear(200, 200, **common)):
            plain.load_state_dict(part.state_dict())
            for factor in (1, 3):  # delayed scales come from the first
                expected = step(plain, x * factor, dy * factor, GATHERED[recipe])
                inputs = (own(x), dy) if part is column else (x, own(dy))
                actual = step(part, inputs[0] * factor, inputs[1] * factor, GATHERED[recipe])
                for name in ("y" if part is column else "x", "weight"):
                    assert_same(actual[name], expected[name])


def cross_entropy(device):
    words = 5 * dist.get_world_size()
    target = torch.randint(words, (7, 3)).to(device)
    target[0] = -100
    for smoothing, mean in (0.0, False), (0.1, True):
        logits = (random((7, 3, words), FP32, device) * 30).requires_grad_()
        expected = torch.nn.functional.cross_entropy(
            logits.double().mT, target, reduction="mean" if mean else "none", label_smoothing=smoothing
        )
        dy = random(expected.shape, FP32, device)
        (gradient,) = torch.autograd.grad(expected, logits, dy)
        mine = own(logits, 2).detach().requires_grad_()
        loss = te.parallel_cross_entropy(mine, target, smoothing, mean, dist.group.WORLD)
        loss.backward(dy)
        assert_near({"loss": loss, "logits": mine.grad}, {"loss": expected, "logits": own(gradient, 2)}, FP32)

    heads = []
    for group in (None, dist.group.WORLD):
        torch.manual_seed(1)
        head = te.LinearCrossEntropy(8, words, bias=True, chunk_logits=64, tp_group=group, device=device)
        x, dy = random((7, 3, 8), FP32, device) * 30, torch.ones((), device=device)
        heads.append(step(head, x, dy, call=lambda x, head=head: head(x, target)))
    assert_near(heads[1], {name: value if name in "xy" else own(value) for name, value in heads[0].items()}, FP32)
