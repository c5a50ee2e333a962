"""Files whose keys are not the model's: vision towers, experts, and matrices that Transformers splits."""

import copy
import json
import re

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import octavo.pytorch as te
from support.checks import BF16, assert_same, each
from support.fp8_files import (
    bytes_in,
    decoded,
    edit_config,
    edit_tensors,
    quantized_keys,
    read_by_transformers,
    tensors_in,
    values_of,
)

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
EXPERTS = TEXT | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}  # 10 comes after 9
VISION = SIZES | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
MODELS = {
    "llava": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "gemma3": ("Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 2}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", {"text_config": EXPERTS, "vision_config": QWEN_VISION}),
    "nomic_bert": ("NomicBertModel", SIZES | {"vocab_size": 64}),  # its files fuse Q, K and V
}


def build(name, **changes):
    kind, sizes = MODELS[name]
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**copy.deepcopy(sizes) | changes)).to(BF16)


def publish(model, folder, edit=lambda tensors: None, **options):
    """Writes block FP8 as its publishers do, and gives what Transformers loads from the decoded values."""
    model.save_pretrained(folder, **options)
    edit_tensors(folder, edit)
    coded, plain = {}, {}
    for key, value in tensors_in(folder).items():
        is_matrix = value.dim() == 2 and re.search(r"(proj|fc\d|\.w\d|Wqkv|sparse_moe\.gate)\.weight", key)
        if is_matrix or (value.dim() == 3 and ".experts." in key):
            scales = (torch.rand(*value.shape[:-2], *(-(-size // 128) for size in value.shape[-2:])) + 1) / 4000
            coded |= {key: (value * 2000).clamp(-448, 448).to(torch.float8_e4m3fn), key + "_scale_inv": scales}
            plain[key] = decoded(coded[key], scales, (128, 128)).to(BF16)
    edit_tensors(folder, lambda tensors: tensors.update(plain))
    reference = type(model).from_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update(coded))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return reference


@each("name", MODELS)
def test_published_files_load_to_their_decoded_values(name, tmp_path):
    reference = publish(build(name), tmp_path)
    model = te.load_fp8(tmp_path, device="cpu")
    assert_same(values_of(model), values_of(reference))
    attention = {key for key in reference.state_dict() if key.endswith(("q_proj.weight", "v_proj.weight"))}
    assert attention and attention <= quantized_keys(model)
    for experts in [key for key, _ in model.named_modules() if key.endswith(".experts")]:
        if name == "mixtral":  # whose experts alone are whole blocks
            assert {f"{experts}.gate_up_proj", f"{experts}.down_proj"} <= quantized_keys(model)
        else:
            assert "were decoded" in model.conversion_report.skipped[experts]
    for layer in [key for key, _ in model.named_modules() if key.endswith(".head.attention.out_proj")]:
        assert "were decoded" in model.conversion_report.skipped[layer]
    assert name != "mixtral" or "were decoded" in model.conversion_report.skipped["model.layers.0.mlp.gate"]


def transpose_experts(tensors):
    tensors.update({key: value.mT for key, value in tensors.items() if ".experts." in key})


@each("name", ["qwen3_moe", "qwen3_vl_moe"])
def test_experts_that_are_stored_stacked(device, name, tmp_path):
    edit = transpose_experts if name == "qwen3_vl_moe" else lambda tensors: None
    reference = publish(build(name), tmp_path, edit, save_original_format=False)
    assert any(value.dim() == 3 and value.dtype == torch.float8_e4m3fn for value in tensors_in(tmp_path).values())
    assert_same(values_of(te.load_fp8(tmp_path, device=device).cpu()), values_of(reference))


def test_stacked_scales_along_the_other_axis_are_refused(tmp_path):
    publish(build("qwen3_moe", moe_intermediate_size=128), tmp_path, save_original_format=False)
    key = "model.layers.0.mlp.experts.gate_up_proj_scale_inv"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key].mT}))
    with pytest.raises(ValueError, match=r"floats of shape \[12, 2, 1\]"):
        te.load_fp8(tmp_path)


