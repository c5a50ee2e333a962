"""The core's ops with their own options, and the spec of a whole call. docs/reference/c-ops.md has the options."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from octavo._spec.attention import Scores
from octavo._spec.blocks import Activation, Blocks, Routing
from octavo._spec.groups import GroupSpec
from octavo._spec.quantizers import Decoding, QuantizerSpec
from octavo._spec.settings import RecipeSpec


class OpSpec(Hashable, Protocol):
    """A named tuple of an op's own options."""

    @property
    def op(self) -> str: ...


class Sequential(NamedTuple):
    blocks: Blocks
    layout: str = ""  # of its attentions and drop paths
    label: str = "sequential"  # names it in errors and profiles
    kind: str = "sequential"

    @property
    def op(self) -> str:
        return op_of(self)


class Quantize(NamedTuple):
    quantizer: QuantizerSpec
    rowwise: bool = True
    columnwise: bool = True
    record_amax: bool = True  # for quantize_weight and grouped_quantize
    op: str = "quantize"
    dtype: str = ""


class Dequantize(NamedTuple):
    x: Decoding
    dtype: str
    op: str = "dequantize"


class UpdateScales(NamedTuple):
    recipe: RecipeSpec
    history: int
    most_recent: bool = False
    groups: int = 1
    op: str = "update_scales"


class Rope(NamedTuple):
    layout: str
    rope_interleaved: bool = False
    context_parallel: GroupSpec | None = None
    op: str = "rope"


class DotProductAttention(NamedTuple):
    layout: str
    scores: Scores
    max_logits: bool = False
    op: str = "attention"  # or cached_attention


class CrossEntropy(NamedTuple):
    label_smoothing: float = 0.0
    ignore_index: int = -100
    mean: bool = False
    chunk_logits: int | None = None
    tensor_parallel: GroupSpec | None = None
    op: str = "cross_entropy"  # or linear_cross_entropy
    sum: bool = False
    softcap: float = 0.0


class Grouped(NamedTuple):
    activation: Activation | None = None
    op: str = "grouped_linear"  # or grouped_mlp
    recast: bool = False  # as in `ExpertLinear`, for grouped_linear
    split_experts: bool = False  # as in `Moe`, for grouped_mlp


class Route(NamedTuple):
    routing: Routing
    scores: bool = False
    op: str = "route"


class Router(NamedTuple):
    routing: Routing
    aux_loss_coeff: float | None = None
    expert_parallel: GroupSpec | None = None
    chunks: int = 1
    op: str = "router"


class BalanceLoss(NamedTuple):
    factor: float
    op: str = "balance_loss"


class Permute(NamedTuple):
    rows: int
    op: str = "permute"


class Unpermute(NamedTuple):
    op: str = "unpermute"


class Dispatch(NamedTuple):
    expert_parallel: GroupSpec
    experts: int  # of this rank
    rows: int
    fp8_dispatch: bool = False
    op: str = "dispatch"


class Collect(NamedTuple):
    expert_parallel: GroupSpec
    experts: int
    op: str = "collect"


class StoredWeight(NamedTuple):
    """A weight that comes with quantized copies."""

    rowwise: Decoding | None = None
    columnwise: Decoding | None = None
    quantized_only: bool = False
    transposed: bool = False  # the copy of a stack is that of [experts, in, out]


class LinearOptions(NamedTuple):
    """What one call knows of the linear layer `name` beyond its description."""

    name: str
    weight: StoredWeight | None = None
    overwrite_main_grad: bool = False


class Ring(NamedTuple):
    """The collectives of sequence parallelism that run in chunks, beside the chunks of their GEMM."""

    gather: bool = False
    scatter: bool = False
    scatter_dgrad: bool = False


class CallSpec(NamedTuple):
    """An op, and the options that hold for all of its blocks."""

    spec: OpSpec
    dtype: str = ""  # to compute in, if not the first input's
    recipe: RecipeSpec | None = None
    linears: tuple[LinearOptions, ...] = ()
    tensor_parallel: GroupSpec | None = None
    sequence_parallel: bool = False
    context_parallel: GroupSpec | None = None
    transposed_weights: bool = False
    wgrad: str = ""  # delayed or alone, for the halves of a backward pass
    ring: Ring | None = None

    @property
    def op(self) -> str:
        return self.spec.op


def op_of(spec: OpSpec) -> str:
    """`spec.op` for a traced call: PyTorch 2.8 cannot trace the property of a tuple that holds a symbolic number."""
    return f"sequential:{spec.label}" if isinstance(spec, Sequential) else spec.op
