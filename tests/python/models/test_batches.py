"""Every ordinary batch takes the fused layers, and gives the original's loss and gradients."""

import copy
import dataclasses
import inspect
import pickle

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo.pytorch._models.families import batch as batches
from octavo.recipe import DelayedScaling
from support.checks import BF16, assert_same, each
from support.every_recipe import RECIPES
from support.families import LENGTH, ROWS, assert_same_step, batch, cache_of, family_model, step
from support.models import VOCABULARY, converted_copy, relative_error, small_model, tokens

FUSED = ["transformer_layer", "transformer_layer", "norm"]
KINDS = ["whole", "right", "right labelled", "left", "left labelled", "packed", "padding-free"]
EXACT = 1e-4


def pair(device, family="qwen2"):
    original = family_model(family, device)
    return converted_copy(original), original


@each("kind", KINDS)
@each("saving", [None, "reentrant", "not reentrant"])
def test_each_kind_of_batch(device, kind, saving, calls, monkeypatch):
    converted, original = pair(device)
    if saving:
        converted.gradient_checkpointing_enable({"use_reentrant": saving == "reentrant"})
    inputs = batch(kind, device)
    assert_same_step(converted, original, inputs)
    assert calls.labels() == FUSED + FUSED[:2] * bool(saving)
    monkeypatch.delattr(transformers.masking_utils, "_preprocess_mask_arguments")  # with which every mask starts
    step(converted, inputs)


@each("kind", ["whole", "right", "right labelled", "left", "packed"])
def test_in_16_bits(device, kind, calls):
    """No query that counts is left without a key, for which PyTorch's GPU kernels may give other values than zeros."""
    original = family_model("llama" if kind == "right labelled" else "qwen2", device, head_dim=64).to(BF16)
    inputs = batch("left, first token ignored" if kind == "left" else kind, device)
    assert_same_step(converted_copy(original), original, inputs, bound=0.08)
    assert calls.labels() == FUSED or (device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10, 11))


@each("kind, kept", [("right", 40), ("left, first token ignored", 40), ("left", 42), ("right labelled", 72)])
def test_only_padding_that_the_loss_reads_is_computed(device, kind, kept, calls):
    """Of 69 tokens 39 are real, and two pads predict a first token. The layers' tokens are rounded up."""
    (converted, original), inputs = pair(device), batch(kind, device)
    actual, _ = assert_same_step(converted, original, inputs)
    assert calls.tokens() == {kept}
    labelled = inputs["labels"] != -100
    counted = labelled | torch.nn.functional.pad(labelled[:, 1:], (0, 1))
    assert torch.equal(actual.logits.any(-1), inputs["attention_mask"].bool() | counted)


@each("kind", ["right", "left"])
def test_a_loss_of_the_callers_on_real_tokens(device, kind):
    inputs, results = batch(kind, device), []
    labels = inputs.pop("labels")
    for model in pair(device):
        logits = model(**inputs).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).backward()
        results.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    assert relative_error(*results) < EXACT


def unshifted_loss(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0))


class OwnLoss(transformers.Qwen2ForCausalLM):
    def forward(self, labels, **inputs):
        output = super().forward(labels=labels, **inputs)
        output.loss = unshifted_loss(output.logits, labels)
        return output


@each("way", ["shift_labels", "ignore_index", "loss_function", "subclass", "bound before"])
def test_other_ways_to_read_padding(device, way, calls):
    original, inputs = family_model("qwen2", device), batch("right", device)
    if way == "shift_labels":
        inputs["shift_labels"] = inputs["input_ids"]
    elif way == "ignore_index":
        inputs |= {"labels": inputs["input_ids"], "ignore_index": 3}
    elif way == "loss_function":
        original.loss_function = unshifted_loss
    elif way == "subclass":
        original.__class__ = OwnLoss
    converted = copy.deepcopy(original)
    if way == "bound before":  # as Accelerate does for mixed precision
        converted.forward, inputs["labels"] = converted.forward, inputs["input_ids"]
    assert_same_step(te.convert(converted), original, inputs)
    assert calls.labels() == FUSED


