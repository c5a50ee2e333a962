"""A layer that repeats a prepared call must do what one does that has never been called, whatever has changed."""

import contextlib
import copy
import functools
import gc
import random as chance
import weakref
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo import _core
from octavo.pytorch import ops
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.delayed_wgrad import DelayedWgrads
from octavo.pytorch._call import main_grad, run
from octavo.pytorch._layers.masks import HostCheck
from octavo.pytorch._layers.norm import NormedModule
from octavo.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling
from support.checks import (
    FP32,
    RECIPES,
    assert_same,
    build,
    each,
    each_recipe,
    leaf,
    quantized,
    random,
    randomize,
)
from support.mutations import Case, mutations

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")

WIDTH, LENGTH, BATCH = 16, 6, 2
LAYERS = {
    "linear": (te.Linear, (WIDTH, WIDTH), {"parameters_split": ("a", "b")}),
    "norm-linear": (te.LayerNormLinear, (WIDTH, WIDTH), {"bias": False, "return_layernorm_output": True}),
    "mlp": (te.LayerNormMLP, (WIDTH, WIDTH), {"activation": "clamped_swiglu"}),
    "attention": (te.MultiheadAttention, (WIDTH, 2), {"qk_norm_type": "RMSNorm", "softmax_type": "learnable"}),
    "core": (te.DotProductAttention, (2, 8), {"attention_dropout": 0.25, "softmax_type": "learnable"}),
    "layer": (te.TransformerLayer, (WIDTH, WIDTH, 2), {"activation": "swiglu", "fuse_qkv_params": True}),
    "decoder": (te.TransformerLayer, (WIDTH, WIDTH, 2), {"layer_type": "decoder", "bias": False}),
    "norm": (te.LayerNorm, (WIDTH,), {}),
    "experts": (te.GroupedLinear, (2, WIDTH, WIDTH), {}),
    "ops": (ops.Sequential, (), {}),
}
TRAINER = {"fuse_wgrad_accumulation": True, "return_bias": True}  # as Megatron-Core builds its layers
# With each one's `is_first_microbatch`, and whether its weights are stored in FP8.
MICROBATCHES = {
    "first linear": (te.Linear, (WIDTH, WIDTH), TRAINER, True, False),
    "later linear": (te.Linear, (WIDTH, WIDTH), {"parameters_split": ("a", "b"), "return_bias": True}, False, False),
    "stored norm-linear": (te.LayerNormLinear, (WIDTH, WIDTH), TRAINER, False, True),
    "stored mlp": (te.LayerNormMLP, (WIDTH, WIDTH), {"return_bias": True}, None, True),
    "later attention": (te.MultiheadAttention, (WIDTH, 2), {**TRAINER, "fuse_qkv_params": True}, False, False),
    "first experts": (te.GroupedLinear, (2, WIDTH, WIDTH), {"fuse_wgrad_accumulation": True}, True, False),
    "later experts": (te.GroupedLinear, (2, WIDTH, WIDTH), {"bias": False}, False, False),
    "later stacks": (te.GroupedMLP, (2, WIDTH, WIDTH), {"fuse_wgrad_accumulation": True}, False, False),
}
each_layer = each("name", [*LAYERS, *MICROBATCHES])


