"""How one matrix is quantized."""

from typing import NamedTuple

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0, "int8": 127.0}


class Decoding(NamedTuple):
    """What the core must know of a quantized copy, besides its tensors."""

    scheme: str = "tensor"
    square: bool = False
    row_scaled: bool = False
    power_of_two: bool = False
    rows: int | None = None  # without padding
    columns: int | None = None


class QuantizerSpec(NamedTuple):
    format: str
    scheme: str = "tensor"
    square: bool = False
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    margin: float = 0.0
    hadamard: bool = False
    stochastic: bool = False
    row_scaled: bool = False
    four_over_six: str = ""
    largest_scale: float = 448.0

    def decoding(self, columnwise: bool = False, rows: int | None = None, columns: int | None = None) -> Decoding:
        """That of one copy. Only the row-wise one can have a scale for each row."""
        return Decoding(self.scheme, self.square, self.row_scaled and not columnwise, self.power_of_two, rows, columns)


class QuantizerBase:
    """What a recipe needs of a framework's quantizers."""

    def _spec(self) -> QuantizerSpec:
        """Checks the fields as they are now, and translates them."""
        raise TypeError(f"{type(self).__name__} must derive from one of Octavo's quantizers")

    def _has_state(self) -> bool:
        return False
