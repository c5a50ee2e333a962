"""A converted model's own `generate` gives what the original's does, and takes Decoder's steps where it may."""

import contextlib
import copy
import gc
import inspect
import pickle
import threading
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers

import octavo.pytorch as te
from octavo.pytorch._models.families import deferred_cache
from octavo.pytorch._models.serving import decoder as serving
from octavo.pytorch._models.serving import generate
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, NVFP4BlockScaling
from support import changes, families, mixtures
from support.checks import BF16, assert_same, each
from support.models import VOCABULARY, converted_copy, relative_error, small_model, tokens

LEFT = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])


@pytest.fixture
def decoders(graphed, monkeypatch):
    """Weak references to those that `generate` has made."""
    made = []

    def make(*arguments, **options):
        made.append(weakref.ref(decoder := graphed(*arguments, **options)))
        return decoder

    monkeypatch.setattr(generate, "Decoder", make)
    return made


class Watcher(transformers.LogitsProcessor):
    """A logits processor that is a streamer too."""

    def __init__(self):
        self.scores, self.streamed = [], []

    def __call__(self, input_ids, scores):
        self.scores.append(scores)
        return scores

    def put(self, ids):
        self.streamed.append(ids.tolist())

    def end(self):
        self.streamed.append(None)


def observed(model, ids, **options):
    """The result, what was streamed, the next random number and the scores."""
    watcher = Watcher()
    options = {"attention_mask": LEFT.to(ids.device), "max_new_tokens": 6, "pad_token_id": 0} | copy.deepcopy(options)
    options |= {} if "num_beams" in options else {"streamer": watcher}
    torch.manual_seed(3)
    result = model.generate(input_ids=ids, logits_processor=transformers.LogitsProcessorList([watcher]), **options)
    return result, watcher.streamed, torch.rand(1, device=ids.device), torch.cat(watcher.scores).nan_to_num(neginf=0)


def assert_generates_alike(model, original, device, ids=None, **options):
    ids = tokens(device, LEFT.shape) if ids is None else ids
    actual, expected = (observed(each, ids, **options) for each in (model, original))
    assert type(actual[0]) is type(expected[0]) and actual[1] == expected[1]
    assert_same(*((getattr(each[0], "sequences", each[0]), each[2]) for each in (actual, expected)))
    assert actual[3].dtype == expected[3].dtype and relative_error(actual[3], expected[3]) < 1e-4
    return actual[0]


class StopsTheFirst(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return torch.arange(len(input_ids), device=input_ids.device) < input_ids.shape[1] - 7


FAST = {
    "greedy": {},
    "no mask": {"attention_mask": None, "pad_token_id": None},
    "one token": {"max_new_tokens": 1},
    "sampling": {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "typical_p": 0.9, "num_return_sequences": 2},
    "end tokens": {"eos_token_id": list(range(1, VOCABULARY, 4)), "max_new_tokens": None, "max_length": 40},
    "processors": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1, "min_new_tokens": 3, "eos_token_id": 5},
    "guidance": {"guidance_scale": 2.0},
    "criteria": {"stopping_criteria": transformers.StoppingCriteriaList([StopsTheFirst()]), "max_new_tokens": 20},
}
SLOW = {
    "beams": {"num_beams": 2},
    "no cache": {"use_cache": False},
    "a static cache": {"cache_implementation": "static", "disable_compile": True},
    "switched off": {"disable_compile": True},
    "a dictionary": {"return_dict_in_generate": True},
    "right padding": {"attention_mask": LEFT.flip(1)},
    "a hole": {"attention_mask": torch.tensor([[1, 0, 1, 1, 1]] * 3)},
    "positions": {"position_ids": 2 * torch.arange(5).expand(3, -1)},
    "embeddings": {"inputs_embeds": torch.linspace(-1, 1, 480).view(3, 5, 32)},
}


@each("name", FAST | SLOW)
def test_options(device, decoders, name):
    original = small_model("qwen2", device)
    options = {key: each.to(device) if torch.is_tensor(each) else each for key, each in (FAST | SLOW)[name].items()}
    assert_generates_alike(converted_copy(original), original, device, **options)
    assert len(decoders) == (name in FAST)


