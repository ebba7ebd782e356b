"""Draws the benchmarks' results as SVG: ratios as a grid, and times as bars."""

from __future__ import annotations

import math
from typing import NamedTuple
from xml.sax.saxutils import escape

# An operation, and a size in bytes.
Cell = tuple[str, int]

LEFT, TOP, WIDTH, HEIGHT = 80, 64, 96, 22
AHEAD, BEHIND = "#2b83ba", "#e66101"
NEUTRAL = "#b0b0b0"
BAR_LEFT, BAR_WIDTH, BAR_HEIGHT = 130, 480, 18


class BarGroup(NamedTuple):
    title: str
    microseconds: dict[str, float]
    """The length of each bar, by its label. The first is ours."""
    limit: float | None


def size_name(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= factor:
            return f"{float(f'{size / factor:.3g}'):g} {unit}"
    return f"{size} B"


def duration(microseconds: float) -> str:
    value, unit = (microseconds, "µs") if microseconds < 1000 else (microseconds / 1000, "ms")
    return f"{value:.{(value < 10) + (value < 100)}f} {unit}"


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def document(width: int, height: int, parts: list[str]) -> str:
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def draw(ratios: dict[Cell, float]) -> str:
    operations = list(dict.fromkeys(operation for operation, _ in ratios))
    sizes = sorted({size for _, size in ratios})
    width, height = LEFT + WIDTH * len(operations) + 10, TOP + HEIGHT * len(sizes) + 10
    parts = [
        text(10, 24, "start", "The fastest MPI's time over ours. Blue: we lead. Orange: we trail."),
    ]
    for column, operation in enumerate(operations):
        parts.append(text(LEFT + WIDTH * (column + 0.5), TOP - 9, "middle", operation))
    for row, size in enumerate(sizes):
        y = TOP + HEIGHT * row
        parts.append(text(LEFT - 10, y + 15, "end", size_name(size)))
        for column, operation in enumerate(operations):
            x, ratio = LEFT + WIDTH * column, ratios[operation, size]
            colour = AHEAD if ratio >= 1 else BEHIND
            depth = min(0.1 + 0.45 * abs(math.log2(ratio)), 0.75)
            box = f'x="{x}" y="{y}" width="{WIDTH - 2}" height="{HEIGHT - 2}"'
            parts.append(f'<rect {box} fill="{colour}" fill-opacity="{depth:.2f}"/>')
            parts.append(text(x + WIDTH / 2, y + 15, "middle", f"{ratio:.2f}"))
    return document(width, height, parts)


def draw_bars(groups: list[BarGroup]) -> str:
    """Each group has its own scale, since their times differ by orders of magnitude."""
    legend = "Time; shorter is better. The line is the target. Blue: it holds. Orange: it does not."
    parts, y = [text(10, 24, "start", legend)], 36
    for title, microseconds, limit in groups:
        parts.append(f'<g font-weight="bold">{text(10, y + 22, "start", title)}</g>')
        y = top = y + 30
        scale = BAR_WIDTH / max(*microseconds.values(), limit or 0)
        for label, time in microseconds.items():
            colour = NEUTRAL if y > top else BEHIND if limit and time > limit else AHEAD
            box = f'x="{BAR_LEFT}" y="{y}" width="{time * scale:.1f}" height="{BAR_HEIGHT - 3}"'
            parts.append(f'<rect {box} fill="{colour}"/>')
            parts.append(text(BAR_LEFT - 8, y + 12, "end", label))
            parts.append(text(BAR_LEFT + BAR_WIDTH + 70, y + 12, "end", duration(time)))
            y += BAR_HEIGHT
        if limit:
            line = f"M{BAR_LEFT + limit * scale:.1f} {top - 3}v{BAR_HEIGHT + 3}"
            parts.append(f'<path d="{line}" stroke="black" stroke-width="2"/>')
    return document(BAR_LEFT + BAR_WIDTH + 80, y + 10, parts)
