"""How full each of the four limits is, and whether the engine is making progress at all."""

import math
from typing import Any

from headway.core.errors import Limit
from headway.core.sizes import format_size
from headway.engine.engine import Engine
from headway.engine.headroom import Headroom
from headway.loader.model import Running
from headway.loader.together import Models
from headway.scheduler.budget import DEFAULT_BUDGET
from headway.server.errors import KEY_LIMIT
from headway.web.dashboard.history import History
from headway.web.sheet import number

_RECENT_SECONDS = 3
_STALL_SECONDS = 3
_STALL_MULTIPLE = 3


def stall(engine: Engine, history: History, now: float) -> str | None:
    """The engine fails itself only after half a minute, and an operator wants to know sooner."""
    scheduler, step = engine.scheduler, engine.current_step
    live = [*scheduler.running, *scheduler.preempted, *scheduler.waiting]
    is_on_disk = scheduler.open_until == -math.inf
    if engine.failure or not live or is_on_disk:
        return None
    seconds = now - max(history.last_step_at, min(sequence.arrived_at for sequence in live))
    if seconds < max(_STALL_SECONDS, _STALL_MULTIPLE * step.predicted if step else 0):
        return None
    return f"The engine has not finished a step for {seconds:.0f} s, and requests are waiting."


def limits(model: Running, history: History, now: float) -> list[dict[str, Any]]:
    binding = _binding(model.engine, history, now)
    readings = {
        Limit.MEMORY: _memory(model),
        Limit.SLOTS: _slots(model.engine, history, now),
        Limit.QUEUE: _queue(model.engine, now),
        Limit.LATENCY: _latency(model.engine, history, now, binding is Limit.LATENCY),
    }
    return [{"name": name, "binds": name is binding} | each for name, each in readings.items()]


def headroom(now: Headroom) -> dict[str, Any]:
    if not now.capacity:
        return _reading(0, "-", "", "It is known once some requests have been answered.")
    note = (
        f"{number(now.rate)} requests/s came in the last {now.seconds:.0f} s, and about "
        f"{number(now.capacity)} could be served. The {now.binding} limit would bind first."
    )
    return _reading(now.used, f"{now.used:.0%}", "of capacity is taken", note)


def machine_headroom(used: float, models: Models) -> dict[str, Any]:
    note = "The models take turns, so their shares add up."
    if residents := models.residents:
        taken, budget = format_size(residents.taken), format_size(residents.budget)
        note += f" They hold {taken} of the {budget} of memory that they may have."
    return _reading(used, f"{used:.0%}", "of the machine is taken, by all its models", note)


def _binding(engine: Engine, history: History, now: float) -> Limit | None:
    scheduler = engine.scheduler
    waiting = len(scheduler.waiting) + len(scheduler.preempted)
    if engine.failure:
        return None
    if scheduler.binding and 0 < scheduler.config.max_queue <= waiting:
        return Limit.QUEUE
    if history.last_refusal and history.last_refusal[0] >= now - _RECENT_SECONDS:
        return history.last_refusal[1]
    return scheduler.binding


def _reading(share: float, value: str, of: str, note: str) -> dict[str, Any]:
    return {"share": min(1, share), "value": value, "of": of, "note": note}


def _memory(model: Running) -> dict[str, Any]:
    scheduler = model.engine.scheduler
    if model.program.is_encoder:
        return _reading(0, "-", "it keeps no cache", "")
    pool, unit = scheduler.cache.pool, model.pool_unit
    held, size = format_size(pool.held * unit), format_size(pool.size * unit)
    note = f"{len(scheduler.preempted):,} preempted" if scheduler.preempted else ""
    return _reading(pool.held / pool.size, held, f"of {size} held", note)


def _slots(engine: Engine, history: History, now: float) -> dict[str, Any]:
    running, slots = len(engine.scheduler.running), engine.scheduler.config.slots
    groups, _ = history.refused.since(now - _RECENT_SECONDS)
    at_key_limit = any(group.last.cause == KEY_LIMIT for group in groups)
    note = "a key is at its own max_concurrent" if at_key_limit else ""
    return _reading(running / slots, f"{running:,}", f"of {slots:,} in use", note)


def _queue(engine: Engine, now: float) -> dict[str, Any]:
    scheduler, most = engine.scheduler, engine.scheduler.config.max_queue
    arrivals = [sequence.arrived_at for sequence in list(scheduler.waiting)]
    waiting = len(arrivals) + len(scheduler.preempted)
    note = f"the oldest for {max(0, now - min(arrivals)):.1f} s" if arrivals else ""
    return _reading(waiting / max(1, most), f"{waiting:,}", f"of {most:,} waiting", note)


def _latency(engine: Engine, history: History, now: float, binds: bool) -> dict[str, Any]:
    scheduler, config = engine.scheduler, engine.scheduler.config
    recent = [each for each in list(history.seconds) if each.number >= now - _RECENT_SECONDS]
    budget = recent[-1].gap_budget if recent else config.itl_budget or DEFAULT_BUDGET
    gaps = [second.gap.worst for second in recent]
    # A stream that has stalled is in a gap that no token has ended yet.
    for sequence in [*scheduler.running, *scheduler.preempted]:
        if sequence.last_token_at and not sequence.finish:
            gaps.append(now - sequence.last_token_at)
    gap = max([0, *gaps])
    note = "over budget" if gap > budget else ""
    if binds and scheduler.binding is not Limit.LATENCY and config.ttft_budget:
        note = f"first tokens would miss {number(1000 * config.ttft_budget, 'ms')}"
    of = f"worst gap, of {number(1000 * budget, 'ms')}"
    return _reading(gap / budget, number(1000 * gap, "ms"), of, note)
