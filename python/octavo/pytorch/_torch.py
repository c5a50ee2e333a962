"""Level 0: every use of PyTorch's private names. The tests in tests/python/bridge/ hold each to its meaning."""

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as _module_registry
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)
from torch.utils.checkpoint import (
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
    _CheckpointFrame,
    _StopRecomputationError,
)

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PLAIN = frozenset({Tensor, torch.nn.Parameter})

# Bound here, so that a name which PyTorch drops fails the import, and as aliases, which cost a call nothing.
pytree = _pytree
disable_dynamo = torch._compile._disable_dynamo
to_dlpack = torch._C._to_dlpack
RecomputationDone = _StopRecomputationError  # raised by the saving of the last tensor that a checkpoint needs
dispatch_modes = _get_current_dispatch_mode_stack
backward_task = torch._C._current_graph_task_id  # -1 outside a backward pass
is_any_autocast_enabled = torch._C._is_any_autocast_enabled  # `torch.autocast`, for any kind of device
queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback
version_of: Callable[[Tensor], int] = vars(torch._C.TensorBase)["_version"].__get__
base_of: Callable[[Tensor], Tensor | None] = vars(torch._C.TensorBase)["_base"].__get__
make_subclass = Tensor._make_subclass  # a tensor of another class on the same memory
make_wrapper_subclass = Tensor._make_wrapper_subclass  # a tensor of another class with no memory of its own
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as the gradients of `is_grads_batched` are
disabled_torch_function = torch._C._disabled_torch_function_impl  # leaves every call to `__torch_dispatch__`
storage_at = torch._C._construct_storage_from_data_pointer  # (address, device, bytes); it owns nothing
# These take (shape, strides, dtype), the first two as tuples, and go past the dispatcher, as compiled graphs do.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# What a module without overrides does with its own entries of a state dict.
save_module_state, load_module_state = torch.nn.Module._save_to_state_dict, torch.nn.Module._load_from_state_dict
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_clamp_max_ = torch._foreach_clamp_max_
FOREACH_COPY, TO_COPY = torch.ops.aten._foreach_copy_.default, torch.ops.aten._to_copy.default
TRACING_TENSORS = (FakeTensor, FunctionalTensor)  # what stands in for a plain tensor in an export
# The names under which wrappers register the module that they wrap.
COMPILED_CHILD, CHECKPOINTED_CHILD, FSDP1_CHILD = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
if torch.backends.cuda.is_built():
    raw_cuda_stream = torch._C._cuda_getCurrentRawStream
    current_gpu = torch._C._cuda_getDevice

_is_forward_ad_enabled = torch._C._is_fwd_grad_enabled
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_pop_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
_push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_infra_mode = torch._C._get_dispatch_mode
_INFRA_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_count_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing
_is_in_func_transform = torch._C._are_functorch_transforms_active
_BACKWARD_METHODS = [name for name in vars(BackwardCFunction) if name in ("apply", "apply_boxed")]


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    if type(tensor) in PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if type(tensor) not in PLAIN and is_dtensor(tensor) else tensor


def shaped_like(model: Tensor, shard: Tensor) -> Tensor:
    """A DTensor with this shard if `model` is one."""
    if not is_dtensor(model):
        return shard
    strides = torch.empty(model.shape, device="meta").stride()
    return type(model).from_local(shard, model.device_mesh, model.placements, shape=model.shape, stride=strides)


def is_in_flight(tensor: object) -> bool:
    """Whether it stands for the result of a collective that DTensor has begun, and has no memory of its own."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return type(tensor) is getattr(module, "AsyncCollectiveTensor", None)


def awaited(tensor: Any) -> Tensor:
    """That result, outside autograd. Any other tensor passes."""
    return cast("Tensor", tensor.trigger_wait().detach() if is_in_flight(tensor) else tensor)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that a symbolic size had when it was traced, or None if it depends on a tensor's values."""
    return size if isinstance(size, int) else cast("int | None", size.node.hint)


