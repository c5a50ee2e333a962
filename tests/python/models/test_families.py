"""Each fused family against its unconverted self."""

import contextlib

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._models import attention
from octavo.pytorch._models.serving import own_forward
from octavo.recipe import Float8CurrentScaling
from support import changes
from support.checks import BF16, each
from support.families import SETTINGS, assert_same_step, batch, family_model, step, vision_model
from support.models import converted_copy, relative_error, small_model, tokens

FUSED = ["transformer_layer", "transformer_layer", "norm"]
NEW = [family for family in SETTINGS if family not in ("llama", "mistral", "qwen2", "qwen3")]


@each("family", SETTINGS)
@each("kind", ["whole", "right", "left, first token ignored", "packed"])
def test_each_layer_is_one_native_call(device, family, kind, calls):
    original = family_model(family, device)
    assert_same_step(converted_copy(original), original, batch(kind, device))
    assert calls.labels() == FUSED


@each("family", SETTINGS)
def test_fp32_weights_under_autocast(device, family, calls):
    """The bound is a few roundings to BF16, of which the original makes others."""
    original = family_model(family, device)
    with torch.autocast(device, BF16):
        assert_same_step(converted_copy(original), original, batch("right", device), bound=0.08)
    assert calls.labels() == ["multihead_attention", "mlp"] * 2 + ["norm"]


@each("family", NEW)
@each("watched", ["", "layers.1.mlp", "layers.0.self_attn.o_proj"])
def test_a_hook_sees_the_batch_as_it_was_given(device, family, watched):
    """On the rotation it leaves each layer fused. Elsewhere the original's code runs around the converted parts."""
    original, shapes = family_model(family, device), []
    models = converted_copy(original), original
    for model in models:
        watch = model.model.get_submodule(watched or "rotary_emb").register_forward_hook
        watch(lambda module, inputs, output: shapes.append(inputs[0].shape[:2]))
    for kind in "whole", "right":
        assert_same_step(*models, batch(kind, device) | {"use_cache": False})
    assert len(set(shapes)) == 1


@each("family", NEW)
def test_parts_that_were_left_out_run_piece_by_piece_on_real_tokens(device, family, calls):
    original = family_model(family, device)
    converted = converted_copy(original, filter=lambda name, _: not name.endswith(("o_proj", "down_proj")))
    assert_same_step(converted, original, batch("right", device))
    assert calls.labels().count("attention") == 2 and calls.tokens() == {40}


@each("family", NEW)
def test_decoder(device, family, monkeypatch):
    rope = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}} if family == "phi3" else {}
    original, ids = family_model(family, device, **rope).eval(), tokens(device, (1, 9))
    monkeypatch.delattr(own_forward, "step")
    decoder = te.Decoder(converted_copy(original), 1, 9)
    steps = [decoder.step({0: part.tolist()}) for part in ids[0].split([7, 1, 1])]
    assert relative_error(torch.cat(steps), original(ids).logits[0, 6:]) < 1e-4


def test_gemma2_under_sdpa_does_as_the_original(device):
    """Which drops the cap, or raises, by its release."""
    original, inputs = family_model("gemma2", device), batch("right", device)
    original.config._attn_implementation = "sdpa"
    try:
        original(**inputs)
    except ValueError:
        with pytest.raises(ValueError, match="softcap"):
            converted_copy(original)(**inputs)
    else:
        assert_same_step(converted_copy(original), original, inputs)


@each("dropped", ["resid_attn_dropout", "resid_mlp_dropout"])
def test_phi3s_dropout(device, dropped, calls):
    original, inputs = family_model("phi3", device), batch("right", device)
    getattr(original.model.layers[0], dropped).p = 1.0
    converted = converted_copy(original)
    assert_same_step(converted, original, inputs)
    assert calls.labels() == FUSED
    assert_same_step(converted.eval(), original.eval(), inputs)


