"""The transformer layer as a description in blocks. Every front end and every converted model composes it here."""

from typing import NamedTuple

from octavo._spec.blocks import Blocks, ClearPadding, Dropout, DropPath, Norm, Output, Residual, Sum


class Branch(NamedTuple):
    """Attention, an MLP or experts, and the norm that comes before them."""

    norm: Norm | None
    body: Blocks

    def blocks(self, return_normed: bool = False) -> Blocks:
        """The branch alone. `return_normed` gives what the body reads as the output `normed`."""
        head: Blocks = () if self.norm is None else (self.norm,)
        return (*head, Output("normed"), *self.body) if return_normed else head + self.body


def transformer_layer(
    attention: Branch,
    mlp: Branch | None,
    *,
    cross_attention: Branch | None = None,
    output_norm: Norm | None = None,
    dropout: float = 0.0,
    drop_path: float = 0.0,
    parallel: bool = False,
    normed_residual: bool = False,
) -> Blocks:
    """x += drop(attention(x)), x += dropout(cross_attention(x)), x += drop(mlp(x)), and then the norm.

    `drop` is dropout followed by drop path. With `parallel` there is one step, x += drop(attention(x) + mlp(x)).
    With `normed_residual` each branch is added to its norm's output instead of to x. Without `mlp` the description
    stops before it, for a caller that must run its own in between.
    """
    drop = drops(dropout, drop_path)
    if parallel and mlp is not None:
        blocks: Blocks = (Residual((Sum((attention.blocks(), mlp.blocks())), *drop)),)
    else:
        blocks = residual(attention, drop, normed_residual)
        if cross_attention is not None:
            blocks += residual(cross_attention, drops(dropout), normed_residual)
        if mlp is not None:
            blocks += residual(mlp, drop, normed_residual)
    return (ClearPadding(blocks if output_norm is None else (*blocks, output_norm)),)


def drops(dropout: float, drop_path: float = 0.0) -> Blocks:
    of_values: Blocks = (Dropout(dropout, "hidden_dropout"),) if dropout else ()
    return (*of_values, DropPath(drop_path)) if drop_path else of_values


def residual(branch: Branch, drop: Blocks = (), normed_residual: bool = False) -> Blocks:
    if normed_residual and branch.norm is not None:
        return branch.norm, Residual(branch.body + drop)
    return (Residual(branch.blocks() + drop),)
