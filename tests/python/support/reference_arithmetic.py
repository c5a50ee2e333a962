"""Float64 arithmetic that can also show how far a correct implementation in a narrower type may stray.

A reference is run once exactly, and again with every stored value moved by the format's largest rounding error.
The distance between those runs bounds the error of each result. It follows from the formats alone, and it allows
for cancellation, for the kink of a ReLU and for values that round to the neighbouring FP8 code.
"""

import torch

from support.reference_formats import CurrentScale, round_trip

# 16-bit types: half a unit in the last place. FP32 gets four more bits for long sums and approximate exponentials.
UNIT = {torch.float32: 2.0**-20, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


def current_scales(gradient_format="e5m2", **rule):
    """Gives each GEMM's name its input, weight and gradient operands."""
    return lambda _: [CurrentScale(fp8, **rule) for fp8 in ("e4m3", "e4m3", gradient_format)]


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on_value, on_gradient):
        ctx.on_gradient = on_gradient
        return on_value(x).clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.on_gradient(gradient), None, None


def _same(x):
    return x


class Arithmetic:
    """`sign` is 0 for the exact run. Runs with one seed and opposite signs make opposite errors."""

    def __init__(self, dtype, device, scales=None, seed=0, sign=0):
        self.dtype, self.scales, self.sign = dtype, scales, sign
        self.fp8_tensor_cores = device == "cuda" and scales is not None
        self.generator = torch.Generator().manual_seed(seed)

    def move(self, x, amount):
        if not self.sign:
            return x
        return x + amount * self.sign * (2 * torch.randint(2, x.shape, generator=self.generator) - 1)

    def round(self, x):
        subnormal = torch.finfo(self.dtype).tiny * torch.finfo(self.dtype).eps / 2
        return self.move(x, (x.abs() * UNIT[self.dtype]).clamp(min=subnormal) * (x != 0))

    def store(self, x):
        """An intermediate: both it and its gradient are rounded."""
        return _Map.apply(x, self.round, self.round)

    def store_gradient(self, x):
        return _Map.apply(x, _same, self.round)

    def cancel(self, x):
        """A term of an FP32 sum whose result may be much smaller than its terms, forward and backward."""

        def blur(y):
            return self.move(y, y.abs() * UNIT[torch.float32])

        return _Map.apply(x, blur, blur)

    def product(self, a, b):
        exact = a @ b
        if not self.sign:
            return exact
        terms = (a.square() @ b.square()).sqrt()
        if not self.fp8_tensor_cores:
            return self.move(exact, terms * UNIT[torch.float32])
        # Hopper truncates a partial sum to about 14 bits after every 32 products, in blocks of at least 128.
        return self.move(exact, (terms + exact.abs()) * 2.0**-14 * max(len(b), 128) / 32)

    def quantize(self, x, operand):
        if operand is None:
            return x
        return torch.from_numpy(round_trip(x.detach().to(self.dtype).float().numpy(), operand))

    def gemm(self, x, weight, name=""):
        """x @ weight.T, with both operands of all three products quantized under a recipe."""
        operands = self.scales(name) if self.scales else [None] * 3
        return _Gemm.apply(x[None].flatten(0, -2), weight, self, operands).reshape(*x.shape[:-1], len(weight))


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, arithmetic, operands):
        ctx.arithmetic, ctx.operand = arithmetic, operands[2]
        ctx.x, ctx.weight = arithmetic.quantize(x, operands[0]), arithmetic.quantize(weight, operands[1])
        return arithmetic.product(ctx.x, ctx.weight.T)

    @staticmethod
    def backward(ctx, dy):
        dy = ctx.arithmetic.quantize(dy, ctx.operand)
        return ctx.arithmetic.product(dy, ctx.weight), ctx.arithmetic.product(dy.T, ctx.x), None, None
