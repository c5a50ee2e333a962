"""A small model of each fused family, and the kinds of batch that people train on."""

import copy

import torch
import transformers

from support.models import VOCABULARY, relative_error, small_model

_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_WINDOWS},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **_WINDOWS},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8, **_WINDOWS},
    "gemma3_text": {"query_pre_attn_scalar": 8, **_WINDOWS},
    "phi3": {"rope_parameters": _LONG, "original_max_position_embeddings": 16, "hidden_size": 64},
    "olmo2": {},
    "glm4": {},
}
ROWS, LENGTH = 3, 23  # so that the layers' tokens are rounded up


def family_model(family, device, **settings):
    """Gemma 2 runs under the one attention function that caps its scores on any machine."""
    settings = copy.deepcopy(SETTINGS[family]) | {"pad_token_id": None} | settings
    model = small_model(family, device, **settings).train()
    model.set_attn_implementation("eager" if family == "gemma2" else "sdpa")
    return model


def batch(kind, device):
    ids, columns = torch.randint(VOCABULARY, (ROWS, LENGTH)), torch.arange(LENGTH)
    real = columns < torch.tensor([[LENGTH], [14], [2]])
    if kind == "whole":
        inputs = {"labels": ids}
    elif kind == "packed":
        positions = torch.stack([columns % 9, columns, (columns + 5) % 11])
        inputs = {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100), "use_cache": False}
    elif kind == "padding-free":
        ids, positions = ids.view(1, -1), torch.arange(ROWS * LENGTH)[None] % 20
        inputs = {"position_ids": positions, "labels": ids, "use_cache": False}
    else:
        real = real.flip(1) if kind.startswith("left") else real
        labels = ids if kind.endswith("labelled") else ids.masked_fill(~real, -100)
        if kind == "left, first token ignored":
            labels = labels.masked_fill(real.cumsum(1) == 1, -100)
        inputs = {"attention_mask": real.long(), "labels": labels}
    inputs["input_ids"] = ids
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def step(model, inputs):
    """The output, and every gradient."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_step(converted, original, inputs, bound=1e-4, reference_inputs=None):
    """The loss, the gradients and the logits of real tokens. Gives both outputs."""
    (actual, gradients), (expected, wanted) = step(converted, inputs), step(original, reference_inputs or inputs)
    mask = inputs.get("attention_mask")
    real = mask.bool() if isinstance(mask, torch.Tensor) and mask.dim() == 2 else ...
    assert relative_error(actual.logits[real], expected.logits[real]) < bound
    assert relative_error(actual.loss, expected.loss) < bound
    assert gradients.keys() == wanted.keys()
    # A bias of the keys has next to no gradient, so each is measured against the largest.
    least = 1e-2 * max(each.float().norm() for each in wanted.values())
    for name, each in wanted.items():
        assert (gradients[name] - each).float().norm() < bound * max(each.float().norm(), least), name
    return actual, expected


def vision_model(name, device):
    """A vision-language model, and a padded batch in which each row has one image of four tokens."""
    text = {"vocab_size": VOCABULARY + 4, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.15}
    text |= {"bos_token_id": None, "eos_token_id": None}
    inputs, image = batch("right", device), VOCABULARY
    inputs = {key: value[:2].clone() for key, value in inputs.items()}
    inputs["input_ids"][:, 3:7] = image
    is_image = (inputs["input_ids"] == image).long()
    if name.startswith("qwen"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "hidden_size": 32, "embed_dim": 16, "out_hidden_size": 32, "intermediate_size": 16}
        vision |= {"num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
        settings = {"image_token_id": image, "video_token_id": image + 1, "vision_start_token_id": image + 2}
        inputs |= {"pixel_values": torch.randn(32, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        inputs["mm_token_type_ids"] = is_image
    else:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4}
        settings = {"image_token_index": image}
        inputs["pixel_values"] = torch.randn(2, 3, 8, 8)
        if name == "gemma3":
            text |= SETTINGS["gemma3_text"]
            settings["mm_tokens_per_image"], inputs["token_type_ids"] = 4, is_image
        else:
            settings["vision_feature_layer"] = -1
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(device).train(), {key: value.to(device) for key, value in inputs.items()}


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))
