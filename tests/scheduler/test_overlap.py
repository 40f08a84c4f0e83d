"""The next step is launched while this one runs. The device and the clock are simulated."""

import random
from collections import Counter, defaultdict
from concurrent.futures import Future
from itertools import pairwise

import pytest

from headway.core.errors import EngineError
from headway.core.request import Tenant
from headway.core.sampling import SamplingParams
from headway.core.sequence import Finish
from headway.core.step import NO_TOKEN, PageRelease
from headway.engine.thread import STUCK_SECONDS, EngineThread
from headway.models.footprint import PageCosts
from tests.scheduler.test_invariants import GROUPS
from tests.support.overlap import DeviceRig
from tests.support.rig import next_token

CONTEXT = 48


def true_reply(sequence):
    request, tokens = sequence.request, sequence.request.prompt.tolist()
    while len(tokens) < request.max_length:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[sequence.prompt_length :]


def random_rig(rng):
    costs = PageCosts(tuple(rng.choices(GROUPS, k=rng.randint(1, 3))))
    return DeviceRig(
        costs=costs,
        pages=costs.of(CONTEXT, 4) + rng.choice([0, 4, 10, 200]),
        max_model_len=CONTEXT,
        max_num_seqs=rng.choice([1, 4, 6]),
        max_num_batched_tokens=rng.choice([1, 3, 8, 8, 64, 64]),
        itl_budget=rng.choice([None, 0.021]),
        policy=rng.choice(["fair", "fcfs"]),
        batching=rng.choice(["continuous", "continuous", "static"]),
        kv_layout=rng.choice(["paged"] * 4 + ["contiguous"]),
        prefix_caching=rng.random() < 0.8,
    )


def submit_at_random(rig, rng, earlier):
    """Some prompts go on from an earlier reply, and so read the pages that it left."""
    prompt = [rng.randrange(2)] * rng.choice([0, rng.randrange(20)])
    if earlier and rng.random() < 0.5:
        before = rng.choice(earlier)
        prompt = before.tokens(0, min(before.length, CONTEXT - 12)).tolist()
    n = rng.choice([1, 1, 3])
    request = rig.submit(
        prompt + rng.choices(range(3), k=rng.randint(1, 8)),
        rng.choice([0, 1, 5, 20, CONTEXT]),
        n=n,
        tenant=Tenant(user=rng.choice("ab")),
        priority=rng.choice([0, 0, -1]),
        stop_ids=frozenset(rng.choice([[], [], [2]])),
        timeout=rng.choice([None, None, None, 0.15]),
        params=SamplingParams(prompt_logprobs=rng.choice([None, None, 0])),
    )
    return request if n > 1 else [request]


def run_random_traffic(seed):
    rng = random.Random(seed)
    rig, admitted, cancelled = random_rig(rng), [], set()
    updates = defaultdict(list)
    rig.engine.deliver = lambda new: [updates[each.sequence].append(each) for each in new]
    for _ in range(80):
        if rng.random() < 0.15:
            admitted += submit_at_random(rig, rng, admitted)
        if admitted and rng.random() < 0.05:
            cancelled.add(sequence := rng.choice(admitted))
            rig.engine.cancel(sequence)
        assert rig.engine.step() or not rig.scheduler.live
        cache = rig.scheduler.cache
        growth = sum(map(cache.expected_growth, rig.scheduler.running))
        assert cache.spare == cache.pool.available - growth
    rig.drain()

    assert rig.scheduler.cache.pool.held == 0
    for sequence in admitted:
        own, expected = updates[sequence], true_reply(sequence)
        assert [each.finish for each in own] == [None] * (len(own) - 1) + [sequence.finish]
        assert [each.drawn.token for each in own if each.drawn] == sequence.reply
        assert sequence.reply == expected[: sequence.reply_length]
        if sequence.finish in (Finish.STOP, Finish.LENGTH):
            assert sequence.reply == expected
            scored = [output.token for each in own for output in each.scored]
            is_scored = sequence.params.prompt_logprobs is not None
            assert scored == (sequence.request.prompt[1:].tolist() if is_scored else [])
        else:
            assert sequence in cancelled or sequence.finish is Finish.TIMEOUT
    return Counter(
        steps=rig.device.launched,
        overlapped=rig.device.overlapped,
        pending=rig.device.pending,
        preemptions=rig.scheduler.preemptions,
        cached=sum(sequence.cached_tokens for sequence in admitted),
        thrown=sum(step.work.tokens > sum(b - a for _, a, b in step.plan) for step in rig.steps),
    )


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)]
)
def test_no_traffic_changes_a_token_or_spoils_a_page(seeds):
    counts = sum(map(run_random_traffic, seeds), Counter())
    assert counts["overlapped"] > 0.7 * counts["steps"]
    assert min(counts[name] for name in ("pending", "preemptions", "cached", "thrown")) >= 10


