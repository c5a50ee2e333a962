"""The results: a table, the samples, a plot, and the curves as JSON."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lm.settings import BASELINE
from lm.training import History


def printable(sample: bytes) -> str:
    """The sample with escapes for whatever could steer a terminal or is missing from its encoding."""
    text = sample.decode(errors="backslashreplace")
    text = "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def summary(histories: dict[str, History]) -> str:
    """A table of each recipe's final validation loss and speed, and of both relative to BF16's."""
    baseline = histories.get(BASELINE)
    lines = [f"{'recipe':<8}{'validation loss':>17}{'vs bf16':>10}{'tokens/s':>12}{'vs bf16':>10}"]
    for name, history in histories.items():
        loss, speed = history.validation_losses[-1], history.tokens_per_second
        difference = ratio = "-"
        if baseline is not None and name != BASELINE:
            if baseline.validation_losses[-1] > 0:
                difference = f"{loss / baseline.validation_losses[-1] - 1:+.2%}"
            if speed and baseline.tokens_per_second:
                ratio = f"{speed / baseline.tokens_per_second:.2f}x"
        lines.append(f"{name:<8}{loss:>17.4f}{difference:>10}{f'{speed:,.0f}' if speed else '-':>12}{ratio:>10}")
    return "\n".join(lines)


def write_curves(path: Path, description: dict[str, Any], histories: dict[str, History]) -> None:
    runs = {name: {**asdict(run), "tokens_per_second": run.tokens_per_second} for name, run in histories.items()}
    path.write_text(json.dumps({**description, "runs": runs}, indent=1) + "\n")


def _smoothed(losses: list[float]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The steps and values of a moving average over a fiftieth of the run."""
    width = max(1, len(losses) // 50)
    values = np.convolve(losses, np.full(width, 1 / width), mode="valid")
    return np.arange(len(values), dtype=np.float64) + (width + 1) / 2, values


def write_plot(path: Path, title: str, histories: dict[str, History]) -> None:
    """The loss curves and, as they mostly hide one another, their distance from BF16's below them."""
    baseline = histories.get(BASELINE) if len(histories) > 1 else None
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    heights = [2, 1] if baseline else [1]
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for index, (name, run) in enumerate(histories.items()):
        color = f"C{index}"
        steps, losses = _smoothed(run.train_losses)
        thickness = 2.5 if name == BASELINE else 1  # So that it shows behind the others.
        label = f"{name}, ends at {run.validation_losses[-1]:.4f}"
        panels[0].plot(steps, losses, color=color, linewidth=thickness, label=label)
        panels[0].plot(run.validation_steps, run.validation_losses, "o", color=color, fillstyle="none")
        if baseline and name != BASELINE:
            panels[1].plot(steps, 100 * (losses / _smoothed(baseline.train_losses)[1] - 1), color=color, linewidth=1)
            gaps = 100 * (np.divide(run.validation_losses, baseline.validation_losses) - 1)
            panels[1].plot(run.validation_steps, gaps, "o", color=color, fillstyle="none")
    panels[0].set(title=title, ylabel="loss (nats per byte)")
    panels[0].legend(title="lines: training, smoothed; circles: validation")
    if baseline:
        panels[1].axhline(0, color="black", linewidth=0.8)
        panels[1].set_ylabel("loss above bf16's (%)")
    panels[-1].set_xlabel("step")
    for panel in panels:
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=130)
