"""Master weights for optimizers that know nothing of quantized parameters, such as those of `torch.optim`.

The arithmetic of a step goes to a master in the parameter's dtype, so it is that of a plain parameter. The master is
kept in the optimizer's state, and so in its state dict.

An update between steps starts from any optimizer's master, but leaves it alone until the next step takes the result.
So a weight that is perturbed or swapped, and then put back, finds its master as it was.
"""

import functools
import threading
import weakref
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary, WeakTensorKeyDictionary

from octavo.pytorch import _torch
from octavo.pytorch._quantization import unrounded
from octavo.pytorch._torch import is_dtensor, local, shaped_like

if TYPE_CHECKING:
    from octavo.pytorch._quantization.tensor import QuantizedTensor

_MASTER = "master_param"
_RESCALED = 2.0**-5  # half of the least that another code changes a value by
_HOOKS_CALLER = torch.optim.Optimizer.profile_hook_step.__code__.co_filename


class _Step:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.params: dict[Tensor, Tensor] = {}  # by their codes
        self.masters: dict[Tensor, Tensor] = {}


class _Local(threading.local):
    step: _Step | None = None


class _Link:
    """The way from a parameter's codes to its master. Only the optimizer keeps it alive, until its next step."""

    def __init__(self, optimizer: torch.optim.Optimizer, param: Tensor) -> None:
        self.optimizer, self.param = weakref.ref(optimizer), param

    def master(self) -> Tensor | None:
        optimizer: Any = self.optimizer()
        if optimizer is None or not self.param.requires_grad or _MASTER not in optimizer.state.get(self.param, ()):
            return None
        if hasattr(optimizer, "get_unscaled_state"):  # FusedAdam's may be stored with scales
            return local(optimizer.get_unscaled_state(self.param, _MASTER))
        return local(optimizer.state[self.param][_MASTER])

    def store(self, values: Tensor) -> None:
        """In the master's own memory, and rounded in its weight."""
        optimizer: Any = self.optimizer()
        if hasattr(optimizer, "set_scaled_state"):
            optimizer.set_scaled_state(self.param, _MASTER, values)
        else:
            shard: Any = local(self.param)
            shard._assign(local(optimizer.state[self.param][_MASTER]).copy_(values))


_local = _Local()
_links = weakref.WeakKeyDictionary[torch.optim.Optimizer, list[_Link]]()
_linked = WeakTensorKeyDictionary()  # by the codes: a weak reference to their link
_captured = weakref.WeakSet[torch.optim.Optimizer]()  # those with a step in a CUDA graph
kept = WeakIdKeyDictionary()  # its keys are the masters in optimizers' states


