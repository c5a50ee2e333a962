"""Activations. A gated one applies its function to half of the features, and multiplies by the other half."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._docstrings import with_arguments
from octavo._spec.blocks import GATED, Activation
from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import FLOATS
from octavo.pytorch._call.function import without_derivative
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._ops.call import Call, Use
from octavo.pytorch._ops.docstrings import ARGUMENTS, UNGATED
from octavo.pytorch._ops.stock import StockOperation, values_of
from octavo.pytorch._quantization.quantizers import Float8BlockQuantizer


class ActivationOperation(StockOperation):
    _activation: str  # as the core names it

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__()
        if glu_interleave_size is not None:
            _checks.size(self, "glu_interleave_size", glu_interleave_size)
            _checks.require(self._is_gated(), self, "glu_interleave_size", "None without a gate", glu_interleave_size)
        self.cache_quantized_input = cache_quantized_input
        self.glu_interleave_size = glu_interleave_size

    def _is_gated(self) -> bool:
        return self._activation in GATED

    def _block(self, name: str) -> Activation:
        return Activation(self._activation, name, save_hidden_in_fp8=bool(self.cache_quantized_input))

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        return self.glu_interleave_size is None

    def _describe(self, call: Call, use: Use) -> None:
        call.blocks.append(self._block(use.name))
        if call.shape and self._is_gated():
            call.shape[-1] = call.shape[-1] // 2

    def _in_halves(self, x: Tensor) -> Tensor:
        size = self.glu_interleave_size or 1
        if self._is_gated() and (x.dim() == 0 or x.shape[-1] % (2 * size)):
            _checks.require(False, self, "the input's last axis", f"a multiple of {2 * size}", list(x.shape))
        if self.glu_interleave_size is None:
            return x
        return x.reshape(*x.shape[:-1], x.shape[-1] // (2 * size), 2, size).transpose(-2, -3).flatten(-3)

    def _activate(self, x: Tensor) -> Any:
        return StockOperation._compute(self, x)

    def _compute(self, x: Tensor) -> Any:  # type: ignore[override]
        return self._activate(self._in_halves(values_of(x)))


@with_arguments(ARGUMENTS, UNGATED)
class GELU(ActivationOperation):
    """GELU in its tanh form: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.

    The result has the input's shape.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 8)
        torch.testing.assert_close(ops.GELU()(x), torch.nn.functional.gelu(x, approximate="tanh"))
        ```
    """

    _activation = "gelu"


@with_arguments(ARGUMENTS)
class GEGLU(ActivationOperation):
    """Gated `GELU`: `GELU(a) * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.GEGLU()(x), ops.GELU()(a) * b)
        ```
    """

    _activation = "geglu"


@with_arguments(ARGUMENTS)
class GLU(ActivationOperation):
    """The gated linear unit: `sigmoid(a) * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`. PyTorch's `glu` takes
    the halves in the other order.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.GLU()(x), a.sigmoid() * b)
        ```
    """

    _activation = "glu"


@with_arguments(ARGUMENTS, UNGATED)
class QGELU(ActivationOperation):
    """Quick GELU: `x * sigmoid(1.702 * x)`.

    The result has the input's shape.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 8)
        torch.testing.assert_close(ops.QGELU()(x), x * (1.702 * x).sigmoid())
        ```
    """

    _activation = "qgelu"


@with_arguments(ARGUMENTS)
class QGEGLU(ActivationOperation):
    """Gated `QGELU`: `a * sigmoid(1.702 * a) * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.QGEGLU()(x), ops.QGELU()(a) * b)
        ```
    """

    _activation = "qgeglu"


@with_arguments(ARGUMENTS, UNGATED)
class ReLU(ActivationOperation):
    """The rectifier: `max(x, 0)`.

    The result has the input's shape.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 8)
        torch.testing.assert_close(ops.ReLU()(x), x.relu())
        ```
    """

    _activation = "relu"


@with_arguments(ARGUMENTS)
class ReGLU(ActivationOperation):
    """Gated `ReLU`: `max(a, 0) * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.ReGLU()(x), a.relu() * b)
        ```
    """

    _activation = "reglu"


@with_arguments(ARGUMENTS, UNGATED)
class SReLU(ActivationOperation):
    """The squared rectifier: `max(x, 0)^2`.

    The result has the input's shape.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 8)
        torch.testing.assert_close(ops.SReLU()(x), x.relu() ** 2)
        ```
    """

    _activation = "srelu"


@with_arguments(ARGUMENTS)
class SReGLU(ActivationOperation):
    """Gated `SReLU`: `max(a, 0)^2 * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.SReGLU()(x), a.relu() ** 2 * b)
        ```
    """

    _activation = "sreglu"


@with_arguments(ARGUMENTS, UNGATED)
class SiLU(ActivationOperation):
    """The sigmoid linear unit: `x * sigmoid(x)`.

    The result has the input's shape.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 8)
        torch.testing.assert_close(ops.SiLU()(x), x * x.sigmoid())
        ```
    """

    _activation = "silu"


@with_arguments(ARGUMENTS)
class SwiGLU(ActivationOperation):
    """Gated `SiLU`: `a * sigmoid(a) * b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.SwiGLU()(x), a * a.sigmoid() * b)
        ```
    """

    _activation = "swiglu"


@with_arguments(ARGUMENTS)
class ClampedSwiGLU(ActivationOperation):
    """The activation of GPT-OSS: `a * sigmoid(alpha * a) * (b + glu_linear_offset)`, after clamping `a` and `b`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`.

    Args:
        {limit, alpha, glu_linear_offset, cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x[:, :8].clamp(max=1), x[:, 8:].clamp(-1, 1)
        torch.testing.assert_close(ops.ClampedSwiGLU(limit=1)(x), a * (1.702 * a).sigmoid() * (b + 1))
        ```
    """

    _activation = "clamped_swiglu"

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size)
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset

    def _block(self, name: str) -> Activation:
        clamp = float(self.limit), float(self.alpha), float(self.glu_linear_offset)
        return Activation(self._activation, name, *clamp, bool(self.cache_quantized_input))


class _SavingFp8(torch.autograd.Function):
    """Applies a function, and differentiates it at its input as the core's activations would keep that in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        anchor = x.new_empty(0)  # as an output it leads to x, without keeping it
        ctx.save_for_backward(Float8BlockQuantizer(columnwise=False, block_scaling_dim=1)(x), anchor)
        ctx.function = function
        return function(x), anchor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        codes, anchor = ctx.saved_tensors
        with torch.enable_grad():
            x = codes.dequantize().requires_grad_()
            found = *torch.autograd.grad(ctx.function(x), x, gradient), None
        return without_derivative(found, anchor, gradient)


