"""The files of one checkpoint: `torch.distributed.checkpoint`'s, with checksums, and read without running code.

From version 2 on, each item's place in `.metadata` has the CRC-32 of its whole file. After its pickle, where other
readers stop, `.metadata` ends with the 8 bytes "OCTAVOCK" and the pickle's own CRC-32, little-endian.
"""

import collections
import contextlib
import io
import os
import pickle
import struct
import warnings
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata

from octavo.pytorch._distributed.meeting import all_come, gather

_MAGIC = b"OCTAVOCK"
_TRAILER = struct.Struct("<8sI")
_CHUNK = 2**24
_REMEDY = "copy it again, or pass an earlier step"
_SAFE_NAMES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _as_meant() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .*single process")
        yield


class _FileSystem(filesystem.FileSystem):
    def rename(self, path: Any, new_path: Any) -> None:
        """Only `.metadata` is renamed, and that completes the checkpoint."""
        trailer = _TRAILER.pack(_MAGIC, _checksum(path))
        with path.open("ab") as file:
            file.write(trailer)
            file.flush()
            os.fsync(file.fileno())
        super().rename(path, new_path)
        _sync(new_path.parent)
        _sync(new_path.parent.parent)


class _Writer(filesystem.FileSystemWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.fs = _FileSystem()

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = super().write_data(plan, planner)
        places = [result.storage_data for result in written.wait()]
        checksums = {name: _checksum(Path(self.path, name)) for name in {place.relative_path for place in places}}
        for place in places:
            place.file_crc32 = checksums[place.relative_path]
        return written


def write(path: Path, entries: dict[str, Tensor]) -> None:
    with _as_meant():
        dcp.save(entries, storage_writer=_Writer(path), no_dist=not dist.is_initialized())  # type: ignore[attr-defined]


class _Properties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Later releases of PyTorch store more fields than earlier ones read, and only the first is needed."""
        self.dtype = state[0]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # the folder that it was saved in, which nothing reads
            return lambda *_: None
        if name not in _SAFE_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the list of safe names")
        return _Properties if name == "TensorProperties" else super().find_class(module, name)


class Reader(filesystem.FileSystemReader):
    """Of the checkpoint that this `.metadata` describes. `stored` has the shape and dtype of each entry."""

    def __init__(self, owner: str, path: Path) -> None:
        super().__init__(path.parent)
        self._owner = owner
        try:
            data = path.read_bytes()
            magic, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
            self.has_checksums = magic == _MAGIC
            if self.has_checksums and zlib.crc32(data[: -_TRAILER.size]) != checksum:
                raise ValueError("the checksum does not match")
            self._metadata = _Unpickler(io.BytesIO(data)).load()
            self.stored: dict[str, Any] = self._metadata.state_dict_metadata
            if pickled := [key for key, item in self.stored.items() if not isinstance(item, TensorStorageMetadata)]:
                raise ValueError(f"{pickled[0]} is a pickle, where save_checkpoint writes only tensors")
            self._sizes: dict[str, int] = collections.defaultdict(int)
            self._checksums: dict[str, int] = {}
            for place in self._metadata.storage_data.values():
                name = place.relative_path
                if Path(name).name != name:
                    raise ValueError(f"it refers to {name}, outside its folder")
                self._sizes[name] = max(self._sizes[name], place.offset + place.length)
                if self.has_checksums:
                    self._checksums[name] = place.file_crc32
        except Exception as error:  # a damaged pickle raises almost any type
            raise ValueError(f"{owner}: {path} cannot be read ({error!r}); {_REMEDY}") from error

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._metadata

    def _fault(self, name: str, verifies: bool) -> str | None:
        path, size = Path(self.path, name), self._sizes[name]
        found = path.stat().st_size if path.is_file() else 0
        if found < size:
            return f"{path} must hold {size} bytes, got {found}"
        if verifies and _checksum(path) != self._checksums[name]:
            return f"{path} is damaged: the checksum does not match"
        return None

    def verify(self, group: Any) -> None:
        """Weights are read in place, so damage must show before any is read. The ranks of `group` share the work."""
        everyones = None
        if group is not None and self.has_checksums and all_come(group):
            own = sorted(self._checksums)[group.rank() :: group.size()]
            everyones = gather(group, [self._fault(name, name in own) for name in self._sizes])
        faults = chain(*everyones) if everyones else (self._fault(name, self.has_checksums) for name in self._sizes)
        if fault := next(filter(None, faults), None):
            raise ValueError(f"{self._owner}: {fault}; {_REMEDY}")

    def blank(self, key: str) -> Tensor:
        return torch.empty(self.stored[key].size, dtype=self.stored[key].properties.dtype, device="cpu")

    def read(self, entries: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each rank finds its own boxes in the files, so none needs another."""
        with _as_meant():
            dcp.load(entries, storage_reader=self, no_dist=True)  # type: ignore[attr-defined]
        return entries
