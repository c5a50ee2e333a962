"""Adam and AdamW with Transformer Engine's arguments and state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.optimizers import Update
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._optimizers import narrow, zero
from octavo.pytorch._optimizers.adam_state import AdamState, Ledger
from octavo.pytorch._optimizers.base import ARGUMENTS, MASTER, Group, Optimizer, zeros_like
from octavo.pytorch._optimizers.masters import is_quantized, precise_values, write
from octavo.pytorch._optimizers.multi_tensor import Entry
from octavo.pytorch._optimizers.narrow import SCALED, narrowed
from octavo.pytorch._torch import local, shaped_like

_PARTS = {"exp_avg": "first", "exp_avg_sq": "second", MASTER: "master"}
_SCALE_INV = ".scale_inv"


@with_arguments(ARGUMENTS)
class FusedAdam(Optimizer):
    """AdamW, or Adam, in multi-tensor kernels, with master weights and narrow state if you ask for them.

    For a parameter p with the gradient g, at its step t:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p)

    The state's keys are `exp_avg` for m, `exp_avg_sq` for v, and `master_param`. `load_state_dict` also takes the state
    of `torch.optim.AdamW`. docs/optimizers.md is the guide.

    Args:
        {params, lr}
        betas: The pair (beta1, beta2).
        eps: What is added to the root in the denominator.
        weight_decay: The weight decay. Unlike that of `torch.optim.AdamW`, it is 0 by default.
        amsgrad: Not supported. True raises `RuntimeError`.
        bias_correction: Whether to divide the moments by `1 - beta^t`.
        adam_w_mode: False gives plain Adam, which adds `weight_decay * p` to the gradient instead.
        capturable: Keeps the count of steps on the device. A step can then be captured in a CUDA graph, and
            `GradScaler` need not wait for the device.
        master_weights: Updates a more precise copy of each parameter, and rounds that to the parameter.
        master_weight_dtype: The dtype of those copies: float32 or float16.
        exp_avg_dtype: The dtype in which m is stored: float32, bfloat16, float16, or uint8 for E4M3. The last two have
            a scale for every 256 elements. State that is narrower than FP32 is rounded at random.
        exp_avg_sq_dtype: The same for v.
        use_decoupled_grad: Reads each gradient from `param.decoupled_grad`, which may have another dtype than the
            parameter.
        store_param_remainders: With `master_weights`, stores as the master of a bfloat16 parameter only the 16 bits
            that extend it to FP32.
        {set_grad_none, cast_weights}

    Example:
        ```python
        layer = te.Linear(32, 16, params_dtype=torch.bfloat16, device="cpu")
        optimizer = te.optimizers.FusedAdam(layer.parameters(), lr=1e-3, master_weights=True)
        layer(torch.randn(4, 32, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        assert optimizer.get_unscaled_state(layer.weight, "master_param").dtype == torch.float32
        ```
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
        cast_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam: the AMSGrad variant is not supported")
        for name, dtype in (("exp_avg_dtype", exp_avg_dtype), ("exp_avg_sq_dtype", exp_avg_sq_dtype)):
            _checks.require(dtype in (*FLOATS, torch.uint8), self, name, "float32, float16, bfloat16 or uint8", dtype)
        wide = master_weight_dtype is torch.float32
        fits = wide or (master_weight_dtype is torch.float16 and not store_param_remainders)
        expected = "float32, or float16 without store_param_remainders"
        _checks.require(fits, self, "master_weight_dtype", expected, master_weight_dtype)
        self.adam_w_mode = adam_w_mode
        self.capturable = self._step_supports_amp_scaling = capturable
        self.master_weights = master_weights
        self.cast_weights = cast_weights
        self.use_decoupled_grad = use_decoupled_grad
        self.store_param_remainders = store_param_remainders and master_weights
        self._sets_grad_none = set_grad_none is not False
        self._dtypes = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype, MASTER: master_weight_dtype}
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        zero.adapt(FusedAdam)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Clears the gradients, and under `use_decoupled_grad` each `decoupled_grad` too.

        Args:
            set_to_none: Whether to set them to None instead of writing zeros. By default it does, unless the optimizer
                was built with `set_grad_none=False`.
        """
        super().zero_grad(set_to_none)
        for param in (param for group in self.param_groups for param in group["params"] if self.use_decoupled_grad):
            if self._sets_grad_none if set_to_none is None else set_to_none:
                param.decoupled_grad = None
            elif (gradient := self._grad(param)) is not None:
                gradient.zero_()

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Gives a parameter the state that it starts with, which its first step would do otherwise.

        Args:
            param: One of this optimizer's parameters.
            store_param_remainders: Whether its master is a remainder. The default is the optimizer's setting.
        """
        self._start(param, self._group_of(param), store_param_remainders)

    def _group_of(self, param: Tensor) -> Group:
        return next((group for group in self.param_groups if any(param is each for each in group["params"])), {})

    def _start(self, param: Tensor, group: Group, store_param_remainders: bool | None = None) -> None:
        self._start_counting(param, group)
        for name in ("exp_avg", "exp_avg_sq"):
            self.state[param][name] = zeros_like(param, self._dtypes[name])
            if self._dtypes[name] in SCALED:
                blocks = -(-local(param).numel() // narrow.BLOCK)
                self._ledgers[param].scale_invs[name] = torch.ones(blocks, dtype=torch.float32, device=param.device)
        self._add_master(
            param, self.store_param_remainders if store_param_remainders is None else store_param_remainders
        )

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """Reads one of a parameter's states, in whatever dtype that is stored.

        Args:
            param: A parameter that has state.
            state_name: `"exp_avg"`, `"exp_avg_sq"` or `"master_param"`.

        Returns:
            The values in FP32, or a remainder as it is, in int16. Only state that is narrower than FP32 is copied for
            this, so otherwise the result is the state itself.
        """
        self._take_over_entry(param)
        stored: Tensor = self.state[param][_checks.one_of(self, "state_name", state_name, self.state.get(param, {}))]
        if stored.dtype in SCALED:
            return narrow.decoded(stored, self._ledgers[param].scale_invs[state_name])
        return stored.float() if stored.is_floating_point() else stored

    def _take_over_entry(self, param: Tensor) -> None:
        """Looks at the whole state only if it must, since trainers ask about every parameter in turn."""
        state, ledger = self.state.get(param, {}), self._ledgers.get(param)
        if "exp_avg" in state and (ledger is None or getattr(state, "ledger", None) is not ledger):
            self._take_over_state()

    def _finish_taking_over(self, group: Group, params: list[Tensor]) -> None:
        """Brings their state into this optimizer's dtypes."""
        for param in params:
            state, scale_invs = self.state[param], self._ledgers[param].scale_invs
            for name in [name for name in self._dtypes if name in state]:
                if (value := state[name]).dtype not in SCALED:
                    scale_invs.pop(name, None)
                is_whole = value.dtype not in SCALED or name in scale_invs
                if value.dtype is torch.int16 or (value.dtype is self._dtypes[name] and is_whole):
                    continue
                scale_inv = scale_invs.pop(name, None)
                self._store(param, name, value.float() if scale_inv is None else narrow.decoded(value, scale_inv))

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Writes one of a parameter's states in place. The values of a master are written to the parameter too.

        Args:
            param: One of this optimizer's parameters.
            state_name: `"exp_avg"`, `"exp_avg_sq"` or `"master_param"`.
            unscaled_state: The values, as `get_unscaled_state` gives them.
        """
        self._take_over_entry(param)
        self._store(param, state_name, unscaled_state)
        # Moments that are set before a parameter's first step come from a run that has had the group's steps.
        count = self._count(param)
        if state_name != MASTER and count.is_behind and count.own() == 0:
            count.forget_missed()
        if state_name == MASTER and unscaled_state.is_floating_point():
            self._write_param(param)

    def _write_param(self, param: Tensor) -> None:
        """Otherwise the next step would take the parameter for the later write."""
        master = self._stored(param, MASTER)
        if self._dtypes[MASTER] in SCALED and not is_quantized(param):
            # The parameter was rounded from a value up to one of the master's last places away.
            values, slack = local(master), local(master).abs() * 2**-10
            least, most = ((values + side * slack).to(param.dtype) for side in (-1, 1))
            master = local(param).where((least <= local(param)) & (local(param) <= most), values)
        write(param, master)
        torch.autograd.graph.increment_version(param)

    def _store(self, param: Tensor, name: str, shard: Tensor) -> None:
        codes, scale_inv = self._encode(param, name, shard)
        if "exp_avg" not in self.state[param]:
            self._start(param, self._group_of(param))
        old = self.state[param].get(name)
        if old is not None and old.dtype == codes.dtype:
            local(old).copy_(codes)
        else:
            self.state[param][name] = shaped_like(param, codes)
        if scale_inv is not None:
            self._ledgers[param].scale_invs.setdefault(name, scale_inv).copy_(scale_inv)

    def state_dict(self) -> dict[str, Any]:
        """It holds unscaled values, so an optimizer with other dtypes can load it."""

        def unscale(_: object, saved: dict[str, Any]) -> None:
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                for param, number in zip(own["params"], theirs["params"], strict=True):
                    if number in saved["state"]:
                        saved["state"][number] = {key: self.get_unscaled_state(param, key) for key in self.state[param]}
                self._save_steps(own, theirs)

        self._take_over_state()
        with self.register_state_dict_post_hook(unscale, prepend=True):
            return super().state_dict()

    def _save_steps(self, group: Group, saved_group: Group) -> None:
        """Only if a parameter has missed steps. Otherwise the state is the same as Transformer Engine's.

        They get no key of their own, since torch.distributed.checkpoint needs the same keys in a run and in its files.
        """
        counts = [self._count(p) if "exp_avg" in self.state.get(p, ()) else None for p in group["params"]]
        if not any(count and count.is_behind for count in counts):
            return
        whole = int(group.get("step", 0))
        steps = tuple(count.own() if count else whole for count in counts)
        if set(steps) != {whole} and group["bias_correction"]:
            saved_group["bias_correction"] = steps

    def _take_steps(self, group: Group, states: list[dict[str, Any]]) -> dict[int, int]:
        steps, listed = super()._take_steps(group, states), group["bias_correction"]
        if not isinstance(listed, (tuple, list)):
            return steps
        group["bias_correction"] = True
        fits = bool(steps) or len(listed) == len(states)
        _checks.require(fits, self, "the saved steps of a group", f"one for each of {len(states)} parameters", listed)
        return steps or dict(enumerate(listed))

    def _state_names(self, group: Group) -> set[str]:
        return {"exp_avg", "exp_avg_sq"}

    def _convert_state(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        _checks.require("exp_avg" in saved, self, "a saved state", "one with moments", list(saved))
        state = AdamState.of({}, ledger := Ledger())
        for name, value in saved.items():
            codes, scale_inv = self._encode(param, name, value)
            state[name] = shaped_like(param, codes)
            if scale_inv is not None:
                ledger.scale_invs[name] = scale_inv
        return state

    def _encode(self, param: Tensor, name: str, value: Tensor) -> tuple[Tensor, Tensor | None]:
        dtype = self._dtypes[_checks.one_of(self, "the name of a state", name, self._dtypes)]
        is_remainder = name == MASTER and self.store_param_remainders and self._can_have_remainder(param)
        expected = "int16, a remainder" if is_remainder else "float32, float16 or bfloat16"
        fits = value.dtype is torch.int16 if is_remainder else value.dtype in FLOATS
        _checks.require(fits, self, f"the dtype of {name}", expected, value.dtype)
        if is_remainder or dtype not in SCALED:
            return self._own_copy(param, name, value, torch.int16 if is_remainder else dtype), None
        return narrowed(self._own_copy(param, name, value, torch.float32), dtype, name == "exp_avg_sq")

    @staticmethod
    def _can_have_remainder(param: Tensor) -> bool:
        return param.dtype is torch.bfloat16 and not is_quantized(param)

    def _add_master(self, param: Tensor, as_remainder: bool) -> None:
        if not self._has_master(param):
            return
        if as_remainder and self._can_have_remainder(param):
            self.state[param][MASTER] = zeros_like(param, torch.int16)
            return
        master = precise_values(param)
        if self._dtypes[MASTER] in SCALED:
            master, self._ledgers[param].scale_invs[MASTER] = narrowed(master, self._dtypes[MASTER], False)
        self.state[param][MASTER] = shaped_like(param, master)

    def _stored(self, param: Tensor, name: str) -> Tensor:
        return self.get_unscaled_state(param, name)

    def _grad(self, param: Tensor) -> Tensor | None:
        return getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad

    def _check_group(self, group: Group) -> None:
        self._check_numbers(group, "eps")
        self._check_numbers(group, "betas", below=1)
        self._check_unset(group, "amsgrad", "maximize")
        theirs = bool(group.get("decoupled_weight_decay", self.adam_w_mode))  # PyTorch's name for it
        fits = theirs == bool(self.adam_w_mode) or not group["weight_decay"]
        _checks.require(fits, self, "adam_w_mode", f"{theirs}, like decoupled_weight_decay", self.adam_w_mode)

    def _entry(self, param: Tensor) -> Entry:
        state, quantized = self.state[param], is_quantized(param)
        if (self.master_weights or quantized) and MASTER not in state:  # it was loaded without one
            self._add_master(param, self.store_param_remainders)
        entry = {"gradient": self._gradient(param)}
        if not quantized:
            entry["param"] = local(param)
        for name, part in _PARTS.items():
            if name in state:
                stored = entry[part] = local(state[name])
                if (dtype := stored.dtype) is torch.int16:
                    entry[part] = stored.view(torch.bfloat16)
                elif dtype in SCALED:
                    entry[part + _SCALE_INV] = self._ledgers[param].scale_invs[name]
        return entry

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            if "exp_avg" not in self.state[param]:
                self._start(param, group)
        spec = Update(
            "adam", follow_param=True, late_decay=bool(self.adam_w_mode), bias_correction=bool(group["bias_correction"])
        )
        self._adam_step(spec, group, {param: self._entry(param) for param in params}, self.capturable)
