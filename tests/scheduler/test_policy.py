"""Who goes first, and that nobody waits for ever."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway.core.errors import Overloaded
from headway.core.request import Tenant
from headway.core.sequence import Finish
from headway.scheduler.policy import AGING_SECONDS
from tests.support.rig import Rig


def start_order(sequences):
    return sorted(sequences, key=lambda sequence: sequence.started_at)


def test_a_second_tenant_takes_the_next_free_slot_from_a_flood():
    rig = Rig(max_num_seqs=2)
    flood = [rig.submit(reply=10 + 3 * i, user="flood") for i in range(26)]
    rig.step(3)
    assert len(rig.scheduler.waiting) == 24
    late = rig.submit(user="late")
    rig.until(lambda: flood[0].finish)
    rig.step()
    assert late.started_at == flood[0].finished_at
    assert flood[2].started_at is None


@pytest.mark.parametrize(("policy", "users"), [("fair", "aaaaaaaa"), ("fcfs", "aaaabcab")])
def test_first_come_first_served(policy, users):
    rig = Rig(max_num_seqs=1, policy=policy)
    sent = [rig.submit(prompt=40 - 5 * i, user=user) for i, user in enumerate(users)]
    rig.drain()
    assert start_order(sent) == sent


def test_keys_get_tokens_by_their_share_and_users_split_their_keys():
    rig = Rig(max_num_seqs=4, max_queue=2000)
    tenants = {
        Tenant("big", "", 3.0): (5, 9),
        Tenant("small", "short"): (2, 3),
        Tenant("small", "long"): (20, 25),
    }
    for tenant, (prompt, reply) in tenants.items():
        for _ in range(500):
            rig.submit(prompt, reply, tenant=tenant)
    rig.step(1000)
    served = Counter()
    for step in rig.steps:
        for sequence, start, end in step.plan:
            served[sequence.tenant] += end - start
    shares = [served[tenant] / served.total() for tenant in tenants]
    assert shares == pytest.approx([0.75, 0.125, 0.125], abs=0.02)


def test_a_busy_keys_new_share_applies_from_its_next_request():
    rig = Rig(max_num_seqs=4, max_queue=2000)
    for key in "ab" * 500:
        rig.submit(5, 9, tenant=Tenant(key, ""))
    rig.step(100)
    rig.submit(tenant=Tenant("a", "", 3.0))
    rig.step(1000)
    served = Counter()
    for step in rig.steps[100:]:
        for sequence, start, end in step.plan:
            served[sequence.tenant.key] += end - start
    assert served["a"] / served.total() == pytest.approx(0.75, abs=0.02)


def test_time_away_earns_no_credit():
    rig = Rig(max_num_seqs=1)
    for _ in range(200):
        rig.submit(user="steady")
    rig.step(400)
    returning = [rig.submit(user="returning") for _ in range(20)]
    rig.step(80)
    assert 9 <= sum(sequence.finish is not None for sequence in returning) <= 11


def test_a_better_priority_goes_first():
    rig = Rig(max_num_seqs=1)
    sent = [rig.submit(priority=priority) for priority in (3, 0, -2, 1)]
    rig.drain()
    assert [sequence.request.priority for sequence in start_order(sent)] == [-2, 0, 1, 3]


@settings(max_examples=25)
@given(
    policy=st.sampled_from(["fair", "fcfs"]),
    priority=st.integers(0, 2),
    prompt=st.sampled_from([1, 150]),
    new_users=st.booleans(),
    pages=st.sampled_from([48, 1000]),
)
def test_nobody_starves_under_an_endless_flood(policy, priority, prompt, new_users, pages):
    rig = Rig(policy=policy, pages=pages, max_model_len=192, max_num_seqs=4, itl_budget=0.03)
    rig.submit(prompt=100, user="victim")
    rig.drain()
    victim = None
    while not (victim and victim.finish):
        while len(rig.scheduler.waiting) < 5:
            user = f"{rig.now} {rig.scheduler.live}" if new_users else "flood"
            rig.submit(prompt=9, reply=20, user=user)
        rig.step()
        victim = victim or rig.submit(prompt, 30, user="victim", priority=priority)
        assert rig.now < (2 * priority + 1) * AGING_SECONDS
    assert victim.finish is Finish.LENGTH


def test_a_flood_cannot_keep_another_tenant_out_of_a_full_queue():
    rig = Rig(max_num_seqs=1, max_queue=4)
    flood = [rig.submit(user="flood") for _ in range(5)]
    with pytest.raises(Overloaded):
        rig.submit(user="flood")
    other = rig.submit(user="other")
    rig.drain()
    assert other.finish is Finish.LENGTH
    assert [sequence.finish for sequence in flood] == 4 * [Finish.LENGTH] + [Finish.REFUSED]