@pytest.mark.parametrize("group", GROUPS[::2])
def test_a_shortage_of_pages_preempts_as_often_as_without_overlap(group):
    def preemptions(overlaps, tokens):
        costs = PageCosts((GROUPS[0], group))
        rig = DeviceRig(overlaps, costs=costs, pages=4 * costs.of(tokens, 4), max_model_len=32)
        sequences = [rig.submit(prompt=3 + index, reply=CONTEXT) for index in range(8)]
        rig.drain()
        assert [each.reply for each in sequences] == list(map(true_reply, sequences))
        return rig.scheduler.preemptions

    # Sequences start at other steps, so only the totals can be compared.
    ahead, plain = (sum(preemptions(o, n) for n in range(8, 28, 4)) for o in (True, False))
    assert plain > 5
    assert ahead == pytest.approx(plain, abs=3)


@pytest.mark.parametrize("streams", [1, 8])
def test_the_engines_time_is_hidden(streams):
    def idle_share(overlaps):
        rig = DeviceRig(overlaps, engine_seconds=0.004)
        for _ in range(streams):
            rig.submit(reply=200)
        rig.drain()
        assert len(rig.steps) == 200
        return 1 - rig.busy / rig.now

    assert idle_share(overlaps=False) > 0.18
    assert idle_share(overlaps=True) < 0.002


def test_a_chunked_prompt_is_overlapped_and_the_next_request_reuses_all_of_it():
    rig = DeviceRig(max_num_batched_tokens=16)
    first, second = (rig.submit([5] * 64 + [last], 2) for last in (0, 1))
    rig.drain()
    assert (first.cached_tokens, second.cached_tokens) == (0, 64)
    assert rig.device.overlapped == rig.device.launched - 1


def test_a_row_past_a_stop_token_is_charged_to_nobody_and_none_follows_the_last_token():
    def served(overlaps):
        rig = DeviceRig(overlaps)
        stopped = rig.submit(reply=50, user="stops", stop_ids=frozenset([2]))
        rig.submit(reply=60, user="runs out")
        rig.drain()
        assert stopped.finish is Finish.STOP
        accounts = [rig.scheduler.accounts.path(Tenant(user=u)) for u in ("stops", "runs out")]
        observed = sum(end - start for step in rig.steps for _, start, end in step.plan)
        computed = sum(step.work.tokens for step in rig.steps)
        return [(user.served, user.promised) for _, user in accounts], observed, computed

    accounts, observed, computed = served(overlaps=False)
    assert served(overlaps=True) == (accounts, observed, computed + 1)


def test_a_steps_time_is_the_devices_even_beside_a_slow_launch():
    rig = DeviceRig(engine_seconds=0.002, max_num_batched_tokens=24)
    rig.launch_seconds = lambda step: 0.03 if len(step.tokens) > 8 else 0.001
    observed = []
    rig.scheduler.cost.observe = lambda work, seconds: observed.append(seconds)
    rig.submit(reply=40)
    rig.step(5)
    rig.submit(prompt=46, reply=10)
    rig.drain()
    expected = [rig.scheduler.cost.predict(step.work) for step in rig.steps]
    assert observed == pytest.approx(expected)
    assert [step.ended_at - step.started_at for step in rig.steps] == pytest.approx(expected)
    assert all(one.ended_at <= two.started_at for one, two in pairwise(rig.steps))


def test_a_device_that_is_slower_than_predicted_is_seen_to_be():
    rig = DeviceRig(engine_seconds=0.002)
    run = rig.device.run_now

    def slowly(step):
        rig.now += 0.02
        return run(step)

    rig.device.run_now = slowly
    rig.submit(reply=9)
    rig.drain()
    assert [s.ended_at - s.started_at - s.predicted for s in rig.steps] == pytest.approx([0.02] * 9)