def case_of(name, recipe, device):
    kind, sizes, options, first, stored = MICROBATCHES.get(name) or (*LAYERS[name], None, False)
    if name == "ops":
        parts = ops.RMSNorm(WIDTH), ops.Linear(WIDTH, 2 * WIDTH), ops.SwiGLU(), ops.Quantize(), ops.Linear(WIDTH, WIDTH)
        chain = ops.Sequential(*parts, ops.Dropout(0.25)).to(device)
        return Case(randomize(chain), {"input": leaf((LENGTH, BATCH, WIDTH), FP32, device)}, copy.copy(RECIPES[recipe]))
    if name == "core":
        heads = {f"{side}_layer": leaf((LENGTH, BATCH, 2, 8), FP32, device) for side in ("query", "key", "value")}
        return Case(randomize(kind(*sizes, **options).to(device)), heads, copy.copy(RECIPES[recipe]))
    attends = kind in (te.MultiheadAttention, te.TransformerLayer)
    first_argument = "hidden_states" if attends else "input" if name == "norm" else "inp"
    arguments = {first_argument: leaf((LENGTH, BATCH, WIDTH), FP32, device)}
    if kind in (te.GroupedLinear, te.GroupedMLP):
        arguments = {"inp": leaf((LENGTH, WIDTH), FP32, device), "m_splits": [2, LENGTH - 2]}
    if attends:
        arguments["rotary_pos_emb"] = random((LENGTH, 1, 1, 8), FP32, device)
    if name == "decoder":
        arguments["encoder_output"] = leaf((LENGTH, BATCH, WIDTH), FP32, device)
        arguments["enc_dec_attn_mask"] = torch.arange(LENGTH, device=device).expand(BATCH, 1, 1, LENGTH) > 3
    if first is not None:
        arguments["is_first_microbatch"] = first
    with te.quantized_model_init(stored):
        layer = build(kind, *sizes, dtype=FP32, device=device, **options)
    for weight in layer.parameters() if options.get("fuse_wgrad_accumulation") else ():
        weight.main_grad = torch.empty(weight.shape, device=device)
    return Case(layer, arguments, copy.copy(RECIPES[recipe]))


@pytest.fixture
def described(monkeypatch, device):
    """The labels of the calls that were described. The CPU's check of a GPU's mask is none of them."""
    seen, run_eagerly = [], run.run_eagerly

    def noting(request, *rest):
        if request.device.type == device:
            seen.append(request.label)
        return run_eagerly(request, *rest)

    monkeypatch.setattr(run, "run_eagerly", noting)
    return seen


@pytest.fixture
def plans(monkeypatch):
    """The options of each plan that has run forward, and its ports."""
    seen, options, plan, forward = [], {}, _core.plan, native.Plan.forward

    def noted(op, text, *rest):
        made = plan(op, text, *rest)
        options[made] = text
        return made

    def noting(self, inputs):
        seen.append((options.get(self._handle), self.ports))
        return forward(self, inputs)

    monkeypatch.setattr(native, "_plans", {})
    monkeypatch.setattr(_core, "plan", noted)
    monkeypatch.setattr(native.Plan, "forward", noting)
    return seen


def states_of(layer):
    return [state for part in layer.modules() for state in getattr(part, "_scaling", ())]


def step(case, layer, plans):
    """All that a step gives or changes: what compares with `==`, and tensors."""

    def call():
        with quantized(case.recipe), contextlib.ExitStack() as stack:
            for mode in case.modes:
                stack.enter_context(mode())
            return layer(**case.arguments)

    tensors = [*layer.parameters(), *case.arguments.values()]
    leaves = [x for x in tensors if isinstance(x, torch.Tensor) and x.is_leaf]
    for x in leaves:
        x.grad = None
        vars(x).pop(main_grad._WRITER, None)
        vars(x).update({key: False for key in vars(x) if key == "grad_added_to_main_grad"})
    sums = [x.main_grad.data.fill_(1) for x in leaves if getattr(x, "main_grad", None) is not None]
    plans.clear()
    torch.manual_seed(1)
    try:
        results = case.around(call)
        outcome, outputs = type(results), [y for y in tree_leaves(results) if y is not None]
        if losses := [y.float().square().sum() for y in outputs if y.requires_grad]:
            sum(losses).backward(retain_graph=True)
    except Exception as error:
        outcome, outputs = (type(error), str(error).replace(repr(layer), "")), []
    for part in layer.modules():  # they hold the graph, and a quantized weight in a graph cannot be parametrized
        getattr(part, "_delayed_wgrads", DelayedWgrads()).pending.clear()
    scales = [state.tensor for state in states_of(layer)]
    # A call that raises may do so before or after it has drawn its seed.
    draw = torch.rand(2, device=case.device) if isinstance(outcome, type) else None
    gradients = [x.grad for x in leaves if isinstance(outcome, type)]  # a backward pass that fails leaves any of them
    added = [getattr(x, "grad_added_to_main_grad", None) for x in leaves]
    facts = outcome, list(plans), [(type(y), y.requires_grad) for y in outputs], added
    sums = [x.clone() for x in sums if not x.is_meta]
    return facts, [[y.detach().float() for y in outputs], gradients, sums, scales, draw]


