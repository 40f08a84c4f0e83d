"""A sheet as one HTML page that needs no network."""

from importlib.resources import files
from typing import Any

import jinja2

from headway.web.sheet import Chart, Sheet

PLOTLY = files("plotly") / "package_data/plotly.min.js"
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("headway.web"), autoescape=True)

_STYLES: dict[str, dict[str, Any]] = {
    "lines": {"mode": "lines"},
    "points": {"mode": "lines+markers"},
    "stacked": {"mode": "lines", "stackgroup": "all", "line": {"width": 0.5, "shape": "hv"}},
    "spans": {"mode": "lines", "line": {"width": 4}},
    "bars": {"type": "bar"},
}


def _figure(chart: Chart) -> dict[str, Any]:
    return {
        "data": [{**series._asdict(), **_STYLES[chart.kind]} for series in chart.series],
        "layout": {
            "xaxis": {"title": {"text": chart.x_label}},
            "yaxis": {"title": {"text": chart.y_label}, "rangemode": "tozero"},
            "barmode": "stack",
            "showlegend": len(chart.series) > 1,
            "height": 340,
            "margin": {"t": 10, "r": 10},
        },
        "config": {"responsive": True, "displayModeBar": False},
    }


def render_page(sheet: Sheet) -> str:
    return TEMPLATES.get_template("sheet.html").render(
        sheet=sheet, figures=list(map(_figure, sheet.charts)), plotly=PLOTLY.read_text("utf-8")
    )