class Centre(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@each("way", ["registered loss", "head", "hook", "picked logits"])
def test_code_between_the_stack_and_the_loss_gets_all_padding(device, way, calls, monkeypatch):
    models, inputs = pair(device), batch("right", device)
    if way == "registered loss":
        monkeypatch.setitem(transformers.loss.loss_utils.LOSS_MAPPING, "ForCausalLM", unshifted_loss)
    elif way == "picked logits":
        inputs["logits_to_keep"] = torch.arange(LENGTH, device=device).flip(0)
    for model in models:
        if way == "head":
            model.lm_head = torch.nn.Sequential(Centre(), model.lm_head)
        elif way == "hook":
            model.model.register_forward_hook(lambda _, __, output: type(output)(Centre()(output[0])))
    assert_same_step(*models, inputs)
    assert calls.labels() == FUSED


def test_a_model_of_which_only_the_stack_is_converted(device, calls):
    original, inputs = family_model("qwen2", device), batch("right labelled", device)
    converted = copy.deepcopy(original)
    te.convert(converted.model)
    assert_same_step(converted, original, inputs)
    assert calls.labels() == FUSED
    mask = inputs["attention_mask"]
    assert torch.equal(converted.model(inputs["input_ids"], mask).last_hidden_state.any(-1), mask.bool())


PADDING_READERS = {
    "logits": lambda output: output.logits.logsumexp(-1).mean(),
    "hidden states": lambda output: output.hidden_states[1].exp().mean() + output.hidden_states[-1][0].sum(),
}


@each("reads", PADDING_READERS)
@each("labelled", [False, True])
def test_a_loss_that_reads_dropped_padding_is_refused_on_any_step(device, reads, labelled):
    model, inputs = pair(device)[0], batch("right", device)
    step(model, inputs)
    if not labelled:
        del inputs["labels"]
    for _ in range(2):
        loss = PADDING_READERS[reads](model(**inputs, output_hidden_states=True))
        with pytest.raises(RuntimeError, match=r"Qwen2Model: the loss reads padding.*keep_padding=True"):
            loss.backward()


@each("state", [1, 2])
def test_a_write_in_place_does_not_hide_a_reader_of_padding(device, state):
    model, inputs = pair(device)[0].model, batch("right", device)
    del inputs["labels"]
    hidden = model(**inputs, output_hidden_states=True).hidden_states[state]
    hidden += 1
    with pytest.raises(RuntimeError, match="the loss reads padding"):
        hidden.square().sum().backward()


@each("reads", PADDING_READERS)
def test_keep_padding_gives_such_a_loss_the_originals_gradients(device, reads, calls):
    original, inputs, results = family_model("qwen2", device), batch("right", device), []
    del inputs["labels"]
    for model in te.convert(copy.deepcopy(original), keep_padding=True), original:
        loss = PADDING_READERS[reads](model(**inputs, output_hidden_states=True))
        results.append((loss, *torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight)))
    assert max(map(relative_error, *results)) < EXACT and calls.labels() == FUSED


def test_a_head_that_trains_on_a_frozen_stack_gets_all_padding(device):
    inputs, results = batch("right", device), []
    del inputs["labels"]
    for model in pair(device):
        model.requires_grad_(False)
        head = torch.ones(model.config.hidden_size, device=device, requires_grad=True)
        results.extend(torch.autograd.grad((model.model(**inputs)[0] @ head).sum(), head))
    assert relative_error(*results) < EXACT


def test_an_overflow_is_not_taken_for_a_reader_of_padding(device):
    model, inputs = pair(device)[0], batch("right", device)
    masked = model(**inputs).logits * inputs["attention_mask"][..., None]
    (masked.sum() * torch.inf).backward()
    assert not model.model.norm.weight.grad.isfinite().any()


