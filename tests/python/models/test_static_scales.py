"""The scales that a calibration has fixed are kept, and linear layers quantize their inputs by them."""

import copy
import pickle
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling, Float8RowScaling
from support.checks import BF16, assert_same, each
from support.fp8_files import edit_config, edit_tensors, tensors_in
from support.mixtures import WHOLE_BLOCKS, mixture
from support.models import relative_error, tokens
from support.published import FP8, compress, reference_of

DATA = Path(__file__).parents[2] / "data"
MODELOPT = DATA / "modelopt" / "fp8"
STATIC = FP8 | {"strategy": "tensor", "dynamic": False}
KEY = "model.layers.0.mlp.down_proj.input_scale"
CLOSE = 5e-3  # a few values may round the other way. Leaving out the scales changes the logits by over 3e-2.


def static_in(tensors):
    return {key: each.flatten() for key, each in tensors.items() if key.endswith(("input_scale", "k_scale", "v_scale"))}


def with_rounded_inputs(folder, device="cpu"):
    """The decoded model. Gradients pass straight through the rounding."""
    model = reference_of(folder).to(device)
    for key, scale in static_in(tensors_in(folder)).items():

        def rounded(_, inputs, scale=scale.item()):  # noqa: B008
            codes = (inputs[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            return inputs[0] + (codes.float() * scale - inputs[0]).detach()

        if key.endswith("input_scale"):
            model.get_submodule(key.removesuffix(".input_scale")).register_forward_pre_hook(rounded)
    return model


def write_shared(folder, **settings):
    """Layers that read one input have one scale, as after a calibration."""
    compress(folder, {"Linear": "tensor"}, STATIC, **settings)

    def share(tensors):
        for name, first in ("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"):
            own = next(key for key in tensors if key.endswith(f"{name}.input_scale"))
            tensors[own] = tensors[own.replace(name, first)].clone()

    edit_tensors(folder, share)


@each("strategy", ["tensor", "channel"])
def test_logits_are_those_of_compressed_tensors(device, strategy, tmp_path):
    """Each layer has a scale of its own here, so none may be joined."""
    compress(tmp_path, {"Linear": strategy}, STATIC)
    model, ids = te.load_fp8(tmp_path, device=device), tokens(device)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)(ids).logits
    assert relative_error(model(ids, use_cache=False).logits, expected) < CLOSE
    assert "its static scale is another" in str(model.conversion_report)
    assert relative_error(reference_of(tmp_path).to(device)(ids).logits, expected) > 6 * CLOSE


@each("early", [False, True])
def test_modelopt_quantizes_its_inputs(device, early, tmp_path):
    folder = shutil.copytree(MODELOPT, tmp_path / "fp8")
    if early:
        edit_config(folder, lambda config: config.pop("quantization_config"))
    model, ids = te.load_fp8(folder, device=device), tokens(device)
    assert relative_error(model(ids).logits, with_rounded_inputs(MODELOPT, device)(ids).logits) < CLOSE
    assert_same(static_in(model.state_dict()), static_in(tensors_in(folder)))
    assert "k_proj.k_scale: it is kept and not used" in str(model.conversion_report)
    with te.autocast(enabled=False):
        assert relative_error(model(ids).logits, reference_of(MODELOPT).to(device)(ids).logits) < 1e-5


def test_fused_layers_and_the_decoder_use_them(device, graphed, calls, tmp_path):
    write_shared(tmp_path)
    model, reference = te.load_fp8(tmp_path, device=device), with_rounded_inputs(tmp_path, device)
    ids = tokens(device, (1, 6))
    expected = reference(ids).logits[0]
    assert relative_error(model(ids, use_cache=False).logits[0], expected) < CLOSE
    assert calls.labels() == ["transformer_layer", "norm"] and not model.conversion_report.unfused
    decoder = graphed(model, 1, 6)
    steps = [decoder.step({0: part.tolist()}) for part in ids[0].split([4, 1, 1])]
    assert relative_error(torch.cat(steps), expected[3:]) < CLOSE
    assert_same(*(each.generate(ids, max_new_tokens=3) for each in (model, reference)))

    edit_tensors(tmp_path, lambda tensors: tensors[KEY].div_(16))  # which clips
    model.load_state_dict({KEY: tensors_in(tmp_path)[KEY]}, strict=False)
    expected = with_rounded_inputs(tmp_path, device)(ids[:, :1]).logits[0]
    assert relative_error(decoder.step({1: [ids[0, 0]]}), expected) < CLOSE


@each("checkpoints", [False, True])
def test_an_adapter_trains_on_top(device, checkpoints, tmp_path):
    write_shared(tmp_path)
    ids, results = tokens(device), []
    for base in te.load_fp8(tmp_path, device=device), with_rounded_inputs(tmp_path, device):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).train()
        call = partial(checkpoint, model, use_reentrant=False) if checkpoints else model
        call(ids, labels=ids, use_cache=False).loss.backward()
        results.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
    assert relative_error(*results) < CLOSE


