"""unconvert: gives a converted model its own classes back."""

from types import MethodType
from typing import TypeVar

from torch import nn

from octavo.pytorch import _torch
from octavo.pytorch._models import attention, static_scales, subclasses
from octavo.pytorch._models.converted import Converted, is_derived, revert
from octavo.pytorch._models.families.stack import restore_stacks
from octavo.pytorch._quantization import gathered
from octavo.pytorch._quantization.tensor import QuantizedTensor

_Model = TypeVar("_Model", bound=nn.Module)

ENCODER_ACTIVATION = "_activation_before_convert"
# Where Accelerate keeps the method that it wraps: for offloading, and for mixed precision.
_HOOKED, _AUTOCAST = "_old_forward", "_original_forward"


def _refusal(module: nn.Module) -> str | None:
    if not is_derived(subclasses.unwrapped(type(module))):
        return "its class derives from a converted one"
    if "forward" in vars(module) and vars(module).keys().isdisjoint((_HOOKED, _AUTOCAST)):
        return "its forward has been replaced, and may call the converted one"
    if any(map(gathered.travels_quantized, module.parameters(recurse=False))):
        return "FSDP gathers its weight quantized; load the state dict into a new model"
    return None


def _restore_forward(module: nn.Module) -> None:
    own = vars(module)
    if _AUTOCAST in own:  # the wrapper holds the converted function
        del own[_AUTOCAST], own["forward"]
    if _HOOKED in own:
        own[_HOOKED] = MethodType(type(module).forward, module)


def unconvert(model: _Model) -> _Model:
    """Undoes `convert` in place: every module gets its own class back.

    Parameters, ties and hooks stay, and delayed and static scales are dropped. FP8 weights become their decoded values,
    and stay frozen.

    Args:
        model: A model that `convert` has converted.

    Returns:
        The same model.

    Raises:
        ValueError: If FSDP2 gathers a weight in FP8, or if you have subclassed a converted layer or replaced its
            `forward`. The model is then unchanged.

    Example:
        ```python
        model = te.convert(torch.nn.Sequential(torch.nn.Linear(32, 16)))
        assert type(te.unconvert(model)[0]) is torch.nn.Linear
        ```
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unconvert: model must be a torch.nn.Module, got {type(model).__name__}")
    converted = {name: module for name, module in model.named_modules() if isinstance(module, Converted)}
    for name, module in converted.items():
        if reason := _refusal(module):
            raise ValueError(f"unconvert: cannot restore {name or 'the model'}, since {reason}")
    decoded: dict[int, nn.Parameter] = {}  # by id, so that each old weight is freed at once and ties stay
    for module in converted.values():
        revert(module)
        _restore_forward(module)
        for name, weight in list(_torch.own_parameters(module).items()):
            if isinstance(weight, QuantizedTensor):
                if id(weight) not in decoded:
                    decoded[id(weight)] = nn.Parameter(weight.detach().dequantize(), weight.requires_grad)
                setattr(module, name, decoded[id(weight)])
    restore_stacks(model)
    attention.release(model)
    for each in model.modules():
        static_scales.drop(each)
        attributes = vars(each)
        attributes.pop("conversion_report", None)
        if ENCODER_ACTIVATION in attributes:
            attributes["activation_relu_or_gelu"] = attributes.pop(ENCODER_ACTIVATION)
    return model
