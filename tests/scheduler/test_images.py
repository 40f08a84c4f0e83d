"""A vision tower on the virtual clock, under the real engine and scheduler."""

import random
from itertools import pairwise

import numpy as np
import pytest

from headway.core.errors import Limit, Overloaded
from headway.core.request import Image
from headway.core.sequence import Finish
from headway.scheduler import images as image_scheduling
from headway.scheduler.images import ImageScheduler, TowerCost
from tests.support.rig import Rig

BUDGET = 0.1
# An image of 64 tokens takes 2.6 s.
COST, RATE = TowerCost(((1, 0), *[(4, 0.1)] * 4), token_bytes=10), 0.001


class SeeingRig(Rig):
    rate = RATE

    def __init__(self, **limits):
        super().__init__(itl_budget=BUDGET, **limits)
        self.scheduler.images = ImageScheduler(COST, self.scheduler.budget)
        self.scheduler.images.reset(2 * RATE)
        self.engine.image_encoder, self.encoded, self._done = self, set(), None

    def encode(self, piece):
        image, start, end, kept = piece
        assert not start or self._done == (image.digest, start)
        self.encoded &= self.encoded if start else kept
        self._done = image.digest, end
        self.now += self.rate * (COST.operations(image, end) - COST.operations(image, start))
        if end == COST.units(image):
            self.encoded.add(image.digest)

    def run(self, step):
        for sequence, start, end in self.engine.current_step.plan:
            assert sequence.request.chunk_end(end) == end
            needed = {i.digest for i in sequence.request.images if i.start < end and start < i.end}
            assert needed <= self.encoded
        return super().run(step)

    def ask_about(self, *names, two_way=False, **fields):
        images = tuple(
            Image(5 + 70 * at, 8, 8, np.zeros(9, np.uint8), bytes([name]), two_way)
            for at, name in enumerate(names)
        )
        return self.submit([7] * (10 + 70 * len(names)), images=images, **fields)


def test_streams_keep_their_budget_and_short_prompts_go_on_while_images_are_encoded():
    rig = SeeingRig()
    stream, *_ = [rig.submit(reply=1000) for _ in range(4)]
    asked = [rig.ask_about(1, 2), rig.ask_about(3)]
    rig.step(10)
    short = rig.submit(prompt=30, reply=1)
    rig.step(40)
    rig.rate *= 2  # Another process takes a core.
    rig.until(lambda: all(each.finish for each in asked))
    assert short.first_token_at - short.arrived_at < 3 * BUDGET
    ends = [step.ended_at for step in rig.steps if any(s is stream for s, _, _ in step.plan)]
    gaps = [later - earlier for earlier, later in pairwise(ends)]
    assert np.median(gaps) > 0.7 * BUDGET
    assert max(gaps) <= BUDGET


def test_a_tenant_pays_for_its_images():
    rig = SeeingRig()
    for name in range(20):
        rig.ask_about(name, user="looker")
    prompts = [rig.submit(prompt=500, reply=1, user="reader") for _ in range(30)]
    rig.until(lambda: all(each.finish for each in prompts))
    assert sum(step.encoding for step in rig.steps) == pytest.approx(rig.now / 2, rel=0.3)


def test_the_wait_for_the_tower_counts_against_the_first_token_budget():
    rig = SeeingRig(ttft_budget=20)
    rig.ask_about(1, 2)
    with pytest.raises(Overloaded) as refusal:
        rig.ask_about(3, 4)
    assert refusal.value.limit is Limit.LATENCY
    assert not rig.ask_about(1, 2).finish


@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_reads_only_what_is_encoded(seed, monkeypatch):
    monkeypatch.setattr(image_scheduling, "CACHE_BYTES", 1300)
    rng, rig, asked = random.Random(seed), SeeingRig(pages=120, max_model_len=400), []
    for _ in range(15):
        names = rng.choices(range(6), k=rng.randrange(4))
        asked.append(rig.ask_about(*names, two_way=seed % 2, reply=rng.randint(1, 150)))
        if rng.random() < 0.2:
            rig.engine.cancel(rng.choice(asked))
        rig.step(rng.randrange(60))
    rig.drain()
    assert {each.finish for each in asked} <= {Finish.LENGTH, Finish.CANCELLED}
    assert rig.scheduler.cache.pool.held == 0
