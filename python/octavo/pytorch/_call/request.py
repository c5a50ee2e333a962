"""The tensors of one native call. Modules add theirs as they describe themselves, and `run` does the rest."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.ops import StoredWeight
from octavo._spec.settings import RecipeSpec, role_name
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.delayed_wgrad import DelayedWgrads
from octavo.pytorch._bridge.ragged import RowCounts
from octavo.pytorch._call.parallel import Parallelism
from octavo.pytorch._quantization import recompute
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._quantization.weights import Copies, Kept, stored_copies

RngTracker = Callable[[], Any] | None


def forked(tracker: RngTracker, name: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """The context in which a layer draws random numbers."""
    if tracker is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = tracker().fork(*([name] if name else []))
    return context


class LinearLayer(NamedTuple):
    """What a call must know of a linear layer besides its inputs."""

    name: str  # of its block
    weights: Sequence[Tensor]  # row ranges of one matrix; or the experts' matrices, or their stack
    state: ScalingState
    accumulates: bool = False  # into the `main_grad` of its only weight, or of each expert's
    grouped: bool = False
    role: str | None = None  # its name for a custom recipe, if that is not the module's and the block's
    has_separate_experts: bool = False  # whose gradients the core gives as one stack, knowing no `main_grad`
    transposed: bool = False  # a stack of experts, [experts, in, out]
    recasts: bool = False  # experts whose backward pass casts them again


class Check(NamedTuple):
    """What the host does on every call, also a repeated one: `function(*objects, *values)`."""

    function: Callable[..., None]
    objects: tuple[Any, ...]  # that the module or the arguments hold
    values: tuple[Any, ...]


class AppliedRecipe:
    """The recipe that a call ran with, which in a recomputation is not that of `autocast`."""

    spec: RecipeSpec | None = None
    first: recompute.FirstPass | None = None  # the call that it repeated


class Request:
    """`label` names the call in errors. Its first input sets the device."""

    module_name: str | None = None
    parallelism: Parallelism | None = None  # if other ranks take part
    row_counts: RowCounts | None = None  # of its all-to-alls, under expert parallelism
    delayed_wgrads: DelayedWgrads | None = None  # the module's, if it delays its weight gradients
    after_running: Callable[[], None] | None = None  # for a call with a KV cache
    without_gradient: Callable[..., Sequence[Tensor]] | None = None  # ties the results of such a call to its inputs
    prepare: Callable[..., None] | None = None  # is shown the planned call, which the module may then repeat
    before_backward: tuple[Callable[[], None], ...] = ()  # each runs before the first backward pass only
    undescribed: Sequence[Tensor] = ()  # that the module holds and reads on every call, but not to describe it
    with_last_scales: Sequence[LinearLayer] = ()  # whose weights come with their last scales
    checks: tuple[Check, ...] = ()
    can_keep_weights = True  # whether its op takes copies with a checksum
    draws_seed = False  # from PyTorch's own generator

    def __init__(self, label: str, name: str, first: Tensor, is_first_microbatch: bool | None = None) -> None:
        if not isinstance(first, Tensor):
            raise TypeError(f"{label}: the input must be a tensor, got {type(first).__name__}")
        self.label = label
        self.device = first.device
        self.inputs = {name: first.dequantize() if isinstance(first, QuantizedTensor) else first}
        self.is_first_microbatch = is_first_microbatch
        self.linears: list[LinearLayer] = []
        self.stored_weights: dict[str, StoredWeight] = {}  # of the linear layers that bring quantized copies
        self.kept_weights: dict[str, Kept] = {}  # of those whose copies are kept between calls
        self.applied = AppliedRecipe()

    def add_parts(self, name: str, parts: Sequence[Tensor]) -> None:
        """Adds a tensor that is given as consecutive row ranges."""
        if len(parts) == 1:
            self.inputs[name] = parts[0]
        else:
            self.inputs.update({f"{name}.{number}": part for number, part in enumerate(parts)})

    def add_linear(self, linear: LinearLayer, biases: Sequence[Tensor]) -> None:
        name, weights = linear.name, linear.weights
        if len(weights) == 1 and isinstance(weights[0], QuantizedTensor):
            self.inputs[within(name, "weight")], copies = stored_copies(weights[0])
            self.add_copies(name, copies)
        else:
            self.add_parts(within(name, "weight"), weights)
        if biases:
            self.add_parts(within(name, "bias"), biases)
        self.linears.append(linear)

    def add_copies(self, linear: str, copies: Copies) -> None:
        self.inputs.update({within(linear, f"weight.{name}"): tensor for name, tensor in copies.inputs.items()})
        if copies.spec is not None:
            self.stored_weights[linear] = copies.spec

    def add_seed(self, tracker: RngTracker = None) -> None:
        """One seed serves all of a call's random blocks."""
        if "seed" not in self.inputs:
            if tracker is not None and not torch.compiler.is_compiling():
                recompute.rewind_when_recomputing(tracker())
            with forked(tracker):
                self.inputs["seed"] = native.draw_seed(self.device)
            self.draws_seed = tracker is None

    def check(self, function: Callable[..., None], objects: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        function(*objects, *values)
        self.checks += (Check(function, objects, values),)

    def across_ranks(self) -> Parallelism:
        if self.parallelism is None:
            self.parallelism = Parallelism()
        return self.parallelism

    def roles(self) -> dict[str, str]:
        """The names under which a custom recipe is asked about the linear layers."""
        return {
            linear.name: role_name(self.module_name, linear.name) if linear.role is None else linear.role
            for linear in self.linears
        }

    def scaling_states(self) -> dict[str, ScalingState]:
        """By the names of their inputs."""
        return {within(linear.name, "scaling"): linear.state for linear in self.linears}
