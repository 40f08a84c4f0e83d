"""Guesses need a step's result, so the engine gives up overlap only where they pay."""

import random

import pytest

from headway.core.step import Output
from headway.scheduler.config import SchedulerConfig
from headway.simulator.machine import Formula
from headway.speculation.draft_model import DraftModel
from headway.speculation.drafter import Drafter
from headway.speculation.grammar import GrammarGuesser
from headway.speculation.lookup import Lookup
from headway.speculation.speculator import Speculator
from tests.support.overlap import DeviceRig
from tests.support.rig import DEFAULTS

REPLY = 400
WORDS = 5000


def seconds_of(work):
    """As on a GPU: rows are all but free until there are many."""
    return 0.008 + 0.00002 * work.tokens + 0.0002 * max(0, work.tokens - 32)


def prose(length, seed):
    """Words of Zipf's frequencies, so that the common ones and a few pairs of them recur."""
    weights = [1 / rank for rank in range(1, WORDS + 1)]
    return random.Random(seed).choices(range(WORDS), weights, k=length)


def draws_from(text, step):
    ends = zip(step.starts, step.ends, strict=True)
    positions = [position for start, end in ends for position in range(start, end)]
    return [Output(text[positions[row] + 1], 0.0, []) for row in step.output_rows]


class Imitator:
    """A draft model that knows some of the text."""

    def __init__(self, text, accuracy):
        rng = random.Random(0)
        self._text = [token if rng.random() < accuracy else WORDS for token in text]

    def run(self, step):
        return draws_from(self._text, step)


def draft_model(text, accuracy, context=4096):
    limits = SchedulerConfig(**DEFAULTS | {"max_model_len": context})
    drafter = Drafter(Imitator(text, accuracy), Formula(lambda work: 0.001), limits, WORDS + 1)
    return DraftModel(drafter, WORDS + 1)


def write(text, *guessers):
    """The reply is the end of the text. Returns the rig."""
    rig = DeviceRig(engine_seconds=0.0003, seconds_of=seconds_of)
    rig.engine.speculator = Speculator(rig.scheduler, [Lookup(), *guessers, GrammarGuesser()])
    audit = rig.device.run_now
    rig.device.run_now = lambda step: audit(step) and draws_from(text, step)
    sequence = rig.submit(text[:-REPLY], REPLY)
    rig.drain()
    assert sequence.reply == text[-REPLY:]
    assert rig.engine.speculator
    return rig


def overlapped_share(rig):
    return rig.device.overlapped / rig.device.launched


@pytest.mark.parametrize("seed", range(3))
def test_fresh_prose_stays_overlapped(seed):
    assert overlapped_share(write(prose(200 + REPLY, seed))) > 0.95


def test_a_stream_that_copies_its_prompt_guesses():
    assert len(write(prose(REPLY, 0) * 2).steps) < REPLY / 7


def test_it_guesses_through_a_quotation_and_overlaps_on_either_side():
    prompt = prose(200, 0)
    rig = write(prompt + prose(150, 1) + prompt[50:150] + prose(150, 2))
    assert len(rig.steps) < 300 + 100 / 4
    assert rig.device.overlapped > 0.9 * 300


def test_a_good_draft_model_guesses():
    text = prose(200 + REPLY, 0)
    assert len(write(text, draft_model(text, 0.8)).steps) < REPLY / 2.5


@pytest.mark.parametrize(("accuracy", "context"), [(0.0, 4096), (1.0, 100)])
def test_one_that_is_useless_or_cannot_hold_the_prompt_leaves_it_overlapped(accuracy, context):
    text = prose(200 + REPLY, 0)
    assert overlapped_share(write(text, draft_model(text, accuracy, context))) > 0.9


def test_a_guesser_that_fails_while_a_step_runs_costs_no_reply(caplog):
    rig = DeviceRig()
    rig.engine.speculator = Speculator(rig.scheduler, [Lookup()])
    rig.engine.speculator.guessers[0].expects_guesses = lambda proposal: 1 / 0
    sequence = rig.submit(reply=9)
    rig.drain()
    assert sequence.reply_length == 9
    assert caplog.text.count("Speculation failed") == 1
