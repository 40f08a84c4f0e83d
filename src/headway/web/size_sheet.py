"""The result of `headway size`."""

from headway.core.sizes import format_size
from headway.sizing.bounds import Sizing
from headway.web.sheet import Chart, Series, Sheet, Table, number

_MOST_ARRANGEMENTS = 16


def size_sheet(sizing: Sizing) -> Sheet:
    spec, users, context = sizing.wanted
    chosen, each = sizing.chosen, sizing.users_per_replica
    ceiling = sizing.decode_ceiling(each)
    arrangements = list(map(sizing.arrange, range(1, sizing.replicas + 1)))[-_MOST_ARRANGEMENTS:]
    counts, cards = spec.parameters, sizing.hardware.cards
    arrangements = [each._replace(devices=cards * each.devices) for each in arrangements]
    needed = sizing.devices_needed and cards * sizing.devices_needed
    sheet = Sheet(
        f"{spec.name} on {sizing.hardware.name}",
        {
            "basis": "bound",
            "bytes_per_request": sizing.held._asdict() | {"total": sizing.held.total},
            "allocated_bytes_per_request": sizing.allocated(sizing.wanted),
            "memory_bytes": sizing.memory,
            "reserve_bytes": sizing.reserve,
            "weight_bytes": spec.weight_bytes,
            "other_models_bytes": sizing.others_bytes,
            "kv_cache_bytes": sizing.pool(sizing.replicas_per_device),
            "parameters": counts and counts.total,
            "active_parameters": counts and counts.active,
            "max_users": chosen.max_users,
            "fits": chosen.fits,
            "devices_needed": needed,
            "tensor_parallel_size": cards,
            "hardware_source": sizing.hardware.source or None,
            "replicas": [arrangement._asdict() for arrangement in arrangements],
            "decode_ceiling_tok_s": ceiling,
            "total_decode_ceiling_tok_s": ceiling and ceiling * users,
            "compute_bound_batch": sizing.compute_takes_over_at,
        },
    )
    weights = sizing.replicas_per_device * spec.weight_bytes
    state = sizing.replicas_per_device * sizing.pool(sizing.replicas_per_device)
    parts = {
        "reserve": sizing.reserve,
        "weights": weights,
        "other models": sizing.others_bytes,
        "left for requests": state,
    }
    labels = {"weights": f"weights, from {spec.weights_from}"}
    rows = [(labels.get(name, name), format_size(size)) for name, size in parts.items() if size]
    if counts:
        active = f", {counts.active / 1e9:.3g}B of them active" * (counts.active < counts.total)
        rows.append(("parameters of the text model", f"{counts.total / 1e9:.3g}B{active}"))
    place = "Each device" if cards == 1 else f"The {cards} cards of a replica, together"
    kinds = zip(
        ("full-context cache", "sliding windows", "recurrent state"), sizing.held, strict=True
    )
    sheet.tables += [
        Table(place, "bound", [("memory", format_size(sizing.memory)), *rows]),
        Table(
            f"Each request of {context:,} tokens",
            "bound",
            [
                *((name, format_size(size)) for name, size in kinds),
                ("in whole pages", format_size(sizing.allocated(sizing.wanted))),
            ],
        ),
        Table(
            "Users that fit",
            "bound",
            [
                (str(a.replicas), str(a.devices), f"{a.max_users:,}", "yes" if a.fits else "no")
                for a in arrangements
            ],
            ("replicas", "devices", "users in all", f"holds {users:,}"),
        ),
    ]
    sheet.charts.append(
        Chart(
            f"{place}: memory",
            "bound",
            "",
            "GiB",
            [Series(name, ["device"], [size / 2**30]) for name, size in parts.items() if size],
            "bars",
        )
    )
    if ceiling:
        _add_speed(sheet, sizing, ceiling)
    if not chosen.fits:
        sheet.notes.append(
            f"{users:,} users do not fit: they need {sizing.devices_needed} replicas, on {needed} "
            "devices."
            if needed
            else "Not even one request fits beside the weights."
        )
    if cards > 1:
        sheet.notes.append(
            f"Each replica is split over {cards} cards. For a copy of the model on each card, "
            f"give --replicas {cards * sizing.replicas}."
        )
    if source := sizing.hardware.source:
        sheet.notes.append(f"The preset's figures are from {source}.")
    sheet.mark(
        [doubt for each in (sizing.wanted, *sizing.others) for doubt in each.spec.doubts],
        spec.obstacles,
    )
    sheet.notes.append(
        "This is a bound, not a benchmark: fitting in memory says nothing of latency. "
        "`headway plan` covers that."
    )
    return sheet


def _add_speed(sheet: Sheet, sizing: Sizing, ceiling: float) -> None:
    users, takeover = sizing.wanted.users, sizing.compute_takes_over_at
    rows = [
        ("one user alone", number(sizing.decode_ceiling(1), "tokens/s")),
        (f"each of {users:,} users", number(ceiling, "tokens/s")),
        ("all users together", number(ceiling * users, "tokens/s")),
    ]
    if sizing.peak:
        until = (
            f"up to {takeover:,} users; above that, by arithmetic" if takeover else "at any load"
        )
        rows.append(("speed is limited by bandwidth", until))
    bandwidth = number((sizing.hardware.bandwidth or 0) / 1e9, "GB/s")
    sheet.tables.append(Table(f"Decode ceiling at {bandwidth}", "bound", rows))
    most = max(2, sizing.users_per_replica, sizing.chosen.max_users // sizing.replicas)
    batches = sorted({max(1, most * step // 50) for step in range(51)})
    each = [sizing.decode_ceiling(batch) or 0 for batch in batches]
    total = [batch * speed for batch, speed in zip(batches, each, strict=True)]
    series = [Series("each user", batches, each), Series("together", batches, total)]
    sheet.charts.append(
        Chart("Bandwidth's ceiling", "bound", "users on a replica", "tokens/s", series)
    )
