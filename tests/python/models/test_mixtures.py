"""Models with experts against their unconverted selves."""

import copy
import io

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from octavo.pytorch._models.serving import own_forward
from octavo.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from support.checks import BF16, assert_same, each
from support.families import assert_same_step, batch, cache_of, step
from support.fp8_files import read_by_transformers, tensors_in, values_of
from support.mixtures import FUSED, SETTINGS, WHOLE_BLOCKS, mixture
from support.models import converted_copy, relative_error, tokens

WITH_LOSS = ["qwen3_moe", "mixtral", "gpt_oss"]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


def one_call_each(model):
    return ["transformer_layer"] * model.config.num_hidden_layers + ["norm"]


def last_block(model):
    return model.model.layers[-1].mlp


def router_of(model):
    return getattr(last_block(model), "router", None) or last_block(model).gate


@each("family", FUSED)
@each("kind", ["whole", "right", "packed"])
def test_each_layer_is_one_native_call(device, family, kind, calls):
    original = mixture(family, device)
    converted = converted_copy(original)
    assert_same_step(converted, original, batch(kind, device))
    if (family, kind) != ("gpt_oss", "packed"):  # which some releases do not part
        assert calls.labels() == one_call_each(original)
    assert kind != "right" or calls.tokens() == {40}
    assert not converted.conversion_report.unfused


@each(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3, "hidden_act": "relu"}),
        ("glm4_moe", {"norm_topk_prob": False, "use_qk_norm": False, "attention_bias": True}),
        ("glm4_moe", {"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}),
        ("glm4_moe", {"num_experts_per_tok": 4, "n_group": 2, "topk_group": 1, "n_routed_experts": 16}),
    ],
)
def test_the_settings_of_routers_and_layers(device, family, settings, calls):
    original = mixture(family, device, **settings)
    assert_same_step(converted_copy(original), original, batch("left", device))
    assert calls.labels() == one_call_each(original)


def test_a_router_in_fp32_among_bf16_weights_is_not_rounded(device, calls):
    original = last_block(mixture("deepseek_v3", device))
    original.experts.to(BF16), original.shared_experts.to(BF16)
    original.gate.weight.data = 1 + 1e-3 * torch.randn_like(original.gate.weight)  # all 1 in BF16
    original.gate.e_score_correction_bias.zero_()
    converted, x = converted_copy(original), torch.randn(2, 9, 32).to(device, BF16) * 0.1
    for model in converted, original:
        model(x).float().square().sum().backward()
    assert relative_error(converted(x), original(x)) < 0.02 and set(calls.labels()) == {"moe"}
    assert relative_error(converted.gate.weight.grad, original.gate.weight.grad) < 0.05


@each("family", WITH_LOSS)
@each("kind", ["whole", "right"])
@each("recomputes", [False, True])
def test_the_auxiliary_loss_is_the_models_own(device, family, kind, recomputes, calls):
    original, inputs = mixture(family, device, **BALANCED), batch(kind, device)
    converted = converted_copy(original)
    if recomputes:
        converted.gradient_checkpointing_enable()
    actual, expected = assert_same_step(converted, original, inputs)
    assert set(calls.labels()) == {"transformer_layer", "mlp", "norm"}
    assert kind != "right" or calls.tokens() == {40}
    assert relative_error(actual.aux_loss, expected.aux_loss) < 1e-5
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).flatten().bool()
    for ours, theirs in zip(actual.router_logits, expected.router_logits, strict=True):
        assert ours.shape == theirs.shape and relative_error(ours[real], theirs[real]) < 1e-4
    assert converted(**inputs, output_router_logits=False).router_logits is None


def with_router_logits(family, device):
    model = mixture(family, device)
    if "router_logits" not in model.model.can_record_outputs:
        pytest.skip(f"this release of Transformers collects no router logits of {family}")
    return model


