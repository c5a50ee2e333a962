"""What the optimizers share: the loop over groups, masters for quantized parameters, loss scaling and loading."""

import collections
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo import _checks
from octavo._spec.optimizers import Update
from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS, is_capturing
from octavo.pytorch._optimizers import weight_copies
from octavo.pytorch._optimizers.adam_state import AdamState, Ledger, take_over
from octavo.pytorch._optimizers.masters import Writes, followed, is_quantized, precise_values, quantized_shard, write
from octavo.pytorch._optimizers.multi_tensor import Entry, PlanBudget, Settings, update
from octavo.pytorch._optimizers.steps import StepCount, add_missed_step, limit_missed_steps
from octavo.pytorch._quantization.updated_weights import Claim
from octavo.pytorch._torch import is_dtensor, local, shaped_like

Group = dict[str, Any]

MASTER = "master_param"
# A group of a later format must name it. One of this format does not, so that it stays the same as PyTorch's.
_FORMAT_VERSION = 1
_PARTIAL_STEPS = 4  # how many subsets of a group's parameters get plans of their own

ARGUMENTS = """
params: The parameters, or dicts that each describe a group of them, as for PyTorch's optimizers. A
    quantized parameter always gets a master weight, which is quantized again after each step.
lr: The learning rate. To schedule it in a captured step, make it a tensor on the GPU.
cast_weights: Has the parameters' layers keep FP8 copies of their weights, at two bytes a weight, which each step
    writes as it updates them. Layers that are called with `is_first_microbatch` get that in any case.
set_grad_none: False makes `zero_grad()` write zeros by default, instead of setting the gradients to None.
"""


def zeros_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    return shaped_like(param, torch.zeros(local(param).shape, dtype=dtype, device=param.device))


