"""Stacks of experts in files. A model holds one as a matrix of all its rows, and files have scales for each expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.pytorch._models import experts, stock
from octavo.pytorch._models.files.codes import SQUARE, Codes, grid
from octavo.pytorch._models.files.names import FileNames
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.block_weights import BLOCK
from octavo.pytorch._quantization.tensor import QuantizedTensor


def stacks_of(modules: dict[str, nn.Module]) -> dict[str, Any]:
    """The converted experts, by the keys of their weights."""
    return {
        f"{name}.{own}".lstrip("."): module
        for name, module in modules.items()
        if isinstance(module, experts.ConvertedExperts)
        for own in experts.stack_names(module)
    }


def has_whole_blocks(shape: Sequence[int]) -> bool:
    return shape[-2] % BLOCK == 0 and shape[-1] % BLOCK == 0


def codes_of(stack: QuantizedTensor) -> Codes:
    """As one matrix."""
    rows = stack.shape[0] * stack.shape[1], stack.shape[2]
    return Codes(*block_weights.unpadded(QuantizedTensor(rows, stack.dtype, stack.quantizer, stack._parts())), SQUARE)


def by_expert(rows: Codes, count: int) -> Codes:
    return Codes(rows.codes.unflatten(0, (count, -1)), rows.scales.unflatten(0, (count, -1)), SQUARE)


def held(stored: Codes, shape: Sequence[int], dtype: torch.dtype, power_of_two: bool) -> QuantizedTensor:
    """From either form."""
    rows = block_weights.padded(stored.codes.flatten(0, -2), stored.scales.flatten(0, -2), dtype, power_of_two)
    return QuantizedTensor(shape, dtype, rows.quantizer, rows._parts())


def _setting(config: Any, *names: str) -> Any:
    return next((getattr(config, name) for name in names if hasattr(config, name)), None)


def _suits_transformers(name: str, module: Any) -> bool:
    """Its FP8 experts take their sizes and their gate from the configuration."""
    config = module.config
    if not name.endswith(".experts") or module.has_bias or module.is_transposed or not module.has_gate:
        return False
    if stock.gate_of(module, module._original) != "default" or not isinstance(module.act_fn, nn.Module):
        return False
    count, hidden = _setting(config, "num_local_experts", "num_experts"), _setting(config, "hidden_size")
    is_plain = _setting(config, "swiglu_limit") is None and _setting(config, "swiglu_alpha") is None
    return (
        is_plain
        and _setting(config, "hidden_activation", "hidden_act") is not None
        and module.down_proj.shape == (count, hidden, _setting(config, "moe_intermediate_size", "intermediate_size"))
    )


def in_files(key: str, stack: Codes, names: FileNames) -> dict[str, Codes]:
    """The tensors that the rules of `save_pretrained` make of a stack that has scales for each expert."""
    if key in names.renamed:
        return {names.renamed[key]: stack}
    # Some releases drop every axis of size 1.
    scales = names.rearrange({key: stack.scales.repeat_interleave(2, 1).repeat_interleave(2, 2)})
    matrices = names.rearrange({key: stack.codes})
    return {name: Codes(matrix, scales[name][::2, ::2], SQUARE) for name, matrix in matrices.items()}


def _keeps_blocks(key: str, shape: Sequence[int], names: FileNames) -> bool:
    """Whether those rules at most split the stack into matrices of whole blocks."""
    if key in names.renamed or [key] not in names.groups:
        return key in names.renamed
    values, scales = (torch.empty(each, device="meta") for each in (shape, grid(shape, SQUARE)))
    matrices = names.rearrange({key: values}).values()
    if not all(each.shape[1:] == (shape[2],) and has_whole_blocks(each.shape) for each in matrices):
        return False
    parts = in_files(key, Codes(values, scales, SQUARE), names).values()
    return all(list(part.scales.shape) == grid(part.shape, SQUARE) for part in parts)


def as_codes(stacks: dict[str, Any], state: dict[str, Tensor], names: FileNames, for_transformers: bool) -> list[str]:
    """The keys of those that files can hold as codes. Transformers takes both stacks of a module so, or neither."""
    fitting = [key for key in stacks if has_whole_blocks(state[key].shape)]
    if not for_transformers:
        return fitting
    fitting = [key for key in fitting if _keeps_blocks(key, state[key].shape, names)]
    return [
        key
        for key in fitting
        if [stacks[other] for other in fitting].count(stacks[key]) == 2
        and _suits_transformers(key.rpartition(".")[0], stacks[key])
    ]
