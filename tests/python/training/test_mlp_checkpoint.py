"""`LayerNormMLP(checkpoint=True)` keeps no activations, and changes no bit."""

import copy

import torch

import octavo.pytorch as te
from octavo.pytorch._bridge import native
from support import allocations
from support.checks import FP32, assert_same, build, each, leaf, quantized, random, step
from support.every_recipe import RECIPES

SHAPE = (64, 32)


def twins(device):
    plain = build(te.LayerNormMLP, 32, 128, activation="swiglu", dtype=FP32, device=device)
    recomputing = copy.deepcopy(plain)
    recomputing.checkpoint = True
    return plain, recomputing


@each("recipe", RECIPES)
def test_results_gradients_and_scales_are_those_of_a_plain_call(device, recipe):
    data = [(random(SHAPE, FP32, device, scale), random(SHAPE, FP32, device)) for scale in (1, 30, 0.1)]

    def train(mlp):
        torch.manual_seed(1)
        return [step(mlp, x, dy, RECIPES[recipe]) for x, dy in data], mlp.state_dict()

    assert_same(*map(train, twins(device)))


@each("recipe", RECIPES)
def test_only_the_result_outlives_the_forward_pass(device, recipe, monkeypatch):
    def kept_bytes(mlp):
        made = []

        def note(tensor):
            made.append((torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))

        monkeypatch.setattr(native, "allocate", allocations.each_then(note))
        with quantized(RECIPES[recipe]):
            y = mlp(leaf(SHAPE, FP32, device))
        return sum(size for storage, size in made if not storage.expired()) - y.nbytes

    plain, recomputing = map(kept_bytes, twins(device))
    first_scales = 2 * 3 * 4 if RECIPES[recipe] and RECIPES[recipe].delayed() else 0  # which the second pass repeats
    assert plain >= 64 * 256 * 4 and recomputing == first_scales
