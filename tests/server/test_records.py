"""What an operator sees: metrics and the trace."""

import json
import logging
import resource
import shutil
import time

import pytest

from headway.engine.trace import _RotatingFile
from headway.server.metrics import MAX_USER_LABELS
from headway.workloads.traces import read_trace
from tests.support.servers import Answer, wait_until

FILE_SIZE = resource.RLIMIT_FSIZE


def test_metrics_count_what_clients_were_told(serve):
    server = serve()
    usages = [server.complete(prompt=[5] * 40, max_tokens=n).json["usage"] for n in (7, 3)]
    server.complete(prompt=[])
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 10,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": usages[1]["prompt_tokens_details"]["cached_tokens"],
        "vllm:request_success_total": 2,
        "vllm:num_preemptions_total": 0,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:cache_config_info": 1,
        "headway:refusals_total": 1,
        "headway:tenant_tokens_total": (40 + 6) + (8 + 2),
    }
    assert {name: server.metric(name, model_name="test") for name in expected} == expected
    assert 0 < server.metric("headway:executor_busy_ratio") <= 1


def test_histograms_hold_each_requests_lengths_and_the_parts_of_its_time(serve):
    server = serve()
    server.complete(prompt=[5] * 40, max_tokens=7, n=2)
    server.complete(prompt=[6] * 9, max_tokens=1)
    wait_until(lambda: server.metric("vllm:e2e_request_latency_seconds_count") == 3)

    def total(name):
        return server.metric(f"vllm:{name}_sum")

    lengths = ("prompt_tokens", "generation_tokens", "max_num_generation_tokens")
    assert [total(f"request_{name}") for name in lengths] == [89, 15, 8]
    assert server.metric("vllm:request_prompt_tokens_bucket", le="10.0") == 1
    queue, prefill, decode, inference = (
        total(f"request_{name}_time_seconds")
        for name in ("queue", "prefill", "decode", "inference")
    )
    assert prefill + decode == pytest.approx(inference)
    assert queue + inference == pytest.approx(total("e2e_request_latency_seconds"))
    assert total("request_time_per_output_token_seconds") == pytest.approx(decode / 6)


def test_a_gap_past_the_budget_is_counted(serve):
    server = serve(itl_budget_ms=500)
    server.gate.close()
    held = server.hold(max_tokens=3)
    server.gate.step()
    time.sleep(0.6)
    server.gate.open()
    Answer(held)
    assert server.metric("headway:late_tokens_total") == 1
    assert server.metric("headway:itl_budget_seconds") == 0.5


def test_gauges_show_the_queue_and_what_binds(serve):
    server = serve(max_num_seqs=1)
    server.gate.close()
    held = [server.hold(prompt=[5] * 20) for _ in range(3)]
    server.gate.step()
    assert server.metric("vllm:num_requests_running") == 1
    assert server.metric("vllm:num_requests_waiting") == 2
    assert server.metric("vllm:kv_cache_usage_perc") == 2 / server.scheduler.config.pages
    assert server.metric("headway:limit_binding", limit="slots") == 1
    server.gate.open()
    assert {Answer(connection).status for connection in held} == {200}


def test_user_names_stay_text_and_are_bounded_in_number(serve, caplog):
    caplog.set_level(logging.INFO, "headway.server.request_log")
    server = serve()
    odd = 'a"} 9\nforged{x="\\'
    for user in (odd, *map(str, range(MAX_USER_LABELS + 9))):
        server.complete(user=user, max_tokens=1)
    users = {s.labels["user"] for s in server.samples() if s.name == "headway:tenant_tokens_total"}
    assert len(users) == MAX_USER_LABELS + 1
    assert {odd, "(other)"} <= users
    assert len(caplog.text.splitlines()) == MAX_USER_LABELS + 10


def test_the_trace_holds_each_step_and_each_requests_timeline(serve, tmp_path):
    trace = tmp_path / "trace.jsonl"
    server = serve(trace=trace, max_num_seqs=1, max_queue=0)
    server.gate.close()
    first = server.hold(prompt=[5] * 10, max_tokens=3, user="u")
    server.complete()
    server.gate.open()
    Answer(first)
    wait_until(lambda: trace.read_text().count("\n") == 6)
    header, refused, *steps, done = map(json.loads, trace.read_text().splitlines())
    assert (header["format"], header["version"]) == ("headway-trace", 3)
    assert (refused["finish"], refused["limit"]) == ("refused", "slots")
    assert [step["tokens"] for step in steps] == [10, 1, 1]
    assert (done["user"], done["prompt_tokens"], done["output_tokens"]) == ("u", 10, 3)
    assert done["arrived_at"] <= done["started_at"] < done["first_token_at"] < done["finished_at"]


def copy_and_truncate(path, rotated):
    shutil.copy(path, rotated)
    path.write_bytes(b"")


@pytest.mark.parametrize("rotate", [shutil.move, copy_and_truncate])
def test_each_part_of_a_rotated_trace_opens_alone_or_joined(serve, tmp_path, rotate):
    trace, rotated, joined = (tmp_path / name for name in ("trace", "trace.1", "joined"))
    server = serve(trace=trace)

    def ask(length):
        server.complete(prompt=[5] * length, max_tokens=2)
        wait_until(lambda: trace.exists() and '"request"' in trace.read_text())

    ask(40)
    rotate(trace, rotated)
    ask(41)
    joined.write_text(rotated.read_text() + trace.read_text())
    assert [[each[1] for each in read_trace(path)] for path in (rotated, trace)] == [[40], [41]]
    first, second = read_trace(joined)
    assert second[1:4] == (41, 2, ((first.name, 32),))


def test_a_trace_that_was_rotated_on_a_full_disk_starts_once_there_is_room(tmp_path):
    file, limits = _RotatingFile(tmp_path / "trace", "header"), resource.getrlimit(FILE_SIZE)
    (tmp_path / "trace").unlink()
    resource.setrlimit(FILE_SIZE, (3, limits[1]))
    try:
        file.write("lost")
    finally:
        resource.setrlimit(FILE_SIZE, limits)
    file.write("kept")
    assert (tmp_path / "trace").read_text() == "header\nkept\n"
