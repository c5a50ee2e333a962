"""save_fp8 and load_fp8: FP8 models in safetensors, which Hugging Face Transformers reads as well."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from octavo.pytorch._layers.module import Device, resolve_device
from octavo.pytorch._models.convert import stored_scales
from octavo.pytorch._models.files import blocks, state, transformers_config, weights_file
from octavo.pytorch._models.files.folder import reading, writing
from octavo.recipe import Recipe


def save_fp8(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model, with the weights of its converted linear layers in FP8. The model stays as it is.

    A model of Transformers also gets its config.json. An earlier save is replaced as a whole. Any other model in the
    folder raises FileExistsError.
    """
    modules = state.modules_of(model)
    model = modules[""]  # without its wrappers
    weights, has_config = state.take_weights(model, modules), transformers_config.has_config(model)
    decoded = transformers_config.must_be_decoded(model, modules, weights) if has_config else set()
    in_fp8 = weights.scales.keys() - decoded
    side = blocks.common_side(weights.tensors[key].shape for key in in_fp8)
    with writing(Path(folder)) as staged:
        if has_config:
            transformers_config.write(staged, model, modules, in_fp8, side, next(iter(weights.dtypes.values())))
            weights.config = weights_file.read_json(staged / weights_file.CONFIG)
        weights_file.write(staged / weights_file.WEIGHTS, weights, side, decoded)


def _folder_of(source: str | os.PathLike[str]) -> Path:
    if (folder := Path(source)).is_dir():
        return folder
    if not isinstance(source, str) or source.count("/") != 1 or folder.parent.exists():
        raise FileNotFoundError(f"load_fp8: {source} is neither a folder nor a name such as owner/model")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors"]))


def load_fp8(
    source: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    recipe: Recipe | None = None,
    device: Device = None,
) -> Any:
    """Gives a converted model with frozen FP8 weights, from a folder or from a name on the Hugging Face Hub.

    Without `model`, config.json says what to build. A given model keeps its device, and stays as it was if the files
    are damaged or do not fit it. With no recipe the activations are not quantized.
    """
    power_of_two = stored_scales(recipe, "load_fp8")
    with reading(_folder_of(source)) as folder:
        weights = weights_file.read(folder)
        built = transformers_config.empty_model(folder, weights.config) if model is None else model
    for key, scales in weights.scales.items():
        if power_of_two and (scales.frexp().mantissa != 0.5).any():
            raise ValueError(f"load_fp8: the scales of {key} are not all powers of two; use_f32_scales=True takes any")
    state.put_weights(built, weights, recipe, power_of_two, device, given=model is not None)
    return built.to(resolve_device(device)) if model is None or device is not None else built
