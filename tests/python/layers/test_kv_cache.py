"""Cached decoding against attention over each whole sequence, for ragged batches that gain and lose sequences."""

import gc
import weakref

import pytest
import torch
from torch.nn.functional import pad

import octavo.pytorch as te
from support import reference
from support.checks import (
    BF16,
    FP16,
    FP32,
    LLAMA,
    NO_DROPOUT,
    assert_same,
    build,
    each,
    each_dtype,
    hook_parts,
    random,
    run_op,
)
from support.reference_arithmetic import UNIT, Arithmetic

FP8 = torch.float8_e4m3fn
PAGED = {"is_paged": True, "page_size": 3, "total_num_pages": 36}
# A sequence leaves and its pages are reused, one joins in front, one pauses, and an id comes back as a new sequence.
STEPS = [{"a": 5, "b": 70}, {"a": 1, "b": 1}, {"c": 9, "b": 1}, {"b": 0, "c": 1, "a": 3}, {"a": 1, "b": 18}]


def arrange(parts, layout):
    """One batch of the sequences' new tokens, with NaN wherever there is none."""
    if layout == "thd":
        return torch.cat([*parts, parts[0].new_full((2, *parts[0].shape[1:]), torch.nan)])
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=layout == "bshd", padding_value=torch.nan)


def separate(batch, counts, layout):
    """Each sequence's tokens, and the padding."""
    if layout == "thd":
        *parts, rest = batch.split([*counts, 2])
        return parts, rest
    lines = batch if layout == "bshd" else batch.transpose(0, 1)
    pairs = list(zip(lines, counts, strict=True))
    return [line[:count] for line, count in pairs], torch.cat([line[count:] for line, count in pairs])


def run_steps(cache, steps, layout, draw, call):
    """Yields all inputs so far of each sequence in each step, its new outputs, and the outputs of the padding."""
    history = {}
    for step in steps:
        new = {key: draw(count) for key, count in step.items()}
        history = {key: [*history.get(key, []), new[key]] for key in step}
        cache.pre_step(step)
        with torch.no_grad():
            batch = call(*(arrange(list(parts), layout) for parts in zip(*new.values(), strict=True)))
        outputs, padding = separate(batch, list(step.values()), layout)
        for key, output in zip(step, outputs, strict=True):
            yield [torch.cat(parts) for parts in zip(*history[key], strict=True)], output, padding


def through_fp8(heads):
    scale = torch.exp2(torch.floor(torch.log2(448 / heads.abs().amax(-1, keepdim=True))))
    return (heads * scale).to(FP8).double() / scale


