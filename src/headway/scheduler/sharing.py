"""How models share one device's time, and one pool of pages.

They go in rounds. First one model spends the time that all the streams can spare, on its prompts or
inputs. Then every other model that has streams takes a step, the one that is due soonest first.
"""

import math
from collections.abc import Iterable, Mapping

from headway.core.errors import Limit
from headway.scheduler.budget import AIM, decode_work, much_shorter
from headway.scheduler.scheduler import Scheduler, is_streaming


class Streams:
    """When each model's streams are next due a token, and how long that will take."""

    def __init__(self, last_steps: Mapping[Scheduler, float]) -> None:
        """`last_steps` has the moment at which each loaded model's last step ended."""
        works = {each: decode_work(list(filter(is_streaming, each.running))) for each in last_steps}
        self._seconds = {each: each.cost.predict(w) for each, w in works.items() if w.tokens}
        for each in last_steps:
            each.budget.elsewhere = sum(self._seconds.values()) - self._seconds.get(each, 0)
        self._due = {
            each: last_steps[each] + AIM * each.budget.itl_budget(works[each])
            for each in self._seconds
        }

    def soonest_first(self) -> list[Scheduler]:
        return sorted(self._due, key=self._due.__getitem__)

    def allowance(self, now: float, scheduler: Scheduler | None = None) -> float:
        """The seconds that this model's step, or other work, can take and leave no stream late."""
        allowed, others = math.inf, 0.0
        for each in self.soonest_first():
            others += 0 if each is scheduler else self._seconds[each]
            allowed = min(allowed, self._due[each] - now - (0 if each is scheduler else others))
        return max(0.0, allowed)


class PromptOrder:
    """Ranks all the models' prompts together, as one model's policy ranks its own."""

    def __init__(self) -> None:
        self._shorter_went_first = False

    def models(self, schedulers: Iterable[Scheduler], now: float) -> list[Scheduler]:
        """Those that have prompts to read, with the best claim first."""
        owners = {
            sequence: each
            for each in schedulers
            for sequence in (*each.running, each.next_to_start)
            if sequence and not is_streaming(sequence)
        }
        if len(set(owners.values())) < 2:
            return list(set(owners.values()))
        prompts = sorted(owners, key=lambda sequence: sequence.arrived_at)
        prompts = owners[prompts[0]].policy.rank_prompts(prompts, now)
        # A model gives half of its own step to its much shorter prompts. Across models they get
        # every other round.
        shorter = [each for each in much_shorter(prompts) if owners[each] is not owners[prompts[0]]]
        self._shorter_went_first = bool(shorter) and not self._shorter_went_first
        ranked = shorter + prompts if self._shorter_went_first else prompts
        return list(dict.fromkeys(owners[sequence] for sequence in ranked))


def promised_elsewhere(scheduler: Scheduler, others: Iterable[Scheduler]) -> int:
    """The pages that a model must leave: for others' growth, and for requests that came first."""
    own, promised = scheduler.next_to_start, 0
    for other in others:
        if other is scheduler or other.cache.pool is not scheduler.cache.pool:
            continue
        promised += other.cache.promised
        rival = other.next_to_start if other.binding is Limit.MEMORY else None
        if own and rival and rival.arrived_at < own.arrived_at:
            promised += other.cache.cost_to_start(rival)
    return promised
