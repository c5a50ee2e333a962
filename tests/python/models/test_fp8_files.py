"""FP8 models in safetensors: their size, their round trip, Transformers' reading of them, and bad files."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import octavo.pytorch as te
from checks import BF16, assert_same, each
from models import converted_copy, language_model, tokens
from octavo.recipe import Float8BlockScaling

FIXTURE = Path(__file__).parents[1] / "data" / "fp8-model-v1"


def plain_model():
    return nn.Sequential(nn.Linear(144, 16), nn.LayerNorm(16))


@each("family", ["llama", "ragged", "qwen3", "gpt2"])
@each("recipe", [None, Float8BlockScaling()])
def test_round_trip(device, family, recipe, tmp_path):
    model, ids = language_model(family, device, BF16), tokens(device)
    stored = converted_copy(model, recipe, fp8_weights=True)
    te.save_fp8(stored, tmp_path / "stored")
    te.save_fp8(te.convert(model, recipe), tmp_path / "plain")
    files = [load_file(tmp_path / name / "model.safetensors") for name in ("stored", "plain")]
    assert_same(*({key: value.view(torch.uint8) for key, value in file.items()} for file in files))
    loaded = te.load_fp8(tmp_path / "stored", recipe=recipe, device=device)
    assert_same(loaded(ids).logits, stored(ids).logits)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings
    weights = [key for key, value in stored.named_parameters() if isinstance(value, te.QuantizedTensor)]
    size = sum(files[0][key].nbytes + files[0][key + "_scale_inv"].nbytes for key in weights)
    assert 0 < size <= 0.55 * sum(model.get_parameter(key).nbytes for key in weights)


@each("family,left", [("llama", "layers.0."), ("qwen3", "q_norm"), ("gpt2", "h.1.")])
def test_what_a_filter_left_out_stays_out(family, left, tmp_path):
    model, ids = language_model(family, "cpu"), tokens("cpu")
    te.convert(model, fp8_weights=True, filter=lambda name, _: left not in name)
    te.save_fp8(model, tmp_path)
    loaded = te.load_fp8(tmp_path, device="cpu")
    assert loaded.conversion_report.converted == model.conversion_report.converted
    assert_same(loaded(ids).logits, model(ids).logits)


@each("family", ["llama", "ragged"])
def test_transformers_reads_the_same_weights(family, tmp_path):
    model = te.convert(language_model(family, "cpu", BF16), fp8_weights=True)
    te.save_fp8(model, tmp_path)
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoding)
    assert_same(theirs.state_dict(), model.state_dict())


def test_the_first_version_still_loads(device):
    file, model = load_file(FIXTURE / "model.safetensors"), te.load_fp8(FIXTURE, plain_model().to(device))
    expected = file["0.weight"].float() * file["0.weight_scale_inv"].repeat_interleave(16, 1)
    assert_same(model[0].weight.dequantize().cpu(), expected)
    assert_same(model[1].bias.detach().cpu(), file["1.bias"])


def test_shards_of_another_writer_with_partial_blocks(tmp_path):
    codes, scales = torch.randn(16, 144).to(torch.float8_e4m3fn), torch.tensor([[0.3, 5.0]])
    rest = {key: value for key, value in plain_model().state_dict().items() if key != "0.weight"}
    shards = {"a.safetensors": {"0.weight": codes}, "b.safetensors": rest | {"0.weight_scale_inv": scales}}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    with torch.device("meta"):
        empty = plain_model()
    model = te.load_fp8(tmp_path, empty, device="cpu")
    assert_same(model[0].weight.dequantize(), codes.float() * scales.repeat_interleave(128, 1)[:, :144])
    assert_same(model[0].bias.detach(), rest["0.bias"])
    with pytest.raises(ValueError, match="use_f32_scales=True"):
        te.load_fp8(tmp_path, plain_model(), recipe=Float8BlockScaling())
    with pytest.raises(FileExistsError, match="sharded"):
        te.save_fp8(model, tmp_path)


@each(
    "change,message",
    [
        ({"0.weight_scale_inv": None}, "floats of shape"),
        ({"0.weight_scale_inv": torch.arange(9.0)[None]}, "the same within each block"),
        ({"0.weight_scale_inv": torch.full((1, 9), torch.inf)}, "must be finite"),
        ({"1.bias": None}, "1.bias is missing"),
        ({"1.bias": torch.zeros(3)}, "has no place"),
        ({"0.weight": torch.zeros(16, 144)}, "in FP8"),
        ({"version": "2"}, "the file's version"),
        ({"bytes": 500}, "not a whole safetensors file"),
    ],
)
def test_a_bad_file_leaves_the_model_alone(change, message, tmp_path):
    tensors, path = load_file(FIXTURE / "model.safetensors") | change, tmp_path / "model.safetensors"
    metadata = {"octavo_fp8_version": change.get("version", "1"), "weight_block_size": "16"}
    save_file({key: value for key, value in tensors.items() if torch.is_tensor(value)}, path, metadata)
    path.write_bytes(path.read_bytes()[: change.get("bytes")])
    model = plain_model()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        te.load_fp8(tmp_path, model)
    assert type(model[0]) is nn.Linear
    assert_same(dict(model.state_dict()), before)


def test_what_cannot_be_saved_or_found(tmp_path):
    with pytest.raises(ValueError, match="convert"):
        te.save_fp8(plain_model(), tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder"):
        te.load_fp8(tmp_path / "missing")
    with pytest.warns(UserWarning, match="only load_fp8"):
        te.save_fp8(te.convert(nn.Linear(130, 7)), tmp_path)
    assert te.load_fp8(tmp_path, nn.Linear(130, 7)).weight.shape == (7, 130)
