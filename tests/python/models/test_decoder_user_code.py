"""Decoder gives the logits of the user's model, whenever that was changed."""

import contextlib
import copy
import gc
import itertools

import pytest
import torch

import octavo.pytorch as te
from octavo.pytorch._models.serving import decoder as serving
from octavo.pytorch._models.serving import own_forward
from octavo.recipe import CustomRecipe, Float8BlockScaling, Float8CurrentScaling
from support import changes
from support.checks import BF16, assert_same, each
from support.models import SMALL_FAMILIES, converted_copy, relative_error, small_model, tokens

EXACT = 1e-4
CHANGES = [change for change in changes.ANY_MODEL + changes.LLAMA if change is not changes.backward_hook]


@torch.no_grad()
def assert_decodes(decoder, original, device):
    history = {}
    for step in {"a": 1}, {"a": 4, "b": 6}, {"b": 1, "a": 1}, {"c": 2, "a": 1}:
        new = {key: tokens("cpu", (count,)).tolist() for key, count in step.items()}
        history = {key: history.get(key, []) + new[key] for key in step}
        expected = [original(torch.tensor([own], device=device), use_cache=False).logits for own in history.values()]
        assert relative_error(decoder.step(new), torch.stack([each[0, -1] for each in expected])) < EXACT
    decoder.cache.reset()


@each("change", CHANGES)
def test_a_change_after_the_capture(device, graphed, change):
    family = "mistral" if change is changes.window else "qwen2"
    original = small_model(family, device)
    converted = converted_copy(original)
    decoder = graphed(converted, 2, 8, page_size=2)
    decoder.step({"z": [1]})
    with contextlib.ExitStack() as undo:
        for model in original, converted:
            torch.manual_seed(1)
            change(model, undo)
        assert_decodes(decoder, original, device)


def test_a_graph_outlasts_the_weights_that_torch_autocast_has_cast(device, graphed):
    model = te.convert(small_model("qwen2", device))
    decoder = graphed(model, 1, 8, cache_dtype=BF16)
    with torch.autocast(device, BF16):
        before = decoder.step({"a": [1]})
    with torch.no_grad():
        model.lm_head.weight *= 2
    with torch.autocast(device, BF16):
        assert_same(decoder.step({"b": [1]}), 2 * before)


def test_a_graph_follows_its_recipe(device, graphed):
    own = Float8BlockScaling()
    model = te.convert(small_model("llama", device), own)
    decoder, results = graphed(model, 2, 8), []

    def compare():
        steps = [each.step({(len(results), 0): [1], (len(results), 1): [2]}) for each in (decoder, plain)]
        assert relative_error(*steps) < EXACT
        results.append(steps[0])

    plain = te.Decoder(model, 2, 8, cuda_graphs=False)
    compare()
    own.use_f32_scales = True
    compare()
    for quantizer in te.MXFP8Quantizer(), te.Float8CurrentScalingQuantizer():
        with te.autocast(recipe=CustomRecipe(lambda role, quantizer=quantizer: quantizer)):
            compare()
    for calibrating in True, False:
        with te.autocast(recipe=Float8CurrentScaling(), calibrating=calibrating):
            compare()
    assert all(relative_error(*pair) > 10 * EXACT for pair in itertools.pairwise(results))


def test_nothing_is_collected_during_a_capture(device, graphed, monkeypatch):
    capture, seen = serving._capture, []
    monkeypatch.setattr(serving, "_capture", lambda *given: seen.append(gc.isenabled()) or capture(*given))
    graphed(te.convert(small_model("llama", device)), 1, 8).step({0: [1]})
    assert seen == [False] and gc.isenabled()


def test_a_graph_outlasts_inference_mode(device, graphed):
    original = small_model("qwen2", device)
    decoder = graphed(converted_copy(original), 2, 8)
    with torch.inference_mode():
        decoder.step({"z": [1]})
    assert_decodes(decoder, original, device)


@each("adapter", changes.ADAPTERS)
def test_adapters_and_their_switch(device, graphed, adapter):
    original, models = small_model("llama", device), []
    for model in converted_copy(original), original:
        torch.manual_seed(1)
        models.append(changes.ADAPTERS[adapter](model, None))
    decoder = graphed(models[0], 2, 12)
    assert_decodes(decoder, models[1], device)
    assert bool(decoder._graphs) == (adapter not in ("prompt", "prefix"))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_decodes(decoder, models[1], device)


