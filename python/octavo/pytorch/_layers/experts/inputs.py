"""How counts and the experts' weights become the inputs of a call."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo._spec.blocks import within
from octavo._spec.ops import StoredWeight
from octavo.pytorch._call import main_grad
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.pytorch._quantization.weights import Copies, stored_copies
from octavo.pytorch._torch import disable_dynamo

Counts = Sequence[int] | Tensor


def host_counts(owner: object, argument: str, counts: Counts, groups: int, rows: int) -> list[int]:
    listed = counts.tolist() if hasattr(counts, "tolist") else counts
    whole = isinstance(listed, Sequence) and all(isinstance(count, (int, numbers.Integral)) for count in listed)
    if not (whole and len(listed) == groups and min(listed) >= 0 and sum(listed) <= rows):
        expected = f"{groups} integers that are not negative and add up to at most the {rows} rows"
        _checks.require(False, owner, argument, expected, listed)
    return list(listed)


def to_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Without waiting for the device. A CUDA graph must not read host memory that goes away."""
    if torch.compiler.is_compiling() or device.type != "cuda":
        return torch.tensor(values, device=device)
    if torch.cuda.is_current_stream_capturing():
        return torch.cat([torch.full((1,), value, device=device) for value in values])
    return torch.tensor(values, device="cpu").to(device, non_blocking=True)


@functools.cache
def _separate_names(name: str, count: int) -> list[str]:
    return [f"{name}.{number}" for number in range(count)]


class _Stack(torch.autograd.Function):
    """A tensor of one element that receives the gradients of separate weights as one stack."""

    @staticmethod
    def forward(ctx: Any, accumulates: bool, *weights: Any) -> Tensor:
        """With `accumulates` the gradients go into `main_grad`."""
        ctx.accumulates, ctx.weights = accumulates, weights
        ctx.set_materialize_grads(False)
        dtype = torch.float32 if accumulates else weights[0].dtype
        return torch.empty((), dtype=dtype, device=weights[0].device).expand(len(weights), *weights[0].shape)

    @staticmethod
    def backward(ctx: Any, stack: Tensor | None) -> tuple[Tensor | None, ...]:
        if stack is None:  # it is left for `backward_dw`
            return (None,) * len(ctx.needs_input_grad)
        return None, *main_grad.spread(stack, ctx.weights, ctx.needs_input_grad[1:], ctx.accumulates)


class _Unwritten(torch.autograd.Function):
    """Passes a tensor on, and has autograd refuse its gradient if any of the others is written in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(*others)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None for _ in ctx.saved_tensors]


def add_counts(request: Request, owner: object, counts: Counts, groups: int) -> None:
    if not isinstance(counts, Tensor) or (counts.device != request.device and counts.device.type == "cpu"):
        rows = request.inputs["x"].shape[:-1].numel()
        counts = to_device(host_counts(owner, "m_splits", counts, groups, rows), request.device)
    request.inputs["counts"] = counts.contiguous()


def add_experts(
    request: Request,
    name: str,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    state: ScalingState,
    accumulates: bool,
    role: str | None = None,
    transposed: bool = False,
    recasts: bool = False,
) -> None:
    """Adds a grouped linear layer. `weights` is one stack, or a matrix for each expert.

    A `transposed` stack is [experts, in, out], and is read where it lies.
    """
    stacked, weight = weights[0].dim() == 3, within(name, "weight")
    request.linears.append(LinearLayer(name, weights, state, accumulates, True, role, not stacked, transposed, recasts))
    if stacked:
        stack = weights[0]
        if isinstance(stack, QuantizedTensor):
            stack, (inputs, spec) = stored_copies(stack)
            assert spec is not None
            request.add_copies(name, Copies(inputs, StoredWeight(spec.rowwise, None, True, transposed)))
        request.inputs[weight] = stack.transpose(1, 2) if transposed else stack
    elif not torch.compiler.is_compiling():
        _add_separate(request, weight, weights, accumulates)
    elif accumulates or request.delayed_wgrads is not None or isinstance(weights[0], QuantizedTensor):
        _add_separate_outside_graph(request, weight, weights, accumulates)
    else:
        request.inputs[weight] = torch.stack(list(weights))
    if bias is not None:
        request.inputs[within(name, "bias")] = bias


def _require_main_grads(*arguments: Any) -> None:
    *weights, label = arguments
    for number, weight in enumerate(weights if torch.is_grad_enabled() else ()):
        if weight.requires_grad and getattr(getattr(weight, "main_grad", None), "shape", None) != weight.shape:
            raise ValueError(
                f"{label}: fuse_wgrad_accumulation needs a tensor of the weight's shape in weight{number}.main_grad"
            )


def _add_separate(request: Request, name: str, weights: Sequence[Any], accumulates: bool) -> None:
    if accumulates:
        request.check(_require_main_grads, tuple(weights), (request.label,))
    if accumulates and request.is_first_microbatch:
        request.check(main_grad.start_first_microbatch, tuple(weights), ())
    request.inputs[name] = _Stack.apply(accumulates, *weights)
    values = [each._current() if isinstance(each, QuantizedTensor) else each.detach() for each in weights]
    if codes := [each._codes() for each in weights if isinstance(each, QuantizedTensor)]:
        request.inputs["x"] = _Unwritten.apply(request.inputs["x"], *codes)
    request.inputs.update(zip(_separate_names(name, len(values)), values, strict=True))


_add_separate_outside_graph = disable_dynamo(_add_separate)
