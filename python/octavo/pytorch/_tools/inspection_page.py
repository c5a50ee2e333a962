"""An inspection as one HTML page. Charts are inline SVG, and every name is escaped text that a browser can search."""

import math
from html import escape

from octavo.pytorch._tools.inspection_rows import OPERANDS, Row, percent

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_TITLES = {"input": "Inputs", "weight": "Weights", "gradient": "Output gradients"}
_ALARMING = {"underflow": 0.05, "saturation": 0.001}
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { margin: 2rem auto; padding: 0 1rem; max-width: 90rem }
p { max-width: 55rem }
h2 { margin-top: 2.5rem }
svg { fill: currentColor; vertical-align: middle }
.chart { width: 100%; max-width: 60rem; font-size: 12px }
.scroll { overflow-x: auto }
.key { margin-right: 1.5em; white-space: nowrap }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-top: 1rem }
th, td { padding: .15rem .55rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #8883 }
thead { font-size: 12px }
th[colspan] { text-align: center }
th[scope=row] { text-align: left; font: 13px ui-monospace, monospace }
tbody tr:hover { background: #8882 }
.first { border-left: 1px solid #8886 }
mark { padding: 0 .2em }
"""


def _key(recipe: str, colour: str) -> str:
    return f'<span class="key"><span style="color:{colour}">&#9632;</span> {escape(recipe)}</span>'


def _error_chart(layers: dict[str, dict[str, Row]], colours: dict[str, str]) -> str:
    """Each layer's error, from the first to run to the last."""
    width, height, left, top = 880, 150, 56, 10
    worst = max((row.error for rows in layers.values() for row in rows.values() if math.isfinite(row.error)), default=0)
    unit = 10 ** math.floor(math.log10((worst or 0.01) / 4))
    tick = next(unit * factor for factor in (1, 2, 5, 10) if 4 * unit * factor >= worst)
    parts = []
    for number in range(5):
        y = top + height * (1 - number / 4)
        parts.append(f'<path d="M{left} {y}h{width}" stroke="#8884"/>')
        parts.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{100 * tick * number:g}%</text>')
    for number, (recipe, colour) in enumerate(colours.items()):
        shift = 0.3 + 0.4 * (number + 0.5) / len(colours)  # equal errors must not hide each other
        for place, (layer, rows) in enumerate(layers.items()):
            x = left + width * (place + shift) / len(layers)
            y = top + height * (1 - min(1, rows[recipe].error / (4 * tick)))
            title = escape(f"{layer}, {recipe}: {percent(rows[recipe].error)}")
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"><title>{title}</title></circle>')
    base, names = top + height + 18, list(layers)
    parts.append(f'<text x="{left}" y="{base}">{escape(names[0])}</text>')
    if len(names) > 1:
        parts.append(f'<text x="{left + width}" y="{base}" text-anchor="end">{escape(names[-1])}</text>')
    box = f"0 0 {left + width + 4} {base + 6}"
    return f'<svg class="chart" viewBox="{box}" role="img" aria-label="Error by layer">{"".join(parts)}</svg>'


def _histogram(row: Row, low: int, high: int) -> str:
    """Heights are square roots, and at least a pixel, so that a few outliers still show."""
    tallest = max(row.histogram.values(), default=1)
    heights = {power: max(1.5, 18 * math.sqrt(count / tallest)) for power, count in row.histogram.items()}
    bars = "".join(f"M{power - low} 18h.9v-{height:.1f}h-.9z" for power, height in heights.items())
    size = f'width="150" height="18" viewBox="0 0 {high + 1 - low} 18" preserveAspectRatio="none"'
    return f'<svg {size} opacity=".6"><path d="{bars}"/></svg>'


def _share(share: float, alarming: float) -> str:
    return f"<mark>{percent(share)}</mark>" if share > alarming else percent(share)


def _table(layers: dict[str, dict[str, Row]], colours: dict[str, str]) -> str:
    powers = [power for rows in layers.values() for row in rows.values() for power in row.histogram] or [0]
    low, high = min(powers), max(powers)
    keys = "".join(f'<th colspan="3" class="first">{_key(*item)}</th>' for item in colours.items())
    heads = f"<th></th><th>2<sup>{low}</sup> to 2<sup>{high + 1}</sup></th><th>smallest</th><th>amax</th>"
    heads += "<th>Inf, NaN</th>" + '<th class="first">error</th><th>underflow</th><th>saturation</th>' * len(colours)
    lines = [f'<thead><tr><th></th><th colspan="4">Magnitudes</th>{keys}</tr><tr>{heads}</tr></thead><tbody>']
    for layer, rows in layers.items():
        any_row = next(iter(rows.values()))
        line = f'<tr><th scope="row">{escape(layer)}</th><td>{_histogram(any_row, low, high)}</td>'
        line += f"<td>{any_row.smallest:.1e}</td><td>{any_row.amax:.3g}</td><td>{_share(any_row.not_finite, 0)}</td>"
        for recipe in colours:
            line += f'<td class="first">{percent(rows[recipe].error)}</td>'
            line += "".join(
                f"<td>{_share(getattr(rows[recipe], name), limit)}</td>" for name, limit in _ALARMING.items()
            )
        lines.append(line + "</tr>")
    return '<div class="scroll"><table>' + "\n".join(lines) + "</tbody></table></div>"


def page(rows: list[Row]) -> str:
    recipes = dict.fromkeys(row.recipe for row in rows)
    colours = {recipe: _COLOURS[number % len(_COLOURS)] for number, recipe in enumerate(recipes)}
    sections = []
    for operand in OPERANDS:
        layers: dict[str, dict[str, Row]] = {}
        for row in rows:
            if row.operand == operand:
                layers.setdefault(row.layer, {})[row.recipe] = row
        if layers:
            legend = "".join(_key(*item) for item in colours.items())
            chart, table = _error_chart(layers, colours), _table(layers, colours)
            sections.append(f"<h2>{_TITLES[operand]}</h2><p>Error by layer: {legend}</p>{chart}{table}")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Octavo inspection</title><style>{_STYLE}</style></head><body>
<h1>What quantization does to each layer</h1>
<p>Error is the norm of the difference over the norm of the values. Underflow is the share of values that became zero,
and saturation the share that were clipped. <mark>Marks</mark> show underflow above {_ALARMING["underflow"]:.0%},
saturation above {_ALARMING["saturation"]:.1%} and any Inf or NaN.</p>
{"".join(sections) or "<p>No Octavo layer ran.</p>"}
</body></html>
"""
