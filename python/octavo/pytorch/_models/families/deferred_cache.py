"""The KV cache that a training step returns because `use_cache` was left at its default, and that nobody reads.

This file imports Transformers, so it is imported only once a model of that library runs.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from octavo.pytorch import _torch
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._models.families.cache_guard import CacheGuard
from octavo.pytorch._quantization import autocast

_FIELDS = [field.name for field in dataclasses.fields(BaseModelOutputWithPast)]
CACHE_KEYWORD = "cache" if "cache" in _FIELDS else "past_key_values"  # Transformers has renamed it
_ADAPTED = ("peft.tuners.lora.layer", "peft.tuners.ia3.layer")  # the homes of PEFT's stock layers

Repeat = Callable[[], Tensor | None]  # runs the fused stack again for its last hidden state; None if it no longer can


def _switches(module: Any) -> object:
    """What changes a module's results, beside its weights."""
    if type(module).__module__ not in _ADAPTED or not hasattr(module, "active_adapters"):
        return module.training
    return module.training, module.disable_adapters, [*module.active_adapters], {**vars(module).get("scaling", {})}


class _Conditions:
    """What the host knows that a stock stack depends on. It keeps the tensors alive, so that their ids stay theirs."""

    def __init__(self, model: nn.Module, inputs: list[Tensor]) -> None:
        modules = list(model.modules())
        weights = [each for module in modules for each in _torch.own_parameters(module).values() if each is not None]
        self._tensors = weights + inputs
        self._facts = [modules, list(map(_switches, modules))]
        self._facts += [[id(each), _torch.writes_to(each), each.requires_grad] for each in self._tensors]

    def are(self, other: "_Conditions") -> bool:
        return self._facts == other._facts


def _digest(last: Tensor) -> Tensor:
    """Of each token's result, as bits, so that NaN equals itself."""
    return last.detach().sum(-1, dtype=torch.float32).view(torch.int32)


def _cache_of(model: nn.Module, output: Any) -> DynamicCache:
    """FSDP gathers a layer's weights for the backward pass when its result gets a gradient, so there each gets one."""
    cache: DynamicCache = output[CACHE_KEYWORD]
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if output.last_hidden_state.requires_grad and any(isinstance(each, sharded) for each in model.modules()):
        zero = output.last_hidden_state[:0].sum()
        layers: list[Any] = cache.layers
        for layer in layers:
            layer.keys, layer.values = layer.keys + zero, layer.values + zero
    return cache


class DeferredCache(DynamicCache):
    """Becomes the original's cache when it is first read, by running the original's `forward` on the same inputs."""

    _compute: Callable[[], DynamicCache]

    @classmethod
    def of(
        cls,
        model: Any,
        forward: Callable[..., Any],
        keywords: dict[str, Any],
        results: Sequence[Tensor],
        repeat: Repeat,
    ) -> "DeferredCache":
        """`results` are its hidden states. It is no constructor, since Transformers calls that to join caches.

        Nothing counts a fused optimizer's step, a write through `.data` or an edit of the configuration, and dropout
        would draw again. So the cache is the call's only if that, when repeated, gives the same bits.
        """
        deferred = cls(config=model.config)
        del deferred.layers
        device, digest, guard = results[-1].device, _digest(results[-1]), weakref.ref(CacheGuard(results))
        dtype, scope, with_gradients = autocast_dtype(device), autocast.local.scope, torch.is_grad_enabled()
        infers = torch.is_inference_mode_enabled()
        inputs = [each for each in keywords.values() if isinstance(each, Tensor)]

        def is_unchanged() -> bool:
            again = repeat() if at_first.are(_Conditions(model, inputs)) else None
            return again is not None and again.device == device and torch.equal(_digest(again), digest)

        def compute() -> DynamicCache:
            outer, autocast.local.scope = autocast.local.scope, scope
            try:
                with (
                    torch.inference_mode(infers),
                    torch.set_grad_enabled(with_gradients),
                    torch.autocast(device.type, dtype, dtype is not None),
                ):
                    if not is_unchanged():
                        raise RuntimeError(
                            "this KV cache is computed when it is first read, and the call that returned it cannot be "
                            "repeated: it has dropout, or the model or its inputs have changed; pass use_cache=True to "
                            "that call"
                        )
                    cache = _cache_of(model, forward(**keywords | {"use_cache": True, "return_dict": True}))
            finally:
                autocast.local.scope = outer
            if (alive := guard()) is not None:
                layers: list[Any] = cache.layers
                for layer in layers:
                    alive.watch(layer.keys)
                    alive.watch(layer.values)
            return cache

        at_first, deferred._compute = _Conditions(model, inputs), compute
        return deferred

    @_torch.disable_dynamo
    def _fill(self) -> None:
        self.__dict__ = vars(self._compute())
        self.__class__ = DynamicCache  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name != "layers":
            raise AttributeError(f"'DynamicCache' object has no attribute '{name}'")
        self._fill()
        return self.layers

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._fill()
        return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return "DynamicCache(not computed yet)"
