"""What Octavo's modules share: parameter creation, scaling state, and their place in a state dict."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.blocks import Blocks, Linear
from octavo._spec.ops import Ring, Sequential
from octavo.pytorch import _torch
from octavo.pytorch._bridge.collectives import Group
from octavo.pytorch._bridge.delayed_wgrad import DelayedWgrads
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._call import sharding
from octavo.pytorch._call.prepared import Unprepared, repeat
from octavo.pytorch._call.request import Request, RngTracker, forked
from octavo.pytorch._call.run import run
from octavo.pytorch._layers import data_parallel, dcp, whole_model
from octavo.pytorch._quantization import autocast, decoded, extra_state, recompute, views
from octavo.pytorch._quantization import weights as _weights
from octavo.pytorch._quantization.recompute import Caller
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.scope import Scope
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._torch import is_dtensor
from octavo.recipe import Recipe

Device = torch.device | str | int | None
InitMethod = Callable[[Tensor], object] | None


def resolve_device(device: Device) -> torch.device:
    """By default that of an enclosing `torch.device` context, else CUDA where there is one, else the CPU."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return torch.device("cuda") if default.type == "cpu" and torch.cuda.is_available() else default


@contextlib.contextmanager
def _unless_in_a_scope(scope: Scope) -> Iterator[None]:
    outer = autocast.local.scope
    autocast.local.scope = outer or scope
    try:
        yield
    finally:
        autocast.local.scope = outer


