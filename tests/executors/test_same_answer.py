"""A request's logprobs are bit-identical whatever else the engine does."""

from dataclasses import replace

import pytest

from headway import SamplingParams
from headway.backends.cpu import _native
from tests.support.checkpoints import SMOL
from tests.support.engines import engine_of, fingerprint, native, random_prompt

PARAMS = SamplingParams(
    max_tokens=24, ignore_eos=True, logprobs=3, seed=7, top_p=0.9, repetition_penalty=1.2
)
# Lengths on both sides of a page, a register tile and a 256-token segment of attention.
PROMPTS = [random_prompt(length) for length in (1, 15, 33, 250, 600, 7, 64, 257)]
FORMATS = [
    {},
    {"quantization": "int8"},
    {"quantization": "int4", "kv_cache_dtype": "int8"},
]


def answers(llm, prompts=PROMPTS, params=PARAMS):
    return [fingerprint(result) for result in llm.generate(prompts, params)]


def alone(folder, prompts=PROMPTS, **options):
    llm = native(folder, threads=1, enable_prefix_caching=False, **options)
    return [answers(llm, [prompt])[0] for prompt in prompts]


@pytest.mark.parametrize("formats", FORMATS, ids=str)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_in_a_crowd_at_any_chunk_size_and_thread_count(tiny, monkeypatch, instruction_set, formats):
    monkeypatch.setenv("HEADWAY_ISA", instruction_set)
    expected = alone(tiny, **formats)
    for chunk, threads, page in ((1, 2, 16), (13, 3, 48), (100, 2, 16), (2048, 5, 256)):
        options = {"max_num_batched_tokens": chunk, "threads": threads, "block_size": page}
        assert answers(native(tiny, **options, **formats)) == expected


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_after_preemption(tiny, formats, caching):
    prompts, params = [random_prompt(20, i) for i in range(8)], replace(PARAMS, max_tokens=150)
    tight = native(tiny, kv_cache_size="100KB", enable_prefix_caching=caching, **formats)
    assert answers(tight, prompts, params) == answers(native(tiny, **formats), prompts, params)
    assert engine_of(tight).scheduler.preemptions > 0


@pytest.mark.parametrize("baseline", [{"batching": "static"}, {"kv_layout": "contiguous"}], ids=str)
def test_on_the_baselines(tiny, baseline):
    assert answers(native(tiny, max_num_seqs=3, **baseline)) == alone(tiny)


def test_on_a_second_turn_from_the_prefix_cache(tiny):
    llm = native(tiny)
    (first,) = llm.generate(PROMPTS[4], PARAMS)
    second_turn = PROMPTS[4] + first.outputs[0].token_ids + random_prompt(9)
    (cached,) = llm.generate(second_turn, PARAMS)
    assert cached.num_cached_tokens == (600 + 23) // 16 * 16
    assert [fingerprint(cached)] == alone(tiny, [second_turn])


def test_choices_differ_and_the_first_is_the_reply_to_n_of_one(tiny):
    (choices,) = answers(native(tiny), [PROMPTS[3]], replace(PARAMS, n=4))
    assert [choices[:1]] == alone(tiny, [PROMPTS[3]])
    assert len({tuple(tokens) for tokens, _ in choices}) == 4


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_with_real_weights(quantization):
    prompts = [PROMPTS[i] for i in (0, 2, 3)]
    crowd = native(SMOL, quantization=quantization, max_num_batched_tokens=37, threads=3)
    assert answers(crowd, prompts) == alone(SMOL, prompts, quantization=quantization)
