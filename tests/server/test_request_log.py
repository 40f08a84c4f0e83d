"""Each request's line in the log."""

import json
import logging

import pytest

from headway.core.logs import LogSettings
from headway.server.keys import Keys
from tests.support.servers import wait_until


@pytest.fixture
def line_of(caplog):
    """Gives a request's fields, as the JSON log has them."""
    caplog.set_level(logging.INFO, "headway.server.request_log")
    formatter = LogSettings(format="json").formatter()

    def find(request_id):
        lines = (json.loads(formatter.format(record)) for record in caplog.records)
        return [line for line in lines if line.get("id") == request_id]

    def only(request_id):
        (line,) = wait_until(lambda: find(request_id))
        return line

    return only


def test_a_served_request_has_its_id_key_route_status_and_counts(serve, tmp_path, line_of):
    (tmp_path / "keys").write_text("keys: [{name: staff, key: SECRET}]")
    server = serve(keys=Keys(file=tmp_path / "keys"))
    answer = server.complete("SECRET", prompt=[5] * 20, max_tokens=3, n=2, user="ann")
    line = line_of(answer.headers["x-request-id"])
    expected = {"key": "staff", "route": "POST /v1/completions", "status": 200, "model": "test"}
    expected |= {"user": "ann", "prompt": 20, "reply": 6, "finish": "length"}
    assert {name: line[name] for name in expected} == expected
    assert 0 <= line["queue_ms"] <= line["ttft_ms"] <= line["ms"]
    refused = line_of(server.complete("WRONG").headers["x-request-id"])
    assert (refused["key"], refused["status"], refused["code"]) == ("", 401, "invalid_api_key")


ASK = {"model": "test", "messages": [{"role": "user", "content": "PRIVATE"}], "max_tokens": 2}


@pytest.mark.parametrize(
    ("path", "fields", "field", "cause"),
    [
        ("/v1/chat/completions", {"temperature": -1}, "temperature", "temperature"),
        ("/v1/chat/completions", {"top_p": "PRIVATE"}, "top_p", "number"),
        ("/v1/chat/completions", {"use_beam_search": True}, "use_beam_search", "not supported"),
        (
            "/v1/chat/completions",
            {"structured_outputs": {"regex": "PRIVATE("}},
            "structured_outputs",
            "cannot be enforced",
        ),
        ("/v1/completions", {"prompt": "PRIVATE " * 999}, None, "maximum context length"),
        ("/v1/messages", {"container": "PRIVATE"}, "container", "not supported"),
        ("/v1/responses", {"input": "a", "background": True}, "background", "not supported"),
        ("/api/chat", {"options": {"mirostat": 1}}, "options", "mirostat"),
    ],
)
def test_a_refusal_has_its_field_and_cause_and_no_text(server, line_of, path, fields, field, cause):
    line = line_of(server.ask(path, ASK | fields).headers["x-request-id"])
    assert (line["route"], line["status"], line.get("field")) == (f"POST {path}", 400, field)
    assert cause in line["cause"]
    assert "PRIVATE" not in str(line)


def test_a_client_that_leaves_and_one_that_is_turned_away_are_told_apart(serve, line_of):
    server = serve(max_num_seqs=1, max_queue=0)
    server.gate.close()
    leaving = server.send("/v1/completions", {"prompt": "a"}, headers={"x-request-id": "mine"})
    wait_until(lambda: server.scheduler.live)
    refused = line_of(server.complete().headers["x-request-id"])
    assert (refused["status"], refused["code"]) == (429, "slots")
    leaving.close()
    assert (line_of("mine")["status"], line_of("mine")["finish"]) == (499, "cancelled")


def test_monitors_are_logged_only_when_debugging(server, caplog):
    for level, lines in ((logging.INFO, 1), (logging.DEBUG, 3)):
        caplog.clear()
        caplog.set_level(level, "headway.server.request_log")
        for path in ("/health", "/metrics", "/v1/models"):
            server.ask(path)
        wait_until(lambda: "/v1/models" in caplog.text)
        assert len(caplog.records) == lines