def twin_of(layer):
    """A copy that has never been called. It shares the parameters, since copies would have other strides."""
    twin = copy.deepcopy(layer, {id(x): x for x in layer.parameters()})
    for own, other in zip(states_of(layer), states_of(twin), strict=True):
        other.cached_weight = copy.deepcopy(own.cached_weight)
    return twin


def assert_like_new(case, plans, label):
    expected_facts, expected = step(case, twin_of(case.layer), plans)
    facts, tensors = step(case, case.layer, plans)
    assert facts == expected_facts, label
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")


def prepare(case, plans, described):
    for _ in range(3 + isinstance(case.layer, ops.Sequential)):  # whose first call finds its outline
        described.clear()
        (outcome, *_), _ = step(case, case.layer, plans)
        assert outcome in (torch.Tensor, tuple)
        if not described:
            return
    pytest.fail("the third call was described")


@each_layer
def test_each_change_is_seen(device, name, plans, described):
    case = case_of(
        name, "delayed" if name in ("linear", "layer", "later linear", "first experts") else "current", device
    )
    for label, change in mutations(case):
        if name != "decoder" or "inter_attention" in label or "enc" in label:
            prepare(case, plans, described)
            with change():
                assert_like_new(case, plans, label)


@each_layer
@each("seed", range(2))
def test_random_changes_are_seen(device, name, seed, plans):
    """Changes pile up and are taken back, and each state lasts long enough to be prepared."""
    draw, case = chance.Random(f"{name} {seed}"), case_of(name, ["current", "delayed"][seed], device)
    groups = {}
    for label, change in mutations(case):
        groups.setdefault(":" in label, []).append((label, change))
    active = []
    try:
        for _ in range(25):
            while len(active) > draw.randrange(3):
                active.pop()[1].close()
            label, change = draw.choice(groups[draw.random() < 0.5])
            active.append((label, stack := contextlib.ExitStack()))
            with contextlib.suppress(RuntimeError, TypeError, ValueError, AttributeError):  # it meets an earlier one
                stack.enter_context(change())
            for _ in range(3):
                assert_like_new(case, plans, [label for label, _ in active])
    finally:
        for _, stack in reversed(active):
            stack.close()


@each_layer
@each_recipe
@each("mode", [torch.enable_grad, torch.no_grad])
def test_a_repeated_call_is_not_described(device, name, recipe, mode, plans, described):
    case = case_of(name, recipe, device)
    step(case, case.layer, plans)  # which makes the delayed scales
    case.modes.append(mode)
    prepare(case, plans, described)
    # A new input, an equal recipe and the parameters that FSDP swaps in change no structure.
    given = {key: x for key, x in case.arguments.items() if isinstance(x, torch.Tensor)}
    case.arguments |= {key: x.detach().flip(0).requires_grad_(x.requires_grad) for key, x in given.items()}
    case.recipe = copy.deepcopy(case.recipe)
    for part in case.layer.modules():
        for key, x in part._parameters.items():
            new = part._parameters[key] = torch.nn.Parameter(x.detach().clone().mul_(2))
            if hasattr(x, "main_grad"):
                new.main_grad = x.main_grad.clone()
    assert_like_new(case, plans, name)
    assert len(described) == 1  # the twin's


