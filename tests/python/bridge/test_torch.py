"""What Octavo takes each of PyTorch's private names to mean."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint as stock
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import octavo.pytorch as te
from octavo.pytorch import _torch
from support.checks import assert_same, each


def ones():
    return torch.ones(3, requires_grad=True)


def noting(seen, probe):
    """A differentiable function that appends what `probe` gives to `seen`."""
    return lambda x: (seen.append(probe()), x.sin())[1]


def test_pytree():
    leaves, structure = _torch.pytree.tree_flatten({"a": [1, (2, 3)]})
    assert leaves == [1, 2, 3]
    assert _torch.pytree.tree_unflatten([4, 5, 6], structure) == {"a": [4, (5, 6)]}


def test_disable_dynamo():
    outside = _torch.disable_dynamo(lambda x: x + torch.compiler.is_dynamo_compiling())
    call = torch.compile(lambda x: outside(x + 2 * torch.compiler.is_dynamo_compiling()), backend="eager")
    assert call(torch.zeros(())) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_may_break_graph(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + int(_torch.may_break_graph()), backend="eager", fullgraph=fullgraph)
    assert compiled(torch.zeros(())) == (not fullgraph)


def test_apply_outside_transforms():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 3 * x)
        backward = staticmethod(lambda _, dy: 5 * dy)

    y = _torch.apply_outside_transforms(Triple)(x := ones())
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([3] * 3, [5] * 3)


def test_refuse_as_data_leaves_other_subclasses_alone():
    with FakeTensorMode():
        x = torch.ones(3)
        x.data = torch.ones(4)
    assert x.shape == (4,)


def test_a_modules_own_state_is_saved_and_loaded():
    source, target, state = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3), {}
    _torch.save_module_state(source, state, "part.", False)
    _torch.load_module_state(target, state, "part.", {}, True, [], [], [])
    assert list(state) == ["part.weight", "part.bias"]
    assert_same(dict(target.state_dict()), dict(source.state_dict()))


def test_refuse_as_data_shows_other_subclasses_no_new_operation():
    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments, **options):
            raise NotImplementedError(function)

        __torch_dispatch__ = __torch_function__

    x = ones()
    x.data = torch.zeros(2).as_subclass(Strict)
    assert x.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_refuse_as_data_can_be_repeated_by_another_import():
    with te.quantized_model_init():
        weight = te.Linear(16, 16, device="cpu").weight.data
    _guard = _torch._guard_data.__wrapped__()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        ones().data = weight


def test_rearm_gradient_hooks():
    x, seen = ones(), []
    x.register_hook(lambda gradient: 2 * gradient)
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.tolist()))
    torch.utils.swap_tensors(x, ones())
    for _ in range(2):
        _torch.rearm_gradient_hooks(x)
    x.sum().backward()
    assert seen == [[2, 2, 2]]


def test_gradient_hooks():
    x = ones()
    x.register_hook(print)
    hooks = _torch.gradient_hooks(x)
    with x.register_hook(repr):
        assert list(hooks.values()) == [print, repr]
    assert list(hooks.values()) == [print]


def test_is_batched():
    x, seen = ones(), []
    (y := 2 * x).register_hook(lambda gradient: seen.append(_torch.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(3), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(3))
    assert seen == [True, False]


def test_is_replica():
    module = torch.nn.Linear(2, 3)
    assert _torch.is_replica(module._replicate_for_data_parallel()) and not _torch.is_replica(module)


def test_to_dlpack_shares_memory():
    x = torch.ones(3)
    assert torch.from_dlpack(_torch.to_dlpack(x)).data_ptr() == x.data_ptr()


def test_each_backward_pass_has_a_task_and_ends_with_its_callbacks():
    tasks, gradients = [], []
    for _ in range(2):
        x = ones()
        y = 2 * x
        y.register_hook(lambda _: tasks.append(_torch.backward_task()))
        y.register_hook(lambda _, x=x: _torch.queue_after_backward(lambda: gradients.append(x.grad)))
        y.sum().backward()
    assert _torch.backward_task() == -1
    assert len({-1, *tasks}) == 3
    assert_same(gradients, [torch.full((3,), 2.0)] * 2)


@each("run", [torch.autograd.grad, lambda y, inputs: y.backward(inputs=inputs)])
def test_a_backward_pass_awaits_the_gradients_of_its_inputs_alone(run):
    x, other, seen = ones(), ones(), []
    y = x * other
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.extend(map(_torch.awaits_gradient, [*nodes, None])))
    run(y.sum(), [x])
    assert seen == [True, False, False]


def test_a_view_has_a_base_whose_version_it_moves():
    x = torch.ones(3)
    before = _torch.version_of(x)
    assert _torch.base_of(x) is None
    assert _torch.base_of(x[1:].add_(1)) is x
    assert _torch.version_of(x) > before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_raw_cuda_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch.raw_cuda_stream(stream.device.index) == stream.cuda_stream


def test_is_any_autocast_enabled(device):
    assert not _torch.is_any_autocast_enabled()
    with torch.autocast(device):
        assert _torch.is_any_autocast_enabled()


@each("shape", [(), (3,), (2, 0, 3), (2, 1, 3)])
@each("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_quick_allocations_are_those_of_empty(device, shape, mode):
    def facts(x):
        return type(x), x.device, x.dtype, x.shape, x.stride(), x.is_inference(), x.untyped_storage().nbytes()

    with mode():
        expected = torch.empty(shape, dtype=torch.bfloat16, device=device)
        empty = _torch.empty_on_cpu if device == "cpu" else _torch.empty_on_current_gpu
        made = empty(shape, expected.stride(), torch.bfloat16)
    assert facts(made) == facts(expected) and made.untyped_storage().resizable()
    assert device == "cpu" or _torch.current_gpu() == made.device.index


def test_size_hint():
    seen = []
    make_fx(lambda x: (seen.append(x.shape[0]), x + 1)[1], tracing_mode="symbolic")(torch.ones(5))
    assert isinstance(seen[0], torch.SymInt)
    assert (_torch.size_hint(seen[0]), _torch.size_hint(3)) == (5, 3)


def test_is_fake():
    assert _torch.is_fake(FakeTensorMode().from_tensor(ones()))
    assert not _torch.is_fake(ones())


def inside(context):
    def run(function, x):
        with context():
            function(torch.ones(3))

    return run


def with_tangent(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


# Whether it intercepts, builds a graph, and differentiates or batches, and the name of its transform.
INTERCEPTORS = {
    "nothing": (inside(contextlib.nullcontext), (False, False, False, None)),
    "device": (inside(lambda: torch.device("cpu")), (False, False, False, None)),
    "counter": (inside(lambda: FlopCounterMode(display=False)), (True, False, False, None)),
    "fake": (inside(FakeTensorMode), (True, True, False, None)),
    "make_fx": (lambda f, x: make_fx(f)(x), (True, True, False, None)),
    "pre_dispatch": (lambda f, x: make_fx(f, pre_dispatch=True)(x), (True, True, False, None)),
    "vmap": (lambda f, x: torch.func.vmap(f)(x), (True, False, True, "a torch.func transform")),
    "dual_level": (inside(forward_ad.dual_level), (True, False, True, None)),
    "tangent": (with_tangent, (True, False, True, "forward-mode AD")),
}
if hasattr(torch.jit, "trace"):
    INTERCEPTORS["jit"] = lambda f, x: torch.jit.trace(f, x, check_trace=False), (True, False, False, "torch.jit.trace")


@pytest.mark.filterwarnings("ignore")
@each("name", INTERCEPTORS)
def test_what_intercepts_operations(name):
    (run, expected), seen = INTERCEPTORS[name], []

    def function(x):
        flags = _torch.is_intercepted(), _torch.is_building_graph(), _torch.is_differentiating_or_batching()
        seen.append((*flags, _torch.active_transform([x])))
        return x + 1

    run(function, torch.ones(3))
    assert seen == [expected]


def test_a_selective_checkpoint_misses_what_runs_outside_it():
    seen = []

    def policy(context, op, *args, **kwargs):
        seen.append(op)
        return stock.CheckpointPolicy.PREFER_RECOMPUTE

    def function(x):
        with _torch.outside_selective_checkpoint():
            x = x.cos()
        return x.sin()

    contexts = functools.partial(stock.create_selective_checkpoint_contexts, policy)
    stock.checkpoint(function, ones(), use_reentrant=False, context_fn=contexts).sum().backward()
    assert set(seen) == {torch.ops.aten.sin.default}


def test_inside_function():
    seen = []
    function = noting(seen, _torch.inside_function)
    stock.checkpoint(function, ones(), use_reentrant=True)
    for context in torch.no_grad, torch.inference_mode:
        with context():
            function(ones())
    assert seen == [True, False, False]


def test_running_checkpoints_are_found_through_other_hooks_which_stay():
    seen, packed = [], []

    def middle(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (packed.append(1), x.detach())[1], torch.detach):
            return stock.checkpoint(noting(seen, _torch.running_checkpoints), x, use_reentrant=True)

    y = stock.checkpoint(lambda x: stock.checkpoint(middle, x, use_reentrant=False), ones(), use_reentrant=False)
    ((inner, outer, ctx),) = seen
    assert inner is not outer
    assert [_torch.is_function_context(owner) for owner in (inner, outer, ctx)] == [False, False, True]
    assert ctx is y.grad_fn
    assert _torch.reruns_a_function(ctx)
    assert packed == [1]
    assert _torch.running_checkpoints() == []


@each("enabled", [True, False])
def test_a_function_hides_the_grad_mode_of_its_caller(enabled):
    seen = []
    function = noting(seen, lambda: [_torch.hides_grad_mode(ctx) for ctx in _torch.running_checkpoints()])
    with torch.set_grad_enabled(enabled):
        stock.checkpoint(function, ones(), use_reentrant=True)
    assert seen == [[enabled]]


@each("reentrant", [True, False])
def test_a_wrapped_recomputation_runs_in_its_context(reentrant):
    events = []

    @contextlib.contextmanager
    def context():
        events.append("enter")
        try:
            yield
        finally:
            events.append("exit")

    def function(x):
        events.append("call")
        for owner in _torch.running_checkpoints():
            _torch.wrap_recomputation(owner, context)
        return x.sin()

    stock.checkpoint(function, ones(), use_reentrant=reentrant).sum().backward()
    assert events == ["call", "enter", "call", "exit"]


@each("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_has_call_hooks(kind):
    module = torch.nn.Identity()
    tables = _torch.call_hooks(module)
    with getattr(module, f"register_{kind}_hook")(print):
        assert _torch.has_call_hooks(module)
        assert _torch.only_forward_hooks(module) == ([print] if kind == "forward" else None)
        assert any(tables)
    assert not _torch.has_call_hooks(module)
    assert not any(tables)


def test_the_tables_of_children_and_buffers_are_live():
    module, child, buffer = torch.nn.Module(), torch.nn.Identity(), torch.ones(1)
    children, buffers = _torch.own_children(module), _torch.own_buffers(module)
    module.child = child
    module.register_buffer("buffer", buffer)
    assert (children, buffers) == ({"child": child}, {"buffer": buffer})


@each("use_reentrant", [True, False])
def test_a_thread_that_a_checkpoint_waits_for(use_reentrant):
    seen = []

    def wait(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(noting(seen, _torch.is_awaited_by_a_checkpoint), x).result()

    stock.checkpoint(wait, ones(), use_reentrant=use_reentrant)
    wait(ones())
    assert seen == [True, False]


def test_the_shard_of_a_dtensor(tmp_path):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shard = torch.ones(2, 3)
        whole = DTensor.from_local(shard, DeviceMesh("cpu", [0]), [Shard(0)])
        assert (_torch.is_dtensor(whole), _torch.is_dtensor(shard)) == (True, False)
        assert _torch.local(whole).data_ptr() == _torch.local(shard).data_ptr() == shard.data_ptr()
        assert_same(_torch.shaped_like(whole, 2 * shard).full_tensor(), 2 * shard)
    finally:
        torch.distributed.destroy_process_group()


def test_gradient_hooks_are_suspended_and_come_back():
    x = torch.ones((), requires_grad=True)
    handle = x.register_hook(lambda gradient: 3 * gradient)
    with _torch.without_gradient_hooks([x, x, torch.ones(())]):
        assert torch.autograd.grad(2 * x, x)[0] == 2
    assert torch.autograd.grad(2 * x, x)[0] == 6
    handle.remove()
    assert torch.autograd.grad(2 * x, x)[0] == 2


def test_reshaped_gives_no_view_and_makes_no_copy():
    x = torch.ones(6, requires_grad=True)
    result = x * 2
    y = _torch.reshaped(result, (2, 3))
    assert y.shape == (2, 3) and y._base is None and y.data_ptr() == result.data_ptr()
    y.mul_(3).sum().backward()
    assert x.grad.tolist() == [6] * 6
