"""The stack of a family's decoder layers, which reads a batch once and then runs every layer on its real tokens."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._bridge.native import is_capturing
from octavo.pytorch._call.run import autocast_dtype
from octavo.pytorch._models import attention, stock, subclasses, tied
from octavo.pytorch._models.families import readers
from octavo.pytorch._models.families.batch import Batch, Given, arrange, whole
from octavo.pytorch._models.families.derived import StandIn, original_of, stand_down, stand_in
from octavo.pytorch._models.families.heads import Core
from octavo.pytorch._models.families.layout import Place, places_of, rotary_setting
from octavo.pytorch._models.families.llama import IDLE_KEYWORDS, FusedLayer, are_idle
from octavo.pytorch._models.families.rotation import Rotation, fits_heads
from octavo.pytorch._quantization import recompute

_POSITIONAL = ("input_ids", "attention_mask", "position_ids")
_KEYWORDS = IDLE_KEYWORDS - {"position_embeddings"} | {
    *_POSITIONAL,
    "inputs_embeds",
    "deepstack_visual_embeds",
    "visual_pos_masks",
}
_FLASH_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_PORTABLE = "octavo"  # the name of the core's attention kernel that takes anything, and is the slowest


def _library(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"transformers.{module}"), name, None)


@functools.cache
def _with_defaults() -> Callable[..., dict[str, Any]]:
    """Gives the keywords that a stack's `forward` would get, with `use_cache` settled."""
    settle: Callable[..., dict[str, Any]] = _library("utils.generic", "merge_with_config_defaults")(
        lambda stack, **keywords: keywords
    )
    return settle


@functools.cache
def _uncaptured() -> Callable[..., Any]:
    """Calls a function so that no model around the stack collects what the layers give, and only routers record."""
    capture = _library("utils.output_capturing", "capture_outputs")(lambda stack, function, **_: function())
    return functools.partial(capture, output_hidden_states=False, output_attentions=False, return_dict=True)


def _is_integral(tensor: Any, *shapes: tuple[int, ...]) -> bool:
    return type(tensor) is Tensor and not tensor.is_floating_point() and tensor.shape in shapes


def _runs_as_fast(x: Tensor, head_size: int, batch: str) -> bool:
    """Whether this GPU has a kernel for such a batch, if it has one for whole rows."""
    if x.is_cpu:
        return True
    choice = functools.partial(attention.implementation, x.device, autocast_dtype(x.device) or x.dtype, head_size)
    return choice(batch) != _PORTABLE or choice("whole") == _PORTABLE


