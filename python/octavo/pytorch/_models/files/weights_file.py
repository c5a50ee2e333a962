"""The safetensors files of an FP8 model, with Octavo's metadata and checksums. docs/models.md gives the format."""

import contextlib
import json
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo import _checks
from octavo.pytorch._models.files import blocks

WEIGHTS, CONFIG, GENERATION_CONFIG = "model.safetensors", "config.json", "generation_config.json"
_INDEX = "model.safetensors.index.json"
_VERSION, _SIDE, _NORMS = "octavo_fp8_version", "weight_block_size", "octavo_unconverted_norms"
_DTYPES, _DECODED, _SAVED_CONFIG = "octavo_dtypes", "octavo_decoded_scales", "octavo_config"
_CHECKSUMS, _METADATA_CHECKSUM = "octavo_checksums", "octavo_metadata_checksum"


@dataclass
class Weights:
    """A model's tensors by their keys. Those with `scales`, one for each block of 128, are E4M3 codes."""

    tensors: dict[str, Tensor]
    scales: dict[str, Tensor]
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # what the codes stand for, if the file says
    unconverted_norms: Collection[str] = ()
    by_octavo: bool = True
    config: dict[str, Any] = field(default_factory=dict)  # config.json, as it was saved with them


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


def write(path: Path, weights: Weights, side: int, decoded: Collection[str]) -> None:
    """The weights whose keys are in `decoded` go in as plain values, and their scales into the metadata."""
    from safetensors.torch import save_file

    tensors = dict(weights.tensors)
    for key, scales in weights.scales.items():
        if key in decoded:
            tensors[key] = blocks.decode(tensors[key], scales, weights.dtypes[key]).contiguous()
        else:
            tensors[key + blocks.SCALES] = blocks.spread(scales, tensors[key].shape, side).contiguous()
    metadata = {
        "format": "pt",
        _VERSION: "2",
        _SIDE: str(side),
        _NORMS: "\n".join(weights.unconverted_norms),
        _DTYPES: json.dumps({key: str(dtype).removeprefix("torch.") for key, dtype in weights.dtypes.items()}),
        _DECODED: json.dumps({key: weights.scales[key].tolist() for key in sorted(decoded)}),
        _SAVED_CONFIG: json.dumps(weights.config),
        _CHECKSUMS: json.dumps(_checksums(tensors)),
    }
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask, and would let only the owner read
    save_file(tensors, path, metadata | {_METADATA_CHECKSUM: _metadata_checksum(metadata)})
    with contextlib.suppress(OSError):  # not every file system has modes
        path.chmod(mode)


def _metadata_of(path: Path) -> dict[str, str]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, FileNotFoundError):
        return {}


def is_by_octavo(path: Path) -> bool:
    return _VERSION in _metadata_of(path)


def was_saved_with_config(path: Path) -> bool:
    return _metadata_of(path).get(_SAVED_CONFIG, "{}") != "{}"


def _verify(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    version = metadata.get(_VERSION, "1")
    _checks.require(version in ("1", "2"), "load_fp8", "the file's version", "1 or 2 in this release", version)
    if version == "1" and _CHECKSUMS not in metadata:
        return
    damaged = ["the metadata"]
    if metadata.get(_METADATA_CHECKSUM) == _metadata_checksum(metadata):
        stored, found = json.loads(metadata[_CHECKSUMS]), _checksums(tensors)
        damaged = [key for key in stored | found if stored.get(key) != found.get(key)]
    if damaged:
        raise ValueError(
            f"load_fp8: {path} is damaged: the checksums do not match for {', '.join(damaged[:5])}. "
            "Copy or save it again."
        )


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"load_fp8: {path} is not a whole safetensors file: {error}") from error
    _verify(path, tensors, metadata)
    return tensors, metadata


def _file_names(folder: Path) -> list[str]:
    """As in Transformers, a single file goes before an index."""
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(f"load_fp8: {folder} holds neither {WEIGHTS} nor {_INDEX}")
    places = read_json(folder / _INDEX).get("weight_map")
    fits = isinstance(places, dict) and all(isinstance(name, str) for name in places.values())
    _checks.require(fits, "load_fp8", f"weight_map in {_INDEX}", "the name of a file for each key", places)
    return sorted(set(dict(places or {}).values()))


def _side(folder: Path, metadata: dict[str, str]) -> int:
    if _SIDE in metadata:
        sides = [int(metadata[_SIDE])] * 2
    else:
        sides = (read_json(folder / CONFIG).get("quantization_config") or {}).get(_SIDE) or [blocks.SIDES[-1]] * 2
    _checks.require(sides in [[side, side] for side in blocks.SIDES], "load_fp8", _SIDE, "[128, 128]", sides)
    return int(sides[0])


def read(folder: Path) -> Weights:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for name in _file_names(folder):
        shard, own = _read_file(folder / name)
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise ValueError(f"load_fp8: {folder / name} holds {repeated[0]}, and so does another shard")
        tensors |= shard
        metadata |= own
    scales = blocks.take_scales(tensors, _side(folder, metadata))
    for key, values in json.loads(metadata.get(_DECODED, "{}")).items():
        scales[key] = torch.tensor(values, dtype=torch.float32, device="cpu")
        tensors[key] = blocks.encode(tensors[key], scales[key])
    _checks.require(bool(scales), "load_fp8", "the weights", "in FP8 (convert() takes any others)", "none")
    dtypes = {key: getattr(torch, name) for key, name in json.loads(metadata.get(_DTYPES, "{}")).items()}
    norms, config = set(metadata.get(_NORMS, "").splitlines()), json.loads(metadata.get(_SAVED_CONFIG, "{}"))
    return Weights(tensors, scales, dtypes, norms, _VERSION in metadata, config)
