"""FP8 models in safetensors: their size, their round trip, Transformers' reading of them, and bad files."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling
from support.checks import BF16, assert_same, each
from support.fp8_files import edit_config, read_by_transformers, tensors_in, values_of
from support.models import YARN, converted_copy, language_model, tokens

FIXTURE = Path(__file__).parents[2] / "data" / "fp8-model-v1"

WEIGHTS = "model.safetensors"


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


SMALL = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = SMALL | {"moe_intermediate_size": 32, "num_experts_per_tok": 1}
T5 = {"vocab_size": 48, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
SWITCH = T5 | {"num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
READ = {
    "llama": ("LlamaForCausalLM", SMALL | {"hidden_size": 192, "intermediate_size": 320}, {}),
    "ragged": ("LlamaForCausalLM", SMALL | {"intermediate_size": 130, "vocab_size": 50}, {"head": True}),
    "filtered": ("LlamaForCausalLM", SMALL, {"filter": lambda name, _: "up_proj" not in name}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 48, "n_embd": 32, "n_layer": 1, "n_head": 2}, {}),
    "t5": ("T5ForConditionalGeneration", T5, {}),
    "switch": ("SwitchTransformersForConditionalGeneration", SWITCH | {"num_experts": 2}, {}),
    "mixtral": ("MixtralForCausalLM", SMALL | {"num_local_experts": 2}, {}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 32}, {}),
    "gpt_oss": ("GptOssForCausalLM", SMALL | {"num_local_experts": 2, "num_experts_per_tok": 1}, {}),
}


@each("name", READ)
def test_transformers_reads_the_same_weights(name, tmp_path, monkeypatch):
    kind, sizes, options = READ[name]
    kind = getattr(transformers, kind)
    model = te.convert(kind(kind.config_class(**sizes)).to(BF16), fp8_weights=True, **options)
    te.save_fp8(model, tmp_path)
    expected = values_of(model)
    for on_gpu in True, False:
        state, unexpected = read_by_transformers(kind, tmp_path, monkeypatch, on_gpu)
        assert_same({key: value.to(BF16) for key, value in state.items()}, expected)
        assert not unexpected
    assert_same(values_of(te.load_fp8(tmp_path, device="cpu")), expected)
    assert any(value.dtype == torch.float8_e4m3fn for value in load_file(tmp_path / WEIGHTS).values())
    if name in ("filtered", "mixtral"):
        bare, _ = read_by_transformers(transformers.AutoModel, tmp_path, monkeypatch, True)
        assert_same(bare, values_of(model.model))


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
        ({"1.bias": torch.zeros(16, dtype=torch.int32)}, "where the model has"),
        ({"2.weight": torch.zeros(16)}, "2.weight of shape"),
        ({"version": "2"}, "is damaged"),
        ({"version": "5"}, "the file's version"),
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
    for option in {"quant_method": "awq"}, {"max_shard_bytes": "5GB"}, {"max_shard_bytes": 0}:
        with pytest.raises(ValueError, match=next(iter(option))):
            te.save_fp8(te.convert(plain_model()), tmp_path, **option)
    with pytest.raises(FileNotFoundError, match="neither a folder"):
        te.load_fp8(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors"):
        te.load_fp8(tmp_path)
    with pytest.raises(ValueError, match="offloaded or has no data"):
        te.save_fp8(te.convert(plain_model().to("meta")), tmp_path)
    model = te.convert(plain_model())
    nn.init.constant_(model[0].weight[0], torch.nan)
    with pytest.raises(ValueError, match=r"0\.weight must be finite"):
        te.save_fp8(model, tmp_path)


def test_sizes_that_are_no_multiples_of_16(tmp_path):
    model = te.convert(nn.Linear(130, 7), fp8_weights=True)
    te.save_fp8(model, tmp_path)
    assert_same(te.load_fp8(tmp_path, nn.Linear(130, 7)).weight.dequantize(), model.weight.dequantize())


def test_a_layer_that_cannot_be_converted_leaves_the_model_alone():
    model = plain_model()
    model[0].forward = lambda x: x
    with pytest.raises(ValueError, match="no linear layer"):
        te.load_fp8(FIXTURE, model)
    assert type(model[1]) is nn.LayerNorm


def test_the_second_version_still_loads(device):
    folder = FIXTURE.with_name("fp8-model-v2")
    file, model = load_file(folder / "model.safetensors"), te.load_fp8(folder, device=device)
    prefix, mlp = "model.layers.0.", model.model.layers[0].mlp
    expected = file[prefix + "self_attn.q_proj.weight"].float() * file[prefix + "self_attn.q_proj.weight_scale_inv"]
    assert_same(model.model.layers[0].self_attn.q_proj.weight.dequantize().cpu(), expected.to(BF16))
    assert_same(mlp.up_proj.weight.dequantize().cpu(), file[prefix + "mlp.up_proj.weight"])  # it is stored decoded
    assert_same(model.model.norm.weight.detach().cpu(), file["model.norm.weight"])


@each("name", ["fp8", "compressed-tensors"])
def test_the_third_version_still_loads(device, name):
    folder = FIXTURE.with_name("fp8-model-v3") / name
    file, layer = tensors_in(folder), te.load_fp8(folder, device=device).model.layers[0]
    key = "model.layers.0.self_attn.q_proj.weight"
    expected = file[key].float() * file[key + ("_scale_inv" if name == "fp8" else "_scale")]
    assert_same(layer.self_attn.q_proj.weight.dequantize().cpu(), expected.to(BF16))
    expert = [file[f"model.layers.0.block_sparse_moe.experts.1.{part}.weight"] for part in ("w1", "w3")]
    assert_same(layer.mlp.experts.gate_up_proj[1].detach().cpu(), torch.cat(expert))


def test_no_flipped_bit_changes_the_model(tmp_path):
    model, path = te.convert(nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2)), fp8_weights=True), tmp_path / WEIGHTS
    te.save_fp8(model, tmp_path)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 7]) + whole[place + 1 :])
        target = nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2))
        with pytest.raises(ValueError):
            te.load_fp8(tmp_path, target)
        assert type(target[0]) is nn.Linear


@each("head", [False, True])
@each("given", [False, True])
def test_a_head_of_its_own_under_a_tied_configuration(head, given, tmp_path):
    model, ids = language_model("llama", "cpu"), tokens("cpu")
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    te.save_fp8(te.convert(model, fp8_weights=True, head=head), tmp_path)
    loaded = te.load_fp8(tmp_path, language_model("llama", "cpu") if given else None, device="cpu")
    assert_same(loaded(ids).logits, model(ids).logits)


@each("given", [False, True])
def test_stored_dtypes_stay(given, tmp_path):
    model = language_model("llama", "cpu", BF16)
    model.model.norm.weight = nn.Parameter(torch.randn(128))
    model.lm_head.weight = nn.Parameter(torch.randn(96, 128))
    model.model.layers[1].mlp.float()
    te.save_fp8(te.convert(model, fp8_weights=True), tmp_path)
    target = language_model("llama", "cpu", BF16)
    target.model.layers[1].mlp.float()
    loaded = te.load_fp8(tmp_path, target if given else None, device="cpu")
    assert_same(values_of(loaded), values_of(model))


def test_a_changed_configuration_is_refused_until_it_is_declared(tmp_path):
    te.save_fp8(te.convert(language_model("llama", "cpu")), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("1e-06", "1e-02"))
    with pytest.raises(ValueError, match=r"rms_norm_eps is 0\.01"):
        te.load_fp8(tmp_path)
    path.write_text(path.read_text().replace('"octavo_verify": true', '"octavo_verify": false'))
    assert te.load_fp8(tmp_path, device="cpu").config.rms_norm_eps == 0.01


def test_wrappers_leave_no_trace(tmp_path):
    model, ids = te.convert(language_model("llama", "cpu"), fp8_weights=True), tokens("cpu")
    expected = model(ids).logits
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    te.save_fp8(torch.compile(model), tmp_path)
    assert_same(te.load_fp8(tmp_path, device="cpu")(ids).logits, expected)


@each("encoding", ["utf-8-sig", "utf-16"])
def test_configurations_that_an_editor_saved(encoding, tmp_path):
    te.save_fp8(te.convert(language_model("llama", "cpu")), tmp_path)
    for name, change in ("config.json", {"eos_token_id": 5}), ("generation_config.json", {"max_length": 7}):
        text = json.dumps(json.loads((tmp_path / name).read_text()) | change, indent=1)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    loaded = te.load_fp8(tmp_path, device="cpu")
    assert (loaded.config.eos_token_id, loaded.generation_config.max_length) == (5, 7)
    (tmp_path / "config.json").write_text("{,}")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        te.load_fp8(tmp_path)


def test_a_configuration_in_another_releases_words(tmp_path):
    model, ids = te.convert(language_model("llama", "cpu", BF16), fp8_weights=True), tokens("cpu")
    te.save_fp8(model, tmp_path)

    def reword(config):
        config.update(torch_dtype=config.pop("dtype"), rope_theta=config.pop("rope_parameters")["rope_theta"])
        del config["mlp_bias"]

    edit_config(tmp_path, reword)
    assert_same(te.load_fp8(tmp_path, device="cpu")(ids).logits, model(ids).logits)
    edit_config(tmp_path, lambda config: config.update(rope_theta=30000.0))
    with pytest.raises(ValueError, match="rope_parameters"):
        te.load_fp8(tmp_path)


def test_yarn_may_be_turned_on(tmp_path):
    te.save_fp8(te.convert(language_model("llama", "cpu")), tmp_path)
    edit_config(tmp_path, lambda config: config["rope_parameters"].update(YARN))
    assert te.load_fp8(tmp_path, device="cpu").model.rotary_emb.rope_type == "yarn"


@each("untied", [False, True])
def test_a_given_model_without_memory(device, untied, tmp_path):
    model, ids = te.convert(language_model("llama", device), fp8_weights=True), tokens(device)
    te.save_fp8(model, tmp_path)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(model.config)
        if untied:  # as Accelerate builds it
            empty.lm_head.weight = nn.Parameter(torch.empty(96, 128))
    loaded = te.load_fp8(tmp_path, empty, device=device)
    assert_same(loaded.eval()(ids).logits, model(ids).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_plain_weight_is_not_rounded_into_the_fp8_that_the_given_model_had(tmp_path):
    model = te.convert(language_model("llama", "cpu"), fp8_weights=True, filter=lambda name, _: "up_" not in name)
    te.save_fp8(model, tmp_path)
    given = te.convert(language_model("llama", "cpu"), fp8_weights=True)
    assert_same(values_of(te.load_fp8(tmp_path, given)), values_of(model))
