"""Bad input gets a clear error, and an option that does not work yet is never dropped."""

import pytest
import torch

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Float8CurrentScaling, Format
from support.checks import BF16, FP32, assert_same, each, quantized, random, run_op

SIZES = {
    "Linear": (16, 16),
    "LayerNorm": (16,),
    "LayerNormLinear": (16, 16),
    "LayerNormMLP": (16, 16),
    "DotProductAttention": (4, 4),
    "MultiheadAttention": (16, 4),
    "TransformerLayer": (16, 16, 4),
}
WITH_PARAMETERS = [name for name in SIZES if name != "DotProductAttention"]


def make(name, device="cpu", **options):
    return getattr(te, name)(*SIZES[name], **options).to(device)


def inputs_of(name):
    return list(torch.ones(3, 5, 2, 4, 4)) if name == "DotProductAttention" else [torch.ones(5, 2, 16)]


@each("name", ["DotProductAttention", "MultiheadAttention", "TransformerLayer"])
def test_a_key_value_cache_must_be_one(name):
    with pytest.raises(ValueError, match="inference_params must be an InferenceParams"):
        make(name)(*inputs_of(name), inference_params=object())


@each(
    "name,argument,value",
    [
        ("Linear", "parameters_split", ("a", "b", "c")),
        ("Linear", "parallel_mode", "diagonal"),
        ("LayerNormLinear", "normalization", "BatchNorm"),
        ("LayerNormMLP", "activation", "tanh"),
        ("DotProductAttention", "num_gqa_groups", 3),
        ("DotProductAttention", "attn_mask_type", "casual"),
        ("DotProductAttention", "window_size", (3, -2)),
        ("MultiheadAttention", "attention_dropout", 1.5),
        ("TransformerLayer", "hidden_dropout", -0.1),
    ],
)
def test_invalid_constructor_arguments(name, argument, value):
    with pytest.raises(ValueError, match=rf"{argument} must be .*, got"):
        make(name, **{argument: value})


@each("name", WITH_PARAMETERS)
def test_wrong_inputs_raise_and_leave_the_module_usable(device, name):
    module, x = make(name, device).eval(), random((5, 2, 16), FP32, device)
    with quantized("current"):
        expected = module(x)
        with pytest.raises(ValueError, match=r"16.*12|12.*16"):
            module(x[..., :12])
        with pytest.raises(TypeError, match=r"bfloat16, got float32"):
            module(x.to(BF16))
        with pytest.raises(TypeError, match="64"):
            module(x.double())
        with pytest.raises(TypeError, match="got int64"):
            module(x.long())
        with pytest.raises(TypeError, match="must be a tensor, got list"):
            module([1.0])
        with pytest.raises(ValueError, match="meta"):
            module(x.to("meta"))
        assert_same(module(x), expected)


def test_tensors_on_two_devices(device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"(?s)weight.*{other}"):
        te.Linear(16, 16, device=other)(torch.ones(4, 16, device=device))


@each(
    "shapes,message",
    [
        ([(5, 2, 3, 4), (5, 2, 4, 4), (5, 2, 4, 4)], "query_layer"),
        ([(5, 2, 4, 4), (5, 1, 4, 4), (5, 1, 4, 4)], "batch size"),
        ([(5, 2, 4, 4), (5, 2, 4, 4), (6, 2, 4, 4)], "v must have k's shape"),
        ([(5, 4, 4)] * 3, "four axes"),
    ],
)
def test_mismatched_heads(device, shapes, message):
    with pytest.raises(ValueError, match=message):
        make("DotProductAttention")(*(torch.ones(shape, device=device) for shape in shapes))


@each(
    "shape,message", [((4, 1, 1, 4), "5 positions, got 4"), ((5, 1, 1, 6), "at most 4, got 6"), ((5, 2, 1, 4), "shape")]
)
def test_wrong_rotary_angles(device, shape, message):
    with pytest.raises(ValueError, match=message):
        make("TransformerLayer", device)(
            torch.ones(5, 2, 16, device=device), rotary_pos_emb=torch.ones(shape, device=device)
        )


@each(
    "op,options,message",
    [
        ("transpose", {}, "must be one of quantize"),
        ("quantize", {}, "format is required"),
        ("quantize", {"format": "e3m4"}, "e4m3, e5m2, e2m1, int8, got 'e3m4'"),
        ("quantize", {"format": "e4m3", "colour": 1}, "colour"),
        ("activation", {"activation": "swiglu"}, "even number of features, got 7"),
    ],
)
def test_wrong_ops_and_options(op, options, message):
    with pytest.raises(ValueError, match=message):
        run_op(op, {"x": torch.ones(4, 7)}, **options)


@each("kind", [DelayedScaling, Float8CurrentScaling])
def test_recipes_are_values_that_check_their_fields(kind):
    assert kind() == kind(fp8_format=Format.HYBRID) != kind(fp8_format=Format.E4M3)
    assert kind.delayed() != kind.float8_current_scaling()
    assert kind.delayed() == (kind is DelayedScaling)
    with pytest.raises(TypeError, match="interval"):
        kind(interval=1)
    with pytest.raises(ValueError, match="fp8_format"):
        kind(fp8_format=Format.E5M2)
    with pytest.raises(TypeError, match="recipe must be an instance"), te.autocast(recipe=kind):
        pass


@each("field,value", [("amax_history_len", 0), ("amax_compute_algo", "mean"), ("margin", float("nan"))])
def test_a_recipe_spoiled_after_construction_is_refused_on_entry(field, value):
    recipe = DelayedScaling()
    setattr(recipe, field, value)
    with pytest.raises(ValueError, match=field), te.autocast(recipe=recipe):
        pass