def observed_step(model, inputs):
    """The gradients of the router's logits, and those of the weights under a hook that changes the former."""
    torch.manual_seed(0)
    output = model(**inputs, output_router_logits=True)
    asked = torch.autograd.grad(output.loss, output.router_logits, retain_graph=True)
    for logits in output.router_logits:
        logits.retain_grad()
    output.router_logits[-1].register_hook(lambda gradient: -3 * gradient)
    output.loss.backward()
    retained = [logits.grad for logits in output.router_logits]
    return [*asked, *retained, *(weight.grad for weight in model.parameters())]


@each("family", [*FUSED, "deepseek_v3"])
@each("kind", ["whole", "right", "packed"])
@each("recomputes", [False, True])
def test_the_router_logits_lie_on_the_way_to_the_loss(device, family, kind, recomputes):
    original, inputs = with_router_logits(family, device), batch(kind, device)
    converted = converted_copy(original)
    if recomputes:
        converted.gradient_checkpointing_enable()
    for actual, expected in zip(observed_step(converted, inputs), observed_step(original, inputs), strict=True):
        assert actual.shape == expected.shape and relative_error(actual, expected) < 1e-3


@each("change", ["jitter", "filter", "block hook", "attention hook", "compiled"])
@each("recomputes", [False, True])
def test_so_do_those_of_a_block_that_runs_otherwise(change, recomputes):
    original = mixture("mixtral", "cpu", router_jitter_noise=0.3 * (change == "jitter"), **BALANCED)
    converted = converted_copy(original, filter=lambda name, _: change != "filter" or not name.endswith(".experts"))
    if change.endswith("hook"):
        layer = converted.model.layers[-1]
        (layer.mlp if change == "block hook" else layer.self_attn).register_forward_pre_hook(lambda *_: None)
    if change == "compiled":
        torch.compiler.reset()
        converted.compile(backend="aot_eager")
    if recomputes:
        converted.gradient_checkpointing_enable()
    inputs = batch("right", "cpu")
    for actual, expected in zip(observed_step(converted, inputs), observed_step(original, inputs), strict=True):
        assert actual.shape == expected.shape and relative_error(actual, expected) < 1e-3


@each("family", ["glm4_moe", "gpt_oss"])
def test_collected_logits_have_the_originals_dtype_under_autocast(device, family):
    original, inputs = with_router_logits(family, device), batch("right", device) | {"output_router_logits": True}
    original.set_experts_implementation("eager")
    with torch.autocast(device, BF16):
        actual, expected = (step(model, inputs)[0].router_logits[0] for model in (converted_copy(original), original))
    real = inputs["attention_mask"].flatten().bool()
    assert actual.dtype == expected.dtype and relative_error(actual[real], expected[real]) < 0.1


@each("family", ["glm4_moe", "qwen3_moe"])
def test_a_step_that_collects_logits_is_repeated_with_its_delayed_scales(family):
    original, inputs = mixture(family, "cpu"), batch("right", "cpu") | {"output_router_logits": True}
    plain, recomputing = (converted_copy(original, DelayedScaling()) for _ in range(2))
    recomputing.gradient_checkpointing_enable()
    for _ in range(2):
        (output, expected), (_, actual) = step(plain, inputs | {"use_cache": None}), step(recomputing, inputs)
        assert_same(actual, expected)
    assert cache_of(output).get_seq_length() == inputs["input_ids"].shape[1]


def test_a_layer_is_one_call_again_once_no_logits_are_collected(calls):
    converted, inputs = converted_copy(mixture("qwen3_moe", "cpu")), batch("right", "cpu")
    converted(**inputs, output_router_logits=True)
    before = len(calls.labels())
    converted(**inputs)
    assert calls.labels()[before:] == one_call_each(converted)


