"""Steps that run ahead of what the host knows: guesses, and tokens that are still on the device."""

from dataclasses import replace

import numpy as np
import pytest

from headway import SamplingParams
from headway.core.step import PENDING
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.engines import engine_of, fingerprint, random_prompt
from tests.support.gpu import SCORED, SMALL_HYBRID, cuda, mean_error
from tests.support.guesses import Informed, make_rows_free
from tests.support.prediction_heads import Head

pytestmark = [pytest.mark.triton, pytest.mark.slow]

# The bias leaves the draws no choice, so that rounding cannot lead a reply away from its guesses.
FORCED = replace(SCORED, max_tokens=14, logit_bias={7: 100})


def test_overlap_changes_no_token_even_with_penalties(tiny):
    params = [
        replace(SCORED, logit_bias=dict.fromkeys(range(9, 13), 30), frequency_penalty=2),
        replace(SCORED, temperature=0, logit_bias={20: 12}, repetition_penalty=9),
    ]
    prompts, steps = [random_prompt(9), random_prompt(3)], []
    llm = cuda(tiny, enable_prefix_caching=False, max_num_seqs=2)
    launch = engine_of(llm).executor.launch
    engine_of(llm).executor.launch = lambda step: steps.append(step) or launch(step)
    overlapped = llm.generate(prompts, params)
    assert sum(PENDING in step.tokens for step in steps) >= 8

    class InTurn:
        def run(self, step):
            return launch(step)()

    engine_of(llm).executor = InTurn()
    in_turn = llm.generate(prompts, params)
    assert list(map(fingerprint, overlapped)) == list(map(fingerprint, in_turn))


@pytest.mark.parametrize("fields", [SMALL_HYBRID, FAMILIES["mistral"]], ids=["hybrid", "sliding"])
def test_wrong_guesses_leave_no_trace(tmp_path, fields):
    folder, prompts = write_checkpoint(tmp_path, **fields), [random_prompt(44), random_prompt(3)]
    llm = cuda(folder, speculation=True)
    replies = {tuple(prompt): [7] * FORCED.max_tokens for prompt in prompts}
    engine_of(llm).speculator.guessers[0] = Informed(replies, 0.6)
    tally = make_rows_free(engine_of(llm))
    results = llm.generate(prompts, FORCED)
    assert 0 < tally.kept < tally.guessed
    assert mean_error(folder, results, "reply") < 0.03


def test_a_model_is_its_own_good_draft(tiny):
    llm = cuda(tiny, speculation=True, draft_model=str(tiny), enforce_eager=True)
    tally = make_rows_free(engine_of(llm))
    results = llm.generate(random_prompt(9), replace(SCORED, temperature=0))
    assert tally.kept >= 4
    assert mean_error(tiny, results, "reply") < 0.03


def test_a_prediction_head_guesses_as_transformers_does(tmp_path):
    folder = write_checkpoint(tmp_path, **SMALL_HYBRID)
    head, llm, checked = Head(folder), cuda(folder, speculation=True), []
    guesser = engine_of(llm).speculator.guessers[1]
    next_guesses = guesser.next_guesses

    def compared(proposal, made):
        guesses = next_guesses(proposal, made)
        for (sequence, earlier), guess in zip(made.items(), guesses, strict=True):
            tokens = sequence.tokens(0, sequence.length).tolist()
            logits = head.logits(tokens, [each.token for each in earlier])
            checked.append(logits.max() - logits[guess.token])
        return guesses

    guesser.next_guesses = compared
    make_rows_free(engine_of(llm))
    llm.generate(random_prompt(9), SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
    assert len(checked) >= 3
    assert np.max(checked) < 0.1
