"""Quantized weights through a state dict or a checkpoint: nothing is lost, in any dtype."""

import io

import torch
from safetensors.torch import load, save

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.optimizers import FusedAdam
from support.checks import BF16, FP32, assert_same, each, random, step
from support.every_recipe import RECIPES

FP16 = torch.float16
KINDS = {name: RECIPES[name] for name in ("current", "delayed", "row", "block", "mxfp8", "nvfp4")} | {
    "block_fp32_scales": recipes.Float8BlockScaling(use_f32_scales=True),
    "block_rows": recipes.Float8BlockScaling(use_f32_scales=True, w_block_scaling_dim=1),
}


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Run:
    def __init__(self, kind, dtype, device, grouped=False, meta=False):
        self.recipe, self.dtype, self.device = KINDS[kind], dtype, device
        options = {"params_dtype": dtype, "device": "meta" if meta else device}
        with te.quantized_model_init(recipe=self.recipe):
            self.layer = te.GroupedLinear(2, 32, 32, **options) if grouped else te.LayerNormMLP(32, 144, **options)
        if meta:
            self.layer.to_empty(device=device)
        self.call = (lambda x: self.layer(x, [3, 5])) if grouped else None
        self.optimizer = FusedAdam(self.layer.parameters())

    def train(self, numbers):
        results = []
        for number in numbers:
            torch.manual_seed(number)
            x, dy = (random((8, 32), self.dtype, self.device) for _ in range(2))
            results.append(step(self.layer, x, dy, self.recipe, self.call))
            self.optimizer.step()
        return results


@each("kind", KINDS)
@each("dtype", [BF16, FP16, FP32])
@each("grouped", [False, True])
def test_a_run_resumes_bit_for_bit_in_either_order(device, kind, dtype, grouped):
    run, first, second = (Run(kind, dtype, device, grouped) for _ in range(3))
    run.train(range(2))
    first.layer.load_state_dict(load(save(run.layer.state_dict())))
    for resumed in first, second:
        resumed.optimizer.load_state_dict(through_torch(run.optimizer.state_dict()))
    second.layer.load_state_dict(through_torch(run.layer.state_dict()))
    expected = run.train(range(2, 4))
    assert_same(first.train(range(2, 4)), expected)
    assert_same(second.train(range(2, 4)), expected)


@each("kind,grouped", [("delayed", False), ("row", True), ("nvfp4", False)])
@each("meta", [False, True])
def test_a_run_resumes_bit_for_bit_from_a_checkpoint(device, kind, grouped, meta, tmp_path):
    run, resumed = Run(kind, BF16, device, grouped), Run(kind, BF16, device, grouped, meta)
    run.train(range(2))
    te.distributed.save_checkpoint(tmp_path, 2, run.layer, run.optimizer)
    te.distributed.load_checkpoint(tmp_path, resumed.layer.requires_grad_(False), resumed.optimizer)
    resumed.layer.requires_grad_(True)
    assert_same(resumed.train(range(2, 4)), run.train(range(2, 4)))


@each("kind", KINDS)
@each("dtype", [BF16, FP16])
def test_frozen_weights_keep_their_values_whatever_their_scales(device, kind, dtype):
    with te.quantized_model_init(recipe=KINDS[kind]):
        saver, loader = (te.Linear(136, 130, params_dtype=dtype, device=device).requires_grad_(False) for _ in range(2))
    plain = torch.nn.Linear(136, 130, dtype=dtype, device=device)
    assert saver.state_dict()["weight"].dtype == dtype or dtype == FP16
    for exponent in range(-20, 4, 2):
        saver.weight.copy_(random((130, 136), FP32, device) * 1.7**exponent)
        state = load(save(saver.state_dict()))
        loader.load_state_dict(state)
        assert_same(loader.weight.dequantize(dtype=FP32), saver.weight.dequantize(dtype=FP32))
        plain.load_state_dict(state)
        assert_same(plain.weight.detach(), saver.weight.dequantize())


@each("kind", ["current", "row", "block", "block_fp32_scales", "block_rows"])
@each("largest", [416, 300, 240, 100])
def test_scales_that_outlived_their_largest_values_come_back(device, kind, largest):
    with te.quantized_model_init(recipe=KINDS[kind]):
        saver, loader = (te.Linear(200, 136, params_dtype=BF16, device=device) for _ in range(2))
    codes = saver.weight.rowwise
    codes.copy_(codes.float().clamp(-largest, largest))
    loader.load_state_dict(saver.state_dict())
    assert_same(loader.weight.dequantize(dtype=FP32), saver.weight.dequantize(dtype=FP32))


def test_a_layer_can_be_converted_after_its_variables_were_listed(device):
    layer = Run("current", FP32, device).layer
    layer.state_dict(keep_vars=True)
    assert layer.to(BF16).fc1_weight.dtype == BF16


WRITES = {
    "update": lambda w: w.add_(torch.randn_like(w), alpha=2e-4),
    "updates": lambda w: [w.add_(torch.randn_like(w), alpha=1e-3) for _ in range(3)],
    "partial": lambda w: w.masked_fill_(w.abs() > 0.04, 0),
    "one magnitude": lambda w: w.copy_(w.sign() * (1 + torch.rand_like(w) / 50)).masked_fill_(w == 0, 0).add_(-1e-3),
    "one code": lambda w: w.copy_(torch.where(w.abs() > 0.05, 0.31, 0.2)).masked_fill_(w > 0.3, 0),
}


@each("kind", [*KINDS, "nvfp4_rows"])
@each("write", WRITES)
def test_written_weights_come_back_exactly(device, kind, write):
    with te.quantized_model_init(recipe=KINDS.get(kind) or recipes.NVFP4BlockScaling(disable_2d_quantization=True)):
        saver, loader = (te.Linear(200, 136, device=device) for _ in range(2))
    WRITES[write](saver.weight.data)
    loader.load_state_dict(load(save(saver.state_dict())))
    assert_same(loader.weight.dequantize(), saver.weight.dequantize())


@each("kind", ["row", "block_rows"])
@each("code", [416, 352, 288, 240])
def test_scales_whose_codes_have_one_magnitude_come_back(device, kind, code):
    with te.quantized_model_init(recipe=KINDS[kind]):
        saver, loader = (te.Linear(200, 136, device=device) for _ in range(2))
    codes = saver.weight.rowwise
    codes.copy_(codes.float().sign() * code)
    loader.load_state_dict(saver.state_dict())
    assert_same(loader.weight.dequantize(), saver.weight.dequantize())
