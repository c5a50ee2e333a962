"""GroupedLinear, whose delayed scales Megatron-Core takes apart by experts and joins again."""

import pickle
from typing import Any

import torch
from torch import Tensor

import octavo.pytorch as _octavo
from transformer_engine.common import recipe
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule


class GroupedLinear(TransformerEngineBaseModule, _octavo.GroupedLinear):
    @property
    def wgrad_store(self) -> None:
        """Megatron-Core's op fuser hands it on to an operation. Here each keeps its own delayed gradients."""

    @wgrad_store.setter
    def wgrad_store(self, store: object) -> None:
        raise NotImplementedError("GroupedLinear: another wgrad_store, as virtual experts need, is not supported")

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        """Megatron-Core's op fuser calls it after `backward_dw`, which here has run the weights' own hooks."""

    def get_extra_state(self) -> Tensor:
        return self._pickled_scales(experts_last=False)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Megatron-Core asks for the variables, and cuts the scales as if the experts were their last axis.

        In Transformer Engine's order a piece would mix experts, and be wrong on another number of ranks.
        """
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            destination[prefix + "_extra_state"] = self._pickled_scales(experts_last=True)

    def _pickled_scales(self, experts_last: bool) -> Tensor:
        (state,) = self._scaling
        if state.tensor is None:
            return super().get_extra_state()
        table = state.tensor.cpu().unflatten(1, (-1, 3))
        unused = torch.zeros_like(table[..., :1])
        parts = [torch.cat((part, unused), -1) for part in table.split(2, -1)]
        forward, backward = ((part.mT if experts_last else part).flatten(1) for part in parts)
        self.fp8_meta["recipe"] = recipe.DelayedScaling(amax_history_len=len(table) - 1)  # it cuts by this length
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
                "experts_last": experts_last,
            },
        }
        return torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
