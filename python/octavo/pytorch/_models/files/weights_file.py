"""The safetensors files of an FP8 model, with Octavo's metadata and checksums. docs/fp8-files.md gives the format."""

import contextlib
import functools
import json
import zlib
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._models.files.codes import SIDES, Stored

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SHARDS = f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors"
_VERSION, _SIDE, _NORMS = "octavo_fp8_version", "weight_block_size", "octavo_unconverted_norms"
_DTYPES, _DECODED, _SAVED_CONFIG = "octavo_dtypes", "octavo_decoded_scales", "octavo_config"
_METHOD, _RENAMED, _EARLIER_SHARDS = "octavo_quant_method", "octavo_renamed", "octavo_earlier_shards"
_CHECKSUMS, _METADATA_CHECKSUM = "octavo_checksums", "octavo_metadata_checksum"
_STATIC = "octavo_static_scales"
_VERSIONS = ("1", "2", "3", "4")


@dataclass
class Notes:
    """What Octavo's files say beside their tensors. The keys are the model's, whatever the files call them."""

    quant_method: str
    side: int
    is_renamed: bool  # whether the tensors have the names of `save_pretrained`
    unconverted_norms: Collection[str]
    dtypes: dict[str, torch.dtype]  # what the codes stand for
    decoded_scales: dict[str, list[list[float]]] = field(default_factory=dict)  # of weights that are stored as values
    config: dict[str, Any] = field(default_factory=dict)  # config.json, as it was saved with them
    static_scales: dict[str, float | tuple[float, ...]] = field(default_factory=dict)

    def metadata(self) -> dict[str, str]:
        return {
            _METHOD: self.quant_method,
            _SIDE: str(self.side),
            _RENAMED: json.dumps(self.is_renamed),
            _NORMS: "\n".join(self.unconverted_norms),
            _DTYPES: json.dumps({key: str(dtype).removeprefix("torch.") for key, dtype in self.dtypes.items()}),
            _DECODED: json.dumps(self.decoded_scales),
            _SAVED_CONFIG: json.dumps(self.config),
            _STATIC: json.dumps(self.static_scales),
        }

    @staticmethod
    def of(metadata: dict[str, str]) -> "Notes":
        """The defaults are for earlier versions."""
        static = json.loads(metadata.get(_STATIC, "{}"))
        return Notes(
            metadata.get(_METHOD, "fp8"),
            int(metadata.get(_SIDE, SIDES[-1])),
            json.loads(metadata.get(_RENAMED, "false")),
            set(metadata.get(_NORMS, "").splitlines()),
            {key: getattr(torch, name) for key, name in json.loads(metadata.get(_DTYPES, "{}")).items()},
            json.loads(metadata.get(_DECODED, "{}")),
            json.loads(metadata.get(_SAVED_CONFIG, "{}")),
            {key: tuple(each) if isinstance(each, list) else each for key, each in static.items()},
        )


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"load_fp8: {path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"load_fp8: {path} must hold a JSON object, got a {type(content).__name__}")
    return content


def _checksum(tensor: Tensor) -> int:
    description = zlib.crc32(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, description) if tensor.numel() else description


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # zlib lets go of the GIL
        return dict(zip(tensors, threads.map(_checksum, tensors.values()), strict=True))


def _metadata_checksum(metadata: dict[str, str]) -> str:
    others = {key: value for key, value in metadata.items() if key != _METADATA_CHECKSUM}
    return str(zlib.crc32(json.dumps(others, sort_keys=True).encode()))


def _write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """Gives the checksum of its metadata, which stands for the whole file."""
    from safetensors.torch import save_file

    metadata = metadata | {"format": "pt", _VERSION: _VERSIONS[-1], _CHECKSUMS: json.dumps(_checksums(tensors))}
    metadata[_METADATA_CHECKSUM] = _metadata_checksum(metadata)
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask, and would let only the owner read
    save_file(tensors, path, metadata)
    with contextlib.suppress(OSError):  # not every file system has modes
        path.chmod(mode)
    return metadata[_METADATA_CHECKSUM]


