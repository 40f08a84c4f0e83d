"""The device's sampler against the reference's, with different settings in each row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import SamplingParams
from headway.backends.cuda.device import find_device
from headway.backends.cuda.sampling import Wanted, read_output, sample
from headway.backends.reference.sampling import describe, draw
from headway.core.step import NO_TOKEN
from tests.executors.test_sampling import VOCABULARY, sampling_params, sequence_with

pytestmark = pytest.mark.triton

DEVICE = find_device()
LOGITS = torch.randn(5, VOCABULARY, generator=torch.Generator().manual_seed(0)) * 2


def outputs(logits, wanted):
    rows = sample(logits.to(DEVICE.place, copy=True), wanted, 20, DEVICE).tolist()
    return list(map(read_output, rows, wanted))


@settings(max_examples=150)
@given(st.lists(st.none() | sampling_params, min_size=1, max_size=5), st.integers(0, 2**64 - 1))
def test_draws_and_scores_are_the_references(rows, seed):
    wanted = [
        Wanted(0, sequence_with(params, seed, [int(logits.argmax())], row % 2), params.logprobs)
        if params
        else Wanted(17, None, 2)
        for row, (params, logits) in enumerate(zip(rows, LOGITS, strict=False))
    ]
    found = outputs(LOGITS[: len(rows)], wanted)
    for actual, each, logits in zip(found, wanted, LOGITS.numpy(), strict=False):
        token = draw(logits, each.draws_for) if each.draws_for else each.token
        expected = describe(logits, token, each.top_logprobs)
        assert actual.token == expected.token
        assert actual.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_row_that_overflowed_gives_no_token_and_spoils_no_other(broken):
    logits, sequence = LOGITS[:2].clone(), sequence_with(SamplingParams(top_p=0.9), 0)
    logits[0, 7] = broken
    first, second = outputs(logits, [Wanted(0, sequence, None)] * 2)
    assert (first.token, second.token) == (NO_TOKEN, draw(LOGITS[1].numpy(), sequence))
