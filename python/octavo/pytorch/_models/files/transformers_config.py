"""The configuration of a Transformers model: what tells its loader how to read the weights, and what builds a model.

On a GPU that loader makes an FP8 layer of each `nn.Linear` and of each module named `experts`, unless
`modules_to_not_convert` matches its name. It casts every other tensor to the model's dtype, with no regard to scales.
"""

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from octavo import _checks
from octavo.pytorch._models.files import blocks
from octavo.pytorch._models.files.weights_file import CONFIG, GENERATION_CONFIG, Weights, read_json

_VERIFY = "octavo_verify"
# People and tools often edit these, and they say how a model is used and not what its weights mean.
_FREE_TO_EDIT = (
    "_token_id",
    "use_cache",
    "max_position_embeddings",
    "dropout",
    "pdrop",
    "id2label",
    "label2id",
    "name_or_path",
    "transformers_version",
    "quantization_config",
)


def has_config(model: nn.Module) -> bool:
    return hasattr(getattr(model, "config", None), "save_pretrained")


def tied_keys(model: nn.Module) -> dict[str, str]:
    """For each key that a file may leave out, the key that the loader takes in its place."""
    return getattr(model, "all_tied_weights_keys", {})


def is_kept_in_fp32(model: nn.Module, key: str) -> bool:
    lists = (getattr(model, name, None) or () for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return any(re.search(pattern.replace("*", ".*"), key) for patterns in lists for pattern in patterns)


def _spellings(model: nn.Module, name: str) -> list[str]:
    """The files of a model with a head also load as the bare model, whose names lack the prefix."""
    return list(dict.fromkeys([name, name.removeprefix(f"{getattr(model, 'base_model_prefix', '')}.")]))


def _skipped(model: nn.Module, modules: dict[str, nn.Module], in_fp8: Collection[str]) -> list[str]:
    patterns = []
    for name, module in modules.items():
        if isinstance(module, nn.Linear) and blocks.weight_key(name) not in in_fp8:
            patterns += _spellings(model, name)
        elif name.endswith(".experts"):
            has_layers = any(key.startswith(name + ".") for key in in_fp8)  # which a bare name would match too
            patterns += [spelling + "$" * has_layers for spelling in _spellings(model, name)]
    return patterns


def must_be_decoded(model: nn.Module, modules: dict[str, nn.Module], weights: Weights) -> set[str]:
    """The FP8 weights that Transformers would misread as codes and scales."""
    tied = {*tied_keys(model), *tied_keys(model).values()}
    in_fp8 = {
        key
        for key in weights.scales
        if not (blocks.is_ragged(weights.tensors[key].shape) or is_kept_in_fp32(model, key) or key in tied)
    }
    while True:
        # A pattern also matches the names that end with it and, in some releases, all that begin with it.
        patterns = tuple(_skipped(model, modules, in_fp8))
        matched = {
            key
            for key in in_fp8
            for name in _spellings(model, blocks.layer_of(key))
            if name.startswith(patterns) or name.endswith(patterns)
        }
        if not matched:
            return weights.scales.keys() - in_fp8
        in_fp8 -= matched


def write(
    folder: Path, model: Any, modules: dict[str, nn.Module], in_fp8: Collection[str], side: int, dtype: torch.dtype
) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [side, side],
        "modules_to_not_convert": _skipped(model, modules, in_fp8),
        _VERIFY: True,
    }
    # Transformers has no FP8 form of GPT-2's Conv1D, but it decodes any weight while loading if it is told to.
    if not all(isinstance(modules[blocks.layer_of(key)], nn.Linear) for key in in_fp8):
        config.quantization_config["dequantize"] = True
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.save_pretrained(folder)


def _parsed(values: dict[str, Any]) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as copies:  # Transformers reads only UTF-8 without a byte order mark
        Path(copies, CONFIG).write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(copies, trust_remote_code=False)


def _verify(path: Path, found: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in [key for key in saved if key in found and not str(key).endswith(_FREE_TO_EDIT)]:
        now, then = found[key], saved[key]
        if isinstance(now, dict) and isinstance(then, dict) and key.endswith("_config"):
            _verify(path, now, then)
        # Damage adds no entries, as turning on YaRN in `rope_parameters` does.
        elif now != then and not (isinstance(now, dict) and isinstance(then, dict) and len(now) > len(then)):
            raise ValueError(
                f"load_fp8: {path} is damaged or edited: {key} is {now!r}, and the weights were saved with {then!r}. "
                f"Restore that, or set {_VERIFY} to false there if the change is meant."
            )


def _verified_config(path: Path, saved: dict[str, Any]) -> Any:
    """By what it means to the installed Transformers, whose releases rename, drop and add entries."""
    found = read_json(path)
    config = _parsed(found)
    if saved and (found.get("quantization_config") or {}).get(_VERIFY):
        _verify(path, config.to_dict(), _parsed(saved).to_dict())
    return config


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers, which files leave out, stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def empty_model(folder: Path, saved_config: dict[str, Any]) -> nn.Module:
    import transformers

    if not (folder / CONFIG).exists():
        raise FileNotFoundError(f"load_fp8: {folder} has no {CONFIG} that says what to build, so pass a model")
    config = _verified_config(folder / CONFIG, saved_config)
    config.name_or_path = str(folder)
    vars(config).pop("quantization_config", None)
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    expected = "a class of Transformers, unless you pass a model"
    _checks.require(kind is not None, "load_fp8", "architectures", expected, config.architectures)
    with _parameters_on_meta():
        model: Any = kind._from_config(config, dtype=config.dtype or torch.bfloat16)
    if (folder / GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
    result: nn.Module = model.eval()
    return result


def computed_buffers(model: Any, stored: Collection[str]) -> dict[str, torch.Tensor]:
    """Values for those that no file holds, such as RoPE's frequencies, if the model was built on the meta device."""
    empty = [key for key, buffer in model.named_buffers(remove_duplicate=False) if buffer.is_meta and key not in stored]
    if not empty or not hasattr(type(model), "_from_config"):
        return {}
    with torch.device("cpu"), _parameters_on_meta():
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    return {key: twin.get_buffer(key) for key in empty}