@each("family", [*families.SETTINGS, *mixtures.FUSED, "deepseek_v3"])
def test_families(device, decoders, family):
    original = (families.family_model if family in families.SETTINGS else mixtures.mixture)(family, device).eval()
    assert_generates_alike(converted_copy(original), original, device)
    assert len(decoders) == (family != "deepseek_v3")


@each("family, new_tokens", [("phi3", 14), ("mistral", 40)])
def test_frequencies_that_change_and_lengths_far_past_a_window_stay_with_transformers(decoders, family, new_tokens):
    original = families.family_model(family, "cpu").eval()
    assert_generates_alike(converted_copy(original), original, "cpu", max_new_tokens=new_tokens)
    assert not decoders


def test_a_cache_of_the_callers_is_filled(device, decoders):
    original, caches = small_model("llama", device), [transformers.DynamicCache() for _ in range(2)]
    keyword, ids = (
        "cache" if "cache" in inspect.signature(original.forward).parameters else "past_key_values",
        tokens(device),
    )
    for model, cache in zip((converted_copy(original), original), caches, strict=True):
        model.generate(ids, max_new_tokens=3, **{keyword: cache})
    assert not decoders and relative_error(*(cache.layers[1].keys for cache in caches)) < 1e-4


def test_a_cache_that_does_more_than_store_is_used(device, decoders):
    original, keyword = small_model("llama", device), deferred_cache.CACHE_KEYWORD
    model, update = converted_copy(original), transformers.DynamicCache.update

    def doubles(cache, keys, values, *arguments, **keywords):
        return update(cache, keys, 2 * values, *arguments, **keywords)

    with mock.patch.object(transformers.DynamicCache, "update", doubles):
        assert_generates_alike(model, original, device)

    def after_another_start(model, input_ids, logits_processor, stopping_criteria, generation_config, **keywords):
        model(input_ids[:, :3] // 2, **{keyword: keywords[keyword]})
        loop = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
        return model._sample(input_ids, generation_config=generation_config, **loop, **keywords)

    ids = tokens(device)
    assert_same(
        *(each.generate(ids, max_new_tokens=4, custom_generate=after_another_start) for each in (model, original))
    )
    model.config.sliding_window = original.config.sliding_window = 3  # which only the cache follows
    assert_generates_alike(model, original, device)
    assert not decoders


@each("family", mixtures.FUSED)
@each("change", ["unconverted experts", "adapted experts", "max_norm"])
def test_only_what_stays_on_the_device_is_captured(device, decoders, family, change):
    original = mixtures.mixture(family, device).eval()
    original.model.embed_tokens.max_norm = 0.5 if change == "max_norm" else None
    leaves = change == "unconverted experts"
    models = [converted_copy(original, filter=lambda name, _: not (leaves and name.endswith(".experts"))), original]
    for model in models if change == "adapted experts" else ():
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).eval()
    with mock.patch.object(serving, "_capture", wraps=serving._capture) as capture:
        assert_generates_alike(*models, device, max_new_tokens=4)
    assert len(decoders) == 1 and capture.call_count == (change == "adapted experts")


def test_the_cache_grows_with_the_answer(device, decoders, monkeypatch):
    monkeypatch.setattr(generate, "_LEAST_GROWTH", 3)
    original, rooms = small_model("llama", device), set()

    def stops(ids, scores):
        rooms.update(each().cache.max_sequence_length for each in decoders if each())
        return torch.full((len(ids),), ids.shape[1] == 16, device=device)

    criteria = transformers.StoppingCriteriaList([stops])
    assert_generates_alike(converted_copy(original), original, device, stopping_criteria=criteria, max_new_tokens=10**9)
    assert rooms == {8, 12, 16}


@each("adapter", changes.ADAPTERS)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_adapters(device, decoders, adapter):
    original, models = small_model("llama", device), []
    for model in converted_copy(original), original:
        torch.manual_seed(1)
        models.append(changes.ADAPTERS[adapter](model, None))
    assert_generates_alike(*models, device)
    assert len(decoders) == (adapter not in ("prompt", "prefix"))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_generates_alike(*models, device)


