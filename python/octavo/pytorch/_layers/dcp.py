"""Makes `torch.distributed.checkpoint` (DCP) right for state dicts of Octavo's layers.

DCP takes every plain tensor for a replica, reads only the entries that a model has already, and expects an
`_extra_state` of every layer that can have one. It has no hook through which a module could say otherwise, so some of
its functions are wrapped. They do as before for all that is not Octavo's.
"""

import collections
import copy
import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from octavo.pytorch import _torch
from octavo.pytorch._call.sharding import cut_parameters
from octavo.pytorch._quantization import extra_state, masters, views
from octavo.pytorch._quantization.extra_state import KEY
from octavo.pytorch._torch import local

_OWN_KEY = re.compile(rf"(.*{KEY})(\.\d+of\d+)")  # the key of a layer's scales, and the suffix of one rank

_layers = WeakIdKeyDictionary()  # by a tensor of a state dict: the layer whose scales DCP should look for beside it
_found = WeakIdKeyDictionary()  # by the storage of such a tensor: the scales that DCP has read
# The same for a layer that has no weights of its own, by the tensors of its children.
_parents, _found_for_parents = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_shares = WeakIdKeyDictionary()  # by an optimizer's state for a cut parameter: the ranks that it is cut among


def _scales_key(key: str) -> str:
    """That of the `_extra_state` beside this entry."""
    return "".join(key.rpartition(".")[:2]) + KEY


def _parents_scales_key(key: str) -> str:
    return _scales_key(key.rpartition(".")[0])


def _with_placeholders(kind: type[nn.Module], load: Any) -> Any:
    """Under DDP and `torch.compile`, `set_model_state_dict` refuses a state dict that lacks an `_extra_state`."""

    @functools.wraps(load)
    def with_placeholders(model: nn.Module, state_dict: dict[str, Any], info: Any) -> Any:
        paths = [f"{path}.{KEY}".lstrip(".") for path, part in model.named_modules() if isinstance(part, kind)]
        if state_dict and paths:
            beside, below = collections.defaultdict(list), collections.defaultdict(list)
            for key, entry in state_dict.items():
                beside[_scales_key(key)].append(entry)
                below[_parents_scales_key(key)].append(entry)
            state_dict = copy.copy(state_dict)
            for key in {key for path in paths for key in _torch.unwrapped_names(model, path)} - state_dict.keys():
                found = take_found_scales(beside.get(key) or below[key], of_children=key not in beside)
                state_dict[key] = _torch.extra_state_placeholder() if found is None else found
        return load(model, state_dict, info)

    return with_placeholders


def _watch_copies(originals: object, copies: object) -> None:
    if isinstance(originals, dict) and isinstance(copies, dict):
        for key, entry in copies.items():
            _watch_copies(originals.get(key), entry)
    elif isinstance(originals, Tensor) and isinstance(copies, Tensor):
        for table in _layers, _parents, _shares, masters.kept:
            if originals in table:
                table[copies] = table[originals]


def _with_watched_copies(gather: Any) -> Any:
    """With `full_state_dict` or `cpu_offload`, `get_model_state_dict` gives copies, which DCP may fill instead."""

    @functools.wraps(gather)
    def with_watched_copies(state_dict: dict[str, Any], info: Any) -> dict[str, Any]:
        copies: dict[str, Any] = gather(state_dict, info)
        _watch_copies(state_dict, copies)
        return copies

    return with_watched_copies


class _Adapting:
    """Adapts DCP in the process that unpickles it."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return adapt, (self._kind,)


def _with_adapted_process(kind: type[nn.Module], save: Any) -> Any:
    """`async_save` may plan in a process of its own, which has met no layer."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    @functools.wraps(save)
    def with_adapted_process(*arguments: Any, planner: Any = None, **options: Any) -> Any:
        planner = DefaultSavePlanner() if planner is None else copy.copy(planner)
        planner.octavo_adapting = _Adapting(kind)
        return save(*arguments, planner=planner, **options)

    return with_adapted_process


def _without_own_scales(prepare: Any) -> Any:
    """Safetensors files are for other programs, which know only the keys of the model."""

    @functools.wraps(prepare)
    def without_own_scales(writer: Any, plan: Any) -> Any:
        items = [item for item in plan.items if not _OWN_KEY.fullmatch(str(item.index.fqn))]
        return prepare(writer, dataclasses.replace(plan, items=items))

    return without_own_scales


