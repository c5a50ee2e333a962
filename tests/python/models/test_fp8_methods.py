"""The formats of compressed-tensors and ModelOpt, in files that those packages wrote, and those that are refused."""

import copy
import io
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import octavo.pytorch as te
from octavo.recipe import Float8BlockScaling, Float8RowScaling
from support.checks import BF16, FP32, assert_same, each
from support.fp8_files import edit_config, edit_tensors, quantized_keys, tensors_in, values_of
from support.models import converted_copy, relative_error, small_model, tokens
from support.published import FP8, SIZES, STRATEGIES, compress, in_whole_blocks, reference_of

DATA = Path(__file__).parents[2] / "data"
COMPRESSED = "compressed-tensors"


def assert_holds(model, folder, device="cpu"):
    """The folder's very codes, and the logits of their values."""
    tensors, reference = tensors_in(folder), reference_of(folder).to(device)
    assert quantized_keys(model) == {key for key in tensors if key + "_scale" in tensors}
    ids = tokens(device)
    assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5  # it joins the weights of Q, K and V
    for key in quantized_keys(model):
        weight, (rows, columns) = model.get_parameter(key), tensors[key].shape
        assert_same(weight.rowwise[:rows, :columns].view(torch.uint8).cpu(), tensors[key].view(torch.uint8))
        # NVFP4 has two scales, whose products may be taken in either order.
        torch.testing.assert_close(weight.dequantize(), reference.get_parameter(key), rtol=2**-22, atol=0)


@each(
    "strategies",
    [{"Linear": name} for name in STRATEGIES] + [{"re:.*[qd].*_proj": "channel", "re:.*[kvoep]_proj": "block"}],
)
def test_compressed_tensors_load_as_they_are(device, strategies, tmp_path):
    compress(tmp_path, strategies)
    model = te.load_fp8(tmp_path, device=device)
    assert_holds(model, tmp_path, device)
    te.save_fp8(model, tmp_path / "again")
    assert_same(values_of(te.load_fp8(tmp_path / "again", device=device)), values_of(model))


RECIPES = {"channel": Float8RowScaling(), "block": Float8BlockScaling(use_f32_scales=True)}


@each("strategy,name", [("channel", "channel"), ("block", "block"), ("tensor", "channel"), ("tensor", "block")])
def test_a_recipe_rounds_only_the_activations(device, strategy, name, tmp_path):
    compress(tmp_path, {"Linear": strategy})
    layer = te.load_fp8(tmp_path, recipe=RECIPES[name], device=device).model.layers[0].mlp.down_proj
    x = torch.randn(16, 256)
    runs = x.view(16, 1 if name == "channel" else 2, -1)
    scales = 448 / runs.abs().amax(-1, keepdim=True)
    rounded = ((runs * scales).to(torch.float8_e4m3fn).float() / scales).view_as(x)
    expected = reference_of(tmp_path).model.layers[0].mlp.down_proj(rounded)
    assert relative_error(layer(x.to(device)).cpu(), expected) < 2e-3  # a second rounding of the weight gives 2e-2


@each("strategy,other,remedy", [("channel", "block", "Float8RowScaling"), ("block", "channel", "Float8BlockScaling")])
def test_a_recipe_that_would_round_the_weights_again_is_refused(strategy, other, remedy, tmp_path):
    compress(tmp_path, {"Linear": strategy})
    with pytest.raises(ValueError, match=f"None or {remedy}"):
        te.load_fp8(tmp_path, recipe=RECIPES[other])


def test_offloading_never_rounds_the_weights_again():
    accelerate, ids = pytest.importorskip("accelerate"), tokens("cpu")
    options = {"recipe": Float8RowScaling(), "device": "cpu", "drop_static_scales": True}
    rows, whole = (te.load_fp8(DATA / "modelopt" / name, **options) for name in ("fp8-rows", "fp8"))
    logits = rows(ids).logits
    assert relative_error(accelerate.cpu_offload(rows, "cpu")(ids).logits, logits) < 1e-5
    with pytest.raises(RuntimeError, match="round those a second time"):
        accelerate.cpu_offload(whole, "cpu")(ids)


