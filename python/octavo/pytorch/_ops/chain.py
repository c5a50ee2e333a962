"""Runs modules one after another. Each run of neighbours that are blocks is one native call."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _torch
from octavo.pytorch._call.prepared import repeat
from octavo.pytorch._ops import fusions, placement
from octavo.pytorch._ops.by_hand import Segment, Step, run_by_hand
from octavo.pytorch._ops.call import Call, Use
from octavo.pytorch._ops.channels import Channels, ExtraOutput, read
from octavo.pytorch._ops.link import Link
from octavo.pytorch._ops.outline import Joint, Options, Outline


class Chain:
    """One call of `owner`: of a container's parts, or else of the operation itself."""

    def __init__(self, owner: Link, extra_inputs: Sequence[Any], options: Options) -> None:
        outline = Outline.of(owner, options)
        self.owner, self.uses, self.may_write = owner, outline.uses, outline.may_write
        self.returned: list[ExtraOutput] = []
        is_placed = outline.has_transitions or placement.local.placement is not None
        # An outline that is kept has asked each operation whether it is stock.
        is_kept = not torch.compiler.is_compiling() and outline is owner._outline
        self.may_repeat = is_kept and not (outline.joints or extra_inputs or is_placed or outline.may_write)
        if outline.joints or extra_inputs:
            self.connect(outline.joints, extra_inputs)
        if options:
            self.check(options)
        if is_placed:
            self.place()

    def connect(self, joints: Sequence[Joint], given: Sequence[Any]) -> None:
        """Gives the uses their extra inputs and outputs."""
        name, is_closed = type(self.owner).__name__, self.owner._has_own_channels
        scopes = {scope: Channels(name, is_closed or scope > 0) for _, scope, _ in joints}
        self.uses, taken = list(self.uses), 0
        for at, scope, run in joints:
            use, inputs = self.uses[at], []
            sources, outputs = scopes[scope].connect(use.module, use.module._extras(), run)
            for source in sources:
                inputs.append(given[taken] if source is None and taken < len(given) else source)
                taken += int(source is None)
            self.uses[at] = Use(use.module, use.name, inputs, outputs, *use[4:])
        if len(given) != taken:
            _checks.require(False, self.owner, "the number of extra inputs", str(taken), len(given))
        for output in [] if is_closed else [each for use in self.uses for each in use.extra_outputs]:
            output.to_caller = output.leaves_operation()

    def check(self, options: Options) -> None:
        for key in options:
            reached = True in [key is use.module or key == use.name for use in self.uses]
            _checks.require(reached, self.owner, "each key of op_kwargs", "a module that it runs, or its index", key)
            for use in self.uses if isinstance(key, nn.Module) else ():
                hidden = key is not use.module and True in [key is part for part in use.module.modules()]
                _checks.require(not hidden, self.owner, "each key of op_kwargs", f"no part of module {use.name}", key)

    def place(self) -> None:
        transitions = [use.module._transitions() if isinstance(use.module, Link) else [] for use in self.uses]
        places = placement.placements(transitions)
        self.uses = [use._replace(placement=place) for use, place in zip(self.uses, places, strict=True)]

    @_torch.disable_dynamo
    def fused(self) -> list[Use | Segment]:
        groups = itertools.groupby(self.uses, lambda use: use.is_open)
        return [each for is_open, uses in groups for each in (fusions.apply_fusions([*uses]) if is_open else uses)]

    def run(self, x: Any) -> Any:
        """The result, or that and the extra outputs."""
        may_repeat = self.may_repeat and not fusions.are_registered()
        found = repeat(self.owner._caller, nn.Module, self.owner, x) if may_repeat else None
        if isinstance(found, tuple):
            return found[0]
        items: Sequence[Use | Segment] = self.fused() if fusions.are_registered() else self.uses
        stock = [item if isinstance(item, Use) and item.is_stock else None for item in items]
        call: Call | None = None
        described = 0  # the items in the present call
        for item, use, following in zip(items, stock, [*stock[1:], None]):  # noqa: B905
            if use is not None and not use.options:
                if call is None or not (call.has_room() and use.module._fits(call, use, following)):
                    x = x if call is None else self.run_call(call)
                    call, described = Call(x), 0
                    if not use.module._fits(call, use, following):
                        call = None
                if call is not None:
                    use.module._describe(call, use)
                    described += 1
                    continue
            if call is not None:
                x, call = self.run_call(call), None
            if isinstance(item, Segment):
                x = self.run_segment(item, x)
            elif item.placement is None and placement.local.placement is None:
                x = self.run_alone(item, x)
            else:
                x = self.run_placed(item, x)
        # Without a linear layer the recipe is no part of a prepared call's key, though it decides whether a cast fits.
        if found is not None and call is not None and call.caller is not None and described == len(items):
            call.request.prepare = found
        return self.result(x if call is None else self.run_call(call))

    def result(self, y: Any) -> Any:
        return (y, *[each.unwritten_value() for each in self.returned]) if self.returned else y

    def take(self, values: Sequence[Tensor], outputs: Sequence[ExtraOutput]) -> Tensor:
        """Gives the first of the values. The others are those of the extra outputs."""
        for at, output in enumerate(outputs):
            output.make(values[1 + at], self.may_write)
            if output.to_caller:
                self.returned.append(output)
        return values[0]

    def run_call(self, call: Call) -> Tensor:
        return self.take(call.run(self.owner._caller.inspector), call.extra_outputs())

    def run_segment(self, segment: Segment, x: Any) -> Any:
        return self.take(run_by_hand(segment, x), [each for use in segment.uses for each in use.extra_outputs])

    @_torch.disable_dynamo
    def run_placed(self, use: Use, x: Any) -> Any:
        with placement.placed(use.placement if isinstance(use.module, Link) else None):
            return self.run_alone(use, x)

    def run_alone(self, use: Use, x: Any) -> Any:
        module, outputs = use.module, use.extra_outputs
        if module is self.owner and not use.is_stock:
            return self.run_segment(Segment([use], [Step(module, 0, 1)], [Step(module, 0, 1)]), x)
        # An earlier module may have hooked or patched it by now.
        skips_call = use.is_stock and (module is self.owner or (module._is_plain() and module._is_stock()))
        result = (module._compute if skips_call else module)(
            x, *[read(each) for each in use.extra_inputs], **use.options
        )
        if not outputs:
            return result
        values = result if isinstance(result, (tuple, list)) else [result]
        if len(values) != 1 + len(outputs):  # a subclass or a hook may use extra outputs up, or add some
            channels = [each.channel for each in outputs if each.channel is not None]
            expected = f"{len(outputs)}, for its channels {channels}"
            _checks.require(not channels, module, "the number of extra outputs", expected, len(values) - 1)
            outputs = [ExtraOutput(type(self.owner).__name__) for _ in values[1:]]
        return self.take(values, outputs)
