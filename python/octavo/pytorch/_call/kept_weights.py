"""Gives a call the quantized copies of a weight that earlier calls have made."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.ops import Quantize
from octavo._spec.settings import RecipeSpec
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization.recompute import FirstPass, enclosing_checkpoints
from octavo.pytorch._quantization.weights import Kept, key_of


def spec_of(linear: LinearLayer, recipe: RecipeSpec, training: bool) -> Quantize | None:
    """What makes the copies. None for experts that are multiplied in 16 bits, and so have nothing to keep."""
    quantizer, columnwise = recipe.of_layer(linear.name).weight, training and not recipe.backward
    if not linear.grouped:  # with a dtype named, the parts may differ in theirs
        return Quantize(quantizer, True, columnwise, recipe.record_amax, "quantize_weight", "float32")
    if quantizer.scheme in ("mx", "nv"):
        return None
    return Quantize(quantizer, True, training, recipe.record_amax, "grouped_quantize")


def add_to(request: Request, linear: LinearLayer, spec: Quantize, anew: bool = False) -> Kept | None:
    """Gives the copies if an earlier call had made them. Otherwise this one does, and the layer keeps them."""
    if not anew and (kept := _reused(request, linear, spec, linear.state.cached_weight)):
        return kept
    linear.state.cached_weight = None  # so that the old copies and the new never coexist
    linear.state.cached_weight = _made(request, linear, spec)
    return None


def add_again(request: Request, linear: LinearLayer, spec: Quantize, first: FirstPass) -> Kept | None:
    """`add_to` for a recomputation, which leaves what the layer keeps alone.

    Under delayed scaling only the first pass's copies are sure to have its scale. If it made them, its scales do again.
    """
    earlier = first.take_copies(linear.name) if first.generations else linear.state.cached_weight
    kept = _reused(request, linear, spec, earlier)
    if kept is None:
        _made(request, linear, spec)
    return kept


def _inputs(request: Request, linear: LinearLayer) -> dict[str, Tensor]:
    prefix = within(linear.name, "")
    own = (prefix + "weight", prefix + "scaling")
    return {name.removeprefix(prefix): x for name, x in request.inputs.items() if name.startswith(own)}


def _reused(request: Request, linear: LinearLayer, spec: Quantize, kept: Kept | None) -> Kept | None:
    if kept is None or kept.key != key_of(linear.weights, spec):
        return None
    inputs = _inputs(request, linear)
    kept.refresh(inputs)
    _add(request, linear, kept, inputs)
    return kept


def _made(request: Request, linear: LinearLayer, spec: Quantize) -> Kept:
    inputs = _inputs(request, linear)
    kept = Kept(key_of(linear.weights, spec), spec, inputs)
    _add(request, linear, kept, inputs)
    return kept


def _add(request: Request, linear: LinearLayer, kept: Kept, inputs: dict[str, Tensor]) -> None:
    request.add_copies(linear.name, kept.copies)
    if all(each.is_function for each in enclosing_checkpoints()):  # or else the recomputation refreshes them
        request.before_backward += (partial(_refresh_if_shared, kept, kept.refreshes, linear.weights, inputs),)


def _refresh_if_shared(kept: Kept, refreshes: int, weights: Sequence[Tensor], inputs: dict[str, Tensor]) -> None:
    """A later call may have cast a write that has been undone since, as when adapters are merged for a while."""
    if kept.refreshes != refreshes and kept.can_follow(weights):
        kept.refresh(inputs)
