"""What a `quant_method` means: how its scales are named, and which values each of them covers."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from octavo import _checks
from octavo.pytorch._models.files.codes import (
    E4M3,
    NVFP4,
    ROW,
    SIDES,
    SQUARE,
    WHOLE,
    Block,
    Codes,
    Entry,
    Stored,
    StoredCodes,
    grid,
)
from octavo.pytorch._models.files.weights_file import CONFIG, read_json

FP8, COMPRESSED_TENSORS, _MODELOPT = "fp8", "compressed-tensors", "modelopt"
SUFFIXES = {FP8: "_scale_inv", COMPRESSED_TENSORS: "_scale"}
_MODELOPT_CONFIG = "hf_quant_config.json"
_MODELOPT_BLOCKS = {"FP8": WHOLE, "FP8_PER_CHANNEL_PER_TOKEN": ROW, "FP8_PB_WO": SQUARE, "NVFP4": NVFP4}
_STATIC_SCALE = re.compile(r"[._]((input|activation|output|q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias)$")


class Layout(NamedTuple):
    suffixes: tuple[str, ...]  # what may follow a weight's key in that of its scales
    blocks: tuple[Block, ...]  # the shape of the scales says which of these a weight has
    # Whether static scales of these kinds would be those of a format that Octavo can keep.
    static_inputs: bool = False
    static_cache: bool = False


def of_own_file(quant_method: str, side: int) -> Layout:
    _checks.require(side in SIDES, "load_fp8", "weight_block_size", "[128, 128]", [side, side])
    return Layout((SUFFIXES[quant_method],), ((side, side), ROW) if quant_method != FP8 else ((side, side),))


def is_static_scale(key: str) -> bool:
    """Whether it is what calibration has found for activations or the KV cache."""
    return _STATIC_SCALE.search(key) is not None


class _Settings:
    """An object in a JSON file. It refuses what it holds by the file's name and the entry's."""

    def __init__(self, path: Path, name: str, values: Any) -> None:
        _checks.require(isinstance(values, dict), "load_fp8", f"{name} in {path}", "an object", values)
        self.path, self.name = path, name
        self.values: dict[str, Any] = values

    def _name_of(self, key: str) -> str:
        return f"{self.name}.{key}".lstrip(".")

    def child(self, key: str) -> "_Settings":
        values = self.values.get(key)
        return _Settings(self.path, self._name_of(key), {} if values is None else values)

    def require(self, fits: bool, key: str, expected: str) -> None:
        _checks.require(fits, "load_fp8", f"{self._name_of(key)} in {self.path}", expected, self.values.get(key))

    def one_of(self, key: str, *allowed: Any) -> Any:
        """None among them lets the entry be absent."""
        expected = " or ".join(repr(each) for each in allowed if each is not None)
        self.require(self.values.get(key) in allowed, key, expected)
        return self.values.get(key)

    def square(self, key: str) -> Block:
        sides = self.values.get(key)
        self.require(sides in [[side, side] for side in SIDES], key, "[128, 128]")
        return int(self.values[key][0]), int(self.values[key][1])


def _is_static_fp8(scheme: Any) -> bool:
    """For how compressed-tensors describes activations, as ModelOpt does too."""
    is_fp8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return is_fp8 and not scheme.get("dynamic")


def _fine_grained(settings: _Settings) -> Layout:
    static = settings.values.get("activation_scheme") != "dynamic"
    if settings.values.get("weight_block_size") is not None:
        return Layout((SUFFIXES[FP8],), (settings.square("weight_block_size"),), static, True)
    # Transformers then assumes blocks. Mistral's files and vLLM's have a scale for each tensor.
    return Layout(tuple(SUFFIXES.values()), (SQUARE, WHOLE), static, True)


def _compressed_tensors(settings: _Settings) -> Layout:
    # Older releases call FP8 naive where the activations stay as they are.
    formats = ("float-quantized", "naive-quantized")
    settings.one_of("format", *formats, "mixed-precision")
    settings.child("sparsity_config").one_of("format", "dense", None)
    settings.require(not settings.values.get("transform_config"), "transform_config", "empty")
    groups, blocks = settings.child("config_groups"), []
    settings.require(bool(groups.values), "config_groups", "at least one group")
    for name in groups.values:
        groups.child(name).one_of("format", *formats, None)
        weights = groups.child(name).child("weights")
        weights.one_of("type", "float")
        weights.one_of("num_bits", 8)
        weights.one_of("symmetric", True, None)
        strategy = weights.one_of("strategy", "tensor", "channel", "block")
        blocks.append({"tensor": WHOLE, "channel": ROW}.get(strategy) or weights.square("block_structure"))
    inputs = [groups.child(name).values.get("input_activations") for name in groups.values]
    static = [each for each in inputs if isinstance(each, dict) and not each.get("dynamic")]
    static_inputs, cache = bool(static) and all(map(_is_static_fp8, static)), settings.values.get("kv_cache_scheme")
    return Layout((SUFFIXES[COMPRESSED_TENSORS],), tuple(blocks), static_inputs, _is_static_fp8(cache))


def _modelopt(settings: _Settings) -> Layout:
    block = _MODELOPT_BLOCKS[settings.one_of("quant_algo", *_MODELOPT_BLOCKS)]
    if block in (NVFP4, SQUARE):
        settings.one_of("group_size", block[1], None)
    cache = settings.values.get("kv_cache_scheme") or settings.values.get("kv_cache_quant_algo")
    return Layout(("_scale",), (block,), block in (WHOLE, NVFP4), cache == "FP8" or _is_static_fp8(cache))


def of_folder(folder: Path) -> Layout:
    config = _Settings(folder / CONFIG, "", read_json(folder / CONFIG))
    settings = config.child("quantization_config")
    if not settings.values:  # where Transformers looks next, and where early compressed-tensors put it
        settings = config.child("text_config").child("quantization_config")
        settings = settings if settings.values else config.child("compression_config")
    if not settings.values:
        path = folder / _MODELOPT_CONFIG
        if path.exists():
            return _modelopt(_Settings(path, "", read_json(path)).child("quantization"))
        return _fine_grained(settings)
    readers = {FP8: _fine_grained, COMPRESSED_TENSORS: _compressed_tensors, _MODELOPT: _modelopt}
    return readers[settings.one_of("quant_method", *readers)](settings)


def _without_ones(shape: Any) -> list[int]:
    """Writers differ in the axes of size 1 that they keep."""
    return [size for size in shape if size != 1]


def _fits(scales: Stored, shape: tuple[int, ...], block: Block) -> bool:
    """Scales that lie along another axis may have as many numbers, so only a shape that is plain may be loose."""
    expected = grid(shape, block)
    if block == WHOLE or (len(shape) == 2 and len(scales.shape) != 2):
        return _without_ones(scales.shape) == _without_ones(expected)
    return list(scales.shape) == expected


def _read(key: str, codes: Stored, scales: Stored, tensor_scale: Stored | None, block: Block, held: Block) -> Codes:
    shape = (*codes.shape[:-1], codes.shape[-1] * (1 if tensor_scale is None else 2))
    second = None if tensor_scale is None else tensor_scale.read().float().reshape(1)
    stored = Codes(codes.read(), scales.read().float().reshape(grid(shape, block)), block, second)
    is_finite = stored.scales.isfinite().all() and (second is None or second.isfinite().all())
    if not is_finite or (regrouped := stored if held == block else stored.regrouped(held)) is None:
        raise ValueError(f"load_fp8: {key} must be finite, and the same within each block of 128")
    return regrouped


def _with_scales(key: str, codes: Stored, tensors: dict[str, Stored], layout: Layout, whole: Block) -> StoredCodes:
    """Removes them from `tensors`."""
    name = next((key + suffix for suffix in layout.suffixes if key + suffix in tensors), key + layout.suffixes[0])
    scales, tensor_scale, shape = tensors.pop(name, None), None, codes.shape
    is_packed = codes.dtype == torch.uint8
    _checks.require(len(shape) in (2, 3 - is_packed), "load_fp8", key, "a matrix, or a stack in FP8", list(shape))
    _checks.require(is_packed == (NVFP4 in layout.blocks), "load_fp8", key, f"as {CONFIG} says", codes.dtype)
    if is_packed:
        tensor_scale, shape = tensors.pop(name + "_2", None), (shape[0], 2 * shape[1])
        found = tensor_scale and (tensor_scale.dtype.is_floating_point, _without_ones(tensor_scale.shape))
        _checks.require(found == (True, []), "load_fp8", name + "_2", "one float", tensor_scale and tensor_scale[:2])
        _checks.require(scales is None or scales.dtype == E4M3, "load_fp8", name, "in E4M3", scales and scales.dtype)
    blocks = [
        each for each in layout.blocks if scales and scales.dtype.is_floating_point and _fits(scales, shape, each)
    ]
    expected = "floats of shape " + " or ".join(dict.fromkeys(str(grid(shape, block)) for block in layout.blocks))
    _checks.require(bool(blocks), "load_fp8", name, expected, scales and scales[:2])
    assert scales is not None
    if zero_points := tensors.pop(key + "_zero_point", None):
        _checks.require(not zero_points.read().float().any(), "load_fp8", key + "_zero_point", "zero", "other values")
    block = blocks[0]
    held = block if block in (ROW, NVFP4) or len(shape) == 3 else whole if block == WHOLE else SQUARE
    return StoredCodes(shape, held, functools.partial(_read, name, codes, scales, tensor_scale, block, held))


def paired(tensors: dict[str, Stored], layout: Layout, whole: Block) -> dict[str, Entry]:
    """Joins codes with their scales. A scale for a whole matrix is repeated for each block of the size `whole`."""
    rest, entries = dict(tensors), dict[str, Entry]()
    for key, value in sorted(tensors.items()):  # so a weight comes before its scales, which may be in E4M3 too
        is_packed = NVFP4 in layout.blocks and value.dtype == torch.uint8 and key + layout.suffixes[0] in tensors
        if key in rest and (value.dtype == E4M3 or is_packed):
            entries[key] = _with_scales(key, rest.pop(key), rest, layout, whole)
    return entries | rest