def test_the_decoder_takes_scales_for_rows(device, tmp_path):
    compress(tmp_path, {"Linear": "channel"})
    model, ids = te.load_fp8(tmp_path, device=device), tokens(device)[:1]
    expected = reference_of(tmp_path).to(device).generate(ids, max_new_tokens=4, do_sample=False)[0, -4:]
    found = te.Decoder(model, max_batch_size=1, max_sequence_length=64).generate(ids.tolist(), max_new_tokens=4)
    assert found == [expected.tolist()]


SAVED = {
    "blocks": ("llama", SIZES, None),
    "rows": ("llama", SIZES, Float8RowScaling()),
    "small blocks": ("llama", {}, None),
    "ragged": ("llama", {"intermediate_size": 50}, Float8RowScaling()),
    "experts": ("mixtral", {"num_local_experts": 2}, None),
}


@each("name", SAVED)
@each("dtype", [FP32, BF16])
def test_compressed_tensors_reads_what_is_saved(name, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    family, sizes, recipe = SAVED[name]
    model, ids = small_model(family, "cpu", **sizes), tokens("cpu")
    for parameter in model.parameters():  # but not the frequencies of RoPE
        parameter.data = parameter.data.to(dtype)
    te.save_fp8(te.convert(model, recipe), tmp_path, quant_method=COMPRESSED, max_shard_bytes=50_000)
    loaded = te.load_fp8(tmp_path, recipe=recipe, device="cpu")
    expected = values_of(model if recipe else converted_copy(model, None, fp8_weights=True))
    for key in [key for key in expected if recipe and "_proj" in key]:
        expected[key] = te.Float8RowQuantizer()(expected[key]).dequantize()
    assert_same(values_of(loaded), expected)
    file = tensors_in(tmp_path)
    in_fp8 = [key for key in file if key + "_scale" in file]
    assert in_fp8
    for key in in_fp8:  # the package keeps scales in the model's dtype
        expected[key] = in_whole_blocks(file[key], file[key + "_scale"].to(dtype)).to(dtype)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    theirs(ids)  # the first call decodes the weights
    state = theirs.state_dict()
    assert_same({key: state[key] for key in expected}, expected)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    compress(tmp_path, {"Linear": "channel"})
    with pytest.raises(ValueError, match=f"pass quant_method='{COMPRESSED}'"):
        te.save_fp8(te.load_fp8(tmp_path, device="cpu"), tmp_path / "out", quant_method="fp8")
    with pytest.raises(ValueError, match="pass quant_method='fp8'"):
        te.save_fp8(te.convert(small_model("gpt2", "cpu")), tmp_path / "out", quant_method=COMPRESSED)
    model = te.load_fp8(DATA / "modelopt/nvfp4", device="cpu", drop_static_scales=True)
    with pytest.raises(ValueError, match="NVFP4Quantizer; unconvert and convert"):
        te.save_fp8(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (linear := nn.Linear(16, 16)).weight_scale = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="needs that name for scales"):
        te.save_fp8(te.convert(linear), tmp_path / "out", quant_method=COMPRESSED)
    te.save_fp8(te.convert(te.unconvert(model)), tmp_path / "out")


@each("name", ["fp8", "fp8-rows", "nvfp4"])
@each("early", [False, True])
def test_modelopt_loads_as_it_is(device, name, early, tmp_path):
    folder = shutil.copytree(DATA / "modelopt" / name, tmp_path / name)
    if early:  # such releases describe the format in hf_quant_config.json alone
        edit_config(folder, lambda config: config.pop("quantization_config"))
    assert_holds(te.load_fp8(folder, device=device, drop_static_scales=True), DATA / "modelopt" / name, device)


def write_nvfp4(folder, sparse=False):
    """With any scales, down to 0. In a sparse weight few blocks reach the largest code, and some rows are empty."""
    small_model("llama", "cpu", **SIZES | {"intermediate_size": 272}).save_pretrained(folder)

    def pack(tensors):
        for key, (rows, columns) in [(key, value.shape) for key, value in tensors.items() if "_proj" in key]:
            tensors[key] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            tensors[key] *= torch.rand(rows, columns // 2) < (torch.rand(rows, 1) ** 3 if sparse else 1)
            tensors[key + "_scale"] = torch.randint(127, (rows, columns // 16)).byte().view(torch.float8_e4m3fn)
            tensors[key + "_scale_2"] = (torch.rand(()) + 1) / 10000

    edit_tensors(folder, pack)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_config(folder, lambda config: config.update(quantization_config=settings))


def test_nvfp4_in_several_pieces_of_scales(device, tmp_path):
    """Q, K and V have different scales for the tensor, and are joined."""
    write_nvfp4(tmp_path)
    assert_holds(te.load_fp8(tmp_path, device=device), tmp_path, device)


def folder_in(layout, folder):
    if layout in STRATEGIES:
        compress(folder, {"Linear": layout})
    elif layout == "sparse nvfp4":
        write_nvfp4(folder, sparse=True)
    else:
        return DATA / "modelopt" / layout
    return folder


def exact_values_of(model):
    return {key: model.get_parameter(key).dequantize(dtype=FP32).cpu() for key in quantized_keys(model)}


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


LAYOUTS = [*STRATEGIES, "fp8", "fp8-rows", "nvfp4", "sparse nvfp4"]


@each("layout", LAYOUTS)
@each("dtype", [FP32, BF16])
def test_a_state_dict_loads_to_the_files_values(device, layout, dtype, tmp_path):
    folder = folder_in(layout, tmp_path)
    model = te.load_fp8(folder, device=device, drop_static_scales=True).to(dtype)
    ids, reference, values = tokens(device), reference_of(folder).state_dict(), exact_values_of(model)
    torch.testing.assert_close(values, {key: reference[key] for key in values}, rtol=2**-22, atol=0)
    logits, state = model(ids).logits, reloaded(model.state_dict())

    def copy_into_entries():  # as PyTorch's distributed checkpoints are loaded
        for key, entry in model.state_dict().items():
            entry.copy_(state[key])

    def load():
        model.load_state_dict(state)

    load()
    assert_same(exact_values_of(model), values)
    for restore in [load, copy_into_entries] if dtype == FP32 else [load]:
        for key in values:  # so that only the values can tell the scales
            nn.init.normal_(model.get_parameter(key))
        restore()
        assert_same(exact_values_of(model), values)
        assert relative_error(model(ids).logits, logits) < 1e-5
    model.load_state_dict(narrow := {key: value.to(dtype) for key, value in state.items()})
    assert_same({key: model.get_parameter(key).dequantize() for key in values}, {key: narrow[key] for key in values})


@each("layout", [*STRATEGIES, "nvfp4"])
@each("dtype", [FP32, BF16])
def test_weights_that_were_decoded_are_saved_with_the_files_codes(layout, dtype, tmp_path):
    folder = folder_in(layout, tmp_path)
    model = te.load_fp8(folder, device="cpu", drop_static_scales=True).to(dtype)
    values = exact_values_of(model)
    for key in values:  # as FSDP2 and Accelerate do
        layer = model.get_submodule(key.removesuffix(".weight"))
        layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    if layout == "nvfp4":
        with pytest.raises(ValueError, match="NVFP4Quantizer; unconvert and convert"):
            te.save_fp8(model, tmp_path / "out")
        te.save_fp8(te.convert(te.unconvert(model)), tmp_path / "out")
        return
    te.save_fp8(model, tmp_path / "out")
    assert_same(exact_values_of(te.load_fp8(tmp_path / "out", device="cpu")), values)
    layer.weight *= 3  # which the file's scales cannot hold
    te.save_fp8(model, tmp_path / "out")
    assert relative_error(te.load_fp8(tmp_path / "out", device="cpu").get_parameter(key), layer.weight) < 0.04


@each("layout", LAYOUTS)
def test_copies_of_a_model_hold_the_files_codes(layout, tmp_path):
    folder = folder_in(layout, tmp_path)
    model, ids = te.load_fp8(folder, device="cpu", drop_static_scales=True), tokens("cpu")
    logits = model(ids).logits  # which joins weights
    assert_holds(copy.deepcopy(model), folder)
    assert_holds(reloaded(model), folder)
    assert_same(exact_values_of(copy.deepcopy(model).to(BF16).to(FP32)), exact_values_of(model))
    accelerate = pytest.importorskip("accelerate")
    assert relative_error(accelerate.cpu_offload(model, "cpu")(ids).logits, logits) < 1e-5


@each(
    "settings,suffix,shape",
    [
        ({"quant_method": "fp8"}, "_scale", lambda rows, columns: ()),
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", lambda rows, columns: (1,)),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
            "_scale",
            lambda rows, columns: (rows, 1, columns, 1),
        ),
    ],
)
def test_the_shapes_that_other_writers_give_scales(settings, suffix, shape, tmp_path):
    model = small_model("llama", "cpu", **SIZES | {"hidden_size": 256})
    model.save_pretrained(tmp_path)
    expected = values_of(model)

    def quantize(tensors):
        for key in [key for key in tensors if "_proj" in key]:
            scales = tensors[key + suffix] = torch.rand(shape(*(size // 128 for size in tensors[key].shape)))
            tensors[key] = tensors[key].to(torch.float8_e4m3fn)
            expected[key] = in_whole_blocks(tensors[key], scales.view(len(scales) if scales.dim() else 1, -1))

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert_same(values_of(te.load_fp8(tmp_path, device="cpu")), expected)


def test_a_single_row_keeps_its_recipe(tmp_path):
    model = te.convert(
        small_model("qwen2_moe", "cpu", num_experts=4, moe_intermediate_size=16, shared_expert_intermediate_size=16),
        Float8RowScaling(),
        routers=True,
    )
    te.save_fp8(model, tmp_path, quant_method=COMPRESSED)
    loaded = te.load_fp8(tmp_path, recipe=Float8RowScaling(), device="cpu")
    assert isinstance(loaded.model.layers[0].mlp.shared_expert_gate.weight.quantizer, te.Float8RowQuantizer)


def group(**weights):
    weights = FP8 | {"strategy": "channel"} | weights
    return {"quant_method": COMPRESSED, "format": "float-quantized", "config_groups": {"a": {"weights": weights}}}


@each(
    "settings,message",
    [
        ({"quant_method": "awq"}, r"quant_method in .*config\.json .*awq"),
        ({"bits": 4}, "quant_method"),
        ("fp8", "quantization_config in .* must be an object"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo.*W4A8_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "as config.json says"),
        (group() | {"format": "pack-quantized"}, "format.*pack-quantized"),
        (group() | {"config_groups": {}}, "config_groups"),
        (group() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (group(type="int"), r"config_groups\.a\.weights\.type.*int"),
        (group(symmetric=False), "symmetric"),
        (group(strategy="group"), "strategy.*group"),
        (group(strategy="block"), "block_structure"),
        (group(strategy="tensor"), r"weight_scale must be floats of shape \[1, 1\]"),
    ],
)
def test_other_formats_are_refused_by_name(settings, message, tmp_path):
    folder = shutil.copytree(DATA / "modelopt/fp8-rows", tmp_path / "model")
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    with pytest.raises(ValueError, match=message):
        te.load_fp8(folder)


KEY = "model.layers.0.self_attn.q_proj.weight"


@each(
    "name,change,message",
    [
        ("fp8-rows", {"_scale": torch.ones(1, 32)}, "floats of shape"),
        ("fp8-rows", {"_scale": torch.full((32,), torch.nan)}, "must be finite"),
        ("fp8-rows", {"_zero_point": torch.ones(32)}, "_zero_point must be zero"),
        ("fp8-rows", {"_pre_quant_scale": torch.ones(32)}, "has no place"),
        ("nvfp4", {"_scale_2": torch.ones(2)}, "one float"),
        ("nvfp4", {"_scale_2": torch.tensor(torch.inf)}, "must be finite"),
        ("nvfp4", {"_scale": torch.ones(32, 2)}, "in E4M3"),
    ],
)
def test_bad_scales_are_refused(name, change, message, tmp_path):
    folder = shutil.copytree(DATA / "modelopt" / name, tmp_path / name)
    edit_tensors(folder, lambda tensors: tensors.update({KEY + suffix: value for suffix, value in change.items()}))
    with pytest.raises(ValueError, match=message):
        te.load_fp8(folder, drop_static_scales=True)


@each(
    "change",
    [
        {"model_type": "unheard"},
        {"hidden_size": "32"},
        {"num_attention_heads": 0},
        {"hidden_act": "unheard"},
        {"dtype": "float7"},
        {"architectures": "LlamaForCausalLM"},
        {"architectures": ["LlamaConfig"]},
        {"architectures": ["BertModel"]},
    ],
)
def test_a_broken_configuration_is_refused_by_name(change, tmp_path):
    folder = shutil.copytree(DATA / "modelopt/fp8-rows", tmp_path / "model")
    edit_config(folder, lambda config: config.update(change))
    with pytest.raises(ValueError, match=r"load_fp8: .*config\.json"):
        te.load_fp8(folder)
