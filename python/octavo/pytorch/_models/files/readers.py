"""Which weights Transformers and the servers can take as codes, and the `quantization_config` that tells them.

Under the method "fp8" Transformers' loader, on a GPU, makes an FP8 layer of each `nn.Linear` and of each module named
`experts`, unless `modules_to_not_convert` matches its name. It casts every other tensor to the model's dtype, with no
regard to scales.
"""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from octavo.pytorch._models import static_scales
from octavo.pytorch._models.files import codes, layouts
from octavo.pytorch._models.files.codes import ROW, SQUARE, Block, layer_of, weight_key
from octavo.pytorch._models.files.names import FileNames
from octavo.pytorch._models.files.transformers_config import is_kept_in_fp32, tied_keys

# The servers' fast kernels need blocks of 128. Up to this share of the weights is stored decoded to keep those.
_MOST_DECODED = 0.2
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_STATIC = _FP8 | {"strategy": "tensor", "dynamic": False}


def _scheme(block: Block, is_static: bool, side: int) -> dict[str, Any]:
    """As compressed-tensors' presets FP8_DYNAMIC and FP8_BLOCK, or with the inputs of its preset FP8."""
    weights: dict[str, Any] = {"strategy": "block", "block_structure": [side, side]}
    inputs: dict[str, Any] = {"strategy": "group", "group_size": side}
    if block == ROW:
        weights, inputs = {"strategy": "channel"}, {"strategy": "token"}
    return {
        "format": "float-quantized",
        "weights": _FP8 | weights | {"dynamic": False},
        "input_activations": _STATIC if is_static else _FP8 | inputs | {"dynamic": True},
    }


class Readers:
    def __init__(self, model: nn.Module, modules: dict[str, nn.Module], names: FileNames, quant_method: str) -> None:
        self._model, self._modules, self._names = model, modules, names
        self._is_fine_grained = quant_method == layouts.FP8

    def _spellings(self, name: str) -> list[str]:
        """The model's, the bare model's, as which the files of one with a head also load, and the files'."""
        bare = name.removeprefix(f"{getattr(self._model, 'base_model_prefix', '')}.")
        return list(dict.fromkeys([name, bare, self._names.layers.get(name, name)]))

    def _skipped(self, in_fp8: Collection[str], experts_in_fp8: Collection[str] = ()) -> list[str]:
        patterns = []
        for name, module in self._modules.items():
            if isinstance(module, nn.Linear) and weight_key(name) not in in_fp8:
                patterns += self._spellings(name)
            elif name.endswith(".experts") and name not in experts_in_fp8:
                has_layers = any(key.startswith(name + ".") for key in in_fp8)  # which a bare name would match too
                patterns += [spelling + "$" * has_layers for spelling in self._spellings(name)]
        return patterns

    def _ignored(self, in_fp8: Collection[str]) -> list[str]:
        """To the servers a router is a linear layer, and so is each matrix of a stack of experts."""
        patterns = []
        for name, module in self._modules.items():
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and weight.dim() == 2 and weight_key(name) not in in_fp8:
                patterns += self._spellings(name)
            elif name.endswith(".experts") and not any(key.startswith(name + ".") for key in in_fp8):
                patterns += [rf"re:{re.escape(spelling)}(\..*)?$" for spelling in self._spellings(name)]
        return patterns

    def _is_linear(self, key: str) -> bool:
        return isinstance(self._modules[layer_of(key)], nn.Linear)

    def take_as_codes(self, blocks: dict[str, Block], state: dict[str, Tensor]) -> list[str]:
        """Of these weights, those that they would not misread as codes and scales."""
        tied = {*tied_keys(self._model), *tied_keys(self._model).values()}
        keys = [
            key
            for key in blocks
            if not (codes.is_ragged(state[key].shape) or is_kept_in_fp32(self._model, key) or key in tied)
            and key in self._names.renamed  # a rule that rearranges a weight would not do so to its scales
            and (self._is_fine_grained or self._is_linear(key))
        ]
        uneven = {key for key in keys if blocks[key] == SQUARE and codes.common_side([state[key].shape]) < SQUARE[0]}
        if sum(state[key].numel() for key in uneven) <= _MOST_DECODED * sum(state[key].numel() for key in keys):
            keys = [key for key in keys if key not in uneven]
        if not self._is_fine_grained and not keys:
            raise ValueError(
                f"save_fp8: {layouts.COMPRESSED_TENSORS} can hold none of the model's weights in FP8, since it takes "
                f"only an nn.Linear whose sizes are multiples of 16; pass quant_method={layouts.FP8!r}"
            )
        while self._is_fine_grained:
            # A pattern also matches the names that end with it and, in some releases, all that begin with it.
            patterns = tuple(self._skipped(set(keys)))
            matched = {
                key
                for key in keys
                for name in self._spellings(layer_of(key))
                if name.startswith(patterns) or name.endswith(patterns)
            }
            if not matched:
                break
            keys = [key for key in keys if key not in matched]
        return keys

    def quantization_config(
        self, in_fp8: dict[str, Block], stacks: Collection[str], side: int, has_cache_scales: bool
    ) -> dict[str, Any]:
        if self._is_fine_grained:
            # Transformers has no FP8 form of GPT-2's Conv1D, but it decodes any weight while loading if it is told to.
            return {
                "quant_method": layouts.FP8,
                "activation_scheme": "dynamic",
                "weight_block_size": [side, side],
                "modules_to_not_convert": self._skipped(in_fp8, set(map(layer_of, stacks))),
            } | ({} if all(map(self._is_linear, in_fp8)) else {"dequantize": True})
        kind_of = {
            key: (block, static_scales.INPUT in static_scales.of(self._modules[layer_of(key)]))
            for key, block in in_fp8.items()
        }
        kinds, groups = sorted(set(kind_of.values())), dict[str, Any]()
        for kind in kinds:
            layers = [name for key in in_fp8 if kind_of[key] == kind for name in self._spellings(layer_of(key))]
            groups[f"group_{len(groups)}"] = {"targets": layers if kinds[1:] else ["Linear"]} | _scheme(*kind, side)
        return {
            "quant_method": layouts.COMPRESSED_TENSORS,
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self._ignored(in_fp8),
        } | ({"kv_cache_scheme": _STATIC} if has_cache_scales else {})
