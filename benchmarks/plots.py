"""Bar charts as small SVG files. A plot is None if its sections have not been measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from benchmarks.baseline import MARK
from benchmarks.rates import headlines, speed
from benchmarks.results import Results
from benchmarks.tables import find_breakdown, pass_title

WIDTH, LABEL_WIDTH, BAR_WIDTH = 760, 290, 380
MARGIN, LINE, BAR, GAP = 12, 22, 14, 8
COLOURS = ("#1f6feb", "#afb8c1")


@dataclass(frozen=True)
class Bar:
    length: float
    text: str


def speed_plot(results: Results) -> str | None:
    if not (lines := headlines(results)):
        return None
    groups = {
        line.title: (Bar(line.ours / line.limit, speed(line.ours)), Bar(line.peer / line.limit, line.peer_text))
        for line in lines
    }
    peer = f"llama.cpp ({MARK} quoted)" if any(line.peer_is_quoted for line in lines) else "llama.cpp"
    return _chart("27B, tok/s. The line is the card's limit.", ("ninfer", peer), groups, rule=1.0)


def decode_plot(results: Results) -> str | None:
    if not (step := find_breakdown(results, "single", 1)):
        return None
    groups = {
        row["name"]: [Bar(seconds, f"{seconds * 1e3:.3f}") for seconds in (row["seconds"], row["limit_seconds"])]
        for row in step["rows"]
    }
    return _chart(f"{pass_title(step)}, ms", ("measured", "at the card's limit"), groups)


def _chart(title: str, series: Sequence[str], groups: Mapping[str, Sequence[Bar]], rule: float = 0.0) -> str:
    scale = BAR_WIDTH / max(rule, *(bar.length for bars in groups.values() for bar in bars))
    parts = [_text(MARGIN, MARGIN, title, 'font-weight="bold"')]
    for index, (name, colour) in enumerate(zip(series, COLOURS, strict=True)):
        x = LABEL_WIDTH + index * BAR_WIDTH // 3
        parts += [_box(x, MARGIN + LINE, BAR, colour), _text(x + BAR + GAP / 2, MARGIN + LINE, name)]
    top = y = MARGIN + 2 * LINE
    for label, bars in groups.items():
        parts.append(_text(LABEL_WIDTH - GAP, y + BAR / 2, label, 'text-anchor="end"'))
        for bar, colour in zip(bars, COLOURS, strict=True):
            length = max(bar.length, 0) * scale
            parts += [_box(LABEL_WIDTH, y, length, colour), _text(LABEL_WIDTH + length + GAP / 2, y, bar.text)]
            y += BAR
        y += GAP
    if rule:
        parts.append(f'<path d="M{LABEL_WIDTH + rule * scale:.1f} {top}V{y - GAP}" stroke="#57606a"/>')
    size = f'width="{WIDTH}" height="{y + MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def _box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x: float, top: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{top + BAR - 3:.1f}" {style}>{escape(text)}</text>'
