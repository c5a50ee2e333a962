"""Exported layers in ONNX Runtime, against the layers themselves."""

import onnx
import onnxruntime
import pytest
import torch
from packaging.version import Version
from torch import nn

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch.export import te_translation_table
from support.checks import FP32, LLAMA, build, each, quantized

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Calling(nn.Module):
    """Runs several layers, so that one export serves them all."""

    def __init__(self, layers, **keywords):
        super().__init__()
        self.layers, self.keywords = nn.ModuleList(layers), keywords

    def forward(self, x):
        return [layer(x, **self.keywords) for layer in self.layers]


def export(module, x, recipe="plain", **options):
    with torch.no_grad(), quantized(recipe), te.onnx_export(enabled=True):
        options |= {"dynamo": True, "verbose": False, "custom_translation_table": te_translation_table}
        model = torch.onnx.export(module.eval(), (x,), **{"opset_version": 21} | options).model_proto
    onnx.checker.check_model(model, full_check=True)
    return model


def check(module, x, recipe="plain", other=None, **options):
    model = export(module, x, recipe, **options)
    x = torch.randn_like(x) if other is None else other
    settings = onnxruntime.SessionOptions()
    if Version(onnxruntime.__version__) < Version("1.32"):  # it would fuse FP8 nodes into integer products
        settings.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    with torch.no_grad(), quantized(recipe):
        expected = torch.utils._pytree.tree_leaves(module(x))
    actual = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close([torch.from_numpy(each) for each in actual], expected, rtol=0, atol=1e-4)
    return model.graph


def make(kind, *arguments, **options):
    return build(kind, *arguments, dtype=FP32, device="cpu", **options)


@each("recipe", ["current", "delayed", recipes.Float8RowScaling(), recipes.Float8BlockScaling()])
def test_fp8_gets_quantize_and_dequantize_nodes(recipe):
    layer, x = make(te.Linear, 136, 130), torch.randn(2, 3, 136)
    with quantized(recipe):
        layer(x * 0.5)  # so that delayed scales saturate
    graph = check(
        layer, x, recipe, torch.randn(2, 7, 136), dynamic_shapes=[{1: "length"}], optimize=recipe == "delayed"
    )
    kinds = [node.op_type for node in graph.node]
    assert kinds.count("DequantizeLinear") == 2 and "QuantizeLinear" in kinds
    assert recipe != "delayed" or "ReduceMax" not in kinds


def test_dense_layers_and_activations():
    layers = [make(te.LayerNorm, 8, zero_centered_gamma=True), make(te.RMSNorm, 8), te.convert(nn.Linear(8, 3))]
    layers.append(make(te.LayerNormLinear, 8, 6, parameters_split=("a", "b"), return_layernorm_output=True))
    for activation in ("gelu", "qgeglu", "srelu", "reglu", "glu"):
        layers.append(make(te.LayerNormMLP, 8, 8, activation=activation))
    layers.append(make(te.LayerNormMLP, 8, 8, activation="clamped_swiglu", activation_params={"limit": 0.5}))
    check(Calling(layers), torch.randn(5, 8), optimize=False)


def test_transformer_layers():
    options = [
        LLAMA | {"qk_norm_type": "RMSNorm", "window_size": (2, 0), "softcap": 0.7},
        {"parallel_attention_mlp": True, "rotary_pos_interleaved": True},
        {"output_layernorm": True, "apply_residual_connection_post_layernorm": True, "self_attn_mask_type": "no_mask"},
    ]
    layers = [make(te.TransformerLayer, 32, 16, 4, **each) for each in options]
    check(Calling(layers, rotary_pos_emb=torch.randn(6, 1, 1, 4)), torch.randn(5, 6, 32), optimize=False)


def test_a_decoder_with_padding_and_a_bias():
    options = {"layer_type": "decoder", "self_attn_mask_type": "padding_causal"}
    layers = [make(te.TransformerLayer, 16, 16, 2, softcap=softcap, **options) for softcap in (None, 0.7)]
    keywords = {
        "attention_mask": (torch.arange(5) >= torch.tensor([[5], [3]]))[:, None, None],
        "encoder_output": torch.randn(5, 2, 16),
        "core_attention_bias_type": "pre_scale_bias",
        "core_attention_bias": torch.randn(1, 2, 5, 5),
    }
    check(Calling(layers, **keywords), torch.randn(5, 2, 16), optimize=False)


@each("recipe,opset", [("plain", 17), ("plain", 18), ("current", 19)])
def test_the_lowest_opsets(recipe, opset):
    check(make(te.Linear, 16, 16), torch.randn(4, 16), recipe, opset_version=opset)


@each(
    "recipe,opset,message", [("current", 18, "at least 19"), ("delayed", 13, "at least 19"), ("plain", 99, "at most")]
)
def test_an_opset_that_would_give_an_invalid_file_is_refused(recipe, opset, message, tmp_path):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"opset_version must be {message}"):
        export(make(te.Linear, 16, 16), torch.randn(4, 16), recipe, opset_version=opset, f=tmp_path / "layer.onnx")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused():
    x = torch.randn(4, 1, 32)
    for module, recipe, message in [
        (make(te.Linear, 32, 32), recipes.NVFP4BlockScaling(), "MXFP8 or NVFP4"),
        (make(te.Linear, 32, 32), recipes.Int8RowScaling(), "INT8"),
        (make(te.MultiheadAttention, 32, 2, softmax_type="off-by-one"), "plain", "off_by_one"),
    ]:
        with pytest.raises(torch.onnx.OnnxExporterError, match=message):
            export(module, x, recipe)
    with te.onnx_export(True), pytest.raises(RuntimeError, match="dynamo=True"):
        module(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@each("dynamo,enabled", [(False, False), (False, True), (True, False)])
def test_other_ways_to_export_are_refused(dynamo, enabled, tmp_path):
    layer, path = make(te.Linear, 16, 16).eval(), tmp_path / "layer.onnx"
    with torch.no_grad(), te.onnx_export(enabled), pytest.raises(RuntimeError, match=r"onnx_export|octavo\.layer"):
        torch.onnx.export(layer, (torch.randn(4, 16),), path, dynamo=dynamo, verbose=False)
    assert not path.exists()
