"""Models as compressed-tensors writes them, and a decoding of its files and ModelOpt's."""

import pytest
import torch
import transformers
from torch import nn

from support.fp8_files import decoded, tensors_in
from support.models import small_model

STRATEGIES = {"tensor": {}, "channel": {}, "block": {"block_structure": [128, 128]}}
FP8 = {"num_bits": 8, "type": "float"}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def compress(folder, strategies, inputs=None, **settings):
    """By the package, as llm-compressor drives it. `strategies` has one for each target."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors import quantization

    model = small_model("llama", "cpu", **SIZES)
    groups = {
        target: {
            "targets": [target],
            "weights": FP8 | {"strategy": name} | STRATEGIES[name],
            "input_activations": inputs,
        }
        for target, name in strategies.items()
    }
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings)
    quantization.apply_quantization_config(model, config)
    for key, value in model.named_parameters():
        if key.endswith("_scale"):
            nn.init.uniform_(value, 0.002, 0.004)
        elif key.endswith("_zero_point"):
            nn.init.zeros_(value)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def in_whole_blocks(codes, scales):
    return decoded(codes, scales, [size // count for size, count in zip(codes.shape, scales.shape, strict=True)])


def reference_of(folder):
    """A plain model with the values that the folder's codes stand for."""
    tensors, config = tensors_in(folder), transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, weight in model.named_parameters():
        value, scales = tensors[key], tensors.get(key + "_scale")
        if value.dtype == torch.uint8:
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            nibbles = torch.stack([value & 15, value >> 4], -1).flatten(1).long()
            value = decoded(torch.cat([magnitudes, -magnitudes])[nibbles], scales, (1, 16)) * tensors[key + "_scale_2"]
        elif scales is not None:
            value = in_whole_blocks(value, scales.reshape(len(scales) if scales.dim() else 1, -1))
        weight.data.copy_(value)
    return model
