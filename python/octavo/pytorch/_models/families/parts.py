"""The stock parts of half a decoder layer, gathered for a native call."""

from typing import Any, NamedTuple

from torch import Tensor

from octavo._spec.blocks import Activation, Blocks, Dropout, Linear, Norm
from octavo._spec.layers import Branch
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._models import lora, stock
from octavo.pytorch._models.converted import ConvertedLinear, ConvertedNorm, takes
from octavo.pytorch._models.experts import GATED
from octavo.pytorch._models.static_recipe import STATIC, add_scale
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Recipe


class Projection(NamedTuple):
    """Linear layers that read one input, and run as one GEMM."""

    weights: list[Tensor]
    biases: list[Tensor]
    adapters: list[lora.Adapter | None]
    state: ScalingState
    static: ConvertedLinear | None = None  # one of them, if they have a static scale for that input

    def add_to(self, request: Request, name: str) -> Linear:
        weights = self.weights
        stored = len(weights) > 1 and isinstance(weights[0], QuantizedTensor)
        joined: list[Tensor] = [block_weights.join(weights)] if stored else weights  # type: ignore[arg-type]
        request.add_linear(LinearLayer(name, joined, self.state), self.biases)
        if self.static is not None:
            add_scale(request, name, self.static)
        adapters = lora.add_adapters(request, name, self.adapters, weights) if any(self.adapters) else ()
        return Linear(name, adapters=adapters)


class Parts(NamedTuple):
    """By the names of their blocks. A norm before the half has the first projection's name, one after it the last's."""

    norms: dict[str, tuple[ConvertedNorm, Tensor, Tensor | None]]
    projections: dict[str, Projection]
    dropout: float

    def add_norms(self, request: Request) -> dict[str, Norm]:
        return {name: norm._describe(request, name, gamma, beta) for name, (norm, gamma, beta) in self.norms.items()}

    def branch(self, request: Request, norms: dict[str, Norm], middle: Blocks) -> Branch:
        """Adds the projections, and puts them around `middle`."""
        first, last = [projection.add_to(request, name) for name, projection in self.projections.items()]
        body: Blocks = (first, *middle, last)
        if last.name in norms:
            body += (norms[last.name],)
        if self.dropout:
            request.add_seed()
            body += (Dropout(self.dropout, f"{last.name}_dropout"),)
        return Branch(norms.get(first.name), body)


def _projection(x: Tensor, modules: list[Any], recipe: Recipe | None, joined: ScalingState) -> Projection | None:
    weights, biases, adapters = [], [], []
    static: Any = None
    for module in modules:
        linear, adapter = (module, None) if isinstance(module, ConvertedLinear) else lora.unwrap(module, x)
        if not isinstance(linear, ConvertedLinear) or stock.role_of(linear) != "linear":
            return None
        weight, bias = linear.weight, linear.bias
        if linear._recipe is not recipe or not takes(x, weight, bias) or linear._has_lost_its_codes(weight):
            return None
        if recipe is STATIC:
            if static is not None and static.input_scale != linear.input_scale:
                return None
            static = linear
        weights.append(weight)
        biases += [] if bias is None else [bias]
        adapters.append(adapter)
    if len(modules) == 1:
        return Projection(weights, biases, adapters, linear._scaling[0], static)
    joins = len(biases) in (0, len(modules)) and block_weights.can_join(weights)
    return Projection(weights, biases, adapters, joined, static) if joins else None


def find_parts(
    x: Tensor,
    norms: dict[str, Any],
    linears: dict[str, list[Any]],
    dropout: Any,
    recipe: Recipe | None,
    joined: ScalingState,
) -> Parts | None:
    """None unless every part is converted and stock. `joined` is the scaling state of weights that run as one."""
    rate = 0.0 if dropout is None else lora.dropout_rate(dropout)
    if rate is None:
        return None
    found = Parts({}, {}, rate)
    for name, norm in norms.items():
        if not isinstance(norm, ConvertedNorm) or stock.role_of(norm) != "norm":
            return None
        gamma, beta = norm.weight, norm._beta()
        if not takes(x, gamma, beta) or gamma.dim() != 1:
            return None
        found.norms[name] = (norm, gamma, beta)
    for name, modules in linears.items():
        projection = _projection(x, modules, recipe, joined)
        if projection is None:
            return None
        found.projections[name] = projection
    return found


class MlpParts(NamedTuple):
    parts: Parts
    activation: Activation

    def describe(self, request: Request) -> Branch:
        return self.parts.branch(request, self.parts.add_norms(request), (self.activation,))


def find_mlp(
    x: Tensor, mlp: Any, norms: dict[str, Any], dropout: Any, recipe: Recipe | None, joined: ScalingState
) -> MlpParts | None:
    """Likewise, for a family's gated MLP. Its projections are named fc1 and fc2."""
    if stock.role_of(mlp) != "mlp":
        return None
    family = stock.family_of(mlp)
    activation = GATED.get(stock.role_of(getattr(mlp, family.activation)) or "")
    linears = {"fc1": [getattr(mlp, name) for name in family.gate_up], "fc2": [mlp.down_proj]}
    parts = None if activation is None else find_parts(x, norms, linears, dropout, recipe, joined)
    return None if parts is None or activation is None else MlpParts(parts, Activation(activation))