def test_a_batch_of_mixed_adapters(device, decoders):
    original, models = small_model("llama", device), []
    for model in converted_copy(original), original:
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval())
    assert_generates_alike(*models, device, adapter_names=["default", "__base__", "default"])
    assert not decoders


def with_dropout(model, undo):
    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False), model).train()


def with_own_inputs(model, undo):
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = lambda input_ids, **kwargs: prepare(input_ids // 2, **kwargs)


def with_fewer_heads(model, undo):
    attention = model.model.layers[1].self_attn
    attention.num_key_value_groups = 4
    for projection in attention.k_proj, attention.v_proj:
        projection.weight.data = projection.weight.data[:16]


@each("change", [changes.hook, with_dropout, with_own_inputs, with_fewer_heads])
def test_code_of_the_users_runs_as_it_would(device, decoders, change):
    model, twin = (converted_copy(original) for original in [small_model("llama", device)] * 2)
    twin.generation_config.disable_compile = True
    for each_model in model, twin:
        torch.manual_seed(1)
        change(each_model, None)
    assert_generates_alike(model, twin, device, attention_mask=None, pad_token_id=None)
    assert not decoders


@each("recipe", [None, Float8BlockScaling(), Float8CurrentScaling(), DelayedScaling()])
@each("enclosed", [False, True])
def test_a_recipe_whose_tokens_share_scales_keeps_them(device, decoders, recipe, enclosed):
    model = te.convert(small_model("llama", device), None if enclosed else recipe)
    with te.autocast(recipe is not None, recipe=recipe) if enclosed else contextlib.nullcontext():
        model.generate(tokens(device), max_new_tokens=2)
    assert len(decoders) == (recipe is None or recipe.float8_block_scaling())


@each(
    "recipe, head_size, is_fast",
    [
        (NVFP4BlockScaling(row_scaled_activation=True), 64, False),
        (Float8BlockScaling(use_f32_scales=True), 16, False),
        (Float8BlockScaling(use_f32_scales=True), 64, True),
    ],
)
def test_projections_share_no_scale_that_they_would_not(device, decoders, recipe, head_size, is_fast):
    model = te.convert(small_model("llama", device, head_dim=head_size, num_hidden_layers=1), recipe)
    ids = tokens(device, (3, 1))  # so that attention rounds nothing
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    actual, expected = (observed(model, ids, disable_compile=off, **options)[3] for off in (False, True))
    assert relative_error(actual, expected) < 1e-4 and len(decoders) == is_fast


def test_under_torch_autocast(device, decoders):
    original, ids = small_model("llama", device), tokens(device, LEFT.shape)
    with torch.autocast(device, BF16):
        actual, expected = (observed(each, ids, max_new_tokens=1) for each in (converted_copy(original), original))
    assert decoders and relative_error(actual[3], expected[3]) < 0.03


def test_nothing_is_kept(device, decoders, tmp_path):
    original, ids = small_model("llama", device), tokens(device)
    model, expected = converted_copy(original), original.generate(ids, max_new_tokens=3)
    before = set(vars(model))
    gc.disable()
    try:
        assert_same(model.generate(ids, max_new_tokens=3), expected)
        assert [each() for each in decoders] == [None] and set(vars(model)) == before
    finally:
        gc.enable()
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), saved, te.unconvert(model):
        assert_same(other.generate(ids, max_new_tokens=3), expected)
    assert len(decoders) == 3 and type(model) is type(original)


def test_nothing_is_captured_while_another_thread_generates(device, decoders, monkeypatch):
    original, ids = small_model("llama", device), tokens(device)
    model, expected, results = converted_copy(original), original.generate(ids, max_new_tokens=3), []
    monkeypatch.delattr(serving, "_capture")

    def waits_for_another(_, scores):
        thread = threading.Thread(target=lambda: results.append(model.generate(ids, max_new_tokens=3)))
        thread.start()
        thread.join()
        return scores

    model.generate(ids, max_new_tokens=1, logits_processor=transformers.LogitsProcessorList([waits_for_another]))
    assert_same(results, [expected])
    assert len(decoders) == 2