@each("family", SMALL_FAMILIES)
@each("implementation", ["sdpa", "eager"])
def test_a_stock_model_is_captured_once(device, graphed, monkeypatch, family, implementation):
    original = small_model(family, device)
    original.set_attn_implementation(implementation)
    decoder = graphed(torch.compile(converted_copy(original)), 2, 8)
    monkeypatch.delattr(own_forward, "step")
    assert_decodes(decoder, original, device)
    monkeypatch.delattr(serving, "_capture")
    assert_decodes(decoder, original, device)


@each("cache_dtype", [None, torch.float8_e4m3fn])
def test_a_hook_comes_and_goes_within_a_sequence(device, graphed, cache_dtype):
    original, ids = small_model("qwen3", device), tokens(device, (1, 6))
    converted, output = converted_copy(original), None
    decoder, steering = graphed(converted, 1, 6, cache_dtype=cache_dtype), torch.randn(32, device=device)
    for place in range(6):
        with contextlib.ExitStack() as undo, torch.no_grad():
            for model in (original, converted) if place in (2, 3) else ():
                undo.enter_context(model.model.layers[0].register_forward_hook(lambda _, __, out: out + steering))
            past = {name: value for name, value in (output or {}).items() if name != "logits"}
            output = original(ids[:, place, None], **past)
            error = relative_error(decoder.step({0: [ids[0, place]]}), output.logits[0])
        assert error < (EXACT if cache_dtype is None else 0.1)


def test_generate_with_a_hook_and_frequencies_that_change(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    original, prompt = small_model("llama", device, rope_parameters=rope, max_position_embeddings=4), [1, 2, 3]
    changes.hook(original, None)
    actual = te.Decoder(converted_copy(original), 1, 12).generate([prompt], 8)
    expected = original.generate(torch.tensor([prompt], device=device), max_new_tokens=8, do_sample=False)
    assert actual == expected[:, 3:].tolist()


def test_what_cannot_be_cached_is_refused(device):
    import peft

    model = te.convert(small_model("llama", device))
    decoder, layers = te.Decoder(model, 1, 8), model.model.layers
    decoder.step({0: [1, 2]})
    kept, layers[1] = layers[1], layers[0]
    with pytest.raises(ValueError, match="once to each layer's cache"):
        decoder.step({0: [3]})
    layers[1] = copy.deepcopy(kept)
    layers[1].self_attn.layer_idx = 2
    with pytest.raises(ValueError, match="did not pass"):
        decoder.step({0: [3]})
    layers[1] = kept
    expected = model(torch.tensor([[1, 2, 3]], device=device)).logits[:, -1]
    assert relative_error(decoder.step({0: [3]}), expected) < EXACT
    activated = peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[1], task_type="CAUSAL_LM")
    with pytest.raises(NotImplementedError, match="activated LoRA"):
        te.Decoder(peft.get_peft_model(model, activated), 1, 8)


def test_a_departed_sequence_reaches_no_other(device, graphed):
    model, results = te.convert(small_model("llama", device).to(BF16), Float8CurrentScaling()), []
    model.model.embed_tokens.weight.data[[0, 95]] = torch.nan
    for last in 4, 95:
        decoder = graphed(model, 4, 8, page_size=4)
        decoder.step({"a": [1], "b": [2], "c": [3], "d": [last]})
        decoder.step({"x": [5, 6], "y": [7, 8, 9], "z": [10, 11]})
        results.append(decoder.step({"x": [12], "y": [13], "z": [14]}))
    assert results[0].isfinite().all()
    assert_same(*results)


def test_a_model_that_was_trained_and_inspected_is_still_stock(device, graphed, monkeypatch):
    import peft

    original = small_model("llama", device)
    model = converted_copy(original)
    model.enable_input_require_grads()
    model(tokens(device), output_hidden_states=True)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])).eval()
    for head in original.lm_head, model.lm_head.modules_to_save["default"]:
        head.weight.data *= 2
    monkeypatch.delattr(own_forward, "step")
    assert_decodes(graphed(model, 2, 8), original, device)


def test_an_offloaded_model_is_refused():
    with pytest.raises(ValueError, match="not offloaded"):
        te.Decoder(te.convert(small_model("llama", "meta")), 1, 8)
