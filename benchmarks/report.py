"""Results as Markdown, ready for docs/performance.md."""


def table(title: str, headings: list[str], rows: list[list]) -> None:
    print(f"\n### {title}\n")
    for row in (headings, ["---", *["---:"] * (len(headings) - 1)], *rows):
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 30 else f"{value:.2f}"
    return str(value)
