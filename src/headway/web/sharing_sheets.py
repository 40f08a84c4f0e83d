"""The parts of a plan that are about encoders, and about models that share a process."""

import math
from collections.abc import Sequence

from headway.core.sizes import format_size
from headway.planner.sharing import Share, bulk_rate, input_seconds
from headway.simulator.machine import Machine
from headway.web.sheet import Sheet, Table, number

# A queue grows without bound as a server nears its capacity.
_MOST_USE = 0.8


def encoder_table(machine: Machine, lengths: list[int]) -> Table:
    rows = [
        (f"{n:,}", number(1000 * input_seconds(machine, n), "ms"), number(bulk_rate(machine, n)))
        for n in lengths
    ]
    return Table("Inputs", machine.basis, rows, ("tokens", "one alone", "a second, in bulk"))


def usual_lengths(machine: Machine) -> list[int]:
    most = machine.max_context or 512
    return sorted({min(length, most) for length in (16, 128, 512)})


def encoder_sheet(machine: Machine, length: int, rate: float | None) -> Sheet:
    capacity = bulk_rate(machine, length)
    replicas = math.ceil(rate / (_MOST_USE * capacity)) if rate else None
    data = {"basis": machine.basis, "input_tokens": length, "inputs_per_second": capacity}
    notes = [f"One replica takes {number(capacity)} inputs of {length:,} tokens a second."]
    if replicas:
        notes.append(
            f"The fewest replicas for {number(rate)} a second is {replicas}, with each at most "
            f"{_MOST_USE:.0%} busy."
        )
    table = encoder_table(machine, sorted({length, *usual_lengths(machine)}))
    sheet = Sheet(machine.name, data | {"replicas": replicas}, [table], notes)
    sheet.mark(machine.doubts, machine.obstacles)
    return sheet


def add_shares(sheet: Sheet, model: str, shares: Sequence[Share], basis: str) -> None:
    rows = [(m, number(rate), f"{time:.0%}", format_size(size)) for m, rate, time, size in shares]
    rows.append((model, "-", f"{1 - sum(each.time for each in shares):.0%}", "the rest"))
    header = ("model", "requests/s", "time", "memory")
    sheet.tables.append(Table("The models of each replica", basis, rows, header))
    sheet.data["beside"] = [each._asdict() for each in shares]
