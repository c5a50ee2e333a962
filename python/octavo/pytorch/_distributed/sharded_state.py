"""Checkpoints of a parallel run, in `torch.distributed.checkpoint`'s format. Version 1 has these entries:

    format_version
    model.<key>               each tensor of the state dict, whole, as the model has it on one device
    optimizer.<key>.<name>    the optimizer's tensors for that parameter; those of its shape are whole too
    settings.<key>            what `torch.save` makes of its group's settings and of the rest of its state
    scales.<key>.<place>      one rank's `_extra_state`
    extra.<place>             what `torch.save` makes of one rank's `extra`

A place is <rank>of<world size>tp<ranks of tensor parallelism>. Tensors that are not sharded are taken from one rank.
"""

import collections
import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _extra_state
from octavo.pytorch._module import Module
from octavo.pytorch._parallel import Shard
from octavo.pytorch._scaling import ScalingState
from octavo.pytorch._sharded_matrices import is_dtensor

_VERSION = 1
_COMPLETE = ".metadata"  # which is written last, and atomically
_SCALES = "_extra_state"
_SAMPLES = 16


class _Boxes(Tensor):
    """Stands for a whole tensor, and tells `torch.distributed.checkpoint` which boxes of it this rank has."""

    views: list[tuple[Tensor, list[int]]]

    def __new__(cls, shard: Shard, own: Tensor) -> "_Boxes":
        self = Tensor._make_wrapper_subclass(cls, shard.whole, dtype=own.dtype, device=torch.device("cpu"))
        self.views = list(shard.views(own.detach()))
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{op} on a checkpoint's entry")

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(corner), view.shape) for view, corner in self.views]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(view for view, corner in self.views if corner == list(index.offset))


def _serialized(value: object) -> Tensor:
    data = io.BytesIO()
    torch.save(value, data)
    return torch.frombuffer(bytearray(data.getvalue()), dtype=torch.uint8)


def _deserialized(data: Tensor) -> Any:
    return torch.load(io.BytesIO(_extra_state._to_bytes(data)), "cpu", weights_only=True)


def _merged(saved: list[Tensor], module: Module, key: str) -> Tensor:
    """The state for a rank that the checkpoint lacks: the largest amaxes of all ranks, and so the smallest scales."""
    states = [ScalingState(state.groups) for state in module._scaling]
    for entry in saved:
        for state, (tensor, targets) in zip(states, _extra_state.decode(entry, states, key), strict=True):
            if tensor is not None and state.tensor is not None and state.tensor.shape == tensor.shape:
                scales, others = state.tensor[0], tensor[0]
                scales = scales.minimum(others).where((scales > 0) & (others > 0), scales + others)
                tensor = torch.cat([scales[None], state.tensor[1:].maximum(tensor[1:])])
            if tensor is not None:
                state.assign(tensor, targets)
    return _extra_state.encode(states)


