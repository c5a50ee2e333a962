"""The ops of the optimizers. docs/optimizers.md says what each option means."""

from typing import NamedTuple

from octavo._spec.quantizers import QuantizerSpec


class Update(NamedTuple):
    """What a schedule may change, such as `lr`, is an input instead, so that it needs no new plan."""

    rule: str  # adam, sgd, momentum or scale
    follow_param: bool = False
    late_decay: bool | None = None  # the default depends on the rule
    bias_correction: bool = True
    nesterov: bool = False
    gain: float = 1.0
    op: str = "update"


class UpdateWeights(NamedTuple):
    spec: Update
    quantizer: QuantizerSpec
    parts: tuple[int, ...]  # how many consecutive entries make each weight
    grouped: bool = False
    op: str = "update_weights"


class L2Norm(NamedTuple):
    op: str = "l2_norm"


class Orthogonalize(NamedTuple):
    steps: int = 5
    safety: float = 1.0
    accurate: bool = False
    eps: float = 0.0
    coefficients: str = "quintic"
    a: tuple[float, ...] = ()  # with b and c, one for each step, in place of a named set
    b: tuple[float, ...] = ()
    c: tuple[float, ...] = ()
    dtype: str = ""  # of the result, if not the input's
    split: str = ""  # rows or columns
    stage: int | None = None
    op: str = "orthogonalize"

    def of_shard(self, tall: bool, stage: int = 0) -> "Orthogonalize":
        """The work between two collectives, for a share of the matrices' long axis."""
        return self._replace(split="rows" if tall else "columns", stage=stage, op="orthogonalize_shard")
