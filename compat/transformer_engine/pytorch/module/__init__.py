"""Octavo's layers as classes of this package, which is how Lightning knows them."""

import pickle
from typing import Any

import torch
from torch import Tensor, nn

import octavo.pytorch as _octavo
from transformer_engine.common import recipe
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule


def _from_torch(names: tuple[str, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(**dict(zip(names[: len(arguments)], arguments, strict=True)), **keywords)


class Linear(TransformerEngineBaseModule, _octavo.Linear):
    """While Lightning puts it in place of `torch.nn.Linear`, it takes that class's arguments."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if nn.Linear is type(self):  # type: ignore[comparison-overlap]
            names = ("in_features", "out_features", "bias", "device", "dtype")
            arguments, keywords = (), _from_torch(names, arguments, keywords)
            keywords.setdefault("params_dtype", keywords.pop("dtype", None))
        super().__init__(*arguments, **keywords)


class LayerNorm(TransformerEngineBaseModule, _octavo.LayerNorm):
    """While Lightning puts it in place of `torch.nn.LayerNorm`, it takes that class's arguments."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if nn.LayerNorm is type(self):  # type: ignore[comparison-overlap]
            names = ("normalized_shape", "eps", "elementwise_affine", "bias", "device", "dtype")
            arguments, keywords = (), _from_torch(names, arguments, keywords)
            if not (keywords.pop("elementwise_affine", True) and keywords.pop("bias", True)):
                raise NotImplementedError("LayerNorm: it always has a weight and a bias; use replace_layers=None")
        super().__init__(*arguments, **keywords)


class RMSNorm(TransformerEngineBaseModule, _octavo.RMSNorm):
    pass


class LayerNormLinear(TransformerEngineBaseModule, _octavo.LayerNormLinear):
    pass


class LayerNormMLP(TransformerEngineBaseModule, _octavo.LayerNormMLP):
    pass


class TransformerLayer(_octavo.TransformerLayer):
    pass


class GroupedLinear(TransformerEngineBaseModule, _octavo.GroupedLinear):
    def get_extra_state(self) -> Tensor:
        """In Transformer Engine's format, since Megatron-Core takes it apart by experts."""
        (state,) = self._scaling
        if state.tensor is None:
            return super().get_extra_state()
        table = state.tensor.cpu().unflatten(1, (-1, 3))
        unused = torch.zeros_like(table[..., :1])
        forward, backward = (torch.cat((part, unused), -1).flatten(1) for part in table.split(2, -1))
        lengths = recipe.DelayedScaling(amax_history_len=len(table) - 1)
        del lengths.fp8_format  # loaders allow no class of Octavo's, and fp8_max_* say the same
        values = {
            "recipe": lengths,
            "scale_fwd": forward[0].clone(),
            "amax_history_fwd": forward[1:].clone(),
            "scale_bwd": backward[0].clone(),
            "amax_history_bwd": backward[1:].clone(),
            "extra_fp8_variables": {
                "num_gemms": table.shape[1],
                "fp8_checkpoint": True,
                "fp8_max_fwd": state.targets[0],
                "fp8_max_bwd": state.targets[1],
            },
        }
        return torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Megatron-Core cuts the history by the length that this recipe gives."""
        meta, (state,) = super().fp8_meta, self._scaling
        if state.tensor is not None and not self.fp8:
            meta["recipe"] = recipe.DelayedScaling(amax_history_len=len(state.tensor) - 1)
        return meta
