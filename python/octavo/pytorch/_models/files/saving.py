"""Takes the weights out of a converted model, one at a time, and writes them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from octavo import _checks
from octavo.pytorch._models.converted import Converted, ConvertedLinear
from octavo.pytorch._models.files import (
    codes,
    layouts,
    names,
    ranks,
    readers,
    stacks,
    static,
    transformers_config,
    weights_file,
)
from octavo.pytorch._models.files.codes import NVFP4, ROW, SQUARE, Block, Codes, weight_key
from octavo.pytorch._models.files.folder import writing
from octavo.pytorch._models.files.state import is_norm, modules_of, state_of
from octavo.pytorch._models.sharded import frozen
from octavo.pytorch._quantization import block_weights
from octavo.pytorch._quantization.tensor import QuantizedTensor
from octavo.recipe import Float8BlockScaling, Float8RowScaling

_MOST_NOTED_SCALES = 1 << 21  # of experts, since a header of safetensors may have 100 MB


def _linears(model: nn.Module, modules: dict[str, nn.Module], state: dict[str, Tensor]) -> dict[str, ConvertedLinear]:
    """By the keys of the weights that are to be quantized. Raises if the model cannot be saved."""
    adapted = any(name.endswith(".base_layer") for name in modules) or type(model).__module__.startswith("peft.")
    _checks.require(not adapted, "save_fp8", "the model's adapters", "merged first", type(model).__name__)
    for key, value in state.items():
        _checks.require(isinstance(value, Tensor), "save_fp8", key, "a tensor", type(value).__name__)
        if value.is_meta:
            raise ValueError(f"save_fp8: {key} is offloaded or has no data; load the state dict into a plain model")
    linears = {weight_key(name): module for name, module in modules.items() if isinstance(module, ConvertedLinear)}
    computed = [key for key in (*linears, *stacks.stacks_of(modules)) if key not in state]
    if transformers_config.has_config(model) and computed:
        raise ValueError(f"save_fp8: {computed[0]} is pruned or parametrized; make that permanent first")
    plain = {id(value) for key, value in state.items() if key not in linears}
    linears = {key: linear for key, linear in linears.items() if key in state and id(state[key]) not in plain}
    is_converted = bool(linears or stacks.stacks_of(modules))
    _checks.require(is_converted, "save_fp8", "model", "one that convert() has converted", type(model).__name__)
    return linears


def _repeats(model: nn.Module, state: dict[str, Tensor]) -> set[str]:
    """The keys that a loader finds by their ties."""
    if transformers_config.has_config(model):  # a model that is built from it has only the ties that it declares
        tied = transformers_config.tied_keys(model)
        return {key for key, value in state.items() if state.get(tied.get(key, "")) is value}
    first: dict[int, str] = {}
    return {key for key, value in state.items() if first.setdefault(id(value), key) != key}


def _block(key: str, linear: ConvertedLinear, weight: Tensor, quant_method: str | None) -> Block:
    """Codes stay as they are. Values get the scales that they ran with, if the format has those."""
    if isinstance(weight, QuantizedTensor):
        block = codes.block_of(block_weights.transposed(weight) if weight.rowwise is None else weight)
        kind = type(weight.quantizer).__name__
    elif linear._file_scales is not None and not weight.requires_grad:  # it was decoded, as by sharding
        block = linear._file_scales[0]
        kind = "NVFP4Quantizer" if block == NVFP4 else "Float8RowQuantizer"
    else:
        by_rows = quant_method == layouts.COMPRESSED_TENSORS and isinstance(linear._recipe, Float8RowScaling)
        return ROW if by_rows and not (linear._transposed or frozen.is_kept(weight)) else SQUARE
    if block is None or block == NVFP4 or (block == ROW and quant_method == layouts.FP8):
        other = "" if block != ROW else f"pass quant_method={layouts.COMPRESSED_TENSORS!r}, or "
        raise ValueError(
            f"save_fp8: the format cannot hold {key}, which has the codes of {kind}; "
            f"{other}unconvert and convert the model, so that its weights are rounded again"
        )
    return block


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


class Save:
    """All that can be decided from shapes is decided when it is made, and so alike on all ranks."""

    def __init__(self, model: nn.Module, quant_method: str | None) -> None:
        modules = modules_of(model)
        model = modules[""]  # without its wrappers
        state = state_of(model, modules)
        self._linears = _linears(model, modules, state)
        self._blocks = {key: _block(key, linear, state[key], quant_method) for key, linear in self._linears.items()}
        quant_method = quant_method or (layouts.COMPRESSED_TENSORS if ROW in self._blocks.values() else layouts.FP8)
        repeats = {key: state.pop(key) for key in sorted(_repeats(model, state) - self._linears.keys())}
        self._model, self._state, self._names = model, state, names.to_files(model, state, repeats)

        self._readers, self._in_fp8 = None, self._blocks
        if transformers_config.has_config(model):
            self._readers = readers.Readers(model, modules, self._names, quant_method)
            self._in_fp8 = {key: self._blocks[key] for key in self._readers.take_as_codes(self._blocks, state)}
        side = codes.common_side(state[key].shape for key, block in self._in_fp8.items() if block == SQUARE)
        norms = [name for name, module in modules.items() if is_norm(module) and not isinstance(module, Converted)]
        self._stacks = {key: module for key, module in stacks.stacks_of(modules).items() if key in state}
        self._coded_stacks = []
        if quant_method == layouts.FP8 and side == SQUARE[0]:
            self._coded_stacks = stacks.as_codes(self._stacks, state, self._names, self._readers is not None)
        decoded = sum(state[key].numel() for key in self._stacks if key not in self._coded_stacks)
        # The others are stored decoded, unless a recipe with scales for rows would refuse their blocks.
        self._notes_stacks = decoded <= _MOST_NOTED_SCALES * SQUARE[0] * SQUARE[1] and ROW not in self._blocks.values()
        dtypes = {key: state[key].dtype for key in (*self._linears, *self._stacks)}
        self._notes = weights_file.Notes(quant_method, side, self._names.is_renamed, norms, dtypes)
        self._notes.static_scales = scales = static.of_model(modules)
        self._input_scales, self._cache_scales = dict[str, Tensor](), dict[str, Tensor]()  # for other loaders
        if self._readers is not None and quant_method == layouts.COMPRESSED_TENSORS:
            self._input_scales = static.inputs_in_files(scales, self._names.renamed, self._in_fp8)
            self._cache_scales = static.cache_in_files(modules, scales, self._names.renamed)

    def _codes(self, key: str, weight: Tensor) -> Codes:
        linear = self._linears[key]
        matrix, recipe = linear._oriented(weight), linear._recipe
        if not isinstance(matrix, QuantizedTensor):
            _checks.require(bool(matrix.isfinite().all()), "save_fp8", key, "finite", "NaN or infinity")
            if linear._file_scales is not None and linear._file_scales[0] == self._blocks[key]:
                values = weight.detach().cpu()
                found = codes.recovered(values, linear._file_scales[1].cpu(), self._blocks[key])
                if torch.equal(found.decode(values.dtype), values):
                    return found
            kind = Float8RowScaling if self._blocks[key] == ROW else Float8BlockScaling
            power_of_two = isinstance(recipe, kind) and recipe.fp8_quant_fwd_weight.power_2_scale
            if self._blocks[key] == ROW:
                matrix = block_weights.row_quantizer(power_of_two)(matrix.detach())
            else:
                matrix = block_weights.quantize(matrix, power_of_two)
        found = codes.codes_of(matrix).to("cpu")
        _checks.require(bool(found.scales.isfinite().all()), "save_fp8", key, "finite", "NaN or infinity")
        return found.transposed() if linear._transposed else found

    def _stack_codes(self, key: str, stack: Tensor) -> Codes:
        if not (isinstance(stack, QuantizedTensor) and block_weights.is_stored(stack)):
            recipe = self._stacks[key]._recipe
            power_of_two = isinstance(recipe, Float8BlockScaling) and recipe.fp8_quant_fwd_weight.power_2_scale
            _checks.require(bool(stack.isfinite().all()), "save_fp8", key, "finite", "NaN or infinity")
            stack = block_weights.quantize(stack, power_of_two)
        found = stacks.codes_of(stack).to("cpu")
        _checks.require(bool(found.scales.isfinite().all()), "save_fp8", key, "finite", "NaN or infinity")
        return found

    def _stack_parts(self, key: str, stack: Tensor) -> Iterator[dict[str, Tensor]]:
        found = stacks.by_expert(self._stack_codes(key, stack), len(stack))
        for name, part in stacks.in_files(key, found, self._names).items():
            yield {name: _copy(part.codes), name + layouts.SUFFIXES[layouts.FP8]: _copy(part.scales)}

    def _values(self, key: str, value: Tensor) -> Tensor:
        if key in self._stacks and self._notes_stacks:
            found = self._stack_codes(key, value)
            self._notes.decoded_scales[key] = found.scales.tolist()
            return codes.recoverable_values(found, value.dtype).view(value.shape)
        if key not in self._linears:
            return value.dequantize() if isinstance(value, QuantizedTensor) else value.detach()
        found = self._codes(key, value)
        self._notes.decoded_scales[key] = found.scales.tolist()
        return codes.recoverable_values(found, value.dtype)

    def _parts(self, fetch: ranks.Fetch) -> Iterator[dict[str, Tensor]]:
        """In the model's order, in which it is loaded too."""
        groups, side = {group[0]: group for group in self._names.groups}, self._notes.side
        for key in self._state:
            if key in self._in_fp8:
                name, found = self._names.renamed[key], self._codes(key, fetch(key))
                scales = found.scales_by((side, side)) if found.block == SQUARE else found.scales
                yield {name: _copy(found.codes), name + layouts.SUFFIXES[self._notes.quant_method]: _copy(scales)}
            elif key in self._coded_stacks:
                yield from self._stack_parts(key, fetch(key))
            elif key in self._names.renamed:
                yield {self._names.renamed[key]: _copy(self._values(key, fetch(key)))}
            elif key in groups:
                results = self._names.rearrange({each: self._values(each, fetch(each)).cpu() for each in groups[key]})
                for name in list(results):
                    yield {name: _copy(results.pop(name))}
        if self._input_scales or self._cache_scales:
            yield self._input_scales | self._cache_scales

    def write(self, folder: Path, max_shard_bytes: int) -> None:
        def work(fetch: ranks.Fetch) -> None:
            notes = self._notes
            with writing(folder) as staged:
                if self._readers is not None:
                    quantization = self._readers.quantization_config(
                        self._in_fp8, self._coded_stacks, notes.side, bool(self._cache_scales)
                    )
                    transformers_config.write(staged, self._model, quantization, next(iter(notes.dtypes.values())))
                    notes.config = weights_file.read_json(staged / weights_file.CONFIG)
                weights_file.write(staged, self._parts(fetch), notes, max_shard_bytes)

        ranks.on_first(self._state, work)
