"""Loads a real server, so that a profile can be fitted to its steps.

The load comes over HTTP, so that the profile includes what serving takes from the same cores.
"""

import json
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.loadtest.client import Endpoint, load_test
from headway.loadtest.encoder_load import send_inputs
from headway.loadtest.fit import LEAST_STEPS, fit_profile, read_run
from headway.loadtest.launch import launch
from headway.loadtest.real_text import measured_guesses, send_real_text
from headway.simulator.profile import Profile
from headway.sizing.describe import Holding, read_spec
from headway.workloads.report import Timing
from headway.workloads.workload import Request, Workload

Record = dict[str, Any]

# Users, their prompts' and replies' lengths, and the phase's share of the time.
_PHASES = [
    (1, (16, 200), (8, 32), 0.14),
    (4, (16, 300), (16, 96), 0.18),
    (12, (16, 200), (32, 160), 0.2),
    (48, (8, 32), (16, 160), 0.18),
    (3, (600, 2000), (32, 96), 0.3),
]
# Each phase runs twice, so that a drift in the machine's speed is not taken for a phase's cost.
_PASSES = 2
# Of the time, on top of the phases.
_REAL_TEXT_SHARE = 0.2
# An encoder's steps are short, and of one kind.
_ENCODER_SHARE = 0.25


def calibrate(
    model: str, options: Options, seconds: float, on_progress: Callable[[float], None]
) -> Profile:
    """`on_progress` is told each share of the work as it is done."""
    task = read_spec(model, Holding(weights=0), options.revision).task
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        open_door = replace(
            options,
            trace=trace,
            max_queue=None,
            ttft_budget_ms=None,
            queue_timeout=None,
            request_timeout=None,
        )
        with launch(model, open_door) as endpoint:
            header = json.loads(trace.read_text().splitlines()[0])
            context = header["config"]["max_model_len"]
            if task == "generate":
                timings = _send_prompts(endpoint, context, options, seconds, on_progress)
            else:
                waits = send_inputs(endpoint, task, context, seconds * _ENCODER_SHARE)
                on_progress(1)
        # The server was killed, perhaps in the middle of its last line.
        records = list(map(json.loads, trace.read_text().split("\n")[:-1]))
        run = read_run(trace)
    if len(run.steps) < LEAST_STEPS:
        raise OptionError(f"only {len(run.steps)} steps ran in {seconds:g} s; raise --seconds")
    around = _request_seconds(timings, records) if task == "generate" else _around(waits, records)
    measured = {"request_seconds": around, "guesses": measured_guesses(records)}
    return fit_profile(run, model, options).model_copy(update=measured)


def _send_prompts(
    endpoint: Endpoint,
    context: int,
    options: Options,
    seconds: float,
    on_progress: Callable[[float], None],
) -> list[Timing]:
    rng, half, timings = random.Random(0), context // 2, []
    # First, while the server has learned nothing from random tokens.
    if options.speculation:
        send_real_text(endpoint, seconds * _REAL_TEXT_SHARE)
    for users, prompts, replies, share in _PHASES * _PASSES:
        requests = [
            Request(0, min(half, rng.randint(*prompts)), min(half, rng.randint(*replies)))
            for _ in range(10_000)
        ]
        duration = seconds * share / _PASSES
        timings += load_test(endpoint, Workload(requests, users), seconds=duration).timings
        on_progress(share / _PASSES)
    return timings


def _around(waits: list[float | None], records: list[Record]) -> float:
    """What the client of an encoder waited for one input, beyond its steps."""
    served = (r["finished_at"] - r["started_at"] for r in records if r["type"] == "request")
    extra = [wait - own for wait, own in zip(waits, served, strict=False) if wait]
    return max(0.0, statistics.median(extra or [0.0]))


def _request_seconds(timings: list[Timing], records: list[Record]) -> float:
    """What the client waited for a first token, beyond what the engine saw."""
    seen = [t.token_times[0] - t.sent for t in timings if t.token_times]
    known = [
        r["first_token_at"] - r["arrived_at"]
        for r in records
        if r.get("first_token_at") and not r["user"]
    ]
    # The quickest of each are the same requests: those that had the server to themselves.
    count = max(1, min(len(seen), len(known)) // 8)
    extra = [a - b for a, b in zip(sorted(seen)[:count], sorted(known), strict=False)]
    return max(0.0, statistics.median(extra or [0.0]))
