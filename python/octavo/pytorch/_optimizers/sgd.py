"""SGD with Transformer Engine's arguments."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.optimizers import Update
from octavo.pytorch._optimizers.base import ARGUMENTS, Group, Optimizer, zeros_like
from octavo.pytorch._optimizers.multi_tensor import Entry
from octavo.pytorch._torch import local


@with_arguments(ARGUMENTS)
class FusedSGD(Optimizer):
    """The steps of `torch.optim.SGD` in multi-tensor kernels, with master weights if you ask for them.

    For a parameter p with the gradient g and the momentum buffer m:

        g = g + weight_decay * p
        m = momentum * m + (1 - dampening) * g
        p = p - lr * m

    Args:
        {params, lr}
        momentum: How much of m carries over to the next step. With 0 there is no buffer, and the step goes along g.
        dampening: The share of each gradient that is left out of m, except in a parameter's first step.
        weight_decay: The weight decay.
        nesterov: Steps along `g + momentum * m` instead of m. It needs momentum, and no dampening.
        wd_after_momentum: Keeps the weight decay out of m, and adds it to the step instead.
        materialize_master_grads: No effect. It is accepted for programs written for Transformer Engine.
        master_weights: Updates an FP32 copy of each parameter, and rounds that to the parameter. The momentum is then
            in FP32 too.
        {set_grad_none, cast_weights}

    Example:
        ```python
        weight = torch.ones(4, requires_grad=True)
        optimizer = te.optimizers.FusedSGD([weight], lr=0.25, momentum=0.9)
        weight.sum().backward()
        optimizer.step()
        assert weight.tolist() == [0.75] * 4
        ```
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,  # only tunes Transformer Engine's speed under Apex's AMP
        master_weights: bool = False,
        set_grad_none: bool | None = None,
        cast_weights: bool = False,
    ) -> None:
        self.wd_after_momentum = wd_after_momentum
        self.master_weights = master_weights
        self.cast_weights = cast_weights
        self._sets_grad_none = set_grad_none is not False
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov})

    @property
    def _step_supports_amp_scaling(self) -> bool:  # type: ignore[override]
        """A parameter's first step is not dampened, so the host must know whether it was skipped."""
        return not any(group["dampening"] for group in self.param_groups)

    def _check_group(self, group: Group) -> None:
        self._check_numbers(group, "momentum")
        _checks.rate(self, "dampening", group["dampening"])
        self._check_unset(group, "maximize")
        fits = not group["nesterov"] or (group["momentum"] > 0 and group["dampening"] == 0)
        _checks.require(fits, self, "nesterov", "False without momentum or with dampening", group["nesterov"])

    def _step_group(self, group: Group, params: list[Tensor]) -> None:
        spec = Update(
            "sgd", follow_param=True, late_decay=bool(self.wd_after_momentum), nesterov=bool(group["nesterov"])
        )
        settings = {key: group[key] for key in ("lr", "weight_decay")}
        if not group["momentum"]:
            self._update(spec, settings, [self._entry(param) for param in params])
            return
        by_dampening: dict[float, list[Entry]] = {}
        for param in params:
            entry, state = self._entry(param), self.state[param]
            is_new = "momentum_buffer" not in state
            if is_new:
                self._before_new_state(param)
                state["momentum_buffer"] = zeros_like(param, self._state_dtype(param))
            entry["first"] = local(state["momentum_buffer"])
            by_dampening.setdefault(0 if is_new else group["dampening"], []).append(entry)
        for dampening, entries in by_dampening.items():
            self._update(spec, settings | {"momentum": group["momentum"], "dampening": dampening}, entries)
