"""What `headway fleet --dry-run` shows."""

from collections import Counter

from headway.core.sizes import format_size
from headway.fleet.placement import Demand
from headway.web.sheet import Sheet, Table

_SHORT_REQUEST = 1024


def placement_sheet(title: str, demands: list[Demand]) -> Sheet:
    sheet = Sheet(title, {"basis": "bound", "models": []})
    needs, places, promises = [], [], []
    for demand in demands:
        name, replicas, context = (
            demand.entry.name,
            demand.entry.replicas,
            demand.limits.max_model_len,
        )
        sizes = {"weights": demand.weights, "reserve": demand.reserve, "pool": demand.pool}
        lengths = sorted({min(_SHORT_REQUEST, context), context})
        at_once = {length: replicas.min * demand.at_once(length) for length in lengths}
        sheet.data["models"].append(
            {"name": name, "nodes": demand.nodes, "cores": demand.cores, "at_once": at_once}
            | {f"{part}_bytes": size for part, size in sizes.items()}
        )
        needs.append((name, f"{demand.cores:g}", *map(format_size, sizes.values())))
        places += [(name, node, str(count)) for node, count in Counter(demand.nodes).items()]
        for length, count in at_once.items():
            most = len(demand.nodes) * demand.at_once(length)
            scaled = f", or {most:,} scaled up" * (most > count)
            promises.append((name, f"{length:,}", f"{count:,}{scaled}"))
        if len(demand.nodes) < replicas.max:
            sheet.notes.append(f"Only {len(demand.nodes)} of {name}'s {replicas.max} replicas fit.")
    sheet.tables += [
        Table("Each replica", "bound", needs, ("model", "cores", "weights", "reserve", "pool")),
        Table("Placement", "bound", places, ("model", "node", "replicas")),
        Table("Requests at once", "bound", promises, ("model", "tokens in each", "requests")),
    ]
    sheet.notes.append("These are the limits of memory and slots. For latency, see `headway plan`.")
    return sheet
