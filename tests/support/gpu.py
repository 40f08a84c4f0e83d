"""Engines on the cuda executor, and their distance from the reference."""

from unittest.mock import patch

import numpy as np

from headway import SamplingParams
from headway.engine import warmup
from tests.support.engines import engine_of, native, prompt_logprobs, reference

SCORED = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=0, seed=3)


def cuda(folder, **options):
    # The interpreter is so slow that the default budget would cut prompts to crumbs.
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 77, "itl_budget_ms": 1e6}
    # Timing long contexts at start-up would take it longer than most tests.
    with patch.object(warmup, "_SHAPES", warmup._SHAPES[2:4]):
        return native(folder, device="cuda", **small | options)


def count_replays(llm):
    graphs, sizes = engine_of(llm).executor._graphs, []
    for size, replay in graphs.items():
        graphs[size] = lambda size=size, replay=replay: sizes.append(size) or replay()
    return sizes


def mean_error(folder, results, part):
    """The reference scores the text that was produced, so a different draw does not matter."""
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    scored = reference(folder).generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = []
    for result, expected in zip(results, map(prompt_logprobs, scored), strict=True):
        split, (output,) = len(result.prompt_token_ids) - 1, result.outputs
        if part == "prompt":
            errors += list(prompt_logprobs(result) - expected[:split])
        else:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            errors += list([entry[token].logprob for token, entry in pairs] - expected[split:])
    return np.abs(errors).mean()
