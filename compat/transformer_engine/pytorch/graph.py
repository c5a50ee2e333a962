"""CUDA graphs."""

import functools
from typing import Any, NoReturn

from torch import Tensor, nn

import octavo.pytorch as _octavo
from octavo.pytorch._shim import SelfReplaying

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
    graphs = _octavo.make_graphed_callables(tuple(map(SelfReplaying, modules)), sample_args, *arguments, **keywords)
    samples = keywords.get("sample_kwargs") or [{}] * len(graphs)
    return tuple(_MegatronGraph(graph, sample) for graph, sample in zip(graphs, samples, strict=True))


def _refuse_own_graphs(*arguments: Any, **keywords: Any) -> NoReturn:
    """Megatron-Core imports these for any graph, but calls them only for its own, which manage scales from outside."""
    raise NotImplementedError(
        "Octavo's layers are captured by make_graphed_callables; "
        'use Megatron-Core with cuda_graph_impl="transformer_engine"'
    )


save_fp8_tensors = restore_fp8_tensors = set_capture_start = set_capture_end = _refuse_own_graphs