def _begin(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if getattr(optimizer, "parameters_as_bucket_view", False) and any(
        param.requires_grad and hasattr(param, "quantizer")
        for group in optimizer.param_groups
        for param in group["params"]
    ):
        raise NotImplementedError(
            f"{type(optimizer).__name__}: a quantized weight cannot be a view of a bucket, and would miss the other "
            "ranks' steps; pass parameters_as_bucket_view=False"
        )
    _local.step = _Step(optimizer)


def _end(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Only now, since optimizers take an empty state as the sign of a first step."""
    step, _local.step = _local.step, None
    if step is not None and step.optimizer() is optimizer:
        for param, master in step.masters.items():
            optimizer.state[param][_MASTER] = shaped_like(param, master)
            kept[optimizer.state[param][_MASTER]] = None
    _link(optimizer)


def _link(optimizer: torch.optim.Optimizer) -> None:
    links = []
    for param, state in optimizer.state.items():
        if type(param) is not torch.nn.Parameter and isinstance(param, Tensor):
            shard: Any = local(param)
            if hasattr(shard, "quantizer") and _MASTER in state:  # the state of others may be anything
                links.append(_Link(optimizer, param))
                _linked[shard._codes()] = weakref.ref(links[-1])
                if shard._is_capturing():
                    _captured.add(optimizer)
    if links:
        _links[optimizer] = links


def captured_link(tensor: "QuantizedTensor") -> _Link | None:
    """For a parameter whose next step may be a replay, but not for its copies."""
    link: _Link | None = _linked.get(tensor._codes(), lambda: None)() if _captured else None
    if link is None or link.optimizer() not in _captured or tensor._is_capturing() or is_stepping():
        return None
    shard: Any = local(link.param)
    return link if shard._codes() is tensor._codes() else None


def share(tensor: "QuantizedTensor", source: "QuantizedTensor") -> None:
    """`tensor` is a copy of `source` or takes its place, so its updates start from the same master."""
    if (link := _linked.get(source._codes())) is not None:
        _linked[tensor._codes()] = link


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_torch.disable_dynamo(_begin))
    register_optimizer_step_post_hook(_torch.disable_dynamo(_end))
    load = torch.optim.Optimizer.load_state_dict

    # A resumed run may write before its first step, and PyTorch has no hook for the loads of all optimizers.
    @functools.wraps(load)
    def load_state_dict(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        load(optimizer, state_dict)
        _link(optimizer)

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]


def is_stepping() -> bool:
    """A step that raises never reaches `_end`, so its caller must still be on the stack."""
    if _local.step is not None and all(frame.f_code.co_filename != _HOOKS_CALLER for frame, _ in walk_stack(None)):
        _local.step = None
    return _local.step is not None


def _rescaled(master: Tensor, expected: Tensor, values: Tensor) -> Tensor:
    """The master for a weight that has been written: it holds `values`, where its master gave `expected`.

    A write that left no unrounded values, as between a graph's replays, may have moved the scales but few codes. If
    those elements began again from their values each time, no step below one of the format would ever arrive.
    """
    factors = values / expected
    has_its_code = (factors - 1).abs() < _RESCALED
    has_its_code &= 2 * has_its_code.sum() > values.count_nonzero()  # other weights agree only by chance
    return torch.where(has_its_code, master * factors, values).to(master.dtype)


def followed(master: Tensor, tensor: "QuantizedTensor") -> Tensor:
    """An FP32 master, which follows its weight wherever that has other values than the master gives.

    It depends on values alone, so a run that loads its model and its optimizer keeps its masters in either order.
    """
    if (updated := unrounded.values_of(tensor)) is not None:
        return updated
    values = tensor._decode(torch.float32)

    def stored(source: Tensor) -> Tensor:
        return tensor._with(tensor.quantizer._cast(source))._decode(torch.float32)

    expected = stored(master)
    agrees = values == expected
    if not tensor._is_capturing():
        # A checkpoint may hold the weight, or its master, in the weight's dtype. That rounding moves the scales.
        for source in (expected, master):
            agrees |= (values == stored(source.to(tensor.dtype))).all()
    return master.where(agrees, _rescaled(master, expected, values))


def between_steps(tensor: "QuantizedTensor") -> Tensor | None:
    """A copy of its master in FP32, if an optimizer has one."""
    link = _linked.get(tensor._codes(), lambda: None)()
    master = None if link is None or tensor._is_capturing() else link.master()
    if master is None or (master.shape, master.device) != (tensor.shape, tensor.device):
        return None
    return followed(master.float(), tensor)


def master_of(tensor: "QuantizedTensor") -> Tensor | None:
    """Its master, if an optimizer that has it as a parameter is taking a step."""
    step = _local.step if is_stepping() else None
    if step is None or (optimizer := step.optimizer()) is None:
        return None
    if tensor._codes() not in step.params:  # `.data =` gives a parameter other codes
        shards: dict[Tensor, Any] = {each: local(each) for group in optimizer.param_groups for each in group["params"]}
        step.params = {shard._codes(): each for each, shard in shards.items() if hasattr(type(shard), "_codes")}
    if (param := step.params.get(tensor._codes())) is None:
        return None
    values = tensor._decode(tensor.dtype)
    master = step.masters.get(param, optimizer.state.get(param, {}).get(_MASTER))
    if master is not None and is_dtensor(master):
        master = local(master)
    updated = unrounded.values_of(tensor)
    if master is None or (master.shape, master.dtype, master.device) != (values.shape, values.dtype, values.device):
        master = values if updated is None else values.copy_(updated)
    elif updated is not None:
        master.copy_(updated)
    else:  # it follows whatever else has been written since
        rounded = tensor._with(tensor.quantizer._cast(master))._decode(torch.float32)
        # A state dict of 16 bits gives the same codes back, with scales that are a little off.
        same = (rounded - values).abs() <= 2 * torch.finfo(values.dtype).eps * values.abs()
        torch.where(same, master, _rescaled(master, rounded, values), out=master)
    step.masters[param] = master
    return master
