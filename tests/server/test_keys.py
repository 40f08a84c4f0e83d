"""API keys: what they guard, what they permit, and that they are never shown."""

import logging

import pytest

from headway.core.errors import OptionError
from headway.server import reloading
from headway.server.keys import Keys
from tests.support.servers import Answer, wait_until

FILE = """\
version: 1
keys:
  - {name: staff, key: SECRET-1, share: 3, best_priority: -5}
  - name: guests
    key: 0012345
    max_concurrent: 1
"""


def keys_from(tmp_path, text, **how):
    (tmp_path / "keys.yaml").write_text(text, **how)
    return Keys(file=tmp_path / "keys.yaml")


def test_every_route_but_health_and_the_pages_needs_a_key(serve):
    server = serve(keys=Keys("SECRET"))
    routes = {"/metrics": None, "/v1/models": None, "/nowhere": None, "/tokenize": {"prompt": "a"}}
    for path, body in routes.items():
        assert {server.ask(path, body, key).status for key in (None, "WRONG")} == {401}
        assert server.ask(path, body, "SECRET").status in (200, 404)
    assert (server.complete().status, server.chat().status) == (401, 401)
    assert server.ask("/health").status == 200


def test_a_key_sets_the_best_priority_and_most_requests(serve, tmp_path):
    server = serve(keys=keys_from(tmp_path, FILE))
    server.gate.close()
    held = [server.hold(key, priority=-50) for key in ("SECRET-1", "0012345")]
    assert server.complete("0012345", user="someone else").status == 429
    server.gate.step()
    assert [sequence.request.priority for sequence in server.gate.plans[-1]] == [-5, 0]
    server.gate.open()
    assert [Answer(connection).status for connection in held] == [200, 200]


def test_neither_keys_nor_text_reach_logs_metrics_or_the_trace(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO, "headway")
    server = serve(keys=keys_from(tmp_path, FILE), trace=tmp_path / "trace")
    server.complete("SECRET-1", prompt="SECRET prompt")
    server.complete("SECRET-1", prompt=["SECRET prompt", 5])
    assert "SECRET" not in server.complete("SECRET-typo").text
    metrics = server.ask("/metrics", key="SECRET-1").text
    for record in (caplog.text, metrics, (tmp_path / "trace").read_text()):
        assert "staff" in record
        assert "SECRET" not in record


def test_a_key_for_metrics_reads_nothing_else(serve, tmp_path):
    server = serve(keys=keys_from(tmp_path, FILE + "  - {name: m, key: M, metrics_only: true}"))
    assert server.ask("/metrics", key="M").status == 200
    for refused in (server.complete("M"), server.ask("/dashboard/state", key="M")):
        assert (refused.status, refused.error["code"]) == (403, "permission_denied")


def test_a_changed_file_applies_and_a_bad_one_keeps_the_old_keys(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.01)
    server, file = serve(keys=keys_from(tmp_path, FILE)), tmp_path / "keys.yaml"

    def accepted():
        return [
            key for key in ("SECRET-1", "NEW") if server.ask("/v1/models", key=key).status < 400
        ]

    def has_failed():
        return server.metric("headway:reload_failed", "0012345", file="keys")

    server.gate.close()
    running = server.hold("SECRET-1")
    for keys, expected in (("[SECRET-1, NEW]", ["SECRET-1", "NEW"]), ("NEW", ["NEW"])):
        file.write_text(FILE.replace("SECRET-1", keys))
        wait_until(lambda expected=expected: accepted() == expected)
    server.gate.open()
    assert Answer(running).status == 200
    for damage in (lambda: file.write_text(""), lambda: file.write_bytes(b"\xff:["), file.unlink):
        damage()
        wait_until(has_failed)
        assert accepted() == ["NEW"]
        file.write_text(FILE.replace("SECRET-1", "NEW"))
        wait_until(lambda: not has_failed())


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    keys = keys_from(tmp_path, FILE, encoding="utf-8-sig", newline="\r\n")
    assert (keys.caller(b"SECRET-1").share, keys.caller(b"0012345").max_concurrent) == (3, 1)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "top level"),
        ("SECRET-1", "top level"),
        ("keys: []", "at least 1"),
        ("keys:\n- SECRET-1", "entry 1"),
        ("keys:\n- {name: a, SECRET-1}", "entry 1"),
        ("keys:\n- {name: a, key: 'SECRET-1", "line 2"),
        (FILE.replace("share: 3", "share: 0"), "entry 1, share"),
        (FILE.replace("0012345", "SECRET-1"), "used twice"),
        (FILE.replace("version: 1", "version: 2"), "version"),
        (FILE + "keys: []", "repeats a field"),
    ],
)
def test_a_wrong_file_is_explained_without_quoting_it(tmp_path, text, named):
    with pytest.raises(OptionError, match=named) as error:
        keys_from(tmp_path, text)
    assert "SECRET" not in str(error.value)
