"""What a distributed optimizer needs in order to all-gather stored weights as their codes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octavo.pytorch import QuantizedTensor
from octavo.pytorch._shim import cast_master_weights, post_all_gather_processing, replace_raw_data

__all__ = ["cast_master_weights_to_fp8", "post_all_gather_processing", "replace_raw_data"]


def cast_master_weights_to_fp8(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[Tensor] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """A stored weight has no second copy to derive after the all-gather, so the last argument changes nothing."""
    owner = "cast_master_weights_to_fp8"
    if fsdp_shard_model_weights is not None:
        raise NotImplementedError(f"{owner}: fsdp_shard_model_weights is not supported; use the distributed optimizer")
    cast_master_weights(owner, model_weights, master_weights, start_offsets, group)
