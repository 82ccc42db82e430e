"""Draws rates as bars, in SVG. Each workload has a scale of its own."""

from collections.abc import Sequence
from html import escape

from triolet.server.bench.results import Result, by_workload

COLOURS = ("#8a8f98", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00")
MARGIN, ROW, LONGEST_BAR, FIGURES, LETTER = 16, 22, 420, 130, 8  # in pixels


def chart(results: Sequence[Result]) -> str:
    left = 2 * MARGIN + LETTER * max(len(result.server) for result in results)
    shapes, top, width = [], MARGIN, left + LONGEST_BAR + FIGURES
    for workload, group in by_workload(results).items():
        tokens = "input tokens" if workload.counts_input else "output tokens"
        title = f"{workload.name}: {'texts' if workload.texts else tokens}/s"
        shapes.append(_text(MARGIN, top, title, 'font-weight="bold"'))
        width = max(width, 2 * MARGIN + LETTER * len(title))
        best = max(result.rate for result in group)
        for index, result in enumerate(group):
            top += ROW
            rate = result.rate
            length = round(LONGEST_BAR * rate / best)
            ratio = f" ({rate / group[0].rate:.2f}\N{MULTIPLICATION SIGN})"
            shapes += [
                _text(left - LETTER, top, result.server, 'text-anchor="end"'),
                f'<rect x="{left}" y="{top + 2}" width="{length}" height="{ROW - 4}" '
                f'fill="{COLOURS[index % len(COLOURS)]}"/>',
                _text(left + length + LETTER, top, f"{rate:,.0f}{ratio if index else ''}"),
            ]
        top += ROW + MARGIN
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" '
        f'height="{top}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def _text(x: int, top: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{top + ROW - 6}" {style}>{escape(text)}</text>'
