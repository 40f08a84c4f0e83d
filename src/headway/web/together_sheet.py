"""The result of `headway size` for several models, or for an encoder."""

from headway.core.sizes import format_size
from headway.sizing.together import Together
from headway.web.sheet import Chart, Series, Sheet, Table

_HEADER = ("model", "task", "weights", "buffers", "context", "such requests")


def together_sheet(together: Together, device: str) -> Sheet:
    members, least = together.members, together.least
    models = [
        {
            "name": each.name,
            "task": each.task,
            "weight_bytes": each.needs.weights,
            "working_bytes": each.needs.working,
            "max_model_len": each.context,
            "max_users": together.requests(each),
        }
        for each in members
    ]
    data = {"memory_bytes": together.memory, "least_bytes": least, "fits": together.fits}
    rows = [
        (
            *(each.name, each.task, format_size(each.needs.weights)),
            *(format_size(each.needs.working), f"{each.context:,}"),
            f"{together.requests(each):,}" if each.request_bytes else "-",
        )
        for each in members
    ]
    parts = {
        "the process, estimated": together.process,
        "weights": sum(each.needs.weights for each in members),
        "buffers": sum(each.needs.working for each in members),
        "the cache for one request": max(each.needs.least_pool for each in members),
    }
    whole = [*parts.items(), ("all loaded at once", least), ("available", together.memory)]
    verdict = "Everything stays loaded."
    if not together.fits:
        verdict = "The models do not fit together, so they would load on demand and take turns."
    bars = [Series(name, ["memory"], [size / 2**30]) for name, size in parts.items()]
    return Sheet(
        f"One process on {device}",
        {"basis": "bound", **data, "models": models},
        [
            Table("Each model", "bound", rows, _HEADER),
            Table("The whole", "bound", [(name, format_size(size)) for name, size in whole]),
        ],
        [
            verdict,
            "Fitting in memory says nothing of latency. `headway plan --beside` covers that.",
        ],
        [Chart("All loaded at once", "bound", "", "GiB", bars, "bars")],
    )
