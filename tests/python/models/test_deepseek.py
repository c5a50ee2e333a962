"""DeepSeek-V3, with its latent attention, against its unconverted self."""

import copy
import pickle
import sys

import peft
import torch
import transformers

from octavo.recipe import DelayedScaling, Float8BlockScaling
from support.checks import BF16, each
from support.families import LENGTH, ROWS, assert_same_step, batch, step
from support.mixtures import mixture
from support.models import YARN, converted_copy, relative_error, tokens

FUSED = ["transformer_layer", "transformer_layer", "norm"]  # a dense layer, and one with experts
KINDS = ["whole", "right", "right labelled", "left", "left labelled", "packed", "padding-free"]
REAL_HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
# No rounding can change a choice of experts.
ALL_CHOSEN = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8}
SETTINGS = {
    "no query compression": {"q_lora_rank": None},
    "halves turned": {"rope_interleave": False, "attention_bias": True},
    "yarn": {"rope_parameters": YARN, "max_position_embeddings": 64, "v_head_dim": 24},
    "yarn of the scores": {
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
        "max_position_embeddings": 64,
        "v_head_dim": 4,
    },
}


def deepseek(device, **settings):
    return mixture("deepseek_v3", device, **copy.deepcopy({"num_hidden_layers": 2} | settings))


@each("kind", KINDS)
def test_each_layer_is_one_call_each_way(device, kind, calls, native_calls):
    original = deepseek(device)
    converted = converted_copy(original)
    assert_same_step(converted, original, batch(kind, device))
    assert calls.labels() == FUSED and not converted.conversion_report.unfused
    assert native_calls.count("backward") <= len(FUSED) + 1  # with the head
    assert kind != "right" or calls.tokens() == {40}


@each("name", SETTINGS)
@each("kind", ["whole", "left", "packed"])
@each("whole_layers", [True, False])
def test_settings(device, name, kind, whole_layers, calls):
    """A projection that stays as it was leaves the stack fused, and has attention run piece by piece."""
    original = deepseek(device, **SETTINGS[name])
    converted = converted_copy(original, filter=lambda name, _: whole_layers or "kv_b_proj" not in name)
    assert_same_step(converted, original, batch(kind, device))
    assert calls.labels() == FUSED if whole_layers else calls.labels().count("attention") == 2
    assert kind != "left" or calls.tokens() == {42}


@each("kind", ["whole", "right", "left, first token ignored", "packed"])
def test_the_real_heads_in_16_bits(device, kind, calls):
    original = deepseek(device, **REAL_HEADS | ALL_CHOSEN).to(BF16)
    assert_same_step(converted_copy(original), original, batch(kind, device), bound=0.08)
    assert calls.labels() == FUSED or (device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10, 11))


def test_a_mask_of_the_callers(device, calls):
    original, inputs = deepseek(device), batch("whole", device)
    mask = (torch.rand(ROWS, 1, LENGTH, LENGTH) < 0.6) | torch.eye(LENGTH, dtype=torch.bool)
    assert_same_step(converted_copy(original), original, inputs | {"attention_mask": mask.to(device)})
    assert calls.labels() == FUSED


@each("way", ["eager", "checkpointing", "lora", "pickled", "hooked layer"])
def test_ways_to_train(device, way, calls):
    original = deepseek(device, **SETTINGS["yarn"])
    if way == "eager":
        original.set_attn_implementation("eager")
    elif way == "lora":
        targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
        original = peft.get_peft_model(original, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    converted, inputs = converted_copy(original), batch("right", device)
    if way == "checkpointing":
        converted.gradient_checkpointing_enable()
    elif way == "pickled":
        converted = pickle.loads(pickle.dumps(converted))
    elif way == "hooked layer":  # so the original's stack calls the layers
        converted.model.layers[0].register_forward_hook(lambda *_: None)
        inputs = batch("whole", device) | {"use_cache": False}
    assert_same_step(converted, original, inputs)
    assert calls.labels() == FUSED + FUSED[:2] * (way == "checkpointing")


@each("recipe", [DelayedScaling, Float8BlockScaling])
def test_a_recipe_gives_what_the_unfused_layers_give(device, recipe, calls):
    original, inputs = deepseek(device, **ALL_CHOSEN), batch("whole", device)
    actual, gradients = step(converted_copy(original, recipe()), inputs)
    assert calls.labels() == FUSED
    assert 1e-3 < relative_error(actual.logits, step(original, inputs)[0].logits) < 0.3
    wanted = step(converted_copy(original, recipe(), fuse=False), inputs)[1]
    assert max(relative_error(gradients[name], each) for name, each in wanted.items() if "self_attn" in name) < 0.4


@each("place", ["rotation", "class", "instance"])
def test_patches_of_the_attention_run(place, monkeypatch):
    original, inputs = deepseek("cpu"), batch("whole", "cpu") | {"use_cache": False}
    converted, kind = converted_copy(original), type(original.model.layers[0].self_attn)
    assert_same_step(converted, original, inputs)
    expand = kind.expand_kv
    if place == "rotation":
        monkeypatch.setattr(sys.modules[kind.__module__], "apply_rotary_pos_emb_interleave", lambda q, k, *_: (q, k))
    elif place == "class":
        monkeypatch.setattr(kind, "expand_kv", lambda self, latent, key: expand(self, latent, 2 * key))
    for model in (converted, original) * (place == "instance"):
        attention = model.model.layers[0].self_attn
        attention.expand_kv = lambda latent, key, self=attention: expand(self, latent, 2 * key)
    assert_same_step(converted, original, inputs)


@each("name", ["no query compression", "yarn"])
def test_generate_keeps_the_models_own_cache(device, name):
    original, ids = deepseek(device, **SETTINGS[name]).eval(), tokens(device, (2, 6))
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long().to(device)
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (
        model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
        for model in (converted_copy(original), original)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def test_the_cache_of_a_training_step_is_the_originals(device, calls):
    original, inputs = deepseek(device), batch("whole", device)
    outputs = [model(**inputs) for model in (converted_copy(original), original)]
    assert calls.labels() == FUSED
    ours, theirs = (next(each for each in out.values() if isinstance(each, transformers.Cache)) for out in outputs)
    for actual, expected in zip(ours.layers, theirs.layers, strict=True):
        assert max(relative_error(actual.keys, expected.keys), relative_error(actual.values, expected.values)) < 1e-4