class _Pass:
    """One call of a stack whose modules are all stock."""

    def __init__(
        self, stack: Any, kind: str, places: list[Place], keywords: dict[str, Any], reading: readers.Reading | None
    ) -> None:
        self.stack, self.kind, self.places, self.keywords, self.reading = stack, kind, places, keywords, reading
        self.family = stock.family_of(stack)
        self.x: Tensor = keywords["inputs_embeds"]
        self.rows, self.length = self.x.shape[:2]
        self.head_size: int = places[0].layer._head_size

    def positions(self) -> tuple[Tensor, Tensor | None] | None:
        """The position ids of the rotation, and those in which the original would look for packed sequences."""
        given, planes = self.keywords.get("position_ids"), self.family.position_planes
        plain = [(self.rows, self.length), (1, self.length)]
        shapes = plain + [(count, *shape) for count in (3, 4) for shape in plain if planes]
        if given is not None and not (_is_integral(given, *shapes) and given.device == self.x.device):
            return None
        ids = torch.arange(self.length, device=self.x.device)[None] if given is None else given
        text = ids
        if planes:
            ids = ids.expand(planes, -1, -1) if ids.dim() == 2 else ids
            text, ids = (ids[0], ids[1:]) if len(ids) == 4 else (None, ids)
        return ids, None if given is None else text

    def angles(self, ids: Tensor) -> dict[str | None, Tensor] | None:
        """The angles of each type of layer, as [rows or 1, length, width]."""
        found: dict[str | None, Tensor] = {}
        wide = self.x.new_empty(0, dtype=torch.float32)  # for the cosines not to be rounded
        for rotary_type in dict.fromkeys(place.rotary_type for place in self.places):
            cos, sin = self.stack.rotary_emb(wide, ids, *([rotary_type] if rotary_type else []))
            if self.family.halved_angles:
                cos, sin = cos.tile(2), sin.tile(2)
            if cos.requires_grad or cos.shape[:-1] != ids.shape[-2:]:
                return None
            sizes = {place.layer._rope_size for place in self.places}
            if not all(fits_heads(cos.shape[-1], size, self.family.partial_rope) for size in sizes):
                return None
            found[rotary_type] = torch.atan2(sin, cos)
        return found

    def rotation(self, angles: Tensor, rotary_type: str | None, batch: Batch) -> Rotation:
        by_token = batch.layout == "thd" or len(angles) > 1
        rows = batch.pack(angles.expand(self.rows, -1, -1)) if by_token else angles
        scale = abs(float(rotary_setting(self.stack, "attention_scaling", rotary_type)))
        return Rotation(rows.flatten(0, 1), scale, by_token).paired(self.family.rope_interleaved)

    def dense_masks(self, mask: Any) -> dict[str | None, dict[str, Tensor]] | None:
        """The core's inputs for each type of layer, from masks that the caller has built."""
        masks = {place.layer_type: mask for place in self.places}
        if isinstance(mask, dict):
            if not masks.keys() <= mask.keys():
                return None
            masks = {layer_type: mask[layer_type] for layer_type in masks}
        dense = [each for each in masks.values() if each is not None]
        if not all(attention.is_whole_mask(each, self.rows, self.length, self.x.device) for each in dense):
            return None
        if self.kind != "sdpa" or (dense and not _runs_as_fast(self.x, self.head_size, "masked")):
            return None
        return {name: {} if each is None else {"attention_mask": ~each} for name, each in masks.items()}

    def batch(self, mask: Any, positions: Tensor | None, caches: bool) -> Batch | None:
        """Reads the batch as the original's masks and its kind of attention would."""
        if mask is not None and not (type(mask) is Tensor and mask.shape == (self.rows, self.length)):
            return None
        windows = [place.window for place in self.places if place.window]
        given = Given(self.rows, self.length, self.kind, window=min(windows, default=None))
        if mask is not None:
            read = None if self.reading is None else self.reading.places(self.rows, self.length, self.x.device)
            given = given._replace(mask=mask != 0, read=read)
        sums, key_sums, *longest = (self.keywords.get(name) for name in _FLASH_KEYWORDS)
        if self.kind != "flash":
            given = given._replace(positions=positions if mask is None and not caches else None)
        elif all(each is not None for each in (sums, key_sums, *longest)):
            if not all(type(each) is Tensor and each.dim() == 1 and len(each) > 1 for each in (sums, key_sums)):
                return None
            given = given._replace(query_sums=sums, key_sums=key_sums)
        elif self.rows == 1:
            given = given._replace(positions=positions)
        if is_capturing(self.x.device):
            return None if any(isinstance(each, Tensor) for each in given) else whole(self.rows, self.length)
        may_pack = self.family.finds_packing or given.positions is None
        return arrange(given, self.x.device, may_pack and _runs_as_fast(self.x, self.head_size, "packed"))

    def cores(self, caches: bool) -> tuple[Batch, list[Core]] | None:
        positions, mask = self.positions(), self.keywords.get("attention_mask")
        angles = None if positions is None else self.angles(positions[0])
        if positions is None or angles is None:
            return None
        masks = None
        if isinstance(mask, dict) or (isinstance(mask, Tensor) and mask.dim() == 4):
            masks = self.dense_masks(mask)
            batch = None if masks is None else whole(self.rows, self.length)
        else:
            batch = self.batch(mask, positions[1], caches)
        if batch is None:
            return None
        collects = self.keywords.get("output_router_logits", getattr(self.stack.config, "output_router_logits", False))
        rotations = {name: self.rotation(each, name, batch) for name, each in angles.items()}
        return batch, [
            Core(
                batch.layout,
                rotations[place.rotary_type],
                place.window if masks is None else None,
                place.softcap,
                inputs=batch.lengths if masks is None else masks[place.layer_type],
                batch=batch if collects and self.family.mixture and batch.lengths else None,
            )
            for place in self.places
        ]

    def run(self, batch: Batch, cores: list[Core], gives_states: bool) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The last hidden state, and all of them if asked. Those lie on the way to it, for gradients to reach them."""
        x, states = batch.pack(self.x), [self.x]
        visual = self.keywords.get("deepstack_visual_embeds") if hasattr(self.stack, "_deepstack_process") else None
        for number, (place, core) in enumerate(zip(self.places, cores, strict=True)):
            x = place.module(x, octavo_core=core)
            if gives_states and number + 1 < len(cores):
                states.append(batch.unpack(x))
                x = batch.pack(states[-1])
            if visual is not None and number < len(visual):  # Qwen3-VL adds image features after its first layers
                x = batch.pack(
                    self.stack._deepstack_process(batch.unpack(x), self.keywords["visual_pos_masks"], visual[number])
                )
        last = batch.unpack(self.stack.norm(x))
        batch.guard(self.stack, (*states[1:], last))
        return last, (*states, last) if gives_states else None


def _is_ordinary(stack: Any, keywords: dict[str, Any]) -> bool:
    """Whether the call asks for nothing that only the original's code gives."""
    config = stack.config
    has_one_input = (keywords.get("input_ids") is None) != (keywords.get("inputs_embeds") is None)
    if not (has_one_input and are_idle(keywords, _KEYWORDS)):
        return False
    if keywords.get("output_attentions", config.output_attentions):
        return False
    states = keywords.get("output_hidden_states", config.output_hidden_states)
    return states in (None, False) or (states is True and getattr(config, "tie_last_hidden_states", None) is not False)


def _stock_places(stack: Any) -> tuple[str, list[Place]] | None:
    """Its kind of attention and its layers, if all the code that it would run is stock."""
    found = places_of(stack) if stock.runs_stock_code(original_of(stack, FusedStack)) else None
    if found is None or stock.is_intercepted():
        return None
    modules = stack.norm, *(place.module for place in found[1])
    return found if all(stock.is_stock_throughout(each, True) for each in modules) else None


