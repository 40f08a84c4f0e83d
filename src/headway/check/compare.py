"""Runs the steps on an executor, and judges its logprobs by those of the reference."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headway.backends.reference.layers import Floats
from headway.check import steps
from headway.check.expected import Rounding, Text, expected_logits
from headway.check.shortened import Shortened
from headway.core.sampling import MAX_LOGPROBS
from headway.core.step import DRAW, Executor, Output
from headway.scheduler.config import SchedulerConfig

# A back end may be this many times as far from the reference as the imitated rounding is.
_TYPICAL_MARGIN, _WORST_MARGIN = 3, 4


class Finding(NamedTuple):
    """Errors are in logprobs, as shares of the standard deviation of a token's logits."""

    case: str
    typical_error: float
    typical_limit: float
    worst_error: float
    """It leaves out near ties between experts, and the one worst token if that is finite.

    A recurrent layer's norm now and then magnifies one token's rounding tenfold.
    """
    worst_limit: float

    @property
    def passed(self) -> bool:
        return self.typical_error <= self.typical_limit and self.worst_error <= self.worst_limit


def compare(
    executor: Executor,
    limits: SchedulerConfig,
    model: Shortened,
    rounding: Rounding,
    with_guesses: bool,
) -> list[Finding]:
    cases = steps.cases(with_guesses)
    texts = steps.texts_for(cases, model.program.vocab_size)
    logits, rounded_logits, is_firm = expected_logits(model.program, model, texts, rounding)
    exact, rounded = _log_softmax(logits), _log_softmax(rounded_logits)
    spreads = np.maximum(logits.std(axis=1), 1e-6)
    likeliest = np.argsort(-exact, axis=1)[:, :MAX_LOGPROBS]
    usual = np.sqrt((np.take_along_axis(rounded - exact, likeliest, 1) ** 2).mean(axis=1)) / spreads
    typical_limit = _TYPICAL_MARGIN * float(np.median(usual))
    worst_limit = max(typical_limit, _WORST_MARGIN * float(usual[is_firm].max(initial=0)))

    places = [(slot, position) for slot, text in enumerate(texts) for position in text.outputs]
    row_of = {place: row for row, place in enumerate(places)}
    executor.run(steps.first_step(steps.prompts_of(texts), steps.PARAMS, limits))
    findings = []
    for case in cases:
        errors, firm_errors = [], [0.0, 0.0]
        for place, output, is_drawn in _run(executor, case, texts, len(limits.costs.groups)):
            row = row_of[place]
            errors.append(_error(output, is_drawn, exact[row]) / float(spreads[row]))
            if is_firm[row]:
                firm_errors.append(errors[-1])
        typical = sorted(errors)[(len(errors) - 1) // 2]
        worst = math.inf if math.inf in errors else sorted(firm_errors)[-2]
        findings.append(Finding(case.name, typical, typical_limit, worst, worst_limit))
    return findings


def _run(
    executor: Executor, case: steps.Case, texts: list[Text], groups: int
) -> Iterator[tuple[tuple[int, int], Output, bool]]:
    """For each output that is compared: its slot and position, itself, and whether it drew."""
    for chunks in case.steps:
        step = steps.step_input(chunks, [text.tokens for text in texts], groups, MAX_LOGPROBS)
        outputs, first = executor.run(step), 0
        for chunk in chunks:
            for index, position in enumerate(steps.compared_positions(chunk), first):
                yield (chunk.slot, position), outputs[index], step.targets[index] == DRAW
            first += chunk.outputs


def _error(output: Output, is_drawn: bool, exact: Floats) -> float:
    """The root mean square over the tokens that the output lists."""
    listed = [(output.token, output.logprob), *output.top]
    if not all(0 <= token < len(exact) for token, _ in listed):
        return math.inf
    errors = [logprob - float(exact[token]) for token, logprob in listed]
    if is_drawn:
        # The draw is greedy. Another token may win a near tie, but with much the same logprob.
        errors.append(output.logprob - float(exact.max()))
    error = math.sqrt(sum(each * each for each in errors) / len(errors))
    return error if math.isfinite(error) else math.inf


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs
