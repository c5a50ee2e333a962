"""What the stacked experts of any model become that uses the experts interface of Hugging Face Transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec import ops
from octavo._spec.blocks import Activation, ExpertLinear, ExpertMlps, Experts, within
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import autocast_dtype, run
from octavo.pytorch._layers.experts.inputs import add_experts
from octavo.pytorch._layers.experts.permutation import merge_copies, spread_copies
from octavo.pytorch._models import stock
from octavo.pytorch._models.converted import Converted, takes
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor

GATED = {"silu": "swiglu", "gelu_tanh": "geglu", "relu": "reglu"}  # the core's activations, by the roles of modules
_UNGATED = {"silu": "silu", "gelu_tanh": "gelu", "relu": "relu", "squared_relu": "srelu"}
# Kept copies would take a byte for each weight of the model, and on every rank of FSDP.
_LINEAR = ExpertLinear(recast=True)
_ARGUMENTS = ("hidden_states", "top_k_index", "router_indices", "top_k_weights", "routing_weights")


def stack_names(experts: Any) -> tuple[str, str]:
    """The attributes that hold the weights of the first product and of the second."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def refusal(experts: Any, code: stock.Code) -> str | None:
    """Why a module with the interface stays as it is."""
    if "forward" in vars(experts) or not code.is_stock():
        return "its forward has been replaced"
    if not stock.has_library_experts(experts, code):
        return f"its experts_implementation, {experts.config._experts_implementation}, is not Transformers' own code"
    if not isinstance(getattr(experts, "num_experts", None), int):
        return "it does not tell its num_experts"
    for name in stack_names(experts):
        weight = _torch.own_parameters(experts).get(name)
        if weight is None or weight.dim() != 3:
            return f"it has no parameter {name} of three axes"
        own = _torch.local(weight)
        if type(own) not in _torch.PLAIN or weight.dtype not in native.FLOATS:
            return f"its {name} is a {type(own).__name__} of {weight.dtype}"
    return None


class Stack(NamedTuple):
    """One linear layer of every expert."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool  # the weight is [experts, in, out]
    state: ScalingState

    def add_to(self, request: Request, name: str) -> None:
        add_experts(request, name, [self.weight], self.bias, self.state, False, None, self.transposed, _LINEAR.recast)


class Mlps(NamedTuple):
    """Experts whose activation the core has."""

    fc1: Stack
    fc2: Stack
    activation: Activation
    interleaved: bool = False

    def options(self) -> ExpertMlps:
        return ExpertMlps(_LINEAR, _LINEAR, self.interleaved)

    def add_to(self, request: Request, block: str) -> None:
        self.fc1.add_to(request, within(block, "experts.fc1"))
        self.fc2.add_to(request, within(block, "experts.fc2"))


def _sorted(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's row, each row's expert and each expert's count of rows, as the block `experts` finds them."""
    ids, order = choices.where(choices >= 0, experts).flatten().sort(stable=True)
    rows = torch.arange(len(order), device=order.device)
    positions = torch.empty_like(order).scatter(0, order, rows).view(choices.shape)
    positions = positions.where(choices < experts, -1).where(choices >= 0, len(order))
    counts = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)).diff()
    return positions.int(), ids.clamp(max=experts - 1), counts


