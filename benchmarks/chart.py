"""A bar chart as SVG, legible on a light page and on a dark one."""

from typing import NamedTuple
from xml.sax.saxutils import escape

WIDTH, LABEL_WIDTH, LONGEST_BAR, TOP, ROW = 740, 270, 390, 68, 32

_STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #fff } .note { fill: #59636e; font-size: 13px } .peer { fill: #afb8c1 }
.ours { fill: #1f6feb } .strong { font-weight: 600 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .note { fill: #9198a1 } .peer { fill: #484f58 }
}
"""


class Bar(NamedTuple):
    label: str
    ratio: float
    ours: bool


def draw(title, note, bars):
    scale = LONGEST_BAR / max(bar.ratio for bar in bars)
    height = TOP + ROW * len(bars) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f'<rect class="page" width="{WIDTH}" height="{height}" rx="8"/>',
        f'<text class="strong" x="16" y="28">{escape(title)}</text>',
        f'<text class="note" x="16" y="48">{escape(note)}</text>',
    ]
    for index, bar in enumerate(sorted(bars, key=lambda bar: -bar.ratio)):
        y, length = TOP + ROW * index, bar.ratio * scale
        text = f'<text class="{"strong" if bar.ours else ""}" y="{y + 16}"'
        parts += [
            f'{text} x="{LABEL_WIDTH - 10}" text-anchor="end">{escape(bar.label)}</text>',
            f'<rect class="{"ours" if bar.ours else "peer"}" x="{LABEL_WIDTH}" y="{y}" '
            f'width="{length:.1f}" height="22" rx="3"/>',
            f'{text} x="{LABEL_WIDTH + length + 8:.1f}">{bar.ratio:.2f}&#215;</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
