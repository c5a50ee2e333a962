"""A recipe as a call takes it. Recipes can change; these cannot."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from octavo._spec.quantizers import LARGEST, QuantizerSpec

OPERANDS = ("input", "weight", "gradient")


class Operands(NamedTuple):
    """The quantizers of the linear layer `name`, or of all that have none of their own."""

    input: QuantizerSpec
    weight: QuantizerSpec
    gradient: QuantizerSpec
    name: str = ""


class GemmSpec(NamedTuple):
    fast_accumulation: bool = False


class RecipeSpec(NamedTuple):
    operands: tuple[Operands, ...] = ()
    fprop: GemmSpec = GemmSpec()
    dgrad: GemmSpec = GemmSpec()
    wgrad: GemmSpec = GemmSpec()
    fp8_dpa: bool = False
    backward: str = ""  # or high_precision or dequantized
    calibrate: bool = False  # records amaxes and quantizes nothing
    record_amax: bool = True
    square_wgrad_input: bool = False
    high_precision_wgrad: bool = False

    def of_layer(self, name: str) -> Operands:
        """The quantizers of one linear layer."""
        for operands in self.operands:
            if operands.name == name:
                return operands
        return self.of_layer("") if name else self.operands[0]

    def needs_seed(self) -> bool:
        """Whether its gradients are rounded stochastically."""
        return not self.backward and any([operands.gradient.stochastic for operands in self.operands])  # noqa: C419


@dataclass(frozen=True, eq=False)
class CustomUpdate:
    """A `DelayedScaling` with functions of its own, which the front end must call."""

    recipe: Any


class History(NamedTuple):
    """What delayed scaling needs beyond the options of a layer."""

    length: int
    most_recent: bool
    targets: tuple[float, float]  # what an amax is scaled to, forward and backward
    custom: CustomUpdate | None = None
    reduces: bool = True  # over the group that autocast names


class Factory(Hashable, Protocol):
    def settle(self, roles: Mapping[str, str]) -> "Settings":
        """The settings for one call. `roles` maps its linear layers' names to those that the user's factory sees."""


class Settings(NamedTuple):
    recipe: RecipeSpec
    history: History | None = None
    factory: Factory | None = None  # a custom recipe's; the quantizers are not known before it is asked

    def settled(self, roles: Mapping[str, str]) -> "Settings":
        return self if self.factory is None else self.factory.settle(roles)

    def calibrating(self) -> "Settings | None":
        """The settings under which delayed scales learn, while nothing is quantized."""
        return Settings(self.recipe._replace(calibrate=True), self.history) if self.history else None

    def of_attention(self) -> "Settings | None":
        """What is left for an attention that has no linear layers around it."""
        return _FP8_ATTENTION if self.recipe.fp8_dpa and not self.recipe.calibrate else None


_FP8_ATTENTION = Settings(RecipeSpec(fp8_dpa=True))


def delayed_settings(
    gradient_format: str,
    margin: float,
    fp8_dpa: bool,
    length: int,
    most_recent: bool,
    custom: CustomUpdate | None = None,
    reduces: bool = True,
) -> Settings:
    forward, backward = QuantizerSpec("e4m3", margin=margin), QuantizerSpec(gradient_format, margin=margin)
    targets = (LARGEST["e4m3"] / 2**margin, LARGEST[gradient_format] / 2**margin)
    recipe = RecipeSpec((Operands(forward, forward, backward),), fp8_dpa=fp8_dpa)
    return Settings(recipe, History(length, most_recent, targets, custom, reduces))


def role_name(module: str | None, layer: str) -> str:
    """The name under which a custom recipe is asked about a module's linear layer."""
    return f"{module or ''}.{layer}".strip(".")
