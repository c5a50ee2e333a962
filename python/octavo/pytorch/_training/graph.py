"""Captures the forward and the backward pass of modules in CUDA graphs.

A graph holds the layers' kernels, but not the update of delayed scales. A replay schedules that as an eager call does,
for the end of `autocast` and of the backward pass, so graphed and eager calls mix freely.
"""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.settings import Settings
from octavo.pytorch import _torch
from octavo.pytorch._call import main_grad
from octavo.pytorch._call.function import without_derivative
from octavo.pytorch._quantization import autocast
from octavo.pytorch._quantization.scaling import Generation, ScalingState, Updates, updates_after_backward
from octavo.pytorch._torch import pytree
from octavo.pytorch._training import rng
from octavo.pytorch._training.captured_module import CapturedModule, SelfReplaying
from octavo.recipe import Recipe

_OWNER = "make_graphed_callables"

_turns = itertools.count()  # numbers the captures
_sharing: weakref.WeakValueDictionary[Any, weakref.WeakSet["_Graphed"]] = weakref.WeakValueDictionary()  # by pool


class _Capturer:
    """A stream and a memory pool to capture on."""

    def __init__(self, device: torch.device, pool: Any) -> None:
        _checks.require(device.type == "cuda", _OWNER, "the sample tensors' device", "a GPU", str(device))
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if pool is None else pool
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        """Gives the function that replays what is run inside."""
        graph = torch.cuda.CUDAGraph()
        for generator in rng.tracked_generators():
            if generator.device == self._device:
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            yield graph.replay


class _Withheld(Updates):
    """Updates that never run. It notes each state's tensor, and with `undo` puts its values back later."""

    def __init__(self, undo: contextlib.ExitStack | None = None) -> None:
        super().__init__()
        self._undo = undo
        self.tensors: dict[ScalingState, Tensor] = {}

    def add(self, state: ScalingState, settings: Settings) -> None:
        assert state.tensor is not None
        if self._undo and state not in self.tensors:
            _restore_later(self._undo, state.tensor)
        self.tensors[state] = state.tensor
        super().add(state, settings)

    def take_from_backward(self, gradient: Tensor) -> None:
        """A hook on the outputs. It runs before any layer, so its callback comes before that of the updates."""

        def take() -> None:
            for state, settings in updates._pending.items():
                self.add(state, settings)
            updates._pending.clear()

        _torch.queue_after_backward(take)
        updates = updates_after_backward()

    def schedule(self, updates: Updates) -> None:
        """Before a replay. A state that was given a new tensor since the capture moves back into the old."""
        for state, settings in self._pending.items():
            captured = self.tensors[state]
            assert settings.history is not None
            state.for_training(settings.history, captured.device)
            if state.tensor is not captured:
                assert state.tensor is not None
                state.assign(captured.copy_(state.tensor), state.targets)
            updates.add(state, settings)


def _restore_later(undo: contextlib.ExitStack, tensor: Tensor) -> None:
    undo.callback(tensor.data.copy_, tensor.data.clone())


class _MainGrads:
    """The weights of `fuse_wgrad_accumulation`. A graph always adds to their `main_grad`, so overwriting clears it."""

    def __init__(self, module: nn.Module) -> None:
        parts = [part for part in module.modules() if getattr(part, "fuse_wgrad_accumulation", False)]
        weights = [weight for part in parts for weight in part.parameters(recurse=False) if weight.dim() > 1]
        self.weights: list[Any] = [w for w in weights if w.requires_grad and getattr(w, "main_grad", None) is not None]
        self._addresses = [weight.main_grad.data_ptr() for weight in self.weights]

    def prepare_capture(self, undo: contextlib.ExitStack) -> None:
        for weight in self.weights:
            _restore_later(undo, weight.main_grad)
            for flag in {"overwrite_main_grad", "grad_added_to_main_grad"} & vars(weight).keys():
                undo.callback(setattr, weight, flag, getattr(weight, flag))
                setattr(weight, flag, False)

    def prepare_replay(self) -> None:
        if [weight.main_grad.data_ptr() for weight in self.weights] != self._addresses:
            raise RuntimeError(f"{_OWNER}: a main_grad has moved since the capture; change it in place")
        for weight in self.weights:
            main_grad.clear_if_stale(weight, weight.main_grad, main_grad.backward_pass())
            if hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True