def _after_set_up(planner_class: Any, action: Callable[[Any], None]) -> None:
    set_up = planner_class.set_up_planner

    @functools.wraps(set_up)
    def set_up_planner(planner: Any, *arguments: Any, **options: Any) -> None:
        set_up(planner, *arguments, **options)
        action(planner)

    planner_class.set_up_planner = set_up_planner


@functools.cache
def adapt(kind: type[nn.Module]) -> None:
    """For layers of this class. It is put off until DCP could meet one, since importing that takes a second."""
    if not dist.is_available():
        return
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

    _after_set_up(DefaultSavePlanner, _refuse_shares)
    _after_set_up(DefaultSavePlanner, _add_own_scales)
    _after_set_up(DefaultLoadPlanner, _refuse_shares)
    _after_set_up(DefaultLoadPlanner, _prefer_own_scales)
    _after_set_up(DefaultLoadPlanner, _read_stored_scales)
    _after_set_up(DefaultLoadPlanner, _widen_weights)
    _after_set_up(DefaultLoadPlanner, _skip_unstored_state)
    _after_set_up(DefaultLoadPlanner, _skip_empty_scales)
    writer: Any = HuggingFaceStorageWriter
    writer.prepare_local_plan = _without_own_scales(writer.prepare_local_plan)
    _torch.wrap_saving_in_a_process(functools.partial(_with_adapted_process, kind))
    _torch.wrap_state_gathering(_with_watched_copies)
    _torch.wrap_model_state_loading(functools.partial(_with_placeholders, kind))


def _refuse_shares(planner: Any) -> None:
    for key, value in planner.state_dict.items():
        place = extra_state.place_of(value) if str(key).endswith(KEY) else None
        if ranks := place.ranks if place else isinstance(value, Tensor) and _shares.get(value):
            raise ValueError(
                f"{key} is of a layer that is split over {ranks} ranks, and torch.distributed.checkpoint would "
                "take its shares for replicas; use octavo.pytorch.distributed.save_checkpoint and load_checkpoint"
            )


def _own_suffix() -> str | None:
    """What follows the key of a layer's scales in that of this rank's own. None without other ranks."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return f".{dist.get_rank()}of{ranks}" if ranks > 1 else None


def _add_own_scales(planner: Any) -> None:
    """Ranks that see other data have other scales, and DCP keeps only one rank's entry under each key."""
    if (suffix := _own_suffix()) is None:
        return
    entries = planner.state_dict
    keys = [key for key, value in entries.items() if str(key).endswith(KEY) and extra_state.is_octavos(value)]
    if keys:
        planner.state_dict = {**entries, **{key + suffix: entries[key] for key in keys}}
        # All lead to one place, so a state dict that is built from the files alone has no further key.
        planner.mappings.update({key + suffix: planner.mappings[key] for key in keys if key in planner.mappings})


def _prefer_own_scales(planner: Any) -> None:
    """If this rank was among those that saved, its own scales stand for the entries that all ranks share."""
    suffix, stored = _own_suffix(), planner.metadata.state_dict_metadata if planner.metadata else {}
    savers = collections.defaultdict(set)  # by the key of a layer's scales: the suffixes of the ranks that had some
    for match in filter(None, (_OWN_KEY.fullmatch(str(key)) for key in stored)):
        savers[match[1]].add(match[2])
    replicas = {rank for ranks in savers.values() if suffix in ranks for rank in ranks}
    if suffix is None or not replicas:
        return
    # A layer that had run only on other replicas has no scales here. One of another stage brings the shared ones.
    own = {
        key: stored.get(key + suffix) or dataclasses.replace(stored[key], size=torch.Size([0]), chunks=[])
        for key, ranks in savers.items()
        if ranks & replicas
    }
    for key in own.keys() & planner.state_dict.keys():
        if isinstance(entry := planner.state_dict[key], Tensor):
            entry.resize_(own[key].size)
    planner.metadata = copy.copy(planner.metadata)
    planner.metadata.state_dict_metadata = stored | own
    create = planner.create_local_plan

    def redirected(item: Any) -> Any:
        index = item.storage_index
        if index.fqn not in own:
            return item
        return dataclasses.replace(item, storage_index=dataclasses.replace(index, fqn=index.fqn + suffix))

    def create_local_plan() -> Any:
        del planner.create_local_plan  # the planner may load another checkpoint next
        plan = create()
        return dataclasses.replace(plan, items=[redirected(item) for item in plan.items])

    planner.create_local_plan = create_local_plan


