"""Which recipe a call runs under, and what that adds to its inputs: a seed, scales and kept weights."""

from collections.abc import Sequence

import torch

from octavo._spec.blocks import within
from octavo._spec.ops import Quantize
from octavo._spec.settings import RecipeSpec, Settings
from octavo.pytorch._bridge import native
from octavo.pytorch._call import kept_weights, last_scales
from octavo.pytorch._call.request import LinearLayer, Request
from octavo.pytorch._quantization import autocast, recompute, updated_weights
from octavo.pytorch._quantization.delayed import Delayed, add_scaling
from octavo.pytorch._quantization.recompute import Caller, Checkpoint, FirstPass
from octavo.pytorch._quantization.scope import Scope
from octavo.pytorch._quantization.weights import Kept


def apply_settings(request: Request, settings: Settings | None, training: bool) -> Settings | None:
    """Gives the settings as they are for this call's layers."""
    if settings is not None and not request.linears:
        settings = settings.of_attention()
    if settings is None:
        return None
    if settings.factory is not None:
        settings = settings.factory.settle(request.roles())
    request.applied.spec = settings.recipe
    if settings.recipe.needs_seed():
        if training:
            request.add_seed()
        elif "seed" not in request.inputs:  # only gradients use it, so leave the generator alone
            request.inputs["seed"] = torch.zeros(2, dtype=torch.int64, device=request.device)
    return settings


def trains(scope: Scope | None, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether a call that repeats no other lets delayed scales learn."""
    calibrating = scope is not None and scope.calibrating
    return (calibrating or recompute.expects_backward(checkpoints)) and native.watch.observer is None


def may_keep_weights(scope: Scope | None, device: torch.device) -> bool:
    """A calibration must see every weight, and a CUDA graph must not point at copies that go away."""
    return not (scope is not None and scope.calibrating) and not native.is_capturing(device)


def apply_recipe(request: Request, caller: Caller) -> Delayed | None:
    """For an eager call. The recipe is that of `autocast`, or in a recomputation that of the first pass."""
    scope = autocast.local.scope
    settings = scope.settings if scope else None
    checkpoints, first = recompute.enclosing_checkpoints(), caller.repeat(settings, torch.is_grad_enabled())
    if first:
        request.applied.first = first
        settings, training = first.settings, first.training
    else:
        training = trains(scope, checkpoints)
    settings = apply_settings(request, settings, training)
    delayed = None
    # Planning refuses an input on the meta device. Scales that had followed it there would be lost.
    if settings and settings.history and request.device.type != "meta":
        delayed = add_scaling(request.inputs, request.scaling_states(), settings, request.device, training, first)
        if not training:
            request.applied.spec = settings.recipe._replace(record_amax=False)
    reused = {}
    is_asked = request.is_first_microbatch is not None or (updated_weights.claims if first is None else first.copies)
    if request.applied.spec and is_asked and may_keep_weights(scope, request.device):
        reused = _reuse_weights(request, request.applied.spec, training, first)
    if settings and not settings.history:
        last_scales.add_to(request, settings.recipe)
    if delayed is None:
        caller.record(checkpoints, settings, training, (), dict.fromkeys(reused))
    else:
        caller.record(checkpoints, settings, training, delayed.generations, reused)
    return delayed


def _keeps_for_optimizer(request: Request, linear: LinearLayer, spec: Quantize, first: FirstPass | None) -> bool:
    """A checkpoint's passes must agree. Without a gradient, few tokens would take the thin GEMM, and other bits."""
    if first is not None:
        return linear.name in first.copies
    if linear.transposed or (linear.recasts and within(linear.name, "scaling") in request.inputs):
        return False  # with the second, the backward pass goes by later scales than the copies have
    is_claimed = request.can_keep_weights and torch.is_grad_enabled() and updated_weights.are_claimed(linear.weights)
    return is_claimed and updated_weights.can_write(spec, linear.weights)


def _reuse_weights(
    request: Request, recipe: RecipeSpec, training: bool, first: FirstPass | None
) -> dict[str, Kept | None]:
    """Gives each layer that keeps copies, with those copies unless this call has cast them."""
    reused: dict[str, Kept | None] = {}
    for linear in request.linears:
        spec = None if linear.name in request.stored_weights else kept_weights.spec_of(linear, recipe, training)
        if spec is None or (
            request.is_first_microbatch is None and not _keeps_for_optimizer(request, linear, spec, first)
        ):
            continue
        is_delayed = within(linear.name, "scaling") in request.inputs
        if not spec.record_amax and not is_delayed:
            spec = spec._replace(record_amax=True)  # without scales the op refuses that option
        if first is None:
            anew = kept_weights.makes_anew(request.is_first_microbatch, is_delayed)
            reused[linear.name] = kept_weights.add_to(request, linear, spec, anew)
        else:
            reused[linear.name] = kept_weights.add_again(request, linear, spec, first)
    return reused
