"""The weight gradients that `delay_wgrad_compute` leaves for `backward_dw`. The core cuts the backward pass in two."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._spec.ops import CallSpec
from octavo._spec.text import option_text
from octavo.pytorch import _torch
from octavo.pytorch._bridge import native
from octavo.pytorch._bridge.native import BACKWARD, INPUT_GRADIENT, Plan, Port

_Given = Sequence[Tensor | None]  # one for each port, and None where one is still to be made


def _touched(port: Port) -> bool:
    return port.shape != [0]


def _run_half(plan: Plan, given: _Given, device: torch.device) -> list[Tensor]:
    tensors = [
        tensor
        if tensor is not None and _touched(port)
        else native.allocate([native.room_for(port.shape, port.dtype)], device)[0]
        for tensor, port in zip(given, plan.ports[BACKWARD], strict=True)
    ]
    plan._run(BACKWARD, tensors)
    return tensors


class _Pending(NamedTuple):
    """The second half of one backward pass."""

    plan: Plan
    given: _Given
    versions: list[tuple[str, Tensor, int]]  # of the caller's tensors that it reads
    receivers: dict[int, Tensor]  # by the place of their gradient's port
    workspace: Tensor
    clearings: list[Callable[[], None]]  # of the main_grads that it adds to


class DelayedWgrads:
    """One module's pending weight gradients, oldest first."""

    def __init__(self) -> None:
        self.pending: deque[_Pending] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DelayedWgrads, ()  # a copy of a module has run no backward pass

    def plan(self, call: CallSpec, inputs: dict[str, Tensor], wanted: tuple[bool, ...]) -> Any:
        """Stands in for `native.plan`."""
        halves = (option_text(call._replace(wgrad=half)) for half in ("delayed", "alone"))
        first, second = (native.plan(call.op, options, inputs, wanted) for options in halves)
        return FirstHalf(self, first, second, list(inputs.values()))

    def finish_oldest(self, owner: str) -> None:
        if not self.pending:
            raise RuntimeError(f"{owner}: backward_dw needs a backward pass whose weight gradients are still pending")
        plan, given, versions, receivers, workspace, clearings = self.pending.popleft()
        for name, tensor, version in versions:
            if _torch.version_of(tensor) != version:
                raise RuntimeError(f"{owner}: {name} was changed in place between the backward pass and backward_dw")
        for clear in clearings:
            clear()
        tensors = _run_half(plan, given, workspace.device)
        if workspace.is_cuda:  # this may be another stream than the one that they were allocated on
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(workspace.device))
        if receivers:
            torch.autograd.backward(list(receivers.values()), [tensors[place] for place in receivers])


class FirstHalf:
    """A plan whose backward pass gives None for the weights, and leaves them for later."""

    def __init__(self, delayed_wgrads: DelayedWgrads, first: Plan, second: Plan, inputs: list[Tensor]) -> None:
        self._delayed_wgrads, self._first, self._second = delayed_wgrads, first, second
        self._receivers = {
            place: inputs[port.number]
            for place, port in enumerate(second.ports[BACKWARD])
            if port.role == INPUT_GRADIENT and _touched(port) and 0 not in port.shape
        }

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first, name)

    def steps(self, pass_: int) -> list[tuple[str, str, str]]:
        return self._first.steps(pass_) + (self._second.steps(pass_) if pass_ == BACKWARD else [])

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        # As this object, so that `explain` and `strict` see both halves.
        return Plan.forward(self, inputs)  # type: ignore[arg-type]

    def backward(
        self,
        kept: Sequence[Tensor],
        output_gradients: Sequence[Tensor],
        saved: Tensor,
        main_grads: Mapping[int, Tensor] = MappingProxyType({}),
        clearings: Mapping[int, Callable[[], None]] = MappingProxyType({}),
    ) -> list[Tensor | None]:
        """Each of `clearings` runs just before the half that adds to the main_grad of that number."""
        delayed = {self._second.ports[BACKWARD][place].number for place in self._receivers}
        for number in clearings.keys() - delayed:
            clearings[number]()
        read = [*kept, *(gradient.resolve_neg().contiguous() for gradient in output_gradients)]
        given = [*read, *map(main_grads.get, self._first.input_gradients), saved, None]
        tensors = _run_half(self._first, given, saved.device)
        given[-1] = tensors[-1]
        ports = self._second.ports[BACKWARD]
        versions = [
            (
                port.name if port.role == native.INPUT else f"the gradient of {port.name}",
                tensor,
                _torch.version_of(tensor),
            )
            for tensor, port in zip(read, ports, strict=False)
            if _touched(port) and not port.name.endswith("main_grad")
        ]
        receivers = {place: weight for place, weight in self._receivers.items() if given[place] is None}
        needed = [tensor if _touched(port) else None for tensor, port in zip(given, ports, strict=True)]
        later = [clear for number, clear in clearings.items() if number in delayed]
        self._delayed_wgrads.pending.append(_Pending(self._second, needed, versions, receivers, tensors[-1], later))
        return [None if place in self._receivers else tensors[place] for place in range(len(read), len(ports) - 2)]
