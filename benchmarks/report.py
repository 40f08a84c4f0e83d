"""Puts tables and charts into the pages under docs/."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(page: Path | None, name: str, text: str) -> None:
    """Prints the text, and puts it between the page's two `<!-- name -->` marks."""
    print(text)
    if page:
        mark = f"<!-- {name} -->"
        block = re.compile(f"{mark}.*{mark}", re.DOTALL)
        updated, found = block.subn(lambda _: f"{mark}\n{text}\n{mark}", page.read_text())
        if not found:
            raise SystemExit(f"{page} has no pair of {mark} marks")
        page.write_text(updated)


def save_chart(chart: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Text stays text and ids stay fixed, so that the file is small and changes only with the data.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "headway"}):
        chart.savefig(path, metadata={"Date": None})
