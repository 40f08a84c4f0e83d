"""Plans for several devices and precisions, side by side."""

import html
from typing import Any, NamedTuple

from headway.web.sheet import Chart, Series, Sheet, Table, number

_LOAD = ("", "users on one replica", "replicas needed", "servable")
_COST = ("", "first token p90, ms", "gap p99, ms", "cost of a million tokens", "cost an hour")
_CHARTS = {"users": "Users on one replica", "cost_per_million_tokens": "Cost of a million tokens"}


class Compared(NamedTuple):
    profile: str
    quantization: str
    data: dict[str, Any]
    """That of a plan's sheet, or else an `error` that says why there is no plan."""

    @property
    def label(self) -> str:
        return self.profile + f", {self.quantization}" * (self.quantization != "none")

    @property
    def load_row(self) -> tuple[str, ...]:
        servable = "yes" if self.data["servable"] else "no"
        return self.label, self._with_interval("users"), self._with_interval("replicas"), servable

    @property
    def cost_row(self) -> tuple[str, ...]:
        data, report = self.data, self.data["report"]
        latencies = (report["ttft_ms"]["p90"], report["itl_ms"]["p99"]) if report else (None, None)
        costs = data["cost_per_million_tokens"], data["cost_per_hour"]
        return self.label, *map(number, (*latencies, *costs))

    def _with_interval(self, name: str) -> str:
        if not self.data[name]:
            return number(self.data[name])
        low, high = self.data[f"{name}_interval"]
        return f"{number(self.data[name])} ({number(low)} to {number(high) if high else 'any'})"


def comparison_sheet(model: str, compared: list[Compared]) -> Sheet:
    planned = [each for each in compared if "error" not in each.data]
    basis = max((each.data["basis"] for each in planned), key=len)
    tables = [
        Table("Load within the budgets", basis, [each.load_row for each in planned], _LOAD),
        Table("Latency and cost", basis, [each.cost_row for each in planned], _COST),
    ]
    sheet = Sheet(model, {"basis": basis}, tables)
    sheet.mark(list(dict.fromkeys(d for each in planned for d in each.data["guess_because"])), ())
    sheet.data["servable"] = any(each.data["servable"] for each in planned)
    sheet.data["plans"] = [
        {"profile": profile, "quantization": quantization, **data}
        for profile, quantization, data in compared
    ]
    for each in compared:
        if "error" in each.data:
            sheet.notes.append(f"There is no plan for {each.label}: {each.data['error']}.")
        elif causes := "; ".join(each.data["not_servable_because"]):
            sheet.notes.append(f"Headway could not serve {each.label}: {causes}.")
    # Plotly reads markup in its labels.
    labels = [html.escape(each.label, quote=False) for each in planned]
    for name, title in _CHARTS.items():
        if any(values := [each.data[name] for each in planned]):
            sheet.charts.append(Chart(title, basis, "", "", [Series("", labels, values)], "bars"))
    return sheet
