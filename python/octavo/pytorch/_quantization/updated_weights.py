"""How the layers that keep copies of their weights and the optimizers that write those copies find each other.

Both go by the ids of parameters, since PyTorch cannot swap a tensor that has a weak reference. A stale id can only
waste work: a layer checks the layout and the checksum of whatever it is left.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from octavo._spec.ops import Quantize
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.weights import Kept

_TILE = 128

# By the id of a weight's first part, the state that last got copies of it.
keepers: weakref.WeakValueDictionary[int, ScalingState] = weakref.WeakValueDictionary()
# By the id of each parameter whose layer is asked to keep copies, a number that those of one update share.
claims: dict[int, int] = {}


def keep(state: ScalingState, kept: Kept, weights: Sequence[Tensor]) -> None:
    state.cached_weight, kept.weight_ids = kept, tuple(map(id, weights))
    if type(weights[0]) is nn.Parameter:
        keepers[id(weights[0])] = state


def drop_unused(weight: Tensor) -> None:
    """Frees the copies that an optimizer wrote, if no call has taken them."""
    state = keepers.get(id(weight))
    if state is not None and (kept := state.cached_weight) is not None and not kept.uses:
        state.cached_weight = None


def is_tiled(weight: Tensor) -> bool:
    return weight.ndim in (2, 3) and weight.numel() > 0 and all(side % _TILE == 0 for side in weight.shape[-2:])


def can_write(spec: Quantize, weights: Sequence[Tensor]) -> bool:
    """Whether the op `update_weights` makes such copies of these parts, each of which `is_tiled`."""
    quantizer = spec.quantizer
    has_scheme = quantizer.scheme == "tensor" or (quantizer.scheme == "block" and quantizer.square)
    if spec.op == "grouped_quantize":
        kinds: set[object] = {(weight.device, weight.dtype, weight.shape) for weight in weights}
    else:
        kinds = {(weight.device, weight.dtype, weight.shape[1]) for weight in weights}
    is_stack = spec.op == "grouped_quantize" and len(weights) == 1
    is_whole = len(kinds) == 1 and (is_stack or all(weight.ndim == 2 for weight in weights))
    return spec.columnwise and quantizer.format == "e4m3" and has_scheme and is_whole


def are_claimed(weights: Sequence[Tensor]) -> bool:
    """By one update, since the copies of a weight's parts are written together."""
    found = {claims.get(id(weight)) if weight.requires_grad else None for weight in weights}
    return len(found) == 1 and None not in found


class Claim:
    """While it lives, the layer of a parameter that has no other claim keeps copies without `is_first_microbatch`."""

    def __init__(self, param: Tensor, update: int) -> None:
        self._param = param  # so that its id stays its own
        claims[id(param)] = update

    def __del__(self) -> None:
        if claims is not None:  # which it may be as the interpreter exits
            del claims[id(self._param)]
            drop_unused(self._param)
