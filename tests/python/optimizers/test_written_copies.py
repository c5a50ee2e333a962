"""Optimizers write the copies of weights that layers keep. A run has the same bits as one in which the layers cast."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo.pytorch as te
from octavo import recipe as recipes
from octavo.pytorch._optimizers import weight_copies
from octavo.pytorch.optimizers import FusedAdam, FusedSGD, Muon
from support.checks import BF16, FP16, FP32, assert_same, build, each
from support.mixtures import WHOLE_BLOCKS, mixture
from support.models import language_model

RECIPES = {
    "current": recipes.Float8CurrentScaling(),
    "delayed": recipes.DelayedScaling(amax_history_len=2, margin=1),
    "block": recipes.Float8BlockScaling(),
}
each_recipe = each("recipe", RECIPES)
each_mode = each("mode", ["microbatches", "cast_weights"])


def muon(params, splits=None, **options):
    params = list(params)
    others = {"params": [p for p in params if p.ndim < 2], "algorithm": "adamw"}
    return Muon([{"params": [p for p in params if p.ndim >= 2], "splits": splits}, others], ns_steps=1, **options)


OPTIMIZERS = {
    "adam": FusedAdam,
    "remainders": partial(FusedAdam, master_weights=True, store_param_remainders=True, exp_avg_dtype=BF16),
    "muon": muon,
    "sgd": partial(FusedSGD, momentum=0.9, master_weights=True),
}


def states_of(model):
    return [state for module in model.modules() for state in getattr(module, "_scaling", ())]


def kept_by(model):
    return [state.cached_weight for state in states_of(model)]


def has_written(model):
    return [kept is not None and kept.uses == 0 for kept in kept_by(model)]


class Chain(torch.nn.Module):
    """Its second weight has two parts, and its last has sides that are no multiples of 128."""

    def __init__(self, device, dtype=BF16):
        super().__init__()
        self.first = build(te.Linear, 128, 256, dtype=dtype, device=device)
        self.split = build(te.Linear, 256, 256, dtype=dtype, device=device, parameters_split=("a", "b"))
        self.odd = build(te.Linear, 256, 48, dtype=dtype, device=device)

    def forward(self, x, first=None):
        return self.odd(self.split(self.first(x, first), first), first)


class Experts(torch.nn.Module):
    """Separate weights, and then two stacks. One expert gets no rows."""

    def __init__(self, device):
        super().__init__()
        self.separate = build(te.GroupedLinear, 3, 128, 256, dtype=BF16, device=device)
        self.stacked = build(te.GroupedMLP, 3, 256, 128, dtype=BF16, device=device)

    def forward(self, x, first=None):
        return self.stacked(self.separate(x, [9, 0, 7], first), [9, 0, 7], first)


class Run:
    """In the mode `cast_weights` no call has `is_first_microbatch`."""

    def __init__(self, model, recipe, mode, writes, optimizer=FusedAdam, wrap=None):
        self.model, self.mode, self.writes, self.wrap = copy.deepcopy(model), mode, writes, wrap
        self.recipe = RECIPES.get(recipe, recipe) if isinstance(recipe, str) else recipe
        self.optimizer = optimizer(self.model.parameters(), lr=0.02, cast_weights=writes and mode == "cast_weights")
        self.seen, self.generator = [], torch.Generator().manual_seed(1)

    def forward(self, first=True):
        like = next(self.model.parameters())
        x = torch.randn(16, 128, generator=self.generator).to(like).requires_grad_()
        call = partial(self.model, first=first if self.mode == "microbatches" else None)
        with te.autocast(recipe=self.recipe):
            y = call(x) if self.wrap is None else self.wrap(call, x)
        self.seen.append(y.detach())
        return x, y

    def backward(self, x, y):
        y.float().square().mean().backward()
        self.seen.append(x.grad)

    def passes(self, count=1):
        for number in range(count):
            self.backward(*self.forward(number == 0))

    def step(self):
        with pytest.MonkeyPatch.context() as patch:
            if not self.writes:
                patch.setattr(weight_copies, "keepers", {})
            self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=3, microbatches=1):
        for _ in range(steps):
            self.passes(microbatches)
            self.step()

    def results(self):
        scales = [state.tensor for state in states_of(self.model) if state.tensor is not None]
        return self.seen, list(self.model.parameters()), self.optimizer.state_dict()["state"], scales


def compare(model, recipe, mode, script, **options):
    """Gives the run whose optimizer writes copies."""
    plain, writing = (Run(model, recipe, mode, writes, **options) for writes in (False, True))
    script(plain), script(writing)
    assert_same(writing.results(), plain.results())
    assert not any(has_written(plain.model))
    return writing


@each_mode
@each_recipe
@each("optimizer", OPTIMIZERS)
@each("microbatches", [1, 2])
def test_a_run_has_the_same_bits(device, mode, recipe, optimizer, microbatches):
    script = partial(Run.train, steps=6, microbatches=microbatches)
    run = compare(Chain(device), recipe, mode, script, optimizer=OPTIMIZERS[optimizer])
    assert has_written(run.model) == [True, True, False]


@each_mode
@each_recipe
@each("dtype", [FP32, FP16])
def test_other_dtypes(device, mode, recipe, dtype):
    optimizer = partial(FusedAdam, master_weights=dtype is FP16)
    run = compare(Chain(device, dtype), recipe, mode, Run.train, optimizer=optimizer)
    assert has_written(run.model) == [True, True, False]


@each_mode
@each_recipe
@each("optimizer", ["adam", "muon"])
@each("steps", [2, 6])  # after which a call is described, and prepared
def test_the_next_call_casts_nothing(device, mode, recipe, optimizer, steps):
    """Any cast would repair copies that have been cleared."""
    run = Run(Chain(device), recipe, mode, True, OPTIMIZERS[optimizer])
    run.train(steps)
    for copy_ in "rowwise", "columnwise":
        kept_by(run.model)[1].copies.inputs[copy_].data.view(torch.uint8).zero_()
    run.passes()
    y, dx = run.seen[-2:]
    assert_same(y, y[:1].expand_as(y))  # it comes from biases alone
    assert not dx.any()


def write_one_value(run):
    run.model.split.b_weight.data[77, 5] += 1


def lower_the_amax(run):
    run.model.first.weight.data.mul_(0.25)


def transpose_in_place(run):
    run.model.split.a_weight.data = run.model.split.a_weight.data.view(256, 128).T


def load_the_model(run):
    saved = copy.deepcopy(run.model.state_dict())
    run.train(1)
    run.model.load_state_dict(saved)


def load_the_optimizer(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def move_the_scales(run):
    for state in states_of(run.model):
        if state.tensor is not None:
            state.tensor[0].mul_(0.75)


def forget_the_scales(run):
    for state in states_of(run.model):
        if state.tensor is not None:
            state.tensor.zero_()


def validate(run):
    with torch.no_grad():
        run.forward()


def begin_without_a_first_microbatch(run):
    run.backward(*run.forward(False))


def change_the_recipe(run):
    is_delayed = isinstance(run.recipe, recipes.DelayedScaling)
    run.recipe = recipes.Float8CurrentScaling() if is_delayed else recipes.DelayedScaling()


def leave_out_a_part(run):
    run.passes()
    run.model.split.b_weight.grad = None
    run.step()


def step_twice(run):
    run.passes()
    gradients = [p.grad.clone() for p in run.model.parameters()]
    run.step()
    for param, gradient in zip(run.model.parameters(), gradients, strict=True):
        param.grad = gradient
    run.step()


def clip(run):
    run.passes()
    torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
    run.step()


def misalign_a_gradient(run):
    run.passes()
    weight = run.model.first.weight
    weight.grad = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight.grad)
    run.step()


def step_in_inference_mode(run):
    run.passes()
    with torch.inference_mode():
        run.step()


def interleave_passes(run):
    pending = [run.forward(first) for first in (True, False, False)]
    for each_pass in pending:
        run.backward(*each_pass)


EVENTS = [
    *(write_one_value, lower_the_amax, transpose_in_place, load_the_model, load_the_optimizer, move_the_scales),
    *(forget_the_scales, validate, begin_without_a_first_microbatch, change_the_recipe, leave_out_a_part, step_twice),
    *(clip, misalign_a_gradient, step_in_inference_mode, interleave_passes),
]


@each_mode
@each_recipe
@each("event", EVENTS)
def test_whatever_happens_between_steps_is_seen(device, mode, recipe, event):
    def script(run):
        run.train(4)
        event(run)
        run.train(2)

    run = compare(Chain(device), recipe, mode, script)
    assert has_written(run.model)[0]


def write_to_experts(run):
    run.model.separate.weight2.data.mul_(0.25)
    run.model.stacked.fc1_weight.data[2, 7, 5] += 4


def move_one_scale(run):
    for state in states_of(run.model):
        if state.tensor is not None:
            state.tensor[0, -2] *= 0.75


@each_mode
@each_recipe
@each("optimizer", ["adam", "muon"])
@each("event", [write_to_experts, move_one_scale, forget_the_scales, interleave_passes])
def test_experts(device, mode, recipe, optimizer, event):
    def script(run):
        run.train(4)
        event(run)
        run.train(2)

    run = compare(Experts(device), recipe, mode, script, optimizer=OPTIMIZERS[optimizer])
    assert has_written(run.model) == [True] * 3


@each_mode
@each("backward", ["high_precision", "dequantized"])
def test_experts_with_an_unquantized_backward_pass(device, mode, backward):
    run = compare(Experts(device), recipes.Float8CurrentScaling(backward_override=backward), mode, Run.train)
    assert has_written(run.model) == [True] * 3


@each_mode
@each_recipe
@each("place", [0, 1])
def test_the_next_call_casts_no_expert(device, mode, recipe, place):
    run = Run(Experts(device), recipe, mode, True)
    run.train(5)
    kept_by(run.model)[place].copies.inputs["columnwise"].data.view(torch.uint8).zero_()
    run.passes()
    assert not run.seen[-1].any()


@each_mode
def test_copies_of_delayed_scales_do_not_serve_current_scaling(device, mode):
    """The two recipes have the same quantizer."""

    def script(run):
        run.train()
        run.recipe = recipes.Float8CurrentScaling()
        run.passes()
        run.recipe = recipes.DelayedScaling()
        run.passes()
        run.recipe = recipes.Float8CurrentScaling()
        run.backward(*run.forward(False))
        with te.autocast(recipe=run.recipe):
            x = torch.ones(16, 128, dtype=BF16, device=device)
            first = False if mode == "microbatches" else None
            assert_same(run.model(x, first), copy.deepcopy(run.model)(x))

    compare(Chain(device), recipes.DelayedScaling(), mode, script)


@each_mode
@each_recipe
@pytest.mark.parametrize("optimizer", [partial(FusedAdam, capturable=True), muon], ids=["adam", "muon"])
def test_a_step_that_the_device_skips(device, mode, recipe, optimizer):
    def script(run):
        for found_inf in 0, 0, 1, 0, 1, 1, 0:
            run.optimizer.found_inf = torch.full((1,), found_inf, dtype=FP32, device=device)
            run.optimizer.grad_scale = torch.full((1,), 4.0, device=device)
            run.train(1)

    run = compare(Chain(device), recipe, mode, script, optimizer=optimizer)
    assert has_written(run.model)[0]


@each_recipe
def test_a_pending_backward_pass_keeps_the_old_copies(device, recipe):
    model = Chain(device)
    model.odd = build(te.Linear, 256, 128, dtype=BF16, device=device)

    def script(run):
        run.train()
        run.passes()
        pending = run.forward(False)
        run.step()
        run.passes()
        run.backward(*pending)
        run.step()

    assert all(has_written(compare(model, recipe, "microbatches", script).model))


@each_mode
@each_recipe
@each("reentrant", [False, True])
def test_checkpoints(device, mode, recipe, reentrant):
    script, wrap = partial(Run.train, steps=6, microbatches=2), partial(checkpoint, use_reentrant=reentrant)
    run = compare(Chain(device), recipe, mode, script, wrap=wrap)
    assert has_written(run.model)[0] == (mode == "microbatches" or not reentrant)


@each_recipe
@each("steps", [1, 5])  # after which it is described, and prepared
def test_a_recomputation_keeps_copies_if_its_first_pass_did(device, recipe, steps):
    def script(run):
        run.train(steps)
        pending = run.forward()
        load_the_optimizer(run)
        run.backward(*pending)
        run.step()

    compare(Chain(device), recipe, "cast_weights", script, wrap=partial(checkpoint, use_reentrant=False))


@each_mode
@each_recipe
def test_tied_weights(device, mode, recipe):
    model = Chain(device)
    model.odd = build(te.Linear, 256, 128, dtype=BF16, device=device)
    model.odd.weight = model.split.b_weight
    run = compare(model, recipe, mode, partial(Run.train, steps=5))
    assert sum(has_written(run.model)) == 2


def two_groups(params, **options):
    params = list(params)
    return FusedAdam([{"params": params[:3]}, {"params": params[3:]}], **options)


@each_mode
@pytest.mark.parametrize(
    ("recipe", "optimizer", "written"),
    [
        (recipes.Float8RowScaling(), FusedAdam, False),
        (recipes.MXFP8BlockScaling(), FusedAdam, False),
        (recipes.Float8BlockScaling(w_block_scaling_dim=1), FusedAdam, False),
        (recipes.Float8CurrentScaling(backward_override="high_precision"), FusedAdam, False),
        ("current", partial(FusedAdam, exp_avg_dtype=torch.uint8), False),
        ("current", partial(muon, splits=(64, 64)), False),
        ("current", two_groups, True),
    ],
)
def test_elsewhere_the_layer_casts_and_the_option_keeps_nothing(device, mode, recipe, optimizer, written):
    model = Chain(device)
    model.odd = build(te.Linear, 256, 128, dtype=BF16, device=device).requires_grad_(False)
    run = compare(model, recipe, mode, Run.train, optimizer=optimizer)
    assert has_written(run.model) == [written, False, False]
    if mode == "cast_weights":
        assert kept_by(run.model)[written:] == [None] * (3 - written)


def test_by_default_nothing_more_is_kept(device):
    run = Run(Chain(device), "current", "cast_weights", False)
    run.writes = True
    run.train()
    assert kept_by(run.model) == [None] * 3


def test_old_copies_go_before_new_ones_come_and_unused_ones_go_for_good(device, monkeypatch):
    run = Run(Chain(device), "block", "microbatches", True)
    run.passes()
    old, write = weakref.ref(kept_by(run.model)[0].copies.inputs["rowwise"]), weight_copies._write
    alive = []
    monkeypatch.setattr(weight_copies, "_write", lambda *given: (alive.append(old() is not None), write(*given)))
    run.step()
    assert alive == [False]
    run.mode = None
    run.train(1)
    assert kept_by(run.model)[:2] == [None] * 2


def test_the_option_lasts_as_long_as_its_optimizer(device):
    run = Run(Chain(device), "current", "cast_weights", True)
    run.train(6)
    run.optimizer = None
    gc.collect()
    run.passes()
    assert kept_by(run.model) == [None] * 3


def train_converted(original, recipe, optimizer, cast_weights, checkpointed=False):
    """Gives the parameters, and how many layers got their copies written."""
    model = te.convert(copy.deepcopy(original), RECIPES[recipe], head=True)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    stepper = OPTIMIZERS[optimizer](model.parameters(), lr=0.01, cast_weights=cast_weights)
    ids = torch.arange(24, device=model.device).view(2, 12)
    for _ in range(4):
        model(ids, labels=ids).loss.backward()
        stepper.step()
        stepper.zero_grad()
    return list(model.parameters()), sum(has_written(model))


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


@each_recipe
@each("optimizer", ["adam", "muon"])
@each("checkpointed", [False, True])
def test_a_converted_model(device, recipe, optimizer, checkpointed, deterministic):
    original = language_model("llama", device, BF16).train()
    original.resize_token_embeddings(128, mean_resizing=False)  # so that the head is of whole tiles too
    plain, (params, written) = (train_converted(original, recipe, optimizer, on, checkpointed) for on in (False, True))
    assert_same(params, plain[0])
    assert written == (8 if optimizer == "adam" else 6)  # Muon updates Q apart from K and V


@each_recipe
@pytest.mark.parametrize(("family", "stacks"), [("qwen3_moe", 4), ("gpt_oss", 0)])  # the second's are transposed
def test_converted_experts(device, recipe, family, stacks, deterministic):
    original = mixture(family, device, **WHOLE_BLOCKS).to(BF16)
    plain, (params, written) = (train_converted(original, recipe, "adam", on) for on in (False, True))
    assert_same(params, plain[0])
    assert written == (0 if recipe == "delayed" else stacks)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")
@each_mode
@each_recipe
def test_a_captured_step_between_eager_ones(mode, recipe):
    def script(run):
        run.train()
        run.passes()
        gradients, graph = [param.grad for param in run.model.parameters()], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run.optimizer.step()
        run.optimizer.zero_grad()
        for _ in range(2):
            graph.replay()
            run.train(2)
            graph.replay()
        run.passes()
        del graph, gradients

    compare(Chain("cuda"), recipe, mode, script, optimizer=partial(FusedAdam, capturable=True))
