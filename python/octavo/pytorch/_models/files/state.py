"""A model's modules and tensors, under the names that they have without wrappers."""

from torch import Tensor, nn

from octavo.pytorch import _torch
from octavo.pytorch._layers.module import Module
from octavo.pytorch._models.files import static
from octavo.pytorch._models.files.codes import layer_of

# What torch.compile and the checkpoint wrapper add to the names of modules.
WRAPPERS = (_torch.COMPILED_CHILD, _torch.CHECKPOINTED_CHILD)
EXTRA_STATE = "_extra_state"


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Each wrapper yields to what it wraps."""
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def state_of(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Without the scaling state of Octavo's layers, which the recipes of FP8 weights do not have, and static scales."""
    state = {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items() if value is not None}
    scales = static.of_model(modules)
    return {
        key: value
        for key, value in state.items()
        if not (key.endswith(EXTRA_STATE) and isinstance(modules.get(layer_of(key)), Module)) and key not in scales
    }


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__