@each("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_stack(device, reentrant):
    (converted, original), inputs = pair(device), batch("right labelled", device)
    forward = converted.model.forward

    def checkpointed(input_ids, **keywords):
        x = converted.model.embed_tokens(input_ids)
        last = checkpoint(lambda x: forward(**keywords | {"inputs_embeds": x})[0], x, use_reentrant=reentrant)
        return dataclasses.replace(original.model(input_ids), last_hidden_state=last)

    converted.model.forward = checkpointed
    assert_same_step(converted, original, inputs)


def test_a_head_that_reads_all_positions(device, calls):
    config, inputs = family_model("llama", device).config, batch("right", device)
    original = transformers.LlamaForQuestionAnswering(config).to(device)
    del inputs["labels"]
    places = torch.ones(ROWS, dtype=torch.long, device=device)
    losses = [
        model(**inputs, start_positions=places, end_positions=places).loss
        for model in (converted_copy(original), original)
    ]
    assert relative_error(*losses) < EXACT and calls.labels()[:3] == FUSED


@each("kind, fused", [("right", True), ("packed", True), ("left", False), ("right labelled", False)])
def test_eager_attention_keeps_the_queries_that_see_no_key(device, kind, fused, calls):
    models = pair(device)
    for model in models:
        model.set_attn_implementation("eager")
    assert_same_step(*models, batch(kind, device))
    assert (calls.labels() == FUSED) == fused


def test_masks_with_holes_empty_rows_and_other_positions(device, calls):
    models, inputs = pair(device), batch("left", device)
    inputs["position_ids"] = torch.randint(30, (ROWS, LENGTH), device=device)
    inputs["attention_mask"][2] = 0
    assert_same_step(*models, inputs)
    assert_same_step(*models, inputs | {"attention_mask": torch.ones(ROWS, LENGTH, device=device)})
    assert calls.labels() == FUSED * 2
    inputs["attention_mask"][0, 5] = 0
    assert_same_step(*models, inputs)
    assert calls.labels().count("transformer_layer") == 4


def test_a_mask_that_the_caller_built(device, calls):
    mask = (torch.rand(ROWS, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    inputs = batch("packed", device) | {"attention_mask": mask.to(device)}
    assert_same_step(*pair(device, "mistral"), inputs)
    assert calls.labels() == FUSED


@each("family", ["mistral", "cohere2"])
def test_a_mask_that_looks_inverted_is_taken_as_it_is(device, family):
    """Octavo's own layers refuse one that hides the start of every row."""
    original = small_model(family, device, pad_token_id=None).to(BF16)
    ids, mask = tokens(device), torch.zeros(2, 1, 12, 12, dtype=torch.bool, device=device)
    mask[:, :, -1, -1] = True
    logits = [model(ids, mask, use_cache=False).logits[:, -1] for model in (converted_copy(original), original)]
    assert relative_error(*logits) < 0.03


def test_with_a_cache_the_original_does_not_look_for_packed_sequences(device, calls):
    assert_same_step(*pair(device), batch("packed", device) | {"use_cache": None})
    assert calls.labels() == FUSED


@each("way", ["positions", "sums", "sums over rows", "padding"])
def test_flash_attentions_batches(device, way, calls):
    """Against SDPA on the same sequences, since the package may be missing."""
    converted, original = pair(device)
    converted.config._attn_implementation = "flash_attention_2"
    reference = batch({"sums over rows": "packed", "padding": "left"}.get(way, "padding-free"), device)
    inputs = reference | {"use_cache": None}
    if way.startswith("sums"):
        starts = torch.nn.functional.pad(reference["position_ids"].diff() != 1, (1, 0), value=True).flatten()
        sums = torch.nn.functional.pad(starts.nonzero()[:, 0], (0, 3), value=ROWS * LENGTH).int()
        inputs |= {"cu_seq_lens_q": sums, "cu_seq_lens_k": sums, "max_length_q": LENGTH, "max_length_k": LENGTH}
    if way == "sums":  # the rotation depends on distances alone
        del inputs["position_ids"]
    assert_same_step(converted, original, inputs, reference_inputs=reference)
    assert calls.labels() == FUSED


def test_hidden_states_and_their_gradients(device, calls):
    inputs, results = batch("right", device), []
    for model in pair(device):
        output = model(**inputs, output_hidden_states=True)
        gradients = torch.autograd.grad(output.loss, output.hidden_states)
        results.append(torch.stack([*output.hidden_states, *gradients])[:, inputs["attention_mask"].bool()])
    assert max(map(relative_error, *results)) < EXACT and calls.labels() == FUSED


def test_tuples_and_positional_arguments(device, calls):
    inputs = batch("right labelled", device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    outputs = [model(ids, mask, None, None, None, ids, return_dict=False) for model in pair(device)]
    assert relative_error(*(output[0] for output in outputs)) < EXACT and len(outputs[0]) == len(outputs[1])
    assert type(pair(device)[0].model(ids, mask, return_dict=False)) is tuple and calls.labels() == FUSED * 2


def test_the_default_cache_is_computed_when_it_is_read(device, calls):
    (converted, original), ids, results = pair(device), tokens(device), []
    for model in converted, original:
        first = model(ids[:, :8])
        assert calls.labels()[:4] == FUSED or model is original
        logits = model(ids[:, 8:], None, None, cache_of(first)).logits
        results.append((logits, *torch.autograd.grad(logits.square().sum(), model.model.embed_tokens.weight)))
    assert max(map(relative_error, *results)) < EXACT

    with torch.no_grad():
        assert copy.deepcopy(cache_of(converted(ids))).get_seq_length() == 12
        output = converted(ids)
        converted.model.norm.weight += 1
    assert "not computed" in repr(output)
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        cache_of(output).get_seq_length()


def gradient_of_keys(output, way):
    keys, seen = cache_of(output).layers[0].keys, []
    loss = output.loss + keys.square().mean()
    if way == "grad":
        return torch.autograd.grad(loss, keys)[0]
    keys.retain_grad() if way == "retain_grad" else keys.register_hook(seen.append)
    loss.backward()
    return seen[0] if seen else keys.grad


@each("way", ["grad", "retain_grad", "hook"])
def test_the_gradient_of_the_default_cache_is_refused_and_that_of_an_asked_one_is_whole(device, way):
    (converted, original), ids = pair(device), tokens(device)
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        gradient_of_keys(converted(ids, labels=ids), way)
    gradients = [gradient_of_keys(model(ids, labels=ids, use_cache=True), way) for model in (converted, original)]
    assert relative_error(*gradients) < EXACT


def test_gradients_pass_through_the_default_cache_and_reach_one_whose_call_is_gone(device):
    ids, results = tokens(device), []
    for model in pair(device):
        output = model(ids, labels=ids)
        (output.loss + cache_of(output).layers[1].keys.square().mean()).backward()
        cache = cache_of(model(ids[:, :8]))
        keys = cache.layers[0].keys
        loss = model(ids[:, 8:], None, None, cache).logits.square().sum()
        results.append((model.model.embed_tokens.weight.grad, *torch.autograd.grad(loss, keys)))
    assert max(map(relative_error, *results)) < EXACT


@each("mode", [torch.enable_grad, torch.inference_mode])
def test_a_call_that_reads_the_default_cache_gives_its_own_hidden_states(device, mode):
    ids, results = tokens(device), []
    for model in pair(device):
        cache = cache_of(model(ids[:, :8]))
        with mode():
            results.append(model(ids[:, 8:], None, None, cache, output_hidden_states=True).hidden_states)
    assert all(relative_error(*both) < EXACT for both in zip(*results, strict=True))


@each("recipe", ["delayed", "nvfp4"])
def test_a_default_cache_that_is_never_read_changes_no_bit(device, recipe):
    """These recipes keep scales and draw seeds."""
    original, inputs, results = family_model("qwen2", device), batch("right", device), []
    for use_cache in None, False:
        torch.manual_seed(1)
        model = converted_copy(original, RECIPES[recipe])
        gradients = [step(model, inputs | {"use_cache": use_cache})[1] for _ in range(2)][-1]
        results.append(torch.cat([each.flatten() for each in gradients.values()]))
    assert_same(*results)


def test_the_default_cache_outlasts_an_update_of_delayed_scales(device):
    original, ids = family_model("qwen2", device), tokens(device)
    model = te.convert(copy.deepcopy(original), DelayedScaling())
    for _ in range(2):
        output = model(ids, labels=ids)
        output.loss.backward()
    keys = [cache_of(each).layers[0].keys for each in (output, original(ids))]
    assert relative_error(*keys) < 0.1


CHANGES = ["fused optimizer", "data", "one value's data", "mask's data", "window", "other weights", "hook", "dropout"]


@each("change", [*CHANGES, "adapter's scale", "adapter off"])
def test_the_default_cache_is_never_that_of_a_changed_model(device, change):
    model, ids = pair(device)[0], tokens(device)
    if change.startswith("adapter"):
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)
        model.requires_grad_(False)
    assert cache_of(model(ids)).get_seq_length() == 12
    if change == "dropout":
        model.model.layers[0].self_attn.attention_dropout = 0.1
    mask = torch.ones_like(ids)
    weights = {name: 2 * each for name, each in model.named_parameters() if change == "other weights"}
    output, layer = torch.func.functional_call(model, weights, (ids, mask)), model.model.layers[0]
    if change == "fused optimizer":
        output.logits.sum().backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
    elif change == "data":
        for parameter in model.parameters():
            parameter.data.mul_(2)
    elif change == "one value's data":
        layer.self_attn.k_proj.weight.data[3, 5] += 0.5
    elif change == "mask's data":
        mask.data[:, 0] = 0
    elif change == "window":
        model.config.sliding_window = 2
    elif change == "hook":
        layer.mlp.register_forward_hook(lambda _, __, y: 2 * y)
    elif change == "adapter's scale":
        layer.self_attn.v_proj.scale_layer(2)
    elif change == "adapter off":
        layer.self_attn.v_proj.enable_adapters(False)
    with pytest.raises(RuntimeError, match="pass use_cache=True"):
        cache_of(output).get_seq_length()


@each("kind", ["whole", "left", "packed"])
def test_the_host_waits_at_most_once(device, kind, monkeypatch):
    model, inputs, waits = pair(device, "gemma3_text")[0].model, batch(kind, device), []
    del inputs["labels"]
    model(**inputs)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns() as caught:
            model(**inputs)
            torch.ones(1, device=device).item()
        torch.cuda.set_sync_debug_mode("default")
        waits = [each for each in caught if "synchronizing" in str(each.message)][1:]
    else:
        copy_to_host = torch.Tensor.cpu
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: waits.append(tensor) or copy_to_host(tensor))
        model(**inputs)
    assert len(waits) == (kind != "whole")


def test_changing_lengths_share_few_shapes():
    shapes = set()
    for real in range(4097, 8192, 13):
        mask = (torch.arange(8192) < real).view(4, 2048)
        found = batches.arrange(batches.Given(4, 2048, "sdpa", mask), torch.device("cpu"), True)
        assert real <= found.tokens < real * 17 / 16
        shapes.add((found.tokens, *found.lengths["cu_seqlens_q"].shape))
    assert len(shapes) == 16


def test_padding_reaches_no_scale(device):
    model, inputs, results = family_model("qwen2", device), batch("right", device), []
    embeddings = model.model.embed_tokens(inputs.pop("input_ids")).detach()
    for filling in 0, torch.nan:
        filled = embeddings.masked_fill(inputs["attention_mask"][..., None] == 0, filling)
        output, gradients = step(converted_copy(model, DelayedScaling()), inputs | {"inputs_embeds": filled})
        results.append(output.loss)
        assert all(each.isfinite().all() for each in gradients.values())
    assert_same(*results)


@each("compiled", ["model", "a layer"])
def test_under_torch_compile(compiled, calls):
    torch.compiler.reset()
    converted, original = pair("cpu", "gemma3_text")
    if compiled == "model":
        converted.compile(backend="eager")
    else:
        converted.model.layers[0].compile(backend="eager", fullgraph=True)
    for kind in "right labelled", "whole":
        assert_same_step(converted, original, batch(kind, "cpu"))
    assert calls.labels() == FUSED[compiled != "model" :] * 2


def test_a_converted_model_is_still_its_class(device, tmp_path):
    (converted, original), inputs = pair(device), batch("right labelled", device)
    for each_model, model in (converted, original), (converted.model, original.model):
        assert isinstance(each_model, type(model))
        assert inspect.signature(each_model.forward) == inspect.signature(model.forward)
    assert_same_step(pickle.loads(pickle.dumps(converted)), original, inputs)
    converted.save_pretrained(tmp_path)
    assert_same_step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device), original, inputs)


def test_unconvert_gives_the_classes_back_under_a_bound_forward(device, calls):
    (converted, original), inputs = pair(device), batch("right", device)
    converted.forward = converted.forward  # as trainers do
    te.unconvert(converted)
    assert list(map(type, converted.modules())) == list(map(type, original.modules()))
    assert_same(converted(**inputs).logits, original(**inputs).logits)
    assert calls == []


def test_under_trainer(device, tmp_path, calls):
    pytest.importorskip("accelerate")
    rows = [torch.randint(VOCABULARY, (length,)) for length in (9, 30, 17, 4, 22, 11, 5, 28)]

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device == "cpu", dataloader_pin_memory=False, **settings
    )
    if arguments.n_gpu > 1:
        pytest.skip("Trainer would use DataParallel")
    models = pair(device)
    before = torch.nn.utils.parameters_to_vector(models[1].parameters())
    for model in models:
        transformers.Trainer(model, arguments, collate, rows).train()
    updates = [torch.nn.utils.parameters_to_vector(model.parameters()) - before for model in models]
    assert relative_error(*updates) < 1e-3 and calls.labels() == FUSED * 4
