"""Master weights for optimizers that know nothing of quantized parameters, such as those of `torch.optim`.

The arithmetic of a step goes to a master in the parameter's dtype, so it is that of a plain parameter. The master is
kept in the optimizer's state, and so in its state dict.
"""

import functools
import threading
import weakref
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from octavo.pytorch import _torch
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


_local = _Local()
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


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_torch.disable_dynamo(_begin))
    register_optimizer_step_post_hook(_torch.disable_dynamo(_end))


def is_stepping() -> bool:
    """A step that raises never reaches `_end`, so its caller must still be on the stack."""
    if _local.step is not None and all(frame.f_code.co_filename != _HOOKS_CALLER for frame, _ in walk_stack(None)):
        _local.step = None
    return _local.step is not None


def rescaled(master: Tensor, expected: Tensor, values: Tensor) -> Tensor:
    """The master for a weight that has been written: it holds `values`, where its master gave `expected`.

    A decay or a normalization between steps moves the scales, and with them every value, but leaves most codes. If
    those elements began again from their values each time, no step below one of the format would ever arrive.
    """
    factors = values / expected
    has_its_code = (factors - 1).abs() < _RESCALED
    has_its_code &= 2 * has_its_code.sum() > values.count_nonzero()  # other weights agree only by chance
    return torch.where(has_its_code, master * factors, values).to(master.dtype)


def master_of(tensor: "QuantizedTensor") -> Tensor | None:
    """Its master, if an optimizer that has it as a parameter is taking a step."""
    step = _local.step if is_stepping() else None
    if step is None or (optimizer := step.optimizer()) is None:
        return None
    if tensor._codes() not in step.params:  # `.data =` gives a parameter other codes
        shards: dict[Tensor, Any] = {each: local(each) for group in optimizer.param_groups for each in group["params"]}
        step.params = {shard._codes(): each for each, shard in shards.items() if type(shard) is type(tensor)}
    if (param := step.params.get(tensor._codes())) is None:
        return None
    values = tensor._decode(tensor.dtype)
    master = step.masters.get(param, optimizer.state.get(param, {}).get(_MASTER))
    if master is not None and is_dtensor(master):
        master = local(master)
    if master is None or (master.shape, master.dtype, master.device) != (values.shape, values.dtype, values.device):
        master = values
    else:  # it follows whatever else has been written since
        rounded = tensor._with(tensor.quantizer._cast(master))._decode(torch.float32)
        # A state dict of 16 bits gives the same codes back, with scales that are a little off.
        same = (rounded - values).abs() <= 2 * torch.finfo(values.dtype).eps * values.abs()
        torch.where(same, master, rescaled(master, rounded, values), out=master)
    step.masters[param] = master
    return master
