"""Newton-Schulz orthogonalization of whole and of sharded matrices."""

from octavo._spec.newton_schulz import get_coefficients
from octavo.pytorch._optimizers.newton_schulz import CusolverMpCtx, newton_schulz, orthogonalize

__all__ = ["CusolverMpCtx", "get_coefficients", "newton_schulz", "orthogonalize"]
