"""What `inspect` has recorded, as rows, a table, a dictionary and a page."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.pytorch._tools.inspection_page import page
from octavo.pytorch._tools.inspection_rows import OPERANDS, Row, percent

EXPONENTS = range(-64, 32)  # of the histogram's bins; the outer two are open


class Key(NamedTuple):
    layer: str
    operand: str
    recipe: str


class Tally(NamedTuple):
    values: int
    sums: Tensor  # values that are not finite, squares, values that underflow, values that saturate, squared errors
    extremes: Tensor  # the largest magnitude, and minus the smallest but zero
    histogram: Tensor


FIGURES = Row._fields[3:-1]


class Inspection:
    """It prints as a table."""

    def __init__(self) -> None:
        self._tallies: dict[Key, Tally] = {}

    def _add(self, key: Key, new: Tally) -> None:
        if (old := self._tallies.get(key)) is not None:
            extremes = torch.maximum(old.extremes, new.extremes)
            new = Tally(old.values + new.values, old.sums + new.sums, extremes, old.histogram + new.histogram)
        self._tallies[key] = new

    @property
    def rows(self) -> list[Row]:
        """In the order in which the layers ran."""
        rows = []
        for key, tally in self._tallies.items():
            not_finite, squares, underflows, saturations, errors = tally.sums.tolist()
            amax, smallest = map(abs, tally.extremes.tolist())
            shares = (underflows / tally.values, saturations / tally.values)
            error = math.sqrt(errors / squares) if squares else 0.0
            bins = {power: count for power, count in zip(EXPONENTS, tally.histogram.tolist(), strict=True) if count}
            rows.append(Row(*key, min(smallest, amax), amax, *shares, error, not_finite / tally.values, bins))
        order = {layer: place for place, layer in enumerate(dict.fromkeys(row.layer for row in rows))}
        return sorted(rows, key=lambda row: (order[row.layer], OPERANDS.index(row.operand)))

    def to_dict(self) -> dict[str, float]:
        """For loggers: each figure under "layer/operand/recipe/figure"."""
        return {"/".join((*row[:3], figure)): getattr(row, figure) for row in self.rows for figure in FIGURES}

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page with charts, which needs no other file and runs no script."""
        Path(path).write_text(page(self.rows), encoding="utf-8")

    def __str__(self) -> str:
        lines = [[*Key._fields, *(figure.replace("_", " ") for figure in FIGURES)]]
        for row in self.rows:
            shares = (row.underflow, row.saturation, row.error, row.not_finite)
            lines.append([*row[:3], f"{row.smallest:.2e}", f"{row.amax:.2e}", *map(percent, shares)])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
