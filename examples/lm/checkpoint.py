"""Checkpoint files: tensors and plain values only, replaced atomically, and checked before they are trusted."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from lm import DemoError

FORMAT_VERSION = 1

_REMEDY = "delete it or leave out --resume to start again"


def save(path: Path, identity: dict[str, Any], state: dict[str, Any]) -> None:
    """Writes the state with the identity of its run. A crash or a full disk leaves the previous file whole."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, "identity": identity, "state": state}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise DemoError(f"cannot write {path} ({error}); --save-every 0 trains without checkpoints") from error
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """The state saved at `path`, which must come from a run with this identity."""
    try:
        # torch.load skips the archive's checksums, so it would take a flipped bit in a weight as it is.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("wrong checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise DemoError(f"--resume: cannot read {path} ({error.strerror}); {_REMEDY}") from error
    except Exception as error:  # Damage surfaces as almost any type, depending on which reader meets it.
        raise DemoError(f"--resume: {path} is damaged; {_REMEDY}") from error

    version = saved.get("format_version") if isinstance(saved, dict) else None
    if version is not None and version != FORMAT_VERSION:
        raise DemoError(
            f"--resume: {path} has format version {version} and this demo reads version {FORMAT_VERSION}; "
            f"use the demo that wrote it, or {_REMEDY}"
        )
    if version is None or not all(isinstance(saved.get(key), dict) for key in ("identity", "state")):
        raise DemoError(f"--resume: {path} is not a checkpoint of this demo; {_REMEDY}")
    differences = [
        f"{key} was {saved['identity'].get(key)} and is now {value}"
        for key, value in identity.items()
        if saved["identity"].get(key) != value
    ]
    if differences:
        raise DemoError(
            f"--resume: {path} is from another run ({', '.join(differences)}); repeat its arguments, or {_REMEDY}"
        )
    state: dict[str, Any] = saved["state"]
    return state
