"""What the docstrings of several operations share."""

from collections.abc import Callable
from typing import TypeVar

_Method = TypeVar("_Method")

ARGUMENTS = """
device: Where the parameters are made: by default as an enclosing `torch.device` says, else on CUDA if there is one. On
    the meta device, assign parameters or call `reset_parameters()` before the first call.
dtype: The parameters' dtype: `float32`, `float16` or `bfloat16`. By default PyTorch's.
in_features: The size of the input's last axis, over all ranks.
out_features: The size of the result's last axis, over all ranks.
tensor_parallel_mode: `"column"` gives each rank its share of the output features. `"row"` takes its share of the
    input features, and sums the ranks' results. `None` keeps the weight whole.
tensor_parallel_group: The process group of tensor parallelism. By default the world.
sequence_parallel: Whether each rank has only its share of the first axis, before a column layer and after a row
    layer.
rng_state_tracker_function: A function that gives the `CudaRNGStatesTracker` from which the initial weights are drawn.
accumulate_into_main_grad: Whether the weight gradient is added into the weight's `main_grad`, as with a layer's
    `fuse_wgrad_accumulation`.
name: What a `CustomRecipe` knows it by.
normalized_shape: The sizes of the last axes, over which it normalizes, and the shape of its parameters. It fuses with
    its neighbours if that is one axis.
eps: Added under the square root.
zero_centered_gamma: Whether the factor is `1 + weight`, with a weight that starts at zero.
sm_margin: How many multiprocessors to leave to other streams, as in `octavo.pytorch.LayerNorm`.
cache_quantized_input: Whether the backward pass keeps the input in FP8, and so differentiates at those values.
glu_interleave_size: With a number, `a` and `b` take turns in runs of that many features, and the operation does not
    fuse with its neighbours. With `None` they are the two halves.
limit: The most that `a` and the magnitude of `b` can be.
alpha: The factor inside the sigmoid.
glu_linear_offset: Added to `b` after it is clamped.
beta1: The soft bound of `a`, which is positive.
beta2: The soft bound of `b`, which is positive.
activation_recompute_in_mlp: Has no effect. It tunes Transformer Engine's kernels.
process_group: The ranks that take part. By default the world. With a single rank the operation does nothing.
op_fusion_func: A function `(ops, *, recipe)`. It gets a run of basic operations without hooks, in their forward
    order, and the recipe of `autocast` or `None`. It returns the list with a `FusedOperation` in place of some. It
    runs on every call of every operation or `Sequential`, for the rest of the process.
gemms: The number of GEMMs whose scales it keeps, which only Octavo's linear operations set.
prepend: Whether it runs before the fusions of its kind that are registered already.
"""

UNGATED = """
glu_interleave_size: Must be `None`, since there is no gate.
"""


def documented_as(overridden: object) -> Callable[[_Method], _Method]:
    """Gives a method the docstring of the one that it overrides."""

    def copy(method: _Method) -> _Method:
        method.__doc__ = overridden.__doc__
        return method

    return copy
