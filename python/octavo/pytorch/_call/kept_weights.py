"""Gives a call the quantized copies of a weight that earlier calls have made."""

from octavo._spec.blocks import within
from octavo._spec.ops import Quantize
from octavo._spec.settings import RecipeSpec
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization.weights import Kept, key_of


def spec_of(linear: LinearLayer, recipe: RecipeSpec, training: bool) -> Quantize | None:
    """What makes the copies. None for experts that are multiplied in 16 bits, and so have nothing to keep."""
    quantizer, columnwise = recipe.of_layer(linear.name).weight, training and not recipe.backward
    if not linear.grouped:  # with a dtype named, the parts may differ in theirs
        return Quantize(quantizer, True, columnwise, recipe.record_amax, "quantize_weight", "float32")
    if quantizer.scheme in ("mx", "nv"):
        return None
    return Quantize(quantizer, True, training, recipe.record_amax, "grouped_quantize")


def add_to(request: Request, linear: LinearLayer, spec: Quantize, anew: bool = False) -> None:
    prefix, state, key = within(linear.name, ""), linear.state, key_of(linear.weights, spec)
    own = (prefix + "weight", prefix + "scaling")
    inputs = {name.removeprefix(prefix): x for name, x in request.inputs.items() if name.startswith(own)}
    if anew or state.cached_weight is None or state.cached_weight.key != key:
        state.cached_weight = None  # so that the old copies and the new never coexist
        state.cached_weight = kept = Kept(key, spec, inputs)
    else:
        kept = state.cached_weight
        kept.refresh(inputs)
    request.add_copies(linear.name, kept.copies)
