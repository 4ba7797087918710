"""Results as Markdown, ready for docs/performance.md."""

from html import escape
from pathlib import Path


def table(title: str, headings: list[str], rows: list[list]) -> None:
    print(f"\n### {title}\n")
    for row in (headings, ["---", *["---:"] * (len(headings) - 1)], *rows):
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 30 else f"{value:.2f}"
    return str(value)


def bars(path: Path, title: str, values: dict[str, float]) -> None:
    """A bar chart in SVG. The first bar is ours."""
    rows, longest = [], max(values.values())
    for place, (name, value) in enumerate(values.items()):
        top, width = 44 + 30 * place, max(2, round(400 * value / longest))
        rows.append(
            f'<text x="150" y="{top + 15}" text-anchor="end">{escape(name)}</text>'
            f'<rect x="160" y="{top}" width="{width}" height="21" fill="{"#9aa4b1" if place else "#1f6feb"}"/>'
            f'<text x="{168 + width}" y="{top + 15}">{_cell(value)}</text>\n'
        )
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{52 + 30 * len(rows)}" font-family="sans-serif"'
        f' font-size="14">\n<rect width="100%" height="100%" rx="6" fill="#fff"/>\n'
        f'<text x="14" y="26" font-weight="bold">{escape(title)}</text>\n{"".join(rows)}</svg>\n'
    )
