"""Refuses the opsets at which PyTorch's exporter would write an invalid file without an error."""

import inspect

from octavo import _checks

_FIRST_WITH_FP8 = 19


def _requested() -> int:
    """PyTorch does not tell a module what it is exported for, so this looks at the exporter's own argument."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.onnx") and frame.f_locals.get("opset_version"):
            return int(frame.f_locals["opset_version"])
        frame = frame.f_back
    raise RuntimeError("onnx_export: pass opset_version to torch.onnx.export")


def require_fp8() -> None:
    opset = _requested()
    _checks.require(
        opset >= _FIRST_WITH_FP8, "onnx_export", "opset_version", f"at least {_FIRST_WITH_FP8} for FP8", opset
    )


def require_known() -> None:
    """Past the last opset that onnxscript converts to, a graph gets new operators under the number of an old opset."""
    from onnxscript.version_converter._version_converter import SUPPORTED_MAX_ONNX_OPSET as last

    opset = _requested()
    _checks.require(opset <= last, "onnx_export", "opset_version", f"at most {last} with this onnxscript", opset)