@each("family", FUSED)
def test_the_output_has_the_originals_fields(family):
    original, inputs = mixture(family, "cpu").model, {"input_ids": tokens("cpu"), "use_cache": False}
    converted = converted_copy(original)
    for asked in {}, {"output_router_logits": True, "output_hidden_states": True}:
        actual, expected = converted(**inputs, **asked), original(**inputs, **asked)
        assert type(actual) is type(expected) and sorted(actual) == sorted(expected)
        torch.testing.assert_close(
            *[model(**inputs, **asked, return_dict=False) for model in (converted, original)], atol=1e-4, rtol=1e-4
        )


def test_a_loss_that_reads_the_router_logits_of_padding_is_refused():
    original, inputs = mixture("mixtral", "cpu", **BALANCED), batch("right", "cpu")
    with pytest.raises(RuntimeError, match="reads padding"):
        converted_copy(original)(**inputs).router_logits[0].logsumexp(-1).sum().backward()
    kept = converted_copy(original, keep_padding=True)(**inputs).router_logits[1]
    assert (
        relative_error(kept[:, :1].view(3, -1)[:2, :18], original(**inputs).router_logits[1][:, 0].view(3, -1)[:2, :18])
        < 1e-4
    )


@each("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
@each("change", ["router hook", "router function", "experts hook", "block hook", "filter"])
def test_the_users_code_in_a_block_runs(family, change, monkeypatch):
    original = mixture(family, "cpu", **BALANCED if family in WITH_LOSS else {})
    converted = converted_copy(original, filter=lambda name, _: change != "filter" or not name.endswith(".experts"))
    step(converted, batch("whole", "cpu"))
    for model in converted, original:
        if change == "router hook":
            router_of(model).register_forward_hook(lambda _, __, out: (out[0], out[1], out[2].roll(1, 0)))
        elif change == "experts hook":
            last_block(model).experts.register_forward_hook(lambda _, __, out: 2 * out)
        elif change == "block hook":
            last_block(model).register_forward_pre_hook(lambda _, inputs: (inputs[0].roll(1, 1),))
    if change == "router function":
        kind, own = type(router_of(original)), type(router_of(original)).forward
        monkeypatch.setattr(kind, "forward", lambda self, x: own(self, -x))
    assert_same_step(converted, original, batch("right", "cpu"))


def test_mixtrals_jitter_is_applied_in_training():
    original = mixture("mixtral", "cpu", router_jitter_noise=0.3)
    converted, ids, losses = converted_copy(original), tokens("cpu", (2, 8)), []
    for model in converted, original:
        torch.manual_seed(1)
        losses.append(step(model, {"input_ids": ids, "labels": ids})[0].loss)
    assert relative_error(*losses) < 1e-5 < relative_error(losses[0], converted.eval()(ids, labels=ids).loss)


@each("family", SETTINGS)
def test_fp32_weights_under_autocast(device, family):
    """Every expert is chosen, since a rounding could change a choice."""
    all_chosen = {
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": {"qwen3_moe": 6, "glm4_moe": 8, "deepseek_v3": 8}.get(family, 4),
    }
    original = mixture(family, device, **all_chosen, num_hidden_layers=2)
    original.set_experts_implementation("eager")
    for module in original.modules():
        if hasattr(module, "limit"):
            module.limit = 7.0
    with torch.autocast(device, BF16):
        assert_same_step(converted_copy(original), original, batch("right", device), bound=0.1)


@each("family", FUSED)
def test_generation_gives_the_originals_tokens(device, family):
    original, ids = mixture(family, device).eval(), tokens(device, (2, 6))
    converted, settings = converted_copy(original), {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    expected = original.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    assert torch.equal(converted.generate(ids, attention_mask=torch.ones_like(ids), **settings), expected)


@each("family", SETTINGS)
def test_nearly_all_products_are_quantized_and_no_router(family):
    original = mixture(family, "cpu", **WHOLE_BLOCKS | {"head_dim": 8 if family == "deepseek_v3" else 32}).model
    converted, ids = converted_copy(original, Float8CurrentScaling()), tokens("cpu")
    assert 0.98 < converted.conversion_report.quantized_share < 1
    assert converted.state_dict().keys() == original.state_dict().keys()
    block, exact, x = converted.layers[-1].mlp, original.layers[-1].mlp, torch.randn(2, 16, 128)
    actual, expected = (each[0] if isinstance(each, tuple) else each for each in (block(x), exact(x)))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.min() > 0.01 and errors.max() < 0.2  # a token that went to another expert would be far off
    assert torch.equal(te.unconvert(converted)(ids).last_hidden_state, original(ids).last_hidden_state)
    assert list(map(type, converted.modules())) == list(map(type, original.modules()))


@each("family", ["glm4_moe", "olmoe"])
def test_delayed_scaling_resumes_and_recomputes_bit_for_bit(device, family):
    original, inputs = mixture(family, device), batch("whole", device)
    first, resumed = (converted_copy(original, DelayedScaling(amax_history_len=4)) for _ in range(2))
    step(first, batch("whole", device))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    fresh = step(copy.deepcopy(resumed), inputs)[0].loss
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    resumed.gradient_checkpointing_enable()
    assert any(key.endswith("mlp.experts._extra_state") for key in first.state_dict())
    (actual, gradients), (expected, wanted) = step(resumed, inputs), step(first, inputs)
    assert actual.loss == expected.loss != fresh
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert relative_error(gradients[name], wanted[name]) <= (0 if device == "cpu" else 0.05)  # attention's sums vary


@each("family", ["glm4_moe", "olmoe", "gpt_oss"])
def test_flops_are_those_of_the_original(family):
    original, counts = mixture(family, "cpu"), []
    original.set_experts_implementation("eager")
    x = torch.randn(2, 7, 32, requires_grad=True)
    for block in last_block(converted_copy(original)), last_block(original):
        with FlopCounterMode(display=False) as counter:
            block(x)[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@each("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
@each("whole", [False, True])
def test_compiled(family, whole):
    original = mixture(family, "cpu", num_hidden_layers=2, **BALANCED if family in WITH_LOSS else {})
    converted, inputs = converted_copy(original), batch("whole", "cpu") | {"use_cache": False}
    torch.compiler.reset()
    for part in [converted] if whole else converted.model.layers:
        part.compile(backend="aot_eager", fullgraph=whole and family == "deepseek_v3")
    assert_same_step(converted, original, inputs)


def adapted(model):
    torch.manual_seed(0)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    )


@each("family", ["qwen3_moe", "gpt_oss"])
@each("converts_first", [False, True])
def test_lora_on_the_stacks(device, family, converts_first, calls):
    base = mixture(family, device)
    converted = adapted(converted_copy(base)) if converts_first else te.convert(adapted(copy.deepcopy(base)))
    original, inputs = adapted(base), batch("right", device)
    assert_same_step(converted, original, inputs)
    assert calls.labels().count("experts") == 2 and calls.tokens() == {40}
    assert relative_error(*[model.merge_and_unload()(**inputs).loss for model in (converted, original)]) < 1e-4


@each("decoded", [False, True])
def test_a_small_lora_on_fp8_stacks_is_not_rounded_away(decoded):
    stored = te.convert(mixture("qwen3_moe", "cpu", **WHOLE_BLOCKS), Float8BlockScaling(), fp8_weights=True)
    exact = te.unconvert(copy.deepcopy(stored))
    for name in ("gate_up_proj", "down_proj") if decoded else ():  # as sharding and offloading leave them
        setattr(last_block(stored).experts, name, copy.deepcopy(getattr(last_block(exact).experts, name)))
    x, results = torch.randn(1, 8, 128), []
    for model in adapted(stored), adapted(exact):
        for name, parameter in model.named_parameters():
            parameter.data *= 1e-2 if "lora_B" in name else 1
        results.append(last_block(model.base_model.model)(x))
    assert relative_error(*results) < 1e-5


@each("family", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
@each("stored", [False, True])
def test_fp8_files_give_the_same_model(device, family, stored, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 2, "head_dim": 64, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64}
    sizes |= {"qk_nope_head_dim": 64, "v_head_dim": 64}
    original, recipe = mixture(family, device, **WHOLE_BLOCKS | sizes).to(BF16).eval(), Float8BlockScaling()
    original.config.dtype = BF16
    model = converted_copy(original, recipe, fp8_weights=stored)
    te.save_fp8(model, tmp_path)
    coded = [key for key, value in tensors_in(tmp_path).items() if ".experts." in key and value.dtype.itemsize == 1]
    assert bool(coded) == (family != "gpt_oss")  # for whose biases Transformers has no FP8 experts
    loaded, x = te.load_fp8(tmp_path, recipe=recipe, device=device), torch.randn(1, 9, 128).to(device, BF16)
    for each_model in model, loaded:
        last_block(each_model).experts.limit = 7.0
    assert torch.equal(last_block(loaded)(x)[0], last_block(model)(x)[0])
    assert isinstance(last_block(loaded).experts.down_proj, te.QuantizedTensor)
    if device == "cpu":
        state, unexpected = read_by_transformers(type(original), tmp_path, monkeypatch, True)
        key = "model.layers.1.mlp.experts.gate_up_proj"
        assert not unexpected and torch.equal(state[key], values_of(loaded)[key])


@each("family", FUSED)
def test_the_decoder_gives_the_originals_logits(device, family, monkeypatch):
    original, ids = mixture(family, device).eval(), tokens(device, (1, 9))
    monkeypatch.delattr(own_forward, "step")
    decoder = te.Decoder(converted_copy(original), 2, 12)
    steps = [decoder.step({0: part.tolist()}) for part in ids[0].split([5, 1, 1, 1, 1])]
    assert relative_error(torch.cat(steps), original(ids).logits[0, 4:]) < 1e-4


def test_a_lora_merges_into_fp8_stacks_and_out_again():
    model = adapted(te.convert(mixture("qwen3_moe", "cpu", **WHOLE_BLOCKS), fp8_weights=True))
    wrapper = last_block(model.base_model.model).experts
    weight, change = wrapper.get_param(), wrapper.get_delta_weight("default").detach()
    before = weight.dequantize()
    model.merge_adapter()
    assert isinstance(wrapper.get_param(), te.QuantizedTensor)
    assert 0.9 < ((weight.dequantize() - before) * change).sum() / change.square().sum() < 1.1
    model.unmerge_adapter()
    assert torch.equal(weight.dequantize(), before)


def test_loaded_experts_that_share_blocks_are_not_rounded_again(tmp_path):
    model, x = te.convert(mixture("qwen3_moe", "cpu"), fp8_weights=True), torch.randn(1, 9, 32)
    te.save_fp8(model, tmp_path)
    loaded = te.load_fp8(tmp_path, recipe=Float8BlockScaling(use_f32_scales=True), device="cpu")
    assert relative_error(last_block(loaded)(x), last_block(model)(x)) < 1e-5
    assert "share blocks" in loaded.conversion_report.skipped["model.layers.1.mlp.experts"]


@each("family", ["glm4_moe", "olmoe"])
def test_experts_that_are_pruned_after_converting_get_their_own_scales(family):
    original, inputs = mixture(family, "cpu"), batch("whole", "cpu")
    converted = converted_copy(original, DelayedScaling())
    step(converted, inputs)
    for model in converted, original:
        router = router_of(model)
        count = router.num_experts // 2
        for part in router, last_block(model).experts:
            for name, values in part.state_dict().items():
                if name != "_extra_state":
                    getattr(part, name).data = values[:count].clone()
            part.num_experts = count
        router.num_group = 2
    converted.load_state_dict(original.state_dict())
    assert step(converted, inputs)[0].loss == step(te.convert(original, DelayedScaling()), inputs)[0].loss


@each("family", ["qwen3_moe", "gpt_oss"])
@each("place", ["module", "class"])
def test_an_eager_loop_calls_another_gate_only_if_the_original_does(family, place, monkeypatch):
    original = mixture(family, "cpu")
    original.set_experts_implementation("eager")
    converted = converted_copy(original)
    if place == "class":
        monkeypatch.setattr(type(last_block(original).experts), "_apply_gate", lambda _, hidden: hidden[..., ::2])
    for model in (converted, original) if place == "module" else ():
        last_block(model).experts._apply_gate = lambda hidden: hidden[..., ::2]
    assert_same_step(converted, original, batch("whole", "cpu"))


@each(("home", "name"), [(torch, "topk"), (torch.nn.functional, "softmax")])
def test_a_patch_of_the_routers_functions_runs(home, name, monkeypatch):
    original, own = mixture("qwen3_moe", "cpu"), getattr(home, name)
    converted = converted_copy(original)
    monkeypatch.setattr(home, name, lambda x, *arguments, **options: own(-x, *arguments, **options))
    assert_same_step(converted, original, batch("whole", "cpu"))


def test_a_filter_that_reads_weights_leaves_the_experts_alone():
    model = mixture("mixtral", "cpu")
    with pytest.raises(AttributeError, match="wieght"):
        te.convert(model, filter=lambda _, layer: layer.wieght.dim())
    with pytest.raises(AttributeError, match="lenght"):
        te.convert(model, filter=lambda name, _: not name.endswith(".experts") or name.lenght)
    report = te.convert(model, fp8_weights=True, filter=lambda _, layer: len(layer.weight) % 16 == 0).conversion_report
    assert "model.layers.1.self_attn.q_proj" in report.converted
    assert "the filter reads its weight" in report.skipped["model.layers.1.mlp.experts"]
    assert type(last_block(model).experts.down_proj) is torch.nn.Parameter


def test_save_fp8_refuses_a_computed_stack(tmp_path):
    model = te.convert(mixture("qwen3_moe", "cpu"))
    prune.l1_unstructured(last_block(model).experts, "down_proj", 0.5)
    with pytest.raises(ValueError, match="down_proj is pruned"):
        te.save_fp8(model, tmp_path)
    assert not list(tmp_path.iterdir())


@each("family", ["mixtral", "glm4_moe"])
def test_new_weights_do_not_get_the_scales_of_joined_ones(family):
    original, inputs = mixture(family, "cpu"), batch("whole", "cpu")
    used = converted_copy(original, DelayedScaling())
    step(used, inputs)
    twin = copy.deepcopy(used)
    used.load_state_dict({"lm_head.weight": original.lm_head.weight}, strict=False)
    assert step(used, inputs)[0].loss == step(twin, inputs)[0].loss
    for name, weight in original.named_parameters():
        weight.data *= 4 if name.endswith("proj.weight") else 1
    used.load_state_dict(original.state_dict())
    assert step(used, inputs)[0].loss == step(te.convert(original, DelayedScaling()), inputs)[0].loss


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage is deprecated")
@each("way", ["in place", "load_state_dict", "copies", "set_model_state_dict"])
def test_a_distributed_checkpoint_brings_the_scales_of_joined_weights(way, tmp_path):
    original, inputs = mixture("glm4_moe", "cpu"), batch("whole", "cpu")
    first, resumed = (converted_copy(original, DelayedScaling()) for _ in range(2))
    step(first, batch("whole", "cpu"))
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    state = get_model_state_dict(resumed) if way == "set_model_state_dict" else resumed.state_dict()
    state = {key: torch.empty_like(value) for key, value in state.items()} if way == "copies" else state
    dcp.load(state, checkpoint_id=tmp_path)
    if way == "set_model_state_dict":
        set_model_state_dict(resumed, state)
    elif way != "in place":
        resumed.load_state_dict(state)
    assert resumed.state_dict().keys() == first.state_dict().keys()
    assert step(resumed, inputs)[0].loss == step(first, inputs)[0].loss