class ConvertedExperts(Converted):
    """A choice past the last expert is skipped, as under Transformers' expert parallelism."""

    _gemms = 2
    _was_in_fp8 = False  # sharding and offloading leave only a stack's decoded values

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._scale_each_expert()

    def __setattr__(self, name: str, value: Any) -> None:
        # Pruning and expert parallelism change the count, and nothing tells which experts have stayed.
        recounts = name == "num_experts" and isinstance(value, int) and value != vars(self).get(name, value)
        super().__setattr__(name, value)
        if recounts:
            self._scale_each_expert()
        if isinstance(value, QuantizedTensor):
            self._was_in_fp8 = True

    def _scale_each_expert(self: Any) -> None:
        self._scaling = [ScalingState(self.num_experts) for _ in range(self._gemms)]

    def _stacks(self: Any, x: Tensor) -> list[Stack] | None:
        """None unless the core computes with these parameters what PyTorch would."""
        stacks = []
        for name, state in zip(stack_names(self), self._scaling, strict=True):
            weight = getattr(self, name)  # once, since a parametrization runs at each reading
            bias = getattr(self, f"{name}_bias") if self.has_bias else None
            if not takes(x, weight, bias) or weight.dim() != 3 or weight.shape[0] != self.num_experts:
                return None
            stacks.append(Stack(weight, bias, bool(self.is_transposed), state))
        return stacks if stacks[1].weight.shape[2 if self.is_transposed else 1] == x.shape[-1] else None

    def _mlps(self: Any, stacks: list[Stack], block: str) -> Mlps | None:
        """None if the gate, or what follows the second product, is the model's to compute."""
        gate = stock.gate_of(self, self._original)
        if gate == "clamped":
            limit, alpha = self.limit, self.alpha
            if not (isinstance(limit, (int, float)) and isinstance(alpha, (int, float)) and 0 <= limit < 1e38):
                return None
            activation = Activation("clamped_swiglu", block, float(limit), float(alpha))
            return Mlps(stacks[0], stacks[1], activation, True)
        name = None if gate is None else (GATED if self.has_gate else _UNGATED).get(stock.role_of(self.act_fn) or "")
        return None if name is None else Mlps(stacks[0], stacks[1], Activation(name, block))

    def _adapts_codes(self) -> bool:
        """Whether a parametrization, such as PEFT's LoRA, changes FP8 weights. Rounding would undo a small change."""
        parametrizations = _torch.own_children(self).get("parametrizations")
        return parametrizations is not None and (
            self._was_in_fp8 or any(isinstance(each, QuantizedTensor) for each in parametrizations.parameters())
        )

    def _call(self, request: Request, spec: ops.OpSpec) -> Tensor:
        request.module_name = self.name
        if self._adapts_codes():
            return run(request, spec)[0]
        return self._under_recipe(run, request, spec, self._caller)[0]

    def _in_one_call(self, x: Tensor, choices: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
        request = Request("experts", "x", x)
        request.inputs.update(choices=choices.int().contiguous(), probs=probs)
        mlps.add_to(request, "")
        return self._call(
            request, ops.Sequential((Experts(mlps.activation, experts=mlps.options()),), "", request.label)
        )

    def _product(self, rows: Tensor, counts: Tensor, stack: Stack) -> Tensor:
        request = Request("grouped_linear", "x", rows)
        request.inputs["counts"] = counts
        stack.add_to(request, "")
        return self._call(request, ops.Grouped(recast=_LINEAR.recast))

    def _around_own_gate(self: Any, x: Tensor, choices: Tensor, probs: Tensor, stacks: Sequence[Stack]) -> Tensor:
        positions, ids, counts = _sorted(choices, self.num_experts)
        rows = spread_copies(
            x.to(autocast_dtype(x.device) or x.dtype), positions.where(choices >= 0, -1), choices.numel()
        )
        hidden = self._product(rows, counts, stacks[0])
        rows = self._product(self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden), counts, stacks[1])
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, ids)
        return merge_copies(rows, positions, probs)

    def _takes_call(self, x: Any, choices: Any, probs: Any) -> bool:
        if not (self._may_stand_in(x) and stock.has_library_experts(self, self._original) and stock.is_plain(probs)):
            return False
        if native.watch.exporter is not None or not isinstance(choices, Tensor) or _torch.is_dtensor(choices):
            return False
        fits = x.dim() == probs.dim() == 2 and choices.shape == probs.shape and probs.shape[0] == x.shape[0]
        return bool(fits and choices.dtype in (torch.int32, torch.int64) and probs.shape[1] > 0)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, *[keywords[name] for name in _ARGUMENTS if name in keywords])
        is_taken = len(given) == len(arguments) + len(keywords) == 3 and self._takes_call(*given)
        stacks = self._stacks(given[0]) if is_taken else None
        if stacks is None:
            return super().forward(*arguments, **keywords)
        x, choices, probs = given
        mlps = None if stock.is_intercepted() else self._mlps(stacks, "")
        if mlps is None:
            return self._around_own_gate(x, choices, probs, stacks).to(x.dtype)
        return self._in_one_call(x, choices, probs, mlps).to(x.dtype)
