"""The layer benchmark's results as tables and as a chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from contenders import BASELINE

KERNEL_ROWS = 24


def shape_table(name: str, rows: dict[str, dict[str, Any]]) -> str:
    lines = [f"{name:<16}{'ms':>9}{'speed':>8}{'host ms':>9}{'kept MiB':>10}  error: output, worst"]
    for contender, row in rows.items():
        line = f"  {contender:<14}"
        if "ms" in row:
            kept = "-" if row["kept_mib"] is None else f"{row['kept_mib']:.0f}"
            line += f"{row['ms']:>9.3f}{row['speed']:>7.2f}x{row['host_ms']:>9.3f}{kept:>10}"
            line += f"  {row['errors']['output']:.4f}, {max(row['errors'].values()):.4f}"
        else:
            line += f" {row['status']}: {' '.join(row['reason'].split())[:400]}"
        lines.append(line)
    return "\n".join(lines)


def kernel_table(title: str, kernels: list[dict[str, Any]]) -> str:
    total, calls = (sum(row[key] for row in kernels) for key in ("us", "calls"))
    lines = [f"{title}: {total:.0f} us in {calls:g} calls per step"]
    lines += [f"{row['us']:>8.1f} {row['calls']:>3g}x {row['kernel'][:80]}" for row in kernels[:KERNEL_ROWS]]
    if rest := kernels[KERNEL_ROWS:]:
        lines.append(f"{sum(row['us'] for row in rest):>8.1f} in {len(rest)} others")
    return "\n".join(lines)


def write_chart(path: Path, report: dict[str, Any]) -> None:
    """A group of bars for each shape: every timed contender's speed over the baseline."""
    shapes = {name: entry["contenders"] for name, entry in report["shapes"].items()}
    timed = (name for rows in shapes.values() for name, row in rows.items() if "speed" in row and name != BASELINE)
    names = list(dict.fromkeys(timed))
    figure = Figure(figsize=(max(8, 2 + 0.34 * len(shapes) * (len(names) + 1)), 4.5), layout="constrained")
    axes = figure.subplots()
    width = 1 / (len(names) + 1)
    for index, name in enumerate(names):
        speeds = {
            group + (index - (len(names) - 1) / 2) * width: rows[name]["speed"]
            for group, rows in enumerate(shapes.values())
            if "speed" in rows.get(name, {})
        }
        axes.bar_label(axes.bar(list(speeds), list(speeds.values()), width, label=name), fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0, label=BASELINE)
    axes.set_xticks(range(len(shapes)), list(shapes))
    axes.set_ylabel(f"speed over {report['baseline']}")
    axes.set_title(f"One decoder layer, forward and backward\n{report['hardware']}")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=130)
