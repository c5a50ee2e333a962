"""Has converted layers quantize each token as if it were alone, so that a batch's sequences cannot affect each other.

Weights keep their recipe's quantizers. Delayed scales are not read: one that has no history yet would be measured.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from octavo._spec.quantizers import QuantizerSpec
from octavo._spec.settings import Factory, Settings
from octavo.pytorch._models import static_recipe
from octavo.pytorch._quantization import autocast


class _Local(threading.local):
    def __init__(self) -> None:
        self.is_on = False


local = _Local()


@contextlib.contextmanager
def scaling() -> Iterator[None]:
    before, local.is_on = local.is_on, True
    try:
        yield
    finally:
        local.is_on = before


def _quantizer(spec: QuantizerSpec) -> QuantizerSpec:
    if spec.scheme == "tensor":
        return spec._replace(scheme="row", margin=0.0)
    return spec._replace(square=False, row_scaled=spec.scheme == "nv")


class _CustomFactory(NamedTuple):
    factory: Factory

    def settle(self, roles: Mapping[str, str]) -> Settings:
        return settings_of(self.factory.settle(roles))


def settings_of(settings: Settings) -> Settings:
    """Equal to the given ones if those are known to treat each token alone already."""
    if settings is static_recipe.SETTINGS:  # whose scale depends on no token
        return settings
    if settings.factory is not None:
        return settings._replace(factory=_CustomFactory(settings.factory))
    operands = tuple([each._replace(input=_quantizer(each.input)) for each in settings.recipe.operands])
    return Settings(settings.recipe._replace(operands=operands, fp8_dpa=False))


def call(function: Callable[..., Sequence[Tensor]], *arguments: Any) -> Sequence[Tensor]:
    """Under the present recipe. A calibration is left as it is, since its purpose is the scales that tokens share."""
    scope = autocast.local.scope
    if scope is None or scope.settings is None or scope.calibrating:
        return function(*arguments)
    autocast.local.scope = dataclasses.replace(scope, settings=settings_of(scope.settings))
    try:
        return function(*arguments)
    finally:
        autocast.local.scope = scope
