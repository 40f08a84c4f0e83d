"""The routing policy, alone and in the simulator."""

from collections import Counter

from headway.routing.router import Prompt, Router
from tests.support.commands import as_json, write_trace

CHAT, OTHER = Prompt(range(320)), Prompt(range(1000, 1320))


def router_of(*speeds, cache_tokens=10_000):
    router = Router()
    for name, seconds in enumerate(speeds):
        router.update(name, cache_tokens, seconds)
    return router


def serve(router, prompt, reply=100):
    name = router.choose(prompt)
    ticket = router.send(name, prompt, [reply])
    ticket.prompt_read()
    return name, ticket


def test_a_conversation_stays_until_its_replica_is_overloaded():
    router = router_of(1, 1)
    assert [serve(router, CHAT)[0] for _ in range(14)] == [0] * 13 + [1]


def test_a_prefix_is_not_found_under_another_salt_after_a_refusal_or_once_evicted():
    def holder(router, prompt):
        serve(router, Prompt([]), 1)
        return router.choose(prompt)

    router = router_of(1, 1, cache_tokens=400)
    serve(router, CHAT, 10)
    assert (holder(router, CHAT), holder(router, Prompt(range(320), "salt"))) == (0, 1)
    router.send(0, OTHER, [1]).prompt_read()
    assert router.replicas[0].uncached(CHAT) == 320 - 64
    router.send(1, CHAT, [1]).close()
    assert router.replicas[1].uncached(CHAT) == 320


def test_a_faster_machine_takes_more_and_finished_work_is_forgotten():
    router = router_of(1, 3)
    sent = [serve(router, Prompt([seed])) for seed in range(40)]
    assert Counter(name for name, _ in sent) == {0: 30, 1: 10}
    for _, ticket in sent:
        ticket.close()
    assert [replica.work for replica in router.replicas.values()] == [0, 0]


def test_an_idle_replica_gets_work_however_slow_it_seemed():
    router = router_of(1, 50)
    assert [serve(router, prompt)[0] for prompt in (CHAT, OTHER)] == [0, 1]


def test_simulated_conversations_hit_more_than_under_round_robin():
    def hit_rate(*flags):
        load = ["--turns", 4, "--requests", 400, "--concurrency", 8, "--reply-tokens", 20]
        return as_json("simulate", "--profile", "unit", *load, *flags)["cache_hit_rate"]

    alone, routed = hit_rate(), hit_rate("--replicas", 8)
    assert 0.95 * alone < routed <= alone
    assert hit_rate("--replicas", 8, "--routing", "round-robin") < routed / 2


def test_a_simulated_refusal_is_tried_on_another_replica(tmp_path):
    trace = write_trace(tmp_path, [(0, 1, 500), (0.001, 1, 1), (0.1, 1, 500), (0.2, 1, 1)])
    flags = ["--max-num-seqs", 1, "--max-queue", 0, "--replicas", 2, "--routing", "round-robin"]
    result = as_json("simulate", "--profile", "unit", "--workload", trace, *flags)
    assert (result["completed"], result["causes"]) == (3, {"slots": 1})
