"""Updates the weights whose layers keep quantized copies, and writes the next copies in the same kernel.

They go into new tensors, since a pending backward pass may hold the old. The layer checks them before it uses them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo._spec.ops import Quantize
from octavo._spec.optimizers import Update, UpdateWeights
from octavo._spec.text import option_text
from octavo.pytorch._bridge import native
from octavo.pytorch._optimizers.multi_tensor import Entry, Settings, numbered, scalars_of
from octavo.pytorch._quantization import updated_weights
from octavo.pytorch._quantization.scaling import ScalingState
from octavo.pytorch._quantization.updated_weights import Claim, claims, keepers
from octavo.pytorch._quantization.weights import Kept, layout_of

_ALIGNMENT = 16
_UNSCALED = frozenset(("gradient", "param", "master", "first", "second", "missed"))


class _Weight(NamedTuple):
    state: ScalingState
    spec: Quantize
    entries: list[Entry]  # of its parts
    scales: Entry  # its delayed scales, or else the last scale if that is known


def _fits(entry: Entry) -> bool:
    """Whether the kernel takes it as a part of a weight."""
    if type(entry.get("param")) is not nn.Parameter or not _UNSCALED.issuperset(entry):
        return False
    is_dense = all(x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0 for x in entry.values())
    return is_dense and updated_weights.is_tiled(entry["param"])


def claim(owned: list[Claim], entries: Sequence[Entry]) -> None:
    """Asks the layers of one update's parameters to keep copies, for as long as `owned` lives."""
    new = [entry["param"] for entry in entries if id(entry.get("param")) not in claims and _fits(entry)]
    owned += [Claim(param, id(new[0])) for param in new]


def _take_weight(param: Tensor, waiting: dict[int, Entry]) -> _Weight | None:
    """The one that starts with `param`, if its copies can be written. Its parts stop waiting, and the old copies go."""
    updated_weights.drop_unused(param)
    state = keepers.get(id(param))
    kept: Kept | None = None if state is None else state.cached_weight
    if state is None or kept is None or kept.weight_ids[0] != id(param) or native.is_capturing(param.device):
        return None
    entries = [waiting[number] for number in dict.fromkeys(kept.weight_ids) if number in waiting]
    if len(entries) < len(kept.weight_ids) or not all(map(_fits, entries)):
        return None
    scales = state.head if kept.is_delayed else kept.used.get("scale")
    has_moved = kept.checked.inputs["checksum"].device != param.device
    if has_moved or not updated_weights.can_write(kept.spec, [entry["param"] for entry in entries]):
        return None
    for number in kept.weight_ids:
        del waiting[number]
    state.cached_weight = None
    name = "scaling" if kept.is_delayed else "last_scale"
    return _Weight(state, kept.spec, entries, {} if scales is None else {name: scales})


def _write(spec: Update, scalars: dict[str, Tensor], weights: list[_Weight]) -> None:
    inputs = numbered(entry for weight in weights for entry in weight.entries)
    inputs |= numbered(weight.scales for weight in weights) | scalars
    quantize, counts = weights[0].spec, tuple(len(weight.entries) for weight in weights)
    whole = UpdateWeights(spec, quantize.quantizer, counts, quantize.op == "grouped_quantize")
    plan = native.plan(whole.op, option_text(whole), inputs)
    outputs, each = plan.forward(list(inputs.values()))[0], len(plan.output_names) // len(weights)
    names = [name.replace(".0", "") for name in plan.output_names[:each]]
    for number, (state, _, entries, scales) in enumerate(weights):
        parts = [entry["param"] for entry in entries]
        made = dict(zip(names, outputs[number * each : (number + 1) * each], strict=True))
        updated_weights.keep(state, Kept(layout_of(parts, quantize), quantize, "scaling" in scales, made), parts)


def update(spec: Update, settings: Settings, entries: Sequence[Entry], one_plan: bool) -> Sequence[Entry]:
    """Gives the entries that it leaves to a plain update."""
    if not keepers or torch.is_inference_mode_enabled():  # a backward pass could not save what is made in that mode
        return entries
    waiting = {id(entry.get("param", entry)): entry for entry in entries}
    kinds: dict[tuple[torch.device, Quantize], list[_Weight]] = {}
    for param in [entry["param"] for entry in entries if id(entry.get("param")) in keepers]:
        if weight := _take_weight(param, waiting):
            kinds.setdefault((param.device, weight.spec), []).append(weight)
    for (device, _), weights in kinds.items():
        scalars = scalars_of(settings, device)
        for batch in [weights] if one_plan else ([weight] for weight in weights):
            _write(spec, scalars, batch)
    return list(waiting.values()) if kinds else entries
