"""An MLP of operations, and the layer that it must equal."""

import octavo.pytorch as te
from octavo.pytorch import ops
from support.checks import FP32, build, randomize

HIDDEN, FFN = 32, 64


def mlp_of_ops(device, dtype=FP32, **linear_options):
    place = {"device": device, "dtype": dtype}
    return randomize(
        ops.Sequential(
            ops.RMSNorm(HIDDEN, **place),
            ops.Linear(HIDDEN, 2 * FFN, **place, **linear_options),
            ops.SwiGLU(),
            ops.Linear(FFN, HIDDEN, **place, **linear_options),
        )
    )


def twins(device, dtype=FP32, accumulates=False):
    """A `Sequential` and a `LayerNormMLP` with the same values, whose parameters come in the same order."""
    options = {"normalization": "RMSNorm", "activation": "swiglu", "fuse_wgrad_accumulation": accumulates}
    layer = build(te.LayerNormMLP, HIDDEN, FFN, dtype=dtype, device=device, **options)
    chain = mlp_of_ops(device, dtype, accumulate_into_main_grad=accumulates)
    for own, theirs in zip(chain.parameters(), layer.parameters(), strict=True):
        own.detach().copy_(theirs.detach())
    return chain, layer