@each("name", MICROBATCHES)
@each("recipe", ["current", "delayed"])
@each("pipelined", [False, True])
@each("reentrant", [None, False, True])
def test_microbatches_train_as_described_ones_do(device, name, recipe, pipelined, reentrant, described):
    """The weights move unseen between microbatches and between the passes, and each step begins with new copies."""
    case = case_of(name, recipe, device)
    (key, x), *rest = case.arguments.items()

    def train(layer, before_call):
        def call(x, first):
            before_call()
            with quantized(case.recipe):
                return tree_leaves(layer(**{key: x, **dict(rest), "is_first_microbatch": first}))[0].sin()

        torch.manual_seed(1)
        weights, found = [weight for weight in layer.parameters() if weight.dim() > 1], []
        unseen = [] if name.startswith("stored") else weights  # a write to codes is always counted
        for weight in weights if getattr(layer, "fuse_wgrad_accumulation", name == "later attention") else ():
            weight.main_grad = torch.ones(weight.shape, device=device)
        for _ in range(4):
            pending = []
            for number in range(3):
                own = (x.detach() * (number + 1)).requires_grad_()
                if reentrant is not None:
                    y = checkpoint(call, own, number == 0, use_reentrant=reentrant)
                else:
                    y = call(own, number == 0)
                pending.append(y.sum())
                found += y.detach(), own
                if not pipelined:
                    pending.pop().backward()
                for weight in unseen if number else ():  # the second reuses copies whose scale has moved on
                    weight.data.mul_(-1.25)
            for loss in pending:
                loss.backward()
        sums = [getattr(weight, "main_grad", None) for weight in weights]
        tensors = [*found, *(each.grad for each in (*found[1::2], *layer.parameters())), *sums]
        return tensors, [state.tensor for state in states_of(layer)]

    twin = copy.deepcopy(case.layer)
    expected = train(twin, twin._caller.prepared.clear)
    always = len(described)
    assert_same(train(case.layer, lambda: None), expected)
    assert len(described) - always <= 6  # the first two calls with either flag, and a recomputation of each


def test_a_backward_pass_for_the_input_alone_leaves_the_experts_main_grad(device, described):
    layer = build(te.GroupedLinear, 2, WIDTH, WIDTH, dtype=FP32, device=device, fuse_wgrad_accumulation=True)
    x, weights = torch.ones(4, WIDTH, device=device, requires_grad=True), [layer.weight0, layer.weight1]
    for _ in range(4):
        for weight in weights:
            weight.main_grad = torch.zeros_like(weight)
        loss = layer(x, [1, 3]).sum()
        torch.autograd.grad(loss, [x], retain_graph=True)
        loss.backward(inputs=[x], retain_graph=True)
        loss.backward(inputs=weights)
        assert [weight.main_grad.unique().tolist() for weight in weights] == [[1], [3]]
    assert len(described) == 2


def test_an_expert_that_gets_other_data_between_the_passes(device):
    layer = te.GroupedLinear(2, WIDTH, WIDTH, device=device)
    for _ in range(4):
        x = torch.ones(4, WIDTH, device=device, requires_grad=True)
        layer.weight1.data = torch.ones_like(layer.weight1)
        loss = layer(x, [0, 4]).sum()
        layer.weight1.data = torch.zeros_like(layer.weight1)
        loss.backward()
        assert x.grad.unique().tolist() == [WIDTH]


@each("holder", [lambda: torch.tensor(1e-5), lambda: np.array(1e-5)])
def test_a_number_that_changes_in_place(device, holder, plans):
    case = case_of("mlp", "current", device)
    case.layer.eps = holder()
    for _ in range(4):
        assert_like_new(case, plans, "eps")
        case.layer.eps *= 30


@each("member", ["property", "__getattribute__"])
def test_a_subclass_that_computes_an_attribute(device, member, plans):
    eps = [1e-5]
    members = {
        "property": {"eps": property(lambda _: eps[0], lambda *_: None)},
        "__getattribute__": {
            member: lambda self, name: eps[0] if name == "eps" else object.__getattribute__(self, name)
        },
    }
    case = case_of("mlp", "current", device)
    case.layer.__class__ = type("Subclass", (te.LayerNormMLP,), members[member])
    for _ in range(4):
        assert_like_new(case, plans, member)
        eps[0] *= 30


@pytest.mark.parametrize("value", [0.5, property(lambda _: 0.5)], ids=["number", "property"])
def test_an_attribute_of_a_subclass_that_is_replaced(device, value, plans, described):
    case = case_of("mlp", "current", device)
    case.layer.__class__ = type("Subclass", (te.LayerNormMLP,), {"eps": vars(case.layer).pop("eps")})
    prepare(case, plans, described)
    type(case.layer).eps = value
    assert_like_new(case, plans, "eps")


