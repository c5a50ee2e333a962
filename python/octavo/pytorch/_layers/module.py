"""What Octavo's modules share: parameter creation, scaling state, and their place in a state dict."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from octavo import _checks
from octavo.pytorch import _extra_state, _parallel, _weights
from octavo.pytorch._backlog import Backlog
from octavo.pytorch._collectives import Group
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.pytorch._recompute import Visits
from octavo.pytorch._request import Request, RngTracker, forked
from octavo.pytorch._scaling import ScalingState
from octavo.pytorch._sharded_matrices import is_dtensor
from octavo.recipe import Recipe

Device = torch.device | str | int | None
InitMethod = Callable[[Tensor], object] | None

_EXTRA_STATE = "_extra_state"
_Part = TypeVar("_Part", bound="Module")


def resolve_device(device: Device) -> torch.device:
    """By default that of an enclosing `torch.device` context, else CUDA where there is one, else the CPU."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return torch.device("cuda") if default.type == "cpu" and torch.cuda.is_available() else default


class Module(nn.Module):
    """A module whose `gemms` linear layers each have a scaling state."""

    delay_wgrad_compute = False
    tp_size = 1
    _split: _parallel.TensorSplit | None = None  # if the ranks of tensor parallelism each hold a part

    def __init__(self, gemms: int = 0, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._scaling = [ScalingState() for _ in range(gemms)]
        self._visits = Visits()
        self._backlog = Backlog()
        self._storage = _weights.local.storage if gemms else None

    def _join(self, tp_group: Any, tp_size: int, sequence_parallel: bool, splits: bool = True) -> None:
        """A group's size comes before `tp_size`. With a single rank the module is as on one device."""
        group = Group.of(tp_group, self, "tp_group")
        self.tp_size = _checks.size(self, "tp_size", tp_size if tp_group is None else tp_group.size())
        shared = group is not None or self.tp_size > 1
        self.sequence_parallel = bool(sequence_parallel) and shared
        if shared and splits:
            self._split = _parallel.TensorSplit(self.tp_size, self.sequence_parallel, group)

    def _share(self, argument: str, size: int) -> int:
        return size if self._split is None else self._split.share(self, argument, size)

    def _cut(self, **cuts: _parallel.Cut) -> None:
        if self._split is not None:
            self._split.cuts.update(cuts)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives this module and its parts the group that `tp_size` announced."""
        group = Group.of(tp_group, self, "tp_group")
        ranks = 1 if group is None else group.ranks
        _checks.require(tp_group is None or ranks == self.tp_size, self, "tp_group", f"of {self.tp_size} ranks", ranks)
        for part in self.modules():
            if isinstance(part, Module) and part._split is not None and part.tp_size == ranks and group is not None:
                part._split.group = group

    def _mark_parameters(self) -> None:
        """The attributes by which a trainer tells sharded parameters, and those whose gradients it must sum."""
        for name, parameter in self.named_parameters(recurse=False):
            if self._split is not None and (cut := self._split.cuts.get(name)):
                vars(parameter).update(tensor_model_parallel=True, partition_dim=cut.axis, partition_stride=1)
            elif self._split is None and getattr(self, "sequence_parallel", False):
                vars(parameter).update(sequence_parallel=True)

    def _new_parameter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None, device: Device) -> None:
        floats = (None, torch.float32, torch.float16, torch.bfloat16)
        _checks.require(dtype in floats, self, "the parameters' dtype", "float32, float16 or bfloat16", dtype)
        self.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype, device=resolve_device(device))))

    def _new_bias(self, name: str, rows: int, wanted: bool, dtype: torch.dtype | None, device: Device) -> None:
        """Without a bias the attribute is an empty plain tensor, as in Transformer Engine."""
        if wanted:
            self._new_parameter(name, (rows,), dtype, device)
        else:
            setattr(self, name, torch.empty(0, dtype=dtype, device=resolve_device(device)))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initializes the parameters, those of its parts too, and forgets the scales. Meta ones get a real device."""
        if defer_init:
            self._mark_parameters()
            return
        for part in self.children():
            if isinstance(part, Module):
                part.reset_parameters()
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

    def _initialize(self) -> None:
        pass

    def _quantize_weights(self, storage: _weights.Storage) -> None:
        weights = {name: weight for name, weight in self.named_parameters(recurse=False) if weight.dim() == 2}
        whole = len(weights) == len(self._scaling)
        _checks.require(whole, self, "quantized weights", "whole, as with fuse_qkv_params=True", list(weights))
        for name, weight in weights.items():
            if not isinstance(weight, QuantizedTensor) and not is_dtensor(weight):
                setattr(self, name, storage.quantize(weight, self.name, name.removesuffix("weight").replace("_", ".")))

    def _finish_construction(self, device: Device) -> None:
        self.reset_parameters(defer_init=resolve_device(device).type == "meta")

    def _initialize_weight(
        self, weight: Tensor, method: InitMethod, tracker: RngTracker, name: str | None = None
    ) -> None:
        own = next((key for key, parameter in self._parameters.items() if parameter is weight), "")
        with forked(tracker, name):
            fill = method or (lambda values: values.normal_(0, 0.023))
            _parallel.initialize(weight, self._split, own, tracker is not None, fill)

    def _part(self, name: str, kind: type[_Part]) -> _Part:
        """A child whose work is done in this module's native call, so that its own `forward` never runs."""
        part = self._modules[name]
        if not isinstance(part, kind) or type(part).forward is not kind.forward or "forward" in part.__dict__:
            raise NotImplementedError(f"{type(self).__name__}: Octavo does not support replacing {name} yet")
        if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            raise NotImplementedError(f"{type(self).__name__}: Octavo does not support hooks on {name} yet")
        return part

    def _delaying_backlog(self) -> Backlog:
        """DDP and FSDP reduce gradients in the backward pass, and would never see those that come after it."""
        reduces = (
            getattr(self, "_is_fsdp_managed_module", False) or DistributedDataParallel._active_ddp_module is not None
        )
        if reduces and torch.is_grad_enabled() and not getattr(self, "fuse_wgrad_accumulation", False):
            raise NotImplementedError(
                f"{type(self).__name__}: DDP and FSDP would miss the gradients of delay_wgrad_compute; switch it off, "
                "or use fuse_wgrad_accumulation and reduce each main_grad after backward_dw()"
            )
        return self._backlog

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, computes the weight gradients of the oldest backward pass that left them out."""
        if self.delay_wgrad_compute:
            self._backlog.finish_oldest(type(self).__name__)

    def get_extra_state(self) -> Tensor:
        return _extra_state.encode(self._scaling)

    def set_extra_state(self, state: object) -> None:
        stored = _extra_state.decode(state, self._scaling, _EXTRA_STATE)
        for scaling, values in zip(self._scaling, stored, strict=True):
            scaling.load(*values)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if isinstance(parameter, QuantizedTensor) and not keep_vars:
                destination[prefix + name] = parameter.detach().dequantize()
        # Without scales the keys are those of PyTorch's own layers, which can then load them strictly.
        if destination[prefix + _EXTRA_STATE].numel() == 0:
            del destination[prefix + _EXTRA_STATE]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # All states below are read first, so that a bad one leaves every parameter as it was.
        for name, module in self.named_modules():
            key = f"{prefix}{name}.{_EXTRA_STATE}" if name else prefix + _EXTRA_STATE
            if isinstance(module, Module) and key in state_dict:
                _extra_state.decode(state_dict[key], module._scaling, key)
        if prefix + _EXTRA_STATE not in state_dict:
            # New weights start with fresh scales. A partial load that leaves the weights alone leaves them too.
            replaced = any(prefix + name in state_dict for name in self._parameters)
            state_dict[prefix + _EXTRA_STATE] = None if replaced else self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def allocate_scaling_state(model: nn.Module, recipe: Recipe) -> None:
    """Gives every Octavo layer in `model` the state that `recipe` needs, as its first training step would.

    A loader that fills a state dict in place, such as `torch.distributed.checkpoint`, needs those entries to exist.
    """
    history = recipe._settings().history
    for module in model.modules():
        if history and isinstance(module, Module):
            for state in module._scaling:
                device = next(module.parameters()).device
                state.for_training(history, torch.device("cpu") if device.type == "meta" else device)


class NormedModule(Module):
    """A module that begins with a norm, whose parameters are `layer_norm_weight` and `layer_norm_bias`."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def _new_norm(
        self, size: int, kind: str, eps: float, zero_centered_gamma: bool, dtype: torch.dtype | None, device: Device
    ) -> None:
        self.normalization = _checks.one_of(self, "normalization", kind, ("LayerNorm", "RMSNorm"))
        self.eps = eps
        self.zero_centered_gamma = zero_centered_gamma
        self._new_parameter("layer_norm_weight", (size,), dtype, device)
        if kind == "LayerNorm":
            self._new_parameter("layer_norm_bias", (size,), dtype, device)
        else:
            self.layer_norm_bias = None

    def _initialize_norm(self) -> None:
        initialize_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _add_norm(self, request: Request, prefix: str) -> None:
        add_norm(request, prefix, self, self.layer_norm_weight, self.layer_norm_bias)