def apply_outside_transforms(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the preparations for `torch.func`, which are dear beside a small layer."""
    return cast("Callable[..., Any]", super(torch.autograd.Function, function).apply)  # type: ignore[misc]


_WITHOUT_MEMORY: list[type[Tensor]] = []


def refuse_as_data(kind: type[Tensor]) -> None:
    """Makes `x.data = y` raise if only y is of this class, which has no memory that x could point at."""
    _WITHOUT_MEMORY.append(kind)
    _guard_data()


@functools.cache
def _guard_data() -> torch.library.Library:
    """Only calls with a subclass or under a dispatch mode come here. It lasts as long as the result does."""
    op, library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        fits = all(isinstance(target, each) for each in _WITHOUT_MEMORY if isinstance(source, each))
        with torch._C.DisableTorchFunction():  # PyTorch asks this from C++, where no `__torch_function__` sees it
            return fits and bool(op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source))

    # That of an earlier import may be there.
    library.impl(op, is_compatible, "PythonTLSSnapshot", allow_override=True)  # type: ignore[no-untyped-call]
    return library


def awaits_gradient(node: Any) -> bool:
    """Whether the running backward pass wants what flows into this node. One with `inputs` leaves some out."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True


def rearm_gradient_hooks(leaf: Tensor) -> None:
    """After `swap_tensors`, which leaves them on the object but not on the tensor behind it, where autograd looks."""
    if leaf._backward_hooks is not None:
        leaf._backward_hooks = leaf._backward_hooks
    if leaf._post_accumulate_grad_hooks is not None:
        leaf._post_accumulate_grad_hooks = leaf._post_accumulate_grad_hooks


def gradient_hooks(tensor: Tensor) -> Mapping[int, object]:
    """Those of `register_hook`, for a tensor that has had one. The table shows later ones too."""
    return tensor._backward_hooks or {}


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and isinstance(tensor, FakeTensor)


def is_intercepted() -> bool:
    """Whether anything watches or transforms PyTorch's operations. If not, none of the next five applies."""
    return bool(
        _count_dispatch_modes()
        or _is_jit_tracing()
        or _is_in_func_transform()
        or forward_ad._current_level >= 0
        or (_count_function_modes() and _is_key_included(_PRE_DISPATCH))
    )


def is_building_graph() -> bool:
    """Whether this runs under `make_fx`, `torch.export` or fake tensors."""
    return _is_key_included(_PRE_DISPATCH) or any(_infra_mode(key) is not None for key in _INFRA_MODES)


def is_differentiating_or_batching() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is on. Dynamo can trace this."""
    return _is_in_func_transform() or forward_ad._current_level >= 0


def may_break_graph() -> bool:
    """While Dynamo traces: whether a graph break is allowed, as it is unless `fullgraph` or an export forbids it."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or getattr(tracer, "error_on_graph_break", False))


# Dynamo then calls it instead of tracing it. `torch.compiler.assume_constant_result` would import Dynamo.
vars(may_break_graph)["_dynamo_marked_constant"] = True


def active_transform(tensors: Sequence[object]) -> str | None:
    """The name of what needs to see every operation on these tensors, other than autograd and a graph's builder."""
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _is_in_func_transform():
        return "a torch.func transform"
    if forward_ad._current_level >= 0 and _is_forward_ad_enabled():
        plain = [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in plain):
            return "forward-mode AD"
    return None


@contextlib.contextmanager
def outside_selective_checkpoint() -> Iterator[None]:
    """Hides operations from a selective checkpoint, which wants the same ones in both of its passes."""
    with contextlib.ExitStack() as stack:
        while isinstance(_get_current_dispatch_mode(), _CachingTorchDispatchMode | _CachedTorchDispatchMode):
            stack.enter_context(_pop_mode_temporarily())
        yield


def inside_function() -> bool:
    """Whether this is the forward of an autograd.Function. Unlike `no_grad`, that also switches tangents off."""
    return not _is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def running_checkpoints() -> list[Any]:
    """The frame of each non-reentrant checkpoint and the `ctx` of each autograd.Function whose forward is running."""
    found = [] if _top_hooks(True) is None else _checkpoint_frames()
    if _is_forward_ad_enabled() or torch.is_inference_mode_enabled():
        return found
    return found + _function_contexts(sys._getframe())


def _function_contexts(frame: FrameType | None) -> list[Any]:
    found = []
    while frame is not None:
        code = frame.f_code
        # Reading a frame's locals keeps them alive, so those of modules are left alone.
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if is_function_context(first) and first not in found:
                found.append(first)
        frame = frame.f_back
    return found


def is_awaited_by_a_checkpoint() -> bool:
    """Whether another thread waits inside a checkpoint's function, as it does for work that it gave to this one."""
    for frame in sys._current_frames().values():
        if frame.f_globals.get("__name__", "").startswith(("threading", "concurrent.futures")):
            modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
            if _CheckpointFrame.__module__ in modules or any(map(reruns_a_function, _function_contexts(frame))):
                return True
    return False


def _checkpoint_frames() -> list[Any]:
    """Each is in the closure of a saved-tensor hook. PyTorch shows only the top of the stack of those."""
    stack = []
    while (hooks := _top_hooks(True)) is not None:
        stack.append(hooks)
        _pop_hooks()
    for hooks in reversed(stack):
        _push_hooks(*hooks)
    own = [pack for pack, _ in stack if getattr(pack, "__module__", None) == _CheckpointFrame.__module__]
    held = [cell.cell_contents for pack in own for cell in pack.__closure__ or ()]
    return [each for each in held if isinstance(each, _CheckpointFrame)]


def is_function_context(owner: object) -> bool:
    return isinstance(owner, BackwardCFunction)


def reruns_a_function(ctx: Any) -> bool:
    """Whether it is a reentrant checkpoint: PyTorch's, or one of those modelled on it, as in Megatron-Core."""
    return hasattr(ctx, "run_function")


def hides_grad_mode(ctx: Any) -> bool:
    """Whether this running forward will have a backward pass, and is not a compiled graph, which knows its mode."""
    compiled = ctx._forward_cls.__module__.startswith(("torch._functorch", "torch._library"))
    return not compiled and bool(ctx.next_functions)


def wrap_recomputation(owner: Any, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Puts the backward of a `ctx`, or the second pass of a checkpoint's frame, inside `context()`."""

    def wrapped(find: Callable[[], Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with context():
                return find()(*args, **kwargs)

        return run

    if is_function_context(owner):
        for name in _BACKWARD_METHODS:  # weakly, since a cycle would keep the saved tensors alive
            setattr(owner, name, wrapped(weakref.WeakMethod(getattr(owner, name))))
    else:
        recompute = owner.recompute_fn
        owner.recompute_fn = wrapped(lambda: recompute)


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether hooks of its own run in its forward or its backward pass."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def call_hooks(module: torch.nn.Module) -> tuple[Mapping[int, object], ...]:
    """The live tables of those hooks."""
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def only_forward_hooks(module: torch.nn.Module) -> list[Any] | None:
    """The hooks that get its output. None if it has a hook of another kind too."""
    others = module._forward_pre_hooks or module._backward_pre_hooks or module._backward_hooks
    return None if others else list(module._forward_hooks.values())


def global_hooks() -> tuple[Mapping[int, object], ...]:
    """The live tables of the hooks that run around every module."""
    return (
        _module_registry._global_forward_pre_hooks,
        _module_registry._global_forward_hooks,
        _module_registry._global_backward_pre_hooks,
        _module_registry._global_backward_hooks,
    )


def has_foreign_global_hooks() -> bool:
    """PyTorch's own, as of its FLOP counter, and Octavo's only watch."""
    for hooks in global_hooks():
        for hook in hooks.values() if hooks else ():
            if not (getattr(hook, "__module__", None) or "").startswith(("torch.", "octavo.")):
                return True
    return False


def function_modes() -> list[object]:
    """The `TorchFunctionMode`s that are on, outermost first."""
    return [torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack())]


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    """Lets a tracer's caller compute with real tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def writes_to(tensor: Tensor) -> int:
    """How often it was written in place. Inference tensors do not count, and give 0."""
    return 0 if tensor.is_inference() else version_of(tensor)


def op_name(op: Any) -> str:
    """Without its namespace and overload."""
    return str(op._opname)


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that an operator's schema says it writes."""
    arguments = enumerate(op._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info is not None and each.alias_info.is_write]


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of those that are not its children's. It has None for one that was registered as absent."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def call_around(module: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Puts every call of this one module, with its hooks, inside `context()`."""
    weak, call = weakref.ref(module), torch.nn.Module._call_impl

    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return call(weak(), *args, **kwargs)  # type: ignore[arg-type]

    vars(module)["_call_impl"] = run


def is_replica(module: torch.nn.Module) -> bool:
    """Whether it is one of the copies that `DataParallel` makes for a call."""
    return bool(vars(module).get("_is_replica"))


def is_inside_ddp() -> bool:
    """Whether the forward pass of a `DistributedDataParallel` is running."""
    return DistributedDataParallel._active_ddp_module is not None


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether either kind of FSDP has taken its parameters."""
    return "_is_fsdp_managed_module" in vars(module)


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """Of a new tensor that nothing else reads. It is no view, on which an in-place op would drop FSDP2's hook."""
    same: Tensor = torch.ops.aten._unsafe_view(result, shape)
    return same


def fsdp1_ignores(wrapper: Any, parameter: object) -> bool:
    return parameter in wrapper._ignored_params


def data_parallel_groups(wrapper: Any) -> list[Any]:
    """The process groups of a DDP or an FSDP1. Hybrid sharding has a second."""
    return [group for group in (wrapper.process_group, vars(wrapper).get("_inter_node_pg")) if group is not None]


def fsdp2_records() -> Iterator[Any]:
    """FSDP2's record of each parameter that it manages, with its `sharded_param`."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    for reference in list(states.values()):
        state = reference()
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]:
            yield from getattr(group, "fsdp_params", ())


def fsdp2_record_of(gathered: Tensor) -> Any:
    """That of the parameter that it gathered into this tensor, or None."""
    return next((record for record in fsdp2_records() if getattr(record, "_unsharded_param", None) is gathered), None)


def fsdp2_record_in_the_making() -> Any:
    """That of the parameter which the running `fully_shard` has just cut, or None outside one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "FSDPParam._init_sharded_param":
            return frame.f_locals["self"]
    return None


def fsdp2_cuts_rows(record: Any) -> bool:
    """Whether its shards are rows of the whole parameter, on the device: no tensor parallelism, and no offloading."""
    by_rows = record.sharded_param.placements[-1].is_shard(0)
    return bool(by_rows and not record.is_dtensor and not record.offload_to_cpu)


def fsdp2_takes_own_gather(record: Any) -> bool:
    """Whether a shard with `fsdp_pre_all_gather` can still take the place of its own."""
    keeps_a_part = record.post_forward_mesh_info not in (None, record.mesh_info)  # reshard_after_forward is a number
    return fsdp2_cuts_rows(record) and not keeps_a_part and not getattr(record, "all_gather_outputs", None)


def replace_fsdp2_shard(record: Any, shard: Tensor) -> None:
    """The parameter stays the same object, and its earlier values are freed."""
    record.sharded_param._local_tensor, record._sharded_param_data = shard, shard.view(-1)


def _state_dict_api() -> Any:
    from torch.distributed.checkpoint import state_dict  # importing it takes a second

    return state_dict


def wrap_model_state_loading(wrap: Callable[[Any], Any]) -> None:
    """Replaces the function (model, state_dict, info) with which `set_model_state_dict` loads."""
    api = _state_dict_api()
    api._load_model_state_dict = wrap(api._load_model_state_dict)


def wrap_state_gathering(wrap: Callable[[Any], Any]) -> None:
    """Replaces the function (state_dict, info) with which `get_model_state_dict` makes full or offloaded copies."""
    api = _state_dict_api()
    api._maybe_full_or_cpu_state_dict = wrap(api._maybe_full_or_cpu_state_dict)


def wrap_saving_in_a_process(wrap: Callable[[Any], Any]) -> None:
    """Replaces the method (self, state_dict, *, planner, ...) that hands an `async_save` to another process."""
    from torch.distributed.checkpoint._async_process_executor import _AsyncCheckpointProcess

    _AsyncCheckpointProcess.save = wrap(_AsyncCheckpointProcess.save)  # type: ignore[method-assign]


def wrap_norm_for_clipping(wrap: Callable[[Any], Any]) -> None:
    """Replaces the function (gradients, norm_type, error_if_nonfinite, ...) that gives `clip_grad_norm_` its norm."""
    clipping = torch.nn.utils.clip_grad
    clipping._get_total_norm = wrap(clipping._get_total_norm)


def unwrapped_names(model: torch.nn.Module, path: str) -> set[str]:
    """The keys that `get_model_state_dict` has for an attribute's path, which leave wrappers out."""
    return set(_state_dict_api()._get_fqns(model, path))


def extra_state_placeholder() -> object:
    """What `set_model_state_dict` passes for an `_extra_state` that the state dict lacks."""
    return _state_dict_api()._EXTRA_STATE()


def is_extra_state_placeholder(value: object) -> bool:
    return type(value).__name__ == "_EXTRA_STATE"


@contextlib.contextmanager
def without_gradient_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Inside it, what `register_hook` has put on these tensors does not run."""
    tables = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in tables:
            hooks.update(entries)
