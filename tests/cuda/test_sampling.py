"""The device's sampler against the reference's, with different settings in each row."""

import random
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import SamplingParams
from headway.backends.cuda.device import find_device
from headway.backends.cuda.draws import LastDraws
from headway.backends.cuda.penalties import Penalties
from headway.backends.cuda.sampling import read_outputs, sample
from headway.backends.reference import sampling as reference
from headway.core.step import DRAW, NO_TOKEN
from tests.executors.test_sampling import VOCABULARY, row_of, sampling_params, step_with

pytestmark = [pytest.mark.triton, pytest.mark.slow]

DEVICE = find_device()
LOGITS = torch.randn(5, VOCABULARY, generator=torch.Generator().manual_seed(0)) * 2


def outputs(logits, rows, penalties=None):
    penalties = penalties or Penalties(DEVICE, VOCABULARY, LastDraws())
    penalties.count([row for row in rows if row.target == DRAW])
    found = sample(logits.to(DEVICE.place, copy=True), rows, 20, penalties, DEVICE)
    return read_outputs(DEVICE.download(found)(), rows)


def assert_as_the_reference(rows, penalties=None):
    found = outputs(LOGITS[: len(rows)], rows, penalties)
    for actual, row, logits in zip(found, rows, LOGITS.numpy(), strict=False):
        expected = reference.sample(logits, row)
        assert actual.token == expected.token
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)


@settings(max_examples=150)
@given(st.lists(st.none() | sampling_params, min_size=1, max_size=5), st.integers(0, 2**64 - 1))
def test_draws_and_scores_are_the_references(each, seed):
    scoring = row_of(step_with(SamplingParams(logprobs=2), seed))._replace(target=17)
    rows = [
        row_of(step_with(params, seed, [int(logits.argmax())], slot % 2, slot))
        if params
        else scoring
        for slot, (params, logits) in enumerate(zip(each, LOGITS, strict=False))
    ]
    assert_as_the_reference(rows)


def test_penalties_count_kept_tokens_and_forget_wrong_guesses_and_earlier_requests():
    # The bias confines the draws to the few tokens that the penalties then choose among.
    bias = dict.fromkeys(range(12), 50)
    params = SamplingParams(temperature=0, frequency_penalty=2, logit_bias=bias)
    penalties, rng = Penalties(DEVICE, VOCABULARY, LastDraws()), random.Random(0)
    for _ in range(2):
        row = row_of(step_with(params, 0))
        for position in range(30, 70, 2):
            guesses = rng.choices(range(12), k=4)
            row.slot.tokens[position - 1 :] = array("i", [rng.randrange(12), *guesses])
            rows = [row._replace(position=position + ahead) for ahead in range(5)]
            assert_as_the_reference(rows, penalties)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_row_that_overflowed_gives_no_token_and_spoils_no_other(broken):
    logits, row = LOGITS[:2].clone(), row_of(step_with(SamplingParams(top_p=0.9), 0))
    logits[0, 7] = broken
    first, second = outputs(logits, [row] * 2)
    assert (first.token, second.token) == (NO_TOKEN, reference.draw(LOGITS[1].numpy(), row))
