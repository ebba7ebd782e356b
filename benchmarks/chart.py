"""Draws ratios as a grid of operations by sizes."""

from __future__ import annotations

import math

# An operation, and a size in bytes.
Cell = tuple[str, int]

LEFT, TOP, WIDTH, HEIGHT = 130, 64, 84, 28
AHEAD, BEHIND = "#2b83ba", "#e66101"


def size_name(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size} B"


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def draw(ratios: dict[Cell, float]) -> str:
    operations = list(dict.fromkeys(operation for operation, _ in ratios))
    sizes = sorted({size for _, size in ratios})
    width, height = LEFT + WIDTH * len(sizes) + 10, TOP + HEIGHT * len(operations) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(10, 24, "start", "The fastest MPI's time over ours. Blue: we lead. Orange: we trail."),
    ]
    for column, size in enumerate(sizes):
        parts.append(text(LEFT + WIDTH * (column + 0.5), TOP - 9, "middle", size_name(size)))
    for row, operation in enumerate(operations):
        y = TOP + HEIGHT * row
        parts.append(text(LEFT - 10, y + 18, "end", operation))
        for column, size in enumerate(sizes):
            x, ratio = LEFT + WIDTH * column, ratios[operation, size]
            colour = AHEAD if ratio >= 1 else BEHIND
            depth = min(0.1 + 0.45 * abs(math.log2(ratio)), 0.75)
            box = f'x="{x}" y="{y}" width="{WIDTH - 2}" height="{HEIGHT - 2}"'
            parts.append(f'<rect {box} fill="{colour}" fill-opacity="{depth:.2f}"/>')
            parts.append(text(x + WIDTH / 2, y + 18, "middle", f"{ratio:.2f}"))
    return "\n".join([*parts, "</svg>\n"])