@functools.cache
def watch_optimizers(kind: type) -> None:
    """From its next step on, each optimizer marks the shares in its state dicts."""
    watched = weakref.WeakSet[torch.optim.Optimizer]()

    def mark_shares(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        cut = cut_parameters()
        for own, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            for param, number in zip(own["params"], theirs["params"], strict=False):
                for value in saved["state"].get(number, {}).values() if param in cut else ():
                    if isinstance(value, Tensor) and value.numel() > 1:
                        _shares[value] = cut[param][0].ranks
                        adapt(kind)

    def watch_once(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in watched:
            watched.add(optimizer)
            optimizer.register_state_dict_post_hook(mark_shares)

    register_optimizer_step_pre_hook(_torch.disable_dynamo(watch_once))


def _skip_unstored_state(planner: Any) -> None:
    """Earlier checkpoints lack a master for PyTorch's optimizers, and the `step` of a group that never took one."""
    entries = planner.state_dict
    for key in entries.keys() - planner.metadata.state_dict_metadata.keys() if planner.metadata else ():
        group = re.fullmatch(r"(.*param_groups\.\d+\.)step", str(key))
        is_own_step = group is not None and any(group[1] + name in entries for name in ("bias_correction", "algorithm"))
        if is_own_step or (isinstance(entries[key], Tensor) and entries[key] in masters.kept):
            del entries[key]


def _skip_empty_scales(planner: Any) -> None:
    """The shim's layers have an entry even without scales, for which Octavo's own have stored nothing."""
    entries = planner.state_dict
    for key in entries.keys() - planner.metadata.state_dict_metadata.keys() if planner.metadata else ():
        entry = entries[key]
        if str(key).endswith(KEY) and type(entry) is Tensor and entry.dtype == torch.uint8 and entry.numel() == 0:
            del entries[key]


def _dtype(stored: Any) -> torch.dtype | None:
    """None unless it describes a stored tensor."""
    return getattr(getattr(stored, "properties", None), "dtype", None)


def _widen_weights(planner: Any) -> None:
    """A frozen weight's entry may have 16 bits where the stored one has needed 32, and a cast would lose its scales."""
    stored = planner.metadata.state_dict_metadata if planner.metadata else {}
    for key, entry in planner.state_dict.items():
        if _dtype(stored.get(key)) == torch.float32:
            views.widen(entry)


def watch(layer: nn.Module, entries: Iterable[Tensor], of_children: bool = False) -> None:
    """If DCP fills these entries of the layer's state dict, it also reads the scales that are stored beside them."""
    for entry in entries:
        (_parents if of_children else _layers)[entry] = weakref.ref(layer)


def _read_stored_scales(planner: Any) -> None:
    entries, missing = planner.state_dict, dict[str, list[tuple[Tensor, Any, Any]]]()
    stored = planner.metadata.state_dict_metadata if planner.metadata else {}
    for key, entry in entries.items():
        scales, above = _scales_key(str(key)), _parents_scales_key(str(key))
        is_plain = isinstance(entry, Tensor) and type(local(entry)) is Tensor
        if is_plain and above != scales and above not in entries and _dtype(stored.get(above)) == torch.uint8:
            missing.setdefault(above, []).append((entry, _parents, _found_for_parents))
        if not isinstance(entry, Tensor) or _dtype(stored.get(scales)) != torch.uint8:
            continue
        # The caller may pass copies of a layer's entries, which nothing tells from those of another module.
        if key == scales and (entry in _layers or extra_state.is_octavos(entry)):
            entry.resize_(stored[key].size)  # the layer may have a history of another length, or none
        elif scales not in entries and (entry in _layers or is_plain):
            missing.setdefault(scales, []).append((entry, _layers, _found))
    if not missing:
        return
    entries.update({key: torch.empty(stored[key].size, dtype=torch.uint8, device="cpu") for key in missing})
    commit = planner.commit_tensor

    def commit_tensor(item: Any, tensor: Tensor) -> None:
        # The caller's dict gets no new key from DCP, so the layer takes the scales now, and again with its weights.
        commit(item, tensor)
        for weight, layers, found in missing.pop(item.dest_index.fqn, ()):
            found[local(weight).untyped_storage()] = tensor
            if (layer := layers.get(weight, lambda: None)()) is not None:
                layer.set_extra_state(tensor)

    planner.commit_tensor = commit_tensor


def take_found_scales(entries: Iterable[object], of_children: bool = False) -> Tensor | None:
    """The scales that DCP read when it filled these entries."""
    table = _found_for_parents if of_children else _found
    tensors = [local(views.unlinked(entry)) for entry in entries if isinstance(entry, Tensor)] if len(table) else []
    found = [table.pop(tensor.untyped_storage(), None) for tensor in tensors if type(tensor) is Tensor]
    return next((scales for scales in found if scales is not None), None)