def write(folder: Path, parts: Iterable[dict[str, Tensor]], notes: Notes, max_shard_bytes: int) -> None:
    """Holds one shard at a time, and splits no part. The last shard gets the notes, which `parts` may add to."""
    shard: dict[str, Tensor] = {}
    numbers: dict[str, int] = {}
    earlier: list[str] = []
    shard_bytes = total_bytes = 0
    for part in parts:
        if taken := part.keys() & numbers.keys():
            raise ValueError(
                f"save_fp8: the model has a tensor {min(taken)}, and the format needs that name for scales"
            )
        size = sum(tensor.nbytes for tensor in part.values())
        if shard and shard_bytes + size > max_shard_bytes:
            earlier.append(_write_file(folder / str(len(earlier)), shard, {}))
            shard, shard_bytes = {}, 0
        shard |= part
        numbers |= dict.fromkeys(part, len(earlier))
        shard_bytes, total_bytes = shard_bytes + size, total_bytes + size
    count = len(earlier) + 1
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)] if earlier else [WEIGHTS]
    _write_file(folder / names[-1], shard, notes.metadata() | {_EARLIER_SHARDS: json.dumps(earlier)})
    for number, name in enumerate(names[:-1]):
        (folder / str(number)).rename(folder / name)
    if earlier:
        metadata = {"total_size": total_bytes, _VERSION: _VERSIONS[-1]}
        index = {"metadata": metadata, "weight_map": {key: names[number] for key, number in sorted(numbers.items())}}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _metadata_of(path: Path) -> dict[str, Any]:
    """That of a safetensors file or an index. Empty if it cannot be read."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.name == INDEX:
            return metadata if isinstance(metadata := read_json(path).get("metadata"), dict) else {}
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, FileNotFoundError, ValueError):
        return {}


def is_by_octavo(path: Path) -> bool:
    return _VERSION in _metadata_of(path)


def was_saved_with_config(path: Path) -> bool:
    return bool(_metadata_of(path).get(_SAVED_CONFIG, "{}") != "{}")


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"load_fp8: {path} is damaged: {cause}. Copy or save it again.")


def _verify(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    version = metadata.get(_VERSION, "1")
    _checks.require(version in _VERSIONS, "load_fp8", "the file's version", "from 1 to 4 in this release", version)
    if version == "1" and _CHECKSUMS not in metadata:
        return
    damaged = ["the metadata"]
    if metadata.get(_METADATA_CHECKSUM) == _metadata_checksum(metadata):
        stored, found = json.loads(metadata[_CHECKSUMS]), _checksums(tensors)
        damaged = [key for key in stored | found if stored.get(key) != found.get(key)]
    if damaged:
        raise _damaged(path, f"the checksums do not match for {', '.join(damaged[:5])}")


def _verify_shards(index: Path, shards: list[dict[str, str]]) -> None:
    """That they are those of one save. The last lists the others."""
    if any(metadata.get(_VERSION, "1") not in ("1", "2") for metadata in shards):
        listed = [json.loads(metadata[_EARLIER_SHARDS]) for metadata in shards if _EARLIER_SHARDS in metadata]
        if listed != [[metadata.get(_METADATA_CHECKSUM) for metadata in shards if _EARLIER_SHARDS not in metadata]]:
            raise _damaged(index.parent, "its shards are not all those of one save")


def file_names(entry: Path) -> list[str]:
    """Those of the weights, given the single file or the index."""
    if entry.name == WEIGHTS:
        return [WEIGHTS]
    places = read_json(entry).get("weight_map")
    fits = isinstance(places, dict) and all(isinstance(name, str) for name in places.values())
    _checks.require(fits, "load_fp8", f"weight_map in {INDEX}", "the name of a file for each key", places)
    return sorted(set(dict(places or {}).values()))


def entry_of(folder: Path) -> Path | None:
    """The file at which a loader starts. As in Transformers, a single file goes before an index."""
    return next((folder / name for name in (WEIGHTS, INDEX) if (folder / name).exists()), None)


def _check_file(path: Path, read: Callable[[Path, str], Tensor]) -> tuple[dict[str, Stored], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    if not path.exists():
        raise FileNotFoundError(f"load_fp8: {path} is missing, which {INDEX} names")
    try:
        with safe_open(path, "pt") as file:
            views, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"load_fp8: {path} is not a whole safetensors file: {error}") from error
    _verify(path, views, metadata)
    stored = {key: Stored(view.shape, view.dtype, functools.partial(read, path, key)) for key, view in views.items()}
    return stored, metadata


def read(folder: Path, shard_path: Callable[[str], Path]) -> tuple[dict[str, Stored], Notes | None]:
    """Checks the files one by one, and keeps no tensor. Other writers' files have no notes."""
    from safetensors import safe_open

    if (entry := entry_of(folder)) is None:
        raise FileNotFoundError(f"load_fp8: {folder} holds neither {WEIGHTS} nor {INDEX}")
    # The pages of a mapped file count as the process's memory until it is closed.
    opened = functools.lru_cache(maxsize=1)(lambda path: safe_open(path, "pt"))
    tensors: dict[str, Stored] = {}
    shards = []
    for path in map(shard_path, file_names(entry)):
        shard, own = _check_file(path, lambda path, key: opened(path).get_tensor(key))
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise ValueError(f"load_fp8: {path} holds {repeated[0]}, and so does another shard")
        tensors |= shard
        shards.append(own)
    _verify_shards(entry, shards)
    metadata = {key: value for own in shards for key, value in own.items()}
    return tensors, Notes.of(metadata) if _VERSION in metadata else None
