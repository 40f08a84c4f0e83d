"""Fits a profile to the steps in a server's trace."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.config.options import CALIBRATED_OPTIONS, Options, calibrated_options
from headway.core.errors import OptionError
from headway.core.options import flag_of
from headway.core.sequence import GuessCounts
from headway.scheduler.cost import TERMS, Work, features, fit_non_negative
from headway.simulator.profile import FitError, Guesses, Profile, StateBytes, StepSeconds
from headway.sizing.describe import Holding, read_spec
from headway.workloads.guessing import Guessing
from headway.workloads.own_trace import guess_counts, run_of, type_of
from headway.workloads.records import Record, json_lines
from headway.workloads.tables import open_limited

Step = dict[str, Any]
Floats = NDArray[np.float64]

LEAST_STEPS = 30

_KNEES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_NOISE_STEPS, _LEAST_NOISE_STEPS = 1500, 30
_HELD_OUT_RUN = 8
_LATEST = 50_000
_LONGEST_STEP = 3600
_STEP_FIELDS = ("started_at", "seconds", "sequences", *Work._fields)
_GUESS_FIELDS = ("guessed", "drafting_seconds")


@dataclass
class Run:
    """The latest of what one run of a server recorded."""

    header: Record
    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=_LATEST))
    replies: deque[tuple[int, GuessCounts]] = field(default_factory=lambda: deque(maxlen=_LATEST))

    def add(self, record: Record) -> None:
        if "image_seconds" in record.fields:
            return  # A profile has no term for a vision tower.
        if record.fields["type"] == "step":
            names = [*_STEP_FIELDS, *(record.fields.keys() & _GUESS_FIELDS)]
            step = dict.fromkeys(_GUESS_FIELDS, 0.0) | {name: record.number(name) for name in names}
            # A longer one is a machine that was asleep.
            if step["seconds"] + step["drafting_seconds"] < _LONGEST_STEP:
                self.steps.append(step)
        elif counts := guess_counts(record):
            self.replies.append((record.whole("output_tokens"), counts))

    def options(self, given: Options) -> Options:
        """As the server had them. A version 1 trace does not say, so there the flags must."""
        if "options" not in self.header.fields:
            return given
        fields = self.header.part("options").fields
        recorded = {name: fields.get(name, getattr(Options, name)) for name in CALIBRATED_OPTIONS}
        if not isinstance(recorded["draft_model"], str | None):
            raise OptionError("the trace's header has a draft_model that is not a name")
        for name, value in calibrated_options(given).items():
            if value not in (getattr(Options, name), recorded[name]):
                raise OptionError(f"the trace was not made with {flag_of(name)} {value}")
        return replace(given, **recorded)


def read_run(path: Path) -> Run:
    """The last run that has enough steps, if any has."""
    runs: list[Run] = []
    with open_limited(path) as file:
        # A server that is running, or was killed, may be in the middle of its last line.
        for record in json_lines(path, (line for line in file if line.endswith("\n"))):
            name = run_of(record)
            own = next((run for run in reversed(runs) if run_of(run.header) == name), None)
            if type_of(record) != "header":
                if own:
                    own.add(record)
            elif not (name and own):
                runs = [*[run for run in runs if len(run.steps) >= LEAST_STEPS][-1:], Run(record)]
    if not runs:
        raise OptionError(f"{path} has no header; `headway serve --trace` writes one")
    return runs[-1] if len(runs[-1].steps) >= LEAST_STEPS else runs[0]


def fit_profile(run: Run, model: str, options: Options) -> Profile:
    """Only the model's config is read."""
    limits, steps = run.header.part("config"), list(run.steps)
    spec = read_spec(model, Holding(kv_dtype=options.kv_cache_dtype, weights=0), options.revision)
    unit = max(1, spec.footprint.unit(limits.whole("block_size", 1)))
    # An encoder's files may allow less than its config does.
    context = spec.max_context if spec.task == "generate" else None
    fixed, each = _between_steps(steps)
    return Profile(
        model=model,
        task=spec.task,
        machine=str(run.header.fields.get("machine")),
        **calibrated_options(options),
        max_context=context or limits.whole("max_model_len", 2),
        pool_bytes=limits.whole("pages", 1, 2**60 // unit) * unit,
        state_bytes=StateBytes.of(spec.footprint),
        between_steps=fixed,
        between_steps_per_sequence=each,
        request_seconds=0,
        guesses=fit_guesses(run.replies, steps),
        **fit_steps(steps, spec.parameters.routed_share if spec.parameters else 0.0),
    )


def fit_guesses(replies: Iterable[tuple[int, GuessCounts]], steps: list[Step]) -> Guesses | None:
    guessing = Guessing.of(replies)
    # A model makes a guess for all of a step's streams at once.
    rounds = sum(step["guessed"] / max(1, step["sequences"]) for step in steps)
    if not guessing or not rounds:
        return None
    drafting = sum(step["drafting_seconds"] for step in steps)
    return Guesses(**guessing._asdict(), seconds=drafting / rounds)


def _fit(rows: Floats, seconds: Floats) -> Floats:
    """Errors count relative to the prediction; relative to the measurement, the mean comes low."""
    scale = seconds
    for _ in range(4):
        weights = np.array(fit_non_negative(rows / scale[:, None], seconds / scale))
        scale = np.maximum(rows @ weights, 1e-9)
    return weights


def work_of(step: Step) -> Work:
    return Work(*(step[name] for name in Work._fields))


def fit_steps(steps: list[Step], routed_share: float = 0.0) -> dict[str, Any]:
    """The profile's fields that come from step times."""
    seconds = np.array([max(step["seconds"], 1e-6) for step in steps])
    works = list(map(work_of, steps))
    held_out = np.arange(len(steps)) // _HELD_OUT_RUN % 4 == 1

    def attempt(knee: int) -> tuple[float, int, Floats, Floats]:
        rows = np.array([features(work, knee, routed_share) for work in works], dtype=float)
        weights = _fit(rows[~held_out], seconds[~held_out])
        ratios = seconds / np.maximum(rows @ weights, 1e-9)
        return float(np.abs(np.log(ratios[~held_out])).mean()), knee, weights, ratios

    _, knee, weights, ratios = min(map(attempt, _KNEES), key=lambda fit: fit[0])
    median, p90 = np.percentile(np.abs(1 / ratios[held_out] - 1), [50, 90])
    stretches = [part.mean() for part in np.array_split(ratios, 10)]
    noise, *longer = _noise_by_length(seconds / ratios, ratios)
    return {
        "knee": knee,
        "routed_share": routed_share,
        "step_seconds": StepSeconds(**dict(zip(TERMS, weights.tolist(), strict=True))),
        "speed_spread": min(0.9, float(np.percentile(np.abs(np.subtract(stretches, 1)), 80))),
        "error": FitError(steps=int(held_out.sum()), median=median, p90=p90),
        "noise": noise[1],
        "longer_noise": longer,
    }


def _noise_by_length(predicted: Floats, ratios: Floats) -> list[tuple[float, list[float]]]:
    """Bands of steps by their least seconds, shortest first. Each spans a factor of two or more."""
    bands, most = [], np.inf
    while len(left := np.sort(predicted[predicted < most])):
        least = min(left[-1] / 2, left[-min(len(left), _LEAST_NOISE_STEPS)])
        if (left < least).sum() < _LEAST_NOISE_STEPS:
            least = 0.0
        bands.append((float(least), _noise_of(ratios[(least <= predicted) & (predicted < most)])))
        most = least
    return bands[::-1]


def _noise_of(ratios: Floats) -> list[float]:
    # Stretches from all through the run, each long enough to keep how one step resembles the next.
    # Shuffled, or a short simulation would replay only the speed of the calibration's start.
    runs = np.array_split(ratios, -(-len(ratios) // 25))
    random.Random(0).shuffle(runs)
    noise = np.concatenate(runs)[:_NOISE_STEPS]
    return list(np.clip(noise / noise.mean(), 0.01, 1000).round(2).tolist())


def _between_steps(steps: list[Step]) -> list[float]:
    """Only where a sequence went on from one step to the next, so the engine was not idle."""
    pauses = [
        (
            one["sequences"],
            two["started_at"] - two["drafting_seconds"] - one["started_at"] - one["seconds"],
        )
        for one, two in pairwise(steps)
        if two["context"] > two["tokens"]
    ]
    if not pauses:
        return [0.0, 0.0]
    sequences, seconds = np.array(pauses).T
    rows = np.stack([np.ones(len(pauses)), sequences], axis=1)
    return fit_non_negative(rows, np.minimum(seconds, np.percentile(seconds, 99)))
