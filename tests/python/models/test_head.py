"""A converted language model's loss runs natively, and whoever reads its logits still gets them."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers.loss import loss_utils

import octavo.pytorch as te
from octavo.pytorch._models.head.call import HeadCall
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from support import ranks
from support.checks import BF16, FP16, each
from support.families import assert_same_step, batch, family_model, step
from support.models import VOCABULARY, converted_copy, relative_error, small_model, tokens


@pytest.fixture
def work(monkeypatch):
    """The number of rows of each native loss, and "logits" for each time that those are computed."""
    seen, loss, logits = [], HeadCall.summed_loss, HeadCall.logits
    monkeypatch.setattr(HeadCall, "summed_loss", lambda call, x, *rest: (seen.append(len(x)), loss(call, x, *rest))[1])
    monkeypatch.setattr(HeadCall, "logits", lambda call: (seen.append("logits"), logits(call))[1])
    return seen


def pair(device, family="llama", **settings):
    original = family_model(family, device, **settings)
    return converted_copy(original), original


def assert_same_gradients(model, original, bound=1e-4):
    for (name, actual), expected in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None and expected.grad.norm() > 1e-5:
            assert relative_error(actual.grad, expected.grad) < bound, name


KEYWORDS = {
    "mean": lambda labels: {},
    "items": lambda labels: {"num_items_in_batch": 101},
    "items-tensor": lambda labels: {"num_items_in_batch": torch.tensor([101])},
    "shifted": lambda labels: {"shift_labels": labels.roll(3, 1).clamp(min=0)},
    "other-ignored": lambda labels: {"labels": labels.clamp(min=0), "ignore_index": 0},
    "host-labels": lambda labels: {"labels": labels.cpu()},
}


@each("keywords", KEYWORDS)
def test_the_loss_takes_transformers_arguments(device, keywords, work):
    inputs = batch("whole", device)
    inputs["labels"] = inputs["labels"].masked_fill(inputs["labels"] % 3 == 0, -100)
    assert_same_step(*pair(device), inputs | KEYWORDS[keywords](inputs["labels"]))
    assert work == [69, "logits"]


@each("family", ["gemma2", "gpt2", "qwen3_moe", "granite"])
def test_families_with_a_cap_a_tie_a_further_loss_or_a_scale(device, family, work):
    settings = {
        "qwen3_moe": {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "output_router_logits": True,
        },
        "granite": {"logits_scaling": 3.0},
    }
    original = (
        family_model(family, device) if family == "gemma2" else small_model(family, device, **settings.get(family, {}))
    )
    ids = tokens(device)
    assert_same_step(converted_copy(original), original, {"input_ids": ids, "labels": ids})
    assert work[0] == ("logits" if family == "granite" else 24)


def test_ignored_rows_cost_no_work(device, work):
    ids = tokens(device, (8, 50))
    labels = ids.masked_fill(torch.rand(8, 50).to(device) < 0.5, -100)
    assert_same_step(*pair(device), {"input_ids": ids, "labels": labels})
    assert work[0] == 256


@each("items", [None, 0, 7])
def test_without_a_target_the_gradients_are_zero(device, items):
    inputs = {"input_ids": tokens(device), "labels": tokens(device) * 0 - 100, "num_items_in_batch": items}
    (actual, gradients), (expected, _) = (step(model, inputs) for model in pair(device))
    torch.testing.assert_close(actual.loss, expected.loss, equal_nan=True)
    assert not any(each.any() for each in gradients.values())


def test_positional_labels_tuples_and_no_gradients(device, work):
    (model, original), ids = pair(device), tokens(device)
    place = list(inspect.signature(model.forward).parameters).index("labels")
    for context in torch.no_grad, torch.inference_mode:
        with context():
            actual, expected = (each(ids, *[None] * (place - 1), ids, return_dict=False) for each in (model, original))
        assert relative_error(actual[0], expected[0]) < 1e-5 and relative_error(actual[1], expected[1]) < 1e-4
    assert work == [24, "logits"] * 2


@each("dtype", [BF16, FP16])
def test_autocast_with_accelerates_conversion_and_loss_scaling(device, dtype, work):
    operations = pytest.importorskip("accelerate.utils.operations")
    models, inputs, outputs = pair(device, "gemma2"), batch("whole", device), []
    for model in models:
        outputs.append(operations.convert_outputs_to_fp32(torch.autocast(device, dtype)(model.forward))(**inputs))
        (outputs[-1].loss * 1024).backward()
    assert work == [69] and outputs[0].logits.dtype == torch.float32
    assert relative_error(outputs[0].logits, outputs[1].logits) < 0.03
    assert relative_error(*(model.lm_head.weight.grad for model in models)) < 0.03


def test_the_logits_are_those_from_before_the_optimizers_step(device):
    (model, original), ids = pair(device), tokens(device)
    output = model(ids, labels=ids, output_hidden_states=True)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    output.hidden_states[-1].data.zero_()
    assert relative_error(output.logits, original(ids).logits) < 1e-4


def test_a_kept_loss_does_not_keep_the_copy_of_the_weight(device):
    ids = tokens(device)
    output = pair(device)[0](ids, labels=ids)
    loss, call = output.loss, weakref.ref(output.logits._shared.call)
    gc.disable()
    try:
        del output
        assert call() is None and loss.requires_grad
    finally:
        gc.enable()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def written(logits):
    wide, alias = logits.detach().half(), logits.detach()
    logits.detach()[:, 0] = 5
    logits.data.mul_(2)
    return torch.stack([logits, alias, wide.float()])


def given_other_data(logits):
    alias = logits.detach()
    logits.data = logits.data[0].T / 2
    return torch.cat([logits, alias[1].T])


def taken_as_data(logits):
    holder = torch.empty(0, device=logits.device)
    holder.data = logits.data
    return holder


READERS = {
    "trl": lambda logits: logits[..., :-1, :].contiguous().log_softmax(-1),
    "list": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "dlpack": lambda logits: torch.from_dlpack(logits.detach()),
    "file": lambda logits: saved_and_loaded(logits.detach()),
    "copy": lambda logits: copy.deepcopy(logits.detach()),
    "joined": lambda logits: torch.cat([logits, logits / 2]).double(),
    "native": lambda logits: te.parallel_cross_entropy(logits, torch.zeros_like(logits[..., 0]).long()),
    "compiled": lambda logits: torch.compile(lambda x: x.softmax(-1), backend="aot_eager")(logits),
    "written": written,
    "given-data": given_other_data,
    "taken-data": taken_as_data,
    "reshaped": lambda logits: logits.transpose_(0, 2).unsqueeze_(0).detach().flatten(),
    "shared": lambda logits: logits.detach().share_memory_(),
    "inference": torch.inference_mode()(lambda logits: logits.detach() + 1),
    "copies": lambda logits: torch.stack(copy.deepcopy([logits.detach() * factor for factor in range(8)])),
}


@each("reader", READERS)
def test_any_reader_gets_the_logits(device, reader):
    ids = tokens(device)
    actual, expected = (READERS[reader](model(ids, labels=ids).logits) for model in pair(device))
    assert relative_error(actual, expected) < 1e-3


def test_uncomputed_logits_cannot_be_another_tensors_data(device):
    """They have no memory that it could point at."""
    ids, holder = tokens(device), torch.zeros(2, device=device)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        holder.data = pair(device)[0](ids, labels=ids).logits
    assert holder.tolist() == [0, 0]


def hooked(output):
    output.logits.register_hook(lambda gradient: gradient * 3)
    return output.loss


def written_in_place(output):
    output.logits[:, :, 0] = 0
    return output.logits.mul_(2).logsumexp(-1).mean() + output.loss


OBJECTIVES = {
    "both": lambda output: output.loss + output.logits.logsumexp(-1).square().mean(),
    "logits": lambda output: output.logits.float().square().mean(),
    "native": lambda output: te.parallel_cross_entropy(output.logits, output.logits.argmin(-1)).mean(),
    "written": written_in_place,
    "hooked": hooked,
    "reshaped": lambda output: output.loss + output.logits.transpose_(1, 2)[:, :5].square().mean(),
}


@each("family", ["llama", "gemma2"])
@each("objective", OBJECTIVES)
def test_gradients_flow_through_the_logits(device, family, objective):
    models, ids = pair(device, family), tokens(device)
    for model in models:
        OBJECTIVES[objective](model(ids, labels=ids.clamp(min=1))).backward()
    assert_same_gradients(*models)


def test_the_gradient_of_the_logits_can_be_asked_for(device):
    ids, found = tokens(device), []
    for model in pair(device, "gemma2"):
        first, second = model(ids, labels=ids), model(ids, labels=ids)
        first.logits.retain_grad()
        first.loss.backward()
        found.append(torch.stack([first.logits.grad, *torch.autograd.grad(second.loss, second.logits)]))
    assert relative_error(*found) < 1e-4


def test_a_second_derivative_through_the_logits_raises(device):
    model, ids = pair(device)[0], tokens(device)
    output = model(ids, labels=ids)
    (gradient,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.loss + gradient.square().sum(), model.lm_head.weight)


def test_the_count_of_items_is_not_rounded_to_the_default_dtype(device):
    models, ids = pair(device), tokens(device)
    torch.set_default_dtype(BF16)
    try:
        losses = [model(ids, labels=ids, num_items_in_batch=257.0).loss for model in models]
    finally:
        torch.set_default_dtype(torch.float32)
    assert relative_error(*losses) < 1e-4


def test_the_logits_of_a_converted_head_outlast_unconvert(device):
    original, ids = family_model("llama", device), tokens(device)
    model = converted_copy(original, head=True)
    logits = model(ids, labels=ids).logits
    te.unconvert(model)
    assert relative_error(logits, original(ids).logits) < 1e-4


def doubled(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


CHANGES = {
    "hook": lambda model, patch: model.lm_head.register_forward_hook(lambda *call: call[2] * 2),
    "head": lambda model, patch: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head, torch.nn.Tanh())),
    "loss": lambda model, patch: setattr(model, "loss_function", doubled(model.loss_function)),
    "table": lambda model, patch: patch.setitem(
        loss_utils.LOSS_MAPPING, "ForCausalLM", doubled(loss_utils.ForCausalLMLoss)
    ),
    "inner": lambda model, patch: patch.setattr(
        loss_utils, "fixed_cross_entropy", doubled(loss_utils.fixed_cross_entropy)
    ),
    "functional": lambda model, patch: patch.setattr(functional, "cross_entropy", doubled(functional.cross_entropy)),
}


@each("change", CHANGES)
def test_the_users_head_or_loss_runs(device, change, monkeypatch, work):
    models = pair(device)
    for model in models:
        CHANGES[change](model, monkeypatch)
    assert_same_step(*models, batch("whole", device))
    assert work == []


def test_wrong_labels_raise_as_before(device):
    ids = tokens(device)
    with pytest.raises(ValueError, match="batch_size"):
        pair(device)[0](ids, labels=ids[:, 1:])


def test_copies_of_the_model_keep_the_native_loss(device, work):
    model, ids = pair(device)[0], tokens(device)
    losses = [each(ids, labels=ids).loss for each in (model, copy.deepcopy(model), saved_and_loaded(model))]
    assert work == [24] * 3 and losses[0] == losses[1] == losses[2]
    assert isinstance(model, transformers.LlamaForCausalLM) and type(model.lm_head) is torch.nn.Linear


def test_explain_shows_the_loss_and_unconvert_takes_it_away(device):
    model, ids = te.convert(small_model("gpt2", device)), tokens(device)
    names = [each.name for each in te.explain(model, ids, labels=ids) if not each.module]
    assert [name for name in names if name.endswith(("prop", "grad"))] == ["fprop", "dgrad", "wgrad"]
    assert type(te.unconvert(model)(ids, labels=ids).logits) is torch.Tensor


@pytest.mark.parametrize(
    ("recipe", "stored"), [(Float8CurrentScaling(), False), (DelayedScaling(), False), (Float8BlockScaling(), True)]
)
def test_an_fp8_head_gives_what_its_layer_would(device, recipe, stored, work):
    """The count is a power of two, so that the gradients of the logits round alike before and after the division."""
    original, ids = family_model("llama", device), tokens(device)
    fused, apart = (converted_copy(original, recipe, head=True, fp8_weights=stored) for _ in range(2))
    apart.lm_head.register_forward_hook(lambda *_: None)
    assert_same_step(fused, apart, {"input_ids": ids, "labels": ids, "num_items_in_batch": 16}, bound=2e-3)
    assert work == [24, "logits"]
    with te.autocast(enabled=False):
        assert_same_step(fused, apart, {"input_ids": ids, "labels": ids})


@each("family", ["llama", "gemma2", "gpt2"])
def test_a_compiled_model_takes_the_native_loss(family, work):
    torch.compiler.reset()
    original = small_model(family, "cpu", n_positions=32) if family == "gpt2" else family_model(family, "cpu")
    model = converted_copy(original)
    model.compile(backend="aot_eager")
    for stance in "default", "fail_on_recompile":
        with torch.compiler.set_stance(stance):
            assert_same_step(model, original, batch("right", "cpu") | {"use_cache": False})
    assert work == [69, "logits"] * 2


def test_one_whole_graph_holds_the_models_own_loss(work):
    torch.compiler.reset()
    model, original = pair("cpu")
    model.compile(backend="eager", fullgraph=True)
    assert_same_step(model, original, batch("whole", "cpu") | {"use_cache": False})
    assert work == []


@each("source", ["loss", "logits", "hidden", "compiled"])
def test_a_batch_of_gradients_is_refused_by_name(device, source):
    model, ids = pair(device)[0], tokens(device)
    if source == "compiled":
        result = torch.compile(model.model.norm, backend="eager")(model.model.embed_tokens(ids))
    else:
        result = model.model(ids)[0] if source == "hidden" else model(ids, labels=ids)[source]
    weight, gradients = model.model.norm.weight, result.new_ones(2, *result.shape)
    with pytest.raises(NotImplementedError, match="is_grads_batched"):
        torch.autograd.grad(result, weight, gradients, retain_graph=True, is_grads_batched=True)
    assert torch.autograd.grad(result, weight, gradients[0])[0].isfinite().all()


def test_peft_reaches_the_native_loss(device, work):
    peft = pytest.importorskip("peft")
    original = peft.get_peft_model(
        family_model("qwen3", device), peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    )
    assert_same_step(converted_copy(original), original, batch("whole", device))
    assert work == [69, "logits"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replayed_graph_renews_the_loss_and_the_logits():
    original, stream = small_model("gpt2", "cuda"), torch.cuda.Stream()
    model, ids, graph = converted_copy(original), tokens("cuda"), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            model(ids, labels=ids, use_cache=False)
        with torch.cuda.graph(graph, stream=stream):
            output = model(ids, labels=ids, use_cache=False)
        for _ in range(2):
            expected = original(ids.copy_(tokens("cuda")), labels=ids)
            graph.replay()
            assert relative_error(output.loss, expected.loss) < 1e-4
            assert relative_error(output.logits, expected.logits) < 1e-4


def data_parallel_step(device, wrapper):
    torch.manual_seed(0)
    model, original = pair(device)
    ids = torch.randint(VOCABULARY, (2, 2, 12)).to(device)
    expected = [original(rows, labels=rows) for rows in ids]
    (sum(each.loss for each in expected) / 2).backward()
    if wrapper == "fsdp":
        wrapped = fully_shard(model, mesh=dist.init_device_mesh(device, (2,)), reshard_after_forward=True)
    else:
        wrapped = DistributedDataParallel(model, **{wrapper: True})
    output = wrapped(ids[dist.get_rank()], labels=ids[dist.get_rank()])
    output.loss.backward()
    assert output.logits.origin()[1].call is None  # neither computed, nor the way of the gradient
    assert relative_error(output.logits, expected[dist.get_rank()].logits) < 1e-4
    gradient, wanted = model.lm_head.weight.grad, original.lm_head.weight.grad
    if wrapper == "fsdp":
        gradient, wanted = gradient.to_local(), wanted.chunk(2)[dist.get_rank()]
    assert relative_error(gradient, wanted) < 1e-4


@each("wrapper", ["find_unused_parameters", "static_graph", "fsdp"])
def test_data_parallelism_leaves_the_logits_uncomputed(device, wrapper):
    ranks.run(2, data_parallel_step, device, wrapper)