def attention(q, k, v, left=-1, sinks=None, fp8=False):
    q, k, v = (part.cpu().double() for part in (q, k, v))
    k, v = ((through_fp8(part) if fp8 else part).repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores.masked_fill_((behind < 0) | (behind > (left if left >= 0 else len(q))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def check_attention(device, dtype, layout="bshd", heads=(6, 2), sizes=(16, 16), steps=STEPS, fp8=False, **options):
    paging = options.pop("paging", PAGED)
    longest = sum(max(step.values()) for step in steps)
    cache = te.InferenceParams(3, longest, heads[1], sizes[0], FP8 if fp8 else dtype, sizes[1], **paging)
    module = te.DotProductAttention(heads[0], sizes, heads[1], 0, layout, "padding_causal", **options).to(device)
    sinks = {"off-by-one": torch.zeros(heads[0]), "learnable": torch.randn(heads[0])}.get(options.get("softmax_type"))
    if options.get("softmax_type") == "learnable":
        module.softmax_offset.data.copy_(sinks)
    shapes = [(heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])]
    for inputs, output, padding in run_steps(
        cache,
        steps,
        layout,
        lambda count: [random((count, *shape), dtype, device) for shape in shapes],
        lambda *qkv: module(*qkv, inference_params=cache),
    ):
        expected = attention(*inputs, options.get("window_size", (-1, 0))[0], sinks, fp8)
        # The weights and the result are each rounded once; in FP32 the sums' own error counts.
        bound = max(2 * UNIT[dtype], 4e-6) * float(inputs[2].abs().max())
        torch.testing.assert_close(output.cpu().double(), expected[len(expected) - len(output) :], rtol=0, atol=bound)
        assert (padding == 0).all()


@pytest.mark.kernels
@each_dtype
@each("fp8", [False, True])
@each("layout", ["bshd", "sbhd", "thd"])
def test_steps_match_whole_sequences(device, dtype, fp8, layout):
    check_attention(device, dtype, layout, fp8=fp8, paging={} if layout == "sbhd" else PAGED)


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each(
    "options",
    [
        {"sizes": (5, 11), "fp8": True},
        {"sizes": (192, 136), "heads": (2, 1)},
        {"sizes": (136, 136), "heads": (1, 1), "fp8": True},
        {"heads": (70, 1), "sizes": (8, 8)},
        {"window_size": (7, 0)},
        {"window_size": (0, 0), "softmax_type": "off-by-one"},
        {"softmax_type": "learnable"},
        {"steps": [{"a": 300, "b": 1}, {"a": 1, "b": 1}], "paging": {}, "sizes": (128, 128), "heads": (4, 1)},
        {"steps": [{"a": 70}, {"a": 1}], "heads": (210, 210), "sizes": (8, 8)},  # too many blocks to split the keys
    ],
)
def test_options_of_attention(device, dtype, options):
    check_attention(device, dtype, **options)


@each("layout", ["bshd", "sbhd", "thd"])
@each(
    "options",
    [
        {},
        {"rotary_pos_interleaved": True, "qkv_weight_interleaved": False},
        {"qk_norm_type": "RMSNorm"},
        {"qk_norm_type": "LayerNorm", "qk_norm_before_rope": True},
        {"qk_norm_type": "L2Normalization", "window_size": (5, 0)},
    ],
)
@each("hooked", [False, True])
def test_layers_decode_as_they_run_whole(device, layout, options, hooked):
    def make(number, layout):
        settings = LLAMA | NO_DROPOUT | options | {"attn_input_format": layout, "layer_number": number}
        return build(te.TransformerLayer, 48, 64, 4, dtype=FP32, device=device, **settings)

    layers, twins = [make(number, layout) for number in (1, 2)], [make(number, "bshd") for number in (1, 2)]
    for layer, twin in zip(layers, twins, strict=True):
        twin.load_state_dict(layer.state_dict())
        hook_parts(layer, None if hooked else ())
    angles = te.RotaryPositionEmbedding(8, interleaved="rotary_pos_interleaved" in options)(100).to(device)
    cache = te.InferenceParams(3, 100, 2, 12, FP32, **PAGED)

    def run(stack, x, **keywords):
        for layer in stack:
            x = layer(x, rotary_pos_emb=angles, **keywords)
        return x

    for (x,), output, _ in run_steps(
        cache,
        STEPS,
        layout,
        lambda count: [random((count, 48), FP32, device)],
        lambda x: run(layers, x, inference_params=cache, self_attn_mask_type="padding_causal"),
    ):
        torch.testing.assert_close(output, run(twins, x[None])[0, len(x) - len(output) :], rtol=0, atol=5e-5)


@pytest.mark.kernels
@each("dtype", [FP32, BF16])
@each("width,interleaved", [(32, False), (16, False), (32, True)])
def test_a_prompt_is_turned_at_its_positions(device, dtype, width, interleaved):
    q, k, v = (random((2, 150, heads, size), dtype, device) for heads, size in ((4, 32), (2, 32), (2, 48)))
    angles = {f"{side}_angles": random((200, 1, 1, width), FP32, device) for side in ("query", "key")}
    cache = {
        "cache.keys": torch.zeros(2, 200, 2, 32, dtype=dtype, device=device),
        "cache.values": torch.zeros(2, 200, 2, 48, dtype=dtype, device=device),
        "cache.spans": torch.tensor([(0, 150, 0), (30, 140, 0)], dtype=torch.int32, device=device),
        "cache.table": torch.tensor([[1], [0]], dtype=torch.int32, device=device),
    }
    inputs = {"q": q, "k": k, "v": v} | angles | cache
    (y,) = run_op("cached_attention", inputs, layout="bshd", window_right=0, rope_interleaved=int(interleaved))
    for line, (cached, count, _) in enumerate(cache["cache.spans"].tolist()):
        # The cache holds zeros for the tokens before these.
        whole = [pad(x[line, :count].cpu().double(), (0, 0, 0, 0, cached, 0)) for x in (q, k, v)]
        for number, table in enumerate(angles.values()):
            whole[number] = reference.rope(
                Arithmetic(dtype, "cpu"), whole[number][:, None], table, interleaved=interleaved
            )[:, 0]
        bound = max(2 * UNIT[dtype], 4e-6) * float(k.abs().max())
        stored = cache["cache.keys"][1 - line, : cached + count]
        torch.testing.assert_close(stored.cpu().double(), whole[1], rtol=0, atol=bound)
        torch.testing.assert_close(y[line, :count].cpu().double(), attention(*whole)[cached:], rtol=0, atol=2 * bound)
        assert not y[line, count:].any()


def stack_of(device, count):
    settings = LLAMA | NO_DROPOUT | {"attn_input_format": "bshd"}
    return [
        build(te.TransformerLayer, 48, 64, 4, dtype=FP32, device=device, layer_number=number + 1, **settings)
        for number in range(count)
    ]


@each("hooked", [False, True])
@each("shared", ["self_attention", "core_attention", "layer"])
def test_each_use_of_a_shared_attention_has_a_cache_of_its_own(device, shared, hooked):
    first, second = stack_of(device, 2)
    if shared == "layer":
        first = second
    elif shared == "self_attention":
        first.self_attention = second.self_attention
    else:
        first.self_attention.core_attention = second.self_attention.core_attention
    hook_parts(first, None if hooked else ())
    cache = te.InferenceParams(3, 100, 2, 12, FP32, **PAGED)

    def run(x, **keywords):
        for number, layer in enumerate((first, second), 1):
            layer.layer_number = number
            x = layer(x, **keywords)
        return x

    def twice(x):
        run(x, inference_params=cache)
        return run(x.clone(), inference_params=cache)

    for (x,), output, _ in run_steps(cache, STEPS, "bshd", lambda count: [random((count, 48), FP32, device)], twice):
        torch.testing.assert_close(output, run(x[None])[0, len(x) - len(output) :], rtol=0, atol=5e-5)


@each("hooked", [False, True])
@each("order", [(0, 0), (0, 1, 0), (0, 1, 1)])
@torch.no_grad()
def test_a_second_call_in_a_step_is_refused_and_leaves_the_cache(device, order, hooked):
    layers, x = stack_of(device, 2), random((1, 3, 48), FP32, device)
    for layer in layers:
        hook_parts(layer, None if hooked else ())
    (cache := te.InferenceParams(1, 8, 2, 12, FP32)).pre_step({0: 3})
    for place in order[:-1]:
        x.copy_(layers[place](x, inference_params=cache))
    before = cache.convert_paged_to_nonpaged(order[-1] + 1)
    with pytest.raises(ValueError, match=f"layer_number {order[-1] + 1} is called twice"):
        layers[order[-1]](x, inference_params=cache)
    assert_same(cache.convert_paged_to_nonpaged(order[-1] + 1), before)


@torch.no_grad()
def test_other_keys_under_one_number_are_refused(device):
    first, second = (te.MultiheadAttention(8, 1, qkv_format="bshd", device=device).eval() for _ in range(2))
    second.core_attention = first.core_attention
    cache, _, heads = small(device)
    cache.pre_step({0: 8, 1: 8})
    first(heads[:, :, 0], inference_params=cache)
    cache.step(2, heads, heads, "bshd")
    with pytest.raises(ValueError, match="called twice"):
        second(heads[:, :, 0], inference_params=cache)
    with pytest.raises(ValueError, match="called twice"):
        cache.step(2, heads, -heads, "bshd")


def small(device, dtype=FP32, **paging):
    cache = te.InferenceParams(2, 8, 1, 8, dtype, **paging)
    module = te.DotProductAttention(1, 8, qkv_format="bshd")
    return (
        cache,
        torch.no_grad()(lambda x: module(x, x, x, inference_params=cache)),
        random((2, 8, 1, 8), dtype, device),
    )


@each("step", [{0: 1, 1: 1, 2: 1}, {0: 5, 1: 1}, {0: 3, 1: 1}, {1: 1, 2: 7}, {0: -1}, {0: 1.5}])
def test_a_step_that_does_not_fit_changes_nothing(device, step):
    cache, attend, x = small(device, is_paged=True, page_size=2, total_num_pages=5)
    cache.pre_step({0: 4, 1: 3})
    attend(x[:, :4])
    with pytest.raises(ValueError, match=r"the cache is full|count of sequence"):
        cache.pre_step({key: count + 1 if key == 1 else count for key, count in step.items()})
    cache.pre_step({0: 1, 1: 1})
    y = attend(torch.stack([x[0, 4:5], x[1, 3:4]]))
    for line, length in enumerate((5, 4)):
        torch.testing.assert_close(y[line, 0].cpu(), attention(*[x[line, :length]] * 3)[-1].float())


def test_misuse_is_refused(device):
    cache, attend, x = small(device)
    with pytest.raises(ValueError, match="pre_step must be called first"):
        attend(x)
    cache.pre_step({0: 3, 1: 2})
    for wrong in (x[:1], x[:, :2], x.repeat(2, 1, 1, 1)):
        with pytest.raises(ValueError, match="as pre_step said"):
            attend(wrong)
    with pytest.raises(TypeError, match=r"cache\.keys must have dtype float16"):
        attend(x.half())
    with pytest.raises(ValueError, match="layer_number must be different for each layer"):
        te.DotProductAttention(1, 8, qkv_format="bshd")(x, x, x, inference_params=cache)
    layer = te.MultiheadAttention(8, 1, qkv_format="bshd", layer_number=2, device=device).eval()
    for keywords, message in [
        ({"attn_mask_type": "no_mask"}, "must be causal"),
        ({"core_attention_bias_type": "alibi"}, "ALiBi"),
        ({"rotary_pos_emb": torch.zeros(2, 1, 1, 8, device=device)}, "rotary_pos_emb must be 3 or longer"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message), torch.no_grad():
            layer(x[:, :, 0], inference_params=cache, **keywords)
    for paging in ({"is_paged": True}, {"page_size": 2}, {"is_paged": True, "page_size": 0}):
        with pytest.raises(ValueError, match="page_size"):
            small(device, **paging)


@pytest.mark.kernels
@each("layout", ["bshd", "sbhd", "thd"])
@each("page_size,size,window", [(None, 128, None), (16, 64, None), (24, 256, (150, 0)), (256, 40, None), (5, 64, None)])
def test_prompts_beside_single_tokens(device, layout, page_size, size, window):
    """Prompts come whole and in parts, and take pages that an earlier sequence has filled."""
    steps = [{"a": 333, "b": 128, "c": 3}, {"a": 1, "d": 130, "c": 200}, {"d": 140, "c": 0, "a": 127}]
    paging = {"is_paged": True, "page_size": page_size, "total_num_pages": 2000 // page_size} if page_size else {}
    options = {"window_size": window} if window else {}
    check_attention(device, BF16, layout, (4, 2), (size, size), steps, paging=paging, **options)


@pytest.mark.kernels
def test_a_prompt_that_lacks_a_page_touches_no_other(device):
    if device == "cpu":
        pytest.skip("the CPU raises")
    x = random((2, 150, 1, 8), BF16, device)
    inputs = dict.fromkeys("qkv", x) | {
        "cache.keys": torch.full((4, 80, 1, 8), torch.nan, dtype=BF16, device=device),
        "cache.values": torch.full((4, 80, 1, 8), torch.nan, dtype=BF16, device=device),
        "cache.spans": torch.tensor([(0, 150, 0)] * 2, dtype=torch.int32, device=device),
        "cache.table": torch.tensor([[3, 1], [0, 4]], dtype=torch.int32, device=device),
    }
    (y,) = run_op("cached_attention", inputs, layout="bshd", window_right=0)
    assert y[1, 80:].isnan().all()
    bound = 2 * UNIT[BF16] * float(x.abs().max())
    torch.testing.assert_close(y[0].cpu().double(), attention(*[x[0]] * 3), rtol=0, atol=bound)


@pytest.mark.kernels
@each("spans,page", [((7, 2, 0), 1), ((-1, 1, 0), 1), ((0, 3, 0), 1), ((0, 2, 0), 2), ((0, 2, 0), -1)])
def test_bad_lengths_and_pages_touch_no_other_sequence(device, spans, page):
    x = random((2, 2, 1, 8), FP32, device)
    inputs = dict.fromkeys("qkv", x) | {
        "cache.keys": torch.zeros(2, 8, 1, 8, device=device),
        "cache.values": torch.zeros(2, 8, 1, 8, device=device),
        "cache.spans": torch.tensor([(0, 2, 0), spans], dtype=torch.int32, device=device),
        "cache.table": torch.tensor([[0], [page]], dtype=torch.int32, device=device),
    }
    if device == "cpu":
        with pytest.raises(ValueError, match=r"cache\.(spans|table) must"):
            run_op("cached_attention", inputs, layout="bshd", window_right=0)
    else:
        (y,) = run_op("cached_attention", inputs, layout="bshd", window_right=0)
        assert y[1].isnan().all()
        torch.testing.assert_close(y[0].cpu(), attention(*[x[0]] * 3).float())
    assert not inputs["cache.keys"][1].any()


@each("dtype", [FP16, FP8])
def test_step_gives_the_cache_to_another_attention(device, dtype):
    cache = te.InferenceParams(2, 6, 2, 5, dtype, is_paged=True, page_size=2)
    k, v = (random((2, 4, 2, 5), FP16, device).round() for _ in range(2))
    cache.pre_step({7: 3, 8: 3})
    cache.step(1, k[:, :3], v[:, :3], "bshd")
    cache.pre_step({8: 1})
    assert cache.get_seqlens_pre_step().tolist() == [3]
    keys, values, of_queries, of_keys, *rest = cache.step(1, k[1, 3:], v[1, 3:], "thd")
    assert (of_queries.tolist(), of_keys.tolist(), rest) == ([0, 1], [0, 4], [6, "thd_2bshd"])
    assert_same([keys.half(), values.half()], [torch.nn.functional.pad(x[1:], (0, 0, 0, 0, 0, 2)) for x in (k, v)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_cuda_graph_serves_every_step():
    cache, attend, x = small("cuda", BF16, is_paged=True, page_size=2)
    cache.pre_step({0: 2, 1: 2})
    attend(x[:, :2])
    cache.pre_step({0: 0, 1: 0})
    given, graph = x[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = attend(given)
    for position in range(2, 8):
        lines = [0, 1] if position < 5 else [1]
        cache.pre_step(dict.fromkeys(lines, 1))
        given[: len(lines), 0] = x[lines, position]
        graph.replay()
        expected = torch.stack([attention(*[x[line, : position + 1]] * 3)[-1] for line in lines])
        torch.testing.assert_close(y[: len(lines), 0].cpu().double(), expected, rtol=0, atol=0.03)


@each("hooked", [False, True])
def test_a_cache_with_gradients_on_gives_the_same_and_raises_in_the_backward_pass(device, hooked):
    (layer,), x = stack_of(device, 1), random((1, 4, 48), FP32, device)
    hook_parts(layer, None if hooked else ())

    def decoded():
        cache = te.InferenceParams(1, 8, 2, 12, FP32)
        for tokens in x.split(3, 1):
            cache.pre_step({0: tokens.shape[1]})
            y = layer(tokens, inference_params=cache)
        return y.mul_(2)

    assert_same(y := decoded(), torch.no_grad()(decoded)())
    with pytest.raises(RuntimeError, match="KV cache has no gradient"):
        y.sum().backward()


@each("hooked", [False, True])
def test_a_gradient_for_the_inputs_of_an_earlier_step_is_not_skipped(device, hooked):
    (layer,), cache = stack_of(device, 1), te.InferenceParams(1, 8, 2, 12, FP32)
    hook_parts(layer.requires_grad_(False), None if hooked else ())

    def step(name, tokens):
        cache.pre_step({name: tokens.shape[1]})
        return layer(tokens, inference_params=cache)

    prompt, token = random((1, 3, 48), FP32, device).requires_grad_(), random((1, 1, 48), FP32, device)
    step("tuned", prompt)
    alive, y = weakref.ref(prompt), step("tuned", token)
    with pytest.raises(RuntimeError, match="KV cache has no gradient"):
        torch.autograd.grad(y.sum() + prompt.sum(), prompt, retain_graph=True)
    with pytest.raises(RuntimeError, match="KV cache has no gradient"):
        (y * torch.ones_like(y, requires_grad=True)).sum().backward()
    assert not step("plain", token).requires_grad
    del prompt, y
    # A GPU's autograd thread may still be dropping the failed pass's tasks when the error arrives here.
    torch.ones(1, device=device, requires_grad=True).exp().backward()
    gc.collect()  # the tracebacks hold them
    assert alive() is None


def test_the_keys_for_an_attention_of_ones_own_have_no_gradient(device):
    cache, heads = te.InferenceParams(1, 3, 2, 8, FP32), random((1, 3, 2, 8), FP32, device).requires_grad_()
    cache.pre_step({0: 3})
    for stored in cache.step(1, heads, heads, "bshd")[:2]:
        assert_same(stored.detach(), heads.detach())
        with pytest.raises(RuntimeError, match="KV cache has no gradient"):
            (stored * heads).sum().backward()
