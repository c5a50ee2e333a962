"""`octavo bench`: checks and times a linear layer under each recipe, beside PyTorch's in 16 bits."""

import argparse
import contextlib
import platform
import statistics
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import octavo
import octavo.pytorch as te
from octavo import _emulation, recipe
from octavo._commands import devices

_SIZES = {"cuda": (8192, 4096, 8192), "cpu": (256, 512, 512)}  # tokens, features in and features out
_ROUNDS = 5
_SECONDS_OF_A_TURN = {"cuda": 0.3, "cpu": 0.02}  # long enough for a GPU to reach its power limit
_WARM_UP_STEPS = 5  # the last of which run as prepared calls and graphs

# Each with the bound on its relative error. A cast adds about 0.002 in BF16, 0.009 in INT8, 0.027 in E4M3, 0.053 in
# E5M2 and up to 0.14 in E2M1, and a product has two.
_RECIPES: dict[str, tuple[recipe.Recipe | None, float]] = {
    "no recipe": (None, 0.01),
    "Float8CurrentScaling": (recipe.Float8CurrentScaling(), 0.08),
    "DelayedScaling": (recipe.DelayedScaling(), 0.08),
    "Float8RowScaling": (recipe.Float8RowScaling(), 0.05),
    "Float8BlockScaling": (recipe.Float8BlockScaling(), 0.05),
    "  with use_f32_scales": (recipe.Float8BlockScaling(use_f32_scales=True), 0.05),
    "MXFP8BlockScaling": (recipe.MXFP8BlockScaling(), 0.05),
    "NVFP4BlockScaling": (recipe.NVFP4BlockScaling(), 0.3),
    "Int8RowScaling": (recipe.Int8RowScaling(), 0.02),
}


@dataclass
class _Contender:
    name: str
    layer: nn.Module
    recipe: recipe.Recipe | None
    bound: float
    error: float | None = None  # until it has run
    remark: str = ""
    has_failed: bool = False
    seconds: list[float] = field(default_factory=list)  # of a step, in each round

    def _autocast(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.recipe is None else te.autocast(recipe=self.recipe)

    def step(self, x: Tensor, dy: Tensor) -> list[Tensor]:
        """The output, and the gradients of the input and the weight."""
        with self._autocast():
            y = self.layer(x)
        return [y, *torch.autograd.grad(y, [x, *self.layer.parameters()], dy)]

    def check(self, x: Tensor, dy: Tensor, expected: list[Tensor]) -> None:
        try:
            for _ in range(_WARM_UP_STEPS):
                results = self.step(x, dy)
            with self._autocast():
                fallbacks = te.explain(self.layer, x).fallbacks
        except RuntimeError as error:
            self.remark, self.has_failed = " ".join(str(error).split()), not isinstance(error, NotImplementedError)
            return
        errors = [(got.detach() - want).norm() / want.norm() for got, want in zip(results, expected, strict=True)]
        self.error = torch.stack(errors).max().item()
        self.has_failed = not self.error <= self.bound
        reasons = sorted((step.refusal for step in fallbacks), key=lambda reason: not reason.startswith("emulated"))
        self.remark = f"the error is over {self.bound}" if self.has_failed else next(iter(reasons), "")

    def take_turn(self, x: Tensor, dy: Tensor) -> None:
        """The device is waited for only at the end, so that the host runs ahead as it does in training."""
        steps = max(round(_SECONDS_OF_A_TURN[x.device.type] / self.seconds[-1]), 1) if self.seconds else 1
        module = torch.get_device_module(x.device)
        module.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step(x, dy)
        module.synchronize()
        self.seconds.append((time.perf_counter() - start) / steps)

    def median(self) -> float:
        return statistics.median(self.seconds[1:])  # the first only found the number of steps


def _table(contenders: list[_Contender]) -> str:
    lines = [f"{'':<24}{'check':<8}{'error':>8}{'ms':>10}{'speed':>8}  why it is no faster"]
    for each in contenders:
        verdict = "FAILED" if each.has_failed else "refused" if each.error is None else "ok"
        error = "" if each.error is None else f"{each.error:.4f}"
        ms, speed = "", ""
        if each.seconds and contenders[0].seconds:
            ms, speed = f"{1e3 * each.median():.2f}", f"{contenders[0].median() / each.median():.2f}x"
        lines.append(f"{each.name:<24}{verdict:<8}{error:>8}{ms:>10}{speed:>8}  {each.remark}".rstrip())
    return "\n".join(lines)


def run(options: argparse.Namespace) -> int:
    device = devices.device_of(options.device).type
    hardware, dtype = f"{platform.machine()} CPU, {torch.get_num_threads()} threads", torch.bfloat16
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        hardware = f"{torch.cuda.get_device_name()}, compute capability {major}.{minor}"
        dtype = torch.bfloat16 if major >= 8 else torch.float16  # older tensor cores have no BF16
    tokens, inner, outer = _SIZES[device]
    print(f"Octavo {octavo.__version__}, PyTorch {torch.__version__}, {hardware}")
    print(f"A linear layer of {inner} to {outer} features on {tokens} tokens in {dtype}, forward and backward")
    print("The error is the worst of the three products', relative to FP32.\n", flush=True)

    generator = torch.Generator(device).manual_seed(0)
    x, weight, dy = (
        torch.randn(shape, generator=generator, dtype=dtype, device=device)
        for shape in ((tokens, inner), (outer, inner), (tokens, outer))
    )
    expected = [x.float() @ weight.float().T, dy.float() @ weight.float(), dy.float().T @ x.float()]
    contenders = [_Contender("torch.nn.Linear", nn.Linear(inner, outer, bias=False, device="meta"), None, 0.01)]
    for name, (kind, bound) in _RECIPES.items():
        contenders.append(_Contender(name, te.Linear(inner, outer, bias=False, device="meta"), kind, bound))
    x.requires_grad_()
    with _emulation.unannounced():
        for each in contenders:
            each.layer.weight = nn.Parameter(weight)
            each.check(x, dy, expected)
    for _ in range(1 + _ROUNDS):
        for each in contenders:
            if each.error is not None and not each.has_failed:
                each.take_turn(x, dy)
    print(_table(contenders))
    return int(any(each.has_failed for each in contenders))
