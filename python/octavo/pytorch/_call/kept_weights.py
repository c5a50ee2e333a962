"""Gives a call the quantized copies of a weight that earlier calls have made."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from octavo._spec.blocks import within
from octavo._spec.ops import Quantize
from octavo._spec.settings import RecipeSpec
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization.recompute import Checkpoint, FirstPass, enclosing_checkpoints
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.updated_weights import keep
from octavo.pytorch._quantization.weights import Kept, key_of, layout_of

_Input = TypeVar("_Input")


def spec_of(linear: LinearLayer, recipe: RecipeSpec, training: bool) -> Quantize | None:
    """What makes the copies. None for experts that are multiplied in 16 bits, and so have nothing to keep."""
    quantizer, columnwise = recipe.of_layer(linear.name).weight, training and not recipe.backward
    if not linear.grouped:  # with a dtype named, the parts may differ in theirs
        return Quantize(quantizer, True, columnwise, recipe.record_amax, "quantize_weight", "float32")
    if quantizer.scheme in ("mx", "nv"):
        return None
    return Quantize(quantizer, True, training, recipe.record_amax, "grouped_quantize")


def makes_anew(is_first_microbatch: bool | None, is_delayed: bool) -> bool:
    """Without that argument a call must do as a cast would, and delayed scales may have moved since the last one."""
    return is_delayed if is_first_microbatch is None else bool(is_first_microbatch)


def take(state: ScalingState, weights: Sequence[Tensor], spec: Quantize, inputs: dict[str, Tensor], anew: bool) -> Kept:
    """The copies that the layer keeps, made now if it has none that fit. `inputs` are those of the spec's op.

    Unless they are to be made `anew`, the call must compare their checksum.
    """
    key, is_delayed = key_of(weights, spec), "scaling" in inputs
    kept: Kept | None = state.cached_weight
    if kept is not None and kept.is_delayed == is_delayed:
        if not anew and kept.key == key:
            return kept
        if not kept.uses and kept.key == layout_of(weights, spec):  # an optimizer has written them
            if anew or is_delayed:
                kept.confirm(inputs)
            kept.key = key
            keep(state, kept, weights)
            return kept
    kept = state.cached_weight = None  # so that the old copies and the new never coexist
    kept = Kept.cast(key, spec, inputs)
    keep(state, kept, weights)
    return kept


def take_again(
    state: ScalingState,
    weights: Sequence[Tensor],
    spec: Quantize,
    inputs: dict[str, Tensor],
    first: FirstPass,
    name: str,
) -> Kept:
    """`take` for a recomputation of the linear layer of this name, which leaves what the layer keeps alone.

    Under delayed scaling only the first pass's copies are sure to have its scale. If it made them, its scales do again.
    """
    earlier: Kept | None = first.take_copies(name) if first.generations else state.cached_weight
    key = key_of(weights, spec)
    if earlier is not None and earlier.key == key and earlier.is_delayed == ("scaling" in inputs):
        return earlier
    return Kept.cast(key, spec, inputs)


def add_to(request: Request, linear: LinearLayer, spec: Quantize, anew: bool = False) -> Kept | None:
    """Gives the copies if an earlier call had made them. Otherwise this one does, and the layer keeps them."""
    inputs = inputs_of(request.inputs, linear.name)
    return _add(request, linear, take(linear.state, linear.weights, spec, inputs, anew), inputs, anew)


def add_again(request: Request, linear: LinearLayer, spec: Quantize, first: FirstPass) -> Kept | None:
    """`add_to` for a recomputation."""
    inputs = inputs_of(request.inputs, linear.name)
    kept = take_again(linear.state, linear.weights, spec, inputs, first, linear.name)
    return _add(request, linear, kept, inputs, anew=False)


def inputs_of(inputs: Mapping[str, _Input], linear: str) -> dict[str, _Input]:
    """Those of a call's inputs from which this layer's copies are made, by their names in the op that makes them."""
    prefix = within(linear, "")
    own = (prefix + "weight", prefix + "scaling")
    return {name.removeprefix(prefix): x for name, x in inputs.items() if name.startswith(own)}


def use(
    kept: Kept, weights: Sequence[Tensor], inputs: dict[str, Tensor], checkpoints: Sequence[Checkpoint]
) -> tuple[Callable[[], None], ...]:
    """Counts a call that reads the copies. Gives what must run before its backward pass."""
    kept.uses += 1
    if checkpoints and not all(each.is_function for each in checkpoints):  # then the recomputation refreshes them
        return ()
    return (partial(_refresh_if_shared, kept, kept.uses, weights, inputs),)


def _add(request: Request, linear: LinearLayer, kept: Kept, inputs: dict[str, Tensor], anew: bool) -> Kept | None:
    """Only copies that are sure to be new go unchecked, so that like calls have one plan."""
    request.add_copies(linear.name, kept.copies if anew else kept.checked)
    request.kept_weights[linear.name] = kept
    request.before_backward += use(kept, linear.weights, inputs, enclosing_checkpoints())
    return kept if kept.uses > 1 else None


def _refresh_if_shared(kept: Kept, uses: int, weights: Sequence[Tensor], inputs: dict[str, Tensor]) -> None:
    """A later call may have cast a write that has been undone since, as when adapters are merged for a while."""
    if kept.uses != uses and kept.can_follow(weights):
        kept.refresh(inputs)
