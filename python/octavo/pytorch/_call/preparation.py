"""Turns a described call into a prepared one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.settings import Settings
from octavo.pytorch._call import kept_weights
from octavo.pytorch._call.function import Stack
from octavo.pytorch._call.planned import Keeping, Planned, Sources
from octavo.pytorch._call.request import Request
from octavo.pytorch._call.run import Described
from octavo.pytorch._call.sharding import TensorSplit
from octavo.pytorch._quantization.tensor import QUANTIZED


class Preparation:
    """Finds where each tensor of a described call came from."""

    def __init__(self, request: Request, call: Described, leaves: list[Any]) -> None:
        self._request, self._call = request, call
        self._places = {id(leaf): place for place, leaf in enumerate(leaves)}
        self._splits = [place for place, leaf in enumerate(leaves) if isinstance(leaf, TensorSplit)]
        self._inputs = dict(call.inputs)  # as autograd gets them in a prepared call
        self._stored: list[Tensor] = []
        self._stand_ins: dict[int, Tensor] = {}
        self._stacks: list[Stack] = []
        names = list(call.inputs)
        for linear in request.linears:
            name = within(linear.name, "weight")
            is_stored = len(linear.weights) == 1 and type(linear.weights[0]) in QUANTIZED
            if not is_stored and not linear.has_separate_experts:
                continue
            number = names.index(name)
            self._inputs[name] = self._stand_ins[number] = call.inputs[name].detach()
            if linear.has_separate_experts:
                self._inputs.update(zip(names[number + 1 :], linear.weights, strict=False))
                self._stacks.append(Stack(number, linear.weights, linear.accumulates))
            else:
                self._stored.append(linear.weights[0])
                if call.differentiable:
                    self._inputs[name] = linear.weights[0]

    def _find(self, things: Sequence[object]) -> list[int]:
        return [self._places[id(each)] for each in things]

    def has_only_leaves(self) -> bool:
        """Whether the module or the arguments hold all that the description has named, beside the inputs."""
        request = self._request
        named: list[object] = [*request.undescribed, *(each for check in request.checks for each in check.objects)]
        named += [] if self._call.caller is None else [self._call.caller]
        for linear in request.linears:
            named += *linear.weights, linear.state
        return all(id(each) in self._places for each in named)

    def sources(self) -> Sources:
        request, stored = self._request, self._find(self._stored)
        places = dict.fromkeys(self._places.get(id(x)) for x in self._inputs.values())
        return Sources(
            [place for place in places if place is not None and place not in stored],
            stored,
            self._find(
                [each.weights[0] for each in request.linears if each.accumulates and not each.has_separate_experts]
            ),
            self._find([linear.state for linear in request.linears]),
            self._find(request.undescribed),
            self._splits,
            None if self._call.caller is None else self._places[id(self._call.caller)],
            None if request.is_first_microbatch is None else bool(request.is_first_microbatch),
        )

    def planned(self, start: list[Tensor], settings: Settings | None) -> Planned | None:
        """None if an input is not in the pool, as one that the description has computed, or is there twice."""
        request, call, inputs = self._request, self._call, list(self._inputs.values())
        scaled = list(call.delayed.states) if call.delayed else []
        pool = [*start, *self._stored, *self._stand_ins.values()]
        pool += [self._inputs["seed"]] if request.draws_seed else []
        pool += [inputs[number] for number in scaled]
        pool += [self._inputs[within(linear.name, "weight.last_scale")] for linear in request.with_last_scales]
        for kept in request.kept_weights.values():
            pool += kept.checked.inputs.values()
        in_pool = {id(x): place for place, x in enumerate(pool)}
        if len(in_pool) < len(pool) or not all(id(x) in in_pool for x in inputs):
            return None
        order = {name: in_pool[id(x)] for name, x in self._inputs.items()}
        keepings = []
        for name, weights, state, *_ in request.linears:
            if (copies := request.kept_weights.get(name)) is not None:
                own = kept_weights.inputs_of(order, name)
                own = {
                    key: place for key, place in own.items() if key.removeprefix("weight.") not in copies.checked.inputs
                }
                keepings.append(Keeping(name, copies.spec, self._places[id(state)], self._find(weights), own))
        return Planned(
            call.plan,
            list(order.values()),
            call.differentiable,
            settings if settings is None or request.linears else settings.of_attention(),
            request.draws_seed,
            scaled,
            self._find([linear.state for linear in request.with_last_scales]),
            [each._replace(objects=tuple(self._find(each.objects))) for each in request.checks],
            self._stand_ins,
            keepings,
            [each._replace(weight=self._places[id(each.weight)]) for each in call.accumulations],
            [(number, self._find(weights), accumulates) for number, weights, accumulates in self._stacks],
        )
