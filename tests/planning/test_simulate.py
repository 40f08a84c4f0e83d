"""`headway simulate` against figures worked out by hand, theory, and the real engine."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import SamplingParams
from headway.config.options import Options
from headway.simulator.machine import Formula, find_machine
from headway.simulator.replica import Replica
from headway.simulator.simulator import simulate
from headway.workloads.options import WorkloadOptions, make_workload
from tests.planning.test_size import LLAMA_8B
from tests.support.commands import as_json, printed, refusal, write_trace
from tests.support.engines import engine_of, native, random_prompt
from tests.support.servers import Gate


@pytest.fixture
def unit(tmp_path):
    def run(rows, *flags):
        trace = write_trace(tmp_path, rows)
        return as_json("simulate", "--workload", trace, "--profile", "unit", *flags)

    return run


def test_a_static_batch_of_four_wastes_sixty_percent(unit):
    rows = [(0, 1, reply) for reply in (10, 20, 30, 100)]
    result = unit(rows, "--batching", "static", "--max-num-seqs", 4)
    assert (result["wasted_fraction"], result["idle_slot_steps"]) == (0.6, 240)


def test_active_counts_fall_as_replies_end(unit):
    assert unit([(0, 1, 2), (0, 1, 1), (0, 1, 3)])["active_per_step"] == [3, 2, 1]


def test_latencies_and_goodput_of_a_queue_for_one_slot(unit):
    flags = ["--max-num-seqs", 1, "--max-queue", 1, "--max-num-batched-tokens", 10]
    result = unit([(0, 25, 4)] * 3, *flags)
    assert (result["completed"], result["rejected"], result["causes"]) == (2, 1, {"queue": 1})
    means = [result[f"{name}_ms"]["mean"] for name in ("queue", "ttft", "itl", "e2e")]
    assert means == [(0 + 6) / 2, (3 + 9) / 2, 1, (6 + 12) / 2]
    assert result["slo_attainment"] == 2 / 3
    assert result["goodput_tok_s"] == result["output_tok_s"] == pytest.approx(8 / 0.012)
    assert result["timeline"]["done"][-1] == 3


def test_a_missed_budget_counts_against_goodput(unit):
    result = unit([(0, 30, 4), (1, 5, 6)], "--max-num-batched-tokens", 10, "--ttft-budget-ms", 1)
    assert (result["completed"], result["slo_attainment"]) == (2, 0.5)
    assert result["goodput_tok_s"] == pytest.approx(0.6 * result["output_tok_s"])


def test_reserved_and_rounding_waste(unit):
    paged = unit([(0, 1, 8)], "--block-size", 4)
    assert (paged["rounding_waste"], paged["reserved_waste"]) == (12 / 48, 0)
    flags = ["--block-size", 4, "--kv-layout", "contiguous", "--max-model-len", 20]
    contiguous = unit([(0, 1, 8)], *flags)
    assert (contiguous["rounding_waste"], contiguous["reserved_waste"]) == (12 / 160, 112 / 160)


def test_unit_steps_have_no_limit_unless_a_flag_sets_one(unit):
    rows = [(0, 1, 1)] * 2000 + [(0, 200_000, 1)]
    assert unit(rows)["completed"] == 2001
    assert unit(rows, "--max-model-len", 100)["causes"] == {"context_length_exceeded": 1}


def test_replicas_share_the_load(unit):
    rows, flags = [(0, 1, 10)] * 6, ["--max-num-seqs", 1]
    durations = [unit(rows, *flags, "--replicas", n)["duration_s"] for n in (1, 2, 3)]
    assert durations == pytest.approx([0.06, 0.03, 0.02])


def test_one_slot_under_poisson_arrivals_waits_as_queueing_theory_says():
    load = ["--rate", 60, "--requests", 6000, "--prompt-tokens", 1, "--reply-tokens", 10]
    result = as_json("simulate", "--profile", "unit", "--max-num-seqs", 1, *load)
    assert result["queue_ms"]["mean"] == pytest.approx(0.6 * 10 / (2 * (1 - 0.6)), rel=0.1)


def test_the_steps_are_those_that_the_real_engine_takes(unit, tiny):
    shapes = [(40, 90), (7, 120), (100, 30), (33, 75), (64, 64), (5, 5)]
    llm = native(
        tiny, max_num_seqs=4, max_num_batched_tokens=48, kv_cache_size=16 * 6144, speculation=False
    )
    engine = engine_of(llm)
    gate = engine.executor = Gate(engine)
    llm.generate(
        [random_prompt(prompt) for prompt, _ in shapes],
        [SamplingParams(max_tokens=reply, ignore_eos=True) for _, reply in shapes],
    )
    flags = ["--max-num-seqs", 4, "--max-num-batched-tokens", 48, "--kv-cache-size", 16 * 6144]
    result = unit([(0, *shape) for shape in shapes], "--model", tiny, *flags)
    assert result["steps"] == len(gate.plans)
    assert result["preemptions"] == engine.scheduler.preemptions > 0


@settings(max_examples=40)
@given(
    load=st.sampled_from(
        [{"rate": 3}, {"rate": 30}, {"concurrency": 5}, {"users": 9, "think_time": 0.3}]
    ),
    seed=st.integers(0, 9),
    replicas=st.integers(1, 2),
    options=st.builds(
        Options,
        max_num_seqs=st.sampled_from([2, 64]),
        kv_cache_size=st.sampled_from(["700", None]),
        batching=st.sampled_from(["continuous", "static"]),
    ),
)
def test_taking_steady_steps_at_once_changes_nothing(load, seed, replicas, options):
    # With more tenants, shares would round, and that would break ties.
    mixed = WorkloadOptions(requests=25, tenants=2, cancel_fraction=0.2, seed=seed, **load)
    workload = make_workload(mixed)
    machine = replace(
        find_machine("unit", None, options),
        make_cost=lambda: Formula(lambda w: 1e-3 + 1.01e-5 * w.tokens + 1.03e-7 * w.context),
        noise=[1.0, 3.1, 0.7],
        longer_noise=[(1.03e-3, [0.9, 1.3]), (1.06e-3, [2.2, 0.5, 1.0, 1.1])],
        between_steps=(1e-4, 1e-5),
    )

    def run():
        timings, use = simulate(workload, machine, machine.limits(options, workload), replicas)
        times = [time for timing in timings for time in timing.token_times]
        return [*times, use.steps, use.idle_slot_steps, use.rounding_waste, use.preemptions]

    quick = run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replica, "plan_steady_steps", lambda self: self.now)
        assert quick == pytest.approx(run(), rel=1e-9)


def test_a_device_stands_in_for_a_profile_and_is_marked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    command = ["simulate", "--profile", "h100", "--model", tmp_path, "--concurrency", 1]
    floor_ms = 1000 * 15e9 / 3350e9
    assert floor_ms < as_json(*command)["itl_ms"]["p50"] < 2 * floor_ms
    assert "estimated" in printed(*command)
    assert "--model" in refusal("simulate", "--profile", "h100")
    assert "is not a file" in refusal("simulate", "--profile", "h1000")