def test_a_merged_adapter_keeps_them(device, tmp_path):
    config, ids = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False), tokens(device)
    model = peft.get_peft_model(te.load_fp8(MODELOPT, device=device), config).merge_and_unload()
    reference = with_rounded_inputs(MODELOPT, device)
    for name, weight in model.named_parameters():
        reference.get_parameter(name).data = weight.detach().dequantize()
    te.save_fp8(model, tmp_path)
    for merged in model, te.load_fp8(tmp_path, device=device):
        assert relative_error(merged(ids).logits, reference(ids).logits) < CLOSE


def test_a_head_uses_its_scale_in_the_loss(device, tmp_path):
    write_shared(tmp_path)
    codes = (100 * torch.randn(96, 128)).clamp(-448, 448).to(torch.float8_e4m3fn)
    head = {"weight": codes, "weight_scale": torch.tensor([0.002]), "input_scale": torch.tensor([0.001])}
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"lm_head.{name}": each for name, each in head.items()}))
    ids = tokens(device)
    models = te.load_fp8(tmp_path, device=device), with_rounded_inputs(tmp_path, device)
    assert relative_error(*(model(ids, labels=ids).loss for model in models)) < CLOSE


def test_they_survive_copies_and_go_with_unconvert(device):
    model, ids = te.load_fp8(MODELOPT, device=device), tokens(device)
    logits, scales = model(ids).logits, static_in(model.state_dict())
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), te.convert(copy.deepcopy(model)):
        other.load_state_dict(model.state_dict())
        assert_same(other(ids).logits, logits)
        assert_same(static_in(other.to(BF16).state_dict()), scales)
        assert te.unconvert(other).state_dict().keys() == reference_of(MODELOPT).state_dict().keys()
    state = model.state_dict()
    with pytest.raises(RuntimeError, match="positive scales"):
        model.load_state_dict(state | {KEY: torch.tensor(0.0)})
    with pytest.raises(RuntimeError, match=f"Missing.*{KEY}"):
        model.load_state_dict({key: value for key, value in state.items() if key != KEY})
    assert_same(model(ids).logits, logits)
    te.load_fp8(DATA / "modelopt" / "fp8-rows", model)
    assert not static_in(model.state_dict())
    assert relative_error(model(ids).logits, reference_of(DATA / "modelopt" / "fp8-rows").to(device)(ids).logits) < 1e-5


@each("recipe", [None, Float8RowScaling(), Float8BlockScaling(use_f32_scales=True)])
def test_save_fp8_keeps_them(device, recipe, tmp_path):
    model, ids = te.load_fp8(MODELOPT, recipe=recipe, device=device), tokens(device)
    assert ("the recipe measures its own" in str(model.conversion_report)) == (recipe is not None)
    te.save_fp8(model, tmp_path, max_shard_bytes=10_000)
    loaded = te.load_fp8(tmp_path, device=device)
    assert_same(static_in(loaded.state_dict()), static_in(tensors_in(MODELOPT)))
    assert_same(loaded(ids).logits, te.load_fp8(MODELOPT, device=device)(ids).logits)
    assert not static_in(te.load_fp8(tmp_path, drop_static_scales=True).state_dict())


