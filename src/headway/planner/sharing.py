"""What an encoder can do, and what other models in the process take from the planned one."""

import math
from dataclasses import replace
from typing import NamedTuple

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.scheduler.budget import AIM
from headway.scheduler.cost import Work
from headway.simulator.machine import Machine

_TOKENS_IN_BULK = 1024


class Beside(NamedTuple):
    """Another model's load on each replica."""

    name: str
    rate: float
    """Requests a second, or for an encoder, inputs."""
    prompt: int
    reply: int = 0

    @staticmethod
    def parse(text: str) -> "Beside":
        name, *numbers = text.split(",")
        try:
            rate, *lengths = numbers
            beside = Beside(name, float(rate), *map(int, lengths))
            if 0 <= beside.rate < 1e9 and 0 < beside.prompt < 2**30 and 0 <= beside.reply < 2**30:
                return beside
        except (ValueError, TypeError):
            pass
        raise OptionError(f"--beside takes MODEL,RATE,PROMPT[,REPLY], not {text!r}")


class Share(NamedTuple):
    model: str
    rate: float
    time: float
    """As a fraction of the device's."""
    memory: int


def input_seconds(machine: Machine, length: int, count: int = 1) -> float:
    """For each input of an encoder, when `count` of them share a request."""
    if machine.max_context and length > machine.max_context:
        raise OptionError(f"{machine.name} takes {machine.max_context} tokens, and not {length}")
    work = Work(tokens=count * length, pairs=count * length**2)
    return machine.request_seconds + machine.make_cost().predict(work) / count


def bulk_rate(machine: Machine, length: int) -> float:
    """Tokenising overlaps the steps, but on the same cores, so it is counted in full."""
    return 1 / input_seconds(machine, length, math.ceil(_TOKENS_IN_BULK / length))


def share_of(beside: Beside, own: Machine, options: Options) -> Share:
    """`own` is the other model by itself, on the same device."""
    name, rate, prompt, reply = beside
    name = own.profile.model if own.profile else name
    if (own.task == "generate") != bool(reply):
        raise OptionError(f"--beside {name}: give a reply's length only for a model that generates")
    if not reply:
        time = rate * input_seconds(own, prompt)
        # Beside a GPU, an encoder runs on the CPU.
        return Share(name, rate, 0, 0) if own.is_gpu else Share(name, rate, time, own.weight_bytes)
    # On a busy device its streams take one step in each round, and a round fills the budget.
    round_seconds = AIM * (options.itl_budget_ms or 0) / 1000
    streams, cost = rate * reply * round_seconds, own.make_cost()
    batch = max(1, math.ceil(streams))
    step = cost.predict(Work(batch, batch, batch * (prompt + reply // 2)))
    time = rate * (cost.predict(Work().plus_chunk(0, prompt, 1)) + reply * step / batch)
    cache = batch * own.footprint.allocated(prompt + reply, options.block_size)
    return Share(name, rate, time, own.weight_bytes + cache)


def what_is_left(machine: Machine, shares: list[Share]) -> Machine:
    time, memory = sum(each.time for each in shares), sum(each.memory for each in shares)
    if time >= 1:
        raise OptionError(f"the models beside it would take {time:.0%} of the device's time")
    if machine.pool_bytes and memory >= machine.pool_bytes:
        raise OptionError("the models beside it would leave no memory for a cache")
    pool = machine.pool_bytes and machine.pool_bytes - memory
    return replace(machine.slowed(1 / (1 - time)), pool_bytes=pool)