def test_a_split_through_a_block_gives_each_row_its_scale(tmp_path):
    reference = publish(build("nomic_bert", hidden_size=96), tmp_path)
    model = te.load_fp8(tmp_path, device="cpu")
    assert_same(values_of(model), values_of(reference))
    assert isinstance(model.layers[0].self_attn.k_proj.weight.quantizer, te.Float8RowQuantizer)
    reference = publish(build("nomic_bert", hidden_size=192), tmp_path / "wide")
    model = te.load_fp8(tmp_path / "wide", device="cpu")
    assert_same(values_of(model), values_of(reference))
    assert "were decoded" in model.conversion_report.skipped["layers.0.self_attn.k_proj"]


@each("part,message", [("3.gate_proj", "do not make up"), ("3.", "has no place"), (".down_proj", "is missing")])
def test_a_missing_expert_is_refused(part, message, tmp_path):
    publish(build("qwen3_moe"), tmp_path)
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key])
    with pytest.raises(ValueError, match=message):
        te.load_fp8(tmp_path)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    publish(build("mixtral"), tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.gate.weight": torch.ones(2, 128)}))
    with pytest.raises(ValueError, match=r"mlp\.gate\.weight twice"):
        te.load_fp8(tmp_path)


def test_what_transformers_passes_over_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.MixtralForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"^mtp\."])
    extra = {"mtp.up_proj.weight": torch.ones(4, 4), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    publish(build("mixtral"), tmp_path, lambda tensors: tensors.update(extra))
    assert extra.keys() <= te.load_fp8(tmp_path, device="cpu").conversion_report.skipped.keys()


@each("name", MODELS)
def test_saved_names_are_those_of_save_pretrained(name, tmp_path, monkeypatch):
    model = build(name)
    model.save_pretrained(tmp_path / "plain")
    te.save_fp8(te.convert(model, fp8_weights=True), tmp_path / "fp8", max_shard_bytes=200_000)
    plain, fp8 = ({k: v.shape for k, v in tensors_in(tmp_path / each).items()} for each in ("plain", "fp8"))
    assert {key: shape for key, shape in fp8.items() if not key.endswith("_scale_inv")} == plain
    expected, loaded = values_of(model), te.load_fp8(tmp_path / "fp8", device="cpu")
    assert_same(values_of(loaded), expected)
    assert quantized_keys(loaded) == quantized_keys(model)
    for on_gpu in True, False:
        state, unexpected = read_by_transformers(type(model), tmp_path / "fp8", monkeypatch, on_gpu)
        assert_same({key: value.to(BF16) for key, value in state.items()}, expected)
        assert not unexpected


def test_a_loaded_model_is_saved_under_the_names_that_it_came_with(tmp_path):
    def as_published(tensors):
        for key in [key for key in tensors if key.startswith("vision_tower.") and ".vision_model." not in key]:
            tensors[key.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(key)

    publish(build("llava"), tmp_path / "first", as_published)
    te.save_fp8(te.load_fp8(tmp_path / "first", device="cpu"), tmp_path / "second")
    assert_same(bytes_in(tmp_path / "second"), bytes_in(tmp_path / "first"))
    skipped = json.loads((tmp_path / "second/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert {"multi_modal_projector.linear_1", "language_model.lm_head"} <= set(skipped)  # as the servers spell them


def test_names_that_would_not_load_again_give_way_to_the_models(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "odd")
    edit_tensors(tmp_path / "odd", lambda tensors: tensors.update({"odd.weight": tensors.pop("lm_head.weight")}))
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "odd", key_mapping={"^odd": "lm_head"})
    te.save_fp8(te.convert(model, fp8_weights=True), tmp_path / "fp8")
    assert_same(values_of(te.load_fp8(tmp_path / "fp8", device="cpu")), values_of(model))


def test_wrappers_change_no_name(tmp_path):
    model = te.convert(build("llava"))
    te.save_fp8(model, tmp_path / "bare")
    model.model.vision_tower = checkpoint_wrapper(model.model.vision_tower)
    te.save_fp8(torch.compile(model), tmp_path / "wrapped")
    assert_same(bytes_in(tmp_path / "wrapped"), bytes_in(tmp_path / "bare"))


def test_a_small_tower_of_other_sizes_leaves_the_blocks_at_128(tmp_path):
    model = te.convert(build("llava", vision_config=VISION | {"hidden_size": 48}), fp8_weights=True)
    te.save_fp8(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["weight_block_size"] == [128, 128]
    loaded = te.load_fp8(tmp_path, device="cpu")
    assert_same(values_of(loaded), values_of(model))
    assert quantized_keys(loaded) == quantized_keys(model)
