"""Draws speed.svg from the tables of benchmarks.md: `python docs/chart.py`."""

import math
import re
import statistics
from pathlib import Path

CHART = Path(__file__).with_name("speed.svg")
# For each row: its label, and the heading and column of its table.
ROWS = (
    ("Real-time steps", "The six published models", "gain"),
    ("Steps of other models", "Other steps", "gain"),
    ("Streams, against tract", "The shared streams", "gain over tract"),
    ("Other streams, against ONNX Runtime", "Other streams", "gain"),
    ("Recurrent cells", "Recurrent cells", "gain"),
    ("Offline models", "The shared offline models", "gain"),
    ("Sensor models", "Sensor models", "gain"),
    ("Other whole models", "Other whole models", "gain"),
    ("Large models", "Large models", "gain"),
)
TICKS = (1, 2, 4, 8, 16, 32)
LEFT, RIGHT, TOP, PITCH = 250, 690, 46, 28
STYLE = """text { font: 13px sans-serif; fill: #444 } line { stroke: #8884 }
rect { fill: #4c8dd6; opacity: .45 } circle { fill: #1f5fa8 }
@media (prefers-color-scheme: dark) { text { fill: #ccc } circle { fill: #9cc6f5 } }"""


def gains(heading, column):
    """Of the first table under `heading`."""
    page = CHART.with_name("benchmarks.md").read_text("utf-8")
    table = re.search(rf"^#+ {heading}\n.*?((?:^\|[^\n]*\n)+)", page, re.M | re.S)[1]
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    cells = (row[head.index(column)] for row in rows)
    return [float(cell.removesuffix("x")) for cell in cells if cell != "-"]


def place(gain):
    return round(LEFT + (RIGHT - LEFT) * min(math.log(gain, TICKS[-1]), 1), 1)


def chart():
    bottom = TOP + PITCH * len(ROWS)
    title = "Times faster than the fastest peer. A dot is a model, and a bar their geometric mean."
    parts = [f"<style>{STYLE}</style>", f'<text x="10" y="20">{title}</text>']
    for tick in TICKS:
        x, label = place(tick), f"{tick}x" + "+" * (tick == TICKS[-1])
        parts.append(f'<line x1="{x}" x2="{x}" y1="{TOP - 6}" y2="{bottom}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{label}</text>')
    for index, (label, *table) in enumerate(ROWS):
        each, y = gains(*table), TOP + PITCH * index
        mean = statistics.geometric_mean(each)
        parts.append(f'<text x="{LEFT - 10}" y="{y + 14}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{place(mean) - LEFT:.1f}" height="18"/>')
        parts += [f'<circle cx="{place(gain)}" cy="{y + 9}" r="3"/>' for gain in each]
        parts.append(f'<text x="{RIGHT + 55}" y="{y + 14}" text-anchor="end">{mean:.1f}x</text>')
    size = f'width="{RIGHT + 70}" height="{bottom + 26}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart(), "utf-8")
