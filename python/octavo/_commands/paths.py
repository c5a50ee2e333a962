"""Checks the files and folders that a user names, before any long work begins."""

import tempfile
from pathlib import Path


def read_text(path: Path, encoding: str) -> str:
    advice = "name its encoding with --encoding, such as utf-16 or cp1252"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not {encoding} text; {advice}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def prepare_folder(folder: Path) -> None:
    """So that a result is neither lost nor written over other files."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; name a new folder")
    tempfile.TemporaryFile(dir=folder).close()
