"""Decoder runs every fused family by its own steps, and no sequence's logits depend on another's."""

import copy

import pytest
import torch

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._models.serving import own_forward
from octavo.pytorch._models.serving.stack import Stack
from support import families, mixtures
from support.checks import each
from support.models import YARN, converted_copy, relative_error, small_model, tokens

EXACT = 1e-4
PROMPTS = [[1, 2, 3], [4], list(range(20, 34)), list(range(40, 59)), list(range(60, 77))]
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
STRETCHED = {"rope_parameters": YARN, "max_position_embeddings": 64}
VISION = ["llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
MODELS = {name: (name, {}) for name in [*families.SETTINGS, *mixtures.FUSED, "deepseek_v3", *VISION]} | {
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}),
    "dynamic in one type of layer": (
        "gemma3_text",
        {
            "rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}},
            "max_position_embeddings": 16,
        },
    ),
    "yarn on a part of each head": ("glm4", STRETCHED),
    "latent with yarn": ("deepseek_v3", STRETCHED | {"v_head_dim": 24, "q_lora_rank": None, "rope_interleave": False}),
}


def build(name, device):
    family, settings = copy.deepcopy(MODELS[name])
    if family in VISION:
        return families.vision_model(family, device)[0].eval()
    return (families.family_model if family in families.SETTINGS else mixtures.mixture)(
        family, device, **settings
    ).eval()


def alone(original, prompt, count):
    """On a copy, since dynamic RoPE remembers its longest sequence."""
    ids = torch.tensor([prompt], device=original.device)
    options = {"max_new_tokens": count, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    # Where Phi-3's frequencies change, some releases drop its cache and do not compute it anew.
    options["use_cache"] = original.config.model_type != "phi3"
    output = copy.deepcopy(original).generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def assert_generates(decoder, original):
    """The tokens, and each one's probability."""
    streamed, answers = list(decoder.stream(PROMPTS, 5)), decoder.generate(PROMPTS, 5)
    for number, prompt in enumerate(PROMPTS):
        expected, logits = alone(original, prompt, 5)
        assert answers[number] == expected
        found = [token.log_probability for token in streamed if token.prompt == number]
        assert found == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2 * EXACT)


@each("name", MODELS)
def test_greedy_tokens_are_those_of_transformers(device, graphed, monkeypatch, name):
    original = build(name, device)
    monkeypatch.delattr(own_forward, "step")
    assert_generates(graphed(converted_copy(original), 5, 24), original)


@each("name", ["dynamic", "dynamic in one type of layer", "phi3", "qwen2_vl"])
def test_the_models_own_forward_remembers_no_other_sequence(device, name):
    original = build(name, device)
    model = converted_copy(original)
    model.lm_head.register_forward_hook(lambda *_: None)
    model.model.rope_deltas = torch.tensor([[-2]], device=device)  # as Qwen2-VL's call on an image leaves it
    assert_generates(te.Decoder(model, 5, 24), original)


@each("hooked", [(2, 3), (0, 1)])
@each("family", ["llama", "glm4"])
def test_a_scaled_rotation_keeps_its_keys_when_a_hook_comes_and_goes(device, family, hooked):
    original, ids = families.family_model(family, device, **copy.deepcopy(STRETCHED)).eval(), tokens(device, (1, 6))
    model, steps, decoder = converted_copy(original), [], None
    for place in range(6):
        hook = model.lm_head.register_forward_hook(lambda *_: None) if place in hooked else None
        decoder = decoder or te.Decoder(model, 1, 6)
        steps.append(decoder.step({0: [ids[0, place]]}))
        if hook:
            hook.remove()
    assert relative_error(torch.cat(steps), original(ids).logits[0]) < EXACT


def test_a_step_that_fails_in_its_second_pass_is_undone(device, monkeypatch):
    original = build("dynamic", device)
    decoder, logits = te.Decoder(converted_copy(original), 2, 24, page_size=4), Stack.logits
    decoder.step({0: [1]})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stack, "logits", lambda *given: logits(*given) if given[-1] is None else 1 / 0)
        decoder.step({0: [2, 3], 1: PROMPTS[3]})
    expected = torch.cat([alone(original, prompt, 1)[1] for prompt in ([1, 2, 3], PROMPTS[3])])
    assert relative_error(decoder.step({0: [2, 3], 1: PROMPTS[3]}), expected) < EXACT


def test_latent_attention_with_a_hook_is_refused():
    model = te.convert(build("deepseek_v3", "cpu"))
    decoder = te.Decoder(model, 1, 8)
    with model.lm_head.register_forward_hook(lambda *_: None), pytest.raises(NotImplementedError, match="latent"):
        decoder.step({0: [1]})
    assert decoder.step({0: [1]}).isfinite().all()


RECIPES = {
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(margin=1),
    "rows": recipes.Float8RowScaling(),
    "blocks": recipes.Float8BlockScaling(use_f32_scales=True),
    "squares": recipes.Float8BlockScaling(use_f32_scales=True, x_block_scaling_dim=2, w_block_scaling_dim=1),
    "mx": recipes.MXFP8BlockScaling(),
    "nv": recipes.NVFP4BlockScaling(),
    "custom": recipes.CustomRecipe(lambda role: te.Float8CurrentScalingQuantizer()),
}


@each("name", RECIPES)
@each("family, enclosed", [("llama", True), ("glm4_moe", False), ("deepseek_v3", False)])
def test_logits_do_not_depend_on_the_neighbours(device, family, enclosed, name):
    """The batches have one shape, so that the same kernels run."""
    model, results = te.convert(build(family, device), None if enclosed else RECIPES[name], head=True), []
    for other in [4, 5, 6, 7], [90, 30, 60, 11]:
        decoder = te.Decoder(model, 2, 8)
        with te.autocast(recipe=RECIPES[name]) if enclosed else torch.no_grad():
            steps = {0: [1, 2, 3], 1: other[:3]}, {0: [8], 1: other[3:]}
            results.append(torch.stack([decoder.step(step)[0] for step in steps]))
    assert torch.equal(*results)


@each("name", ["current", "nv"])
@each("hooked", [False, True])
def test_a_token_is_quantized_as_if_it_were_alone(device, name, hooked):
    """The reference is the model's own forward on one token at a time, which takes the recipe as it is."""
    model = te.convert(small_model("phi3", device, pad_token_id=None), RECIPES[name])  # it has no weights to join
    ids, past = tokens(device, (1, 4)), {}
    with torch.no_grad():
        for place in range(4):
            past = dict(model(ids[:, place, None], use_cache=True, **past))
            expected = past.pop("logits")[0]
    if hooked:
        model.lm_head.register_forward_hook(lambda *_: None)
    assert relative_error(te.Decoder(model, 1, 4).step({0: ids[0].tolist()}), expected) < 2e-3  # FP8 costs over 2e-2
