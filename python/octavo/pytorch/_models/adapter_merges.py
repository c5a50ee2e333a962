"""Makes unmerging one of PEFT's adapters give a quantized weight its earlier codes back.

PEFT unmerges by inverting the merge. That magnifies the rounding in between, without bound where the adapter leaves
little of the weight, and no look at the values can then tell it from another write. So `merge` and `unmerge` of its
layers are wrapped, and the host keeps the codes in between.
"""

import functools
from typing import Any, cast

from octavo.pytorch import _torch
from octavo.pytorch._quantization import unrounded
from octavo.pytorch._quantization.tensor import QuantizedTensor

_UNMERGED = "_octavo_unmerged"  # of a merged layer: its earlier weight, and the checksum of the merged one


def _quantized_weight(layer: Any) -> QuantizedTensor | None:
    weight = _torch.own_parameters(layer.get_base_layer()).get(getattr(layer, "parameter_name", "weight"))
    return cast("QuantizedTensor", weight.data) if isinstance(weight, QuantizedTensor) and not weight.is_meta else None


def _unmerged(layer: Any, weight: QuantizedTensor) -> QuantizedTensor | None:
    """None if the weight has been written since the merge, as that write must stay."""
    earlier, checksum = vars(layer).get(_UNMERGED, (None, None))
    return earlier if earlier is not None and checksum == unrounded.checksum(weight) else None


def _keeping_codes(merge: Any) -> Any:
    @functools.wraps(merge)
    def merge_keeping_codes(layer: Any, *arguments: Any, **options: Any) -> Any:
        if (weight := _quantized_weight(layer)) is None:
            return merge(layer, *arguments, **options)
        earlier = _unmerged(layer, weight) if layer.merged else weight.to("cpu", copy=True)
        result = merge(layer, *arguments, **options)
        if earlier is not None and layer.merged and (weight := _quantized_weight(layer)) is not None:
            vars(layer)[_UNMERGED] = earlier, unrounded.checksum(weight)
        return result

    return merge_keeping_codes


def _restoring_codes(unmerge: Any) -> Any:
    @functools.wraps(unmerge)
    def unmerge_restoring_codes(layer: Any, *arguments: Any, **options: Any) -> Any:
        earlier = None if (weight := _quantized_weight(layer)) is None else _unmerged(layer, weight)
        result = unmerge(layer, *arguments, **options)
        vars(layer).pop(_UNMERGED, None)
        if earlier is not None and not layer.merged and (weight := _quantized_weight(layer)) is not None:
            weight.copy_(earlier)
        return result

    return unmerge_restoring_codes


@functools.cache
def _wrap_own_methods(kind: Any) -> None:
    for name, wrapping in ("merge", _keeping_codes), ("unmerge", _restoring_codes):
        if name in vars(kind):
            setattr(kind, name, wrapping(getattr(kind, name)))


def wrap_subclasses(kind: Any) -> None:
    """Those of PEFT's `BaseTunerLayer` that exist by now."""
    for subclass in kind.__subclasses__():
        _wrap_own_methods(subclass)
        wrap_subclasses(subclass)