@_torch.disable_dynamo
def _saving_fp8(x: Tensor, function: Callable[[Tensor], Tensor]) -> Any:
    return _SavingFp8.apply(x, function)[0]


def _situglu(x: Tensor, beta1: float, beta2: float, dtype: torch.dtype) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return ((a / beta1).tanh() * a.sigmoid() * (b / beta2).tanh() * (beta1 * beta2)).to(dtype)


@with_arguments(ARGUMENTS)
class SiTUGLU(ActivationOperation):
    """`SwiGLU` with soft bounds: `beta1 * tanh(a / beta1) * sigmoid(a) * beta2 * tanh(b / beta2)`.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`. It does not fuse with
    its neighbours, and with `cache_quantized_input` it breaks a compiled graph.

    Args:
        {beta1, beta2, cache_quantized_input, glu_interleave_size}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x = torch.randn(4, 16)
        a, b = x.chunk(2, -1)
        torch.testing.assert_close(ops.SiTUGLU()(x), 4 * (a / 4).tanh() * a.sigmoid() * 25 * (b / 25).tanh())
        ```
    """

    def __init__(
        self,
        *,
        beta1: float = 4.0,
        beta2: float = 25.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size)
        for argument, value in ("beta1", beta1), ("beta2", beta2):
            _checks.require(0 < value < math.inf, self, argument, "positive and finite", value)
        self.beta1, self.beta2 = beta1, beta2

    def _is_gated(self) -> bool:
        return True

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        return False

    def _activate(self, x: Tensor) -> Any:
        if x.dtype not in FLOATS:
            _checks.require(False, self, "the input's dtype", "float32, float16 or bfloat16", x.dtype)
        dtype = autocast_dtype(x.device) or x.dtype
        function = functools.partial(_situglu, beta1=self.beta1, beta2=self.beta2, dtype=dtype)
        saves_fp8 = self.cache_quantized_input and x.requires_grad and torch.is_grad_enabled()
        return _saving_fp8(x, function) if saves_fp8 else function(x)


