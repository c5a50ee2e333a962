"""Export to ONNX."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from octavo.pytorch._bridge import native
from octavo.pytorch._export import onnx

__all__ = ["is_in_onnx_export_mode", "onnx_export", "te_translation_table"]

# Transformer Engine's callers pass this to torch.onnx.export. Octavo's layers export as standard operators alone.
te_translation_table: dict[Callable[..., Any], Callable[..., Any]] = {}


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """Goes around `torch.onnx.export(..., dynamo=True)`. Under `autocast`, each GEMM gets Q and DQ nodes for FP8."""
    before, native.watch.exporter = native.watch.exporter, onnx.export if enabled else None
    try:
        yield
    finally:
        native.watch.exporter = before


def is_in_onnx_export_mode() -> bool:
    return native.watch.exporter is not None
