"""The C API. `exporter` is a framework's DLPack exchange table, or a function that turns a tensor into a capsule.

For a dtype that the framework cannot export, the function gives a capsule of bytes and the DLPack type code.
For planning it may be None; each tensor is then (device type, device id, type code, bits, shape, strides).
"""

from typing import Any

def version() -> str: ...
def set_exchange(function: object, /) -> None:
    """What a pass calls at each collective: see `octavo.pytorch._bridge.collectives`."""

def set_threads(count: int, /) -> None: ...
def add_package_folder(folder: bytes, /) -> None: ...
def limit_capability(capability: int, /) -> None: ...
def describe() -> str:
    """The build, the driver, the GPUs and NVIDIA's libraries, as JSON."""

def ops() -> list[tuple[str, str, bool, list[tuple[str, int, bool, str, str, str]]]]:
    """The members of each `octavo_op`, with those of each of its `octavo_field`s."""

def xla_handlers() -> dict[str, object]:
    """By XLA's name for the platform. Empty in a build without them."""

def signature(exporter: object, tensors: list[Any], /) -> bytes:
    """Equal for lists that agree in devices, dtypes, shapes and strides."""

def attribute_addresses(classes: list[type], /) -> bytes:
    """Those of the names and values in each class's own `__dict__`."""

def flatten(root: object, opened: type, /) -> tuple[bytes, list[Any]] | None:
    """The structure of a tree and its distinct leaves, or None if it is large. It runs no code of the objects.

    The structure holds None, booleans, numbers, strings, tuples, lists, dicts and empty sets by value, if they are of
    exactly those classes or `OrderedDict`. Any other object is a leaf: the structure says where it occurs, and has the
    address of its class. A named tuple also has its items there, and a leaf of the class `opened` its attributes.
    """

def plan(
    op: str,
    options: str,
    names: tuple[str, ...],
    exporter: object,
    tensors: list[Any],
    wants_gradient: tuple[bool, ...],
    /,
) -> object: ...
def ports(plan: object, pass_: int, /) -> list[tuple[str, int, int, tuple[int, int], list[int], list[int], int, bool]]:
    """Name, role, index, DLPack type code and bits, shape, strides, alignment, and whether the pass writes it."""

def steps(plan: object, pass_: int, /) -> list[tuple[str, str, str]]:
    """Name, implementation, and why a faster one was refused."""

def run(plan: object, pass_: int, exporter: object, tensors: list[Any], stream: int, /) -> None:
    """Raises BufferError, before anything has run, if a tensor is misaligned."""
