"""FP8 models in safetensors, in the block-scaled layout of Hugging Face Transformers.

`<layer>.weight` holds E4M3 codes and `<layer>.weight_scale_inv` the FP32 number that decodes each block.
"""

import copy
import json
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch import _block_weights
from octavo.pytorch._block_weights import BLOCK
from octavo.pytorch._convert import convert, stored_scales
from octavo.pytorch._converted import Converted, ConvertedLinear
from octavo.pytorch._module import Device, resolve_device
from octavo.pytorch._quantized_tensor import QuantizedTensor
from octavo.recipe import Float8BlockScaling, Recipe

_WEIGHTS, _INDEX, _SCALES = "model.safetensors", "model.safetensors.index.json", "_scale_inv"
_VERSION_KEY, _VERSION = "octavo_fp8_version", "1"
_LEFT_KEY = "octavo_unconverted_norms"  # their names, one on each line
_SMALLEST_BLOCK = 16


def _key(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _file_block(shapes: list[torch.Size]) -> int:
    """Transformers takes a block's size to be the weight's over the number of scales, so blocks should be whole."""
    block = math.gcd(BLOCK, *(size for shape in shapes for size in shape))
    if block >= _SMALLEST_BLOCK:
        return block
    warnings.warn("save_fp8: some sizes are no multiples of 16, so only load_fp8 will read this rightly", stacklevel=3)
    return BLOCK


def _spread(scales: Tensor, shape: torch.Size, block: int) -> Tensor:
    """The scales of blocks of 128, once for each smaller block."""
    rows, columns = (torch.arange(0, size, block) // BLOCK for size in shape)
    return scales[rows][:, columns]


def _codes_and_scales(linear: ConvertedLinear) -> tuple[Tensor, Tensor]:
    matrix = linear._matrix()
    if not isinstance(matrix, QuantizedTensor):
        recipe = linear._recipe
        power_of_two = isinstance(recipe, Float8BlockScaling) and recipe.fp8_quant_fwd_weight.power_2_scale
        matrix = _block_weights.quantize(matrix, power_of_two)
    codes, scales = (part.cpu() for part in _block_weights.unpadded(matrix))
    return (codes.T, scales.T) if linear._transposed else (codes, scales)


def save_fp8(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model, with the weights of its converted linear layers in FP8. The model stays as it is.

    A model of Transformers also gets its config.json. Files are replaced only once all are written.
    """
    from safetensors.torch import save_file

    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {_key(name): module for name, module in modules.items() if isinstance(module, ConvertedLinear)}
    state = {key: value for key, value in model.state_dict(keep_vars=True).items() if not key.endswith("_extra_state")}
    plain = {id(value) for key, value in state.items() if key not in linears}
    linears = {key: linear for key, linear in linears.items() if id(linear.weight) not in plain}
    _checks.require(bool(linears), "save_fp8", "model", "one that convert() has converted", type(model).__name__)
    adapted = any(name.endswith(".base_layer") for name in modules)
    _checks.require(not adapted, "save_fp8", "the model's adapters", "merged first", type(model).__name__)
    block = _file_block([linear.weight.shape for linear in linears.values()])
    tensors, seen = {}, set()
    for key, value in state.items():
        if key in linears:
            codes, scales = _codes_and_scales(linears[key])
            tensors[key], tensors[key + _SCALES] = codes, _spread(scales, codes.shape, block)
        elif id(value) not in seen:
            seen.add(id(value))
            tensors[key] = (value.dequantize() if isinstance(value, QuantizedTensor) else value).detach()
    tensors = {key: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, value in tensors.items()}

    target = Path(folder)
    if (target / _INDEX).exists():
        raise FileExistsError(f"save_fp8: {target} holds a sharded model, which would be mixed up with this one")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as staging:
        metadata = {"format": "pt", _VERSION_KEY: _VERSION, "weight_block_size": str(block)}
        if left := [name for name, part in modules.items() if _is_norm(part) and not isinstance(part, Converted)]:
            metadata[_LEFT_KEY] = "\n".join(left)
        save_file(tensors, Path(staging, _WEIGHTS), metadata)
        if hasattr(getattr(model, "config", None), "save_pretrained"):
            kept = [name for name, part in modules.items() if isinstance(part, nn.Linear) and _key(name) not in linears]
            _save_config(model, staging, block, kept, next(iter(linears.values())).weight.dtype)
        for path in Path(staging).iterdir():
            path.replace(target / path.name)


def _save_config(model: Any, folder: str, block: int, kept: list[str], dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "modules_to_not_convert": kept,
    }
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _read(folder: Path) -> tuple[dict[str, Tensor], int, set[str]]:
    """All tensors, the side of a block, and the norms that were not converted."""
    from safetensors import SafetensorError, safe_open

    def read_json(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    tensors: dict[str, Tensor] = {}
    left: set[str] = set()
    sides = (read_json("config.json").get("quantization_config") or {}).get("weight_block_size") or [BLOCK, BLOCK]
    for name in sorted(set(read_json(_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]:
        try:
            with safe_open(folder / name, "pt") as file:
                metadata = file.metadata() or {}
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"load_fp8: {folder / name} is not a whole safetensors file: {error}") from error
        version = metadata.get(_VERSION_KEY, _VERSION)
        _checks.require(version == _VERSION, "load_fp8", "the file's version", f"{_VERSION} in this release", version)
        sides = [int(metadata["weight_block_size"])] * 2 if "weight_block_size" in metadata else sides
        left.update(metadata.get(_LEFT_KEY, "").splitlines())
    fits = len(sides) == 2 and sides[0] == sides[1] and sides[0] in (16, 32, 64, BLOCK)
    _checks.require(fits, "load_fp8", "weight_block_size", "[128, 128]", sides)
    return tensors, sides[0], left


def _empty_model(folder: Path) -> nn.Module:
    """Its parameters take no memory, but its buffers, which files leave out, are real."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    _checks.require(kind is not None, "load_fp8", "architectures", "a class of Transformers", config.architectures)

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model: Any = kind._from_config(config, dtype=config.dtype or torch.bfloat16)  # type: ignore[union-attr]
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    result: nn.Module = model.eval()
    return result


def _take_scales(tensors: dict[str, Tensor], block: int, power_of_two: bool) -> dict[str, Tensor]:
    """Removes the scales from `tensors`, and gives those of blocks of 128 by their weight's key."""
    found = {}
    for key in [key for key, value in tensors.items() if value.dtype == torch.float8_e4m3fn]:
        shape, given = tensors[key].shape, tensors.pop(key + _SCALES, torch.empty(0))
        grid = [-(-size // block) for size in shape]
        fits = len(shape) == 2 and list(given.shape) == grid and given.is_floating_point()
        _checks.require(fits, "load_fp8", key + _SCALES, f"floats of shape {grid}", list(given.shape))
        scales = found[key] = given.float()[:: BLOCK // block, :: BLOCK // block]
        if not torch.equal(_spread(scales, shape, block), given.float()) or not scales.isfinite().all():
            raise ValueError(f"load_fp8: {key}{_SCALES} must be finite, and the same within each block of 128")
        if power_of_two and (scales.frexp().mantissa != 0.5).any():
            raise ValueError(f"load_fp8: {key}{_SCALES} holds not only powers of two; use_f32_scales=True takes any")
    _checks.require(bool(found), "load_fp8", "the weights", "in FP8 (convert() takes any others)", "none")
    return found


def _check_fit(model: nn.Module, tensors: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    state = {key: value for key, value in model.state_dict(keep_vars=True).items() if not key.endswith("_extra_state")}
    filled = {id(value) for key, value in state.items() if key in tensors}
    faults = [f"{key} is missing" for key, value in state.items() if id(value) not in filled]
    for key, value in tensors.items():
        if key not in state or state[key].shape != value.shape:
            faults.append(f"{key} of shape {list(value.shape)} has no place")
        elif value.dtype.is_floating_point and value.dtype.itemsize == 1 and key not in stored:
            faults.append(f"{key} is {value.dtype}, not E4M3")
        elif key in stored and type(model.get_submodule(key.rpartition(".")[0])).__name__ not in ("Linear", "Conv1D"):
            faults.append(f"{key} is in FP8, but belongs to no linear layer")
    if faults:
        raise ValueError(f"load_fp8: the file does not fit the model in {len(faults)} places: {'; '.join(faults[:5])}")


def load_fp8(
    source: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    recipe: Recipe | None = None,
    device: Device = None,
) -> Any:
    """Gives a converted model with frozen FP8 weights, from a folder or from a name on the Hugging Face Hub.

    Without `model`, config.json says what to build. A given model keeps its device, and stays as it was if the files
    do not fit it. With no recipe the activations are not quantized.
    """
    power_of_two, folder = stored_scales(recipe, "load_fp8"), Path(source)
    if not folder.is_dir():
        if not isinstance(source, str) or source.count("/") != 1 or folder.parent.exists():
            raise FileNotFoundError(f"load_fp8: {source} is neither a folder nor a name such as owner/model")
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))
    tensors, block, left = _read(folder)
    scales = _take_scales(tensors, block, power_of_two)
    built = _empty_model(folder) if model is None else model
    _check_fit(built, tensors, scales)

    def was_converted(name: str, part: nn.Module) -> bool:
        return _key(name) in scales or (_is_norm(part) and name not in left)

    convert(built, recipe, head=True, filter=was_converted)

    loaded: dict[int, nn.Parameter] = {}
    for key, old in list(built.named_parameters(remove_duplicate=False)):
        owner, _, name = key.rpartition(".")
        module, place = built.get_submodule(owner), resolve_device(device) if old.is_meta else old.device
        if id(old) not in loaded and key in scales:
            if not isinstance(module, ConvertedLinear):
                raise ValueError(f"load_fp8: {owner} is in FP8, but convert() skips it; see its conversion_report")
            parts = [part.T if module._transposed else part for part in (tensors[key], scales[key])]
            matrix = _block_weights.padded(parts[0].to(place), parts[1].to(place), old.dtype, power_of_two)
            loaded[id(old)] = nn.Parameter(_block_weights.transposed(matrix) if module._transposed else matrix, False)
        elif id(old) not in loaded and old.is_meta:
            loaded[id(old)] = nn.Parameter(torch.empty_like(old, device=place), old.requires_grad)
        setattr(module, name, loaded.get(id(old), old))
    built.load_state_dict({key: value for key, value in tensors.items() if key not in scales}, strict=False)
    return built.to(resolve_device(device)) if model is None or device is not None else built
