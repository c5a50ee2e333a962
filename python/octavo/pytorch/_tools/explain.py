"""Tells which kernels a module runs, and forbids the slower ones."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from octavo.pytorch._bridge import native

__all__ = ["Explanation", "Step", "explain", "strict"]


class Step(NamedTuple):
    """One kernel or library call."""

    module: str  # its name within the module explained
    backward: bool
    name: str
    implementation: str
    refusal: str  # why a faster implementation was not used, or ""


class Explanation(list[Step]):
    """The steps of Octavo's layers, in the order of their forward passes. It prints as a table."""

    @property
    def fallbacks(self) -> list[Step]:
        return [step for step in self if step.refusal]

    def __str__(self) -> str:
        rows = [("module", "pass", "step", "implementation", "why no faster one")]
        rows += [(step.module, "backward" if step.backward else "forward", *step[2:]) for step in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(module: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs `module(*inputs, **keywords)` under the present `autocast`, and lists the steps of both passes.

    Scales and random number generators are left as they were.
    """
    names = {id(part): name for name, part in module.named_modules()}
    running = [""]
    explanation = Explanation()

    def enter(part: nn.Module, _: object) -> None:
        running.append(names.get(id(part), running[-1]))

    def leave(*_: object) -> None:
        running.pop()

    def observe(plan: native.Plan) -> None:
        for pass_ in (native.FORWARD, native.BACKWARD):
            explanation.extend(Step(running[-1], pass_ == native.BACKWARD, *step) for step in plan.steps(pass_))

    with contextlib.ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave))
        stack.enter_context(torch.random.fork_rng({p.device for p in module.parameters() if p.is_cuda}))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, native.watch, "observer", native.watch.observer)
        native.watch.observer = observe
        module(*inputs, **keywords)
    return explanation


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Makes a layer raise RuntimeError, before it runs, if either of its passes would take a slower path."""
    before, native.watch.strict = native.watch.strict, enabled
    try:
        yield
    finally:
        native.watch.strict = before
