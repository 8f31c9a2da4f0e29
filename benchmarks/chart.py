"""The chart of the `gpt2` row: `python -m benchmarks.chart out.json > docs/performance.svg`."""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.table import Table

_METRICS = ["blocked (ms)", "durable (ms)", "restart, warm (ms)", "restart, late (ms)", "restart, cold (ms)"]
_LIMITS = ("the disk", "memcpy", "a copy", "gRPC")
_LABELS, _PANEL, _LINE, _TOP = 200, 165, 20, 30


def draw(table: Table) -> str:
    width, height = _LABELS + _PANEL * len(_METRICS), _TOP + _LINE * len(table.samples) + 10
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for line, who in enumerate(table.samples):
        shapes.append(f'<text x="{_LABELS - 8}" y="{_TOP + line * _LINE + 12}" text-anchor="end">{escape(who)}</text>')
    for panel, metric in enumerate(_METRICS):
        left = _LABELS + panel * _PANEL
        values = {who: table.median(who, metric) for who, own in table.samples.items() if metric in own}
        shapes.append(f'<text x="{left}" y="18" font-weight="bold">{metric}</text>')
        for who, value in values.items():
            top, length = _TOP + list(table.samples).index(who) * _LINE, (_PANEL - 55) * value / max(values.values())
            colour = "#0a6ebd" if who == "ckptd" else "#d5d9dd" if who.startswith(_LIMITS) else "#8c959f"
            shapes.append(f'<rect x="{left}" y="{top}" width="{max(length, 1):.1f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{left + length + 5:.1f}" y="{top + 12}">{value:,.0f}</text>')
    attributes = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *shapes, "</svg>"])


if __name__ == "__main__":
    row = json.loads(Path(sys.argv[1]).read_text())["rows"]["gpt2"]
    print(draw(Table(row["title"], row["samples"])))