class _Run:
    """What one rank has of a model and its optimizer."""

    def __init__(self, owner: str, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self.model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self.modules = {path: part for path, part in self.model.named_modules() if isinstance(part, Module)}
        self.state = self.model.state_dict()
        for path in self.modules:
            self.state.pop(f"{path}.{_SCALES}".lstrip("."), None)
        for key, value in self.state.items():
            _checks.require(isinstance(value, Tensor), owner, f"the state dict's entry {key}", "a tensor", type(value))
        self.parameters = dict(self.model.named_parameters(remove_duplicate=False))
        self.shards, tensor_ranks = {}, 1
        for key, parameter in self.parameters.items():
            path, _, name = key.rpartition(".")
            split = self.modules[path]._split if path in self.modules else None
            cut = split.cuts.get(name) if split else None
            self.shards[key] = Shard.of(parameter, cut, split.require_group() if split and cut else None)
            tensor_ranks = split.ranks if split and cut else tensor_ranks
        # Wrappers such as torch.compile's have names for parameters that the state dict leaves out.
        missing = [key for key in self.parameters if key not in self.state]
        _checks.require(not missing, owner, "each parameter", "in the state dict under its name", missing)
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.place = f"{rank}of{ranks}tp{tensor_ranks}"
        keys = {id(parameter): key for key, parameter in reversed(self.parameters.items())}
        optimized = [each for group in (optimizer.param_groups if optimizer else []) for each in group["params"]]
        _checks.require(
            all(id(each) in keys for each in optimized), owner, "the optimizer", "the model's own", optimizer
        )
        self.optimized = [keys[id(each)] for each in optimized]  # in the order of the optimizer's state dict

    def entry(self, key: str, tensor: Tensor) -> Tensor:
        """For a tensor of the model's entry `key`, or of the optimizer's state for it."""
        parameter: Any = self.parameters.get(key)
        if parameter is None or parameter.numel() == 0:
            return tensor
        shapes = [parameter.shape, parameter._local_tensor.shape] if is_dtensor(parameter) else [parameter.shape]
        return _Boxes(self.shards[key], tensor) if tensor.shape in shapes else tensor

    def check_replicas(self, owner: str) -> None:
        """A box that several ranks have is saved from one, so a few of its values must agree on all of them."""
        samples = {
            (key, *corner): view.flatten()[:: max(view.numel() // _SAMPLES, 1)].float().cpu()
            for key, shard in self.shards.items()
            for view, corner in shard.views(self.state[key])
        }
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, samples)
        first: dict[tuple[Any, ...], Tensor] = {}
        for rank, theirs in enumerate(everyones):
            for place, values in theirs.items():
                known = first.setdefault(place, values)
                # Replicas may drift by a rounding where a gradient's kernel is not deterministic.
                if known.shape != values.shape or (known - values).norm() > 2**-6 * known.norm():
                    raise ValueError(
                        f"{owner}: {place[0]} differs on rank {rank}, but only one rank's would be saved; give a "
                        "pipeline's stages and a rank's own experts names of their own, or shard them as DTensors"
                    )

    def model_entries(self) -> dict[str, Tensor]:
        return {f"model.{key}": self.entry(key, value) for key, value in self.state.items()}


@contextlib.contextmanager
def _as_meant() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        yield


def _steps(folder: Path) -> list[int]:
    found = [re.fullmatch(r"step-(0|[1-9][0-9]*)", path.parent.name) for path in folder.glob(f"step-*/{_COMPLETE}")]
    return sorted(int(match[1]) for match in found if match)


def _check_files(owner: str, path: Path, metadata: Any) -> None:
    """Weights are read in place, so a file that a copy left out or cut short must show before any is read."""
    sizes: dict[str, int] = collections.defaultdict(int)
    for item in metadata.storage_data.values():
        sizes[item.relative_path] = max(sizes[item.relative_path], item.offset + item.length)
    for name, size in sizes.items():
        found = (path / name).stat().st_size if (path / name).is_file() else 0
        if found < size:
            raise ValueError(
                f"{owner}: {path / name} must hold {size} bytes, got {found}; copy it again, or pass an earlier step"
            )


def save_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Saves weights, scaling state and optimizer state in `folder`/step-<step>. Every rank of the world must call it.

    `extra` is this rank's own, and holds tensors and plain values. An interrupted save harms no earlier checkpoint.
    """
    import torch.distributed.checkpoint as dcp

    owner = "save_checkpoint"
    path = Path(folder) / f"step-{_checks.size(owner, 'step', step, least=0)}"
    if (path / _COMPLETE).exists():
        raise FileExistsError(f"{owner}: {path} is a checkpoint already, which a crash while replacing it would lose")
    run = _Run(owner, model, optimizer)
    if dist.is_initialized():
        run.check_replicas(owner)
    entries = run.model_entries() | {"format_version": torch.tensor(_VERSION), f"extra.{run.place}": _serialized(extra)}
    try:
        _deserialized(entries[f"extra.{run.place}"])
    except Exception as error:
        raise TypeError(f"{owner}: extra must hold only tensors and plain values, or it could not be loaded") from error
    for name, module in run.modules.items():
        if (scales := _extra_state.encode(module._scaling)).numel():
            entries[f"scales.{name}.{run.place}"] = scales
    saved = optimizer.state_dict() if optimizer else {"param_groups": []}
    for group in saved["param_groups"]:
        settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        for number in group["params"]:
            key, state = run.optimized[number], saved["state"].get(number, {})
            tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
            entries |= {f"optimizer.{key}.{name}": run.entry(key, value) for name, value in tensors.items()}
            rest = {name: value for name, value in state.items() if name not in tensors}
            entries[f"settings.{key}"] = _serialized([settings, rest])
    with _as_meant():
        dcp.save(entries, checkpoint_id=path, no_dist=not dist.is_initialized())  # type: ignore[attr-defined]


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    step: int | None = None,
) -> tuple[int, Any]:
    """Loads the checkpoint of `step`, by default the newest that is complete, and gives its step and `extra`.

    The ranks may differ from those that saved it in number and in how they shard. `extra` is then rank 0's.
    """
    import torch.distributed.checkpoint as dcp

    owner, steps = "load_checkpoint", _steps(Path(folder))
    if not steps or (step is not None and step not in steps):
        wanted = "" if step is None else f" of step {step}"
        raise FileNotFoundError(f"{owner}: {folder} holds no complete checkpoint{wanted}")
    step = steps[-1] if step is None else step
    path = Path(folder) / f"step-{step}"
    reader = dcp.FileSystemReader(path)  # type: ignore[attr-defined]
    try:
        metadata = reader.read_metadata()
    except Exception as error:  # a damaged pickle raises almost any type
        raise ValueError(f"{owner}: {path / _COMPLETE} cannot be read ({error!r}); pass an earlier step") from error
    _check_files(owner, path, metadata)
    stored: dict[str, Any] = metadata.state_dict_metadata
    names = collections.defaultdict(list)  # the last parts of the keys, by all before them
    for key in stored:
        names[key.rpartition(".")[0]].append(key.rpartition(".")[2])

    def blank(key: str) -> Tensor:
        return torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")

    def read(entries: dict[str, Tensor]) -> dict[str, Tensor]:
        # Each rank finds its own boxes in the files, so none needs another.
        with _as_meant():
            dcp.load(entries, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        return entries

    version = (
        int(read({"format_version": blank("format_version")})["format_version"]) if "format_version" in stored else None
    )
    _checks.require(version == _VERSION, owner, f"the format version of {path}", str(_VERSION), version)
    run = _Run(owner, model, optimizer)
    entries = run.model_entries()
    for key, entry in entries.items():
        shape = list(stored[key].size) if key in stored else [0] if entry.numel() == 0 else None
        _checks.require(
            entry.numel() == 0 or shape == list(entry.shape),
            owner,
            f"the checkpoint's {key}",
            f"of shape {list(entry.shape)}",
            shape,
        )
    lacking = [key for key in run.optimized if f"settings.{key}" not in stored]
    _checks.require(not lacking, owner, "the optimizer's parameters", "among those that were saved with one", lacking)

    same = run.place in names["extra"]
    extra = f"extra.{run.place if same else next(place for place in names['extra'] if place.startswith('0of'))}"
    scales = {
        name: [f"scales.{name}.{place}" for place in names[f"scales.{name}"] if place == run.place or not same]
        for name in run.modules
    }
    small = [extra, *[key for keys in scales.values() for key in keys], *[f"settings.{key}" for key in run.optimized]]
    found = read({key: blank(key) for key in small})
    for name, keys in scales.items():
        if keys:
            merged = _merged([found[key] for key in keys], run.modules[name], keys[0])
            run.state[f"{name}.{_SCALES}".lstrip(".")] = merged

    states: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for number, key in enumerate(run.optimized):
        for name in names[f"optimizer.{key}"]:
            full = f"optimizer.{key}.{name}"
            sharded = list(stored[full].size) == run.shards[key].whole and run.state[key].dim() > 0
            tensor = torch.empty_like(run.state[key], dtype=stored[full].properties.dtype) if sharded else blank(full)
            states[number][name], entries[full] = tensor, run.entry(key, tensor) if sharded else tensor
    read({key: entry for key, entry in entries.items() if entry.numel() > 0})
    run.model.load_state_dict(run.state)
    if optimizer is not None:
        groups = optimizer.state_dict()["param_groups"]
        for group in groups:
            for number in group["params"]:
                settings, rest = _deserialized(found[f"settings.{run.optimized[number]}"])
                group.update({name: value for name, value in settings.items() if name not in ("fused", "foreach")})
                states[number].update(rest)
        optimizer.load_state_dict({"state": {n: state for n, state in states.items() if state}, "param_groups": groups})
    return step, _deserialized(found[extra])
