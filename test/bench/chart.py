#!/usr/bin/env python3
"""Draw the ratios in compare.py's table, read from standard input, as an SVG bar chart."""

import sys
from collections.abc import Iterable
from xml.sax.saxutils import escape

from compare import HEADINGS

LABEL_WIDTH = 230
BAR_WIDTH = 380  # of the longest
ROW_HEIGHT = 24
TOP = 34


def ratios_in(lines: Iterable[str]) -> dict[str, float]:
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    figures = (row for row in rows if len(row) == len(HEADINGS) and row[1][:1].isdigit())
    return {row[0]: float(row[HEADINGS.index("Ratio")]) for row in figures}


def draw(ratios: dict[str, float]) -> str:
    scale = BAR_WIDTH / max(1, *ratios.values())
    bottom = TOP + ROW_HEIGHT * len(ratios)
    parity = round(LABEL_WIDTH + scale)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABEL_WIDTH + BAR_WIDTH + 60}" '
        f'height="{bottom + 10}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{parity}" y="{TOP - 12}" text-anchor="middle">llama.cpp</text>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = TOP + row * ROW_HEIGHT, round(ratio * scale)
        shapes += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="18" fill="#5b94c9"/>',
            f'<text x="{LABEL_WIDTH + width + 6}" y="{y + 14}">{ratio:.2f}&#215;</text>',
        ]
    shapes += [f'<path d="M{parity} {TOP - 6}V{bottom}" stroke="black"/>', "</svg>"]
    return "\n".join(shapes)


if __name__ == "__main__":
    if ratios := ratios_in(sys.stdin):
        print(draw(ratios))
    else:
        sys.exit("standard input has no row of compare.py's table")
