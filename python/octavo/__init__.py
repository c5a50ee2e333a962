"""Octavo trains transformers in FP8. The layers are in `octavo.pytorch`, and the recipes in `octavo.recipe`."""

import os as _os
import sys as _sys

from octavo import _core

__all__ = ["__version__", "limit_capability"]

__version__ = _core.version()


def limit_capability(capability: int) -> None:
    """Plans for every newer GPU as for one of this compute capability (80 for 8.0), to try an older GPU's paths.

    Raises ValueError once Octavo has used a GPU.
    """
    _core.limit_capability(capability)


# NVIDIA's wheels may lie in any folder from which Python imports.
for _folder in _sys.path:
    if isinstance(_folder, str) and _os.path.isdir(_folder):
        _core.add_package_folder(_os.fsencode(_os.path.abspath(_folder)))
