"""convert, against the unconverted model, and with the tools that people use on such models."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from torch import nn

import octavo.pytorch as te
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from support.checks import BF16, assert_same, each
from support.models import CONFIGS, FUSED, converted_copy, language_model, relative_error, tokens

EXACT = 1e-5  # in FP32
FP8_BOUND = 0.2  # a cast to E4M3 adds about 0.027, and sixteen lie behind the logits


def logits_and_gradients(model, ids, **keywords):
    model.zero_grad()
    output = model(ids, labels=ids, **keywords)
    output.loss.backward()
    return {"logits": output.logits.detach(), **{name: each.grad for name, each in model.named_parameters()}}


@each("family", CONFIGS)
@each("route", ["whole", "cached", "padded"])
def test_matches_the_original_without_a_recipe(device, family, route):
    model, ids = language_model(family, device), tokens(device)
    mask = (torch.arange(12, device=device) < torch.tensor([[12], [9]], device=device)).long()
    keywords = {"use_cache": route == "cached", "attention_mask": mask if route == "padded" else None}
    converted = converted_copy(model)
    actual, expected = (logits_and_gradients(each, ids, **keywords) for each in (converted, model))
    assert list(converted.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def test_a_llama_layer_is_one_native_call(device, native_calls):
    model = te.convert(language_model("qwen3", device))
    model(tokens(device), use_cache=False)
    assert native_calls == ["forward"] * 3  # and the last norm
    assert model.conversion_report.fused == ["model.layers.0", "model.layers.1"]
    assert list(model.conversion_report.skipped) == ["model.embed_tokens", "lm_head"]


def test_a_converted_model_compiles_whole():
    model, ids = te.convert(language_model("qwen3", "cpu"), Float8CurrentScaling()), tokens("cpu")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert relative_error(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits) < FP8_BOUND


@each("family", ["llama", "gpt2"])
def test_a_model_with_fp8_weights_compiles(family):
    torch.compiler.reset()
    model, ids = te.convert(language_model(family, "cpu"), fp8_weights=True), tokens("cpu")
    expected = model(ids, use_cache=False).logits
    compiled = torch.compile(model, backend="eager", fullgraph=family == "llama")
    assert relative_error(compiled(ids, use_cache=False).logits, expected) < EXACT


def test_a_second_conversion_minds_its_filter(device):
    model = te.convert(nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(device))
    model[2].weight = model[0].weight
    x = torch.randn(4, 32, device=device)
    expected = model[0](x)
    te.convert(model, Float8BlockScaling(), fp8_weights=True, filter=lambda name, _: name != "0")
    assert_same(model[0](x), expected)
    assert [isinstance(layer.weight, te.QuantizedTensor) for layer in model] == [False, True, False]
    assert list(model.conversion_report.skipped) == ["0", "2.weight"]


@each("way", ["cpu", "disk", "some"])
@each("recipe", [None, Float8BlockScaling(use_f32_scales=True)])
def test_accelerate_offloads_fp8_weights(way, recipe, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, ids = language_model("llama", "cpu"), tokens("cpu")
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight = mlp.up_proj.weight  # it tells tied weights by their addresses
    te.convert(model, recipe, fp8_weights=True, fuse=False)
    expected = model(ids).logits
    if way == "cpu":
        accelerate.cpu_offload(model, "cpu")
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path, "cpu")
    else:
        names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
        places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    assert model.state_dict()["model.layers.1.mlp.up_proj.weight"].is_meta
    for _ in range(2):
        assert relative_error(model(ids).logits, expected) < EXACT


def test_packed_and_shifted_positions(device):
    model, ids = language_model("llama", device), tokens(device, (1, 12))
    for positions in (torch.arange(12) % 7, torch.arange(12) + 30):
        keywords = {"position_ids": positions[None].to(device), "use_cache": False}
        assert relative_error(converted_copy(model)(ids, **keywords).logits, model(ids, **keywords).logits) < EXACT


@each("family", ["llama", "gpt2"])
def test_the_recipe_applies_unless_an_autocast_encloses_it(device, family):
    model, ids = language_model(family, device), tokens(device)
    own, plain, expected = converted_copy(model, Float8BlockScaling()), converted_copy(model), model(ids).logits
    assert 0.005 < relative_error(own(ids).logits, expected) < FP8_BOUND
    with te.autocast(recipe=Float8BlockScaling()):
        enclosed = plain(ids).logits
    assert_same(own(ids).logits, enclosed)
    with te.autocast(enabled=False):
        assert relative_error(own(ids).logits, expected) < EXACT


@each("reentrant", [False, True])
def test_gradient_checkpointing_repeats_the_first_pass(device, reentrant):
    plain, ids = te.convert(language_model("llama", device), DelayedScaling()).train(), tokens(device)
    saving = copy.deepcopy(plain)
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for recipe in (None, None, Float8CurrentScaling()):
        results = []
        for model in (saving, plain):
            model.zero_grad()
            with te.autocast(recipe=recipe) if recipe else torch.enable_grad():
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            results.append([parameter.grad for parameter in model.parameters()])
        assert_same(*results)


def test_ties_freezing_hooks_and_the_report(device):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.LayerNorm(8, bias=False), nn.RMSNorm((3, 8))]
    layers += [nn.LayerNorm(8, elementwise_affine=False), Doubled(8, 8), nn.Linear(8, 8), nn.GroupNorm(1, 3)]
    model = nn.Sequential(*layers).to(device)
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[1].register_forward_hook(lambda module, inputs, output: output + 1)
    x, parameters = torch.randn(2, 3, 8, device=device), list(model.parameters())
    expected = model(x)
    assert te.convert(model, filter=lambda name, module: name != "6") is model
    torch.testing.assert_close(model(x), expected, rtol=0, atol=1e-5)
    assert [id(each) for each in model.parameters()] == [id(each) for each in parameters]
    assert model[1].weight is model[0].weight and not model[0].bias.requires_grad
    assert model.conversion_report.converted == ["0", "1", "2", "3"]
    assert str(model.conversion_report).splitlines()[1:] == [
        "Skipped 4: it has no weight parameter",
        "Skipped 5: Octavo does not know what Doubled computes",
        "Skipped 6: the filter left it out",
        "Skipped 7: Octavo does not know what GroupNorm computes",
    ]


def test_bad_arguments_leave_the_model_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(TypeError, match="recipe must be an instance"):
        te.convert(model, DelayedScaling)
    with pytest.raises(ValueError, match="recipe of FP8 weights"):
        te.convert(model, DelayedScaling(), fp8_weights=True)
    with pytest.raises(ZeroDivisionError):
        te.convert(model, filter=lambda name, module: 1 / (int(name) - 1))
    assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_the_head_and_a_tied_weight(device):
    model = te.convert(language_model("llama", device), head=True, fp8_weights=True)
    assert "lm_head" in model.conversion_report.converted
    assert "shares it" in model.conversion_report.skipped["lm_head.weight"]
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_torchs_encoder_does_not_go_around_its_layers(device, native_calls):
    layer = te.convert(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device=device)).eval()
    with torch.no_grad():
        layer(torch.randn(1, 3, 8, device=device))
    assert len(native_calls) == 4


@each("family", ["qwen2", "gpt2"])
def test_generate_save_pretrained_and_pickle(device, family, tmp_path):
    model, ids = language_model(family, device), tokens(device)
    converted = converted_copy(model)
    assert_same(*(each.generate(ids, max_new_tokens=6, do_sample=False) for each in (converted, model)))
    converted.save_pretrained(tmp_path)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device).state_dict(), model.state_dict())
    torch.save(converted, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(ids).logits, converted(ids).logits)


def test_a_pickle_of_joined_fp8_weights_loads_and_follows_writes(device):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes)).to(device).eval()
    ids = tokens(device)
    before = te.convert(model, fp8_weights=True)(ids, use_cache=False).logits
    loaded = pickle.loads(pickle.dumps(model))
    assert_same(loaded(ids, use_cache=False).logits, before)
    for each_model in model, loaded:
        for _ in range(2):  # the second keeps unrounded values
            each_model.model.layers[0].mlp.up_proj.weight.data.add_(0.01)
    loaded = pickle.loads(pickle.dumps(loaded))
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(*(each_model(ids, use_cache=False).logits for each_model in (loaded, model)))
    assert not torch.equal(loaded(ids, use_cache=False).logits, before)


@each("family", ["llama", "gpt2"])
@each("fp8_weights", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains(device, family, fp8_weights):
    import peft

    model, ids = language_model(family, device), tokens(device)
    converted = converted_copy(model, fp8_weights=fp8_weights)
    model.load_state_dict(converted.state_dict())
    results = []
    for base in (converted, model):
        torch.manual_seed(1)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        results.append(logits_and_gradients(adapted, ids, use_cache=False))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert all((gradient is not None) == ("lora" in name) for name, gradient in list(results[0].items())[1:])


@each("recipe", [Float8BlockScaling, DelayedScaling])
def test_trainer_learns_and_resumes(device, recipe, tmp_path):
    def train(resume):
        torch.manual_seed(0)
        model, ids = te.convert(language_model("llama", device), recipe()), tokens("cpu", (12,))
        options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "disable_tqdm": True}
        settings = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", report_to="none", **options)
        trainer = transformers.Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}] * 2)
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train(None)
    assert losses[-1] < losses[0] / 2
    assert train(str(tmp_path / "checkpoint-3")) == pytest.approx(losses, rel=1e-3)


@each("family", FUSED)
@each("paging", [{}, {"page_size": 4, "total_num_pages": 12}])
def test_decoder_matches_full_forwards(device, family, paging):
    model = language_model(family, device)
    decoder, history = te.Decoder(converted_copy(model), 3, 24, **paging), {}
    steps = [{"a": 7, "b": 12}, {"a": 1, "b": 1}, {"c": 5, "b": 1, "a": 1}, dict.fromkeys("abc", 1), {"c": 1}, {"c": 1}]
    for step in steps:
        new = {key: tokens("cpu", (count,)).tolist() for key, count in step.items()}
        history = {key: history.get(key, []) + new[key] for key in step}
        expected = [model(torch.tensor([own], device=device)).logits[0, -1] for own in history.values()]
        assert relative_error(decoder.step(new), torch.stack(expected)) < EXACT


@each("family", ["qwen3", "ragged"])
@each("recipe", [None, Float8BlockScaling()])
def test_decoder_with_fp8_weights(device, family, recipe):
    model, ids = te.convert(language_model(family, "cpu", BF16), recipe, fp8_weights=True).to(device), tokens(device)
    expected = model(ids).logits[:, -1]
    for cache_dtype in (None, torch.float8_e4m3fn):
        decoder = te.Decoder(model, 2, 12, cache_dtype=cache_dtype)
        decoder.step(dict(enumerate(ids[:, :-1].tolist())))
        error = relative_error(decoder.step(dict(enumerate(ids[:, -1:].tolist()))), expected)
        assert error < (0.03 if recipe is None and cache_dtype is None else FP8_BOUND)
    weights = [each for each in model.parameters() if isinstance(each, te.QuantizedTensor)]
    storages = {each.rowwise.untyped_storage().data_ptr(): each.rowwise.untyped_storage().nbytes() for each in weights}
    assert sum(storages.values()) == sum(each.numel() for each in weights) > 0


def test_decoder_follows_replaced_weights_and_adapters(device):
    import peft

    model, prompt = te.convert(language_model("qwen3", device)), tokens("cpu", (1, 5))
    decoder = te.Decoder(model, 1, 16)
    for change in (
        lambda: None,
        lambda: model.load_state_dict(language_model("qwen3", device).state_dict(), assign=True),
        lambda: peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False), model),
    ):
        change()
        expected = model.generate(prompt.to(device), max_new_tokens=6, do_sample=False)
        assert decoder.generate(prompt.tolist(), 6) == expected[:, 5:].tolist()


def test_a_step_that_fails_can_be_repeated(device):
    model = te.convert(language_model("llama", device))
    decoder = te.Decoder(model, 2, 8, page_size=2, total_num_pages=4)
    decoder.step({0: [1, 2, 3]})
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        decoder.step({0: [4, 5], 1: [6]})
    expected = model(torch.tensor([[1, 2, 3, 4, 5, 6, 7]], device=device)).logits[:, -1]
    assert relative_error(decoder.step({0: [4, 5, 6, 7]}), expected) < EXACT


def test_generate_stops_samples_and_refuses(device):
    model = te.convert(language_model("mistral", device))
    decoder, prompts = te.Decoder(model, 3, 40), [[1, 2, 3], [4], [5, 6]]
    whole = decoder.generate(prompts, 36)
    stops = {whole[0][3]}
    cut = [own[: next((place + 1 for place, token in enumerate(own) if token in stops), 36)] for own in whole]
    assert decoder.generate(prompts, 36, stop_tokens=stops) == cut
    assert decoder.generate(prompts, 4, temperature=1, top_k=1) == [own[:4] for own in whole]
    many = te.Decoder(model, 600, 1).generate([[4]] * 600, 1, temperature=0.4)
    expected = (model(torch.tensor([[4]], device=device)).logits[0, 0] / 0.4).softmax(0).cpu()
    assert (torch.tensor(many).flatten().bincount(minlength=len(expected)) / 600 - expected).abs().max() < 0.08
    for bad, message in [([[1] * 10], "cache is full"), ([[]], "one or more"), ([[96]], "from 0 to 95")]:
        with pytest.raises(ValueError, match=message):
            decoder.generate(bad, 36)
    with pytest.raises(ValueError, match="convert"):
        te.Decoder(language_model("llama", device), 1, 8)
