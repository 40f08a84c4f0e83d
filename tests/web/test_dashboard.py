"""What the dashboard is told about a real server."""

import time

import pytest

from headway import SamplingParams
from headway.server.keys import Keys
from headway.web.dashboard.history import SECONDS, History
from headway.web.dashboard.snapshot import snapshot
from tests.support.engines import engine_of, native, random_prompt
from tests.support.servers import Answer, wait_until


def state(server, key=None):
    return server.ask("/dashboard/state", key=key).json


def binding(server):
    return [limit["name"] for limit in state(server)["limits"] if limit["binds"]]


def test_the_pages_are_open_their_figures_are_not_and_no_text_is_among_them(serve):
    server = serve(keys=Keys("SECRET"))
    for path in ("/", "/lab", "/static/base.css", "/static/plotly.js"):
        assert server.ask(path).status == 200
    for path, body in {
        "/dashboard/state": None,
        "/lab/speed": {},
        "/static/../metrics": None,
    }.items():
        assert server.ask(path, body).status == 401
    reply = server.complete("SECRET", prompt="SECRET prompt", max_tokens=40).json
    shown = server.ask("/dashboard/state", key="SECRET")
    (row,) = shown.json["timeline"]["rows"]
    assert row["tokens"] == f"{reply['usage']['prompt_tokens']} + 40"
    assert [span[0] for span in row["spans"]] == ["waiting", "prefill", "decode"]
    assert "SECRET" not in shown.text
    assert shown.json["refusals"] == [{"name": "invalid_api_key", "share": 1, "text": "3"}]


def test_the_limit_that_binds_is_marked_and_a_cancel_shows(serve):
    server = serve(max_num_seqs=1, max_queue=2)
    assert binding(server) == []
    server.gate.close()
    first, second = server.hold(max_tokens=50), server.hold()
    server.gate.step()
    assert binding(server) == ["slots"]
    third = server.hold()
    assert server.complete().status == 429
    assert binding(server) == ["queue"]
    assert [limit["value"] for limit in state(server)["limits"][1:3]] == ["1", "2"]
    second.close()
    wait_until(lambda: server.model.engine._cancels)
    server.gate.step()
    rows = state(server)["timeline"]["rows"]
    assert [row["state"] for row in rows] == ["waiting", "cancelled", "decode"]
    server.gate.open()
    assert [Answer(each).status for each in (first, third)] == [200, 200]


def test_the_charts_add_up_to_what_was_served(serve):
    server = serve()
    for user in ("a", "b", "b", "b"):
        server.complete(prompt=random_prompt(65), max_tokens=10, user=user)
    time.sleep(1)
    shown = state(server)
    charts = {chart["title"]: chart for chart in shown["charts"]}
    assert sum(charts["Throughput"]["lines"][0]["points"]) == 40
    assert charts["Cache hits"]["value"] == f"{100 * 3 * 64 / (4 * 65):.1f} %"
    shares = {tenant["name"]: tenant["share"] for tenant in shown["tenants"]}
    assert shares == pytest.approx({"a": 74 / 104, "b": 30 / 104})


def test_preemptions_show_and_history_stays_bounded(tiny):
    llm, ticks = native(tiny, kv_cache_size="100KB"), iter(range(10**9))
    engine = engine_of(llm)
    engine.observers.append(history := History(engine))
    long_replies = SamplingParams(max_tokens=150, ignore_eos=True)
    llm.generate([random_prompt(20, seed) for seed in range(8)], long_replies)
    rows = snapshot(llm._model, history, {})["timeline"]["rows"]
    pauses = [span for row in rows for span in row["spans"] if span[0] == "preempted"]
    assert len(pauses) == engine.scheduler.preemptions > 0

    began = engine.clock()
    engine.clock = lambda: began + next(ticks)
    llm.generate([[5]] * 300, SamplingParams(max_tokens=30, ignore_eos=True))
    assert (len(history.seconds), len(history.ended), history._pauses) == (SECONDS + 1, 40, {})
