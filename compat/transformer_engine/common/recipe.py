"""Octavo's recipes, which here also take the keywords that Transformer Engine drops."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octavo import recipe as _octavo
from octavo.recipe import DelayedScalingRequest, Format, MMParams, QParams, QuantizerRole, Recipe

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DelayedScalingRequest",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "QuantizerRole",
    "Recipe",
]


class _Lenient:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        name, initialize = type(self).__name__, super().__init__
        if any(keywords.pop("override_linear_precision", ())):
            raise NotImplementedError(f"{name}: override_linear_precision must be all False; see backward_override")
        unknown = keywords.keys() - inspect.signature(initialize).parameters.keys()
        dropped = {key: keywords.pop(key) for key in sorted(unknown)}
        # Megatron-Core passes its layers' keywords to recipes too.
        harmless = ("params_dtype", "device", *(["interval"] if dropped.get("interval") == 1 else []))
        if noticed := [key for key in dropped if key not in harmless]:
            warnings.warn(f"{name} ignores {', '.join(noticed)}, as Transformer Engine does", stacklevel=2)
        initialize(*arguments, **keywords)


@dataclass(init=False)
class DelayedScaling(_Lenient, _octavo.DelayedScaling):
    """With `override_linear_precision=(False, False, True)`, the weights' gradients are no FP8 products."""

    override_linear_precision: tuple[bool, ...] = (False, False, False)  # fprop, dgrad, wgrad

    def __init__(self, *arguments: Any, override_linear_precision: Sequence[bool] = (False,) * 3, **keywords: Any):
        self.override_linear_precision = tuple(override_linear_precision)
        super().__init__(*arguments, **keywords)

    def _settings(self) -> Any:
        override, settings = tuple(self.override_linear_precision), super()._settings()
        if override not in ((False, False, False), (False, False, True)):
            raise NotImplementedError(
                f"{type(self).__name__}: override_linear_precision must be (False, False, wgrad), got {override}"
            )
        return settings._replace(recipe=settings.recipe._replace(high_precision_wgrad=bool(override[2])))


class Float8CurrentScaling(_Lenient, _octavo.Float8CurrentScaling):
    pass


class Float8BlockScaling(_Lenient, _octavo.Float8BlockScaling):
    pass


class MXFP8BlockScaling(_Lenient, _octavo.MXFP8BlockScaling):
    pass


class NVFP4BlockScaling(_Lenient, _octavo.NVFP4BlockScaling):
    pass


class CustomRecipe(_Lenient, _octavo.CustomRecipe):
    pass
