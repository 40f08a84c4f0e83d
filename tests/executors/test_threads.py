"""How a step is cut for many threads: its results, its tasks and its joins."""

import os
from dataclasses import replace

import pytest

from benchmarks.profile_step import joins_a_layer
from benchmarks.steps import ready_step
from headway import SamplingParams
from headway.backends.cpu import _native, host
from headway.backends.cpu.trace import Stage, median_stages
from tests.support.checkpoints import FAMILIES, WIDE, WIDE_MIXTURE, write_checkpoint
from tests.support.engines import engine_of, fingerprint, native, random_prompt
from tests.support.gguf_blocks import write_mixed_gguf

PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, seed=3)
# Decoding goes from four rows down to one. The longest context has two segments.
PROMPTS = [random_prompt(length) for length in (270, 1, 30, 7)]
MODELS = {"dense": WIDE, "mixture": WIDE_MIXTURE, "mamba": FAMILIES["nemotron-h"]}
UNHURRIED = {"itl_budget_ms": 1e6, "speculation": False, "kv_cache_size": "64MiB"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp(name), vocab_size=1000, **fields)
        for name, fields in MODELS.items()
    }


def answers(folder, **options):
    params = [replace(PARAMS, max_tokens=6 - index) for index in range(len(PROMPTS))]
    return list(map(fingerprint, native(folder, **UNHURRIED, **options).generate(PROMPTS, params)))


@pytest.mark.parametrize("name", MODELS)
def test_the_same_answer_from_1_to_128_threads(folders, name):
    expected = answers(folders[name], threads=1)
    for threads in (2, 7, 32, 128):
        assert answers(folders[name], threads=threads) == expected, threads


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "mixture"])
def test_the_same_answer_at_every_thread_count(folders, name):
    expected = answers(folders[name], threads=1, quantization="int8")
    for threads in range(2, 129):
        assert answers(folders[name], threads=threads, quantization="int8") == expected, threads


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_strips_sum_as_whole_panels_do(folders, monkeypatch, instruction_set, quantization):
    monkeypatch.setenv("HEADWAY_ISA", instruction_set)

    def answer(threads):
        llm = native(folders["dense"], threads=threads, quantization=quantization, **UNHURRIED)
        return list(map(fingerprint, llm.generate(PROMPTS[1::2], PARAMS)))

    assert answer(5) == answer(1)


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4"]
)
def test_strips_of_a_files_own_types_do_too(tmp_path, monkeypatch, kind):
    file = write_mixed_gguf(tmp_path, [kind], inner=6400)
    for instruction_set in _native.instruction_sets():
        monkeypatch.setenv("HEADWAY_ISA", instruction_set)
        alone, shared = (native(file, threads=n, max_num_batched_tokens=3) for n in (1, 7))
        results = [llm.generate(PROMPTS[3], PARAMS)[0] for llm in (alone, shared)]
        assert fingerprint(results[0]) == fingerprint(results[1]), instruction_set


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_the_same_answer_on_made_up_nodes_of_unequal_cores(folders, monkeypatch, quantization):
    """In int8 the weights are mapped from the cache, and then copied to their nodes."""
    expected = answers(folders["mixture"], threads=1, quantization=quantization)
    kinds = [(0, 1.0), (0, 0.4), (5, 1.0), (5, 1.0), (5, 0.6), (2, 0.3)]
    places = [_native.Place([], node, speed, False) for node, speed in kinds]
    monkeypatch.setattr(host, "places", lambda threads: places)
    assert answers(folders["mixture"], quantization=quantization) == expected


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ([], "thread count"),
        ([([], 0, 0.0)], "speed"),
        ([([-1], 0, 1.0)], "negative"),
        ([([], 0, 1.0), ([], 1, 1.0), ([], 0, 1.0)], "consecutive"),
    ],
)
def test_places_are_checked(kinds, message):
    with pytest.raises(ValueError, match=message):
        _native.Model("portable", [_native.Place(*kind, False) for kind in kinds])


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinity")
def test_the_calling_thread_keeps_its_affinity(tiny):
    before = os.sched_getaffinity(0)
    engine = engine_of(native(tiny))
    engine.executor.run(ready_step(engine, 1, 1, 20))
    assert os.sched_getaffinity(0) == before


def traced(folder, threads, *shape):
    model = native(folder, **UNHURRIED)._model
    return model, model.engine.executor.trace(ready_step(model.engine, *shape), threads)


@pytest.mark.parametrize("shape", [(1, 1, 20), (1, 1, 900), (4, 1, 300)], ids=str)
@pytest.mark.parametrize("threads", [2, 32, 128])
@pytest.mark.parametrize(("name", "most"), [("dense", 5), ("mixture", 6)])
def test_decoding_joins_at_most_six_times_a_layer(folders, name, most, threads, shape):
    assert 4 <= joins_a_layer(*traced(folders[name], threads, *shape)) <= most


@pytest.mark.parametrize("rows", [1, 512])
def test_a_product_with_2048_outputs_has_tasks_for_128_threads(tmp_path, rows):
    fields = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 2}
    _, stages = traced(write_checkpoint(tmp_path, vocab_size=1000, **fields), 128, 1, rows, 512)
    down = next(stage for stage in stages if stage.name == "linear 1024x2048")
    assert len(down.jobs[0]) >= 128


def test_a_prompt_has_attention_and_recurrence_tasks_for_128_threads(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
    fields = FAMILIES["qwen3.5"] | heads | {"linear_value_head_dim": 128}
    _, stages = traced(write_checkpoint(tmp_path, vocab_size=1000, **fields), 128, 1, 512, 512)
    for name in ("convolution", "recurrence", "attention"):
        first = next(stage for stage in stages if stage.name == name)
        assert len(first.jobs[0]) >= 128, name


@pytest.mark.parametrize(
    ("tasks", "cores", "least"),
    [([1] * 8, 4, 2), ([1] * 5, 4, 2), ([9, 1, 1], 2, 9), ([3, 3, 2, 2, 2], 2, 6), ([1, 2], 8, 2)],
)
def test_the_bound_counts_work_the_longest_task_and_tasks_that_do_not_divide(tasks, cores, least):
    stage = Stage("", 10, [tasks, tasks])
    assert stage.least_seconds(cores) == 10 + 2 * least
    assert (stage.work, stage.critical_path) == (10 + 2 * sum(tasks), 10 + 2 * max(tasks))


def test_an_interruption_does_not_count_as_a_task():
    traces = [[Stage("a", 1, [tasks])] for tasks in ([50, 2], [1, 50], [1, 2])]
    assert median_stages(traces) == [Stage("a", 1, [[1, 2]])]
