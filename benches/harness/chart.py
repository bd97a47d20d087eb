"""A bar chart of speed ratios, as SVG. Its scale is logarithmic, and bars start from equal speed."""

import math
from html import escape
from typing import NamedTuple

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 860, 290, 330, 22, 58


class Bar(NamedTuple):
    label: str
    ratio: float
    peer: str


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def chart(bars: list[Bar], machine: str) -> str:
    powers = [math.log2(bar.ratio) for bar in bars]
    least, most = math.floor(min([0, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + ROW_HEIGHT * len(bars)

    def x(power: float) -> float:
        return LABEL_WIDTH + BAR_WIDTH * (power - least) / (most - least)

    parts = [text(12, 24, f"Times the speed of the fastest peer, on {machine}", 'font-weight="bold"')]
    for tick in range(least, most + 1):
        parts.append(f'<path d="M{x(tick):.0f} {TOP - 4}V{bottom}" stroke="{"#ddd" if tick else "#555"}"/>')
        parts.append(text(x(tick), TOP - 9, f"{2.0**tick:g}×", 'text-anchor="middle" fill="#555"'))
    for number, (bar, power) in enumerate(zip(bars, powers, strict=True)):
        top, (left, right) = TOP + ROW_HEIGHT * number, sorted([x(0), x(power)])
        colour = "#2a6f97" if power >= 0 else "#b5543a"
        parts.append(text(LABEL_WIDTH - 8, top + 15, bar.label, 'text-anchor="end"'))
        parts.append(f'<rect x="{left:.0f}" y="{top + 3}" width="{right - left:.0f}" height="16" fill="{colour}"/>')
        parts.append(text(right + 6, top + 15, f"{bar.ratio:.1f}× {bar.peer}"))
    size = f'viewBox="0 0 {WIDTH} {bottom + 12}" width="{WIDTH}" font-family="sans-serif" font-size="13"'
    page = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', page, *parts, "</svg>\n"])
