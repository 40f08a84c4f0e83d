"""Recent requests as rows of coloured spans."""

from itertools import islice, pairwise
from typing import Any

from headway.core.sequence import Finish, Tenant
from headway.scheduler.scheduler import Scheduler
from headway.web.dashboard.history import History, Life

_SECONDS = 30
_MOST_ROWS, _MOST_RUNNING, _MOST_WAITING = 40, 24, 6


def name_of(tenant: Tenant) -> str:
    return " / ".join(filter(None, (tenant.key, tenant.user))) or "anonymous"


def timeline(scheduler: Scheduler, history: History, now: float) -> dict[str, Any]:
    """With too many to draw, it keeps the newest of each kind, so that a newcomer always shows."""
    live = [
        *list(islice(reversed(scheduler.waiting), _MOST_WAITING)),
        *scheduler.preempted[-_MOST_WAITING:],
        *list(scheduler.running)[-_MOST_RUNNING:],
    ]
    lives = {sequence.id: history.life(sequence) for sequence in live}
    for life in reversed(list(history.ended)):
        if len(lives) < _MOST_ROWS and (life.ended or now) > now - _SECONDS:
            lives[life.id] = life
    rows = sorted(lives.values(), key=lambda life: -life.arrived)
    return {
        "seconds": _SECONDS,
        "rows": [_row(life, now) for life in rows],
        "hidden": max(0, scheduler.live - len(live)),
    }


def _row(life: Life, now: float) -> dict[str, Any]:
    end = life.ended or now
    first_token = life.first_token or end
    moments = life.arrived, life.started or end, first_token, end
    spans = list(zip(("waiting", "prefill", "decode"), pairwise(moments), strict=True))
    spans += [("preempted", pause) for pause in list(pairwise([*life.pauses, end]))[::2]]
    state = "decode" if life.first_token else "prefill" if life.started else "waiting"
    if life.finish:
        state = "done" if life.finish in (Finish.STOP, Finish.LENGTH) else life.finish
    elif len(life.pauses) % 2:
        state = "preempted"

    def place(moment: float) -> float:
        return round(min(1, max(0, 1 - (now - moment) / _SECONDS)), 4)

    return {
        "id": life.id,
        "tenant": name_of(life.tenant),
        "tokens": f"{life.prompt:,} + {life.reply:,}",
        "state": state,
        "spans": [[name, place(a), place(b)] for name, (a, b) in spans if a < b and place(b)],
        "end": life.ended and place(life.ended),
    }
