"""The blocks of which layers are described. The core, the ONNX export and sharded JAX all read these.

A block's inputs and options go under its name: `Linear("fc1")` takes the input `fc1.weight`.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from octavo import _checks
from octavo._spec.attention import Scores
from octavo._spec.groups import GroupSpec

UNGATED = ("gelu", "qgelu", "relu", "srelu", "silu")
GATED = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu", "clamped_swiglu")
NORMALIZATIONS = ("LayerNorm", "RMSNorm")
_CLAMP_PARAMETERS = ("limit", "alpha", "glu_linear_offset")


def within(block: str, name: str) -> str:
    """The full name of a block's input, option or part."""
    return f"{block}.{name}" if block else name


class SmMargin(NamedTuple):
    """The multiprocessors that a norm leaves to other streams. With 0, the core asks the environment."""

    forward: int = 0
    backward: int = 0
    inference: int = 0


def sm_margin_of(owner: object, given: int | Mapping[str, int]) -> SmMargin:
    """From one number, or from a number for some of the fields."""
    margins = given if isinstance(given, Mapping) else dict.fromkeys(SmMargin._fields, given)
    for key in margins:
        _checks.one_of(owner, "a key of sm_margin", key, SmMargin._fields)
    return SmMargin(**{key: _checks.size(owner, "sm_margin", margin, least=0) for key, margin in margins.items()})


class Norm(NamedTuple):
    """Inputs: `gamma`, and optionally `beta`. The normalization `L2Normalization` has neither."""

    name: str = ""
    normalization: str = "LayerNorm"
    eps: float = 1e-5
    zero_centered_gamma: bool = False
    sm_margin: SmMargin = SmMargin()
    kind: str = "norm"


class Lora(NamedTuple):
    """Adds factor * dropout(x) aᵀ bᵀ to what a linear layer's rows give, from `first_row` on. Inputs: `a` and `b`."""

    name: str  # within(the layer's, "lora.0"), and so on
    first_row: int = 0
    factor: float = 1.0
    dropout: float = 0.0


class Linear(NamedTuple):
    """Inputs: `weight`, and optionally `bias`."""

    name: str = ""
    split: str = ""  # column or row, under tensor parallelism
    adapters: tuple[Lora, ...] = ()
    kind: str = "linear"


class Activation(NamedTuple):
    """A gated one applies its function to the first half of the features, and multiplies by the second."""

    activation: str
    name: str = ""
    limit: float = 7.0  # these three are clamped_swiglu's
    alpha: float = 1.702
    glu_linear_offset: float = 1.0
    save_hidden_in_fp8: bool = False
    kind: str = "activation"


def check_activation(owner: object, activation: str, parameters: Mapping[str, float] | None) -> None:
    _checks.one_of(owner, "activation", activation, UNGATED + GATED)
    allowed = _CLAMP_PARAMETERS if activation == "clamped_swiglu" else ()
    known = all(key in allowed for key in parameters or ())
    _checks.require(known, owner, "activation_params", f"among {allowed} for {activation}", parameters)


def activation_block(
    activation: str, parameters: Mapping[str, float] | None, name: str = "", save_hidden_in_fp8: bool = False
) -> Activation:
    """From Transformer Engine's `activation` and `activation_params`."""
    block = Activation(activation, name, save_hidden_in_fp8=save_hidden_in_fp8)
    if not parameters:
        return block
    limit, alpha, offset = [float(parameters.get(key, getattr(block, key))) for key in _CLAMP_PARAMETERS]
    return Activation(activation, name, limit, alpha, offset, save_hidden_in_fp8)


class Attention(NamedTuple):
    """Takes q, k and v side by side, and gives the merged heads.

    With `key_value` it takes q alone, and those blocks make k and v of the input `encoder_output`.
    """

    heads: int
    groups: int
    head_size: int
    scores: Scores
    name: str = ""
    interleaved: bool = False  # each group's q, k and v lie together
    rope_interleaved: bool = False
    q_norm: Norm | None = None  # named within(name, "q_norm")
    k_norm: Norm | None = None
    qk_l2_eps: float | None = None
    qk_norm_before_rope: bool = False
    key_value: "Blocks | None" = None
    qk_norm_across_heads: bool = False  # each norm takes all of a token's heads together
    angles_by_token: bool = False  # the angles have a row for each token, not for each position
    rope_scale: float = 1.0  # of the turned channels
    kind: str = "attention"


