"""One call of a model's head, which is put off until it is known whether the loss or the logits are wanted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octavo._spec.blocks import Linear
from octavo._spec.ops import CrossEntropy, Sequential
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._call.run import autocast_dtype, run
from octavo.pytorch._models.converted import ConvertedLinear
from octavo.pytorch._quantization import autocast
from octavo.pytorch._quantization.recompute import Caller
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor


class HeadCall:
    def __init__(self, head: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        self._autocast_dtype = autocast_dtype(x.device)
        self.dtype = self._autocast_dtype or x.dtype
        self._converted = head if isinstance(head, ConvertedLinear) else None
        self._name = None if self._converted is None else head.name  # `unconvert` may come before the logits are read
        scope = autocast.local.scope
        self._recipe = None if self._converted is None else head._recipe if scope is None else scope.recipe

    def _request(self, label: str, x: Tensor, state: ScalingState) -> Request:
        request = Request(label, "x", x)
        request.add_linear(LinearLayer("", [self.weight], state), [] if self.bias is None else [self.bias])
        request.module_name, request.can_keep_weights = self._name, False
        return request

    @contextlib.contextmanager
    def _as_when_called(self, own_scope: bool) -> Iterator[None]:
        with (
            torch.autocast(self.x.device.type, self._autocast_dtype, self._autocast_dtype is not None),
            autocast.autocast(recipe=self._recipe) if own_scope else contextlib.nullcontext(),
        ):
            yield

    def summed_loss(self, x: Tensor, targets: Tensor, ignore_index: int, softcap: float) -> Tensor:
        """Of some rows of the input."""
        head = self._converted
        request = self._request("linear_cross_entropy", x, ScalingState() if head is None else head._scaling[0])
        request.inputs["target"] = targets
        spec = CrossEntropy(ignore_index=ignore_index, op="linear_cross_entropy", sum=True, softcap=softcap)
        with self._as_when_called(self._recipe is not None and autocast.local.scope is None):
            return run(request, spec, None if head is None else head._caller)[0]

    @torch.no_grad()
    def logits(self) -> Tensor:
        """Delayed scales may have moved on by now, so each operand is scaled from its own values."""
        request, quantized = self._request("logits", self.x, ScalingState()), self._recipe is not None
        with self._as_when_called(quantized):
            return run(request, Sequential((Linear(),), label="logits"), Caller() if quantized else None)[0]

    @torch.no_grad()
    def copy_operands(self) -> None:
        """The logits may be read after an optimizer has changed the weight, or FSDP has freed it."""
        weight = self.weight.detach()
        is_rounded = self._recipe is None and not isinstance(weight, QuantizedTensor)  # before its GEMM, by autocast
        self.x, self.weight = (
            self.x.detach().clone(),
            weight.to(self.dtype, copy=True) if is_rounded else weight.clone(),
        )
        self.bias = None if self.bias is None else self.bias.detach().clone()
