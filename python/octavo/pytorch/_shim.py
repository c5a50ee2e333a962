"""Level 6: what the `transformer_engine` shim may use beyond the public names."""

from octavo.pytorch._distributed.flat_shards import cast_master_weights, post_all_gather_processing, replace_raw_data
from octavo.pytorch._layers.composite import Composite
from octavo.pytorch._layers.module import Module
from octavo.pytorch._quantization.autocast import local as autocast_state
from octavo.pytorch._quantization.flat_range import FlatRange, allow_steps, is_in_flat_buffer
from octavo.pytorch._quantization.recompute import enclosing_checkpoints, is_recomputing
from octavo.pytorch._quantization.weights import local as model_init_state
from octavo.pytorch._torch import storage_at
from octavo.pytorch._training.captured_module import SelfReplaying
from octavo.pytorch._training.offload import Offloader

__all__ = [
    "Composite",
    "FlatRange",
    "Module",
    "Offloader",
    "SelfReplaying",
    "allow_steps",
    "autocast_state",
    "cast_master_weights",
    "enclosing_checkpoints",
    "is_in_flat_buffer",
    "is_recomputing",
    "model_init_state",
    "post_all_gather_processing",
    "replace_raw_data",
    "storage_at",
]