class LatentAttention(NamedTuple):
    """Takes the tokens, and gives the merged heads. Optional input: `angles`."""

    heads: int
    head_size: int  # of q and k
    rope_size: int  # their last channels, which are turned, and which all keys of a token share
    value_size: int
    scores: Scores
    query: "Blocks"  # make q of x
    compression: "Blocks"  # make of x the latent, and then the shared channels
    expansion: "Blocks"  # make of the latent each head's other channels of k, and then its v
    name: str = ""
    rope_interleaved: bool = False
    angles_by_token: bool = False
    rope_scale: float = 1.0
    kind: str = "latent_attention"


class Routing(NamedTuple):
    topk: int
    score_function: str = "softmax"
    pre_softmax: bool = False
    scaling_factor: float = 1.0
    groups: int | None = None
    group_topk: int | None = None
    group_best: int | None = None  # how many of a group's experts rank it, if not topk / group_topk
    normalize: bool | None = None  # whether scores other than a softmax's add up to 1, if not for any topk above 1


class RouterLogits(NamedTuple):
    precision: str = "summed"  # or rounded, or float32


class ExpertLinear(NamedTuple):
    recast: bool = False  # the backward pass casts the weight again, instead of keeping a copy


class ExpertMlps(NamedTuple):
    fc1: ExpertLinear = ExpertLinear()
    fc2: ExpertLinear = ExpertLinear()
    interleaved: bool = False  # the features of fc1 are a gate and its linear term in turn


class Moe(NamedTuple):
    """Inputs: `router.weight` and [`router.bias`], or `router.logits`; and the stacks `experts.fc1` and `experts.fc2`.

    Outputs: [`aux_loss`] and `counts`.
    """

    routing: Routing
    activation: Activation  # the experts', of this block's name
    name: str = ""
    aux_loss_coeff: float | None = None
    shared: "Blocks | None" = None  # the expert that sees every token
    router: RouterLogits = RouterLogits()
    experts: ExpertMlps = ExpertMlps()
    split_experts: bool = False  # each rank of tensor parallelism has some of every expert's hidden features
    kind: str = "moe"


class Experts(NamedTuple):
    """As `Moe`, with the inputs `choices` and `probs` in place of a router."""

    activation: Activation
    name: str = ""
    experts: ExpertMlps = ExpertMlps()
    kind: str = "experts"


class RemoteExperts(NamedTuple):
    """As `Moe`, with this rank's experts, and the inputs `positions`, `probs` and `arrivals` in place of a router."""

    activation: Activation
    expert_parallel: GroupSpec
    fp8_dispatch: bool = False
    shared: "Blocks | None" = None
    name: str = ""
    kind: str = "remote_experts"


class Dropout(NamedTuple):
    rate: float
    name: str = "dropout"
    kind: str = "dropout"


class DropPath(NamedTuple):
    """Drops whole sequences, which it finds as the attention of the same name does."""

    drop_path: float
    name: str = ""
    kind: str = "drop_path"


class Bias(NamedTuple):
    """Adds the input `bias`."""

    name: str = ""
    kind: str = "bias"


class Add(NamedTuple):
    """Adds the input `residual`."""

    name: str = ""
    kind: str = "add"


class Output(NamedTuple):
    """Passes its input on, and also gives it as the output `name`."""

    name: str
    kind: str = "output"


class ClearPadding(NamedTuple):
    """Runs its branch with zeros for any Inf and NaN in the padding of the attention of the same name, both ways."""

    branch: "Blocks"
    name: str = ""
    kind: str = "clear_padding"  # or, in cross attention, clear_query_padding or clear_key_padding
    own_tokens: bool = False  # its lengths and mask are of this rank's tokens alone


class Residual(NamedTuple):
    """x + branch(x)."""

    branch: "Blocks"
    kind: str = "residual"


class Sum(NamedTuple):
    """The sum of what each branch makes of x."""

    branches: "tuple[Blocks, ...]"
    kind: str = "sum"


Block: TypeAlias = (
    Norm
    | Linear
    | Activation
    | Attention
    | LatentAttention
    | Moe
    | Experts
    | RemoteExperts
    | Dropout
    | DropPath
    | Bias
    | Add
    | Output
    | ClearPadding
    | Residual
    | Sum
)
Blocks: TypeAlias = tuple[Block, ...]  # they run one after another


def branches_of(block: Block) -> tuple[Blocks, ...]:
    if isinstance(block, (Residual, ClearPadding)):
        return (block.branch,)
    if isinstance(block, Sum):
        return block.branches
    if isinstance(block, Attention) and block.key_value is not None:
        return (block.key_value,)
    if isinstance(block, LatentAttention):
        return block.query, block.compression, block.expansion
    if isinstance(block, (Moe, RemoteExperts)) and block.shared is not None:
        return (block.shared,)
    return ()


def walk(blocks: Blocks) -> Iterator[Block]:
    """Every block, each before those of its branches."""
    for block in blocks:
        yield block
        for branch in branches_of(block):
            yield from walk(branch)
