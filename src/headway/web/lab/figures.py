"""Parts of Plotly figures. A colour is the name of a variable in base.css.

Plotly reads markup in its labels, so no text of a user's may go into a figure.
"""

from collections.abc import Iterable

from headway.web.lab.view import Json

Values = Iterable[float | str | None]

HATCHED = {
    "color": "--card",
    "pattern": {"shape": "/", "size": 6, "solidity": 0.3, "fgcolor": "--faint"},
}


def axis(title: str, **settings: object) -> Json:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": "--rule",
        "zeroline": False,
        "rangemode": "tozero",
        "fixedrange": True,
        "automargin": True,
        "hoverformat": ",.4~r",
        **settings,
    }


def log_axis(title: str, ticks: Iterable[int] = ()) -> Json:
    if values := list(ticks):
        labels = [f"{n // 1024}K" if n >= 1024 else str(n) for n in values]
        return axis(title, type="log", tickvals=values, ticktext=labels)
    return axis(title, type="log", dtick=1, tickformat=",~r")


def figure(data: list[Json], x: Json, y: Json, height: int = 270, **layout: object) -> Json:
    return {
        "data": data,
        "layout": {
            "xaxis": x,
            "yaxis": y,
            "height": height,
            "margin": {"t": 4, "r": 12, "b": 4, "l": 4},
            "font": {"color": "--muted", "size": 12},
            "paper_bgcolor": "--card",
            "plot_bgcolor": "--card",
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            **layout,
        },
    }


def curve(name: str, x: Values, y: Values, colour: str, **line: object) -> Json:
    style = {"color": colour, "width": 2.5, **line}
    return {"name": name, "x": list(x), "y": list(y), "mode": "lines", "line": style}


def dots(name: str, x: Values, y: Values, colour: str, symbol: str = "circle") -> Json:
    marker = {"color": colour, "size": 9, "symbol": symbol, "line": {"color": "--card", "width": 1}}
    return {"name": name, "x": list(x), "y": list(y), "mode": "markers", "marker": marker}


def level(name: str, x: Iterable[float], y: float) -> Json:
    """A dashed limit, across all of x."""
    values = list(x)
    return curve(name, [min(values), max(values)], [y, y], "--limit", dash="dash", width=1.5)


def bars(name: str, rows: Values, lengths: Values, colour: str | Json) -> Json:
    marker = {"color": colour} if isinstance(colour, str) else colour
    where = {"y": list(rows), "x": list(lengths), "orientation": "h"}
    return {"type": "bar", "name": name, "marker": marker, **where}


def upright(label: str, x: float, side: str = "left") -> Json:
    """A dotted line that marks a place on the x axis."""
    text = {"text": f" {label} ", "textposition": "end", "textangle": 0, "xanchor": side}
    return {
        "type": "line",
        "x0": x,
        "x1": x,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": {"color": "--muted", "width": 1.5, "dash": "dot"},
        "label": text | {"yanchor": "top", "font": {"color": "--ink"}},
    }
