"""A fused module has no weights of its own, and yet keeps the delayed scales of those that it joins."""

from typing import Any

from torch import Tensor

from octavo.pytorch import _torch
from octavo.pytorch._layers import dcp
from octavo.pytorch._models.converted import Converted, ConvertedLinear
from octavo.pytorch._quantization.extra_state import KEY


class Joining(Converted):
    """Its scales follow those weights, as a layer's follow its own."""

    def _entries_of_children(self, state: dict[str, Any], prefix: str) -> list[Tensor]:
        keys = [
            f"{prefix}{name}.{own}" for name, child in self.named_children() for own in _torch.own_parameters(child)
        ]
        return [state[key] for key in keys if key in state]

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = super().state_dict(*arguments, **options)
        if not options.get("keep_vars"):  # a weak reference to a parameter would keep `.to()` from swapping it
            dcp.watch(self, self._entries_of_children(state, options.get("prefix", "")), of_children=True)
        return state

    def _gets_new_weights(self, state: dict[str, Any], prefix: str) -> bool:
        """`set_model_state_dict` passes the parameter itself for one that it lacks, or a shard that it filled."""
        for name, part in self.named_modules():
            path = ".".join(each for each in name.split(".") if each != _torch.CHECKPOINTED_CHILD)
            given = state.get(f"{prefix}{path}.weight") if isinstance(part, ConvertedLinear) else None
            if given is not None and (_torch.is_dtensor(given) or given is not part.weight):
                return True
        return False

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        key = prefix + KEY
        lacks_scales = key not in state_dict or _torch.is_extra_state_placeholder(state_dict[key])
        if lacks_scales and self._gets_new_weights(state_dict, prefix):
            state_dict[key] = dcp.take_found_scales(self._entries_of_children(state_dict, prefix), of_children=True)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