class _Scaled(ActivationOperation):
    """Its extra input has a factor for each token, or has the shape [1] and serves all."""

    num_extra_inputs = 1

    def _fits(self, call: Call, use: Use, following: Use | None) -> bool:
        return False

    def _compute(self, x: Tensor, scales: Tensor) -> Any:  # type: ignore[override]
        if not isinstance(scales, Tensor) or scales.shape not in (x.shape[:-1], (1,)):
            shape = getattr(scales, "shape", scales)
            _checks.require(False, self, "the extra input", f"a tensor of shape {list(x.shape[:-1])}", shape)
        y = ActivationOperation._compute(self, x)
        return (y * scales.unsqueeze(-1)).to(y.dtype)


@with_arguments(ARGUMENTS)
class ScaledSwiGLU(_Scaled):
    """`SwiGLU`, times a factor for each token, such as a router's probability.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`. The factors are an
    extra input of shape `[...]`, or `[1]` for one that serves all, and get a gradient. It does not fuse with its
    neighbours.

    Args:
        {glu_interleave_size, activation_recompute_in_mlp}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x, factors = torch.randn(4, 16), torch.rand(4)
        torch.testing.assert_close(ops.ScaledSwiGLU()(x, factors), ops.SwiGLU()(x) * factors[:, None])
        ```
    """

    _activation = "swiglu"

    def __init__(self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)


@with_arguments(ARGUMENTS)
class ScaledSReLU(_Scaled):
    """`SReLU`, times a factor for each token, such as a router's probability.

    The input and the result are `[..., n]`. The factors are an extra input of shape `[...]`, and get a gradient. It
    does not fuse with its neighbours.

    Args:
        {activation_recompute_in_mlp}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x, factors = torch.randn(4, 16), torch.rand(4)
        torch.testing.assert_close(ops.ScaledSReLU()(x, factors), ops.SReLU()(x) * factors[:, None])
        ```
    """

    _activation = "srelu"

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__()


@with_arguments(ARGUMENTS)
class ScaledClampedQGeGLU(_Scaled, ClampedSwiGLU):
    """`ClampedSwiGLU`, times a factor for each token, such as a router's probability.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`. The factors are an
    extra input of shape `[...]`, and get a gradient. It does not fuse with its neighbours.

    Args:
        {glu_interleave_size, activation_recompute_in_mlp, limit, alpha, glu_linear_offset}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x, factors = torch.randn(4, 16), torch.rand(4)
        torch.testing.assert_close(ops.ScaledClampedQGeGLU()(x, factors), ops.ClampedSwiGLU()(x) * factors[:, None])
        ```
    """

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        super().__init__(
            limit=limit, alpha=alpha, glu_linear_offset=glu_linear_offset, glu_interleave_size=glu_interleave_size
        )


@with_arguments(ARGUMENTS)
class ScaledSiTUGLU(_Scaled, SiTUGLU):
    """`SiTUGLU`, times a factor for each token, such as a router's probability.

    The input `[..., 2 * n]` has `a` and then `b` in its last axis, and the result is `[..., n]`. The factors are an
    extra input of shape `[...]`, and get a gradient. It does not fuse with its neighbours.

    Args:
        {glu_interleave_size, activation_recompute_in_mlp, beta1, beta2}

    Example:
        ```python
        import torch
        from octavo.pytorch import ops

        x, factors = torch.randn(4, 16), torch.rand(4)
        torch.testing.assert_close(ops.ScaledSiTUGLU()(x, factors), ops.SiTUGLU()(x) * factors[:, None])
        ```
    """

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        beta1: float = 4.0,
        beta2: float = 25.0,
    ) -> None:
        super().__init__(beta1=beta1, beta2=beta2, glu_interleave_size=glu_interleave_size)
