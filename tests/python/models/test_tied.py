"""A tied embedding adds its rows to the head's gradient, and gives the bits that autograd's sum would."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from octavo.pytorch._models import tied
from support.checks import BF16, FP32, assert_same, each
from support.families import family_model
from support.models import VOCABULARY, converted_copy, relative_error

IDS = [[3, 5, 3, 0, 7, 3], [7, 0, 2, VOCABULARY - 1, 5, 5]]
LOSSES = {
    "native": lambda outputs: outputs.loss,
    "logits": lambda outputs: outputs.logits.square().mean(),
    "both": lambda outputs: outputs.loss + outputs.logits.square().mean(),
    "no head": lambda outputs: outputs.hidden_states[1].square().mean(),
}


@pytest.fixture
def lookups(monkeypatch):
    seen, apply = [], tied._Lookup.apply
    monkeypatch.setattr(tied._Lookup, "apply", lambda *arguments: (seen.append(1), apply(*arguments))[1])
    return seen


def pair(device, dtype=FP32, padding=None):
    original = family_model("llama", device, tie_word_embeddings=True, pad_token_id=padding).to(dtype)
    return converted_copy(original), original


def gradient(model, loss="native", **arguments):
    ids = torch.tensor(IDS, device=model.device)
    outputs = model(ids, labels=ids, output_hidden_states=True, use_cache=False)
    return torch.autograd.grad(LOSSES[loss](outputs), model.lm_head.weight, **arguments)[0]


@each("loss", LOSSES)
@each("padding", [None, 0])
def test_the_gradient_is_the_originals(device, lookups, loss, padding):
    converted, original = pair(device, padding=padding)
    assert relative_error(gradient(converted, loss), gradient(original, loss)) < 1e-4
    assert lookups == [1]


@each("create_graph", [False, True])
def test_it_has_the_bits_of_a_dense_sum(device, lookups, monkeypatch, create_graph):
    model, _ = pair(device, BF16, padding=0)
    actual = gradient(model, create_graph=create_graph)
    monkeypatch.setattr(tied, "_FEWEST_WORDS_PER_TOKEN", VOCABULARY)
    assert_same(actual, gradient(model))
    assert lookups == [1]


def around_the_stack(model):
    forward = model.model.forward
    model.model.forward = lambda **keywords: checkpoint(forward, use_reentrant=False, **keywords)


CHANGES = {
    "hook": lambda model: model.model.embed_tokens.register_forward_hook(lambda _, __, y: 2 * y),
    "by frequency": lambda model: setattr(model.model.embed_tokens, "scale_grad_by_freq", True),
    "untied": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight.detach() * 2)),
    "checkpoint": around_the_stack,
}


@each("change", CHANGES)
def test_an_embedding_that_does_more_is_called(device, lookups, change):
    models = pair(device)
    for model in models:
        CHANGES[change](model)
    assert relative_error(*map(gradient, models)) < 1e-4
    assert not lookups


def test_both_passes_of_a_checkpoint_around_the_model_call_the_embedding(device, lookups):
    def recomputed(model):
        ids = torch.tensor(IDS, device=device)
        loss = checkpoint(lambda: model(ids, labels=ids, use_cache=False).loss, use_reentrant=False)
        return torch.autograd.grad(loss, model.lm_head.weight)[0]

    assert relative_error(*map(recomputed, pair(device))) < 1e-4
    assert not lookups


BETWEEN = {
    "other memory": lambda weight: setattr(weight, "data", 2 * weight.data),
    "frozen": lambda weight: weight.requires_grad_(False),
}


@each("change", BETWEEN)
def test_the_head_takes_the_weight_as_it_is_by_then(device, lookups, change):
    def results(model):
        weight, ids = model.lm_head.weight, torch.tensor(IDS, device=device)
        model.model.register_forward_hook(lambda *_: (BETWEEN[change](weight), None)[1])
        loss = model(ids, labels=ids, use_cache=False).loss
        weight.requires_grad_()
        loss.backward()
        return loss, weight.grad

    for actual, expected in zip(*map(results, pair(device)), strict=True):
        assert relative_error(actual, expected) < 1e-4
    assert lookups == [1]


def test_the_head_and_the_stack_may_have_a_backward_pass_each(device, lookups):
    def in_two_passes(model):
        ends, ids = [], torch.tensor(IDS, device=device)

        def cut(_, __, outputs):
            ends.extend([outputs.last_hidden_state, outputs.last_hidden_state.detach().requires_grad_()])
            outputs.last_hidden_state = ends[1]

        model.model.register_forward_hook(cut)
        model(ids, labels=ids, use_cache=False).loss.backward()
        ends[0].backward(ends[1].grad)
        return model.lm_head.weight.grad

    assert relative_error(*map(in_two_passes, pair(device))) < 1e-4
    assert lookups == [1]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this PyTorch has no grad_dtype")
def test_a_wider_gradient_is_summed_in_its_own_dtype(device, monkeypatch):
    model, _ = pair(device, BF16)
    model.lm_head.weight.grad_dtype = FP32
    actual = gradient(model)
    monkeypatch.setattr(tied, "_FEWEST_WORDS_PER_TOKEN", VOCABULARY)
    assert_same(actual, gradient(model))


def test_a_padding_id_outside_the_vocabulary_is_refused(device):
    model, _ = pair(device)
    model.model.embed_tokens.padding_idx = VOCABULARY + 3
    with pytest.raises(AssertionError, match="within num_embeddings"):
        gradient(model)