class Optimizer(torch.optim.Optimizer):
    """A subclass checks a group's settings in `_check_group`, and updates its parameters in `_step_group`."""

    # GradScaler then sets `grad_scale` and `found_inf` for the kernels, and does not wait for the device.
    _step_supports_amp_scaling = True
    _sets_grad_none = True
    _one_plan = True  # for the group that is taking its step
    master_weights = False
    cast_weights = False

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._own_attributes = tuple(vars(self))
        self._ledgers: dict[Tensor, Ledger] = {}
        self._forget_history()
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch's would drop what a subclass set before it called this class's constructor."""
        return super().__getstate__() | {
            name: getattr(self, name) for name in (*self._own_attributes, "_own_attributes")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading a state dict comes here too."""
        super().__setstate__(state)
        self._ledgers = {}
        self._forget_history()
        self._take_over_state()

    def _forget_history(self) -> None:
        """What only saves time, and so is neither copied nor saved."""
        self._writes = Writes()
        self._claims: list[Claim] = []
        self._plans: dict[int, PlanBudget] = collections.defaultdict(lambda: PlanBudget(_PARTIAL_STEPS))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_numbers(param_group, "lr", "weight_decay")
            self._check_group(param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if isinstance(step := param_group.get("step"), Tensor):  # a copy of another group would count in its tensor
            param_group["step"] = step.clone()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients.

        Args:
            set_to_none: Whether to set them to None instead of writing zeros. By default it does, unless the optimizer
                was built with `set_grad_none=False`.
        """
        super().zero_grad(self._sets_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Updates every parameter that has a gradient.

        `step(grad_scaler=scaler)` is also accepted, and means `scaler.step(optimizer)`.

        Args:
            closure: A function that computes the loss and its gradients, to be called first.

        Returns:
            What the closure returns, or None without one.
        """
        if grad_scaler is not None:
            _checks.require(closure is None, self, "closure", "None beside a grad_scaler", closure)
            return grad_scaler.step(self)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_all()
        return loss

    # GradScaler takes a deprecated path if it sees that argument.
    step.__signature__ = inspect.signature(lambda self, closure=None: None)  # type: ignore[attr-defined]

    @_torch.disable_dynamo
    @torch.no_grad()
    def _step_all(self) -> None:
        # Everything is checked before anything changes. A tied weight may be listed twice, and its entries would race.
        work = [
            (group, [p for p in dict.fromkeys(group["params"]) if self._is_ready(p)]) for group in self.param_groups
        ]
        self._take_over_state()
        self._check_moments_have_steps()
        self._check_step(work)
        for number, (group, params) in enumerate(work):
            is_whole = len(params) in (0, len(group["params"]))
            self._one_plan = is_whole or self._plans[number].admits(tuple(map(id, params)))
            quantized = [param for param in params if is_quantized(param)]
            for param in quantized:
                self._follow_writes(param)
            self._step_group(group, params)
            for param in quantized:
                self._requantize(param)
                self._writes.settle(param)
            self._unscale_gradients(params)
            # Cached FP8 weights and autograd both go by the version.
            torch.autograd.graph.increment_version(params + [local(p) for p in params if is_dtensor(p)])

    def _take_over_state(self) -> None:
        """Code such as `ZeroRedundancyOptimizer` writes to `state` without `load_state_dict`."""
        for group in filter(self._is_adam, self.param_groups):
            if taken := take_over(type(self).__name__, self.state, self._ledgers, group):
                self._ledgers = {param: ledger for param, ledger in self._ledgers.items() if param in self.state}
                self._finish_taking_over(group, taken)

    def _is_adam(self, group: Group) -> bool:
        return "exp_avg" in self._state_names(group)

    def _finish_taking_over(self, group: Group, params: list[Tensor]) -> None:
        """For what a subclass must do to these parameters' state, which came from elsewhere."""

    def _check_moments_have_steps(self) -> None:
        for group in filter(self._is_adam, self.param_groups):
            for param in group["params"] if "step" not in group and group.get("bias_correction", True) else ():
                second = self.state.get(param, {}).get("exp_avg_sq")
                if second is not None and not self._ledgers[param].has_own_moments and local(second).any():
                    raise ValueError(
                        f"{type(self).__name__}: a parameter has moments from elsewhere, but no count of their steps "
                        'to correct their bias by; load the whole state_dict(), or set "step" in its state or group'
                    )

    def _start_counting(self, param: Tensor, group: Group) -> None:
        """For a parameter that is about to get its first moments."""
        self._before_new_state(param)
        count = StepCount(group, param.device, group.get("step", 0))
        self._ledgers[param] = Ledger(count, has_own_moments=True)
        self.state[param] = AdamState.of(self.state[param], self._ledgers[param])
        self.state[param].pop("step", None)

    def _count(self, param: Tensor) -> StepCount:
        count = self._ledgers[param].count
        assert count is not None
        return count

    def _check_step(self, work: list[tuple[Group, list[Tensor]]]) -> None:
        """A subclass's last chance to refuse a step of these parameters."""

    def _unscale_gradients(self, params: list[Tensor]) -> None:
        """As GradScaler leaves them where it unscales. After the step, which thus loses nothing to FP16's range."""
        if (scale := getattr(self, "grad_scale", None)) is None or not params:
            return
        gradients = [gradient for gradient in map(self._grad, params) if gradient is not None]
        entries = [{"gradient": shard, "param": shard} for shard in map(local, gradients)]
        update(Update("scale"), {"gain": local(scale).reciprocal()}, entries, self._one_plan)
        torch.autograd.graph.increment_version(gradients)

    def _is_ready(self, param: Tensor) -> bool:
        gradient = self._grad(param)
        if gradient is None:
            return False
        if param.dtype not in FLOATS or gradient.dtype not in FLOATS or gradient.layout is not torch.strided:
            raise TypeError(
                f"{type(self).__name__}: parameters and gradients must be dense, and float32, float16 or bfloat16, got "
                f"{param.dtype} with a gradient of {gradient.dtype} and {gradient.layout}"
            )
        if gradient.shape != param.shape:
            _checks.require(False, self, "a gradient's shape", f"its parameter's, {param.shape}", gradient.shape)
        return True

    def _grad(self, param: Tensor) -> Tensor | None:
        return param.grad

    def _gradient(self, param: Tensor) -> Tensor:
        """That of this rank's shard."""
        gradient = self._grad(param)
        assert gradient is not None
        if type(gradient) is Tensor:
            return gradient
        if is_dtensor(gradient) and is_dtensor(param) and gradient.placements != param.placements:
            gradient = gradient.redistribute(placements=param.placements)
        return local(gradient)

    def _has_master(self, param: Tensor) -> bool:
        """A quantized parameter always has one, since it is too coarse to take a step."""
        return self.master_weights or is_quantized(param)

    def _state_dtype(self, param: Tensor, name: str = "momentum_buffer") -> torch.dtype:
        return param.dtype if name == "momentum_buffer" and not self._has_master(param) else torch.float32

    def _entry(self, param: Tensor) -> Entry:
        entry = {"gradient": self._gradient(param)}
        if self._has_master(param):
            entry["master"] = local(self._weights(param))
        return entry if is_quantized(param) else entry | {"param": local(param)}

    def _weights(self, param: Tensor) -> Tensor:
        """What a step updates."""
        if not self._has_master(param):
            return param
        if MASTER not in self.state[param]:
            self._before_new_state(param)
            self.state[param][MASTER] = shaped_like(param, precise_values(param))
        master: Tensor = self.state[param][MASTER]
        return master

    def _follow_writes(self, param: Tensor) -> None:
        if MASTER in self.state[param] and self._writes.may_have_changed(param):
            self._store(param, MASTER, followed(local(self._stored(param, MASTER)), param))

    def _requantize(self, param: Tensor) -> None:
        master = self._stored(param, MASTER)
        if (found_inf := getattr(self, "found_inf", None)) is None:
            write(param, master)
            return
        # A skipped step must leave even the codes that were not made from this master.
        shard = quantized_shard(param)
        before = {name: part.clone() for name, part in shard._parts().items()}
        write(param, master)
        skipped = local(found_inf).to(param.device).reshape(()) != 0
        for name, part in shard._parts().items():
            codes = part.view(torch.uint8) if part.itemsize == 1 else part
            torch.where(skipped, before[name].view(codes.dtype), codes, out=codes)

    def _update(self, spec: Update, settings: Settings, entries: Sequence[Entry], unscales: bool = True) -> None:
        scaling = {"found_inf": getattr(self, "found_inf", None)}
        if unscales:
            scaling["grad_scale"] = getattr(self, "grad_scale", None)
        settings = {**settings, **scaling}
        if spec.rule != "momentum":
            if self.cast_weights:
                weight_copies.claim(self._claims, entries)
            entries = weight_copies.update(spec, settings, entries, self._one_plan)
        update(spec, settings, entries, self._one_plan)

    def _adam_step(self, spec: Update, group: Group, entries: dict[Tensor, Entry], on_device: bool) -> None:
        """Every group counts every step that is not skipped, whichever of its parameters have gradients."""
        # An empty group counts where the others do.
        device = next((each["params"][0].device for each in (group, *self.param_groups) if each["params"]), None)
        capturing = device is not None and is_capturing(device)
        if capturing and not on_device:
            raise RuntimeError(f"{type(self).__name__}: capturing a step needs capturable=True")
        others = group["params"] if len(entries) < len(group["params"]) else ()
        idle = {p: self._count(p) for p in others if p not in entries and "exp_avg" in self.state.get(p, ())}
        behind = {param: count for param in entries if (count := self._count(param)).is_behind}
        step = group.get("step", 0)
        step = torch.as_tensor(step).to(device, torch.int32) if on_device else int(step)
        limit_missed_steps(behind | {param: count for param, count in idle.items() if count.is_behind}, step)
        taken: int | Tensor = 1
        if on_device and (found_inf := getattr(self, "found_inf", None)) is not None:
            taken = (local(found_inf).to(device).reshape(()) == 0).int()
        step += taken  # a tensor in place, where a graph reads it
        group["step"] = step
        add_missed_step(idle, taken)
        # A graph reads the counts in any case, since other steps may come between its replays.
        if capturing or behind:
            for param, entry in entries.items():
                entry["missed"] = self._count(param).missed(param.device)
        beta1, beta2 = group["betas"]
        settings = {key: group[key] for key in ("step", "lr", "eps", "weight_decay")}
        self._update(spec, settings | {"beta1": beta1, "beta2": beta2}, list(entries.values()))

    def _before_new_state(self, param: Tensor) -> None:
        if is_capturing(param.device):
            raise RuntimeError(f"{type(self).__name__}: take a step before capturing one, or replays clear the state")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike PyTorch's, this rounds no state to its parameter's dtype, and keeps the settings not saved."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def convert(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            for group in saved["param_groups"]:
                version = group.get("octavo_format_version", _FORMAT_VERSION)
                _checks.require(
                    version == _FORMAT_VERSION, self, "the saved format version", str(_FORMAT_VERSION), version
                )
            sizes = [
                [len(group["params"]) for group in groups] for groups in (self.param_groups, saved["param_groups"])
            ]
            _checks.require(sizes[0] == sizes[1], self, "the sizes of the saved groups", str(sizes[0]), sizes[1])
            groups = []
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                group = {**{key: value for key, value in own.items() if key != "step"}, **theirs}
                states = [dict(saved["state"].get(number, {})) for number in theirs["params"]]
                steps = self._take_steps(group, states)
                groups.append(group)
                self._check_group(groups[-1] | {"params": own["params"]})
                for place, (param, state) in enumerate(zip(own["params"], states, strict=True)):
                    if MASTER in state and not self._has_master(param):
                        raise ValueError(
                            f"{type(self).__name__}: the saved state has master weights, and this has none"
                        )
                    if state:
                        names, expected = state.keys() - {MASTER}, self._state_names(groups[-1])
                        _checks.require(not names or names == expected, self, "a saved state", f"of {expected}", names)
                        loaded[param] = self._convert_state(param, state)
                        if "exp_avg" in state and place in steps:
                            loaded[param]["step"] = steps[place]
            return {"state": {}, "param_groups": groups}

        def install(_: object) -> None:
            self.state.update(loaded)
            self._take_over_state()

        with self.register_load_state_dict_pre_hook(convert), self.register_load_state_dict_post_hook(install, True):
            super().load_state_dict(state_dict)

    def _take_steps(self, group: Group, states: list[dict[str, Any]]) -> dict[int, int]:
        """Takes parameters' own steps, which `torch.optim.AdamW` also saves, out of a group's saved state."""
        return {place: int(state.pop("step")) for place, state in enumerate(states) if "step" in state}

    def _state_names(self, group: Group) -> set[str]:
        return {"momentum_buffer"}

    def _convert_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        return {
            name: shaped_like(param, self._own_copy(param, name, value, self._state_dtype(param, name)))
            for name, value in saved.items()
            if value is not None
        }

    def _own_copy(self, param: Tensor, name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
        shard, shape = local(value).detach(), local(param).shape
        _checks.require(shard.shape == shape, self, f"the shape of {name}", f"its parameter's, {shape}", shard.shape)
        return shard.to(param.device, dtype, memory_format=torch.contiguous_format, copy=True)

    def _stored(self, param: Tensor, name: str) -> Tensor:
        value: Tensor = self.state[param][name]
        return value

    def _store(self, param: Tensor, name: str, shard: Tensor) -> None:
        local(self.state[param][name]).copy_(shard)

    def _check_numbers(self, group: Group, *names: str, below: float = math.inf) -> None:
        for name in names:
            values = group[name] if name == "betas" else [group[name]]
            fits = len(values) == 1 + (name == "betas") and all(
                torch.as_tensor(value).numel() == 1 and 0 <= value < below for value in values
            )
            kind = "two numbers" if name == "betas" else "a number"
            _checks.require(fits, self, name, f"{kind} of at least 0 and below {below}", group[name])

    def _check_unset(self, group: Group, *names: str) -> None:
        for name in names:
            _checks.require(not group.get(name), self, name, "False", group.get(name))

    def _check_group(self, group: Group) -> None:
        raise NotImplementedError

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        raise NotImplementedError
