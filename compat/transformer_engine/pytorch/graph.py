"""CUDA graphs."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import octavo.pytorch as _octavo
from octavo.pytorch._shim import Module, SelfReplaying

__all__ = ["make_graphed_callables", "restore_fp8_tensors", "save_fp8_tensors", "set_capture_end", "set_capture_start"]


def _is_megatrons(module: object) -> bool:
    return isinstance(module, nn.Module) and any(hasattr(part, "_te_cuda_graph_capture") for part in module.modules())


class _MegatronGraph:
    """Takes the keywords with which a layer of Megatron-Core replays, which are more than it captured with."""

    def __init__(self, graph: Any, sample: dict[str, Any]) -> None:
        self._graph, self.reset = graph, graph.reset
        self._shapes = {name: getattr(value, "shape", None) for name, value in sample.items()}

    def __call__(self, *args: Any, is_first_microbatch: bool | None = None, **kwargs: Any) -> Any:
        """Megatron-Core clears `main_grad` itself, and outside its schedules calls every microbatch the first."""
        kwargs = {name: value for name, value in kwargs.items() if value is not None or name in self._shapes}
        mask, shape = kwargs.get("attention_mask"), self._shapes.get("attention_mask")
        if isinstance(mask, Tensor) and shape is not None and mask.shape == (1, *shape[1:]):
            kwargs["attention_mask"] = mask.expand(shape)
        return self._graph(*args, **kwargs)


@functools.wraps(_octavo.make_graphed_callables)
def make_graphed_callables(modules: Any, sample_args: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("_order") is None or not isinstance(modules, tuple | list) or not any(map(_is_megatrons, modules)):
        return _octavo.make_graphed_callables(modules, sample_args, *arguments, **keywords)
    if any(getattr(module, "offload_module_in_cuda_graph", False) for module in modules):
        raise NotImplementedError("make_graphed_callables: offload_modules must lie outside Megatron-Core's graphs")
    graphs = _octavo.make_graphed_callables(tuple(map(SelfReplaying, modules)), sample_args, *arguments, **keywords)
    samples = keywords.get("sample_kwargs") or [{}] * len(graphs)
    return tuple(_MegatronGraph(graph, sample) for graph, sample in zip(graphs, samples, strict=True))


def _scaling_states(modules: Iterable[nn.Module]) -> list[Any]:
    parts = (part for module in modules for part in module.modules() if isinstance(part, Module))
    return [state for part in parts for state in part._scaling]


def save_fp8_tensors(modules: Iterable[nn.Module], recipe: object = None) -> list[Any]:
    """Copies of the delayed scales and amax histories. Each knows its own length, so `recipe` is not needed."""
    return [
        (None if state.tensor is None else state.tensor.clone(), state.targets) for state in _scaling_states(modules)
    ]


def restore_fp8_tensors(modules: Iterable[nn.Module], fp8_tensors: Sequence[Any]) -> None:
    """Undoes a warm-up, in place, since a graph that was captured meanwhile points at the states."""
    states = _scaling_states(modules)
    if len(states) != len(fp8_tensors):
        raise ValueError(f"restore_fp8_tensors: the modules have {len(states)} states, got {len(fp8_tensors)}")
    for state, (tensor, targets) in zip(states, fp8_tensors, strict=True):
        if tensor is not None:
            state.load(tensor.clone(), targets)
        elif state.tensor is not None:
            state.load(torch.zeros_like(state.tensor), state.targets)  # which stands for no history


def set_capture_start() -> NoReturn:
    """Megatron-Core imports it for any graph, but calls it only for its own, which update the scales from outside."""
    raise NotImplementedError(
        "Octavo's layers are captured by make_graphed_callables; "
        'use Megatron-Core with cuda_graph_impl="transformer_engine"'
    )


set_capture_end = set_capture_start
