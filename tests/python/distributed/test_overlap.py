"""The `ub_*` arguments: sequence parallelism's GEMMs in chunks, beside the chunks' transfers."""

import functools

import torch
import torch.distributed as dist

import octavo.pytorch as te
from support.checks import BF16, NO_DROPOUT, assert_same, each, quantized, random, randomize, step
from support.parallel_checks import assert_near, on_ranks
from support.tensor_parallel import GATHERED

ALL = {"ub_overlap_ag": True, "ub_overlap_rs": True, "ub_overlap_rs_dgrad": True}


def split(kind, *sizes, device, **options):
    torch.manual_seed(dist.get_rank())
    common = {"tp_group": dist.group.WORLD, "sequence_parallel": True, "params_dtype": BF16, "device": device}
    return randomize(kind(*sizes, **common, **options))


def steps_of(module, x, recipe="plain"):
    with quantized(GATHERED[recipe]):
        return [(each.backward, each.name.rpartition(".")[2]) for each in te.explain(module, x.requires_grad_())]


def compare_layers(device, recipe, overlaps):
    ranks = dist.get_world_size()
    make = functools.partial(
        split, te.TransformerLayer, 144, 136 * ranks, 6, device=device, set_parallel_mode=True, activation="swiglu"
    )
    plain, ring = (make(ub_tp_comm_overlap=on, **NO_DROPOUT, **overlaps) for on in (False, True))
    # Delayed scales come from the step before, and 10 tokens make no chunk.
    for length in 24, 24, 24, 5:
        x, dy = (random((length, 2, 144), BF16, device) * (1 + 3 * dist.get_rank()) for _ in range(2))
        found, expected = (step(layer, x, dy, GATHERED[recipe]) for layer in (ring, plain))
        if device == "cpu" and (ranks == 2 or not overlaps["ub_overlap_rs"]):
            assert_same(found, expected)
        else:  # the terms of a sum come in another order
            for results in found, expected:
                del results["self_attention.layernorm_qkv.key_bias"]  # which is 0 but for roundings
            assert_near(found, expected, BF16, step(plain, x, dy))
    uses_ring = any(name == "shift" for _, name in steps_of(ring, random((24, 2, 144), BF16, device), recipe))
    assert uses_ring == ("nvfp4" not in recipe)
    assert all(name != "shift" for _, name in steps_of(plain, random((24, 2, 144), BF16, device), recipe))


@each("recipe", GATHERED)
def test_a_layer_has_the_results_of_whole_collectives(device, recipe):
    on_ranks(2, compare_layers, device, recipe, ALL)


@each("recipe", ["plain", "delayed", "block"])
@each("scatters", [False, True])
def test_chunks_go_around_three_ranks(device, recipe, scatters):
    on_ranks(3, compare_layers, device, recipe, ALL | {"ub_overlap_rs": scatters, "ub_overlap_rs_dgrad": scatters})


def order_of_steps(device):
    def order(mode, backward, **overlap):
        layer = split(te.Linear, 48, 48, device=device, parallel_mode=mode, **overlap)
        x = random((16, 48) if mode == "column" else (48, 16), BF16, device)
        names = [name for is_backward, name in steps_of(layer, x) if is_backward == backward]
        return " ".join(name for name in names if name in ("shift", "wait", "fprop", "dgrad", "wgrad", "all_gather"))

    assert order("column", False, ub_overlap_ag=True) == "shift fprop wait shift fprop wait fprop"
    assert order("row", True, ub_overlap_ag=True) == "shift dgrad wait shift dgrad wait dgrad wgrad"
    assert order("row", False, ub_overlap_rs=True) == "fprop shift fprop shift fprop wait wait"
    backward = "all_gather dgrad shift dgrad shift dgrad wait wgrad wait wait"
    assert order("column", True, ub_overlap_rs_dgrad=True) == backward


def test_each_transfer_has_a_gemm_beside_it(device):
    on_ranks(3, order_of_steps, device)