@each("where", ["its class", "a base", "the object", "a mock", "a property"])
def test_a_replaced_private_method_runs_on_every_call(device, where, plans, described, monkeypatch):
    case, eps, stock = case_of("mlp", "current", device), [0.5], NormedModule._describe_norm
    prepare(case, plans, described)

    @functools.wraps(stock)
    def patched(layer, *arguments):
        return stock(layer, *arguments)._replace(eps=eps[0])

    bound = functools.partial(patched, case.layer)
    owner, name, value = {
        "its class": (te.LayerNormMLP, "_describe_norm", patched),
        "a base": (NormedModule, "_describe_norm", patched),
        "the object": (case.layer, "_describe_norm", bound),
        "a mock": (NormedModule, "_describe_norm", mock.Mock(side_effect=bound)),
        "a property": (NormedModule, "eps", property(lambda _: eps[0])),
    }[where]
    monkeypatch.setattr(owner, name, value, raising=False)
    for _ in range(4):
        step(case, case.layer, plans)
        assert f"eps={eps[0]} " in plans[0][0]
        eps[0] *= 2


def test_a_cast_that_fits_a_call_only_while_nothing_is_quantized(device):
    chain, x = ops.Sequential(ops.RMSNorm(WIDTH), ops.Quantize()).to(device), random((4, WIDTH), FP32, device)
    for _ in range(4):
        chain(x)
    with quantized("current"):
        assert isinstance(chain(x), te.QuantizedTensor)


def test_a_patched_lookup_of_parameters(device, plans, described, monkeypatch):
    case, look_up = case_of("mlp", "current", device), torch.nn.Module.__getattr__
    prepare(case, plans, described)
    monkeypatch.setattr(torch.nn.Module, "__getattr__", lambda module, name: 2 * look_up(module, name))
    assert_like_new(case, plans, "doubled")


def test_a_subclass_with_attributes_of_its_own_is_prepared(device, plans, described):
    class Subclass(te.Linear):
        kind = "own"

        def forward(self, inp):
            return super().forward(inp).tanh()

    case = Case(Subclass(WIDTH, WIDTH, device=device), {"inp": leaf((4, WIDTH), FP32, device)}, RECIPES["current"])
    case.layer.config, case.layer.sizes = object(), {"tokens": [4, 8], "shape": torch.Size([4])}
    prepare(case, plans, described)


def test_untied_parameters_are_told_apart(device, plans, described):
    case = case_of("mlp", "current", device)
    own, case.layer.layer_norm_bias = case.layer.layer_norm_bias, case.layer.layer_norm_weight
    prepare(case, plans, described)
    case.layer.layer_norm_bias = own
    assert_like_new(case, plans, "untied")


def test_a_custom_recipe_is_asked_on_every_call(device, plans):
    formats = [te.DType.kFloat8E4M3]
    case = case_of("linear", "plain", device)
    case.recipe = CustomRecipe(qfactory=lambda role: te.Float8CurrentScalingQuantizer(formats[0], device=device))
    for _ in range(3):
        step(case, case.layer, plans)
    formats[0] = te.DType.kFloat8E5M2
    assert_like_new(case, plans, "another format")


def test_a_validation_after_the_scales_were_forgotten(device, plans, described):
    case = case_of("mlp", "delayed", device)
    step(case, case.layer, plans)
    case.modes.append(torch.no_grad)
    prepare(case, plans, described)
    case.layer.reset_parameters()
    assert_like_new(case, plans, "no scales")


def test_a_refused_input_on_the_meta_device_leaves_the_scales(device, plans):
    case = case_of("mlp", "delayed", device)
    step(case, case.layer, plans)
    before = case.layer.get_extra_state()
    with quantized("delayed"), pytest.raises(ValueError, match="x must be a dense tensor"):
        case.layer(torch.empty(4, WIDTH, device="meta"))
    assert_same(case.layer.get_extra_state(), before)