def initialize_norm(gamma: Tensor, beta: Tensor | None, zero_centered_gamma: bool) -> None:
    gamma.fill_(0 if zero_centered_gamma else 1)
    if beta is not None:
        beta.zero_()


def add_norm(request: Request, prefix: str, norm: Any, gamma: Tensor, beta: Tensor | None) -> None:
    request.inputs[prefix + "gamma"] = gamma
    if beta is not None:
        request.inputs[prefix + "beta"] = beta
    request.options.append(
        f"{prefix}normalization={norm.normalization} {prefix}eps={float(norm.eps)} "
        f"{prefix}zero_centered_gamma={bool(norm.zero_centered_gamma):d}"
    )


def run_branch(request: Request, module: Module, bias: Tensor | None, return_normed: bool) -> Any:
    """Gives `out`, or `(out, [bias], [normed])` if there is a bias to return or the norm's output is wanted."""
    if return_normed:
        request.options.append("return_normed=1")
    request.name = module.name
    if module.delay_wgrad_compute:
        request.backlog = module._delaying_backlog()
    out, *rest = request.run(module._visits)
    if request.spread is not None:
        bias, rest = request.spread.returned(bias, rest, getattr(module, "return_layernorm_output_gathered", False))
    if bias is not None:
        rest.insert(0, bias.to(out.dtype))
    return (out, *rest) if rest else out
