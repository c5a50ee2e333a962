"""Refuses the settings with which Megatron-Core would build another model from operations than from its layers."""

import sys
import traceback
from typing import Any

from torch import nn


def _builder(layer: nn.Module) -> Any:
    """The module whose constructor is making this layer. The operations that it will make tell nothing of it."""
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each for each in selves if isinstance(each, nn.Module) and each is not layer), None)


def _check_glu(owner: str, config: Any, are_fused_experts: bool) -> None:
    """It passes the operations no offset, and a limit only for the experts' quick GELU, which always has one."""
    offset, limit = config.glu_linear_offset, config.activation_func_clamp_value
    if are_fused_experts and getattr(config.activation_func, "__name__", "") == "quick_gelu":
        fits, expected = offset == 1 and limit is not None, "1 and a number"
    else:
        fits, expected = offset == 0 and limit is None, "0 and None"
    if not fits:
        raise NotImplementedError(
            f"{owner}: Megatron-Core's operations would ignore glu_linear_offset or activation_func_clamp_value. "
            f"They must be {expected}, got {offset} and {limit}; or turn its op fuser and use_te_activation_func off"
        )


def check_fusion(layer: nn.Module) -> None:
    """For a layer that is being built."""
    if not any(kind.__module__.startswith("megatron.") for kind in type(layer).__mro__):
        return
    builder = _builder(layer)
    kinds = {kind.__name__ for kind in type(builder).__mro__ if kind.__module__.startswith("megatron.")}
    if not kinds & {"MLP", "TEGroupedMLP"}:
        return
    owner, config = type(builder).__name__, builder.config
    if "TEFusedMLPWithGroupedLinear" in kinds and config.tensor_model_parallel_size == 1:
        raise NotImplementedError(
            f"{owner}: use_grouped_gemm_for_dense_mlp would read the rows of linear_fc1 as interleaved, and "
            "Megatron-Core's checkpoints are not; turn it off. Weights that were trained with it need "
            "deinterleave_glu_tensor(weight, 32)"
        )
    is_fused_mlp = bool(kinds & {"TEFusedMLP", "FusedSharedExpertMLP"})
    if is_fused_mlp and getattr(config, "activation_func_tanh_clamp_scale", None) is not None:
        raise NotImplementedError(f"{owner}: Megatron-Core's operations would ignore activation_func_tanh_clamp_scale")
    are_fused_experts = hasattr(builder, "_make_fused_ops") and config.use_transformer_engine_op_fuser
    if config.gated_linear_unit and (is_fused_mlp or are_fused_experts or config.use_te_activation_func):
        _check_glu(owner, config, are_fused_experts)