def _repeat(
    stack: Any, keywords: dict[str, Any], reading: readers.Reading | None, first: recompute.Checkpoint
) -> Tensor | None:
    """The last hidden state of a call that returned a cache, from the stack as it is now."""
    found = _stock_places(stack)
    call = None if found is None else _Pass(stack, *found, keywords, reading)
    arranged = None if call is None else call.cores(True)
    if call is None or arranged is None:
        return None
    with first.recomputing():  # the reader may be a later call, which is collecting its own hidden states
        last: Tensor = _uncaptured()(
            stack, lambda: {"last": call.run(*arranged, False)[0]}, output_router_logits=False
        )["last"]
    return last


@_torch.disable_dynamo
def _run_fused(stack: Any, keywords: dict[str, Any]) -> Any:
    """The output, or None if the original must run. The embeddings may then have replaced the ids in `keywords`."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    from octavo.pytorch._models.families.deferred_cache import CACHE_KEYWORD, DeferredCache

    if not _is_ordinary(stack, keywords) or stock.is_traced():
        return None
    caches = bool(_with_defaults()(stack, use_cache=keywords.get("use_cache")).get("use_cache"))
    trains = stack.training or readers.present_reading() is not None
    if caches and (keywords.get("use_cache") or not trains or _torch.is_replica(stack)):  # `DataParallel` reads it
        return None
    found = _stock_places(stack)
    if found is None:
        return None
    if keywords.get("inputs_embeds") is None:
        keywords.update(inputs_embeds=tied.embed(stack.embed_tokens, keywords["input_ids"]), input_ids=None)
    x = keywords["inputs_embeds"]
    if not stock.is_plain(x) or x.dim() != 3 or x.numel() == 0:
        return None
    reading = None if keywords.get("attention_mask") is None else readers.reading_of(stack, x)
    call = _Pass(stack, *found, keywords, reading)
    arranged = call.cores(caches)
    if arranged is None:
        return None

    def run() -> Any:
        gives_states, cache = keywords.get("output_hidden_states", stack.config.output_hidden_states), None
        with recompute.repeatable() if caches else contextlib.nullcontext() as first:
            last, states = call.run(*arranged, gives_states)
        if first is not None:
            forward = functools.partial(original_of(stack, FusedStack).forward, stack)
            results = (last,) if states is None else states[1:]
            cache = DeferredCache.of(
                stack, forward, keywords, results, lambda: _repeat(stack, keywords, reading, first)
            )
        fields: dict[str, Any] = {"last_hidden_state": last, "hidden_states": states, CACHE_KEYWORD: cache}
        return getattr(sys.modules[call.family.home], "MoeModelOutputWithPast", BaseModelOutputWithPast)(**fields)

    output = _uncaptured()(stack, run, **{name: keywords[name] for name in keywords.keys() & {"output_router_logits"}})
    if "router_logits" in output:
        arranged[0].guard(stack, output["router_logits"])
        for name in filter(output.__contains__, stack.can_record_outputs):  # the order of the original's tuple
            output.move_to_end(name)
    return output.to_tuple() if keywords.get("return_dict", stack.config.return_dict) is False else output


class FusedStack(StandIn):
    """Such as `LlamaModel`. Whatever it does not take goes to the original's `forward`, which calls the layers."""

    _keeps_padding = False  # since the user asked for it, or the model around it cannot say what it reads

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        original: Any = super(FusedStack, self)  # noqa: UP008 (Dynamo of 2.11 needs the arguments)
        named = dict(zip(_POSITIONAL, arguments, strict=False))
        if readers.stays_in_graph(keywords) or len(named) < len(arguments) or named.keys() & keywords.keys():
            return original.forward(*arguments, **keywords)
        keywords = named | keywords
        output = _run_fused(self, keywords)
        return original.forward(**keywords) if output is None else output


def fuse_stacks(model: nn.Module, keep_padding: bool) -> None:
    """Gives each stack of fused layers its `forward`, and has the models around it say what they read."""
    if _library("utils.output_capturing", "capture_outputs") is None:  # the first releases of Transformers 5
        return
    for module in model.modules():
        code = subclasses.code_of(module)
        if code and code.role == "stack" and any(isinstance(each, FusedLayer) for each in module.modules()):
            stand_in(module, FusedStack)
            if keep_padding:
                vars(module)["_keeps_padding"] = True
    for owner in filter(readers.has_head, model.modules()):
        for stack in (each for each in owner.modules() if isinstance(each, FusedStack)):
            if "forward" in vars(owner) and not isinstance(owner, readers.Reader):  # it is bound to the former class
                vars(stack)["_keeps_padding"] = True
            stand_in(owner, readers.Reader)


def restore_stacks(model: nn.Module) -> None:
    """Undoes `fuse_stacks`, and any other `stand_in`."""
    for module in model.modules():
        stand_down(module)
        vars(module).pop("_keeps_padding", None)
