"""Small models of Transformers with experts."""

import copy

import torch

from support.models import small_model

_GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_GROUPED |= {"moe_intermediate_size": 24, "first_k_dense_replace": 1, "num_hidden_layers": 3}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
SETTINGS = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "glm4_moe": _GROUPED | {"use_qk_norm": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "deepseek_v3": _GROUPED | _LATENT | {"num_key_value_heads": 4, "head_dim": 8},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}
FUSED = ["qwen3_moe", "mixtral", "glm4_moe", "gpt_oss"]
# Sizes at which each expert's weights are whole blocks of 128.
WHOLE_BLOCKS = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128}


def mixture(family, device, **settings):
    """gpt-oss's clamp and the correction of the routers' scores get values that matter."""
    model = small_model(family, device, **copy.deepcopy(SETTINGS[family]) | {"pad_token_id": None} | settings)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias += 0.2 * torch.randn(module.num_experts).to(device)
        if hasattr(module, "limit"):
            module.limit = 1.0
    return model.train()