@each_layer
def test_a_prepared_call_keeps_nothing_alive(device, name, plans, described):
    case = case_of(name, "delayed", device)
    prepare(case, plans, described)
    tensors = [*case.layer.parameters(), *(x for x in case.arguments.values() if isinstance(x, torch.Tensor))]
    watched = [
        weakref.ref(each)
        for each in (*case.layer.modules(), *tensors, *tree_leaves([vars(x) for x in tensors]))
        if isinstance(each, torch.Tensor | torch.nn.Module)
    ]
    del tensors
    caller = case.layer._caller
    gc.collect()
    gc.disable()
    try:
        del case
        assert caller.prepared and not any(reference() is not None for reference in watched)
    finally:
        gc.enable()


def test_the_host_checks_the_masks_of_prepared_calls(device, plans, described, monkeypatch):
    checked = []
    monkeypatch.setattr(HostCheck, "run", lambda check, mask, *_: checked.append((check, mask)))
    case = case_of("decoder", "current", device)
    prepare(case, plans, described)
    mask = case.arguments["enc_dec_attn_mask"] = case.arguments["enc_dec_attn_mask"].flip(-1)
    step(case, case.layer, plans)
    assert not described and checked[-1][0] is case.layer._cross_core._host_check and checked[-1][1] is mask


def test_a_layer_that_settles_is_prepared_again(device, described):
    layer, x = te.Linear(4, 4, device=device), random((2, 4), FP32, device)
    for layer.steps in range(40):
        layer(x)
    for _ in range(64):
        described.clear()
        layer(x)
    assert not described


def test_what_is_prepared_is_bounded(device):
    layer, x = te.Linear(4, 4, device=device), random((100, 4), FP32, device)
    for rows in range(100):
        layer(x[:rows]), layer(x[:rows])
    assert [len(prepared.plans) <= 32 for prepared in layer._caller.prepared.values()] == [True]
    for layer.steps in range(100):
        layer(x), layer(x), layer(x)
    assert len(layer._caller.prepared) <= 8


def test_structures_tell_all_values_apart():
    values = [None, False, True, 0, 1, 0.0, -0.0, 1.0, "", "a", "é", (), [], {}, set(), (1, 2), [1, 2], {1: 2}]
    values += [
        ((), ()),
        (((),),),
        ("a", "b"),
        ("ab", ""),
        {"a": {}, "b": 1},
        {"a": {"b": 1}},
        object(),
        np.int8(1),
        {1},
    ]
    values += [torch.Size([1, 2]), torch.Size([1, 3])]
    assert len({_core.flatten(value, torch.nn.Module)[0] for value in values}) == len(values)
    assert _core.flatten(OrderedDict(a=[int("1000")]), torch.nn.Module) == _core.flatten({"a": [1000]}, torch.nn.Module)


def test_a_tree_that_is_large_or_endless_has_no_structure():
    endless = []
    endless.append(endless)
    for tree in endless, [0] * 10**5, [object() for _ in range(2000)], "a" * 2**16, "\ud800", 2**64:
        assert _core.flatten(tree, torch.nn.Module) is None


def test_a_recipe_with_the_last_ones_fields_has_its_own_functions(device):
    """Its update calls them with that recipe, and so must not get the other."""
    seen = []

    def scales(amax, scale, largest, recipe):
        seen.append(recipe)
        return largest / amax

    layer = te.Linear(WIDTH, WIDTH, device=device)
    for recipe in [DelayedScaling(scaling_factor_compute_algo=scales) for _ in range(2)]:
        with te.autocast(recipe=recipe):
            layer(random((4, WIDTH), FP32, device))
        assert seen[-1] is recipe


def test_a_recipe_that_follows_a_sound_one_is_checked():
    Float8CurrentScaling()
    with pytest.raises(ValueError, match="backward_override"):
        Float8CurrentScaling(backward_override="none")


def test_a_compiled_function_can_make_a_delayed_recipe(device):
    layer, x = te.Linear(WIDTH, WIDTH, device=device), random((4, WIDTH), FP32, device)

    def call(x):
        with te.autocast(recipe=DelayedScaling(margin=1)):
            return layer(x)

    with torch.no_grad():
        assert_same(torch.compile(call, backend="eager", fullgraph=True)(x), call(x))
