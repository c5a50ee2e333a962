"""save_fp8 and load_fp8: FP8 models in safetensors, which Hugging Face Transformers reads as well."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from octavo import _checks
from octavo.pytorch._layers.module import Device, resolve_device
from octavo.pytorch._models.files import layouts, loading, names, transformers_config, weights, weights_file
from octavo.pytorch._models.files.folder import reading
from octavo.pytorch._models.files.saving import Save
from octavo.recipe import Recipe


def save_fp8(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    quant_method: str | None = None,
    max_shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes a converted model to a folder, with the weights of its converted linear layers and experts in FP8.

    The weights go into safetensors files, one shard at a time. A model of Transformers gets the names that
    `save_pretrained` gives, and its `config.json`, and Transformers can then load the folder too. The model itself
    stays as it is. docs/fp8-files.md is the guide.

    Args:
        model: A model that `convert` has converted. Merge any adapters first. If FSDP2 has sharded it, all its ranks
            must make the call, and the first one writes.
        folder: Where to write. An earlier save there is replaced as a whole, and other files, such as a tokenizer's,
            are kept.
        quant_method: The format: `"fp8"`, which has a scale for each 128 x 128, or `"compressed-tensors"`, which has
            those or one for each row. None takes the first, unless the model holds weights with scales for rows.
        max_shard_bytes: The most bytes of tensors in one file. A larger weight gets a file of its own.

    Raises:
        FileExistsError: If the folder holds other weights, an adapter or another model's configuration.

    Example:
        ```python
        te.save_fp8(te.convert(torch.nn.Sequential(torch.nn.Linear(128, 128))), "fp8-model")
        ```
    """
    if quant_method is not None:
        _checks.one_of("save_fp8", "quant_method", quant_method, tuple(layouts.SUFFIXES))
    is_size = isinstance(max_shard_bytes, int | float) and max_shard_bytes > 0
    _checks.require(is_size, "save_fp8", "max_shard_bytes", "a positive number", max_shard_bytes)
    Save(model, quant_method).write(Path(folder), max_shard_bytes)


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
    drop_static_scales: bool = False,
) -> Any:
    """Loads a model whose linear layers are stored in FP8 or NVFP4, one shard at a time.

    It reads what `save_fp8` writes, Transformers' fine-grained FP8, compressed-tensors' FP8, and ModelOpt's FP8 and
    NVFP4. The weights keep their codes and scales; experts do so if they are whole blocks of 128 x 128 in FP8.
    docs/fp8-files.md is the guide.

    Args:
        source: A folder, or a name such as `owner/model` on the Hugging Face Hub.
        model: The model to fill, which may be on the meta device. Without it, the folder's `config.json` says what to
            build.
        recipe: None quantizes only the activations for which the files have static FP8 scales. To quantize all by their
            own values, pass `Float8RowScaling` for weights with a scale for each row, and `Float8BlockScaling` for
            those with blocks. Most files have scales that are not powers of two, for which that needs
            `use_f32_scales=True`.
        device: Where to put the model. By default a given model keeps its device, and a new one goes where a layer's
            parameters would.
        drop_static_scales: Leaves out the scales that a calibration has fixed for activations and the KV cache.
            Otherwise the model keeps them, and its linear layers use those of their inputs.

    Returns:
        The model, converted and with frozen FP8 weights.

    Raises:
        ValueError: If the files are damaged, have another format or do not fit the model. A given model is then
            unchanged.

    Example:
        ```python
        def build():
            return torch.nn.Sequential(torch.nn.Linear(128, 128))

        te.save_fp8(te.convert(build()), "fp8-model")
        model = te.load_fp8("fp8-model", build())
        assert isinstance(model[0].weight, te.QuantizedTensor)
        ```
    """
    block, power_of_two = weights.scales_for(recipe)
    with reading(_folder_of(source)) as (folder, shard_path):
        tensors, notes = weights_file.read(folder, shard_path)
        if notes is None or model is None:  # another quant_method is refused before anything is built
            layout = layouts.of_folder(folder)
        if notes is not None:
            layout = layouts.of_own_file(notes.quant_method, notes.side)
        entries = layouts.paired(tensors, layout, block)
        built = transformers_config.empty_model(folder, notes.config if notes else {}) if model is None else model
        found = weights.for_model(built, entries, layout, notes, recipe, drop_static_scales)
        loading.put_weights(built, found, recipe, power_of_two, device, given=model is not None)
    if model is None:
        names.remember(built, found.rules)
    return built.to(resolve_device(device)) if model is None or device is not None else built
