"""Runs modules one after another. Each run of neighbours that are blocks is one native call."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo._spec.blocks import within
from octavo.pytorch import _torch
from octavo.pytorch._ops import fusions, placement
from octavo.pytorch._ops.by_hand import Segment, Step, run_by_hand
from octavo.pytorch._ops.call import Call, Use
from octavo.pytorch._ops.link import Link

Options = Mapping[nn.Module | str, Mapping[str, Any]]  # keyword arguments, by a module or by its path


class _Chain:
    """One call of `owner`. Its containers are opened, unless something must see them called."""

    def __init__(self, owner: Link, extra_inputs: Sequence[Any], options: Options) -> None:
        self.owner, self.extra_inputs, self.options = owner, extra_inputs, options
        self.inspector = owner._caller.inspector
        self.is_watched = _torch.has_foreign_global_hooks()
        self.uses: list[Use] = []
        self.taken = 0  # of the extra inputs
        self.extra_outputs: list[Tensor] = []
        self.writes: list[tuple[Tensor, int]] = []  # to each of those, when it was made

    def can_skip_call(self, module: nn.Module) -> bool:
        if module is self.owner:
            return True
        if self.is_watched or not isinstance(module, Link):
            return False
        return module._is_plain() and (self.inspector is not None or module._caller.inspector is None)

    def add(self, module: nn.Module, name: str) -> None:
        options = {**self.options.get(module, {}), **self.options.get(name, {})} if self.options else {}
        count = 0
        if isinstance(module, Link):
            parts = module._parts()
            if parts is not None and not options and module._is_stock() and self.can_skip_call(module):
                for path, part in parts:
                    self.add(part, within(name, path))
                return
            count = module._arity()[0]
        self.uses.append(Use(module, name, self.extra_inputs[self.taken : self.taken + count], options))
        self.taken += count

    def check(self) -> None:
        given = len(self.extra_inputs)
        if given != self.taken:
            _checks.require(False, self.owner, "the number of extra inputs", str(self.taken), given)
        for key in self.options:
            reached = True in [key is use.module or key == use.name for use in self.uses]
            _checks.require(reached, self.owner, "each key of op_kwargs", "a module that it runs, or its index", key)
            for use in self.uses if isinstance(key, nn.Module) else ():
                hidden = key is not use.module and True in [key is part for part in use.module.modules()]
                _checks.require(not hidden, self.owner, "each key of op_kwargs", f"no part of module {use.name}", key)

    def place(self) -> None:
        transitions = [use.module._transitions() if isinstance(use.module, Link) else [] for use in self.uses]
        if placement.local.placement is not None or True in [len(own) > 0 for own in transitions]:
            places = placement.placements(transitions)
            self.uses = [use._replace(placement=place) for use, place in zip(self.uses, places, strict=True)]

    def is_open(self, use: Use) -> bool:
        """Whether it is a basic operation whose work may be done without calling it."""
        return self.can_skip_call(use.module) and use.module._parts() is None

    @_torch.disable_dynamo
    def fused(self) -> list[Use | Segment]:
        groups = itertools.groupby(self.uses, self.is_open)
        return [each for is_open, uses in groups for each in (fusions.apply_fusions([*uses]) if is_open else uses)]

    def run(self, x: Any) -> Any:
        items: Sequence[Use | Segment] = self.fused() if fusions.are_registered() else self.uses
        stock = [
            item if isinstance(item, Use) and self.is_open(item) and item.module._is_stock() else None for item in items
        ]
        call: Call | None = None
        for item, use, following in zip(items, stock, [*stock[1:], None]):  # noqa: B905
            if call is not None and not (use is not None and call.has_room() and self.fits(call, use, following)):
                x, call = self.take(call.run(self.inspector)), None
            if call is None and use is not None:
                fresh = Call(x)
                call = fresh if self.fits(fresh, use, following) else None
            if call is not None and use is not None:
                use.module._describe(call, use)
            elif isinstance(item, Segment):
                x = self.take(run_by_hand(item, x))
            elif item.placement is None and placement.local.placement is None:
                x = self.run_alone(item, x)
            else:
                x = self.run_placed(item, x)
        if call is not None:
            x = self.take(call.run(self.inspector))
        if not self.extra_outputs:
            return x
        self.require_unwritten()
        return x, *self.extra_outputs

    def require_unwritten(self) -> None:
        """An extra output is a copy only if a native call made it, and the result must not depend on that."""
        for tensor, writes in () if torch.compiler.is_compiling() else self.writes:
            if _torch.writes_to(tensor) != writes:
                raise RuntimeError(
                    f"{type(self.owner).__name__}: a module has written in place into an earlier extra output; "
                    "have it make a new tensor, as with inplace=False"
                )

    @staticmethod
    def fits(call: Call, use: Use, following: Use | None) -> bool:
        return not use.options and bool(use.module._fits(call, use, following))

    def take(self, outputs: Sequence[Tensor]) -> Tensor:
        for each in outputs[1:]:
            self.extra_outputs.append(each)
            if isinstance(each, Tensor) and not torch.compiler.is_compiling():
                self.writes.append((each, _torch.writes_to(each)))
        return outputs[0]

    @_torch.disable_dynamo
    def run_placed(self, use: Use, x: Any) -> Any:
        with placement.placed(use.placement if isinstance(use.module, Link) else None):
            return self.run_alone(use, x)

    def run_alone(self, use: Use, x: Any) -> Any:
        module = use.module
        if self.is_open(use) and module._is_stock():
            return module._compute(x, *use.extra_inputs, **use.options)
        if module is self.owner:
            return self.take(run_by_hand(Segment([use], [Step(module, 0, 1)], [Step(module, 0, 1)]), x))
        result = module(x, *use.extra_inputs, **use.options)
        # A subclass or a hook may have used up the extra outputs.
        has_extras = isinstance(result, (tuple, list)) and isinstance(module, Link) and module._arity()[1]
        return self.take(result) if has_extras else result


def _chain(owner: Link, extra_inputs: Sequence[Any], options: Options) -> _Chain:
    chain, parts = _Chain(owner, extra_inputs, options), owner._parts()
    for name, part in [("", owner)] if parts is None else parts:
        chain.add(part, name)
    chain.check()
    chain.place()
    return chain


def run_chain(owner: Link, x: Any, extra_inputs: Sequence[Any], options: Options) -> Any:
    """A container's parts, or else the operation itself. It gives the result, or that and the extra outputs."""
    return _chain(owner, extra_inputs, options).run(x)


def uses_of(owner: Link, extra_inputs: Sequence[Any], options: Options) -> list[Use]:
    return _chain(owner, extra_inputs, options).uses
