"""The contract over real sockets. A gate holds the engine, so nothing depends on timing."""

import select
import socket

import pytest

from headway.engine import thread
from tests.support.servers import Answer, wait_until


def nothing_arrived(connection):
    return not select.select([connection.sock], [], [], 0.1)[0]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"max_num_seqs": 2, "max_queue": 0}, "slots"),
        ({"max_num_seqs": 1, "max_queue": 1, "policy": "fcfs"}, "queue"),
    ],
)
def test_a_third_request_gets_429_at_once_and_health_answers_mid_step(serve, options, limit):
    server = serve(**options)
    server.gate.close()
    held = [server.hold(), server.hold()]
    refusal = server.complete(stream=True)
    assert (refusal.status, refusal.error["code"]) == (429, limit)
    assert int(refusal.headers["Retry-After"]) >= 1
    assert server.ask("/health").status == 200
    assert server.metric("headway:refusals_total", cause=limit) == 1
    server.gate.open()
    assert [Answer(connection).status for connection in held] == [200, 200]


def test_a_predicted_wait_past_the_first_token_budget_gets_429(serve):
    server = serve(ttft_budget_ms=0.001)
    server.gate.close()
    first = server.hold()
    refusal = server.complete()
    assert (refusal.status, refusal.error["code"]) == (429, "latency")
    server.gate.open()
    assert Answer(first).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_timeout_gives_503(serve, stream):
    server = serve(max_num_seqs=1, queue_timeout=0.5)
    server.gate.close()
    first, second = server.hold(), server.hold(stream=stream)
    select.select([], [], [], 0.5)
    server.gate.open()
    refusal = Answer(second)
    assert (refusal.status, refusal.error["code"]) == (503, "slots")
    assert Answer(first).status == 200


def test_a_timeout_ends_a_reply_with_504_or_an_error_event(serve):
    server = serve()
    server.gate.close()
    streamed, whole = server.hold(timeout=0.5, stream=True), server.hold(timeout=0.5)
    select.select([], [], [], 0.5)
    server.gate.open()
    assert Answer(whole).status == 504
    first, last = Answer(streamed).events
    assert first["choices"]
    assert last["error"]["code"] == "timeout"


def test_the_first_chunk_leaves_with_the_first_token(serve):
    server = serve(max_num_batched_tokens=8)
    server.gate.close()
    connection = server.hold(prompt=[5] * 12, stream=True)
    server.gate.step()
    assert nothing_arrived(connection)
    server.gate.step()
    assert connection.getresponse().readline().startswith(b"data: {")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("slots", [1, 2], ids=["queued", "running"])
def test_a_disconnect_frees_everything_by_the_next_step(serve, stream, slots):
    server = serve(max_num_seqs=slots)
    expected = server.complete().json["choices"]
    server.gate.close()
    stays, leaves = server.hold(), server.hold(prompt=[9] * 100, stream=stream)
    server.gate.step()
    server.gate.step()
    leaves.close()
    wait_until(lambda: server.model.engine._cancels)
    server.gate.step()
    assert (server.scheduler.live, server.scheduler.cache.pool.held) == (1, 1)
    server.gate.open()
    assert Answer(stays).json["choices"] == expected
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 1
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_a_client_that_stops_reading_blocks_nobody_and_loses_nothing(serve):
    server = serve()
    stalled = server.hold(stream=True, n=16, max_tokens=1000, logprobs=20)
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    assert server.complete().status == 200
    wait_until(lambda: not server.scheduler.live)
    assert server.scheduler.cache.pool.held == 0
    assert server.complete().status == 200
    assert len(Answer(stalled).events) == 16_000


def test_another_tenant_starts_when_the_next_slot_frees(serve):
    server = serve(max_num_seqs=2)
    server.gate.close()
    flood = [server.hold(user="flood", max_tokens=4 + i) for i in range(26)]
    server.gate.step()
    late = server.hold(user="late")
    server.gate.open()
    assert {Answer(connection).status for connection in [*flood, late]} == {200}
    started = dict.fromkeys(sequence for plan in server.gate.plans for sequence in plan)
    assert [sequence.tenant.user for sequence in started][:4] == ["flood", "flood", "late", "flood"]


def assert_everyone_is_told(server, connections):
    for answer in (*map(Answer, connections), server.ask("/health"), server.complete()):
        assert (answer.status, answer.error["code"]) == (503, "engine_failed")


def test_a_dead_engine_fails_health_and_every_request(serve):
    server = serve(max_num_seqs=1)
    server.gate.close()
    streaming, queued = server.hold(stream=True), server.hold(stream=True)
    server.gate.step()
    server.gate.fault = MemoryError()
    server.gate.open()
    assert_everyone_is_told(server, [queued])
    assert "died with MemoryError" in Answer(streaming).events[-1]["error"]["message"]


def test_a_stuck_engine_fails_health_and_every_request(serve, monkeypatch):
    monkeypatch.setattr(thread, "STUCK_SECONDS", 0.01)
    server = serve()
    server.gate.close()
    assert_everyone_is_told(server, [server.hold(), server.hold(stream=True)])
