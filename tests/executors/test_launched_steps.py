"""Overlap changes no token or logprob of the real kernels, which here run behind `launch`."""

import random
from dataclasses import replace

import pytest

from headway import SamplingParams
from headway.speculation.prediction_head import PredictionHead
from tests.speculation.test_exact import (
    cancel_during_a_step,
    random_requests,
    replies_of,
    tight_pool,
)
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.engines import engine_of, fingerprint, native, random_prompt
from tests.support.guesses import inform, make_rows_free
from tests.support.overlap import Launching
from tests.support.prediction_heads import Head


@pytest.fixture(autouse=True)
def _overlap_however_slow(monkeypatch):
    monkeypatch.setattr("headway.engine.engine._MOST_SECONDS_AHEAD", 1e9)


def launching(llm):
    engine = engine_of(llm)
    engine.executor = Launching(engine.executor)
    return engine.executor


def everything(results):
    return [(fingerprint(each), each.prompt_logprobs) for each in results]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5", "nemotron-h"])
def test_under_any_sampling_chunking_and_shortage_of_pages(tmp_path, name):
    folder = write_checkpoint(tmp_path, **FAMILIES.get(name, {}))
    plain = native(folder, speculation=False, enable_prefix_caching=False)
    for seed in range(2):
        rng = random.Random(f"{name} {seed}")
        prompts, params = random_requests(rng)
        params[1], params[2] = replace(params[1], n=3), replace(params[2], prompt_logprobs=1)
        expected = plain.generate(prompts, params)
        llm = native(
            folder,
            kv_cache_size=tight_pool(folder, 220) if seed else "16MiB",
            max_num_batched_tokens=12 if seed else 64,
            speculation=False,
        )
        device, engine = launching(llm), engine_of(llm)
        cancel_during_a_step(engine, prompts[0], 8)
        assert everything(llm.generate(prompts, params))[1:] == everything(expected[1:])
        assert device.overlapped > 0.8 * device.launched
        assert (engine.current_step, engine.scheduler.cache.pool.held) == (None, 0)

        # These go on from the replies, and so read the pages beside the rows that were thrown away.
        turns = [[*each.prompt_token_ids, *each.outputs[0].token_ids, 7] for each in expected]
        short = SamplingParams(max_tokens=3, logprobs=1, seed=1)
        assert everything(llm.generate(turns, short)) == everything(plain.generate(turns, short))


def test_with_guesses_now_and_then(tmp_path):
    folder, rng = write_checkpoint(tmp_path, **FAMILIES["qwen3.5"]), random.Random(0)
    prompts, params = random_requests(rng)
    expected = native(folder, speculation=False).generate(prompts, params)
    llm = native(folder)
    device, engine = launching(llm), engine_of(llm)
    tally = inform(engine, replies_of(expected), 0.7)
    guesser = engine.speculator.guessers[0]
    guesser.guess = lambda proposal, guess=guesser.guess: rng.random() < 0.5 and guess(proposal)
    guesser.expects_guesses = lambda proposal: rng.random() < 0.3
    assert everything(llm.generate(prompts, params)) == everything(expected)
    assert min(tally.kept, device.pending) > 20
    assert engine.speculator


def test_a_prediction_head_sees_every_step_until_it_proves_useless(tmp_path):
    Head(write_checkpoint(tmp_path, **FAMILIES["qwen3.5"]))
    prompt, params = random_prompt(60), SamplingParams(max_tokens=200, ignore_eos=True, seed=0)
    llm = native(tmp_path, max_num_batched_tokens=24)
    device, engine = launching(llm), engine_of(llm)
    (head,) = [each for each in engine.speculator.guessers if isinstance(each, PredictionHead)]
    engine.speculator.guessers = [head]
    tally = make_rows_free(engine)
    expected = native(tmp_path, speculation=False).generate(prompt, params)
    assert everything(llm.generate(prompt, params)) == everything(expected)
    assert tally.guessed > 10
    assert device.overlapped > 100
    assert engine.speculator


def test_a_servers_replies_usage_and_metrics_count_no_row_past_a_stop_token(serve):
    def outcome(server):
        answers = [
            server.complete(max_tokens=80, n=2, seed=seed, stop_token_ids=list(range(20, 50))).json
            for seed in range(3)
        ]
        names = ("vllm:generation_tokens_total", "headway:tenant_tokens_total")
        return [(each["choices"], each["usage"]) for each in answers], [*map(server.metric, names)]

    server = serve()
    device = server.model.engine.executor = Launching(server.gate._executor)
    replies, counts = outcome(server)
    assert (replies, counts) == outcome(serve())
    assert "stop" in [choice["finish_reason"] for choices, _ in replies for choice in choices]
    assert device.pending > 10