@each("name", ["llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_text_model_of_a_vision_language_model(device, name, calls):
    original, inputs = vision_model(name, device)
    assert_same_step(converted_copy(original), original, inputs, bound=3e-4)
    assert calls.labels().count("transformer_layer") == 2
    assert_same_step(converted_copy(original), original, inputs | {"labels": inputs["input_ids"]}, bound=3e-4)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**settings | options))


@each("family", ["qwen3", "phi3", "gemma3_text"])
@each("targets", ["all-linear", ["v_proj", "up_proj", "o_proj"]])
def test_lora_runs_inside_the_layer(device, family, targets, calls):
    original, inputs = family_model(family, device), batch("left", device)
    converted, original = (with_lora(each, target_modules=targets) for each in (converted_copy(original), original))
    assert_same_step(converted, original, inputs)
    with converted.disable_adapter(), original.disable_adapter():
        assert relative_error(converted(**inputs).loss, original(**inputs).loss) < 1e-5
    assert calls.labels() == FUSED * 2


def test_lora_on_fp8_weights_with_dropout_and_checkpoints(device, calls):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    fused = te.convert(small_model("llama", device, **sizes), fp8_weights=True).train()
    decoded = small_model("llama", device, **sizes).train()
    decoded.load_state_dict({name: each.dequantize() for name, each in fused.state_dict().items()})
    fused, decoded, inputs = with_lora(fused), with_lora(decoded), batch("right", device)
    assert_same_step(fused, decoded, inputs)
    assert calls.labels() == FUSED

    model, results = with_lora(fused.unload(), lora_dropout=0.3), []
    for seed in 0, 1, 1:
        if len(results) == 2:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(seed)
        results.append(torch.cat([each.flatten() for each in step(model, inputs)[1].values()]))
    assert relative_error(results[2], results[1]) < 1e-5 < 0.1 < relative_error(results[0], results[1])


@each("adapter", ["dora", "ia3"])
def test_other_adapters_run_piece_by_piece_on_real_tokens(device, adapter, calls):
    original, models = family_model("qwen3", device), []
    for model in converted_copy(original), original:
        torch.manual_seed(1)
        models.append(changes.ADAPTERS[adapter](model, contextlib.ExitStack()))
    assert_same_step(*models, batch("right", device))
    assert calls.labels().count("attention") == 2


@each("family", SETTINGS)
def test_in_bf16_with_a_recipe(device, family):
    """Fusing costs no more accuracy than the same casts in single layers, around Transformers' attention."""
    original, inputs = family_model(family, device).to(BF16), batch("right", device)
    models = [converted_copy(original, Float8CurrentScaling(), fuse=fuse) for fuse in (True, False)] + [original]
    fused, single, exact = (torch.cat([each.flatten() for each in step(model, inputs)[1].values()]) for model in models)
    assert 0.5 < relative_error(fused, exact) / relative_error(single, exact) < 1.5


@each("family", ["gpt2", "gpt_neox", "ministral", "cohere2"])
@each("kind", ["whole", "left", "packed"])
def test_other_families_get_octavos_attention(family, kind, calls):
    settings = {"n_positions": 32, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0} if family == "gpt2" else {}
    original = small_model(family, "cpu", **settings or {"sliding_window": 4, "pad_token_id": None})
    converted = converted_copy(original)
    assert_same_step(converted, original, batch(kind, "cpu"))
    assert calls.labels().count("attention") == 2  # and none for the original
    assert converted.config._attn_implementation == "sdpa"


@each("kind", ["whole", "packed", "masked"])
def test_the_core_says_which_attention_it_would_run(device, kind):
    chosen = attention.implementation(torch.zeros(1, device=device).device, BF16, 64, kind)
    assert (chosen == "hopper") == (device == "cuda" and torch.cuda.get_device_capability() == (9, 0))
    assert chosen == "octavo" or device == "cuda"


def test_other_families_in_16_bits(device, calls):
    original = small_model("cohere2", device, sliding_window=4, pad_token_id=None).to(BF16)
    for kind in "whole", "right", "packed":
        assert_same_step(converted_copy(original), original, batch(kind, device), bound=0.08)
    has_own_kernel = device == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert calls.labels().count("attention") == 6 * has_own_kernel
