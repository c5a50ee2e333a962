"""Between the keys of a Transformers model and those of its files, by Transformers' own rules.

Most rules rename. The others rearrange tensors, as when experts are stacked or a fused matrix is split.
"""

import copy
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.pytorch._models import subclasses
from octavo.pytorch._models.files.codes import (
    E4M3,
    NVFP4,
    ROW,
    SQUARE,
    Codes,
    Entry,
    Stored,
    StoredCodes,
    layer_of,
    values_of,
)
from octavo.pytorch._models.files.state import WRAPPERS


def has_rules(model: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    if transformers is None or transformers.__version__.startswith("4."):
        return False
    return isinstance(model, transformers.PreTrainedModel)


def _as_built(module: Any) -> Any:
    """A view without wrappers and FSDP's classes, since the rules go by the names of modules and of their classes."""
    children = vars(module)["_modules"]
    if wrapped := [children[name] for name in WRAPPERS if name in children]:
        return _as_built(wrapped[0])
    view = object.__new__(subclasses.unwrapped(type(module)))
    built = {name: None if child is None else _as_built(child) for name, child in children.items()}
    vars(view).update(vars(module), _modules=built)
    return view


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


class _Rearrangement:
    """One rule, and the stored tensors from which it makes one or more of the model's."""

    def __init__(self, model: Any, rule: Any, target: str, dtype: torch.dtype) -> None:
        self._model, self._rule, self._target, self._dtype = model, rule, target, dtype
        self.sources: list[tuple[str, str, Entry]] = []  # with their keys, and the rule's patterns that those match

    def _run(self, take: Callable[[Any], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self._rule)
        for key, pattern, entry in self.sources:
            rule.add_tensor(self._target, key, pattern, functools.partial(take, entry))
        results = rule.convert(self._target, model=self._model, config=self._model.config)
        results = results[0] if isinstance(results, tuple) else results  # early releases add their errors
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def _values(self, key: str) -> Tensor:
        return self._run(lambda entry: values_of(entry, self._dtype))[key]

    def _codes(self, key: str) -> Any:
        """None unless the rule only moves values, and leaves those of a block or a row with one scale."""
        codes = self._run(lambda entry: entry.read().codes.float())[key].to(E4M3)
        moved = Codes(codes, self._run(lambda entry: entry.read().scales_by((1, 1)))[key], (1, 1))
        if not torch.equal(moved.decode(self._dtype), self._values(key)):
            return None
        first: Any = self.sources[0][2]
        return moved.regrouped(first.block) or moved.regrouped(ROW)

    def _stacks_blocks(self) -> bool:
        """Whether the rule only puts matrices of whole blocks together, as it then does their scales."""
        joins = all(type(each).__name__ in ("MergeModulelist", "Concatenate") for each in self._rule.operations)
        return joins and all(
            isinstance(entry, StoredCodes)
            and entry.block == SQUARE
            and not any(size % SQUARE[0] for size in entry.shape[-2:])
            for *_, entry in self.sources
        )

    def _stacked_codes(self, key: str) -> Codes:
        codes = self._run(lambda entry: entry.read().codes.view(torch.uint8))[key]
        return Codes(codes.view(E4M3), self._run(lambda entry: entry.read().scales)[key], SQUARE)

    def results(self) -> dict[str, Entry]:
        def empty(entry: Entry) -> Tensor:
            dtype = self._dtype if isinstance(entry, StoredCodes) else entry.dtype
            return torch.empty(entry.shape, dtype=dtype, device="meta")

        try:
            empties = self._run(empty)
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            stored = f"the {len(self.sources)} tensors such as {self.sources[0][0]}"
            raise ValueError(f"load_fp8: {stored} do not make up {self._target}: {error}") from error
        in_fp8 = all(isinstance(entry, StoredCodes) and entry.block != NVFP4 for *_, entry in self.sources)
        entries: dict[str, Entry] = {}
        for key, value in empties.items():
            if in_fp8 and value.dim() == 2 and (codes := self._codes(key)):
                entries[key] = StoredCodes(value.shape, codes.block, functools.partial(self._codes, key))
            elif value.dim() == 3 and self._stacks_blocks():
                entries[key] = StoredCodes(value.shape, SQUARE, functools.partial(self._stacked_codes, key))
            else:
                entries[key] = Stored(value.shape, value.dtype, functools.partial(self._values, key))
        return entries


class Renamed(NamedTuple):
    entries: dict[str, Entry]
    decoded: list[str]  # the keys whose stored codes a rule has had to decode
    rules: list[Any] | None  # those that matched, if Transformers tells


def to_model(model: nn.Module, entries: Mapping[str, Entry], state: dict[str, Tensor]) -> Renamed:
    """Does what `from_pretrained` does, but reads a tensor only when its result is read."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    view = _as_built(model)
    rules = get_model_conversion_mapping(view)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: list[tuple[str, Entry]] = []
    rearrangements: dict[str, _Rearrangement] = {}
    for key in sorted(entries, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, view.base_model_prefix, state)
        if target not in state or pattern is None:
            found.append((key if target not in state and key in state else target, entries[key]))
            continue
        if target not in rearrangements:
            rearrangements[target] = _Rearrangement(view, rule_of[pattern], target, state[target].dtype)
        rearrangements[target].sources.append((key, pattern, entries[key]))
    decoded = []
    for rearrangement in rearrangements.values():
        results = rearrangement.results()
        found += results.items()
        if any(isinstance(entry, StoredCodes) for *_, entry in rearrangement.sources):
            decoded += [key for key, entry in results.items() if isinstance(entry, Stored)]
    renamed: dict[str, Entry] = {}
    for key, entry in found:
        if renamed.setdefault(key, entry) is not entry and key in state:
            raise ValueError(f"load_fp8: the files hold {key} twice, under different names")
    tells = hasattr(loading.WeightRenaming, "was_used")
    return Renamed(renamed, decoded, [rule for rule in rules if rule.was_used()] if tells else None)


def remember(model: Any, rules: list[Any] | None) -> None:
    """As `from_pretrained` does, so that the model is saved under the names that it came with."""
    if rules is not None:
        model._weight_conversions = rules


class FileNames(NamedTuple):
    """How a model's tensors go into files."""

    renamed: dict[str, str]
    groups: list[list[str]]  # the other keys, by what must be rearranged together
    rearrange: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    layers: dict[str, str]  # what the files call a module with a weight, or one of experts
    is_renamed: bool


def _experts_in(key: str) -> str:
    return "".join(key.partition(".experts")[:2])


def _loads_again(model: nn.Module, stored: dict[str, Tensor], state: dict[str, Tensor]) -> bool:
    """Not so for a model that `from_pretrained` was given a `key_mapping` for."""
    entries = {key: Stored(value.shape, value.dtype, value.clone) for key, value in stored.items()}
    try:
        return _shapes(to_model(model, entries, state).entries) == _shapes(state)
    except ValueError:
        return False


def to_files(model: nn.Module, state: dict[str, Tensor], left_out: dict[str, Tensor]) -> FileNames:
    """Asks the function behind `save_pretrained`, with tensors that have no data. `left_out` holds the tied ones."""
    own = FileNames({key: key for key in state}, [], dict, {}, False)
    if not has_rules(model):
        return own
    from transformers.core_model_loading import revert_weight_conversion

    rearrange = functools.partial(revert_weight_conversion, _as_built(model))
    empties, tied = (
        {key: torch.empty(value.shape, dtype=value.dtype, device="meta") for key, value in tensors.items()}
        for tensors in (state, left_out)
    )
    stored = rearrange(dict(empties))
    if not _loads_again(model, stored, empties):
        return own
    names = {id(value): name for name, value in (stored | rearrange(dict(tied))).items()}
    renamed = {key: names[id(value)] for key, value in (empties | tied).items() if id(value) in names}
    layers = {layer_of(key): layer_of(name) for key, name in renamed.items()}
    groups, shapes = defaultdict(list), _shapes(stored).items()
    for key in [key for key in state if key not in renamed]:
        try:
            alone = _shapes(rearrange({key: empties[key]}))
        except (RuntimeError, ValueError, IndexError, KeyError):
            alone = {}
        # What needs other tensors finds them in its own numbered block.
        block = "".join(re.split(r"(\.\d+\.)", key, maxsplit=1)[:-1])
        groups[key if alone and alone.items() <= shapes else block].append(key)
        if alone and ".experts" in key:
            layers[_experts_in(key)] = _experts_in(next(iter(alone)))
    renamed = {key: name for key, name in renamed.items() if key in state}
    return FileNames(renamed, list(groups.values()), rearrange, layers, True)