@each("writer", ["modelopt", "compressed-tensors"])
def test_compressed_tensors_reads_them(writer, tmp_path):
    pytest.importorskip("compressed_tensors")
    source, out, ids = MODELOPT, tmp_path / "out", tokens("cpu")
    if writer != "modelopt":
        write_shared(source := tmp_path / "in", kv_cache_scheme=STATIC)
    te.save_fp8(te.load_fp8(source, device="cpu"), out)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    scales = static_in(tensors_in(source))
    renamed = {key.replace("k_proj.k_", "k_").replace("v_proj.v_", "v_"): each for key, each in scales.items()}
    assert_same(static_in(theirs.state_dict()), renamed)
    edit_config(out, lambda config: config["quantization_config"].pop("kv_cache_scheme"))  # which the reference lacks
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert relative_error(theirs(ids).logits, with_rounded_inputs(source)(ids).logits) < CLOSE


def test_those_of_experts_are_kept(device, tmp_path):
    mixture("mixtral", "cpu", num_hidden_layers=1, **WHOLE_BLOCKS).save_pretrained(tmp_path)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            tensors[key], tensors[key + "_scale"] = (256 * tensors[key]).to(torch.float8_e4m3fn), torch.tensor(1 / 256)
            tensors[key.replace("weight", "input_scale")] = torch.rand(()) / 100 + 0.01

    edit_tensors(tmp_path, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    model, file = te.load_fp8(tmp_path, device=device), tensors_in(tmp_path)
    expected = [file[f"model.layers.0.block_sparse_moe.experts.{number}.w2.input_scale"] for number in range(4)]
    assert_same(model.state_dict()["model.layers.0.mlp.experts.w2_input_scale"], torch.stack(expected))
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, te.QuantizedTensor)
    assert "w2_input_scale: it is kept and not used" in str(model.conversion_report)
    te.save_fp8(model, tmp_path / "out")
    loaded, ids = te.load_fp8(tmp_path / "out", device=device), tokens(device)
    assert_same(static_in(loaded.state_dict()), static_in(model.state_dict()))
    assert relative_error(loaded(ids).logits, model(ids).logits) < 1e-5


def test_those_of_nvfp4_are_kept(device):
    folder, ids = DATA / "modelopt" / "nvfp4", tokens(device)
    model = te.load_fp8(folder, device=device)
    assert_same(static_in(model.state_dict()), static_in(tensors_in(folder)))
    assert relative_error(model(ids).logits, reference_of(folder).to(device)(ids).logits) < 1e-5
    assert "input_scale: it is kept and not used" in str(model.conversion_report)


@each(
    "tensors, scheme, message",
    [
        ({KEY: torch.zeros(1)}, {}, "positive and finite"),
        ({KEY: torch.tensor([torch.nan])}, {}, "positive and finite"),
        ({KEY: torch.ones(256)}, {}, "cannot keep, such as .*input_scale"),
        ({KEY.replace("scale", "zero_point"): torch.ones(1)}, {}, "cannot keep, such as .*input_zero_point"),
        ({KEY.replace("input", "output"): torch.ones(1)}, {}, "cannot keep, such as .*output_scale"),
        ({KEY.replace(".0.", ".7."): torch.ones(1)}, {}, "cannot keep, such as model.layers.7"),
        ({"model.layers.0.self_attn.k_scale": torch.ones(1)}, {}, "cannot keep, such as .*k_scale"),
        ({}, {"type": "int"}, "cannot keep"),
        ({}, {"dynamic": True}, "cannot keep"),
    ],
)
def test_others_are_dropped_only_on_request(tensors, scheme, message, tmp_path):
    compress(tmp_path, {"Linear": "tensor"}, STATIC)
    edit_tensors(tmp_path, lambda stored: stored.update(tensors))

    edit_config(
        tmp_path,
        lambda config: next(iter(config["quantization_config"]["config_groups"].values()))["input_activations"].update(
            scheme
        ),
    )
    with pytest.raises(ValueError, match=message):
        te.load_fp8(tmp_path)
    model, ids = te.load_fp8(tmp_path, device="cpu", drop_static_scales=True), tokens("cpu")
    assert relative_error(model(ids).logits, reference_of(tmp_path)(ids).logits) < 1e-5
    assert "input_scale: it is a static scale" in str(model.conversion_report)


def test_the_fourth_version_still_loads(device):
    folder, ids = DATA / "fp8-model-v4", tokens(device)
    model = te.load_fp8(folder, device=device)
    assert_same(static_in(model.state_dict()), static_in(tensors_in(MODELOPT)))
    assert relative_error(model(ids).logits, with_rounded_inputs(MODELOPT, device)(ids).logits) < CLOSE