def test_gaps_keep_to_the_latency_budget():
    rig = DeviceRig(engine_seconds=0.004, itl_budget=0.03)
    stream, times = rig.submit(reply=100), []
    rig.engine.deliver = lambda new: times.extend(rig.now for u in new if u.sequence is stream)
    rig.step(3)
    rig.submit(prompt=500)
    rig.drain()
    assert 0.02 < max(b - a for a, b in pairwise(times)) <= 0.03


@pytest.mark.parametrize(("seconds", "steps_lost"), [(0.01, 1), (0.2, 0)])
def test_a_newcomer_waits_for_one_more_step_only_if_steps_are_short(seconds, steps_lost):
    def first_token(overlaps):
        rig = DeviceRig(overlaps, seconds_of=lambda work: seconds)
        rig.submit(reply=200)
        rig.step(100)
        arrivals = []
        rig.before_wait = lambda: arrivals or arrivals.append(rig.submit())
        rig.until(lambda: arrivals and arrivals[0].reply)
        return arrivals[0].first_token_at - arrivals[0].arrived_at

    assert first_token(True) == pytest.approx(first_token(False) + steps_lost * seconds)


def test_the_forecast_of_a_first_token_counts_the_queued_step():
    def forecast(overlaps):
        rig = DeviceRig(overlaps)
        rig.submit(reply=200)
        rig.step(100)
        return rig.engine.admission.forecast.first_token(rig.submit())

    assert forecast(True) == pytest.approx(forecast(False) + 0.011, abs=0.001)


class Permissive:
    mask, error = b"\xff", None

    def advance(self, tokens):
        done = Future()
        done.set_result(None)
        return done


def test_a_grammar_has_a_row_in_every_step_and_overlap_returns_after_it():
    rig = DeviceRig()
    rig.submit(reply=60)
    guided = rig.submit(reply=20)
    guided.guide = Permissive()
    rig.until(lambda: guided.finish)
    assert (len(rig.steps), rig.device.overlapped) == (20, 0)
    rig.drain()
    assert rig.device.overlapped == 39


def test_logits_that_are_not_finite_end_only_their_own_sequence():
    rig = DeviceRig()
    broken, sound = rig.submit(reply=20), rig.submit(reply=20)
    rig.step(3)
    run = rig.device.run_now

    def once(step):
        rig.device.run_now = run
        first, second = run(step)
        return [first._replace(token=NO_TOKEN), second]

    rig.device.run_now = once
    rig.drain()
    assert (broken.finish, broken.reply) == (Finish.ERROR, true_reply(broken)[:4])
    assert sound.reply == true_reply(sound)


@pytest.mark.parametrize("place", ["launch", "wait"])
@pytest.mark.parametrize("after", [0, 1, 2, 5])
def test_a_step_that_fails_leaves_no_page_in_the_prefix_cache(place, after):
    rig = DeviceRig(max_num_batched_tokens=8, costs=PageCosts((GROUPS[0], GROUPS[-1])))
    sequence = rig.submit(prompt=30, reply=12)
    rig.step(after)
    run = rig.device.run_now

    def fail(*_):
        rig.device.run_now, rig.before_wait = run, lambda: None
        raise MemoryError

    if place == "launch":
        rig.device.run_now = fail
    else:
        rig.before_wait = fail
    with pytest.raises(MemoryError):
        rig.step()
    rig._pages.clear()  # The audit fails if any page from before is read again.
    rig.drain()
    assert sequence.reply == true_reply(sequence)
    assert rig.scheduler.cache.pool.held == 0


def test_the_watchdog_sees_a_wait_that_hangs():
    rig = DeviceRig()
    thread = EngineThread([rig.engine], rig.engine.step)
    thread.stop()
    sequence = rig.submit(reply=20)
    rig.step(3)

    def hang():
        for _ in range(2):
            assert not rig.engine.failure
            rig.now += 2 * STUCK_SECONDS
            thread.check_progress()

    rig.before_wait = hang
    rig.step()
    assert (sequence.finish, sequence.reply_length) == (Finish.ERROR, 3)
    with pytest.raises(EngineError, match="stuck"):
        rig.submit()


def test_pages_are_released_to_another_model_only_after_the_queued_step():
    rig = DeviceRig()
    sequence = rig.submit(reply=20)
    rig.step(3)
    rig.scheduler.cache.page_ops.append(PageRelease(0, 99))
    rig.engine.release_pages()
    assert (sequence.reply_length, rig.engine.current_step) == (4, None)
    rig.drain()
    assert sequence.reply == true_reply(sequence)