class Module(nn.Module):
    """A module whose `gemms` linear layers each have a scaling state."""

    delay_wgrad_compute = False
    tp_size = 1
    _keeps_empty_extra_state = False
    _takes_gathered_codes = False  # in place of a weight that is the whole matrix of one of its GEMMs
    _defers_quantizing = False  # built on the meta device under quantized_model_init, and not yet filled
    _split: sharding.TensorSplit | None = None  # if the ranks of tensor parallelism each hold a part
    _stock_forward: ClassVar[Callable[..., Any]]  # as Octavo defines it, whatever is put on the class later

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("octavo."):
            cls._stock_forward = cls.forward

    def __init__(self, gemms: int = 0, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._scaling = [ScalingState() for _ in range(gemms)]
        self._caller = Caller()
        self._delayed_wgrads = DelayedWgrads()
        self._storage = _weights.local.storage if gemms else None
        self._listeners = _torch.call_hooks(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` passes here before it replaces a parameter, and again in each step once it manages it."""
        if is_dtensor(value) and not _torch.is_fsdp_managed(self):
            data_parallel.check_sharded(self, self._split, name, value.device_mesh)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._cut()

    def _replicate_for_data_parallel(self) -> Self:
        """`nn.DataParallel` runs each replica once, on a thread and a device of its own, and then drops it."""
        recompute.enclosing_checkpoints()  # the replica's thread cannot see those of this one
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        # Delayed scales would never be updated, so a replica that trains scales each tensor from its own values.
        replica._scaling = [
            ScalingState(state.groups) if torch.is_grad_enabled() else copy.copy(state) for state in self._scaling
        ]
        replica._caller = Caller()
        if (scope := autocast.local.scope) is not None:
            _torch.call_around(replica, lambda: _unless_in_a_scope(scope))
        return replica

    def _join(self, tp_group: Any, tp_size: int, sequence_parallel: bool, splits: bool = True) -> None:
        """A group's size comes before `tp_size`. With a single rank the module is as on one device."""
        group = Group.of(tp_group, self, "tp_group")
        self.tp_size = _checks.size(self, "tp_size", tp_size if tp_group is None else tp_group.size())
        shared = group is not None or self.tp_size > 1
        self.sequence_parallel = bool(sequence_parallel) and shared
        if shared and splits:
            self._split = sharding.TensorSplit(self.tp_size, self.sequence_parallel, group)

    def _overlap(self, *switches: bool) -> None:
        """After `_join`, with the fields of `Ring`."""
        if self._split is not None and self.sequence_parallel and any(switches):
            self._split.ring = Ring(*map(bool, switches))

    def _share(self, argument: str, size: int) -> int:
        return size if self._split is None else self._split.share(self, argument, size)

    def _cut(self, **cuts: sharding.Cut) -> None:
        if self._split is not None:
            self._split.cuts.update(cuts)
            sharding.split_modules[self] = self._split
            dcp.watch_optimizers(Module)
            whole_model.watch()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives this module and its parts the group that `tp_size` announced.

        Each rank then gets its own part of the initial weights, unless they have been written meanwhile.

        Args:
            tp_group: A process group of `tp_size` ranks.
        """
        group = Group.of(tp_group, self, "tp_group")
        ranks = 1 if group is None else group.ranks
        _checks.require(tp_group is None or ranks == self.tp_size, self, "tp_group", f"of {self.tp_size} ranks", ranks)
        for part in self.modules():
            if isinstance(part, Module) and part._split is not None and part.tp_size == ranks and group is not None:
                part._split.group = group
                sharding.take_own_draws(part._split, part._parameters)

    def _mark_parameters(self) -> None:
        """The attributes by which a trainer tells sharded parameters, and those whose gradients it must sum."""
        for name, parameter in self.named_parameters(recurse=False):
            if self._split is not None and (cut := self._split.cuts.get(name)):
                vars(parameter).update(tensor_model_parallel=True, partition_dim=cut.axis, partition_stride=1)
            elif self._split is None and getattr(self, "sequence_parallel", False):
                vars(parameter).update(sequence_parallel=True)

    def _new_parameter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None, device: Device) -> None:
        floats = (None, *FLOATS)
        _checks.require(dtype in floats, self, "the parameters' dtype", "float32, float16 or bfloat16", dtype)
        self.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype, device=resolve_device(device))))

    def _new_bias(self, name: str, rows: int, wanted: bool, dtype: torch.dtype | None, device: Device) -> None:
        """Without a bias the attribute is an empty plain tensor, as in Transformer Engine."""
        if wanted:
            self._new_parameter(name, (rows,), dtype, device)
        else:
            setattr(self, name, torch.empty(0, dtype=dtype, device=resolve_device(device)))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initializes the parameters again, those of the module's parts too, and forgets any delayed scales.

        Parameters on the meta device get real memory: on the device of their mesh if they are sharded, or else on the
        GPU if there is one, or else on the CPU.

        Args:
            defer_init: Leaves the values and the device as they are, for a later call or a checkpoint to fill.
        """
        self._defers_quantizing = defer_init and self._storage is not None
        if defer_init:
            self._mark_parameters()
            return
        self._reset_parts()
        for name, parameter in list(self.named_parameters(recurse=False)):
            if parameter.is_meta:
                mesh = getattr(parameter, "device_mesh", None)
                device = mesh.device_type if mesh is not None else "cuda" if torch.cuda.is_available() else "cpu"
                real = torch.empty_like(parameter, device=device)
                setattr(self, name, nn.Parameter(real, parameter.requires_grad))
        with torch.no_grad():
            self._initialize()
            if self._storage is not None:
                self._quantize_weights(self._storage)
        self._mark_parameters()
        for state in self._scaling:
            state.assign(None, (0, 0))

    def _reset_parts(self) -> None:
        for part in self.children():
            if isinstance(part, Module):
                part.reset_parameters()

    def _initialize(self) -> None:
        pass

    def _quantize_weights(self, storage: _weights.Storage) -> None:
        weights = {name: weight for name, weight in self.named_parameters(recurse=False) if weight.dim() == 2}
        whole = len(weights) == len(self._scaling)
        _checks.require(whole, self, "quantized weights", "whole, as with fuse_qkv_params=True", list(weights))
        for name, weight in weights.items():
            if not isinstance(weight, QuantizedTensor) and not is_dtensor(weight):
                setattr(self, name, storage.quantize(weight, self.name, name.removesuffix("weight").rstrip("_")))

    def _quantize_deferred_weights(self) -> None:
        """For a load in place of `reset_parameters`. The parameters stay the objects that an optimizer may have."""
        plain = dict(self.named_parameters(recurse=False))
        waits = self._defers_quantizing and not _torch.is_fsdp_managed(self)
        if not waits or self._storage is None or any(parameter.is_meta for parameter in plain.values()):
            return
        with torch.no_grad():
            self._quantize_weights(self._storage)
        for name, parameter in plain.items():
            if (quantized := getattr(self, name)) is not parameter:
                vars(quantized).update(vars(parameter))
                torch.utils.swap_tensors(parameter, quantized)
                _torch.rearm_gradient_hooks(parameter)
                setattr(self, name, parameter)
        self._defers_quantizing = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its like swap a quantized weight, where they give a plain one other data."""
        swapped = [each for each in self.parameters(recurse=False) if isinstance(each, QuantizedTensor)]
        added = [weight._added_attributes() for weight in swapped]
        super()._apply(fn, recurse)
        for weight, attributes in zip(swapped, added, strict=True):
            vars(weight).update(attributes)
            _torch.rearm_gradient_hooks(weight)
        return self

    def _finish_construction(self, device: Device) -> None:
        self.reset_parameters(defer_init=resolve_device(device).type == "meta")

    def _initialize_weight(
        self, weight: Tensor, method: InitMethod, tracker: RngTracker, name: str | None = None
    ) -> None:
        own = next((key for key, parameter in self._parameters.items() if parameter is weight), "")
        with forked(tracker, name):
            fill = method or (lambda values: values.normal_(0, 0.023))
            sharding.initialize(weight, self._split, own, tracker is not None, fill)

    def _is_plain(self, kind: type["Module"] | None = None) -> bool:
        """Whether calling it would run nothing but the `forward` that Octavo gave `kind`, by default its class."""
        return (
            type(self).forward is (kind or type(self))._stock_forward
            and "forward" not in self.__dict__
            and type(self).__call__ is nn.Module.__call__
            and not _torch.has_call_hooks(self)
            and (not torch.compiler.is_compiling() or self._guard_plain())
        )

    def _guard_plain(self) -> bool:
        """A compiled graph guards a patched `forward` and empty tables of hooks only if they are read in this way."""
        return callable(self.forward) and True not in [len(table) > 0 for table in self._listeners]

    def _can_fuse(self) -> bool:
        """Whether it and its own parts can all run in one native call, global hooks aside."""
        return True

    def _linear(self, request: Request, name: str, split: str | None) -> Linear:
        """The block of one of its linear layers, which tensor parallelism would `split` by column or by row.

        With None a layer that holds a share of its weight leaves the collectives to its caller.
        """
        if self._split is None or split is None:
            return Linear(name)
        request.across_ranks().add_linear(request.label, self._split, split)
        return Linear(name, split)

    def _repeat(self, arguments: dict[str, Any]) -> tuple[Tensor, ...] | Unprepared | None:
        """`repeat` for a layer with attention. It takes the locals of its `forward`, so that none can be forgotten."""
        del arguments["max_seqlen_q"], arguments["max_seqlen_kv"]  # they vary with each batch, and no call reads them
        return repeat(self._caller, Module, *arguments.values(), _torch.has_foreign_global_hooks())

    def _run(self, request: Request, blocks: Blocks, layout: str = "") -> Sequence[Tensor]:
        """Runs a description as this module's call, quantized as `autocast` says."""
        request.module_name = self.name
        if self.delay_wgrad_compute:
            request.delayed_wgrads = self._checked_delayed_wgrads()
        return run(request, Sequential(blocks, layout, request.label), self._caller)

    def _run_branch(self, request: Request, blocks: Blocks, bias: Tensor | None, layout: str = "") -> Any:
        """Gives `out`, or `(out, [bias], [normed])` if there is a bias to return or the blocks give that output."""
        ranks, gathers = request.parallelism, getattr(self, "return_layernorm_output_gathered", False)
        if ranks is None or not ranks.changes_returned(bias, gathers):
            return self._branch_results(tuple(self._run(request, blocks, layout)), bias)
        request.prepare = None
        out, *rest = self._run(request, blocks, layout)
        bias, rest = ranks.returned(bias, rest, gathers)
        return self._branch_results((out, *rest), bias)

    def _branch_results(self, outputs: tuple[Tensor, ...], bias: Tensor | None) -> Any:
        if bias is None:
            return outputs if len(outputs) > 1 else outputs[0]
        # FSDP frees the parameter's memory as soon as this call returns.
        return outputs[0], bias.to(outputs[0].dtype, copy=_torch.is_fsdp_managed(self)), *outputs[1:]

    def _checked_delayed_wgrads(self) -> DelayedWgrads:
        """DDP and FSDP reduce gradients in the backward pass, and would never see those that come after it."""
        reduces = _torch.is_fsdp_managed(self) or _torch.is_inside_ddp()
        if reduces and torch.is_grad_enabled() and not getattr(self, "fuse_wgrad_accumulation", False):
            raise NotImplementedError(
                f"{type(self).__name__}: DDP and FSDP would miss the gradients of delay_wgrad_compute; switch it off, "
                "or use fuse_wgrad_accumulation and reduce each main_grad after backward_dw()"
            )
        return self._delayed_wgrads

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, computes the weight gradients of the oldest backward pass that left them out.

        They are added to `weight.grad`, or to `weight.main_grad` under `fuse_wgrad_accumulation`. Without
        `delay_wgrad_compute` it does nothing.
        """
        if self.delay_wgrad_compute:
            self._delayed_wgrads.finish_oldest(type(self).__name__)

    def get_extra_state(self) -> Tensor:
        return extra_state.encode(self._scaling)

    def set_extra_state(self, state: object) -> None:
        stored = extra_state.decode(state, self._scaling, extra_state.KEY)
        for scaling, values in zip(self._scaling, stored, strict=True):
            scaling.load(*values)

    def _share_place(self) -> extra_state.Place | None:
        """None unless the ranks hold different shares of this module's own parameters."""
        split = self._split
        if split is None or split.group is None or split.cuts.keys().isdisjoint(self._parameters):
            return None
        return extra_state.Place(split.group.rank, split.ranks)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        dcp.adapt(Module)
        key = prefix + extra_state.KEY
        # Megatron-Core takes the variables and describes their shards itself, with one entry for all ranks.
        if not keep_vars:
            for name, parameter in self._parameters.items():
                if isinstance(parameter, QuantizedTensor):
                    destination[prefix + name] = views.state_dict_entry(parameter)
            if place := self._share_place():
                destination[key] = extra_state.encode(self._scaling, place)
        # Without scales the keys are those of PyTorch's own layers, which can then load them strictly.
        if destination[key].numel() == 0 and not self._keeps_empty_extra_state:
            del destination[key]
        if self._scaling and not keep_vars:  # a weak reference to a parameter would keep `.to()` from swapping it
            keys = [key] if key in destination else [prefix + name for name in self._parameters]
            dcp.watch(self, [destination[key] for key in keys if key in destination])

    def _check_extra_state(self, value: object, key: str) -> None:
        extra_state.decode(value, self._scaling, key)
        own, stored = self._share_place(), extra_state.place_of(value)
        if own and stored and own.ranks == stored.ranks and own.rank != stored.rank:
            raise ValueError(
                f"cannot load {key}: it comes with the share of rank {stored.rank} of {stored.ranks}, and this is "
                f"rank {own.rank}; load each rank's own, or use save_checkpoint and load_checkpoint"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # As the last hook, since the caller's own may rename, merge or convert entries.
        with self.register_load_state_dict_pre_hook(Module._prepare_load):
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _prepare_load(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        # All states below are read first, so that a bad one leaves every parameter as it was.
        for name, module in self.named_modules():
            key = f"{prefix}{name}.{extra_state.KEY}" if name else prefix + extra_state.KEY
            if (
                isinstance(module, Module)
                and key in state_dict
                and not _torch.is_extra_state_placeholder(state_dict[key])
            ):
                module._check_extra_state(state_dict[key], key)
        given = {name: state_dict[prefix + name] for name in self._parameters if prefix + name in state_dict}
        key = prefix + extra_state.KEY
        if key not in state_dict or _torch.is_extra_state_placeholder(state_dict[key]):
            # New weights start with fresh scales. A partial load that leaves the weights alone leaves them too.
            # `set_model_state_dict` passes the parameter itself for one that it lacks, or a shard that it filled.
            replaced = any(is_dtensor(value) or value is not self._parameters[name] for name, value in given.items())
            state_dict[key] = dcp.take_found_scales(given.values()) if replaced else self.get_extra_state()
        if given:
            self._quantize_deferred_weights()
        for name, entry in given.items():
            weight = self._parameters[name]
            values = state_dict[prefix + name] = views.unlinked(entry)
            plain = type(values) in (Tensor, nn.Parameter) and values.dtype in FLOATS and not values.is_meta
            if isinstance(weight, QuantizedTensor) and plain and values.shape == weight.shape and not weight.is_meta:
                state_dict[prefix + name] = decoded.loaded(weight, values)


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP, FSDP and `torch.compile` tell the module that they wrap nothing, but register it under these names."""
    wraps = name in ("module", _torch.FSDP1_CHILD, _torch.COMPILED_CHILD)
    if wraps and isinstance(child, nn.ParameterList):  # all that the composable `replicate` hands to DDP
        data_parallel.check_wrapper(parent, child)
    elif wraps and child is not None and any(isinstance(part, Module) for part in child.modules()):
        data_parallel.check_wrapper(parent, child)
        dcp.adapt(Module)


nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def allocate_scaling_state(model: nn.Module, recipe: Recipe) -> None:
    """Gives every Octavo layer in `model` the state that `recipe` needs, as its first training step would.

    A layer has no entry for delayed scales in its state dict until it has used them. Call this before a loader fills
    your own copies of a state dict's tensors in place, so that the stored scales have somewhere to go.

    Args:
        model: A module that is or holds Octavo's layers.
        recipe: The recipe of the run. Only `DelayedScaling` has state, so with any other nothing happens.

    Example:
        ```python
        from octavo.recipe import DelayedScaling

        layer = te.Linear(32, 16, device="cpu")
        te.allocate_scaling_state(layer, DelayedScaling())
        assert "_extra_state" in layer.state_dict()
        ```
    """
    history = recipe._settings().history
    for module in model.modules():
        if history and isinstance(module, Module):
            for state in module._scaling:
                device = next(module.parameters()).device
                state.for_training(history, torch.device("cpu") if device.type == "meta" else device)
