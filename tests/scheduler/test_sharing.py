"""Several models on one virtual clock, under the real engines and schedulers."""

import random
from itertools import accumulate, pairwise

import numpy as np
import pytest

from headway.cache.pool import PagePool
from headway.core.request import Inputs, Request, Tenant, pack_tokens
from headway.core.sequence import Finish, Sequence
from headway.engine.encoder import EncoderEngine
from headway.engine.rounds import Rounds
from headway.models.footprint import PageCosts
from headway.scheduler.accounts import Accounts
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.encoder import EncoderScheduler
from headway.scheduler.residency import Needs, must_leave
from tests.support.rig import DEFAULTS, Clock, LinearCost, Rig

BUDGET = 0.1


class EncoderRig:
    def __init__(self, clock, accounts, **limits):
        own = {"pages": 1, "costs": PageCosts(()), "prefix_caching": False}
        config = SchedulerConfig(**DEFAULTS | own | limits)
        self.clock, self.tokens = clock, 0
        self.scheduler = EncoderScheduler(config, LinearCost(), None, accounts)
        self.engine = EncoderEngine(self.scheduler, self, clock)

    def run(self, step):
        self.tokens += sum(step.ends) - sum(step.starts)
        self.clock.now += self.scheduler.cost.predict(self.engine.current_step.work)
        return []

    def take_vectors(self, slot):
        return np.zeros((1, 1))

    def submit(self, lengths, user=""):
        tokens = pack_tokens([0] * sum(lengths))
        inputs = Inputs(tuple(accumulate(lengths)), tokens)
        sequence = Sequence(
            Request("", tokens, len(tokens), tenant=Tenant(user=user), inputs=inputs)
        )
        self.engine.submit([sequence])
        return sequence


class Machine:
    def __init__(self, decoders=1, pages=4096):
        self.clock, accounts, pool = Clock(), Accounts(), PagePool(pages)
        limits = {"itl_budget": BUDGET, "pages": pages, "max_model_len": min(4096, 4 * pages)}
        self.chats = [Rig(pool, self.clock, accounts, **limits) for _ in range(decoders)]
        self.encoder = EncoderRig(self.clock, accounts, itl_budget=BUDGET)
        self.rounds = Rounds([rig.engine for rig in (*self.chats, self.encoder)], None, self.clock)

    def until_done(self, *sequences):
        while not all(each.finish for each in sequences):
            assert self.rounds.step(), "there is work that nobody does"


def gaps(rig, stream):
    ends = [step.ended_at for step in rig.steps if any(s is stream for s, _, _ in step.plan)]
    return [later - earlier for earlier, later in pairwise(ends)]


@pytest.mark.parametrize("decoders", [1, 2])
def test_streams_keep_their_budget_while_inputs_of_any_length_are_indexed(decoders):
    machine, rng = Machine(decoders), random.Random(0)
    streams = [(rig, rig.submit(reply=300)) for rig in machine.chats for _ in range(4)]
    batches = [machine.encoder.submit(rng.choices([3, 30, 200, 900], k=8)) for _ in range(3)]
    machine.until_done(*batches)
    assert not any(stream.finish for _, stream in streams)
    all_gaps = [gap for rig, stream in streams for gap in gaps(rig, stream)[1:]]
    assert max(all_gaps) <= BUDGET
    # The streams' spare time is used: a round lasts for most of the budget.
    assert np.median(all_gaps) > 0.7 * BUDGET


def test_a_query_and_a_chat_do_not_wait_for_a_large_batch():
    machine = Machine()
    machine.encoder.submit([900] * 100, user="indexer")
    for _ in range(4):
        machine.rounds.step()
        query, chat = machine.encoder.submit([12]), machine.chats[0].submit(prompt=30, reply=1)
        machine.until_done(query, chat)
        assert max(each.finished_at - each.arrived_at for each in (query, chat)) < 8 * BUDGET


def test_tenants_of_different_models_share_the_machine_evenly():
    machine = Machine()
    prompts = [machine.chats[0].submit(prompt=400, reply=1, user="reader") for _ in range(30)]
    for _ in range(100):
        machine.encoder.submit([100] * 4, user="indexer")
    machine.until_done(*prompts)
    assert machine.encoder.tokens == pytest.approx(30 * 400, rel=0.2)


@pytest.mark.parametrize("seed", range(10))
def test_models_that_share_a_small_pool_finish_everything_and_give_it_all_back(seed):
    machine, rng, sequences = Machine(decoders=2, pages=60), random.Random(seed), []
    pool = machine.chats[0].scheduler.cache.pool
    for _ in range(40):
        rig = rng.choice(machine.chats)
        sequences.append(rig.submit([7] * rng.randint(1, 120), reply=rng.randint(1, 100)))
        for _ in range(rng.randrange(8)):
            machine.rounds.step()
            assert pool.held <= pool.size
    machine.until_done(*sequences)
    assert {each.finish for each in sequences} == {Finish.LENGTH}
    assert pool.held == 0


def test_only_as_many_models_leave_as_must():
    small, large, recent = Needs(1, 0), Needs(5, 0), Needs(2, 0, least_pool=1)
    assert must_leave(Needs(4, 0), [small, large, recent], budget=13) == []
    assert must_leave(Needs(4, 0), [small, large, recent], budget=12) == [small]
    assert must_leave(Needs(4, 0), [small, large, recent], budget=11) == [large]