def _flatten(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], pytree.TreeSpec]:
    # Every replay casts the weights, which is right for any microbatch.
    kept = {name: kwargs[name] for name in sorted(kwargs) if name != "is_first_microbatch"}
    return pytree.tree_flatten((tuple(args), kept))


def _describe(leaf: Any) -> Any:
    return (list(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


def _precision(device: torch.device) -> tuple[Settings | None, torch.dtype | None]:
    scope = autocast.local.scope
    mixed = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return scope.settings if scope else None, mixed


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: "_Graphed", *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = graphed.replay_forward(tensors)
        ctx.graphed, ctx.ticket, ctx.sources = graphed, graphed.ticket, tensors
        ctx.mark_non_differentiable(*[y for y, dy in zip(outputs, graphed.output_gradients, strict=True) if dy is None])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            found = ctx.graphed.replay_backward(ctx.ticket, gradients)
        return None, *without_derivative(found, *ctx.sources, *gradients)


class _Graphed:
    """One callable, its two graphs and the tensors that they point at."""

    def __init__(
        self,
        function: Callable[..., Any],
        sample: tuple[list[Any], pytree.TreeSpec],
        quantized: Callable[[], contextlib.AbstractContextManager[None]],
        allow_unused: bool,
        retain: bool,
        clone_parameter_gradients: bool,
    ) -> None:
        self.module = function if isinstance(function, nn.Module) else nn.Module()
        self._eager = function.forward if isinstance(function, nn.Module) else function
        self._own_forward = vars(self.module).get("forward")  # as one of Accelerate's hooks leaves it
        self._is_reset = False
        self.main_grads = _MainGrads(self.module)
        self._quantized, self._retain = quantized, retain
        self._allow_unused = allow_unused or bool(self.main_grads.weights)
        self._clone_parameter_gradients = clone_parameter_gradients
        leaves, self._structure = sample
        # Copies, since replays write into them.
        self._leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in leaves]
        self._inputs = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        _checks.require(len(self._inputs) > 0, _OWNER, "sample_args", "a tuple with at least one tensor", leaves)
        self.device = self._inputs[0].device
        self._parameters = list(self.module.parameters())
        self._wanted = [tensor.requires_grad for tensor in self._inputs + self._parameters]
        self.peers: weakref.WeakSet[_Graphed] = weakref.WeakSet()  # all that share its memory, itself included
        self.turns: list[int] = []  # when its forward and its backward pass were captured
        self.ticket: object = None  # names the call whose activations are intact

    def _forward(self, updates: _Withheld) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(self._leaves, self._structure)
        with self._quantized():
            assert autocast.local.scope is not None
            autocast.local.scope.updates = updates
            self._precision = _precision(self.device)
            outputs, self._output_structure = pytree.tree_flatten(self._eager(*args, **kwargs))
        # A checkpoint inside needs these scales again, after the update has replaced them.
        if updates.tensors:
            table, end = torch.cat([tensor[0] for tensor in updates.tensors.values()]), 0
            for state, tensor in updates.tensors.items():
                state.generation.table, state.generation.row = table, slice(end, end := end + tensor.shape[1])
                state.generation = Generation()
        return outputs

    def _backward(self, outputs: list[Any], gradients: list[Tensor | None], updates: _Withheld) -> list[Tensor | None]:
        pairs = [(y, dy) for y, dy in zip(_tensors(outputs), gradients, strict=True) if dy is not None]
        sources = [tensor for tensor in self._inputs + self._parameters if tensor.requires_grad]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            for y, _ in pairs:
                stack.enter_context(y.register_hook(updates.take_from_backward))
            ys, dys = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(ys, sources, dys, self._retain, allow_unused=self._allow_unused))
        return [next(found) if wanted else None for wanted in self._wanted]

    def warm_up(self) -> None:
        """Plans every op and allocates every state, which cannot be done during a capture. It leaves no trace."""
        with contextlib.ExitStack() as undo:
            for buffer in self.module.buffers():
                _restore_later(undo, buffer)
            outputs = self._forward(_Withheld(undo))
            if _trainable_leaves(outputs) - {*self._inputs, *self._parameters}:
                raise ValueError(
                    f"{_OWNER}: the callable uses a trainable tensor that is neither an argument nor one of its "
                    "parameters, and that would get no gradient; pass a module that holds it"
                )
            if any(y.requires_grad for y in _tensors(outputs)):
                self._backward(outputs, _gradients_for(outputs), _Withheld())

    def capture_forward(self, capturer: _Capturer) -> None:
        self._forward_updates = _Withheld()
        with capturer.capture() as self._replay_forward:
            self._outputs = self._forward(self._forward_updates)

    def capture_backward(self, capturer: _Capturer) -> None:
        self._backward_updates = _Withheld()
        self.output_gradients = _gradients_for(self._outputs)
        if _tensors(self.output_gradients):
            with capturer.capture() as self._replay_backward:
                self._gradients = self._backward(self._outputs, self.output_gradients, self._backward_updates)

    def finish_capture(self) -> None:
        self._captured = CapturedModule(self.module)
        self._addresses = [parameter.data_ptr() for parameter in self._parameters]
        self._buffers = [buffer.detach() for buffer in self._captured.buffers()]  # kept alive
        # The autograd graph would tie the accumulation of the parameters' gradients to the stream of the capture.
        self._outputs = [y.detach() if isinstance(y, Tensor) else y for y in self._outputs]

    def reset(self) -> None:
        """Frees the graphs and their tensors. Later calls run eagerly, and a module can be captured again."""
        self._is_reset, self.ticket = True, None
        self.peers.discard(self)
        held = ("_replay_forward", "_replay_backward", "_outputs", "_gradients", "output_gradients", "_buffers")
        for name in (*held, "_leaves", "_inputs", "_forward_updates", "_backward_updates"):
            vars(self).pop(name, None)
        attributes = vars(self.module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({"forward": self._own_forward} if self._own_forward else {})
        if getattr(attributes.get("reset"), "__self__", None) is self:
            self.module.reset = _already_reset  # type: ignore[assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_reset:
            return self._eager(*args, **kwargs)
        if _torch.backward_task() != -1:
            raise RuntimeError(f"{_OWNER}: a replay cannot be recomputed; put the checkpoint inside the callable")
        if not isinstance(self.module, SelfReplaying) and (
            (any(self._wanted) and not torch.is_grad_enabled()) or not self._captured.is_unchanged()
        ):
            return self._eager(*args, **kwargs)
        leaves, structure = _flatten(args, kwargs)
        tensors = _tensors(leaves) + self._captured.parameters()
        self._check(leaves, structure, tensors)
        if kwargs.get("is_first_microbatch"):
            main_grad.start_first_microbatch(*self.main_grads.weights)
        with autocast.autocast(enabled=False):  # so that there is an end to update the scales at
            assert autocast.local.scope is not None
            self._forward_updates.schedule(autocast.local.scope.updates)
            results = iter(_Replay.apply(self, *tensors))
        outputs = [next(results) if isinstance(y, Tensor) else y for y in self._outputs]
        return pytree.tree_unflatten(outputs, self._output_structure)

    def _check(self, leaves: list[Any], structure: pytree.TreeSpec, tensors: list[Tensor]) -> None:
        """A graph would ignore each of these differences."""
        if structure != self._structure:
            _checks.require(False, _OWNER, "the arguments", f"arranged like the sample, {self._structure}", structure)
        for number, (given, sample) in enumerate(zip(leaves, self._leaves, strict=True)):
            if _describe(given) != _describe(sample):
                expected = f"like the sample, {_describe(sample)}"
                _checks.require(False, _OWNER, f"argument {number}", expected, _describe(given))
        if (precision := _precision(self.device)) != self._precision:
            what = "the recipe of `autocast` and the dtype of `torch.autocast`"
            _checks.require(False, _OWNER, what, f"those of the capture, {self._precision}", precision)
        if [parameter.data_ptr() for parameter in tensors[len(self._inputs) :]] != self._addresses:
            raise RuntimeError(f"{_OWNER}: a parameter has moved since the capture; change parameters in place")
        if [each.data_ptr() for each in self._captured.buffers()] != [each.data_ptr() for each in self._buffers]:
            raise RuntimeError(f"{_OWNER}: a buffer has moved since the capture; change buffers in place")
        if any(tensor.requires_grad and not wanted for tensor, wanted in zip(tensors, self._wanted, strict=True)):
            raise ValueError(f"{_OWNER}: an argument or parameter requires a gradient, but did not at the capture")

    def _overwrite(self, turn: int) -> None:
        """A graph spares only the activations that were alive when it was captured."""
        for peer in self.peers:
            if turn <= peer.turns[0] or (turn >= peer.turns[1] and not self._retain):
                peer.ticket = None

    def replay_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for static, given in zip(self._inputs, tensors, strict=False):
            static.copy_(given)
        self._overwrite(self.turns[0])
        self.ticket = object()
        self._replay_forward()
        return tuple(y.clone() for y in _tensors(self._outputs))

    def replay_backward(self, ticket: object, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        if self._is_reset:
            raise RuntimeError(f"{_OWNER}: reset() has freed the activations of this call; run its backward pass first")
        if ticket is not self.ticket:
            raise RuntimeError(
                f"{_OWNER}: another replay has overwritten the activations of this call. Run the callables in the "
                "order given, and their backward passes in reverse before the next call, or else as `_order` says. A "
                "second backward pass needs retain_graph_in_backward=True"
            )
        self.main_grads.prepare_replay()
        for static, given in zip(self.output_gradients, gradients, strict=True):
            if static is not None:
                static.copy_(given)
        self._overwrite(self.turns[1])
        self._backward_updates.schedule(updates_after_backward())
        self._replay_backward()
        cloned = len(self._gradients) if self._clone_parameter_gradients else len(self._inputs)
        return [
            found if found is None else found.clone() if number < cloned else found.detach()
            for number, found in enumerate(self._gradients)
        ]


def _already_reset() -> None:
    """The `reset` of a module that has no graphs any more."""


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _trainable_leaves(outputs: Sequence[Any]) -> set[Tensor]:
    nodes = {y.grad_fn for y in _tensors(outputs) if y.grad_fn}
    unvisited = list(nodes)
    while unvisited:
        found = {node for node, _ in unvisited.pop().next_functions if node} - nodes
        nodes |= found
        unvisited += found
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _gradients_for(outputs: Sequence[Any]) -> list[Tensor | None]:
    return [torch.zeros_like(y) if y.requires_grad else None for y in _tensors(outputs)]


def _one_each(name: str, values: Any, count: int) -> Sequence[Any]:
    fits = isinstance(values, tuple | list) and len(values) == count
    _checks.require(fits, _OWNER, name, f"a tuple with an entry for each of the {count} captures", values)
    return list(values)


def _schedule(order: Any, layers: Any, count: int) -> tuple[list[int], list[int]]:
    """The callable of each graph, and the graphs in the order of their passes: each comes twice, forward first.

    `order` has c for a forward pass of chunk c, from 1, and -c for its oldest microbatch's backward pass. Graphs are
    numbered by chunk, then microbatch, then layer.
    """
    _checks.require(isinstance(order, tuple | list) and len(order) > 0, _OWNER, "_order", "a list of chunks", order)
    chunks = _checks.size(_OWNER, "the last chunk of _order", max(order))
    layers = [count // chunks] * chunks if layers is None else layers
    fits = len(layers) == chunks and sum(layers) == count
    _checks.require(fits, _OWNER, "_num_layers_per_chunk", f"{chunks} numbers that add up to {count}", layers)
    microbatches, starts = order.count(1), [sum(layers[:chunk]) for chunk in range(chunks)]
    expected = "a forward pass and then a backward pass of every chunk for each microbatch"
    _checks.require(len(order) == 2 * chunks * microbatches, _OWNER, "_order", expected, order)
    done, passes = dict.fromkeys(range(-chunks, chunks + 1), 0), list[int]()
    for entry in order:
        allowed = microbatches if entry > 0 else done.get(-entry, 0)
        _checks.require(done.get(entry, allowed) < allowed, _OWNER, "_order", expected, order)
        size = layers[abs(entry) - 1]
        first = starts[abs(entry) - 1] * microbatches + done[entry] * size
        passes += range(first, first + size)[:: 1 if entry > 0 else -1]
        done[entry] += 1
    by_chunk = [list(range(start, start + size)) * microbatches for start, size in zip(starts, layers, strict=True)]
    return [number for numbers in by_chunk for number in numbers], passes


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    *,
    enabled: bool | Sequence[bool] = False,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool = False,
    fp8_enabled: bool | Sequence[bool] = False,
    fp8_calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool = False,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], object] | None = None,
    post_warmup_hook: Callable[[], object] | None = None,
    capture_time_hooks: Any = None,
    _order: Any = None,
    _num_layers_per_chunk: Any = None,
    _reuse_graph_input_output_buffers: bool = False,
) -> Any:
    """Captures the forward and the backward pass of modules as CUDA graphs, which saves the host's time in each step.

    Call the result as before, with the shapes and dtypes of the samples, inside an `autocast` with the same `enabled`
    and `recipe`. A replay advances delayed scales and dropout as an eager call would. A module runs eagerly instead
    under `torch.no_grad()`, with hooks on its parts, or with another training mode or setting than at the capture.
    docs/training.md lists the cases.

    Args:
        modules: A module or function, or a tuple of them in the order in which they run. A module is changed in place.
        sample_args: A tuple of positional arguments with which to capture, or for several modules a tuple of such
            tuples.
        num_warmup_iters: How many times each runs before the capture, which is at least once. The warm-up leaves
            scales, gradients, buffers and random streams as they were.
        allow_unused_input: Allows inputs that require a gradient but do not affect the outputs.
        sample_kwargs: A dict of keyword arguments with which to capture, or for several modules a tuple of dicts.
        enabled: Whether to capture with quantization, as in `autocast` but False by default. It may be a tuple with an
            entry for each module.
        calibrating: As in `autocast`.
        recipe: The recipe to capture under, as in `autocast`.
        amax_reduction_group: As in `autocast`.
        cache_quantized_params: No effect. Every replay quantizes the weights.
        fp8_enabled: The older name of `enabled`.
        fp8_calibrating: The older name of `calibrating`.
        fp8_recipe: The older name of `recipe`.
        fp8_group: The older name of `amax_reduction_group`.
        fp8_weight_caching: The older name of `cache_quantized_params`, with no effect either.
        pool: A memory pool to share with other graphs, as from `torch.cuda.graph_pool_handle()`. Graphs of separate
            calls then overwrite each other's activations, so each backward pass must come before the next graph's
            replay.
        retain_graph_in_backward: Allows a second backward pass through one replay.
        clone_param_grads_on_return: False saves copying the parameters' gradients. Use them before the next replay
            then, and do not accumulate them.
        pre_warmup_hook: A function to call once before the warm-up.
        post_warmup_hook: A function to call once after it.
        capture_time_hooks: Not supported. Giving any raises `NotImplementedError`.
        _order: A pipeline's schedule: c for a forward pass of chunk c, counted from 1, and -c for the backward pass of
            its oldest microbatch. `sample_args` then has an entry for each chunk, microbatch and layer, in that order,
            and the modules stay as they are.
        _num_layers_per_chunk: How many of the modules each chunk has. By default they are shared equally.
        _reuse_graph_input_output_buffers: No effect. It is accepted for programs written for Transformer Engine.

    Returns:
        The graphed module or function, or a tuple of them if `modules` is one. With `_order` it is a tuple with a
        function for each entry of `sample_args`. Each has a method `reset()`, which frees its graphs, after which it
        runs eagerly. A module that has a `reset` of its own keeps that; call `module.forward.reset()`.

    Example:
        ```python
        if torch.cuda.is_available():
            x = torch.randn(16, 32, device="cuda", requires_grad=True)
            graphed = te.make_graphed_callables(te.LayerNormMLP(32, 64), (x,), enabled=True)
            with te.autocast():
                y = graphed(x)
            y.sum().backward()
        ```
    """
    _checks.not_yet(_OWNER, capture_time_hooks=capture_time_hooks)
    _checks.size(_OWNER, "num_warmup_iters", num_warmup_iters, least=0)
    _checks.require(recipe is None or fp8_recipe is None, _OWNER, "fp8_recipe", "None beside recipe", fp8_recipe)
    single = not isinstance(modules, tuple | list)
    functions = [modules] if single else modules
    count = _checks.size(_OWNER, "the number of callables", len(functions))
    numbers, passes = _schedule([1, -1] if _order is None else _order, _num_layers_per_chunk, count)
    single &= _order is None
    all_args = [sample_args] if single else _one_each("sample_args", sample_args, len(numbers))
    all_kwargs = [sample_kwargs] * len(numbers) if single or not sample_kwargs else sample_kwargs
    switches = enabled or fp8_enabled
    switches = _one_each("enabled", [switches] * count if isinstance(switches, int) else switches, count)
    group = fp8_group if amax_reduction_group is None else amax_reduction_group

    def quantized(switch: bool) -> Callable[[], contextlib.AbstractContextManager[None]]:
        return lambda: autocast.autocast(switch, calibrating or fp8_calibrating, recipe or fp8_recipe, group)

    graphs = []
    options = (allow_unused_input, retain_graph_in_backward, clone_param_grads_on_return)
    for number, args, kwargs in zip(
        numbers, all_args, _one_each("sample_kwargs", all_kwargs, len(numbers)), strict=True
    ):
        function, switch = functions[number], switches[number]
        _checks.require(isinstance(args, tuple | list), _OWNER, "sample_args", "a tuple", type(args))
        if isinstance(function, nn.Module):
            # A module has only one `forward` to replace.
            fresh = not isinstance(function.forward, _Graphed) and sum(other is function for other in functions) == 1
            _checks.require(fresh, _OWNER, "each module", "captured only once", type(function))
            delays = any(getattr(part, "delay_wgrad_compute", False) for part in function.modules())
            _checks.not_yet(_OWNER, delay_wgrad_compute=delays)
        graphs.append(_Graphed(function, _flatten(args, kwargs or {}), quantized(switch), *options))
    _capture(graphs, passes, pool, max(num_warmup_iters, 1), pre_warmup_hook, post_warmup_hook)
    if _order is not None:
        return tuple(graphs)

    results = []
    for function, graphed in zip(functions, graphs, strict=True):
        if isinstance(function, nn.Module):
            function.forward = graphed
            if getattr(function, "reset", _already_reset) is _already_reset:
                function.reset = graphed.reset  # type: ignore[assignment]
        results.append(function if isinstance(function, nn.Module) else graphed)
    return results[0] if single else tuple(results)


def _capture(graphs: list[_Graphed], passes: list[int], pool: Any, warmups: int, before: Any, after: Any) -> None:
    device = graphs[0].device
    capturer = _Capturer(device, pool)
    with contextlib.ExitStack() as stack:
        for context in rng.rewound(device), capturer.aside(), torch.enable_grad():
            stack.enter_context(context)
        # A cast of a weight that `torch.autocast` has cached would be missing from the graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        if gc.isenabled():  # an older graph that is destroyed during a capture would spoil it
            stack.callback(gc.enable)
            gc.disable()
        if before:
            before()
        for graphed in graphs:
            graphed.main_grads.prepare_capture(stack)
            for _ in range(warmups):
                graphed.warm_up()
        if after:
            after()
        # In the order of the replays, since the graphs share their memory.
        peers = weakref.WeakSet() if pool is None else _sharing.setdefault(pool, weakref.WeakSet())
        for graphed in (graphs[number] for number in passes):
            (graphed.capture_backward if graphed.turns else graphed.capture_forward)(capturer)
            graphed.peers, graphed.turns = peers, [*graphed.turns, next(_turns)]
        peers.update(graphs)
        for graphed in graphs:
            graphed.finish_capture()
